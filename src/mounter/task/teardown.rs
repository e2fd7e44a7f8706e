//! Stopping: flushing a volume, unmounting it, and removing its supervisor and its folder.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use futures_util::FutureExt;
use futures_util::future::maybe_done;
use tokio::time::{sleep, sleep_until, timeout};

use super::alarms::Holdup;
use super::publications::Demand;
use super::reporter::Reporter;
use super::{BACKOFF, Service, State, VolumeTask};
use crate::log::OrLog;
use crate::mounter::connections::{Connections, Server};
use crate::mounter::mounts::{Closes, Mounts};
use crate::mounter::relay::LastWords;
use crate::mounter::utility::{End, Utility};
use crate::mounter::{EventKind, Health};
use crate::protocol::Message;

/// How long the supervisor gets to go. The next volume's utility must not meet this one, but
/// something like a finalizer on its pod must not keep the volume for ever.
pub const STOP_TIME: Duration = Duration::from_secs(30);
/// The same, once its utility has been killed. That does nothing more, even if it cannot end.
const STOP_TIME_AFTER_KILL: Duration = Duration::from_secs(2);

/// What is known of the flush that ends a volume.
pub enum Flush {
    NotBegun,
    /// An earlier process has begun it. Has the utility's end, if the supervisor has kept that.
    Unreported(Option<End>),
    /// There will be none, and the user has been told.
    GivenUp,
}

impl<M: Mounts> VolumeTask<M> {
    /// Fails all calls, so that killed consumers can end, and waits to be withdrawn. The mounts stay
    /// until then, as a container that is starting must not get the bare folder.
    pub(super) async fn sever(&mut self) {
        let cause = "its pod has been killed, and could not end while calls had no answer";
        self.reporter.set_health(Health::Stopping(cause.to_owned()));
        self.report(EventKind::FlushCutShort, format!("writes may be lost: {cause}"));
        (self.flush, self.is_drain_due) = (Flush::GivenUp, false);
        let anchors = self.connections.borrow().held_anchors();
        let abort = self.mounts.breaker(anchors).await;
        self.stop_relay().await;
        abort();
        self.utility.tell(&Message::Kill);
        self.close_connections();
        self.departure = None;
        self.publications.remove_leaving(&self.reporter).await;
        while self.publications.demand() != Demand::Withdrawn
            && let Some(request) = self.requests.recv().await
        {
            self.publications.take(request, &self.reporter).await;
            self.publications.remove_leaving(&self.reporter).await;
        }
    }

    /// Undoes everything. Each step is repeated until it works.
    pub(super) async fn tear_down(&mut self) {
        self.reporter.set_health(Health::Stopping("the utility is flushing".to_owned()));
        self.alarms.set(Holdup::None);
        self.departure = None;
        let is_severed = matches!(self.flush, Flush::GivenUp);
        let stop_time = if is_severed { STOP_TIME_AFTER_KILL } else { STOP_TIME };
        let may_hold_data = self.may_hold_data().await;
        let foregone = if may_hold_data { None } else { self.missed_flush() };
        let anchors = self.connections.borrow().held_anchors();
        let abort = self.mounts.breaker(anchors).await;
        let mut sync = pin!(maybe_done(self.sync(may_hold_data)));
        let mut end = None;
        if may_hold_data {
            sleep_until(self.kept_until).await;
            tokio::select! {
                biased;
                early = self.utility.end() => end = early,
                () = &mut sync => {}
                () = sleep(self.settings.flush_wait) => {}
            }
        }
        let has_ended_early = end.is_some();
        if !has_ended_early && (may_hold_data || self.is_served_by_kernel()) {
            end = self.drain().await;
        }
        self.report_missed_drain("was not run, as the utility had ended");
        if may_hold_data {
            self.mounts.set_flushing(true).await.or_warn("note that a volume is being flushed");
        }

        self.utility.tell(&Message::Finish);
        if self.spec.mount_point.is_some() && sync.as_mut().output_mut().is_some() {
            self.cut_off_users().await;
        }
        self.close_connections();
        let targets: Vec<_> = self.publications.all().map(|it| it.target.clone()).collect();
        let mut utility = std::mem::replace(&mut self.utility, Utility::NoSupervisor);
        let relay = self.relay.take();
        let this = &*self;
        let unmount = retry_forever(&this.reporter, || async {
            for target in &targets {
                this.mounts.unbind(target).await?;
            }
            this.mounts.unmount().await
        });
        // The unmount can wait for the utility, so this must not wait for the unmount.
        let stop_utility = async {
            if may_hold_data && end.is_none() {
                // A slow sync goes on, and keeps the file system until it is done.
                let finish = async {
                    tokio::select! {
                        end = utility.end() => end,
                        () = sync.as_mut().then(|()| pending()) => None,
                    }
                };
                end = timeout(this.settings.flush_wait, finish).await.ok().flatten();
            }
            let LastWords { losses, is_drained } = match relay {
                Some(relay) => relay.stop().await,
                None => LastWords::default(),
            };
            abort();
            let of_utility = may_hold_data.then(|| this.flush_failure(end, is_drained)).flatten();
            let of_sync = sync.take_output().and_then(Result::err).or_else(|| {
                (has_ended_early && !is_drained)
                    .then(|| anyhow!("the utility ended before the unmount"))
            });
            let of_relay = (!losses.is_empty()).then(|| anyhow!("some files were not stored"));
            if let Some(failure) = foregone.or(of_utility).or(of_sync).or(of_relay) {
                this.report(EventKind::FlushCutShort, format!("writes may be lost: {failure:#}"));
            }
            losses.iter().for_each(|what| this.report(EventKind::FileLost, what));
            this.mounts.set_flushing(false).await.or_warn("note that a flush has been reported");
            this.reporter.waits_for(format_args!("{} is stopping", this.launcher.describe()));
            retry_forever(&this.reporter, || this.launcher.stop()).await;
            timeout(stop_time, this.launcher.stopped()).await.or_debug("see the supervisor go");
        };
        tokio::join!(unmount, stop_utility);

        retry_forever(&self.reporter, || self.mounts.remove()).await;
        self.reporter.report(self.publications.bound(), EventKind::Unmounted, "unmounted");
    }

