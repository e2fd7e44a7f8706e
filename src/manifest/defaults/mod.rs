//! The values that the API server fills in.

mod pod;

use std::sync::Arc;

use k8s_openapi::ByteString;
use k8s_openapi::api::apps::v1::{DaemonSetSpec, DeploymentSpec, ReplicaSet, StatefulSetSpec};
use k8s_openapi::api::batch::v1::{CronJob, JobSpec};
use k8s_openapi::api::core::v1::{
    Endpoints, PersistentVolumeClaimSpec, PersistentVolumeSpec, PodTemplateSpec,
    ReplicationController, Secret, ServiceSpec, TypedLocalObjectReference, TypedObjectReference,
};
use k8s_openapi::api::storage::v1::{CSIDriverSpec, StorageClass};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

pub use pod::spec as pod_spec;

use super::{Object, text_of};

/// Fills in an object's defaults. Afterwards, every `spec` is present.
pub fn object(object: &mut Object) {
    match object {
        Object::ConfigMap(_)
        | Object::Mounter(_)
        | Object::VolumeSnapshotClass(_)
        | Object::VolumeSnapshotContent(_)
        | Object::VolumeSnapshot(_) => {}
        Object::Secret(it) => secret(Arc::make_mut(it)),
        Object::Endpoints(it) => endpoints(Arc::make_mut(it)),
        Object::Service(it) => service(Arc::make_mut(it).spec.get_or_insert_default()),
        Object::CSIDriver(it) => csi_driver(&mut Arc::make_mut(it).spec),
        Object::StorageClass(it) => storage_class(Arc::make_mut(it)),
        Object::PersistentVolume(it) => volume(Arc::make_mut(it).spec.get_or_insert_default()),
        Object::PersistentVolumeClaim(it) => claim(Arc::make_mut(it).spec.get_or_insert_default()),
        Object::DaemonSet(it) => daemon_set(Arc::make_mut(it).spec.get_or_insert_default()),
        Object::Deployment(it) => deployment(Arc::make_mut(it).spec.get_or_insert_default()),
        Object::StatefulSet(it) => stateful_set(Arc::make_mut(it).spec.get_or_insert_default()),
        Object::Job(it) => job(Arc::make_mut(it).spec.get_or_insert_default()),
        Object::Pod(it) => {
            let spec = Arc::make_mut(it).spec.get_or_insert_default();
            pod::spec(spec);
            pod::host_ports(spec);
        }
    }
}

/// Applies the defaults that would mislead validation if they came earlier.
pub fn after_validation(object: &mut Object) {
    if let Object::Secret(secret) = object {
        Arc::make_mut(secret).string_data = None;
    }
    object.pod_spec_mut().into_iter().for_each(pod::host_ports);
}

/// Sets a field that is absent or empty. This is for a field where Kubernetes does not tell the two
/// apart.
fn fill(field: &mut Option<String>, default: &str) {
    if text_of(field).is_empty() {
        *field = Some(default.to_owned());
    }
}

/// Sets a field that is absent. This is for a field where an empty string is a value, and mostly an
/// invalid one.
fn fill_absent(field: &mut Option<String>, default: &str) {
    field.get_or_insert_with(|| default.to_owned());
}

/// Makes empty and absent the same, as they are once stored.
fn unset_if_empty<T: Default + PartialEq>(field: &mut Option<T>) {
    field.take_if(|value| *value == T::default());
}

fn secret(secret: &mut Secret) {
    fill(&mut secret.type_, "Opaque");
    for (key, value) in secret.string_data.clone().into_iter().flatten() {
        secret.data.get_or_insert_default().insert(key, ByteString(value.into_bytes()));
    }
}

fn endpoints(endpoints: &mut Endpoints) {
    let subsets = endpoints.subsets.iter_mut().flatten();
    for port in subsets.flat_map(|subset| subset.ports.iter_mut().flatten()) {
        fill(&mut port.protocol, "TCP");
    }
}

fn service(spec: &mut ServiceSpec) {
    fill(&mut spec.type_, "ClusterIP");
    fill(&mut spec.session_affinity, "None");
    unset_if_empty(&mut spec.cluster_ip);
    for port in spec.ports.iter_mut().flatten() {
        fill(&mut port.protocol, "TCP");
        port.target_port
            .take_if(|it| [IntOrString::Int(0), IntOrString::String(String::new())].contains(it));
        port.target_port.get_or_insert(IntOrString::Int(port.port));
    }
}

fn csi_driver(spec: &mut CSIDriverSpec) {
    spec.attach_required.get_or_insert(true);
    spec.pod_info_on_mount.get_or_insert(false);
    spec.storage_capacity.get_or_insert(false);
    spec.requires_republish.get_or_insert(false);
    spec.se_linux_mount.get_or_insert(false);
    fill_absent(&mut spec.fs_group_policy, "ReadWriteOnceWithFSType");
    unset_if_empty(&mut spec.volume_lifecycle_modes);
    spec.volume_lifecycle_modes.get_or_insert_with(|| vec!["Persistent".to_owned()]);
}

fn storage_class(class: &mut StorageClass) {
    fill_absent(&mut class.reclaim_policy, "Delete");
    fill_absent(&mut class.volume_binding_mode, "Immediate");
}

