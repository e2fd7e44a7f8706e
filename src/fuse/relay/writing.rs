//! Requests that change a file, and those that store the changes.

use super::super::files::HandleId;
use super::super::journal::{Change, Journal, StoredBy};
use super::super::nodes::NodeId;
use super::super::turns::{Access, Subject};
use super::super::wire::{
    Errno, HANDLE, Reply, Request, attr, attr_out, copy, errno, fallocate, flag, fsync, getattr,
    opcode, release, setattr, transfer, written,
};
use super::job::{Job, Step, survived};

/// How much one read asks for, when the relay reads by itself. Every utility allows this.
const READ_SIZE: usize = 4096;

/// What a change does to a file's length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Resize {
    No,
    AtLeast(u64),
    To(u64),
}

impl Job {
    pub async fn write(&self, request: &Request) -> Result<(), Errno> {
        let (node, id, offset) =
            (request.node(), request.get(HANDLE), request.get(transfer::OFFSET));
        let length = request.data().len();
        let appends = request.get(transfer::OPEN_FLAGS) & flag::APPEND != 0
            && request.get(transfer::FLAGS) & transfer::FROM_CACHE == 0;
        self.make_room(length).await?;
        let work = async || {
            let addressed = self.address(request).await?;
            self.begin_change(node, Resize::AtLeast(offset.saturating_add(length as u64)));
            if !appends || !self.is_in_doubt() {
                return Ok(self.perform(addressed).await?.get(written::LENGTH) as usize);
            }
            let done = Box::pin(self.count_appended(&addressed)).await?;
            if done == length {
                return Ok(done);
            }
            Ok(done + self.perform(addressed.after(done)).await?.get(written::LENGTH) as usize)
        };
        let count = self.attempt(work).await?;
        if count > length {
            return Err(errno::IO);
        }
        self.state().files.by_node.entry(node).and_modify(|file| {
            file.length = file.length.max(offset.saturating_add(count as u64));
            file.has_appends |= appends;
        });
        self.record(node, Some(id), Change::Request(request.clone().up_to(count)));
        self.answer(Reply::zeroes(written::SIZE).with(written::LENGTH, count as u32));
        Ok(())
    }

    /// Finds how much of an append in doubt is in the file. A second one would double the data.
    async fn count_appended(&self, write: &Request) -> Step<usize> {
        let (remote, offset, caller) = (write.node(), write.get(transfer::OFFSET), write.caller());
        let reply =
            self.call(Request::new(opcode::GETATTR, remote, getattr::SIZE).by(caller)).await?;
        let attributes = &reply.body()[attr_out::ATTR];
        let grown =
            attr::LENGTH.get(attributes).checked_sub(offset).and_then(|it| it.try_into().ok());
        let expected = grown.and_then(|grown: usize| write.data().get(..grown)).ok_or(errno::IO)?;
        if expected.is_empty() {
            return Ok(0);
        }
        // Another client may have appended just as much.
        let compare = async |handle| {
            for (at, part) in (offset..).step_by(READ_SIZE).zip(expected.chunks(READ_SIZE)) {
                let read = Request::new(opcode::READ, remote, transfer::SIZE)
                    .by(caller)
                    .with(HANDLE, handle);
                let read =
                    read.with(transfer::OFFSET, at).with(transfer::LENGTH, part.len() as u32);
                if self.call(read).await?.body() != part {
                    return Err(errno::IO.into());
                }
            }
            Ok(expected.len())
        };
        let result = self
            .with_own_handle(None, remote, attr::MODE.get(attributes), caller, 0, compare)
            .await;
        Ok(survived(result)?.map_err(|_| errno::IO)?)
    }

