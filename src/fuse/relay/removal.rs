//! Requests that take a name away: UNLINK, RMDIR and RENAME.
//!
//! A new utility can only find a file by a name. So an open file that would lose its last name is
//! given a hidden one, until its last close.

use super::super::files::Hidden;
use super::super::nodes::{Name, NodeId};
use super::super::turns::{Access, Subject};
use super::super::wire::{Errno, Request, errno, kind, opcode, rename};
use super::job::{Hold, Job, Step, Turn, survived};
use super::state::State;

/// The start of a hidden name.
const HIDDEN: &str = ".mountlet-unlinked-";

/// The node that loses a name, and what keeps it from being opened or closed meanwhile.
struct Victim<'a> {
    hold: Hold<'a>,
    /// The hidden files in it, if it is a directory.
    hidden: Vec<NodeId>,
    _turns: Vec<Turn<'a>>,
}

impl Job {
    pub async fn remove(&self, request: &Request, name: &Name) -> Result<(), Errno> {
        let _turn = self.turn(Subject::Name(name.clone()), Access::Exclusive).await?;
        let victim = self.victim(name).await?;
        self.state().recent_drop(name);
        if !self.clear_the_way(victim.as_ref(), name).await? {
            let node = victim.as_ref().map(|victim| victim.hold.node);
            self.attempt(async || self.remove_once(request, name, node).await).await?;
            self.state().nodes.unbind(name);
        }
        self.state().recent_note(name, false);
        Ok(())
    }

    async fn remove_once(&self, request: &Request, name: &Name, node: Option<NodeId>) -> Step<()> {
        let parent = self.connect(name.parent).await?;
        if self.is_in_doubt() && self.peek(name).await?.is_none() {
            return Ok(());
        }
        // Once the name is gone, the utility could not be told which file this is.
        if let Some(node) = node {
            let is_found = survived(self.connect(node).await)?.is_ok();
            let has_changed = self.state().nodes.get(node).is_some_and(|it| it.has_changed);
            if self.is_in_doubt() && (!is_found || has_changed) {
                // Another client may have made a new file of this name.
                return Err(errno::IO.into());
            }
        }
        self.ticket(|ticket| ticket.must_finish = true);
        self.perform(request.clone().on(parent)).await.map(drop)
    }

    /// Serves RENAME and RENAME2, whose arguments have this size.
    pub async fn rename(&self, request: &Request, size: usize) -> Result<(), Errno> {
        let new_parent = self.hold(request.get(rename::NEW_PARENT));
        let mut texts = request.names(size);
        let [from, to] = [request.node(), new_parent.node]
            .map(|parent| Name::new(parent, texts.next().unwrap_or_default()));
        if from == to {
            return Ok(());
        }
        let _first = self.turn(Subject::Name((&from).min(&to).clone()), Access::Exclusive).await?;
        let _second = self.turn(Subject::Name((&from).max(&to).clone()), Access::Exclusive).await?;
        self.state().recent_drop(&from);
        self.state().recent_drop(&to);
        let flags = if size == rename::SIZE { request.get(rename::FLAGS) } else { 0 };
        if flags & rename::EXCHANGE != 0 {
            return self.exchange_names(request, &from, &to).await;
        }
        let victim = self.victim(&to).await?;
        // With RENAME_NOREPLACE, the utility has to see the name that is in the way.
        let is_hidden = flags == 0 && self.clear_the_way(victim.as_ref(), &to).await?;
        let moved = self.move_name(request, &from, &to).await;
        if moved.is_ok() {
            self.state().recent_note(&from, false);
            self.state().recent_note(&to, true);
        } else if let Some(victim) = victim.as_ref().filter(|_| is_hidden) {
            self.unhide(victim.hold.node, &to).await;
        }
        moved
    }

