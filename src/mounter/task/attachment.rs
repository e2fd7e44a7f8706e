//! Attaching: bringing a mount that answers to the consumers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{Interruption, Service, State, VolumeTask};
use crate::log::OrLog;
use crate::manifest::mounter::Mode;
use crate::mounter::EventKind;
use crate::mounter::connections::Connections;
use crate::mounter::mounts::{Mounts, Remounted};
use crate::protocol::Message;

/// How long the search for dead files may keep the task from its other work.
const SEARCH_TIME: Duration = Duration::from_secs(2);

impl<M: Mounts> VolumeTask<M> {
    pub(super) async fn attach(&mut self) -> Result<State, Interruption> {
        self.utility.tell(&Message::Served);
        let is_kept = self.connections.borrow().exposed().is_some();
        self.connections.send_modify(Connections::expose);
        let has_dead = self.connections.borrow().dead().next().is_some();
        match self.service {
            Service::Pending => {
                self.publications.bind_all(self.live_anchor()?, &self.reporter).await?;
            }
            Service::Down { since } if is_kept && self.relay.is_some() => {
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

    async fn heal(&mut self, down_since: Instant) -> Result<(), Interruption> {
        let mounts = Arc::clone(&self.mounts);
        let Remounted { left, complaints } = self.during(mounts.remount()).await??;
        // This lets the waiting calls go on.
        let mut replaced = Vec::new();
        self.connections.send_modify(|it| replaced = it.mark_healed(&left));
        let outage = down_since.elapsed();
        let anchors = replaced.iter().map(|(_, anchor)| Arc::clone(anchor)).collect();
        for (id, anchor) in replaced {
            mounts.remove_anchor(anchor).await.or_warn("remove the anchor of a dead connection");
            self.dead.forget_later(id);
        }
        self.report_healing(outage, &self.describe_dead_files(anchors).await);
        if !complaints.is_empty() {
            self.report(EventKind::HealingFailed, complaints.join("\n"));
        }
        Ok(())
    }

    fn report_healing(&self, outage: Duration, outcome: &str) {
        let rounded = humantime::format_duration(Duration::from_millis(outage.as_millis() as u64));
        self.report(EventKind::Healed(outage), format!("healed after {rounded}; {outcome}"));
    }

    /// Says who is left with files of the connections that a remount has replaced, and the cure.
    async fn describe_dead_files(&self, anchors: Vec<Arc<M::Anchor>>) -> String {
        let mut text = "files that were open have to be opened again".to_owned();
        let holders = async { timeout(SEARCH_TIME, self.mounts.holders(anchors)).await? }.await;
        holders.as_ref().or_warn("look for the holders of dead files");
        if let Ok(holders @ [_, ..]) = holders.as_deref() {
            text += &format!("; restart what still holds dead files: {}", holders.join(", "));
            if self.spec.mode == Mode::Fuse && !self.is_relayed() {
                text += "; with healing: Transparent in the Mounter, open files would go on";
            }
        }
        text
    }
}
