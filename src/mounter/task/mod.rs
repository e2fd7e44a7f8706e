//! The task that owns a volume's state. The diagram is at the top of the `mounter` module.
//!
//! Each state has one function, which does its work and returns the next state. While that work
//! waits, [`VolumeTask::during`] takes the other inputs, and some of those interrupt it.

mod adoption;
mod dead;
mod publications;
mod reporter;
mod teardown;

use std::collections::BTreeMap;
use std::future::pending;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{Instrument, debug};

use super::connections::{Connection, ConnectionId, Connections, Death, Server};
use super::control::{ControlSocket, Hello};
use super::mounts::{Mounts, Remounted};
use super::utility::{End, Generation, News, Utility};
use super::volume::Request;
use super::{
    EventKind, Health, Launcher, Origin, Progress, Settings, Volume, VolumeConfig, VolumeSpec,
};
use crate::backoff::Backoff;
use crate::log::OrLog;
use crate::manifest::mounter::Mode;
use crate::protocol::Message;
use dead::{DeadConnections, Notice};
use publications::{Demand, Publications};
use reporter::Reporter;

/// Between two attempts at a utility that fails, or at a step of the teardown.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(15));
/// A utility that serves for less than this has ended quickly.
const QUICK: Duration = Duration::from_secs(1);
/// After so many quick ends in a row, each start waits until [`QUICK`] has passed.
const MOST_QUICK_ENDS: u32 = 200;
/// A step that fails is mostly the first sign of the utility's end, which tells more. That end is
/// awaited for so long.
const END_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// The states between the opening of a volume (Preparing or Adopting) and its teardown (Stopping).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Getting a supervisor that runs nothing. Two generations never run at once, as they would
    /// share a store.
    Launching,
    /// The utility has been started, and has not mounted yet.
    Starting,
    /// Its mount is made, and has not answered yet.
    Probing,
    /// The mount is being brought to the consumers: bound for the first time, or in the place of
    /// the dead mounts.
    Attaching,
    Serving,
    /// Waiting before the next attempt.
    Pausing {
        until: Instant,
    },
}

/// What the consumers have of the volume, and since when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Service {
    /// It has never been served.
    Pending,
    Up {
        since: Instant,
    },
    Down {
        since: Instant,
    },
}

/// What ends a state's work early.
enum Interruption {
    Failed(Error),
    Ended(End),
    Stop(Stop),
}

/// Why a volume goes.
enum Stop {
    /// Nobody has a publication any more.
    Unwanted,
    NeverMounted(Error),
}

impl From<Error> for Interruption {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

struct VolumeTask<M: Mounts> {
    spec: VolumeSpec,
    settings: Settings,
    launcher: Arc<dyn Launcher>,
    mounts: Arc<M>,
    reporter: Reporter,
    requests: mpsc::UnboundedReceiver<Request>,

    state: State,
    service: Service,
    utility: Utility,
    /// The highest that may have been started.
    last_generation: Generation,
    connections: watch::Sender<Connections<M::Anchor>>,
    dead: DeadConnections<M>,
    publications: Publications<M>,
    backoff: Backoff,
    quick_ends: u32,
}

/// Starts a volume's task in the current span. `mounts` is given a view of its connections.
pub fn spawn<M: Mounts>(
    config: VolumeConfig,
    settings: Settings,
    mounts: impl FnOnce(watch::Receiver<Connections<M::Anchor>>) -> M,
) -> Volume {
    let VolumeConfig { spec, origin, publications, launcher, observer } = config;
    let (health, handle_health) = watch::channel(match origin {
        Origin::New { .. } => Health::Starting("it is being prepared".to_owned()),
        Origin::Existing => Health::Healing("the driver is taking it over".to_owned()),
    });
    let (handle_requests, requests) = mpsc::unbounded_channel();
    let connections = watch::Sender::new(Connections::default());
    let mounts = Arc::new(mounts(connections.subscribe()));
    let task = VolumeTask {
        spec,
        settings,
        launcher,
        reporter: Reporter::new(health, observer),
        requests,
        state: State::Launching,
        service: Service::Pending,
        utility: Utility::NoSupervisor,
        last_generation: Generation::default(),
        dead: DeadConnections::new(
            Arc::clone(&mounts),
            connections.subscribe(),
            settings.heal_wait,
        ),
        publications: Publications::new(Arc::clone(&mounts), publications),
        connections,
        mounts,
        backoff: BACKOFF,
        quick_ends: 0,
    };
    tokio::spawn(task.run(origin).in_current_span());
    Volume { requests: handle_requests, health: handle_health }
}

impl<M: Mounts> VolumeTask<M> {
    async fn run(mut self, origin: Origin) {
        let opened = match origin {
            Origin::New { secrets } => self.prepare(secrets).await.map_err(Stop::NeverMounted),
            Origin::Existing => self.adopt().await,
        };
        let stop = match opened {
            Ok(control) => self.keep_mounted(control).await,
            Err(stop) => stop,
        };
        let failure = match stop {
            Stop::Unwanted => None,
            Stop::NeverMounted(error) => Some(self.reporter.mask(&error)),
        };
        if let Some(failure) = &failure {
            self.report(EventKind::MountFailed, failure);
        }
        self.tear_down().await;
        self.reporter.set_health(Health::Gone(failure));
    }

