//! The record of what each object is waiting for.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::log::OrLog;
use crate::manifest::Key;
use crate::pending::Awaited;

/// One thing that an object needs done.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Schedule,
    Volume(String),
    Sandbox,
    Image(String),
    Container(String),
    /// A container's wait between two starts.
    Restart(String),
    Bind,
    Expand,
    Snapshot,
    /// The end of a pod's processes. Nothing of the pod is torn down before that.
    Stop,
    /// A pod's teardown, or the release of a claim or a snapshot, as far as it needs a driver or
    /// another program.
    Undo,
    /// The removal of a pod's or a claim's files, which takes as long as it takes.
    Remove,
}

impl Step {
    pub fn is_teardown(&self) -> bool {
        matches!(self, Self::Stop | Self::Undo | Self::Remove)
    }

    /// The container that it holds up, if it is not the whole pod.
    pub fn container(&self) -> Option<&str> {
        match self {
            Self::Image(name) | Self::Container(name) | Self::Restart(name) => Some(name),
            _ => None,
        }
    }

    /// Kubernetes's word for a failure of this step.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Schedule => "FailedScheduling",
            Self::Volume(_) => "FailedMount",
            Self::Sandbox => "FailedCreatePodSandBox",
            Self::Image(_) => "ErrImagePull",
            Self::Container(_) => "CreateContainerConfigError",
            Self::Restart(_) => "CrashLoopBackOff",
            Self::Bind => "ProvisioningFailed",
            Self::Expand => "VolumeResizeFailed",
            Self::Snapshot => "SnapshotCreationFailed",
            Self::Stop => "FailedKillPod",
            Self::Undo | Self::Remove => "FailedTeardown",
        }
    }

    pub fn describe(&self, what: &str) -> String {
        match self {
            Self::Volume(name) => format!("volume {name}: {what}"),
            Self::Image(name) | Self::Container(name) | Self::Restart(name) => {
                format!("container {name}: {what}")
            }
            _ => what.to_owned(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Wait {
    pub message: String,
    /// `None` for an error that names no cure but the user's.
    pub awaited: Option<Awaited>,
    /// Whether an attempt has failed, rather than being slow.
    pub failed: bool,
    pub since: Instant,
}

#[derive(Default)]
pub struct Waits {
    all: Mutex<BTreeMap<(Key, Step), Wait>>,
    pub changed: watch::Sender<()>,
    /// Objects whose teardown has been given up.
    abandoned: watch::Sender<BTreeSet<Key>>,
}

impl Waits {
    pub fn all(&self) -> Vec<(Key, Step, Wait)> {
        self.all
            .lock()
            .iter()
            .map(|((key, step), wait)| (key.clone(), step.clone(), wait.clone()))
            .collect()
    }

    pub fn of(&self, key: &Key) -> Vec<(Step, Wait)> {
        let all = self.all.lock();
        let own =
            all.range((key.clone(), Step::Schedule)..).take_while(|((each, _), _)| each == key);
        own.map(|((_, step), wait)| (step.clone(), wait.clone())).collect()
    }

    /// Begins a wait. `on_change` is called whenever the wait changes, and when it ends.
    pub fn begin<'a>(
        &'a self,
        key: &Key,
        step: Step,
        on_change: &'a (dyn Fn() + Sync),
    ) -> Waiting<'a> {
        Waiting { waits: self, id: (key.clone(), step), since: Instant::now(), on_change }
    }

    /// Gives the teardown of objects up.
    pub fn abandon(&self, keys: impl IntoIterator<Item = Key>) {
        self.abandoned.send_modify(|abandoned| abandoned.extend(keys));
        self.changed.send_replace(());
    }

    pub fn is_abandoned(&self, key: &Key) -> bool {
        self.abandoned.borrow().contains(key)
    }

    pub fn has_abandoned_any(&self) -> bool {
        !self.abandoned.borrow().is_empty()
    }

    pub async fn until_abandoned(&self, key: &Key) {
        self.abandoned
            .subscribe()
            .wait_for(|keys| keys.contains(key))
            .await
            .or_debug("follow the waits");
    }
}

/// A wait that is going on. It ends when this is dropped.
pub struct Waiting<'a> {
    waits: &'a Waits,
    pub id: (Key, Step),
    since: Instant,
    on_change: &'a (dyn Fn() + Sync),
}

impl Waiting<'_> {
    pub fn set(&self, what: &str, awaited: Option<Awaited>, failed: bool) {
        let wait = Wait { message: self.id.1.describe(what), awaited, failed, since: self.since };
        self.waits.all.lock().insert(self.id.clone(), wait);
        self.announce();
    }

    /// Keeps the last error on show while the next attempt runs.
    pub fn try_again(&self) {
        if let Some(wait) = self.waits.all.lock().get_mut(&self.id) {
            wait.awaited = Some(Awaited::Progress);
        }
    }

    fn announce(&self) {
        self.waits.changed.send_replace(());
        (self.on_change)();
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let was_shown = self.waits.all.lock().remove(&self.id).is_some();
        if was_shown {
            self.announce();
        }
    }
}
