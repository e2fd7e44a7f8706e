//! Starting a volume's relay, finding it again, and making the sockets that join it to a utility.

use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::control::Peer;
use super::folder::{RELAY, RELAY_SOCKET};
use super::relay::Link;
use super::{Folder, Settings, VolumeSpec, mount_options};
use crate::fuse::MAX_MESSAGE;
use crate::linux::packet::{self, Socket};
use crate::manifest::mounter::WritesStoredBy;

/// The most bytes of unstored writes that one relay keeps.
const JOURNAL_LIMIT: usize = 64 << 20;
/// A packet has to fit into its socket's buffer whole.
const SOCKET_BUFFER: usize = 4 * MAX_MESSAGE;

/// Starts a relay, which then waits for its FUSE descriptor. It is the volume's own copy of the
/// program, so it stays of one release with the supervisor.
pub fn start(
    folder: &Folder,
    spec: &VolumeSpec,
    options: &str,
    settings: Settings,
) -> Result<Peer> {
    let listener = packet::listen(folder.path(), RELAY_SOCKET, 0o600)?;
    let socket = Socket::connect(folder.path(), RELAY_SOCKET)?;
    let stored_by = match spec.writes_stored_by {
        Some(WritesStoredBy::Write) => "write",
        Some(WritesStoredBy::Fsync) => "fsync",
        Some(WritesStoredBy::Close) => "close",
        None => "fsync+close",
    };
    let mut command = Command::new(folder.pod_dir().join(RELAY));
    command.args(["relay", stored_by, &JOURNAL_LIMIT.to_string()]);
    command.arg(settings.heal_wait.as_millis().to_string());
    command.args(settings.is_in_container.then_some("leave-cgroup"));
    command.args(spec.unprivileged().map(|_| "unprivileged"));
    command.args(mount_options::only_user(spec, options).map(|user| format!("only={user}")));
    let output = command.env_clear().stdin(listener).stdout(Stdio::null()).output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", said.trim());
    if !said.is_empty() {
        tracing::warn!("the relay has started, but {}", said.trim());
    }
    Ok(Peer::new(socket))
}

/// Calls the relay that an earlier process has started. Returns `None` if there is none.
pub fn find(folder: &Folder) -> Result<Option<Peer>> {
    match Socket::connect(folder.path(), RELAY_SOCKET) {
        Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => Ok(None),
        socket => Ok(Some(Peer::new(socket.context("cannot call the relay")?))),
    }
}

pub fn link(spec: &VolumeSpec) -> Result<Link> {
    // Only root can make a buffer that large. An unprivileged relay takes smaller writes.
    let buffer = spec.unprivileged().is_none().then_some(SOCKET_BUFFER);
    let [relay_end, utility_end] = packet::pair(buffer)?;
    let [relay_lifeline, supervisor_lifeline] = packet::pair(None)?;
    let inode = rustix::fs::fstat(&utility_end)?.st_ino;
    Ok(Link { relay_end, utility_end, inode, relay_lifeline, supervisor_lifeline })
}
