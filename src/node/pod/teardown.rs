//! A pod's end: waiting for its processes to go, undoing its volumes, and removing its files.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use tokio::time::{sleep, timeout};

use super::{Worker, changed, sandbox, until};
use crate::linux::remove;
use crate::log::OrLog;
use crate::manifest::{Key, Kind, STORAGE};
use crate::mounter::{Kill, Settings};
use crate::node::abilities::mounter_consumers;
use crate::node::api_server::NO_GRACE;
use crate::node::claims::volume_of;
use crate::node::object::{has_driver, is_deleting, is_mounter_pod};
use crate::node::waits::Step;
use crate::pending::Awaited;
use crate::volume::{Volumes, spec_of};

/// How long killed processes get to go before the user is told of them.
const SLOW_TO_END: Duration = Duration::from_secs(10);
/// How much longer they are expected to go, beyond the time in which a Mounter lets go of them.
const NEVER_TO_END: Duration = Duration::from_secs(20);
/// How long a pod that serves volumes stays beyond the grace period of those who use them.
const TIME_TO_UNDO: Duration = Duration::from_secs(10);

impl Worker {
    /// Returns once the pod has been deleted, and has seen off the volumes that it serves to pods
    /// that are being deleted too. That has a limit, as it may have been deleted for being stuck.
    pub(super) async fn dismissed(&self) {
        self.deleted().await;
        let (store, mut desired) = (&self.context.api.store, self.desired.subscribe());
        let mut changes = store.watch(&[&[Kind::Pod][..], &STORAGE].concat());
        let has_to_stay = || {
            !self.context.api.is_closing()
                && !self.is_forced()
                && (self.context.has_work_left)(&self.pod())
        };
        if !has_to_stay() {
            return;
        }
        let leaving = store.list::<Pod>().into_iter().filter(|pod| is_deleting(&**pod));
        let grace = leaving.filter_map(|pod| {
            let own = spec_of(&pod).termination_grace_period_seconds;
            u32::try_from(pod.metadata.deletion_grace_period_seconds.or(own)?).ok()
        });
        let limit = Duration::from_secs(grace.max().unwrap_or(0).into()) + TIME_TO_UNDO;
        let stay = async {
            while has_to_stay() {
                tokio::select! {
                    () = changes.next() => {}
                    () = changed(&mut desired) => {}
                }
            }
        };
        timeout(limit, stay).await.or_debug("see off the volumes that the pod serves");
    }

    fn is_forced(&self) -> bool {
        self.pod().metadata.deletion_grace_period_seconds == Some(NO_GRACE)
    }

    /// Returns once no process of the pod is left. It is never given up, as they use its volumes.
    pub(super) async fn stop(self: &Arc<Self>, has_lived: bool) {
        let stop = async {
            self.work.wait().await;
            if has_lived {
                self.stop_containers().await;
            }
        };
        tokio::select! {
            biased;
            () = stop => {}
            never = self.watch_stop() => match never {},
        }
        let clean_up = || self.clean_up_containers();
        self.retry(Step::Stop, "its containers are being removed", clean_up).await;
    }

    /// Says when the grace period is over, and later that a kill has had no effect.
    async fn watch_stop(&self) -> Infallible {
        self.grace_over().await;
        let kill = if self.is_forced() { Kill::Forced } else { Kill::AfterGrace };
        self.state.send_modify(|state| state.kill = Some(kill));
        sleep(SLOW_TO_END).await;
        // One that is stuck has kept the others from their turn.
        for container in self.unended_containers() {
            container.signal(libc::SIGKILL).await;
        }
        let show = || self.publish_status();
        let waiting = self.context.waits.begin(&self.key, Step::Stop, &show);
        let cause = "its processes do not end, as they wait for a file system that does not answer";
        if !self.unended_containers().is_empty() {
            self.context.api.events.warn(&self.key, Step::Stop.reason(), cause);
            waiting.set(cause, Some(Awaited::Progress), false);
        }
        let has_mounter = mounter_consumers(&self.context.api.store)(&self.pod());
        let flush_wait = if has_mounter { Settings::own_flush_wait() } else { Duration::ZERO };
        // A utility has had its time to flush before its pod was deleted.
        if !is_mounter_pod(&self.pod()) {
            sleep(NEVER_TO_END + flush_wait).await;
        }
        if !self.unended_containers().is_empty() {
            waiting.set(&format!("{cause}; bring that back, or end its server"), None, true);
        }
        pending().await
    }

