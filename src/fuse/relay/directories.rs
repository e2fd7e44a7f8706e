//! Reading directories.

use super::super::files::HandleId;
use super::super::nodes::{Name, NodeId};
use super::super::wire::{
    Errno, HANDLE, Record, Reply, Request, dirent, entry, errno, opcode, records, transfer,
};
use super::job::{Hold, Job, Step};
use super::state::State;

/// How many names the open directories of a volume can have given, at 16 bytes each.
const MOST_LISTED: usize = 8 << 20;

impl Job {
    pub async fn read_directory(&self, request: &Request) -> Result<(), Errno> {
        let (reply, nodes) = self.attempt(async || self.list(request).await).await?;
        if self.answer(reply) {
            nodes.iter().for_each(|hold| self.state().nodes.grant(hold.node));
        }
        Ok(())
    }

    /// Returns the next names, and the nodes of which the kernel will count a lookup.
    async fn list(&self, request: &Request) -> Step<(Reply, Vec<Hold<'_>>)> {
        let (directory, id) = (request.node(), request.get(HANDLE));
        let addressed = self.address(request).await?;
        let (mut listed, mut nodes) = (Reply::empty(), Vec::new());
        let mut offset = {
            let mut state = self.state();
            let handle = state.files.handles.get_mut(&id);
            let listing = handle.and_then(|handle| handle.listing.as_mut()).ok_or(errno::BADF)?;
            listing.seek(request.get(transfer::OFFSET))
        };
        let has_entries = request.opcode() == opcode::READDIRPLUS;
        let (hidden, mut seen) = (self.state().hidden_prefix(), 0);
        // An empty reply would end the listing, so go on while all names are left out.
        while let Some(from) = offset.take().filter(|_| listed.body().is_empty()) {
            let _turn = if has_entries { self.turn_for_listing(directory).await } else { None };
            let mut reply = self.perform(addressed.clone().with(transfer::OFFSET, from)).await?;
            if reply.body().len() > request.get(transfer::LENGTH) as usize {
                return Err(errno::IO.into());
            }
            for mut record in records(reply.body_mut(), has_entries)? {
                (offset, seen) = (Some(dirent::OFFSET.get(record.dirent)), seen + 1);
                if seen > MOST_LISTED || self.state().files.listed >= MOST_LISTED {
                    return Err(errno::NOMEM.into());
                }
                let is_shown = !record.name().starts_with(hidden.as_bytes())
                    && self.state().give_position(id, &mut record);
                let node = self.state().translate(directory, &mut record, is_shown);
                nodes.extend(node.map(|node| self.own_hold(node)));
                if is_shown {
                    listed.extend(record.entry);
                    listed.extend(record.dirent);
                }
            }
        }
        Ok((listed, nodes))
    }
}

impl State {
    /// Gives a record its position, and returns `false` if it has had one already.
    fn give_position(&mut self, id: HandleId, record: &mut Record<'_>) -> bool {
        let handle = self.files.handles.get_mut(&id);
        let Some(listing) = handle.and_then(|handle| handle.listing.as_mut()) else { return false };
        let before = listing.len();
        let position = listing.advance(record.name(), dirent::OFFSET.get(record.dirent));
        self.files.listed += listing.len() - before;
        position.inspect(|&it| dirent::OFFSET.set(record.dirent, it)).is_some()
    }

    /// Rewrites a record's numbers for the kernel. Returns its node with a hold, if it has an entry.
    fn translate(
        &mut self,
        directory: NodeId,
        record: &mut Record<'_>,
        is_shown: bool,
    ) -> Option<NodeId> {
        let name = Name::new(directory, record.name());
        let (remote, mut admitted) = (entry::NODE.get(record.entry), None);
        let known = match &*name.text {
            b"." => Some(directory),
            b".." => {
                self.nodes.get(directory).and_then(|it| it.names().first()).map(|it| it.parent)
            }
            _ => {
                if remote != 0 {
                    admitted = is_shown.then(|| self.admit(&name, record.entry).ok()).flatten();
                    if admitted.is_none() {
                        self.nodes.forget_surplus(remote);
                    }
                }
                self.nodes.named(&name)
            }
        };
        if admitted.is_none() {
            record.entry.fill(0);
        }
        let ino = dirent::INO.get(record.dirent);
        let known = known.and_then(|node| self.nodes.get(node)).map(|node| node.ino);
        let shown = known
            .filter(|_| ino != dirent::UNKNOWN_INO)
            .unwrap_or_else(|| self.nodes.shown_ino(ino));
        dirent::INO.set(record.dirent, shown);
        admitted
    }
}
