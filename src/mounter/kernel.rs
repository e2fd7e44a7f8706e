//! A volume's real mounts. Every system call that can wait runs on the pool.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::time::timeout;

use super::anchor::Anchor;
use super::connections::{Connection, ConnectionId, Connections};
use super::control::{ControlSocket, Peer};
use super::heal::{Healing, Snapshot};
use super::mounts::{Mounts, Remounted, STRAGGLER_TIME, Survey, Work};
use super::relay::Link;
use super::siblings::{Member, Siblings};
use super::{
    Folder, Publication, Settings, VolumeSpec, blocking, drain, holders, relay_process,
    remove_target,
};
use crate::fuse::MAX_READ;
use crate::linux::{self, fuse, mount};
use crate::log::OrLog;
use crate::manifest;

pub struct KernelMounts {
    folder: Folder,
    spec: VolumeSpec,
    settings: Settings,
    own: Arc<Member>,
    siblings: Arc<Siblings>,
    /// Held during a healing, as two at once would replace each other's mounts.
    healing: tokio::sync::Mutex<()>,
}

impl KernelMounts {
    pub fn new(
        folder: Folder,
        spec: VolumeSpec,
        settings: Settings,
        connections: watch::Receiver<Connections<Anchor>>,
        siblings: &Arc<Siblings>,
    ) -> Self {
        let own = siblings.join(connections);
        let siblings = Arc::clone(siblings);
        Self { folder, spec, settings, own, siblings, healing: Default::default() }
    }

    async fn in_folder<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Folder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.folder.clone();
        blocking(move || work(&folder)).await
    }

    /// Goes through all mount namespaces, and replaces the dead mounts.
    async fn sweep(&self) -> Result<Remounted> {
        let _one_at_a_time = self.healing.lock().await;
        let siblings = self.siblings.of(&self.own);
        let healing = {
            let connections = self.own.connections.borrow();
            let live = connections.exposed().context("no utility is running")?;
            Healing {
                live: Arc::clone(&live.anchor),
                dead: connections.dead().map(|it| Arc::clone(&it.anchor)).collect(),
                before: Arc::clone(&self.own.nested),
                of_sibling: Box::new(move |device| {
                    siblings.iter().find_map(|sibling| sibling.successor_of(device))
                }),
                can_attach_beneath: self.settings.can_attach_beneath,
                cancelled: live.died.clone(),
            }
        };
        // If the utility dies, the thread stays in its call until the next healing is done.
        let died = healing.cancelled.clone();
        let outcome = died.run_until_cancelled(blocking(move || healing.run())).await;
        outcome.context("the new utility has ended")?
    }

    /// Heals once more, if a dead connection has had a call soon after its healing.
    async fn sweep_for_stragglers(&self, id: ConnectionId) {
        let is_recent = {
            let connections = self.own.connections.borrow();
            !connections.is_unhealed(id)
                && connections.last_healing().is_some_and(|at| at.elapsed() < STRAGGLER_TIME)
        };
        if is_recent {
            let swept = async { timeout(STRAGGLER_TIME, self.sweep()).await? };
            swept.await.or_debug("heal a container that started during the outage");
        }
    }
}

async fn remember_nested_in(members: impl IntoIterator<Item = Arc<Member>>) {
    for member in members {
        let devices = member.unhealed_devices();
        if !devices.is_empty() {
            let snapshot: Arc<Snapshot> = Arc::clone(&member.nested);
            let taken = tokio::task::spawn_blocking(move || snapshot.take(&devices));
            taken.await.or_warn("note the mounts within a dead volume");
        }
    }
}

impl Mounts for KernelMounts {
    type Anchor = Anchor;

    async fn prepare(&self, secrets: BTreeMap<String, String>) -> Result<ControlSocket> {
        let user = self.spec.user;
        self.in_folder(move |folder| {
            folder.prepare_pod_dir(user, &secrets)?;
            ControlSocket::open(&folder.pod_dir())
        })
        .await
    }

    async fn survey(&self) -> Result<Option<Survey<Anchor>>> {
        self.in_folder(|folder| {
            if !folder.is_mounted()? {
                return Ok(None);
            }
            let (connections, secrets) = (Anchor::find(folder)?, folder.secrets()?);
            let control = ControlSocket::open(&folder.pod_dir())?;
            Ok(Some(Survey { control, connections, secrets, relay: relay_process::find(folder)? }))
        })
        .await
    }

