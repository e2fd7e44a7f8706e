//! A volume's real mounts. Every system call that can wait runs on the pool.

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::anchor::Anchor;
use super::connections::{Connection, ConnectionId, Connections, Server};
use super::control::{ControlSocket, Peer};
use super::heal::{Healing, NamespaceIndex, NestedNotes};
use super::mounts::{Breaker, Closes, Mounts, Remounted, STRAGGLER_TIME, Survey, Work};
use super::relay::Link;
use super::siblings::{Member, Siblings};
use super::watchdog::Watchdog;
use super::{
    Core, Credentials, Folder, Publication, Settings, SubDir, VolumeSpec, blocking, call, drain,
    holders, mount_options, own_mount, relay_process, remove_target,
};
use crate::fuse::MAX_READ;
use crate::linux::fuse_control::Control;
use crate::linux::process::Process;
use crate::linux::{self, detached, fuse, mount, remove};
use crate::log::OrLog;
use crate::manifest::mounter::Mode;

/// The time between two counts of the calls that a flush waits for.
const CLOSE_PAUSE: Duration = Duration::from_millis(5);
const RECENT_CLOSES: Duration = Duration::from_secs(1);

pub struct KernelMounts {
    folder: Folder,
    spec: VolumeSpec,
    settings: Settings,
    own: Arc<Member>,
    siblings: Arc<Siblings>,
    index: Arc<NamespaceIndex>,
    /// Held during a healing, as two at once would replace each other's mounts.
    healing: tokio::sync::Mutex<()>,
    /// The store has the note on who holds the `sub_dir`. A healing need not wait for that again.
    is_holder_noted: AtomicBool,
}

impl KernelMounts {
    pub fn new(
        folder: Folder,
        spec: VolumeSpec,
        connections: watch::Receiver<Connections<Anchor>>,
        core: &Core,
    ) -> Self {
        let own = core.siblings.join(connections, NestedNotes::new(folder.nested()));
        let (siblings, index) = (Arc::clone(&core.siblings), Arc::clone(&core.index));
        Self {
            folder,
            spec,
            settings: core.settings,
            own,
            siblings,
            index,
            healing: Default::default(),
            is_holder_noted: AtomicBool::new(false),
        }
    }

