//! Applies one layer to a tree that shows the layers below it.
//!
//! A whiteout simply removes. Where the tree is an overlay, the kernel turns that, and every other
//! change, into an upper folder in its own format.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use super::entries::{Entries, Entry, Kind};
use super::tree::{Folder, Missing, Tree, clean};
use crate::linux::{descent, fd_path, remove};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// The prefixes of extended attributes that are skipped. With these, a layer could redirect or hide
/// what overlayfs shows.
const RESERVED_XATTRS: [&[u8]; 2] = [b"trusted.overlay.", b"user.overlay."];

pub fn apply(tree: &Tree, tar: impl BufRead) -> Result<()> {
    let mut unpacker = Unpacker {
        tree,
        entries: Entries::new(tar),
        last_parent: None,
        written: PathSet::default(),
        cleared: PathSet::default(),
        folder_times: Vec::new(),
    };
    while let Some(entry) = unpacker.entries.next()? {
        unpacker.apply(&entry).with_context(|| format!("entry {:?}", entry.path))?;
    }
    // Last, as each new name in a folder changes its time.
    for (path, time) in unpacker.folder_times {
        if let Some(folder) = tree.reopen(&path)? {
            rustix::fs::futimens(folder.fd, &timestamps(time))?;
        }
    }
    Ok(())
}

struct Unpacker<'a, R> {
    tree: &'a Tree,
    entries: Entries<R>,
    /// The folder of the last entry. Neighbours in a tar stream mostly share their folder.
    last_parent: Option<(PathBuf, Rc<Folder>)>,
    /// What this layer made, and the folders that hold it. Its whiteouts spare these.
    written: PathSet,
    /// Folders in which nothing of the lower layers is left.
    cleared: PathSet,
    folder_times: Vec<(PathBuf, Timespec)>,
}

impl<R: BufRead> Unpacker<'_, R> {
    fn apply(&mut self, entry: &Entry) -> Result<()> {
        let path = clean(&entry.path);
        // As in containerd, a layer has no say about the top folder.
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        if name.as_bytes() == OPAQUE {
            let folder = self.parent(parent)?;
            return self.clear(folder.path.clone());
        }
        if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT) {
            ensure!(!matches!(hidden, b"" | b"." | b".."), "this whiteout names no file");
            return self.white_out(parent, OsStr::from_bytes(hidden));
        }
        if matches!(entry.kind, Kind::Node(FileType::CharacterDevice, 0)) {
            // This is how overlayfs spells a whiteout.
            return self.white_out(parent, name);
        }
        let folder = self.parent(parent)?;
        self.written.insert(&folder.path.join(name));
        if let Kind::HardLink(target) = &entry.kind {
            return self.link(&folder, name, target).with_context(|| format!("link to {target:?}"));
        }
        self.create(&folder, name, &entry.kind)?;
        if matches!(entry.kind, Kind::Folder) {
            self.folder_times.push((folder.path.join(name), entry.modified));
        }
        set_attributes(&folder, name, entry)
    }

    fn parent(&mut self, path: &Path) -> Result<Rc<Folder>> {
        if let Some((_, folder)) = self.last_parent.as_ref().filter(|(last, _)| last == path) {
            return Ok(folder.clone());
        }
        let folder = Rc::new(self.tree.resolve(path, Missing::Create)?);
        for ancestor in folder.path.ancestors() {
            if !self.written.insert(ancestor) {
                break;
            }
        }
        self.last_parent = Some((path.to_owned(), folder.clone()));
        Ok(folder)
    }

    fn create(&mut self, folder: &Folder, name: &OsStr, kind: &Kind) -> Result<()> {
        let private = Mode::RWXU;
        match kind {
            Kind::File(layout) => {
                let new = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let open = || rustix::fs::openat(&folder.fd, name, new, private);
                let mut file = File::from(self.replace(folder, name, open)?);
                self.entries.write_content(layout, &mut file)
            }
            Kind::Folder if is_folder(folder, name) => Ok(()),
            Kind::Folder => {
                self.replace(folder, name, || rustix::fs::mkdirat(&folder.fd, name, private))
            }
            Kind::Symlink(target) => {
                self.replace(folder, name, || rustix::fs::symlinkat(target, &folder.fd, name))
            }
            Kind::Node(file_type, device) => self.replace(folder, name, || {
                rustix::fs::mknodat(&folder.fd, name, *file_type, private, *device)
            }),
            Kind::HardLink(_) => bail!("a hard link is not a new file"),
        }
    }

    fn link(&mut self, folder: &Folder, name: &OsStr, target: &Path) -> Result<()> {
        let target = clean(target);
        let (parent, original) = target.parent().zip(target.file_name()).context("not a file")?;
        let source = self.tree.resolve(parent, Missing::Fail)?;
        if source.path == folder.path && original == name {
            return Ok(());
        }
        let link = || rustix::fs::linkat(&source.fd, original, &folder.fd, name, AtFlags::empty());
        self.replace(folder, name, link)
    }

    /// Runs `create`, which must fail rather than follow or reuse what has that name already.
    fn replace<T>(
        &mut self,
        folder: &Folder,
        name: &OsStr,
        create: impl Fn() -> Result<T, Errno>,
    ) -> Result<T> {
        match create() {
            Err(Errno::EXIST) => {
                self.remove(folder, name)?;
                Ok(create()?)
            }
            created => Ok(created?),
        }
    }

    fn remove(&mut self, folder: &Folder, name: &OsStr) -> Result<()> {
        // It may have been a step on the way there.
        self.last_parent = None;
        remove::tree(&fd_path(&folder.fd).join(name))
    }

    fn white_out(&mut self, parent: &Path, name: &OsStr) -> Result<()> {
        let folder = match self.tree.resolve(parent, Missing::Fail) {
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            folder => folder?,
        };
        let path = folder.path.join(name);
        if self.written.contains(&path) { self.clear(path) } else { self.remove(&folder, name) }
    }

    /// Removes what the lower layers have below a folder.
    fn clear(&mut self, top: PathBuf) -> Result<()> {
        let mut pending = vec![top];
        while let Some(path) = pending.pop() {
            let Some(folder) = self.tree.reopen(&path)? else { continue };
            if !self.cleared.insert(&path) {
                continue;
            }
            for name in descent::list(&folder.fd)? {
                let name = OsStr::from_bytes(name.to_bytes());
                if !self.written.contains(&path.join(name)) {
                    self.remove(&folder, name)?;
                } else if is_folder(&folder, name) {
                    pending.push(path.join(name));
                }
            }
        }
        Ok(())
    }
}

