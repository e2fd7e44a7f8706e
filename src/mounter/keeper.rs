//! The life of one volume: start its utility, start it again whenever it ends, and undo it all.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::Status;

use super::anchor::Anchor;
use super::folder::{Record, remove_target};
use super::link::{Greeting, Link, Peer};
use super::mounts::Mounts;
use super::protocol::Message;
use super::run::{End, Progress, Run};
use super::runner::Runner;
use super::volume::{State, Volume};
use super::{What, blocking};
use crate::csi::wire::Map;
use crate::linux::{mount, remove};
use crate::manifest::mounter::Mode;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// A utility that has ended within a second of its start so often in a row is started more slowly.
const QUICK_ENDS: u32 = 200;
/// For a supervisor that is running to notice a new driver.
const GREETING_TIME: Duration = Duration::from_secs(10);

pub struct Keeper {
    volume: Arc<Volume>,
    mode: Mode,
    runner: Runner,
    mounts: Arc<Mounts>,
    supervisor: Option<Peer>,
    /// Whether the utility of `generation` may be running.
    is_running: bool,
    generation: u32,
    progress: Progress,
}

impl Keeper {
    pub fn new(volume: Arc<Volume>, record: Record) -> Self {
        Self {
            mode: record.mode,
            runner: Runner::new(Arc::clone(&volume), record),
            mounts: Mounts::new(Arc::clone(&volume)),
            volume,
            supervisor: None,
            is_running: false,
            generation: 0,
            progress: Progress { is_published: false, unserved_since: None },
        }
    }

    /// Mounts a new volume and keeps it until it is stopped. Returns why it was never mounted.
    pub async fn start(mut self, secrets: Map) -> Option<Status> {
        self.progress.unserved_since = Some(Instant::now());
        let opened = self.runner.furnish(secrets).await;
        let failure = match opened.and_then(|()| Link::open(&self.volume.folder.shown())) {
            Ok(mut link) => self.keep_until_stopped(&mut link).await,
            Err(error) => Some(error),
        };
        let failure = failure.map(|error| self.volume.mask(&format!("{error:#}")));
        if let Some(failure) = &failure {
            self.volume.record(What::MountFailed, failure);
        }
        self.tear_down().await;
        failure.map(Status::internal)
    }

    /// Goes on where an earlier driver stopped.
    pub async fn resume(mut self) {
        let folder = self.volume.folder.clone();
        // After a reboot the folder is there, and the mounts are not.
        if mount::is_mount_point(&folder.shown()).is_ok_and(|is_mounted| is_mounted) {
            // What cannot be looked at is not taken for gone.
            self.progress.is_published = mount::is_mount_point(&self.volume.target).unwrap_or(true);
            let stop = self.volume.stop.clone();
            let mut link = loop {
                match self.take_over().await {
                    Ok(link) => break Some(link),
                    Err(error) => self.volume.record(What::HealingFailed, &format!("{error:#}")),
                }
                if stop.run_until_cancelled(sleep(LONGEST_PAUSE)).await.is_none() {
                    break None;
                }
            };
            if let Some(link) = link.as_mut().filter(|_| self.progress.is_published) {
                self.keep_until_stopped(link).await;
            }
        }
        self.tear_down().await;
    }

    async fn take_over(&mut self) -> Result<Link> {
        let folder = self.volume.folder.clone();
        let mut link = Link::open(&folder.shown())?;
        let anchors = blocking(move || Anchor::find(&folder)).await?;
        // The pod may be paused or slow. It is waited for, unless the volume is to go anyway.
        let impatience = async {
            if self.progress.is_published {
                self.volume.stop.cancelled().await;
            }
            sleep(GREETING_TIME).await;
        };
        let greeting = tokio::select! {
            greeting = self.runner.meet_again(&mut link) => greeting,
            () = impatience => None,
        };
        let (running, held) = greeting.map_or((None, BTreeMap::new()), |it| self.accept(it));
        let newest = anchors.last().map(|anchor| anchor.generation);
        self.generation = newest.max(running).unwrap_or_default();
        self.mounts.resume(anchors, held);
        // In mode FUSE the supervisor gets the descriptor last, so the utility has it too.
        let is_mounted = self.mode == Mode::Privileged || self.mounts.holds(self.generation);
        let is_alive = running.is_some() && running == newest && is_mounted;
        if self.progress.is_published && !is_alive && !self.is_served_by_kernel() {
            self.supervisor.iter().for_each(|supervisor| supervisor.send(&Message::Kill));
            self.interrupt(&anyhow!("the utility ended while the driver was not running"));
        }
        Ok(link)
    }

