//! The latest changes to names, by which the relay learns whether a crash has undone any.
//!
//! A utility that buffers data may buffer names too, as fuse2fs does. The relay cannot replay
//! those, as it cannot tell them from another client's changes. It reports them, and fails the next
//! fsync in each directory. A buffer loses its newest part first, so a few names are enough.

use std::collections::{BTreeSet, VecDeque};

use super::super::journal::StoredBy;
use super::super::nodes::{Name, NodeId};
use super::super::wire::errno;
use super::Report;
use super::job::{Job, Step, survived};
use super::state::State;

const MOST_NAMES: usize = 16;

#[derive(Default)]
pub struct Recent {
    /// Each name, and whether it should exist. Each holds its directory.
    names: VecDeque<(Name, bool)>,
    /// The directories in which a change was lost, until an fsync has said so.
    pub spoiled: BTreeSet<NodeId>,
}

impl Recent {
    pub fn has(&self, name: &Name) -> bool {
        self.names.iter().any(|(other, exists)| *exists && other == name)
    }

    pub fn has_names_in(&self, directory: NodeId) -> bool {
        self.names.iter().any(|(name, exists)| *exists && name.parent == directory)
    }
}

impl State {
    pub fn recent_note(&mut self, name: &Name, exists: bool) {
        if self.config.stored_by == StoredBy::WRITE {
            return;
        }
        self.nodes.hold(name.parent);
        self.recent.names.push_back((name.clone(), exists));
        if self.recent.names.len() > MOST_NAMES
            && let Some((oldest, _)) = self.recent.names.pop_front()
        {
            self.nodes.let_go(oldest.parent);
        }
    }

    /// Forgets a name that is about to change again.
    pub fn recent_drop(&mut self, name: &Name) {
        if let Some(index) = self.recent.names.iter().position(|(other, _)| other == name) {
            self.recent.names.remove(index);
            self.nodes.let_go(name.parent);
        }
    }

    /// Tells whether an fsync of `node` has to fail for a lost name. It does so once.
    pub fn take_spoiled(&mut self, node: NodeId) -> bool {
        !self.recent.spoiled.is_empty() && self.recent.spoiled.remove(&node)
    }

    pub fn report_loss(&mut self, text: String) {
        self.reports.push(Report::Lost(text));
    }
}

impl Job {
    /// Checks that a new utility has the latest changes to names.
    pub async fn check_recent_names(&self) -> Step<()> {
        let mut lost = Vec::new();
        let names = self.state().recent.names.clone();
        for (name, should_exist) in names.iter().rev() {
            let is_there = match survived(self.peek(name).await)? {
                Ok(found) => found.is_some(),
                Err(errno::STALE) => false,
                Err(_) => continue,
            };
            if is_there != *should_exist {
                lost.push((name, is_there));
            }
        }
        let mut state = self.state();
        let describe = |&(name, is_there): &(&Name, bool)| {
            format!("{} is {}", state.nodes.path_of(name), if is_there { "back" } else { "gone" })
        };
        let described: Vec<_> = lost.iter().map(describe).collect();
        if !lost.is_empty() {
            let cause = "the store lacks changes that were not synced, as after a power cut";
            state.report_loss(format!("{cause}: {}", described.join(", ")));
        }
        state.recent.spoiled.extend(lost.iter().map(|(name, _)| name.parent));
        names.iter().for_each(|(name, _)| state.recent_drop(name));
        Ok(())
    }
}
