//! The driver's volumes, by their id: opening new ones, and taking over those of an earlier driver.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::launcher::PodLauncher;
use super::record::{CURE, Record};
use super::request::PublishRequest;
use super::{Backend, Consumer, Event, KubeletPaths, paths, pod};
use crate::log::OrLog;
use crate::manifest::mounter::Mode;
use crate::mounter::{
    Core, EventKind, Folder, Health, Kill, Origin, Publication, Volume, VolumeConfig,
};
use crate::report;

pub struct Volumes {
    pub backend: Arc<dyn Backend>,
    pub paths: KubeletPaths,
    pub core: Core,
    by_id: Arc<Mutex<HashMap<String, Entry>>>,
}

#[derive(Clone)]
pub enum Entry {
    Open(Arc<OpenVolume>),
    /// Its record cannot be read, for this reason. It is left exactly as it is, mounted and with
    /// its utility, until it is unpublished.
    SetAside(String),
}

/// A volume that has a task.
pub struct OpenVolume {
    pub request: PublishRequest,
    pub publication: Publication,
    pub volume: Volume,
    /// Allows one `statvfs` at a time. On a hung utility, each one is a process that cannot be killed.
    pub statvfs_permit: Arc<Semaphore>,
}

/// A volume, as the metrics count it.
pub struct VolumeState {
    pub mounter: String,
    pub is_served: bool,
}

impl Volumes {
    /// Takes over what an earlier driver left. A fault in one folder harms no other.
    pub fn adopt(backend: Arc<dyn Backend>, paths: KubeletPaths, core: Core) -> Result<Self> {
        let volumes = Self { backend, paths, core, by_id: Arc::default() };
        for folder in volumes.paths.all_folders()? {
            if let Err(error) = volumes.adopt_one(&folder) {
                volumes.set_aside(folder.id(), &error);
            }
        }
        Ok(volumes)
    }

    fn adopt_one(&self, folder: &Folder) -> Result<()> {
        let record = Record::read(folder).and_then(|record| {
            record.with_context(|| format!("{} is missing; {CURE}", folder.record().display()))
        });
        match record {
            Ok(record) => {
                let target = self.paths.locate(&record.request.target);
                let target = target.map_err(|status| anyhow::anyhow!("{}", status.message()))?;
                self.open(record, target, Origin::Existing);
                Ok(())
            }
            Err(error) if folder.is_mounted()? => Err(error),
            // It was cut short at its very start or end, or by a loss of power.
            Err(error) => {
                tracing::debug!("removing the unmounted volume {}: {error:#}", folder.id());
                self.delete_pod_of(folder.id());
                folder.remove()
            }
        }
    }

    /// Deletes the mounter pod of a volume that has gone without a record of that pod's name.
    fn delete_pod_of(&self, id: &str) {
        let (backend, by_id) = (Arc::clone(&self.backend), Arc::clone(&self.by_id));
        let id = id.to_owned();
        tokio::spawn(async move {
            // The volume may have been published anew meanwhile, with a pod of its own.
            let pod = pod::find(&*backend, &id).await.filter(|_| !by_id.lock().contains_key(&id));
            if let Some(name) = pod.and_then(|pod| pod.metadata.name.clone()) {
                backend.delete_pod(&name).await.or_warn("delete a mounter pod that has no volume");
            }
        });
    }

    fn set_aside(&self, id: &str, error: &anyhow::Error) {
        let reason = format!("a Mounter's volume is set aside, and will not be healed: {error:#}");
        self.by_id.lock().insert(id.to_owned(), Entry::SetAside(reason.clone()));
        report::warning(&reason);
        // The record named the consumer, and so does the mounter pod.
        let (backend, id) = (Arc::clone(&self.backend), id.to_owned());
        tokio::spawn(async move {
            if let Some(pod) = pod::find(&*backend, &id).await {
                let (mounter, consumer) = pod::purpose(&pod);
                let kind = EventKind::HealingFailed;
                backend.record(Event { kind, consumer: &consumer, mounter, message: reason });
            }
        });
    }

    /// Returns the volume whose target the kubelet names so.
    pub fn at(&self, target: &str) -> Option<Entry> {
        let is_gone = |entry: &Entry| match entry {
            Entry::Open(open) => matches!(open.volume.health(), Health::Gone(_)),
            Entry::SetAside(_) => false,
        };
        self.by_id.lock().get(&paths::volume_id(target)).filter(|it| !is_gone(it)).cloned()
    }

