//! The task's dealings with a relay, which keeps the live connection when a utility ends.

use std::future::pending;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, anyhow};

use super::dead::Notice;
use super::{Interruption, Service, VolumeTask};
use crate::mounter::EventKind;
use crate::mounter::connections::ConnectionId;
use crate::mounter::control::{MountRequest, Peer};
use crate::mounter::mounts::Mounts;
use crate::mounter::relay::{Relay, RelayNews};
use crate::protocol::Message;

/// Waits for a relay's news, and for ever if there is no relay.
pub async fn news(relay: &mut Option<Relay>) -> RelayNews {
    match relay {
        Some(relay) => relay.news().await,
        None => pending().await,
    }
}

impl<M: Mounts> VolumeTask<M> {
    /// Answers a utility's request for a mount with a socket to the relay. The first one, and the
    /// first after a relay has gone, gets a new connection with a new relay.
    pub(super) async fn relay_to(&mut self, request: &MountRequest) -> Result<()> {
        if self.relay.is_none() {
            let id = ConnectionId::opened_by(self.last_generation);
            let (connection, device) = self.mounts.mount_fuse(id, request.options.clone()).await?;
            self.add_connection(connection);
            self.relay = Some(Relay::new(
                self.mounts.start_relay(request.options.clone()).await?,
                id,
                &device,
            )?);
            self.hold(id, device)?;
        }
        let own_device = self.mounts.make_own_mount(request.options.clone()).await?;
        let link = self.mounts.link()?;
        let supervisor = self.utility.supervisor().context("the supervisor has gone")?;
        // The supervisor comes first, so that the relay never has a utility whose end it would miss.
        supervisor.send_device(&Message::Lifeline(link.inode), &link.supervisor_lifeline)?;
        let relay = self.relay.as_ref().context("the relay has gone")?;
        if self.needs_own_mount_first() {
            relay.tell(&Message::HoldBack);
        }
        relay.link(self.last_generation, &link)?;
        own_device.iter().try_for_each(|device| relay.serve_own_mount(device))?;
        request.caller.send_device(&Message::Mounted, &link.utility_end)
    }

    /// Takes over the relay of an earlier process, if it has the live connection.
    pub(super) async fn adopt_relay(&mut self, peer: Peer) {
        let (relay, connection) = Relay::adopt(peer).await;
        self.last_generation = self.last_generation.max(relay.serving().unwrap_or_default());
        self.relay = Some(relay);
        let live = self.connections.borrow().live().map(|it| it.id);
        match connection {
            Some((id, device)) if live.is_none_or(|live| live == id) => self.hold_again(id, device),
            _ => self.stop_relay().await,
        }
    }

    /// Keeps a descriptor that the supervisor may have let go of while no driver ran.
    fn hold_again(&self, id: ConnectionId, device: OwnedFd) {
        if let Some(supervisor) = self.utility.supervisor()
            && self.connections.borrow().live().is_some()
            && let Err(error) = supervisor.send_device(&Message::Hold(id.0), &device)
        {
            tracing::debug!("cannot give a descriptor to the supervisor: {error}");
        }
        self.connections.send_modify(|it| it.hold(id, device));
    }

    pub(super) async fn take_relay_news(&mut self, news: RelayNews) -> Result<(), Interruption> {
        let (running, utility) = (self.utility.generation(), self.spec.utility());
        let is_on_trial = self.is_on_trial();
        match news {
            RelayNews::Lost(what) => self.report(EventKind::FileLost, what),
            RelayNews::Overdue => self.take_notice(Notice::Overdue),
            RelayNews::Failed(generation, why) if Some(generation) == running => {
                return Err(anyhow!(why).into());
            }
            RelayNews::Unfit(generation, why) if Some(generation) == running && is_on_trial => {
                return Err(anyhow!("it cannot take over the open files: {why}").into());
            }
            RelayNews::Unfit(generation, why) if Some(generation) == running => {
                let outcome = match self.service {
                    Service::Pending => "set healing: Remount",
                    _ => "the volume is mounted anew",
                };
                let cause = anyhow!("the relay cannot use {utility}: {why}; {outcome}");
                self.stop_relay().await;
                return Err(Interruption::RelayLost(cause));
            }
            RelayNews::Failed(..) | RelayNews::Unfit(..) => {}
            RelayNews::Gone => {
                self.relay = None;
                let cause = anyhow!("the relay has ended, so the volume is mounted anew");
                return Err(Interruption::RelayLost(cause));
            }
        }
        Ok(())
    }

    /// Gives the live connection up, unless a relay keeps it for the next utility. A remount that
    /// is under way starts again with a new connection.
    pub(super) async fn lose_utility(&mut self) {
        let is_kept = self.relay.as_ref().is_some_and(|relay| !relay.is_aborted) && {
            let connections = self.connections.borrow();
            connections.exposed().is_some() && connections.unhealed().next().is_none()
        };
        if !is_kept {
            self.mark_dead().await;
        }
    }

    pub(super) async fn stop_relay(&mut self) {
        let Some(relay) = self.relay.take() else { return };
        for what in relay.stop().await.losses {
            self.report(EventKind::FileLost, what);
        }
    }
}
