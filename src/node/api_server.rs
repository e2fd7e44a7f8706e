//! What Kubernetes's API server does with objects: apply and delete them, and keep their events.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Service};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::events::Events;
use super::object::{granted_size, has_driver, is_bound, is_headless};
use crate::manifest::{self, Key, Kind, Object, Resource, STORAGE};
use crate::store::{self, Store};
use crate::volume::requested_size;

pub const WORKLOADS: [Kind; 4] = [Kind::DaemonSet, Kind::Deployment, Kind::StatefulSet, Kind::Job];

/// The deletion of a volume or a snapshot may need these, so they go only after it. Until then they
/// can be corrected.
pub const KEPT_FOR_CLAIMS: [Kind; 3] = [Kind::Mounter, Kind::Secret, Kind::Service];

/// The grace period, in seconds, of a deletion that waits for nothing.
pub const NO_GRACE: i64 = 0;

pub struct ApiServer {
    pub store: Arc<Store>,
    pub events: Events,
    /// Tells that the user has applied something that a pod or a volume may depend on.
    pub corrected: watch::Sender<()>,
    is_closing: AtomicBool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Applied {
    Created,
    Configured,
    Unchanged,
}

impl ApiServer {
    pub fn new(store: Arc<Store>) -> Self {
        let (events, corrected, is_closing) = Default::default();
        Self { store, events, corrected, is_closing }
    }

    /// Notes that the node is being taken down, so that no pod is made or replaced.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing.load(Ordering::Relaxed)
    }

    /// Answers as [`Self::apply`] would, and changes nothing.
    pub fn check_apply(&self, object: &Object) -> Result<Applied> {
        let key = object.key();
        self.store.ensure_writable(&key)?;
        self.ensure_address_is_free(object)?;
        let Some(present) = self.store.object(&key) else { return Ok(Applied::Created) };
        let is_deleted = present.metadata().deletion_timestamp.is_some();
        if is_deleted && !KEPT_FOR_CLAIMS.contains(&key.kind) {
            bail!("{key} is being deleted; apply it again when it is gone");
        }
        let last = self.store.applied(&key);
        let mut base = last.clone().unwrap_or_else(|| present.clone());
        withdraw_request(&mut base, &present);
        manifest::check_update(&base, object)?;
        let is_same = last.as_ref() == Some(object) && !is_deleted;
        Ok(if is_same { Applied::Unchanged } else { Applied::Configured })
    }

    fn ensure_address_is_free(&self, object: &Object) -> Result<()> {
        let address_of =
            |it: &Service| it.spec.as_ref()?.cluster_ip.clone().filter(|_| !is_headless(it));
        let Some(address) = Service::from_object(object).and_then(|it| address_of(it)) else {
            return Ok(());
        };
        let (key, all) = (object.key(), self.store.list::<Service>());
        match all.iter().find(|it| it.key() != key && address_of(it).as_ref() == Some(&address)) {
            Some(other) => {
                bail!("{key}: spec.clusterIP: {} has {address}; leave it out", other.key())
            }
            None => Ok(()),
        }
    }

    pub fn apply(&self, applied: Object) -> Result<Applied> {
        let result = self.check_apply(&applied)?;
        if result != Applied::Unchanged {
            let mut object = applied.clone();
            object.metadata_mut().generation = Some(1);
            if let Some(present) = self.store.object(&applied.key()) {
                carry_over(&present, &mut object);
            }
            let kind = object.kind();
            self.store.put(object, Some(applied))?;
            if Kind::NOT_RUN.contains(&kind) {
                self.corrected.send_replace(());
            }
        }
        Ok(result)
    }

    /// Marks an object that has something to wind up, and removes any other at once. `grace`
    /// can shorten a pod's time to stop.
    pub fn delete(&self, key: &Key, grace: Option<i64>) -> Result<()> {
        let has_work = key.kind == Kind::Pod || STORAGE.contains(&key.kind);
        let may_be_needed = KEPT_FOR_CLAIMS.contains(&key.kind)
            && (key.kind == Kind::Service
                || self.store.list::<PersistentVolume>().iter().any(|it| has_driver(it))
                || self.store.list::<PersistentVolumeClaim>().iter().any(|it| !is_bound(it))
                || !self.store.objects(Kind::VolumeSnapshotContent).is_empty());
        if !has_work && !may_be_needed && !WORKLOADS.contains(&key.kind) {
            return self.forget(key);
        }
        self.store.update_object(key, |object| {
            let metadata = object.metadata_mut();
            metadata.deletion_timestamp.get_or_insert_with(store::now);
            let shortest =
                [metadata.deletion_grace_period_seconds, grace].into_iter().flatten().min();
            metadata.deletion_grace_period_seconds = shortest;
        })
    }

