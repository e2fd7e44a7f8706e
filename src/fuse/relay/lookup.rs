//! Finding nodes by name: for the kernel, and again in a new utility.

use super::super::journal::Journal;
use super::super::nodes::{DEEPEST, Name, NodeId, Stamp};
use super::super::turns::{Access, Subject};
use super::super::wire::{Caller, Errno, ROOT, Reply, Request, attr, entry, errno, kind, opcode};
use super::job::{Hold, Job, Step, Turn, survived};
use super::state::State;

/// How far a utility's mtime of a file that it wrote may be from the store's, in nanoseconds.
const CLOCK_SLACK: u64 = 2_000_000_000;

impl Job {
    pub async fn lookup(&self, name: &Name) -> Result<(), Errno> {
        let found = async {
            let _turn = self.turn(Subject::Name(name.clone()), Access::Shared).await?;
            let mut reply = self.attempt(async || self.look_up_for_kernel(name).await).await?;
            if reply.get(entry::NODE) == 0 {
                // The utility lets the kernel remember that there is no such name.
                self.state().nodes.unbind(name);
                self.answer(reply);
            } else {
                let node = self.admit(name, reply.body_mut())?;
                self.answer_with_entry(reply, &node);
            }
            Ok(())
        };
        match found.await {
            Err(errno::NOTCONN) if self.state().is_overdue => self.answer_from_memory(name),
            result => result,
        }
    }

    async fn look_up_for_kernel(&self, name: &Name) -> Step<Reply> {
        let parent = self.connect(name.parent).await?;
        let request = Request::new(opcode::LOOKUP, parent, 0).with_name(&name.text);
        let _turns = self.turns_for_lookup(name).await;
        let result = survived(self.perform(request.by(self.caller.get())).await)?;
        if matches!(result, Err(errno::NOENT)) {
            self.state().nodes.unbind(name);
        }
        Ok(result?)
    }

    /// Keeps a new utility from getting two first lookups of a known name at once. It may then make
    /// two nodes of one file, as gocryptfs does, and the one in use would lose its name.
    async fn turns_for_lookup(&self, name: &Name) -> Option<[Turn<'_>; 2]> {
        let is_first = {
            let nodes = &self.state().nodes;
            nodes.get(nodes.named(name)?)?.remote().is_none()
        };
        if !is_first {
            return None;
        }
        Some([
            self.turn_for_call(Subject::FirstLookups(name.parent), Access::Shared).await,
            self.turn_for_call(Subject::FirstLookup(name.clone()), Access::Exclusive).await,
        ])
    }

