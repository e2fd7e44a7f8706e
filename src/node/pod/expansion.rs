//! The node's step in the expansion of a pod's claims.

use anyhow::Context;
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::{self as api, PersistentVolumeClaim as Claim};
use tokio::time::Instant;

use super::Worker;
use crate::manifest::mounter::DRIVER;
use crate::manifest::{Key, Kind, Quantity, Resource};
use crate::node::claims::expansion;
use crate::node::object::size_due_on_node;
use crate::node::retry::BACKOFF;
use crate::volume::claim_name;

impl Worker {
    /// Returns a volume's claim and its new size, if the controller has done its step.
    pub(super) fn expansion_due(&self, volume: &api::Volume) -> Option<(Key, Quantity)> {
        let pod = self.pod();
        let claim =
            self.context.api.store.get::<Claim>(pod.namespace(), &claim_name(&pod, volume)?)?;
        Some((claim.key(), size_due_on_node(&claim)?))
    }

    /// Makes one attempt, and returns whether it has worked.
    pub(super) async fn expand(&self, volume: &api::Volume, claim: &Key, size: Quantity) -> bool {
        let api = &self.context.api;
        let attempt = async {
            let ready = self.volumes().zip(self.volume(&volume.name));
            let (volumes, published) = ready.context("it is not published")?;
            volumes.expand(volume, &published, size.value()).await?;
            expansion::finish(api, claim, size)
        };
        let Err(error) = attempt.await else { return true };
        let error = error.context(format!("volume {} cannot be expanded", volume.name));
        api.events.record(claim, true, "FileSystemResizeFailed", format!("{error:#}"));
        api.events.warn(&self.key, "FileSystemResizeFailed", error);
        false
    }

    pub(super) async fn follow_expansions(&self) {
        let Some(volumes) = self.volumes() else { return };
        // A Mounter's volume has no such step.
        let may_grow = |volume: &&api::Volume| {
            volume.csi.is_none() && volumes.driver_of(volume).is_some_and(|it| it != DRIVER)
        };
        join_all(volumes.used().filter(may_grow).map(|it| self.follow_expansion(it))).await;
    }

    async fn follow_expansion(&self, volume: &api::Volume) {
        let store = &self.context.api.store;
        let mut claims = store.watch(&[Kind::PersistentVolumeClaim]);
        let (mut due, mut backoff) = (None, BACKOFF);
        loop {
            // Another node's success takes the size out of the claim, but not off this node.
            due = self.expansion_due(volume).or(due);
            let Some((claim, size)) = &due else {
                claims.next().await;
                continue;
            };
            let mut corrections = store.watch(&[]).and(&self.context.api.corrected);
            if self.expand(volume, claim, *size).await {
                (due, backoff) = (None, BACKOFF);
            } else {
                corrections.next_before(Some(Instant::now() + backoff.next())).await;
            }
        }
    }
}
