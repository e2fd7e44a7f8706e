//! The task that owns a volume's state. The diagram is at the top of the `mounter` module.
//!
//! Each state has one function, which does its work and returns the next state. While that work
//! waits, [`VolumeTask::during`] takes the other inputs, and some of those interrupt it.

mod adoption;
mod alarms;
mod attachment;
mod credentials;
mod dead;
mod departure;
mod hooks;
mod publications;
mod recovery;
mod relaying;
mod reporter;
mod serving;
mod startup;
mod teardown;
mod update;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::{Instrument, debug};

use super::connections::{Connection, ConnectionId, Connections, Death, Server};
use super::control::ControlSocket;
use super::crash_loop::CrashLoop;
use super::mounts::Mounts;
use super::relay::Relay;
use super::utility::{End, Generation, News, Utility};
use super::volume::Request;
use super::{
    EventKind, Health, Hooks, Launcher, Origin, Settings, Volume, VolumeConfig, VolumeSpec,
};
use crate::backoff::Backoff;
use crate::log::OrLog;
use crate::manifest::mounter::Mode;
use crate::protocol::{Hook, Message};
use alarms::{Alarms, Limits};
use attachment::Gap;
use credentials::Keys;
use dead::{DeadConnections, Notice};
use departure::Departure;
use publications::{Demand, Publications};
use reporter::Reporter;
use serving::sleep_until_any;
use teardown::Flush;
use update::Update;

/// The pauses between attempts at a utility that fails, or at a step of the teardown.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(15));
/// How long a mount stays for a process that has forked the server. That may be looking for it, as
/// `rclone mount --daemon` does, and would fail if it were gone.
const LOOK_TIME: Duration = Duration::from_millis(500);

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
    /// The relay has ended, or cannot go on with this utility.
    RelayLost(Error),
    Stop(Stop),
}

/// Why a volume goes.
enum Stop {
    /// Nobody has a publication any more.
    Unwanted,
    NeverMounted(Error),
    /// Its consumers have been killed, and its calls keep them from ending.
    Deserted,
}

impl From<Error> for Interruption {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

struct VolumeTask<M: Mounts> {
    spec: VolumeSpec,
    /// Those of the supervisor that is connected, or was last.
    hooks: Hooks,
    settings: Settings,
    launcher: Arc<dyn Launcher>,
    mounts: Arc<M>,
    reporter: Reporter,
    requests: mpsc::UnboundedReceiver<Request>,

