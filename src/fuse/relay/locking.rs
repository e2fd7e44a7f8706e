//! Requests for locks. The kernel sends them only to a utility that passes locks to its store.

use super::super::record_locks::Lock;
use super::super::wire::{Errno, Request};
use super::job::Job;

impl Job {
    pub async fn lock(&self, request: &Request) -> Result<(), Errno> {
        let (node, lock) = (request.node(), Lock::of(request));
        let note = |lock| {
            self.state().files.by_node.entry(node).and_modify(|file| file.locks.apply(lock));
        };
        if lock.is_unlock() {
            // First, so that no successor takes again what another client may have by then.
            note(lock);
            self.ticket(|ticket| ticket.must_finish = true);
        }
        self.attempt(async || self.perform(self.address(request).await?).await).await?;
        if self.ticket(|ticket| ticket.is_answered()) && !lock.is_unlock() {
            // Its process was killed while it waited.
            self.ticket(|ticket| ticket.must_finish = true);
            let undo = lock.undone().request(node);
            self.attempt(async || self.call(self.address(&undo).await?).await).await?;
            note(lock.undone());
        } else {
            note(lock);
        }
        Ok(())
    }
}
