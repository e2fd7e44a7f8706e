//! Questions that can be answered from one object alone.

use std::net::Ipv4Addr;
use std::time::Duration;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim as Claim, Pod, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use crate::manifest::{Quantity, Resource};

/// The state of a claim whose volume the controller has expanded, and no node yet.
pub const NODE_STEP_IS_DUE: &str = "NodeResizePending";

/// Returns the uid of the object that made this one.
pub fn owner_of(resource: &impl Resource) -> Option<&str> {
    Some(&resource.metadata().owner_references.as_ref()?.first()?.uid)
}

pub fn is_deleting(resource: &impl Resource) -> bool {
    resource.metadata().deletion_timestamp.is_some()
}

pub fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

pub fn has_finished(pod: &Pod) -> bool {
    matches!(phase(pod), "Succeeded" | "Failed")
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Tells whether a run lasts as long as this pod: it stands alone, or belongs to a Job.
pub fn is_foreground(pod: &Pod) -> bool {
    pod.metadata.owner_references.iter().flatten().all(|owner| owner.kind == "Job")
}

pub fn is_mounter_pod(pod: &Pod) -> bool {
    crate::driver::volume_of(pod).is_some()
}

/// Returns what is left of a period that began at `start`.
pub fn remaining(start: &Time, period: Duration) -> Duration {
    period.saturating_sub(Timestamp::now().duration_since(start.0).try_into().unwrap_or_default())
}

/// Tells whether a CSI driver has a say in a volume's release.
pub fn has_driver(volume: &PersistentVolume) -> bool {
    volume.spec.as_ref().is_some_and(|spec| spec.csi.is_some())
}

pub fn is_bound(claim: &Claim) -> bool {
    claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"))
}

/// Returns the size that the controller has given a bound claim's volume.
pub fn granted_size(claim: &Claim) -> Option<Quantity> {
    let capacity = || claim.status.as_ref()?.capacity.as_ref()?.get("storage").map(Quantity::of);
    size_due_on_node(claim).or_else(capacity)
}

/// Returns the size that a node has yet to expand the claim's volume to.
pub fn size_due_on_node(claim: &Claim) -> Option<Quantity> {
    let status = claim.status.as_ref()?;
    let state = status.allocated_resource_statuses.as_ref()?.get("storage")?;
    let size = status.allocated_resources.as_ref()?.get("storage")?;
    (state == NODE_STEP_IS_DUE).then(|| Quantity::of(size))
}

pub fn is_headless(service: &Service) -> bool {
    service.spec.as_ref().is_some_and(|spec| spec.cluster_ip.as_deref() == Some("None"))
}

pub fn is_external_name(service: &Service) -> bool {
    service.spec.as_ref().is_some_and(|spec| spec.type_.as_deref() == Some("ExternalName"))
}

pub fn cluster_ip(service: &Service) -> Option<Ipv4Addr> {
    service.spec.as_ref()?.cluster_ip.as_ref()?.parse().ok()
}

pub fn selects(service: &Service, pod: &Pod) -> bool {
    let selector = service.spec.as_ref().and_then(|spec| spec.selector.as_ref());
    let has =
        |(key, value)| pod.metadata.labels.as_ref().and_then(|all| all.get(key)) == Some(value);
    service.namespace() == pod.namespace()
        && selector.is_some_and(|it| !it.is_empty() && it.iter().all(has))
}
