//! One published volume, as the CSI service and its keeper both see it.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::folder::Folder;
use super::request::Order;
use super::settings::Settings;
use super::siblings::Siblings;
use super::{Event, Host, What};
use crate::csi::Secrets;
use crate::csi::wire::NodePublishVolumeRequest;

pub struct Volume {
    pub host: Arc<dyn Host>,
    pub settings: Settings,
    pub siblings: Arc<Siblings>,
    pub order: Order,
    pub folder: Folder,
    /// Where this process finds the target.
    pub target: PathBuf,
    pub state: watch::Sender<State>,
    /// Asks the keeper to undo everything.
    pub stop: CancellationToken,
    /// Until when somebody is known to wait for the first mount.
    pub wanted_until: watch::Sender<Instant>,
    /// A utility that hangs must not collect threads.
    pub statistics_turn: Arc<Semaphore>,
}

/// Each text says what is being waited for.
#[derive(Clone, Debug)]
pub enum State {
    Starting(String),
    Serving,
    Healing(String),
    Stopping(String),
    /// Nothing is left. Has the reason, if the first mount failed.
    Gone(Option<Status>),
}

impl Volume {
    pub fn waits_for(&self, cause: &str) {
        let cause = self.mask(cause);
        self.state.send_if_modified(|state| match state {
            State::Starting(text) | State::Healing(text) | State::Stopping(text) => {
                *text = cause;
                true
            }
            State::Serving | State::Gone(_) => false,
        });
    }

    pub fn record(&self, what: What, message: &str) {
        let Order { consumer, mounter, .. } = &self.order;
        // The target is `.../NAME/mount`.
        let name = self.target.iter().nth_back(1).unwrap_or_default().display();
        let message = format!("volume {name}: {}", self.mask(message));
        self.host.record(Event { what, consumer, mounter, message });
    }

    /// Makes a utility's output fit to be shown: no secret, and nothing that steers a terminal.
    pub fn mask(&self, text: &str) -> String {
        let values = self.folder.secrets();
        let spellings = values.iter().flat_map(|value| value.lines().chain([value.as_str()]));
        let secrets = spellings.enumerate().map(|(index, it)| (index.to_string(), it.to_owned()));
        let request = NodePublishVolumeRequest { secrets: secrets.collect(), ..Default::default() };
        let masked = Secrets::of(&request).mask(text);
        masked.replace(|character: char| character.is_control() && character != '\n', " ")
    }
}
