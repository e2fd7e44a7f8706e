//! Notes of what is mounted within a volume.
//!
//! When a lookup fails, the kernel drops the mounts on that name, and what is written there would
//! go to the volume. So the tables are noted before calls are let fail, in files that outlive
//! mountlet, and a healing makes those mounts again.

use std::fs;
use std::io::ErrorKind::NotFound;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use parking_lot::Mutex;

use super::NamespaceIndex;
use super::table::Table;
use crate::linux::DeviceId;
use crate::linux::mount_namespace::MountNamespace;
use crate::linux::mountinfo::Mount;
use crate::state::{self, Keep};

/// A folder with a mount table for each namespace in which the volume has mounts within it.
#[derive(Clone)]
pub struct NestedNotes {
    folder: PathBuf,
    /// Held while notes are taken, as that removes those which it has not seen a use for.
    taking: Arc<Mutex<()>>,
}

impl NestedNotes {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, taking: Arc::default() }
    }

    /// Notes the tables that have `live` or any of `dead`. Where a dead one has lost mounts already,
    /// the earlier note stays. `since` is as for [`NamespaceIndex::find`].
    pub fn take(
        &self,
        index: &NamespaceIndex,
        live: Option<DeviceId>,
        dead: &[DeviceId],
        since: Instant,
    ) -> Result<()> {
        let _one_at_a_time = self.taking.lock();
        let all = Vec::from_iter(dead.iter().copied().chain(live));
        let found = index.find(&all, since)?;
        let mut outdated = state::list(&self.folder)?;
        for sighting in found.sightings {
            let Some(namespace) = sighting.open()? else { continue };
            let (file, table) = (self.file(&namespace), &sighting.table);
            if !self.of(&namespace)?.is_some_and(|noted| knows_more(&noted, table, dead)) {
                if !mounts_of(table, &all).any(|mount| table.has_children(mount)) {
                    continue;
                }
                state::create_private_dir(&self.folder)?;
                state::write_atomically(&file, &table.text, Keep::Crash)?;
            }
            outdated.retain(|other| *other != file);
        }
        if let Some(error) = found.unchecked.into_iter().next() {
            return Err(error);
        }
        Ok(outdated.iter().try_for_each(fs::remove_file)?)
    }

    pub fn is_empty(&self) -> bool {
        state::list(&self.folder).is_ok_and(|files| files.is_empty())
    }

    pub(super) fn of(&self, namespace: &MountNamespace) -> Result<Option<Table>> {
        match fs::read(self.file(namespace)) {
            Err(error) if error.kind() == NotFound => Ok(None),
            text => Table::parse(text?).map(Some),
        }
    }

    fn file(&self, namespace: &MountNamespace) -> PathBuf {
        self.folder.join(namespace.lasting_id().to_string())
    }
}

fn mounts_of<'a>(table: &'a Table, devices: &'a [DeviceId]) -> impl Iterator<Item = &'a Mount> {
    table.mounts().filter(|mount| devices.contains(&mount.device))
}

/// Tells whether a dead mount that is still there has fewer mounts within it than were noted.
fn knows_more(noted: &Table, now: &Table, dead: &[DeviceId]) -> bool {
    mounts_of(now, dead)
        .any(|mount| noted.shows(mount) && noted.nested(mount).len() > now.nested(mount).len())
}
