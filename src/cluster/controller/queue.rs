//! The objects that need a step. Each has one at a time, and none waits for another's retries.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::time::{sleep, timeout};

use super::requests::Outdated;
use crate::backoff::Backoff;

const RETRIES: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(60));
/// A step makes a few requests, and waits for nothing else.
const STEP_TIME: Duration = Duration::from_secs(30);
const MOST_STEPS: usize = 16;

/// When an object needs its next step, unless it is woken before.
#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Done,
    After(Duration),
}

/// The result of a step. One that has failed is repeated after a growing pause.
pub type Outcome = Result<Next>;

type Entry = (String, Arc<Notify>);

pub struct Queue {
    /// What the keys name, for the log.
    kind: &'static str,
    /// How long wake-ups are gathered before a step.
    debounce: Duration,
    /// The keys that are in a step or wait for one.
    entries: Mutex<HashMap<String, Arc<Notify>>>,
    arrivals: mpsc::UnboundedSender<Entry>,
    receiver: Mutex<mpsc::UnboundedReceiver<Entry>>,
    steps: Semaphore,
}

impl Queue {
    pub fn new(kind: &'static str, debounce: Duration) -> Self {
        let (arrivals, receiver) = mpsc::unbounded_channel();
        let (receiver, steps) = (Mutex::new(receiver), Semaphore::new(MOST_STEPS));
        Self { kind, debounce, entries: Mutex::default(), arrivals, receiver, steps }
    }

    /// Sees to it that a step for `key` starts after this call.
    pub fn wake(&self, key: &str) {
        let mut entries = self.entries.lock();
        if let Some(woken) = entries.get(key) {
            return woken.notify_one();
        }
        let woken = Arc::new(Notify::new());
        entries.insert(key.to_owned(), Arc::clone(&woken));
        self.arrivals.send((key.to_owned(), woken)).expect("the queue has its own receiver");
    }

    /// Wakes each key that is not done.
    pub fn wake_waiting(&self) {
        for woken in self.entries.lock().values() {
            woken.notify_one();
        }
    }

    /// Makes the steps, for ever.
    pub async fn work(&self, step: impl AsyncFn(&str) -> Outcome) {
        let arrivals = stream::poll_fn(|context| self.receiver.lock().poll_recv(context));
        arrivals.for_each_concurrent(None, |entry| self.finish(entry, &step)).await;
    }

    async fn finish(&self, (key, woken): Entry, step: &impl AsyncFn(&str) -> Outcome) {
        let take_wake_up = || woken.notified().now_or_never().is_some();
        let mut retries = RETRIES;
        loop {
            sleep(self.debounce).await;
            let permit = self.steps.acquire().await;
            take_wake_up();
            let outcome = timeout(STEP_TIME, step(&key)).await;
            drop(permit);
            let pause = match outcome.unwrap_or_else(|_| Err(anyhow!("the API server is silent"))) {
                Ok(Next::Done) => {
                    let mut entries = self.entries.lock();
                    if !take_wake_up() {
                        entries.remove(&key);
                        return;
                    }
                    retries.reset();
                    continue;
                }
                Ok(Next::After(pause)) => {
                    retries.reset();
                    pause
                }
                Err(error) if error.is::<Outdated>() => {
                    tracing::debug!("{} {key}: {error:#}", self.kind);
                    retries.next()
                }
                Err(error) => {
                    tracing::warn!("{} {key}: {error:#}", self.kind);
                    retries.next()
                }
            };
            tokio::select! {
                () = sleep(pause) => {}
                () = woken.notified() => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_key_that_hangs_or_fails_holds_up_no_other() {
        let (queue, steps) = (Queue::new("test", Duration::ZERO), Mutex::new(Vec::new()));
        for key in ["hangs", "fails", "works", "works"] {
            queue.wake(key);
        }
        let work = queue.work(async |key| {
            steps.lock().push(key.to_owned());
            match key {
                "hangs" => std::future::pending().await,
                "fails" => bail!("no"),
                _ => Ok(Next::Done),
            }
        });
        timeout(Duration::from_secs(1), work).await.unwrap_err();
        let count = |key| steps.lock().iter().filter(|it| *it == key).count();
        assert_eq!(["hangs", "fails", "works"].map(count), [1, 3, 1]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_wake_up_during_a_step_brings_one_more() {
        let (queue, steps) = (Queue::new("test", Duration::from_secs(1)), Mutex::new(0));
        queue.wake("a");
        let work = queue.work(async |key| {
            *steps.lock() += 1;
            if *steps.lock() == 1 {
                queue.wake(key);
                queue.wake(key);
            }
            Ok(Next::Done)
        });
        timeout(Duration::from_secs(60), work).await.unwrap_err();
        assert_eq!(*steps.lock(), 2);
        assert!(queue.entries.lock().is_empty());
    }
}
