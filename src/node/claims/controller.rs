//! A claim's life: binding, provisioning, and release by the reclaim policy.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{
    LocalVolumeSource, ObjectReference, PersistentVolume, PersistentVolumeClaim as Claim,
    PersistentVolumeClaimStatus, PersistentVolumeSpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use parking_lot::Mutex;

use super::{
    PROVISIONING, SELECTED_NODE, can_provision, candidates, claim_ref, class_name, class_of,
    condition, expansion, named_volume, place_of, provisioned_name, snapshots, source, volume_of,
    waits_for_pod,
};
use crate::manifest::mounter::{DRIVER, classes};
use crate::manifest::{Key, Kind, PROVISIONED_BY, Resource, selector};
use crate::node::api_server::ApiServer;
use crate::node::folder::NodeLifetime;
use crate::node::local_node::Nodes;
use crate::node::object::{has_driver, is_bound, is_deleting};
use crate::node::reservations::Reservations;
use crate::node::retry::Retrier;
use crate::node::waits::{Step, Waiting, Waits};
use crate::pending::Awaited;
use crate::report;
use crate::volume::csi::{self, Drivers, Provisioning};
use crate::volume::local;

pub struct ClaimController {
    pub api: Arc<ApiServer>,
    pub nodes: Nodes,
    pub waits: Arc<Waits>,
    pub retrier: Retrier,
    pub reservations: Arc<Reservations>,
    pub drivers: Arc<Drivers>,
    /// Holds the volumes of the built-in class.
    pub claims_dir: PathBuf,
    pub lifetime: NodeLifetime,
    /// The uids of the claims and snapshots that have a task.
    pub tended: Mutex<HashSet<String>>,
}

impl ClaimController {
    /// Gives each new claim a task.
    pub fn tend_new_claims(self: &Arc<Self>) {
        for claim in self.api.store.list::<Claim>() {
            if self.tended.lock().insert(claim.uid().to_owned()) {
                tokio::spawn(self.clone().tend(claim));
            }
        }
    }

    /// Deletes claims whose owner has gone, and removes deleted volumes that no claim is bound to.
    ///
    /// An owner or a claim whose record is set aside has not gone.
    pub fn collect_garbage(&self) -> Result<()> {
        let store = &self.api.store;
        let claims = store.list::<Claim>();
        for claim in &claims {
            let Some(owner) = claim.metadata.owner_references.iter().flatten().next() else {
                continue;
            };
            let has_owner = Kind::from_name(&owner.kind).is_some_and(|kind| {
                store.may_exist(&Key::new(kind, claim.namespace(), &owner.name), &owner.uid)
            });
            // A named run's workloads go at its end, and their claims are what it keeps.
            let is_kept = owner.kind != "Pod" && matches!(self.lifetime, NodeLifetime::Named(_));
            if !has_owner && !is_kept {
                self.api.delete(&claim.key(), None)?;
            }
        }
        for volume in store.list::<PersistentVolume>() {
            let has_claim = claim_ref(&volume).is_some_and(|claim| {
                let text = |field: &Option<String>| field.clone().unwrap_or_default();
                let key = Key::new(
                    Kind::PersistentVolumeClaim,
                    &text(&claim.namespace),
                    &text(&claim.name),
                );
                store.may_exist(&key, &text(&claim.uid))
            });
            if is_deleting(&*volume) && !has_claim {
                self.api.forget(&volume.key())?;
            } else if volume.status.is_none() {
                store.observe(&volume.key(), |volume| set_phase(volume, "Available"));
            }
        }
        Ok(())
    }

