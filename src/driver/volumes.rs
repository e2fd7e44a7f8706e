//! The driver's volumes, by their id: opening new ones, and taking over those of an earlier driver.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::members::Members;
use super::open_volume::OpenVolume;
use super::pod::Place;
use super::record::{self, CURE, Definition, Nature, Record};
use super::request::{Circumstances, PublishRequest};
use super::updates::{TurnsByMounter, Updater};
use super::{Backend, Event, KubeletPaths, deletion, image_trial, paths, pod};
use crate::linux::mount;
use crate::log::OrLog;
use crate::manifest::mounter::attributes::Attributes;
use crate::manifest::mounter::{Mode, Mounter};
use crate::mounter::{Core, Credentials, EventKind, Folder, Health, Origin};
use crate::report;

/// Where the driver has the store during a deletion, within the volume's folder.
const OWN_TARGET: &str = "store";

pub struct Volumes {
    pub backend: Arc<dyn Backend>,
    pub paths: KubeletPaths,
    pub core: Core,
    by_id: Arc<Mutex<HashMap<String, Entry>>>,
    turns: TurnsByMounter,
}

#[derive(Clone)]
pub enum Entry {
    Open(Arc<OpenVolume>),
    SetAside(SetAside),
}

/// A volume whose record cannot be read. It is left exactly as it is, mounted and with its utility,
/// until it is unpublished.
#[derive(Clone)]
pub struct SetAside {
    pub folder: Folder,
    pub reason: String,
}

/// A volume, as the metrics count it.
pub struct VolumeState {
    pub mounter: String,
    pub is_served: bool,
}

impl Volumes {
    /// Takes over what an earlier driver left. A fault in one folder harms no other.
    pub fn adopt(backend: Arc<dyn Backend>, paths: KubeletPaths, core: Core) -> Result<Self> {
        let volumes =
            Self { backend, paths, core, by_id: Arc::default(), turns: Default::default() };
        let folders = volumes.paths.all_folders()?;
        tokio::spawn(image_trial::delete_leftovers(Arc::clone(&volumes.backend)));
        for folder in folders {
            if let Err(error) = volumes.adopt_one(&folder) {
                volumes.set_aside(folder, &error);
            }
        }
        Ok(volumes)
    }

