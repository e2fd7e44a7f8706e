//! A model of a utility. Each run has its own numbers and its own order of names, and fails the
//! test on a number that it has not given out.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::store::{Ino, Store, TOP};
use crate::fuse::StoredBy;
use crate::fuse::wire::*;

/// How many names one reply lists.
const BATCH: usize = 3;

struct OpenFile {
    ino: Ino,
    flags: u32,
    /// The calls that each of its changes still waits for.
    awaits: Vec<StoredBy>,
    names: Vec<Vec<u8>>,
}

pub struct Utility {
    pub store: Store,
    stored_by: StoredBy,
    random: Rng,
    last_number: u64,
    /// Each node's inode and count of lookups.
    nodes: BTreeMap<u64, (Ino, u64)>,
    handles: BTreeMap<u64, OpenFile>,
}

impl Utility {
    pub fn new(store: Store, stored_by: StoredBy, random: Rng) -> Self {
        let (nodes, handles) = ([(ROOT, (TOP, 0))].into(), BTreeMap::new());
        Self { store, stored_by, random, last_number: ROOT, nodes, handles }
    }

    pub fn crash(&mut self) {
        self.store.crash(|| self.random.u8(..4) == 0);
        self.nodes.retain(|&node, _| node == ROOT);
        self.handles.clear();
        self.last_number = self.random.u64(ROOT..20);
    }

    pub fn knows_a_file(&self) -> bool {
        self.nodes.len() > 1
    }

    pub fn assert_all_is_closed(&self) {
        assert_eq!(self.handles.len(), 0, "a handle is left open");
    }

    pub fn assert_all_is_forgotten(&self) {
        assert_eq!(self.nodes.len(), 1, "{:?}", self.nodes);
    }

    pub fn serve(&mut self, request: &Request) -> Option<Vec<u8>> {
        if request.opcode() == opcode::FORGET {
            let (_, count) = self.nodes.get_mut(&request.node()).unwrap();
            *count -= request.get(forget::COUNT);
            self.nodes.retain(|&node, &mut (_, count)| count > 0 || node == ROOT);
            return None;
        }
        Some(match self.answer(request) {
            Ok(reply) => reply.into_message(request.unique(), 0),
            Err(errno) => Reply::empty().into_message(request.unique(), -errno),
        })
    }

    fn answer(&mut self, request: &Request) -> Result<Reply, Errno> {
        use opcode::*;
        match request.opcode() {
            INIT => {
                let reply = Reply::zeroes(init::SIZE).with(init::MAJOR, 7).with(init::MINOR, 31);
                Ok(reply.with(init::FLAGS, request.get(init::FLAGS)).with(init::MAX_WRITE, 4096))
            }
            DESTROY => Ok(Reply::empty()),
            LOOKUP | CREATE | MKDIR | LINK | UNLINK | RMDIR | RENAME => self.on_name(request),
            _ => Ok(self.on_node(request)),
        }
    }

    fn on_name(&mut self, request: &Request) -> Result<Reply, Errno> {
        use opcode::*;
        let (code, parent) = (request.opcode(), self.nodes[&request.node()].0);
        let mut names = request.names(match code {
            CREATE => open::CREATE_SIZE,
            MKDIR | LINK | RENAME => 8,
            _ => 0,
        });
        let name = names.next().unwrap();
        let found = self.store.entries(parent).get(name).copied();
        let is_full =
            |store: &mut Store, ino| store.inode(ino).entries.iter().any(|it| !it.is_empty());
        match (code, found) {
            (LOOKUP, Some(ino)) => Ok(self.entry(ino)),
            (CREATE | MKDIR | LINK, Some(_)) => Err(errno::EXIST),
            (CREATE | MKDIR | LINK, None) => {
                let ino = match code {
                    LINK => self.nodes[&request.get(hard_link::SOURCE)].0,
                    _ => self.store.add(code == MKDIR),
                };
                self.store.entries(parent).insert(name.into(), ino);
                if code == LINK {
                    // No store has links to a file that it lacks.
                    self.store.inode(ino).stored.get_or_insert_default();
                }
                let mut reply = self.entry(ino);
                if code == CREATE {
                    let opened = self.open(ino, request.get(open::FLAGS) | flag::TRUNCATE);
                    reply.extend(opened.body());
                }
                Ok(reply)
            }
            (_, None) => Err(errno::NOENT),
            (RMDIR, Some(ino)) if is_full(&mut self.store, ino) => Err(errno::NOTEMPTY),
            (_, Some(ino)) => {
                if code == RENAME {
                    let (to, name) =
                        (self.nodes[&request.get(rename::NEW_PARENT)].0, names.next().unwrap());
                    if self
                        .store
                        .entries(to)
                        .get(name)
                        .copied()
                        .is_some_and(|it| is_full(&mut self.store, it))
                    {
                        return Err(errno::NOTEMPTY);
                    }
                    self.store.entries(to).insert(name.into(), ino);
                }
                self.store.entries(parent).remove(name);
                Ok(Reply::empty())
            }
        }
    }

