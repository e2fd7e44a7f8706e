//! Volumes that name a claim: persistentVolumeClaim and ephemeral.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{self as api, PersistentVolume, PersistentVolumeClaim, Pod};

use super::{Volume, Volumes, containers, csi, host_path, local, network};
use crate::manifest::{Quantity, Resource};

pub fn claim_name(pod: &Pod, volume: &api::Volume) -> Option<String> {
    let generic = || volume.ephemeral.as_ref().map(|_| format!("{}-{}", pod.name(), volume.name));
    volume.persistent_volume_claim.as_ref().map(|source| source.claim_name.clone()).or_else(generic)
}

pub fn requested_size(claim: &PersistentVolumeClaim) -> Option<Quantity> {
    claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?.get("storage").map(Quantity::of)
}

pub fn bound_volume(pod: &Volumes, volume: &api::Volume) -> Result<Arc<PersistentVolume>> {
    let (store, name) = (&pod.node.store, claim_name(&pod.pod, volume).unwrap_or_default());
    let claim = store.require::<PersistentVolumeClaim>(pod.pod.namespace(), &name)?;
    let bound = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_deref());
    store.require("", bound.unwrap_or_default())
}

/// Sets up the volume behind a claim, which is bound by now.
pub async fn set_up(pod: &Volumes, volume: &api::Volume, attempt: csi::Attempt) -> Result<Volume> {
    let (persistent, name) =
        (bound_volume(pod, volume)?, claim_name(&pod.pod, volume).unwrap_or_default());
    let spec = persistent.spec.clone().unwrap_or_default();
    let read_only =
        volume.persistent_volume_claim.as_ref().and_then(|source| source.read_only) == Some(true);

    let is_block = spec.volume_mode.as_deref() == Some("Block");
    for container in containers(pod.spec()) {
        let mounted = container.volume_mounts.iter().flatten().any(|each| each.name == volume.name);
        let mapped = container.volume_devices.iter().flatten().any(|each| each.name == volume.name);
        ensure!(
            !(mounted && is_block),
            "claim {name} has volumeMode Block; list it under volumeDevices"
        );
        ensure!(
            !mapped || is_block,
            "claim {name} holds a file system; list it under volumeMounts"
        );
    }

    if spec.csi.is_some() {
        csi::publish_persistent(pod, &persistent, read_only, attempt).await
    } else if let Some(share) = network::Share::persistent(&pod.pod, &persistent, read_only) {
        share.set_up(pod).await
    } else if spec.local.is_some() {
        pod.blocking(move |pod| local::set_up(pod, &persistent, read_only)).await
    } else if let Some(source) = spec.host_path {
        pod.blocking(move |pod| host_path::set_up(&pod.node.files, &source, read_only)).await
    } else {
        bail!("{} is of a kind that is not supported; use a csi volume", persistent.key())
    }
}
