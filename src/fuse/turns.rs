//! Whose turn it is, among jobs that must not overlap.
//!
//! The kernel's own locks keep most requests apart. They do not cover the relay's own steps, nor a
//! request whose caller has been killed. A job keeps its turns across a crash, so nothing touches a
//! name while its fate is in doubt.

use std::collections::BTreeMap;

use super::files::HandleId;
use super::link::JobId;
use super::nodes::{Name, NodeId};

/// What a turn is for. A job takes its turns in this order, so that no two wait for each other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Name(Name),
    Handle(HandleId),
    /// Whether a file is open.
    Openness(NodeId),
    /// Opening a file's handles again for a new utility.
    Restoring(NodeId),
    /// A call that may be a new utility's first lookup of a known name in this directory. A listing
    /// has it alone, and a lookup shares it and then takes the turn for its name.
    FirstLookups(NodeId),
    FirstLookup(Name),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Shared,
    Exclusive,
}

/// A queue for each subject. Turns come in the order of asking.
#[derive(Default)]
pub struct Turns(BTreeMap<Subject, Vec<(JobId, Access)>>);

impl Turns {
    /// Joins a queue, and returns whether the turn has come already.
    pub fn ask(&mut self, subject: &Subject, job: JobId, access: Access) -> bool {
        let queue = self.0.entry(subject.clone()).or_default();
        queue.push((job, access));
        holders(queue).count() == queue.len()
    }

    pub fn has(&self, subject: &Subject, job: JobId) -> bool {
        self.0.get(subject).is_some_and(|queue| holders(queue).any(|holder| holder == job))
    }

    /// Leaves a queue, and returns the jobs whose turn has come by that.
    pub fn leave(&mut self, subject: &Subject, job: JobId) -> Vec<JobId> {
        let Some(queue) = self.0.get_mut(subject) else { return Vec::new() };
        let before = holders(queue).filter(|&holder| holder != job).count();
        queue.retain(|&(waiter, _)| waiter != job);
        if queue.is_empty() {
            self.0.remove(subject);
            return Vec::new();
        }
        holders(queue).skip(before).collect()
    }
}

fn holders(queue: &[(JobId, Access)]) -> impl Iterator<Item = JobId> {
    let sharing = queue.iter().take_while(|(_, access)| *access == Access::Shared).count();
    queue.iter().take(sharing.max(1)).map(|&(job, _)| job)
}

#[cfg(test)]
mod tests {
    use super::Access::{Exclusive, Shared};
    use super::*;

    #[test]
    fn an_exclusive_turn_waits_for_earlier_ones_and_holds_up_later_ones() {
        let (mut turns, subject) = (Turns::default(), Subject::Handle(1));
        let asked = [Shared, Shared, Exclusive, Shared, Shared];
        let granted: Vec<_> =
            (1..).zip(asked).map(|(job, it)| turns.ask(&subject, job, it)).collect();
        assert_eq!(granted, [true, true, false, false, false]);
        assert!(turns.leave(&subject, 2).is_empty());
        assert_eq!(turns.leave(&subject, 1), [3]);
        assert_eq!(turns.leave(&subject, 3), [4, 5]);
    }
}