    fn on_node(&mut self, request: &Request) -> Reply {
        use opcode::*;
        let (node, handle, mut reply) = (request.node(), request.handle(), Reply::empty());
        let (ino, offset) = (self.nodes[&node].0, request.get(transfer::OFFSET) as usize);
        let flags = handle.map(|handle| {
            assert_eq!(self.handles[&handle].ino, ino, "a handle is of another file");
            self.handles[&handle].flags
        });
        match request.opcode() {
            OPEN | OPENDIR => return self.open(ino, request.get(open::FLAGS)),
            GETATTR | SETATTR => {
                if request.opcode() == SETATTR {
                    self.store.edit(ino).resize(request.get(setattr::LENGTH) as usize, 0);
                    self.changed(ino, handle);
                }
                reply = Reply::zeroes(attr_out::SIZE);
                self.describe(node, &mut reply.body_mut()[attr_out::ATTR]);
            }
            READ => {
                let rest = self.store.inode(ino).content.bytes.get(offset..).unwrap_or_default();
                reply.extend(&rest[..rest.len().min(request.get(transfer::LENGTH) as usize)]);
            }
            WRITE if !request.data().is_empty() => {
                let (bytes, data, flags) = (self.store.edit(ino), request.data(), flags.unwrap());
                assert_ne!(flags & flag::ACCESS_MODE, 0, "a reader writes");
                let offset = if flags & flag::APPEND != 0 { bytes.len() } else { offset };
                bytes.resize(bytes.len().max(offset + data.len()), 0);
                bytes[offset..][..data.len()].copy_from_slice(data);
                self.changed(ino, handle);
                reply = Reply::zeroes(written::SIZE).with(written::LENGTH, data.len() as u32);
            }
            FSYNC | FLUSH => {
                let awaits = &mut self.handles.get_mut(&handle.unwrap()).unwrap().awaits;
                for it in awaits.iter_mut() {
                    *(if request.opcode() == FSYNC { &mut it.fsync } else { &mut it.close }) =
                        false;
                }
                if awaits.extract_if(.., |it| *it == StoredBy::WRITE).count() > 0 {
                    self.store.keep(ino);
                }
            }
            RELEASE | RELEASEDIR => drop(self.handles.remove(&handle.unwrap())),
            READDIR | READDIRPLUS => self.list(request, &mut reply),
            code => assert_eq!(code, WRITE),
        }
        reply
    }

    fn open(&mut self, ino: Ino, flags: u32) -> Reply {
        self.last_number += 1;
        let (handle, awaits) = (self.last_number, Vec::new());
        self.handles.insert(handle, OpenFile { ino, flags, awaits, names: Vec::new() });
        if flags & flag::TRUNCATE != 0 {
            self.store.edit(ino).clear();
            self.changed(ino, Some(handle));
        }
        Reply::zeroes(opened::SIZE).with(opened::HANDLE, handle)
    }

    fn changed(&mut self, ino: Ino, handle: Option<u64>) {
        match handle.filter(|_| self.stored_by != StoredBy::WRITE) {
            Some(handle) => self.handles.get_mut(&handle).unwrap().awaits.push(self.stored_by),
            None => self.store.keep(ino),
        }
    }

    fn list(&mut self, request: &Request, reply: &mut Reply) {
        let (offset, file) = (
            request.get(transfer::OFFSET) as usize,
            self.handles.get_mut(&request.get(HANDLE)).unwrap(),
        );
        let entries = self.store.entries(file.ino).clone();
        if offset == 0 {
            file.names = entries.keys().cloned().collect();
            self.random.shuffle(&mut file.names);
        }
        let rest = file.names[offset..].to_vec();
        let rest = rest.into_iter().zip(offset as u64 + 1..);
        for (name, next) in rest.filter(|(name, _)| entries.contains_key(name)).take(BATCH) {
            if request.opcode() == opcode::READDIRPLUS {
                reply.extend(self.entry(entries[&name]).body());
            }
            let mut record = vec![0; (dirent::SIZE + name.len()).next_multiple_of(8)];
            dirent::INO.set(&mut record, dirent::UNKNOWN_INO);
            dirent::OFFSET.set(&mut record, next);
            dirent::NAME_LENGTH.set(&mut record, name.len() as u32);
            record[dirent::SIZE..][..name.len()].copy_from_slice(&name);
            reply.extend(&record);
        }
    }

    /// Counts a lookup.
    fn entry(&mut self, ino: Ino) -> Reply {
        self.last_number += 1;
        let known = self.nodes.iter().find(|(_, (its, _))| *its == ino);
        let node = known.map_or(self.last_number, |(&node, _)| node);
        self.nodes.entry(node).or_insert((ino, 0)).1 += 1;
        let mut reply = Reply::zeroes(entry::SIZE).with(entry::NODE, node);
        self.describe(node, &mut reply.body_mut()[entry::ATTR]);
        reply
    }

    fn describe(&self, node: u64, attributes: &mut [u8]) {
        let (ino, _) = self.nodes[&node];
        self.store.describe(ino, attributes);
        attr::INO.set(attributes, if self.store.shows_inos { ino } else { node });
    }
}
