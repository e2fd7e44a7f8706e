//! The control socket, on which a supervisor and the `fusermount` shim call.
//!
//! Callers are not trusted. Each volume has a socket of its own, so they reach that volume alone.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::connections::ConnectionId;
use super::utility::{End, Generation};
use crate::linux::{SHORTAGE_PAUSE, fuse, packet};
use crate::log::OrLog;
use crate::protocol::{MAX_PACKET, Message, SOCKET};

/// How long a caller gets to say who it is. Only a frozen one needs longer, and it can call again.
const HELLO_LIMIT: Duration = Duration::from_secs(10);
const MOST_HELD: usize = 256;

/// A listening socket, with its callers sorted by what they want. Dropping it stops the listening.
pub struct ControlSocket {
    pub hellos: mpsc::Receiver<Hello>,
    pub mount_requests: mpsc::Receiver<MountRequest>,
    _listening: AbortOnDropHandle<()>,
}

/// A supervisor that has called, and what it has said.
pub struct Hello {
    pub supervisor: Peer,
    /// The generation whose utility runs.
    pub running: Option<Generation>,
    /// The FUSE descriptors that it has kept open.
    pub held: BTreeMap<ConnectionId, OwnedFd>,
    /// How its utility ended, if that was after the unmount.
    pub finished: Option<End>,
}

/// A call of the `fusermount` shim.
pub struct MountRequest {
    pub caller: Peer,
    pub options: String,
}

impl ControlSocket {
    /// Listens in the folder that the supervisor sees, in the place of any earlier socket.
    pub fn open(pod_dir: &Path) -> Result<Self> {
        let listener = packet::Listener::replace(pod_dir, SOCKET)
            .with_context(|| format!("cannot listen in {}", pod_dir.display()))?;
        let peers = stream::unfold(listener, |listener| async {
            loop {
                match listener.accept().await {
                    Ok(socket) => return Some((Peer::new(socket), listener)),
                    Err(error) => tracing::debug!("cannot take a call: {error}"),
                }
                sleep(SHORTAGE_PAUSE).await;
            }
        });
        Ok(Self::over(peers))
    }

    /// Takes its callers from `peers`.
    pub(super) fn over(peers: impl Stream<Item = Peer> + Send + 'static) -> Self {
        let (hello_sender, hellos) = mpsc::channel(2);
        let (request_sender, mount_requests) = mpsc::channel(2);
        let listening = async move {
            let mut peers = std::pin::pin!(peers);
            while let Some(peer) = peers.next().await {
                let call = take_call(peer, &hello_sender, &request_sender);
                timeout(HELLO_LIMIT, call).await.or_debug("hear what a caller wants");
            }
        };
        let _listening = AbortOnDropHandle::new(tokio::spawn(listening.in_current_span()));
        Self { hellos, mount_requests, _listening }
    }

    pub(super) async fn next_mount_request(&mut self) -> Result<MountRequest> {
        self.mount_requests.recv().await.context("the control socket is closed")
    }
}

async fn take_call(
    peer: Peer,
    hellos: &mpsc::Sender<Hello>,
    requests: &mpsc::Sender<MountRequest>,
) {
    let (mut held, mut finished) = (BTreeMap::new(), None);
    loop {
        match peer.receive().await {
            Some((Message::Hold(id), Some(device))) if held.len() < MOST_HELD => {
                held.insert(ConnectionId(id), device);
            }
            Some((Message::Finished(status, output), _)) => {
                finished = Some(End::of(status, output))
            }
            Some((Message::Hello(running), _)) => {
                let running = running.map(Generation);
                let hello = Hello { supervisor: peer, running, held, finished };
                return hellos.send(hello).await.or_debug("pass a supervisor on");
            }
            Some((Message::Mount(options), _)) => {
                if let Err(full) = requests.try_send(MountRequest { caller: peer, options }) {
                    full.into_inner().refuse("the volume is mounted already");
                }
                return;
            }
            _ => return,
        }
    }
}

impl MountRequest {
    pub fn refuse(&self, reason: impl std::fmt::Display) {
        self.caller.send(&Message::Refused(format!("{reason:#}")));
    }
}

/// A message, with the FUSE descriptor that came with it.
pub type Received = (Message, Option<OwnedFd>);

/// What carries messages to and from one caller: a socket, or a channel in the tests.
pub trait Transport: Send + Sync {
    /// Fails rather than wait for a caller that does not read.
    fn send(&self, message: &Message, device: Option<BorrowedFd<'_>>) -> io::Result<()>;

    /// Returns `None` once the caller has gone. Nothing is lost if the future is dropped.
    fn receive(&self) -> BoxFuture<'_, Option<Received>>;
}

/// The core's end of one call. The call ends with its last clone.
#[derive(Clone)]
pub struct Peer(Arc<dyn Transport>);

impl Peer {
    pub fn new(transport: impl Transport + 'static) -> Self {
        Self(Arc::new(transport))
    }

