//! Choosing a pod's node, and waiting until its claims are its own to use.

use std::sync::Arc;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};

use super::claims::{self, SELECTED_NODE};
use super::local_node::{LocalNode, Nodes};
use super::network::NetworkMode;
use super::object::{is_bound, is_deleting, owner_of};
use super::reservations::{Holder, Reservations, Reserved};
use super::template;
use super::waits::{Step, Wait, Waits};
use crate::manifest::{Key, Kind, Object, Resource, selector};
use crate::pending::Awaited;
use crate::store::Store;
use crate::volume::{claim_name, containers, spec_of};

pub struct Scheduler {
    pub store: Arc<Store>,
    pub nodes: Nodes,
    pub reservations: Arc<Reservations>,
    /// The waits of claims, if a pod starts only after their expansion has been tried. In a run it
    /// has no later chance of the larger volume.
    pub expansions: Option<Arc<Waits>>,
}

impl Scheduler {
    /// Returns the node, once the pod has it, its claims are bound, and it holds them.
    pub fn schedule(&self, pod: &Arc<Pod>) -> Result<&LocalNode> {
        self.create_ephemeral_claims(pod)?;
        let mut claims = Vec::new();
        for key in claims_of(pod) {
            let claim = self.store.require::<PersistentVolumeClaim>(&key.namespace, &key.name)?;
            if is_deleting(&*claim) {
                bail!(Awaited::Object.because(format!("{key} is being deleted")));
            }
            // An early binding can tie the pod to a node.
            if !is_bound(&claim) && !claims::waits_for_pod(&self.store, &claim) {
                bail!(claims::not_bound(&claim));
            }
            if self.is_about_to_grow(&claim) {
                bail!(Awaited::Claim(key.clone()).because(format!("{key} is being expanded")));
            }
            claims.push(claim);
        }
        let node = self.choose_node(pod, &claims)?;
        for claim in claims.iter().filter(|claim| !is_bound(claim)) {
            self.store.update(&claim.key(), |claim: &mut PersistentVolumeClaim| {
                let annotations = claim.metadata.annotations.get_or_insert_default();
                annotations.entry(SELECTED_NODE.into()).or_insert(node.name().into());
            })?;
        }
        if let Some(claim) = claims.iter().find(|claim| !is_bound(claim)) {
            bail!(claims::not_bound(claim));
        }
        self.ensure_free(pod, node, &claims)?;
        // Only a choice among several nodes is worth waiting for the disk.
        if self.nodes.of(pod).is_some() {
            self.store.observe(&pod.key(), |pod| assign(pod, node));
        } else {
            self.store.update(&pod.key(), |pod| assign(pod, node))?;
        }
        self.reserve(pod, node);
        Ok(node)
    }

    fn is_about_to_grow(&self, claim: &PersistentVolumeClaim) -> bool {
        let has_failed = |(_, wait): &(Step, Wait)| {
            wait.failed
                && !matches!(
                    wait.awaited,
                    Some(Awaited::Driver(_) | Awaited::Controller(_) | Awaited::Progress)
                )
        };
        self.expansions.as_ref().is_some_and(|waits| {
            claims::expansion::is_due(&self.store, claim)
                && !waits.of(&claim.key()).iter().any(has_failed)
        })
    }

    /// Reserves a pod's claims and host ports.
    pub fn reserve(&self, pod: &Pod, node: &LocalNode) {
        let holder =
            Holder { pod: pod.key(), uid: pod.uid().to_owned(), node: node.name().to_owned() };
        for reserved in claims_of(pod).into_iter().map(Reserved::Claim).chain(ports_of(pod)) {
            self.reservations.reserve(reserved, &holder);
        }
    }

    fn create_ephemeral_claims(&self, pod: &Arc<Pod>) -> Result<()> {
        for volume in spec_of(pod).volumes.iter().flatten() {
            let template =
                volume.ephemeral.as_ref().and_then(|source| source.volume_claim_template.as_ref());
            let (Some(template), Some(name)) = (template, claim_name(pod, volume)) else {
                continue;
            };
            match self.store.get::<PersistentVolumeClaim>(pod.namespace(), &name) {
                None => {
                    self.store.create(template::claim(
                        &Object::Pod(pod.clone()),
                        template.metadata.as_ref(),
                        Some(&template.spec),
                        name,
                        true,
                    ))?;
                }
                Some(claim) if owner_of(&*claim) == Some(pod.uid()) => {}
                Some(claim) => {
                    let message = format!(
                        "{} was not made for this pod; rename it, or the volume",
                        claim.key()
                    );
                    bail!(Awaited::Object.because(message));
                }
            }
        }
        Ok(())
    }

