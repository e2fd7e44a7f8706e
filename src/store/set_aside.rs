//! Objects whose files cannot be read.
//!
//! Such a file stays where it is, so that it can be restored. Its object is not in the store, but it
//! does not count as deleted either: what belongs to it is left alone.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use parking_lot::Mutex;

use crate::manifest::{Kind, STORAGE};
use crate::report;
use crate::state::record;

/// The files that cannot be read, each with the reason.
#[derive(Default)]
pub struct SetAside(Mutex<BTreeMap<PathBuf, String>>);

/// Tells whether nothing refers to an object of this kind by its uid, so that a new one will do.
fn is_replaceable(kind: Kind) -> bool {
    Kind::NOT_RUN.contains(&kind) && !STORAGE.contains(&kind)
}

fn kind_of(file: &Path) -> Option<Kind> {
    Kind::from_name(file.file_name()?.to_str()?.split_once('-')?.0)
}

/// Returns what the user can do about `file`, other than restore it.
pub fn cure(file: &Path) -> &'static str {
    match kind_of(file) {
        Some(Kind::StorageClass) => {
            "apply the object again; for the built-in class, remove the file and restart mountlet"
        }
        Some(kind) if is_replaceable(kind) => "apply the object again",
        Some(Kind::Pod) => "remove it to have the pod stopped and deleted; then restart mountlet",
        Some(Kind::PersistentVolume | Kind::PersistentVolumeClaim) => {
            "remove it to forget the object and keep its data; then restart mountlet"
        }
        _ => "remove it to give the object up, with the claims that it owns; then restart mountlet",
    }
}

impl SetAside {
    pub fn add(&self, file: PathBuf, error: &anyhow::Error) {
        let reason = format!("{error:#}");
        report::warning(format_args!("an object is set aside: {reason}"));
        self.0.lock().insert(file, reason);
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn has_kind(&self, kind: Kind) -> bool {
        self.0.lock().keys().any(|file| kind_of(file) == Some(kind))
    }

    pub fn reason(&self, file: &Path) -> Option<String> {
        self.0.lock().get(file).cloned()
    }

    /// Fails if a new object must not take the place of the one in `file`.
    pub fn ensure_replaceable(&self, file: &Path) -> Result<()> {
        match self.reason(file) {
            Some(reason) if !kind_of(file).is_some_and(is_replaceable) => bail!(reason),
            _ => Ok(()),
        }
    }

    /// Renames `file` if it is set aside, so that writing there loses nothing.
    pub fn make_way(&self, file: &Path) -> Result<()> {
        self.ensure_replaceable(file)?;
        if self.reason(file).is_some() && file.exists() {
            record::rename_aside(file)?;
        }
        self.0.lock().remove(file);
        Ok(())
    }

    /// Stops waiting for the files of some kinds to be restored. Returns their new names.
    pub fn give_up(&self, is_wanted: impl Fn(Option<Kind>) -> bool) -> Result<Vec<PathBuf>> {
        let mut all = self.0.lock();
        let give_up = |(file, _): (PathBuf, String)| {
            let kept = record::rename_aside(&file)?;
            report::warning(format_args!(
                "an object that cannot be read is given up, and no claim's data is deleted for it. \
                 Its file stays as {} until the next prune",
                kept.display()
            ));
            Ok(kept)
        };
        all.extract_if(.., |file, _| is_wanted(kind_of(file))).map(give_up).collect()
    }
}
