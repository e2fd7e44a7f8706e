//! A walk over a tree that a pod can change meanwhile. It follows no symlink and crosses no mount.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{FileType, Mode, ResolveFlags, Stat};
use rustix::io::Errno;

use super::descent::{self, Descent};
use super::mount::{HANDLE, open_path};

/// Gives `visit` a descriptor of each entry. A folder comes after what it holds, so that a change
/// to `top` shows that the whole walk is done.
pub fn tree(
    top: &Path,
    mut visit: impl FnMut(BorrowedFd<'_>, &Stat) -> io::Result<()>,
) -> Result<()> {
    let mut walk = || -> io::Result<()> {
        let top = open_path(top)?;
        let status = rustix::fs::fstat(&top)?;
        if !is_folder(&status) {
            return visit(top.as_fd(), &status);
        }
        let top = descent::open_folder(top.as_fd(), c".")?;
        let names = descent::list(&top)?;
        let mut descent = Descent::new(top, names);
        loop {
            let folder_is_done = !visit_next(&mut descent, &mut visit)?;
            if folder_is_done {
                visit(descent.folder(), &rustix::fs::fstat(descent.folder())?)?;
                if descent.leave()?.is_none() {
                    return Ok(());
                }
            }
        }
    };
    walk().with_context(|| format!("cannot go through {}", top.display()))
}

/// Visits or enters the present folder's next entry. Returns false if there is none.
fn visit_next(
    descent: &mut Descent,
    visit: &mut impl FnMut(BorrowedFd<'_>, &Stat) -> io::Result<()>,
) -> io::Result<bool> {
    let Some(name) = descent.next_name() else { return Ok(false) };
    let (folder, resolve) = (descent.folder(), ResolveFlags::NO_XDEV);
    let entry = match rustix::fs::openat2(folder, &name, HANDLE, Mode::empty(), resolve) {
        Err(Errno::XDEV | Errno::NOENT) => return Ok(true),
        entry => entry?,
    };
    let status = rustix::fs::fstat(&entry)?;
    if !is_folder(&status) {
        return visit(entry.as_fd(), &status).map(|()| true);
    }
    match descent.enter(name) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(true),
    }
}

fn is_folder(status: &Stat) -> bool {
    FileType::from_raw_mode(status.st_mode).is_dir()
}

/// Adds the bytes of disk that a tree takes to `bytes`. After an error, it has added a part.
pub fn add_disk_usage(top: &Path, bytes: &mut i64) -> Result<()> {
    tree(top, |_, status| {
        // A file with several names is counted once, in shares.
        let names = if is_folder(status) { 1 } else { status.st_nlink.max(1) as i64 };
        *bytes += status.st_blocks * 512 / names;
        Ok(())
    })
}
