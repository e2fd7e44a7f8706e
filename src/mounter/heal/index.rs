//! Which mount namespaces have which file systems. All volumes of a host share one index.
//!
//! A search costs as much as the node has processes and mounts. So those who ask at the same time
//! get the result of one, and a table is read again only if it may matter. When many utilities die
//! at once, the node is searched a few times, and not once for each.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::io::Errno;

use super::table::Table;
use crate::linux::mount_namespace::{Inside, MountNamespace};
use crate::linux::process::Process;
use crate::linux::{self, DeviceId, mountinfo};

#[derive(Default)]
pub struct NamespaceIndex(Mutex<Known>);

#[derive(Default)]
struct Known {
    listed_at: Option<Instant>,
    by_id: BTreeMap<u64, Entry>,
}

#[derive(Default)]
struct Entry {
    /// Its processes, lowest id first. A thread stands for a process whose main thread has ended.
    members: Vec<Process>,
    read_at: Option<Instant>,
    devices: HashSet<DeviceId>,
    /// Kept only if it had what was looked for.
    table: Option<Arc<Table>>,
}

/// A namespace that has one of the file systems that were looked for.
pub struct Sighting {
    pub id: u64,
    pub members: Vec<Process>,
    pub table: Arc<Table>,
}

/// The result of a search.
#[derive(Default)]
pub struct Found {
    /// This process's namespace comes first.
    pub sightings: Vec<Sighting>,
    /// An error for each namespace whose table could not be read.
    pub unchecked: Vec<anyhow::Error>,
}

impl NamespaceIndex {
    /// Finds the namespaces that have any of `devices`, with tables from after this call began.
    /// One that had none of them at some time after `since` is taken to have none now.
    pub fn find(&self, devices: &[DeviceId], since: Instant) -> Result<Found> {
        let asked = Instant::now();
        let mut known = self.0.lock();
        if known.listed_at < Some(asked) {
            known.list()?;
        }
        let mut found = Found::default();
        for (&id, entry) in &mut known.by_id {
            let is_current = if entry.has_any(devices) {
                entry.read_at >= Some(asked) && entry.table.is_some()
            } else {
                entry.read_at >= Some(since)
            };
            if !is_current && let Err(error) = entry.read(devices) {
                found.unchecked.push(error);
            } else if let Some(table) = entry.table.clone().filter(|_| entry.has_any(devices)) {
                found.sightings.push(Sighting { id, members: entry.members.clone(), table });
            }
        }
        let own = namespace_of(Process::own())?;
        found.sightings.sort_by_key(|sighting| sighting.id != own);
        Ok(found)
    }
}

impl Known {
    fn list(&mut self) -> Result<()> {
        let began = Instant::now();
        let mut members: BTreeMap<u64, Vec<Process>> = BTreeMap::new();
        for process in Process::in_folder("/proc".as_ref()).context("cannot list the processes")? {
            if let Some((id, member)) = locate(process)? {
                members.entry(id).or_default().push(member);
            }
        }
        let mut earlier = std::mem::take(&mut self.by_id);
        for (id, members) in members {
            // The kernel gives the number of a namespace that has gone to the next.
            let is_same = |entry: &Entry| members.first() == entry.members.first();
            let entry = earlier.remove(&id).filter(is_same).unwrap_or_default();
            self.by_id.insert(id, Entry { members, ..entry });
        }
        self.listed_at = Some(began);
        Ok(())
    }
}

/// Returns a process's namespace, and a thread of it that is there. `None` if it has ended.
fn locate(process: Process) -> Result<Option<(u64, Process)>> {
    let look = |thread: Process| match namespace_of(thread) {
        Ok(id) => Ok(Some((id, thread))),
        Err(error) if has_ended(&error) => Ok(None),
        Err(error) if linux::is_shortage(&error) => Err(error),
        // Its table can be read all the same, so it counts as a namespace of its own.
        Err(_) => Ok(Some((u64::MAX - u64::from(thread.0.cast_unsigned()), thread))),
    };
    if let found @ Some(_) = look(process)? {
        return Ok(found);
    }
    let threads = match Process::in_folder(&process.file("task")) {
        Err(error) if has_ended(&error) => Vec::new(),
        threads => threads?,
    };
    Ok(threads.into_iter().find_map(|thread| look(thread).transpose()).transpose()?)
}

fn namespace_of(thread: Process) -> io::Result<u64> {
    thread.namespace_link("mnt")
}

fn has_ended(error: &(dyn std::error::Error + 'static)) -> bool {
    // The mount table of a thread that is ending gives EINVAL.
    matches!(linux::errno_of(error), Some(Errno::NOENT | Errno::SRCH | Errno::INVAL))
}

impl Entry {
    fn has_any(&self, devices: &[DeviceId]) -> bool {
        devices.iter().any(|device| self.devices.contains(device))
    }

    fn read(&mut self, wanted: &[DeviceId]) -> Result<()> {
        let began = Instant::now();
        let text = through_any(&self.members, |member| {
            // After a `chroot`, a process's own table lacks what lies outside its root.
            if member.file("root").read_link().is_ok_and(|root| root != Path::new("/")) {
                return MountNamespace::of(&member.0.to_string())?.enter(Inside::table);
            }
            Ok(fs::read(member.file("mountinfo"))?)
        });
        let text = text.context("cannot read the mount table of a process")?;
        self.read_at = text.is_some().then_some(began);
        let text = text.unwrap_or_default();
        (self.devices, self.table) = (mountinfo::devices(&text).collect(), None);
        if self.has_any(wanted) {
            self.table = Some(Arc::new(Table::parse(text)?));
        }
        Ok(())
    }
}

impl Sighting {
    /// Opens the namespace. Returns `None` if its processes have ended.
    pub fn open(&self) -> Result<Option<MountNamespace>> {
        through_any(&self.members, |member| {
            let namespace = MountNamespace::of(&member.0.to_string())?;
            if namespace.id == self.id { Ok(namespace) } else { Err(Errno::SRCH.into()) }
        })
    }
}

/// Does `work` with the first of `members` that has not ended.
fn through_any<T>(members: &[Process], work: impl Fn(Process) -> Result<T>) -> Result<Option<T>> {
    let mut results = members.iter().map(|&member| work(member));
    results.find(|result| !result.as_ref().is_err_and(|error| has_ended(&**error))).transpose()
}