    /// Sends a message. If the caller has gone, [`Peer::receive`] says so.
    pub fn send(&self, message: &Message) {
        self.0.send(message, None).or_debug("send on the control socket");
    }

    pub fn send_device(&self, message: &Message, device: &OwnedFd) -> Result<()> {
        Ok(self.0.send(message, Some(device.as_fd()))?)
    }

    /// Returns the next message, or `None` once the caller has gone.
    pub async fn receive(&self) -> Option<Received> {
        self.0.receive().await
    }
}

impl Transport for packet::Socket {
    fn send(&self, message: &Message, device: Option<BorrowedFd<'_>>) -> io::Result<()> {
        self.send(&message.encode(), device)
    }

    fn receive(&self) -> BoxFuture<'_, Option<Received>> {
        async {
            let mut packet = vec![0; MAX_PACKET];
            loop {
                let (length, fd) = self.receive(&mut packet).await.ok()?;
                let device = fd.and_then(keep_if_fuse_device);
                match Message::decode(&packet[..length]) {
                    Some(message) => return Some((message, device)),
                    None if length == 0 => return None,
                    None => {}
                }
            }
        }
        .boxed()
    }
}

fn keep_if_fuse_device(fd: OwnedFd) -> Option<OwnedFd> {
    if fuse::is_device(&fd) {
        return Some(fd);
    }
    // The close of a file in the caller's own volume would wait for the caller.
    tokio::task::spawn_blocking(move || drop(fd));
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::Hook;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn messages_arrive_as_sent(number: u32, status: i32, text in "(?s).*") {
            use Message::*;
            for message in [
                Hold(number), Hello(None), Hello(Some(number)), Output(text.clone()),
                Ended(status, text.clone()), Start(number), Served, Release(number), Kill, Finish,
                Mount(text.clone()), Mounted, Refused(text.clone()), Relayed, Lifeline(number.into()),
                Link(number), Ready(number), Unfit(number, text.clone()), Overdue, Drained,
                Failed(number, text.clone()), Lost(text.clone()), Finished(status, text.clone()),
                Aborted, Stuck, Forked, Check, OwnMount, HoldBack, GoOn, Run(Hook::ReadinessProbe),
                Ran(Hook::PreUnmount, Ok(())), Ran(Hook::ReadinessProbe, Err(text.clone())),
            ] {
                prop_assert_eq!(Message::decode(&message.encode()), Some(message));
            }
            prop_assert_eq!(Message::decode(format!("newer {text}").as_bytes()), None);
        }
    }

    /// Supervisors of the first release are still running somewhere.
    #[test]
    fn the_released_words_keep_their_spelling() {
        use Message::*;
        for (message, packet) in [
            (Hold(1), "hold 1"),
            (Hello(Some(2)), "hello 2"),
            (Hello(None), "hello idle"),
            (Output("a b".into()), "output a b"),
            (Ended(256, "a b".into()), "ended 256 a b"),
            (Finished(256, "a b".into()), "finished 256 a b"),
            (Start(3), "start 3"),
            (Served, "served"),
            (Release(4), "release 4"),
            (Kill, "kill"),
            (Finish, "finish"),
            (Mount("ro,x".into()), "mount ro,x"),
            (Mounted, "mounted"),
            (Refused("no".into()), "refused no"),
            (Relayed, "relayed"),
            (Lifeline(5), "lifeline 5"),
            (Link(6), "link 6"),
            (Ready(7), "ready 7"),
            (Unfit(8, "a b".into()), "unfit 8 a b"),
            (Failed(9, "a b".into()), "failed 9 a b"),
            (Lost("a b".into()), "lost a b"),
            (Overdue, "overdue"),
            (Drained, "drained"),
            (Aborted, "aborted"),
            (Stuck, "stuck"),
            (Forked, "forked"),
            (Check, "check"),
            (OwnMount, "own-mount"),
            (HoldBack, "hold-back"),
            (GoOn, "go-on"),
            (Run(Hook::ReadinessProbe), "run readinessProbe"),
            (Ran(Hook::PreUnmount, Ok(())), "ran preUnmount"),
            (Ran(Hook::PreUnmount, Err("a b".into())), "ran preUnmount a b"),
        ] {
            assert_eq!(message.encode(), packet.as_bytes());
        }
    }
}
