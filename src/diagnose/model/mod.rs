//! The kernel's shared-subtree rules, with no I/O.
//!
//! Every folder exists and none is a symlink; paths are absolute and clean. Nothing recurses, as a
//! stack of mounts can be 100,000 deep. `tests/e2e/model.rs` holds the model against the kernel.

mod calls;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::ops::Index;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(usize);

/// The number of a namespace. They count from 0, in the order of their making.
pub type Namespace = usize;
pub type Group = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sharing {
    /// The peer group that the mount sends to and receives from.
    pub shared: Option<Group>,
    /// The peer group that it only receives from.
    pub master: Option<Group>,
    pub unbindable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Shared,
    Slave,
    Private,
    Unbindable,
}

/// A mount in the model. `F` is whatever the caller wants to know of a file system. Copies of a
/// mount carry it along.
#[derive(Clone, Debug)]
pub struct Mount<F> {
    pub fs: F,
    /// The folder of the file system that this mount shows.
    pub root: PathBuf,
    pub point: PathBuf,
    pub sharing: Sharing,
}

impl<F> Mount<F> {
    /// Where in the file system `path` is, if it lies on this mount.
    pub fn folder_at(&self, path: &Path) -> Option<PathBuf> {
        rebase(path, &self.point, &self.root)
    }

    /// Where this mount shows `folder` of its file system, if it does.
    pub fn path_of(&self, folder: &Path) -> Option<PathBuf> {
        rebase(folder, &self.root, &self.point)
    }
}

/// `path`, moved from below `old` to below `new`.
pub fn rebase(path: &Path, old: &Path, new: &Path) -> Option<PathBuf> {
    let rest = rest_of(path, old)?;
    Some(if rest.is_empty() { new.to_owned() } else { new.join(OsStr::from_bytes(rest)) })
}

/// `Path::starts_with` for clean paths, and several times as fast.
pub fn lies_in(path: &Path, folder: &Path) -> bool {
    rest_of(path, folder).is_some()
}

fn rest_of<'a>(path: &'a Path, folder: &Path) -> Option<&'a [u8]> {
    let folder = folder.as_os_str().as_bytes();
    match path.as_os_str().as_bytes().strip_prefix(folder)? {
        [b'/', rest @ ..] => Some(rest),
        rest => (rest.is_empty() || folder == b"/").then_some(rest),
    }
}

/// Returns a mount point's sort key. Keys sort as paths do, each folder just before what lies in
/// it, but by comparing bytes.
fn key(point: &Path) -> Box<[u8]> {
    point.as_os_str().as_bytes().iter().map(|&byte| if byte == b'/' { 0 } else { byte }).collect()
}

struct Node<F> {
    mount: Mount<F>,
    namespace: Namespace,
    parent: Option<Id>,
    /// The child mounts, by the `key` of their mount point. One at this mount's own point is
    /// stacked on it.
    children: BTreeMap<Box<[u8]>, Id>,
}

/// A mount that an event reaches.
struct Receiver {
    id: Id,
    /// The group that passed the event to this mount or its group. `None` for the sender's peers.
    through: Option<Group>,
}

pub struct Model<F> {
    nodes: Vec<Node<F>>,
    roots: Vec<Id>,
    peers: HashMap<Group, BTreeSet<Id>>,
    slaves: HashMap<Group, BTreeSet<Id>>,
    last_group: Group,
}

impl<F> Index<Id> for Model<F> {
    type Output = Mount<F>;

    fn index(&self, id: Id) -> &Mount<F> {
        &self.nodes[id.0].mount
    }
}

impl<F> Default for Model<F> {
    fn default() -> Self {
        let (peers, slaves) = Default::default();
        Self { nodes: Vec::new(), roots: Vec::new(), peers, slaves, last_group: 0 }
    }
}

impl<F> Model<F> {
    /// Records a mount as it is, with no propagation. Without a parent, it starts a namespace.
    pub fn insert(&mut self, parent: Option<Id>, mut mount: Mount<F>) -> Id {
        let id = Id(self.nodes.len());
        let namespace = parent.map_or(self.roots.len(), |parent| self.namespace(parent));
        let sharing = std::mem::take(&mut mount.sharing);
        self.nodes.push(Node { mount, namespace, parent: None, children: BTreeMap::new() });
        match parent {
            Some(parent) => self.link(id, parent),
            None => self.roots.push(id),
        }
        self.set_sharing(id, sharing);
        id
    }

