//! When the relay polls instead of sleeping.
//!
//! A call passes the relay twice, and waking a sleeping process costs more than all of the relay's
//! work. So after each message it polls briefly for the next. It stops doing that for a while if
//! the polling finds nothing, or if other processes need the core.

use std::time::{Duration, Instant};

/// How long the relay polls for one message.
const POLL_TIME: Duration = Duration::from_micros(100);
/// After a message of this size it does not poll: data is streaming, and the core is of more use to
/// those who copy that.
const BULK: usize = 32 << 10;
/// A round of polling that takes this long has lost the core to another process.
const CROWDED: Duration = Duration::from_millis(1);
/// How many pollings in a row may find nothing.
const MOST_MISSES: u32 = 8;
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// How many pollings have to work for the pause to be halved.
const HITS_TO_RECOVER: u32 = 200;

pub struct Pace {
    last_message: Instant,
    paused_until: Instant,
    pause: Duration,
    hits: u32,
    misses: u32,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { last_message: now, paused_until: now, pause: SHORTEST_PAUSE, hits: 0, misses: 0 }
    }

    /// Notes a message of this length. Returns whether to poll for the next.
    pub fn heard(&mut self, length: usize, now: Instant) -> bool {
        self.last_message = now;
        length < BULK && now >= self.paused_until
    }

    /// Notes that polling has found a message.
    pub fn hit(&mut self) {
        (self.hits, self.misses) = (self.hits + 1, 0);
        if self.hits >= HITS_TO_RECOVER {
            (self.hits, self.pause) = (0, (self.pause / 2).max(SHORTEST_PAUSE));
        }
    }

    /// Notes a round that has found nothing. Returns whether to go on polling.
    pub fn miss(&mut self, began: Instant, now: Instant) -> bool {
        let is_in_vain = began - self.last_message > POLL_TIME;
        self.misses += u32::from(is_in_vain);
        if now - began > CROWDED || self.misses >= MOST_MISSES {
            self.paused_until = now + self.pause;
            (self.hits, self.misses, self.pause) = (0, 0, (self.pause * 2).min(LONGEST_PAUSE));
            return false;
        }
        !is_in_vain
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_backs_off_for_longer_each_time_that_the_core_is_taken() {
        let mut now = Instant::now();
        let mut pace = Pace::new(now);
        for pause in [SHORTEST_PAUSE, SHORTEST_PAUSE * 2, SHORTEST_PAUSE * 4] {
            assert!(pace.heard(1, now) && !pace.heard(BULK, now));
            assert!(!pace.miss(now, now + CROWDED * 2));
            now += CROWDED * 2 + pause;
            assert!(!pace.heard(1, now - Duration::from_micros(1)));
        }
    }

    #[test]
    fn polling_stops_for_a_slow_utility() {
        let (start, late) = (Instant::now(), POLL_TIME * 2);
        let mut pace = Pace::new(start);
        for now in (0..MOST_MISSES).map(|round| start + late * round) {
            assert!(pace.heard(1, now) && pace.miss(now, now));
            assert!(!pace.miss(now + late, now + late));
        }
        assert!(!pace.heard(1, start + late * MOST_MISSES));
    }
}
