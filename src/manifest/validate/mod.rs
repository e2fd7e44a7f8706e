//! The rules of the Kubernetes 1.34 API server, for objects that have their defaults.
//!
//! Each function takes a value and its field, and notes every fault there. What is valid but
//! cannot run on one machine is not refused here.

mod config;
mod container;
mod env;
mod format;
mod job;
mod meta;
mod mount;
mod mounter;
mod placement;
mod pod;
mod probe;
mod resources;
mod rules;
mod schedule;
mod security;
mod service;
mod snapshot;
mod source;
mod storage;
mod volume;
mod workload;

pub use format::Format;
pub use job::cron_job;
pub use workload::{replica_set, replication_controller};

use super::field::Field;
use super::{Object, text_of};

pub fn object(object: &Object, at: &Field) {
    let name_format = match object {
        Object::StatefulSet(_) | Object::Service(_) => Format::Label,
        _ => Format::Subdomain,
    };
    meta::object(object.metadata(), name_format, at);
    // Only the kinds outside `apps` and `batch` are held to this.
    if matches!(object, Object::Pod(_)) || object.pod_spec().is_none() {
        meta::finalizer_domains(object.metadata(), at);
    }
    let name = text_of(&object.metadata().name);
    let spec = at.child("spec");
    match object {
        Object::ConfigMap(it) => config::config_map(it, at),
        Object::Secret(it) => config::secret(it, at),
        Object::Endpoints(it) => config::endpoints(it, at),
        Object::Service(it) => service::service(it, at),
        Object::CSIDriver(it) => storage::csi_driver(&it.spec, &spec),
        Object::Mounter(it) => mounter::spec(&it.spec, &spec),
        Object::StorageClass(it) => storage::class(it, at),
        Object::PersistentVolume(it) => it.spec.iter().for_each(|it| storage::volume(it, &spec)),
        Object::PersistentVolumeClaim(it) => {
            it.spec.iter().for_each(|it| storage::claim(it, &spec));
        }
        Object::VolumeSnapshotClass(it) => snapshot::class(it, at),
        Object::VolumeSnapshotContent(it) => snapshot::content(&it.spec, &spec),
        Object::VolumeSnapshot(it) => snapshot::snapshot(&it.spec, &spec),
        Object::DaemonSet(it) => it.spec.iter().for_each(|it| workload::daemon_set(it, &spec)),
        Object::Deployment(it) => it.spec.iter().for_each(|it| workload::deployment(it, &spec)),
        Object::StatefulSet(it) => it.spec.iter().for_each(|it| workload::stateful_set(it, &spec)),
        Object::Job(it) => it.spec.iter().for_each(|it| job::job(it, name, at)),
        Object::Pod(it) => it.spec.iter().for_each(|it| pod::pod(it, name, &spec)),
    }
}
