//! A pretended kernel, launcher and supervisor. They outlive the core, as the real ones do, and
//! fail the test when the core asks for something unsafe.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, stream};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};

use super::fake_relay::FakeRelay;
use crate::linux::process::Process;
use crate::manifest::mounter::{Healing, Mode};
use crate::mounter::connections::{Connection, ConnectionId, Connections, Server};
use crate::mounter::control::{ControlSocket, Peer, Received, Transport};
use crate::mounter::mounts::{Breaker, Mounts, Remounted, Survey, Work};
use crate::mounter::relay::Link;
use crate::mounter::{EventKind, Kill, Launcher, Progress, Publication};
use crate::protocol::Message;

pub const SECRET: &str = "hunter2";
/// How long each act takes, so that events can come in between.
const STEP: Duration = Duration::from_millis(1);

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
    RelayDoesNotStart,
    /// The relay cannot use the next utility.
    UtilityIsUnfit,
}

#[derive(Default)]
pub struct World {
    pub mode: Mode,
    pub healing: Healing,
    pub restart_after: Option<Duration>,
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
    pub events: Vec<(PathBuf, EventKind, String)>,
    has_utility_mount: bool,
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
        self.faults.contains(&fault)
    }

    fn tell_core(&self, message: Message, device: Option<OwnedFd>) {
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
            self.tell_core(Message::Ended(status, format!("the password is {SECRET}")), None);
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
    pub async fn killed(self) -> Kill {
        loop {
            if let Some(kill) = self.0.lock().kill {
                return kill;
            }
            sleep(100 * STEP).await;
        }
    }

    async fn act<T>(&self, act: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        sleep(STEP).await;
        act(&mut self.0.lock())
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

    fn listen(&self, world: &mut World) -> ControlSocket {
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
        if world.has(Fault::UtilityExits) {
            world.end_utility(1 << 8);
        } else if world.has(Fault::UtilityNeverMounts) {
            world.tell_core(Message::Output(format!("logging in with {SECRET}")), None);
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

    fn launch(&self) -> BoxFuture<'_, Result<()>> {
        self.act(|world| {
            assert!(world.supervisor.is_none(), "two supervisors would run at once");
            world.launches += 1;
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

/// The pretended kernel. Its anchors are their connections' ids.
pub struct FakeMounts {
    pub fake: Fake,
    pub connections: watch::Receiver<Connections<ConnectionId>>,
}

impl FakeMounts {
    async fn add_anchor(&self, id: ConnectionId) -> Result<Connection<ConnectionId>> {
        self.fake
            .act(|world| {
                assert!(world.anchors.insert(id), "a connection's id is used twice");
                Ok(connection(world, id))
            })
            .await
    }

    async fn hang_while(&self, hangs: impl Fn(&World) -> bool) {
        sleep(STEP).await;
        while hangs(&self.fake.0.lock()) {
            sleep(100 * STEP).await;
        }
    }
}

fn connection(world: &World, id: ConnectionId) -> Connection<ConnectionId> {
    Connection::new(id, if world.mounts_by_kernel { Server::Kernel } else { Server::Utility }, id)
}

impl Mounts for FakeMounts {
    type Anchor = ConnectionId;

    async fn prepare(&self, _: BTreeMap<String, String>) -> Result<ControlSocket> {
        let prepare = |world: &mut World| {
            assert!(world.is_recorded, "the intent has to be on disk before the act");
            world.is_prepared = true;
            world.is_unmounted = false;
            Ok(self.fake.listen(world))
        };
        self.fake.act(prepare).await
    }

    async fn survey(&self) -> Result<Option<Survey<ConnectionId>>> {
        let survey = |world: &mut World| {
            ensure!(!world.has(Fault::SurveyFails), "too many open files");
            let connections = world.anchors.iter().map(|&id| connection(world, id)).collect();
            let secrets = vec![SECRET.to_owned()];
            let is_prepared = world.is_prepared;
            Ok(is_prepared.then(|| Survey {
                control: self.fake.listen(world),
                connections,
                secrets,
                relay: self.fake.call_relay(world),
                is_flushing: world.is_flushing,
            }))
        };
        self.fake.act(survey).await
    }

    fn set_consumers(&self, _: Vec<String>) {}

    async fn mount_fuse(
        &self,
        id: ConnectionId,
        _: String,
    ) -> Result<(Connection<ConnectionId>, OwnedFd)> {
        Ok((self.add_anchor(id).await?, device()))
    }

    async fn start_relay(&self) -> Result<Peer> {
        self.fake.act(|world| self.fake.start_relay(world)).await
    }

    fn link(&self) -> Result<Link> {
        let [relay_end, utility_end, relay_lifeline, supervisor_lifeline] =
            [(); 4].map(|()| device());
        Ok(Link { relay_end, utility_end, inode: 0, relay_lifeline, supervisor_lifeline })
    }

    async fn clear_utility_mount(&self) -> Result<()> {
        self.fake.0.lock().has_utility_mount = false;
        Ok(())
    }

    async fn await_utility_mount(&self) -> Result<()> {
        self.hang_while(|world| !world.has_utility_mount).await;
        Ok(())
    }

    async fn anchor_utility_mount(&self, id: ConnectionId) -> Result<Connection<ConnectionId>> {
        self.add_anchor(id).await
    }

    async fn has_kernel_mount(&self) -> Result<bool> {
        self.fake.act(|world| Ok(world.has_utility_mount && world.mounts_by_kernel)).await
    }

    async fn probe(&self, _: Arc<ConnectionId>) -> Result<()> {
        self.hang_while(|world| world.has(Fault::ProbeHangs)).await;
        Ok(())
    }

    async fn flush(&self, _: Arc<ConnectionId>) -> Result<()> {
        let flush = |world: &mut World| {
            assert!(world.running().is_none() || !world.is_unmounted, "the flush comes too late");
            world.was_flushed = true;
            ensure!(!world.has(Fault::SyncFails), "input/output error");
            Ok(())
        };
        let flushed = self.fake.act(flush).await;
        self.hang_while(|world| world.has(Fault::SyncHangs)).await;
        flushed
    }

    async fn watch(&self, on_stall: impl Fn(Option<Instant>) + Send + Sync) -> Infallible {
        loop {
            self.hang_while(|world| !world.has(Fault::Stall)).await;
            on_stall(Some(Instant::now()));
            self.hang_while(|world| world.has(Fault::Stall)).await;
            on_stall(None);
        }
    }

    async fn breaker(&self, anchors: Vec<Arc<ConnectionId>>) -> Breaker {
        let fake = self.fake.clone();
        Box::new(move || fake.0.lock().aborted.extend(anchors.iter().map(|id| **id)))
    }

    async fn set_flushing(&self, is_flushing: bool) -> Result<()> {
        let set = |world: &mut World| {
            world.is_flushing = is_flushing;
            Ok(())
        };
        self.fake.act(set).await
    }

    async fn bind(&self, anchor: Arc<ConnectionId>, publication: &Publication) -> Result<()> {
        let bind = |world: &mut World| {
            ensure!(!world.has(Fault::BindFails), "no space left");
            let earlier = world.binds.insert(publication.target.clone(), *anchor);
            assert_eq!(earlier, None, "a target is mounted twice");
            Ok(())
        };
        self.fake.act(bind).await
    }

    async fn is_bound(&self, target: &Path) -> Result<bool> {
        self.fake.act(|world| Ok(world.binds.contains_key(target))).await
    }

    async fn unbind(&self, target: &Path) -> Result<()> {
        self.fake.act(|world| Ok(world.binds.remove(target))).await.map(drop)
    }

    async fn remount(&self) -> Result<Remounted> {
        let remount = |world: &mut World| {
            ensure!(!world.has(Fault::RemountFails), "cannot enter a mount namespace");
            let connections = self.connections.borrow();
            let live = connections.exposed().expect("a healing needs an exposed connection").id;
            let dead =
                world.binds.values_mut().filter(|id| connections.dead().any(|it| it.id == **id));
            let mut result = Remounted::default();
            for bind in dead {
                if world.faults.contains(&Fault::RemountLeavesBinds) {
                    result.left.push(*bind);
                    result.failures.push("a subPath stays dead".to_owned());
                } else {
                    *bind = live;
                }
            }
            Ok(result)
        };
        self.fake.act(remount).await
    }

    async fn holders(&self, _: Vec<Arc<ConnectionId>>, _: Vec<Process>) -> Result<Vec<String>> {
        Ok(self.fake.0.lock().holders.clone())
    }

    async fn remember_nested(&self) -> Result<()> {
        Ok(())
    }

    fn has_unhealed_sibling(&self) -> bool {
        false
    }

    async fn drain(&self, id: ConnectionId, _device: Arc<OwnedFd>, release: impl Work<()>) {
        let relayed = self.fake.0.lock().relay.as_ref().and_then(|relay| relay.connection);
        assert_ne!(relayed, Some(id.0), "a relay and a drain would share a connection");
        self.fake.0.lock().waiting_calls.insert(id);
        release.await;
        self.fake.0.lock().waiting_calls.remove(&id);
    }

    async fn remove_anchor(&self, anchor: Arc<ConnectionId>) -> Result<()> {
        let remove = |world: &mut World| {
            assert!(world.binds.values().all(|id| *id != *anchor), "a dead bind loses its anchor");
            world.anchors.remove(&anchor);
            Ok(())
        };
        self.fake.act(remove).await
    }

    async fn unmount(&self) -> Result<()> {
        let unmount = |world: &mut World| {
            ensure!(!world.has(Fault::UnmountFails), "device or resource busy");
            world.anchors.clear();
            world.is_unmounted = true;
            if !world.has(Fault::FlushHangs) {
                world.end_utility(i32::from(world.has(Fault::FlushFails)) << 8);
            }
            Ok(())
        };
        self.fake.act(unmount).await
    }

    async fn is_unmounted(&self) -> Result<bool> {
        self.fake.act(|world| Ok(world.is_unmounted)).await
    }

    async fn remove(&self) -> Result<()> {
        let remove = |world: &mut World| {
            let is_bare = world.supervisor.is_none() && world.binds.is_empty();
            assert!(is_bare, "the record goes before what it names");
            // As the real one, a relay ends by itself once it has no mount, utility or core.
            world.relay.take_if(|relay| !relay.has_core());
            world.is_recorded = false;
            world.is_prepared = false;
            world.waiting_calls.clear();
            Ok(())
        };
        self.fake.act(remove).await
    }
}
