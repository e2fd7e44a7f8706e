//! A model of the kernel: its queues, and one program's cache of names.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use crate::fuse::Kernel;
use crate::fuse::wire::*;

#[derive(Default)]
pub struct Queues {
    pub requests: VecDeque<Vec<u8>>,
    pub has_atomic_truncate: bool,
    replies: BTreeMap<u64, Reply>,
    last_unique: u64,
}

impl Queues {
    pub fn send(&mut self, request: Request) -> u64 {
        self.send_with(request, &[])
    }

    fn send_with(&mut self, request: Request, data: &[u8]) -> u64 {
        self.last_unique += 2;
        self.requests.push_back([request.numbered(self.last_unique).parts()[0], data].concat());
        self.last_unique
    }
}

impl Kernel for Rc<RefCell<Queues>> {
    fn reply(&mut self, message: &[u8]) -> bool {
        let reply = Reply::parse(message.into()).unwrap();
        let earlier = self.borrow_mut().replies.insert(reply.unique(), reply);
        assert!(earlier.is_none(), "a request is answered twice");
        true
    }

    fn notify(&mut self, _: Vec<u8>) {}

    fn is_dying(&mut self, _: u32) -> bool {
        false
    }
}

pub struct Cache {
    pub queues: Rc<RefCell<Queues>>,
    pub names: BTreeMap<(u64, String), u64>,
    /// Each node's inode number and count of lookups.
    pub nodes: BTreeMap<u64, (u64, u64)>,
}

impl Cache {
    pub async fn call(&self, request: Request) -> Result<Reply, Errno> {
        self.call_with(request, &[]).await
    }

    pub async fn call_with(&self, request: Request, data: &[u8]) -> Result<Reply, Errno> {
        let (code, unique) = (request.opcode(), self.queues.borrow_mut().send_with(request, data));
        let take = || self.queues.borrow_mut().replies.remove(&unique);
        poll_fn(|_| take().map_or(Poll::Pending, Poll::Ready)).await.into_result(code)
    }

    /// Takes an entry, and returns its node.
    pub fn learn(&mut self, parent: u64, name: &str, found: &[u8]) -> u64 {
        let (node, ino) = (entry::NODE.get(found), attr::INO.get(&found[entry::ATTR]));
        let known = self.nodes.entry(node).or_insert((ino, 0));
        assert_eq!(known.0, ino, "the inode number of {name} has changed");
        known.1 += 1;
        let earlier = self.names.insert((parent, name.into()), node);
        assert!(earlier.is_none_or(|it| it == node), "the node of {name} has changed");
        node
    }

    pub async fn look_up(&mut self, parent: u64, name: &str, is_expired: bool) -> Option<u64> {
        let cached = self.names.get(&(parent, name.into())).copied();
        if cached.is_some() && !is_expired {
            return cached;
        }
        match self.call(Request::new(opcode::LOOKUP, parent, 0).with_name(name.as_bytes())).await {
            Ok(reply) => Some(self.learn(parent, name, reply.body())),
            Err(errno) => {
                assert_eq!((errno, cached), (errno::NOENT, None), "{name}");
                None
            }
        }
    }

    /// Forgets each node that `may_go` and that has no cached name within it.
    pub fn shrink(&mut self, mut may_go: impl FnMut(u64) -> bool) {
        for (node, (_, count)) in self.nodes.clone() {
            if self.names.keys().all(|&(parent, _)| parent != node) && may_go(node) {
                self.nodes.remove(&node);
                self.names.retain(|_, named| *named != node);
                let request = Request::new(opcode::FORGET, node, forget::SIZE);
                self.queues.borrow_mut().send(request.with(forget::COUNT, count));
            }
        }
    }
}
