//! Taking everything down, in the order of who needs whom.
//!
//! Consumers stop and are unpublished, then their claims are released, and only then do the pods
//! that provided their volumes stop.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use tokio::time::Instant;

use super::control::{is_deleting, is_foreground};
use super::doubts::{Doubts, Lost};
use super::engine::Engine;
use super::mounters::{consumer_test, is_mounter_pod};
use super::prospects::uses_propagation;
use super::waits::Step;
use crate::manifest::{Kind, Propagation, Resource};
use crate::report;
use crate::volume::{claim_name, spec_of};

#[derive(Clone, Copy)]
pub struct Shutdown {
    /// Whether claims stay, other than those that go with their pod.
    pub keep_claims: bool,
    /// A limit on the pods' grace periods.
    pub grace: Option<i64>,
    /// How long a driver gets to undo a volume.
    pub patience: Duration,
}

impl Engine {
    /// Deletes every pod and releases the claims. It is an error if something had to be given up.
    pub(super) async fn wind_up(&self, how: Shutdown) -> Result<()> {
        self.closing.store(true, Ordering::Relaxed);
        let mut changes = self
            .store
            .watch(&[Kind::Pod, Kind::PersistentVolumeClaim])
            .and(&self.waits.changed)
            .and(&self.holds.changed)
            .paced(&self.store);
        let mut doubts = Doubts::default();
        loop {
            let (pods, claims) =
                (self.store.list::<Pod>(), self.store.list::<PersistentVolumeClaim>());
            let mut busy = pods.iter().any(|pod| is_deleting(&**pod));
            for claim in
                claims.iter().filter(|claim| !self.waits.abandoned.borrow().contains(&claim.key()))
            {
                let mut owners = claim.metadata.owner_references.iter().flatten();
                if !how.keep_claims
                    || is_deleting(&**claim)
                    || owners.any(|owner| owner.kind == "Pod")
                {
                    self.delete(&claim.key(), None)?;
                    busy |= !self.holds.is_claim_held(&claim.key());
                }
            }
            // A claim that is being released may need any driver, but none needs a plain consumer.
            let stages: Vec<u8> = pods.iter().map(|pod| self.stage(pod, &pods)).collect();
            let Some(current) = (if busy { Some(0) } else { stages.iter().copied().min() }) else {
                break;
            };
            for (pod, _) in pods.iter().zip(stages).filter(|(_, stage)| *stage <= current) {
                let own = spec_of(pod).termination_grace_period_seconds;
                self.delete(&pod.key(), how.grace.filter(|&limit| Some(limit) < own))?;
            }
            let due = self.give_up_on_the_hopeless(&mut doubts, how);
            changes.next_before(due).await;
        }
        let abandoned = self.waits.abandoned.borrow().len();
        ensure!(
            abandoned == 0,
            "the teardown is incomplete: a driver may still hold volumes of this node"
        );
        Ok(())
    }

    /// Pods of a lower stage stop first.
    fn stage(&self, pod: &Pod, all: &[Arc<Pod>]) -> u8 {
        // Their driver deletes them, once their volumes are unpublished.
        if is_mounter_pod(pod) {
            return 4;
        }
        let has_provided_volume = spec_of(pod).volumes.iter().flatten().any(|volume| {
            volume.csi.is_some()
                || volume.nfs.is_some()
                || volume.glusterfs.is_some()
                || claim_name(pod, volume).is_some()
        });
        let is_consumer = is_foreground(pod)
            || has_provided_volume
            || uses_propagation(pod, Propagation::HostToContainer);
        match (self.may_provide(pod), is_consumer) {
            (false, true) => 0,
            (true, _) if all.iter().any(|other| self.needs(other, pod)) => 3,
            (true, true) => 1,
            (_, false) => 2,
        }
    }

    /// Returns when to look again.
    fn give_up_on_the_hopeless(&self, doubts: &mut Doubts, how: Shutdown) -> Option<Instant> {
        let mut waits = self.waits.all();
        // A Mounter's flush has a limit of its own, and is cut short only in a hurry.
        let is_consumer = consumer_test(self);
        waits.retain(|(key, _, wait)| {
            let pod = self.store.get::<Pod>(&key.namespace, &key.name);
            wait.failed || how.grace == Some(0) || !pod.is_some_and(|pod| is_consumer(&pod))
        });
        waits.retain(|(key, step, _)| {
            *step == Step::Undo && !self.waits.abandoned.borrow().contains(key)
        });
        for (key, _, wait) in waits.iter().filter(|(.., wait)| wait.failed) {
            doubts.mention(key, &wait.message, report::warning);
        }
        let (lost, due) = doubts.judge(self, waits, how.patience);
        for Lost { key, wait, .. } in lost {
            report::error(format_args!("{key}: giving up: {}", wait.message));
            self.waits.abandoned.send_modify(|keys| keys.extend([key]));
            self.waits.changed.send_replace(());
        }
        due
    }
}
