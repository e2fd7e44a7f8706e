//! A mount's volume in the core, with whatever runs its supervisors.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::board::Board;
use super::image::Image;
use super::place::{Lock, Place, Record};
use super::plan::Server;
use super::program::ProcessLauncher;
use super::unmount_order;
use crate::driver::MounterPods;
use crate::log::OrLog;
use crate::mounter::{
    Core, Credentials, Error, EventKind, Health, Launcher, Origin, Publication, Restart, Settings,
    Volume, VolumeConfig,
};
use crate::node::MountNode;
use crate::report;
use crate::state::Root;

/// The deadline of a request that has none.
pub const LONG: Duration = Duration::from_hours(24 * 365);
/// How long a restart keeps the next from beginning. It may never end with the config that it has.
const RESTART_TIME: Duration = Duration::from_secs(15);
/// How long a restart waits for a healing that is under way.
const HEALING_TIME: Duration = Duration::from_secs(2);

/// How a mount has ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Stored,
    /// Has what the user has been told.
    WritesMayBeLost(String),
}

pub struct OpenVolume {
    pub place: Place,
    pub record: Record,
    pub board: Arc<Board>,
    pub volume: Volume,
    is_adopted: bool,
    supervisors: Supervisors,
}

enum Supervisors {
    Processes(Arc<ProcessLauncher>),
    Pods { node: MountNode, pods: Box<MounterPods>, image: Mutex<Option<Box<Image>>> },
}

impl OpenVolume {
    /// Starts to mount, in a place that is empty. A failure leaves nothing but the place.
    pub async fn create(
        place: &Place,
        lock: &Lock,
        record: Record,
        server: Server,
        is_from_fstab: bool,
    ) -> Result<Self> {
        if is_from_fstab {
            unmount_order::set(place, &record).or_warn("order the unmounts of a shutdown");
        }
        let open = async {
            place.begin(lock, &record)?;
            Self::open(place, record.clone(), Some(server), false).await
        };
        let opened = open.await;
        if opened.is_err() {
            unmount_order::unset(place, &record).or_warn("remove the order of the unmounts");
        }
        opened
    }

    /// Takes over what an earlier command has left. Without a `server`, it can only be removed.
    pub async fn adopt(place: &Place, record: Record, server: Option<Server>) -> Result<Self> {
        Self::open(place, record, server, true).await
    }

    async fn open(
        place: &Place,
        record: Record,
        server: Option<Server>,
        is_adopted: bool,
    ) -> Result<Self> {
        let core = Core::new(Settings::from_environment(false)?);
        let board = Board::new(place.clone(), record.mount_point.path.clone());
        let (program, image) = match server {
            Some(Server::Program(program)) => (Some(program), None),
            Some(Server::Image(image)) => (None, Some(image)),
            None => (None, None),
        };
        board.hide(image.iter().flat_map(|image| image.secret_values()));
        let credentials = image.as_ref().map(|it| it.credentials.clone());
        let heal_wait = core.settings.heal_wait;
        let supervisors = match &record.root {
            Some(root) => {
                let node = MountNode::open(&Root::open(root)?, place.id()).await?;
                let pods = open_pods(&node, place, image.as_deref(), is_adopted, heal_wait);
                if pods.is_err() && !is_adopted {
                    node.remove().await.or_warn("remove the Mounter's node");
                }
                Supervisors::Pods { pods: Box::new(pods?), node, image: Mutex::new(image) }
            }
            None => Supervisors::Processes(Arc::new(ProcessLauncher::new(
                place.clone(),
                program,
                record.has_drain,
                heal_wait,
            )?)),
        };
        let hearer = Arc::clone(&board);
        let config = VolumeConfig {
            spec: record.spec(),
            origin: match is_adopted {
                true => Origin::Existing,
                false => Origin::New(credentials.clone().unwrap_or_default()),
            },
            publications: vec![publication(&record)],
            launcher: supervisors.launcher(),
            observer: Box::new(move |_, kind, message| hearer.hear(kind, message)),
            // Its users are not mountlet's to kill.
            killed: Box::new(|_| std::future::pending().boxed()),
        };
        let volume = core.open(place.folder(), config);
        credentials.into_iter().for_each(|it| volume.set_credentials(it));
        tokio::spawn(Arc::clone(&board).follow(volume.watch_health()));
        Ok(Self { place: place.clone(), record, board, volume, is_adopted, supervisors })
    }

