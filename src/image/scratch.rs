//! Folders for unfinished work. Each is also a lock, which the kernel frees if its owner dies.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::linux::{descent, remove};
use crate::{report, state};

/// A folder that only its owner uses, and that is removed with this value.
pub struct Scratch {
    path: PathBuf,
    _lock: File,
}

impl Scratch {
    /// Waits until nobody else has the folder `path`, and takes it, empty.
    pub fn claim(path: PathBuf) -> Result<Self> {
        let cannot_lock = || format!("cannot lock {}", path.display());
        state::create_private_dir(path.parent().with_context(cannot_lock)?)?;
        // At each step, the last owner may remove the folder.
        loop {
            match fs::create_dir(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => created.with_context(cannot_lock)?,
            }
            let lock = match File::open(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                lock => lock.with_context(cannot_lock)?,
            };
            lock.lock().with_context(cannot_lock)?;
            if !is_at(&lock, &path) {
                continue;
            }
            if descent::list(&lock).with_context(cannot_lock)?.is_empty() {
                return Ok(Self { path, _lock: lock });
            }
            // Its last owner was killed.
            remove::tree(&path)?;
        }
    }

    /// Removes the folder `path` if it has no owner. Returns whether it did.
    pub fn remove_if_abandoned(path: &Path) -> Result<bool> {
        let Ok(lock) = File::open(path) else { return Ok(false) };
        let is_abandoned = try_lock(&lock)? && is_at(&lock, path);
        if is_abandoned {
            remove::tree(path)?;
        }
        Ok(is_abandoned)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A new file without a name, whose space is freed when it is closed.
    pub fn file(&self) -> Result<File> {
        let path = self.path.join(uuid::Uuid::new_v4().simple().to_string());
        File::create_new(&path)
            .and_then(|file| fs::remove_file(&path).map(|()| file))
            .with_context(|| format!("cannot create {}", path.display()))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) = remove::tree(&self.path) {
            report::warning(error);
        }
    }
}

/// Takes an exclusive lock, unless someone holds the file.
pub fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Whether `file` is still what `path` names. A lock on a removed file protects nothing.
pub fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), fs::metadata(path)), (Ok(held), Ok(named)) if held.ino() == named.ino())
}
