//! Opening and closing files and directories.

use super::super::files::{Handle, HandleId, Remote};
use super::super::journal::{Change, Journal, StoredBy};
use super::super::listing::Listing;
use super::super::nodes::NodeId;
use super::super::turns::{Access, Subject};
use super::super::wire::{
    Errno, HANDLE, Reply, Request, attr_out, errno, flag, getattr, opcode, open, opened, release,
};
use super::job::{Job, Step, survived};
use super::writing::Resize;

impl Job {
    pub async fn open(&self, request: &Request) -> Result<(), Errno> {
        let (node, flags) = (request.node(), request.get(open::FLAGS));
        let is_directory = request.opcode() == opcode::OPENDIR;
        let truncates = flags & flag::TRUNCATE != 0;
        let turn = self.turn(Subject::Openness(node), Access::Shared).await?;
        let work = async || {
            let addressed = self.address(request).await?;
            if !is_directory {
                self.prepare_to_open(node, addressed.node(), truncates).await?;
            }
            match survived(self.perform(addressed).await)? {
                // The kernel would never send another, and the relay has to know what is open.
                Err(errno::NOSYS) => Ok((
                    Reply::zeroes(opened::SIZE).with(opened::FLAGS, opened::KEEP_CACHE),
                    Remote::Stateless,
                )),
                result => Ok(result.map(|reply| {
                    let remote = Remote::Open(reply.get(opened::HANDLE));
                    (reply, remote)
                })?),
            }
        };
        let (mut reply, remote) = self.attempt(work).await?;
        let mut handle = Handle::new(node, request.caller(), flags, remote);
        handle.listing = is_directory.then(Listing::default);
        let id = self.add_handle(handle, reply.body_mut());
        if truncates {
            self.end_truncation(node, 0);
            self.record(node, Some(id), Change::Empty);
        }
        drop(turn);
        if !self.answer(reply) {
            self.close_unseen(id).await;
        }
        Ok(())
    }

    /// Makes sure that a file could be found and recognised after a crash.
    async fn prepare_to_open(&self, node: NodeId, remote: u64, truncates: bool) -> Step<()> {
        let (is_named, needs_stamp) = {
            let state = self.state();
            let (known, is_open) = (
                state.nodes.get(node).ok_or(errno::STALE)?,
                state.files.by_node.contains_key(&node),
            );
            (is_open || !known.names().is_empty(), known.is_stamp_old && !is_open)
        };
        if !is_named {
            // It was unlinked after the kernel had walked its path, so the kernel walks it again.
            return Err(errno::STALE.into());
        }
        if truncates {
            self.begin_change(node, Resize::To(0));
        } else if needs_stamp {
            let request =
                Request::new(opcode::GETATTR, remote, getattr::SIZE).by(self.caller.get());
            if let Ok(mut reply) = survived(self.call(request).await)? {
                self.state().observe(node, &mut reply.body_mut()[attr_out::ATTR]);
            }
        }
        Ok(())
    }

    /// Adds a handle, and rewrites the utility's reply for the kernel.
    pub fn add_handle(&self, mut handle: Handle, reply: &mut [u8]) -> HandleId {
        let state = &mut *self.state();
        // The kernel would use one handle's positions with another.
        let mut flags = opened::FLAGS.get(reply) & opened::KNOWN_FLAGS & !opened::CACHE_DIRECTORY;
        if handle.can_write() {
            // A close has to be able to fail.
            flags &= !opened::NO_FLUSH;
        }
        handle.is_stream = flags & opened::STREAM != 0;
        let mut length = 0;
        if let Some(node) = state.nodes.get_mut(handle.node) {
            length = node.stamp.length;
            if std::mem::take(&mut node.has_changed) {
                flags &= !opened::KEEP_CACHE;
            }
        }
        state.nodes.hold(handle.node);
        let id = state.files.open(handle, length);
        reply.fill(0);
        opened::HANDLE.set(reply, id);
        opened::FLAGS.set(reply, flags);
        id
    }