    /// Serves SETATTR, FALLOCATE and COPY_FILE_RANGE. All three can be repeated.
    pub async fn change(&self, request: &Request) -> Result<(), Errno> {
        let (code, handle) = (request.opcode(), request.handle());
        let end = |offset, length| {
            Resize::AtLeast(request.get::<u64>(offset).saturating_add(request.get(length)))
        };
        let (node, resize) = match code {
            opcode::FALLOCATE => (request.node(), end(fallocate::OFFSET, fallocate::LENGTH)),
            opcode::SETATTR if request.get(setattr::VALID) & setattr::HAS_LENGTH != 0 => {
                (request.node(), Resize::To(request.get(setattr::LENGTH)))
            }
            opcode::SETATTR => (request.node(), Resize::No),
            // The data would not pass the journal. On this error the kernel reads and writes.
            _ if self.state().config.stored_by != StoredBy::WRITE => return Err(errno::OPNOTSUPP),
            _ => (request.get(copy::TARGET_NODE), end(copy::TARGET_OFFSET, copy::LENGTH)),
        };
        let _target = self.hold(node);
        self.make_room(0).await?;
        let work = async || {
            let mut addressed = self.address(request).await?;
            if code == opcode::COPY_FILE_RANGE {
                addressed = addressed.with(copy::TARGET_NODE, self.reach(node).await?);
                let target = self.remote_handle(request.get(copy::TARGET_HANDLE))?;
                addressed = addressed.with(copy::TARGET_HANDLE, target);
            }
            self.begin_change(node, resize);
            self.perform(addressed).await
        };
        let mut reply = self.attempt(work).await?;
        if code == opcode::SETATTR {
            self.state().observe(node, &mut reply.body_mut()[attr_out::ATTR]);
        }
        if let Resize::To(length) = resize {
            self.end_truncation(node, length);
        }
        let is_emptied = resize == Resize::To(0);
        let change = if is_emptied { Change::Empty } else { Change::Request(request.clone()) };
        self.record(node, handle.filter(|_| resize != Resize::No), change);
        self.answer(reply);
        Ok(())
    }

    /// Notes that a node may differ from its stamp from now on.
    pub fn begin_change(&self, node: NodeId, resize: Resize) {
        let mut state = self.state();
        if let Some(node) = state.nodes.get_mut(node) {
            (node.is_stamp_old, node.is_own_work) = (true, true);
        }
        let Some(file) = state.files.by_node.get_mut(&node) else { return };
        let length = match resize {
            Resize::No => return,
            Resize::AtLeast(end) => end.max(file.length),
            Resize::To(length) => *file.truncation.insert(length),
        };
        file.is_written = true;
        file.allow_length(length);
    }

    pub fn end_truncation(&self, node: NodeId, length: u64) {
        self.begin_change(node, Resize::To(length));
        let mut state = self.state();
        state
            .files
            .by_node
            .entry(node)
            .and_modify(|it| (it.length, it.truncation) = (length, None));
    }

    /// Keeps an acknowledged change until it is stored. One without a handle is kept only to be
    /// replayed in its order.
    pub fn record(&self, node: NodeId, handle: Option<HandleId>, change: Change) {
        let mut state = self.state();
        let awaits = if handle.is_some() { state.config.stored_by } else { StoredBy::WRITE };
        if state.files.by_node.get(&node).is_some_and(|file| file.failure.is_none()) {
            state.files.edit_journal(node, |it| it.record(handle.unwrap_or(0), awaits, change));
        }
    }

    /// Makes the journals small enough for `length` more bytes.
    async fn make_room(&self, length: usize) -> Result<(), Errno> {
        loop {
            let (node, before, unstored, can_store) = {
                let state = self.state();
                let used = state.files.journal_bytes();
                if used == 0 || used + length <= state.config.journal_limit {
                    return Ok(());
                }
                let Some(node) = state.files.largest_journal() else { return Ok(()) };
                let Some(file) = state.files.by_node.get(&node) else { return Ok(()) };
                let journal = file.journal();
                (node, journal.mark(), journal.unstored(), !state.config.stored_by.close)
            };
            let mut is_stored = can_store;
            for (id, awaits) in unstored.into_iter().filter(|_| can_store) {
                is_stored &= Box::pin(self.store_for_room(node, id, awaits, before)).await?;
            }
            if !is_stored {
                self.state().files.edit_journal(node, Journal::overflow);
            }
        }
    }

