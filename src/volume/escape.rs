//! Mounts that escape to the host because they are made below a Bidirectional one.
//!
//! Kubernetes leaves them, and they double at each restart. Here they are written down before they
//! happen, and removed when their owner ends. Owners in several runs may stack mounts at one place,
//! so all runs keep one ledger, and a mount goes only when those on top of it have gone.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, StatxFlags};
use serde::{Deserialize, Serialize};

use crate::linux::{self, mount, mountinfo};
use crate::report;
use crate::state::{self, Keep};

pub struct Escape {
    pub source: PathBuf,
    /// Where it appears on the host.
    pub target: PathBuf,
    /// Where it was meant to appear.
    pub destination: PathBuf,
}

#[derive(Clone)]
pub struct Ledger {
    file: PathBuf,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    owner: String,
    /// The boot and the mount namespace in which the ids below mean something.
    world: String,
    target: PathBuf,
    /// The file that the escaped mount shows.
    source: Option<FileId>,
    /// The mount that was on top at `target` before the escape.
    before: Option<u64>,
    /// The escaped mount, once it has been seen.
    id: Option<u64>,
    released: bool,
}

type FileId = (u32, u32, u64);

/// Escapes that are about to happen. This keeps other escapes back until [`Expected::happened`], so
/// that each can tell which mount is its own.
pub struct Expected {
    ledger: Ledger,
    owner: String,
    earlier_mounts: HashSet<u64>,
    _lock: File,
}

impl Ledger {
    pub fn new(file: PathBuf) -> Self {
        Self { file }
    }

    pub fn expect(&self, owner: &str, escapes: &[Escape]) -> Result<Expected> {
        let lock = self.lock()?;
        let mut entries = self.read()?;
        entries.extend(escapes.iter().map(|Escape { source, target, .. }| Entry {
            owner: owner.to_owned(),
            world: world(),
            target: target.clone(),
            source: file_id(source),
            before: mount::id_at(target),
            id: None,
            released: false,
        }));
        self.write(&entries)?;
        let earlier_mounts = mountinfo::own()?.iter().map(|mount| mount.id).collect();
        Ok(Expected { ledger: self.clone(), owner: owner.to_owned(), earlier_mounts, _lock: lock })
    }

    /// Removes the escapes of `owner`, and those that waited for them.
    pub fn release(&self, owner: &str) -> Result<()> {
        if !self.read()?.iter().any(|entry| entry.owner == owner) {
            return Ok(());
        }
        let _lock = self.lock()?;
        let (mut entries, here) = (self.read()?, world());
        let known: HashSet<u64> = entries
            .iter()
            .filter(|entry| entry.world == here)
            .filter_map(|entry| entry.id)
            .collect();
        for entry in entries.iter_mut().filter(|entry| entry.owner == owner) {
            entry.released = true;
        }
        entries.retain(|entry| !entry.released || entry.world == here);
        while let Some(index) =
            entries.iter().rposition(|entry| entry.released && entry.is_on_top(&known))
        {
            mount::detach(&entries.remove(index).target)?;
        }

        let table = mountinfo::own()?;
        let is_mounted = |entry: &Entry| {
            table.iter().any(|mount| mount.point == entry.target && entry.may_be(mount.id, &known))
        };
        let in_use: HashSet<PathBuf> = entries
            .iter()
            .filter(|entry| !entry.released)
            .map(|entry| entry.target.clone())
            .collect();
        entries.retain(|entry| !entry.released || is_mounted(entry));
        let left = entries.extract_if(.., |entry| !in_use.contains(&entry.target));
        for Entry { target, .. } in left.filter(|entry| entry.id.is_some()) {
            report::warning(format_args!(
                "something else has been mounted on {}, so the volume that escaped there stays",
                target.display()
            ));
        }
        self.write(&entries)
    }

    fn lock(&self) -> Result<File> {
        let path = self.file.with_extension("lock");
        let lock = File::create(&path).and_then(|file| file.lock().map(|()| file));
        lock.with_context(|| format!("cannot lock {}", path.display()))
    }

    fn read(&self) -> Result<Vec<Entry>> {
        let consequence = "mounts that escaped to the host may stay; `mountlet doctor` finds them";
        Ok(state::record::read_or_set_aside(&self.file, consequence)?.unwrap_or_default())
    }

    /// Writes the ledger. It lies beside lasting state, so a loss of power must not leave it
    /// unreadable.
    fn write(&self, entries: &[Entry]) -> Result<()> {
        state::write_json(&self.file, &entries, Keep::Reboot)
    }
}

impl Expected {
    /// Notes each escaped mount, and the copies that propagation has made of it elsewhere.
    pub fn happened(self) -> Result<()> {
        let mut new = mountinfo::own()?;
        new.retain(|mount| !self.earlier_mounts.contains(&mount.id));
        let mut entries = self.ledger.read()?;
        for entry in entries.extract_if(.., |entry| entry.owner == self.owner).collect::<Vec<_>>() {
            let top = mount::id_at(&entry.target);
            let Some(top) = new.iter().find(|mount| Some(mount.id) == top) else { continue };
            let is_copy = |mount: &&mountinfo::Mount| {
                (mount.device, &mount.root, mount.shared) == (top.device, &top.root, top.shared)
                    && self.earlier_mounts.contains(&mount.parent)
                    && !mount.point.starts_with(self.ledger.file.with_file_name("nodes"))
            };
            let copies = new.iter().filter(|mount| mount.id == top.id || is_copy(mount));
            entries.extend(copies.map(|copy| Entry {
                target: copy.point.clone(),
                id: Some(copy.id),
                ..entry.clone()
            }));
        }
        self.ledger.write(&entries)
    }
}

impl Entry {
    /// Whether the mount `id` may be the escaped one. After a crash in the middle of a start, that
    /// is any new one that is not `known` to be another's.
    fn may_be(&self, id: u64, known: &HashSet<u64>) -> bool {
        self.id.map_or(Some(id) != self.before && !known.contains(&id), |own| own == id)
    }

    /// Whether the escaped mount is the topmost at its target. Ids are reused, so what the mount
    /// shows has to match too.
    fn is_on_top(&self, known: &HashSet<u64>) -> bool {
        mount::id_at(&self.target).is_some_and(|top| self.may_be(top, known))
            && file_id(&self.target) == self.source
            && mount::is_mount_point(&self.target).unwrap_or(false)
    }
}

/// Returns a file's device and inode from the kernel's cache, as the file system may be dead.
fn file_id(path: &Path) -> Option<FileId> {
    let status = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::INO).ok()?;
    Some((status.stx_dev_major, status.stx_dev_minor, status.stx_ino))
}

fn world() -> String {
    let namespace = std::fs::read_link("/proc/self/ns/mnt").unwrap_or_default();
    format!("{} {}", linux::boot_id(), namespace.display())
}