    /// As [`Job::turns_for_lookup`], for a listing that looks up all the names that it gives.
    pub async fn turn_for_listing(&self, directory: NodeId) -> Option<Turn<'_>> {
        if !self.state().nodes.is_older_than_utility(directory) {
            return None;
        }
        Some(self.turn_for_call(Subject::FirstLookups(directory), Access::Exclusive).await)
    }

    /// Confirms a known name while there is no utility, with attributes that expire at once. On an
    /// error, the kernel would drop the name, and all mounts below it.
    fn answer_from_memory(&self, name: &Name) -> Result<(), Errno> {
        let mut reply = Reply::zeroes(entry::SIZE);
        let id = {
            let state = self.state();
            let id = state.nodes.named(name).ok_or(errno::NOTCONN)?;
            let node = state.nodes.get(id).ok_or(errno::NOTCONN)?;
            // The kernel would cut an open file's pages to a length that may be old.
            let is_closed_file =
                node.kind() == kind::REGULAR && !state.files.by_node.contains_key(&id);
            if node.kind() != kind::DIRECTORY && !is_closed_file {
                return Err(errno::NOTCONN);
            }
            let attributes = &mut reply.body_mut()[entry::ATTR];
            attr::INO.set(attributes, node.ino);
            attr::MODE.set(attributes, node.mode);
            attr::LENGTH.set(attributes, node.stamp.length);
            attr::LINKS.set(attributes, 1);
            id
        };
        self.answer_with_entry(reply.with(entry::NODE, id), &self.hold(id));
        Ok(())
    }

    pub fn admit(&self, name: &Name, found: &mut [u8]) -> Result<Hold<'_>, Errno> {
        let node = self.state().admit(name, found)?;
        Ok(self.own_hold(node))
    }

    /// Answers with an entry that has been admitted. Returns whether the kernel took it.
    pub fn answer_with_entry(&self, reply: Reply, node: &Hold<'_>) -> bool {
        let is_taken = self.answer(reply);
        if is_taken {
            self.state().nodes.grant(node.node);
        }
        is_taken
    }

    /// Looks a name up for the relay's own use. An entry counts as one of the utility's lookups.
    pub async fn find(&self, parent: u64, name: &Name) -> Step<Option<Reply>> {
        let request = Request::new(opcode::LOOKUP, parent, 0).with_name(&name.text);
        let _turns = self.turns_for_lookup(name).await;
        let mut result = survived(self.call(request.clone().by(self.caller.get())).await)?;
        if matches!(result, Err(errno::ACCES)) && self.caller.get().uid != 0 {
            // An open file stays usable when the way to it is closed.
            result = survived(self.call(request.by(Caller::default())).await)?;
        }
        match result {
            Ok(reply) => Ok(Some(reply).filter(|reply| reply.get(entry::NODE) != 0)),
            Err(errno::NOENT) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Returns the entry that a name has now, and lets the utility forget it.
    pub async fn peek(&self, name: &Name) -> Step<Option<Reply>> {
        let parent = self.connect(name.parent).await?;
        let found = self.find(parent, name).await?;
        if let Some(found) = &found {
            self.state().nodes.forget_surplus(found.get(entry::NODE));
        }
        Ok(found)
    }

    /// Returns the running utility's number for a node, for which this may have to look up its
    /// path. Fails with ESTALE if none of its names leads to it any more.
    pub async fn connect(&self, node: NodeId) -> Step<u64> {
        self.check_epoch()?;
        let known = self.state().nodes.get(node).and_then(|node| node.remote());
        match known {
            Some(remote) => Ok(remote),
            None => Box::pin(self.walk_to(node)).await,
        }
    }

    async fn walk_to(&self, target: NodeId) -> Step<u64> {
        let remote = |id| self.state().nodes.get(id).and_then(|node| node.remote());
        // The way up to a node that the utility knows, with the names that have been tried.
        let mut way: Vec<(Hold<'_>, Vec<Name>)> = vec![(self.hold(target), Vec::new())];
        let mut lost = Vec::new();
        while let Some((hold, tried)) = way.last_mut() {
            let node = hold.node;
            let untried = |name: &&Name| !tried.contains(name) && !lost.contains(&name.parent);
            let next = self
                .state()
                .nodes
                .get(node)
                .and_then(|it| it.names().iter().find(untried).cloned());
            let Some(name) = next.filter(|_| remote(node).is_none()) else {
                lost.extend(remote(node).is_none().then_some(node));
                way.pop();
                continue;
            };
            if let Some(parent) = remote(name.parent) {
                tried.push(name.clone());
                let _parent = self.hold(name.parent);
                if let Some(found) = self.find(parent, &name).await? {
                    let mut state = self.state();
                    if state.nodes.named(&name) != Some(node)
                        || !state.recognise(&name, node, found.body())
                    {
                        state.nodes.forget_surplus(found.get(entry::NODE));
                    }
                }
            } else if way.len() < DEEPEST {
                way.push((self.hold(name.parent), Vec::new()));
            } else {
                break;
            }
        }
        Ok(remote(target).ok_or(errno::STALE)?)
    }
}

impl State {
    /// Takes an entry that the utility gave for `name`, and rewrites it for the kernel. Returns its
    /// node, on which the caller has a hold.
    pub fn admit(&mut self, name: &Name, found: &mut [u8]) -> Result<NodeId, Errno> {
        let remote = entry::NODE.get(found);
        if remote <= ROOT {
            return Err(errno::IO);
        }
        let mut node = self.nodes.named(name).filter(|&it| self.recognise(name, it, found));
        if node.is_none() {
            // A hard link, or a file that another client has moved.
            let is_failed =
                |id: &NodeId| self.files.by_node.get(id).is_some_and(|it| it.failure.is_some());
            let is_same = |id: &NodeId| self.nodes.get(*id).is_some_and(|it| it.is(found));
            node = self.nodes.with_remote(remote).filter(|id| is_same(id) && !is_failed(id));
            node.inspect(|&node| self.nodes.connect(node, found));
        }
        let node = node.inspect(|&node| self.nodes.hold(node)).unwrap_or_else(|| {
            let node = self.nodes.add(&found[entry::ATTR]);
            self.nodes.connect(node, found);
            if let Some(new) = self.nodes.get_mut(node) {
                // A utility may have the kernel forget a file at once, as rclone does at a rename.
                new.is_own_work = self.recent.has(name);
            }
            node
        });
        if self.nodes.named(name) != Some(node) {
            if self.nodes.get(node).is_some_and(|it| it.kind() == kind::DIRECTORY) {
                self.nodes.unbind_all(node, None);
            }
            self.nodes.bind(name, node);
        }
        entry::NODE.set(found, node);
        entry::GENERATION.set(found, 0);
        self.observe(node, &mut found[entry::ATTR]);
        Ok(node)
    }

    /// Counts the utility's entry for one of a node's names as a lookup of that node, if it is the
    /// same file. If not, the node loses the name.
    pub fn recognise(&mut self, name: &Name, id: NodeId, found: &[u8]) -> bool {
        let Some(node) = self.nodes.get(id) else { return false };
        let attributes = &found[entry::ATTR];
        let is_same = match node.remote() {
            Some(_) => node.is(found),
            None if entry::NODE.get(found) <= ROOT => false,
            None => {
                node.kind() == attr::MODE.get(attributes) & kind::MASK
                    && self.is_same_version(id, Stamp::of(attributes))
            }
        };
        if is_same {
            self.nodes.connect(id, found);
        } else if node_is_left_nameless(self, id) {
            self.fail(id, errno::STALE, "it was changed in the store while no utility ran");
        }
        if !is_same {
            self.nodes.unbind(name);
        }
        is_same
    }

    /// Tells whether a node that a new utility has found may go on. A file that is not open always
    /// may, as nobody has read a part of it.
    fn is_same_version(&mut self, id: NodeId, now: Stamp) -> bool {
        let has_lasting_inos = self.nodes.has_lasting_inos;
        let Some(node) = self.nodes.get_mut(id) else { return false };
        let slack = if node.is_own_work { CLOCK_SLACK } else { 0 };
        let is_touched = !node.is_stamp_old && node.stamp.mtime.abs_diff(now.mtime) > slack;
        let is_replaced = has_lasting_inos && node.stamp.ino != now.ino;
        let Some(file) = self.files.by_node.get(&id).filter(|_| node.kind() == kind::REGULAR)
        else {
            let is_resized = !node.is_stamp_old && node.stamp.length != now.length;
            node.has_changed |=
                node.kind() == kind::REGULAR && (is_touched || is_replaced || is_resized);
            (node.stamp, node.is_stamp_old, node.is_own_work) = (now, false, false);
            return true;
        };
        // A replay of the whole file leaves nothing of any other version.
        if file.journal().is_whole_file() {
            node.stamp.ino = now.ino;
            return true;
        }
        !is_replaced
            && file.stored_lengths.contains(&now.length)
            && (file.is_written || !is_touched)
    }

    /// Notes the attributes that the utility has given for a node, and rewrites them for the kernel.
    pub fn observe(&mut self, id: NodeId, attributes: &mut [u8]) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        let (mut stamp, file) = (Stamp::of(attributes), self.files.by_node.get_mut(&id));
        attr::INO.set(attributes, node.ino);
        if attr::MODE.get(attributes) & kind::MASK != node.kind() {
            return;
        }
        node.mode = attr::MODE.get(attributes);
        if file.is_some() {
            // The path may lead to a new file, while the handles still have the old one.
            stamp.ino = node.stamp.ino;
        }
        (node.stamp, node.is_stamp_old) = (stamp, false);
        let Some(file) = file else { return };
        if file.hidden.is_some() {
            attr::LINKS.set(attributes, attr::LINKS.get(attributes).saturating_sub(1));
        }
        if !file.is_written {
            return file.set_length(stamp.length);
        }
        let has_grown = stamp.length > *file.stored_lengths.end();
        // The reply may be older than a write, so it can only widen what is possible.
        file.allow_length(stamp.length);
        if has_grown && file.has_appends {
            // Another client appends too, so the offsets in the journal are not where the data went.
            self.files.edit_journal(id, Journal::overflow);
        }
    }
}

/// Tells whether a node that the running utility does not know is about to lose its last name.
fn node_is_left_nameless(state: &State, id: NodeId) -> bool {
    state.nodes.get(id).is_some_and(|node| node.remote().is_none() && node.names().len() == 1)
}
