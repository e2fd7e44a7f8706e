//! The driver's own mount of one generation. Every mount that a pod sees is a bind of it.
//!
//! Healing finds dead mounts by their device number, which the kernel reuses once the last mount
//! is gone. So an anchor stays until its generation has been replaced everywhere. After a restart,
//! the anchors are all that the driver has to know: the newest may be alive, and the rest is dead.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, MountFlags};

use super::folder::Folder;
use super::request::Order;
use crate::linux::detached::{self, Detached};
use crate::linux::{self, fuse, mount, remove};
use crate::state;

pub struct Anchor {
    pub generation: u32,
    pub path: PathBuf,
    /// Keeps the device number in use, also after [`Anchor::remove`]. Is `None` only in `drop`.
    root: Option<OwnedFd>,
    pub device: (u32, u32),
    /// Otherwise the kernel serves it, and it cannot die.
    pub is_fuse: bool,
    /// Its peer group, once a healing has looked.
    pub group: OnceLock<Option<u64>>,
}

impl Anchor {
    /// Makes a FUSE mount, and returns its descriptor too. `options` are the utility's wish.
    pub fn mount_fuse(
        folder: &Folder,
        generation: u32,
        order: &Order,
        options: &str,
    ) -> Result<(Self, OwnedFd)> {
        let path = create_point(folder, generation)?;
        let (mut flags, options) = allowed(options);
        flags.set(MountFlags::RDONLY, order.read_only || flags.contains(MountFlags::RDONLY));
        flags.set(MountFlags::NOEXEC, order.no_exec || flags.contains(MountFlags::NOEXEC));
        let device = fuse::mount(&order.mounter, &path, flags, &options)
            .inspect_err(|_| drop(fs::remove_dir(&path)))?;
        Ok((Self::open(generation, path, true)?, device))
    }

    /// Waits for a privileged utility to mount, and binds that.
    pub async fn adopt(folder: &Folder, generation: u32, order: &Order) -> Result<Self> {
        let source = folder.utility_mount_point();
        // Polling the table reports each change.
        let table = linux::readable(fs::File::open("/proc/self/mountinfo")?.into())?;
        while !mount::is_mount_point(&source)? {
            table.readable().await?.clear_ready();
        }
        let mut flags = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        flags.set(MountAttrFlags::MOUNT_ATTR_RDONLY, order.read_only);
        flags.set(MountAttrFlags::MOUNT_ATTR_NOEXEC, order.no_exec);
        let is_fuse = fuse::is_fuse(&mount::containing(&source)?.fs_type);
        let path = create_point(folder, generation)?;
        let bind = || {
            let copy = Detached::bind(mount::open_path(&source)?)?;
            copy.change(flags, mount::PRIVATE)?;
            copy.attach(mount::open_path(&path)?)
        };
        bind().context("cannot bind the utility's mount")?;
        Self::open(generation, path, is_fuse)
    }

    /// Those that an earlier driver left, oldest first.
    pub fn find(folder: &Folder) -> Result<Vec<Self>> {
        let mut anchors = Vec::new();
        for path in state::list(&folder.anchors())? {
            let generation = path.file_name().and_then(|name| name.to_str()?.parse().ok());
            match generation {
                Some(generation) if mount::is_mount_point(&path)? => {
                    let is_fuse = fuse::is_fuse(&mount::containing(&path)?.fs_type);
                    anchors.push(Self::open(generation, path, is_fuse)?);
                }
                _ => remove::tree(&path)?,
            }
        }
        anchors.sort_by_key(|anchor| anchor.generation);
        Ok(anchors)
    }

    fn open(generation: u32, path: PathBuf, is_fuse: bool) -> Result<Self> {
        let root = mount::open_path(&path)?;
        let device = detached::device_of(&root)?;
        Ok(Self { generation, path, root: Some(root), device, is_fuse, group: OnceLock::new() })
    }

    /// Blocks until the file system answers, however long that takes.
    pub fn probe(&self) -> Result<()> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
        match rustix::fs::statx(self, "", flags, StatxFlags::BASIC_STATS) {
            // A utility that checks permissions by itself may keep root out.
            Ok(_) | Err(Errno::ACCESS | Errno::PERM) => Ok(()),
            Err(errno) => Err(errno).context("the mount does not answer"),
        }
    }

    /// Blocks until the utility has been given all that the kernel has for it.
    pub fn flush(&self) {
        if let Ok(top) = fs::File::open(linux::fd_path(self)) {
            let _ = rustix::fs::syncfs(top);
        }
        // The kernel tells of a close in the background, and an unmount would drop that.
        let _ = rustix::fs::fstatfs(self);
    }

    pub fn show_at(&self, target: &Path) -> Result<()> {
        linux::create_mount_point(target, true)?;
        Detached::bind(self)
            .and_then(|copy| copy.attach(mount::open_path(target)?))
            .with_context(|| format!("cannot mount on {}", target.display()))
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
    /// The last close of a file system writes its cache back, and waits for the answers.
    fn drop(&mut self) {
        if let (Some(root), Ok(runtime)) = (self.root.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn_blocking(move || drop(root));
        }
    }
}

fn create_point(folder: &Folder, generation: u32) -> Result<PathBuf> {
    let path = folder.anchors().join(generation.to_string());
    fs::create_dir(&path).with_context(|| format!("cannot create {}", path.display()))?;
    Ok(path)
}

/// Those of a utility's options that can only restrict or tune its own mount.
fn allowed(options: &str) -> (MountFlags, Vec<String>) {
    let (mut flags, mut kept) = (MountFlags::NOSUID | MountFlags::NODEV, Vec::new());
    for option in options.split(',') {
        match option.split_once('=').unwrap_or((option, "")) {
            ("ro", "") => flags |= MountFlags::RDONLY,
            ("noexec", "") => flags |= MountFlags::NOEXEC,
            ("noatime", "") => flags |= MountFlags::NOATIME,
            ("sync", "") => flags |= MountFlags::SYNCHRONOUS,
            ("dirsync", "") => flags |= MountFlags::DIRSYNC,
            ("default_permissions", "") => kept.push("default_permissions".to_owned()),
            ("max_read", bytes) => {
                kept.extend(bytes.parse::<u32>().map(|bytes| format!("max_read={bytes}")));
            }
            _ => {}
        }
    }
    (flags, kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_utility_cannot_loosen_its_mount() {
        let (flags, kept) = allowed("suid,dev,ro,fd=0,user_id=5,max_read=4096,max_read=x,blkdev");
        assert_eq!(flags, MountFlags::NOSUID | MountFlags::NODEV | MountFlags::RDONLY);
        assert_eq!(kept, ["max_read=4096"]);
    }
}
