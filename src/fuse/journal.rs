//! The changes to one open file that its utility has acknowledged, and may not have stored yet.

use std::collections::VecDeque;

use super::files::HandleId;
use super::wire::{Request, opcode, transfer};

/// What an entry costs beside its data.
const OVERHEAD: usize = 320;

/// The calls after which a write outlasts its utility.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredBy {
    pub fsync: bool,
    pub close: bool,
}

impl StoredBy {
    pub const WRITE: Self = Self { fsync: false, close: false };
    pub const FSYNC: Self = Self { fsync: true, close: false };
    pub const CLOSE: Self = Self { fsync: false, close: true };
    pub const BOTH: Self = Self { fsync: true, close: true };

    fn without(self, done: Self) -> Self {
        Self { fsync: self.fsync && !done.fsync, close: self.close && !done.close }
    }
}

#[derive(Clone)]
pub enum Change {
    /// The file was made by this CREATE, whose name is left out.
    Create(Request),
    /// It was cut to nothing.
    Empty,
    /// A write, or another request that can be repeated.
    Request(Request),
    /// Changes that were too large to keep.
    Gap,
}

struct Entry {
    number: u64,
    /// The handle through which it is stored. A utility may keep a buffer for each.
    handle: HandleId,
    awaits: StoredBy,
    change: Change,
}

/// The changes from the oldest unstored one on. Later ones stay even if they are stored, as a
/// replay of the oldest may overwrite them.
#[derive(Default)]
pub struct Journal {
    entries: VecDeque<Entry>,
    recorded: u64,
    bytes: usize,
    gaps: usize,
}

impl Journal {
    pub fn record(&mut self, handle: HandleId, awaits: StoredBy, mut change: Change) {
        if self.entries.is_empty() && awaits == StoredBy::WRITE {
            return;
        }
        if self.has_gap() {
            // No replay is possible, so it only matters which handles have something to store.
            if awaits == StoredBy::WRITE {
                return;
            }
            self.entries.retain(|entry| entry.handle != handle);
            change = Change::Gap;
            self.gaps = self.entries.len() + 1;
        }
        self.recorded += 1;
        self.bytes += change.cost();
        self.entries.push_back(Entry { number: self.recorded, handle, awaits, change });
    }

    /// Drops the data. The file cannot outlast a crash until its handles have been stored.
    pub fn overflow(&mut self) {
        let (handles, number) = (self.unstored(), self.recorded);
        let gap = |(handle, awaits)| Entry { number, handle, awaits, change: Change::Gap };
        self.entries = handles.into_iter().map(gap).collect();
        (self.bytes, self.gaps) = (0, self.entries.len());
    }

    /// Returns a mark that stands for all changes so far.
    pub fn mark(&self) -> u64 {
        self.recorded
    }

    /// Notes that `done` has succeeded on a handle, having begun at `mark`.
    pub fn commit(&mut self, handle: HandleId, done: StoredBy, mark: u64) {
        for entry in self.entries.iter_mut().filter(|it| it.handle == handle && it.number <= mark) {
            entry.awaits = entry.awaits.without(done);
        }
        while let Some(entry) = self.entries.pop_front_if(|it| it.awaits == StoredBy::WRITE) {
            self.bytes -= entry.change.cost();
            self.gaps -= usize::from(matches!(entry.change, Change::Gap));
        }
    }

    /// Tells whether a handle has a change to store that is no later than `mark`.
    pub fn awaits(&self, handle: HandleId, mark: u64) -> bool {
        let is_due = |it: &Entry| it.handle == handle && it.awaits != StoredBy::WRITE;
        self.entries.iter().take_while(|entry| entry.number <= mark).any(is_due)
    }

    /// Returns each handle that has something to store, with the calls that this takes.
    pub fn unstored(&self) -> Vec<(HandleId, StoredBy)> {
        let mut handles: Vec<(HandleId, StoredBy)> = Vec::new();
        for entry in self.entries.iter().filter(|entry| entry.awaits != StoredBy::WRITE) {
            match handles.iter_mut().find(|(handle, _)| *handle == entry.handle) {
                Some((_, awaits)) => {
                    awaits.fsync |= entry.awaits.fsync;
                    awaits.close |= entry.awaits.close;
                }
                None => handles.push((entry.handle, entry.awaits)),
            }
        }
        handles
    }

    /// Notes that all changes have gone through `handle` once more, and wait for `awaits` again.
    pub fn replayed(&mut self, handle: HandleId, awaits: StoredBy) {
        for entry in &mut self.entries {
            (entry.handle, entry.awaits) = (handle, awaits);
        }
    }

    /// Tells whether an application has been told that one of the changes is stored.
    pub fn has_promised(&self, stored_by: StoredBy) -> bool {
        let is_write = |entry: &&Entry| entry.change.write().is_some();
        self.entries.iter().filter(is_write).any(|entry| entry.awaits != stored_by)
    }

    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.entries.iter().map(|entry| &entry.change)
    }

    pub fn has_gap(&self) -> bool {
        self.gaps > 0
    }

    pub fn has_data(&self) -> bool {
        self.has_gap() || self.changes().any(|change| change.write().is_some())
    }

    /// Tells whether the changes make the whole file.
    pub fn is_whole_file(&self) -> bool {
        matches!(self.changes().next(), Some(Change::Create(_) | Change::Empty))
    }

    /// Tells whether the changes make the whole file, with each write at its end.
    pub fn is_sequential(&self) -> bool {
        let mut end = 0;
        self.is_whole_file()
            && self.changes().filter_map(Change::write).all(|write| {
                let follows = write.get(transfer::OFFSET) == end;
                end += write.data().len() as u64;
                follows
            })
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Change {
    pub fn write(&self) -> Option<&Request> {
        match self {
            Self::Request(request) if request.opcode() == opcode::WRITE => Some(request),
            _ => None,
        }
    }

    fn cost(&self) -> usize {
        match self {
            Self::Gap => 0,
            _ => OVERHEAD + self.write().map_or(0, |write| write.data().len()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_stays_until_its_own_handle_has_had_every_call() {
        let mut journal = Journal::default();
        journal.record(1, StoredBy::BOTH, Change::Empty);
        let early = journal.mark();
        journal.record(2, StoredBy::BOTH, Change::Empty);
        journal.record(1, StoredBy::BOTH, Change::Empty);
        journal.commit(2, StoredBy::BOTH, journal.mark());
        journal.commit(1, StoredBy::FSYNC, journal.mark());
        assert_eq!(journal.changes().count(), 3);
        journal.commit(1, StoredBy::CLOSE, early);
        assert_eq!(journal.unstored(), [(1, StoredBy::CLOSE)]);
        assert_eq!(journal.bytes(), OVERHEAD);
    }

    #[test]
    fn a_gap_ends_when_all_its_handles_are_stored() {
        let mut journal = Journal::default();
        journal.record(1, StoredBy::CLOSE, Change::Empty);
        journal.overflow();
        journal.record(2, StoredBy::CLOSE, Change::Empty);
        journal.record(2, StoredBy::CLOSE, Change::Empty);
        journal.commit(1, StoredBy::CLOSE, journal.mark());
        assert!(journal.has_gap() && journal.bytes() == 0);
        journal.commit(2, StoredBy::CLOSE, journal.mark());
        assert!(!journal.has_gap() && journal.is_empty());
    }
}
