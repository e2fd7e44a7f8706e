//! A pretended node, with its launcher and supervisor. They outlive the core, as the real ones do,
//! and fail the test when the core asks for something unsafe.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::fake_relay::FakeRelay;
use crate::manifest::mounter::{Healing, Mode, ProbeTimes};
use crate::mounter::connections::ConnectionId;
use crate::mounter::control::{ControlSocket, Peer, Received, Transport};
use crate::mounter::{Credentials, EventKind, Hooks, Kill, Launcher, Progress};
use crate::protocol::{Hook, Message};

pub const SECRET: &str = "hunter2";
/// A Secret with which the utility exits.
pub const WRONG: &str = "revoked";
/// How long each act takes, so that events can come in between.
pub const STEP: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    LaunchFails,
    SupervisorIsLost,
    UtilityExits,
    UtilityNeverMounts,
    ProbeHangs,
    BindFails,
    RemountFails,
    /// A healing leaves every bind dead.
    RemountLeavesBinds,
    SurveyFails,
    UnmountFails,
    FlushFails,
    FlushHangs,
    SyncFails,
    SyncHangs,
    /// The utility runs, and answers nothing.
    Stall,
    /// The utility has died, and gives no sign of that until it is checked and freed.
    DiesInOwnMount,
    HooksFail,
    RelayDoesNotStart,
    /// The relay cannot use the next utility.
    UtilityIsUnfit,
}

#[derive(Default)]
pub struct World {
    pub mode: Mode,
    pub healing: Healing,
    pub restart_after: Option<Duration>,
    pub hooks: (Option<ProbeTimes>, Option<Duration>),
    pub hook_runs: Vec<Hook>,
    pub eviction: Option<String>,
    pub relay: Option<FakeRelay>,
    pub relay_starts: u32,
    /// The containers that have files open.
    pub holders: Vec<String>,
    /// Whether a privileged utility makes a mount that the kernel serves, and exits.
    pub mounts_by_kernel: bool,
    pub faults: BTreeSet<Fault>,
    pub is_recorded: bool,
    pub is_prepared: bool,
    pub is_unmounted: bool,
    pub anchors: BTreeSet<ConnectionId>,
    pub binds: BTreeMap<PathBuf, ConnectionId>,
    /// The dead connections whose calls are being held back.
    pub waiting_calls: BTreeSet<ConnectionId>,
    pub supervisor: Option<Supervisor>,
    pub launches: u32,
    pub starts: u32,
    pub was_flushed: bool,
    pub is_flushing: bool,
    pub aborted: BTreeSet<ConnectionId>,
    pub kill: Option<Kill>,
    /// The targets whose consumers `kill` spares.
    pub spared: BTreeSet<PathBuf>,
    pub recorded_targets: BTreeSet<PathBuf>,
    pub credentials: Credentials,
    pub is_outdated: bool,
    /// What the last utility was started with.
    pub started_with: Credentials,
    /// The definition that the next supervisor gets, with what is wrong with it.
    pub offer: Option<Option<Fault>>,
    /// The definition on trial, in the same way.
    pub trial: Option<Option<Fault>>,
    pub updates: u32,
    /// After so many launches, the utility takes [`WRONG`] too.
    pub takes_any_key_after: Option<u32>,
    pub events: Vec<(PathBuf, EventKind, String)>,
    pub has_utility_mount: bool,
    callers: Option<mpsc::UnboundedSender<Peer>>,
}

#[derive(Default)]
pub struct Supervisor {
    pub running: Option<u32>,
    is_finishing: bool,
    finished: Option<i32>,
    pub held: BTreeMap<u32, OwnedFd>,
    to_core: Option<mpsc::UnboundedSender<Received>>,
}

#[derive(Clone, Default)]
pub struct Fake(pub Arc<Mutex<World>>);

pub fn device() -> OwnedFd {
    std::fs::File::open("/dev/null").unwrap().into()
}

