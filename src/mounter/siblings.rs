//! Siblings: volumes that have a consumer in common. One may be nested in another, and both may
//! die at once, so a healing has to see the connections of its volume's siblings.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::anchor::Anchor;
use super::connections::Connections;
use super::heal::{Snapshot, Successor};
use crate::linux::DeviceId;

/// Every volume of a host.
#[derive(Default)]
pub struct Siblings(Mutex<Vec<Weak<Member>>>);

/// What a volume shows to its siblings.
pub struct Member {
    pub consumers: Mutex<Vec<String>>,
    pub connections: watch::Receiver<Connections<Anchor>>,
    /// What was mounted within its dead connections.
    pub nested: Arc<Snapshot>,
}

impl Siblings {
    /// Adds a volume, which stays for as long as what is returned.
    pub fn join(&self, connections: watch::Receiver<Connections<Anchor>>) -> Arc<Member> {
        let member =
            Arc::new(Member { consumers: Mutex::default(), connections, nested: Arc::default() });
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
    /// Returns the file systems of the dead connections that no healing has passed yet.
    pub fn unhealed_devices(&self) -> Vec<DeviceId> {
        self.connections.borrow().unhealed().map(|it| it.anchor.device).collect()
    }

    /// Returns what takes the place of a file system, if that is a dead one of this volume.
    pub fn successor_of(&self, device: DeviceId) -> Option<Successor> {
        let connections = self.connections.borrow();
        let dead = connections.dead().find(|it| it.anchor.device == device)?;
        let live = connections.exposed().map(|live| Arc::clone(&live.anchor));
        Some(Successor { dead: Arc::clone(&dead.anchor), live })
    }
}