    pub fn namespace(&self, id: Id) -> Namespace {
        self.nodes[id.0].namespace
    }

    pub fn root(&self, namespace: Namespace) -> Id {
        self.roots[namespace]
    }

    pub fn parent(&self, id: Id) -> Option<Id> {
        self.nodes[id.0].parent
    }

    pub fn children(&self, id: Id) -> impl DoubleEndedIterator<Item = Id> {
        self.nodes[id.0].children.values().copied()
    }

    /// The mount that is stacked on `id`.
    pub fn cover(&self, id: Id) -> Option<Id> {
        let point = self[id].point.as_os_str();
        self.children(id).next().filter(|&first| self[first].point.as_os_str() == point)
    }

    pub fn peers(&self, group: Group) -> impl Iterator<Item = Id> {
        self.peers.get(&group).into_iter().flatten().copied()
    }

    /// `top` and all below it, each after its parent.
    pub fn subtree(&self, top: Id) -> Vec<Id> {
        let (mut found, mut pending) = (Vec::new(), vec![top]);
        while let Some(id) = pending.pop() {
            found.push(id);
            pending.extend(self.children(id).rev());
        }
        found
    }

    /// The mount that `path` lies on.
    pub fn lookup(&self, namespace: Namespace, path: &Path) -> Id {
        let (mut id, mut walked) = (self.root(namespace), PathBuf::from("/"));
        for name in path.iter().skip(1) {
            walked.push(name);
            while let Some(child) = self.child_at(id, &walked) {
                id = child;
            }
        }
        id
    }

    /// The mounts that no other covers, which are those that `lookup` can return.
    pub fn visible(&self) -> HashSet<Id> {
        let (mut visible, mut pending) = (HashSet::new(), self.roots.clone());
        while let Some(id) = pending.pop() {
            // A process keeps its root, whatever is mounted on it later.
            let cover = self.cover(id);
            if cover.is_some() && self.parent(id).is_some() {
                pending.extend(cover);
                continue;
            }
            visible.insert(id);
            let mut last: Option<&Path> = None;
            for child in self.children(id).filter(|&child| Some(child) != cover) {
                if !last.is_some_and(|last| lies_in(&self[child].point, last)) {
                    last = Some(&self[child].point);
                    pending.push(child);
                }
            }
        }
        visible
    }

    pub fn child_at(&self, id: Id, point: &Path) -> Option<Id> {
        self.nodes[id.0].children.get(&key(point)).copied()
    }

    /// Every other mount that hears of events on `sender`. A master comes before its slaves.
    fn receivers(&self, sender: Id) -> Vec<Receiver> {
        let Some(first) = self[sender].sharing.shared else { return Vec::new() };
        let (mut found, mut seen) = (Vec::new(), HashSet::from([first]));
        let mut pending = vec![(first, None)];
        while let Some((group, through)) = pending.pop() {
            let peers = self.peers(group).filter(|&id| id != sender);
            found.extend(peers.map(|id| Receiver { id, through }));
            for &id in self.slaves.get(&group).into_iter().flatten() {
                match self[id].sharing.shared {
                    Some(next) if seen.insert(next) => pending.push((next, Some(group))),
                    Some(_) => {}
                    None => found.push(Receiver { id, through: Some(group) }),
                }
            }
        }
        found
    }

    fn link(&mut self, id: Id, parent: Id) {
        let point = key(&self[id].point);
        self.nodes[id.0].parent = Some(parent);
        self.nodes[parent.0].children.insert(point, id);
    }

    fn set_sharing(&mut self, id: Id, new: Sharing) {
        let old = std::mem::replace(&mut self.nodes[id.0].mount.sharing, new);
        for (members, old, new) in
            [(&mut self.peers, old.shared, new.shared), (&mut self.slaves, old.master, new.master)]
        {
            if let Some(group) = old {
                members.entry(group).or_default().remove(&id);
            }
            if let Some(group) = new {
                members.entry(group).or_default().insert(id);
                self.last_group = self.last_group.max(group);
            }
        }
    }

    fn new_group(&mut self) -> Group {
        self.last_group += 1;
        self.last_group
    }
}
