//! The mount that a utility sees at its mount point, and freeing processes that wait for it.
//!
//! Without a relay it is a bind of the anchor. With one, it is a connection of its own.
//!
//! A process that dies with a file open there, or in a call, waits for an answer that only it could
//! have given. The kernel would end that wait at the close of the FUSE descriptor, but mountlet keeps
//! that open for the applications' sake.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, UnmountFlags};

use super::anchor::Anchor;
use crate::linux::detached::Detached;
use crate::linux::{fuse, mount};
use crate::thread_status::ThreadStatus;

/// How long processes get to let go of the mount.
const PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(2);

/// Shows the utility a connection. What consumers mount within it stays out of its sight.
pub fn bind(anchor: &Anchor, point: &Path) -> Result<()> {
    let bind = || {
        let copy = Detached::bind(anchor)?;
        copy.change(MountAttrFlags::empty(), mount::PRIVATE)?;
        copy.attach(mount::open_path(point)?)
    };
    bind().context("cannot show the utility its mount")
}

/// Unmounts it, and fails all calls of its connection.
pub fn abort(point: &Path) -> Result<()> {
    unmount(point, UnmountFlags::FORCE | UnmountFlags::DETACH).map(drop)
}

/// Unmounts it. If some process keeps it in use, all calls of its connection are failed.
pub fn remove(point: &Path) -> Result<()> {
    if !await_unused(point, || Ok(()))? {
        abort(point)?;
    }
    Ok(())
}

/// Answers the calls of processes that are ending, until none uses the mount. All other calls go on
/// waiting. The utility must be dead. Needs Linux 6.9.
pub fn free_the_dying(point: &Path, device: &OwnedFd) -> Result<()> {
    let answer = || {
        fuse::resend(device)?;
        let requests = fuse::Request::take(device, usize::MAX).unwrap_or_default();
        let dying = requests.iter().filter(|it| ThreadStatus::read(it.caller.file("")).is_ending());
        dying.for_each(|request| request.refuse(device));
        Ok(fuse::resend(device)?)
    };
    await_unused(point, answer).map(drop)
}

/// Repeats `step` until the mount can be unmounted. Returns whether it was.
fn await_unused(point: &Path, step: impl Fn() -> Result<()>) -> Result<bool> {
    let deadline = Instant::now() + PATIENCE;
    while !unmount(point, UnmountFlags::empty())? {
        if Instant::now() > deadline {
            return Ok(false);
        }
        step()?;
        sleep(PAUSE);
    }
    Ok(true)
}

/// Returns `false` if the mount is in use, here or in the pod. There need be none.
fn unmount(point: &Path, flags: UnmountFlags) -> Result<bool> {
    match rustix::mount::unmount(point, flags | UnmountFlags::NOFOLLOW) {
        Ok(()) | Err(Errno::INVAL | Errno::NOENT) => Ok(true),
        Err(Errno::BUSY) => Ok(false),
        Err(errno) => Err(errno).with_context(|| format!("cannot unmount {}", point.display())),
    }
}
