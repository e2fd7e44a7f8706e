//! The relay: one job for each of the kernel's requests, and one that takes a new utility on.
//!
//! A job is an `async fn`, so that work of several calls reads from top to bottom. All run on the
//! caller's thread, and each is polled only when what it waits for has happened.
//!
//! | File | Job |
//! |-|-|
//! | `state`, `job` | What the jobs share; how a job calls the utility, and starts again after a crash |
//! | `requests` | Choosing a request's work, and those that are only passed on |
//! | `lookup`, `creation`, `removal` | Requests on names |
//! | `handles`, `writing`, `locking`, `directories` | Requests on open files |
//! | `takeover`, `handshake`, `restoration`, `recent` | Bringing a new utility to where the last one was |
//! | `notifications` | What a utility says unasked |

mod creation;
mod directories;
mod handles;
mod handshake;
mod job;
mod locking;
mod lookup;
mod notifications;
mod recent;
mod removal;
mod requests;
mod restoration;
mod state;
mod takeover;
mod writing;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

use super::journal::StoredBy;
use super::link::JobId;
use super::wire::{HANDLE, Reply, Request, errno, forget, interrupt, opcode};
use job::Job;
use state::{Closing, Phase, State, TAKEOVER, Ticket};

/// How long a call that may kill utilities keeps all others waiting.
const SUSPICION: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub stored_by: StoredBy,
    /// The most bytes in all files' journals.
    pub journal_limit: usize,
    /// The most data in one write. It is at most [`MAX_WRITE`](super::MAX_WRITE).
    pub max_write: usize,
    /// How long calls wait for a utility before they fail.
    pub wait_limit: Duration,
    /// If there is one, the only user beside root whose calls are taken.
    pub only_user: Option<u32>,
    /// A random number, which keeps this relay's hidden names apart from those of others.
    pub token: u64,
}

impl Config {
    /// Tells whether a request is a stranger's. Whoever has been given an open file may use it.
    fn keeps_out(&self, request: &Request) -> bool {
        let is_stranger = |user| ![0, user].contains(&request.caller().uid);
        self.only_user.is_some_and(is_stranger) && request.handle_field().is_none()
    }
}

/// The kernel's end of the connection.
pub trait Kernel {
    /// Returns whether the kernel has accepted the reply.
    fn reply(&mut self, message: &[u8]) -> bool;

    /// Must not wait, as a notification can need a lock that a waiting request holds.
    fn notify(&mut self, message: Vec<u8>);

    /// Tells whether a process has been killed, and only waits for its request.
    fn is_dying(&mut self, pid: u32) -> bool;
}

/// News for whoever runs the relay.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    /// A utility has taken over, and calls go on.
    Ready,
    /// A utility cannot serve this connection, for this reason.
    Refused(String),
    /// A utility does not work, for this reason. Another one may.
    Failed(String),
    /// Something that an application had is lost. The text names it.
    Lost(String),
    /// No utility has come in time, so calls fail until there is one.
    Overdue,
    /// The utility has stored everything and has been told to end.
    Drained,
}

pub struct Relay {
    state: Rc<RefCell<State>>,
    jobs: BTreeMap<JobId, Pin<Box<dyn Future<Output = ()>>>>,
    last_job: JobId,
    suspicious_since: Option<Duration>,
}

impl Relay {
    pub fn new(config: Config, kernel: Box<dyn Kernel>) -> Self {
        let state = Rc::new(RefCell::new(State::new(config, kernel)));
        let mut relay =
            Self { state, jobs: BTreeMap::new(), last_job: TAKEOVER, suspicious_since: None };
        let job = Job::new(TAKEOVER, &relay.state);
        relay.jobs.insert(TAKEOVER, Box::pin(async move { job.attend_utilities().await }));
        relay
    }

    /// Takes a request from the kernel.
    pub fn hear_kernel(&mut self, message: Vec<u8>) {
        let Some(request) = Request::parse(message) else { return };
        let mut state = self.state.borrow_mut();
        match request.opcode() {
            opcode::FORGET => state.nodes.forget(request.node(), request.get(forget::COUNT)),
            opcode::BATCH_FORGET => {
                let items = request.arguments().get(forget::SIZE..).unwrap_or_default();
                for item in items.chunks_exact(forget::ITEM_SIZE) {
                    state.nodes.forget(forget::ITEM_NODE.get(item), forget::ITEM_COUNT.get(item));
                }
            }
            opcode::INTERRUPT => state.interrupt(request.get(interrupt::UNIQUE)),
            opcode::INIT => {
                state.kernel_init = Some(request);
                state.wake(TAKEOVER);
            }
            _ if state.config.keeps_out(&request) => {
                state.kernel.reply(&Reply::empty().into_message(request.unique(), -errno::ACCES));
            }
            _ => {
                drop(state);
                self.spawn(request);
                return self.run();
            }
        }
        drop(state);
        self.run();
    }

