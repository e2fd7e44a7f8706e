//! Which deletions may have helpers. Each costs a helper pod and a mounter pod, so few run at once.
//!
//! One that fails gives its turn to one that waits, and those that have had the fewest turns go
//! first. Deletions of overlapping folders never run together, as each could see the other's note
//! in the store and leave the folder.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::manifest::mounter::attributes::Attributes;

const MOST_AT_ONCE: usize = 8;
/// How long a deletion that fails keeps a turn that another waits for.
const FAILING_TURN: Duration = Duration::from_secs(30);
/// The same for any other. What it has removed stays removed.
const LONGEST_TURN: Duration = Duration::from_secs(600);

/// The deletions that are due, by their volume's name.
#[derive(Default)]
pub struct Turns {
    running: BTreeMap<String, Entry>,
    waiting: BTreeMap<String, Entry>,
}

struct Entry {
    attributes: Attributes,
    /// When it began to run, or to wait.
    since: Instant,
    turns_had: u32,
}

impl Turns {
    /// Adds a deletion, unless it is known. One that an earlier leader has started goes on.
    pub fn join(&mut self, name: &str, attributes: &Attributes, is_started: bool, now: Instant) {
        if !self.running.contains_key(name) && !self.waiting.contains_key(name) {
            let entry = Entry { attributes: attributes.clone(), since: now, turns_had: 0 };
            let group = if is_started { &mut self.running } else { &mut self.waiting };
            group.insert(name.to_owned(), entry);
        }
    }

    pub fn leave(&mut self, name: &str) {
        self.running.remove(name);
        self.waiting.remove(name);
    }

    pub fn is_running(&self, name: &str) -> bool {
        self.running.contains_key(name)
    }

    pub fn running(&self) -> impl Iterator<Item = &String> {
        self.running.keys()
    }

    /// Ends a turn that has lasted long enough, if another deletion could then run.
    pub fn end_if_over(&mut self, name: &str, is_failing: bool, now: Instant) {
        let length = if is_failing { FAILING_TURN } else { LONGEST_TURN };
        let Some(mut entry) = self.running.remove(name) else { return };
        let successor = self.next().and_then(|it| self.waiting.get(&it));
        // One that has just lost its turn must not take the next one's, and so on round the circle.
        let successor = successor.filter(|it| it.turns_had == 0 || now >= it.since + FAILING_TURN);
        let Some(successor) = successor.filter(|_| now >= entry.since + length) else {
            self.running.insert(name.to_owned(), entry);
            return;
        };
        entry.turns_had = successor.turns_had.max(entry.turns_had + 1);
        entry.since = now;
        self.waiting.insert(name.to_owned(), entry);
    }

    /// Gives out the turns that are free, and returns who got them.
    pub fn grant(&mut self, now: Instant) -> Vec<String> {
        let mut granted = Vec::new();
        while let Some((name, entry)) = self.next().and_then(|it| self.waiting.remove_entry(&it)) {
            granted.push(name.clone());
            self.running.insert(name, Entry { since: now, ..entry });
        }
        granted
    }

    fn next(&self) -> Option<String> {
        if self.running.len() >= MOST_AT_ONCE {
            return None;
        }
        let is_free = |entry: &Entry| {
            !self.running.values().any(|it| it.attributes.overlaps(&entry.attributes))
        };
        let free = self.waiting.iter().filter(|(_, entry)| is_free(entry));
        free.min_by_key(|(_, it)| (it.turns_had, it.since)).map(|(name, _)| name.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder(name: &str) -> Attributes {
        Attributes { sub_dir: Some(name.to_owned()), ..Default::default() }
    }

    #[test]
    fn a_failing_deletion_makes_room() {
        let (mut turns, start) = (Turns::default(), Instant::now());
        for name in (0..=MOST_AT_ONCE).map(|it| it.to_string()) {
            turns.join(&name, &folder(&name), false, start);
        }
        assert_eq!(turns.grant(start).len(), MOST_AT_ONCE);
        let later = start + FAILING_TURN;
        turns.end_if_over("0", true, start);
        turns.end_if_over("1", false, later);
        assert!(turns.grant(later).is_empty());
        turns.end_if_over("0", true, later);
        assert_eq!(turns.grant(later), [MOST_AT_ONCE.to_string()]);
        turns.end_if_over("1", true, later);
        assert!(turns.is_running("1"), "0 has not waited yet");

        turns.join("new", &folder("new"), false, later + FAILING_TURN);
        for (ended, successor) in [("1", "new"), ("2", "0")] {
            turns.leave(ended);
            assert_eq!(turns.grant(later), [successor]);
        }
        turns.end_if_over("3", true, later + LONGEST_TURN);
        assert!(turns.is_running("3"), "nothing waits");
    }

    #[test]
    fn overlapping_folders_take_turns() {
        let (mut turns, start) = (Turns::default(), Instant::now());
        turns.join("a", &folder("f"), true, start);
        turns.join("b", &folder("f/inner"), false, start);
        turns.join("c", &folder("g"), false, start);
        assert_eq!(turns.grant(start), ["c"]);
        turns.end_if_over("a", true, start + FAILING_TURN);
        assert_eq!(turns.grant(start + FAILING_TURN), ["b"]);
    }
}
