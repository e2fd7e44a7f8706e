//! emptyDir volumes.

use anyhow::Result;
use k8s_openapi::api::core::v1::EmptyDirVolumeSource;
use rustix::mount::MountFlags;

use super::{Volume, Volumes, containers, downward, ownership};
use crate::linux::mount;
use crate::manifest::Quantity;

pub fn set_up(pod: &Volumes, name: &str, source: &EmptyDirVolumeSource) -> Result<Volume> {
    let path = pod.dir("empty-dir", name);
    let real = pod.node.files.create_dir(&path, 0o777)?;
    if source.medium.as_deref() == Some("Memory") {
        let size_limit = source.size_limit.as_ref().map(|limit| Quantity::of(limit).value());
        let bounds = [size_limit, memory_limit(pod), Some(downward::machine_memory())];
        mount_memory(&real, bounds.into_iter().flatten().filter(|&bytes| bytes > 0).min())?;
    }
    if let Some(group) = ownership::FsGroup::of(pod.spec()) {
        group.always().apply(&real, false)?;
    }
    Ok(Volume::ordinary(path, false))
}

pub fn mount_memory(folder: &std::path::Path, bytes: Option<i64>) -> Result<()> {
    if mount::is_mount_point(folder)? {
        return Ok(());
    }
    let options = bytes.map(|bytes| format!("size={bytes}")).unwrap_or_default();
    mount::new("tmpfs", folder, MountFlags::empty(), options.as_bytes())
}

/// Returns the memory that the whole pod may use, if each of its containers has a limit.
fn memory_limit(pod: &Volumes) -> Option<i64> {
    let (mut together, mut alone) = (0i64, 0);
    for container in containers(pod.spec()) {
        let limit =
            Quantity::of(container.resources.as_ref()?.limits.as_ref()?.get("memory")?).value();
        let is_main = pod.spec().containers.iter().any(|main| main.name == container.name);
        if is_main || container.restart_policy.is_some() {
            together = together.saturating_add(limit);
        } else {
            alone = alone.max(together.saturating_add(limit));
        }
    }
    Some(together.max(alone))
}
