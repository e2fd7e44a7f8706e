//! Recursive removal that never crosses a mount.
//!
//! Every step opens one name with `RESOLVE_NO_XDEV`, which, unlike `st_dev`, also sees a bind from
//! the same file system. A mount in the way is detached, and what it held is not touched.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use super::descent::{Descent, open_folder};
use super::detached::Detached;
use super::mount;
use super::mount_namespace::in_scratch;

/// Removes `path` and all below it, and detaches the mounts that it meets. `path` need not exist.
pub fn tree(path: &Path) -> Result<()> {
    let remove = || -> io::Result<()> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        match rustix::fs::open(parent, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOENT) => Ok(()),
            parent => remove_below(parent?, CString::new(name.as_bytes())?),
        }
    };
    remove().with_context(|| format!("cannot remove {}", path.display()))
}

/// Removes `name` in `folder`, and all below it.
fn remove_below(folder: OwnedFd, name: CString) -> io::Result<()> {
    let mut descent = Descent::new(folder, vec![name]);
    loop {
        let name = match descent.next_name() {
            Some(name) => name,
            None => match descent.leave()? {
                Some(emptied) => emptied,
                None => return Ok(()),
            },
        };
        if !remove_unless_full(descent.folder(), &name)? {
            descent.enter(name)?;
        }
    }
}

/// Removes one name. Returns false if it is a folder that holds something.
fn remove_unless_full(folder: BorrowedFd<'_>, name: &CStr) -> io::Result<bool> {
    loop {
        let removed = match rustix::fs::unlinkat(folder, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => rustix::fs::unlinkat(folder, name, AtFlags::REMOVEDIR),
            other => other,
        };
        match removed {
            Ok(()) | Err(Errno::NOENT) => return Ok(true),
            Err(Errno::NOTEMPTY | Errno::EXIST) => return Ok(false),
            Err(Errno::BUSY) => {
                let top = rustix::fs::openat(folder, name, mount::HANDLE, Mode::empty())?;
                if mount::is_stacked(folder, &top).map_err(io::Error::other)? {
                    return remove_from_outside(folder, name).map(|()| true);
                }
                mount::detach_fd(top).map_err(|_| Errno::BUSY)?;
            }
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// Removes a mount point from a namespace that has no mounts. The kernel then drops the mounts on
/// it everywhere, and unlike an unmount, that spreads to no peer.
fn remove_from_outside(folder: BorrowedFd<'_>, name: &CStr) -> io::Result<()> {
    let bare = Detached::bind(folder)?;
    let remove = || {
        rustix::mount::unmount("/", UnmountFlags::DETACH)?;
        Ok(remove_below(open_folder(bare.as_fd(), c".")?, name.to_owned())?)
    };
    in_scratch(remove).map_err(io::Error::other)
}
