//! What the jobs share.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::super::files::Files;
use super::super::journal::Journal;
use super::super::link::{JobId, Link};
use super::super::nodes::{NodeId, Nodes};
use super::super::record_locks::RecordLocks;
use super::super::turns::Turns;
use super::super::wire::{Errno, Reply, Request, errno, opcode};
use super::handshake::Agreement;
use super::recent::Recent;
use super::{Config, Kernel, Report};

/// The job that takes each new utility on.
pub const TAKEOVER: JobId = 0;
/// How long a request runs before the relay asks whether its caller is dying.
const SOON: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// No utility is connected.
    Down,
    /// A utility is being brought to where the last one was. Requests wait.
    Restoring,
    Serving,
    /// The utility is closing all files. Requests wait for its successor.
    Leaving,
}

/// Why the utility has to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closing {
    Restart,
    Unmounted,
}

/// What others need to know about the job for one of the kernel's requests.
pub struct Ticket {
    /// The kernel's number for the request, until that is answered.
    unique: Option<u64>,
    opcode: u32,
    pid: u32,
    since: Duration,
    /// The caller has had a signal.
    pub is_interrupted: bool,
    /// The call that does what the kernel asked for, while the utility has it.
    pub call: Option<u64>,
    /// That call may have taken effect in a utility that has ended.
    pub is_in_doubt: bool,
    /// The job goes on even if the kernel has been answered, or the relay's tables would be wrong.
    pub must_finish: bool,
}

impl Ticket {
    pub fn new(request: &Request, now: Duration) -> Self {
        let mut ticket = Self {
            unique: Some(request.unique()).filter(|&unique| unique != 0),
            opcode: request.opcode(),
            pid: request.caller().pid,
            since: now,
            is_interrupted: false,
            call: None,
            is_in_doubt: false,
            must_finish: false,
        };
        ticket.must_finish = ticket.is_release() || ticket.opcode == opcode::FLUSH;
        ticket
    }

    pub fn is_release(&self) -> bool {
        matches!(self.opcode, opcode::RELEASE | opcode::RELEASEDIR)
    }

    pub fn is_answered(&self) -> bool {
        self.unique.is_none()
    }

    /// A process that closes its files as it dies has no signal left to interrupt it.
    pub fn may_be_of_the_dying(&self) -> bool {
        !self.is_answered() && (self.is_interrupted || self.opcode == opcode::FLUSH)
    }
}

pub struct State {
    pub config: Config,
    pub kernel: Box<dyn Kernel>,
    pub now: Duration,
    pub reports: Vec<Report>,

    pub kernel_init: Option<Request>,
    /// What the first utility agreed on with the kernel.
    pub agreement: Option<Agreement>,
    pub phase: Phase,
    pub closing: Option<Closing>,
    /// The latest utility has stored every file in a drain. Journals may be kept for its successor.
    pub has_stored_all: bool,
    /// Counts the utilities that have ended.
    pub epoch: u64,
    pub down_since: Option<Duration>,
    pub is_overdue: bool,
    pub link: Link,
    /// The requests that the running utility lacks, and that the relay needs to go on hearing.
    pub unsupported: Vec<u32>,

    pub nodes: Nodes,
    pub files: Files,
    pub recent: Recent,

    pub tickets: BTreeMap<JobId, Ticket>,
    pub turns: Turns,
    pub woken: VecDeque<JobId>,
    /// How many jobs are at work with the running utility.
    pub working: usize,
}

impl State {
    pub fn new(config: Config, kernel: Box<dyn Kernel>) -> Self {
        Self {
            config,
            kernel,
            now: Duration::ZERO,
            reports: Vec::new(),
            kernel_init: None,
            agreement: None,
            phase: Phase::Down,
            closing: None,
            has_stored_all: false,
            epoch: 0,
            down_since: None,
            is_overdue: false,
            link: Link::default(),
            unsupported: Vec::new(),
            nodes: Nodes::default(),
            files: Files::default(),
            recent: Recent::default(),
            tickets: BTreeMap::new(),
            turns: Turns::default(),
            woken: VecDeque::new(),
            working: 0,
        }
    }

    pub fn wake(&mut self, job: JobId) {
        self.woken.push_back(job);
    }

    pub fn wake_all(&mut self) {
        self.woken.extend(self.tickets.keys());
        self.wake(TAKEOVER);
    }

    pub fn end_job(&mut self, job: JobId) {
        self.tickets.remove(&job);
        if self.closing.is_some() {
            self.wake(TAKEOVER);
        }
    }

