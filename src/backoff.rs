//! Exponential back-off: the growing pause between attempts at something that keeps failing.

use std::time::Duration;

/// A series of pauses that doubles up to a limit. Keep it as a constant, and copy it for each use.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, failures: 0 }
    }

    pub const fn longest(&self) -> Duration {
        self.longest
    }

    /// Returns the pause that follows `earlier` other pauses.
    pub fn after(&self, earlier: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(earlier)).min(self.longest)
    }

    /// Counts a failure, and returns the pause that follows it.
    pub fn next(&mut self) -> Duration {
        let pause = self.after(self.failures);
        self.failures = self.failures.saturating_add(1);
        pause
    }

    /// As [`Backoff::next`], for a caller that gives up once it has paused `most` times.
    pub fn next_of(&mut self, most: u32) -> Option<Duration> {
        (self.failures < most).then(|| self.next())
    }

    /// Counts a failure, and waits out its pause.
    pub async fn sleep(&mut self) {
        tokio::time::sleep(self.next()).await;
    }

    /// Starts again from the first pause.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));

    #[test]
    fn pauses_double_up_to_the_limit() {
        let mut backoff = SERIES;
        assert_eq!([(); 5].map(|()| backoff.next().as_secs()), [1, 2, 4, 5, 5]);
        assert_eq!(backoff.after(u32::MAX), SERIES.longest());
        backoff.reset();
        assert_eq!(
            [(); 3].map(|()| backoff.next_of(2).map(|it| it.as_secs())),
            [Some(1), Some(2), None]
        );
    }
}
