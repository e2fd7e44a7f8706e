//! What Kubernetes's control plane does: apply, delete, workloads, scheduling and claims.

mod claim;
mod holds;
mod job;
mod rollout;
mod schedule;
mod template;
mod workload;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

pub use claim::{add_built_in_class, tend_claim, volume_of};
pub use holds::{Held, Holds};
pub use job::{exit_code, outcome as job_outcome, remaining};
pub use schedule::{assign, claims_of, hold_claims, schedule};

use super::engine::Engine;
use crate::manifest::{self, Key, Kind, Object, Resource};
use crate::store;

const WORKLOADS: [Kind; 4] = [Kind::DaemonSet, Kind::Deployment, Kind::StatefulSet, Kind::Job];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Applied {
    Created,
    Configured,
    Unchanged,
}

impl Engine {
    /// Answers as [`Engine::apply`] would, and changes nothing.
    pub fn check_apply(&self, object: &Object) -> Result<Applied> {
        let key = object.key();
        let Some(present) = self.store.object(&key) else { return Ok(Applied::Created) };
        if present.metadata().deletion_timestamp.is_some() {
            bail!("{key} is being deleted; apply it again when it is gone");
        }
        let last = self.store.applied(&key);
        manifest::check_update(last.as_ref().unwrap_or(&present), object)?;
        if let (Object::PersistentVolumeClaim(old), Object::PersistentVolumeClaim(new)) =
            (&present, object)
        {
            ensure!(
                !claim::outgrows(old, new),
                "{key} asks for more than its volume has, and mountlet expands no volume; keep its \
                 size, or copy its files to a new claim"
            );
        }
        Ok(if last.as_ref() == Some(object) { Applied::Unchanged } else { Applied::Configured })
    }

    pub fn apply(&self, applied: Object) -> Result<Applied> {
        let result = self.check_apply(&applied)?;
        if result != Applied::Unchanged {
            let mut object = applied.clone();
            object.metadata_mut().generation = Some(1);
            if let Some(present) = self.store.object(&applied.key()) {
                carry_over(&present, &mut object);
            }
            self.store.put(object, Some(applied))?;
        }
        Ok(result)
    }

    /// Marks an object that has something to wind up, and removes any other at once. `grace`
    /// can shorten a pod's time to stop.
    pub fn delete(&self, key: &Key, grace: Option<i64>) -> Result<()> {
        let has_work =
            [Kind::Pod, Kind::PersistentVolumeClaim, Kind::PersistentVolume].contains(&key.kind);
        if !has_work && !WORKLOADS.contains(&key.kind) {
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
        if matches!(
            present,
            Object::PersistentVolume(_) | Object::PersistentVolumeClaim(_) | Object::Job(_)
        ) {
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
        (Object::Job(old), Object::Job(new)) => Arc::make_mut(new).status.clone_from(&old.status),
        _ => {}
    }
}

/// The uid of the object that made this one.
pub fn owner_of(resource: &impl Resource) -> Option<&str> {
    Some(&resource.metadata().owner_references.as_ref()?.first()?.uid)
}

pub fn is_deleting(resource: &impl Resource) -> bool {
    resource.metadata().deletion_timestamp.is_some()
}

pub fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

pub fn has_finished(pod: &Pod) -> bool {
    matches!(phase(pod), "Succeeded" | "Failed")
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Whether a run lasts as long as this pod: it stands alone, or belongs to a Job.
pub fn is_foreground(pod: &Pod) -> bool {
    pod.metadata.owner_references.iter().flatten().all(|owner| owner.kind == "Job")
}

/// Makes and deletes pods as the workloads ask. Returns when it has to run again, at the latest.
pub fn reconcile(engine: &Engine) -> Result<Option<Instant>> {
    let pods = engine.store.list::<Pod>();
    let mut by_owner: HashMap<&str, Vec<Arc<Pod>>> = HashMap::new();
    for pod in &pods {
        by_owner.entry(owner_of(&**pod).unwrap_or_default()).or_default().push(pod.clone());
    }
    let workloads: Vec<Object> =
        WORKLOADS.iter().flat_map(|&kind| engine.store.objects(kind)).collect();
    let owners = workloads.iter().filter_map(|object| object.metadata().uid.as_deref());
    let owners: HashSet<&str> = owners.chain(pods.iter().map(|pod| pod.uid())).collect();
    claim::collect_garbage(engine, &owners)?;
    let going = workloads.iter().map(Object::metadata).filter(|it| it.deletion_timestamp.is_some());
    let going: HashSet<&str> = going.filter_map(|metadata| metadata.uid.as_deref()).collect();
    let is_leaving = |pod: &&Arc<Pod>| {
        is_deleting(&***pod) || owner_of(&***pod).is_some_and(|it| going.contains(it))
    };
    let leaving: Vec<_> = pods.iter().filter(is_leaving).collect();
    let mut due = Vec::new();
    for object in &workloads {
        let metadata = object.metadata();
        let owned = by_owner
            .get(metadata.uid.as_deref().unwrap_or_default())
            .map_or(&[][..], Vec::as_slice);
        match object {
            _ if metadata.deletion_timestamp.is_some() && owned.is_empty() => {
                engine.forget(&object.key())?
            }
            _ if metadata.deletion_timestamp.is_some() => {
                let grace = metadata.deletion_grace_period_seconds;
                // No other pod will take a driver's place, so it sees its volumes off first.
                let is_free =
                    |pod: &&Arc<Pod>| grace == Some(0) || !engine.has_work_left(pod, &leaving);
                owned
                    .iter()
                    .filter(is_free)
                    .try_for_each(|pod| engine.delete(&pod.key(), grace))?;
            }
            _ if engine.is_closing() => {}
            Object::Job(job) => due.extend(job::reconcile(engine, job, owned)?),
            _ => workload::reconcile(engine, object, owned)?,
        }
    }

    Ok(due.into_iter().min())
}
