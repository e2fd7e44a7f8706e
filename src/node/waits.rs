//! Retrying, and the record of what each object is waiting for.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::engine::Engine;
use crate::linux::watch::PathWatch;
use crate::manifest::{Key, Kind};
use crate::pending::Awaited;
use crate::report;

/// An attempt that takes less is not worth showing as a wait.
const NOTICEABLE: Duration = Duration::from_millis(100);

/// A driver that is still starting may refuse a good request, so it is asked this often.
const REFUSALS_TO_BELIEVE: u32 = 5;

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
    /// A pod's teardown, or a claim's release.
    Undo,
}

impl Step {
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
            Self::Undo => "FailedTeardown",
        }
    }

    fn describe(&self, what: &str) -> String {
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
    pub abandoned: watch::Sender<BTreeSet<Key>>,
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

    /// `on_change` is called whenever the wait changes, and when it ends.
    pub fn begin<'a>(
        &'a self,
        key: &Key,
        step: Step,
        on_change: &'a (dyn Fn() + Sync),
    ) -> Waiting<'a> {
        Waiting { waits: self, id: (key.clone(), step), since: Instant::now(), on_change }
    }

    pub async fn until_abandoned(&self, key: &Key) {
        let _ = self.abandoned.subscribe().wait_for(|keys| keys.contains(key)).await;
    }
}

/// Ends its wait when dropped.
pub struct Waiting<'a> {
    waits: &'a Waits,
    id: (Key, Step),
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
    fn try_again(&self) {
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

/// Doubles from 100 ms.
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    pub const LONGEST: Duration = Duration::from_secs(60);

    pub fn new() -> Self {
        Self { failures: 0 }
    }

    pub fn after(failures: u32) -> Duration {
        (Duration::from_millis(100) * 2u32.pow(failures.min(16))).min(Self::LONGEST)
    }

    pub fn next(&mut self) -> Duration {
        self.failures += 1;
        Self::after(self.failures - 1)
    }
}

impl Engine {
    /// Repeats `attempt` until it works, each time that what it lacked may have come. `doing` says
    /// what a slow attempt is busy with.
    pub(super) async fn retry<T, F: Future<Output = Result<T>>>(
        &self,
        waiting: Waiting<'_>,
        doing: &str,
        mut attempt: impl FnMut() -> F,
    ) -> T {
        const NOT_PODS: [Kind; 8] = [
            Kind::ConfigMap,
            Kind::Secret,
            Kind::Endpoints,
            Kind::CSIDriver,
            Kind::Mounter,
            Kind::StorageClass,
            Kind::PersistentVolume,
            Kind::PersistentVolumeClaim,
        ];
        let (key, step) = &waiting.id;
        let mut backoff = Backoff::new();
        let mut watched: Option<PathWatch> = None;
        let (mut last_awaited, mut refusals) = (None, 0);
        loop {
            let mut objects =
                self.store.watch(&NOT_PODS).and(&self.holds.changed).and(&self.drivers.changed);
            let mut drivers = self.store.watch(&[]).and(&self.drivers.changed);
            waiting.try_again();
            let mut running = pin!(attempt());
            let outcome = match tokio::time::timeout(NOTICEABLE, &mut running).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    // After an error, that error is the better thing to show; after a wait, it is stale.
                    if last_awaited != Some(Awaited::Retry) {
                        waiting.set(doing, Some(Awaited::Progress), false);
                    }
                    running.await
                }
            };
            let error = match outcome {
                Ok(value) => return value,
                Err(error) => error,
            };
            let (mut awaited, message) = (Awaited::by(&error).cloned(), format!("{error:#}"));
            refusals = if awaited == Some(Awaited::Correction) { refusals + 1 } else { 0 };
            if refusals > 0 && (refusals < REFUSALS_TO_BELIEVE || *step == Step::Undo) {
                awaited = Some(Awaited::Retry);
            }
            let described = step.describe(&message);
            // Every pod with a new claim waits for it.
            let is_fault = !matches!(awaited, Some(Awaited::Claim(_)));
            let is_new = self.events.record(key, is_fault, step.reason(), described.clone());
            // A node that is being taken down tells of every failure by itself.
            if is_new && awaited == Some(Awaited::Retry) && !self.is_closing() {
                report::warning(format_args!("{key}: {described}; trying again"));
            }
            waiting.set(&message, awaited.clone(), true);
            last_awaited.clone_from(&awaited);

            let file = awaited.as_ref().and_then(Awaited::file);
            if let (Some(file), None) = (file, &watched) {
                // The file may have come before the watch did, so look once more.
                watched = PathWatch::new(file).ok();
                if watched.is_some() {
                    continue;
                }
            }
            let file_changed = async {
                match watched.take() {
                    Some(watch) => watch.changed().await,
                    None => std::future::pending().await,
                }
            };
            match awaited {
                // What these await announces itself, so a node that waits for them is idle.
                Some(
                    Awaited::Object | Awaited::Claim(_) | Awaited::Driver(_) | Awaited::OtherPod(_),
                ) => {
                    objects.next().await;
                }
                Some(Awaited::Retry) => tokio::select! {
                    () = sleep(backoff.next()) => {}
                    () = drivers.next() => {}
                },
                _ => tokio::select! {
                    () = sleep(backoff.next()) => {}
                    () = objects.next() => {}
                    () = file_changed => {}
                },
            }
        }
    }
}
