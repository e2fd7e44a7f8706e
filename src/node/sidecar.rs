//! The standard CSI controller sidecars. They need an API server, so they are not started; mountlet
//! reads the flags of the provisioner and the attacher, and makes their calls itself.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{self as api, Pod};

use super::control::has_finished;
use super::engine::Engine;
use super::pod;
use crate::linux::path;
use crate::manifest::Resource;
use crate::volume::csi::{Role, Sidecar};
use crate::volume::{KUBELET_DIR, containers, spec_of};

/// The last part of an image's name, without a prefix `csi-`, `external-` or `ose-`.
const SKIPPED: [&str; 8] = [
    "provisioner",
    "attacher",
    "resizer",
    "snapshotter",
    "snapshot-controller",
    "health-monitor-controller",
    "health-monitor-agent",
    "snapshot-metadata",
];

fn kind(container: &api::Container) -> Option<&str> {
    let name =
        container.image.as_deref()?.split('@').next()?.rsplit('/').next()?.split(':').next()?;
    let bare =
        name.trim_start_matches("ose-").trim_start_matches("csi-").trim_start_matches("external-");
    // An image that is only called `provisioner` could be anything.
    (SKIPPED.contains(&bare) && (bare != name || name == "snapshot-controller")).then_some(bare)
}

pub fn is_skipped(container: &api::Container) -> bool {
    kind(container).is_some()
}

pub fn of_pods(engine: &Engine, pods: &[Arc<Pod>]) -> Vec<Sidecar> {
    let live = pods.iter().filter(|pod| !has_finished(pod));
    live.flat_map(|pod| {
        containers(spec_of(pod)).filter_map(|container| read(engine, pod, container))
    })
    .collect()
}

fn read(engine: &Engine, pod: &Pod, container: &api::Container) -> Option<Sidecar> {
    let role = match kind(container)? {
        "provisioner" => Role::Provisioner,
        "attacher" => Role::Attacher,
        _ => return None,
    };
    let env = pod::environment(&engine.store, pod, container).unwrap_or_default();
    let words = container.command.iter().chain(&container.args).flatten();
    let words: Vec<String> =
        words.map(|word| pod::expand(word, |name| env.get(name).cloned())).collect();
    let address = flag(&words, "csi-address", false).unwrap_or("/run/csi/socket");
    let node_path = on_node(pod, container, &path::clean(address.trim_start_matches("unix:")))?;
    let node = spec_of(pod).node_name.as_deref().and_then(|name| engine.node(name));
    Some(Sidecar {
        pod_uid: pod.uid().to_owned(),
        role,
        node: node.map(|node| node.name().to_owned()),
        socket: node.and_then(|node| node.host.files.real(&node_path).ok()),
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
    fn sidecars_are_known_by_the_end_of_their_name() {
        for (image, skipped) in [
            ("registry.k8s.io/sig-storage/csi-provisioner:v5.2.0", true),
            ("mirror.example:5000/a/b/csi-attacher@sha256:00", true),
            ("public.ecr.aws/eks-distro/kubernetes-csi/external-resizer:v1", true),
            ("csi-external-health-monitor-controller", true),
            ("snapshot-controller:v8", true),
            ("csi-provisioner/driver:v1", false),
            ("my/provisioner", false),
            ("csi-node-driver-registrar", false),
        ] {
            assert_eq!(
                is_skipped(&api::Container { image: Some(image.into()), ..Default::default() }),
                skipped,
                "{image}"
            );
        }
    }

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
