//! A file system in memory, of whose files only a part may be stored.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::fuse::wire::{attr, kind};

pub type Ino = u64;

pub const TOP: Ino = 7;

#[derive(Clone, Default)]
pub struct Content {
    pub bytes: Vec<u8>,
    /// In seconds.
    pub mtime: u64,
}

#[derive(Default)]
pub struct Inode {
    /// Only a directory has them.
    pub entries: Option<BTreeMap<Vec<u8>, Ino>>,
    /// What the utility shows.
    pub content: Content,
    /// What outlasts it. A file that was never stored goes with its name.
    pub stored: Option<Content>,
}

pub struct Store {
    pub inodes: BTreeMap<Ino, Inode>,
    /// Whether utilities show its inode numbers, or make up their own.
    pub shows_inos: bool,
    clock: u64,
}

impl Store {
    pub fn new(shows_inos: bool) -> Self {
        let top = Inode { entries: Some(BTreeMap::new()), ..Inode::default() };
        Self { inodes: [(TOP, top)].into(), shows_inos, clock: TOP }
    }

    pub fn inode(&mut self, ino: Ino) -> &mut Inode {
        self.inodes.get_mut(&ino).unwrap()
    }

    pub fn entries(&mut self, ino: Ino) -> &mut BTreeMap<Vec<u8>, Ino> {
        self.inode(ino).entries.as_mut().unwrap()
    }

    pub fn add(&mut self, is_directory: bool) -> Ino {
        self.clock += 1;
        let entries = is_directory.then(BTreeMap::new);
        self.inodes.insert(self.clock, Inode { entries, ..Inode::default() });
        self.clock
    }

    /// Returns a file's bytes, for a change.
    pub fn edit(&mut self, ino: Ino) -> &mut Vec<u8> {
        self.clock += 10;
        let mtime = self.clock;
        let content = &mut self.inode(ino).content;
        content.mtime = mtime;
        &mut content.bytes
    }

    pub fn keep(&mut self, ino: Ino) {
        let inode = self.inode(ino);
        inode.stored = Some(inode.content.clone());
    }

    /// Drops what is not stored, unless `is_lucky` says that it just was.
    pub fn crash(&mut self, mut is_lucky: impl FnMut() -> bool) {
        let mut lost = Vec::new();
        for (&ino, inode) in self.inodes.iter_mut().filter(|(_, it)| it.entries.is_none()) {
            if is_lucky() {
                inode.stored = Some(inode.content.clone());
            }
            match &inode.stored {
                Some(stored) => inode.content = stored.clone(),
                None => lost.push(ino),
            }
        }
        let mut named = vec![TOP];
        for entries in self.inodes.values_mut().filter_map(|it| it.entries.as_mut()) {
            entries.retain(|_, ino| !lost.contains(ino));
            named.extend(entries.values());
        }
        self.inodes.retain(|ino, _| named.contains(ino));
    }

    pub fn describe(&self, ino: Ino, attributes: &mut [u8]) {
        let Inode { entries, content, .. } = &self.inodes[&ino];
        let kind = if entries.is_some() { kind::DIRECTORY } else { kind::REGULAR };
        attr::MODE.set(attributes, kind | 0o755);
        attr::LENGTH.set(attributes, content.bytes.len() as u64);
        attr::MTIME.set(attributes, content.mtime);
    }

    pub fn assert_equals(&self, folder: &Path) {
        self.compare(TOP, folder);
    }

    fn compare(&self, ino: Ino, path: &Path) {
        let Some(entries) = &self.inodes[&ino].entries else {
            return assert_eq!(
                self.inodes[&ino].content.bytes,
                fs::read(path).unwrap(),
                "{path:?}"
            );
        };
        let names: Vec<_> = entries.keys().map(|name| str::from_utf8(name).unwrap()).collect();
        assert_eq!(names, names_in(path), "{path:?}");
        names
            .iter()
            .zip(entries.values())
            .for_each(|(name, &ino)| self.compare(ino, &path.join(name)));
    }
}

pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}
