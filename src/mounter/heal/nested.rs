//! Notes of what is mounted within a volume.
//!
//! When a lookup fails, the kernel drops the mounts on that name, and what is written there would
//! go to the volume. So the tables are noted before calls are let fail, in files that outlive
//! mountlet, and a healing makes those mounts again.

use std::fs;
use std::io::ErrorKind::NotFound;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;

use super::NamespaceIndex;
use super::table::Table;
use crate::linux::DeviceId;
use crate::linux::mount_namespace::MountNamespace;
use crate::state::{self, Keep};

/// A folder with a mount table for each namespace in which the volume has mounts within it.
#[derive(Clone)]
pub struct NestedNotes(pub PathBuf);

impl NestedNotes {
    /// Notes the tables that have `live` or any of `dead`. Where a dead one has lost mounts already,
    /// the earlier note stays. `since` is as for [`NamespaceIndex::find`].
    pub fn take(
        &self,
        index: &NamespaceIndex,
        live: Option<DeviceId>,
        dead: &[DeviceId],
        since: Instant,
    ) -> Result<()> {
        let all = Vec::from_iter(dead.iter().copied().chain(live));
        let found = index.find(&all, since)?;
        let mut outdated = state::list(&self.0)?;
        for sighting in found.sightings {
            let Some(namespace) = sighting.open()? else { continue };
            let (file, table) = (self.file(&namespace), &sighting.table);
            let within_dead = |table: &Table| count_within(table, dead);
            if self.of(&namespace)?.is_none_or(|noted| within_dead(&noted) <= within_dead(table)) {
                if count_within(table, &all) == 0 {
                    continue;
                }
                state::create_private_dir(&self.0)?;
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
        state::list(&self.0).is_ok_and(|files| files.is_empty())
    }

    pub(super) fn of(&self, namespace: &MountNamespace) -> Result<Option<Table>> {
        match fs::read(self.file(namespace)) {
            Err(error) if error.kind() == NotFound => Ok(None),
            text => Table::parse(text?).map(Some),
        }
    }

    fn file(&self, namespace: &MountNamespace) -> PathBuf {
        self.0.join(namespace.lasting_id().to_string())
    }
}

fn count_within(table: &Table, devices: &[DeviceId]) -> usize {
    let outer = table.mounts().filter(|mount| devices.contains(&mount.device));
    outer.map(|mount| table.nested(mount).len()).sum()
}