    /// Ends the connection for the utility. The unmount would not, while anybody has a file open or
    /// a bind of it, and nobody stops the users of a mount point first.
    async fn cut_off_users(&self) {
        match &self.relay {
            Some(relay) => relay.tell(&Message::Finish),
            None => {
                let anchors = self.connections.borrow().held_anchors();
                let abort = self.mounts.breaker(anchors).await;
                abort();
            }
        }
    }

    /// Tells whether a utility runs that may have writes which it has not stored.
    async fn may_hold_data(&mut self) -> bool {
        // One that has not mounted has none, even if a relay keeps the connection for it.
        if self.utility.generation().is_none()
            || self.state == State::Starting
            || matches!(self.flush, Flush::GivenUp)
        {
            return false;
        }
        let is_in_use = {
            let connections = self.connections.borrow();
            let exposed = connections.exposed();
            connections.live().map(|_| exposed.is_some_and(|it| it.server == Server::Utility))
        };
        match is_in_use {
            Some(is_in_use) => is_in_use,
            // An earlier process may have got as far as the unmount.
            None => self.mounts.is_unmounted().await.unwrap_or(true),
        }
    }

    /// Explains why writes may be lost although no utility is left to flush them.
    fn missed_flush(&mut self) -> Option<Error> {
        match std::mem::replace(&mut self.flush, Flush::GivenUp) {
            Flush::GivenUp => None,
            Flush::Unreported(Some(end)) => self.flush_failure(Some(end), false),
            Flush::Unreported(None) => {
                Some(anyhow!("the utility ended while mountlet was not running"))
            }
            // A relay knows what was not stored, and says so by itself.
            Flush::NotBegun => {
                let is_down = matches!(self.service, Service::Down { .. });
                (is_down && self.relay.is_none() && !self.spec.restrictions.read_only)
                    .then(|| anyhow!("the utility had ended, and no other had taken its place"))
            }
        }
    }

    /// Returns the work of writing the kernel's cache back.
    fn sync(&self, is_needed: bool) -> impl Future<Output = Result<()>> + use<M> {
        let (mounts, anchor) = (Arc::clone(&self.mounts), self.live_anchor().ok());
        let anchor = anchor.filter(|_| is_needed);
        let closes = if self.hooks.pre_unmount.is_some() { Closes::All } else { Closes::None };
        async move {
            let Some(anchor) = anchor else { return Ok(()) };
            mounts.flush(anchor, closes).await.context("cannot write the kernel's cache back")
        }
    }

    fn close_connections(&self) {
        self.dead.close();
        let held: Vec<_> = self.connections.borrow().devices().map(|(id, _)| id).collect();
        for id in held {
            self.release(id);
        }
        self.connections.send_modify(Connections::clear);
    }

    /// Explains how a utility that had to flush has failed. `None` is one that ran out of time.
    fn flush_failure(&self, end: Option<End>, is_drained: bool) -> Option<Error> {
        let Some(end) = end else {
            let limit = humantime::format_duration(self.settings.flush_wait);
            return Some(anyhow!("the utility was still running {limit} after the unmount"));
        };
        // The end of a socket is not that of the FUSE device, so most libraries call it an error.
        let has_exited = matches!(&end, End::Exited { status, .. } if status.code().is_some());
        (!(end.is_success() || is_drained && has_exited)).then(|| self.explain(end))
    }
}

async fn retry_forever<F: Future<Output = Result<()>>>(reporter: &Reporter, step: impl Fn() -> F) {
    let (mut backoff, mut last) = (BACKOFF, String::new());
    while let Err(error) = step().await {
        let cause = reporter.mask(error);
        if cause != last {
            tracing::warn!("a step of the teardown failed, and will be repeated: {cause}");
        }
        reporter.waits_for(&cause);
        last = cause;
        backoff.sleep().await;
    }
}
