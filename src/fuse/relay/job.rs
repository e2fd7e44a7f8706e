//! How a job waits, calls the utility, and starts again after a crash.

use std::cell::{Cell, RefCell, RefMut};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use super::super::files::{HandleId, Remote};
use super::super::link::{JobId, Outcome};
use super::super::nodes::NodeId;
use super::super::turns::{Access, Subject};
use super::super::wire::{Caller, Errno, Reply, Request, errno, opcode};
use super::state::{Phase, State, TAKEOVER, Ticket};

/// After this many deaths of a utility that had read it, a call goes alone.
const DEATHS_OF_A_SUSPECT: usize = 2;
/// After this many, it fails.
const MOST_DEATHS: usize = 4;

/// Why a step has not succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The utility has ended, so the work starts again with its successor.
    Crash,
    Errno(Errno),
}

pub type Step<T> = Result<T, Fault>;

impl From<Errno> for Fault {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

/// Parts an error that a job can handle from a crash, which it must pass on.
pub fn survived<T>(step: Step<T>) -> Step<Result<T, Errno>> {
    match step {
        Ok(value) => Ok(Ok(value)),
        Err(Fault::Errno(errno)) => Ok(Err(errno)),
        Err(Fault::Crash) => Err(Fault::Crash),
    }
}

pub struct Job {
    pub id: JobId,
    state: Rc<RefCell<State>>,
    /// On whose behalf it looks names up.
    pub caller: Cell<Caller>,
    /// The epoch of the utility whose numbers it has.
    epoch: Cell<u64>,
    /// The node that it is restoring, so that one file's deaths do not count against the next.
    pub subject: Cell<NodeId>,
    /// The subject and the opcode of each call that a utility has died with.
    deaths: RefCell<Vec<(NodeId, u32)>>,
}

/// Keeps a node from being dropped.
pub struct Hold<'a> {
    job: &'a Job,
    pub node: NodeId,
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.job.state().nodes.let_go(self.node);
    }
}

pub struct Turn<'a> {
    job: &'a Job,
    subject: Subject,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.job.state();
        let next = state.turns.leave(&self.subject, self.job.id);
        state.woken.extend(next);
    }
}

impl Job {
    pub fn new(id: JobId, state: &Rc<RefCell<State>>) -> Self {
        let (caller, epoch, subject, deaths) = Default::default();
        Self { id, state: Rc::clone(state), caller, epoch, subject, deaths }
    }

    pub fn state(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    /// Reads or changes the job's ticket. The takeover has none.
    pub fn ticket<T: Default>(&self, visit: impl FnOnce(&mut Ticket) -> T) -> T {
        self.state().tickets.get_mut(&self.id).map(visit).unwrap_or_default()
    }

    pub fn is_in_doubt(&self) -> bool {
        self.ticket(|ticket| ticket.is_in_doubt)
    }

    pub fn answer(&self, reply: Reply) -> bool {
        self.state().answer(self.id, Ok(reply))
    }

    /// Waits until `check` returns something. Whatever can change its mind has to wake the job.
    pub async fn until<T>(&self, mut check: impl FnMut(&mut State) -> Option<T>) -> T {
        poll_fn(|_| check(&mut self.state()).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// As [`Job::until`], for as long as somebody waits for the job.
    async fn patiently(&self, mut is_ready: impl FnMut(&State) -> bool) -> Result<(), Errno> {
        self.until(|state| {
            let Some(ticket) = state.tickets.get(&self.id) else {
                return is_ready(state).then_some(Ok(()));
            };
            if ticket.must_finish {
                if state.is_overdue && !ticket.is_answered() {
                    state.abandon(self.id, errno::NOTCONN);
                }
            } else if ticket.is_answered() || state.is_overdue {
                return Some(Err(if ticket.is_in_doubt { errno::IO } else { errno::NOTCONN }));
            }
            is_ready(state).then_some(Ok(()))
        })
        .await
    }

    pub fn hold(&self, node: NodeId) -> Hold<'_> {
        self.state().nodes.hold(node);
        self.own_hold(node)
    }

    /// Takes charge of a hold that has been counted already.
    pub fn own_hold(&self, node: NodeId) -> Hold<'_> {
        Hold { job: self, node }
    }

    pub async fn turn(&self, subject: Subject, access: Access) -> Result<Turn<'_>, Errno> {
        let has_come = self.state().turns.ask(&subject, self.id, access);
        let turn = Turn { job: self, subject };
        if !has_come {
            self.patiently(|state| state.turns.has(&turn.subject, self.id)).await?;
        }
        Ok(turn)
    }

