//! Removes what a cluster added to an object, so that `kubectl get -o yaml` runs as it is.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::batch::v1::JobSpec;
use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::text::Node;
use super::{Key, Kind, Object};

const METADATA: &[&str] = &[
    "uid",
    "resourceVersion",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "generation",
    "managedFields",
    "ownerReferences",
    "selfLink",
];
const ANNOTATIONS: &[&str] = &[
    // It repeats the whole object, a Secret's values included.
    "kubectl.kubernetes.io/last-applied-configuration",
    "deployment.kubernetes.io/revision",
    "deprecated.daemonset.template.generation",
    "pv.kubernetes.io/bind-completed",
    "pv.kubernetes.io/bound-by-controller",
    "volume.kubernetes.io/selected-node",
];
const JOB_LABELS: &[&str] = &[
    "controller-uid",
    "job-name",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-name",
];

/// What was dropped from all objects, for one notice.
#[derive(Debug, Default)]
pub struct Dropped(BTreeSet<&'static str>);

impl Dropped {
    pub fn note(&mut self, what: &'static str, was_there: bool) {
        if was_there {
            self.0.insert(what);
        }
    }

    pub fn notice(&self) -> Option<String> {
        let names = Vec::from_iter(self.0.iter().copied()).join(", ");
        (!names.is_empty()).then(|| format!("dropped what a cluster had set: {names}"))
    }

    /// Removes the status and the metadata that a cluster set. This goes before decoding, since a
    /// newer cluster's status has unknown fields. Returns whether the object came out of a cluster.
    pub fn strip_tree(&mut self, tree: &mut Node, kind: &str) -> bool {
        let has_status = !matches!(
            kind,
            "ConfigMap"
                | "Secret"
                | "Endpoints"
                | "CSIDriver"
                | "StorageClass"
                | "VolumeSnapshotClass"
        );
        let mut is_exported = tree.get("metadata").and_then(|it| it.string("uid")).is_some();
        let Some(entries) = tree.entries_mut() else { return false };
        if has_status && entries.remove("status").is_some_and(|status| !status.is_blank()) {
            self.note("status", true);
            is_exported = true;
        }
        if let Some(metadata) = entries.get_mut("metadata").and_then(Node::entries_mut) {
            for name in METADATA {
                self.note(name, metadata.remove(*name).is_some_and(|node| !node.is_blank()));
            }
        }
        is_exported
    }

    /// Removes the additions that only the decoded object shows. This comes after validation, so
    /// that faults keep their indexes.
    pub fn strip_object(&mut self, object: &mut Object) {
        let metadata = object.metadata_mut();
        self.note("finalizers", metadata.finalizers.take().is_some());
        let annotations = remove_keys(&mut metadata.annotations, ANNOTATIONS);
        self.note("bookkeeping annotations", annotations);
        match object {
            Object::Pod(pod) => {
                let pod = Arc::make_mut(pod);
                self.note(
                    "a Job's selector and labels",
                    remove_keys(&mut pod.metadata.labels, JOB_LABELS),
                );
                pod.spec.iter_mut().for_each(|spec| self.strip_token_volume(spec));
            }
            Object::PersistentVolume(volume) => {
                let spec = Arc::make_mut(volume).spec.as_mut();
                if let Some(claim) = spec.and_then(|spec| spec.claim_ref.as_mut()) {
                    self.note("claimRef.uid", claim.uid.take().is_some());
                    claim.resource_version = None;
                }
            }
            Object::Service(service) => {
                let spec = Arc::make_mut(service).spec.get_or_insert_default();
                self.note("clusterIP", spec.cluster_ip.take_if(|it| it != "None").is_some());
                spec.cluster_ips = None;
            }
            Object::VolumeSnapshotContent(content) => {
                let snapshot = &mut Arc::make_mut(content).spec.volume_snapshot_ref;
                self.note("volumeSnapshotRef.uid", snapshot.uid.take().is_some());
                snapshot.resource_version = None;
            }
            _ => {}
        }
    }

    /// Removes what a cluster adds, but would refuse on a new object.
    pub fn strip_refused(&mut self, object: &mut Object) {
        match object {
            Object::Pod(pod) => {
                let spec = Arc::make_mut(pod).spec.as_mut();
                let debuggers = spec.and_then(|spec| spec.ephemeral_containers.take());
                self.note("ephemeralContainers", debuggers.is_some());
            }
            Object::Job(job) => {
                let job = Arc::make_mut(job);
                if let Some(spec) = &mut job.spec {
                    self.strip_job_selector(&mut job.metadata, spec);
                }
            }
            _ => {}
        }
    }

    /// Frees a claim from a volume that was provisioned for it, unless that volume came along.
    pub fn unbind(&mut self, object: &mut Object, is_present: impl Fn(&Key) -> bool) {
        let Object::PersistentVolumeClaim(claim) = object else { return };
        let Some(spec) = &mut Arc::make_mut(claim).spec else { return };
        let lost = spec.volume_name.take_if(|name| {
            let is_provisioned =
                name.strip_prefix("pvc-").is_some_and(|uid| uuid::Uuid::try_parse(uid).is_ok());
            is_provisioned && !is_present(&Key::new(Kind::PersistentVolume, "", name))
        });
        self.note("a claim's volumeName", lost.is_some());
    }

    fn strip_job_selector(&mut self, metadata: &mut ObjectMeta, spec: &mut JobSpec) {
        if spec.manual_selector == Some(true) {
            return;
        }
        self.note("a Job's selector and labels", spec.selector.take().is_some());
        for metadata in spec.template.metadata.iter_mut().chain([metadata]) {
            remove_keys(&mut metadata.labels, JOB_LABELS);
        }
    }

    fn strip_token_volume(&mut self, spec: &mut PodSpec) {
        let Some(volumes) = &mut spec.volumes else { return };
        let tokens: Vec<String> = volumes
            .extract_if(.., |it| it.name.starts_with("kube-api-access-") && it.projected.is_some())
            .map(|volume| volume.name)
            .collect();
        self.note("the kube-api-access volume", !tokens.is_empty());
        spec.volumes.take_if(|volumes| volumes.is_empty());
        for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten())
        {
            container.volume_mounts.take_if(|mounts| {
                mounts.retain(|mount| !tokens.contains(&mount.name));
                mounts.is_empty()
            });
        }
    }
}

fn remove_keys(map: &mut Option<BTreeMap<String, String>>, keys: &[&str]) -> bool {
    let Some(entries) = map else { return false };
    let before = entries.len();
    entries.retain(|key, _| !keys.contains(&key.as_str()));
    let removed = entries.len() < before;
    map.take_if(|entries| entries.is_empty());
    removed
}
