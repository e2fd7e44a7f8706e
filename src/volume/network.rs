//! nfs and glusterfs volumes, which a mount utility serves.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{self as api, Endpoints, NFSVolumeSource, PersistentVolume, Pod};

use super::utility::Utility;
use super::{Content, KUBELET_DIR, Volume, Volumes};
use crate::linux::{mount, remove};
use crate::log::OrLog;
use crate::manifest::Resource;
use crate::pending::Awaited;
use crate::{report, state};

const PLUGINS: [&str; 2] = ["nfs", "glusterfs"];

pub struct Share {
    name: String,
    server: Server,
    path: String,
    read_only: bool,
    options: Vec<String>,
}

enum Server {
    Nfs(String),
    Gluster { namespace: String, endpoints: String },
}

/// Tells whether a GlusterFS client is older than 3.11, and so refuses `auto_unmount`.
async fn predates_auto_unmount(utility: &Utility) -> bool {
    let banner = utility.run(&["glusterfs".into(), "--version".into()]).await.unwrap_or_default();
    glusterfs_version(&banner).is_some_and(|version| version < (3, 11))
}

fn glusterfs_version(banner: &str) -> Option<(u32, u32)> {
    let mut numbers = banner.split_whitespace().nth(1)?.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

impl Share {
    pub fn inline(pod: &Pod, volume: &api::Volume) -> Option<Self> {
        let gluster = volume.glusterfs.clone().map(|source| {
            let server = Server::Gluster {
                namespace: pod.namespace().to_owned(),
                endpoints: source.endpoints,
            };
            (server, source.path, source.read_only)
        });
        let (server, path, read_only) = volume.nfs.clone().map(nfs).or(gluster)?;
        Some(Self {
            name: volume.name.clone(),
            server,
            path,
            read_only: read_only == Some(true),
            options: Vec::new(),
        })
    }

    pub fn persistent(
        pod: &Pod,
        volume: &PersistentVolume,
        claimed_read_only: bool,
    ) -> Option<Self> {
        let spec = volume.spec.clone()?;
        let gluster = spec.glusterfs.map(|source| {
            let namespace = source.endpoints_namespace.unwrap_or(pod.namespace().to_owned());
            (
                Server::Gluster { namespace, endpoints: source.endpoints },
                source.path,
                source.read_only,
            )
        });
        let (server, path, read_only) = spec.nfs.map(nfs).or(gluster)?;
        let (read_only, options) =
            (claimed_read_only || read_only == Some(true), spec.mount_options.unwrap_or_default());
        Some(Self { name: volume.name().to_owned(), server, path, read_only, options })
    }

    fn plugin(&self) -> &'static str {
        if matches!(self.server, Server::Nfs(_)) { "nfs" } else { "glusterfs" }
    }

    pub async fn set_up(&self, pod: &Volumes) -> Result<Volume> {
        let (node, plugin) = (&*pod.node, self.plugin());
        let path = pod.dir(plugin, &self.name);
        let real = node.files.create_dir(&path, 0o750)?;
        if mount::is_mount_point(&real)? {
            return Ok(self.mounted_at(path));
        }
        let utility = Utility::find(pod, plugin)?;
        let (source, mut options) = self.source_and_options(pod, &utility)?;
        ensure!(
            !source.starts_with('-'),
            "the server {source} would be taken for an option; correct it"
        );
        if let Utility::InPod { pod_uid, .. } = &utility {
            node.files.create_dir(&served_by(pod), 0o750)?;
            std::fs::write(node.files.locate(&served_by(pod).join(pod_uid)), "")?;
        }
        let target = utility.path(node, &path);
        let command = |options: &BTreeSet<String>| {
            let list = Vec::from_iter(options.iter().cloned()).join(",");
            let flag = if list.is_empty() { Vec::new() } else { vec!["-o", &list] };
            let words =
                ["mount", "-t", plugin].into_iter().chain(flag).chain([source.as_str(), &target]);
            words.map(String::from).collect::<Vec<_>>()
        };
        let mut outcome = utility.run(&command(&options)).await;
        if outcome.is_err()
            && options.remove("auto_unmount")
            && predates_auto_unmount(&utility).await
        {
            outcome = utility.run(&command(&options)).await;
        }
        outcome?;
        if !mount::is_mount_point(&real)? {
            // Or each retry would add a mount in the mount pod.
            utility
                .run(&["umount".into(), target])
                .await
                .or_debug("undo a mount that did not arrive");
            bail!(
                "the {plugin} mount succeeded, but did not reach the node; in the mount pod, mount \
                 {KUBELET_DIR} at the same path with mountPropagation: Bidirectional"
            );
        }
        Ok(self.mounted_at(path))
    }

    fn mounted_at(&self, path: PathBuf) -> Volume {
        Volume { path, read_only: self.read_only, content: Content::Share }
    }

    fn source_and_options(
        &self,
        pod: &Volumes,
        utility: &Utility,
    ) -> Result<(String, BTreeSet<String>)> {
        let mut options = BTreeSet::from_iter(self.options.iter().cloned());
        options.extend(self.read_only.then(|| "ro".to_owned()));
        let (namespace, name) = match &self.server {
            Server::Nfs(server) if server.parse::<std::net::Ipv6Addr>().is_ok() => {
                return Ok((format!("[{server}]:{}", self.path), options));
            }
            Server::Nfs(server) => return Ok((format!("{server}:{}", self.path), options)),
            Server::Gluster { namespace, endpoints } => (namespace, endpoints),
        };
        let endpoints = pod.node.store.require::<Endpoints>(namespace, name)?;
        let addresses =
            endpoints.subsets.iter().flatten().flat_map(|subset| subset.addresses.iter().flatten());
        let mut servers: Vec<&str> = Vec::new();
        for address in addresses {
            if !servers.contains(&address.ip.as_str()) {
                servers.push(&address.ip);
            }
        }
        let Some(first) = servers.first() else {
            bail!(
                Awaited::Object.because(format!("endpoints/{name} lists no address; add a server"))
            );
        };
        let logs = Path::new(KUBELET_DIR).join("plugins/kubernetes.io/glusterfs").join(&self.name);
        pod.node.files.create_dir(&logs, 0o750)?;
        let log = utility.path(&pod.node, &logs.join(format!("{}-glusterfs.log", pod.pod.name())));
        for (key, value) in [
            ("log-level", "ERROR"),
            ("log-file", &log),
            ("backup-volfile-servers", &servers.join(":")),
        ] {
            if !options.iter().any(|given| given.starts_with(key)) {
                options.insert(format!("{key}={value}"));
            }
        }
        options.insert("auto_unmount".into());
        Ok((format!("{first}:{}", self.path), options))
    }
}