    /// Waits until the mount answers. One that was there before is not given up, as it has users.
    pub async fn ready(&self, start_timeout: Duration) -> Result<()> {
        let deadline = Instant::now() + if self.is_adopted { LONG } else { start_timeout };
        let (name, limit) = (&self.record.name, humantime::format_duration(start_timeout));
        match self.volume.publish(publication(&self.record), deadline).await {
            Ok(()) => Ok(()),
            Err(Error::Pending(reason)) => {
                bail!("{name} has not mounted within the --start-timeout of {limit}: {reason}")
            }
            Err(Error::Failed(cause) | Error::Uncertain(cause)) => bail!("cannot mount: {cause}"),
            Err(Error::Unmounted) => bail!("the folder has been unmounted meanwhile"),
        }
    }

    /// Shows the utility's output for as long as it is awaited.
    pub async fn echo_output(&self) -> Infallible {
        let board = Arc::clone(&self.board);
        let echo = move |line: &[u8]| board.echo(line);
        match &self.supervisors {
            Supervisors::Processes(launcher) => {
                launcher.follow_output(echo).await.or_warn("show the utility's output");
            }
            Supervisors::Pods { node, .. } => node.follow_output(echo, self.is_adopted).await,
        }
        std::future::pending().await
    }

    /// Drains the utility and starts it anew. A Mounter's files are read again first.
    pub async fn restart(&self) -> Result<()> {
        if let Supervisors::Pods { node, pods, image } = &self.supervisors {
            let last = image.lock().clone();
            if let Some(next) = last.map(|it| it.read_again()).transpose()? {
                if let Some(root) = &self.record.root {
                    next.fetch(&Root::open(root)?).await?;
                }
                self.board.hide(next.secret_values());
                pods.offer(&next.mounter)?;
                node.apply(&next.objects)?;
                self.volume.set_credentials(Credentials::clone(&next.credentials));
                *image.lock() = Some(Box::new(next));
            }
        }
        // It would kill a utility that is about to serve.
        let mut health = self.volume.watch_health();
        let healed = health.wait_for(|it| !matches!(it, Health::Healing(_)));
        timeout(HEALING_TIME, healed).await.map(drop).or_debug("see a healing end");
        match self.volume.restart(Restart::Supervisor, Instant::now() + RESTART_TIME).await {
            Err(Error::Failed(cause)) => bail!("{cause}"),
            // Its events tell how it goes on.
            _ => Ok(()),
        }
    }

    /// Acts on an event. Returns whether it calls for a restart.
    pub fn take_event(&self, kind: EventKind) -> bool {
        match (&self.supervisors, kind) {
            (Supervisors::Processes(launcher), EventKind::HealingFailed) => {
                return !launcher.has_shim();
            }
            (Supervisors::Pods { pods, .. }, EventKind::RolledBack) => pods.withdraw_offer(),
            _ => {}
        }
        false
    }

    /// Cuts a flush short. The removal goes on, and says what may be lost.
    pub async fn give_up(&self) -> Infallible {
        report::notice("interrupted again: stopping the utility");
        match &self.supervisors {
            Supervisors::Processes(launcher) => launcher.kill(),
            Supervisors::Pods { node, .. } => node.kill_pods().or_warn("kill the mounter pod"),
        }
        std::future::pending().await
    }

    /// Flushes and unmounts, whoever uses the mount, and removes all but the place.
    pub async fn remove(&self) -> Result<Outcome> {
        self.board.begin_stop();
        // A step that fails is repeated until it works, and the board says what it waits for.
        let _ = self.volume.unpublish(&self.record.mount_point.path, Instant::now() + LONG).await;
        self.volume.gone().await;
        if let Supervisors::Pods { node, .. } = &self.supervisors {
            node.remove().await?;
        }
        unmount_order::unset(&self.place, &self.record).or_warn("remove the order of the unmounts");
        let losses = self.board.losses();
        Ok(if losses.is_empty() {
            Outcome::Stored
        } else {
            Outcome::WritesMayBeLost(losses.join("\n"))
        })
    }
}

impl Supervisors {
    fn launcher(&self) -> Arc<dyn Launcher> {
        match self {
            Self::Processes(launcher) => launcher.clone(),
            Self::Pods { pods, .. } => pods.launcher(),
        }
    }
}

fn open_pods(
    node: &MountNode,
    place: &Place,
    image: Option<&Image>,
    is_adopted: bool,
    heal_wait: Duration,
) -> Result<MounterPods> {
    let (backend, folder) = (node.backend(), place.folder());
    let Some(image) = image else { return MounterPods::adopt(backend, folder, heal_wait) };
    node.apply(&image.objects)?;
    if !is_adopted {
        return MounterPods::new(
            backend,
            folder,
            &image.mounter,
            image.parameters().clone(),
            heal_wait,
        );
    }
    let pods = MounterPods::adopt(backend, folder, heal_wait)?;
    pods.offer(&image.mounter)?;
    Ok(pods)
}

fn publication(record: &Record) -> Publication {
    let (target, restrictions) = (record.mount_point.path.clone(), record.spec().restrictions);
    Publication { target, consumer: String::new(), restrictions }
}
