//! Attaching: bringing a mount that answers to the consumers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::alarms::Holdup;
use super::{BACKOFF, Interruption, Service, State, VolumeTask};
use crate::backoff::Backoff;
use crate::linux::process::Process;
use crate::log::OrLog;
use crate::manifest::mounter::Mode;
use crate::mounter::EventKind;
use crate::mounter::connections::Connections;
use crate::mounter::mounts::{Mounts, Remounted};
use crate::protocol::Message;

/// How long the search for dead files may keep the task from its other work.
const SEARCH_TIME: Duration = Duration::from_secs(2);
/// The pauses between attempts at a healing while calls wait for it.
const HURRIED: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));

/// What a healing has left undone. It is tried again until nothing is left.
pub struct Gap {
    down_since: Instant,
    /// What the user has been told.
    pub complaint: String,
    backoff: Backoff,
    pub retry_at: Instant,
}

impl<M: Mounts> VolumeTask<M> {
    pub(super) async fn attach(&mut self) -> Result<State, Interruption> {
        self.utility.tell(&Message::Served);
        self.is_drain_due = self.hooks.pre_unmount.is_some();
        let is_kept = self.connections.borrow().exposed().is_some();
        self.connections.send_modify(Connections::expose);
        let has_dead = self.connections.borrow().dead().next().is_some();
        self.conclude_update().await;
        match self.service {
            Service::Pending => {
                self.publications.bind_all(self.live_anchor()?, &self.reporter).await?;
            }
            Service::Down { since } if is_kept && self.relay.is_some() && self.gap.is_none() => {
                self.report_healing(since.elapsed(), "open files go on");
            }
            Service::Down { since } if has_dead => self.heal(since).await?,
            // An earlier process had begun a healing.
            Service::Up { .. } if has_dead => self.heal(Instant::now()).await?,
            Service::Down { .. } | Service::Up { .. } => {}
        }
        self.service = Service::Up { since: Instant::now() };
        Ok(State::Serving)
    }

    /// Replaces the dead mounts. Calls wait for that, but not for a mount that resists.
    async fn heal(&mut self, down_since: Instant) -> Result<(), Interruption> {
        self.alarms.set(Holdup::Outage);
        let (complaint, retry_at) = (String::new(), Instant::now());
        self.gap = Some(Gap { down_since, complaint, backoff: BACKOFF, retry_at });
        let mut pauses = HURRIED;
        while !self.close_gap().await? {
            self.during(pauses.sleep()).await?;
        }
        Ok(())
    }

    /// Makes one attempt at the dead mounts. Returns false if calls should go on waiting.
    pub(super) async fn close_gap(&mut self) -> Result<bool, Interruption> {
        let mounts = Arc::clone(&self.mounts);
        let remounted = self.during(mounts.remount()).await?;
        let Remounted { left, failures, must_wait, lost, users } =
            remounted.unwrap_or_else(|error| Remounted {
                failures: vec![format!("{error:#}")],
                must_wait: true,
                ..Default::default()
            });
        let mut replaced = Vec::new();
        if !must_wait {
            // This lets the waiting calls go on.
            self.connections.send_modify(|it| replaced = it.mark_healed(&left));
        }
        let Some(mut gap) = self.gap.take() else { return Ok(true) };
        let outage = gap.down_since.elapsed();
        for (id, anchor) in &replaced {
            let removed = mounts.remove_anchor(Arc::clone(anchor)).await;
            removed.or_warn("remove the anchor of a dead connection");
            self.dead.forget_later(*id);
        }
        if failures.is_empty() {
            let anchors = replaced.into_iter().map(|(_, anchor)| anchor).collect();
            self.report_healing(outage, &self.describe_dead_files(anchors, users).await);
        } else {
            let complaint = format!("{}; this is tried again", failures.join("\n"));
            if complaint != gap.complaint {
                self.reporter.waits_for(&complaint);
                self.report(EventKind::HealingFailed, &complaint);
            }
            (gap.complaint, gap.retry_at) = (complaint, Instant::now() + gap.backoff.next());
            self.gap = Some(gap);
        }
        if !lost.is_empty() {
            self.report(EventKind::HealingFailed, lost.join("\n"));
        }
        Ok(!must_wait)
    }

    fn report_healing(&self, outage: Duration, outcome: &str) {
        let rounded = humantime::format_duration(Duration::from_millis(outage.as_millis() as u64));
        if self.update.is_done {
            self.report(EventKind::Updated, format!("updated within {rounded}; {outcome}"));
        } else {
            self.report(EventKind::Healed(outage), format!("healed after {rounded}; {outcome}"));
        }
    }

    /// Says who is left with files of the connections that a remount has replaced, and the cure.
    async fn describe_dead_files(
        &self,
        anchors: Vec<Arc<M::Anchor>>,
        users: Vec<Process>,
    ) -> String {
        let mut text = "files that were open have to be opened again".to_owned();
        let holders =
            async { timeout(SEARCH_TIME, self.mounts.holders(anchors, users)).await? }.await;
        holders.as_ref().or_warn("look for the holders of dead files");
        if let Ok(holders @ [_, ..]) = holders.as_deref() {
            text += &format!("; restart what still holds dead files: {}", holders.join(", "));
            if self.spec.mode == Mode::Fuse && !self.spec.is_relayed() {
                text += "; with healing: Transparent in the Mounter, open files would go on";
            }
        }
        text
    }
}
