//! Gives a new utility one open file: its handles, its unstored changes and its locks.

use super::super::files::{HandleId, Remote};
use super::super::journal::{Change, Journal, StoredBy};
use super::super::nodes::NodeId;
use super::super::turns::{Access, Subject};
use super::super::wire::{
    Caller, Errno, HANDLE, Reply, Request, entry, errno, flag, opcode, open, opened, release,
    setattr, transfer, written,
};
use super::job::{Fault, Job, Step, survived};
use super::writing::Resize;

/// What the owner needs to open a file for reading and writing.
const OWNER_ACCESS: u32 = 0o600;

/// A step of a restoration that has failed, and what the file then gives its callers.
enum Setback {
    Crash,
    Lost(Errno, String),
}

/// Turns an error into the loss of the file, for the reason that `doing` begins.
fn or_lose<T>(step: Step<T>, doing: &str) -> Result<T, Setback> {
    step.map_err(|fault| match fault {
        Fault::Crash => Setback::Crash,
        Fault::Errno(errno::STALE | errno::NOENT) => {
            Setback::Lost(errno::STALE, "it is no longer in the store".into())
        }
        Fault::Errno(errno) => Setback::Lost(
            errno::IO,
            format!("{doing}: {}", std::io::Error::from_raw_os_error(errno)),
        ),
    })
}

impl Job {
    /// Makes sure that the running utility has a node's file, if it is open.
    pub async fn restore(&self, node: NodeId) -> Step<()> {
        let _turn = self.turn(Subject::Restoring(node), Access::Exclusive).await?;
        self.check_epoch()?;
        let is_urgent = match self.state().files.by_node.get(&node) {
            Some(file) if file.failure.is_some() => {
                return Err(file.failure.unwrap_or(errno::IO).into());
            }
            Some(file) if !file.is_restored => file.is_urgent(),
            _ => return Ok(()),
        };
        let result = self.restore_parts(node).await;
        let mut state = self.state();
        match result {
            Ok(()) => drop(state.files.by_node.entry(node).and_modify(|it| it.is_restored = true)),
            Err(Setback::Crash) => return Err(Fault::Crash),
            // Nothing is lost yet, and the store may be back at the next call.
            Err(Setback::Lost(errno::IO, _)) if !is_urgent => return Err(errno::IO.into()),
            Err(Setback::Lost(errno, cause)) => state.fail(node, errno, &cause),
        }
        state
            .files
            .by_node
            .get(&node)
            .and_then(|it| it.failure)
            .map_or(Ok(()), |errno| Err(errno.into()))
    }

    async fn restore_parts(&self, node: NodeId) -> Result<(), Setback> {
        let (has_gap, handles, locks) = {
            let state = self.state();
            let Some(file) = state.files.by_node.get(&node) else { return Ok(()) };
            (file.journal().has_gap(), file.handles.clone(), file.locks.all().to_vec())
        };
        if has_gap {
            let cause =
                "the utility ended before it stored them, and the relay could not keep them";
            return Err(Setback::Lost(errno::IO, cause.into()));
        }
        let reopen_error = "it cannot be opened again";
        // With locks, the replay waits for them, so that it overwrites nobody's work.
        if locks.is_empty() {
            or_lose(self.replay(node).await, "they could not be written again")?;
        }
        let remote = or_lose(self.connect_or_create(node).await, reopen_error)?;
        for id in handles {
            or_lose(self.reopen(node, remote, id, 0).await, reopen_error)?;
        }
        for lock in &locks {
            let request = or_lose(self.address_to(remote, &lock.request(node)), reopen_error)?;
            or_lose(self.call(request).await, "its lock could not be taken again")?;
        }
        if !locks.is_empty() {
            or_lose(self.replay(node).await, "they could not be written again")?;
        }
        or_lose(self.restore_mode(node, remote).await, reopen_error)
    }

    /// Connects a node. If the last utility never stored its file, this makes it again, empty.
    async fn connect_or_create(&self, node: NodeId) -> Step<u64> {
        let result = survived(self.connect(node).await)?;
        let (creation, name, writer) = {
            let state = self.state();
            let file = state.files.by_node.get(&node);
            let first = file.and_then(|file| file.journal().changes().next().cloned());
            let writer = file.and_then(|file| Some(file.journal().unstored().first()?.0));
            (first, state.nodes.get(node).and_then(|it| it.names().first().cloned()), writer)
        };
        let (Err(errno::STALE), Some(Change::Create(creation)), Some(name)) =
            (result, creation, name)
        else {
            return Ok(result?);
        };
        let parent = self.connect(name.parent).await?;
        let (flags, caller) = (creation.get(open::FLAGS), creation.caller());
        let reply = self.call(creation.on(parent).with_name(&name.text)).await?;
        let (remote, number) =
            (reply.get(entry::NODE), opened::HANDLE.get(&reply.body()[entry::SIZE..]));
        let is_adopted = {
            let mut state = self.state();
            if !state.recognise(&name, node, reply.body()) {
                return Err(errno::IO.into());
            }
            let is_alike = |known: u32| (known ^ flags) & (flag::ACCESS_MODE | flag::APPEND) == 0;
            let handle = writer
                .and_then(|id| state.files.handles.get_mut(&id))
                .filter(|it| is_alike(it.flags));
            handle.map(|handle| handle.remote = Remote::Open(number)).is_some()
        };
        if !is_adopted {
            self.sync_handle(remote, number, StoredBy::BOTH).await?;
            self.close_own_handle(remote, number, caller, flags).await?;
        }
        Ok(remote)
    }

