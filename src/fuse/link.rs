//! The requests on their way to the running utility, and those that it has not answered.

use std::collections::{BTreeMap, VecDeque};

use super::wire::{Reply, Request, forget, interrupt, opcode};

pub type JobId = u64;

/// How many requests that need no reply may wait for a utility that does not read.
const MOST_POSTED: usize = 1 << 16;

/// What has become of a call.
pub enum Outcome {
    Answered(Reply),
    /// The utility has ended without reading it.
    Unread,
    /// The utility has read it, and has ended without an answer.
    InDoubt,
}

struct Call {
    job: JobId,
    is_sent: bool,
    /// It may be what kills utilities, so it goes alone. Then the next death has one cause.
    is_suspect: bool,
    /// It waits for a lock, so no other call can wait for it.
    may_wait_for_ever: bool,
}

#[derive(Default)]
pub struct Link {
    last_unique: u64,
    outbox: VecDeque<Request>,
    calls: BTreeMap<u64, Call>,
    outcomes: BTreeMap<u64, Outcome>,
    suspects: usize,
}

impl Link {
    /// Queues a request, and returns the number under which its outcome will be.
    pub fn call(&mut self, job: JobId, request: Request, is_suspect: bool) -> u64 {
        let may_wait_for_ever = request.opcode() == opcode::SETLKW;
        let is_suspect = is_suspect && !may_wait_for_ever;
        self.suspects += usize::from(is_suspect);
        let unique = self.enqueue(request);
        self.calls.insert(unique, Call { job, is_sent: false, is_suspect, may_wait_for_ever });
        unique
    }

    fn enqueue(&mut self, request: Request) -> u64 {
        // As from the kernel, whose interrupts have the odd numbers.
        self.last_unique += 2;
        self.outbox.push_back(request.numbered(self.last_unique));
        self.last_unique
    }

    pub fn forget(&mut self, node: u64, count: u64) {
        self.enqueue(Request::new(opcode::FORGET, node, forget::SIZE).with(forget::COUNT, count));
    }

    pub fn interrupt(&mut self, unique: u64) {
        if self.calls.contains_key(&unique) {
            let request = Request::new(opcode::INTERRUPT, 0, interrupt::SIZE);
            self.outbox.push_back(request.with(interrupt::UNIQUE, unique).numbered(unique | 1));
        }
    }

    /// Queues a numbered request that the utility has asked for, unless it asks without reading.
    pub fn post(&mut self, request: Request) {
        if self.outbox.len() < MOST_POSTED && !self.calls.contains_key(&request.unique()) {
            self.outbox.push_back(request);
        }
    }

    /// Gives requests to `send` until it has no room. Returns whether it ran out of room.
    pub fn send(&mut self, mut send: impl FnMut([&[u8]; 2]) -> bool) -> bool {
        while let Some(request) = self.outbox.front() {
            if self.suspects > 0 && self.must_wait(request.unique()) {
                break;
            }
            if !send(request.parts()) {
                return true;
            }
            if let Some(call) = self.calls.get_mut(&request.unique()) {
                call.is_sent = true;
            }
            self.outbox.pop_front();
        }
        false
    }

    fn must_wait(&self, unique: u64) -> bool {
        let Some(next) = self.calls.get(&unique) else { return false };
        let mut in_flight = self.calls.values().filter(|it| it.is_sent && !it.may_wait_for_ever);
        in_flight.any(|other| other.is_suspect || next.is_suspect)
    }

    pub fn has_suspects(&self) -> bool {
        self.suspects > 0
    }

    /// Stops keeping calls apart, so that a slow one does not hold up all others.
    pub fn acquit(&mut self) {
        self.suspects = 0;
        self.calls.values_mut().for_each(|call| call.is_suspect = false);
    }

    /// Takes a reply, and returns the job that waits for it, if any.
    pub fn receive(&mut self, reply: Reply) -> Option<JobId> {
        let unique = reply.unique();
        self.calls.get(&unique).filter(|call| call.is_sent)?;
        let call = self.calls.remove(&unique)?;
        self.suspects -= usize::from(call.is_suspect);
        self.outcomes.insert(unique, Outcome::Answered(reply));
        Some(call.job)
    }

    pub fn take_outcome(&mut self, unique: u64) -> Option<Outcome> {
        self.outcomes.remove(&unique)
    }

    /// Ends every call, as the utility has ended. `unread` has the numbers that it had not read.
    pub fn break_off(&mut self, unread: &[u64]) {
        self.outbox.clear();
        self.suspects = 0;
        for (unique, call) in std::mem::take(&mut self.calls) {
            let was_read = call.is_sent && !unread.contains(&unique);
            self.outcomes.insert(unique, if was_read { Outcome::InDoubt } else { Outcome::Unread });
        }
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn shrink(&mut self) {
        self.outbox.shrink_to(16);
    }
}
