//! Whatever a utility sends, and whenever it ends, the relay answers each of the kernel's requests
//! exactly once, and keeps nothing that the kernel has let go of.

#![no_main]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use arbitrary::Arbitrary;
use mountlet::internal::fuse::wire::*;
use mountlet::internal::fuse::{Config, Kernel, MAX_WRITE, Relay, StoredBy};

const WAIT_LIMIT: Duration = Duration::from_secs(60);
const KINDS: [u32; 4] = [kind::REGULAR, kind::DIRECTORY, kind::SYMLINK, 0];
/// More calls than any work that is left can need.
const MOST_CALLS: usize = 100_000;

#[derive(Arbitrary, Debug)]
enum Step<'a> {
    Ask(Operation, [u8; 3]),
    /// Answers a call as a utility might, with a few small numbers.
    Answer(u8, [u8; 3]),
    Fail(u8, u8),
    /// Answers a call with these bytes.
    Garble(u8, &'a [u8]),
    Notify(u8, &'a [u8]),
    Noise(&'a [u8]),
    Crash,
    Drain,
    Interrupt(u8),
    Wait(u8),
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Operation {
    Lookup,
    Create,
    Mkdir,
    Link,
    Unlink,
    Rmdir,
    Rename,
    Getattr,
    Truncate,
    Open,
    Opendir,
    Read,
    Write,
    List,
    Lock,
    Fsync,
    Flush,
    Release,
}

/// What the kernel knows.
#[derive(Default)]
struct Cache {
    waiting: BTreeMap<u64, Request>,
    /// The node of each lookup that it has counted.
    lookups: Vec<u64>,
    /// The request that would close each open file.
    open: Vec<Request>,
}

struct Device(Rc<RefCell<Cache>>);

impl Kernel for Device {
    fn reply(&mut self, message: &[u8]) -> bool {
        let cache = &mut *self.0.borrow_mut();
        let mut reply = Reply::parse(message.into()).expect("a reply has its length");
        let request = cache.waiting.remove(&reply.unique()).expect("a request waits for it");
        assert!((-511..=0).contains(&reply.status()));
        if reply.status() != 0 {
            return true;
        }
        let closing = |code, node, opened: &[u8]| {
            Request::new(code, node, release::SIZE).with(HANDLE, opened::HANDLE.get(opened))
        };
        let node = reply.get(entry::NODE);
        match request.opcode() {
            opcode::LOOKUP | opcode::MKDIR | opcode::LINK => cache.lookups.push(node),
            opcode::CREATE => {
                cache.lookups.push(node);
                cache.open.push(closing(opcode::RELEASE, node, &reply.body()[entry::SIZE..]));
            }
            opcode::OPEN => cache.open.push(closing(opcode::RELEASE, request.node(), reply.body())),
            opcode::OPENDIR => {
                cache.open.push(closing(opcode::RELEASEDIR, request.node(), reply.body()));
            }
            opcode::READDIRPLUS => {
                let listed = records(reply.body_mut(), true).expect("a listing is sound");
                cache.lookups.extend(listed.iter().map(|it| entry::NODE.get(it.entry)));
            }
            _ => {}
        }
        cache.lookups.retain(|&node| node != 0);
        true
    }

    fn notify(&mut self, message: Vec<u8>) {
        let notification = Reply::parse(message).expect("a notification has its length");
        assert_eq!(notification.unique(), 0);
        assert!(![notify::STORE, notify::RETRIEVE].contains(&notification.status()));
    }

    fn is_dying(&mut self, _: u32) -> bool {
        true
    }
}

fn pick<T: Clone>(items: &[T], index: u8) -> Option<T> {
    items.get(usize::from(index) % items.len().max(1)).cloned()
}

impl Cache {
    fn request(&mut self, operation: Operation, [a, b, c]: [u8; 3]) -> Option<Request> {
        let node = |index| pick(&[&[ROOT], &self.lookups[..]].concat(), index).unwrap_or(ROOT);
        let (name, other) = ([b'a' + b % 4], [b'a' + c % 4]);
        let by_node = |code, size| Request::new(code, node(a), size);
        let file = pick(&self.open, a);
        let by_handle = |code, size| {
            let file = file.as_ref()?;
            Some(Request::new(code, file.node(), size).with(HANDLE, file.get(HANDLE)))
        };
        let flags = u32::from(c % 3) | u32::from(c) << 7 & (flag::TRUNCATE | flag::APPEND);
        Some(match operation {
            Operation::Lookup => by_node(opcode::LOOKUP, 0).with_name(&name),
            Operation::Create => {
                by_node(opcode::CREATE, open::CREATE_SIZE).with(open::FLAGS, flags).with_name(&name)
            }
            Operation::Mkdir => by_node(opcode::MKDIR, mkdir::SIZE).with_name(&name),
            Operation::Link => by_node(opcode::LINK, hard_link::SIZE)
                .with(hard_link::SOURCE, node(c))
                .with_name(&name),
            Operation::Unlink => by_node(opcode::UNLINK, 0).with_name(&name),
            Operation::Rmdir => by_node(opcode::RMDIR, 0).with_name(&name),
            Operation::Rename => by_node(opcode::RENAME2, rename::SIZE)
                .with(rename::NEW_PARENT, node(b >> 2))
                .with(rename::FLAGS, u32::from(c >> 6))
                .with_name(&name)
                .with_name(&other),
            Operation::Getattr => by_node(opcode::GETATTR, getattr::SIZE),
            Operation::Truncate => by_node(opcode::SETATTR, setattr::SIZE)
                .with(setattr::VALID, setattr::HAS_LENGTH)
                .with(setattr::LENGTH, b.into()),
            Operation::Open => by_node(opcode::OPEN, open::SIZE).with(open::FLAGS, flags),
            Operation::Opendir => by_node(opcode::OPENDIR, open::SIZE),
            Operation::Read => by_handle(opcode::READ, transfer::SIZE)?,
            Operation::Write => by_handle(opcode::WRITE, transfer::SIZE)?
                .with(transfer::OFFSET, b.into())
                .with(transfer::OPEN_FLAGS, flags)
                .with(transfer::LENGTH, 4)
                .with_name(b"abc"),
            Operation::List => by_handle(opcode::READDIRPLUS, transfer::SIZE)?
                .with(transfer::OFFSET, u64::from(b % 4))
                .with(transfer::LENGTH, 4096),
            Operation::Lock => by_handle(opcode::SETLK + u32::from(b % 2), lock::SIZE)?
                .with(lock::END, b.into())
                .with(lock::TYPE, u32::from(c % 3)),
            Operation::Fsync => by_handle(opcode::FSYNC, fsync::SIZE)?,
            Operation::Flush => by_handle(opcode::FLUSH, release::SIZE)?,
            Operation::Release => {
                let file = file?;
                self.open.retain(|other| other.get(HANDLE) != file.get(HANDLE));
                file
            }
        })
    }
}

/// Makes a reply that the decoder accepts.
fn plausible(call: &Request, [a, b, c]: [u8; 3]) -> Reply {
    let mut found = Reply::zeroes(entry::SIZE).with(entry::NODE, u64::from(a % 8));
    let attributes = &mut found.body_mut()[entry::ATTR];
    attr::INO.set(attributes, u64::from(a >> 5));
    attr::MODE.set(attributes, KINDS[usize::from(b % 4)] | u32::from(b & 0xc0));
    attr::LENGTH.set(attributes, if c == u8::MAX { u64::MAX } else { c.into() });
    let opened = Reply::zeroes(opened::SIZE).with(opened::FLAGS, b.into());
    match call.opcode() {
        opcode::INIT => Reply::zeroes(init::SIZE)
            .with(init::MAJOR, 7)
            .with(init::MINOR, 38)
            .with(init::FLAGS, u32::from(a) & feature::ATOMIC_TRUNCATE),
        opcode::LOOKUP | opcode::MKDIR | opcode::LINK => found,
        opcode::CREATE => {
            found.extend(opened.body());
            found
        }
        opcode::OPEN | opcode::OPENDIR => opened,
        opcode::GETATTR | opcode::SETATTR => {
            let mut reply = Reply::zeroes(attr_out::ATTR.start);
            reply.extend(&found.body()[entry::ATTR]);
            reply
        }
        opcode::WRITE => Reply::zeroes(written::SIZE).with(written::LENGTH, u32::from(a % 6)),
        opcode::READDIRPLUS => {
            let record = Reply::zeroes(dirent::SIZE).with(dirent::OFFSET, c.into());
            found.extend(record.with(dirent::NAME_LENGTH, 1).body());
            found.extend(&[b"abc."[usize::from(c % 4)], 0, 0, 0, 0, 0, 0, 0]);
            found
        }
        _ => Reply::empty(),
    }
}

struct Machine {
    relay: Relay,
    cache: Rc<RefCell<Cache>>,
    /// What the utility has read, and could answer.
    calls: Vec<Request>,
    last_unique: u64,
    now: Duration,
}

impl Machine {
    fn new(fsync: bool, close: bool) -> Self {
        let stored_by = StoredBy { fsync, close };
        let config = Config {
            stored_by,
            journal_limit: 1000,
            max_write: MAX_WRITE,
            only_user: None,
            wait_limit: WAIT_LIMIT,
            token: 0,
        };
        let cache = Rc::new(RefCell::new(Cache::default()));
        let relay = Relay::new(config, Box::new(Device(Rc::clone(&cache))));
        let mut machine =
            Self { relay, cache, calls: Vec::new(), last_unique: 0, now: Duration::ZERO };
        machine.ask(Request::new(opcode::INIT, 0, init::SIZE).with(init::FLAGS, u32::MAX));
        machine.restart_soundly();
        machine
    }

    fn ask(&mut self, request: Request) {
        self.last_unique += 2;
        let request = request.numbered(self.last_unique);
        self.cache.borrow_mut().waiting.insert(self.last_unique, request.clone());
        self.tell(&request);
    }

    fn tell(&mut self, request: &Request) {
        self.relay.hear_kernel(request.parts().concat());
    }

    fn read_calls(&mut self) {
        let has_reply = |call: &Request| {
            ![opcode::FORGET, opcode::INTERRUPT, opcode::NOTIFY_REPLY].contains(&call.opcode())
        };
        self.relay.send(|parts| {
            self.calls.extend(Request::parse(parts.concat()).filter(has_reply));
            true
        });
    }

    /// Answers one call, and returns whether there was any.
    fn answer(&mut self, index: u8, make: impl FnOnce(&Request) -> (Reply, i32)) -> bool {
        self.read_calls();
        if self.calls.is_empty() {
            return false;
        }
        let call = self.calls.remove(usize::from(index) % self.calls.len());
        let (reply, status) = make(&call);
        self.relay.hear_utility(reply.into_message(call.unique(), status));
        true
    }

    fn restart(&mut self) {
        self.calls.clear();
        self.relay.disconnect(&[]);
        self.relay.connect();
    }

    fn restart_soundly(&mut self) {
        self.restart();
        for _ in [opcode::INIT, opcode::GETATTR] {
            self.answer(0, |call| (plausible(call, [0xff, 1, 0]), 0));
        }
    }

    fn step(&mut self, step: &Step<'_>) {
        let with_body = |body| {
            let mut reply = Reply::empty();
            reply.extend(body);
            reply
        };
        match *step {
            Step::Ask(operation, numbers) => {
                let request = self.cache.borrow_mut().request(operation, numbers);
                request.into_iter().for_each(|request| self.ask(request));
            }
            Step::Answer(index, numbers) => {
                self.answer(index, |call| (plausible(call, numbers), 0));
            }
            Step::Fail(index, errno) => {
                self.answer(index, |_| (Reply::empty(), -i32::from(errno.cast_signed())));
            }
            Step::Garble(index, body) => {
                self.answer(index, |_| (with_body(body), 0));
            }
            Step::Notify(code, body) => {
                self.relay.hear_utility(with_body(body).into_message(0, i32::from(code % 10)));
            }
            Step::Noise(message) => self.relay.hear_utility(message.into()),
            Step::Crash => {
                self.read_calls();
                self.restart();
            }
            Step::Drain => self.relay.drain(),
            Step::Interrupt(back) => {
                let unique = self.last_unique.saturating_sub(2 * u64::from(back % 4));
                let request = Request::new(opcode::INTERRUPT, 0, interrupt::SIZE);
                self.tell(&request.with(interrupt::UNIQUE, unique));
            }
            Step::Wait(seconds) => {
                self.now += Duration::from_secs(seconds.into());
                self.relay.set_time(self.now);
                self.relay.tick();
            }
        }
    }

    /// Lets a utility that has no files answer all that is left.
    fn settle(&mut self) {
        let refuse = |_: &Request| (Reply::empty(), -errno::NOENT);
        assert!((0..MOST_CALLS).any(|_| !self.answer(0, refuse)), "the relay calls for ever");
        assert!(self.cache.borrow().waiting.is_empty(), "a request is never answered");
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, bool, Vec<Step>)| {
    let mut machine = Machine::new(input.0, input.1);
    input.2.iter().for_each(|step| machine.step(step));
    machine.restart_soundly();
    machine.settle();

    let Cache { lookups, open, .. } = machine.cache.take();
    open.into_iter().for_each(|request| machine.ask(request));
    machine.settle();
    for node in lookups {
        machine.tell(&Request::new(opcode::FORGET, node, forget::SIZE).with(forget::COUNT, 1));
    }
    machine.restart_soundly();
    machine.settle();
    assert_eq!(machine.relay.load(), [0, 0, 0], "the relay keeps nodes, handles or jobs");
});
