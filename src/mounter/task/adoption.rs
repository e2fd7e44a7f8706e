//! Adopting: taking over a volume whose mounts and supervisor have outlived an earlier process.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use tokio::time::{Instant, sleep, timeout};

use super::alarms::Holdup;
use super::credentials::Keys;
use super::teardown::Flush;
use super::{BACKOFF, Interruption, Service, State, Stop, VolumeTask};
use crate::manifest::mounter::Mode;
use crate::mounter::connections::{Connections, Server};
use crate::mounter::control::{ControlSocket, Hello};
use crate::mounter::mounts::{Mounts, Survey};
use crate::mounter::relay::Relay;
use crate::mounter::{EventKind, Progress};
use crate::protocol::Message;

/// How long a supervisor gets to call a new process, if its volume is to go anyway.
const HELLO_TIME: Duration = Duration::from_secs(10);
/// How long it gets once its launcher has given it up. A pod that was deleted by force is gone
/// from the API while its supervisor still runs.
const HELLO_TIME_IF_LOST: Duration = Duration::from_millis(500);

impl<M: Mounts> VolumeTask<M> {
    /// Rebuilds the state from the anchors, and from what the supervisor says and holds.
    pub(super) async fn adopt(&mut self) -> Result<ControlSocket, Stop> {
        if self.publications.find_bound().await {
            self.service = Service::Up { since: Instant::now() };
            self.is_drain_due = self.hooks.pre_unmount.is_some();
        }
        let Survey { mut control, connections, credentials, is_outdated, relay, is_flushing } =
            self.survey().await?;
        if is_flushing {
            self.flush = Flush::Unreported(None);
        }
        self.reporter.hide(credentials.values());
        self.keys = Keys::new(credentials, is_outdated);
        // A supervisor that is frozen must not keep a killed consumer for ever.
        self.alarms.set(Holdup::Outage);
        let hello = self.await_earlier_supervisor(&mut control).await;
        self.alarms.set(Holdup::None);
        let mut held = hello.map(|hello| self.greet(hello)).unwrap_or_default();
        for mut connection in connections {
            self.mark_dead().await;
            self.last_generation = self.last_generation.max(connection.id.opener());
            connection.device = held.remove(&connection.id).map(Arc::new);
            self.add_connection(connection);
            self.connections.send_modify(Connections::expose);
        }
        for id in held.into_keys() {
            self.release(id);
        }
        if let Some(relay) = relay {
            self.adopt_relay(relay).await;
        }

        if self.service == Service::Pending {
            return Err(Stop::Unwanted);
        }
        if self.is_live_connection_served() {
            // A utility that has not replaced the dead mounts yet may not be ready to.
            let is_new = self.connections.borrow().dead().next().is_some();
            let must_probe = is_new && self.needs_own_mount_first();
            self.state = if must_probe { State::Probing } else { State::Attaching };
        } else {
            self.utility.tell(&Message::Kill);
            let part =
                if self.spec.is_relayed() && self.relay.is_none() { "relay" } else { "utility" };
            self.interrupt(&anyhow!("the {part} ended while mountlet was not running")).await;
        }
        Ok(control)
    }

    /// Finds what is left of the volume. An error does not mean that it is gone, so this tries
    /// until it has an answer.
    async fn survey(&mut self) -> Result<Survey<M::Anchor>, Stop> {
        let mut backoff = BACKOFF;
        loop {
            match self.mounts.survey().await {
                Ok(survey) => return survey.ok_or(Stop::Unwanted),
                Err(error) => self.report(EventKind::HealingFailed, &error),
            }
            if let Err(Interruption::Stop(stop)) = self.during(backoff.sleep()).await {
                return Err(stop);
            }
        }
    }

    /// Waits for the earlier process's supervisor to call. It may be paused or slow, so there is no
    /// limit, unless the volume is to go anyway.
    async fn await_earlier_supervisor(&mut self, control: &mut ControlSocket) -> Option<Hello> {
        let launcher = Arc::clone(&self.launcher);
        let lost = async {
            let mut known = None;
            while !matches!(known, Some(Progress::Lost(_))) {
                known = Some(launcher.progress(known.as_ref()).await);
            }
            sleep(HELLO_TIME_IF_LOST).await;
        };
        let mut hello = pin!(async {
            tokio::select! {
                hello = control.hellos.recv() => hello,
                () = lost => None,
            }
        });
        if matches!(self.service, Service::Up { .. })
            && let Ok(hello) = self.during(&mut hello).await
        {
            return hello;
        }
        timeout(HELLO_TIME, hello).await.ok().flatten()
    }

    /// Tells whether the newest connection of an earlier process still works.
    fn is_live_connection_served(&self) -> bool {
        let connections = self.connections.borrow();
        if self.spec.is_relayed() {
            let serving = self.relay.as_ref().and_then(Relay::serving);
            return connections.live().is_some()
                && serving.is_some()
                && serving == self.utility.generation();
        }
        connections.live().is_some_and(|live| {
            let has_utility = self.utility.generation() == Some(live.id.opener())
                && (self.spec.mode == Mode::Privileged || live.device.is_some());
            has_utility || (live.server == Server::Kernel && connections.dead().next().is_none())
        })
    }
}
