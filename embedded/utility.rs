//! One run of a mount utility, with all the processes that it starts.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use crate::lifeline::Lifeline;
use crate::processes::{self, memory_kills, signal_descendants};
use crate::tail::Output;
use crate::{seccomp, sys};

/// How long killed processes may take to end before they count as stuck.
const KILL_TIME: Duration = Duration::from_millis(100);
/// The pause before that is said again.
const STUCK_PAUSE: Duration = Duration::from_secs(1);

pub struct Utility {
    pub generation: u32,
    main: u32,
    /// The exit status of the main process or, if that succeeded, of the first that failed after
    /// it.
    status: Option<ExitStatus>,
    pub output: Output,
    /// The id and a pidfd of each process that has the FUSE descriptor.
    servers: Vec<(u32, OwnedFd)>,
    /// It mounted, and no server was found. That may have been dying by then.
    has_unknown_server: bool,
    /// The processes that were dying at the last check.
    dying: Vec<u32>,
    pub lifeline: Option<Lifeline>,
    /// The pod's count of OOM kills when this run started.
    memory_kills: u64,
    /// Once its processes are being killed, when they will count as stuck.
    doom: Option<Instant>,
    /// Its mount has not answered yet.
    pub is_starting: bool,
    pub is_finishing: bool,
    pub is_terminating: bool,
}

impl Utility {
    pub fn start(
        generation: u32,
        (program, arguments): (&OsString, &[OsString]),
        environment: Vec<(OsString, OsString)>,
        is_relayed: bool,
    ) -> io::Result<Self> {
        let mut command = Command::new(program);
        let output = Output::of(command.args(arguments).envs(environment))?;
        if is_relayed {
            seccomp::forbid_spliced_replies(&mut command);
        }
        let memory_kills = memory_kills();
        Ok(Self {
            generation,
            main: sys::unblocking_signals(&mut command).spawn()?.id(),
            status: None,
            output,
            servers: Vec::new(),
            has_unknown_server: false,
            dying: Vec::new(),
            lifeline: None,
            memory_kills,
            doom: None,
            is_starting: true,
            is_finishing: false,
            is_terminating: false,
        })
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let lifeline = self.lifeline.as_ref().and_then(Lifeline::fd);
        self.server_fds().chain(self.output.fd()).chain(lifeline)
    }

    fn server_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.servers.iter().map(|(_, process)| process.as_fd())
    }

    /// Returns how long the supervisor may sleep before it has to look at the utility again.
    pub fn patience(&self) -> Option<Duration> {
        let doom = self.doom.map(|at| at.saturating_duration_since(Instant::now()));
        doom.into_iter().chain(self.lifeline.as_ref().and_then(Lifeline::patience)).min()
    }

    pub fn last_output(&self) -> String {
        let output = self.output.tail.text();
        if memory_kills() > self.memory_kills {
            return format!("it ran out of memory; raise the Mounter's limits.memory\n{output}");
        }
        output
    }

    /// Ties the utility's life to the processes that serve the mount, since a script around them
    /// may outlive them. Returns a copy of their descriptor, where that is allowed.
    pub fn watch_servers(&mut self) -> Option<OwnedFd> {
        self.servers.clear();
        let socket = self.lifeline.as_ref().map(|it| format!("socket:[{}]", it.socket));
        let (file, mut device) = (socket.as_deref().unwrap_or("dev/fuse"), None);
        for pid in processes::descendants() {
            if let Some(number) = processes::descriptor_of(pid, file)
                && let Ok(server) = sys::open_process(pid)
            {
                device = device.or_else(|| sys::copy_descriptor(&server, number).ok());
                self.servers.push((pid, server));
            }
        }
        self.has_unknown_server = self.servers.is_empty();
        device.filter(|_| socket.is_none())
    }

    /// Tells whether the main process still runs, and leaves the serving to others.
    pub fn has_forked(&self) -> bool {
        self.status.is_none() && self.servers.iter().all(|&(pid, _)| pid != self.main)
    }

    /// Lets the utility take its time, as its volume is being unmounted.
    pub fn finish(&mut self) {
        self.is_finishing = true;
        self.unwatch_servers();
    }

    /// Lets the servers end without the rest, which may be storing their data.
    pub fn unwatch_servers(&mut self) {
        self.servers.clear();
        self.has_unknown_server = false;
    }

    /// Finds a server that has died and cannot end. It waits for its own mount, and so for itself.
    pub fn check(&mut self) {
        let servers = Vec::from_iter(self.servers.iter().map(|&(pid, _)| pid));
        let watched = if servers.is_empty() { processes::descendants() } else { servers };
        let dying = Vec::from_iter(watched.iter().copied().filter(|&it| processes::is_dying(it)));
        // Until one is known, any process may be the server, or a step of a script that ends.
        let has_lingerer = (self.is_starting || self.has_unknown_server)
            && dying.iter().any(|it| self.dying.contains(it));
        if has_lingerer || !dying.is_empty() && dying == watched {
            self.kill();
        }
        self.dying = dying;
    }

    /// Tells, now and then, that processes have outlasted their kill.
    pub fn is_stuck(&mut self) -> bool {
        let now = Instant::now();
        self.doom.as_mut().filter(|at| **at <= now).map(|at| *at = now + STUCK_PAUSE).is_some()
    }

    pub fn kill(&mut self) {
        self.doom.get_or_insert(Instant::now() + KILL_TIME);
    }

    pub fn terminate(&mut self) {
        self.is_terminating = true;
        match &mut self.lifeline {
            Some(lifeline) if !self.is_finishing => {
                lifeline.ask_for_drain();
                self.unwatch_servers();
            }
            _ => signal_descendants(sys::SIGTERM),
        }
    }

    /// Reaps the utility's processes, and returns how it ended once none of them is left.
    pub fn reap(&mut self) -> Option<ExitStatus> {
        if self.lifeline.as_mut().is_some_and(Lifeline::has_run_out) {
            signal_descendants(sys::SIGTERM);
        }
        if sys::ready(self.server_fds(), Some(Duration::ZERO)).is_ok_and(|any| !any.is_empty()) {
            self.watch_servers();
            if self.servers.is_empty() {
                self.kill();
            }
        }
        while let Some((pid, status)) = sys::reap() {
            // A utility that forks into the background has succeeded so far.
            if pid == self.main && !status.success() && !self.is_terminating {
                self.kill();
            }
            if pid == self.main || self.status.is_some_and(|first| first.success()) {
                self.status = Some(status);
            }
        }
        if !sys::has_children() {
            return Some(self.status.unwrap_or(ExitStatus::from_raw(0)));
        }
        if self.doom.is_some() {
            // One that is born meanwhile is adopted, and goes in the next round.
            signal_descendants(sys::SIGKILL);
        }
        None
    }
}