    fn set_consumers(&self, consumers: Vec<String>) {
        *self.own.consumers.lock() = consumers;
    }

    async fn mount_fuse(
        &self,
        id: ConnectionId,
        options: String,
    ) -> Result<(Connection<Anchor>, OwnedFd)> {
        let spec = self.spec.clone();
        self.in_folder(move |folder| Anchor::mount_fuse(folder, id, &spec, &options)).await
    }

    async fn start_relay(&self) -> Result<Peer> {
        let (spec, settings) = (self.spec.clone(), self.settings);
        let started = self.in_folder(move |folder| relay_process::start(folder, &spec, settings));
        started.await.context("cannot start the relay")
    }

    fn link(&self) -> Result<Link> {
        relay_process::link().context("cannot make a socket for the relay")
    }

    async fn clear_utility_mount(&self) -> Result<()> {
        self.in_folder(Folder::clear_utility_mount).await
    }

    async fn await_utility_mount(&self) -> Result<()> {
        // Polling the table reports each change.
        let table = linux::readable(std::fs::File::open("/proc/self/mountinfo")?.into())?;
        while !self.is_bound(&self.folder.utility_mount_point()).await? {
            table.readable().await?.clear_ready();
        }
        Ok(())
    }

    async fn anchor_utility_mount(&self, id: ConnectionId) -> Result<Connection<Anchor>> {
        let restrictions = self.spec.restrictions;
        self.in_folder(move |folder| Anchor::bind_utility_mount(folder, id, restrictions)).await
    }

    async fn has_kernel_mount(&self) -> Result<bool> {
        let point = self.folder.utility_mount_point();
        blocking(move || {
            Ok(mount::is_mount_point(&point)?
                && !fuse::is_fuse(&mount::containing(&point)?.fs_type))
        })
        .await
    }

    async fn probe(&self, anchor: Arc<Anchor>) -> Result<()> {
        let is_relayed = self.spec.healing == manifest::mounter::Healing::Transparent;
        blocking(move || {
            anchor.probe()?;
            if is_relayed {
                fuse::round_readahead_up(anchor.device, MAX_READ).or_debug("set the readahead");
            }
            Ok(())
        })
        .await
    }

    async fn flush(&self, anchor: Arc<Anchor>) -> Result<()> {
        blocking(move || anchor.flush()).await
    }

    async fn bind(&self, anchor: Arc<Anchor>, publication: &Publication) -> Result<()> {
        let publication = publication.clone();
        blocking(move || anchor.bind(&publication)).await
    }

    async fn is_bound(&self, target: &Path) -> Result<bool> {
        let target = target.to_owned();
        blocking(move || mount::is_mount_point(&target)).await
    }

    async fn unbind(&self, target: &Path) -> Result<()> {
        let target = target.to_owned();
        blocking(move || remove_target(&target)).await
    }

    async fn remount(&self) -> Result<Remounted> {
        let remounted = self.sweep().await?;
        // What lies in a sibling's dead mount is rebuilt with that one, perhaps much later.
        remember_nested_in(self.siblings.of(&self.own)).await;
        self.own.nested.clear();
        Ok(remounted)
    }

    async fn holders(&self, anchors: Vec<Arc<Anchor>>) -> Result<Vec<String>> {
        blocking(move || Ok(holders::of(anchors.iter().map(|anchor| anchor.device)))).await
    }

    async fn remember_nested(&self) {
        let mut members = self.siblings.of(&self.own);
        members.push(Arc::clone(&self.own));
        remember_nested_in(members).await;
    }

    fn has_unhealed_sibling(&self) -> bool {
        self.siblings.of(&self.own).iter().any(|sibling| !sibling.unhealed_devices().is_empty())
    }

    async fn drain(&self, id: ConnectionId, device: Arc<OwnedFd>, release: impl Work<()>) {
        let on_late_call = || self.sweep_for_stragglers(id);
        drain::dead_connection(device, self.settings.can_resend, release, on_late_call).await;
    }

    async fn remove_anchor(&self, anchor: Arc<Anchor>) -> Result<()> {
        blocking(move || anchor.remove()).await
    }

    async fn unmount(&self) -> Result<()> {
        self.in_folder(Folder::unmount).await
    }

    async fn is_unmounted(&self) -> Result<bool> {
        self.in_folder(|folder| Ok(!folder.anchors().try_exists()?)).await
    }

    async fn remove(&self) -> Result<()> {
        self.in_folder(Folder::remove).await
    }
}
