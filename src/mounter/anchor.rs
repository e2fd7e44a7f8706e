//! An anchor: the core's own mount of one connection. Every mount that a consumer sees is a bind
//! of it.
//!
//! Healing finds dead mounts by their device number, which the kernel reuses once the last mount
//! is gone. So an anchor stays until its connection has been replaced everywhere. After a restart,
//! the anchors are all that the core has to know: the newest may be alive, and the rest is dead.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use rustix::mount::{MountAttrFlags, MountPropagationFlags};

use super::connections::{Connection, ConnectionId, Server};
use super::{Folder, Publication, Restrictions, VolumeSpec, mount_options};
use crate::linux::detached::{self, Detached};
use crate::linux::mountinfo::Mount;
use crate::linux::{self, DeviceId, fuse, mount, mountinfo, remove};
use crate::log::OrLog;
use crate::state;

pub struct Anchor {
    pub connection: ConnectionId,
    pub path: PathBuf,
    /// Keeps the device number in use, also after [`Anchor::remove`]. Is `None` in `drop`, and on
    /// a mount point, where it would keep the user from unmounting.
    root: Option<OwnedFd>,
    /// Where `fusermount3` has mounted the connection, if it has. `path` is then only a note.
    mount_point: Option<PathBuf>,
    /// What publications show of it, if not the root.
    pub sub_dir: OnceLock<OwnedFd>,
    pub device: DeviceId,
    /// Its peer group, once a healing has looked.
    pub group: OnceLock<Option<u64>>,
}

impl Anchor {
    /// Makes a FUSE mount, and returns its descriptor too. `options` are the utility's wish.
    pub fn mount_fuse(
        folder: &Folder,
        id: ConnectionId,
        spec: &VolumeSpec,
        options: &str,
    ) -> Result<(Connection<Self>, OwnedFd)> {
        let path = create_point(folder, id)?;
        let device = mount_options::mount(spec, options, &path)
            .inspect_err(|_| fs::remove_dir(&path).or_debug("remove an unused mount point"))?;
        Ok((Self::open(id, path, Server::Utility)?, device))
    }

    /// Binds what a privileged utility has mounted.
    pub fn bind_utility_mount(
        folder: &Folder,
        id: ConnectionId,
        restrictions: Restrictions,
    ) -> Result<Connection<Self>> {
        let source = folder.utility_mount_point();
        let always = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        let server = server_of(&source)?;
        if restrictions.read_only {
            seal(folder).or_warn("make the utility's file system read-only");
        }
        let path = create_point(folder, id)?;
        let bind = || {
            let copy = Detached::bind(mount::open_path(&source)?)?;
            copy.change(always | attributes(restrictions), mount::PRIVATE)?;
            copy.attach(mount::open_path(&path)?)
        };
        bind().context("cannot bind the utility's mount")?;
        Self::open(id, path, server)
    }

    /// Returns the connections that an earlier process left, oldest first.
    pub fn find(folder: &Folder) -> Result<Vec<Connection<Self>>> {
        let mut found = Vec::new();
        for path in state::list(&folder.anchors())? {
            match path.file_name().and_then(|name| name.to_str()?.parse().ok()) {
                Some(id) if mount::is_mount_point(&path)? => {
                    let server = server_of(&path)?;
                    found.push(Self::open(ConnectionId(id), path, server)?);
                }
                _ => remove::tree(&path)?,
            }
        }
        found.sort_by_key(|connection| connection.id);
        Ok(found)
    }

    fn open(id: ConnectionId, path: PathBuf, server: Server) -> Result<Connection<Self>> {
        let root = mount::open_path(&path)?;
        let device = detached::device_of(&root)?;
        let (root, (mount_point, sub_dir, group)) = (Some(root), Default::default());
        let anchor = Self { connection: id, path, root, mount_point, sub_dir, device, group };
        Ok(Connection::new(id, server, anchor))
    }

    pub fn on_mount_point(
        id: ConnectionId,
        path: PathBuf,
        mount_point: PathBuf,
        device: DeviceId,
    ) -> Connection<Self> {
        let (mount_point, (root, sub_dir, group)) = (Some(mount_point), Default::default());
        let anchor = Self { connection: id, path, root, mount_point, sub_dir, device, group };
        Connection::new(id, Server::Utility, anchor)
    }

    /// Opens the root for a call. Returns `None` if the user has unmounted it.
    pub fn open_root(&self) -> Result<Option<OwnedFd>> {
        let Some(point) = &self.mount_point else {
            return Ok(Some(self.as_fd().try_clone_to_owned()?));
        };
        let top = mount::open_path(point)?;
        Ok((detached::device_of(&top)? == self.device).then_some(top))
    }

    /// Mounts the connection on a publication's target.
    pub fn bind(&self, Publication { target, restrictions, .. }: &Publication) -> Result<()> {
        linux::create_mount_point(target, true)?;
        let bind = || {
            let copy = Detached::bind(self.sub_dir.get().map_or(self.as_fd(), AsFd::as_fd))?;
            copy.change(attributes(*restrictions), MountPropagationFlags::empty())?;
            copy.attach(mount::open_path(target)?)
        };
        bind().with_context(|| format!("cannot mount on {}", target.display()))
    }

    pub fn remove(&self) -> Result<()> {
        remove::tree(&self.path)
    }
}

impl AsFd for Anchor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.root.as_ref().map_or(rustix::fs::ABS, AsFd::as_fd)
    }
}

impl Drop for Anchor {
    /// Closes the root on the pool, as the last close of a file system writes its cache back, and waits for the answers.
    fn drop(&mut self) {
        if let (Some(root), Ok(runtime)) = (self.root.take(), tokio::runtime::Handle::try_current())
        {
            let sub_dir = self.sub_dir.take();
            runtime.spawn_blocking(move || drop((root, sub_dir)));
        }
    }
}

/// Returns the mount flags that enforce `restrictions`.
fn attributes(restrictions: Restrictions) -> MountAttrFlags {
    let mut flags = MountAttrFlags::empty();
    flags.set(MountAttrFlags::MOUNT_ATTR_RDONLY, restrictions.read_only);
    flags.set(MountAttrFlags::MOUNT_ATTR_NOEXEC, restrictions.no_exec);
    flags
}

/// Makes a privileged utility's whole file system read-only, which no runtime can undo as it can a
/// mount's flag. One that the node has mounted elsewhere too is not the volume's to change.
fn seal(folder: &Folder) -> Result<()> {
    let point = folder.utility_mount_point();
    let device = mount::containing(&point)?.device;
    let is_others = |mount: &Mount| {
        mount.device == device && !mount.point.iter().any(|name| name == folder.id())
    };
    // The driver's own view may be a container's, and PID 1 sees the whole node.
    let tables = [mountinfo::own()?, mountinfo::read("/proc/1/mountinfo".as_ref())?];
    if !tables.iter().flatten().any(is_others) {
        mount::set_file_system_read_only(&point)?;
    }
    Ok(())
}

fn server_of(point: &Path) -> Result<Server> {
    let is_fuse = fuse::is_fuse(&mount::containing(point)?.fs_type);
    Ok(if is_fuse { Server::Utility } else { Server::Kernel })
}

fn create_point(folder: &Folder, id: ConnectionId) -> Result<PathBuf> {
    let path = folder.anchors().join(id.to_string());
    fs::create_dir(&path).with_context(|| format!("cannot create {}", path.display()))?;
    Ok(path)
}
