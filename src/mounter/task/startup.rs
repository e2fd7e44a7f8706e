//! The states that lead to a mount which answers: Preparing, Launching, Starting and Probing.

use std::collections::BTreeMap;
use std::future::pending;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use futures_util::future::OptionFuture;
use tokio::time::{Instant, timeout};

use super::alarms::Holdup;
use super::credentials::Keys;
use super::teardown::{Flush, STOP_TIME};
use super::{Interruption, Service, State, VolumeTask};
use crate::log::OrLog;
use crate::manifest::mounter::Mode;
use crate::mounter::connections::ConnectionId;
use crate::mounter::control::{ControlSocket, Hello};
use crate::mounter::mounts::Mounts;
use crate::mounter::utility::{End, Utility};
use crate::mounter::{Credentials, Progress};
use crate::protocol::Message;

impl<M: Mounts> VolumeTask<M> {
    /// Makes a new volume's folder. This is the state Preparing.
    pub(super) async fn prepare(&mut self, credentials: Credentials) -> Result<ControlSocket> {
        self.reporter.hide(credentials.values());
        self.keys = Keys::new(credentials.clone(), false);
        self.launcher.record().await?;
        self.mounts.prepare(credentials).await
    }

    /// Takes on a supervisor, and gives it the descriptors to hold. Returns those that it held.
    pub(super) fn greet(&mut self, hello: Hello) -> BTreeMap<ConnectionId, OwnedFd> {
        let Hello { supervisor, running, held, finished } = hello;
        if let Flush::Unreported(end) = &mut self.flush {
            *end = finished;
        }
        for (id, device) in self.connections.borrow().devices() {
            let sent = supervisor.send_device(&Message::Hold(id.0), device);
            sent.or_debug("give a descriptor to the supervisor");
        }
        self.hooks = self.launcher.hooks();
        self.evictions.spawn(self.launcher.eviction());
        self.last_generation = self.last_generation.max(running.unwrap_or_default());
        self.utility = match running {
            Some(generation) => Utility::Running { supervisor, generation },
            None => Utility::Idle { supervisor },
        };
        held
    }

    pub(super) async fn launch(
        &mut self,
        control: &mut ControlSocket,
    ) -> Result<State, Interruption> {
        match &self.utility {
            Utility::Idle { .. } if self.update.must_replace_supervisor => {
                self.utility = Utility::NoSupervisor;
                Ok(State::Launching)
            }
            Utility::NoSupervisor => {
                let hello = self.replace_supervisor(control).await?;
                self.greet(hello);
                Ok(State::Launching)
            }
            Utility::Running { supervisor, .. } => {
                supervisor.send(&Message::Kill);
                match self.during(pending()).await {
                    Err(Interruption::Ended(End::Exited { .. })) => Ok(State::Launching),
                    other => other,
                }
            }
            Utility::Idle { supervisor } => {
                let supervisor = supervisor.clone();
                let (launcher, is_first) =
                    (Arc::clone(&self.launcher), self.service == Service::Pending);
                // Also, a volume that has been withdrawn meanwhile gets no new utility.
                self.during(OptionFuture::from((!is_first).then(|| launcher.tidy()))).await?;
                self.mounts.clear_utility_mount().await?;
                self.hand_over_credentials().await?;
                while control.mount_requests.try_recv().is_ok() {}
                let generation = self.last_generation.next();
                if self.spec.is_relayed() {
                    supervisor.send(&Message::Relayed);
                }
                if is_first {
                    self.alarms.set(Holdup::FirstStart);
                }
                supervisor.send(&Message::Start(generation.0));
                (self.last_generation, self.started) = (generation, Instant::now());
                self.cause_of_kill = None;
                self.utility = Utility::Running { supervisor, generation };
                let place = self.launcher.describe();
                self.reporter.waits_for(format_args!("the utility in {place} has not mounted yet"));
                Ok(State::Starting)
            }
        }
    }

