//! The folder of a store that a claim has: making it, and deleting it and nothing else.
//!
//! Only the store knows what was there before, and which other clusters use it. So the notes on
//! the folder `a/b` are in the store, as empty files in `.mountlet/a/b/.mountlet/`, where no claim
//! sees them. They are a released format.
//!
//! | Note | Meaning |
//! |-|-|
//! | `made` | The folder was made for a claim. Without it, the folder is never removed. |
//! | `held-by-NAME` | The volume NAME has been mounted with this folder. |
//! | `left-by-NAME` | That volume is being deleted. |
//!
//! A mount and a deletion each write their note before they look for the other's. All of this
//! waits for a utility, so it runs as a `call`.

use std::ffi::{CStr, CString, OsStr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::linux;
use crate::linux::descent::{self, Descent};
use crate::manifest::mounter::attributes::{Attributes, Deletion, LEDGER};

const MADE: &str = "made";
const HELD: &str = "held-by-";
const LEFT: &str = "left-by-";

/// The part of a store that a volume shows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubDir {
    pub path: PathBuf,
    /// The name of a provisioned volume. A folder without one gets no notes.
    pub holder: Option<String>,
}

/// Why a deletion has left the folder.
pub type Kept = String;

impl SubDir {
    pub fn of(attributes: &Attributes) -> Option<Self> {
        Some(Self { path: attributes.sub_dir.as_ref()?.into(), holder: attributes.holder.clone() })
    }

    /// Opens the folder, by no symlink and no other mount.
    pub fn open(&self, root: impl AsFd) -> Result<OwnedFd> {
        open(root.as_fd(), &self.path).map_err(|errno| self.explain(errno))
    }

    /// Makes the folder if it is missing, and notes its holder.
    pub fn make(&self, root: BorrowedFd<'_>) -> Result<()> {
        let exists = find(root, &self.path).map_err(|errno| self.explain(errno))?.is_some();
        if let Some(holder) = &self.holder {
            match self.hold(root, holder, exists) {
                // No deletion could work in such a store either.
                Err(error) if exists && is_refusal(&error) => {}
                held => held.with_context(|| {
                    format!("cannot take the folder {} of the store", self.path.display())
                })?,
            }
        }
        if !exists {
            let made = make_all(root, &self.path).or_else(|errno| {
                // Somebody may now make it by hand.
                if self.holder.is_some() {
                    remove_note(root, &notes_of(&self.path), MADE)?;
                }
                Err(self.explain(errno))
            })?;
            // Any pod's user may write, as in an emptyDir. Many stores have no modes.
            let _ = rustix::fs::chmod(linux::fd_path(&made), Mode::from_raw_mode(0o777));
        }
        Ok(())
    }

    fn hold(&self, root: BorrowedFd<'_>, holder: &str, exists: bool) -> Result<()> {
        let (place, own) = (notes_of(&self.path), format!("{HELD}{holder}"));
        let notes = names(root, &place)?;
        if !notes.contains(&own) {
            if exists && !notes.iter().any(|note| note.starts_with(HELD)) {
                // Whoever made it has gone, and has left it as somebody's data.
                remove_note(root, &place, MADE)?;
            }
            write_note(root, &place, &own)?;
        }
        if notes.contains(&format!("{LEFT}{holder}")) {
            // Its deletion has been given up.
            remove_note(root, &place, &format!("{LEFT}{holder}"))?;
        }
        for folder in self.path.ancestors().filter(|it| *it != "") {
            if let Some(note) =
                names(root, &notes_of(folder))?.iter().find(|it| it.starts_with(LEFT))
            {
                bail!(
                    "an earlier claim's {} is being deleted; wait for that, or if it has been \
                     given up, remove {}",
                    folder.display(),
                    notes_of(folder).join(note).display()
                );
            }
        }
        if exists { Ok(()) } else { write_note(root, &place, MADE) }
    }

