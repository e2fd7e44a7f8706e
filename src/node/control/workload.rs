//! DaemonSets, Deployments and StatefulSets. Each is a list of slots, with one pod in each.

use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::apps::v1::{
    DaemonSet, DaemonSetStatus, Deployment, DeploymentCondition, DeploymentStatus, StatefulSet,
    StatefulSetStatus,
};
use k8s_openapi::api::core::v1::{
    PersistentVolumeClaim, PersistentVolumeClaimVolumeSource, Pod, PodTemplateSpec, Volume,
};
use sha2::{Digest, Sha256};

use super::template::{self, label, set_label};
use super::{has_finished, is_deleting, is_ready, phase};
use crate::manifest::{Object, Resource};
use crate::node::engine::Engine;
use crate::volume::spec_of;

const INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Update {
    OneByOne,
    AllAtOnce,
    OnDelete,
}

/// What a workload wants, in terms that the three kinds share.
struct Wanted {
    /// A node's name, an ordinal, or for a Deployment, whose pods are all alike, nothing.
    slots: Vec<String>,
    /// Whether a slot is filled only once those before it are ready.
    ordered: bool,
    update: Update,
    /// The first slots, which keep their pods through an update.
    partition: usize,
}

#[derive(Clone, Debug)]
struct Present {
    slot: String,
    current: bool,
    ready: bool,
    finished: bool,
    deleting: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
struct Plan {
    /// Indices of pods.
    delete: Vec<usize>,
    create: Vec<String>,
}

fn plan(wanted: &Wanted, pods: &[Present]) -> Plan {
    let mut plan = Plan::default();
    let mut surplus: Vec<usize> = (0..pods.len()).collect();
    surplus.sort_by_key(|&index| (pods[index].deleting, !pods[index].current, !pods[index].ready));
    let mut outdated = Vec::new();
    // Whether every slot so far holds a ready pod, and whether every replacement is ready.
    let (mut all_ready, mut settled) = (true, !pods.iter().any(|pod| pod.deleting));
    for (position, slot) in wanted.slots.iter().enumerate() {
        let Some(index) = surplus.iter().position(|&index| pods[index].slot == *slot) else {
            if all_ready || !wanted.ordered {
                plan.create.push(slot.clone());
            }
            (all_ready, settled) = (false, false);
            continue;
        };
        let index = surplus.remove(index);
        let pod = &pods[index];
        all_ready &= pod.ready && !pod.deleting;
        settled &= pod.ready || !pod.current;
        if pod.finished {
            plan.delete.push(index);
        } else if !pod.current && wanted.update != Update::OnDelete && position >= wanted.partition
        {
            outdated.push(index);
        }
    }
    if wanted.update == Update::AllAtOnce {
        plan.delete.extend(outdated);
        if pods.iter().any(|pod| !pod.current) {
            plan.create.clear();
        }
    } else {
        // A pod that is not ready serves nobody, so it need not wait its turn.
        let (serving, idle): (Vec<_>, Vec<_>) =
            outdated.into_iter().partition(|&index| pods[index].ready);
        plan.delete.extend(serving.last().filter(|_| settled && idle.is_empty()));
        plan.delete.extend(idle);
    }
    plan.delete.extend(surplus);
    plan.delete.retain(|&index| !pods[index].deleting);
    plan
}

pub fn reconcile(engine: &Engine, object: &Object, pods: &[Arc<Pod>]) -> Result<()> {
    let Some((template, wanted)) = wanted(engine, object) else { return Ok(()) };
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
        ready: is_ready(pod),
        finished: has_finished(pod),
        deleting: is_deleting(&**pod),
    };
    let present: Vec<Present> = pods.iter().map(observe).collect();
    let Plan { delete, create } = plan(&wanted, &present);
    for index in delete {
        let pod = &pods[index];
        match engine.served_by(pod, |_| false).filter(|_| !has_finished(pod)) {
            None => engine.delete(&pod.key(), None)?,
            Some(served) => {
                let why = format!(
                    "{} stays, as it is the mount pod of a volume of {served}; delete that, or \
                     delete this pod with --force",
                    pod.key()
                );
                engine.events.warn(&object.key(), "UpdateHeld", why);
            }
        }
    }
    if let Object::StatefulSet(set) = object {
        // A claim that was being deleted when its pod was made is gone by now.
        let waiting =
            pods.iter().zip(&present).filter(|(pod, it)| phase(pod) == "Pending" && !it.deleting);
        for (pod, Present { slot, .. }) in waiting {
            give_identity(engine, set, slot, &mut Pod::clone(pod))?;
        }
    }
    for slot in create {
        let name = object.key().name;
        let mut pod = template::pod(object, template, template::generated_name(&name));
        set_label(&mut pod, hash_label, &hash);
        match object {
            Object::DaemonSet(_) => pod.spec.get_or_insert_default().node_name = Some(slot),
            Object::StatefulSet(set) => give_identity(engine, set, &slot, &mut pod)?,
            _ => {}
        }
        if engine.store.object(&pod.key()).is_some() {
            engine.events.warn(
                &object.key(),
                "FailedCreate",
                format_args!("{} exists already", pod.key()),
            );
        } else {
            engine.events.normal(
                &object.key(),
                "SuccessfulCreate",
                format_args!("created {}", pod.key()),
            );
            engine.store.create(pod)?;
        }
    }
    publish_status(engine, object, wanted.slots.len() as i32, &present);
    Ok(())
}

