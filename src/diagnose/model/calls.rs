//! What each system call does to the mount tables.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::{Change, Group, Id, Model, Mount, Namespace, Receiver, Sharing, key, rebase};

/// Mounts that are not attached yet, each after its parent, whose position it names.
type Tree<F> = Vec<(usize, Mount<F>)>;

impl<F: Clone> Model<F> {
    /// Mounts a new file system. Returns the mount, and then its copies.
    pub fn mount(&mut self, namespace: Namespace, fs: F, point: &Path) -> Vec<Id> {
        let (root, sharing) = ("/".into(), Sharing::default());
        self.attach(namespace, vec![(0, Mount { fs, root, point: point.into(), sharing })], point)
    }

    /// Models `mount --bind` or `--rbind`. Returns `None` if the source is unbindable.
    pub fn bind(
        &mut self,
        namespace: Namespace,
        source: &Path,
        point: &Path,
        recursive: bool,
    ) -> Option<Id> {
        let top = self.lookup(namespace, source);
        if self[top].sharing.unbindable {
            return None;
        }
        let mut tree = self.copy_tree(top, |mount| {
            recursive && mount.point.starts_with(source) && !mount.sharing.unbindable
        });
        tree[0].1.root = self[top].folder_at(source)?;
        tree[0].1.point = source.into();
        self.attach(namespace, tree, point).first().copied()
    }

    /// Models `mount --make-shared` and the like.
    pub fn change(&mut self, top: Id, change: Change, recursive: bool) {
        for id in if recursive { self.subtree(top) } else { vec![top] } {
            let old = self[id].sharing;
            let new = if change == Change::Shared {
                let shared = Some(old.shared.unwrap_or_else(|| self.new_group()));
                Sharing { shared, master: old.master, unbindable: false }
            } else {
                let master = self.leave_group(id);
                match change {
                    Change::Slave => Sharing { shared: None, master, ..old },
                    _ => Sharing { unbindable: change == Change::Unbindable, ..Sharing::default() },
                }
            };
            self.set_sharing(id, new);
        }
    }

    /// Models `umount --lazy`. Returns every mount that went.
    pub fn unmount(&mut self, top: Id) -> HashSet<Id> {
        let mut gone: HashSet<Id> = self.subtree(top).into_iter().collect();
        let copies = gone.iter().flat_map(|&id| self.copies_of(id));
        let copies: HashSet<Id> = copies.filter(|id| !gone.contains(id)).collect();
        gone.extend(&copies);
        for id in self.held_by_others(&copies, &gone) {
            gone.remove(&id);
        }
        for &id in &gone {
            let Some(parent) = self.parent(id).filter(|id| !gone.contains(id)) else { continue };
            let point = key(&self[id].point);
            self.nodes[parent.0].children.remove(&point);
            // What was stacked on a copy slides down.
            let mut stack = std::iter::successors(Some(id), |&id| self.cover(id));
            if let Some(survivor) = stack.find(|id| !gone.contains(id)) {
                self.link(survivor, parent);
            }
        }
        gone.iter().for_each(|&id| self.change(id, Change::Private, false));
        gone
    }

    /// Models `unshare --mount --propagation unchanged`.
    pub fn unshare(&mut self, namespace: Namespace) -> Namespace {
        let tree = self.copy_tree(self.root(namespace), |_| true);
        self.plant(None, tree);
        self.roots.len() - 1
    }

    /// Models the exit of a namespace's last process. Its mounts go, and no other namespace hears
    /// of it.
    pub fn exit(&mut self, namespace: Namespace) {
        let root = self.root(namespace);
        self.change(root, Change::Private, true);
        self.nodes[root.0].children.clear();
    }

    fn copy_tree(&self, top: Id, wanted: impl Fn(&Mount<F>) -> bool) -> Tree<F> {
        let (mut tree, mut pending) = (Vec::new(), vec![(0, top)]);
        while let Some((parent, id)) = pending.pop() {
            let children = self.children(id).filter(|&child| wanted(&self[child]));
            pending.extend(children.map(|child| (tree.len(), child)));
            tree.push((parent, self[id].clone()));
        }
        tree
    }

