//! Objects for the controller's unit tests.

use k8s_openapi::api::core::v1::PersistentVolume;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::volume::FINALIZER;
use crate::manifest::PROVISIONED_BY;
use crate::manifest::mounter::DRIVER;

pub fn object<K: DeserializeOwned>(value: Value) -> K {
    serde_json::from_value(value).unwrap()
}

/// Applies a merge patch.
pub fn changed<K: Serialize + DeserializeOwned>(original: K, changes: Value) -> K {
    fn merge(target: &mut Value, changes: Value) {
        let Value::Object(changes) = changes else { return *target = changes };
        for (key, change) in changes {
            if change.is_null() {
                target.as_object_mut().unwrap().remove(&key);
            } else {
                merge(&mut target[key], change);
            }
        }
    }
    let mut value = json!(original);
    merge(&mut value, changes);
    object(value)
}

/// A provisioned volume with the policy Delete, whose claim is gone.
pub fn released(name: &str, folder: &str) -> PersistentVolume {
    object(json!({
        "metadata": {
            "name": name, "uid": format!("uid-{name}"),
            "annotations": {PROVISIONED_BY: DRIVER}, "finalizers": [FINALIZER],
        },
        "spec": {
            "persistentVolumeReclaimPolicy": "Delete",
            "claimRef": {"namespace": "team", "name": "data", "uid": "1"},
            "mountOptions": ["ro"],
            "csi": {
                "driver": DRIVER, "volumeHandle": name,
                "nodePublishSecretRef": {"namespace": "team", "name": "login"},
                "volumeAttributes": {"mounter": "m", "mountlet.dev/subDir": folder, "mountlet.dev/holder": name},
            },
        },
        "status": {"phase": "Released"},
    }))
}
