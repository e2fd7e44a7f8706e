//! Taking everything down, in the order of who needs whom.
//!
//! Consumers stop and are unpublished, then their claims are released, and only then do the pods
//! that provided their volumes stop.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use tokio::time::Instant;

use super::abilities::mounter_consumers;
use super::api_server::{ApiServer, NO_GRACE};
use super::forecast::Forecast;
use super::object::is_deleting;
use super::reservations::Reservations;
use super::stalls::{Stall, StallDetector};
use super::teardown_order::{StopOrder, TeardownOrder};
use super::waits::{Step, Waits};
use crate::manifest::{Kind, Resource};
use crate::report;
use crate::volume::spec_of;

/// The terms on which a node is taken down.
#[derive(Clone, Copy)]
pub struct Terms {
    /// Whether claims stay, other than those that go with their pod.
    pub keep_claims: bool,
    /// A limit on the pods' grace periods, in seconds.
    pub grace: Option<i64>,
    /// How long a driver gets to undo a volume.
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
            .watch(&[Kind::Pod, Kind::PersistentVolumeClaim])
            .and(&self.waits.changed)
            .and(&self.reservations.changed)
            .paced(store);
        let mut stalls = StallDetector::default();
        loop {
            let pods = store.list::<Pod>();
            let is_releasing = self.delete_claims(terms)?;
            let places: Vec<_> = pods.iter().map(|pod| self.order.place_of(pod, &pods)).collect();
            // A volume that is being undone may need any driver, but none needs a plain consumer.
            let is_busy = is_releasing || pods.iter().any(|pod| is_deleting(&**pod));
            let next =
                if is_busy { Some(StopOrder::Consumer) } else { places.iter().copied().min() };
            let Some(next) = next else { break };
            for (pod, _) in pods.iter().zip(places).filter(|(_, place)| *place <= next) {
                let own = spec_of(pod).termination_grace_period_seconds;
                self.api.delete(&pod.key(), terms.grace.filter(|&limit| Some(limit) < own))?;
            }
            let due = self.give_up_on_stalls(&mut stalls, terms);
            changes.next_before(due).await;
        }
        ensure!(
            !self.waits.has_abandoned_any(),
            "the teardown is incomplete: a driver may still hold volumes of this node"
        );
        Ok(())
    }

    /// Deletes the claims that are to go. Returns whether one is being released now.
    fn delete_claims(&self, terms: Terms) -> Result<bool> {
        let mut is_releasing = false;
        for claim in self.api.store.list::<PersistentVolumeClaim>() {
            let mut owners = claim.metadata.owner_references.iter().flatten();
            let is_to_go =
                !terms.keep_claims || is_deleting(&*claim) || owners.any(|it| it.kind == "Pod");
            if is_to_go && !self.waits.is_abandoned(&claim.key()) {
                self.api.delete(&claim.key(), None)?;
                is_releasing |= !self.reservations.is_claim_reserved(&claim.key());
            }
        }
        Ok(is_releasing)
    }

    /// Abandons the teardowns that have stalled. Returns when to look again.
    fn give_up_on_stalls(&self, stalls: &mut StallDetector, terms: Terms) -> Option<Instant> {
        let mut waits = self.waits.all();
        waits.retain(|(key, step, _)| *step == Step::Undo && !self.waits.is_abandoned(key));
        // A Mounter's flush has a limit of its own, and is cut short only in a hurry.
        let is_consumer = mounter_consumers(&self.api.store);
        waits.retain(|(key, _, wait)| {
            let pod = self.api.store.get::<Pod>(&key.namespace, &key.name);
            wait.failed || terms.grace == Some(NO_GRACE) || !pod.is_some_and(|it| is_consumer(&it))
        });
        for (key, _, wait) in waits.iter().filter(|(.., wait)| wait.failed) {
            stalls.mention(key, &wait.message, report::warning);
        }
        let (stalled, due) = stalls.detect(&self.forecast, waits, terms.patience);
        for Stall { key, wait, .. } in stalled {
            report::error(format_args!("{key}: giving up: {}", wait.message));
            self.waits.abandon([key]);
        }
        due
    }
}
