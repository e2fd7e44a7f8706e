//! The locks that a utility has granted on one file, to be taken again from its successor.

use super::files::HandleId;
use super::wire::{Caller, HANDLE, Request, lock, opcode};

/// A POSIX lock on a range of bytes, or a `flock` on all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lock {
    pub handle: HandleId,
    caller: Caller,
    owner: u64,
    is_flock: bool,
    start: u64,
    /// The last byte.
    end: u64,
    kind: u32,
    pid: u32,
}

impl Lock {
    pub fn of(request: &Request) -> Self {
        Self {
            handle: request.get(HANDLE),
            caller: request.caller(),
            owner: request.get(lock::OWNER),
            is_flock: request.get(lock::FLAGS) & lock::IS_FLOCK != 0,
            start: request.get(lock::START),
            end: request.get(lock::END),
            kind: request.get(lock::TYPE),
            pid: request.get(lock::PID),
        }
    }

    pub fn is_unlock(&self) -> bool {
        self.kind == lock::UNLOCK
    }

    pub fn undone(self) -> Self {
        Self { kind: lock::UNLOCK, ..self }
    }

    /// Returns a request for it that does not wait, with the relay's numbers.
    pub fn request(&self, node: u64) -> Request {
        Request::new(opcode::SETLK, node, lock::SIZE)
            .by(self.caller)
            .with(HANDLE, self.handle)
            .with(lock::OWNER, self.owner)
            .with(lock::START, self.start)
            .with(lock::END, self.end)
            .with(lock::TYPE, self.kind)
            .with(lock::PID, self.pid)
            .with(lock::FLAGS, if self.is_flock { lock::IS_FLOCK } else { 0 })
    }
}

#[derive(Default)]
pub struct RecordLocks(Vec<Lock>);

impl RecordLocks {
    /// Notes a lock or an unlock. It takes the place of what its owner had in that range.
    pub fn apply(&mut self, new: Lock) {
        let overlaps = |old: &mut Lock| {
            (old.owner, old.is_flock) == (new.owner, new.is_flock)
                && old.start <= new.end
                && new.start <= old.end
        };
        for old in self.0.extract_if(.., overlaps).collect::<Vec<_>>() {
            if old.start < new.start {
                self.0.push(Lock { end: new.start - 1, ..old });
            }
            if new.end < old.end {
                self.0.push(Lock { start: new.end + 1, ..old });
            }
        }
        if !new.is_unlock() {
            self.0.push(new);
        }
    }

    /// Notes a `close`, which drops all of its process's POSIX locks.
    pub fn close(&mut self, owner: u64) {
        self.0.retain(|lock| lock.is_flock || lock.owner != owner);
    }

    pub fn release(&mut self, handle: HandleId) {
        self.0.retain(|lock| lock.handle != handle);
    }

    pub fn all(&self) -> &[Lock] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_byte_has_the_last_lock_that_its_owner_put_on_it(
            steps in prop::collection::vec((0..2u64, 0..16u64, 0..8u64, 0..3u32), 0..20),
        ) {
            let (mut locks, mut bytes) = (RecordLocks::default(), [[lock::UNLOCK; 24]; 2]);
            let blank = Lock::of(&Request::new(opcode::SETLK, 2, lock::SIZE));
            for (owner, start, more, kind) in steps {
                locks.apply(Lock { owner, start, end: start + more, kind, ..blank });
                bytes[owner as usize][start as usize..=(start + more) as usize].fill(kind);
            }
            let mut held = [[lock::UNLOCK; 24]; 2];
            for lock in locks.all() {
                let range = &mut held[lock.owner as usize][lock.start as usize..=lock.end as usize];
                prop_assert!(range.iter().all(|&kind| kind == lock::UNLOCK));
                range.fill(lock.kind);
            }
            prop_assert_eq!(held, bytes);
        }
    }
}