    /// Returns once the pod's time to stop is over. It may have ended by then, or never be stopped.
    pub async fn killed(&self) -> Kill {
        until(&self.state, |state| state.kill.is_some()).await;
        self.state.borrow().kill.unwrap_or(Kill::AfterGrace)
    }

    /// Stops the pod for the machine's shutdown. The next process finds it as after a reboot.
    pub(super) async fn rest_until_reboot(self: &Arc<Self>) {
        for container in self.unended_containers() {
            container.note_halt().or_warn("record that a container is halted");
        }
        self.stop(true).await;
        if let Some(volumes) = self.volumes() {
            self.undo(Step::Undo, || self.release(&volumes)).await;
        }
        self.remove_namespaces().await.or_warn("remove the pod's namespaces");
        self.come_to_rest();
        // Once it had returned, the pod would get a new worker.
        pending().await
    }

    pub(super) fn come_to_rest(&self) {
        self.state.send_modify(|state| state.at_rest = true);
        self.context.waits.changed.send_replace(());
    }

    pub(super) async fn tear_down(self: &Arc<Self>) {
        let Some(volumes) = self.volumes() else { return };
        let release = || self.release(&volumes);
        let remove = || async {
            volumes.remove().await?;
            self.remove_namespaces().await
        };
        if !(self.undo(Step::Undo, release).await && self.undo(Step::Remove, remove).await) {
            self.abandon_claims();
            self.disconnect().await.or_warn("disconnect the pod's network");
            self.remove_namespaces().await.or_warn("remove the pod's namespaces");
        }
    }

    /// Gives back what others provide: volumes, and the network.
    async fn release(&self, volumes: &Volumes) -> Result<()> {
        let (volumes, network) = tokio::join!(volumes.release(), self.disconnect());
        volumes.and(network)
    }

    async fn disconnect(&self) -> Result<()> {
        self.context.network.disconnect(&self.dir(), &self.network_pin()).await
    }

    async fn remove_namespaces(self: &Arc<Self>) -> Result<()> {
        self.blocking(|worker| sandbox::remove(&worker.memory())).await
    }

    /// Keeps the claims that a driver may still have published.
    fn abandon_claims(&self) {
        let store = &self.context.api.store;
        let may_be_published = |key: &Key| {
            let claim = store.get::<PersistentVolumeClaim>(&key.namespace, &key.name);
            claim.and_then(|claim| volume_of(store, &claim)).is_none_or(|it| has_driver(&it))
        };
        let claims = self.context.scheduler.reservations.claims_of(&self.uid);
        self.context.waits.abandon(claims.into_iter().filter(may_be_published));
    }

    /// Removes the logs and the object.
    pub(super) async fn remove(self: &Arc<Self>) {
        let remove = || async {
            self.blocking(|worker| remove::tree(&worker.dir())).await?;
            self.context.api.forget(&self.key)
        };
        self.undo(Step::Remove, remove).await;
        // After an abandoned teardown, the object has to go all the same.
        if self.stored().is_some() {
            self.context.api.forget(&self.key).or_warn("remove the pod's object");
        }
    }

    /// Retries a step of the teardown. Returns false if that has been given up.
    pub(super) async fn undo<F: Future<Output = Result<()>>>(
        &self,
        step: Step,
        attempt: impl FnMut() -> F,
    ) -> bool {
        tokio::select! {
            biased;
            () = self.retry(step, "its volumes are being torn down", attempt) => true,
            () = self.context.waits.until_abandoned(&self.key) => false,
        }
    }
}
