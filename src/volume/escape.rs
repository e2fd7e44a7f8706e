//! Mounts that escape to the host because they are made below a Bidirectional one.
//!
//! Kubernetes leaves them, and they double at each restart. Here they are written down before they
//! happen, and removed when their owner ends. Owners in several runs may stack mounts at one place,
//! so all runs keep one ledger, and a mount goes only when those on top of it have gone.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, StatxFlags};
use serde::{Deserialize, Serialize};

use crate::linux::{self, mount};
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

#[derive(Serialize, Deserialize)]
struct Entry {
    owner: String,
    /// The boot and the mount namespace in which the ids below mean something.
    world: String,
    target: PathBuf,
    /// The file that the escaped mount shows.
    source: Option<FileId>,
    /// The mount that was on top at `target` before the escape, and after it.
    before: Option<u64>,
    after: Option<u64>,
    released: bool,
}

type FileId = (u32, u32, u64);

/// Keeps other escapes back until [`Expected::happened`], so that each can tell which mount is its own.
pub struct Expected {
    ledger: Ledger,
    owner: String,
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
            after: None,
            released: false,
        }));
        self.write(&entries)?;
        Ok(Expected { ledger: self.clone(), owner: owner.to_owned(), _lock: lock })
    }

    /// Removes the escapes of `owner`, and those that waited for them.
    pub fn release(&self, owner: &str) -> Result<()> {
        if !self.read()?.iter().any(|entry| entry.owner == owner) {
            return Ok(());
        }
        let _lock = self.lock()?;
        let mut kept: Vec<Entry> = Vec::new();
        let here = world();
        for mut entry in self.read()?.into_iter().rev() {
            entry.released |= entry.owner == owner;
            let is_covered =
                kept.iter().any(|later| later.target == entry.target && later.world == here);
            if !entry.released || (is_covered && entry.world == here) {
                kept.push(entry);
            } else if entry.world == here {
                entry.undo()?;
            }
        }
        kept.reverse();
        self.write(&kept)
    }

    fn lock(&self) -> Result<File> {
        let path = self.file.with_extension("lock");
        let lock = File::create(&path).and_then(|file| file.lock().map(|()| file));
        lock.with_context(|| format!("cannot lock {}", path.display()))
    }

    fn read(&self) -> Result<Vec<Entry>> {
        Ok(state::read_json(&self.file)?.unwrap_or_default())
    }

    /// The ledger lies beside lasting state, so a loss of power must not leave it unreadable.
    fn write(&self, entries: &[Entry]) -> Result<()> {
        state::write_json(&self.file, &entries, Keep::Reboot)
    }
}

impl Expected {
    pub fn happened(self) -> Result<()> {
        let mut entries = self.ledger.read()?;
        for entry in entries.iter_mut().filter(|entry| entry.owner == self.owner) {
            entry.after = mount::id_at(&entry.target);
        }
        self.ledger.write(&entries)
    }
}

impl Entry {
    /// Unmounts only what is known to be the escaped copy, never a mount of the host's.
    fn undo(&self) -> Result<()> {
        let top = mount::id_at(&self.target);
        if top == self.before || !mount::is_mount_point(&self.target)? {
            return Ok(());
        }
        if self.after.is_none_or(|after| top == Some(after)) && file_id(&self.target) == self.source
        {
            return mount::detach(&self.target);
        }
        let target = self.target.display();
        report::warning(format_args!(
            "something else has been mounted on {target}, so the volume that escaped there stays"
        ));
        Ok(())
    }
}

/// From the kernel's cache, as the file system may be dead.
fn file_id(path: &Path) -> Option<FileId> {
    let status = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::INO).ok()?;
    Some((status.stx_dev_major, status.stx_dev_minor, status.stx_ino))
}

fn world() -> String {
    let namespace = std::fs::read_link("/proc/self/ns/mnt").unwrap_or_default();
    format!("{} {}", linux::boot_id(), namespace.display())
}
