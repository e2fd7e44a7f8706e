//! Choosing a pod's node, and waiting until its claims are its own to use.

use std::sync::Arc;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};

use super::claim::{self, SELECTED_NODE};
use super::holds::{Held, Holder};
use super::{is_deleting, owner_of, template};
use crate::manifest::{Key, Kind, Object, Resource, selector};
use crate::node::engine::Engine;
use crate::node::member::Node;
use crate::pending::Awaited;
use crate::volume::{claim_name, containers, spec_of};

pub fn claims_of(pod: &Pod) -> Vec<Key> {
    let names = spec_of(pod).volumes.iter().flatten().filter_map(|volume| claim_name(pod, volume));
    names.map(|name| Key::new(Kind::PersistentVolumeClaim, pod.namespace(), &name)).collect()
}

/// Returns the node, once the pod has it, its claims are bound, and it holds them.
pub fn schedule<'a>(engine: &'a Engine, pod: &Arc<Pod>) -> Result<&'a Node> {
    create_ephemeral_claims(engine, pod)?;
    let mut claims = Vec::new();
    for key in claims_of(pod) {
        let claim = engine.store.require::<PersistentVolumeClaim>(&key.namespace, &key.name)?;
        if is_deleting(&*claim) {
            bail!(Awaited::Object.because(format!("{key} is being deleted")));
        }
        // An early binding can tie the pod to a node.
        if !claim::is_bound(&claim) && !claim::waits_for_pod(&engine.store, &claim) {
            bail!(claim::not_bound(&claim));
        }
        claims.push(claim);
    }
    let node = choose_node(engine, pod, &claims)?;
    for claim in claims.iter().filter(|claim| !claim::is_bound(claim)) {
        engine.store.update(&claim.key(), |claim: &mut PersistentVolumeClaim| {
            let annotations = claim.metadata.annotations.get_or_insert_default();
            annotations.entry(SELECTED_NODE.into()).or_insert(node.name().into());
        })?;
    }
    if let Some(claim) = claims.iter().find(|claim| !claim::is_bound(claim)) {
        bail!(claim::not_bound(claim));
    }
    ensure_free(engine, pod, node, &claims)?;
    // Only a choice among several nodes is worth waiting for the disk.
    if engine.node_of(pod).is_some() {
        engine.store.observe(&pod.key(), |pod| assign(pod, node));
    } else {
        engine.store.update(&pod.key(), |pod| assign(pod, node))?;
    }
    hold_claims(engine, pod, node);
    Ok(node)
}

pub fn assign(pod: &mut Pod, node: &Node) {
    pod.spec.get_or_insert_default().node_name = Some(node.name().to_owned());
}

/// Also its host ports.
pub fn hold_claims(engine: &Engine, pod: &Pod, node: &Node) {
    let holder = Holder { pod: pod.key(), uid: pod.uid().to_owned(), node: node.name().to_owned() };
    for held in claims_of(pod).into_iter().map(Held::Claim).chain(ports_of(pod)) {
        engine.holds.take(held, &holder);
    }
}

/// On the host's network, the kernel settles who has a port.
fn ports_of(pod: &Pod) -> Vec<Held> {
    let spec = spec_of(pod);
    let ports = containers(spec).flat_map(|container| container.ports.iter().flatten());
    let mapped = ports.filter(|_| spec.host_network != Some(true)).filter_map(|port| {
        Some(Held::Port(
            port.protocol.clone().unwrap_or_default(),
            port.host_port.filter(|&number| number > 0)?,
        ))
    });
    mapped.collect()
}

/// Whether a second such pod would wait for this one to go, as it needs the same port or claim.
pub fn excludes_its_like(engine: &Engine, pod: &Pod) -> bool {
    let spec = spec_of(pod);
    let is_on_host = engine.network.is_hosts_for(spec);
    let mut ports = containers(spec).flat_map(|container| container.ports.iter().flatten());
    let is_for_one_pod = |key: &Key| {
        let claim = engine.store.get::<PersistentVolumeClaim>(&key.namespace, &key.name);
        claim.is_some_and(|claim| access_modes(&claim) == ["ReadWriteOncePod"])
    };
    ports.any(|port| is_on_host || port.host_port > Some(0))
        || claims_of(pod).iter().any(is_for_one_pod)
}

fn access_modes(claim: &PersistentVolumeClaim) -> &[String] {
    claim.spec.as_ref().and_then(|spec| spec.access_modes.as_deref()).unwrap_or_default()
}