    fn adopt_one(&self, folder: &Folder) -> Result<()> {
        let read = || {
            let missing = || format!("{} is missing; {CURE}", folder.record().display());
            let record = Record::read(folder)?.with_context(missing)?;
            anyhow::Ok((record.publications(folder)?, record))
        };
        match read() {
            Ok((requests, record)) => {
                let credentials = folder.credentials();
                let mut members = members_of(&record, credentials.unwrap_or_default());
                for request in requests {
                    let target = match record.is_for_deletion {
                        true => Ok(folder.path().join(OWN_TARGET)),
                        false => self.paths.locate(&request.target),
                    };
                    members.add(target.map_err(|status| anyhow!("{}", status.message()))?, request);
                }
                let open = self.open(folder.id(), record, members, Origin::Existing);
                if open.record.is_for_deletion {
                    tokio::spawn(async move { deletion::unmount(&open).await });
                }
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
        let id = id.to_owned();
        let (backend, by_id) = (Arc::clone(&self.backend), Arc::clone(&self.by_id));
        tokio::spawn(async move {
            // The volume may have been published anew meanwhile, with a pod of its own.
            let pod = pod::find(&*backend, &id).await.filter(|_| !by_id.lock().contains_key(&id));
            if let Some(name) = pod.and_then(|pod| pod.metadata.name.clone()) {
                backend.delete_pod(&name).await.or_warn("delete a mounter pod that has no volume");
            }
        });
    }

    fn set_aside(&self, folder: Folder, error: &anyhow::Error) {
        let reason = format!("a Mounter's volume is set aside, and will not be healed: {error:#}");
        let (backend, id) = (Arc::clone(&self.backend), folder.id().to_owned());
        let entry = Entry::SetAside(SetAside { folder, reason: reason.clone() });
        self.by_id.lock().insert(id.clone(), entry);
        report::warning(&reason);
        // The record named the consumer, and so does the mounter pod.
        tokio::spawn(async move {
            if let Some(pod) = pod::find(&*backend, &id).await {
                let (mounter, consumer) = pod::purpose(&pod);
                let kind = EventKind::HealingFailed;
                backend.record(Event { kind, consumer: &consumer, mounter, message: reason });
            }
        });
    }

    /// Returns the volume of a target, which the kubelet calls `named`.
    pub fn at(&self, named: &str, target: &Path) -> Option<Entry> {
        let has_it = |entry: &&Entry| match entry {
            Entry::Open(open) => open.members.lock().request(target).is_some() && !open.is_gone(),
            Entry::SetAside(SetAside { folder, .. }) => {
                folder.id() == paths::volume_id(named)
                    || record::publication_file(folder, named).exists()
            }
        };
        self.by_id.lock().values().find(has_it).cloned()
    }

    pub fn contains(&self, id: &str) -> bool {
        self.by_id.lock().contains_key(id)
    }

    pub fn states(&self) -> Vec<VolumeState> {
        let state = |entry: &Entry| match entry {
            Entry::Open(open) => VolumeState {
                mounter: open.record.request.attributes.mounter.clone(),
                is_served: open.volume.health() == Health::Serving,
            },
            Entry::SetAside(_) => VolumeState { mounter: String::new(), is_served: false },
        };
        self.by_id.lock().values().map(state).collect()
    }

    /// Looks up the Mounter that a request names.
    pub async fn mounter(
        &self,
        request: &PublishRequest,
        deadline: Instant,
    ) -> Result<Arc<Mounter>, Status> {
        if !mount::has_recursive_read_only() {
            return Err(Status::failed_precondition("Mounters need Linux 5.12 or later"));
        }
        let name = &request.attributes.mounter;
        match timeout_at(deadline, self.backend.mounter(name)).await {
            Ok(Ok(Some(mounter))) => Ok(mounter),
            Ok(Ok(None)) => Err(Status::not_found(format!(
                "Mounter \"{name}\" not found; create it, or correct the name"
            ))),
            Ok(Err(error)) => {
                Err(Status::internal(format!("cannot get Mounter {name}: {error:#}")))
            }
            Err(_) => Err(Status::deadline_exceeded("the Mounter cannot be looked up")),
        }
    }

    /// Checks a request against its Mounter, and gives it a volume: one that it can share, or a new
    /// one. If the one to share is ending, the request is not added, and has to wait for that.
    pub fn admit(
        &self,
        mounter: &Mounter,
        request: &PublishRequest,
        given: &Circumstances,
        target: PathBuf,
    ) -> Result<Arc<OpenVolume>, Status> {
        let record = Record::new(&mounter.spec, request, given);
        // A shared volume outlives its first target, which may then be published again.
        let id = if record.sharing.is_some() {
            paths::new_id()
        } else {
            paths::volume_id(&request.target)
        };
        let (record, credentials) = self.complete(&id, record, mounter, given)?;
        let shared = self.by_id.lock().values().find_map(|entry| match entry {
            Entry::Open(open) if !open.is_gone() => {
                let fits =
                    open.record.can_share(&record) && open.members.lock().admit(&given.secrets);
                fits.then(|| open.clone())
            }
            _ => None,
        });
        let Some(open) = shared else { return Ok(self.create(&id, record, credentials, target)) };
        if !open.is_ending() {
            open.members.lock().add(target, request.clone());
        }
        Ok(open)
    }

    /// Starts to mount the whole store of a provisioned volume, where no pod sees it.
    pub fn open_for_deletion(
        &self,
        mounter: &Mounter,
        request: &PublishRequest,
        given: &Circumstances,
    ) -> Result<Arc<OpenVolume>, Status> {
        let id = paths::volume_id(&request.attributes.id());
        let is_there = |it: &Entry| !matches!(it, Entry::Open(it) if it.is_gone());
        if self.by_id.lock().get(&id).is_some_and(is_there) {
            return Err(Status::aborted("an earlier attempt is still being unmounted"));
        }
        let request = PublishRequest { read_only: false, ..request.clone() };
        let record = Record {
            sharing: None,
            is_for_deletion: true,
            ..Record::new(&mounter.spec, &request, given)
        };
        let (record, credentials) = self.complete(&id, record, mounter, given)?;
        Ok(self.create(&id, record, credentials, self.paths.folder(&id).path().join(OWN_TARGET)))
    }

    /// Gives a new record its definition, and finds its credentials.
    fn complete(
        &self,
        id: &str,
        mut record: Record,
        mounter: &Mounter,
        given: &Circumstances,
    ) -> Result<(Record, Credentials), Status> {
        let folder = self.paths.named_folder(id);
        record.definition =
            record.define(mounter, &Place::new(&folder, self.core.settings.heal_wait))?;
        let credentials = given.credentials(&record.nature);
        match &record.nature.audience {
            Some(audience) if credentials.token.is_none() && self.backend.has_tokens() => {
                Err(Status::failed_precondition(format!(
                    "the kubelet has sent no token for the audience {audience}; mountlet's \
                     controller adds that to the CSIDriver's tokenRequests, so see that it runs"
                )))
            }
            _ => Ok((record, credentials)),
        }
    }

    fn create(
        &self,
        id: &str,
        record: Record,
        credentials: Credentials,
        target: PathBuf,
    ) -> Arc<OpenVolume> {
        let mut members = members_of(&record, credentials.clone());
        members.add(target, record.request.clone());
        self.open(id, record, members, Origin::New(credentials))
    }

    /// Opens a volume that was set aside, well enough to flush and remove it.
    pub async fn open_for_removal(
        &self,
        id: &str,
        named: &str,
        target: PathBuf,
    ) -> Arc<OpenVolume> {
        let pod = pod::find(&*self.backend, id).await;
        // A retry may have overtaken this call meanwhile.
        if let Some(Entry::Open(open)) = self.at(named, &target) {
            return open;
        }
        let pod = pod.map(Arc::unwrap_or_clone).unwrap_or_default();
        let (mounter, consumer) = pod::purpose(&pod);
        let attributes = Attributes { mounter: mounter.to_owned(), ..Default::default() };
        let request =
            PublishRequest { target: named.to_owned(), consumer, attributes, ..Default::default() };
        // In this mode the core takes any running utility for one that may have to flush.
        let nature = Nature { mode: Mode::Privileged, ..Default::default() };
        let definition = Definition {
            pre_unmount_seconds: pod::pre_unmount_seconds(&pod),
            pod,
            ..Default::default()
        };
        let record = Record { request: request.clone(), nature, definition, ..Default::default() };
        let mut members = members_of(&record, Credentials::default());
        members.add(target, request);
        self.open(id, record, members, Origin::Existing)
    }

    fn open(&self, id: &str, record: Record, members: Members, origin: Origin) -> Arc<OpenVolume> {
        let turns = self.turns.of(&record.request.attributes.mounter);
        let host = (&self.backend, &self.core);
        let open = Arc::new(OpenVolume::open(host, self.paths.folder(id), record, members, origin));
        self.by_id.lock().insert(id.to_owned(), Entry::Open(Arc::clone(&open)));
        let updater = Updater {
            backend: Arc::clone(&self.backend),
            open: Arc::clone(&open),
            turns,
            folder: self.paths.named_folder(id),
            heal_wait: self.core.settings.heal_wait,
        };
        let (by_id, own, id) = (Arc::clone(&self.by_id), Arc::clone(&open), id.to_owned());
        tokio::spawn(async move {
            let follow = async {
                tokio::join!(own.launcher.follow_health(own.volume.watch_health()), updater.run());
            };
            tokio::select! {
                () = own.volume.gone() => {}
                () = follow => {}
            }
            let mut by_id = by_id.lock();
            if matches!(by_id.get(&id), Some(Entry::Open(open)) if Arc::ptr_eq(open, &own)) {
                by_id.remove(&id);
            }
        });
        open
    }
}

fn members_of(record: &Record, credentials: Credentials) -> Members {
    Members::new(
        credentials,
        record.sharing.as_ref().is_some_and(|it| it.persistent_volume.is_none()),
    )
}
