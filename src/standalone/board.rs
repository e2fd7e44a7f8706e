//! What a mount is doing: for the log, for systemd, and for `mounts` and `doctor`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{broadcast, watch};
use tokio::time::timeout;

use super::place::Place;
use crate::diagnose::{KeptMount, MountState};
use crate::linux::systemd;
use crate::log::{self, OrLog};
use crate::mounter::{EventKind, Health};
use crate::redact::Redactor;
use crate::state::{Keep, record};
use crate::{printable, report};

/// A wait that is shorter is part of any start or stop, and not worth a word.
const WORTH_A_NOTICE: Duration = Duration::from_secs(3);
/// What libfuse says at an orderly end, as it has a socket for the device and may not unmount.
const HARMLESS: [&str; 2] = ["short read on fuse device", "fuse: failed to unmount /run/mountlet/"];

/// A place's `status.json`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub state: MountState,
    reason: Option<String>,
    healings: u64,
    last_healing: Option<String>,
}

impl Status {
    pub fn read(place: &Place) -> Self {
        record::read(&place.status_file(), "").ok().flatten().unwrap_or_default()
    }
}

pub struct Board {
    place: Place,
    mount_point: PathBuf,
    status: Mutex<Status>,
    /// What may not have been stored, since the mount began to stop. Is `None` before that.
    losses: Mutex<Option<Vec<String>>>,
    /// All that the utility has been given, and what hides it in its output.
    secrets: Mutex<(BTreeSet<String>, Redactor)>,
    pub events: broadcast::Sender<EventKind>,
}

impl Board {
    /// Goes on with an earlier command's count of healings.
    pub fn new(place: Place, mount_point: PathBuf) -> Arc<Self> {
        let (status, (losses, secrets)) = (Mutex::new(Status::read(&place)), Default::default());
        let events = broadcast::Sender::new(16);
        Arc::new(Self { place, mount_point, status, losses, secrets, events })
    }

    pub fn hear(&self, kind: EventKind, message: &str) {
        use EventKind::{FileLost, FlushCutShort, Healed, MountFailed, Mounted, Unmounted};
        let line = format!("{}: {message}", self.mount_point.display());
        match kind {
            // The command says so by itself.
            Mounted(_) | Unmounted | MountFailed => tracing::debug!("{line}"),
            _ if kind.is_trouble() => report::warning(&line),
            _ => report::notice(&line),
        }
        match (kind, &mut *self.losses.lock()) {
            (Healed(_), _) => self.change(|status| {
                let now = humantime::format_rfc3339_seconds(SystemTime::now());
                status.healings += 1;
                status.last_healing = Some(now.to_string());
            }),
            (FlushCutShort | FileLost, Some(losses)) => losses.push(message.to_owned()),
            _ => {}
        }
        // Nobody listens while the mount starts or stops.
        let _ = self.events.send(kind);
    }

    pub fn begin_stop(&self) {
        self.losses.lock().get_or_insert_default();
        self.change(|status| (status.state, status.reason) = (MountState::Stopping, None));
        systemd::notify("STOPPING=1").or_debug("tell systemd of the stop");
    }

    pub fn losses(&self) -> Vec<String> {
        self.losses.lock().clone().unwrap_or_default()
    }

    /// Keeps the status equal to the volume's health, and says what a slow start or stop waits for.
    pub async fn follow(self: Arc<Self>, mut health: watch::Receiver<Health>) {
        loop {
            let now = health.borrow_and_update().clone();
            let state = match &now {
                Health::Gone(_) => return,
                _ if self.losses.lock().is_some() => MountState::Stopping,
                Health::Starting(_) => MountState::Starting,
                Health::Serving => MountState::Serving,
                Health::Impaired(_) => MountState::Impaired,
                Health::Healing(_) => MountState::Healing,
                Health::Stopping(_) => MountState::Stopping,
            };
            let reason = now.wait_reason().map(String::from);
            self.change(|status| (status.state, status.reason) = (state, reason));
            if let Health::Starting(reason) | Health::Stopping(reason) = &now {
                match timeout(WORTH_A_NOTICE, health.changed()).await {
                    Ok(Ok(())) => continue,
                    Ok(Err(_)) => return,
                    Err(_) => report::notice(format_args!("waiting: {reason}")),
                }
            }
            if health.changed().await.is_err() {
                return;
            }
        }
    }

    fn change(&self, change: impl FnOnce(&mut Status)) {
        let mut status = self.status.lock();
        let before = status.clone();
        change(&mut status);
        record::write(&self.place.status_file(), &*status, Keep::Crash)
            .or_debug("write the status");
        if (status.state, status.healings) != (before.state, before.healings) {
            let line = format!("STATUS={}", status.state.with_healings(status.healings));
            systemd::notify(&line).or_debug("tell systemd of the state");
        }
    }

    pub fn hide<'a>(&self, secrets: impl IntoIterator<Item = &'a str>) {
        let (known, redactor) = &mut *self.secrets.lock();
        known.extend(secrets.into_iter().flat_map(str::lines).map(String::from));
        *redactor = Redactor::new(known.iter().map(String::as_str));
    }

    /// Shows a line of the utility's output.
    pub fn echo(&self, line: &[u8]) {
        let line = self.secrets.lock().1.mask(String::from_utf8_lossy(line).trim_end());
        if HARMLESS.iter().any(|start| line.starts_with(start)) {
            return tracing::debug!("the utility has said: {line}");
        }
        log::stderr::write((printable::line(&line) + "\n").as_bytes());
    }
}

/// Returns this user's mounts in this mount namespace.
pub fn kept_mounts() -> Result<Vec<KeptMount>> {
    let mut found = Vec::new();
    for place in Place::all()? {
        let record = place.record().inspect_err(|error| report::warning(error));
        let Ok(Some(record)) = record else { continue };
        let path = record.mount_point.path.clone();
        if Place::of(&path)? != place {
            continue;
        }
        let Status { state, reason, healings, last_healing } = Status::read(&place);
        let attendant = place.attendant();
        found.push(KeptMount {
            device: record.mount_point.device(&place.folder())?,
            path,
            state_dir: place.path().to_owned(),
            utility: record.name,
            pid: attendant.map(|process| process.0),
            state: attendant.map_or(MountState::Unattended, |_| state),
            reason: attendant.and(reason),
            healings,
            last_healing,
        });
    }
    found.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(found)
}