    /// Tells whether requests may go to the utility.
    pub fn is_open(&self) -> bool {
        self.phase == Phase::Serving && self.closing != Some(Closing::Restart)
    }

    /// Answers a job's request, unless that has been done. Returns whether the kernel took it.
    pub fn answer(&mut self, job: JobId, answer: Result<Reply, Errno>) -> bool {
        let Some(unique) = self.tickets.get_mut(&job).and_then(|it| it.unique.take()) else {
            return false;
        };
        self.kernel.reply(&match answer {
            Ok(reply) => reply.into_message(unique, 0),
            Err(errno) => Reply::empty().into_message(unique, -errno),
        })
    }

    /// Answers a request without the utility. Its job ends when it next would wait for its turn.
    pub fn abandon(&mut self, job: JobId, errno: Errno) {
        let Some(ticket) = self.tickets.get(&job) else { return };
        let answer = match ticket {
            _ if ticket.is_release() => Ok(Reply::empty()),
            Ticket { is_in_doubt: true, .. } => Err(errno::IO),
            _ => Err(errno),
        };
        self.answer(job, answer);
        self.wake(job);
    }

    pub fn abandon_all(&mut self, errno: Errno) {
        for job in self.tickets.keys().copied().collect::<Vec<_>>() {
            self.abandon(job, errno);
        }
    }

    pub fn interrupt(&mut self, unique: u64) {
        let found = self.tickets.iter_mut().find(|(_, ticket)| ticket.unique == Some(unique));
        let Some((&job, ticket)) = found else { return };
        ticket.is_interrupted = true;
        match ticket.call {
            Some(call) => self.link.interrupt(call),
            // A lock is the one thing that a program waits for with an alarm.
            None if ticket.opcode == opcode::SETLKW && !ticket.is_in_doubt => {
                self.abandon(job, errno::INTR);
            }
            None => {}
        }
    }

    /// Lets killed processes go. The kernel would keep them until the utility answers.
    pub fn release_the_dying(&mut self) {
        let is_due =
            |ticket: &Ticket| ticket.may_be_of_the_dying() && self.now >= ticket.since + SOON;
        let due = self.tickets.iter().filter(|(_, ticket)| is_due(ticket));
        for (job, pid) in due.map(|(&job, ticket)| (job, ticket.pid)).collect::<Vec<_>>() {
            if self.kernel.is_dying(pid) {
                self.abandon(job, errno::INTR);
            }
        }
    }

    /// Returns when calls will have waited for too long, if they wait.
    pub fn deadline(&self) -> Option<Duration> {
        let since = self.down_since.filter(|_| !self.is_overdue)?;
        Some(since.saturating_add(self.config.wait_limit))
    }

    pub fn become_overdue(&mut self) {
        self.is_overdue = true;
        self.reports.push(Report::Overdue);
        // Each job refuses its own request, as some have a better answer than an error.
        self.wake_all();
    }

    pub fn disconnect(&mut self, unread: &[u64]) {
        if self.phase == Phase::Down {
            return;
        }
        (self.phase, self.epoch) = (Phase::Down, self.epoch + 1);
        self.down_since.get_or_insert(self.now);
        self.link.break_off(unread);
        self.unsupported.clear();
        self.nodes.disconnect();
        self.files.disconnect();
        self.wake_all();
    }

    /// Makes every later call on an open file fail. Its names are free for what the store has now.
    pub fn fail(&mut self, node: NodeId, errno: Errno, cause: &str) {
        let path = self.nodes.path(node);
        let is_named = self.nodes.get(node).is_some_and(|it| !it.names().is_empty());
        let Some(file) = self.files.by_node.get_mut(&node).filter(|it| it.failure.is_none()) else {
            return;
        };
        let has_writes = !file.journal().is_empty();
        (file.failure, file.locks, file.true_mode) = (Some(errno), RecordLocks::default(), None);
        let name = if is_named && file.hidden.is_none() { &path } else { "an unlinked file" };
        let loss = if has_writes { "has lost writes" } else { "has to be opened again" };
        let is_closed = |id| self.files.handles.get(id).is_none_or(|it| it.is_being_released);
        if has_writes && file.hidden.is_none() || !file.handles.iter().all(is_closed) {
            self.reports.push(Report::Lost(format!("{name} {loss}: {cause}")));
        }
        self.files.edit_journal(node, |journal| *journal = Journal::default());
        self.nodes.unbind_all(node, None);
    }
}