    fn spawn(&mut self, request: Request) {
        self.last_job += 1;
        let mut state = self.state.borrow_mut();
        let ticket = Ticket::new(&request, state.now);
        if ticket.is_release()
            && let Some(handle) = state.files.handles.get_mut(&request.get(HANDLE))
        {
            handle.is_being_released = true;
        }
        state.tickets.insert(self.last_job, ticket);
        state.wake(self.last_job);
        let job = Job::new(self.last_job, &self.state);
        self.jobs.insert(self.last_job, Box::pin(async move { job.serve(request).await }));
    }

    /// Takes a message from the running utility. It may be anything.
    pub fn hear_utility(&mut self, message: Vec<u8>) {
        let Some(reply) = Reply::parse(message) else { return };
        let mut state = self.state.borrow_mut();
        if reply.unique() == 0 {
            state.pass_on(reply);
        } else if let Some(job) = state.link.receive(reply) {
            state.wake(job);
        }
        drop(state);
        self.run();
    }

    /// Gives the requests for the utility to `send`, until that returns `false` for lack of room.
    /// Returns whether it did.
    pub fn send(&mut self, send: impl FnMut([&[u8]; 2]) -> bool) -> bool {
        self.state.borrow_mut().link.send(send)
    }

    /// Begins with a new utility. The last one must have been disconnected.
    pub fn connect(&mut self) {
        let mut state = self.state.borrow_mut();
        (state.phase, state.has_stored_all) = (Phase::Restoring, false);
        state.closing = state.closing.filter(|&it| it == Closing::Unmounted);
        state.wake(TAKEOVER);
        drop(state);
        self.run();
    }

    /// Notes the utility's end. `unread` has the numbers of the requests that it had not read.
    pub fn disconnect(&mut self, unread: &[u64]) {
        self.state.borrow_mut().disconnect(unread);
        self.run();
    }

    /// Holds new calls back, and has the utility store and close everything, for a planned restart.
    pub fn drain(&mut self) {
        let mut state = self.state.borrow_mut();
        state.closing.get_or_insert(Closing::Restart);
        state.wake(TAKEOVER);
        drop(state);
        self.run();
    }

    /// Notes that the file system is unmounted. What is still open is stored and closed.
    pub fn finish(&mut self) {
        let mut state = self.state.borrow_mut();
        state.closing = Some(Closing::Unmounted);
        state.abandon_all(errno::NOTCONN);
        state.wake_all();
        let open = state.files.handles.iter().filter(|(_, handle)| !handle.is_being_released);
        let releases: Vec<_> = open.map(|(&id, it)| handles::release_request(id, it)).collect();
        drop(state);
        releases.into_iter().for_each(|request| self.spawn(request));
        self.run();
    }

    /// Reports each file whose changes would be lost if the relay ended now.
    pub fn give_up(&mut self) {
        let mut state = self.state.borrow_mut();
        if state.has_stored_all {
            return;
        }
        let unstored = state.files.by_node.iter().filter(|(_, file)| !file.journal().is_empty());
        for node in unstored.map(|(&node, _)| node).collect::<Vec<_>>() {
            state.fail(node, errno::IO, "the volume was unmounted before it was stored");
        }
    }

    /// Sets the time, as a span since any fixed moment. Call it before the relay hears anything.
    pub fn set_time(&mut self, now: Duration) {
        self.state.borrow_mut().now = now;
    }

    /// Tells whether [`Relay::tick`] should be called a few times in each second.
    pub fn needs_ticks(&self) -> bool {
        let state = self.state.borrow();
        state.deadline().is_some()
            || state.link.has_suspects()
            || state.tickets.values().any(Ticket::may_be_of_the_dying)
    }

    pub fn tick(&mut self) {
        let mut state = self.state.borrow_mut();
        let now = state.now;
        self.suspicious_since =
            state.link.has_suspects().then(|| self.suspicious_since.unwrap_or(now));
        if self.suspicious_since.is_some_and(|since| now >= since + SUSPICION) {
            state.link.acquit();
        }
        if state.deadline().is_some_and(|deadline| now >= deadline) {
            state.become_overdue();
        }
        state.release_the_dying();
        drop(state);
        self.run();
    }

    pub fn take_reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.state.borrow_mut().reports)
    }

    /// Tells whether the utility has a request to answer.
    pub fn awaits_reply(&self) -> bool {
        self.state.borrow().link.has_calls()
    }

    /// Gives back the memory that a burst has left unused.
    pub fn shrink(&mut self) {
        let mut state = self.state.borrow_mut();
        state.link.shrink();
        state.nodes.shrink();
    }

    /// Counts the nodes, the handles and the jobs that the relay keeps for the kernel.
    pub fn load(&self) -> [usize; 3] {
        let state = self.state.borrow();
        [state.nodes.len() - 1, state.files.handles.len(), state.tickets.len()]
    }

    /// Runs the jobs until each waits.
    fn run(&mut self) {
        let mut context = Context::from_waker(Waker::noop());
        loop {
            let Some(id) = self.state.borrow_mut().woken.pop_front() else { break };
            if self.jobs.get_mut(&id).is_some_and(|job| job.as_mut().poll(&mut context).is_ready())
            {
                self.jobs.remove(&id);
                self.state.borrow_mut().end_job(id);
            }
        }
        let state = &mut *self.state.borrow_mut();
        for (node, count) in state.nodes.forgotten.drain(..) {
            state.link.forget(node, count);
        }
    }
}
