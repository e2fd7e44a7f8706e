//! The relay between a model of the kernel and a model of a utility, with no mount.
//!
//! Several programs do random operations through the relay, and the same on a plain folder. The
//! utility crashes before or after any request, and loses its replies and its buffers. Every
//! result has to be that of the plain folder, and so does the store in the end.

mod first_lookups;
mod kernel;
mod program;
mod store;
mod utility;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

use fastrand::Rng;

use super::wire::{Request, feature, init, opcode};
use super::{Config, MAX_WRITE, Relay, Report, StoredBy};
use kernel::Queues;
use program::Program;
use store::Store;
use utility::Utility;

const PROGRAMS: usize = 3;
const ROUNDS: usize = 150;
/// One more could make a request fail for killing utilities.
const CRASHES_IN_A_ROUND: u32 = 3;

struct Machine {
    random: Rng,
    queues: Rc<RefCell<Queues>>,
    relay: Relay,
    utility: Utility,
    /// What the utility has not read, what it has read, and its replies that it has not sent.
    unread: VecDeque<Request>,
    read: Vec<Request>,
    replies: Vec<Vec<u8>>,
    crashes: u32,
}

impl Machine {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let stored_by =
            [StoredBy::WRITE, StoredBy::FSYNC, StoredBy::CLOSE, StoredBy::BOTH][seed as usize % 4];
        // Only an fsync can make room in the journal.
        let journal_limit = if stored_by.close || random.bool() { usize::MAX / 2 } else { 2000 };
        let config = Config {
            stored_by,
            journal_limit,
            max_write: MAX_WRITE,
            only_user: None,
            wait_limit: Duration::MAX,
            token: seed,
        };
        let queues = Rc::new(RefCell::new(Queues::default()));
        let mut relay = Relay::new(config, Box::new(Rc::clone(&queues)));
        let utility = Utility::new(Store::new(random.bool()), stored_by, random.fork());
        let offer =
            Request::new(opcode::INIT, 0, init::SIZE).with(init::MAJOR, 7).with(init::MINOR, 38);
        let features =
            feature::READDIRPLUS | if random.bool() { feature::ATOMIC_TRUNCATE } else { 0 };
        queues.borrow_mut().has_atomic_truncate = features & feature::ATOMIC_TRUNCATE != 0;
        queues.borrow_mut().send(offer.with(init::FLAGS, features));
        relay.connect();
        let (unread, read, replies) = Default::default();
        Self { random, queues, relay, utility, unread, read, replies, crashes: 0 }
    }

    /// Moves one message, if there is any.
    fn step(&mut self) -> bool {
        self.relay.send(|parts| {
            self.unread.extend(Request::parse(parts.concat()));
            true
        });
        let from_kernel = self.queues.borrow().requests.len();
        let waiting = [from_kernel, self.unread.len(), self.read.len(), self.replies.len()];
        let places: Vec<_> = (0..waiting.len()).filter(|&place| waiting[place] > 0).collect();
        let Some(place) = self.random.choice(places) else { return false };
        let index = self.random.usize(..waiting[place]);
        match place {
            0 => {
                let request = self.queues.borrow_mut().requests.pop_front().unwrap();
                self.relay.hear_kernel(request);
            }
            1 => self.read.extend(self.unread.pop_front()),
            2 => self.replies.extend(self.utility.serve(&self.read.remove(index))),
            _ => self.relay.hear_utility(self.replies.remove(index)),
        }
        true
    }

    fn crash(&mut self) {
        for request in std::mem::take(&mut self.read) {
            if request.opcode() == opcode::WRITE && self.random.bool() {
                let part = self.random.usize(..=request.data().len());
                self.utility.serve(&request.up_to(part));
            }
        }
        self.replies.clear();
        let unread: Vec<_> = self.unread.drain(..).map(|request| request.unique()).collect();
        self.relay.disconnect(&unread);
        self.utility.crash();
        self.relay.connect();
    }

    /// Lets each program do a few operations, until nothing moves any more.
    fn round(&mut self, work: Vec<impl Future<Output = ()>>) {
        let mut work: Vec<_> = work.into_iter().map(Box::pin).collect();
        let mut context = Context::from_waker(Waker::noop());
        let (last_crash, rarity) = (self.crashes + CRASHES_IN_A_ROUND, self.random.u32(2..60));
        loop {
            work.retain_mut(|program| program.as_mut().poll(&mut context).is_pending());
            if self.crashes < last_crash && self.random.u32(..rarity) == 0 {
                self.crashes += 1;
                self.crash();
            } else if self.random.u32(..500) == 0 {
                self.relay.drain();
            }
            let has_moved = self.step();
            let reports = self.relay.take_reports();
            assert!(
                reports.iter().all(|it| matches!(it, Report::Ready | Report::Drained)),
                "{reports:?}"
            );
            if reports.contains(&Report::Drained) {
                self.utility.assert_all_is_closed();
                self.crash();
            } else if !has_moved {
                return assert!(work.is_empty(), "a program waits for ever");
            }
        }
    }
}

/// Plays one seed, and returns its number of crashes.
fn play(seed: u64) -> u32 {
    println!("seed {seed}");
    let (mut machine, plain) = (Machine::new(seed), tempfile::tempdir().unwrap());
    let new = |number| Program::new(number, plain.path(), &machine.queues, machine.random.fork());
    let mut programs: Vec<_> = (0..PROGRAMS).map(new).collect();
    for _ in 0..ROUNDS {
        machine.round(programs.iter_mut().map(Program::work).collect());
    }
    machine.round(programs.iter_mut().map(Program::exit).collect());
    machine.utility.assert_all_is_closed();
    machine.crash();
    while machine.step() {}
    machine.utility.store.assert_equals(plain.path());
    assert_eq!(machine.relay.load(), [0, 0, 0], "the relay keeps nodes, handles or jobs");
    machine.utility.assert_all_is_forgotten();
    machine.crashes
}

/// Set `MODEL_CRASHES` for a longer run, and `MODEL_SEED` to start at the seed that a failure names.
#[test]
fn no_program_can_tell_the_relay_from_a_plain_folder() {
    let read = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (mut left, mut seed): (u64, u64) = (read("MODEL_CRASHES", 10_000), read("MODEL_SEED", 0));
    while left > 0 {
        left = left.saturating_sub(play(seed).into());
        seed += 1;
    }
}

#[test]
fn an_unlinked_file_that_is_closed_during_a_takeover_is_no_loss() {
    play(1069);
}

#[test]
fn a_rename_over_a_full_directory_does_not_hide_its_latest_names() {
    play(1090);
}

#[test]
fn a_rename_that_was_never_read_leaves_both_files_their_own_names() {
    play(9163);
}