    /// Opens one of the applications' handles in the running utility, unless that has it.
    async fn reopen(&self, node: NodeId, remote: u64, id: HandleId, more_flags: u32) -> Step<()> {
        let (caller, flags, is_directory, mode) = {
            let state = self.state();
            let handle = state.files.handles.get(&id).filter(|it| it.remote == Remote::Closed);
            let Some(handle) = handle else { return Ok(()) };
            if handle.is_stream {
                return Err(errno::IO.into());
            }
            let mode = state.nodes.get(node).map_or(0, |node| node.mode);
            (handle.caller, handle.flags | more_flags, handle.listing.is_some(), mode)
        };
        let step = if is_directory {
            self.call(
                Request::new(opcode::OPENDIR, remote, open::SIZE)
                    .with(open::FLAGS, flags)
                    .by(caller),
            )
            .await
        } else {
            self.open_despite_mode(Some(node), remote, mode, caller, flags).await
        };
        let opened = match survived(step)? {
            Err(errno::NOSYS) => Remote::Stateless,
            result => Remote::Open(result?.get(opened::HANDLE)),
        };
        self.state().files.handles.entry(id).and_modify(|handle| handle.remote = opened);
        Ok(())
    }

    pub async fn open_despite_mode(
        &self,
        node: Option<NodeId>,
        remote: u64,
        mode: u32,
        caller: Caller,
        flags: u32,
    ) -> Step<Reply> {
        let request =
            Request::new(opcode::OPEN, remote, open::SIZE).with(open::FLAGS, flags).by(caller);
        self.call_despite_mode(node, mode, request).await
    }

    /// Makes a call on a file. A handle outlasts a `chmod`, and git even creates its files
    /// read-only, so if the mode is in the way, it is widened for a moment.
    async fn call_despite_mode(
        &self,
        node: Option<NodeId>,
        mode: u32,
        request: Request,
    ) -> Step<Reply> {
        let (remote, caller) = (request.node(), request.caller());
        match survived(self.call(request.clone()).await)? {
            Err(errno::ACCES) if mode & OWNER_ACCESS != OWNER_ACCESS => {}
            result => return Ok(result?),
        }
        let note = |true_mode| {
            let mut state = self.state();
            node.and_then(|node| state.files.by_node.get_mut(&node))
                .map(|it| it.true_mode = true_mode)
        };
        note(Some(mode));
        let widened = survived(self.call(chmod(remote, mode | OWNER_ACCESS).by(caller)).await)?;
        if widened.is_err() {
            note(None);
            return Err(errno::ACCES.into());
        }
        let result = survived(self.call(request).await)?;
        self.call(chmod(remote, mode).by(caller)).await?;
        note(None);
        Ok(result?)
    }

    /// Puts a mode back that was widened when the last utility ended.
    async fn restore_mode(&self, node: NodeId, remote: u64) -> Step<()> {
        let true_mode = self.state().files.by_node.get(&node).and_then(|file| file.true_mode);
        if let Some(mode) = true_mode {
            self.call(chmod(remote, mode)).await?;
            self.state().files.by_node.entry(node).and_modify(|file| file.true_mode = None);
        }
        Ok(())
    }

    /// Does `work` with a handle of the relay's own, and closes that.
    pub async fn with_own_handle<T>(
        &self,
        node: Option<NodeId>,
        remote: u64,
        mode: u32,
        caller: Caller,
        flags: u32,
        work: impl AsyncFnOnce(u64) -> Step<T>,
    ) -> Step<T> {
        let number =
            match survived(self.open_despite_mode(node, remote, mode, caller, flags).await)? {
                Err(errno::NOSYS) => return work(0).await,
                result => result?.get(opened::HANDLE),
            };
        let result = survived(work(number).await)?;
        self.close_own_handle(remote, number, caller, flags).await?;
        Ok(result?)
    }

