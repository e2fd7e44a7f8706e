//! What a pod's spec lets it do for other pods, and what it asks of them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{self as api, PersistentVolume, Pod};

use super::sidecar;
use crate::linux::path;
use crate::manifest::mounter::DRIVER;
use crate::manifest::mounter::volumes::is_mounters;
use crate::manifest::{Propagation, Resource};
use crate::store::Store;
use crate::volume::{claim_name, containers, spec_of};

pub const REGISTRY_DIR: &str = "/var/lib/kubelet/plugins_registry";
const MOUNT_POD_DIR: &str = "/var/lib/kubelet/plugin-containers";

/// Returns the hostPaths that a container can write to.
fn writable_paths<'a>(
    pod: &'a Pod,
    container: &'a api::Container,
) -> impl Iterator<Item = PathBuf> + 'a {
    let writable =
        container.volume_mounts.iter().flatten().filter(|mount| mount.read_only != Some(true));
    writable.filter_map(|mount| {
        let volume =
            spec_of(pod).volumes.iter().flatten().find(|volume| volume.name == mount.name)?;
        Some(path::clean(
            Path::new(&volume.host_path.as_ref()?.path)
                .join(mount.sub_path.as_deref().unwrap_or_default()),
        ))
    })
}

/// Tells whether the pod can write to `wanted`, or makes it on the way to a folder below it.
pub fn can_make(pod: &Pod, wanted: &Path) -> bool {
    let mut paths = containers(spec_of(pod)).flat_map(|container| writable_paths(pod, container));
    paths.any(|path| wanted.starts_with(&path) || path.starts_with(wanted))
}

/// Returns how many drivers a pod may register.
pub fn registrars(pod: &Pod) -> usize {
    let is_registrar = |container: &&api::Container| {
        writable_paths(pod, container).any(|path| path.starts_with(REGISTRY_DIR))
    };
    containers(spec_of(pod))
        .filter(is_registrar)
        .count()
        .max(can_make(pod, REGISTRY_DIR.as_ref()).into())
}

pub fn uses_propagation(pod: &Pod, mode: Propagation) -> bool {
    let mut mounts =
        containers(spec_of(pod)).flat_map(|container| container.volume_mounts.iter().flatten());
    mounts.any(|mount| Propagation::of(mount) == mode)
}

/// Tells whether the pod is a part of a CSI driver's deployment.
pub fn is_driver_pod(pod: &Pod) -> bool {
    registrars(pod) > 0 || containers(spec_of(pod)).any(sidecar::is_skipped)
}

pub fn can_be_mount_pod(pod: &Pod) -> bool {
    can_make(pod, MOUNT_POD_DIR.as_ref())
}

/// Returns a test of whether a pod has a Mounter's volume.
pub fn mounter_consumers(store: &Store) -> impl Fn(&Pod) -> bool + use<> {
    let claim_of = |volume: &Arc<PersistentVolume>| {
        let spec = volume.spec.as_ref().filter(|_| is_mounters(volume))?;
        let claim = spec.claim_ref.as_ref()?;
        Some((claim.namespace.clone()?, claim.name.clone()?))
    };
    let claims: HashSet<_> = store.list().iter().filter_map(claim_of).collect();
    move |pod| {
        spec_of(pod).volumes.iter().flatten().any(|volume| {
            let is_ours = |claim| claims.contains(&(pod.namespace().to_owned(), claim));
            volume.csi.iter().any(|csi| csi.driver == DRIVER)
                || claim_name(pod, volume).is_some_and(is_ours)
        })
    }
}
