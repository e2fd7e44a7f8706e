//! Siblings: volumes that have a consumer in common. One may be nested in another, and both may
//! die at once, so a healing has to see the connections of its volume's siblings.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::anchor::Anchor;
use super::connections::Connections;
use super::heal::{NestedNotes, Successor};
use crate::linux::DeviceId;

/// Every volume of a host.
#[derive(Default)]
pub struct Siblings(Mutex<Vec<Weak<Member>>>);

/// What a volume shows to its siblings.
pub struct Member {
    pub consumers: Mutex<Vec<String>>,
    pub connections: watch::Receiver<Connections<Anchor>>,
    pub notes: NestedNotes,
    /// A namespace that lacked the volume at some time after this will not get it.
    pub last_bind: Mutex<Instant>,
}

impl Siblings {
    /// Adds a volume, which stays for as long as what is returned.
    pub fn join(
        &self,
        connections: watch::Receiver<Connections<Anchor>>,
        notes: NestedNotes,
    ) -> Arc<Member> {
        let member = Arc::new(Member {
            consumers: Mutex::default(),
            connections,
            notes,
            last_bind: Mutex::new(Instant::now()),
        });
        let mut all = self.0.lock();
        all.retain(|each| each.strong_count() > 0);
        all.push(Arc::downgrade(&member));
        member
    }

    pub fn of(&self, own: &Arc<Member>) -> Vec<Arc<Member>> {
        let consumers = own.consumers.lock().clone();
        let is_sibling = |other: &Arc<Member>| {
            !Arc::ptr_eq(other, own)
                && other.consumers.lock().iter().any(|it| consumers.contains(it))
        };
        self.0.lock().iter().filter_map(Weak::upgrade).filter(is_sibling).collect()
    }
}

impl Member {
    /// Tells whether it has a dead connection that no healing has passed yet.
    pub fn is_unhealed(&self) -> bool {
        self.connections.borrow().unhealed().next().is_some()
    }

    /// Tells whether it has a dead connection whose calls are not held back.
    pub fn lets_calls_fail(&self) -> bool {
        self.connections.borrow().dead().any(|it| it.device.is_none())
    }

    /// Returns what takes the place of a file system, if that is a dead one of this volume.
    pub fn successor_of(&self, device: DeviceId) -> Option<Successor> {
        let connections = self.connections.borrow();
        let dead = connections.dead().find(|it| it.anchor.device == device)?;
        let live = connections.exposed().map(|live| Arc::clone(&live.anchor));
        Some(Successor { dead: Arc::clone(&dead.anchor), live })
    }
}