impl World {
    pub fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault) || self.trial == Some(Some(fault))
    }

    pub fn tell_core(&self, message: Message, device: Option<OwnedFd>) {
        if let Some(to_core) = self.supervisor.as_ref().and_then(|it| it.to_core.as_ref()) {
            to_core.send((message, device)).ok();
        }
    }

    /// Ends the utility, if one runs, with a wait status.
    pub fn end_utility(&mut self, status: i32) {
        if self.supervisor.as_mut().and_then(|it| it.running.take()).is_some() {
            self.relay.iter_mut().for_each(|relay| relay.serving = None);
            let finishing = self.supervisor.iter_mut().filter(|it| it.is_finishing);
            finishing.for_each(|it| it.finished = Some(status));
            self.tell_core(
                Message::Ended(
                    status,
                    format!("the password is {}", self.started_with.secrets["key"]),
                ),
                None,
            );
        }
    }

    pub fn kill_supervisor(&mut self) {
        self.supervisor = None;
        self.relay.iter_mut().for_each(|relay| relay.serving = None);
    }

    pub fn running(&self) -> Option<u32> {
        self.supervisor.as_ref()?.running
    }
}

impl Fake {
    pub async fn killed(self, target: PathBuf) -> Kill {
        loop {
            let is_spared = self.0.lock().spared.contains(&target);
            if let Some(kill) = self.0.lock().kill.filter(|_| !is_spared) {
                return kill;
            }
            sleep(100 * STEP).await;
        }
    }

    pub async fn act<T>(&self, act: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        sleep(STEP).await;
        act(&mut self.0.lock())
    }

    pub async fn show_own_mount(&self) -> Result<()> {
        self.act(|world| {
            let was_there = std::mem::replace(&mut world.has_utility_mount, true);
            assert!(!was_there, "a utility's mount would lie on that of the last one");
            Ok(())
        })
        .await
    }

    /// Calls on the control socket. `launch` names the calling supervisor; the shim has none.
    fn call(&self, world: &World, launch: Option<u32>) -> mpsc::UnboundedSender<Received> {
        let (to_core, messages) = mpsc::unbounded_channel();
        let call = Call { fake: self.clone(), launch, messages: messages.into() };
        if let Some(callers) = &world.callers {
            callers.send(Peer::new(call)).ok();
        }
        to_core
    }

    fn greet(&self, world: &mut World) {
        let to_core = self.call(world, Some(world.launches));
        let Some(supervisor) = &mut world.supervisor else { return };
        for (&id, device) in &supervisor.held {
            to_core.send((Message::Hold(id), device.try_clone().ok())).ok();
        }
        if let Some(status) = supervisor.finished {
            to_core.send((Message::Finished(status, String::new()), None)).ok();
        }
        to_core.send((Message::Hello(supervisor.running), None)).ok();
        supervisor.to_core = Some(to_core);
    }

    pub fn listen(&self, world: &mut World) -> ControlSocket {
        let (callers, mut calls) = mpsc::unbounded_channel();
        world.callers = Some(callers);
        if world.supervisor.is_some() {
            self.greet(world);
        }
        ControlSocket::over(stream::poll_fn(move |context| calls.poll_recv(context)))
    }

    fn start_utility(&self, world: &mut World, generation: u32) {
        assert_eq!(world.running(), None, "two generations would run at once");
        world.starts += 1;
        world.supervisor.as_mut().unwrap().running = Some(generation);
        world.started_with = world.credentials.clone();
        let takes_any = world.takes_any_key_after.is_some_and(|it| world.launches > it);
        if world.has(Fault::UtilityExits) || world.credentials.secrets["key"] == WRONG && !takes_any
        {
            world.end_utility(1 << 8);
        } else if world.has(Fault::UtilityNeverMounts) {
            world.tell_core(
                Message::Output(format!("logging in with {}", world.started_with.secrets["key"])),
                None,
            );
        } else if world.mode == Mode::Fuse {
            self.call(world, None).send((Message::Mount(String::new()), None)).ok();
        } else {
            world.has_utility_mount = true;
            if world.mounts_by_kernel {
                world.end_utility(0);
            }
        }
    }
}

struct Call {
    fake: Fake,
    launch: Option<u32>,
    messages: tokio::sync::Mutex<mpsc::UnboundedReceiver<Received>>,
}

