//! The relay's process: it moves messages between the kernel, `fuse::Relay` and a utility.
//!
//! `relay STORED_BY JOURNAL_BYTES WAIT_MILLISECONDS [leave-cgroup] [unprivileged] [only=UID]`, with a
//! listening socket on stdin. It runs on the node and outlives both the utility's pod and the driver.

mod calls;
mod confinement;
mod device;
mod driver;
mod pace;
mod session;

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use crate::fuse::{Config, MAX_WRITE, Relay, Report, StoredBy};
use crate::protocol::Message;
use crate::sys::{self, POLLIN, PollFd};
use calls::Inbox;
use device::Device;
use driver::Driver;
use pace::Pace;
use session::{Session, Signal, Stage};

const TICK: Duration = Duration::from_millis(250);
/// How long the relay has to be idle before it gives memory back.
const REST: Duration = Duration::from_secs(1);
/// How long the relay polls for requests and replies before it looks at its other descriptors.
const BURST: Duration = Duration::from_millis(1);
/// The most data in a write that fits into a socket whose buffer has the usual size.
const SMALL_WRITE: usize = 128 << 10;

pub fn main(arguments: &[OsString]) -> io::Result<()> {
    let arguments: Vec<_> = arguments.iter().filter_map(|it| it.to_str()).collect();
    let [stored_by, journal_limit, wait_limit, rest @ ..] = &arguments[..] else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let is_unprivileged = rest.contains(&"unprivileged");
    let config = Config {
        stored_by: StoredBy {
            fsync: stored_by.contains("fsync"),
            close: stored_by.contains("close"),
        },
        journal_limit: journal_limit.parse().map_err(io::Error::other)?,
        max_write: if is_unprivileged { SMALL_WRITE } else { MAX_WRITE },
        only_user: rest.iter().find_map(|it| it.strip_prefix("only=")?.parse().ok()),
        wait_limit: Duration::from_millis(wait_limit.parse().map_err(io::Error::other)?),
        token: RandomState::new().hash_one(std::process::id()),
    };
    sys::detach();
    if is_unprivileged {
        confinement::enter_as_user()?;
    } else {
        confinement::enter(rest.contains(&"leave-cgroup"))?;
    }
    let mut driver = Driver::accept()?;
    // The driver waits for the parent, and so has no child to reap.
    if !calls::fork_into_background()? {
        return Ok(());
    }
    calls::keep_freed_memory();
    let Some((Message::Hold(connection), Some(device))) = driver.await_first_message()? else {
        return Ok(());
    };
    let device = Device::new(device)?;
    let relay = Relay::new(config, Box::new(device.clone()));
    let (links, inbox) = Default::default();
    let (session, unmounted_at, start) = (None, None, Instant::now());
    let (wait_limit, pace) = (config.wait_limit, Pace::new(start));
    Process {
        relay,
        connection,
        device,
        driver,
        session,
        links,
        first_stage: Stage::TakingOver,
        inbox,
        pace,
        start,
        wait_limit,
        unmounted_at,
    }
    .run()
}

struct Process {
    relay: Relay,
    /// The driver's id for the connection.
    connection: u32,
    device: Device,
    driver: Driver,
    session: Option<Session>,
    /// The descriptors for the next session that have come so far.
    links: Vec<OwnedFd>,
    first_stage: Stage,
    inbox: Inbox,
    pace: Pace,
    start: Instant,
    wait_limit: Duration,
    unmounted_at: Option<Instant>,
}

impl Process {
    fn run(mut self) -> io::Result<()> {
        let (mut last_tick, mut is_rested, mut is_polling) = (self.start, true, false);
        while !self.is_done() {
            let [socket, lifeline, own] = Session::waits(self.session.as_ref());
            let [listener, driver] = self.driver.waits();
            let device =
                PollFd::new(self.unmounted_at.is_none().then(|| self.device.as_fd()), POLLIN);
            let mut waits = [device, socket, lifeline, own, listener, driver];
            let ticks = self.relay.needs_ticks() || self.unmounted_at.is_some();
            let retry = self.session.as_ref().and_then(Session::patience);
            let limit = retry.or(ticks.then_some(TICK)).or((!is_rested).then_some(REST));
            sys::wait(&mut waits, if is_polling { Some(Duration::ZERO) } else { limit })?;
            let now = Instant::now();
            let [device, socket, lifeline, own, listener, driver] = waits.map(|it| it.revents != 0);

            self.relay.set_time(now - self.start);
            let reply = socket.then(|| self.hear_utility()).flatten();
            let request = device.then(|| self.hear_kernel(now)).flatten();
            if own && let Some(session) = &mut self.session {
                session.hear_own_mount(&mut self.inbox);
            }
            if lifeline {
                self.hear_lifeline();
            }
            if driver && self.hear_driver() == Some(Message::Kill) {
                break;
            }
            if listener {
                self.greet_driver();
            }
            if now >= last_tick + TICK {
                self.relay.tick();
                last_tick = now;
            }
            self.speak();

            let is_idle = !(device || socket || lifeline || is_polling) && retry.is_none();
            if is_idle && !is_rested {
                self.rest();
            }
            is_rested = is_idle;
            if let Some(length) = reply.max(request) {
                is_polling = self.pace.heard(length, Instant::now());
            }
            is_polling = is_polling && self.poll_for_a_burst();
        }
        self.relay.give_up();
        self.pass_reports_on();
        Ok(())
    }

