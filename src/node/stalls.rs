//! Following waits over time, to tell the user of each once and to find those that have stalled.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::forecast::Forecast;
use super::waits::{Step, Wait};
use crate::manifest::Key;

/// How long a wait has to be without a way to progress, since its cure may be on the way to it.
const SETTLING_TIME: Duration = Duration::from_millis(75);

#[derive(Default)]
pub struct StallDetector {
    /// Since when each wait has had no way to progress.
    blocked_since: BTreeMap<(Key, Step), Instant>,
    mentioned: BTreeSet<String>,
}

/// A wait that is not worth going on with.
pub struct Stall {
    pub key: Key,
    pub step: Step,
    pub wait: Wait,
    /// Whether it has lasted too long. Otherwise nothing here can end it.
    pub timed_out: bool,
}

impl StallDetector {
    /// Tells the user of a wait, unless that has been done.
    pub fn mention(&mut self, key: &Key, message: &str, tell: fn(String)) {
        let text = format!("{key}: {message}");
        if self.mentioned.insert(text.clone()) {
            tell(text);
        }
    }

    /// Returns the waits that cannot progress or have timed out, and when to look again.
    pub fn detect(
        &mut self,
        forecast: &Forecast,
        waits: Vec<(Key, Step, Wait)>,
        patience: Duration,
    ) -> (Vec<Stall>, Option<Instant>) {
        let (now, earlier) = (Instant::now(), std::mem::take(&mut self.blocked_since));
        let (mut stalled, mut due) = (Vec::new(), Vec::new());
        for (key, step, wait) in waits {
            let mut end =
                wait.since.checked_add(patience).filter(|_| !matches!(step, Step::Restart(_)));
            let timed_out = end.is_some_and(|end| end <= now);
            if !forecast.can_progress(&key, &wait) {
                let id = (key.clone(), step.clone());
                let since = earlier.get(&id).copied().unwrap_or(now);
                self.blocked_since.insert(id, since);
                end = end.into_iter().chain([since + SETTLING_TIME]).min();
            }
            match end {
                Some(end) if end <= now => stalled.push(Stall { key, step, wait, timed_out }),
                end => due.extend(end),
            }
        }
        (stalled, due.into_iter().min())
    }
}
