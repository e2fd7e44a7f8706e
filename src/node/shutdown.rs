//! Taking everything down, in the order of who needs whom.
//!
//! Consumers stop and are unpublished, then their snapshots and claims are released, and only
//! then do the pods that provided their volumes stop.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use tokio::time::Instant;

use super::abilities::mounter_consumers;
use super::api_server::{ApiServer, NO_GRACE};
use super::claims::{folders, snapshots};
use super::forecast::Forecast;
use super::object::{is_deleting, is_mounter_pod};
use super::reservations::Reservations;
use super::stalls::{Stall, StallDetector};
use super::teardown_order::{StopOrder, TeardownOrder};
use super::waits::{Step, Waits};
use crate::manifest::snapshot::VolumeSnapshot;
use crate::manifest::{Key, Kind, Resource, STORAGE};
use crate::mounter::Settings;
use crate::pending::Awaited;
use crate::report;
use crate::volume::spec_of;

/// How long a driver whose pod is here may take to be found, before that is worth a warning. A new
/// process knows no driver, even one that has been running all along.
const TIME_TO_REGISTER: Duration = Duration::from_secs(10);

/// The terms on which a node is taken down.
#[derive(Clone, Copy)]
pub struct Terms {
    /// Whether snapshots and claims stay, other than the claims that go with their pod.
    pub keep_claims: bool,
    /// A limit on the pods' grace periods, in seconds.
    pub grace: Option<i64>,
    /// How long a step that fails is tried again. With a `grace`, also how long a driver may be slow.
    pub patience: Duration,
}

pub struct Shutdown {
    pub api: Arc<ApiServer>,
    pub waits: Arc<Waits>,
    pub reservations: Arc<Reservations>,
    pub forecast: Forecast,
    pub order: TeardownOrder,
}

impl Shutdown {
    /// Deletes every pod and releases the claims. It is an error if something had to be given up.
    pub async fn wind_up(&self, terms: Terms) -> Result<()> {
        self.api.close();
        let store = &self.api.store;
        let mut changes = store
            .watch(&[&[Kind::Pod][..], &STORAGE].concat())
            .and(&self.waits.changed)
            .and(&self.reservations.changed)
            .paced(store);
        let (mut stalls, mut stuck) = (StallDetector::default(), BTreeSet::new());
        loop {
            let all = store.list::<Pod>();
            stuck.retain(|key| store.object(key).is_some());
            let pods = Vec::from_iter(all.iter().filter(|pod| !stuck.contains(&pod.key())));
            let is_releasing = self.delete_claims(terms)?;
            let places: Vec<_> = pods.iter().map(|pod| self.order.place_of(pod, &all)).collect();
            // A volume that is being undone may need any driver, but none needs a plain consumer.
            let is_busy = is_releasing || pods.iter().any(|pod| is_deleting(&***pod));
            let next =
                if is_busy { Some(StopOrder::Consumer) } else { places.iter().copied().min() };
            // What serves the volumes of a pod that is stuck stays with it.
            let next = next.filter(|&next| stuck.is_empty() || next < StopOrder::ProviderInUse);
            let Some(next) = next else { break };
            for (pod, _) in pods.iter().zip(places).filter(|(_, place)| *place <= next) {
                let own = spec_of(pod).termination_grace_period_seconds;
                self.api.delete(&pod.key(), terms.grace.filter(|&limit| Some(limit) < own))?;
            }
            let due = self.give_up_on_stalls(&mut stalls, &mut stuck, terms);
            changes.next_before(due).await;
        }
        self.verdict(&stuck)
    }

    /// Stops every pod and undoes its volumes, but deletes nothing. A pod that takes too long is left.
    pub async fn halt(&self, patience: Duration) -> Result<()> {
        let terms = Terms { keep_claims: true, grace: None, patience };
        let store = &self.api.store;
        let mut changes = store.watch(&[Kind::Pod]).and(&self.waits.changed).paced(store);
        let (mut stalls, mut stuck) = (StallDetector::default(), BTreeSet::new());
        let mut deadlines = BTreeMap::new();
        loop {
            let mut workers = self.forecast.workers.all();
            workers.retain(|worker| !worker.is_at_rest());
            let all = Vec::from_iter(workers.iter().map(|worker| worker.pod()));
            // A pod with no network volume may be the server of those that have one.
            let turn = |pod: &Pod| (self.order.place_of(pod, &all), !self.order.is_client(pod));
            let is_overdue = |key: &Key| deadlines.get(key).is_some_and(|&it| it <= Instant::now());
            stuck.extend(all.iter().map(|pod| pod.key()).filter(is_overdue));
            stuck.retain(|key| all.iter().any(|pod| pod.key() == *key));
            let left = workers.iter().zip(&all).filter(|(it, _)| !stuck.contains(&it.key));
            let left = Vec::from_iter(left.map(|(worker, pod)| (worker, pod, turn(pod))));
            let next = left.iter().map(|(.., turn)| *turn).min();
            let next = next.filter(|it| stuck.is_empty() || it.0 < StopOrder::ProviderInUse);
            let Some(next) = next else { return self.verdict(&stuck) };
            let mut due = Vec::new();
            for (worker, pod, _) in left.into_iter().filter(|(.., turn)| *turn == next) {
                worker.halt();
                let grace = spec_of(pod).termination_grace_period_seconds.unwrap_or(0);
                let grace = Duration::from_secs(u32::try_from(grace).unwrap_or(u32::MAX).into());
                let deadline = || Instant::now() + grace + self.flush_time() + patience;
                due.push(*deadlines.entry(worker.key.clone()).or_insert_with(deadline));
            }
            due.extend(self.give_up_on_stalls(&mut stalls, &mut stuck, terms));
            changes.next_before(due.into_iter().min()).await;
        }
    }