    /// Runs from a claim's creation to its removal.
    async fn tend(self: Arc<Self>, claim: Arc<Claim>) {
        let key = claim.key();
        let current =
            || self.api.store.get::<Claim>(&key.namespace, &key.name).unwrap_or(claim.clone());
        let show_wait = || {
            let waits = self.waits.of(&key).into_iter();
            let waits = waits.map(|(_, wait)| condition("Waiting", wait.message));
            let conditions =
                Vec::from_iter(waits.chain(expansion::conditions(&self.api.store, &current())));
            self.api.store.observe(&key, |claim: &mut Claim| {
                let status = claim.status.get_or_insert_default();
                status.phase.get_or_insert("Pending".into());
                status.conditions = Some(conditions).filter(|conditions| !conditions.is_empty());
            });
        };
        let deleted = async {
            let mut changes = self
                .api
                .store
                .watch(&[Kind::PersistentVolumeClaim])
                .and(&self.reservations.changed);
            while !is_deleting(&*current()) || self.reservations.is_claim_reserved(&key) {
                changes.next().await;
            }
        };
        let bound = async {
            let waiting = self.waits.begin(&key, Step::Bind, &show_wait);
            self.retrier
                .retry(waiting, "its volume is being created", || self.bind(current()))
                .await;
            let mut changes =
                self.api.store.watch(&[Kind::PersistentVolumeClaim, Kind::StorageClass]);
            loop {
                while expansion::is_due(&self.api.store, &current()) {
                    let waiting = self.waits.begin(&key, Step::Expand, &show_wait);
                    let doing = "its volume is being expanded";
                    self.retrier.retry(waiting, doing, || self.expand(current())).await;
                    show_wait();
                }
                changes.next().await;
            }
        };
        tokio::select! {
            biased;
            () = deleted => {}
            () = bound => {}
        }
        let volume = volume_of(&self.api.store, &current());
        let step =
            if volume.is_some_and(|it| !has_driver(&it)) { Step::Remove } else { Step::Undo };
        let waiting = self.waits.begin(&key, step, &show_wait);
        let release = || self.release(current());
        self.wind_up(waiting, claim.uid(), "its volume is being deleted", release).await;
    }

    /// Repeats the release of a deleted object, until that works or is given up.
    pub(super) async fn wind_up<F: Future<Output = Result<()>>>(
        &self,
        waiting: Waiting<'_>,
        uid: &str,
        doing: &str,
        release: impl FnMut() -> F,
    ) {
        let key = waiting.id.0.clone();
        tokio::select! {
            biased;
            () = self.waits.until_abandoned(&key) => {}
            () = self.retrier.retry(waiting, doing, release) => drop(self.tended.lock().remove(uid)),
        }
    }

    async fn bind(&self, claim: Arc<Claim>) -> Result<()> {
        let store = &self.api.store;
        let volume = match volume_of(store, &claim) {
            Some(_) if is_bound(&claim) => return Ok(()),
            Some(volume) => volume,
            None => self.find_or_provision(&claim).await?,
        };
        store.update(&volume.key(), |volume: &mut PersistentVolume| {
            volume.spec.get_or_insert_default().claim_ref = Some(reference_to(&claim));
            set_phase(volume, "Bound");
        })?;
        let offer = volume.spec.clone().unwrap_or_default();
        store.update(&claim.key(), |claim: &mut Claim| {
            if let Some(annotations) = &mut claim.metadata.annotations {
                annotations.remove(PROVISIONING);
            }
            let spec = claim.spec.get_or_insert_default();
            spec.volume_name = Some(volume.name().into());
            spec.storage_class_name = spec.storage_class_name.take().or(offer.storage_class_name);
            claim.status = Some(PersistentVolumeClaimStatus {
                phase: Some("Bound".into()),
                access_modes: offer.access_modes,
                capacity: offer.capacity,
                ..Default::default()
            });
        })
    }

