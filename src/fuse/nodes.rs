//! The files that the kernel knows, with the names by which a new utility can find them.
//!
//! A node stays while the kernel counts lookups of it, or something here holds it: a name within
//! it, an open file, or a job. Its number is never used again.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use super::wire::{ROOT, attr, dirent, entry, kind};

pub type NodeId = u64;

/// The most levels of directories. It also ends a walk through names that form a loop.
pub const DEEPEST: usize = 4096;
/// How many names of one file are kept. Any one of them is enough to find it.
const MOST_NAMES: usize = 16;
/// The bits that are clear in an inode number from a counter. go-fuse starts counting at 2⁶³.
const COUNTER_GAP: u64 = 0x3fff_ffff_0000_0000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub parent: NodeId,
    pub text: Rc<[u8]>,
}

impl Name {
    pub fn new(parent: NodeId, text: &[u8]) -> Self {
        Self { parent, text: text.into() }
    }
}

/// What tells one version of a file from another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// The utility's inode number.
    pub ino: u64,
    pub length: u64,
    /// In nanoseconds.
    pub mtime: u64,
}

impl Stamp {
    pub fn of(attributes: &[u8]) -> Self {
        let seconds = attr::MTIME.get(attributes).wrapping_mul(1_000_000_000);
        let mtime = seconds.wrapping_add(attr::MTIME_NANOS.get(attributes).into());
        Self { ino: attr::INO.get(attributes), length: attr::LENGTH.get(attributes), mtime }
    }
}

#[derive(Default)]
pub struct Node {
    names: Box<[Name]>,
    kernel_lookups: u64,
    holds: u32,
    /// The running utility's number for it, or 0.
    remote: u64,
    remote_generation: u32,
    remote_lookups: u64,
    /// The inode number that applications see.
    pub ino: u64,
    pub mode: u32,
    pub stamp: Stamp,
    /// A change has begun since the stamp was taken.
    pub is_stamp_old: bool,
    /// It was changed through the running utility, whose idea of the mtime may not be the store's.
    pub is_own_work: bool,
    /// It has changed in the store during an outage, so the kernel's pages of it are old.
    pub has_changed: bool,
}

impl Node {
    pub fn kind(&self) -> u32 {
        self.mode & kind::MASK
    }

    pub fn names(&self) -> &[Name] {
        &self.names
    }

    pub fn remote(&self) -> Option<u64> {
        (self.remote != 0).then_some(self.remote)
    }

    /// Tells whether a utility's entry is for this node.
    pub fn is(&self, found: &[u8]) -> bool {
        self.remote == entry::NODE.get(found)
            && self.remote_generation == entry::GENERATION.get(found) as u32
            && self.kind() == attr::MODE.get(&found[entry::ATTR]) & kind::MASK
    }
}

pub struct Nodes {
    by_id: HashMap<NodeId, Box<Node>>,
    by_name: BTreeMap<Name, NodeId>,
    by_remote: HashMap<u64, NodeId>,
    last_id: NodeId,
    /// The `last_id` when the last utility ended.
    last_id_at_crash: NodeId,
    /// What the utility has to be told to forget: its number, and a count of lookups.
    pub forgotten: Vec<(u64, u64)>,
    /// The utility's inode numbers are the store's, so each utility gives the same.
    pub has_lasting_inos: bool,
    /// What is added to inode numbers that do not last, to keep them apart from earlier ones.
    ino_offset: u64,
    highest_ino: u64,
}

impl Default for Nodes {
    fn default() -> Self {
        let root = Node { holds: 1, remote: ROOT, mode: kind::DIRECTORY, ..Node::default() };
        Self {
            by_id: HashMap::from([(ROOT, Box::new(root))]),
            by_name: BTreeMap::new(),
            by_remote: HashMap::from([(ROOT, ROOT)]),
            last_id: ROOT,
            last_id_at_crash: 0,
            forgotten: Vec::new(),
            has_lasting_inos: false,
            ino_offset: 0,
            highest_ino: 0,
        }
    }
}

