//! Orphans: pods that have a folder, and no object in the store.

use std::path::{Path, PathBuf};

use anyhow::Result;
use k8s_openapi::api::core::v1::{PersistentVolume, Pod, PodSpec, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::containers::Containers;
use super::local_node::{LocalNode, Nodes};
use super::network::Network;
use super::reservations::{Holder, Reservations, Reserved};
use crate::linux::remove;
use crate::manifest::{Key, Kind, Resource};
use crate::state;
use crate::store::{self, Store};

pub struct Orphans<'a> {
    pub store: &'a Store,
    pub nodes: &'a Nodes,
    pub containers: &'a Containers,
    pub network: &'a Network,
    pub reservations: &'a Reservations,
}

impl Orphans<'_> {
    /// Deals with each orphan. `are_mounts_intact` says that the earlier process's mounts are here.
    pub async fn collect(&self, are_mounts_intact: bool) -> Result<()> {
        let pods = self.store.list::<Pod>();
        for dir in state::list(&self.containers.folder.pods())? {
            let uid = dir.file_name().unwrap_or_default().to_string_lossy();
            if pods.iter().any(|pod| pod.uid() == uid) {
                continue;
            }
            let placeholder = self.placeholder(&uid);
            if self.store.has_set_aside(Kind::Pod) {
                // It may be the pod whose record cannot be read, so it goes on as it is.
                self.reserve_claims(&placeholder)?;
            } else if are_mounts_intact {
                // The user has given its record up. Its drivers may be here, and get their calls.
                self.reserve_claims(&placeholder)?;
                self.store.create(placeholder)?;
            } else {
                self.remove(&uid, pods.is_empty()).await?;
            }
        }
        Ok(())
    }

    /// Returns a deleted pod with an orphan's uid. A teardown needs no more, as it goes by the disk.
    fn placeholder(&self, uid: &str) -> Pod {
        let node = self.nodes.iter().find(|node| kubelet_pod_dir(node, uid).exists());
        let node_name = node.or(self.nodes.iter().next()).map(|node| node.name().to_owned());
        Pod {
            metadata: ObjectMeta {
                name: Some(format!("unrecorded-{uid}")),
                namespace: Some("default".to_owned()),
                uid: Some(uid.to_owned()),
                deletion_timestamp: Some(store::now()),
                ..Default::default()
            },
            spec: Some(PodSpec { node_name, ..Default::default() }),
            status: Some(PodStatus { phase: Some("Failed".to_owned()), ..Default::default() }),
        }
    }

    /// Keeps the claims that an orphan has mounted from being released, or given to another pod.
    fn reserve_claims(&self, orphan: &Pod) -> Result<()> {
        let Some(node) = self.nodes.of(orphan) else { return Ok(()) };
        let (uid, node_name) = (orphan.uid().to_owned(), node.name().to_owned());
        let holder = Holder { pod: orphan.key(), uid, node: node_name };
        let claim_at = |folder: &Path| {
            let volume = self.store.get::<PersistentVolume>("", folder.file_name()?.to_str()?)?;
            let claim = volume.spec.as_ref()?.claim_ref.as_ref()?;
            let (namespace, name) = (claim.namespace.as_ref()?, claim.name.as_ref()?);
            Some(Key::new(Kind::PersistentVolumeClaim, namespace, name))
        };
        // A claim's folder is `volumes/PLUGIN/NAME`, with the name of its PersistentVolume.
        for parent in ["volumes", "volumeDevices"] {
            for plugin in state::list(&kubelet_pod_dir(node, orphan.uid()).join(parent))? {
                for claim in state::list(&plugin)?.iter().filter_map(|folder| claim_at(folder)) {
                    self.reservations.reserve(Reserved::Claim(claim), &holder);
                }
            }
        }
        Ok(())
    }

    /// Removes what is left of a run's pod whose object went with its mounts, as in a reboot.
    async fn remove(&self, uid: &str, is_node_empty: bool) -> Result<()> {
        for (name, attempt) in self.containers.starts_of(uid) {
            self.containers.clean_up(&self.containers.get(uid, &name, attempt))?;
        }
        let dir = self.containers.pod_dir(uid);
        self.network.disconnect(&dir, "".as_ref()).await?;
        for node in self.nodes.iter() {
            remove::tree(&kubelet_pod_dir(node, uid))?;
            if is_node_empty {
                remove::tree(&node.kubelet_dir().join("plugins/kubernetes.io/csi"))?;
            }
        }
        remove::tree(&dir)
    }
}

fn kubelet_pod_dir(node: &LocalNode, uid: &str) -> PathBuf {
    node.kubelet_dir().join("pods").join(uid)
}
