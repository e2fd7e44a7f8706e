//! What a volume's task asks of the kernel. `kernel` does it for real, and the tests pretend.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::connections::{Connection, ConnectionId};
use super::control::{ControlSocket, Peer};
use super::relay::Link;
use super::{Credentials, Publication};
use crate::linux::process::Process;

/// How long after a healing a container that was starting may still turn up with a dead mount.
pub const STRAGGLER_TIME: Duration = Duration::from_secs(3);

/// See [`Mounts::breaker`].
pub type Breaker = Box<dyn FnOnce() + Send>;

/// The closes whose answers a flush waits for. Some utilities begin to store a file at its last
/// close, which nobody else waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closes {
    None,
    /// Others use the volume, so there may never be a moment without a call.
    Recent,
    All,
}

/// A future that a task can await.
pub trait Work<T>: Future<Output = T> + Send {}

impl<T, F: Future<Output = T> + Send> Work<T> for F {}

/// The mounts and files of one volume.
///
/// No method blocks its thread. Those that say "may hang" wait for a utility, and their futures can
/// be dropped. The others are short, and have to be awaited to their end.
pub trait Mounts: Send + Sync + 'static {
    type Anchor: Send + Sync + 'static;

    /// Makes what a supervisor needs, and listens for it.
    fn prepare(&self, credentials: Credentials) -> impl Work<Result<ControlSocket>>;

    /// Rewrites the credentials. It notes first, beyond the end of this process, whether the
    /// running utility was started with others.
    fn write_credentials(
        &self,
        credentials: Credentials,
        is_outdated: bool,
    ) -> impl Work<Result<()>>;

    /// Finds what an earlier process left. Returns `None` if its mounts are gone, as after a reboot.
    fn survey(&self) -> impl Work<Result<Option<Survey<Self::Anchor>>>>;

    /// Notes who uses the volume, and so which other volumes may be nested with it.
    fn set_consumers(&self, consumers: Vec<String>);

    /// Makes a FUSE mount, and returns its descriptor too. `options` are the utility's wish.
    fn mount_fuse(
        &self,
        id: ConnectionId,
        options: String,
    ) -> impl Work<Result<(Connection<Self::Anchor>, OwnedFd)>>;

    /// Starts a relay, which then waits for its FUSE descriptor. `options` are the utility's wish.
    fn start_relay(&self, options: String) -> impl Work<Result<Peer>>;

    /// Makes the sockets for one generation of a relayed utility.
    fn link(&self) -> Result<Link>;

    /// Shows a utility without a relay its connection.
    fn bind_own_mount(&self, anchor: Arc<Self::Anchor>) -> impl Work<Result<()>>;

    /// Makes the mount that a relayed utility sees, if its pod can see one, and returns its
    /// descriptor.
    fn make_own_mount(&self, options: String) -> impl Work<Result<Option<OwnedFd>>>;

    /// Frees those processes of a dead utility that wait for its own mount.
    fn free_utility(&self) -> impl Work<Result<()>>;

    /// Gives the next utility an empty mount point.
    fn clear_utility_mount(&self) -> impl Work<Result<()>>;

    /// Waits until a privileged utility has mounted. May hang.
    fn await_utility_mount(&self) -> impl Work<Result<()>>;

    /// Makes an anchor of what a privileged utility has mounted.
    fn anchor_utility_mount(&self, id: ConnectionId)
    -> impl Work<Result<Connection<Self::Anchor>>>;

    /// Tells whether a privileged utility has made a mount that the kernel serves.
    fn has_kernel_mount(&self) -> impl Work<Result<bool>>;

    /// Waits until the file system answers. May hang.
    fn probe(&self, anchor: Arc<Self::Anchor>) -> impl Work<Result<()>>;

    /// As [`Mounts::probe`], through the utility's own mount.
    fn probe_own_mount(&self) -> impl Work<Result<()>>;

    /// Gives the utility all that the kernel has for it. May hang.
    fn flush(&self, anchor: Arc<Self::Anchor>, closes: Closes) -> impl Work<Result<()>>;

    /// Makes the volume's `sub_dir`, through the utility's own mount. May hang.
    fn make_sub_dir(&self) -> impl Work<Result<()>>;

    /// Opens the volume's `sub_dir`, if it has one, so that `bind` need not. May hang.
    fn open_sub_dir(&self, anchor: Arc<Self::Anchor>) -> impl Work<Result<()>>;

    /// Tells `on_stall` since when the calls of the live connection have had no answer, and gives
    /// it `None` once they have. May hang, and never returns.
    fn watch(&self, on_stall: impl Fn(Option<Instant>) + Send + Sync) -> impl Work<Infallible>;

    /// Returns what aborts these connections, which frees all who wait for them. It works after
    /// their unmount too.
    fn breaker(&self, anchors: Vec<Arc<Self::Anchor>>) -> impl Work<Breaker>;

    /// Notes, beyond the end of this process, whether the result of a flush is still to be reported.
    fn set_flushing(&self, is_flushing: bool) -> impl Work<Result<()>>;

    fn bind(&self, anchor: Arc<Self::Anchor>, publication: &Publication) -> impl Work<Result<()>>;

    fn is_bound(&self, target: &Path) -> impl Work<Result<bool>>;

    /// Unmounts a target, which need not exist.
    fn unbind(&self, target: &Path) -> impl Work<Result<()>>;

    /// Puts the exposed connection in the place of each dead one, everywhere. May hang.
    fn remount(&self) -> impl Work<Result<Remounted>>;

    /// Names the containers of those `users` who have files of these connections open.
    fn holders(
        &self,
        anchors: Vec<Arc<Self::Anchor>>,
        users: Vec<Process>,
    ) -> impl Work<Result<Vec<String>>>;

    /// Notes the mounts within the volume, before a failed call makes the kernel drop them.
    fn remember_nested(&self) -> impl Work<Result<()>>;

    /// Tells whether another volume of a consumer waits for a healing, which may need this one's
    /// dead connections.
    fn has_unhealed_sibling(&self) -> bool;

    /// Holds the calls of a dead connection back until `release`, and then refuses them with
    /// ESTALE. Returns when the descriptor should be closed. May hang.
    fn drain(
        &self,
        id: ConnectionId,
        device: Arc<OwnedFd>,
        release: impl Work<()>,
    ) -> impl Work<()>;

    fn remove_anchor(&self, anchor: Arc<Self::Anchor>) -> impl Work<Result<()>>;

    /// Removes all anchors. The last unmount ends a connection, which tells its utility to exit.
    fn unmount(&self) -> impl Work<Result<()>>;

    /// Tells whether [`Mounts::unmount`] has been done, perhaps by an earlier process.
    fn is_unmounted(&self) -> impl Work<Result<bool>>;

    /// Removes the volume's folder, with the host's record.
    fn remove(&self) -> impl Work<Result<()>>;
}

/// What an earlier process left of a volume.
pub struct Survey<A> {
    pub control: ControlSocket,
    /// Oldest first. The newest may be alive, and the rest is dead.
    pub connections: Vec<Connection<A>>,
    pub credentials: Credentials,
    /// See [`Mounts::write_credentials`].
    pub is_outdated: bool,
    pub relay: Option<Peer>,
    /// See [`Mounts::set_flushing`].
    pub is_flushing: bool,
}

/// The result of a healing.
#[derive(Default)]
pub struct Remounted {
    /// The dead connections of which a mount may still be in use.
    pub left: Vec<ConnectionId>,
    /// For the user: each mount that could not be replaced or checked, and why.
    pub failures: Vec<String>,
    /// Whether it has failed for a shortage, which calls should wait out.
    pub must_wait: bool,
    /// For the user: each nested mount that is gone for good.
    pub lost: Vec<String>,
    /// The processes of the containers that had dead mounts.
    pub users: Vec<Process>,
}