fn create_ephemeral_claims(engine: &Engine, pod: &Arc<Pod>) -> Result<()> {
    for volume in spec_of(pod).volumes.iter().flatten() {
        let template =
            volume.ephemeral.as_ref().and_then(|source| source.volume_claim_template.as_ref());
        let (Some(template), Some(name)) = (template, claim_name(pod, volume)) else { continue };
        match engine.store.get::<PersistentVolumeClaim>(pod.namespace(), &name) {
            None => {
                let parts = (template.metadata.as_ref(), Some(&template.spec));
                engine.store.create(template::claim(
                    &Object::Pod(pod.clone()),
                    parts,
                    name,
                    true,
                ))?;
            }
            Some(claim) if owner_of(&*claim) == Some(pod.uid()) => {}
            Some(claim) => {
                let message =
                    format!("{} was not made for this pod; rename it, or the volume", claim.key());
                bail!(Awaited::Object.because(message));
            }
        }
    }
    Ok(())
}

fn choose_node<'a>(
    engine: &'a Engine,
    pod: &Pod,
    claims: &[Arc<PersistentVolumeClaim>],
) -> Result<&'a Node> {
    let spec = spec_of(pod);
    let names = || engine.nodes.iter().map(Node::name).collect::<Vec<_>>().join(", ");
    if let Some(name) =
        spec.node_name.as_deref().filter(|name| !name.is_empty() && engine.node(name).is_none())
    {
        bail!("there is no node {name}, only {}; correct or remove nodeName", names());
    }
    let selected: Vec<&Node> =
        engine.nodes.iter().filter(|node| node.is_selected_by(spec)).collect();
    let fitting =
        selected.iter().filter(|node| claims.iter().all(|claim| can_reach(engine, node, claim)));
    let shares_a_claim = |node: &Node| {
        let mut holders =
            claims.iter().flat_map(|claim| engine.holds.holders(&Held::Claim(claim.key())));
        holders.any(|holder| holder.node == node.name())
    };
    let best = fitting.min_by_key(|node| (!shares_a_claim(node), !node.config.worker));
    best.copied().ok_or_else(|| {
        let rule = if selected.is_empty() {
            "its nodeSelector and node affinity"
        } else {
            "the node affinity of its volumes"
        };
        Awaited::Driver(None)
            .because(format!("no node ({}) has the labels to match {rule}", names()))
    })
}

fn can_reach(engine: &Engine, node: &Node, claim: &PersistentVolumeClaim) -> bool {
    let allows = |volume: &Arc<PersistentVolume>| {
        let affinity =
            volume.spec.as_ref().and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
        affinity
            .is_none_or(|required| selector::matches_node(required, node.name(), &node.labels()))
    };
    if let Some(volume) = claim::volume_of(&engine.store, claim) {
        return allows(&volume);
    }
    let chosen = claim.metadata.annotations.as_ref().and_then(|all| all.get(SELECTED_NODE));
    let candidates = claim::candidates(&engine.store, claim);
    chosen.is_none_or(|name| name == node.name())
        && (candidates.is_empty()
            || candidates.iter().any(allows)
            || claim::can_provision(&engine.store, claim))
}

fn ensure_free(
    engine: &Engine,
    pod: &Pod,
    node: &Node,
    claims: &[Arc<PersistentVolumeClaim>],
) -> Result<()> {
    let others = |held: &Held| {
        engine.holds.holders(held).into_iter().filter(|holder| holder.uid != pod.uid())
    };
    let busy = |what: String, holder: Holder| {
        Err(Awaited::OtherPod(holder.uid)
            .because(format!("{what}, and {} is using it", holder.pod)))
    };
    for claim in claims {
        let modes = access_modes(claim);
        let is_csi = claim::volume_of(&engine.store, claim)
            .and_then(|volume| volume.spec.clone()?.csi)
            .is_some();
        for holder in others(&Held::Claim(claim.key())) {
            if modes == ["ReadWriteOncePod"] {
                return busy(format!("{} is ReadWriteOncePod", claim.key()), holder);
            }
            if modes == ["ReadWriteOnce"] && is_csi && holder.node != node.name() {
                return busy(
                    format!("{} is ReadWriteOnce on node {}", claim.key(), holder.node),
                    holder,
                );
            }
        }
    }
    for held in ports_of(pod) {
        if let (Held::Port(protocol, number), Some(holder)) = (&held, others(&held).next()) {
            return busy(format!("it needs hostPort {number}/{protocol}"), holder);
        }
    }
    Ok(())
}
