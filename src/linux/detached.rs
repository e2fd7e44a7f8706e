//! Mounts that are attached nowhere yet, so that they can be prepared here and placed elsewhere.
//!
//! Everything goes by descriptor, and nothing asks the mounted file system.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use linux_raw_sys::general as kernel;
use rustix::fs::{AtFlags, CWD, Statx, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};

use super::DeviceId;

const BY_DESCRIPTORS: MoveMountFlags =
    MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH.union(MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH);

/// A detached mount. It is unmounted when dropped, unless it has been attached.
pub struct Detached(OwnedFd);

impl Detached {
    /// A bind of `source`, which has to lie in the caller's namespace. If the source's mount is
    /// shared, this is its peer.
    pub fn bind(source: impl AsFd) -> io::Result<Self> {
        Self::open(source, OpenTreeFlags::empty())
    }

    /// As [`Detached::bind`], with the mounts below.
    pub fn rbind(source: impl AsFd) -> io::Result<Self> {
        Self::open(source, OpenTreeFlags::AT_RECURSIVE)
    }

    fn open(source: impl AsFd, flags: OpenTreeFlags) -> io::Result<Self> {
        let clone = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        Ok(Self(rustix::mount::open_tree(
            source,
            "",
            flags | clone | OpenTreeFlags::AT_EMPTY_PATH,
        )?))
    }

    /// Adds flags, and sets the propagation unless that is empty. Needs Linux 5.12.
    pub fn change(
        &self,
        add: MountAttrFlags,
        propagation: MountPropagationFlags,
    ) -> io::Result<()> {
        let (attr_set, propagation) = (add.bits().into(), propagation.bits().into());
        let change = kernel::mount_attr { attr_set, attr_clr: 0, propagation, userns_fd: 0 };
        let (fd, flags, size) = (self.0.as_raw_fd(), libc::AT_EMPTY_PATH, size_of_val(&change));
        // SAFETY: the kernel reads a C string, and `size` bytes of `change`.
        let result = unsafe {
            libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const change, size)
        };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Makes this private mount a peer of `model`. Needs Linux 5.15.
    pub fn join(&self, model: &Self) -> io::Result<()> {
        model.move_to(self, MoveMountFlags::MOVE_MOUNT_SET_GROUP)
    }

    pub fn attach(&self, target: impl AsFd) -> io::Result<()> {
        self.move_to(target, MoveMountFlags::empty())
    }

    /// Attaches this between the mount `top` and its mount point, to be seen when `top` is
    /// unmounted.
    pub fn attach_beneath(&self, top: impl AsFd) -> io::Result<()> {
        self.move_to(top, MoveMountFlags::MOVE_MOUNT_BENEATH)
    }

    fn move_to(&self, target: impl AsFd, flags: MoveMountFlags) -> io::Result<()> {
        Ok(rustix::mount::move_mount(&self.0, "", target, "", flags | BY_DESCRIPTORS)?)
    }
}

impl AsFd for Detached {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether [`Detached::attach_beneath`] works, which takes Linux 6.5.
pub fn can_attach_beneath() -> bool {
    // Unknown flags are refused before the empty paths are.
    rustix::mount::move_mount(CWD, "", CWD, "", MoveMountFlags::MOVE_MOUNT_BENEATH)
        != Err(Errno::INVAL)
}

/// Returns a file's status from the kernel's cache, as the file system may be dead.
pub fn cached_status(fd: impl AsFd) -> io::Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    Ok(rustix::fs::statx(fd, "", flags, StatxFlags::TYPE)?)
}

/// Returns the file system that `fd` lies on.
pub fn device_of(fd: impl AsFd) -> io::Result<DeviceId> {
    cached_status(fd).map(|status| DeviceId::of(&status))
}