    fn accept(&mut self, greeting: Greeting) -> (Option<u32>, BTreeMap<u32, OwnedFd>) {
        self.mounts.entrust(&greeting);
        self.is_running = greeting.running.is_some();
        self.supervisor = Some(greeting.supervisor);
        (greeting.running, greeting.held)
    }

    async fn keep_until_stopped(&mut self, link: &mut Link) -> Option<Error> {
        let volume = Arc::clone(&self.volume);
        tokio::select! {
            failure = self.keep(link) => Some(failure),
            () = abandoned(&volume) => Some(anyhow!("given up, as nobody asks for it any more")),
            () = volume.stop.cancelled() => None,
        }
    }

    /// Returns only if the first mount fails.
    async fn keep(&mut self, link: &mut Link) -> Error {
        let (mut pause, mut quick_ends) = (FIRST_PAUSE, 0);
        loop {
            let began = Instant::now();
            let Err(failure) = self.run_utility(link).await;
            if !self.progress.is_published {
                return failure;
            }
            if self.progress.unserved_since.is_none() {
                self.interrupt(&failure);
                pause = FIRST_PAUSE;
                quick_ends = if began.elapsed().as_secs() == 0 { quick_ends + 1 } else { 0 };
                if quick_ends > QUICK_ENDS {
                    sleep_until(began + Duration::from_millis(900)).await;
                }
            } else {
                self.mounts.bury();
                self.volume.waits_for(&format!("{failure:#}"));
                self.volume.record(What::HealingFailed, &format!("{failure:#}"));
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }

    fn interrupt(&mut self, cause: &Error) {
        self.mounts.bury();
        self.progress.unserved_since = Some(Instant::now());
        let cause = self.volume.mask(&format!("{cause:#}"));
        self.volume.record(What::Interrupted, &cause);
        self.volume.state.send_replace(State::Healing(cause));
    }

    /// Runs one generation to its end. Two never run at once, as they would share a store.
    async fn run_utility(&mut self, link: &mut Link) -> Result<Infallible> {
        if self.is_served_by_kernel() {
            self.volume.state.send_replace(State::Serving);
            return std::future::pending().await;
        }
        if self.mounts.live().is_none() {
            self.start_utility(link).await?;
        }
        let supervisor = self.supervisor.clone().context("the supervisor has gone")?;
        let run = Run {
            volume: &self.volume,
            mounts: &self.mounts,
            supervisor: &supervisor,
            mode: self.mode,
            generation: self.generation,
        };
        let end = tokio::select! {
            biased;
            end = run.watch() => end,
            Err(error) = run.serve(&mut link.mount_requests, &mut self.progress) => {
                // A mount that fails is mostly the first sign of an end, which tells more.
                match timeout(Duration::from_secs(1), run.watch()).await {
                    Ok(end) => end,
                    Err(_) => return Err(error),
                }
            }
        };
        Err(self.note(end))
    }

    async fn start_utility(&mut self, link: &mut Link) -> Result<()> {
        if self.supervisor.is_none() {
            let greeting = self.runner.replace_pod(link).await?;
            self.accept(greeting);
        }
        if self.is_running {
            self.supervisor.iter().for_each(|supervisor| supervisor.send(&Message::Kill));
            self.await_end().await;
        }
        if self.mode == Mode::Privileged {
            let folder = self.volume.folder.clone();
            blocking(move || folder.clear_utility_mount()).await?;
        }
        while link.mount_requests.try_recv().is_ok() {}
        (self.generation, self.is_running) = (self.generation + 1, true);
        self.supervisor.iter().for_each(|it| it.send(&Message::Start(self.generation)));
        self.volume.waits_for(&format!("the utility in {} has not mounted yet", self.runner));
        Ok(())
    }

    /// Returns how it ended, unless that was with success.
    async fn await_end(&mut self) -> Option<Error> {
        let supervisor = self.supervisor.clone().filter(|_| self.is_running)?;
        let end = loop {
            match supervisor.receive().await {
                Some((Message::Ended(status, output), _)) => break End::Utility(status, output),
                Some(_) => {}
                None => break End::Pod,
            }
        };
        let is_success = matches!(end, End::Utility(0, _));
        Some(self.note(end)).filter(|_| !is_success)
    }

    fn note(&mut self, end: End) -> Error {
        self.is_running = false;
        let End::Utility(status, output) = end else {
            self.supervisor = None;
            return anyhow!("{} has ended", self.runner);
        };
        let (status, mounter) = (ExitStatus::from_raw(status), &self.volume.order.mounter);
        match output.trim() {
            "" => anyhow!("the utility of Mounter {mounter} ended ({status})"),
            output => anyhow!("the utility of Mounter {mounter} ended ({status}): {output}"),
        }
    }

    /// Such a mount needs no process once it is made.
    fn is_served_by_kernel(&self) -> bool {
        self.progress.is_published
            && !self.mounts.has_dead()
            && self.mounts.live().is_some_and(|anchor| !anchor.is_fuse)
    }

    async fn tear_down(&mut self) {
        let volume = Arc::clone(&self.volume);
        volume.state.send_replace(State::Stopping("the utility is flushing".to_owned()));
        let live = self.mounts.live();
        let may_hold_data = self.is_running
            && match &live {
                Some(anchor) => anchor.is_fuse && self.mounts.is_exposed(),
                // An earlier driver got as far as the unmount.
                None => !volume.folder.anchors().exists(),
            };
        let deadline = Instant::now() + volume.settings.flush_wait;
        let mut failure = None;
        if let Some(anchor) = live.filter(|_| may_hold_data) {
            let flush = tokio::task::spawn_blocking(move || anchor.flush());
            tokio::select! {
                _ = flush => {}
                end = self.await_end() => failure = end,
                () = sleep_until(deadline) => {}
            }
        }
        self.supervisor.iter().for_each(|supervisor| supervisor.send(&Message::Finish));
        self.mounts.close();
        // The last unmount ends the connection, which tells the utility to flush and exit.
        let unmounting = tokio::spawn(unmount(Arc::clone(&volume)));
        if may_hold_data {
            let limit = humantime::format_duration(volume.settings.flush_wait);
            let late = |_| Some(anyhow!("the utility was still running {limit} after the unmount"));
            let end =
                tokio::time::timeout_at(deadline, self.await_end()).await.unwrap_or_else(late);
            if let Some(failure) = failure.or(end) {
                volume.record(What::FlushCutShort, &format!("writes may be lost: {failure:#}"));
            }
        }
        self.runner.settle().await;
        persist(&volume, || self.runner.remove_pod()).await;
        let _ = unmounting.await;
        persist(&volume, || {
            let folder = volume.folder.clone();
            blocking(move || folder.remove())
        })
        .await;
        if self.progress.is_published {
            volume.record(What::Unmounted, "unmounted");
        }
    }
}

async fn unmount(volume: Arc<Volume>) {
    persist(&volume, || {
        let (target, folder) = (volume.target.clone(), volume.folder.clone());
        blocking(move || {
            remove_target(&target)?;
            [folder.anchors(), folder.utility_mount_point()]
                .iter()
                .try_for_each(|it| remove::tree(it))
        })
    })
    .await;
}

/// Repeats a step of the teardown until it works.
async fn persist<F: Future<Output = Result<()>>>(volume: &Volume, step: impl Fn() -> F) {
    let mut pause = FIRST_PAUSE;
    while let Err(error) = step().await {
        volume.waits_for(&format!("{error:#}"));
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

async fn abandoned(volume: &Volume) {
    while matches!(*volume.state.borrow(), State::Starting(_)) {
        let deadline = *volume.wanted_until.borrow() + volume.settings.abandon_after;
        if deadline <= Instant::now() {
            return;
        }
        sleep_until(deadline).await;
    }
    std::future::pending().await
}
