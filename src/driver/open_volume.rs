//! A volume that has a task in the core, with its consumers.

use std::path::Path;
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::Instant;

use super::launcher::PodLauncher;
use super::members::Members;
use super::record::Record;
use super::{Backend, Event};
use crate::mounter::{
    Core, Credentials, Error, EventKind, Folder, Health, Origin, Publication, Volume, VolumeConfig,
};

pub struct OpenVolume {
    /// As it was when the volume was opened. The launcher has its later definitions.
    pub record: Record,
    pub members: Arc<Mutex<Members>>,
    pub volume: Volume,
    pub launcher: Arc<PodLauncher>,
    pub secret_changed: Notify,
    /// What the user has last been told of writes that may be lost.
    pub failed_flush: Arc<Mutex<Option<String>>>,
    /// Allows one `statvfs` at a time. On a hung utility, each one is a process that cannot be killed.
    pub statvfs_permit: Arc<Semaphore>,
}

impl OpenVolume {
    pub fn open(
        (backend, core): (&Arc<dyn Backend>, &Core),
        folder: Folder,
        record: Record,
        members: Members,
        origin: Origin,
    ) -> Self {
        let (publications, members) = (members.publications(), Arc::new(Mutex::new(members)));
        let launcher = Arc::new(PodLauncher::new(
            backend.clone(),
            folder.clone(),
            record.clone(),
            members.clone(),
        ));
        let failed_flush = Arc::<Mutex<Option<String>>>::default();
        let observer = {
            let (backend, members, failed_flush) =
                (backend.clone(), members.clone(), failed_flush.clone());
            move |publication: &Publication, kind, message: &str| {
                if kind == EventKind::FlushCutShort {
                    *failed_flush.lock() = Some(message.to_owned());
                }
                let request = members.lock().request(&publication.target).cloned();
                request
                    .iter()
                    .for_each(|request| backend.record(Event::of(request, kind, message)));
            }
        };
        let killed = {
            let (backend, members) = (backend.clone(), members.clone());
            move |publication: &Publication| {
                let consumer =
                    members.lock().request(&publication.target).map(|it| it.consumer.clone());
                let backend = backend.clone();
                async move {
                    match consumer.filter(|it| it.is_pod()) {
                        Some(consumer) => backend.killed(&consumer).await,
                        None => std::future::pending().await,
                    }
                }
                .boxed()
            }
        };
        let config = VolumeConfig {
            spec: record.spec(),
            origin,
            publications,
            launcher: launcher.clone(),
            observer: Box::new(observer),
            killed: Box::new(killed),
        };
        Self {
            volume: core.open(folder, config),
            record,
            members,
            launcher,
            secret_changed: Notify::new(),
            failed_flush,
            statvfs_permit: Arc::new(Semaphore::new(1)),
        }
    }

    pub fn is_ending(&self) -> bool {
        matches!(self.volume.health(), Health::Stopping(_) | Health::Gone(_))
    }

    pub fn is_gone(&self) -> bool {
        matches!(self.volume.health(), Health::Gone(_))
    }

    /// Takes the credentials of a consumer's latest request.
    pub fn refresh(&self, target: &Path, credentials: Credentials) {
        self.change_members(|members| members.refresh(target, credentials));
    }

    pub async fn unpublish(&self, target: &Path, deadline: Instant) -> Result<(), Error> {
        self.change_members(|members| members.retire_token(target));
        self.volume.unpublish(target, deadline).await?;
        self.members.lock().remove(target);
        Ok(())
    }

    fn change_members(&self, change: impl FnOnce(&mut Members)) {
        let mut members = self.members.lock();
        let before = members.credentials().clone();
        change(&mut members);
        if *members.credentials() != before {
            self.volume.set_credentials(members.credentials().clone());
        }
        if members.credentials().secrets != before.secrets {
            // A first mount may be waiting in vain with the old one.
            self.volume.abandon();
            self.secret_changed.notify_one();
        }
    }
}
