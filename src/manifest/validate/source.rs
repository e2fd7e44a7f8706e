//! What the volumes of pods and PersistentVolumes share: one source, with its required fields.

use serde::Serialize;
use serde_json::Value;

use super::format::Format;
use crate::manifest::field::Field;

/// The sources of a pod's volume, in the order in which the API server looks. It blames all but the
/// first that it finds.
pub const OF_POD: &str = "emptyDir hostPath gitRepo gcePersistentDisk awsElasticBlockStore secret \
    nfs iscsi glusterfs flocker persistentVolumeClaim rbd cinder cephfs quobyte downwardAPI fc \
    flexVolume configMap azureFile vsphereVolume photonPersistentDisk portworxVolume azureDisk \
    storageos projected scaleIO csi ephemeral image";
pub const OF_PERSISTENT_VOLUME: &str = "hostPath gcePersistentDisk awsElasticBlockStore glusterfs \
    flocker nfs rbd quobyte cephfs iscsi cinder fc flexVolume azureFile vsphereVolume \
    photonPersistentDisk portworxVolume azureDisk scaleIO local storageos csi";

const HOST_PATH_TYPES: &[&str] = &[
    "",
    "DirectoryOrCreate",
    "Directory",
    "FileOrCreate",
    "File",
    "Socket",
    "CharDevice",
    "BlockDevice",
];

/// Checks that exactly one source is set, and validates it. `holder` has a field for each of the
/// `kinds`.
pub fn check(holder: &impl Serialize, kinds: &str, at: &Field) {
    let holder = serde_json::to_value(holder).unwrap_or_default();
    let kinds: Vec<_> = kinds.split(' ').map(|kind| (kind, !holder[kind].is_null())).collect();
    at.exactly_one(&kinds);
    for (kind, _) in kinds.into_iter().filter(|&(_, is_set)| is_set) {
        let (source, at) = (&holder[kind], at.child(kind));
        for name in required_fields(kind) {
            at.child(name).refuse_if(is_empty(&source[name]), "required");
        }
        details(kind, source, &at);
    }
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty)
}

fn required_fields(kind: &str) -> &'static [&'static str] {
    match kind {
        "hostPath" | "local" => &["path"],
        "secret" => &["secretName"],
        "configMap" => &["name"],
        "persistentVolumeClaim" => &["claimName"],
        "nfs" => &["server", "path"],
        "glusterfs" => &["endpoints", "path"],
        "iscsi" => &["targetPortal", "iqn"],
        "rbd" => &["monitors", "image"],
        "cephfs" => &["monitors"],
        "gitRepo" => &["repository"],
        "flexVolume" => &["driver"],
        "gcePersistentDisk" => &["pdName"],
        "awsElasticBlockStore" | "cinder" | "portworxVolume" => &["volumeID"],
        "azureFile" => &["secretName", "shareName"],
        "azureDisk" => &["diskName", "diskURI"],
        "vsphereVolume" => &["volumePath"],
        "photonPersistentDisk" => &["pdID"],
        "quobyte" => &["registry", "volume"],
        "scaleIO" => &["gateway", "system", "volumeName"],
        "storageos" => &["volumeName"],
        _ => &[],
    }
}

fn details(kind: &str, source: &Value, at: &Field) {
    let text = |name: &str| source[name].as_str().unwrap_or_default();
    let is_set = |name| (name, !is_empty(&source[name]));
    match kind {
        "hostPath" => {
            at.child("path").no_backsteps(text("path"));
            at.child("type").one_of(text("type"), HOST_PATH_TYPES);
        }
        "local" => at.child("path").no_backsteps(text("path")),
        "nfs" => {
            let is_relative = !text("path").is_empty() && !text("path").starts_with('/');
            at.child("path").refuse_if(is_relative, "must be an absolute path");
        }
        "glusterfs" => {
            if let Some(namespace) = source["endpointsNamespace"].as_str() {
                at.child("endpointsNamespace").format(namespace, Format::Label);
            }
        }
        "gitRepo" => at.child("directory").descending(text("directory")),
        "iscsi" => {
            let iqn = text("iqn");
            let is_known = ["iqn", "eui", "naa"].iter().any(|prefix| iqn.starts_with(prefix));
            at.child("iqn")
                .refuse_if(!iqn.is_empty() && !is_known, "must start with iqn, eui or naa");
            at.child("lun").within(source["lun"].as_i64(), 0..=255);
            let uses_chap =
                source["chapAuthDiscovery"] == true || source["chapAuthSession"] == true;
            let is_missing = uses_chap && source["secretRef"].is_null();
            at.child("secretRef").refuse_if(is_missing, "required for CHAP");
        }
        "fc" => {
            at.clone()
                .reported_at(&at.child("targetWWNs"))
                .exactly_one(&["targetWWNs", "wwids"].map(is_set));
            if !is_empty(&source["targetWWNs"]) {
                at.child("lun").refuse_if(source["lun"].is_null(), "required with targetWWNs");
                at.child("lun").within(source["lun"].as_i64(), 0..=255);
            }
        }
        "flocker" => at.exactly_one(&["datasetName", "datasetUUID"].map(is_set)),
        "gcePersistentDisk" | "awsElasticBlockStore" => {
            at.child("partition").within(source["partition"].as_i64(), 0..=255);
        }
        _ => {}
    }
}
