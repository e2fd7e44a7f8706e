//! The supervisor's line to the relay. It is closed when the utility has ended.
//!
//! The relay cannot learn that from the utility's socket, as it holds both ends. It needs them to
//! tell the requests that a dead utility had not read from those that may have taken effect.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::{socket, sys};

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
    Running { until: Instant },
    Done { until: Instant },
    OutOfTime,
}

impl Lifeline {
    pub fn new(line: OwnedFd, socket: u64) -> Self {
        Self { line, socket, drain: Drain::NotAsked }
    }

    /// Asks the relay to have everything stored, and then to end the utility's session.
    pub fn ask_for_drain(&mut self) {
        if matches!(self.drain, Drain::NotAsked) {
            // If the relay has gone, the line reads as closed.
            let _ = socket::send(self.line.as_raw_fd(), &[0], None);
            self.drain = Drain::Running { until: Instant::now() + DRAIN_TIME };
        }
    }

    /// Returns what becomes readable when a drain is done.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        matches!(self.drain, Drain::Running { .. }).then(|| self.line.as_fd())
    }

    pub fn patience(&self) -> Option<Duration> {
        let (Drain::Running { until } | Drain::Done { until }) = self.drain else { return None };
        Some(until.saturating_duration_since(Instant::now()))
    }

    /// Follows a drain. Returns `true` once, when the utility has had its time.
    pub fn has_run_out(&mut self) -> bool {
        if sys::ready(self.fd(), Some(Duration::ZERO)).is_ok_and(|any| !any.is_empty()) {
            self.drain = Drain::Done { until: Instant::now() + EXIT_TIME };
        }
        let has_run_out = self.patience() == Some(Duration::ZERO);
        if has_run_out {
            self.drain = Drain::OutOfTime;
        }
        has_run_out
    }
}