    pub fn contains(&self, id: &str) -> bool {
        self.by_id.lock().contains_key(id)
    }

    pub fn states(&self) -> Vec<VolumeState> {
        let state = |entry: &Entry| match entry {
            Entry::Open(open) => VolumeState {
                mounter: open.request.mounter.clone(),
                is_served: open.volume.health() == Health::Serving,
            },
            Entry::SetAside(_) => VolumeState { mounter: String::new(), is_served: false },
        };
        self.by_id.lock().values().map(state).collect()
    }

    /// Starts to mount a new volume at `target`, which is where this process finds it.
    pub fn create(
        &self,
        record: Record,
        target: PathBuf,
        secrets: BTreeMap<String, String>,
    ) -> Arc<OpenVolume> {
        self.open(record, target, Origin::New { secrets })
    }

    /// Opens a volume that was set aside, well enough to flush and remove it.
    pub async fn open_for_removal(&self, named: &str, target: PathBuf) -> Arc<OpenVolume> {
        let pod = pod::find(&*self.backend, &paths::volume_id(named)).await;
        // A retry may have overtaken this call meanwhile.
        if let Some(Entry::Open(open)) = self.at(named) {
            return open;
        }
        let pod = pod.map(Arc::unwrap_or_clone).unwrap_or_default();
        let (mounter, consumer) = pod::purpose(&pod);
        let (mounter, named) = (mounter.to_owned(), named.to_owned());
        let request = PublishRequest { target: named, consumer, mounter, ..Default::default() };
        // In this mode the core takes any running utility for one that may have to flush.
        let (mode, pre_unmount_seconds) = (Mode::Privileged, pod::pre_unmount_seconds(&pod));
        let record = Record { request, mode, pre_unmount_seconds, pod, ..Default::default() };
        self.open(record, target, Origin::Existing)
    }

    fn open(&self, record: Record, target: PathBuf, origin: Origin) -> Arc<OpenVolume> {
        let (request, spec) = (record.request.clone(), record.spec());
        let id = paths::volume_id(&request.target);
        let folder = self.paths.folder(&id);
        let (consumer, restrictions) = (request.consumer.uid.clone(), request.restrictions());
        let publication = Publication { target, consumer, restrictions };
        let launcher =
            Arc::new(PodLauncher::new(Arc::clone(&self.backend), folder.clone(), record));
        let config = VolumeConfig {
            spec,
            origin,
            publications: vec![publication.clone()],
            launcher: launcher.clone(),
            observer: Box::new(self.observer(request.clone())),
            killed: Box::new(self.killed(request.consumer.clone())),
        };
        let volume = self.core.open(folder, config);
        let statvfs_permit = Arc::new(Semaphore::new(1));
        let open = Arc::new(OpenVolume { request, publication, volume, statvfs_permit });
        self.by_id.lock().insert(id.clone(), Entry::Open(Arc::clone(&open)));

        let (by_id, own) = (Arc::clone(&self.by_id), Arc::clone(&open));
        tokio::spawn(async move {
            tokio::select! {
                () = own.volume.gone() => {}
                () = launcher.follow_health(own.volume.watch_health()) => own.volume.gone().await,
            }
            let mut by_id = by_id.lock();
            if matches!(by_id.get(&id), Some(Entry::Open(open)) if Arc::ptr_eq(open, &own)) {
                by_id.remove(&id);
            }
        });
        open
    }

    fn killed(&self, consumer: Consumer) -> impl Fn() -> BoxFuture<'static, Kill> + use<> {
        let backend = Arc::clone(&self.backend);
        move || {
            let (backend, consumer) = (Arc::clone(&backend), consumer.clone());
            async move { backend.killed(&consumer).await }.boxed()
        }
    }

    fn observer(&self, request: PublishRequest) -> impl Fn(&Publication, EventKind, &str) + use<> {
        let backend = Arc::clone(&self.backend);
        move |publication, kind, message| {
            // The target is `.../NAME/mount`.
            let name = publication.target.iter().nth_back(1).unwrap_or_default().display();
            let PublishRequest { consumer, mounter, .. } = &request;
            let message = format!("volume {name}: {message}");
            backend.record(Event { kind, consumer, mounter, message });
        }
    }
}