    /// Ends the holder's hold, and removes the folder if that is the holder's alone. It can be
    /// repeated from any point.
    pub fn delete(&self, root: BorrowedFd<'_>, deletion: Deletion) -> Result<Option<Kept>> {
        let holder = self.holder.as_deref().context("the volume was not provisioned")?;
        let (place, held, left) =
            (notes_of(&self.path), format!("{HELD}{holder}"), format!("{LEFT}{holder}"));
        let notes = names(root, &place)?;
        if !notes.contains(&held) && !notes.contains(&left) {
            let exists = !matches!(find(root, &self.path), Ok(None));
            return Ok(exists.then(|| self.kept("this volume has not made it")));
        }
        write_note(root, &place, &left)?;
        let outcome = self.remove_if_own(root, deletion, notes.iter().any(|it| it == MADE));
        if outcome.is_ok() {
            remove_note(root, &place, &held)?;
        }
        remove_note(root, &place, &left)?;
        for folder in place.ancestors().filter(|it| *it != "") {
            // It stays if it has other notes.
            let _ = unlink(root, folder, AtFlags::REMOVEDIR);
        }
        outcome
    }

    fn remove_if_own(
        &self,
        root: BorrowedFd<'_>,
        deletion: Deletion,
        was_made: bool,
    ) -> Result<Option<Kept>> {
        if let Some(other) = self.other_holder(root)? {
            return Ok(Some(self.kept(&format!("the volume {other} has it too"))));
        }
        let reason = match find(root, &self.path) {
            Ok(None) => None,
            Ok(Some(_)) if deletion == Deletion::Hold => {
                Some("another PersistentVolume has it too")
            }
            Ok(Some(_)) if !was_made => Some("it was there before its claim"),
            Ok(Some(_)) => {
                let removed = remove_tree(root, &self.path);
                removed.with_context(|| format!("cannot remove {}", self.path.display()))?;
                None
            }
            Err(Errno::LOOP | Errno::NOTDIR | Errno::XDEV) => {
                Some("a symlink, a file or a mount has taken its place")
            }
            Err(errno) => return Err(self.explain(errno)),
        };
        remove_note(root, &notes_of(&self.path), MADE)?;
        Ok(reason.map(|reason| self.kept(reason)))
    }

    /// Finds a volume that is not being deleted, and has this folder, one above it or one within.
    fn other_holder(&self, root: BorrowedFd<'_>) -> Result<Option<String>> {
        let mut folders =
            Vec::from_iter(self.path.ancestors().filter(|it| *it != "").map(PathBuf::from));
        while let Some(folder) = folders.pop() {
            let notes = names(root, &notes_of(&folder))?;
            let mut holders = notes.iter().filter_map(|note| note.strip_prefix(HELD));
            if let Some(holder) = holders.find(|it| !notes.contains(&format!("{LEFT}{it}"))) {
                return Ok(Some(holder.to_owned()));
            }
            if folder.starts_with(&self.path) {
                let within = names(root, &Path::new(LEDGER).join(&folder))?;
                folders.extend(within.iter().filter(|it| *it != LEDGER).map(|it| folder.join(it)));
            }
        }
        Ok(None)
    }

    fn kept(&self, reason: &str) -> Kept {
        format!("the folder {} stays in the store, as {reason}", self.path.display())
    }

    fn explain(&self, errno: Errno) -> anyhow::Error {
        let cause = match errno {
            Errno::LOOP => anyhow!("it is a symlink, or lies behind one"),
            Errno::XDEV => anyhow!("it lies in another mount"),
            Errno::ROFS => anyhow!("it is missing, and the volume is read-only"),
            _ => errno.into(),
        };
        cause.context(format!("cannot use the folder {} of the store", self.path.display()))
    }
}

fn notes_of(folder: &Path) -> PathBuf {
    Path::new(LEDGER).join(folder).join(LEDGER)
}

fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(linux::errno_of(&**error), Some(Errno::ROFS | Errno::ACCESS | Errno::PERM))
}

fn open(root: BorrowedFd<'_>, folder: &Path) -> Result<OwnedFd, Errno> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV | ResolveFlags::BENEATH;
    rustix::fs::openat2(root, Path::new(".").join(folder), flags, Mode::empty(), resolve)
}

fn find(root: BorrowedFd<'_>, folder: &Path) -> Result<Option<OwnedFd>, Errno> {
    match open(root, folder) {
        Err(Errno::NOENT) => Ok(None),
        opened => opened.map(Some),
    }
}

