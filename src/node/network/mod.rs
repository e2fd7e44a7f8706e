//! The pods' network: one bridge for each engine, and the standard CNI plugins for each pod.

mod bridge;
mod cni;
mod iptables;
pub mod proxy;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Once;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use tokio::sync::OnceCell;

use super::folder::Folder;
use crate::report;
pub use bridge::Bridge;
pub use proxy::Forward;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    clap::ValueEnum,
    serde::Serialize,
    serde::Deserialize,
)]
pub enum NetworkMode {
    /// A bridge, through the CNI plugins
    #[default]
    Cni,
    /// Every pod is on the host's network
    Host,
    /// Each pod has loopback only
    None,
}

impl NetworkMode {
    /// Tells whether a pod is on the host's network.
    pub fn is_hosts_for(self, pod: &PodSpec) -> bool {
        pod.host_network == Some(true) || self == Self::Host
    }
}

pub struct Network {
    pub mode: NetworkMode,
    /// On disk, since the bridge can outlive the engine's mounts.
    record: PathBuf,
    /// The addresses that are given out, in memory.
    leases: PathBuf,
    /// Made for the first pod that needs it.
    bridge: OnceCell<Bridge>,
    notice: Once,
}

impl Network {
    pub fn new(mode: NetworkMode, folder: &Folder) -> Self {
        Self {
            mode,
            record: folder.dir.join("network.json"),
            leases: folder.memory().join("leases"),
            bridge: OnceCell::new(),
            notice: Once::new(),
        }
    }

    /// Links the namespace at `pin` to the bridge, and returns the pod's address and the host's.
    /// `None` if pods have loopback only.
    pub async fn connect(
        &self,
        pod_dir: &Path,
        pin: &Path,
        pod: &Pod,
    ) -> Result<Option<(Ipv4Addr, Ipv4Addr)>> {
        let Some(plugins) = cni::find_plugins().filter(|_| self.mode == NetworkMode::Cni) else {
            let why = match self.mode {
                NetworkMode::None => "--network is none",
                _ => {
                    "the CNI plugins are not installed (apt-get install containernetworking-plugins)"
                }
            };
            self.notice
                .call_once(|| report::notice(format_args!("pods have loopback only, as {why}")));
            return Ok(None);
        };
        let record = self.record.clone();
        let make = || async { tokio::task::spawn_blocking(move || Bridge::ensure(&record)).await? };
        let bridge = self.bridge.get_or_try_init(make).await?;
        let attachment = cni::Attachment::new(plugins, bridge, &self.leases, pod);
        let (pod_dir, pin) = (pod_dir.to_owned(), pin.to_owned());
        let address = tokio::task::spawn_blocking(move || attachment.add(&pod_dir, &pin)).await??;
        Ok(Some((address, bridge.gateway)))
    }

    /// Undoes [`Self::connect`], also if that was cut short or never called.
    pub async fn disconnect(&self, pod_dir: &Path, pin: &Path) -> Result<()> {
        if !cni::is_attached(pod_dir) {
            return Ok(());
        }
        let (pod_dir, pin) = (pod_dir.to_owned(), pin.to_owned());
        tokio::task::spawn_blocking(move || cni::delete(&pod_dir, &pin)).await?
    }

    /// Makes the bridge, even if all pods are on the host's network. Blocks.
    pub fn bridge_for_services(&self) -> Result<Bridge> {
        Bridge::ensure_for_services(&self.record)
    }

    /// Tells whether an earlier process has left Services in place.
    pub fn has_services(&self) -> bool {
        Bridge::has_services(&self.record)
    }

    pub fn remove(&self) -> Result<()> {
        Bridge::remove(&self.record)
    }
}