    fn verdict(&self, stuck: &BTreeSet<Key>) -> Result<()> {
        if let Some(key) = stuck.first() {
            bail!("{key} cannot be stopped");
        }
        ensure!(
            !self.waits.has_abandoned_any(),
            "the teardown is incomplete: a driver may still hold volumes of this node"
        );
        Ok(())
    }

    /// Deletes the snapshots and the claims that are to go. Returns whether one is being released now.
    fn delete_claims(&self, terms: Terms) -> Result<bool> {
        if !terms.keep_claims {
            snapshots::delete_all(&self.api)?;
        }
        let mut leaving = self.api.store.list::<VolumeSnapshot>();
        leaving.retain(|it| is_deleting(&**it) && !self.waits.is_abandoned(&it.key()));
        let is_given_up = |key| self.waits.is_abandoned(&key);
        let mut is_releasing = !leaving.is_empty()
            || snapshots::leaving_contents(&self.api.store)
                .iter()
                .any(|it| !is_given_up(it.key()) && !is_given_up(it.snapshot()));
        for claim in self.api.store.list::<PersistentVolumeClaim>() {
            let mut owners = claim.metadata.owner_references.iter().flatten();
            let is_to_go =
                !terms.keep_claims || is_deleting(&*claim) || owners.any(|it| it.kind == "Pod");
            // Many drivers delete no volume that has a snapshot.
            let has_snapshot = leaving.iter().any(|it| it.claim() == Some(claim.key()));
            if is_to_go && !has_snapshot && !self.waits.is_abandoned(&claim.key()) {
                self.api.delete(&claim.key(), None)?;
                is_releasing |= !self.reservations.is_claim_reserved(&claim.key());
            }
        }
        Ok(is_releasing)
    }

    /// Abandons the teardowns that have stalled, and notes the pods that are `stuck` before theirs.
    /// Returns when to look again.
    fn give_up_on_stalls(
        &self,
        stalls: &mut StallDetector,
        stuck: &mut BTreeSet<Key>,
        terms: Terms,
    ) -> Option<Instant> {
        let mut waits = self.waits.all();
        waits.retain(|(key, step, _)| {
            step.is_teardown() && !self.waits.is_abandoned(key) && !stuck.contains(key)
        });
        // A call to a driver has a limit of its own, and so has a Mounter's flush.
        let is_consumer = mounter_consumers(&self.api.store);
        let flush_time = LazyCell::new(|| self.flush_time());
        waits.retain(|(key, step, wait)| {
            let pod = self.api.store.get::<Pod>(&key.namespace, &key.name);
            let claim = self.api.store.object(key);
            let claim = claim.as_ref().and_then(PersistentVolumeClaim::from_object);
            // The removal of a large folder takes its time, and fails if its store hangs.
            let is_removal = claim.is_some_and(|it| folders::is_folder(&self.api.store, it));
            if *step != Step::Undo || is_removal && terms.grace != Some(NO_GRACE) {
                wait.failed
            } else if terms.grace != Some(NO_GRACE) && pod.is_some_and(|it| is_consumer(&it)) {
                // The answer to an unpublish is an error for as long as the flush goes on.
                let is_retried = matches!(wait.awaited, Some(Awaited::Retry | Awaited::Progress));
                wait.failed && !(is_retried && wait.since.elapsed() < *flush_time)
            } else {
                wait.failed || terms.grace.is_some()
            }
        });
        let mut warnings_due = Vec::new();
        for (key, _, wait) in waits.iter().filter(|(.., wait)| wait.failed) {
            // While the next attempt is in progress, the wait still shows the last one's error.
            let is_coming = matches!(
                wait.awaited,
                Some(Awaited::Driver(_) | Awaited::Controller(_) | Awaited::Progress)
            ) && self.forecast.can_progress(key, wait);
            match wait.since + TIME_TO_REGISTER {
                later if is_coming && later > Instant::now() => warnings_due.push(later),
                _ => stalls.mention(key, &wait.message, report::warning),
            }
        }
        let (stalled, due) = stalls.detect(&self.forecast, waits, terms.patience);
        for Stall { key, step, wait, .. } in stalled {
            report::error(format_args!("{key}: giving up: {}", wait.message));
            if step == Step::Stop {
                stuck.insert(key);
                self.waits.changed.send_replace(());
            } else {
                self.waits.abandon([key]);
            }
        }
        warnings_due.into_iter().chain(due).min()
    }

    /// Returns how long a Mounter's volume may take to flush.
    fn flush_time(&self) -> Duration {
        3 * Settings::own_flush_wait() + self.longest_drain()
    }

    /// Returns the longest grace period of a mounter pod, which covers its `preUnmount`.
    fn longest_drain(&self) -> Duration {
        let pods = self.api.store.list::<Pod>();
        let of_mounters = pods.iter().filter(|pod| is_mounter_pod(pod));
        let seconds = of_mounters.filter_map(|pod| spec_of(pod).termination_grace_period_seconds);
        Duration::from_secs(seconds.max().unwrap_or(0).unsigned_abs())
    }
}