    /// Moves messages without sleeping, as long as that pays. Returns whether it still does.
    fn poll_for_a_burst(&mut self) -> bool {
        let mut now = Instant::now();
        let end = now + BURST;
        let mut pays = true;
        while pays && now < end {
            // One read costs less than a `poll` and then a read.
            let reply = self.relay.awaits_reply().then(|| self.hear_utility()).flatten();
            if let Some(length) = reply.max(self.hear_kernel(now)) {
                self.speak();
                now = Instant::now();
                self.pace.hit();
                pays = self.pace.heard(length, now);
            } else {
                // The process that has to answer may be waiting for this very core.
                thread::yield_now();
                let began = std::mem::replace(&mut now, Instant::now());
                pays = self.pace.miss(began, now);
            }
        }
        pays
    }

    /// Tells whether there is nothing left to serve, and nobody to end this process. News of a loss
    /// waits a while for a driver.
    fn is_done(&mut self) -> bool {
        let Some(since) = self.unmounted_at else { return false };
        if self.session.is_some() || self.driver.is_connected() {
            return false;
        }
        self.relay.give_up();
        self.pass_reports_on();
        !self.driver.has_unheard_loss() || since.elapsed() > self.wait_limit
    }

    /// Takes a request, if there is one, and returns its length.
    fn hear_kernel(&mut self, now: Instant) -> Option<usize> {
        let read = self.inbox.read(self.device.as_fd());
        if read.as_ref().is_err_and(calls::is_unmounted) {
            self.finish(now);
        }
        let request = read.ok()?;
        let length = request.len();
        self.relay.hear_kernel(request);
        Some(length)
    }

    /// Has everything stored, and the utility told to end, as the volume has no users any more.
    fn finish(&mut self, now: Instant) {
        if self.unmounted_at.is_none() {
            self.unmounted_at = Some(now);
            self.driver.queue(Message::Aborted);
            self.relay.finish();
            self.speak();
        }
    }

    /// Takes a message, if there is one, and returns its length.
    fn hear_utility(&mut self) -> Option<usize> {
        let message = self.session.as_mut()?.receive(&mut self.inbox)?;
        let length = message.len();
        self.relay.hear_utility(message);
        Some(length)
    }

    fn hear_lifeline(&mut self) {
        match self.session.as_ref().and_then(Session::signal) {
            Some(Signal::Drain { stops_short }) => {
                self.session.iter_mut().for_each(|session| session.stops_short = stops_short);
                self.relay.drain();
            }
            Some(Signal::Ended) => self.end_session(),
            None => {}
        }
    }

    fn end_session(&mut self) {
        let Some(mut session) = self.session.take() else { return };
        let unread = session.take_back_unread();
        while let Some(message) = session.receive(&mut self.inbox) {
            self.relay.hear_utility(message);
        }
        self.relay.disconnect(&unread);
        self.pass_reports_on();
    }

    /// Takes a message from the driver. Returns it, unless it has been dealt with.
    fn hear_driver(&mut self) -> Option<Message> {
        let (message, fd) = self.driver.receive()?;
        match (message, &mut self.session) {
            (Message::HoldBack, _) => self.first_stage = Stage::HeldBack,
            (Message::Finish, _) => self.finish(Instant::now()),
            (Message::Link(generation), _) => self.link(generation, fd),
            (Message::OwnMount, Some(session)) => session.serve_own_mount(fd?),
            (Message::GoOn, Some(session)) if session.stage == Stage::HeldBack => {
                session.stage = Stage::TakingOver;
            }
            (other, _) => return Some(other),
        }
        None
    }

    fn link(&mut self, generation: u32, fd: Option<OwnedFd>) {
        self.links.extend(fd);
        if self.links.len() == Session::DESCRIPTORS
            && let Ok(descriptors) = std::mem::take(&mut self.links).try_into()
        {
            self.end_session();
            let stage = std::mem::replace(&mut self.first_stage, Stage::TakingOver);
            self.session = Some(Session::new(generation, stage, descriptors));
            self.relay.connect();
            if self.unmounted_at.is_some() {
                // The driver that was told may have been killed.
                self.driver.queue(Message::Aborted);
            }
        }
    }

    fn greet_driver(&mut self) {
        self.links.clear();
        // One that has been drained for its `preUnmount` has to be left to finish that.
        let serves = |it: &&Session| matches!(it.stage, Stage::Serving | Stage::Drained);
        let serving = self.session.as_ref().filter(serves).map(|it| it.generation);
        self.driver.greet(self.connection, self.device.as_fd(), serving);
    }

    fn speak(&mut self) {
        self.pass_reports_on();
        let Some(session) = &mut self.session else { return };
        if session.stage == Stage::Drained && (!session.stops_short || self.unmounted_at.is_some())
        {
            session.stage = Stage::Closing;
            self.driver.queue(Message::Drained);
            self.driver.flush();
        }
        session.send(&mut self.relay);
    }

    fn pass_reports_on(&mut self) {
        for report in self.relay.take_reports() {
            let message = match (report, &mut self.session) {
                (Report::Lost(what), _) => Message::Lost(what),
                (Report::Overdue, _) => Message::Overdue,
                (_, None) => continue,
                (Report::Refused(reason), Some(session)) => {
                    Message::Unfit(session.generation, reason)
                }
                (Report::Failed(reason), Some(session)) => {
                    Message::Failed(session.generation, reason)
                }
                (Report::Ready, Some(session)) => {
                    session.stage = Stage::Serving;
                    Message::Ready(session.generation)
                }
                (Report::Drained, Some(session)) => {
                    session.set_drained();
                    continue;
                }
            };
            self.driver.queue(message);
        }
        self.driver.flush();
    }

    fn rest(&mut self) {
        self.relay.shrink();
        self.inbox = Inbox::default();
        calls::give_back_freed_memory();
    }
}