impl Transport for Call {
    fn send(&self, message: &Message, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let world = &mut *self.fake.0.lock();
        let Some(launch) = self.launch else { return Ok(()) };
        let is_current = launch == world.launches;
        let supervisor = world.supervisor.as_mut().filter(|_| is_current);
        let supervisor = supervisor.ok_or(io::ErrorKind::BrokenPipe)?;
        match *message {
            Message::Hold(id) => {
                drop(supervisor.held.insert(id, fd.unwrap().try_clone_to_owned()?))
            }
            Message::Release(id) => drop(supervisor.held.remove(&id)),
            Message::Start(generation) => self.fake.start_utility(world, generation),
            Message::Finish => supervisor.is_finishing = true,
            Message::Kill => world.end_utility(libc::SIGKILL),
            Message::Terminate if !world.faults.contains(&Fault::FlushHangs) => {
                world.end_utility(0)
            }
            Message::Check if world.faults.contains(&Fault::DiesInOwnMount) => {
                world.tell_core(Message::Stuck, None);
            }
            Message::Run(hook) => {
                assert!(!world.is_unmounted, "a hook comes too late");
                world.hook_runs.push(hook);
                let failure = world
                    .has(Fault::HooksFail)
                    .then(|| format!("failed: {}", world.credentials.secrets["key"]));
                world.tell_core(Message::Ran(hook, failure.map_or(Ok(()), Err)), None);
            }
            Message::Served if world.mode == Mode::Privileged => {
                // A privileged utility has opened the device by itself.
                if let Some(id) = supervisor.running.filter(|id| !supervisor.held.contains_key(id))
                {
                    supervisor.held.insert(id, device());
                    world.tell_core(Message::Hold(id), Some(device()));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn receive(&self) -> BoxFuture<'_, Option<Received>> {
        async { self.messages.lock().await.recv().await }.boxed()
    }
}

impl Launcher for Fake {
    fn describe(&self) -> String {
        "the fake pod".to_owned()
    }

    fn record(&self) -> BoxFuture<'_, Result<()>> {
        self.act(|world| {
            world.is_recorded = true;
            Ok(())
        })
        .boxed()
    }

    fn record_publication<'a>(
        &'a self,
        target: &'a Path,
        may_be_bound: bool,
    ) -> BoxFuture<'a, Result<()>> {
        self.act(move |world| {
            assert!(may_be_bound || !world.binds.contains_key(target), "a bind loses its record");
            world.recorded_targets.retain(|it| it != target);
            world.recorded_targets.extend(may_be_bound.then(|| target.to_owned()));
            Ok(())
        })
        .boxed()
    }

    fn hooks(&self) -> Hooks {
        let world = self.0.lock();
        let (readiness_probe, pre_unmount) = world.hooks;
        Hooks {
            has_lasting_cache: false,
            restart_after: world.restart_after,
            readiness_probe,
            pre_unmount,
        }
    }

    fn is_on_trial(&self) -> bool {
        self.0.lock().trial.is_some()
    }

    fn end_trial(&self, has_served: bool) -> BoxFuture<'_, Result<()>> {
        self.act(move |world| {
            world.trial = None;
            world.updates += u32::from(has_served);
            Ok(())
        })
        .boxed()
    }

    fn launch(&self) -> BoxFuture<'_, Result<()>> {
        self.act(|world| {
            assert!(world.supervisor.is_none(), "two supervisors would run at once");
            world.launches += 1;
            world.trial = world.offer.take().or(world.trial);
            ensure!(!world.has(Fault::LaunchFails), "the API is away");
            if !world.has(Fault::SupervisorIsLost) {
                world.supervisor = Some(Supervisor::default());
                self.greet(world);
            }
            Ok(())
        })
        .boxed()
    }

    fn progress<'a>(&'a self, known: Option<&'a Progress>) -> BoxFuture<'a, Progress> {
        async move {
            if known.is_none() {
                return Progress::Delayed("pulling".to_owned());
            }
            self.stopped().await;
            Progress::Lost("was deleted".to_owned())
        }
        .boxed()
    }

    fn eviction(&self) -> BoxFuture<'static, Option<String>> {
        let (fake, launch) = (self.clone(), self.0.lock().launches);
        async move {
            while fake.0.lock().launches == launch {
                sleep(Duration::from_secs(3)).await;
            }
            fake.0.lock().eviction.take()
        }
        .boxed()
    }

    fn stop(&self) -> BoxFuture<'_, Result<()>> {
        self.act(|world| {
            world.kill_supervisor();
            Ok(())
        })
        .boxed()
    }

    fn stopped(&self) -> BoxFuture<'_, ()> {
        async {
            while self.0.lock().supervisor.is_some() {
                sleep(100 * STEP).await;
            }
        }
        .boxed()
    }
}