    fn attach(&mut self, namespace: Namespace, mut tree: Tree<F>, point: &Path) -> Vec<Id> {
        let parent = self.lookup(namespace, point);
        let (receivers, folder) = (self.receivers(parent), self[parent].folder_at(point));
        let (Some(group), Some(folder)) = (self[parent].sharing.shared, folder) else {
            return vec![self.plant(Some(parent), moved(&tree, point))];
        };
        for (_, mount) in &mut tree {
            mount.sharing.shared = Some(mount.sharing.shared.unwrap_or_else(|| self.new_group()));
        }
        let mut made = vec![self.plant(Some(parent), moved(&tree, point))];
        // The copies are related to each other as their parents are.
        let mut by_group = HashMap::from([(group, tree)]);
        let mut masters = HashMap::new();
        for Receiver { id, through } in receivers {
            let shared = self[id].sharing.shared;
            masters.extend(shared.zip(through));
            let Some(point) = self[id].path_of(&folder) else { continue };
            let copy = if let Some(peer) = shared.and_then(|group| by_group.get(&group)) {
                moved(peer, &point)
            } else {
                // A group that does not show the folder got no copy, and is passed over.
                let mut chain = std::iter::successors(through, |group| masters.get(group).copied());
                let Some(master) = chain.find_map(|group| by_group.get(&group)) else { continue };
                let mut copy = moved(master, &point);
                for (_, Mount { sharing, .. }) in &mut copy {
                    sharing.master = sharing.shared;
                    sharing.shared = shared.map(|_| self.new_group());
                }
                by_group.extend(shared.map(|group| (group, copy.clone())));
                copy
            };
            made.push(self.plant(Some(id), copy));
        }
        made
    }

    /// Inserts a tree. If its place is taken, it goes beneath what is there.
    fn plant(&mut self, parent: Option<Id>, tree: Tree<F>) -> Id {
        let point = tree[0].1.point.clone();
        let occupant = parent.and_then(|parent| self.child_at(parent, &point));
        let mut ids: Vec<Id> = Vec::with_capacity(tree.len());
        for (position, mount) in tree {
            ids.push(self.insert(ids.get(position).copied().or(parent), mount));
        }
        if let Some(occupant) = occupant {
            let stack = std::iter::successors(Some(ids[0]), |&id| self.cover(id));
            self.link(occupant, stack.last().unwrap_or(ids[0]));
        }
        ids[0]
    }

    /// Takes a mount out of its peer group, and returns the group that it could then be a slave
    /// of. The last to leave hands the group's slaves to its own master.
    fn leave_group(&mut self, id: Id) -> Option<Group> {
        let old = self[id].sharing;
        let Some(group) = old.shared else { return old.master };
        self.set_sharing(id, Sharing { shared: None, ..old });
        if self.peers(group).next().is_some() {
            return Some(group);
        }
        for slave in self.slaves.remove(&group).unwrap_or_default() {
            self.set_sharing(slave, Sharing { master: old.master, ..self[slave].sharing });
        }
        old.master
    }

    /// Whatever is mounted at the same folder as `id`, on the receivers of its parent.
    fn copies_of(&self, id: Id) -> Vec<Id> {
        let Some(parent) = self.parent(id) else { return Vec::new() };
        let Some(folder) = self[parent].folder_at(&self[id].point) else { return Vec::new() };
        let copy = |Receiver { id, .. }| self.child_at(id, &self[id].path_of(&folder)?);
        self.receivers(parent).into_iter().filter_map(copy).collect()
    }

    /// The copies that must stay, as a mount that is not `going` lies inside them.
    fn held_by_others(&self, copies: &HashSet<Id>, going: &HashSet<Id>) -> Vec<Id> {
        let (mut held, mut seen) = (Vec::new(), HashSet::new());
        let children = copies.iter().flat_map(|&id| self.children(id));
        for mut id in children.filter(|id| !going.contains(id)) {
            while let Some(parent) = self.parent(id).filter(|id| copies.contains(id)) {
                if self.cover(parent) != Some(id) {
                    held.push(parent);
                }
                if !seen.insert(parent) {
                    break;
                }
                id = parent;
            }
        }
        held
    }
}

fn moved<F: Clone>(tree: &Tree<F>, point: &Path) -> Tree<F> {
    let mut moved = tree.clone();
    for (_, mount) in &mut moved {
        mount.point = rebase(&mount.point, &tree[0].1.point, point).unwrap_or_default();
    }
    moved
}
