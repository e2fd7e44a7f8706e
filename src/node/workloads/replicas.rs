//! DaemonSets, Deployments and StatefulSets: their pods, claims and status.

use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::apps::v1::{
    DaemonSet, DaemonSetStatus, Deployment, DeploymentCondition, DeploymentStatus, StatefulSet,
    StatefulSetStatus,
};
use k8s_openapi::api::core::v1::{PersistentVolumeClaimVolumeSource, Pod, PodTemplateSpec, Volume};
use sha2::{Digest, Sha256};

use super::WorkloadController;
use super::rollout::{Margins, Plan, Present, Update, Wanted, plan};
use crate::manifest::{Key, Kind, Object, Resource};
use crate::node::object::{has_finished, is_deleting, is_ready, phase};
use crate::node::scheduler::excludes_its_like;
use crate::node::skipped;
use crate::node::template::{self, label, set_label};
use crate::store::Store;
use crate::volume::spec_of;

const INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";

pub fn reconcile(
    controller: &WorkloadController,
    object: &Object,
    pods: &[Arc<Pod>],
) -> Result<()> {
    let WorkloadController { api, teardown_order, .. } = controller;
    let Some((template, wanted)) = wanted(controller, object) else { return Ok(()) };
    let hash = hex::encode(&Sha256::digest(serde_json::to_vec(template)?)[..5]);
    let hash_label = if matches!(object, Object::Deployment(_)) {
        "pod-template-hash"
    } else {
        "controller-revision-hash"
    };
    let observe = |pod: &Arc<Pod>| Present {
        slot: match object {
            Object::DaemonSet(_) => spec_of(pod).node_name.clone().unwrap_or_default(),
            Object::StatefulSet(_) => label(pod, INDEX_LABEL).unwrap_or_default().to_owned(),
            _ => String::new(),
        },
        current: label(pod, hash_label) == Some(&hash),
        // A rollout does not wait for a pod that is never ready.
        ready: is_ready(pod) || skipped::is_idle(spec_of(pod)),
        finished: has_finished(pod),
        deleting: is_deleting(&**pod),
    };
    let present: Vec<Present> = pods.iter().map(observe).collect();
    let Plan { delete, create } = plan(&wanted, &present);
    for index in delete {
        let pod = &pods[index];
        match teardown_order.served_by(pod, |_| false).filter(|_| !has_finished(pod)) {
            None => api.delete(&pod.key(), None)?,
            Some(served) => {
                let why = format!(
                    "{} stays, as it is the mount pod of a volume of {served}; delete that, or \
                     delete this pod with --force",
                    pod.key()
                );
                api.events.warn(&object.key(), "UpdateHeld", why);
            }
        }
    }
    if let Object::StatefulSet(set) = object {
        // A claim that was being deleted when its pod was made is gone by now.
        let waiting =
            pods.iter().zip(&present).filter(|(pod, it)| phase(pod) == "Pending" && !it.deleting);
        for (pod, Present { slot, .. }) in waiting {
            give_identity(&api.store, set, slot, &mut Pod::clone(pod))?;
        }
    }
    for slot in create {
        let name = object.key().name;
        let mut pod = template::pod(object, template, template::generated_name(&name));
        set_label(&mut pod, hash_label, &hash);
        match object {
            Object::DaemonSet(_) => pod.spec.get_or_insert_default().node_name = Some(slot),
            Object::StatefulSet(set) => give_identity(&api.store, set, &slot, &mut pod)?,
            _ => {}
        }
        if api.store.knows(&pod.key()) {
            api.events.warn(
                &object.key(),
                "FailedCreate",
                format_args!("{} exists already", pod.key()),
            );
        } else {
            api.events.normal(
                &object.key(),
                "SuccessfulCreate",
                format_args!("created {}", pod.key()),
            );
            api.store.create(pod)?;
        }
    }
    let ready = pods.iter().filter(|pod| is_ready(pod) && !is_deleting(&***pod)).count();
    publish_status(&api.store, object, wanted.slots.len() as i32, ready as i32, &present);
    Ok(())
}

