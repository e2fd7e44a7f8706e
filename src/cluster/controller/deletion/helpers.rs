//! The helpers of a deletion: a volume, a claim and a pod, which all have one name.
//!
//! The admission policies in `install.yaml` let the controller make these, and nothing like them.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod, PodSpec};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::driver::NAMESPACE;
use crate::manifest::mounter::attributes::{DELETE, Deletion};
use crate::manifest::mounter::volumes;

/// Marks a helper. Its value is the uid of the volume that is being deleted.
pub const LABEL: &str = "mountlet.dev/deletes";
const PREFIX: &str = "mountlet-delete-";

/// Those helpers of a volume that exist.
#[derive(Clone, Default)]
pub struct Helpers {
    pub volume: Option<Arc<PersistentVolume>>,
    pub claim: Option<Arc<PersistentVolumeClaim>>,
    pub pod: Option<Arc<Pod>>,
}

impl Helpers {
    pub fn is_empty(&self) -> bool {
        self.volume.is_none() && self.claim.is_none() && self.pod.is_none()
    }

    /// Returns what the helper volume asks of the driver.
    pub fn deletion(&self) -> Option<Deletion> {
        let source = volumes::source(self.volume.as_ref()?)?;
        Deletion::named(source.volume_attributes.as_ref()?.get(DELETE)?)
    }
}

pub fn name_for(owner: &PersistentVolume) -> String {
    format!("{PREFIX}{}", owner.uid().unwrap_or_default())
}

pub fn is_name(name: &str) -> bool {
    name.starts_with(PREFIX)
}

/// Returns the name of the volume that an object helps to delete.
pub fn owner_of(object: &impl Resource) -> Option<&str> {
    let uid = object.labels().get(LABEL)?;
    object.owner_references().iter().find(|it| it.uid == *uid).map(|it| it.name.as_str())
}

pub fn volume_for(owner: &PersistentVolume, deletion: Deletion) -> PersistentVolume {
    let name = name_for(owner);
    let mut source = volumes::source(owner).cloned().unwrap_or_default();
    source.volume_handle = format!("{name}-{}", deletion.name());
    source.read_only = None;
    let attributes = source.volume_attributes.get_or_insert_default();
    attributes.insert(DELETE.to_owned(), deletion.name().to_owned());
    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1"},
        "claimRef": {"namespace": NAMESPACE, "name": name},
        "csi": source,
        "nodeAffinity": owner.spec.as_ref().map(|it| &it.node_affinity),
        "persistentVolumeReclaimPolicy": "Retain",
    });
    helper(owner, spec)
}

pub fn claim_for(owner: &PersistentVolume) -> PersistentVolumeClaim {
    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1"}},
        "storageClassName": "",
        "volumeName": name_for(owner),
    });
    helper(owner, spec)
}

/// Returns a pod that can run wherever the controller's own can.
pub fn pod_for(owner: &PersistentVolume, own: &PodSpec) -> Pod {
    let container = own.containers.iter().find(|it| it.name == "controller");
    let container = container.or(own.containers.first());
    let spec = json!({
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "dnsPolicy": "Default",
        "enableServiceLinks": false,
        "terminationGracePeriodSeconds": 1,
        "imagePullSecrets": own.image_pull_secrets,
        "nodeSelector": own.node_selector,
        "affinity": {"nodeAffinity": own.affinity.as_ref().map(|it| &it.node_affinity)},
        "tolerations": own.tolerations,
        "containers": [{
            "name": "delete",
            "image": container.map(|it| &it.image),
            "imagePullPolicy": container.map(|it| &it.image_pull_policy),
            "command": ["mountlet", "--version"],
            "resources": {"requests": {"cpu": "1m", "memory": "16Mi"}},
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": 65532,
                "runAsGroup": 65532,
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "volumeMounts": [{"name": "volume", "mountPath": "/volume"}],
        }],
        "volumes": [{"name": "volume", "persistentVolumeClaim": {"claimName": name_for(owner)}}],
    });
    helper(owner, spec)
}

/// As they have an owner, Kubernetes removes the helpers of a volume that was removed by force.
fn helper<K: DeserializeOwned>(owner: &PersistentVolume, spec: Value) -> K {
    let metadata = json!({
        "name": name_for(owner),
        "labels": {LABEL: owner.uid()},
        "ownerReferences": Vec::from_iter(owner.controller_owner_ref(&())),
    });
    serde_json::from_value(json!({"metadata": metadata, "spec": spec}))
        .expect("a helper has the fields of its kind")
}

#[cfg(test)]
mod tests {
    use super::super::super::fixtures::released;
    use super::super::super::volume;
    use super::*;

    #[test]
    fn a_helper_volume_has_the_store_and_the_secret_and_nothing_else() {
        let owner = released("a", "f");
        let helper = volume_for(&owner, Deletion::Hold);
        let (own, owners) = (volumes::source(&helper).unwrap(), volumes::source(&owner).unwrap());
        assert_eq!(own.node_publish_secret_ref, owners.node_publish_secret_ref);
        assert_ne!(own.volume_handle, owners.volume_handle);
        assert_eq!(helper.spec.as_ref().unwrap().mount_options, None);
        assert_eq!((owner_of(&helper), volume::deletable(&helper)), (Some("a"), None));
        let helpers = Helpers { volume: Some(helper.into()), ..Default::default() };
        assert_eq!(helpers.deletion(), Some(Deletion::Hold));
    }
}
