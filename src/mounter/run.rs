//! One generation: from the start of a utility, over its mount, to its end.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::anchor::Anchor;
use super::link::{MountRequest, Peer};
use super::mounts::Mounts;
use super::protocol::Message;
use super::volume::{State, Volume};
use super::{What, blocking};
use crate::linux::{fuse, mount};
use crate::manifest::mounter::Mode;

pub struct Run<'a> {
    pub volume: &'a Volume,
    pub mounts: &'a Arc<Mounts>,
    pub supervisor: &'a Peer,
    pub mode: Mode,
    pub generation: u32,
}

pub struct Progress {
    pub is_published: bool,
    /// Since when the volume has been wanted and not served.
    pub unserved_since: Option<Instant>,
}

pub enum End {
    /// With its wait status and its last output.
    Utility(i32, String),
    Pod,
}

impl Run<'_> {
    /// Waits for the end. Only the supervisor's word counts, so a slow utility is never given up.
    pub async fn watch(&self) -> End {
        let end = loop {
            match self.supervisor.receive().await {
                Some((Message::Ended(status, output), _)) => break End::Utility(status, output),
                Some((Message::Output(output), _)) => {
                    let output = output.trim();
                    self.volume.waits_for(&format!("the utility has not mounted yet: {output}"));
                }
                Some((Message::Hold(generation), Some(device))) => {
                    self.mounts.hold(generation, device);
                }
                Some(_) => {}
                None => break End::Pod,
            }
        };
        let is_serving = matches!(*self.volume.state.borrow(), State::Serving);
        if (is_serving || matches!(end, End::Utility(0, _))) && self.has_kernel_mount() {
            return std::future::pending().await;
        }
        end
    }

    fn has_kernel_mount(&self) -> bool {
        let point = self.volume.folder.utility_mount_point();
        self.mode == Mode::Privileged
            && mount::is_mount_point(&point).is_ok_and(|is_mounted| is_mounted)
            && mount::containing(&point).is_ok_and(|mount| !fuse::is_fuse(&mount.fs_type))
    }

    /// Brings the utility's mount to the pod, once it answers.
    pub async fn serve(
        &self,
        requests: &mut mpsc::Receiver<MountRequest>,
        progress: &mut Progress,
    ) -> Result<Infallible> {
        let anchor = match self.mounts.live() {
            Some(resumed) => resumed,
            None => {
                let anchor = self.mount(requests).await?;
                let probed = Arc::clone(&anchor);
                blocking(move || probed.probe()).await?;
                anchor
            }
        };
        self.supervisor.send(&Message::Served);
        self.mounts.expose();
        let since = progress.unserved_since.unwrap_or_else(Instant::now);
        if !progress.is_published {
            anchor.show_at(&self.volume.target)?;
            progress.is_published = true;
            self.volume.record(What::Mounted(since.elapsed()), "mounted");
        } else if self.mounts.has_dead() {
            self.heal(since).await?;
        }
        progress.unserved_since = None;
        self.volume.state.send_replace(State::Serving);
        loop {
            next(requests).await?.refuse("the volume is mounted already");
        }
    }

    async fn mount(&self, requests: &mut mpsc::Receiver<MountRequest>) -> Result<Arc<Anchor>> {
        let Volume { folder, order, .. } = self.volume;
        if self.mode == Mode::Privileged {
            return Ok(self.mounts.begin(Anchor::adopt(folder, self.generation, order).await?));
        }
        let request = next(requests).await?;
        let (anchor, device) = Anchor::mount_fuse(folder, self.generation, order, &request.options)
            .inspect_err(|error| request.refuse(error))?;
        let anchor = self.mounts.begin(anchor);
        request.caller.send_device(&Message::Mounted, &device)?;
        self.supervisor.send_device(&Message::Hold(self.generation), &device)?;
        self.mounts.hold(self.generation, device);
        Ok(anchor)
    }

    async fn heal(&self, since: Instant) -> Result<()> {
        let complaints = self.mounts.heal().await?;
        let outage = since.elapsed();
        let rounded = humantime::format_duration(Duration::from_millis(outage.as_millis() as u64));
        let message =
            format!("healed after {rounded}; files that were open have to be opened again");
        self.volume.record(What::Healed(outage), &message);
        if !complaints.is_empty() {
            self.volume.record(What::HealingFailed, &complaints.join("\n"));
        }
        Ok(())
    }
}

async fn next(requests: &mut mpsc::Receiver<MountRequest>) -> Result<MountRequest> {
    requests.recv().await.context("the pod's socket is closed")
}