fn volume(spec: &mut PersistentVolumeSpec) {
    fill(&mut spec.persistent_volume_reclaim_policy, "Retain");
    fill_absent(&mut spec.volume_mode, "Filesystem");
    unset_if_empty(&mut spec.storage_class_name);
    if let Some(host_path) = &mut spec.host_path {
        fill_absent(&mut host_path.type_, "");
    }
}

fn claim(spec: &mut PersistentVolumeClaimSpec) {
    fill_absent(&mut spec.volume_mode, "Filesystem");
    unset_if_empty(&mut spec.volume_name);
    // Before volume populators, a source of any other kind was ignored. It still is.
    if spec.data_source_ref.is_none() {
        spec.data_source.take_if(|source| {
            !matches!(
                (text_of(&source.api_group), source.kind.as_str()),
                ("", "PersistentVolumeClaim") | ("snapshot.storage.k8s.io", "VolumeSnapshot")
            )
        });
    }
    // The two spellings of a data source mirror each other.
    match (spec.data_source.clone(), spec.data_source_ref.clone()) {
        (Some(TypedLocalObjectReference { api_group, kind, name }), None) => {
            let source = TypedObjectReference { api_group, kind, name, namespace: None };
            spec.data_source_ref = Some(source);
        }
        (None, Some(TypedObjectReference { api_group, kind, name, namespace: None })) => {
            spec.data_source = Some(TypedLocalObjectReference { api_group, kind, name });
        }
        _ => {}
    }
}

fn template(template: &mut PodTemplateSpec) {
    pod::spec(template.spec.get_or_insert_default());
}

fn daemon_set(spec: &mut DaemonSetSpec) {
    spec.revision_history_limit.get_or_insert(10);
    let strategy = spec.update_strategy.get_or_insert_default();
    fill(&mut strategy.type_, "RollingUpdate");
    if text_of(&strategy.type_) == "RollingUpdate" {
        let rolling = strategy.rolling_update.get_or_insert_default();
        rolling.max_unavailable.get_or_insert(IntOrString::Int(1));
        rolling.max_surge.get_or_insert(IntOrString::Int(0));
    }
    template(&mut spec.template);
}

fn deployment(spec: &mut DeploymentSpec) {
    spec.replicas.get_or_insert(1);
    spec.revision_history_limit.get_or_insert(10);
    spec.progress_deadline_seconds.get_or_insert(600);
    let strategy = spec.strategy.get_or_insert_default();
    fill(&mut strategy.type_, "RollingUpdate");
    if text_of(&strategy.type_) == "RollingUpdate" {
        let rolling = strategy.rolling_update.get_or_insert_default();
        for bound in [&mut rolling.max_unavailable, &mut rolling.max_surge] {
            bound.get_or_insert_with(|| IntOrString::String("25%".to_owned()));
        }
    }
    template(&mut spec.template);
}

fn stateful_set(spec: &mut StatefulSetSpec) {
    spec.replicas.get_or_insert(1);
    spec.revision_history_limit.get_or_insert(10);
    fill(&mut spec.pod_management_policy, "OrderedReady");
    let strategy = spec.update_strategy.get_or_insert_default();
    if text_of(&strategy.type_).is_empty() {
        strategy.type_ = Some("RollingUpdate".to_owned());
        strategy.rolling_update.get_or_insert_default();
    }
    if let Some(rolling) = &mut strategy.rolling_update {
        rolling.partition.get_or_insert(0);
    }
    let retention = spec.persistent_volume_claim_retention_policy.get_or_insert_default();
    fill(&mut retention.when_deleted, "Retain");
    fill(&mut retention.when_scaled, "Retain");
    for template in spec.volume_claim_templates.iter_mut().flatten() {
        template.status = None;
        claim(template.spec.get_or_insert_default());
    }
    template(&mut spec.template);
}

fn job(spec: &mut JobSpec) {
    if spec.parallelism.is_none() {
        spec.completions.get_or_insert(1);
    }
    spec.parallelism.get_or_insert(1);
    let per_index = spec.backoff_limit_per_index.is_some();
    spec.backoff_limit.get_or_insert(if per_index { i32::MAX } else { 6 });
    spec.suspend.get_or_insert(false);
    spec.manual_selector.get_or_insert(false);
    fill_absent(&mut spec.completion_mode, "NonIndexed");
    let replace = if spec.pod_failure_policy.is_some() { "Failed" } else { "TerminatingOrFailed" };
    fill_absent(&mut spec.pod_replacement_policy, replace);
    let rules = spec.pod_failure_policy.iter_mut().flat_map(|policy| &mut policy.rules);
    for pattern in rules.flat_map(|rule| rule.on_pod_conditions.iter_mut().flatten()) {
        if pattern.status.is_empty() {
            pattern.status = "True".to_owned();
        }
    }
    template(&mut spec.template);
}

pub fn cron_job(cron_job: &mut CronJob) {
    let spec = cron_job.spec.get_or_insert_default();
    fill(&mut spec.concurrency_policy, "Allow");
    template(&mut spec.job_template.spec.get_or_insert_default().template);
}

pub fn replica_set(set: &mut ReplicaSet) {
    template(set.spec.get_or_insert_default().template.get_or_insert_default());
}

pub fn replication_controller(controller: &mut ReplicationController) {
    let spec = controller.spec.get_or_insert_default();
    let Some(pod) = &mut spec.template else { return };
    unset_if_empty(&mut spec.selector);
    if spec.selector.is_none() {
        spec.selector = pod.metadata.as_ref().and_then(|metadata| metadata.labels.clone());
    }
    template(pod);
}
