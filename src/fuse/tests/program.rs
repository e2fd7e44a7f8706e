//! A program that does each operation on a plain folder, and then through the relay.
//!
//! All programs share the top directory, and each has its own names there. So their order does
//! not change any result.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use fastrand::Rng;

use super::kernel::{Cache, Queues};
use super::store::names_in;
use crate::fuse::wire::*;

const READ_WRITE: u32 = 2;

struct Open {
    plain: File,
    node: u64,
    handle: u64,
    flags: u32,
}

/// An open directory, and how far it has been read.
struct Reading {
    open: Open,
    position: u64,
    seen: BTreeSet<String>,
    /// The names that have been there all along.
    steady: Vec<String>,
}

/// A name, as the plain folder and the kernel know it.
struct Place {
    path: PathBuf,
    parent: u64,
    name: String,
    node: Option<u64>,
}

impl Place {
    fn request(&self, code: u32, size: usize) -> Request {
        Request::new(code, self.parent, size).with_name(self.name.as_bytes())
    }
}

impl Open {
    fn request(&self, code: u32, size: usize) -> Request {
        Request::new(code, self.node, size).with(HANDLE, self.handle)
    }

    fn names(&self) -> Vec<String> {
        names_in(format!("/proc/self/fd/{}", self.plain.as_raw_fd()).as_ref())
    }
}

pub struct Program {
    prefix: String,
    top: PathBuf,
    random: Rng,
    cache: Cache,
    files: Vec<Open>,
    reading: Option<Reading>,
}

impl Program {
    pub fn new(number: usize, top: &Path, queues: &Rc<RefCell<Queues>>, random: Rng) -> Self {
        let cache =
            Cache { queues: Rc::clone(queues), names: BTreeMap::new(), nodes: BTreeMap::new() };
        Self {
            prefix: number.to_string(),
            top: top.into(),
            random,
            cache,
            files: Vec::new(),
            reading: None,
        }
    }

    pub async fn work(&mut self) {
        for _ in 0..self.random.u8(1..5) {
            match self.random.u8(..20) {
                0..4 if self.files.len() < 5 => self.open().await,
                0..11 if !self.files.is_empty() => self.use_file().await,
                11..13 => self.read_directory().await,
                13 => self.shrink_cache(),
                _ => self.change_name().await,
            }
            if let Some(Reading { open, steady, .. }) = &mut self.reading {
                let names = open.names();
                steady.retain(|name| names.contains(name));
            }
        }
    }

    pub async fn exit(&mut self) {
        while let Some(file) = self.files.pop() {
            self.close(&file).await;
        }
        self.close_directory();
        while !self.cache.nodes.is_empty() {
            self.shrink_cache();
        }
    }

    fn shrink_cache(&mut self) {
        let open = self.files.iter().chain(self.reading.as_ref().map(|it| &it.open));
        let open: Vec<_> = open.map(|it| it.node).collect();
        self.cache.shrink(|node| !open.contains(&node) && self.random.bool());
    }

    /// Walks a random path, all of whose directories exist.
    async fn place(&mut self) -> Place {
        let (mut path, mut parent) = (self.top.clone(), ROOT);
        loop {
            let name = format!("{}{}", self.prefix, self.random.char('a'..='e'));
            path.push(&name);
            let node = self.cache.look_up(parent, &name, self.random.u8(..4) == 0).await;
            assert_eq!(node.is_some(), path.exists(), "{path:?}");
            match node {
                Some(directory) if path.is_dir() && self.random.u8(..3) > 0 => parent = directory,
                _ => return Place { path, parent, name, node },
            }
        }
    }

