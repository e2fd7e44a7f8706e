//! Following waits over time, to tell the user of each once and to find those that are lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::engine::Engine;
use super::waits::{Step, Wait};
use crate::manifest::Key;

/// A wait has to lack a prospect for this long, since its cure may be on the way to it.
const DOUBT: Duration = Duration::from_millis(75);

#[derive(Default)]
pub struct Doubts {
    without_prospect: BTreeMap<(Key, Step), Instant>,
    mentioned: BTreeSet<String>,
}

pub struct Lost {
    pub key: Key,
    pub wait: Wait,
    /// Otherwise it has no prospect.
    pub timed_out: bool,
}

impl Doubts {
    pub fn mention(&mut self, key: &Key, message: &str, tell: fn(String)) {
        let text = format!("{key}: {message}");
        if self.mentioned.insert(text.clone()) {
            tell(text);
        }
    }

    /// The waits that have no prospect or have timed out, and when to look again.
    pub fn judge(
        &mut self,
        engine: &Engine,
        waits: Vec<(Key, Step, Wait)>,
        patience: Duration,
    ) -> (Vec<Lost>, Option<Instant>) {
        let (now, earlier) = (Instant::now(), std::mem::take(&mut self.without_prospect));
        let (mut lost, mut due) = (Vec::new(), Vec::new());
        for (key, step, wait) in waits {
            let mut end =
                wait.since.checked_add(patience).filter(|_| !matches!(step, Step::Restart(_)));
            let timed_out = end.is_some_and(|end| end <= now);
            if !engine.has_prospect(&key, &wait) {
                let id = (key.clone(), step);
                let since = earlier.get(&id).copied().unwrap_or(now);
                self.without_prospect.insert(id, since);
                end = end.into_iter().chain([since + DOUBT]).min();
            }
            match end {
                Some(end) if end <= now => lost.push(Lost { key, wait, timed_out }),
                end => due.extend(end),
            }
        }
        (lost, due.into_iter().min())
    }
}
