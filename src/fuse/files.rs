//! The open files and directories, with all that it takes to open them again.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::journal::Journal;
use super::listing::Listing;
use super::nodes::{Name, NodeId};
use super::record_locks::RecordLocks;
use super::wire::{Caller, Errno, flag};

pub type HandleId = u64;

/// What the running utility has for a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remote {
    Closed,
    Open(u64),
    /// The utility has no OPEN, and so needs no RELEASE.
    Stateless,
}

/// One `open` of a file or a directory.
pub struct Handle {
    pub node: NodeId,
    pub caller: Caller,
    pub flags: u32,
    pub remote: Remote,
    /// Only a directory has one.
    pub listing: Option<Listing>,
    /// Its reads have no offsets, so no other handle could go on where it is.
    pub is_stream: bool,
    /// The kernel's number for whoever polls it.
    pub waiter: Option<u64>,
    pub is_being_released: bool,
}

impl Handle {
    pub fn new(node: NodeId, caller: Caller, flags: u32, remote: Remote) -> Self {
        let flags = flags & !(flag::CREATE | flag::EXCLUSIVE | flag::TRUNCATE);
        let (listing, waiter) = (None, None);
        Self {
            node,
            caller,
            flags,
            remote,
            listing,
            is_stream: false,
            waiter,
            is_being_released: false,
        }
    }

    pub fn can_write(&self) -> bool {
        self.flags & flag::ACCESS_MODE != 0
    }
}

/// An open file that was unlinked, and is kept under another name until its last close.
#[derive(Clone)]
pub struct Hidden {
    pub name: Name,
    /// Who unlinked it, and so may remove it.
    pub caller: Caller,
}

/// A node that has handles.
pub struct File {
    pub handles: Vec<HandleId>,
    /// The running utility has its handles, its changes and its locks.
    pub is_restored: bool,
    /// The error for every call, once the file is lost.
    pub failure: Option<Errno>,
    journal: Journal,
    pub locks: RecordLocks,
    pub hidden: Option<Hidden>,
    /// It has been written since it was opened, so its mtime proves nothing.
    pub is_written: bool,
    pub has_appends: bool,
    /// Its length with all acknowledged changes.
    pub length: u64,
    /// The lengths that the store may have for it, if nobody else changes it.
    pub stored_lengths: RangeInclusive<u64>,
    /// The length to which a request in flight may have cut it.
    pub truncation: Option<u64>,
    /// Its mode, while that is widened to open it again.
    pub true_mode: Option<u32>,
}

impl File {
    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    pub fn allow_length(&mut self, length: u64) {
        let (&least, &most) = (self.stored_lengths.start(), self.stored_lengths.end());
        self.stored_lengths = least.min(length)..=most.max(length);
    }

    pub fn set_length(&mut self, length: u64) {
        (self.length, self.stored_lengths) = (length, length..=length);
    }

    /// Tells whether other calls would see something wrong before it is restored.
    pub fn is_urgent(&self) -> bool {
        !self.journal.is_empty() || !self.locks.all().is_empty() || self.true_mode.is_some()
    }
}

#[derive(Default)]
pub struct Files {
    pub by_node: BTreeMap<NodeId, File>,
    pub handles: BTreeMap<HandleId, Handle>,
    last_handle: HandleId,
    journal_bytes: usize,
    /// How many names the listings remember.
    pub listed: usize,
}

impl Files {
    /// Adds a handle for a file of this length.
    pub fn open(&mut self, handle: Handle, length: u64) -> HandleId {
        self.last_handle += 1;
        let file = self.by_node.entry(handle.node).or_insert_with(|| File {
            handles: Vec::new(),
            is_restored: true,
            failure: None,
            journal: Journal::default(),
            locks: RecordLocks::default(),
            hidden: None,
            is_written: false,
            has_appends: false,
            length,
            stored_lengths: length..=length,
            truncation: None,
            true_mode: None,
        });
        file.handles.push(self.last_handle);
        self.handles.insert(self.last_handle, handle);
        self.last_handle
    }

    /// Removes a handle. Returns its file, if that has no other.
    pub fn close(&mut self, id: HandleId) -> Option<File> {
        let handle = self.handles.remove(&id)?;
        self.listed -= handle.listing.map_or(0, |listing| listing.len());
        let file = self.by_node.get_mut(&handle.node)?;
        file.handles.retain(|&other| other != id);
        file.locks.release(id);
        file.handles.is_empty().then_some(())?;
        self.journal_bytes -= file.journal.bytes();
        self.by_node.remove(&handle.node)
    }

    /// Changes a file's journal, and keeps the count of all journals' bytes.
    pub fn edit_journal(&mut self, node: NodeId, edit: impl FnOnce(&mut Journal)) {
        let Some(file) = self.by_node.get_mut(&node) else { return };
        self.journal_bytes -= file.journal.bytes();
        edit(&mut file.journal);
        self.journal_bytes += file.journal.bytes();
        if file.journal.is_empty() {
            // The upper end stays, as a write may be in flight.
            let least = file.length.min(file.truncation.unwrap_or(u64::MAX));
            file.stored_lengths = least..=file.length.max(*file.stored_lengths.end());
            file.has_appends = false;
        }
    }

    pub fn journal_bytes(&self) -> usize {
        self.journal_bytes
    }

    pub fn largest_journal(&self) -> Option<NodeId> {
        self.by_node.iter().max_by_key(|(_, file)| file.journal.bytes()).map(|(&node, _)| node)
    }

    /// Drops all that belonged to a utility that has ended.
    pub fn disconnect(&mut self) {
        self.by_node.values_mut().for_each(|file| file.is_restored = false);
        for handle in self.handles.values_mut() {
            handle.remote = Remote::Closed;
            handle.listing.iter_mut().for_each(Listing::disconnect);
        }
    }
}