    fn choose_node(&self, pod: &Pod, claims: &[Arc<PersistentVolumeClaim>]) -> Result<&LocalNode> {
        let spec = spec_of(pod);
        let names = || self.nodes.iter().map(LocalNode::name).collect::<Vec<_>>().join(", ");
        if let Some(name) = spec
            .node_name
            .as_deref()
            .filter(|name| !name.is_empty() && self.nodes.get(name).is_none())
        {
            bail!("there is no node {name}, only {}; correct or remove nodeName", names());
        }
        let selected: Vec<&LocalNode> =
            self.nodes.iter().filter(|node| node.is_selected_by(spec)).collect();
        let fitting =
            selected.iter().filter(|node| claims.iter().all(|claim| self.can_reach(node, claim)));
        let shares_a_claim = |node: &LocalNode| {
            let mut holders = claims
                .iter()
                .flat_map(|claim| self.reservations.holders(&Reserved::Claim(claim.key())));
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

    fn can_reach(&self, node: &LocalNode, claim: &PersistentVolumeClaim) -> bool {
        let allows = |volume: &Arc<PersistentVolume>| {
            let affinity = volume
                .spec
                .as_ref()
                .and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
            affinity.is_none_or(|required| {
                selector::matches_node(required, node.name(), &node.labels())
            })
        };
        if let Some(volume) = claims::volume_of(&self.store, claim) {
            return allows(&volume);
        }
        let chosen = claim.annotation(SELECTED_NODE);
        let candidates = claims::candidates(&self.store, claim);
        chosen.is_none_or(|name| name == node.name())
            && (candidates.is_empty()
                || candidates.iter().any(allows)
                || claims::can_provision(&self.store, claim))
    }

    fn ensure_free(
        &self,
        pod: &Pod,
        node: &LocalNode,
        claims: &[Arc<PersistentVolumeClaim>],
    ) -> Result<()> {
        let others = |reserved: &Reserved| {
            self.reservations.holders(reserved).into_iter().filter(|holder| holder.uid != pod.uid())
        };
        let busy = |what: String, holder: Holder| {
            Err(Awaited::OtherPod(holder.uid)
                .because(format!("{what}, and {} is using it", holder.pod)))
        };
        for claim in claims {
            let modes = access_modes(claim);
            let is_csi = claims::volume_of(&self.store, claim)
                .and_then(|volume| volume.spec.clone()?.csi)
                .is_some();
            for holder in others(&Reserved::Claim(claim.key())) {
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
        for reserved in ports_of(pod) {
            if let (Reserved::Port(protocol, number), Some(holder)) =
                (&reserved, others(&reserved).next())
            {
                return busy(format!("it needs hostPort {number}/{protocol}"), holder);
            }
        }
        Ok(())
    }
}

fn claims_of(pod: &Pod) -> Vec<Key> {
    let names = spec_of(pod).volumes.iter().flatten().filter_map(|volume| claim_name(pod, volume));
    names.map(|name| Key::new(Kind::PersistentVolumeClaim, pod.namespace(), &name)).collect()
}

pub fn assign(pod: &mut Pod, node: &LocalNode) {
    pod.spec.get_or_insert_default().node_name = Some(node.name().to_owned());
}

/// Returns the ports that a pod maps. On the host's network, the kernel settles who has a port.
fn ports_of(pod: &Pod) -> Vec<Reserved> {
    let spec = spec_of(pod);
    let ports = containers(spec).flat_map(|container| container.ports.iter().flatten());
    let mapped = ports.filter(|_| spec.host_network != Some(true)).filter_map(|port| {
        Some(Reserved::Port(
            port.protocol.clone().unwrap_or_default(),
            port.host_port.filter(|&number| number > 0)?,
        ))
    });
    mapped.collect()
}

/// Tells whether a second such pod would wait for this one to go, as it needs the same port or claim.
pub fn excludes_its_like(store: &Store, network: NetworkMode, pod: &Pod) -> bool {
    let spec = spec_of(pod);
    let is_on_host = network.is_hosts_for(spec);
    let mut ports = containers(spec).flat_map(|container| container.ports.iter().flatten());
    let is_for_one_pod = |key: &Key| {
        let claim = store.get::<PersistentVolumeClaim>(&key.namespace, &key.name);
        claim.is_some_and(|claim| access_modes(&claim) == ["ReadWriteOncePod"])
    };
    ports.any(|port| is_on_host || port.host_port > Some(0))
        || claims_of(pod).iter().any(is_for_one_pod)
}

fn access_modes(claim: &PersistentVolumeClaim) -> &[String] {
    claim.spec.as_ref().and_then(|spec| spec.access_modes.as_deref()).unwrap_or_default()
}