    async fn close_own_handle(
        &self,
        remote: u64,
        number: u64,
        caller: Caller,
        flags: u32,
    ) -> Step<()> {
        let request = Request::new(opcode::RELEASE, remote, release::SIZE).by(caller);
        survived(self.call(request.with(HANDLE, number).with(release::OPEN_FLAGS, flags)).await)
            .map(drop)
    }

    /// Makes the journal's changes once more.
    ///
    /// They go through the application's handle if they can, as a utility that stores at close
    /// takes no more writes afterwards. Otherwise a handle of the relay's own stores them at once.
    async fn replay(&self, node: NodeId) -> Step<()> {
        if self.state().files.by_node.get(&node).is_none_or(|file| file.journal().is_empty()) {
            return Ok(());
        }
        let remote = self.connect_or_create(node).await?;
        self.begin_change(node, Resize::No);
        let (changes, through, caller, mode, truncating, stored_by, has_promised) = {
            let state = self.state();
            let journal = state.files.by_node.get(&node).ok_or(errno::BADF)?.journal();
            let unstored = journal.unstored();
            let (id, handle) = unstored
                .first()
                .and_then(|(id, _)| state.files.handles.get_key_value(id))
                .ok_or(errno::BADF)?;
            let has_own_offsets = handle.flags & flag::APPEND == 0 || journal.is_sequential();
            let is_fit = unstored.len() == 1 && handle.can_write() && has_own_offsets;
            let stored_by = state.config.stored_by;
            (
                journal.changes().cloned().collect::<Vec<_>>(),
                is_fit.then_some((*id, handle.remote == Remote::Closed)),
                handle.caller,
                state.nodes.get(node).map_or(0, |node| node.mode),
                if journal.is_whole_file() { state.truncating_flag() } else { 0 },
                stored_by,
                journal.has_promised(stored_by),
            )
        };
        let Some((id, is_closed)) = through else {
            let work = async |number| {
                self.apply(node, remote, number, &changes[usize::from(truncating != 0)..], caller)
                    .await?;
                self.sync_handle(remote, number, StoredBy::BOTH).await
            };
            self.with_own_handle(
                Some(node),
                remote,
                mode,
                caller,
                flag::WRITE_ONLY | truncating,
                work,
            )
            .await?;
            self.state().files.edit_journal(node, |journal| *journal = Journal::default());
            return Ok(());
        };
        // Without locks, the handle is only open yet if it has just made the file.
        let has_locks =
            self.state().files.by_node.get(&node).is_some_and(|it| !it.locks.all().is_empty());
        let is_emptied = if is_closed { truncating != 0 } else { !has_locks };
        self.reopen(node, remote, id, truncating).await?;
        let number = self.remote_handle(id)?;
        self.apply(node, remote, number, &changes[usize::from(is_emptied)..], caller).await?;
        self.state().files.edit_journal(node, |journal| journal.replayed(id, stored_by));
        if has_promised {
            // What an application has synced must not be left in a buffer.
            self.sync_handle(remote, number, StoredBy::FSYNC).await?;
            self.state().files.edit_journal(node, |it| it.commit(id, StoredBy::FSYNC, it.mark()));
        }
        Ok(())
    }

    async fn apply(
        &self,
        node: NodeId,
        remote: u64,
        number: u64,
        changes: &[Change],
        caller: Caller,
    ) -> Step<()> {
        for change in changes {
            let mut request = match change {
                Change::Request(request) => request.clone().on(remote),
                Change::Gap => return Err(errno::IO.into()),
                Change::Create(_) | Change::Empty => {
                    Request::new(opcode::SETATTR, remote, setattr::SIZE)
                        .with(setattr::VALID, setattr::HAS_LENGTH | setattr::HAS_HANDLE)
                        .by(caller)
                }
            };
            if let Some(field) = request.handle_field() {
                request = request.with(field, number);
            }
            if change.write().is_none() {
                // A utility may cut a file by its path, even if it is given a handle.
                let mode = self.state().nodes.get(node).map_or(0, |node| node.mode);
                self.call_despite_mode(Some(node), mode, request).await?;
                continue;
            }
            let flags = request.get(transfer::OPEN_FLAGS) & !flag::APPEND;
            request = request.with(transfer::OPEN_FLAGS, flags);
            while !request.data().is_empty() {
                match self.call(request.clone()).await?.get(written::LENGTH) {
                    0 => return Err(errno::IO.into()),
                    count => request = request.after(count as usize),
                }
            }
        }
        Ok(())
    }
}

fn chmod(remote: u64, mode: u32) -> Request {
    let request = Request::new(opcode::SETATTR, remote, setattr::SIZE);
    request.with(setattr::VALID, setattr::HAS_MODE).with(setattr::MODE, mode)
}
