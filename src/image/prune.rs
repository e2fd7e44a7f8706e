//! Pins, and the removal of what nothing refers to.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};

use super::digest::Digest;
use super::scratch::{self, Scratch};
use super::store::{
    CURE, LAYERS, PINS, RECORDS, Record, SCRATCH, Store, TAGS, if_present, read_tag,
};
use crate::report;
use crate::state::record::{self, Unreadable};

/// How many pins are made between sweeps. A process clears away dead pins when it makes its first,
/// and again after this many.
const PINS_PER_SWEEP: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pruned {
    pub layers: usize,
    /// Folders that interrupted pulls and loads left.
    pub leftovers: usize,
}

impl Store {
    /// Removes what interrupted pulls left, and layers of images that are not named, pinned or
    /// held.
    pub fn prune(&self) -> Result<Pruned> {
        let trash = self.new_scratch()?;
        let layers = match self.discard_unused(&trash) {
            // What such a record names is not known, so any layer may be in use.
            Err(error) if error.is::<Unreadable>() => {
                report::warning(error.context("no image layer is removed"));
                0
            }
            layers => layers.context("cannot prune the images")?,
        };
        let mut leftovers = 0;
        for name in self.names_in(SCRATCH)? {
            leftovers +=
                usize::from(Scratch::remove_if_abandoned(&self.folder(SCRATCH).join(name))?);
        }
        Ok(Pruned { layers, leftovers })
    }

    /// Moves layers away whole, so that none is ever found half removed. Returns how many.
    fn discard_unused(&self, trash: &Scratch) -> Result<usize> {
        let _lock = self.lock()?;
        for folder in [TAGS, RECORDS] {
            for draft in self.names_in(folder)?.iter().filter(|name| name.starts_with('.')) {
                fs::remove_file(self.folder(folder).join(draft))?;
            }
        }
        self.sweep_pins()?;
        let mut named = HashSet::new();
        for file in self.names_in(TAGS)? {
            named.extend(
                read_tag(&self.folder(TAGS).join(file))?.map(|tag| tag.id.hex().to_owned()),
            );
        }
        let mut needed = HashSet::new();
        for id in self.names_in(RECORDS)? {
            let path = self.folder(RECORDS).join(&id);
            let file = File::open(&path)?;
            // Pins are read under the record's lock: only one who holds it can add a pin.
            if !named.contains(&id) && scratch::try_lock(&file)? && !self.is_pinned(&id)? {
                fs::remove_file(&path)?;
            } else {
                let record: Record = record::decode(&path, &fs::read(&path)?, CURE)?;
                needed.extend(record.layers);
            }
        }
        let mut unused = self.names_in(LAYERS)?;
        unused.retain(|layer| !needed.contains(layer));
        for layer in &unused {
            fs::rename(self.folder(LAYERS).join(layer), trash.path().join(layer))?;
        }
        if !unused.is_empty() {
            self.sync(LAYERS)?;
        }
        Ok(unused.len())
    }

    /// Pins an image, by a symlink to `holder`. A hard link in the holder would go away by itself,
    /// but cannot be made across mounts, and a node's folder is a mount.
    pub(super) fn pin(&self, id: &Digest, holder: &Path) -> Result<()> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        if MADE.fetch_add(1, Ordering::Relaxed).is_multiple_of(PINS_PER_SWEEP) {
            self.sweep_pins()?;
        }
        ensure!(holder.is_dir(), "that is not a folder");
        let name = format!("{}.{}", id.hex(), uuid::Uuid::new_v4().simple());
        Ok(std::os::unix::fs::symlink(std::path::absolute(holder)?, self.folder(PINS).join(name))?)
    }

    fn is_pinned(&self, id: &str) -> Result<bool> {
        Ok(self.names_in(PINS)?.iter().any(|pin| pin.starts_with(id)))
    }

    fn sweep_pins(&self) -> Result<()> {
        for name in self.names_in(PINS)? {
            let pin = self.folder(PINS).join(name);
            // When in doubt, the holder exists.
            if matches!(pin.try_exists(), Ok(false)) {
                if_present(fs::remove_file(&pin))?;
            }
        }
        Ok(())
    }
}