    /// Closes a handle that the kernel has not accepted.
    pub async fn close_unseen(&self, id: HandleId) {
        self.ticket(|ticket| ticket.must_finish = true);
        let request = self.state().files.handles.get_mut(&id).map(|handle| {
            handle.is_being_released = true;
            release_request(id, handle)
        });
        if let Some(request) = request {
            // Nobody could be told of an error.
            let _ = Box::pin(self.release(&request)).await;
        }
    }

    /// Stores a handle's changes, and closes it. The handle stays until that is done, so that a
    /// crash after the application's `close` loses nothing.
    pub async fn release(&self, request: &Request) -> Result<(), Errno> {
        let (node, id) = (request.node(), request.get(HANDLE));
        let _turn = self.turn(Subject::Openness(node), Access::Exclusive).await?;
        {
            let mut state = self.state();
            let file = state.files.by_node.get_mut(&node).ok_or(errno::BADF)?;
            file.locks.release(id);
            if file.hidden.is_some() && file.handles == [id] {
                state.files.edit_journal(node, |journal| *journal = Journal::default());
            }
        }
        // The kernel counts it among its few requests in the background, and ignores the result.
        self.answer(Reply::empty());
        let result = self.attempt(async || self.release_once(request).await).await;
        let closed = {
            let mut state = self.state();
            let unstored = state.files.by_node.get(&node).map(|it| it.journal().unstored());
            if let Err(errno) = result
                && unstored.is_some_and(|it| it.iter().any(|&(handle, _)| handle == id))
            {
                let (path, error) =
                    (state.nodes.path(node), std::io::Error::from_raw_os_error(errno));
                state.report_loss(format!("{path} was closed, and could not be stored: {error}"));
            }
            state.files.edit_journal(node, |it| it.commit(id, StoredBy::BOTH, it.mark()));
            state.files.close(id)
        };
        if let Some(hidden) = closed.and_then(|file| file.hidden) {
            self.remove_hidden(&hidden).await;
        }
        self.state().nodes.let_go(node);
        Ok(())
    }

    async fn release_once(&self, request: &Request) -> Step<()> {
        let (node, id) = (request.node(), request.get(HANDLE));
        let unstored = self.state().files.by_node.get(&node).map(|it| it.journal().unstored());
        let awaits = unstored.into_iter().flatten().find(|&(handle, _)| handle == id);
        let stored = match awaits {
            Some((_, awaits)) => survived(self.store_handle(node, id, awaits).await)?,
            None => Ok(()),
        };
        let _turn = self.turn(Subject::Restoring(node), Access::Exclusive).await?;
        self.close_remote(request).await?;
        Ok(stored?)
    }

    /// Closes a handle in the running utility, if that has it. `request` has the relay's numbers.
    pub async fn close_remote(&self, request: &Request) -> Step<()> {
        self.check_epoch()?;
        let (node, remote) = {
            let mut state = self.state();
            let node = state.nodes.get(request.node()).and_then(|node| node.remote());
            let handle = state.files.handles.get_mut(&request.get(HANDLE));
            (node, handle.map(|handle| std::mem::replace(&mut handle.remote, Remote::Closed)))
        };
        if let (Some(node), Some(Remote::Open(number))) = (node, remote) {
            // The kernel ignores this result too.
            let _ = survived(self.call(request.clone().on(node).with(HANDLE, number)).await)?;
        }
        Ok(())
    }
}

/// Returns the request that closes a handle, with the relay's numbers.
pub fn release_request(id: HandleId, handle: &Handle) -> Request {
    let code = if handle.listing.is_some() { opcode::RELEASEDIR } else { opcode::RELEASE };
    let request = Request::new(code, handle.node, release::SIZE);
    request.with(HANDLE, id).with(release::OPEN_FLAGS, handle.flags)
}
