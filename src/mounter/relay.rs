//! What a volume's relay is doing, as far as it has said.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::timeout;

use super::connections::ConnectionId;
use super::control::Peer;
use super::utility::Generation;
use crate::log::OrLog;
use crate::protocol::Message;

/// How long a relay gets to answer. It waits for nothing, so only a frozen one needs longer.
const ANSWER_TIME: Duration = Duration::from_secs(10);

pub struct Relay {
    peer: Peer,
    /// The latest generation that has taken over.
    serving: watch::Sender<Option<Generation>>,
    /// That generation has stored everything, and has been told to end.
    is_drained: bool,
    /// Its connection has ended, as `umount --force` ends that of a mount which stays.
    pub is_aborted: bool,
}

/// The sockets that join one generation to a relay.
pub struct Link {
    pub relay_end: OwnedFd,
    /// What the utility takes for the FUSE device.
    pub utility_end: OwnedFd,
    /// That of `utility_end`, by which the supervisor finds the processes that serve.
    pub inode: u64,
    pub relay_lifeline: OwnedFd,
    pub supervisor_lifeline: OwnedFd,
}

/// What a relay has said.
pub enum RelayNews {
    Unfit(Generation, String),
    Failed(Generation, String),
    Lost(String),
    Overdue,
    Gone,
}

/// What a relay has said before it ended.
#[derive(Default)]
pub struct LastWords {
    pub losses: Vec<String>,
    pub is_drained: bool,
}

impl Relay {
    /// Gives a new relay its connection.
    pub fn new(peer: Peer, id: ConnectionId, device: &OwnedFd) -> Result<Self> {
        peer.send_device(&Message::Hold(id.0), device)?;
        Ok(Self::over(peer))
    }

    fn over(peer: Peer) -> Self {
        Self { peer, serving: watch::Sender::new(None), is_drained: false, is_aborted: false }
    }

    /// Hears the greeting of an earlier process's relay, and returns its connection too.
    pub async fn adopt(peer: Peer) -> (Self, Option<(ConnectionId, OwnedFd)>) {
        let relay = Self::over(peer);
        let greeting = async {
            let (Message::Hold(id), device) = relay.peer.receive().await? else { return None };
            let (Message::Hello(serving), _) = relay.peer.receive().await? else { return None };
            relay.serving.send_replace(serving.map(Generation));
            Some((ConnectionId(id), device?))
        };
        let connection = timeout(ANSWER_TIME, greeting).await.ok().flatten();
        (relay, connection)
    }

    pub fn serving(&self) -> Option<Generation> {
        self.serving.borrow().filter(|_| !self.is_drained)
    }

    /// Returns a future that ends once [`Relay::news`] has heard that `generation` serves.
    pub fn taken_over_by(&self, generation: Generation) -> impl Future<Output = ()> + use<> {
        let mut serving = self.serving.subscribe();
        async move {
            let heard = serving.wait_for(|it| *it == Some(generation)).await;
            heard.map(drop).or_debug("hear of a takeover");
        }
    }

    /// Sends a message. If the relay has gone, [`Relay::news`] says so.
    pub fn tell(&self, message: &Message) {
        self.peer.send(message);
    }

    pub fn serve_own_mount(&self, device: &OwnedFd) -> Result<()> {
        self.peer.send_device(&Message::OwnMount, device)
    }

    pub fn link(&self, generation: Generation, link: &Link) -> Result<()> {
        [&link.relay_end, &link.utility_end, &link.relay_lifeline]
            .into_iter()
            .try_for_each(|end| self.peer.send_device(&Message::Link(generation.0), end))
    }

    /// Waits for news. Nothing is lost if the future is dropped.
    pub async fn news(&mut self) -> RelayNews {
        loop {
            let Some((message, _)) = self.peer.receive().await else { return RelayNews::Gone };
            match message {
                Message::Ready(generation) => {
                    self.serving.send_replace(Some(Generation(generation)));
                    self.is_drained = false;
                }
                Message::Drained => self.is_drained = true,
                Message::Aborted => self.is_aborted = true,
                Message::Unfit(number, why) => return RelayNews::Unfit(Generation(number), why),
                Message::Failed(number, why) => return RelayNews::Failed(Generation(number), why),
                Message::Lost(what) => return RelayNews::Lost(what),
                Message::Overdue => return RelayNews::Overdue,
                _ => {}
            }
        }
    }

    /// Ends the relay. Its calls in flight can be queued again only after that.
    pub async fn stop(mut self) -> LastWords {
        self.peer.send(&Message::Kill);
        let mut losses = Vec::new();
        let listen = async {
            loop {
                match self.news().await {
                    RelayNews::Lost(what) => losses.push(what),
                    RelayNews::Gone => break,
                    _ => {}
                }
            }
        };
        timeout(ANSWER_TIME, listen).await.or_warn("see the relay end");
        LastWords { losses, is_drained: self.is_drained }
    }
}
