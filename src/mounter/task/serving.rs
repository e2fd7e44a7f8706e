//! Serving: watching the utility, and finishing a healing that has left something.

use std::future::pending;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::alarms::{self, Alarm, Holdup};
use super::publications::Demand;
use super::{BACKOFF, Interruption, State, Stop, VolumeTask};
use crate::mounter::control::{ControlSocket, MountRequest};
use crate::mounter::mounts::Mounts;
use crate::mounter::{EventKind, Health};
use crate::protocol::Message;

/// What a volume that is served has to attend to.
enum Due {
    Request(anyhow::Result<MountRequest>),
    /// Another attempt at what a healing has left.
    Retry,
    /// The utility has lasted long enough to end a crash loop.
    Proof,
    /// New publications can be bound.
    Binds,
}

impl<M: Mounts> VolumeTask<M> {
    pub(super) async fn serve(
        &mut self,
        control: &mut ControlSocket,
    ) -> Result<State, Interruption> {
        self.alarms.set(Holdup::None);
        self.stall = None;
        self.publications.can_bind = false;
        let mut opening = pin!(open_sub_dir(Arc::clone(&self.mounts), self.live_anchor()?).fuse());
        if self.publications.demand() != Demand::Withdrawn {
            self.show_health();
            self.publications.settle(self.live_anchor()?, &self.reporter).await;
        }
        let (mounts, holdup) = (Arc::clone(&self.mounts), self.alarms.holdup.clone());
        let on_stall = move |since: Option<Instant>| {
            alarms::set(&holdup, since.map_or(Holdup::None, Holdup::Stall));
        };
        let watching = async move { mounts.watch(on_stall).await };
        let _watching = AbortOnDropHandle::new(tokio::spawn(watching.in_current_span()));
        let proven_at = self.crash_loop.proof().map(|proof| Instant::now() + proof);
        loop {
            let retry = self.gap.as_ref().map(|gap| gap.retry_at);
            let proven_at = proven_at.filter(|_| self.instability.is_some());
            let next = async {
                tokio::select! {
                    request = control.next_mount_request() => Due::Request(request),
                    () = sleep_until_any(retry) => Due::Retry,
                    () = sleep_until_any(proven_at) => Due::Proof,
                    () = &mut opening => Due::Binds,
                }
            };
            match self.during(next).await? {
                Due::Request(request) => request?.refuse("the volume is mounted already"),
                Due::Retry => drop(self.close_gap().await?),
                Due::Proof => self.instability = None,
                Due::Binds => {
                    self.publications.can_bind = true;
                    self.publications.settle(self.live_anchor()?, &self.reporter).await;
                }
            }
            self.show_health();
        }
    }

    fn show_health(&self) {
        let trouble = self.stall.as_ref().or(self.gap.as_ref().map(|gap| &gap.complaint));
        let trouble = trouble.or(self.instability.as_ref());
        let impaired = |trouble| Health::Impaired(self.reporter.mask(trouble));
        self.reporter.set_health(trouble.map_or(Health::Serving, impaired));
    }

    pub(super) fn take_alarm(&mut self, alarm: Alarm) -> Result<(), Interruption> {
        let utility = self.spec.utility();
        match alarm {
            Alarm::Sever(target) => return self.free_killed_consumer(&target),
            Alarm::Check => self.utility.tell(&Message::Check),
            _ if self.state != State::Serving => {}
            Alarm::Unresponsive(since) => {
                let outlook = match self.hooks.restart_after {
                    Some(limit) => {
                        format!("it is restarted after {}", humantime::format_duration(limit))
                    }
                    None => {
                        format!("calls wait for it; see the log of {}", self.launcher.describe())
                    }
                };
                let stall =
                    format!("{utility} has not answered for {}, and {outlook}", lasted(since));
                self.report(EventKind::Unresponsive, &stall);
                self.stall = Some(stall);
                self.show_health();
            }
            Alarm::Responsive => {
                if self.stall.take().is_some() {
                    self.report(EventKind::Responsive, "the utility answers again");
                    self.show_health();
                }
            }
            Alarm::Restart(since) => self.kill_for_silence(since),
        }
        Ok(())
    }

    /// Lets a killed consumer end, which calls without an answer keep from it.
    fn free_killed_consumer(&mut self, target: &Path) -> Result<(), Interruption> {
        if !self.publications.note_killed(target) {
            return Ok(());
        }
        if self.publications.are_all_killed() {
            return Err(Interruption::Stop(Stop::Deserted));
        }
        // A relay answers the calls of the dying, and in an outage calls fail by themselves.
        if self.state == State::Serving && self.relay.is_none() {
            let cause = "a pod that shares the volume has been killed, and could not end while \
                         calls had no answer";
            self.report(EventKind::FlushCutShort, format!("writes may be lost: {cause}"));
            self.utility.tell(&Message::Kill);
            self.cause_of_kill = Some(cause.to_owned());
        }
        Ok(())
    }

    /// Kills a utility that has been silent for as long as its Mounter allows. Its end is then
    /// healed as any other.
    pub(super) fn kill_for_silence(&mut self, since: Instant) {
        self.utility.tell(&Message::Kill);
        let (utility, lasted) = (self.spec.utility(), lasted(since));
        self.cause_of_kill =
            Some(format!("{utility} did not answer for {lasted}, so it is restarted"));
    }
}

/// Opens the volume's folder in the store. That takes time only in a volume that has been adopted,
/// which is served meanwhile.
async fn open_sub_dir<M: Mounts>(mounts: Arc<M>, anchor: Arc<M::Anchor>) {
    let mut backoff = BACKOFF;
    while let Err(error) = mounts.open_sub_dir(Arc::clone(&anchor)).await {
        tracing::warn!("no further pod can get the volume: {error:#}");
        backoff.sleep().await;
    }
}

fn lasted(since: Instant) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(since.elapsed().as_secs()))
}

/// Waits until `time`, and for ever if there is none.
pub async fn sleep_until_any(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => pending().await,
    }
}