fn wanted<'a>(engine: &Engine, object: &'a Object) -> Option<(&'a PodTemplateSpec, Wanted)> {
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
            let nodes = engine.nodes.iter().filter(|node| node.is_selected_by(pod));
            let strategy = spec.update_strategy.as_ref().and_then(|each| each.type_.as_ref());
            Some((
                &spec.template,
                unordered(nodes.map(|node| node.name().to_owned()).collect(), update(strategy)),
            ))
        }
        Object::Deployment(deployment) => {
            let spec = deployment.spec.as_ref()?;
            let slots = (0..spec.replicas.unwrap_or(1)).map(|_| String::new()).collect();
            let strategy = spec.strategy.as_ref().and_then(|each| each.type_.as_ref());
            let update =
                if spec.paused == Some(true) { Update::OnDelete } else { update(strategy) };
            Some((&spec.template, unordered(slots, update)))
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
    engine: &Engine,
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
        if engine.store.get::<PersistentVolumeClaim>(set.namespace(), &claim_name).is_none() {
            let (maker, parts) = (
                Object::StatefulSet(set.clone()),
                (Some(&template.metadata), template.spec.as_ref()),
            );
            let mut claim = template::claim(&maker, parts, claim_name.clone(), owned);
            claim
                .metadata
                .labels
                .get_or_insert_default()
                .extend(spec.selector.match_labels.clone().unwrap_or_default());
            engine.store.create(claim)?;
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

fn publish_status(engine: &Engine, object: &Object, wanted: i32, pods: &[Present]) {
    let count = |test: fn(&Present) -> bool| {
        pods.iter().filter(|pod| !pod.deleting && test(pod)).count() as i32
    };
    let (all, ready, updated) = (count(|_| true), count(|pod| pod.ready), count(|pod| pod.current));
    let (store, key, observed_generation) =
        (&engine.store, object.key(), object.metadata().generation);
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_pod() -> impl Strategy<Value = Present> {
        (0..5u8, any::<[bool; 4]>()).prop_map(|(slot, [current, ready, finished, deleting])| {
            Present {
                slot: slot.to_string(),
                current,
                ready: ready && !finished,
                finished,
                deleting,
            }
        })
    }

    /// Carries out a plan. Pods that were going are gone, and those that were starting are ready.
    fn step(wanted: &Wanted, pods: &mut Vec<Present>) -> Plan {
        let plan = plan(wanted, pods);
        let was_going: Vec<bool> = pods.iter().map(|pod| pod.deleting).collect();
        plan.delete.iter().for_each(|&index| pods[index].deleting = true);
        let mut was_going = was_going.into_iter();
        pods.retain(|_| was_going.next() == Some(false));
        pods.iter_mut().for_each(|pod| pod.ready = !pod.finished);
        let new = |slot: &String| Present {
            slot: slot.clone(),
            current: true,
            ready: false,
            finished: false,
            deleting: false,
        };
        pods.extend(plan.create.iter().map(new));
        plan
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_start_ends_with_one_current_pod_in_each_slot(
            mut pods in prop::collection::vec(any_pod(), 0..7),
            (count, ordered, at_once) in (0..4u8, any::<bool>(), any::<bool>()),
        ) {
            let update = if at_once { Update::AllAtOnce } else { Update::OneByOne };
            let slots: Vec<String> = (0..count).map(|slot| slot.to_string()).collect();
            let wanted = Wanted { slots: slots.clone(), ordered, update, partition: 0 };
            (0..40).for_each(|_| drop(step(&wanted, &mut pods)));
            prop_assert_eq!(step(&wanted, &mut pods), Plan::default());
            prop_assert!(pods.iter().all(|pod| pod.current && pod.ready && !pod.deleting));
            let mut filled: Vec<String> = pods.into_iter().map(|pod| pod.slot).collect();
            filled.sort();
            prop_assert_eq!(filled, slots);
        }
    }

    #[test]
    fn a_rolling_update_takes_one_pod_away_at_a_time() {
        let old = Present {
            slot: String::new(),
            current: false,
            ready: true,
            finished: false,
            deleting: false,
        };
        let wanted = Wanted {
            slots: vec![String::new(); 3],
            ordered: false,
            update: Update::OneByOne,
            partition: 0,
        };
        let mut pods = vec![old; 3];
        for _ in 0..20 {
            step(&wanted, &mut pods);
            assert!(pods.iter().filter(|pod| pod.ready && !pod.deleting).count() >= 2);
        }
        assert!(pods.iter().all(|pod| pod.current));
    }
}