    /// Returns the node whose controller has made `object`, if that node is still there.
    pub(super) fn home<'a>(&self, object: &'a impl Resource) -> Option<&'a str> {
        csi::home(object).filter(|name| self.nodes.get(name).is_some())
    }

    async fn find_or_provision(&self, claim: &Claim) -> Result<Arc<PersistentVolume>> {
        let store = &self.api.store;
        let node = claim.annotation(SELECTED_NODE).and_then(|name| self.nodes.get(name));
        if node.is_none() && waits_for_pod(store, claim) {
            bail!(Awaited::Object.because("it waits for the first pod that uses it"));
        }
        let is_reachable = |volume: &Arc<PersistentVolume>| {
            let affinity = volume
                .spec
                .as_ref()
                .and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
            node.zip(affinity).is_none_or(|(node, required)| {
                selector::matches_node(required, node.name(), &node.labels())
            })
        };
        let found = candidates(store, claim).into_iter().find(is_reachable);
        if let Some(volume) = found.filter(|_| claim.annotation(PROVISIONING).is_none()) {
            return Ok(volume);
        }
        let no_match = "no free PersistentVolume has its class, size, access modes and volume mode";
        let why_not = match (named_volume(claim), class_name(claim)) {
            (None, _) if can_provision(store, claim) => return self.provision(claim).await,
            (Some(name), _) => {
                store.ensure_readable(&Key::new(Kind::PersistentVolume, "", name))?;
                format!(
                    "persistentvolume/{name} is missing, taken, or differs in class, size or modes"
                )
            }
            (None, Some(name)) if !name.is_empty() && class_of(store, claim).is_none() => {
                store.ensure_readable(&Key::new(Kind::StorageClass, "", name))?;
                format!("{no_match}, and there is no StorageClass {name}; add one of the two")
            }
            (None, None) if store.has_set_aside(Kind::StorageClass) => {
                "a StorageClass that may be the default is set aside; apply it again, or name a \
                 class in the claim"
                    .to_owned()
            }
            _ => format!("{no_match}; add one"),
        };
        bail!(Awaited::Object.because(why_not))
    }

    /// Has a volume made for a claim.
    ///
    /// May be repeated: the volume's name comes from the claim's uid, and provisioners go by that name.
    async fn provision(&self, claim: &Claim) -> Result<Arc<PersistentVolume>> {
        let store = &self.api.store;
        let Some(class) = class_of(store, claim) else {
            bail!(Awaited::Object.because("its StorageClass is gone"))
        };
        let wanted = claim.spec.clone().unwrap_or_default();
        ensure!(
            wanted.selector.is_none(),
            "a claim with a selector cannot be provisioned; add a PersistentVolume that matches"
        );
        let name = provisioned_name(claim);
        let annotations = Some([(PROVISIONED_BY.into(), class.provisioner.clone())].into());
        let mut volume = PersistentVolume {
            metadata: ObjectMeta { name: Some(name.clone()), annotations, ..Default::default() },
            spec: Some(PersistentVolumeSpec {
                access_modes: wanted.access_modes,
                capacity: wanted.resources.and_then(|resources| resources.requests),
                claim_ref: Some(reference_to(claim)),
                mount_options: class.mount_options.clone(),
                persistent_volume_reclaim_policy: class.reclaim_policy.clone(),
                storage_class_name: Some(class.name().into()),
                volume_mode: wanted.volume_mode.clone(),
                ..Default::default()
            }),
            status: None,
        };
        let mark = |provisioning: bool| {
            let class = serde_json::to_string(&class)?;
            store.update(&claim.key(), |claim: &mut Claim| {
                let annotations = claim.metadata.annotations.get_or_insert_default();
                annotations.remove(PROVISIONING);
                annotations.extend(provisioning.then(|| (PROVISIONING.into(), class)));
            })
        };
        if local::PROVISIONERS.contains(&class.provisioner.as_str()) {
            let is_plain = wanted.volume_mode.as_deref() != Some("Block")
                && wanted.data_source.is_none()
                && wanted.data_source_ref.is_none();
            ensure!(
                is_plain,
                "{} makes empty folders, not block volumes or copies; use a CSI driver's class",
                class.key()
            );
            mark(true)?;
            let path = local::provision(&self.claims_dir, &name)?.to_string_lossy().into_owned();
            let spec = volume.spec.get_or_insert_default();
            spec.local = Some(LocalVolumeSource { path, fs_type: None });
            // A local volume has to name its nodes, and every node has this folder.
            let any = serde_json::json!({"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]});
            spec.node_affinity = serde_json::from_value(
                serde_json::json!({"required": {"nodeSelectorTerms": [any]}}),
            )?;
        } else {
            let driver = &class.provisioner;
            if driver == DRIVER && wanted.data_source_ref.is_some() {
                classes::refuse_unsupported(&claim.spec.clone().unwrap_or_default())?;
            }
            let (content, home) =
                source::resolve(store, claim, driver)?.map(|it| (it.content, it.node)).unzip();
            let home = home.flatten().filter(|name| self.nodes.get(name).is_some());
            let node = claim.annotation(SELECTED_NODE).or(home.as_deref());
            let call =
                Provisioning::prepare(store, &self.drivers, claim, &class, node, content, volume)
                    .await?;
            // The source may have been deleted meanwhile. From here on, the mark holds it.
            source::resolve(store, claim, driver)?;
            // A Mounter's volume leaves nothing to undo before its first mount.
            mark(class.provisioner != DRIVER)?;
            volume = match call.create().await {
                Err(error) if !csi::may_have_happened(&error) => {
                    return mark(false).and(Err(error));
                }
                created => created?,
            };
        }
        store.create(volume)?;
        self.api.events.normal(
            &claim.key(),
            "ProvisioningSucceeded",
            format_args!("created persistentvolume/{name}"),
        );
        store.require("", &name)
    }

    /// Applies the reclaim policy, and removes the claim last, so that a crash repeats the rest.
    async fn release(&self, claim: Arc<Claim>) -> Result<()> {
        let store = &self.api.store;
        let volume_name =
            named_volume(&claim).map_or_else(|| provisioned_name(&claim), String::from);
        store.ensure_readable(&Key::new(Kind::PersistentVolume, "", &volume_name))?;
        source::ensure_unused(store, &claim.key())?;
        snapshots::ensure_none_awaited(store, &self.waits, &claim)?;
        let mut volume = volume_of(store, &claim)
            .filter(|volume| claim_ref(volume).is_some_and(|bound| bound.uid.is_some()));
        if volume.is_none() && claim.annotation(PROVISIONING).is_some() {
            // Only a second CreateVolume can tell the id of what an unanswered one may have made.
            volume = Some(self.provision(&claim).await?);
        }
        if let Some(volume) = volume {
            let spec = volume.spec.clone().unwrap_or_default();
            let provisioner = volume.annotation(PROVISIONED_BY).unwrap_or_default();
            let is_built_in = local::PROVISIONERS.contains(&provisioner)
                && volume.name() == provisioned_name(&claim);
            let is_drivers = spec.csi.as_ref().is_some_and(|source| source.driver == provisioner);
            // What mountlet did not provision, it never deletes.
            if spec.persistent_volume_reclaim_policy.as_deref() == Some("Delete")
                && (is_built_in || is_drivers)
            {
                let node = self.home(&*volume);
                csi::delete(store, &self.drivers, &volume, node).await.inspect_err(|error| {
                    self.api.events.record(
                        &volume.key(),
                        true,
                        "VolumeFailedDelete",
                        format!("{error:#}"),
                    );
                })?;
                if is_built_in {
                    let (claims, name) = (self.claims_dir.clone(), volume.name().to_owned());
                    tokio::task::spawn_blocking(move || local::delete(&claims, &name)).await??;
                }
                self.api.forget(&volume.key())?;
            } else {
                store.update(&volume.key(), |volume| set_phase(volume, "Released"))?;
                if let Some(place) = place_of(&volume).filter(|_| is_built_in || is_drivers) {
                    report::notice(format_args!(
                        "{}: its reclaim policy keeps the volume {place}",
                        claim.key()
                    ));
                }
            }
        }
        self.api.forget(&Key::new(Kind::PersistentVolumeClaim, claim.namespace(), claim.name()))
    }
}

fn set_phase(volume: &mut PersistentVolume, phase: &str) {
    volume.status.get_or_insert_default().phase = Some(phase.into());
}

fn reference_to(claim: &Claim) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(Kind::PersistentVolumeClaim.name().into()),
        namespace: Some(claim.namespace().into()),
        name: Some(claim.name().into()),
        uid: Some(claim.uid().into()),
        ..Default::default()
    }
}
