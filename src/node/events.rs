//! What has happened to each object lately, for `describe` and `get events`.

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;

use anyhow::{Result, bail};
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::manifest::Key;
use crate::mounter::EventKind;
use crate::report;

const KEPT_FOR_EACH_OBJECT: usize = 32;
const KEPT_OF_DELETED_OBJECTS: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub warning: bool,
    pub reason: String,
    pub message: String,
    pub count: u32,
    /// Seconds since 1970.
    pub last_seen: i64,
}

impl Event {
    pub fn severity(&self) -> &'static str {
        if self.warning { "Warning" } else { "Normal" }
    }

    pub fn tells_of_lost_writes(&self) -> bool {
        self.reason == EventKind::FlushCutShort.reason()
    }
}

#[derive(Default)]
pub struct Events {
    by_object: Mutex<HashMap<Key, VecDeque<Event>>>,
    /// Those that tell of lost writes. They come as their pod goes, so they have to outlast it.
    of_deleted: Mutex<VecDeque<(Key, Event)>>,
}

impl Events {
    pub fn normal(&self, key: &Key, reason: &str, message: impl Display) {
        self.record(key, false, reason, format!("{message:#}"));
    }

    /// Records a warning, and tells the user of it the first time.
    pub fn warn(&self, key: &Key, reason: &str, message: impl Display) {
        if self.record(key, true, reason, format!("{message:#}")) {
            report::warning(format_args!("{key}: {message:#}"));
        }
    }

    /// Returns whether it is new.
    pub fn record(&self, key: &Key, warning: bool, reason: &str, message: String) -> bool {
        let mut all = self.by_object.lock();
        let events = all.entry(key.clone()).or_default();
        let same =
            events.iter().position(|event| event.reason == reason && event.message == message);
        let count = same.and_then(|index| events.remove(index)).map_or(1, |event| event.count + 1);
        if events.len() == KEPT_FOR_EACH_OBJECT {
            // A run's exit code depends on those.
            events.remove(events.iter().position(|it| !it.tells_of_lost_writes()).unwrap_or(0));
        }
        let (reason, last_seen) = (reason.to_owned(), Timestamp::now().as_second());
        events.push_back(Event { warning, reason, message, count, last_seen });
        count == 1
    }

    pub fn of(&self, key: &Key) -> Vec<Event> {
        self.by_object.lock().get(key).into_iter().flatten().cloned().collect()
    }

    pub fn all(&self) -> Vec<(Key, Event)> {
        let all = self.by_object.lock();
        let all = all.iter().flat_map(|(key, its)| its.iter().map(|it| (key.clone(), it.clone())));
        all.chain(self.of_deleted.lock().iter().cloned()).collect()
    }

    pub fn ensure_no_lost_writes(&self) -> Result<()> {
        match self.all().into_iter().find(|(_, event)| event.tells_of_lost_writes()) {
            Some((key, _)) => bail!("{key} may have lost writes, as a volume could not be flushed"),
            None => Ok(()),
        }
    }

    pub fn forget(&self, key: &Key) {
        let events = self.by_object.lock().remove(key).unwrap_or_default();
        let mut kept = self.of_deleted.lock();
        kept.extend(
            events.into_iter().filter(Event::tells_of_lost_writes).map(|it| (key.clone(), it)),
        );
        let excess = kept.len().saturating_sub(KEPT_OF_DELETED_OBJECTS);
        kept.drain(..excess);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manifest::Kind;

    #[test]
    fn the_word_on_lost_writes_outlasts_later_events_and_its_pod() {
        let (events, key) = (Events::default(), Key::new(Kind::Pod, "n", "p"));
        events.record(&key, true, "FlushCutShort", String::new());
        for file in 0..100 {
            events.record(&key, true, "FileLost", file.to_string());
        }
        assert_eq!(events.of(&key).len(), KEPT_FOR_EACH_OBJECT);
        events.forget(&key);
        assert_eq!(
            Vec::from_iter(events.all().into_iter().map(|(_, it)| it.reason)),
            ["FlushCutShort"]
        );
    }
}
