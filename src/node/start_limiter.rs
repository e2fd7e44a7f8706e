//! Limits how many containers are being started at once.
//!
//! Each start copies the host's mount table, which holds the root of every other start that is under
//! way. Without a limit, the cost of a pod would grow with the number of pods.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::Semaphore;

/// How many starts each core gets. A runtime sleeps for much of a start, so it takes several to
/// fill one.
const FOR_EACH_CORE: usize = 4;
/// A start that takes longer is waiting for something, such as a stalled mount, and lets others pass.
const LONGEST: Duration = Duration::from_secs(1);

pub struct StartLimiter(Semaphore);

impl StartLimiter {
    pub fn new() -> Self {
        let cores = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count());
        Self(Semaphore::new(cores as usize * FOR_EACH_CORE))
    }

    /// Runs a start once there is room for it.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let permit = self.0.acquire().await;
        let mut work = pin!(work);
        if let Ok(done) = tokio::time::timeout(LONGEST, &mut work).await {
            return done;
        }
        drop(permit);
        work.await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn starts_that_hang_hold_up_no_other_for_good() {
        let limiter = StartLimiter(Semaphore::new(1));
        tokio::select! {
            biased;
            () = limiter.run(std::future::pending()) => unreachable!(),
            done = limiter.run(async { 7 }) => assert_eq!(done, 7),
        }
    }
}