    /// Stores a handle's changes up to `mark`, and returns whether that has worked.
    async fn store_for_room(
        &self,
        node: NodeId,
        id: HandleId,
        awaits: StoredBy,
        mark: u64,
    ) -> Result<bool, Errno> {
        // One job does it for all that wait. It keeps the handle from being released meanwhile.
        let _turn = self.turn(Subject::Openness(node), Access::Exclusive).await?;
        let is_due = |journal: &Journal| journal.awaits(id, mark);
        if !self.state().files.by_node.get(&node).is_some_and(|file| is_due(file.journal())) {
            return Ok(true);
        }
        let stored =
            self.attempt(async || survived(self.store_handle(node, id, awaits).await)).await?;
        if let Err(errno) = stored {
            // The utility may not say it twice, and the application has not heard it.
            let cause = format!("an fsync failed: {}", std::io::Error::from_raw_os_error(errno));
            self.state().fail(node, errno::IO, &cause);
        }
        Ok(stored.is_ok())
    }

    /// Serves FSYNC, FSYNCDIR and FLUSH.
    pub async fn store(&self, request: &Request) -> Result<(), Errno> {
        let (node, id, is_close) =
            (request.node(), request.get(HANDLE), request.opcode() == opcode::FLUSH);
        let can_write = self.state().files.handles.get(&id).is_some_and(|it| it.can_write());
        if is_close && let Some(file) = self.state().files.by_node.get_mut(&node) {
            file.locks.close(request.get(release::OWNER));
        }
        let work = async || {
            let addressed = match survived(self.address(request).await)? {
                // A reader has lost nothing by closing.
                Err(_) if is_close && !can_write => return Ok(()),
                addressed => addressed?,
            };
            let mark = self.journal_mark(node);
            self.sync(addressed, true).await?;
            let mut state = self.state();
            // Before the first write, a utility may take a close for that of a `dup`.
            let counts = !is_close
                || state.files.by_node.get(&node).is_some_and(|it| it.journal().has_data());
            if counts {
                let done = if is_close { StoredBy::CLOSE } else { StoredBy::FSYNC };
                state.files.edit_journal(node, |journal| journal.commit(id, done, mark));
            }
            Ok(())
        };
        // Each `exec` closes files, and a reader's close has nothing to tell the next utility.
        if is_close && !can_write {
            return self.attempt_once(work).await;
        }
        self.attempt(work).await?;
        if !is_close && self.state().take_spoiled(node) { Err(errno::IO) } else { Ok(()) }
    }

    fn journal_mark(&self, node: NodeId) -> u64 {
        self.state().files.by_node.get(&node).map_or(0, |file| file.journal().mark())
    }

    /// Makes the calls that a handle's changes wait for, and drops those changes from the journal.
    pub async fn store_handle(&self, node: NodeId, id: HandleId, calls: StoredBy) -> Step<()> {
        let remote = self.reach(node).await?;
        let mark = self.journal_mark(node);
        self.sync_handle(remote, self.remote_handle(id)?, calls).await?;
        let mut state = self.state();
        // A file without data may only appear at its release.
        if !calls.close || state.files.by_node.get(&node).is_some_and(|it| it.journal().has_data())
        {
            state.files.edit_journal(node, |journal| journal.commit(id, calls, mark));
        }
        Ok(())
    }

    /// Makes `calls` on one of the utility's handles. The FLUSH is for an owner that has no locks.
    pub async fn sync_handle(&self, remote: u64, handle: u64, calls: StoredBy) -> Step<()> {
        let each = [
            (calls.fsync, opcode::FSYNC, fsync::SIZE),
            (calls.close, opcode::FLUSH, release::SIZE),
        ];
        for (_, code, size) in each.into_iter().filter(|&(is_due, ..)| is_due) {
            let request =
                Request::new(code, remote, size).with(HANDLE, handle).by(self.caller.get());
            self.sync(request, false).await?;
        }
        Ok(())
    }

    /// Sends FSYNC or the like. If the utility lacks it, the kernel must not learn that, as it
    /// would never send another, and a lost file could not fail it.
    async fn sync(&self, request: Request, is_main: bool) -> Step<()> {
        let code = request.opcode();
        if self.state().unsupported.contains(&code) {
            return Ok(());
        }
        let step = if is_main { self.perform(request).await } else { self.call(request).await };
        match survived(step)? {
            Err(errno::NOSYS) => self.state().unsupported.push(code),
            result => drop(result?),
        }
        Ok(())
    }
}