fn make_all(root: BorrowedFd<'_>, folder: &Path) -> Result<OwnedFd, Errno> {
    let mut above = open(root, Path::new(""))?;
    for name in folder.iter().map(Path::new) {
        match rustix::fs::mkdirat(&above, name, Mode::from_raw_mode(0o755)) {
            Ok(()) | Err(Errno::EXIST) => above = open(above.as_fd(), name)?,
            Err(errno) => return Err(errno),
        }
    }
    Ok(above)
}

/// Lists a folder, which need not exist.
fn names(root: BorrowedFd<'_>, folder: &Path) -> Result<Vec<String>> {
    let list = || -> std::io::Result<Vec<CString>> {
        let Some(found) = find(root, folder)? else { return Ok(Vec::new()) };
        descent::list(descent::open_folder(found.as_fd(), c".")?)
    };
    let names = list().with_context(|| format!("cannot list {}", folder.display()))?;
    Ok(names.iter().map(|name| name.to_string_lossy().into_owned()).collect())
}

fn write_note(root: BorrowedFd<'_>, place: &Path, note: &str) -> Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let write =
        || rustix::fs::openat(make_all(root, place)?, note, flags, Mode::from_raw_mode(0o644));
    match write() {
        Ok(_) | Err(Errno::EXIST) => Ok(()),
        Err(errno) => Err(errno).context(format!("cannot write {}", place.join(note).display())),
    }
}

fn remove_note(root: BorrowedFd<'_>, place: &Path, note: &str) -> Result<()> {
    match unlink(root, &place.join(note), AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(errno) => Err(errno).context(format!("cannot remove {}", place.join(note).display())),
    }
}

