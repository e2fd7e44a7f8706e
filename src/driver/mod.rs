//! The CSI driver `csi.mountlet.dev`: the Mounter core, as a kubelet calls it.
//!
//! `service` and `controller` answer the calls, and `request` decides what a pod's author may have.
//! `volumes` gives each published path a volume of the core, which its `members` may share. That
//! has a `launcher`, which runs the supervisor in a mounter `pod` and keeps the volume's `record`,
//! and `updates`, which follows the Mounter.
//!
//! All of this is the same on one machine and on Kubernetes. What differs is behind [`Backend`].

mod controller;
mod definition;
mod deletion;
mod image_trial;
mod launcher;
mod members;
mod open_volume;
mod paths;
mod pod;
mod pod_status;
mod record;
mod request;
mod service;
mod single;
#[cfg(test)]
mod tests;
mod updates;
mod volumes;

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::BoxFuture;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::storage::v1::{CSIDriver, CSIDriverSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

pub use paths::KubeletPaths;
pub use pod::{
    AUDIENCE_ANNOTATION, MOUNTER_KEY, SERVING, VOLUME_LABEL, count_volumes, persistent_volume_of,
    purpose, user_of, volume_of,
};
pub use pod_status::serving;
pub use service::MounterService;
pub use single::MounterPods;
pub use volumes::VolumeState;

use crate::manifest::mounter::attributes::{Attributes, Deletion};
use crate::manifest::mounter::{DRIVER, Mounter, MounterSpec};
use crate::mounter::{EventKind, Kill};

/// The namespace of the driver's pods.
pub const NAMESPACE: &str = "mountlet-system";

/// Where Mounters are found and mounter pods are run. Pods are named within [`NAMESPACE`].
pub trait Backend: Send + Sync {
    fn mounter<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Mounter>>>>;

    /// Waits until there is a Mounter of this name whose spec is not `known`.
    fn changed_mounter<'a>(
        &'a self,
        name: &'a str,
        known: Option<&'a MounterSpec>,
    ) -> BoxFuture<'a, Arc<Mounter>>;

    /// Tells how much `DeleteVolume` may remove, by the other PersistentVolumes that it knows of.
    fn deletion_of(&self, _volume: &Attributes) -> Deletion {
        Deletion::Folder
    }

    /// Waits until a deletion that `DeleteVolume` has begun may no longer go on as `deletion`.
    fn deletion_given_up<'a>(
        &'a self,
        _volume: &'a Attributes,
        _deletion: Deletion,
    ) -> BoxFuture<'a, ()> {
        Box::pin(std::future::pending())
    }

    /// Tells whether pods have tokens of their service accounts.
    fn has_tokens(&self) -> bool {
        false
    }

    /// Creates the pod on this node.
    fn create_pod(&self, pod: Pod) -> BoxFuture<'_, Result<()>>;

    /// Shows `is_done` the pod, now and at each change, until it says yes.
    fn watch_pod<'a>(&'a self, name: &'a str, is_done: PodObserver<'a>) -> BoxFuture<'a, ()>;

    /// Returns the mounter pods of this node.
    fn pods(&self) -> BoxFuture<'_, Vec<Arc<Pod>>>;

    /// Begins to stop the pod, which need not exist.
    fn delete_pod<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<()>>;

    /// Sets the pod's condition [`SERVING`], which is false if there is `trouble`.
    fn show_health<'a>(
        &'a self,
        name: &'a str,
        trouble: Option<&'a str>,
    ) -> BoxFuture<'a, Result<()>>;

    /// Waits until an application's pod has been deleted, and its time to stop is over. It is asked
    /// only while calls to its volume are held up.
    fn killed<'a>(&'a self, consumer: &'a Consumer) -> BoxFuture<'a, Kill>;

    /// Tells whether the driver runs in a container, all of whose processes end with it.
    fn is_in_container(&self) -> bool {
        false
    }

    /// Tells the user of an event. Must not block.
    fn record(&self, event: Event<'_>);
}

/// Is given `None` if there is no such pod.
pub type PodObserver<'a> = &'a mut (dyn FnMut(Option<&Pod>) -> bool + Send);

/// The application's pod. Without a namespace, it stands for the PersistentVolume of that name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Consumer {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Consumer {
    pub fn is_pod(&self) -> bool {
        !self.namespace.is_empty()
    }
}

pub struct Event<'a> {
    pub kind: EventKind,
    pub consumer: &'a Consumer,
    /// Empty for a refusal, as an author can make up any name.
    pub mounter: &'a str,
    /// Holds no secret.
    pub message: String,
}

impl<'a> Event<'a> {
    fn of(request: &'a request::PublishRequest, kind: EventKind, message: &str) -> Self {
        let message = format!("volume {}: {message}", request.volume_name());
        Self { kind, consumer: &request.consumer, mounter: &request.attributes.mounter, message }
    }
}

/// Returns the object that tells the kubelet how to treat the driver.
pub fn csi_driver() -> CSIDriver {
    // OpenShift admits an inline volume only where the namespace's level allows its driver's.
    let profile =
        ("security.openshift.io/csi-ephemeral-volume-profile".into(), "restricted".into());
    CSIDriver {
        metadata: ObjectMeta {
            name: Some(DRIVER.to_owned()),
            labels: Some([profile].into()),
            ..Default::default()
        },
        spec: CSIDriverSpec {
            attach_required: Some(false),
            pod_info_on_mount: Some(true),
            // This is how a changed Secret and a fresh token come.
            requires_republish: Some(true),
            // A recursive chown would go through a whole remote store.
            fs_group_policy: Some("None".to_owned()),
            volume_lifecycle_modes: Some(vec!["Persistent".to_owned(), "Ephemeral".to_owned()]),
            ..Default::default()
        },
    }
}
