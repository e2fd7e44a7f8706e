//! Tells a slip in `kind` or `apiVersion` from a kind that mountlet has no use for.

use super::field::Field;
use super::problem::closest;
use super::{Kind, snapshot};

/// Every kind that Kubernetes serves in these groups, beside those of [`Kind`].
const OTHER_KINDS: &[(&str, &[&str])] = &[
    (
        "v1",
        &[
            "Binding",
            "ComponentStatus",
            "Event",
            "LimitRange",
            "List",
            "Namespace",
            "Node",
            "PodTemplate",
            "ReplicationController",
            "ResourceQuota",
            "ServiceAccount",
        ],
    ),
    ("apps/v1", &["ControllerRevision", "ReplicaSet"]),
    ("batch/v1", &["CronJob"]),
    ("rbac.authorization.k8s.io/v1", &["ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding"]),
    (
        "storage.k8s.io/v1",
        &["CSINode", "CSIStorageCapacity", "VolumeAttachment", "VolumeAttributesClass"],
    ),
];

/// The short names of kinds, which kubectl takes on its command line, but not in a manifest.
const SHORT_NAMES: &[(&str, &str)] = &[
    ("cm", "ConfigMap"),
    ("deploy", "Deployment"),
    ("ds", "DaemonSet"),
    ("pv", "PersistentVolume"),
    ("pvc", "PersistentVolumeClaim"),
    ("sc", "StorageClass"),
    ("sts", "StatefulSet"),
    ("svc", "Service"),
];

/// Each known kind, after its apiVersion.
fn known() -> impl Iterator<Item = (&'static str, &'static str)> {
    let own = Kind::ALL.iter().map(|kind| (kind.api_version(), kind.name()));
    let others =
        OTHER_KINDS.iter().flat_map(|&(version, kinds)| kinds.iter().map(move |&it| (version, it)));
    own.chain(others)
}

pub fn api_version_of(kind: &str) -> Option<&'static str> {
    known().find(|&(_, name)| name == kind).map(|(api_version, _)| api_version)
}

/// Whether `api_version` is `known`, or a slip for it. A custom resource may share the name of a
/// built-in kind, but its group is a domain of its own.
pub fn is_meant_as(api_version: &str, known: &str) -> bool {
    let (group, known_group) = (group_of(api_version), group_of(known));
    // Drivers still ship the early versions of these, which only a cluster's own CRDs can judge.
    if group == snapshot::GROUP && (api_version.contains("beta") || api_version.contains("alpha")) {
        return false;
    }
    !api_version.contains('.') || strsim::osa_distance(group, known_group) <= 2
}

fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or(api_version, |(group, _)| group)
}

/// Notes a wrong apiVersion of a known kind, or a kind that its group does not have.
pub fn check(api_version: &str, kind: &str, at: &Field) {
    if let Some(right) = api_version_of(kind) {
        // This one is still served in beta, where that is switched on.
        let is_excused = kind == "VolumeAttributesClass";
        if api_version != right && is_meant_as(api_version, right) && !is_excused {
            let message = format!("{api_version:?} has no {kind}");
            at.child("apiVersion").refuse_with(message, format!("write apiVersion: {right}"));
        }
    } else if known().any(|(known, _)| known == api_version) {
        let short = SHORT_NAMES.iter().find(|(short, _)| kind.eq_ignore_ascii_case(short));
        let meant = short.map(|&(_, name)| name).or_else(|| closest(kind, known().map(|it| it.1)));
        let cure = meant.map_or_else(
            || "check the spelling, and the apiVersion".to_owned(),
            |meant| format!("did you mean {meant}?"),
        );
        at.child("kind").refuse_with(format!("{api_version} has no kind {kind:?}"), cure);
    }
}