impl Nodes {
    pub fn get(&self, id: NodeId) -> Option<&Node> {
        self.by_id.get(&id).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Option<&mut Node> {
        self.by_id.get_mut(&id).map(Box::as_mut)
    }

    pub fn named(&self, name: &Name) -> Option<NodeId> {
        self.by_name.get(name).copied()
    }

    pub fn has_names_in(&self, directory: NodeId) -> bool {
        let first = self.by_name.range(Name::new(directory, b"")..).next();
        first.is_some_and(|(name, _)| name.parent == directory)
    }

    pub fn is_older_than_utility(&self, id: NodeId) -> bool {
        id <= self.last_id_at_crash
    }

    pub fn with_remote(&self, remote: u64) -> Option<NodeId> {
        self.by_remote.get(&remote).copied()
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    /// Adds a node with these attributes. The caller has a hold on it.
    pub fn add(&mut self, attributes: &[u8]) -> NodeId {
        let (stamp, mode) = (Stamp::of(attributes), attr::MODE.get(attributes));
        let node =
            Node { holds: 1, ino: self.shown_ino(stamp.ino), mode, stamp, ..Node::default() };
        self.last_id += 1;
        self.by_id.insert(self.last_id, Box::new(node));
        self.last_id
    }

    /// Returns the inode number that applications see for one of the running utility's.
    pub fn shown_ino(&mut self, ino: u64) -> u64 {
        // No later utility gives a hash to another file, and hard links have to agree on it.
        let is_hash = ino & COUNTER_GAP != 0;
        if self.has_lasting_inos || is_hash || ino == dirent::UNKNOWN_INO {
            return ino;
        }
        let shown = ino.wrapping_add(self.ino_offset);
        self.highest_ino = self.highest_ino.max(shown);
        shown
    }

    /// Gives a new hard link its source's inode number, if the utility does. The source may have
    /// got that from an earlier utility. Returns the link's number.
    pub fn share_ino(&mut self, source: NodeId, link: NodeId) -> Option<u64> {
        let (theirs, shown) = self.get(source).map(|it| (it.stamp.ino, it.ino))?;
        let link = self.get_mut(link).filter(|it| it.stamp.ino == theirs)?;
        link.ino = shown;
        Some(shown)
    }

    pub fn hold(&mut self, id: NodeId) {
        if let Some(node) = self.by_id.get_mut(&id) {
            node.holds += 1;
        }
    }

    pub fn let_go(&mut self, id: NodeId) {
        let (mut next, mut parents) = (Some(id), Vec::new());
        while let Some(id) = next.take().or_else(|| parents.pop()) {
            let Some(node) = self.by_id.get_mut(&id) else { continue };
            node.holds -= 1;
            if node.holds > 0 || node.kernel_lookups > 0 {
                continue;
            }
            let Some(node) = self.by_id.remove(&id) else { continue };
            for name in &node.names {
                self.by_name.remove(name);
                parents.push(name.parent);
            }
            if node.remote != 0 {
                self.forgotten.push((node.remote, node.remote_lookups));
                if self.with_remote(node.remote) == Some(id) {
                    self.by_remote.remove(&node.remote);
                }
            }
        }
    }

    /// Counts a lookup that the kernel has accepted.
    pub fn grant(&mut self, id: NodeId) {
        if let Some(node) = self.by_id.get_mut(&id) {
            node.kernel_lookups += 1;
        }
    }

    pub fn forget(&mut self, id: NodeId, count: u64) {
        if let Some(node) = self.by_id.get_mut(&id) {
            node.kernel_lookups = node.kernel_lookups.saturating_sub(count);
            node.holds += 1;
            self.let_go(id);
        }
    }

    /// Gives a node one more name, which another may have had.
    pub fn bind(&mut self, name: &Name, id: NodeId) {
        if self.named(name) == Some(id) {
            return;
        }
        self.unbind(name);
        let Some(node) = self.by_id.get(&id) else { return };
        let is_loop =
            node.kind() == kind::DIRECTORY && self.lineage(name.parent).any(|it| it == id);
        let has_directory = self.get(name.parent).is_some_and(|it| it.kind() == kind::DIRECTORY);
        if is_loop || !has_directory || id == ROOT {
            return;
        }
        if node.names.len() >= MOST_NAMES {
            self.unbind(&node.names[0].clone());
        }
        self.hold(name.parent);
        self.by_name.insert(name.clone(), id);
        if let Some(node) = self.by_id.get_mut(&id) {
            node.names = node.names.iter().chain([name]).cloned().collect();
        }
    }

    pub fn unbind(&mut self, name: &Name) {
        if let Some(node) = self.by_name.remove(name).and_then(|id| self.by_id.get_mut(&id)) {
            node.names = node.names.iter().filter(|&other| other != name).cloned().collect();
            self.let_go(name.parent);
        }
    }

    /// Takes away a node's names, other than `kept`.
    pub fn unbind_all(&mut self, id: NodeId, kept: Option<&Name>) {
        let names = self.get(id).map(|node| node.names.clone()).unwrap_or_default();
        names.iter().filter(|&name| Some(name) != kept).for_each(|name| self.unbind(name));
    }

    /// Counts one of the utility's lookups for a node, which has no other number there.
    pub fn connect(&mut self, id: NodeId, found: &[u8]) {
        if let Some(node) = self.by_id.get_mut(&id) {
            node.remote = entry::NODE.get(found);
            node.remote_generation = entry::GENERATION.get(found) as u32;
            node.remote_lookups += 1;
            self.by_remote.insert(node.remote, id);
        }
    }

    /// Lets the utility forget a lookup that made no node. If a node has that number, it waits for
    /// that one's end, as some utilities take any FORGET for the last, and close the file.
    pub fn forget_surplus(&mut self, remote: u64) {
        match self.with_remote(remote).and_then(|id| self.by_id.get_mut(&id)) {
            Some(node) => node.remote_lookups += 1,
            None => self.forgotten.push((remote, 1)),
        }
    }

    /// Drops all that belonged to a utility that has ended.
    pub fn disconnect(&mut self) {
        for (_, node) in self.by_id.iter_mut().filter(|(id, _)| **id != ROOT) {
            (node.remote, node.remote_lookups) = (0, 0);
        }
        self.by_remote = HashMap::from([(ROOT, ROOT)]);
        self.forgotten.clear();
        self.last_id_at_crash = self.last_id;
        self.ino_offset = self.highest_ino;
    }

    pub fn shrink(&mut self) {
        self.by_id.shrink_to_fit();
        self.by_remote.shrink_to_fit();
        self.forgotten.shrink_to_fit();
    }

    /// Returns a node and the directories above it.
    fn lineage(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        let parent = |id: &NodeId| Some(self.get(*id)?.names.first()?.parent);
        std::iter::successors(Some(id), parent).take(DEEPEST)
    }

    /// Returns a node's path within the volume, for a message.
    pub fn path(&self, id: NodeId) -> String {
        let names = self.lineage(id).filter_map(|id| self.get(id)?.names.first());
        let mut parts: Vec<_> = names.map(|name| String::from_utf8_lossy(&name.text)).collect();
        parts.reverse();
        format!("/{}", parts.join("/"))
    }

    pub fn path_of(&self, name: &Name) -> String {
        let parent = self.path(name.parent);
        format!("{}/{}", parent.trim_end_matches('/'), String::from_utf8_lossy(&name.text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(nodes: &mut Nodes, ino: u64) -> NodeId {
        let mut attributes = [0; entry::SIZE];
        attr::INO.set(&mut attributes, ino);
        nodes.add(&attributes)
    }

    #[test]
    fn a_number_from_a_counter_is_not_shown_twice_and_a_hash_stays() {
        for (ino, is_kept) in [(7, false), ((1 << 63) + 7, false), (0x9e37_79b9_7f4a_7c15, true)] {
            let mut nodes = Nodes::default();
            let first = nodes.shown_ino(ino);
            nodes.disconnect();
            assert_eq!(nodes.shown_ino(ino) == first, is_kept, "{ino}");
        }
    }

    #[test]
    fn a_utility_hears_one_forget_for_a_node_however_often_it_was_looked_up() {
        let (mut nodes, mut found) = (Nodes::default(), [0; entry::SIZE]);
        let file = add(&mut nodes, 7);
        entry::NODE.set(&mut found, 40);
        nodes.connect(file, &found);
        [40, 41].into_iter().for_each(|remote| nodes.forget_surplus(remote));
        nodes.let_go(file);
        assert_eq!(nodes.forgotten, [(41, 1), (40, 2)]);
    }

    #[test]
    fn a_file_cannot_keep_itself_by_a_name_within_it() {
        let mut nodes = Nodes::default();
        let file = add(&mut nodes, 7);
        nodes.bind(&Name::new(file, b"a"), file);
        nodes.let_go(file);
        assert_eq!(nodes.len(), 1);
    }

    #[test]
    fn a_hard_link_to_an_older_node_gets_its_number_if_the_utility_agrees() {
        let mut nodes = Nodes::default();
        let source = add(&mut nodes, 7);
        nodes.disconnect();
        let (same, other) = (add(&mut nodes, 7), add(&mut nodes, 8));
        assert_eq!([same, other].map(|link| nodes.share_ino(source, link)), [Some(7), None]);
    }
}
