//! A way down into a tree of folders, which a pod can nest without end.
//!
//! A descriptor for each level would run out, and on a bind mount `..` costs as much as the depth.
//! So the way keeps every folder nearby, every fourth further up, every 16th above that and so on,
//! and opens the others again by name. A million levels take some 60 descriptors, and at most ten
//! opens each.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{Dir, Mode, OFlags, ResolveFlags};

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const BASE: usize = 4;

/// The folders from a tree's top to the present one. It follows no symlink and crosses no mount.
pub struct Descent {
    top: OwnedFd,
    /// The names in `top` that are still to be visited.
    top_names: Vec<CString>,
    levels: Vec<Level>,
    /// Some of `levels`, by their depth, which starts at 1. The last is the present folder.
    open: Vec<(usize, OwnedFd)>,
}

struct Level {
    name: CString,
    identity: (u64, u64),
    names: Vec<CString>,
}

impl Descent {
    /// Starts in `top`, of which only `names` are to be visited.
    pub fn new(top: OwnedFd, top_names: Vec<CString>) -> Self {
        Self { top, top_names, levels: Vec::new(), open: Vec::new() }
    }

    /// Returns the present folder.
    pub fn folder(&self) -> BorrowedFd<'_> {
        self.open.last().map_or(&self.top, |(_, folder)| folder).as_fd()
    }

    /// Takes one of the present folder's names that have not been visited.
    pub fn next_name(&mut self) -> Option<CString> {
        self.levels.last_mut().map_or(&mut self.top_names, |level| &mut level.names).pop()
    }

    /// Goes into the folder `name`.
    pub fn enter(&mut self, name: CString) -> io::Result<()> {
        let folder = open_folder(self.folder(), &name)?;
        self.levels.push(Level { name, identity: identity(&folder)?, names: list(&folder)? });
        self.keep(self.levels.len(), folder);
        Ok(())
    }

    /// Goes up, and returns the name of the folder that it has left. Returns `None` at the top.
    pub fn leave(&mut self) -> io::Result<Option<CString>> {
        let Some(left) = self.levels.pop() else { return Ok(None) };
        self.open.pop();
        for index in self.open.last().map_or(0, |(depth, _)| *depth)..self.levels.len() {
            let folder = open_folder(self.folder(), &self.levels[index].name)?;
            if identity(&folder)? != self.levels[index].identity {
                return Err(io::Error::other("a folder in it was moved meanwhile"));
            }
            self.keep(index + 1, folder);
        }
        Ok(Some(left.name))
    }

    /// Makes `folder` the present one, and closes those that are too far up for their kind. They stay
    /// for twice the way that it takes to open them again, so going up and down does not pay that often.
    fn keep(&mut self, depth: usize, folder: OwnedFd) {
        let spacing = |depth: usize| BASE.pow(depth.trailing_zeros() / BASE.ilog2());
        self.open.retain(|&(kept, _)| depth - kept < 2 * BASE * spacing(kept));
        self.open.push((depth, folder));
    }
}

pub fn open_folder(from: BorrowedFd<'_>, name: &CStr) -> io::Result<OwnedFd> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_comes_back_the_way_it_went_with_few_descriptors() {
        let scratch = tempfile::tempdir().unwrap();
        let mut descent = Descent::new(std::fs::File::open(&scratch).unwrap().into(), Vec::new());
        let mut way = Vec::new();
        for _ in 0..1100 {
            way.push(rustix::fs::fstat(descent.folder()).unwrap().st_ino);
            rustix::fs::mkdirat(descent.folder(), c"d", Mode::RWXU).unwrap();
            descent.enter(c"d".into()).unwrap();
            assert!(descent.open.len() <= 32);
            // A folder with many others in it costs no further opens.
            assert!(
                way.len() == 1 || descent.open.iter().any(|(depth, _)| *depth == way.len() - 1)
            );
        }
        while let Some(name) = descent.leave().unwrap() {
            assert_eq!(Some(rustix::fs::fstat(descent.folder()).unwrap().st_ino), way.pop());
            assert!(descent.open.len() <= 32);
            rustix::fs::unlinkat(descent.folder(), &name, rustix::fs::AtFlags::REMOVEDIR).unwrap();
        }
        assert!(way.is_empty());
    }
}
