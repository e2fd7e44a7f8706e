//! Telling a utility that keeps ending from one that has had a crash.

use std::time::Duration;

/// How many short runs in a row make a loop.
const RUNS: usize = 3;
/// A run of this length ends a loop, as it ends the kubelet's back-off.
const LONG_RUN: Duration = Duration::from_secs(600);
const SHORTEST_PROOF: Duration = Duration::from_secs(3);

/// How long the latest utilities have served, while each has ended soon.
#[derive(Default)]
pub struct CrashLoop(Vec<Duration>);

impl CrashLoop {
    pub fn note_end(&mut self, served_for: Duration) {
        self.0.push(served_for);
        let kept = if served_for < LONG_RUN { RUNS } else { 0 };
        self.0.drain(..self.0.len().saturating_sub(kept));
    }

    /// Returns how long a utility has to serve to count as healthy, if there is a loop.
    pub fn proof(&self) -> Option<Duration> {
        let longest = self.0.iter().max().filter(|_| self.0.len() == RUNS)?;
        Some((2 * *longest).clamp(SHORTEST_PROOF, LONG_RUN))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_short_runs_are_a_loop_until_one_has_lasted_twice_as_long() {
        for (runs, proof) in [
            (&[10, 10][..], None),
            (&[10, 12, 10], Some(24)),
            (&[99, 0, 0, 0], Some(3)),
            (&[500, 1, 1], Some(600)),
            (&[1, 1, 1, 600, 1, 1], None),
        ] {
            let mut history = CrashLoop::default();
            runs.iter().for_each(|&seconds| history.note_end(Duration::from_secs(seconds)));
            assert_eq!(history.proof(), proof.map(Duration::from_secs), "{runs:?}");
        }
    }
}
