//! The timers of a volume's dead connections: how long their calls wait, and how long they are
//! remembered. Each runs as a task of its own, and tells the volume's task what has become due.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::log::OrLog;
use crate::mounter::Settings;
use crate::mounter::connections::{ConnectionId, Connections};
use crate::mounter::mounts::{Mounts, STRAGGLER_TIME};

/// How long calls wait for a new mount to be put on top of the dead one. That needs the lock of the
/// dead root, which a waiting lookup holds.
const COVER_TIME: Duration = Duration::from_secs(2);

pub enum Notice {
    /// Calls have waited for as long as they may.
    Overdue,
    /// The calls of this connection are being answered, so nobody else need hold its descriptor.
    Released(ConnectionId),
    /// No mount of this connection is expected to turn up any more.
    Forgotten(ConnectionId),
}

pub struct DeadConnections<M: Mounts> {
    mounts: Arc<M>,
    connections: watch::Receiver<Connections<M::Anchor>>,
    settings: Settings,
    sender: mpsc::UnboundedSender<Notice>,
    notices: mpsc::UnboundedReceiver<Notice>,
    closed: CancellationToken,
}

impl<M: Mounts> DeadConnections<M> {
    pub fn new(
        mounts: Arc<M>,
        connections: watch::Receiver<Connections<M::Anchor>>,
        settings: Settings,
    ) -> Self {
        let (sender, notices) = mpsc::unbounded_channel();
        Self { mounts, connections, settings, sender, notices, closed: CancellationToken::new() }
    }

    pub async fn notice(&mut self) -> Notice {
        match self.notices.recv().await {
            Some(notice) => notice,
            None => std::future::pending().await,
        }
    }

    /// Holds a connection's calls back until its healing, for at most `heal_wait`.
    pub fn drain(&self, id: ConnectionId, device: Arc<OwnedFd>) {
        let (mounts, notify) = (Arc::clone(&self.mounts), self.notifier());
        let (mut connections, settings) = (self.connections.clone(), self.settings);
        self.spawn(async move {
            let release = async {
                let mut successors = connections.clone();
                let healed = async { connections.wait_for(|it| !it.is_unhealed(id)).await.is_ok() };
                let in_the_way = async {
                    successors
                        .wait_for(|it| it.exposed().is_some())
                        .await
                        .map(drop)
                        .or_debug("await a successor");
                    sleep(COVER_TIME).await;
                };
                let (is_healed, is_overdue) = tokio::select! {
                    biased;
                    _ = healed => (true, false),
                    () = sleep(settings.heal_wait) => (false, true),
                    () = in_the_way, if !settings.can_attach_beneath => (false, false),
                };
                if !is_healed {
                    let noted = mounts.remember_nested().await;
                    noted.or_warn("note the mounts within a dead volume");
                }
                if is_overdue {
                    notify(Notice::Overdue);
                }
                notify(Notice::Released(id));
            };
            mounts.drain(id, device, release).await;
        });
    }

    /// Keeps a replaced connection known while a container or a sibling may still have its mount.
    pub fn forget_later(&self, id: ConnectionId) {
        let (mounts, notify) = (Arc::clone(&self.mounts), self.notifier());
        self.spawn(async move {
            sleep(STRAGGLER_TIME).await;
            while mounts.has_unhealed_sibling() {
                sleep(STRAGGLER_TIME).await;
            }
            notify(Notice::Forgotten(id));
        });
    }

    /// Ends all of this work, and so closes its descriptors.
    pub fn close(&self) {
        self.closed.cancel();
    }

    fn notifier(&self) -> impl Fn(Notice) + Send + Sync + use<M> {
        let sender = self.sender.clone();
        move |notice| {
            // The volume's task has ended, and has no use for it.
            let _ = sender.send(notice);
        }
    }

    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(work).in_current_span());
    }
}