fn nfs(source: NFSVolumeSource) -> (Server, String, Option<bool>) {
    (Server::Nfs(source.server), source.path, source.read_only)
}

/// Returns the folder that holds an empty file for each mount pod that has served this pod, named
/// by its uid.
fn served_by(pod: &Volumes) -> PathBuf {
    pod.pod_dir().join("plugins/mount-pods")
}

impl Volumes {
    /// Whether a mount of this pod would die with the pod of that uid.
    pub fn is_served_by(&self, pod_uid: &str) -> bool {
        self.node.files.locate(&served_by(self).join(pod_uid)).exists()
    }
}

/// Unmounts the pod's nfs and glusterfs volumes. An unmount by the utility lets it flush. If that
/// cannot be had, the mount is detached.
pub async fn unmount_all(pod: &Volumes) -> Result<()> {
    let node = &*pod.node;
    for plugin in PLUGINS {
        for real in state::list(&node.files.locate(&pod.dir(plugin, "")))? {
            let path = pod.dir(plugin, "").join(real.file_name().unwrap_or_default());
            if mount::is_mount_point(&real)?
                && let Ok(utility) = Utility::find(pod, plugin)
                && let Err(error) = utility.run(&["umount".into(), utility.path(node, &path)]).await
            {
                report::warning(format_args!("{}: {error:#}; detaching it instead", pod.pod.key()));
            }
            pod.blocking(move |_| remove::tree(&real)).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clients_version_is_read_from_its_banner() {
        assert_eq!(glusterfs_version("glusterfs 3.8.8 built on Jan 11 2017"), Some((3, 8)));
        assert_eq!(glusterfs_version("glusterfs 10.3\nRepository revision: x"), Some((10, 3)));
        assert_eq!(glusterfs_version(""), None);
    }
}
