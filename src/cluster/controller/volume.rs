//! Questions about PersistentVolumes.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume};
use kube::ResourceExt;

use crate::manifest::mounter::attributes::{Attributes, DELETE};
use crate::manifest::mounter::volumes::{goes_with_its_claim, source};

/// Keeps a volume with the policy Delete until its folder is gone.
pub const FINALIZER: &str = "mountlet.dev/delete-folder";

pub fn phase(volume: &PersistentVolume) -> &str {
    volume.status.as_ref().and_then(|it| it.phase.as_deref()).unwrap_or_default()
}

/// Returns the claim that a volume is or was bound to. A mere reservation has no uid.
pub fn claim_of(volume: &PersistentVolume) -> Option<&ObjectReference> {
    volume.spec.as_ref()?.claim_ref.as_ref().filter(|it| it.uid.is_some())
}

/// Returns the attributes of a volume that pods can use, which a helper volume is not.
pub fn attributes(volume: &PersistentVolume) -> Option<Attributes> {
    let all = source(volume)?.volume_attributes.as_ref().filter(|it| !it.contains_key(DELETE))?;
    Attributes::of(all).ok()
}

/// Returns the attributes of a volume whose folder is to go with its claim.
pub fn deletable(volume: &PersistentVolume) -> Option<Attributes> {
    attributes(volume).filter(|it| it.holder.is_some() && goes_with_its_claim(volume))
}

/// Returns the attributes of a volume whose folder is to go now.
pub fn due(volume: &PersistentVolume) -> Option<Attributes> {
    (phase(volume) == "Released" && claim_of(volume).is_some()).then(|| deletable(volume))?
}

/// Returns the name of another volume that still needs the folder of `volume`, or a part of it.
pub fn sharer(volume: &PersistentVolume, all: &[Arc<PersistentVolume>]) -> Option<String> {
    let own = attributes(volume)?;
    let others = all.iter().filter(|it| it.metadata.name != volume.metadata.name);
    let mut overlapping = others.filter(|it| attributes(it).is_some_and(|it| it.overlaps(&own)));
    overlapping.find(|it| due(it).is_none()).map(|it| it.name_any())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::fixtures::{changed, released};
    use super::*;
    use crate::manifest::PROVISIONED_BY;

    #[test]
    fn only_a_released_volume_of_our_own_making_is_due() {
        assert!(due(&released("a", "f")).is_some());
        for changes in [
            json!({"status": {"phase": "Bound"}}),
            json!({"status": {"phase": "Available"}}),
            json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}),
            json!({"spec": {"claimRef": {"uid": null}}}),
            json!({"spec": {"csi": {"driver": "other"}}}),
            json!({"spec": {"csi": {"volumeAttributes": {"mountlet.dev/holder": null}}}}),
            json!({"metadata": {"annotations": {PROVISIONED_BY: "other"}}}),
            json!({"metadata": {"annotations": null}}),
        ] {
            assert_eq!(due(&changed(released("a", "f"), changes.clone())), None, "{changes}");
        }
    }

    #[test]
    fn a_folder_is_shared_with_any_volume_that_stays() {
        let retained = json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}});
        let helper = json!({"spec": {"csi": {"volumeAttributes": {DELETE: "Folder"}}}});
        for (folder, changes, is_shared) in [
            ("f", json!({"status": {"phase": "Bound"}}), true),
            ("f/inner", retained.clone(), true),
            ("f", json!({"metadata": {"annotations": null}}), true),
            ("f", json!({}), false),
            ("f", helper, false),
            ("g", retained, false),
        ] {
            let all = [released("a", "f"), changed(released("b", folder), changes.clone())];
            let all = all.map(Arc::new);
            assert_eq!(sharer(&all[0], &all).is_some(), is_shared, "{folder} {changes}");
        }
    }
}
