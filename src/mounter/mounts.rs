//! A volume's generations: the one that serves, and the dead ones whose callers are held back.
//!
//! While any descriptor of a dead FUSE connection is open, the kernel queues its calls. Once the
//! mounts have been replaced, each call is answered with ESTALE, and the kernel tries its path again.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::anchor::Anchor;
use super::heal::{Healing, Outcome, Snapshot, Succession};
use super::link::{Greeting, Peer};
use super::protocol::Message;
use super::volume::Volume;
use super::{What, blocking};
use crate::linux::{self, fuse};

/// A container that was starting during a healing may still turn up with a dead mount for so long.
const STRAGGLER_TIME: Duration = Duration::from_secs(3);
/// Before Linux 6.9 only a close ends the calls in flight. It comes after this much silence.
const LAST_CALLS: Duration = Duration::from_millis(50);
const BATCH: usize = 256;

pub struct Mounts {
    volume: Arc<Volume>,
    inner: Mutex<Inner>,
    before: Arc<Snapshot>,
    /// The newest generation that has taken the place of those before it, and since when.
    healed: watch::Sender<(u32, Instant)>,
    healing_turn: tokio::sync::Mutex<()>,
    closed: CancellationToken,
}

#[derive(Default)]
struct Inner {
    live: Option<Live>,
    dead: Vec<Arc<Anchor>>,
    /// The FUSE descriptors that the supervisor holds too.
    held: BTreeMap<u32, Arc<OwnedFd>>,
    supervisor: Option<Peer>,
}

#[derive(Clone)]
struct Live {
    anchor: Arc<Anchor>,
    /// Whether a pod may have a mount of it.
    is_exposed: bool,
    died: CancellationToken,
}

impl Mounts {
    pub fn new(volume: Arc<Volume>) -> Arc<Self> {
        let mounts = Arc::new(Self {
            volume,
            inner: Mutex::default(),
            before: Arc::default(),
            healed: watch::Sender::new((0, Instant::now())),
            healing_turn: tokio::sync::Mutex::default(),
            closed: CancellationToken::new(),
        });
        mounts.volume.siblings.add(&mounts.volume.order.consumer.uid, &mounts);
        mounts
    }

    fn siblings(&self) -> Vec<Arc<Self>> {
        self.volume.siblings.of(&self.volume.order.consumer.uid, self)
    }

    /// The devices of the dead generations that have not been replaced yet.
    fn unhealed(&self) -> Vec<(u32, u32)> {
        let newest = self.healed.borrow().0;
        let dead = &self.inner.lock().dead;
        dead.iter().filter(|anchor| anchor.generation >= newest).map(|it| it.device).collect()
    }

    fn succession(&self, device: (u32, u32)) -> Option<Succession> {
        let inner = self.inner.lock();
        let dead = inner.dead.iter().find(|anchor| anchor.device == device)?.clone();
        let live = inner.live.as_ref().filter(|live| live.is_exposed);
        Some(Succession { dead, live: live.map(|live| Arc::clone(&live.anchor)) })
    }

    /// Notes the mounts within the dead ones, before a failed call makes the kernel drop them.
    async fn remember_nested(&self) {
        let (before, devices) = (Arc::clone(&self.before), self.unhealed());
        if !devices.is_empty() {
            let _ = tokio::task::spawn_blocking(move || before.take(&devices)).await;
        }
    }

    /// Takes over the anchors of an earlier driver, and what the supervisor has kept for them.
    pub fn resume(self: &Arc<Self>, anchors: Vec<Anchor>, held: BTreeMap<u32, OwnedFd>) {
        self.inner.lock().held = held.into_iter().map(|(key, fd)| (key, Arc::new(fd))).collect();
        let kept: Vec<u32> = self.inner.lock().held.keys().copied().collect();
        let is_unknown = |number: &u32| anchors.iter().all(|anchor| anchor.generation != *number);
        kept.into_iter().filter(is_unknown).for_each(|number| self.release(number));
        for anchor in anchors {
            self.bury();
            self.begin(anchor);
            self.expose();
        }
    }

    /// Gives a supervisor what there is to hold.
    pub fn entrust(&self, Greeting { supervisor, .. }: &Greeting) {
        let mut inner = self.inner.lock();
        for (&generation, device) in &inner.held {
            let _ = supervisor.send_device(&Message::Hold(generation), device);
        }
        inner.supervisor = Some(supervisor.clone());
    }

    pub fn begin(&self, anchor: Anchor) -> Arc<Anchor> {
        let (anchor, died) = (Arc::new(anchor), self.closed.child_token());
        self.inner.lock().live =
            Some(Live { anchor: Arc::clone(&anchor), is_exposed: false, died });
        anchor
    }

    pub fn expose(&self) {
        self.inner.lock().live.iter_mut().for_each(|live| live.is_exposed = true);
    }

    pub fn is_exposed(&self) -> bool {
        self.inner.lock().live.as_ref().is_some_and(|live| live.is_exposed)
    }

    pub fn live(&self) -> Option<Arc<Anchor>> {
        self.inner.lock().live.as_ref().map(|live| Arc::clone(&live.anchor))
    }

    pub fn has_dead(&self) -> bool {
        !self.inner.lock().dead.is_empty()
    }

    pub fn holds(&self, generation: u32) -> bool {
        self.inner.lock().held.contains_key(&generation)
    }

    /// Keeps the descriptor of the live generation.
    pub fn hold(&self, generation: u32, device: OwnedFd) {
        let mut inner = self.inner.lock();
        if inner.live.as_ref().is_some_and(|live| live.anchor.generation == generation) {
            inner.held.insert(generation, Arc::new(device));
        }
    }