    async fn in_folder<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Folder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.folder.clone();
        blocking(move || work(&folder)).await
    }

    async fn open_own_mount(&self) -> Result<OwnedFd> {
        self.in_folder(|folder| Ok(mount::open_path(&folder.utility_mount_point())?)).await
    }

    async fn ping(&self, mount: OwnedFd) -> Result<()> {
        let answer = call::ping(mount, self.settings).await?;
        answer.map_err(|error| anyhow!("the mount does not answer: {error}"))
    }

    /// Goes through all mount namespaces, and replaces the dead mounts.
    async fn sweep(&self) -> Result<Remounted> {
        if self.spec.unprivileged().is_some() {
            // The new mount has replaced the only one that the user has a right to.
            return Ok(Remounted::default());
        }
        let _one_at_a_time = self.healing.lock().await;
        let siblings = self.siblings.of(&self.own);
        let all = [&siblings[..], &[Arc::clone(&self.own)]].concat();
        let healing = {
            let connections = self.own.connections.borrow();
            let live = connections.exposed().context("no utility is running")?;
            Healing {
                live: Arc::clone(&live.anchor),
                dead: connections.dead().map(|it| Arc::clone(&it.anchor)).collect(),
                died_at: connections.last_death().unwrap_or_else(Instant::now).into_std(),
                index: Arc::clone(&self.index),
                notes: self.own.notes.clone(),
                have_calls_failed: Box::new(move || all.iter().any(|it| it.lets_calls_fail())),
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

    /// Notes the mounts within these volumes.
    async fn note_nested(&self, members: impl IntoIterator<Item = Arc<Member>>) -> Result<()> {
        for member in members.into_iter().filter(|_| self.spec.unprivileged().is_none()) {
            let (live, dead, since) = {
                let connections = member.connections.borrow();
                let dead = Vec::from_iter(connections.dead().map(|it| it.anchor.device));
                let live = connections.exposed().map(|it| it.anchor.device);
                (live, dead, connections.last_death().unwrap_or(*member.last_bind.lock()))
            };
            let index = Arc::clone(&self.index);
            blocking(move || member.notes.take(&index, live, &dead, since.into_std())).await?;
        }
        Ok(())
    }
}

impl Mounts for KernelMounts {
    type Anchor = Anchor;

    async fn prepare(&self, credentials: Credentials) -> Result<ControlSocket> {
        let spec = self.spec.clone();
        self.in_folder(move |folder| {
            folder.prepare_pod_dir(&spec, &credentials)?;
            ControlSocket::open(&folder.pod_dir())
        })
        .await
    }

    async fn write_credentials(&self, credentials: Credentials, is_outdated: bool) -> Result<()> {
        let user = self.spec.user;
        self.in_folder(move |folder| {
            set_mark(&folder.outdated_mark(), is_outdated)?;
            folder.write_credentials(&credentials, user)
        })
        .await
    }

    async fn survey(&self) -> Result<Option<Survey<Anchor>>> {
        let unprivileged = self.spec.unprivileged().cloned();
        self.in_folder(move |folder| {
            let connections = match unprivileged {
                Some(point) if folder.pod_dir().try_exists()? => point.find(folder)?,
                None if folder.is_mounted()? => Anchor::find(folder)?,
                _ => return Ok(None),
            };
            Ok(Some(Survey {
                connections,
                credentials: folder.credentials()?,
                is_outdated: folder.outdated_mark().try_exists()?,
                control: ControlSocket::open(&folder.pod_dir())?,
                relay: relay_process::find(folder)?,
                is_flushing: folder.flush_mark().try_exists()?,
            }))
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
        self.in_folder(move |folder| match spec.unprivileged() {
            Some(point) => point.mount(folder, id, &spec, &options),
            None => Anchor::mount_fuse(folder, id, &spec, &options),
        })
        .await
    }

    async fn start_relay(&self, options: String) -> Result<Peer> {
        let (spec, settings) = (self.spec.clone(), self.settings);
        let started =
            self.in_folder(move |folder| relay_process::start(folder, &spec, &options, settings));
        started.await.context("cannot start the relay")
    }

    fn link(&self) -> Result<Link> {
        relay_process::link(&self.spec).context("cannot make a socket for the relay")
    }

    async fn clear_utility_mount(&self) -> Result<()> {
        let user = self.spec.user;
        self.in_folder(move |folder| folder.clear_utility_mount(user)).await
    }

    async fn bind_own_mount(&self, anchor: Arc<Anchor>) -> Result<()> {
        self.in_folder(move |folder| match folder.shows_own_mount()? {
            true => own_mount::bind(&anchor, &folder.utility_mount_point()),
            false => Ok(()),
        })
        .await
    }

    async fn make_own_mount(&self, options: String) -> Result<Option<OwnedFd>> {
        let spec = self.spec.clone();
        self.in_folder(move |folder| {
            let mount = || mount_options::mount_own(&spec, &options, &folder.utility_mount_point());
            folder.shows_own_mount()?.then(mount).transpose()
        })
        .await
    }

    async fn free_utility(&self) -> Result<()> {
        let (point, is_relayed) = (self.folder.utility_mount_point(), self.spec.is_relayed());
        let (is_privileged, can_resend) =
            (self.spec.mode == Mode::Privileged, self.settings.can_resend);
        let held = self.own.connections.borrow().held();
        blocking(move || {
            if !mount::is_mount_point(&point)? {
                return Ok(());
            }
            let shown = detached::device_of(mount::open_path(&point)?)?;
            match held.iter().find(|(anchor, _)| anchor.device == shown) {
                _ if is_relayed => own_mount::abort(&point),
                // It may be a bind of a mount of the node.
                None if is_privileged => Ok(()),
                // Callers in a mount that the utility has made have the numbers of its pod.
                Some((_, device)) if can_resend && !is_privileged => {
                    own_mount::free_the_dying(&point, device)
                }
                _ => own_mount::remove(&point),
            }
        })
        .await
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
        self.ping(anchor.open_root()?.context("it has been unmounted")?).await?;
        if self.spec.is_relayed() {
            fuse::round_readahead_up(anchor.device, MAX_READ).or_debug("set the readahead");
        }
        Ok(())
    }

    async fn probe_own_mount(&self) -> Result<()> {
        self.ping(self.open_own_mount().await?).await
    }

    async fn flush(&self, anchor: Arc<Anchor>, closes: Closes) -> Result<()> {
        let Some(root) = anchor.open_root()? else { return Ok(()) };
        call::flush(root, self.settings).await?;
        if closes != Closes::None {
            let (control, began) =
                (blocking(move || Control::open(anchor.device)).await?, Instant::now());
            while control.waiting()? > 0
                && (closes == Closes::All || began.elapsed() < RECENT_CLOSES)
            {
                sleep(CLOSE_PAUSE).await;
            }
        }
        Ok(())
    }

    async fn make_sub_dir(&self) -> Result<()> {
        let Some(mut sub_dir) = self.spec.sub_dir.clone() else { return Ok(()) };
        sub_dir.holder.take_if(|_| self.is_holder_noted.load(Ordering::Relaxed));
        call::make_sub_dir(self.open_own_mount().await?, sub_dir, self.settings).await?;
        self.is_holder_noted.store(true, Ordering::Relaxed);
        Ok(())
    }

    async fn open_sub_dir(&self, anchor: Arc<Anchor>) -> Result<()> {
        let sub_dir = self.spec.sub_dir.clone().filter(|_| anchor.sub_dir.get().is_none());
        let Some(sub_dir) = sub_dir else { return Ok(()) };
        // No thread waits for a utility that has not just answered the same question.
        let root = anchor.as_fd().try_clone_to_owned()?;
        call::make_sub_dir(root, SubDir { holder: None, ..sub_dir.clone() }, self.settings).await?;
        blocking(move || {
            let opened = sub_dir.open(&*anchor)?;
            anchor.sub_dir.get_or_init(|| opened);
            Ok(())
        })
        .await
    }

    async fn watch(&self, on_stall: impl Fn(Option<Instant>) + Send + Sync) -> Infallible {
        let watchdog =
            self.own.connections.borrow().live().filter(|it| it.server == Server::Utility).map(
                |live| {
                    let (anchor, device) = (Arc::clone(&live.anchor), live.device.clone());
                    Watchdog { anchor, device, settings: self.settings }
                },
            );
        match watchdog {
            Some(watchdog) => watchdog.run(on_stall).await,
            None => std::future::pending().await,
        }
    }

    async fn breaker(&self, anchors: Vec<Arc<Anchor>>) -> Breaker {
        let open = move || anchors.iter().map(|anchor| Control::open(anchor.device)).collect();
        let controls: Result<Vec<Control>> = blocking(open).await;
        Box::new(move || {
            let abort = |controls: Vec<Control>| controls.iter().try_for_each(Control::abort);
            tokio::task::spawn_blocking(move || {
                controls.and_then(abort).or_debug("abort a connection")
            });
        })
    }

    async fn set_flushing(&self, is_flushing: bool) -> Result<()> {
        self.in_folder(move |folder| set_mark(&folder.flush_mark(), is_flushing)).await
    }

    async fn bind(&self, anchor: Arc<Anchor>, publication: &Publication) -> Result<()> {
        if self.spec.unprivileged().is_some() {
            return Ok(());
        }
        let is_open = self.spec.sub_dir.is_none() || anchor.sub_dir.get().is_some();
        ensure!(is_open, "the volume's folder is not open yet");
        let publication = publication.clone();
        blocking(move || anchor.bind(&publication)).await?;
        *self.own.last_bind.lock() = Instant::now();
        Ok(())
    }

    async fn is_bound(&self, target: &Path) -> Result<bool> {
        let (target, point) = (target.to_owned(), self.spec.mount_point.clone());
        self.in_folder(move |folder| match point.filter(|it| it.path == target) {
            Some(point) => Ok(point.device(folder)?.is_some()),
            None => mount::is_mount_point(&target),
        })
        .await
    }

    async fn unbind(&self, target: &Path) -> Result<()> {
        let (target, point) = (target.to_owned(), self.spec.mount_point.clone());
        self.in_folder(move |folder| match point {
            Some(point) => point.unmount(folder),
            None => remove_target(&target),
        })
        .await
    }

    async fn remount(&self) -> Result<Remounted> {
        let remounted = self.sweep().await?;
        // Calls to what is left are about to fail, and what lies in a sibling's dead mount is
        // rebuilt with that one, perhaps much later. Notes of the old mounts are outdated.
        let mut members = self.siblings.of(&self.own);
        members.retain(|it| it.is_unhealed() || !it.notes.is_empty());
        if !remounted.left.is_empty() || !self.own.notes.is_empty() {
            members.push(Arc::clone(&self.own));
        }
        if !remounted.must_wait {
            self.note_nested(members).await.or_warn("note the mounts within a volume");
        }
        Ok(remounted)
    }

    async fn holders(&self, anchors: Vec<Arc<Anchor>>, users: Vec<Process>) -> Result<Vec<String>> {
        blocking(move || Ok(holders::of(anchors.iter().map(|anchor| anchor.device), users))).await
    }

    async fn remember_nested(&self) -> Result<()> {
        let mut members = self.siblings.of(&self.own);
        members.retain(|sibling| sibling.is_unhealed());
        members.push(Arc::clone(&self.own));
        self.note_nested(members).await
    }

    fn has_unhealed_sibling(&self) -> bool {
        self.siblings.of(&self.own).iter().any(|sibling| sibling.is_unhealed())
    }

    async fn drain(&self, id: ConnectionId, device: Arc<OwnedFd>, release: impl Work<()>) {
        let on_late_call = || self.sweep_for_stragglers(id);
        drain::dead_connection(device, self.settings.can_resend, release, on_late_call).await;
    }

    async fn remove_anchor(&self, anchor: Arc<Anchor>) -> Result<()> {
        blocking(move || anchor.remove()).await
    }

    async fn unmount(&self) -> Result<()> {
        let has_bind = self.spec.mode == Mode::Fuse && !self.spec.is_relayed();
        self.in_folder(move |folder| {
            if has_bind {
                // In use, it would keep the connection, whose end tells the utility to finish.
                own_mount::remove(&folder.utility_mount_point())?;
            }
            folder.unmount()
        })
        .await
    }

    async fn is_unmounted(&self) -> Result<bool> {
        self.in_folder(|folder| Ok(!folder.anchors().try_exists()?)).await
    }

    async fn remove(&self) -> Result<()> {
        self.in_folder(Folder::remove).await
    }
}

fn set_mark(mark: &Path, is_set: bool) -> Result<()> {
    if is_set { Ok(std::fs::write(mark, "")?) } else { remove::tree(mark) }
}
