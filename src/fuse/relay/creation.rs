//! Requests that make a name. One that is in doubt counts as done if the name is there.

use super::super::files::{Handle, Remote};
use super::super::journal::Change;
use super::super::nodes::Name;
use super::super::turns::{Access, Subject};
use super::super::wire::{
    Errno, Reply, Request, attr, entry, errno, flag, hard_link, kind, mknod, opcode, open, opened,
};
use super::job::{Job, Step, survived};

impl Job {
    /// Serves MKNOD, MKDIR, SYMLINK and LINK.
    pub async fn make(&self, request: &Request, name: &Name) -> Result<(), Errno> {
        let source =
            (request.opcode() == opcode::LINK).then(|| self.hold(request.get(hard_link::SOURCE)));
        let _turn = self.turn(Subject::Name(name.clone()), Access::Exclusive).await?;
        let kind = match request.opcode() {
            opcode::MKDIR => kind::DIRECTORY,
            opcode::SYMLINK => kind::SYMLINK,
            opcode::MKNOD => request.get(mknod::MODE) & kind::MASK,
            _ => source
                .as_ref()
                .and_then(|it| Some(self.state().nodes.get(it.node)?.kind()))
                .unwrap_or(0),
        };
        self.state().recent_drop(name);
        let work = async || {
            let parent = self.connect(name.parent).await?;
            let mut addressed = request.clone().on(parent);
            if let Some(source) = &source {
                addressed = addressed.with(hard_link::SOURCE, self.reach(source.node).await?);
            }
            match self.find_made(parent, name, kind).await? {
                Some(found) => Ok(found),
                None => self.perform(addressed).await,
            }
        };
        let mut reply = self.attempt(work).await?;
        self.state().nodes.unbind(name);
        let node = self.admit(name, reply.body_mut())?;
        let source = source.as_ref().map(|it| it.node);
        if let Some(ino) = source.and_then(|it| self.state().nodes.share_ino(it, node.node)) {
            attr::INO.set(&mut reply.body_mut()[entry::ATTR], ino);
        }
        self.state().recent_note(name, true);
        self.answer_with_entry(reply, &node);
        Ok(())
    }

    /// Returns the entry that a request in doubt has made, if it has.
    async fn find_made(&self, parent: u64, name: &Name, kind: u32) -> Step<Option<Reply>> {
        if !self.is_in_doubt() {
            return Ok(None);
        }
        let Some(found) = self.find(parent, name).await? else { return Ok(None) };
        if attr::MODE.get(&found.body()[entry::ATTR]) & kind::MASK != kind {
            self.state().nodes.forget_surplus(found.get(entry::NODE));
            return Err(errno::IO.into());
        }
        Ok(Some(found))
    }

    pub async fn create(&self, request: &Request, name: &Name) -> Result<(), Errno> {
        let _turn = self.turn(Subject::Name(name.clone()), Access::Exclusive).await?;
        self.state().recent_drop(name);
        let mut reply = self.attempt(async || self.create_once(request, name).await).await?;
        let remote = Remote::Open(opened::HANDLE.get(&reply.body()[entry::SIZE..]));
        self.state().nodes.unbind(name);
        let node = self.admit(name, &mut reply.body_mut()[..entry::SIZE])?;
        let is_empty = attr::LENGTH.get(&reply.body()[entry::ATTR]) == 0;
        let handle = Handle::new(node.node, request.caller(), request.get(open::FLAGS), remote);
        let id = self.add_handle(handle, &mut reply.body_mut()[entry::SIZE..]);
        if is_empty {
            self.end_truncation(node.node, 0);
            let creation = request.clone().without_names(open::CREATE_SIZE);
            self.record(node.node, Some(id), Change::Create(creation));
        }
        self.state().recent_note(name, true);
        if !self.answer_with_entry(reply, &node) {
            self.close_unseen(id).await;
        }
        Ok(())
    }

    async fn create_once(&self, request: &Request, name: &Name) -> Step<Reply> {
        let parent = self.connect(name.parent).await?;
        let Some(mut found) = self.find_made(parent, name, kind::REGULAR).await? else {
            return self.perform(request.clone().on(parent)).await;
        };
        let (remote, attributes) = (found.get(entry::NODE), &found.body()[entry::ATTR]);
        let (flags, mode) = (request.get(open::FLAGS), attr::MODE.get(attributes));
        let opened = match attr::LENGTH.get(attributes) {
            0 => {
                let handle = Handle::new(0, request.caller(), flags, Remote::Closed);
                let flags = handle.flags | flags & self.state().truncating_flag();
                survived(self.open_despite_mode(None, remote, mode, handle.caller, flags).await)?
            }
            // Somebody else has made it, or has written to it.
            _ => Err(errno::IO),
        };
        match opened {
            Ok(opened) => found.extend(opened.body()),
            Err(_) => {
                self.state().nodes.forget_surplus(remote);
                if flags & flag::EXCLUSIVE != 0 {
                    return Err(errno::IO.into());
                }
                return self.perform(request.clone().on(parent)).await;
            }
        }
        Ok(found)
    }
}
