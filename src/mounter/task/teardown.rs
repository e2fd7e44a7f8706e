//! Stopping: flushing a volume, unmounting it, and removing its supervisor and its folder.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::reporter::Reporter;
use super::{BACKOFF, VolumeTask};
use crate::log::OrLog;
use crate::mounter::connections::{Connections, Server};
use crate::mounter::mounts::Mounts;
use crate::mounter::relay::LastWords;
use crate::mounter::utility::{End, Utility};
use crate::mounter::{EventKind, Health};
use crate::protocol::Message;

/// How long the supervisor gets to go. The next volume's utility must not meet this one, but
/// something like a finalizer on its pod must not keep the volume for ever.
const STOP_TIME: Duration = Duration::from_secs(30);

impl<M: Mounts> VolumeTask<M> {
    /// Undoes everything. Each step is repeated until it works.
    pub(super) async fn tear_down(&mut self) {
        self.reporter.set_health(Health::Stopping("the utility is flushing".to_owned()));
        let deadline = Instant::now() + self.settings.flush_wait;
        let may_hold_data = self.may_hold_data().await;
        let early_end = if may_hold_data { self.flush(deadline).await } else { None };

        self.utility.tell(&Message::Finish);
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
            let end = match early_end {
                None if may_hold_data => timeout_at(deadline, utility.end()).await.ok().flatten(),
                end => end,
            };
            let LastWords { losses, is_drained } = match relay {
                Some(relay) => relay.stop().await,
                None => LastWords::default(),
            };
            if may_hold_data && let Some(failure) = this.flush_failure(end, is_drained) {
                this.report(EventKind::FlushCutShort, format!("writes may be lost: {failure:#}"));
            }
            losses.iter().for_each(|what| this.report(EventKind::FileLost, what));
            this.reporter.waits_for(format_args!("{} is stopping", this.launcher.describe()));
            retry_forever(&this.reporter, || this.launcher.stop()).await;
            timeout(STOP_TIME, this.launcher.stopped()).await.or_debug("see the supervisor go");
        };
        tokio::join!(unmount, stop_utility);

        retry_forever(&self.reporter, || self.mounts.remove()).await;
        self.reporter.report(self.publications.bound(), EventKind::Unmounted, "unmounted");
    }

    /// Tells whether a utility runs that may have writes which it has not stored.
    async fn may_hold_data(&mut self) -> bool {
        if self.utility.generation().is_none() {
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

    /// Writes the kernel's cache back. Returns the utility's end, if that comes first.
    async fn flush(&mut self, deadline: Instant) -> Option<End> {
        let (mounts, anchor) = (Arc::clone(&self.mounts), self.live_anchor().ok()?);
        tokio::select! {
            biased;
            end = self.utility.end() => return end,
            flushed = mounts.flush(anchor) => flushed.or_debug("write the kernel's cache back"),
            () = sleep_until(deadline) => {}
        }
        None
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
