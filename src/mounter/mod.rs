//! The CSI driver `csi.mountlet.dev`: a mount utility in a pod of its own for each volume.
//!
//! `service` answers the kubelet, and gives each volume a `keeper`. That starts the mounter `pod`,
//! talks to its supervisor over a `link`, and makes an `anchor` mount for each run of the utility.
//! When a run ends, `mounts` holds its callers back until `heal` has put the next in its place.
//!
//! All of this is the same on one machine and on Kubernetes. What differs is behind [`Host`].

mod anchor;
mod folder;
mod heal;
mod keeper;
mod link;
mod mounts;
mod pod;
#[path = "../../embedded/protocol.rs"]
mod protocol;
mod request;
mod run;
mod runner;
mod service;
mod settings;
mod siblings;
mod volume;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::BoxFuture;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::storage::v1::{CSIDriver, CSIDriverSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

pub use pod::VOLUME_LABEL;
pub use service::Driver;

use crate::manifest::mounter::{DRIVER, Mounter};

/// Where Mounters are found and mounter pods are run. Pods are named within [`NAMESPACE`].
pub trait Host: Send + Sync {
    fn mounter<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Mounter>>>>;

    /// Creates the pod on this node.
    fn start_pod(&self, pod: Pod) -> BoxFuture<'_, Result<()>>;

    /// Shows `is_done` the pod, now and at each change, until it says yes.
    fn watch_pod<'a>(&'a self, name: &'a str, is_done: PodObserver<'a>) -> BoxFuture<'a, ()>;

    /// Begins to stop the pod, which need not exist.
    fn delete_pod<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<()>>;

    /// Must not block.
    fn record(&self, event: Event<'_>);
}

/// Is given `None` if there is no such pod.
pub type PodObserver<'a> = &'a mut (dyn FnMut(Option<&Pod>) -> bool + Send);

/// Of the driver's pods.
pub const NAMESPACE: &str = "mountlet-system";

pub struct Node {
    pub name: String,
    /// The kubelet's folder, as requests and hostPaths name it.
    pub kubelet_dir: PathBuf,
    /// Where this process finds that folder.
    pub real_kubelet_dir: PathBuf,
}

/// The application's pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Consumer {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

pub struct Event<'a> {
    pub what: What,
    pub consumer: &'a Consumer,
    pub mounter: &'a str,
    /// Holds no secret.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum What {
    /// After this long since the first request.
    Mounted(Duration),
    /// The request was not allowed. The event names no Mounter, as an author can make up any name.
    Refused,
    MountFailed,
    Unmounted,
    /// The utility of a mounted volume has ended.
    Interrupted,
    /// After this long without a utility.
    Healed(Duration),
    HealingFailed,
    /// At the unmount, the utility failed or had to be stopped.
    FlushCutShort,
}

impl What {
    /// As the reason of a Kubernetes Event.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Mounted(_) => "VolumeMounted",
            Self::Refused => "VolumeRefused",
            Self::MountFailed => "MounterFailed",
            Self::Unmounted => "VolumeUnmounted",
            Self::Interrupted => "VolumeInterrupted",
            Self::Healed(_) => "VolumeHealed",
            Self::HealingFailed => "HealingFailed",
            Self::FlushCutShort => "FlushCutShort",
        }
    }

    pub fn is_trouble(self) -> bool {
        !matches!(self, Self::Mounted(_) | Self::Unmounted | Self::Healed(_))
    }
}

/// How the kubelet has to treat the driver.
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

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
