//! A walk over a tree that a pod can change meanwhile. It follows no symlink and crosses no mount.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use super::mount::{HANDLE, open_path};

/// Gives `visit` an `O_PATH` descriptor of each entry. A folder comes after what it holds, so that
/// a change to `top` shows that the whole walk is done.
pub fn tree(
    top: &Path,
    mut visit: impl FnMut(BorrowedFd<'_>, &Stat) -> io::Result<()>,
) -> Result<()> {
    let mut walk = || -> io::Result<()> {
        let mut folders: Vec<(Dir, Stat)> = Vec::new();
        let mut next = Some(open_path(top)?);
        loop {
            if let Some(entry) = next.take() {
                let status = rustix::fs::fstat(&entry)?;
                if FileType::from_raw_mode(status.st_mode).is_dir() {
                    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
                    let folder = rustix::fs::openat(&entry, ".", flags, Mode::empty())?;
                    folders.push((Dir::new(folder)?, status));
                } else {
                    visit(entry.as_fd(), &status)?;
                }
            }
            let Some((folder, status)) = folders.last_mut() else { return Ok(()) };
            next = open_next(folder)?;
            if next.is_none() {
                visit(folder.fd()?, status)?;
                folders.pop();
            }
        }
    };
    walk().with_context(|| format!("cannot go through {}", top.display()))
}

fn open_next(folder: &mut Dir) -> io::Result<Option<OwnedFd>> {
    while let Some(entry) = folder.read() {
        let entry = entry?;
        let name = entry.file_name();
        if matches!(name.to_bytes(), b"." | b"..") {
            continue;
        }
        match rustix::fs::openat2(folder.fd()?, name, HANDLE, Mode::empty(), ResolveFlags::NO_XDEV)
        {
            Err(Errno::XDEV | Errno::NOENT) => {}
            opened => return Ok(Some(opened?)),
        }
    }
    Ok(None)
}

/// The bytes of disk that a tree takes.
pub fn disk_usage(top: &Path) -> Result<i64> {
    let mut bytes = 0;
    tree(top, |_, status| {
        // A file with several names is counted once, in shares.
        let is_folder = FileType::from_raw_mode(status.st_mode).is_dir();
        let names = if is_folder { 1 } else { status.st_nlink.max(1) as i64 };
        bytes += status.st_blocks * 512 / names;
        Ok(())
    })?;
    Ok(bytes)
}