    async fn open(&mut self) {
        let place = self.place().await;
        let choices = [0, READ_WRITE, READ_WRITE | flag::APPEND, READ_WRITE | flag::TRUNCATE];
        let flags = choices[self.random.usize(usize::from(place.node.is_none())..choices.len())];
        let truncates = flags & flag::TRUNCATE != 0;
        let mut options = File::options();
        options.read(true).write(flags != 0).append(flags & flag::APPEND != 0).truncate(truncates);
        if place.path.is_dir() {
            return;
        }
        let plain = options.create(flags != 0).open(&place.path).unwrap();
        let Some(node) = place.node else {
            let request = place.request(opcode::CREATE, open::CREATE_SIZE);
            let request = request.with(open::FLAGS, flags | flag::CREATE | flag::EXCLUSIVE);
            let reply = self.cache.call(request).await.unwrap();
            let node = self.cache.learn(place.parent, &place.name, reply.body());
            let handle = opened::HANDLE.get(&reply.body()[entry::SIZE..]);
            return self.files.push(Open { plain, node, handle, flags });
        };
        let is_atomic = self.cache.queues.borrow().has_atomic_truncate;
        let sent = if is_atomic { flags } else { flags & !flag::TRUNCATE };
        let request = Request::new(opcode::OPEN, node, open::SIZE).with(open::FLAGS, sent);
        let handle = self.cache.call(request).await.unwrap().get(opened::HANDLE);
        if truncates && !is_atomic {
            self.truncate(node, None, 0).await;
        }
        self.files.push(Open { plain, node, handle, flags });
    }

    async fn truncate(&self, node: u64, handle: Option<u64>, length: u64) {
        let valid = setattr::HAS_LENGTH | handle.map_or(0, |_| setattr::HAS_HANDLE);
        let request =
            Request::new(opcode::SETATTR, node, setattr::SIZE).with(setattr::VALID, valid);
        let request =
            request.with(setattr::HANDLE, handle.unwrap_or(0)).with(setattr::LENGTH, length);
        self.cache.call(request).await.unwrap();
    }

    async fn use_file(&mut self) {
        let file = self.files.swap_remove(self.random.usize(..self.files.len()));
        let (length, offset) = (file.plain.metadata().unwrap().len(), self.random.u64(..40));
        match self.random.u8(if file.flags == 0 { 6..12 } else { 0..12 }) {
            0..5 => {
                let data: Vec<_> =
                    (0..self.random.u8(1..20)).map(|_| self.random.u8(1..)).collect();
                let offset = if file.flags & flag::APPEND != 0 { length } else { offset };
                file.plain.write_all_at(&data, offset).unwrap();
                let request =
                    file.request(opcode::WRITE, transfer::SIZE).with(transfer::OFFSET, offset);
                let request = request
                    .with(transfer::LENGTH, data.len() as u32)
                    .with(transfer::OPEN_FLAGS, file.flags);
                let reply = self.cache.call_with(request, &data).await.unwrap();
                assert_eq!(reply.get(written::LENGTH) as usize, data.len());
            }
            5 => {
                let length = offset.saturating_sub(10);
                file.plain.set_len(length).unwrap();
                self.truncate(file.node, Some(file.handle), length).await;
            }
            6 | 7 => {
                let mut expected = vec![0; length as usize];
                file.plain.read_exact_at(&mut expected, 0).unwrap();
                let request =
                    file.request(opcode::READ, transfer::SIZE).with(transfer::LENGTH, 1 << 16);
                assert_eq!(self.cache.call(request).await.unwrap().body(), expected);
            }
            8 => {
                let reply = self
                    .cache
                    .call(Request::new(opcode::GETATTR, file.node, getattr::SIZE))
                    .await
                    .unwrap();
                let found =
                    [attr::INO, attr::LENGTH].map(|it| it.get(&reply.body()[attr_out::ATTR]));
                assert_eq!(found, [self.cache.nodes[&file.node].0, length]);
            }
            9 => drop(self.cache.call(file.request(opcode::FSYNC, fsync::SIZE)).await.unwrap()),
            // The close of a copy.
            10 => drop(self.cache.call(file.request(opcode::FLUSH, release::SIZE)).await.unwrap()),
            _ => return self.close(&file).await,
        }
        self.files.push(file);
    }

    async fn close(&self, file: &Open) {
        self.cache.call(file.request(opcode::FLUSH, release::SIZE)).await.unwrap();
        self.cache.queues.borrow_mut().send(file.request(opcode::RELEASE, release::SIZE));
    }