    async fn victim(&self, name: &Name) -> Result<Option<Victim<'_>>, Errno> {
        let Some(node) = self.state().nodes.named(name) else { return Ok(None) };
        let hold = self.hold(node);
        let hidden = self.state().hidden_in(node);
        let mut nodes = [&[node], &hidden[..]].concat();
        nodes.sort_unstable();
        let mut turns = Vec::new();
        for node in nodes {
            turns.push(self.turn(Subject::Openness(node), Access::Exclusive).await?);
        }
        Ok(Some(Victim { hold, hidden, _turns: turns }))
    }

    /// Keeps what is open from going with `name`. Returns whether that has taken the name away.
    async fn clear_the_way(&self, victim: Option<&Victim<'_>>, name: &Name) -> Result<bool, Errno> {
        let Some(Victim { hold, hidden, .. }) = victim else { return Ok(false) };
        for &file in hidden {
            let old = self.state().files.by_node.get(&file).and_then(|it| it.hidden.clone());
            if let Some(old) = old {
                self.hide(file, &old.name, name.parent).await.map_err(|_| errno::NOTEMPTY)?;
            }
        }
        let needs_name = {
            let state = self.state();
            state.files.by_node.contains_key(&hold.node)
                && state
                    .nodes
                    .get(hold.node)
                    .is_some_and(|it| it.kind() == kind::REGULAR && it.names().len() == 1)
        };
        // If the utility cannot rename, the file goes on until the next crash, and fails then.
        Ok(needs_name && self.hide(hold.node, name, name.parent).await.is_ok())
    }

    async fn hide(&self, node: NodeId, from: &Name, parent: NodeId) -> Result<(), Errno> {
        let text = format!("{}{node}", self.state().hidden_prefix());
        let hidden = Hidden { name: Name::new(parent, text.as_bytes()), caller: self.caller.get() };
        self.move_name(&self.rename_request(from, &hidden.name), from, &hidden.name).await?;
        self.state().set_hidden(node, Some(hidden));
        Ok(())
    }

    async fn unhide(&self, node: NodeId, to: &Name) {
        let hidden = self.state().files.by_node.get(&node).and_then(|it| it.hidden.clone());
        let Some(Hidden { name, .. }) = hidden else { return };
        let is_back = self.move_name(&self.rename_request(&name, to), &name, to).await.is_ok();
        let mut state = self.state();
        // Even under the hidden name it must stay, as nobody has removed it.
        state.set_hidden(node, None);
        if !is_back {
            let [old, new] = [to, &name].map(|name| state.nodes.path_of(name));
            state.report_loss(format!("{old} is now {new}, as a rename over it failed half way"));
        }
    }

    /// Removes a hidden name, whose file has been closed.
    pub async fn remove_hidden(&self, Hidden { name, caller }: &Hidden) {
        let work = async || {
            let parent = self.connect(name.parent).await?;
            self.call(Request::new(opcode::UNLINK, parent, 0).with_name(&name.text).by(*caller))
                .await
        };
        // If this fails, the file stays in the store under a name that says what it is.
        let _ = self.attempt(work).await;
        let mut state = self.state();
        state.nodes.unbind(name);
        state.nodes.let_go(name.parent);
    }

    fn rename_request(&self, from: &Name, to: &Name) -> Request {
        let request = Request::new(opcode::RENAME, from.parent, rename::OLD_SIZE);
        request.with_name(&from.text).with_name(&to.text).by(self.caller.get())
    }

    /// Connects what a rename touches, and returns its request with the utility's numbers.
    async fn address_rename(&self, request: &Request, names: [&Name; 2]) -> Step<Request> {
        let from = self.connect(names[0].parent).await?;
        let to = self.connect(names[1].parent).await?;
        for name in names {
            let known = self.state().nodes.named(name);
            if let Some(node) = known {
                // What is not there any more is for the utility to report.
                let _ = survived(self.connect(node).await)?;
            }
        }
        Ok(request.clone().on(from).with(rename::NEW_PARENT, to))
    }

    /// Renames. Meanwhile the node has both names, so a new utility finds it under either.
    async fn move_name(&self, request: &Request, from: &Name, to: &Name) -> Result<(), Errno> {
        let [source, target] = [from, to].map(|name| {
            let known = self.state().nodes.named(name);
            known.map(|node| self.hold(node))
        });
        // A rename over a directory that is in use will mostly fail, so that one keeps its name.
        let is_contested =
            target.as_ref().is_some_and(|it| self.state().is_busy_directory(it.node));
        let mut has_begun = false;
        let work = async || {
            let is_in_doubt = self.is_in_doubt();
            let addressed = self.address_rename(request, [from, to]).await?;
            if is_in_doubt && self.peek(from).await?.is_none() {
                let is_there = self.peek(to).await?.is_some();
                let is_named = |it: &Hold<'_>| self.state().nodes.named(to) == Some(it.node);
                let is_same = is_contested || source.as_ref().is_none_or(is_named);
                return if is_there && is_same { Ok(()) } else { Err(errno::IO.into()) };
            }
            has_begun = true;
            self.ticket(|ticket| ticket.must_finish = true);
            if !is_contested {
                self.state().rebind(to, source.as_ref());
            }
            let step = survived(self.perform(addressed).await);
            if step.is_err() && !self.is_in_doubt() {
                // It was never read, so what a new utility finds under `to` is still the target.
                self.state().rebind(to, target.as_ref());
            }
            // A rename that is not atomic may have been half done.
            let result = step?;
            Ok(result.map(drop).map_err(|errno| if is_in_doubt { errno::IO } else { errno })?)
        };
        let result = self.attempt(work).await;
        let mut state = self.state();
        if result.is_ok() {
            if is_contested {
                state.rebind(to, source.as_ref());
            }
            state.nodes.unbind(from);
        } else if has_begun {
            state.rebind(to, target.as_ref());
        }
        drop(state);
        result
    }

    /// Swaps two names. After a crash nobody can tell whether that was done, so both lose theirs.
    async fn exchange_names(&self, request: &Request, from: &Name, to: &Name) -> Result<(), Errno> {
        let [first, second] = [from, to].map(|name| {
            let known = self.state().nodes.named(name);
            known.map(|node| self.hold(node))
        });
        let name_them = |at_from: Option<&Hold<'_>>, at_to: Option<&Hold<'_>>| {
            self.state().rebind(from, at_from);
            self.state().rebind(to, at_to);
        };
        let work = async || {
            if self.is_in_doubt() {
                return Err(errno::IO.into());
            }
            let addressed = self.address_rename(request, [from, to]).await?;
            name_them(None, None);
            let step = self.perform(addressed).await;
            match step {
                Ok(_) => name_them(second.as_ref(), first.as_ref()),
                Err(_) if self.is_in_doubt() => {}
                Err(_) => name_them(first.as_ref(), second.as_ref()),
            }
            step.map(drop)
        };
        self.attempt(work).await
    }
}

