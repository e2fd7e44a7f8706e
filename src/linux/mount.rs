//! Making, inspecting and detaching mounts.

use std::cell::LazyCell;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use linux_raw_sys::general as kernel;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{
    FsPickFlags, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags, UnmountFlags,
};

use super::{fd_path, mountinfo};

pub const PRIVATE: MountPropagationFlags = MountPropagationFlags::PRIVATE;
pub const SHARED: MountPropagationFlags = MountPropagationFlags::SHARED;
pub const SLAVE: MountPropagationFlags = MountPropagationFlags::DOWNSTREAM;
pub const UNBINDABLE: MountPropagationFlags = MountPropagationFlags::UNBINDABLE;
pub const RPRIVATE: MountPropagationFlags = PRIVATE.union(MountPropagationFlags::REC);
pub const RSHARED: MountPropagationFlags = SHARED.union(MountPropagationFlags::REC);
pub const RSLAVE: MountPropagationFlags =
    MountPropagationFlags::DOWNSTREAM.union(MountPropagationFlags::REC);

pub fn new(fs_type: &str, target: &Path, flags: MountFlags, options: &[u8]) -> Result<()> {
    let options = CString::new(options)?;
    rustix::mount::mount(fs_type, target, fs_type, flags, options.as_c_str())
        .with_context(|| format!("cannot mount {fs_type} on {}", target.display()))
}

pub fn bind(source: &Path, target: &Path) -> Result<()> {
    rustix::mount::mount_bind(source, target).with_context(|| cannot_bind(source, target))
}

pub fn rbind(source: &Path, target: &Path) -> Result<()> {
    rustix::mount::mount_bind_recursive(source, target).with_context(|| cannot_bind(source, target))
}

fn cannot_bind(source: &Path, target: &Path) -> String {
    format!("cannot bind {} onto {}", source.display(), target.display())
}

pub fn set_propagation(target: &Path, flags: MountPropagationFlags) -> Result<()> {
    rustix::mount::mount_change(target, flags)
        .with_context(|| format!("cannot change the propagation of {}", target.display()))
}

/// Gives the private mount at `target` the peers and the master of `model`. Needs Linux 5.15.
pub fn copy_propagation(model: &Path, target: &Path) -> Result<()> {
    rustix::mount::move_mount(CWD, model, CWD, target, MoveMountFlags::MOVE_MOUNT_SET_GROUP)
        .with_context(|| format!("cannot make {} a peer of {}", target.display(), model.display()))
}

/// Adds flags such as read-only to one mount, and keeps the restrictions that it has.
pub fn add_flags(target: &Path, flags: MountFlags) -> Result<()> {
    let remount = || {
        // statvfs and mount agree on the values of these.
        let kept = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        let present =
            MountFlags::from_bits_truncate(rustix::fs::statvfs(target)?.f_flag.bits() as u32);
        rustix::mount::mount_remount(target, flags | (present & kept) | MountFlags::BIND, "")
    };
    remount().with_context(|| format!("cannot change the flags of the mount {}", target.display()))
}

/// Makes a mount read-only, and since Linux 5.12 also those below it.
pub fn set_read_only(target: &Path) -> Result<()> {
    if !has_recursive_read_only() {
        return add_flags(target, MountFlags::RDONLY);
    }
    let attr_set = kernel::MOUNT_ATTR_RDONLY.into();
    let change = kernel::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (mount, flags) = (open_path(target)?, libc::AT_EMPTY_PATH | libc::AT_RECURSIVE);
    let (fd, size) = (mount.as_raw_fd(), size_of_val(&change));
    // SAFETY: the kernel reads a C string, and `size` bytes of `change`.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const change, size)
    };
    let error = (result != 0).then(io::Error::last_os_error);
    error.map_or(Ok(()), Err).with_context(|| format!("cannot make {} read-only", target.display()))
}

/// Makes the file system that is mounted at `point` read-only, in all its mounts.
pub fn set_file_system_read_only(point: &Path) -> io::Result<()> {
    let context = rustix::mount::fspick(CWD, point, FsPickFlags::FSPICK_CLOEXEC)?;
    rustix::mount::fsconfig_set_flag(&context, "ro")?;
    Ok(rustix::mount::fsconfig_reconfigure(&context)?)
}

/// Moves a tree of mounts. The parent of `source` must not be shared.
pub fn relocate(source: &Path, target: &Path) -> Result<()> {
    rustix::mount::mount_move(source, target)
        .with_context(|| format!("cannot move a mount to {}", target.display()))
}

/// Detaches the topmost mount at `target`, with all below it. Never waits for a file system.
///
/// An unmount travels to the peers of its parent. If this is a recursive bind of the host's tree,
/// the host's own disks would go with the copies, so the copies are made private first.
pub fn detach(target: &Path) -> Result<()> {
    open_path(target)
        .and_then(detach_fd)
        .with_context(|| format!("cannot unmount {}", target.display()))
}

pub(super) fn detach_fd(mount: OwnedFd) -> io::Result<()> {
    rustix::mount::mount_change(fd_path(&mount), RPRIVATE)?;
    Ok(rustix::mount::unmount(fd_path(&mount), UnmountFlags::DETACH)?)
}

/// Detaches every mount that is stacked at `target`, which need not exist.
pub fn detach_all(target: &Path) -> Result<()> {
    while is_mount_point(target)? {
        detach(target)?;
    }
    Ok(())
}

