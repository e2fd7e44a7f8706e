//! Orphans: pods that have a folder, and no object in the store.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use k8s_openapi::api::core::v1::{
    CSIVolumeSource, Container, PersistentVolume, Pod, PodSpec, Volume,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::containers::Containers;
use super::local_node::{LocalNode, Nodes};
use super::network::Network;
use super::reservations::{Holder, Reservations, Reserved};
use crate::linux::remove;
use crate::manifest::{self, Key, Kind, Resource};
use crate::state;
use crate::store::{self, Store};
use crate::volume::{csi, spec_of};

pub struct Orphans<'a> {
    pub store: &'a Store,
    pub nodes: &'a Nodes,
    pub containers: &'a Containers,
    pub network: &'a Network,
    pub reservations: &'a Reservations,
    /// Whether the mounts of the earlier process are still here.
    pub are_mounts_intact: bool,
}

impl Orphans<'_> {
    /// Deals with each orphan. Returns a placeholder for each one that is still to be torn down,
    /// which begins when that is added to the store.
    pub async fn collect(&self) -> Result<Vec<Pod>> {
        let (pods, mut placeholders) = (self.store.list::<Pod>(), Vec::new());
        // Any orphan may be a pod whose record cannot be read, and then it goes on as it is.
        let may_be_set_aside = self.store.has_set_aside(Kind::Pod);
        for dir in state::list(&self.containers.folder.pods())? {
            let uid = dir.file_name().unwrap_or_default().to_string_lossy();
            if pods.iter().any(|pod| pod.uid() == uid) {
                continue;
            }
            if !self.are_mounts_intact && !may_be_set_aside {
                self.remove(&uid, pods.is_empty()).await?;
                continue;
            }
            let node = self.nodes.iter().find(|node| kubelet_pod_dir(node, &uid).exists());
            let folders = node.map_or(Ok(Vec::new()), |node| volume_folders(node, &uid))?;
            let placeholder = self.placeholder(&uid, node, &folders)?;
            self.reserve_claims(&placeholder, &folders);
            if !may_be_set_aside {
                // The user has given its record up. Its drivers may be here, and get their calls.
                placeholders.push(placeholder);
            }
        }
        Ok(placeholders)
    }

    /// Returns a deleted pod with what the disk shows of an orphan: its containers, and the volumes
    /// that others serve. That is enough to stop it and to tear it down.
    fn placeholder(&self, uid: &str, node: Option<&LocalNode>, folders: &[PathBuf]) -> Result<Pod> {
        let node = node.or(self.nodes.iter().next());
        let volumes = folders.iter().filter_map(|folder| served_volume(folder));
        let names: BTreeSet<_> =
            self.containers.starts_of(uid)?.into_iter().map(|(name, _)| name).collect();
        let containers = names.into_iter().map(|name| Container { name, ..Default::default() });
        let mut spec = PodSpec {
            node_name: node.map(|node| node.name().to_owned()),
            containers: containers.collect(),
            volumes: Some(volumes.collect()),
            ..Default::default()
        };
        manifest::default_pod(&mut spec);
        let metadata = ObjectMeta {
            name: Some(format!("unrecorded-{uid}")),
            namespace: Some("default".to_owned()),
            uid: Some(uid.to_owned()),
            deletion_timestamp: Some(store::now()),
            ..Default::default()
        };
        Ok(Pod { metadata, spec: Some(spec), status: None })
    }

    /// Keeps the claims that an orphan has mounted from being released, or given to another pod.
    fn reserve_claims(&self, orphan: &Pod, folders: &[PathBuf]) {
        let Some(node) = self.nodes.of(orphan) else { return };
        let (uid, node_name) = (orphan.uid().to_owned(), node.name().to_owned());
        let holder = Holder { pod: orphan.key(), uid, node: node_name };
        // A claim's folder has the name of its PersistentVolume.
        let claim_at = |folder: &PathBuf| {
            let volume = self.store.get::<PersistentVolume>("", folder.file_name()?.to_str()?)?;
            let claim = volume.spec.as_ref()?.claim_ref.as_ref()?;
            let (namespace, name) = (claim.namespace.as_ref()?, claim.name.as_ref()?);
            Some(Key::new(Kind::PersistentVolumeClaim, namespace, name))
        };
        for claim in folders.iter().filter_map(claim_at) {
            self.reservations.reserve(Reserved::Claim(claim), &holder);
        }
    }

    /// Removes what is left of a run's pod whose object went with its mounts, as in a reboot.
    async fn remove(&self, uid: &str, is_node_empty: bool) -> Result<()> {
        for (name, attempt) in self.containers.starts_of(uid)? {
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

/// Tells whether a placeholder has a volume that another pod may serve. One without may be that pod.
pub fn is_consumer(placeholder: &Pod) -> bool {
    spec_of(placeholder).volumes.as_ref().is_some_and(|volumes| !volumes.is_empty())
}

fn kubelet_pod_dir(node: &LocalNode, uid: &str) -> PathBuf {
    node.kubelet_dir().join("pods").join(uid)
}

/// Returns the folder `PLUGIN/NAME` of each volume that a pod has on disk.
fn volume_folders(node: &LocalNode, uid: &str) -> Result<Vec<PathBuf>> {
    let mut folders = Vec::new();
    for parent in ["volumes", "volumeDevices"] {
        for plugin in state::list(&kubelet_pod_dir(node, uid).join(parent))? {
            folders.extend(state::list(&plugin)?);
        }
    }
    Ok(folders)
}

/// Returns the volume in `folder`, if a driver or a mount pod serves it.
fn served_volume(folder: &Path) -> Option<Volume> {
    let volume = Volume { name: folder.file_name()?.to_str()?.to_owned(), ..Default::default() };
    match folder.parent()?.file_name()?.to_str()?.strip_prefix("kubernetes.io~")? {
        "csi" => {
            let driver = csi::driver_at(folder).unwrap_or_default();
            Some(Volume { csi: Some(CSIVolumeSource { driver, ..Default::default() }), ..volume })
        }
        "nfs" => Some(Volume { nfs: Some(Default::default()), ..volume }),
        "glusterfs" => Some(Volume { glusterfs: Some(Default::default()), ..volume }),
        _ => None,
    }
}
