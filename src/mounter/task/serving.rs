//! Serving: watching the utility, and finishing a healing that has left something.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::alarms::{self, Alarm, Holdup};
use super::publications::Demand;
use super::{Interruption, State, Stop, VolumeTask};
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
}

impl<M: Mounts> VolumeTask<M> {
    pub(super) async fn serve(
        &mut self,
        control: &mut ControlSocket,
    ) -> Result<State, Interruption> {
        self.alarms.set(Holdup::None);
        self.stall = None;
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
                }
            };
            match self.during(next).await? {
                Due::Request(request) => request?.refuse("the volume is mounted already"),
                Due::Retry => drop(self.close_gap().await?),
                Due::Proof => self.instability = None,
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
        let mounter = &self.spec.mounter;
        match alarm {
            Alarm::Sever => return Err(Interruption::Stop(Stop::Deserted)),
            Alarm::Check => self.utility.tell(&Message::Check),
            _ if self.state != State::Serving => {}
            Alarm::Unresponsive(since) => {
                let outlook = match self.spec.restart_after {
                    Some(limit) => {
                        format!("it is restarted after {}", humantime::format_duration(limit))
                    }
                    None => {
                        format!("calls wait for it; see the log of {}", self.launcher.describe())
                    }
                };
                let stall = format!(
                    "the utility of Mounter {mounter} has not answered for {}, and {outlook}",
                    lasted(since)
                );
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

    /// Kills a utility that has been silent for as long as its Mounter allows. Its end is then
    /// healed as any other.
    pub(super) fn kill_for_silence(&mut self, since: Instant) {
        self.utility.tell(&Message::Kill);
        let (mounter, lasted) = (&self.spec.mounter, lasted(since));
        self.cause_of_kill = Some(format!(
            "the utility of Mounter {mounter} did not answer for {lasted}, so it is restarted"
        ));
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