/// Whether something is mounted at `path`. Sees a bind from the same file system, and does not
/// touch the mounted file system, which may be dead.
pub fn is_mount_point(path: &Path) -> Result<bool> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(true) };
    let entry = rustix::fs::open(parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).and_then(
        |parent| rustix::fs::openat2(parent, name, HANDLE, Mode::empty(), ResolveFlags::NO_XDEV),
    );
    match entry {
        Err(Errno::XDEV) => Ok(true),
        Ok(_) | Err(Errno::NOENT) => Ok(false),
        Err(errno) => Err(errno).with_context(|| format!("cannot look at {}", path.display())),
    }
}

/// The flags that open a name without following it and without opening the file behind it.
pub const HANDLE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub fn open_path(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, HANDLE, Mode::empty())?)
}

/// The mount table's id of the mount that `fd` lies on. Does not touch its file system.
pub fn id_of(fd: impl AsFd) -> Result<u64> {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", fd.as_fd().as_raw_fd()))?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
    id.context("/proc/self/fdinfo names no mount")
}

/// The id of the mount that `path` lies on, if it exists.
pub fn id_at(path: &Path) -> Option<u64> {
    id_of(open_path(path).ok()?).ok()
}

/// The mount table's entry for the mount that `path` lies on.
pub fn containing(path: &Path) -> Result<mountinfo::Mount> {
    find(&mountinfo::own()?, path).cloned()
}

fn find<'a>(table: &'a [mountinfo::Mount], path: &Path) -> Result<&'a mountinfo::Mount> {
    let id = id_of(open_path(path).with_context(|| format!("cannot open {}", path.display()))?)?;
    let mount = table.iter().find(|mount| mount.id == id);
    mount.with_context(|| format!("the mount of {} is not in the mount table", path.display()))
}

/// Which way mount events can travel through a mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sharing {
    pub shared: bool,
    pub slave: bool,
}

/// The sharing of the mount that `path` lies on. Reads the mount table only before Linux 6.8.
pub fn sharing(path: &Path) -> Result<Sharing> {
    if let Some(status) = statmount(path) {
        let has = |flag: u32| status.mnt_propagation & u64::from(flag) != 0;
        return Ok(Sharing { shared: has(kernel::MS_SHARED), slave: has(kernel::MS_SLAVE) });
    }
    let mount = containing(path)?;
    Ok(Sharing { shared: mount.shared.is_some(), slave: mount.master.is_some() })
}

/// Returns the flags of the mount that each path lies on. It asks no file system, and reads the
/// mount table only before Linux 6.8.
pub fn flags_of<'a>(paths: impl Iterator<Item = &'a Path>) -> Result<Vec<MountAttrFlags>> {
    let table = LazyCell::new(mountinfo::own);
    let flags = |path: &Path| {
        if let Some(status) = statmount(path) {
            return Ok(MountAttrFlags::from_bits_retain(status.mnt_attr as u32));
        }
        let table = table.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        Ok(find(table, path)?.restrictions)
    };
    paths.map(flags).collect()
}

/// Whether the mount `top`, whose mount point is in `folder`, lies on top of another mount there.
///
/// Its unmount would travel to that one's peers, which cannot be reached to be made private.
pub fn is_stacked(folder: impl AsFd, top: impl AsFd) -> Result<bool> {
    let parent = match statmount(&fd_path(&top)) {
        Some(status) => Some(status.mnt_parent_id_old.into()),
        None => {
            let id = id_of(&top)?;
            mountinfo::own()?.into_iter().find(|mount| mount.id == id).map(|mount| mount.parent)
        }
    };
    let holder = id_of(folder)?;
    Ok(parent.is_some_and(|parent| parent != holder))
}

/// As [`is_stacked`], for a path that need not be a mount point.
pub fn is_stacked_at(path: &Path) -> Result<bool> {
    let folder = path.parent().unwrap_or(path);
    Ok(is_mount_point(path)? && is_stacked(std::fs::File::open(folder)?, open_path(path)?)?)
}

fn statmount(path: &Path) -> Option<kernel::statmount> {
    let unique_id = StatxFlags::from_bits_retain(kernel::STATX_MNT_ID_UNIQUE);
    let status = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, unique_id).ok()?;
    if status.stx_mask & kernel::STATX_MNT_ID_UNIQUE == 0 {
        return None;
    }
    // SAFETY: both structures hold only integers, for which zero is a valid value.
    let (mut request, mut reply): (kernel::mnt_id_req, kernel::statmount) =
        unsafe { std::mem::zeroed() };
    request.size = kernel::MNT_ID_REQ_SIZE_VER0;
    request.mnt_id = status.stx_mnt_id;
    request.param = kernel::STATMOUNT_MNT_BASIC.into();
    let call = kernel::__NR_statmount.into();
    // SAFETY: the kernel reads `request.size` bytes, and writes no more than the size given.
    let result =
        unsafe { libc::syscall(call, &raw const request, &raw mut reply, size_of_val(&reply), 0) };
    (result == 0).then_some(reply)
}

/// Whether a runtime can make a whole tree of mounts read-only, which takes Linux 5.12.
pub fn has_recursive_read_only() -> bool {
    // SAFETY: a size of zero is refused before any pointer is read.
    let result = unsafe { libc::syscall(libc::SYS_mount_setattr, -1, 0usize, 0, 0usize, 0usize) };
    result == 0 || io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL)
}

pub fn is_on_overlayfs(path: &Path) -> Result<bool> {
    let status =
        rustix::fs::statfs(path).with_context(|| format!("cannot look at {}", path.display()))?;
    Ok(status.f_type == libc::OVERLAYFS_SUPER_MAGIC)
}
