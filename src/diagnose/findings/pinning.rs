//! Private copies of the folders in which the kubelet mounts volumes.

use std::path::Path;

use super::pod::{Mount, Pod};
use super::{Code, Finding, csi};
use crate::manifest::Propagation;

/// The folders that hold volume mounts, below the kubelet's folder. A driver's own folder in
/// `plugins` is not above either.
const VOLUME_FOLDERS: [&str; 2] = ["pods", "plugins/kubernetes.io/csi"];

pub fn find(pod: &Pod) -> Vec<Finding> {
    let kubelet = csi::kubelet_folder(pod);
    let holds_volumes = |folder: &Path| {
        VOLUME_FOLDERS.iter().any(|volumes| kubelet.join(volumes).starts_with(folder))
    };
    let finding = |mount: &Mount| {
        let folder = mount.host_path().filter(|folder| holds_volumes(folder))?;
        let what_happens = format!(
            "this private copy of {} keeps the volumes that other pods have when the container \
             starts, so their disks stay busy after the node unmounts them, and may not detach",
            folder.display()
        );
        let fix = "set mountPropagation: HostToContainer".to_owned();
        Some(Finding::new(Code::PinsVolumes, pod, mount.field(), what_happens, fix))
    };
    let lasting = pod.containers.iter().filter(|container| container.lasts);
    let mounts = lasting.flat_map(|container| container.mounts.values());
    mounts.filter(|mount| mount.propagation == Propagation::None).filter_map(finding).collect()
}