    state: State,
    service: Service,
    utility: Utility,
    /// That of the live connection.
    relay: Option<Relay>,
    /// The highest that may have been started.
    last_generation: Generation,
    connections: watch::Sender<Connections<M::Anchor>>,
    dead: DeadConnections<M>,
    publications: Publications<M>,
    alarms: Alarms,
    /// What the user has been told of a utility that does not answer.
    stall: Option<String>,
    gap: Option<Gap>,
    flush: Flush,
    /// When the last generation was started.
    started: Instant,
    /// No unmount comes before this.
    kept_until: Instant,
    /// Why that generation has been killed, if it was for its silence.
    cause_of_kill: Option<String>,
    backoff: Backoff,
    quick_ends: u32,
    crash_loop: CrashLoop,
    /// What the user has been told of a crash loop, until a utility has lasted.
    instability: Option<String>,
    /// For each supervisor, until the host has forgotten it: whether it has been evicted.
    evictions: JoinSet<Option<String>>,
    awaited_probe: Option<oneshot::Sender<Result<(), String>>>,
    /// Consumers have had the volume since its `preUnmount` last ran.
    is_drain_due: bool,
    departure: Option<Departure>,
    keys: Keys,
    update: Update,
}

/// Starts a volume's task in the current span. `mounts` is given a view of its connections.
pub fn spawn<M: Mounts>(
    config: VolumeConfig,
    settings: Settings,
    mounts: impl FnOnce(watch::Receiver<Connections<M::Anchor>>) -> M,
) -> Volume {
    let VolumeConfig { spec, origin, publications, launcher, observer, killed } = config;
    let (health, handle_health) = watch::channel(match origin {
        Origin::New(_) => Health::Starting("it is being prepared".to_owned()),
        Origin::Existing => Health::Healing("it is being taken over".to_owned()),
    });
    let (handle_requests, requests) = mpsc::unbounded_channel();
    let connections = watch::Sender::new(Connections::default());
    let mounts = Arc::new(mounts(connections.subscribe()));
    let publications = Publications::new(Arc::clone(&mounts), Arc::clone(&launcher), publications);
    let limits = Limits {
        launcher: Arc::clone(&launcher),
        flush_wait: settings.flush_wait,
        staying: publications.watch_staying(),
        killed,
    };
    let task = VolumeTask {
        spec,
        hooks: launcher.hooks(),
        settings,
        launcher,
        reporter: Reporter::new(health, observer),
        requests,
        state: State::Launching,
        service: Service::Pending,
        utility: Utility::NoSupervisor,
        relay: None,
        last_generation: Generation::default(),
        dead: DeadConnections::new(Arc::clone(&mounts), connections.subscribe(), settings),
        publications,
        connections,
        mounts,
        alarms: Alarms::new(limits),
        stall: None,
        gap: None,
        flush: Flush::NotBegun,
        started: Instant::now(),
        kept_until: Instant::now(),
        cause_of_kill: None,
        backoff: BACKOFF,
        quick_ends: 0,
        crash_loop: CrashLoop::default(),
        instability: None,
        evictions: JoinSet::new(),
        awaited_probe: None,
        is_drain_due: false,
        departure: None,
        keys: Keys::default(),
        update: Update::default(),
    };
    tokio::spawn(task.run(origin).in_current_span());
    Volume { requests: handle_requests, health: handle_health }
}

impl<M: Mounts> VolumeTask<M> {
    async fn run(mut self, origin: Origin) {
        let opened = match origin {
            Origin::New(credentials) => self.prepare(credentials).await.map_err(Stop::NeverMounted),
            Origin::Existing => self.adopt().await,
        };
        let stop = match opened {
            Ok(control) => self.keep_mounted(control).await,
            Err(stop) => stop,
        };
        let failure = match stop {
            Stop::Unwanted => None,
            Stop::Deserted => {
                self.sever().await;
                None
            }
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
            let is_replacing = !is_pending
                && matches!(self.state, State::Starting | State::Probing | State::Attaching);
            let patience =
                self.hooks.restart_after.filter(|_| is_replacing && self.cause_of_kill.is_none());
            let overstay = patience.map(|limit| self.started + limit);
            let (kill_at, end_of_trial) =
                (self.update.planned.as_ref().and_then(|it| it.kill_at), self.end_of_trial());
            // The supervisor comes after the host, so that it cannot keep a deletion waiting.
            tokio::select! {
                biased;
                Some(request) = self.requests.recv() => self.take_request(request).await?,
                () = sleep_until(wanted_until + self.settings.abandon_after), if is_pending => {
                    let cause = anyhow!("given up, as nobody asks for it any more");
                    return Err(Interruption::Stop(Stop::NeverMounted(cause)));
                }
                alarm = self.alarms.next() => self.take_alarm(alarm)?,
                result = departure::step_ends(&mut self.departure) => self.continue_departure(result).await,
                notice = self.dead.notice() => self.take_notice(notice),
                Some(eviction) = self.evictions.join_next() => {
                    eviction.iter().flatten().for_each(|reason| self.report(EventKind::Evicted, reason));
                }
                // Before the utility, whose end may follow from the relay's.
                news = relaying::news(&mut self.relay) => self.take_relay_news(news).await?,
                news = self.utility.news() => self.take_news(news).await?,
                done = &mut work => return Ok(done),
                () = sleep_until_any(overstay) => self.kill_for_silence(self.started),
                () = sleep_until_any(kill_at) => self.end_planned_wait(),
                () = sleep_until_any(end_of_trial) => return Err(self.overlong_trial().into()),
            }
        }
    }

    async fn take_request(&mut self, request: Request) -> Result<(), Interruption> {
        match request {
            Request::SetCredentials(credentials) => self.take_credentials(credentials).await,
            Request::Restart { restart, reply } => self.take_restart(restart, reply),
            Request::Abandon if self.service == Service::Pending => {
                return Err(Interruption::Stop(Stop::Unwanted));
            }
            request => self.publications.take(request, &self.reporter).await,
        }
        if self.publications.demand() == Demand::Withdrawn {
            self.reporter.set_health(Health::Stopping("it is being unmounted".to_owned()));
            return Ok(());
        }
        self.begin_departure();
        if self.reporter.is_serving()
            && let Ok(anchor) = self.live_anchor()
        {
            self.publications.settle(anchor, &self.reporter).await;
        }
        Ok(())
    }

    async fn take_news(&mut self, news: News) -> Result<(), Interruption> {
        match news {
            News::Output(output) => {
                let output = output.trim();
                self.reporter.waits_for(format_args!("the utility has not mounted yet: {output}"));
            }
            News::Device(id, device) => self.connections.send_modify(|it| it.hold(id, device)),
            News::Forked => self.kept_until = Instant::now() + LOOK_TIME,
            News::Stuck => self.free_utility().await,
            News::Ran(Hook::Departure, verdict) => self.take_departure_verdict(verdict).await,
            News::Ran(hook, verdict) => self.take_verdict(hook, verdict),
            News::Ended(end) if self.is_mount_left_by(&end).await => {}
            News::Ended(end) => return Err(Interruption::Ended(end)),
        }
        Ok(())
    }

    async fn free_utility(&self) {
        self.mounts.free_utility().await.or_warn("free a utility from its own mount");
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

    fn report(&self, kind: EventKind, message: impl std::fmt::Display) {
        self.reporter.report(self.publications.all(), kind, message);
    }

    fn add_connection(&self, connection: Connection<M::Anchor>) {
        self.connections.send_modify(|it| it.add(connection));
    }

    /// Marks the live connection as dead. If a consumer may be using it, its descriptor stays open,
    /// so that the kernel queues calls instead of failing them.
    async fn mark_dead(&mut self) {
        self.stop_relay().await;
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
