//! Which PersistentVolumes are a Mounter's, and whose folders go with their claims.

use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, PersistentVolume};

use super::DRIVER;
use crate::manifest::PROVISIONED_BY;

/// Returns the source of a volume that a Mounter serves.
pub fn source(volume: &PersistentVolume) -> Option<&CSIPersistentVolumeSource> {
    volume.spec.as_ref()?.csi.as_ref().filter(|it| it.driver == DRIVER)
}

pub fn is_mounters(volume: &PersistentVolume) -> bool {
    source(volume).is_some()
}

/// Tells whether mountlet has provisioned the volume, and its policy is Delete.
pub fn goes_with_its_claim(volume: &PersistentVolume) -> bool {
    let policy = volume.spec.as_ref().and_then(|it| it.persistent_volume_reclaim_policy.as_deref());
    let provisioner = volume.metadata.annotations.as_ref().and_then(|it| it.get(PROVISIONED_BY));
    policy == Some("Delete") && provisioner.is_some_and(|it| it == DRIVER)
}
