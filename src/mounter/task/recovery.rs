//! What follows a failed step or the utility's end: a new start, a pause, or the volume's end.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Error, anyhow};
use tokio::time::{Instant, sleep, sleep_until};

use super::alarms::Holdup;
use super::{Interruption, Service, State, Stop, VolumeTask};
use crate::mounter::mounts::Mounts;
use crate::mounter::utility::End;
use crate::mounter::{EventKind, Health};

/// The time within which a utility's end counts as quick.
const QUICK: Duration = Duration::from_secs(1);
/// How many quick ends in a row are healed at once. After that, starts are [`QUICK`] apart.
const MOST_QUICK_ENDS: u32 = 200;
/// How long the utility's end is awaited after a step has failed. The failure is mostly the first
/// sign of that end, which tells more.
const END_AFTER_FAILURE: Duration = Duration::from_secs(1);

impl<M: Mounts> VolumeTask<M> {
    pub(super) async fn pause(&mut self, until: Instant) -> Result<State, Interruption> {
        match self.during(sleep_until(until)).await {
            Ok(()) => Ok(State::Launching),
            // Its failure has been reported already.
            Err(Interruption::Ended(_)) => Ok(State::Pausing { until }),
            Err(other) => Err(other),
        }
    }

    /// Decides what follows an interruption.
    pub(super) async fn recover(&mut self, mut interruption: Interruption) -> Result<State, Stop> {
        if matches!(interruption, Interruption::Failed(_)) && self.utility.generation().is_some() {
            let waited = self.during(sleep(END_AFTER_FAILURE)).await;
            interruption = waited.err().unwrap_or(interruption);
        }
        if matches!(interruption, Interruption::RelayLost(_)) && self.utility.generation().is_some()
        {
            // The utility has read the end of its socket, and may be storing what it has.
            if let Err(Interruption::Stop(stop)) = self.during(sleep(END_AFTER_FAILURE)).await {
                self.mark_dead().await;
                return Err(stop);
            }
        }
        let cause = match interruption {
            Interruption::Failed(error) | Interruption::RelayLost(error) => error,
            Interruption::Ended(end) => self.explain(end),
            Interruption::Stop(stop) => return Err(stop),
        };
        match self.service {
            Service::Pending => Err(Stop::NeverMounted(cause)),
            Service::Up { .. } if self.update.planned.is_some() => {
                self.begin_outage("it is being updated").await;
                self.note_planned_end();
                self.backoff.reset();
                Ok(State::Launching)
            }
            Service::Up { since } => {
                self.interrupt(&cause).await;
                self.note_end(since.elapsed(), &cause);
                self.backoff.reset();
                self.quick_ends = if since.elapsed() < QUICK { self.quick_ends + 1 } else { 0 };
                let is_too_quick = self.quick_ends > MOST_QUICK_ENDS;
                Ok(if is_too_quick {
                    State::Pausing { until: since + QUICK }
                } else {
                    State::Launching
                })
            }
            Service::Down { .. } => {
                self.lose_utility().await;
                self.reporter.waits_for(&cause);
                if self.roll_back(&cause).await {
                    return Ok(State::Launching);
                }
                self.report(EventKind::HealingFailed, &cause);
                Ok(State::Pausing { until: Instant::now() + self.backoff.next() })
            }
        }
    }

    /// Tells the user when the utility's ends have become a loop.
    fn note_end(&mut self, served_for: Duration, cause: &Error) {
        self.crash_loop.note_end(served_for);
        let text = format!("the utility keeps ending; the last time, {cause:#}");
        let instability = self.crash_loop.proof().map(|_| text);
        if let (None, Some(text)) = (&self.instability, &instability) {
            self.report(EventKind::CrashLoop, text);
        }
        self.instability = instability;
    }

    /// Begins an outage that nobody has asked for.
    pub(super) async fn interrupt(&mut self, cause: &Error) {
        self.begin_outage(cause).await;
        self.report(EventKind::Interrupted, cause);
    }

    async fn begin_outage(&mut self, cause: impl Display) {
        self.service = Service::Down { since: Instant::now() };
        self.reporter.set_health(Health::Healing(self.reporter.mask(cause)));
        self.alarms.set(Holdup::Outage);
        self.lose_utility().await;
    }

    pub(super) fn explain(&self, end: End) -> Error {
        let End::Exited { status, output } = end else {
            return anyhow!("{} has ended", self.launcher.describe());
        };
        if let Some(cause) = &self.cause_of_kill {
            return anyhow!("{cause}");
        }
        let utility = self.spec.utility();
        match output.trim() {
            "" => anyhow!("{utility} ended ({status})"),
            output => anyhow!("{utility} ended ({status}): {output}"),
        }
    }
}
