//! The CSI driver `csi.mountlet.dev`: the Mounter core, as a kubelet calls it.
//!
//! `service` answers the calls, and `request` decides what a pod's author may have. For each
//! published path, `volumes` opens one volume of the core. Its `launcher` runs the supervisor in a
//! mounter `pod`, and keeps the volume's `record`.
//!
//! All of this is the same on one machine and on Kubernetes. What differs is behind [`Backend`].

mod launcher;
mod paths;
mod pod;
mod pod_status;
mod record;
mod request;
mod service;
#[cfg(test)]
mod tests;
mod volumes;

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::BoxFuture;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::storage::v1::{CSIDriver, CSIDriverSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

pub use paths::KubeletPaths;
pub use pod::{MOUNTER_KEY, SERVING, VOLUME_LABEL, purpose, volume_of};
pub use pod_status::serving;
pub use service::MounterService;
pub use volumes::VolumeState;

use crate::manifest::mounter::{DRIVER, Mounter};
use crate::mounter::{EventKind, Kill};

/// The namespace of the driver's pods.
pub const NAMESPACE: &str = "mountlet-system";

/// Where Mounters are found and mounter pods are run. Pods are named within [`NAMESPACE`].
pub trait Backend: Send + Sync {
    fn mounter<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Mounter>>>>;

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

/// The application's pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Consumer {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

pub struct Event<'a> {
    pub kind: EventKind,
    pub consumer: &'a Consumer,
    /// Empty for a refusal, as an author can make up any name.
    pub mounter: &'a str,
    /// Holds no secret.
    pub message: String,
}

/// Returns the object that tells the kubelet how to treat the driver.
pub fn csi_driver() -> CSIDriver {
    CSIDriver {
        metadata: ObjectMeta { name: Some(DRIVER.to_owned()), ..Default::default() },
        spec: CSIDriverSpec {
            attach_required: Some(false),
            pod_info_on_mount: Some(true),
            // A recursive chown would go through a whole remote store.
            fs_group_policy: Some("None".to_owned()),
            volume_lifecycle_modes: Some(vec!["Persistent".to_owned(), "Ephemeral".to_owned()]),
            ..Default::default()
        },
    }
}