fn wanted<'a>(
    controller: &WorkloadController,
    object: &'a Object,
) -> Option<(&'a PodTemplateSpec, Wanted)> {
    let update = |strategy: Option<&String>| match strategy.map(String::as_str) {
        Some("OnDelete") => Update::OnDelete,
        Some("Recreate") => Update::AllAtOnce,
        _ => Update::OneByOne,
    };
    let unordered = |slots, update| Wanted { slots, ordered: false, update, partition: 0 };
    match object {
        Object::DaemonSet(set) => {
            let spec = set.spec.as_ref()?;
            let pod = spec.template.spec.as_ref()?;
            let nodes = controller.nodes.iter().filter(|node| node.is_selected_by(pod));
            let strategy = spec.update_strategy.as_ref().and_then(|each| each.type_.as_ref());
            Some((
                &spec.template,
                unordered(nodes.map(|node| node.name().to_owned()).collect(), update(strategy)),
            ))
        }
        Object::Deployment(deployment) => {
            let spec = deployment.spec.as_ref()?;
            let replicas = spec.replicas.unwrap_or(1) as usize;
            let strategy = spec.strategy.as_ref()?;
            let sample = template::pod(object, &spec.template, String::new());
            let update = match &strategy.rolling_update {
                _ if spec.paused == Some(true) => Update::OnDelete,
                Some(rolling)
                    if !excludes_its_like(&controller.api.store, controller.network, &sample) =>
                {
                    Update::Overlapping(Margins::of(rolling, replicas))
                }
                _ => update(strategy.type_.as_ref()),
            };
            Some((&spec.template, unordered(vec![String::new(); replicas], update)))
        }
        Object::StatefulSet(set) => {
            let spec = set.spec.as_ref()?;
            let first =
                i64::from(spec.ordinals.as_ref().and_then(|ordinals| ordinals.start).unwrap_or(0));
            let ordinals = first..first + i64::from(spec.replicas.unwrap_or(1));
            let strategy = spec.update_strategy.clone().unwrap_or_default();
            let wanted = Wanted {
                slots: ordinals.map(|ordinal| ordinal.to_string()).collect(),
                ordered: spec.pod_management_policy.as_deref() != Some("Parallel"),
                update: update(strategy.type_.as_ref()),
                partition: strategy.rolling_update.and_then(|each| each.partition).unwrap_or(0)
                    as usize,
            };
            Some((&spec.template, wanted))
        }
        _ => None,
    }
}

/// Gives a StatefulSet's pod its lasting name and claims.
fn give_identity(
    store: &Store,
    set: &Arc<StatefulSet>,
    ordinal: &str,
    pod: &mut Pod,
) -> Result<()> {
    let name = format!("{}-{ordinal}", set.name());
    pod.metadata.name = Some(name.clone());
    set_label(pod, INDEX_LABEL, ordinal);
    set_label(pod, "statefulset.kubernetes.io/pod-name", &name);
    let (Some(spec), Some(pod_spec)) = (&set.spec, &mut pod.spec) else { return Ok(()) };
    pod_spec.hostname = Some(name.clone());
    pod_spec.subdomain = spec.service_name.clone().filter(|service| !service.is_empty());
    let retention = spec.persistent_volume_claim_retention_policy.as_ref();
    let owned = retention.and_then(|policy| policy.when_deleted.as_deref()) == Some("Delete");
    for template in spec.volume_claim_templates.iter().flatten() {
        let claim_name = format!("{}-{name}", template.name());
        if !store.knows(&Key::new(Kind::PersistentVolumeClaim, set.namespace(), &claim_name)) {
            let maker = Object::StatefulSet(set.clone());
            let (metadata, wanted) = (Some(&template.metadata), template.spec.as_ref());
            let mut claim = template::claim(&maker, metadata, wanted, claim_name.clone(), owned);
            claim
                .metadata
                .labels
                .get_or_insert_default()
                .extend(spec.selector.match_labels.clone().unwrap_or_default());
            store.create(claim)?;
        }
        let volumes = pod_spec.volumes.get_or_insert_default();
        volumes.retain(|volume| volume.name != template.name());
        volumes.push(Volume {
            name: template.name().to_owned(),
            persistent_volume_claim: Some(PersistentVolumeClaimVolumeSource {
                claim_name,
                read_only: None,
            }),
            ..Volume::default()
        });
    }
    Ok(())
}

fn publish_status(store: &Store, object: &Object, wanted: i32, ready: i32, pods: &[Present]) {
    let count = |test: fn(&Present) -> bool| {
        pods.iter().filter(|pod| !pod.deleting && test(pod)).count() as i32
    };
    let (all, updated) = (count(|_| true), count(|pod| pod.current));
    let idle = object.pod_spec().map(|(spec, _)| spec).filter(|spec| skipped::is_idle(spec));
    let (key, observed_generation) = (object.key(), object.metadata().generation);
    store.observe(&key, |set: &mut DaemonSet| {
        set.status = Some(DaemonSetStatus {
            desired_number_scheduled: wanted,
            current_number_scheduled: all,
            number_ready: ready,
            number_available: Some(ready),
            updated_number_scheduled: Some(updated),
            observed_generation,
            ..Default::default()
        });
    });
    store.observe(&key, |deployment: &mut Deployment| {
        let status = if ready >= wanted { "True" } else { "False" }.to_owned();
        deployment.status = Some(DeploymentStatus {
            replicas: Some(all),
            ready_replicas: Some(ready),
            available_replicas: Some(ready),
            updated_replicas: Some(updated),
            observed_generation,
            conditions: Some(vec![DeploymentCondition {
                type_: "Available".into(),
                status,
                reason: idle.map(|_| skipped::REASON.into()),
                message: idle.and_then(skipped::summary),
                ..Default::default()
            }]),
            ..Default::default()
        });
    });
    store.observe(&key, |set: &mut StatefulSet| {
        set.status = Some(StatefulSetStatus {
            replicas: all,
            ready_replicas: Some(ready),
            available_replicas: Some(ready),
            updated_replicas: Some(updated),
            observed_generation,
            ..Default::default()
        });
    });
}
