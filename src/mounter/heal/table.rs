//! Questions about one namespace's mount table. Nothing here looks at a file.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;

use crate::linux::mount_namespace::{Inside, MountNamespace};
use crate::linux::mountinfo::{self, Mount};

pub struct Table {
    /// As the kernel gave it.
    pub text: Vec<u8>,
    mounts: Vec<Mount>,
    by_id: HashMap<u64, usize>,
}

impl Table {
    pub fn parse(text: Vec<u8>) -> Result<Self> {
        let mounts = mountinfo::parse(&text)?;
        let by_id = mounts.iter().enumerate().map(|(index, mount)| (mount.id, index)).collect();
        Ok(Self { text, mounts, by_id })
    }

    pub fn of(namespace: &MountNamespace) -> Result<Self> {
        Self::parse(namespace.enter(Inside::table)?)
    }

    pub fn mounts(&self) -> impl Iterator<Item = &Mount> {
        self.mounts.iter()
    }

    pub fn get(&self, id: u64) -> Option<&Mount> {
        self.by_id.get(&id).map(|&index| &self.mounts[index])
    }

    /// Tells whether a mount of an earlier or later table is visible in this one. Ids alone are used
    /// again. During a swap the old mount covers the new one, and would pass for nested in it.
    pub fn shows(&self, mount: &Mount) -> bool {
        let is_same = |it: &&Mount| (it.device, &it.point) == (mount.device, &mount.point);
        self.get(mount.id).filter(is_same).is_some_and(|it| self.is_visible(it))
    }

    /// Its parent, and so on up.
    pub fn ancestors<'a>(&'a self, mount: &'a Mount) -> impl Iterator<Item = &'a Mount> {
        let parent = |mount: &&'a Mount| self.get(mount.parent).filter(|it| it.id != mount.id);
        // A table that changed while it was read may hold a cycle.
        std::iter::successors(Some(mount), parent).skip(1).take(self.mounts.len())
    }

    /// Whether its mount point's path leads to it.
    pub fn is_visible(&self, mount: &Mount) -> bool {
        let children =
            |parent| self.mounts().filter(move |it| it.parent == parent && it.id != parent);
        let is_covered_by_sibling = |step: &Mount| {
            children(step.parent).any(|it| it.id != step.id && step.point.starts_with(&it.point))
        };
        !children(mount.id).any(|child| child.point == mount.point)
            && ![mount].into_iter().chain(self.ancestors(mount)).any(is_covered_by_sibling)
    }

    /// The mounts that it lies on top of, nearest first.
    pub fn under<'a>(&'a self, mount: &'a Mount) -> impl Iterator<Item = &'a Mount> {
        self.ancestors(mount).take_while(|ancestor| ancestor.point == mount.point)
    }

    pub fn has_children(&self, outer: &Mount) -> bool {
        self.mounts().any(|it| it.parent == outer.id && it.id != outer.id)
    }

    /// The visible mounts within `outer`, each after those that it lies in.
    pub fn nested(&self, outer: &Mount) -> Vec<&Mount> {
        if !self.has_children(outer) {
            return Vec::new();
        }
        let is_within = |it: &&Mount| self.ancestors(it).any(|ancestor| ancestor.id == outer.id);
        let mut nested: Vec<_> =
            self.mounts().filter(is_within).filter(|it| self.is_visible(it)).collect();
        nested.sort_by_key(|mount| mount.point.components().count());
        nested
    }
}

/// What a mount shows of its file system. After a failed lookup the kernel calls that deleted.
pub fn sub_path(mount: &Mount) -> &Path {
    let root = mount.root.as_os_str().as_bytes();
    Path::new(OsStr::from_bytes(root.strip_suffix(b"//deleted").unwrap_or(root)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(lines: &[(u64, u64, &str)]) -> Table {
        let line = |(id, parent, point): &(u64, u64, &str)| {
            format!("{id} {parent} 0:1 /f//deleted {point} rw - fuse x rw\n")
        };
        Table::parse(lines.iter().map(line).collect::<String>().into()).unwrap()
    }

    #[test]
    fn a_table_from_the_middle_of_a_swap_does_not_show_the_new_mount() {
        let during = table(&[(1, 1, "/"), (2, 3, "/data"), (3, 1, "/data")]);
        let after = table(&[(1, 1, "/"), (3, 1, "/data"), (4, 3, "/data/a")]);
        let later = table(&[(1, 1, "/"), (3, 1, "/data")]);
        let new = later.get(3).unwrap();
        assert_eq!((during.shows(new), after.shows(new)), (false, true));
    }

    #[test]
    fn what_is_covered_is_not_seen() {
        let table = table(&[
            (1, 1, "/"),
            (2, 1, "/data"),
            (3, 2, "/data/old"),
            (4, 2, "/data"),
            (6, 5, "/data/a/b"),
            (5, 4, "/data/a"),
            (7, 1, "/x/y"),
            (8, 1, "/x"),
            (9, 1, "/database"),
        ]);
        let ids = |mounts: Vec<&Mount>| mounts.iter().map(|mount| mount.id).collect::<Vec<_>>();
        let top = table.get(4).unwrap();
        assert_eq!(
            ids(table.mounts().filter(|it| table.is_visible(it)).collect()),
            [1, 4, 6, 5, 8, 9]
        );
        assert_eq!(ids(table.nested(top)), [5, 6]);
        assert_eq!(ids(table.under(top).collect()), [2]);
        assert_eq!(sub_path(top), Path::new("/f"));
    }
}
