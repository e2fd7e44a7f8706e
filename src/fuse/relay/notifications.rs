//! What a utility says unasked. None of it is needed for a call to end, so any can be dropped.

use super::super::wire::{Reply, Request, notify, opcode};
use super::state::State;

/// The longest notification that is passed on: that of a deleted name.
const LONGEST: usize = 2048;

impl State {
    /// Gives a utility's notification the relay's numbers, and passes it to the kernel.
    pub fn pass_on(&mut self, notification: Reply) {
        let code = notification.status();
        let node = self.nodes.with_remote(notification.get(notify::NODE));
        let translated = match (code, node) {
            (notify::RETRIEVE, _) => return self.retrieve_nothing(&notification),
            // A store could overwrite pages with data that no journal has.
            (notify::STORE, Some(node)) => {
                let all = Reply::zeroes(notify::INVALIDATE_NODE_SIZE).with(notify::NODE, node);
                return self.kernel.notify(all.into_message(0, notify::INVALIDATE_NODE));
            }
            _ if notification.body().len() > LONGEST => return,
            (notify::POLL, _) => notification,
            (notify::INVALIDATE_NODE | notify::INVALIDATE_ENTRY, Some(node)) => {
                notification.with(notify::NODE, node)
            }
            (notify::DELETE, Some(node)) => {
                let child = self.nodes.with_remote(notification.get(notify::DELETED_CHILD));
                notification
                    .with(notify::NODE, node)
                    .with(notify::DELETED_CHILD, child.unwrap_or(0))
            }
            _ => return,
        };
        self.kernel.notify(translated.into_message(0, code));
    }

    /// Answers a request for the kernel's pages as if it had none.
    fn retrieve_nothing(&mut self, notification: &Reply) {
        let node = notification.get(notify::RETRIEVED_NODE);
        let answer = Request::new(opcode::NOTIFY_REPLY, node, notify::RETRIEVED_SIZE);
        self.link.post(answer.numbered(notification.get(notify::RETRIEVAL)));
    }

    /// Makes whoever polls a file ask again, as a new utility does not know of them.
    pub fn wake_pollers(&mut self) {
        for waiter in self.files.handles.values_mut().filter_map(|handle| handle.waiter.take()) {
            let wakeup = Reply::zeroes(notify::POLL_SIZE).with(notify::WAITER, waiter);
            self.kernel.notify(wakeup.into_message(0, notify::POLL));
        }
    }
}
