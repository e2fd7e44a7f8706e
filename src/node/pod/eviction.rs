//! The limits that end a whole pod: its deadline, and its use of the disk.

use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1 as api;

use super::{Failure, Worker, changed};
use crate::backoff::Backoff;
use crate::linux::walk;
use crate::manifest::Quantity;
use crate::node::object::remaining;
use crate::volume::{containers, spec_of};

/// The pauses between two measurements of a pod's disk use, whose growth the kernel does not
/// announce: short at first, and then as long as the kubelet's.
const MEASUREMENTS: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));

struct DiskLimit {
    what: String,
    trees: Vec<PathBuf>,
    bytes: i64,
}

impl DiskLimit {
    /// Fails if a part could not be measured, unless the rest is too much already.
    fn is_exceeded(&self) -> Result<bool> {
        let (mut used, mut measured) = (0, Ok(false));
        for tree in &self.trees {
            // A container's layer goes with the container.
            if let Err(error) = walk::add_disk_usage(tree, &mut used)
                && tree.try_exists().unwrap_or(true)
            {
                measured = Err(error);
            }
        }
        if used > self.bytes { Ok(true) } else { measured }
    }
}

impl Worker {
    pub(super) async fn enforce_limits(self: &Arc<Self>) -> Failure {
        tokio::select! {
            failure = self.pass_deadline() => failure,
            failure = self.outgrow_disk() => failure,
        }
    }

    async fn pass_deadline(&self) -> Failure {
        let mut desired = self.desired.subscribe();
        loop {
            let Some(seconds) = spec_of(&self.pod()).active_deadline_seconds else {
                changed(&mut desired).await;
                continue;
            };
            let left = remaining(
                &self.state.borrow().start_time,
                Duration::from_secs(seconds.unsigned_abs()),
            );
            if tokio::time::timeout(left, desired.changed()).await.is_err() {
                let message = format!("it has passed its activeDeadlineSeconds of {seconds}");
                return Failure { reason: "DeadlineExceeded", message };
            }
        }
    }

    async fn outgrow_disk(self: &Arc<Self>) -> Failure {
        let mut pauses = MEASUREMENTS;
        loop {
            pauses.sleep().await;
            let limits = self.disk_limits();
            if limits.is_empty() {
                return pending().await;
            }
            for limit in limits {
                let (what, bytes) = (limit.what.clone(), limit.bytes);
                match self.blocking(move |_| limit.is_exceeded()).await {
                    Ok(false) => {}
                    Ok(true) => {
                        let message = format!(
                            "it was evicted, as it uses more than the {bytes} bytes of {what}"
                        );
                        return Failure { reason: "Evicted", message };
                    }
                    Err(error) => {
                        let error = error.context(format!("{what} cannot be checked now"));
                        self.context.api.events.warn(&self.key, "FailedMeasurement", error);
                    }
                }
            }
        }
    }

    fn disk_limits(&self) -> Vec<DiskLimit> {
        let (pod, mut limits) = (self.pod(), Vec::new());
        let mut everything = Vec::new();
        for volume in spec_of(&pod).volumes.iter().flatten() {
            let Some(source) = volume
                .empty_dir
                .as_ref()
                .filter(|source| source.medium.as_deref() != Some("Memory"))
            else {
                continue;
            };
            let ready = self.node.get().zip(self.volume(&volume.name));
            let trees = Vec::from_iter(ready.map(|(node, ready)| node.files.locate(&ready.path)));
            everything.extend(trees.clone());
            let what = format!("the sizeLimit of volume {}", volume.name);
            limits.extend(source.size_limit.as_ref().map(|size| DiskLimit {
                what,
                trees,
                bytes: Quantity::of(size).value(),
            }));
        }
        let mut total = 0i64;
        for spec in containers(spec_of(&pod)) {
            let running = storage_limit(spec).and_then(|_| self.running(&spec.name));
            let trees = Vec::from_iter(running.map(|container| container.writable_layer()));
            everything.extend(trees.clone());
            let what = format!("limits.ephemeral-storage of container {}", spec.name);
            limits.extend(storage_limit(spec).map(|bytes| DiskLimit { what, trees, bytes }));
            total = total.saturating_add(storage_limit(spec).unwrap_or(0));
        }
        limits.push(DiskLimit {
            what: "its containers' limits.ephemeral-storage".into(),
            trees: everything,
            bytes: total,
        });
        limits.retain(|limit| limit.bytes > 0);
        limits
    }
}

fn storage_limit(container: &api::Container) -> Option<i64> {
    Some(
        Quantity::of(container.resources.as_ref()?.limits.as_ref()?.get("ephemeral-storage")?)
            .value(),
    )
}
