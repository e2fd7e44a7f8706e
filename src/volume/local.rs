//! `local` PersistentVolumes, and the built-in provisioner that makes such volumes.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::PersistentVolume;
use rustix::mount::MountFlags;

use super::{Volume, Volumes, ownership};
use crate::linux::{mount, remove};
use crate::manifest::Resource;
use crate::pending::Awaited;

/// The names of the built-in provisioner. The second is kind's, so that its StorageClasses work as
/// they are.
pub const PROVISIONERS: [&str; 2] = ["mountlet.dev/local", "rancher.io/local-path"];

pub fn set_up(pod: &Volumes, persistent: &PersistentVolume, read_only: bool) -> Result<Volume> {
    let spec = persistent.spec.clone().unwrap_or_default();
    let given = PathBuf::from(spec.local.unwrap_or_default().path);
    let node_path = pod.node.files.resolve(&given)?;
    let real = pod.node.files.locate(&node_path);
    let named = format!("the path {} of {}", given.display(), persistent.key());
    if !real.exists() {
        return Err(
            Awaited::Path { node_path, real }.because(format!("{named} does not exist; create it"))
        );
    }
    if spec.volume_mode.as_deref() == Some("Block") {
        return Ok(Volume::ordinary(node_path, read_only));
    }
    ensure!(real.is_dir(), "{named} is not a folder, and mountlet formats no disk; mount it first");

    let flags = flags(&spec.mount_options.unwrap_or_default())?;
    let read_only = read_only || flags.contains(MountFlags::RDONLY);
    let path = pod.dir("local-volume", persistent.name());
    let target = pod.node.files.create_dir(&path, 0o750)?;
    if !mount::is_mount_point(&target)? {
        mount::bind(&real, &target)?;
    }
    if !flags.is_empty() {
        mount::add_flags(&target, flags)?;
    }
    if let Some(group) = ownership::FsGroup::of(pod.spec()).filter(|_| !read_only) {
        group.apply(&target, false)?;
    }
    Ok(Volume::ordinary(path, read_only))
}

fn flags(options: &[String]) -> Result<MountFlags> {
    let flag = |option| match option {
        "ro" => Ok(MountFlags::RDONLY),
        "nosuid" => Ok(MountFlags::NOSUID),
        "nodev" => Ok(MountFlags::NODEV),
        "noexec" => Ok(MountFlags::NOEXEC),
        "noatime" => Ok(MountFlags::NOATIME),
        "nodiratime" => Ok(MountFlags::NODIRATIME),
        "relatime" => Ok(MountFlags::RELATIME),
        "strictatime" => Ok(MountFlags::STRICTATIME),
        "rw" | "defaults" | "bind" => Ok(MountFlags::empty()),
        _ => bail!("the mount option {option} cannot apply to a folder; remove it"),
    };
    options.iter().flat_map(|options| options.split(',')).map(flag).collect()
}

/// Makes the folder of a new volume. Any user of a pod can write to it, as with kind's provisioner.
pub fn provision(claims_dir: &Path, name: &str) -> Result<PathBuf> {
    let folder = claims_dir.join(name);
    crate::state::create_private_dir(&folder)?;
    fs::set_permissions(&folder, PermissionsExt::from_mode(0o777))
        .with_context(|| format!("cannot open up {}", folder.display()))?;
    Ok(folder)
}

/// Deletes a volume's folder. It goes by the volume's name and not by its path, so it deletes only
/// what [`provision`] made.
pub fn delete(claims_dir: &Path, name: &str) -> Result<()> {
    remove::tree(&claims_dir.join(name))
}
