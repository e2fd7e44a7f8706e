//! What the user is told of the containers that `sidecar` skips.
//!
//! A pod is ready when the containers that do run are, so a driver's controller can be waited for.
//! A pod in which none runs is idle: it is never ready, and nothing waits for it.

use k8s_openapi::api::core::v1::PodSpec;

pub use super::sidecar::is_skipped;
use crate::volume::containers;

/// The reason in the status of an idle pod, and of its Deployment.
pub const REASON: &str = "Skipped";
pub const WHY: &str =
    "CSI controller sidecars need the Kubernetes API, so mountlet does not start them";

/// Tells whether every container that would keep running is skipped.
pub fn is_idle(spec: &PodSpec) -> bool {
    let sidecars = spec.init_containers.iter().flatten().filter(|it| it.restart_policy.is_some());
    !spec.containers.is_empty() && spec.containers.iter().chain(sidecars).all(is_skipped)
}

/// Returns a line that names a pod's skipped containers, if it has any.
pub fn summary(spec: &PodSpec) -> Option<String> {
    let skipped = containers(spec).filter(|container| is_skipped(container));
    let names = Vec::from_iter(skipped.map(|container| container.name.as_str()));
    (!names.is_empty()).then(|| format!("skipped {}: {WHY}", names.join(", ")))
}