    async fn keep_mounted(&mut self, mut control: ControlSocket) -> Stop {
        loop {
            debug!(state = ?self.state, generation = self.last_generation.0, "entering a state");
            let next = match self.state {
                State::Launching => self.launch(&mut control).await,
                State::Starting => self.await_mount(&mut control).await,
                State::Probing => self.probe().await,
                State::Attaching => self.attach().await,
                State::Serving => self.serve(&mut control).await,
                State::Pausing { until } => self.pause(until).await,
            };
            self.state = match next {
                Ok(state) => state,
                Err(interruption) => match self.recover(interruption).await {
                    Ok(state) => state,
                    Err(stop) => return stop,
                },
            };
        }
    }

    /// Runs `work`, and meanwhile takes the host's requests and the supervisor's news.
    async fn during<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Interruption> {
        let mut work = pin!(work);
        loop {
            let Demand::WantedUntil(wanted_until) = self.publications.demand() else {
                return Err(Interruption::Stop(Stop::Unwanted));
            };
            let is_pending = self.service == Service::Pending;
            // The supervisor comes after the host, so that it cannot keep a deletion waiting.
            tokio::select! {
                biased;
                Some(request) = self.requests.recv() => self.take_request(request).await,
                () = sleep_until(wanted_until + self.settings.abandon_after), if is_pending => {
                    let cause = anyhow!("given up, as nobody asks for it any more");
                    return Err(Interruption::Stop(Stop::NeverMounted(cause)));
                }
                notice = self.dead.notice() => self.take_notice(notice),
                news = self.utility.news() => self.take_news(news).await?,
                done = &mut work => return Ok(done),
            }
        }
    }

    async fn take_request(&mut self, request: Request) {
        self.publications.take(request, &self.reporter).await;
        if self.publications.demand() == Demand::Withdrawn {
            self.reporter.set_health(Health::Stopping("it is being unmounted".to_owned()));
        } else if self.reporter.is_serving()
            && let Ok(anchor) = self.live_anchor()
        {
            self.publications.settle(anchor, &self.reporter).await;
        }
    }

    async fn take_news(&mut self, news: News) -> Result<(), Interruption> {
        match news {
            News::Output(output) => {
                let output = output.trim();
                self.reporter.waits_for(format_args!("the utility has not mounted yet: {output}"));
            }
            News::Device(id, device) => self.connections.send_modify(|it| it.hold(id, device)),
            News::Ended(end) if self.is_mount_left_by(&end).await => {}
            News::Ended(end) => return Err(Interruption::Ended(end)),
        }
        Ok(())
    }

    /// Tells whether a utility has done its job, by making a mount that the kernel serves.
    async fn is_mount_left_by(&mut self, end: &End) -> bool {
        if self.spec.mode != Mode::Privileged {
            return false;
        }
        match self.state {
            State::Serving => self.is_served_by_kernel(),
            State::Starting | State::Probing | State::Attaching if end.is_success() => {
                let found = self.mounts.has_kernel_mount().await;
                found.as_ref().or_warn("look at the utility's mount");
                found.unwrap_or(false)
            }
            _ => false,
        }
    }

