//! Follows a volume's Mounter, and brings its changes to the volume as its `updateStrategy` says.

use std::collections::HashMap;
use std::future::pending;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::definition::revision;
use super::open_volume::OpenVolume;
use super::pod::Place;
use super::record::{Definition, Nature};
use super::{Backend, Event, image_trial};
use crate::backoff::Backoff;
use crate::manifest::mounter::{Mounter, UpdateStrategy};
use crate::mounter::{Error, EventKind, Health, Restart};

/// How many of a Mounter's utilities on one node are restarted at a time.
const AT_ONCE: usize = 2;
const RETRIES: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_secs(300));

/// The turns of one Mounter's volumes.
pub struct Turns {
    restarts: Semaphore,
    /// A slow pull must hold up no restart for a Secret.
    pulls: Semaphore,
}

#[derive(Default)]
pub struct TurnsByMounter(Mutex<HashMap<String, Weak<Turns>>>);

impl TurnsByMounter {
    pub fn of(&self, mounter: &str) -> Arc<Turns> {
        let mut all = self.0.lock();
        all.retain(|_, turns| turns.strong_count() > 0);
        let slot = all.entry(mounter.to_owned()).or_default();
        let new = || Turns { restarts: Semaphore::new(AT_ONCE), pulls: Semaphore::new(AT_ONCE) };
        let turns = slot.upgrade().unwrap_or_else(|| Arc::new(new()));
        *slot = Arc::downgrade(&turns);
        turns
    }
}

pub struct Updater {
    pub backend: Arc<dyn Backend>,
    pub open: Arc<OpenVolume>,
    pub turns: Arc<Turns>,
    /// The volume's, as a hostPath names it.
    pub folder: PathBuf,
    pub heal_wait: Duration,
}

impl Updater {
    /// Never returns.
    pub async fn run(self) {
        let name = &self.open.record.request.attributes.mounter;
        let mut mounter = self.backend.changed_mounter(name, None).await;
        loop {
            let next = tokio::select! {
                next = self.backend.changed_mounter(name, Some(&mounter.spec)) => next,
                () = self.follow(&mounter) => continue,
            };
            mounter = next;
        }
    }

    /// Acts on one state of the Mounter. Never returns.
    async fn follow(&self, mounter: &Mounter) {
        let OpenVolume { volume, launcher, .. } = &*self.open;
        let is_changed = launcher.revision().is_none_or(|it| it != revision(&mounter.spec));
        if is_changed {
            volume.abandon();
        }
        let strategy = mounter.spec.update_strategy;
        let is_abandoned = matches!(volume.health(), Health::Starting(_));
        let offer = (strategy.is_some() && is_changed).then(|| self.define(mounter)).transpose();
        if let (Err(cause), false) = (&offer, is_abandoned) {
            self.report(cause);
        }
        launcher.offer(offer.unwrap_or_default());
        if strategy == Some(UpdateStrategy::RollingUpdate) && launcher.revision().is_some() {
            self.roll().await;
        }
        pending().await
    }

    fn define(&self, mounter: &Mounter) -> Result<Definition, String> {
        let record = &self.open.record;
        if record.definition.revision.is_none() {
            return Err("an earlier release of mountlet has mounted it".to_owned());
        }
        if let Some(field) = record.nature.difference(&Nature::of(&mounter.spec)) {
            return Err(format!("{field} cannot change while it is mounted"));
        }
        let definition = record.define(mounter, &Place::new(&self.folder, self.heal_wait));
        definition.map_err(|refusal| refusal.message().to_owned())
    }

    /// Restarts the utility whenever it has an old Secret, or an old definition. Returns if the
    /// volume cannot be restarted.
    async fn roll(&self) {
        let (mut health, mut backoff) = (self.open.volume.watch_health(), RETRIES);
        let mut last_complaint = String::new();
        loop {
            health.mark_unchanged();
            match self.restart_if_outdated().await {
                Ok(()) if self.open.launcher.due().is_none() => {
                    // A generation that was starting during a change has missed it.
                    let serves_anew = async {
                        health.changed().await.ok()?;
                        health
                            .wait_for(|it| matches!(it, Health::Serving | Health::Impaired(_)))
                            .await
                            .ok()
                            .map(drop)
                    };
                    tokio::select! {
                        () = self.secret_changes() => continue,
                        Some(()) = serves_anew => continue,
                    }
                }
                Err(Error::Failed(cause)) => return self.report(&cause),
                Err(Error::Uncertain(cause)) if cause != last_complaint => {
                    self.report(&cause);
                    last_complaint = cause;
                }
                _ => {}
            }
            tokio::select! {
                () = self.secret_changes() => {}
                () = backoff.sleep() => {}
            }
        }
    }

    /// Waits for a change of the Secret. A definition that was rolled back may have lacked just that.
    async fn secret_changes(&self) {
        self.open.secret_changed.notified().await;
        self.open.launcher.forget_rejection();
    }

    async fn restart_if_outdated(&self) -> Result<(), Error> {
        let OpenVolume { volume, launcher, .. } = &*self.open;
        let restart = async |restart| {
            let _turn = self.turns.restarts.acquire().await;
            // The pod may have been replaced meanwhile, for another reason.
            if restart == Restart::Supervisor && launcher.due().is_none() {
                return Ok(());
            }
            volume.restart(restart, Instant::now() + 2 * self.heal_wait).await
        };
        loop {
            // The Secret comes first, as the old pod may need it to store what it has cached.
            restart(Restart::Utility).await?;
            let Some(pod) = launcher.due() else { return Ok(()) };
            if image_trial::is_needed(&launcher.pod(), &pod) {
                let pull = async {
                    let _turn = self.turns.pulls.acquire().await;
                    image_trial::run(self.backend.clone(), pod).await
                };
                tokio::select! {
                    pulled = pull => pulled.map_err(Error::Uncertain)?,
                    () = self.secret_changes() => continue,
                }
            }
            return restart(Restart::Supervisor).await;
        }
    }

    fn report(&self, cause: &str) {
        let requests = Vec::from_iter(self.open.members.lock().requests().cloned());
        for request in &requests {
            let mounter = &request.attributes.mounter;
            let message =
                format!("it keeps Mounter {mounter} and its utility as they were: {cause}");
            self.backend.record(Event::of(request, EventKind::RolledBack, &message));
        }
    }
}