fn is_folder(folder: &Folder, name: &OsStr) -> bool {
    rustix::fs::statat(&folder.fd, name, AtFlags::SYMLINK_NOFOLLOW)
        .is_ok_and(|status| FileType::from_raw_mode(status.st_mode).is_dir())
}

/// Gives a file its entry's attributes. The owner goes first, as changing it clears the setuid bit
/// and file capabilities.
fn set_attributes(folder: &Folder, name: &OsStr, entry: &Entry) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(entry.uid), Gid::from_raw(entry.gid));
    rustix::fs::chownat(&folder.fd, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
        .with_context(|| format!("cannot give it to {}:{}", entry.uid, entry.gid))?;
    if !matches!(entry.kind, Kind::Symlink(_)) {
        rustix::fs::chmodat(&folder.fd, name, Mode::from_raw_mode(entry.mode), AtFlags::empty())?;
    }
    for (key, value) in &entry.xattrs {
        if RESERVED_XATTRS.iter().any(|prefix| key.starts_with(prefix)) {
            continue;
        }
        let path = fd_path(&folder.fd).join(name);
        match rustix::fs::lsetxattr(path, &key[..], value, XattrFlags::empty()) {
            // Such as macOS's, or a user's on a symlink. containerd passes over these too.
            Err(Errno::NOTSUP) => {}
            Err(Errno::PERM) if key.starts_with(b"user.") => {}
            result => result.with_context(|| format!("cannot set xattr {}", key.escape_ascii()))?,
        }
    }
    let times = timestamps(entry.modified);
    Ok(rustix::fs::utimensat(&folder.fd, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn timestamps(time: Timespec) -> Timestamps {
    Timestamps { last_access: time, last_modification: time }
}

/// A set of paths. It keeps only a keyed hash of each, as a layer can have millions.
#[derive(Default)]
struct PathSet {
    key: RandomState,
    hashes: HashSet<u64>,
}

impl PathSet {
    fn insert(&mut self, path: &Path) -> bool {
        self.hashes.insert(self.key.hash_one(path.as_os_str()))
    }

    fn contains(&self, path: &Path) -> bool {
        self.hashes.contains(&self.key.hash_one(path.as_os_str()))
    }
}