    /// Takes a turn that every job keeps for one call only. That wait cannot fail, so a caller that
    /// is killed in it costs no file its restoration.
    pub async fn turn_for_call(&self, subject: Subject, access: Access) -> Turn<'_> {
        self.state().turns.ask(&subject, self.id, access);
        let turn = Turn { job: self, subject };
        self.until(|state| state.turns.has(&turn.subject, self.id).then_some(())).await;
        turn
    }

    /// Does `work` with the running utility, and again with each successor until it is not cut
    /// short. Take turns before this, as a drain waits for all work to end.
    pub async fn attempt<T>(&self, mut work: impl AsyncFnMut() -> Step<T>) -> Result<T, Errno> {
        let result = loop {
            self.patiently(State::is_open).await?;
            if let Ok(result) = self.work(&mut work).await {
                break result;
            }
        };
        self.ticket(|ticket| ticket.is_in_doubt = false);
        result
    }

    /// As [`Job::attempt`], for work that means nothing to a successor, and so waits for none.
    pub async fn attempt_once(&self, work: impl AsyncFnMut() -> Step<()>) -> Result<(), Errno> {
        self.patiently(|state| state.is_open() || state.phase == Phase::Down).await?;
        let is_open = self.state().is_open();
        if is_open { self.work(work).await.unwrap_or(Ok(())) } else { Ok(()) }
    }

    async fn work<T>(&self, mut work: impl AsyncFnMut() -> Step<T>) -> Step<Result<T, Errno>> {
        self.begin();
        self.set_working(true);
        let step = work().await;
        self.set_working(false);
        survived(step)
    }

    /// Begins to use the numbers of the running utility.
    pub fn begin(&self) {
        self.epoch.set(self.state().epoch);
    }

    /// Fails if the utility that the job began with has ended.
    pub fn check_epoch(&self) -> Step<()> {
        if self.epoch.get() == self.state().epoch { Ok(()) } else { Err(Fault::Crash) }
    }

    fn set_working(&self, is_working: bool) {
        let mut state = self.state();
        state.working = if is_working { state.working + 1 } else { state.working - 1 };
        if state.closing.is_some() {
            state.wake(TAKEOVER);
        }
    }

    /// Makes a call that can be repeated. The request has the utility's numbers.
    pub async fn call(&self, request: Request) -> Step<Reply> {
        self.exchange(request, false).await
    }

    /// Makes the call that does what the kernel asked for. After a crash, [`Job::is_in_doubt`]
    /// tells whether it may have taken effect.
    pub async fn perform(&self, request: Request) -> Step<Reply> {
        self.exchange(request, true).await
    }

    async fn exchange(&self, request: Request, is_main: bool) -> Step<Reply> {
        self.check_epoch()?;
        let (code, cause) = (request.opcode(), (self.subject.get(), request.opcode()));
        let deaths = self.deaths.borrow().iter().filter(|&&it| it == cause).count();
        if deaths >= MOST_DEATHS {
            return Err(errno::IO.into());
        }
        let unique = self.state().link.call(self.id, request, deaths >= DEATHS_OF_A_SUSPECT);
        // Other calls go through, as their callers have mostly forgotten the signal by now.
        if is_main
            && self.ticket(|it| it.call.replace(unique).is_none() && it.is_interrupted)
            && code == opcode::SETLKW
        {
            self.state().link.interrupt(unique);
        }
        // The wait for a lock must not hold up a drain.
        let is_idle = code == opcode::SETLKW;
        if is_idle {
            self.set_working(false);
        }
        let outcome = self.until(|state| state.link.take_outcome(unique)).await;
        if is_idle {
            self.set_working(true);
        }
        self.ticket(|ticket| {
            ticket.call = None;
            ticket.is_in_doubt |= is_main && matches!(outcome, Outcome::InDoubt);
        });
        match outcome {
            Outcome::Answered(reply) => Ok(reply.into_result(code)?),
            Outcome::Unread => Err(Fault::Crash),
            Outcome::InDoubt => {
                if !matches!(code, opcode::SETLKW | opcode::INIT | opcode::DESTROY) {
                    self.deaths.borrow_mut().push(cause);
                }
                Err(Fault::Crash)
            }
        }
    }

    /// Forgets the deaths that were counted for the present subject, which has come through.
    pub fn acquit(&self) {
        self.deaths.borrow_mut().retain(|&(subject, _)| subject != self.subject.get());
    }

    /// Returns the running utility's number for a handle that it has open.
    pub fn remote_handle(&self, id: HandleId) -> Step<u64> {
        self.check_epoch()?;
        match self.state().files.handles.get(&id).map(|handle| handle.remote) {
            Some(Remote::Open(number)) => Ok(number),
            Some(Remote::Stateless) => Ok(0),
            Some(Remote::Closed) | None => Err(errno::BADF.into()),
        }
    }

    /// Gives a request the running utility's numbers, for which this may have to restore its file.
    pub async fn address(&self, request: &Request) -> Step<Request> {
        let remote = self.reach(request.node()).await?;
        self.address_to(remote, request)
    }

    /// As [`Job::address`], for a file that is restored and has the number `remote`.
    pub fn address_to(&self, remote: u64, request: &Request) -> Step<Request> {
        let request = request.clone().on(remote);
        let Some(field) = request.handle_field() else { return Ok(request) };
        let handle = self.remote_handle(request.get(field))?;
        Ok(request.with(field, handle))
    }

    /// Returns the running utility's number for a node, whose file is restored if it is open.
    pub async fn reach(&self, node: NodeId) -> Step<u64> {
        let (is_ready, remote) = {
            let state = self.state();
            let file = state.files.by_node.get(&node);
            let is_ready = file.is_none_or(|file| file.is_restored && file.failure.is_none());
            (is_ready, state.nodes.get(node).and_then(|node| node.remote()))
        };
        match remote {
            Some(remote) if is_ready => Ok(remote),
            // On the heap, so that the rare path does not make every job large.
            _ => Box::pin(self.restore_and_connect(node)).await,
        }
    }

    async fn restore_and_connect(&self, node: NodeId) -> Step<u64> {
        self.restore(node).await?;
        self.connect(node).await
    }
}
