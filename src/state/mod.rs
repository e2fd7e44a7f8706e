//! The state folder (`--root`), and the version of its format.

pub mod record;

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Serialize;

/// The version of the state folder. It is raised whenever an older mountlet would misread the
/// folder. See `docs/state.md`.
const FORMAT: u32 = 1;
const PAGE: u64 = 4096;

/// A state folder whose format this build understands. Its path is absolute and has no symlinks.
#[derive(Clone, Debug)]
pub struct Root(PathBuf);

impl Root {
    /// Opens the folder, and creates it if it is new.
    pub fn open(path: &Path) -> Result<Self> {
        let cannot_use = || {
            format!(
                "cannot use the state folder {}; run as root, or choose another with --root",
                path.display()
            )
        };
        create_private_dir(path).with_context(cannot_use)?;
        let root = Self(fs::canonicalize(path).with_context(cannot_use)?);
        let format_file = root.0.join("format");
        match fs::read_to_string(&format_file) {
            Ok(text) if text.trim().parse() == Ok(FORMAT) => {}
            Ok(text) => bail!(
                "{} holds format {:?}, but this mountlet reads format {FORMAT}; \
                 upgrade mountlet, or choose another folder with --root",
                format_file.display(),
                text.trim()
            ),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                write_atomically(&format_file, format!("{FORMAT}\n").as_bytes(), Keep::Reboot)
                    .with_context(cannot_use)?;
            }
            Err(error) => return Err(error).with_context(cannot_use),
        }
        Ok(root)
    }

    /// As [`Self::open`], for a folder in which a container runtime has to work.
    pub fn open_for_pods(path: &Path) -> Result<Self> {
        let root = Self::open(path)?;
        let shown = root.0.display();
        match root.0.to_str() {
            None => bail!(
                "the runtime cannot use the state folder {shown}, as its path is not UTF-8; choose \
                 another with --root"
            ),
            Some(text) if text.contains(',') => bail!(
                "runc cannot use the state folder {shown}, as it has a comma; choose another with --root"
            ),
            Some(_) => Ok(root),
        }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The volumes of the built-in StorageClass. They lie outside any node, so that they can outlive it.
    pub fn claims(&self) -> PathBuf {
        self.0.join("claims")
    }

    pub fn images(&self) -> PathBuf {
        self.0.join("images")
    }
}

/// What a file has to survive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// The death of this process. Needs no fsync.
    Crash,
    /// A loss of power.
    Reboot,
}

/// Replaces `path`, readable by its owner alone, so that a reader finds the old or the new content.
pub fn write_atomically(path: &Path, content: &[u8], keep: Keep) -> Result<()> {
    let draft = path.with_file_name(format!(".draft-{}", uuid::Uuid::new_v4().simple()));
    let write = || -> io::Result<()> {
        // It is opened first, as a caller takes an error to mean that the old content stands.
        let folder =
            path.parent().filter(|_| keep == Keep::Reboot).map(fs::File::open).transpose()?;
        let mut file = fs::File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(content)?;
        if keep == Keep::Reboot {
            file.sync_all()?;
        }
        fs::rename(&draft, path)?;
        folder.map_or(Ok(()), |folder| folder.sync_all())
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(&draft)))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Whether this is what a crash left of [`write_atomically`].
pub fn is_draft(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".draft-"))
}

/// Writes a list, or a file in another program's format. For the rest, see [`record::write`].
pub fn write_json(path: &Path, value: &impl Serialize, keep: Keep) -> Result<()> {
    let content = serde_json::to_vec(value)?;
    write_atomically(path, &content, keep).or_else(|error| {
        let is_full = error.downcast_ref().is_some_and(|error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
        });
        if is_full { overwrite_json(path, content).map_err(|_| error) } else { Err(error) }
    })
}

/// Replaces a small file within the block that it has, which works on a full disk. One write of one
/// page is not torn by a kill.
fn overwrite_json(path: &Path, mut content: Vec<u8>) -> io::Result<()> {
    let mut file = fs::File::options().write(true).open(path)?;
    let status = file.metadata()?;
    let room = status.len().next_multiple_of(status.blksize());
    content.resize(content.len().max(status.len() as usize), b' ');
    if content.len() as u64 > room.min(PAGE) {
        return Err(io::ErrorKind::StorageFull.into());
    }
    file.write_all(&content)?;
    file.sync_all()
}

/// The paths in a folder. One that does not exist is empty.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()),
    };
    paths.with_context(|| format!("cannot list {}", folder.display()))
}

/// Creates a folder, and its parents, that only their owner can enter.
pub fn create_private_dir(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .with_context(|| format!("cannot create {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// Only root can open this folder, as only a process with a spare descriptor can open any.
    #[test]
    fn a_write_that_fails_leaves_the_old_content() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        let set_mode = |mode| fs::set_permissions(&folder, fs::Permissions::from_mode(mode));
        fs::write(&file, "old").unwrap();
        set_mode(0o300).unwrap();
        let written = write_atomically(&file, b"new", Keep::Reboot);
        set_mode(0o700).unwrap();
        assert_eq!(fs::read_to_string(file).unwrap(), if written.is_ok() { "new" } else { "old" });
    }
}