impl State {
    fn rebind(&mut self, name: &Name, node: Option<&Hold<'_>>) {
        let is_failed = |node| self.files.by_node.get(node).is_some_and(|it| it.failure.is_some());
        match node.filter(|hold| !is_failed(&hold.node)) {
            Some(hold) => self.nodes.bind(name, hold.node),
            None => self.nodes.unbind(name),
        }
    }

    fn is_busy_directory(&self, node: NodeId) -> bool {
        self.nodes.get(node).is_some_and(|it| it.kind() == kind::DIRECTORY)
            && (self.nodes.has_names_in(node)
                || self.recent.has_names_in(node)
                || self.files.by_node.contains_key(&node))
    }

    /// Returns how the names start that this relay has given to unlinked files.
    pub fn hidden_prefix(&self) -> String {
        format!("{HIDDEN}{:016x}-", self.config.token)
    }

    fn hidden_in(&self, directory: NodeId) -> Vec<NodeId> {
        if self.nodes.get(directory).is_none_or(|node| node.kind() != kind::DIRECTORY) {
            return Vec::new();
        }
        let is_inside = |hidden: &Hidden| hidden.name.parent == directory;
        let files =
            self.files.by_node.iter().filter(|(_, it)| it.hidden.as_ref().is_some_and(is_inside));
        files.map(|(&node, _)| node).collect()
    }

    /// Notes a file's hidden name, which holds its directory even if the file fails.
    fn set_hidden(&mut self, node: NodeId, hidden: Option<Hidden>) {
        let Some(file) = self.files.by_node.get_mut(&node) else { return };
        hidden.iter().for_each(|new| self.nodes.hold(new.name.parent));
        if let Some(old) = std::mem::replace(&mut file.hidden, hidden) {
            self.nodes.let_go(old.name.parent);
        }
    }
}
