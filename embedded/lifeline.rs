//! The supervisor's line to the relay. It is closed when the utility has ended.
//!
//! The relay cannot learn that from the utility's socket, as it holds both ends. It needs them to
//! tell the requests that a dead utility had not read from those that may have taken effect.
//!
//! The supervisor asks for a step of a drain with one byte. The relay sends that back when it is done.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::{socket, sys};

/// Asks that every file be stored and closed.
pub const CLOSE_FILES: u8 = 1;
/// Asks for the same, and then for the end of the utility's session.
pub const END_SESSION: u8 = 0;

/// How long a drain may take. It leaves some of the pod's ten seconds of grace for a SIGTERM.
const DRAIN_TIME: Duration = Duration::from_secs(7);
/// How long a drained utility gets to end by itself.
const EXIT_TIME: Duration = Duration::from_secs(2);

pub struct Lifeline {
    line: OwnedFd,
    /// The inode number of the utility's socket.
    pub socket: u64,
    drain: Drain,
}

enum Drain {
    NotAsked,
    Running { step: u8, until: Instant },
    FilesClosed { is_in_time: bool },
    Done { until: Instant },
    OutOfTime,
}

impl Lifeline {
    pub fn new(line: OwnedFd, socket: u64) -> Self {
        Self { line, socket, drain: Drain::NotAsked }
    }

    /// Has the relay close all files. Returns `None` while that goes on, and then whether it was
    /// done within `limit`.
    pub fn close_files(&mut self, limit: Duration) -> Option<bool> {
        match self.drain {
            Drain::NotAsked => self.ask(CLOSE_FILES, limit),
            Drain::Running { step: CLOSE_FILES, .. } => {}
            Drain::FilesClosed { is_in_time } => return Some(is_in_time),
            _ => return Some(false),
        }
        None
    }

    /// Asks the relay to have everything stored, and then to end the utility's session.
    pub fn ask_for_drain(&mut self) {
        if let Drain::NotAsked | Drain::FilesClosed { .. } = self.drain {
            self.ask(END_SESSION, DRAIN_TIME);
        }
    }

    fn ask(&mut self, step: u8, limit: Duration) {
        // If the relay has gone, the line reads as closed.
        let _ = socket::send(self.line.as_raw_fd(), &[step], None);
        self.drain = Drain::Running { step, until: Instant::now() + limit };
    }

    /// Returns what becomes readable when a step is done.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        matches!(self.drain, Drain::Running { .. }).then(|| self.line.as_fd())
    }

    pub fn patience(&self) -> Option<Duration> {
        let (Drain::Running { until, .. } | Drain::Done { until }) = self.drain else {
            return None;
        };
        Some(until.saturating_duration_since(Instant::now()))
    }

    /// Follows a drain. Returns `true` once, when the utility has had its time.
    pub fn has_run_out(&mut self) -> bool {
        let is_late = self.patience() == Some(Duration::ZERO);
        self.drain = match self.drain {
            Drain::Running { step, .. } if self.has_done(step) => match step {
                CLOSE_FILES => Drain::FilesClosed { is_in_time: true },
                _ => Drain::Done { until: Instant::now() + EXIT_TIME },
            },
            _ if !is_late => return false,
            Drain::Running { step: CLOSE_FILES, .. } => Drain::FilesClosed { is_in_time: false },
            _ => Drain::OutOfTime,
        };
        matches!(self.drain, Drain::OutOfTime)
    }

    /// Tells whether the relay has answered, or has gone.
    fn has_done(&self, step: u8) -> bool {
        let mut answer = [step];
        sys::ready(self.fd(), Some(Duration::ZERO)).is_ok_and(|any| !any.is_empty())
            && (socket::receive(self.line.as_raw_fd(), &mut answer).is_err() || answer == [step])
    }
}
