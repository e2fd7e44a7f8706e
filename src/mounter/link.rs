//! The socket in a mounter pod. Whoever calls on it is not trusted, and reaches this volume alone.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::protocol::{MAX_PACKET, Message, SOCKET};
use crate::linux::{fuse, packet};

/// A caller says who it is at once, unless it is frozen. It can call again.
const GREETING_LIMIT: Duration = Duration::from_secs(10);
const MOST_HELD: usize = 256;
/// After an error such as a lack of descriptors, whose end the kernel does not announce.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Link {
    pub supervisors: mpsc::Receiver<Greeting>,
    pub mount_requests: mpsc::Receiver<MountRequest>,
    _listening: AbortOnDropHandle<()>,
}

pub struct Greeting {
    pub supervisor: Peer,
    /// The generation whose utility runs.
    pub running: Option<u32>,
    pub held: BTreeMap<u32, OwnedFd>,
}

pub struct MountRequest {
    pub caller: Peer,
    pub options: String,
}

impl Link {
    pub fn open(shown: &Path) -> Result<Self> {
        let listener = packet::Listener::replace(shown, SOCKET)
            .with_context(|| format!("cannot listen in {}", shown.display()))?;
        let ((greeted, supervisors), (asked, mount_requests)) =
            (mpsc::channel(2), mpsc::channel(2));
        let listening = tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok(socket) => {
                        let call = take_call(Peer(Arc::new(socket)), &greeted, &asked);
                        let _ = tokio::time::timeout(GREETING_LIMIT, call).await;
                    }
                    Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
                }
            }
        });
        Ok(Self { supervisors, mount_requests, _listening: AbortOnDropHandle::new(listening) })
    }
}

async fn take_call(
    peer: Peer,
    greeted: &mpsc::Sender<Greeting>,
    asked: &mpsc::Sender<MountRequest>,
) {
    let mut held = BTreeMap::new();
    loop {
        match peer.receive().await {
            Some((Message::Hold(generation), Some(device))) if held.len() < MOST_HELD => {
                held.insert(generation, device);
            }
            Some((Message::Hello(running), _)) => {
                return drop(greeted.send(Greeting { supervisor: peer, running, held }).await);
            }
            Some((Message::Mount(options), _)) => {
                if let Err(full) = asked.try_send(MountRequest { caller: peer, options }) {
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

#[derive(Clone)]
pub struct Peer(Arc<packet::Socket>);

impl Peer {
    /// If the peer has gone, [`Peer::receive`] says so.
    pub fn send(&self, message: &Message) {
        let _ = self.0.send(&message.encode(), None);
    }

    pub fn send_device(&self, message: &Message, device: &OwnedFd) -> io::Result<()> {
        self.0.send(&message.encode(), Some(device.as_fd()))
    }

    /// `None` once the peer has gone. A descriptor is a FUSE device.
    pub async fn receive(&self) -> Option<(Message, Option<OwnedFd>)> {
        let mut packet = vec![0; MAX_PACKET];
        loop {
            let (length, fd) = self.0.receive(&mut packet).await.ok()?;
            let fd = fd.and_then(|fd| {
                if fuse::is_device(&fd) {
                    return Some(fd);
                }
                // The close of a file in the pod's own volume would wait for the pod.
                tokio::task::spawn_blocking(move || drop(fd));
                None
            });
            match Message::decode(&packet[..length]) {
                Some(message) => return Some((message, fd)),
                None if length == 0 => return None,
                None => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn messages_arrive_as_sent(number: u32, status: i32, text in "(?s).*") {
            use Message::*;
            for message in [
                Hold(number), Hello(None), Hello(Some(number)), Output(text.clone()),
                Ended(status, text.clone()), Start(number), Served, Release(number), Kill, Finish,
                Mount(text.clone()), Mounted, Refused(text.clone()),
            ] {
                prop_assert_eq!(Message::decode(&message.encode()), Some(message));
            }
            prop_assert_eq!(Message::decode(format!("newer {text}").as_bytes()), None);
        }
    }
}
