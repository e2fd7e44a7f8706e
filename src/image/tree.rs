//! Finds folders in an image's tree as its containers will: the top is `/`, also to symlinks.
//!
//! The kernel is given one name at a time and follows no link, so no path can lead outside.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const SYMLINK_LIMIT: usize = 40;
const PATH_LIMIT: usize = libc::PATH_MAX as usize;
pub const FOLDER_MODE: Mode = Mode::from_raw_mode(0o755);

/// An image's tree, held by its top folder. Nothing else may change it while this exists.
pub struct Tree(OwnedFd);

pub struct Folder {
    pub fd: OwnedFd,
    /// The path from the top, without symlinks.
    pub path: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Missing {
    Create,
    Fail,
}

impl Tree {
    pub fn open(top: &Path) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(top, FOLDER, Mode::empty())?))
    }

    pub fn resolve(&self, path: &Path, missing: Missing) -> io::Result<Folder> {
        let mut here = self.top()?;
        let mut ahead: Vec<OsString> = steps_backwards(path).collect();
        let mut symlinks = 0;
        while let Some(name) = ahead.pop() {
            if name == "/" {
                here = self.top()?;
            } else if name == ".." {
                if here.path.pop() {
                    here.fd = here.open(&name)?;
                }
            } else if here.path.as_os_str().len() + name.len() + 1 >= PATH_LIMIT {
                return Err(Errno::NAMETOOLONG.into());
            } else {
                here.fd = match here.open(&name) {
                    Err(Errno::NOENT) if missing == Missing::Create => here.create(&name)?,
                    Err(Errno::NOTDIR | Errno::LOOP) if symlinks < SYMLINK_LIMIT => {
                        let target = rustix::fs::readlinkat(&here.fd, &name, Vec::new())
                            .map_err(|_| Errno::NOTDIR)?;
                        ahead
                            .extend(steps_backwards(OsStr::from_bytes(target.to_bytes()).as_ref()));
                        symlinks += 1;
                        continue;
                    }
                    Err(Errno::NOTDIR) => return Err(Errno::LOOP.into()),
                    opened => opened?,
                };
                here.path.push(name);
            }
        }
        Ok(here)
    }

    /// The folder at a path that was resolved before, unless something else has taken its place.
    pub fn reopen(&self, path: &Path) -> io::Result<Option<Folder>> {
        let name = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let strictly = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        match rustix::fs::openat2(&self.0, name, FOLDER, Mode::empty(), strictly) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            opened => Ok(Some(Folder { fd: opened?, path: path.to_owned() })),
        }
    }

    fn top(&self) -> io::Result<Folder> {
        Ok(Folder { fd: self.0.try_clone()?, path: PathBuf::new() })
    }
}

impl Folder {
    fn open(&self, name: &OsStr) -> Result<OwnedFd, Errno> {
        rustix::fs::openat(&self.fd, name, FOLDER, Mode::empty())
    }

    fn create(&self, name: &OsStr) -> Result<OwnedFd, Errno> {
        rustix::fs::mkdirat(&self.fd, name, FOLDER_MODE)?;
        let folder = self.open(name)?;
        // Neither the umask nor a setgid parent may show in the image.
        rustix::fs::fchown(&folder, Some(Uid::ROOT), Some(Gid::ROOT))?;
        rustix::fs::fchmod(&folder, FOLDER_MODE)?;
        Ok(folder)
    }
}

fn steps_backwards(path: &Path) -> impl Iterator<Item = OsString> {
    let steps = path.components().filter(|step| *step != Component::CurDir);
    steps.rev().map(|step| step.as_os_str().to_owned())
}

/// Makes an entry's name relative, and folds its `..` away without looking at any file.
pub fn clean(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for step in path.components() {
        match step {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
    }
    clean
}
