//! Waiting for objects to change.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::Store;
use crate::log::OrLog;

/// A pass over this many objects costs too little to be held back.
const FEW: usize = 32;
const REST_FOR_EACH_OBJECT: Duration = Duration::from_micros(200);

/// A subscription to several sources of change.
pub struct Changes {
    sources: Vec<watch::Receiver<()>>,
    /// The store whose size sets the pace, and the time of the last pass.
    pace: Option<(Arc<Store>, Instant)>,
}

impl Changes {
    pub(super) fn none() -> Self {
        Self { sources: Vec::new(), pace: None }
    }

    pub fn and(mut self, source: &watch::Sender<()>) -> Self {
        self.sources.push(source.subscribe());
        self
    }

    /// Slows a subscriber that goes through all objects after each change. The more there are, the more
    /// changes are gathered for one pass, or the cost would be the square of their number.
    pub fn paced(self, store: &Arc<Store>) -> Self {
        Self { pace: Some((store.clone(), Instant::now())), ..self }
    }

    /// As [`Changes::next`], but also returns when `due` has come.
    pub async fn next_before(&mut self, due: Option<Instant>) {
        match due {
            Some(due) => drop(timeout_at(due, self.any()).await),
            None => self.any().await,
        }
        if let Some((store, last)) = &mut self.pace {
            let crowd = store.entries.lock().len().saturating_sub(FEW);
            let rested = *last + REST_FOR_EACH_OBJECT * u32::try_from(crowd).unwrap_or(u32::MAX);
            if rested > Instant::now() {
                sleep_until(rested).await;
            }
            *last = Instant::now();
        }
        self.sources.iter_mut().for_each(watch::Receiver::mark_unchanged);
    }

    /// Returns once anything has changed since the subscription or the last call.
    pub async fn next(&mut self) {
        self.next_before(None).await;
    }

    async fn any(&mut self) {
        if self.sources.is_empty() {
            return std::future::pending().await;
        }
        let waits = self.sources.iter_mut().map(|source| Box::pin(source.changed()));
        futures_util::future::select_all(waits).await.0.or_debug("follow a source of changes");
    }
}
