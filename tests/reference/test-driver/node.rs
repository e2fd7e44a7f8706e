//! The node service. A call out of order is refused with FAILED_PRECONDITION.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::mount::{MountFlags, UnmountFlags};
use tonic::Status;

use crate::controller::ATTACHED_TO;
use crate::volume::{Volume, file_name};
use crate::{Driver, Growth, Work, offered, replace};
use mountlet::internal::csi::wire::*;

const COUNTER: &str = "publishes";
const ATTRIBUTES: &str = "attributes";
const SECRETS: &str = "secrets";

impl Work for NodeGetInfoRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        Ok(NodeGetInfoResponse {
            node_id: driver.node_id.clone(),
            max_volumes_per_node: 0,
            accessible_topology: driver.topology(),
        })
    }
}

impl Work for NodeGetCapabilitiesRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        Ok(offered([
            (driver.stage, NodeCapability::StageUnstageVolume),
            (true, NodeCapability::GetVolumeStats),
            (true, NodeCapability::VolumeCondition),
            (driver.expands_beside(Growth::Controller), NodeCapability::ExpandVolume),
            (driver.multi_writer, NodeCapability::SingleNodeMultiWriter),
            (driver.mount_group, NodeCapability::VolumeMountGroup),
        ]))
    }
}

impl Work for NodeStageVolumeRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        ensure!(driver.stage, Status::unimplemented("staging was not offered"));
        let mut volume = Volume::open(driver, &self.volume_id)?;
        let staging = path(&self.staging_target_path)?;
        let is_block = capability(self.volume_capability)?.block.is_some();
        require_attached(driver, &volume, &self.publish_context)?;
        ensure!(staging.is_dir(), Status::failed_precondition("the staging folder is missing"));
        if !is_block && !driver.no_mount && !is_mounted(staging) {
            bind(&volume.files()?, staging)?;
        }
        volume.staged = true;
        volume.save()?;
        Ok(NodeStageVolumeResponse {})
    }
}

impl Work for NodeUnstageVolumeRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        ensure!(driver.stage, Status::unimplemented("staging was not offered"));
        let mut volume = Volume::open(driver, &self.volume_id)?;
        let staging = path(&self.staging_target_path)?;
        ensure!(volume.targets.is_empty(), Status::failed_precondition("still published"));
        unmount(staging)?;
        if std::mem::take(&mut volume.staged) {
            volume.save()?;
        }
        Ok(NodeUnstageVolumeResponse {})
    }
}

impl Work for NodePublishVolumeRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        let mut volume = Volume::open(driver, &self.volume_id)?;
        let target = path(&self.target_path)?;
        let capability = capability(self.volume_capability)?;
        let staged = driver.stage && !is_inline(&self.volume_id);
        if !is_inline(&self.volume_id) {
            require_attached(driver, &volume, &self.publish_context)?;
        }
        ensure!(volume.staged || !staged, Status::failed_precondition("the volume is not staged"));

        let source = if let Some(mount) = &capability.mount {
            create_dir(target)?;
            let files = if driver.no_mount { target.to_owned() } else { volume.files()? };
            if driver.mount_group && !mount.volume_mount_group.is_empty() {
                std::os::unix::fs::chown(&files, None, Some(mount.volume_mount_group.parse()?))?;
                fs::set_permissions(&files, Permissions::from_mode(0o2775))?;
            }
            if driver.write_files || driver.no_mount {
                write_keys(&files.join(ATTRIBUTES), &self.volume_context)?;
                write_keys(&files.join(SECRETS), &self.secrets)?;
                replace(&files.join(COUNTER), format!("{}\n", volume.publishes + 1))?;
            }
            if staged { path(&self.staging_target_path)?.to_owned() } else { files }
        } else {
            if !target.exists() {
                File::create(target).with_context(|| cannot_create(target))?;
            }
            volume.device()?
        };
        if !driver.no_mount && (driver.mount_again || !is_mounted(target)) {
            bind(&source, target)?;
            if self.readonly {
                rustix::mount::mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")?;
            }
        }
        volume.publishes += 1;
        volume.targets.insert(self.target_path);
        volume.save()?;
        Ok(NodePublishVolumeResponse {})
    }
}

impl Work for NodeUnpublishVolumeRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        let mut volume = Volume::open(driver, &self.volume_id)?;
        let target = path(&self.target_path)?;
        if !driver.leave_mount {
            unmount(target)?;
            if driver.no_mount && target.is_dir() {
                remove_written(target)?;
            }
            if target.exists() {
                if target.is_dir() { fs::remove_dir(target) } else { fs::remove_file(target) }?;
            }
        }
        if volume.targets.remove(&self.target_path) {
            if volume.targets.is_empty() {
                volume.release_device()?;
            }
            volume.save()?;
            if is_inline(&self.volume_id) && !driver.leave_mount {
                volume.delete(driver)?;
            }
        }
        Ok(NodeUnpublishVolumeResponse {})
    }
}

impl Work for NodeExpandVolumeRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        let is_offered = driver.expands_beside(Growth::Controller);
        ensure!(is_offered, Status::unimplemented("it was not offered"));
        let mut volume = Volume::open(driver, &self.volume_id)?;
        ensure!(volume.targets.contains(&self.volume_path), Status::not_found("not published"));
        let required = self.capacity_range.unwrap_or_default().required_bytes;
        ensure!(
            volume.capacity >= required || driver.expand == Some(Growth::Node),
            Status::failed_precondition("the controller has not expanded it")
        );
        volume.capacity = volume.capacity.max(required);
        volume.save()?;
        Ok(NodeExpandVolumeResponse { capacity_bytes: volume.capacity })
    }
}

impl Work for NodeGetVolumeStatsRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        let volume = Volume::open(driver, &self.volume_id)?;
        let target = path(&self.volume_path)?;
        ensure!(volume.targets.contains(&self.volume_path), Status::not_found("not published"));
        let space = rustix::fs::statvfs(target)?;
        let bytes = |blocks: u64| (blocks * space.f_frsize) as i64;
        let usage = VolumeUsage {
            available: bytes(space.f_bavail),
            total: bytes(space.f_blocks),
            used: bytes(space.f_blocks - space.f_bfree),
            unit: Unit::Bytes.into(),
        };
        let abnormal = !driver.no_mount && !is_mounted(target);
        let message = if abnormal { "the mount is gone" } else { "healthy" }.to_owned();
        let volume_condition = Some(VolumeCondition { abnormal, message });
        Ok(NodeGetVolumeStatsResponse { usage: vec![usage], volume_condition })
    }
}

/// By its handle, since the context says so only with `podInfoOnMount`, and never on unpublish.
fn is_inline(id: &str) -> bool {
    id.strip_prefix("csi-").is_some_and(|hash| hash.len() == 64)
}

fn path(text: &str) -> Result<&Path> {
    ensure!(!text.is_empty(), Status::invalid_argument("a path is missing"));
    Ok(Path::new(text))
}

fn capability(capability: Option<VolumeCapability>) -> Result<VolumeCapability> {
    capability
        .filter(|it| it.access_mode.is_some() && it.block.is_some() != it.mount.is_some())
        .ok_or_else(|| Status::invalid_argument("the capability is incomplete").into())
}

fn require_attached(driver: &Driver, volume: &Volume, publish_context: &Map) -> Result<()> {
    ensure!(
        !driver.attach || volume.attached && publish_context.contains_key(ATTACHED_TO),
        Status::failed_precondition(
            "the volume is not attached, or its publish context is missing"
        )
    );
    Ok(())
}

fn write_keys(folder: &Path, map: &Map) -> Result<()> {
    create_dir(folder)?;
    map.iter().try_for_each(|(key, value)| replace(&folder.join(file_name(key)), value))
}

/// Removes what a publish wrote, and nothing else.
fn remove_written(target: &Path) -> Result<()> {
    for folder in [ATTRIBUTES, SECRETS].map(|name| target.join(name)) {
        if folder.exists() {
            folder.read_dir()?.try_for_each(|entry| fs::remove_file(entry?.path()))?;
            fs::remove_dir(folder)?;
        }
    }
    let counter = target.join(COUNTER);
    if counter.exists() {
        fs::remove_file(counter)?;
    }
    Ok(())
}

/// Makes no parents: the target's parent is the caller's to make.
fn create_dir(path: &Path) -> Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        created => created.with_context(|| cannot_create(path)),
    }
}

fn cannot_create(path: &Path) -> String {
    format!("cannot create {}", path.display())
}

fn is_mounted(path: &Path) -> bool {
    rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
        .is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn bind(source: &Path, target: &Path) -> Result<()> {
    rustix::mount::mount_bind(source, target)
        .with_context(|| format!("cannot bind {} onto {}", source.display(), target.display()))
}

fn unmount(target: &Path) -> Result<()> {
    while is_mounted(target) {
        rustix::mount::unmount(target, UnmountFlags::NOFOLLOW)
            .with_context(|| format!("cannot unmount {}", target.display()))?;
    }
    Ok(())
}