    /// Removes an object that has nothing left to wind up.
    pub fn forget(&self, key: &Key) -> Result<()> {
        self.events.forget(key);
        self.store.remove(key)
    }
}

/// Lowers a claim's request to what its volume has, as an expansion that has not happened can be
/// called off.
fn withdraw_request(applied: &mut Object, present: &Object) {
    if let (Object::PersistentVolumeClaim(claim), Object::PersistentVolumeClaim(present)) =
        (applied, present)
        && let Some(size) = granted_size(present).filter(|&size| Some(size) < requested_size(claim))
    {
        let resources =
            Arc::make_mut(claim).spec.get_or_insert_default().resources.get_or_insert_default();
        resources.requests.get_or_insert_default().insert("storage".into(), size.into());
    }
}

/// Keeps what mountlet filled in when an object is applied again.
fn carry_over(present: &Object, next: &mut Object) {
    let (old, new) = (present.metadata(), next.metadata_mut());
    new.uid.clone_from(&old.uid);
    new.creation_timestamp.clone_from(&old.creation_timestamp);
    new.owner_references.clone_from(&old.owner_references);
    new.generation = Some(old.generation.unwrap_or(1) + 1);
    let is_own =
        |key: &&String| key.starts_with("mountlet.dev/") || key.contains(".kubernetes.io/");
    for (key, value) in old.annotations.iter().flatten().filter(|(key, _)| is_own(key)) {
        if STORAGE.contains(&present.kind()) || present.kind() == Kind::Job {
            new.annotations.get_or_insert_default().entry(key.clone()).or_insert(value.clone());
        }
    }
    match (present, next) {
        (Object::Pod(old), Object::Pod(new)) => {
            let new = Arc::make_mut(new);
            new.status.clone_from(&old.status);
            new.spec.get_or_insert_default().node_name =
                old.spec.as_ref().and_then(|spec| spec.node_name.clone());
        }
        (Object::PersistentVolumeClaim(old), Object::PersistentVolumeClaim(new)) => {
            let (new, old_spec) = (Arc::make_mut(new), old.spec.clone().unwrap_or_default());
            new.status.clone_from(&old.status);
            let spec = new.spec.get_or_insert_default();
            spec.volume_name = old_spec.volume_name.or(spec.volume_name.take());
            spec.storage_class_name =
                old_spec.storage_class_name.or(spec.storage_class_name.take());
        }
        (Object::PersistentVolume(old), Object::PersistentVolume(new)) => {
            let new = Arc::make_mut(new);
            new.status.clone_from(&old.status);
            let bound = old
                .spec
                .as_ref()
                .and_then(|spec| spec.claim_ref.clone())
                .filter(|claim| claim.uid.is_some());
            let spec = new.spec.get_or_insert_default();
            spec.claim_ref = bound.or(spec.claim_ref.take());
        }
        (Object::VolumeSnapshot(old), Object::VolumeSnapshot(new)) => {
            let new = Arc::make_mut(new);
            new.status.clone_from(&old.status);
            let class = &mut new.spec.volume_snapshot_class_name;
            *class = class.take().or(old.spec.volume_snapshot_class_name.clone());
        }
        (Object::VolumeSnapshotContent(old), Object::VolumeSnapshotContent(new)) => {
            let new = Arc::make_mut(new);
            new.status.clone_from(&old.status);
            if old.spec.volume_snapshot_ref.uid.is_some() {
                new.spec.volume_snapshot_ref.clone_from(&old.spec.volume_snapshot_ref);
            }
        }
        (Object::Service(old), Object::Service(new)) if !is_headless(old) => {
            let (spec, old) = (
                Arc::make_mut(new).spec.get_or_insert_default(),
                old.spec.clone().unwrap_or_default(),
            );
            if spec.cluster_ip.is_none() && spec.type_.as_deref() != Some("ExternalName") {
                (spec.cluster_ip, spec.cluster_ips) = (old.cluster_ip, old.cluster_ips);
            }
        }
        (Object::Job(old), Object::Job(new)) => Arc::make_mut(new).status.clone_from(&old.status),
        _ => {}
    }
}
