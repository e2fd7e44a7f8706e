//! When the relay polls instead of sleeping.
//!
//! A call passes the relay twice, and waking a sleeping process costs more than all of the relay's
//! work. So after each message it polls briefly for the next. It stops doing that for a while if
//! the polling finds nothing, or if other processes need the core.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use crate::sys::{self, PollFd};

/// How long the relay polls for one message.
const POLL_TIME: Duration = Duration::from_micros(60);
/// A round of polling that takes this long has lost the core to another process.
const CROWDED: Duration = Duration::from_micros(500);
/// How many pollings in a row may find nothing.
const MOST_MISSES: u32 = 8;
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// How many pollings have to work for the pause to be halved.
const HITS_TO_RECOVER: u32 = 200;

pub struct Pace {
    paused_until: Instant,
    pause: Duration,
    hits: u32,
    misses: u32,
}

impl Default for Pace {
    fn default() -> Self {
        Self { paused_until: Instant::now(), pause: SHORTEST_PAUSE, hits: 0, misses: 0 }
    }
}

impl Pace {
    /// Waits until one of `fds` is ready, for about `limit` at most. Returns the time then.
    pub fn wait(&mut self, fds: &mut [PollFd], limit: Option<Duration>) -> io::Result<Instant> {
        let start = Instant::now();
        let mut now = start;
        while now >= self.paused_until {
            sys::wait(fds, Some(Duration::ZERO))?;
            if fds.iter().any(|fd| fd.revents != 0) {
                self.hit();
                return Ok(now);
            }
            if now - start > POLL_TIME {
                self.misses += 1;
                if self.misses >= MOST_MISSES {
                    self.back_off(now);
                }
                break;
            }
            // The process that has to answer may be waiting for this very core.
            thread::yield_now();
            let before = std::mem::replace(&mut now, Instant::now());
            if now - before > CROWDED {
                self.back_off(now);
            }
        }
        sys::wait(fds, limit)?;
        Ok(Instant::now())
    }

    fn hit(&mut self) {
        (self.hits, self.misses) = (self.hits + 1, 0);
        if self.hits >= HITS_TO_RECOVER {
            (self.hits, self.pause) = (0, (self.pause / 2).max(SHORTEST_PAUSE));
        }
    }

    fn back_off(&mut self, now: Instant) {
        self.paused_until = now + self.pause;
        (self.hits, self.misses, self.pause) = (0, 0, (self.pause * 2).min(LONGEST_PAUSE));
    }
}