fn unlink(root: BorrowedFd<'_>, path: &Path, flags: AtFlags) -> Result<(), Errno> {
    let (above, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    rustix::fs::unlinkat(open(root, above)?, name, flags)
}

/// Removes a folder with all in it, and stops at a mount.
///
/// A mount on the utility's side looks like any folder here. So each is first removed as it is,
/// which for a mount point fails with EBUSY, and not with ENOTEMPTY.
fn remove_tree(root: BorrowedFd<'_>, folder: &Path) -> Result<()> {
    let (above, name) = folder.parent().zip(folder.file_name()).context("it is the root")?;
    let mut descent =
        Descent::new(open(root, above)?, vec![CString::new(name.as_encoded_bytes())?]);
    loop {
        let (name, is_emptied) = match descent.next_name() {
            Some(name) => (name, false),
            None => match descent.leave()? {
                Some(emptied) => (emptied, true),
                None => return Ok(()),
            },
        };
        let remove = |flags| rustix::fs::unlinkat(descent.folder(), &name, flags);
        let (removed, is_folder) = match remove(AtFlags::empty()) {
            Err(Errno::ISDIR) => (remove(AtFlags::REMOVEDIR), true),
            other => (other, false),
        };
        match removed {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(Errno::BUSY) => bail!("{name:?} is a mount point in the store; unmount it there"),
            Err(_) if is_folder && !is_emptied => {
                unlock(descent.folder(), &name);
                descent.enter(name)?;
            }
            Err(errno) => return Err(errno).context(format!("{name:?} cannot be removed")),
        }
    }
}

/// Lets a utility that is not root empty a folder which its application has made read-only.
fn unlock(above: BorrowedFd<'_>, name: &CStr) {
    let name = Path::new(OsStr::from_bytes(name.to_bytes()));
    if let Ok(folder) = open(above, name)
        && let Ok(mode) = rustix::fs::fstat(&folder).map(|it| Mode::from_raw_mode(it.st_mode))
        && !mode.contains(Mode::RWXU)
    {
        // If it was needed, the removal fails and says so.
        let _ = rustix::fs::chmod(linux::fd_path(&folder), mode | Mode::RWXU);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use proptest::prelude::*;
    use tempfile::TempDir;

    use super::*;

    struct Store(TempDir, fs::File);

    impl Store {
        fn new() -> Self {
            let scratch = TempDir::new().unwrap();
            let root = fs::File::open(scratch.path()).unwrap();
            Self(scratch, root)
        }

        fn at(&self, path: &str) -> PathBuf {
            self.0.path().join(path)
        }

        fn mount(&self, holder: &str, path: &str) -> Result<()> {
            SubDir { path: path.into(), holder: Some(holder.into()) }.make(self.1.as_fd())?;
            Ok(fs::write(self.at(path).join(holder), "data")?)
        }

        fn delete(&self, holder: &str, path: &str) -> Option<Kept> {
            let sub_dir = SubDir { path: path.into(), holder: Some(holder.into()) };
            sub_dir.delete(self.1.as_fd(), Deletion::Folder).unwrap()
        }
    }

    #[test]
    fn a_deletion_leaves_nothing_and_follows_no_symlink() {
        let store = Store::new();
        store.mount("v", "own").unwrap();
        assert_eq!(fs::read_dir(store.at("own")).unwrap().count(), 1);
        fs::create_dir_all(store.at("own/locked/in")).unwrap();
        fs::set_permissions(store.at("own/locked"), fs::Permissions::from_mode(0o000)).unwrap();
        fs::create_dir_all(store.at("other/file")).unwrap();
        symlink("../other", store.at("own/link")).unwrap();
        assert_eq!((store.delete("v", "own"), store.delete("v", "own")), (None, None));
        assert_eq!(names(store.1.as_fd(), "".as_ref()).unwrap(), ["other"]);
        assert!(store.at("other/file").exists());
    }

    #[test]
    fn a_folder_behind_a_symlink_is_neither_used_nor_removed() {
        let store = Store::new();
        store.mount("v", "a/b").unwrap();
        fs::rename(store.at("a"), store.at("moved")).unwrap();
        symlink("moved", store.at("a")).unwrap();
        assert!(format!("{:#}", store.mount("v", "a/b").unwrap_err()).contains("symlink"));
        assert!(store.delete("v", "a/b").unwrap().contains("symlink"));
        assert!(store.at("moved/b/v").exists());
    }

    #[test]
    fn what_was_there_before_or_has_been_kept_once_stays() {
        let store = Store::new();
        fs::create_dir(store.at("old")).unwrap();
        assert!(store.delete("unused", "old").is_some());
        store.mount("v", "old").unwrap();
        assert!(store.delete("v", "old").unwrap().contains("there before"));

        store.mount("first", "new").unwrap();
        let first = SubDir { path: "new".into(), holder: Some("first".into()) };
        assert!(first.delete(store.1.as_fd(), Deletion::Hold).unwrap().is_some());
        store.mount("later", "new").unwrap();
        assert!(store.delete("later", "new").is_some());
        assert!(store.at("old/v").exists() && store.at("new/first").exists());
    }

    #[test]
    fn the_last_holder_removes_a_shared_folder() {
        let store = Store::new();
        store.mount("a", "both").unwrap();
        store.mount("b", "both").unwrap();
        assert!(store.delete("a", "both").unwrap().contains("the volume b"));
        assert_eq!(store.delete("b", "both"), None);
        assert!(!store.at("both").exists());
    }

    #[test]
    fn a_deletion_that_was_cut_short_keeps_new_claims_out_until_it_is_finished() {
        let store = Store::new();
        store.mount("old", "a").unwrap();
        fs::write(store.at(".mountlet/a/.mountlet/left-by-old"), "").unwrap();
        assert!(format!("{:#}", store.mount("new", "a/b").unwrap_err()).contains("being deleted"));
        store.mount("old", "a").unwrap();
        store.delete("old", "a");
        store.mount("new", "a/b").unwrap();
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_deletion_takes_a_file_of_a_volume_that_stays(
            steps in prop::collection::vec((0..6usize, any::<bool>()), 1..14),
        ) {
            let (store, mut live) = (Store::new(), BTreeSet::new());
            let paths = ["a", "a", "a/b", "a/b/c", "a/d", "ab"];
            for (volume, is_mount) in steps {
                let holder = format!("v{volume}");
                if is_mount {
                    store.mount(&holder, paths[volume]).unwrap();
                    live.insert(volume);
                } else {
                    store.delete(&holder, paths[volume]);
                    live.remove(&volume);
                }
                for &volume in &live {
                    let file = store.at(paths[volume]).join(format!("v{volume}"));
                    prop_assert!(file.exists());
                }
            }
        }
    }
}