    fn take_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Overdue => {
                let limit = humantime::format_duration(self.settings.heal_wait);
                let message = format!("no utility for {limit}; calls fail until there is one");
                self.report(EventKind::HealingFailed, message);
            }
            Notice::Released(id) => self.release(id),
            Notice::Forgotten(id) => self.connections.send_modify(|it| it.forget(id)),
        }
    }

    /// Preparing: makes a new volume's folder.
    async fn prepare(&mut self, secrets: BTreeMap<String, String>) -> Result<ControlSocket> {
        self.reporter.hide(secrets.values());
        self.launcher.record().await?;
        self.mounts.prepare(secrets).await
    }

    /// Takes on a supervisor, and gives it the descriptors to hold. Returns those that it held.
    fn greet(&mut self, hello: Hello) -> BTreeMap<ConnectionId, OwnedFd> {
        let Hello { supervisor, running, held } = hello;
        for (id, device) in self.connections.borrow().devices() {
            let sent = supervisor.send_device(&Message::Hold(id.0), device);
            sent.or_debug("give a descriptor to the supervisor");
        }
        self.last_generation = self.last_generation.max(running.unwrap_or_default());
        self.utility = match running {
            Some(generation) => Utility::Running { supervisor, generation },
            None => Utility::Idle { supervisor },
        };
        held
    }

    async fn launch(&mut self, control: &mut ControlSocket) -> Result<State, Interruption> {
        match &self.utility {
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
                // A volume that has been withdrawn meanwhile gets no new utility.
                self.during(async {}).await?;
                if self.spec.mode == Mode::Privileged {
                    self.mounts.clear_utility_mount().await?;
                }
                while control.mount_requests.try_recv().is_ok() {}
                let generation = self.last_generation.next();
                supervisor.send(&Message::Start(generation.0));
                self.last_generation = generation;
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
        self.during(launcher.stop()).await??;
        while control.hellos.try_recv().is_ok() {}
        let launching = launcher.launch();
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

    async fn await_mount(&mut self, control: &mut ControlSocket) -> Result<State, Interruption> {
        let (mounts, id) =
            (Arc::clone(&self.mounts), ConnectionId::opened_by(self.last_generation));
        if self.spec.mode == Mode::Privileged {
            self.during(mounts.await_utility_mount()).await??;
            self.add_connection(mounts.anchor_utility_mount(id).await?);
            return Ok(State::Probing);
        }
        let request = self.during(control.next_mount_request()).await??;
        let mounted = mounts.mount_fuse(id, request.options.clone()).await;
        let (connection, device) = mounted.inspect_err(|error| request.refuse(error))?;
        self.add_connection(connection);
        request.caller.send_device(&Message::Mounted, &device)?;
        // The supervisor comes last. So if it hands a descriptor to a later process, that one knows
        // that the utility has it too.
        let supervisor = self.utility.supervisor().context("the supervisor has gone")?;
        supervisor.send_device(&Message::Hold(id.0), &device)?;
        self.connections.send_modify(|it| it.hold(id, device));
        Ok(State::Probing)
    }

    async fn probe(&mut self) -> Result<State, Interruption> {
        let (mounts, anchor) = (Arc::clone(&self.mounts), self.live_anchor()?);
        self.during(mounts.probe(anchor)).await??;
        Ok(State::Attaching)
    }

    async fn attach(&mut self) -> Result<State, Interruption> {
        self.utility.tell(&Message::Served);
        self.connections.send_modify(Connections::expose);
        let has_dead = self.connections.borrow().dead().next().is_some();
        match self.service {
            Service::Pending => {
                self.publications.bind_all(self.live_anchor()?, &self.reporter).await?;
            }
            Service::Down { since } if has_dead => self.heal(since).await?,
            // An earlier process had begun a healing.
            Service::Up { .. } if has_dead => self.heal(Instant::now()).await?,
            Service::Down { .. } | Service::Up { .. } => {}
        }
        self.service = Service::Up { since: Instant::now() };
        Ok(State::Serving)
    }

    async fn heal(&mut self, down_since: Instant) -> Result<(), Interruption> {
        let mounts = Arc::clone(&self.mounts);
        let Remounted { left, complaints } = self.during(mounts.remount()).await??;
        // This lets the waiting calls go on.
        let mut replaced = Vec::new();
        self.connections.send_modify(|it| replaced = it.mark_healed(&left));
        for (id, anchor) in replaced {
            mounts.remove_anchor(anchor).await.or_warn("remove the anchor of a dead connection");
            self.dead.forget_later(id);
        }
        let outage = down_since.elapsed();
        let rounded = humantime::format_duration(Duration::from_millis(outage.as_millis() as u64));
        let message =
            format!("healed after {rounded}; files that were open have to be opened again");
        self.report(EventKind::Healed(outage), message);
        if !complaints.is_empty() {
            self.report(EventKind::HealingFailed, complaints.join("\n"));
        }
        Ok(())
    }

    async fn serve(&mut self, control: &mut ControlSocket) -> Result<State, Interruption> {
        if self.publications.demand() != Demand::Withdrawn {
            self.reporter.set_health(Health::Serving);
            self.publications.settle(self.live_anchor()?, &self.reporter).await;
        }
        loop {
            let request = self.during(control.next_mount_request()).await??;
            request.refuse("the volume is mounted already");
        }
    }

    async fn pause(&mut self, until: Instant) -> Result<State, Interruption> {
        match self.during(sleep_until(until)).await {
            Ok(()) => Ok(State::Launching),
            // Its failure has been reported already.
            Err(Interruption::Ended(_)) => Ok(State::Pausing { until }),
            Err(other) => Err(other),
        }
    }

    /// Decides what follows an interruption.
    async fn recover(&mut self, mut interruption: Interruption) -> Result<State, Stop> {
        if matches!(interruption, Interruption::Failed(_)) && self.utility.generation().is_some() {
            let waited = self.during(sleep(END_AFTER_FAILURE)).await;
            interruption = waited.err().unwrap_or(interruption);
        }
        let cause = match interruption {
            Interruption::Failed(error) => error,
            Interruption::Ended(end) => self.explain(end),
            Interruption::Stop(stop) => return Err(stop),
        };
        match self.service {
            Service::Pending => Err(Stop::NeverMounted(cause)),
            Service::Up { since } => {
                self.interrupt(&cause).await;
                self.backoff.reset();
                self.quick_ends = if since.elapsed() < QUICK { self.quick_ends + 1 } else { 0 };
                let is_crash_loop = self.quick_ends > MOST_QUICK_ENDS;
                Ok(if is_crash_loop {
                    State::Pausing { until: since + QUICK }
                } else {
                    State::Launching
                })
            }
            Service::Down { .. } => {
                self.mark_dead().await;
                self.reporter.waits_for(&cause);
                self.report(EventKind::HealingFailed, &cause);
                Ok(State::Pausing { until: Instant::now() + self.backoff.next() })
            }
        }
    }

    /// Begins an outage.
    async fn interrupt(&mut self, cause: &Error) {
        self.service = Service::Down { since: Instant::now() };
        self.reporter.set_health(Health::Healing(self.reporter.mask(cause)));
        self.mark_dead().await;
        self.report(EventKind::Interrupted, cause);
    }

    fn explain(&self, end: End) -> Error {
        let End::Exited { status, output } = end else {
            return anyhow!("{} has ended", self.launcher.describe());
        };
        let mounter = &self.spec.mounter;
        match output.trim() {
            "" => anyhow!("the utility of Mounter {mounter} ended ({status})"),
            output => anyhow!("the utility of Mounter {mounter} ended ({status}): {output}"),
        }
    }

    fn report(&self, kind: EventKind, message: impl std::fmt::Display) {
        self.reporter.report(self.publications.all(), kind, message);
    }

    fn add_connection(&self, connection: Connection<M::Anchor>) {
        self.connections.send_modify(|it| it.add(connection));
    }

    /// Marks the live connection as dead. If a consumer may be using it, its descriptor stays open,
    /// so that the kernel queues calls instead of failing them.
    async fn mark_dead(&mut self) {
        let mut death = None;
        self.connections.send_modify(|it| death = it.mark_dead());
        match death {
            Some(Death::Unseen { id, anchor }) => {
                self.release(id);
                self.mounts.remove_anchor(anchor).await.or_warn("remove an unused anchor");
            }
            Some(Death::Exposed { id, device: Some(device) }) => self.dead.drain(id, device),
            Some(Death::Exposed { device: None, .. }) | None => {}
        }
    }

    /// Closes a connection's descriptor, here and in the supervisor.
    fn release(&self, id: ConnectionId) {
        self.connections.send_modify(|it| it.release(id));
        self.utility.tell(&Message::Release(id.0));
    }

    fn live_anchor(&self) -> Result<Arc<M::Anchor>> {
        let connections = self.connections.borrow();
        Ok(Arc::clone(&connections.live().context("nothing is mounted")?.anchor))
    }

    fn is_served_by_kernel(&self) -> bool {
        self.connections.borrow().live().is_some_and(|live| live.server == Server::Kernel)
    }
}
