//! A volume's connections: the one that serves, and the dead ones that are still mounted.
//!
//! ```text
//! New --> Exposed --> Dead --> Replaced --> (forgotten)
//!  |                   |          ^
//!  v                   v          | a later healing
//! (forgotten)     PartlyReplaced -+
//! ```
//!
//! The volume's task changes the table. Healings and other volumes read it. Nothing here does I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::utility::Generation;

/// Names a connection, in its anchor's path and to the supervisor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(pub u32);

impl ConnectionId {
    /// Returns the id of the connection that a generation opens. It is the same number, as released
    /// supervisors rely on that to tell the live descriptor from dead ones.
    pub fn opened_by(generation: Generation) -> Self {
        Self(generation.0)
    }

    pub fn opener(self) -> Generation {
        Generation(self.0)
    }
}

impl From<ConnectionId> for u32 {
    fn from(id: ConnectionId) -> Self {
        id.0
    }
}

impl fmt::Display for ConnectionId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionState {
    /// It is mounted on its anchor alone.
    New,
    /// Consumers may have binds of it.
    Exposed,
    /// Its utility has ended, and no healing has passed since.
    Dead,
    /// A healing could not replace all its binds. The next one tries again.
    PartlyReplaced,
    /// Its binds have been replaced. A container that was starting may still turn up with one.
    Replaced,
}

/// What serves a mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    /// A FUSE utility, with which the mount dies.
    Utility,
    /// The kernel, as for CIFS. Such a mount needs no process once it is made.
    Kernel,
}

/// One connection. `A` is the type of its anchor.
pub struct Connection<A> {
    pub id: ConnectionId,
    pub server: Server,
    pub anchor: Arc<A>,
    pub state: ConnectionState,
    /// Its FUSE descriptor, which the supervisor holds too. While one is open, the kernel queues
    /// the calls of a dead connection instead of failing them.
    pub device: Option<Arc<OwnedFd>>,
    /// Cancelled when it stops being the live one. Threads that work with it look at this.
    pub died: CancellationToken,
}

impl<A> Connection<A> {
    pub fn new(id: ConnectionId, server: Server, anchor: A) -> Self {
        let (anchor, died) = (Arc::new(anchor), CancellationToken::new());
        Self { id, server, anchor, state: ConnectionState::New, device: None, died }
    }

    fn is_live(&self) -> bool {
        matches!(self.state, ConnectionState::New | ConnectionState::Exposed)
    }
}

/// The table of a volume's connections. At most one is live.
pub struct Connections<A> {
    by_id: BTreeMap<ConnectionId, Connection<A>>,
    last_death: Option<Instant>,
    last_healing: Option<Instant>,
}

/// What is left to do about a connection whose utility has ended.
pub enum Death<A> {
    /// Nobody has seen it, so it has left the table, and its anchor can go.
    Unseen { id: ConnectionId, anchor: Arc<A> },
    /// It stays until a healing. With a descriptor, its calls wait for that.
    Exposed { id: ConnectionId, device: Option<Arc<OwnedFd>> },
}

impl<A> Default for Connections<A> {
    fn default() -> Self {
        Self { by_id: BTreeMap::new(), last_death: None, last_healing: None }
    }
}

impl<A> Connections<A> {
    pub fn live(&self) -> Option<&Connection<A>> {
        self.by_id.values().find(|it| it.is_live())
    }

    /// Returns the live connection, if consumers may be given binds of it.
    pub fn exposed(&self) -> Option<&Connection<A>> {
        self.live().filter(|it| it.state == ConnectionState::Exposed)
    }

    /// Returns all but the live one, oldest first.
    pub fn dead(&self) -> impl Iterator<Item = &Connection<A>> {
        self.by_id.values().filter(|it| !it.is_live())
    }

    /// Returns the dead ones that no healing has passed yet.
    pub fn unhealed(&self) -> impl Iterator<Item = &Connection<A>> {
        self.dead().filter(|it| it.state == ConnectionState::Dead)
    }

    pub fn is_unhealed(&self, id: ConnectionId) -> bool {
        self.unhealed().any(|it| it.id == id)
    }

    pub fn last_death(&self) -> Option<Instant> {
        self.last_death
    }

    pub fn last_healing(&self) -> Option<Instant> {
        self.last_healing
    }

    /// Returns the anchors of those whose descriptor is held. Those are the volume's own for sure,
    /// whereas a privileged utility may have bound a mount of the node.
    pub fn held_anchors(&self) -> Vec<Arc<A>> {
        self.held().into_iter().map(|(anchor, _)| anchor).collect()
    }

    /// As [`Connections::held_anchors`], with the descriptors.
    pub fn held(&self) -> Vec<(Arc<A>, Arc<OwnedFd>)> {
        let with_device = |it: &Connection<A>| Some((Arc::clone(&it.anchor), it.device.clone()?));
        self.by_id.values().filter_map(with_device).collect()
    }

    /// Returns the descriptors that a supervisor should hold.
    pub fn devices(&self) -> impl Iterator<Item = (ConnectionId, &OwnedFd)> {
        self.by_id.values().filter_map(|it| Some((it.id, it.device.as_deref()?)))
    }

    /// Adds the live connection. The one before must have been marked dead.
    pub fn add(&mut self, connection: Connection<A>) {
        debug_assert!(self.live().is_none());
        self.by_id.insert(connection.id, connection);
    }

    /// Keeps a descriptor, if it is that of the live connection.
    pub fn hold(&mut self, id: ConnectionId, device: OwnedFd) {
        if let Some(live) = self.by_id.get_mut(&id).filter(|it| it.is_live()) {
            live.device = Some(Arc::new(device));
        }
    }

    pub fn release(&mut self, id: ConnectionId) {
        if let Some(connection) = self.by_id.get_mut(&id) {
            connection.device = None;
        }
    }

    pub fn expose(&mut self) {
        if let Some(live) = self.by_id.values_mut().find(|it| it.is_live()) {
            live.state = ConnectionState::Exposed;
        }
    }

    /// Marks the live connection as dead, if there is one.
    pub fn mark_dead(&mut self) -> Option<Death<A>> {
        let live = self.by_id.values_mut().find(|it| it.is_live())?;
        let id = live.id;
        live.died.cancel();
        if live.state == ConnectionState::New {
            return self.by_id.remove(&id).map(|it| Death::Unseen { id, anchor: it.anchor });
        }
        live.state = ConnectionState::Dead;
        self.last_death = Some(Instant::now());
        Some(Death::Exposed { id, device: live.device.clone() })
    }

    /// Notes a healing that has replaced the binds of all dead connections but those in `left`.
    /// Returns those that it has finished with.
    pub fn mark_healed(&mut self, left: &[ConnectionId]) -> Vec<(ConnectionId, Arc<A>)> {
        use ConnectionState::{Dead, PartlyReplaced, Replaced};
        self.last_healing = Some(Instant::now());
        let mut replaced = Vec::new();
        for dead in self.by_id.values_mut().filter(|it| matches!(it.state, Dead | PartlyReplaced)) {
            if left.contains(&dead.id) {
                dead.state = PartlyReplaced;
            } else {
                dead.state = Replaced;
                replaced.push((dead.id, Arc::clone(&dead.anchor)));
            }
        }
        replaced
    }

    pub fn forget(&mut self, id: ConnectionId) {
        self.by_id.remove(&id);
    }

    /// Lets go of every anchor and descriptor.
    pub fn clear(&mut self) {
        for connection in std::mem::take(&mut self.by_id).into_values() {
            connection.died.cancel();
        }
    }
}
