//! The standard CSI controller sidecars. They need an API server, so they are not started; mountlet
//! reads their flags, and makes their calls itself.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{self as api, Pod};

use super::env;
use super::local_node::Nodes;
use super::object::has_finished;
use crate::linux::path;
use crate::manifest::{Resource, SidecarKind};
use crate::store::Store;
use crate::volume::csi::{Role, Sidecar};
use crate::volume::{KUBELET_DIR, containers, spec_of};

pub fn is_skipped(container: &api::Container) -> bool {
    SidecarKind::of(container).is_some_and(SidecarKind::is_controller)
}

/// Returns the settings of each sidecar in `pods` whose calls mountlet makes.
pub fn of_pods(store: &Store, nodes: &Nodes, pods: &[Arc<Pod>]) -> Vec<Sidecar> {
    let live = pods.iter().filter(|pod| !has_finished(pod));
    live.flat_map(|pod| {
        containers(spec_of(pod)).filter_map(|container| read(store, nodes, pod, container))
    })
    .collect()
}

fn read(store: &Store, nodes: &Nodes, pod: &Pod, container: &api::Container) -> Option<Sidecar> {
    let role = match SidecarKind::of(container)? {
        SidecarKind::Provisioner => Role::Provisioner,
        SidecarKind::Attacher => Role::Attacher,
        SidecarKind::Resizer => Role::Resizer,
        SidecarKind::Snapshotter => Role::Snapshotter,
        _ => return None,
    };
    let env = env::of(store, pod, container).unwrap_or_default();
    let words = container.command.iter().chain(&container.args).flatten();
    let words: Vec<String> =
        words.map(|word| env::expand(word, |name| env.get(name).cloned())).collect();
    let address = flag(&words, "csi-address", false).unwrap_or("/run/csi/socket");
    let node_path = on_node(pod, container, &path::clean(address.trim_start_matches("unix:")))?;
    let node = spec_of(pod).node_name.as_deref().and_then(|name| nodes.get(name));
    Some(Sidecar {
        pod_uid: pod.uid().to_owned(),
        role,
        node: node.map(|node| node.name().to_owned()),
        socket: node.and_then(|node| node.context.files.real(&node_path).ok()),
        timeout: flag(&words, "timeout", false)
            .and_then(|text| humantime::parse_duration(text).ok()),
        extra_create_metadata: matches!(
            flag(&words, "extra-create-metadata", true),
            Some("true" | "True" | "1" | "t")
        ),
        default_fs_type: flag(&words, "default-fstype", false).unwrap_or_default().to_owned(),
    })
}

/// Reads a flag as Go does: one dash or two, a value after `=` or as the next word, and the last wins.
fn flag<'a>(words: &'a [String], name: &str, is_switch: bool) -> Option<&'a str> {
    words.iter().enumerate().rev().find_map(|(index, word)| {
        match word.strip_prefix('-')?.trim_start_matches('-').strip_prefix(name)? {
            "" if is_switch => Some("true"),
            "" => words.get(index + 1).map(String::as_str),
            rest => rest.strip_prefix('='),
        }
    })
}

/// Where a path in a container is on the node, if it lies in a hostPath or an emptyDir.
fn on_node(pod: &Pod, container: &api::Container, inside: &Path) -> Option<PathBuf> {
    let mounts = container.volume_mounts.iter().flatten();
    let holding = mounts.filter_map(|mount| {
        Some((mount, inside.strip_prefix(path::clean(&mount.mount_path)).ok()?))
    });
    let (mount, rest) = holding.min_by_key(|(_, rest)| rest.components().count())?;
    let volume = spec_of(pod).volumes.iter().flatten().find(|volume| volume.name == mount.name)?;
    let of_pod = || {
        format!("{KUBELET_DIR}/pods/{}/volumes/kubernetes.io~empty-dir/{}", pod.uid(), volume.name)
    };
    let top = volume
        .host_path
        .as_ref()
        .map(|source| source.path.clone())
        .or(volume.empty_dir.as_ref().map(|_| of_pod()))?;
    Some(path::clean(
        Path::new(&top).join(mount.sub_path.as_deref().unwrap_or_default()).join(rest),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_read_as_go_reads_them() {
        let words = "-csi-address=/a --timeout 5s --timeouts=1 --extra --csi-address=/b"
            .split(' ')
            .map(String::from);
        let words: Vec<String> = words.collect();
        assert_eq!(flag(&words, "csi-address", false), Some("/b"));
        assert_eq!(flag(&words, "timeout", false), Some("5s"));
        assert_eq!(flag(&words, "extra", true), Some("true"));
        assert_eq!(flag(&words, "absent", true), None);
    }
}