    fn release(&self, generation: u32) {
        let mut inner = self.inner.lock();
        inner.held.remove(&generation);
        inner.supervisor.iter().for_each(|it| it.send(&Message::Release(generation)));
    }

    /// The live generation's utility has ended.
    pub fn bury(self: &Arc<Self>) {
        let Some(Live { anchor, is_exposed, died }) = self.inner.lock().live.take() else { return };
        died.cancel();
        if !is_exposed {
            self.release(anchor.generation);
            return drop(tokio::task::spawn_blocking(move || anchor.remove()));
        }
        let generation = anchor.generation;
        let mut inner = self.inner.lock();
        inner.dead.push(anchor);
        if let Some(device) = inner.held.get(&generation).cloned() {
            let standing_in = Arc::clone(self).stand_in(generation, device);
            tokio::spawn(self.closed.clone().run_until_cancelled_owned(standing_in));
        }
    }

    /// Replaces the dead mounts, and lets their callers go on. Returns what could not be healed.
    pub async fn heal(self: &Arc<Self>) -> Result<Vec<String>> {
        let Some(live) = self.live() else { return Ok(Vec::new()) };
        let Outcome { left, complaints } = self.sweep().await?;
        // What lies in a sibling's dead mount is rebuilt with that one, perhaps much later.
        for sibling in self.siblings() {
            sibling.remember_nested().await;
        }
        self.before.clear();
        let replaced: Vec<Arc<Anchor>> = {
            let inner = self.inner.lock();
            inner.dead.iter().filter(|anchor| !left.contains(&anchor.device)).cloned().collect()
        };
        self.healed.send_replace((live.generation, Instant::now()));
        let numbers: Vec<u32> = replaced.iter().map(|anchor| anchor.generation).collect();
        let mounts = Arc::clone(self);
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(async move {
            tokio::time::sleep(STRAGGLER_TIME).await;
            while mounts.siblings().iter().any(|sibling| !sibling.unhealed().is_empty()) {
                tokio::time::sleep(STRAGGLER_TIME).await;
            }
            mounts.inner.lock().dead.retain(|anchor| !numbers.contains(&anchor.generation));
        }));
        blocking(move || replaced.iter().try_for_each(|anchor| anchor.remove())).await?;
        Ok(complaints)
    }

    async fn sweep(&self) -> Result<Outcome> {
        let _turn = self.healing_turn.lock().await;
        let siblings = self.siblings();
        let of_sibling = move |device| siblings.iter().find_map(|it| it.succession(device));
        let healing = {
            let inner = self.inner.lock();
            inner.live.clone().filter(|live| live.is_exposed).map(|live| Healing {
                live: live.anchor,
                dead: inner.dead.clone(),
                before: Arc::clone(&self.before),
                of_sibling: Box::new(of_sibling),
                can_attach_beneath: self.volume.settings.can_attach_beneath,
                cancelled: live.died,
            })
        };
        let Some(healing) = healing else { anyhow::bail!("no utility is running") };
        // If the utility dies, the thread stays in its call until the next healing is done.
        let died = healing.cancelled.clone();
        let outcome = died.run_until_cancelled(blocking(move || healing.run())).await;
        outcome.unwrap_or_else(|| Err(anyhow::anyhow!("the new utility has ended")))
    }

    /// Answers for a dead utility, until its file system is gone.
    async fn stand_in(self: Arc<Self>, generation: u32, device: Arc<OwnedFd>) {
        let settings = self.volume.settings;
        let is_resent = settings.can_resend && fuse::resend(&device).is_ok();
        let mut healed = self.healed.subscribe();
        let healing = async { healed.wait_for(|(newest, _)| *newest > generation).await.is_ok() };
        if timeout(settings.heal_wait, healing).await.is_err() {
            self.remember_nested().await;
            for sibling in self.siblings() {
                sibling.remember_nested().await;
            }
            let limit = humantime::format_duration(settings.heal_wait);
            let message = format!("no utility for {limit}; calls fail until there is one");
            self.volume.record(What::HealingFailed, &message);
        }
        self.release(generation);
        let answering = self.answer(generation, &device, is_resent);
        // A caller that never pauses must not keep those in flight waiting.
        let _ = timeout(if is_resent { Duration::MAX } else { 20 * LAST_CALLS }, answering).await;
    }

    async fn answer(&self, generation: u32, device: &OwnedFd, may_stay: bool) -> Result<()> {
        let queue = linux::readable(device.try_clone()?)?;
        let mut has_waited = false;
        loop {
            match fuse::Request::take(device, BATCH) {
                Ok(requests) => {
                    let (newest, since) = *self.healed.borrow();
                    let is_recent = newest > generation && since.elapsed() < STRAGGLER_TIME;
                    if has_waited && is_recent && requests.iter().any(fuse::Request::may_be_by_path)
                    {
                        let _ = timeout(STRAGGLER_TIME, self.sweep()).await;
                    }
                    requests.iter().for_each(|request| request.refuse(device));
                    tokio::task::yield_now().await;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let patience = if may_stay { Duration::MAX } else { LAST_CALLS };
                    timeout(patience, queue.ready(READABLE_OR_GONE)).await??.clear_ready();
                    has_waited = true;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Lets go of every mount and descriptor.
    pub fn close(&self) {
        self.closed.cancel();
        let held: Vec<u32> = self.inner.lock().held.keys().copied().collect();
        held.into_iter().for_each(|generation| self.release(generation));
        *self.inner.lock() = Inner::default();
    }
}

const READABLE_OR_GONE: tokio::io::Interest =
    tokio::io::Interest::READABLE.add(tokio::io::Interest::ERROR);