    async fn change_name(&mut self) {
        let (from, to) = (self.place().await, self.place().await);
        let is_read = |place: &Place| {
            self.reading.as_ref().is_some_and(|it| Some(it.open.node) == place.node)
        };
        if is_read(&from) || is_read(&to) {
            self.close_directory();
        }
        let Some(node) = from.node else {
            fs::create_dir(&from.path).unwrap();
            let reply = self.cache.call(from.request(opcode::MKDIR, mkdir::SIZE)).await.unwrap();
            self.cache.learn(from.parent, &from.name, reply.body());
            return;
        };
        let (plain, request) = match self.random.u8(..8) {
            0..3 if from.path.is_dir() => {
                (fs::remove_dir(&from.path), from.request(opcode::RMDIR, 0))
            }
            0..2 => (fs::remove_file(&from.path), from.request(opcode::UNLINK, 0)),
            2 if to.node.is_none() => {
                fs::hard_link(&from.path, &to.path).unwrap();
                let request =
                    to.request(opcode::LINK, hard_link::SIZE).with(hard_link::SOURCE, node);
                let reply = self.cache.call(request).await.unwrap();
                assert_eq!(self.cache.learn(to.parent, &to.name, reply.body()), node);
                (fs::remove_file(&from.path), from.request(opcode::UNLINK, 0))
            }
            // The kernel answers these by itself.
            _ if from.path.starts_with(&to.path) => return,
            _ => {
                let request =
                    from.request(opcode::RENAME, rename::OLD_SIZE).with_name(to.name.as_bytes());
                (fs::rename(&from.path, &to.path), request.with(rename::NEW_PARENT, to.parent))
            }
        };
        let is_rename = request.opcode() == opcode::RENAME;
        match plain {
            Ok(()) => {
                self.cache.call(request).await.unwrap();
                self.cache.names.remove(&(from.parent, from.name));
                self.cache.names.extend(is_rename.then_some(((to.parent, to.name), node)));
            }
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {
                // A rename that fails after a crash may have been half done.
                let errno = self.cache.call(request).await.err();
                assert!(
                    errno == Some(errno::NOTEMPTY) || is_rename && errno == Some(errno::IO),
                    "{errno:?}"
                );
            }
            Err(_) => {}
        }
    }

    async fn read_directory(&mut self) {
        let Some(mut reading) = self.reading.take() else { return self.open_directory().await };
        // The entries of other programs' names would be for their caches.
        let has_entries = reading.open.node != ROOT && self.random.bool();
        let code = if has_entries { opcode::READDIRPLUS } else { opcode::READDIR };
        let request = reading.open.request(code, transfer::SIZE).with(transfer::LENGTH, 4096);
        let mut reply =
            self.cache.call(request.with(transfer::OFFSET, reading.position)).await.unwrap();
        let records = records(reply.body_mut(), has_entries).unwrap();
        // The rest does not fit into the program's buffer.
        let taken = self.random.usize(1..=records.len().max(1));
        for (index, record) in records.iter().enumerate() {
            let name = str::from_utf8(record.name()).unwrap();
            assert_eq!(name.len(), 2, "{name} is shown");
            if has_entries {
                self.cache.learn(reading.open.node, name, record.entry);
            }
            if index < taken {
                reading.position = dirent::OFFSET.get(record.dirent);
                assert!(reading.seen.insert(name.into()), "{name} is listed twice");
            }
        }
        let is_listed = reading.steady.iter().all(|name| reading.seen.contains(name));
        self.reading = Some(reading);
        if records.is_empty() {
            assert!(is_listed, "a name is left out");
            self.close_directory();
        }
    }

    async fn open_directory(&mut self) {
        let Place { path, parent: node, .. } = self.place().await;
        let plain = File::open(path.parent().unwrap()).unwrap();
        let reply = self.cache.call(Request::new(opcode::OPENDIR, node, open::SIZE)).await.unwrap();
        let open = Open { plain, node, handle: reply.get(opened::HANDLE), flags: 0 };
        let steady = open.names().into_iter().filter(|it| it.starts_with(&self.prefix)).collect();
        self.reading = Some(Reading { open, position: 0, seen: BTreeSet::new(), steady });
    }

    fn close_directory(&mut self) {
        if let Some(Reading { open, .. }) = self.reading.take() {
            self.cache.queues.borrow_mut().send(open.request(opcode::RELEASEDIR, release::SIZE));
        }
    }
}
