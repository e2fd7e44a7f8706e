//! Flushing the writes of consumers that leave a volume which others keep.
//!
//! Those that leave together are flushed together. The volume's other work goes on meanwhile.

use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::hooks::MARGIN;
use super::{Service, VolumeTask};
use crate::mounter::EventKind;
use crate::mounter::mounts::{Closes, Mounts};
use crate::protocol::{Hook, Message};

pub struct Departure {
    targets: Vec<PathBuf>,
    step: Step,
}

enum Step {
    /// The kernel's cache is being written back.
    Syncing(AbortOnDropHandle<Result<()>>),
    /// The Mounter's `preUnmount` runs.
    Draining { until: Instant },
}

/// Waits for the end of a departure's step, and for ever if there is none.
pub async fn step_ends(departure: &mut Option<Departure>) -> Result<()> {
    match departure.as_mut().map(|it| &mut it.step) {
        Some(Step::Syncing(sync)) => sync.await?,
        Some(Step::Draining { until }) => {
            sleep_until(*until).await;
            Err(anyhow!("the preUnmount has given no result"))
        }
        None => pending().await,
    }
}

impl<M: Mounts> VolumeTask<M> {
    /// Begins to flush for those that wait to leave, unless that is under way for others.
    pub(super) fn begin_departure(&mut self) {
        let targets = self.publications.leaving();
        if targets.is_empty() || self.departure.is_some() {
            return;
        }
        let is_lost = matches!(self.service, Service::Down { .. }) && self.relay.is_none();
        let anchor = self.live_anchor().ok().filter(|_| !is_lost);
        let (mounts, limit) = (Arc::clone(&self.mounts), self.settings.flush_wait);
        let closes = if self.hooks.pre_unmount.is_some() { Closes::Recent } else { Closes::None };
        let sync = async move {
            let anchor =
                anchor.context("the utility had ended, and no other had taken its place")?;
            let flushed = timeout(limit, mounts.flush(anchor, closes)).await;
            let limit = humantime::format_duration(limit);
            let flushed = flushed.map_err(|_| anyhow!("the utility has not answered for {limit}"));
            flushed.flatten().context("cannot write the kernel's cache back")
        };
        let step = Step::Syncing(AbortOnDropHandle::new(tokio::spawn(sync.in_current_span())));
        self.departure = Some(Departure { targets, step });
    }

    pub(super) async fn continue_departure(&mut self, result: Result<()>) {
        let limit = self.hooks.pre_unmount.filter(|_| self.utility.supervisor().is_some());
        match (&mut self.departure, limit) {
            (Some(Departure { step: step @ Step::Syncing(_), .. }), Some(limit))
                if result.is_ok() =>
            {
                self.utility.tell(&Message::Run(Hook::Departure));
                *step = Step::Draining { until: Instant::now() + limit + MARGIN };
            }
            _ => self.end_departure(result).await,
        }
    }

    /// Ends a departure that waits for its `preUnmount`, if there is one.
    pub(super) async fn take_departure_verdict(&mut self, verdict: Result<(), String>) {
        if matches!(self.departure, Some(Departure { step: Step::Draining { .. }, .. })) {
            let mounter = &self.spec.mounter;
            let result =
                verdict.map_err(|how| anyhow!("the preUnmount of Mounter {mounter} {how}"));
            self.end_departure(result).await;
        }
    }

    async fn end_departure(&mut self, result: Result<()>) {
        for target in self.departure.take().map(|it| it.targets).unwrap_or_default() {
            if let Err(failure) = &result {
                let message = format!("writes may be lost: {failure:#}");
                self.reporter.report(
                    self.publications.at(&target),
                    EventKind::FlushCutShort,
                    message,
                );
            }
            self.publications.remove(&target, &self.reporter).await;
        }
        self.begin_departure();
    }
}
