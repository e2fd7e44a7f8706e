//! A Mounter's `readinessProbe` and `preUnmount`. The supervisor runs them, within their limits.

use std::time::Duration;

use anyhow::anyhow;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Interruption, VolumeTask};
use crate::mounter::EventKind;
use crate::mounter::mounts::Mounts;
use crate::mounter::utility::{End, News};
use crate::protocol::{Hook, Message};

/// How much longer than its limits a hook's verdict is awaited. Only a frozen supervisor needs more.
pub const MARGIN: Duration = Duration::from_secs(5);

impl<M: Mounts> VolumeTask<M> {
    /// Repeats the readiness probe, if there is one, until it succeeds or has had its periods.
    pub(super) async fn await_readiness(&mut self) -> Result<(), Interruption> {
        let Some(times) = self.hooks.readiness_probe else { return Ok(()) };
        self.utility.tell(&Message::Served);
        let probe = format!("the readinessProbe of Mounter {}", self.spec.mounter);
        self.reporter.waits_for(format_args!("{probe} has not succeeded yet"));
        let period = Duration::from_secs(times.period_seconds.into());
        let last_start = Instant::now() + period * times.failure_threshold.saturating_sub(1);
        loop {
            let (began, (sender, verdict)) = (Instant::now(), oneshot::channel());
            self.awaited_probe = Some(sender);
            self.utility.tell(&Message::Run(Hook::ReadinessProbe));
            let limit = Duration::from_secs(times.timeout_seconds.into()) + MARGIN;
            let how = match self.during(timeout(limit, verdict)).await? {
                Ok(Ok(Ok(()))) => break,
                Ok(Ok(Err(how))) => how,
                _ => "has given no result".to_owned(),
            };
            if Instant::now() >= last_start {
                return Err(anyhow!("{probe} {how}").into());
            }
            self.reporter.waits_for(format_args!("{probe} {how}"));
            self.during(sleep_until(began + period)).await?;
        }
        Ok(())
    }

    pub(super) fn take_verdict(&mut self, hook: Hook, verdict: Result<(), String>) {
        match (hook, verdict) {
            (Hook::ReadinessProbe, verdict) => {
                // Its generation may have been given up.
                let _ = self.awaited_probe.take().map(|waiter| waiter.send(verdict));
            }
            (Hook::PreUnmount, Ok(())) => self.is_drain_due = false,
            (Hook::PreUnmount, Err(how)) => self.report_missed_drain(&how),
            // The last consumer has left meanwhile, and the whole volume is flushed.
            (Hook::Departure, _) => {}
        }
    }

    /// Runs `preUnmount`, if it is due. Returns the utility's end, if that comes first.
    pub(super) async fn drain(&mut self) -> Option<End> {
        let limit = self.hooks.pre_unmount.filter(|_| self.is_drain_due)?;
        self.utility.supervisor()?;
        let hook = self.spec.pre_unmount();
        self.reporter.waits_for(format_args!("{hook} is running"));
        self.utility.tell(&Message::Run(Hook::PreUnmount));
        let verdict = async {
            while self.is_drain_due {
                match self.utility.news().await {
                    News::Ran(hook, verdict) => self.take_verdict(hook, verdict),
                    News::Ended(end) => return Some(end),
                    _ => {}
                }
            }
            None
        };
        // A relay has as long to close the files as the hook has to run.
        let end = timeout(2 * limit + MARGIN, verdict).await.ok().flatten();
        self.report_missed_drain("has given no result");
        end
    }

    /// Says that what the utility has cached may be lost, if its `preUnmount` is still due.
    pub(super) fn report_missed_drain(&mut self, how: &str) {
        if std::mem::take(&mut self.is_drain_due) && !self.spec.restrictions.read_only {
            let hook = self.spec.pre_unmount();
            let message = format!("writes may be lost: {hook} {how}");
            self.report(EventKind::FlushCutShort, message);
        }
    }
}