    async fn replace_supervisor(
        &mut self,
        control: &mut ControlSocket,
    ) -> Result<Hello, Interruption> {
        let launcher = Arc::clone(&self.launcher);
        if !self.hooks.has_lasting_cache {
            self.report_missed_drain("was not run, as the utility's pod has ended");
        }
        self.take_departure_verdict(Ok(())).await;
        self.free_utility().await;
        self.during(launcher.stop()).await??;
        if self.update.must_replace_supervisor {
            // It would call again, and be taken for its successor.
            self.during(timeout(STOP_TIME, launcher.stopped()))
                .await?
                .or_debug("see a supervisor go");
            self.update.must_replace_supervisor = false;
        }
        while control.hellos.try_recv().is_ok() {}
        let launching = launcher.launch();
        self.update.launched = Some(Instant::now());
        self.reporter.waits_for(format_args!("{} has not started yet", launcher.describe()));
        self.during(launching).await??;
        let (place, mut known) = (launcher.describe(), None);
        loop {
            let next = async {
                tokio::select! {
                    biased;
                    Some(hello) = control.hellos.recv() => Ok(hello),
                    progress = launcher.progress(known.as_ref()) => Err(progress),
                }
            };
            match self.during(next).await? {
                Ok(hello) => return Ok(hello),
                Err(Progress::Lost(how)) => return Err(anyhow!("{place} {how}").into()),
                Err(Progress::Delayed(cause)) => {
                    self.reporter.waits_for(format_args!("{place} has not started yet: {cause}"));
                    known = Some(Progress::Delayed(cause));
                }
            }
        }
    }

    pub(super) async fn await_mount(
        &mut self,
        control: &mut ControlSocket,
    ) -> Result<State, Interruption> {
        let (mounts, id) =
            (Arc::clone(&self.mounts), ConnectionId::opened_by(self.last_generation));
        // One in an image without a `fusermount` asks the shim too.
        let is_privileged = self.spec.mode == Mode::Privileged;
        let next = async {
            tokio::select! {
                request = control.next_mount_request() => request.map(Some),
                mounted = mounts.await_utility_mount(), if is_privileged => mounted.map(|()| None),
            }
        };
        let Some(request) = self.during(next).await?? else {
            self.add_connection(mounts.anchor_utility_mount(id).await?);
            return Ok(State::Probing);
        };
        if self.spec.is_relayed() {
            self.relay_to(&request).await.inspect_err(|error| request.refuse(error))?;
            return Ok(State::Probing);
        }
        let mounted = mounts.mount_fuse(id, request.options.clone()).await;
        let (connection, device) = mounted.inspect_err(|error| request.refuse(error))?;
        self.add_connection(connection);
        mounts.bind_own_mount(self.live_anchor()?).await.inspect_err(|it| request.refuse(it))?;
        request.caller.send_device(&Message::Mounted, &device)?;
        // The supervisor comes last. So if it hands a descriptor to a later process, that one knows
        // that the utility has it too.
        self.hold(id, device)?;
        Ok(State::Probing)
    }

    /// Keeps the live connection's descriptor open, here and in the supervisor.
    pub(super) fn hold(&self, id: ConnectionId, device: OwnedFd) -> Result<()> {
        let supervisor = self.utility.supervisor().context("the supervisor has gone")?;
        supervisor.send_device(&Message::Hold(id.0), &device)?;
        self.connections.send_modify(|it| it.hold(id, device));
        Ok(())
    }

    pub(super) async fn probe(&mut self) -> Result<State, Interruption> {
        if self.needs_own_mount_first() {
            let mounts = Arc::clone(&self.mounts);
            self.during(mounts.probe_own_mount()).await??;
            self.await_readiness().await?;
            // A store may keep no empty folder, so each generation has to be told of it.
            self.during(mounts.make_sub_dir()).await??;
            self.relay.iter().for_each(|relay| relay.tell(&Message::GoOn));
        }
        if let Some(relay) = &self.relay {
            self.during(relay.taken_over_by(self.last_generation)).await?;
            // The relay has asked the utility itself, and the kernel knows the root already.
            if self.connections.borrow().exposed().is_some() {
                return Ok(State::Attaching);
            }
        }
        let (mounts, anchor) = (Arc::clone(&self.mounts), self.live_anchor()?);
        self.during(mounts.probe(Arc::clone(&anchor))).await??;
        self.during(mounts.open_sub_dir(anchor)).await??;
        Ok(State::Attaching)
    }

    /// Tells whether a generation has to do something before it gets an application's call.
    pub(super) fn needs_own_mount_first(&self) -> bool {
        self.hooks.readiness_probe.is_some() || self.spec.sub_dir.is_some()
    }
}
