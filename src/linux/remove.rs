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
use rustix::fs::{AtFlags, Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use super::detached::Detached;
use super::mount;
use super::mount_namespace::in_scratch;

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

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

/// A folder on the way down: who it is, and the names in it that are still to go.
struct Level {
    identity: (u64, u64),
    names: Vec<CString>,
}

/// Removes `name` in `folder`, and all below it. It holds one descriptor and no stack frame for
/// each level, as a pod can nest folders without end.
fn remove_below(mut folder: OwnedFd, name: CString) -> io::Result<()> {
    let mut levels = vec![Level { identity: identity(&folder)?, names: vec![name] }];
    while let Some(level) = levels.last_mut() {
        if let Some(name) = level.names.last() {
            if let Some(full) = remove_or_open(folder.as_fd(), name)? {
                levels.push(Level { identity: identity(&full)?, names: list(&full)? });
                folder = full;
            } else {
                level.names.pop();
            }
        } else {
            levels.pop();
            if let Some(parent) = levels.last() {
                folder = open_folder(folder.as_fd(), c"..")?;
                if identity(&folder)? != parent.identity {
                    return Err(io::Error::other("a folder was moved during its removal"));
                }
            }
        }
    }
    Ok(())
}

/// Removes one name, unless it is a folder that holds something, which it opens instead.
fn remove_or_open(folder: BorrowedFd<'_>, name: &CStr) -> io::Result<Option<OwnedFd>> {
    loop {
        let removed = match rustix::fs::unlinkat(folder, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => rustix::fs::unlinkat(folder, name, AtFlags::REMOVEDIR),
            other => other,
        };
        match removed {
            Ok(()) | Err(Errno::NOENT) => return Ok(None),
            Err(Errno::NOTEMPTY | Errno::EXIST) => return Ok(Some(open_folder(folder, name)?)),
            Err(Errno::BUSY) => {
                let top = rustix::fs::openat(folder, name, mount::HANDLE, Mode::empty())?;
                if mount::is_stacked(folder, &top).map_err(io::Error::other)? {
                    return remove_from_outside(folder, name).map(|()| None);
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

fn open_folder(from: BorrowedFd<'_>, name: &CStr) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat2(from, name, FOLDER, Mode::empty(), ResolveFlags::NO_XDEV)?)
}

/// The names in a folder, without `.` and `..`.
pub fn list(folder: impl AsFd) -> io::Result<Vec<CString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        let name = entry?.file_name().to_owned();
        if !matches!(name.to_bytes(), b"." | b"..") {
            names.push(name);
        }
    }
    Ok(names)
}

fn identity(folder: &OwnedFd) -> io::Result<(u64, u64)> {
    let status = rustix::fs::fstat(folder)?;
    Ok((status.st_dev, status.st_ino))
}
