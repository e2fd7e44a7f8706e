//! A claim's life: binding, provisioning, and release by the reclaim policy.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{
    LocalVolumeSource, ObjectReference, PersistentVolume, PersistentVolumeClaim as Claim,
    PersistentVolumeClaimCondition, PersistentVolumeClaimStatus, PersistentVolumeSpec,
};
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::{is_deleting, owner_of};
use crate::manifest::{Key, Kind, Quantity, Resource, selector};
use crate::node::engine::Engine;
use crate::node::folder::Tenure;
use crate::node::waits::Step;
use crate::pending::Awaited;
use crate::report;
use crate::store::Store;
use crate::volume::csi::{self, PROVISIONED_BY, Provisioning};
use crate::volume::{local, requested_size};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const IS_DEFAULT: &str = "storageclass.kubernetes.io/is-default-class";
/// On a claim while a provisioner may hold a volume for it that no PersistentVolume names yet.
const PROVISIONING: &str = "mountlet.dev/provisioning";
const BUILT_IN_CLASS: &str = "standard";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

pub fn add_built_in_class(store: &Store) -> Result<()> {
    if store.get::<StorageClass>("", BUILT_IN_CLASS).is_some() {
        return Ok(());
    }
    let annotations = Some([(IS_DEFAULT.into(), "true".into())].into());
    store.create(StorageClass {
        metadata: ObjectMeta {
            name: Some(BUILT_IN_CLASS.into()),
            annotations,
            ..Default::default()
        },
        provisioner: local::PROVISIONERS[0].into(),
        reclaim_policy: Some("Delete".into()),
        volume_binding_mode: Some("WaitForFirstConsumer".into()),
        ..Default::default()
    })
}

fn annotation<'a>(resource: &'a impl Resource, key: &str) -> Option<&'a str> {
    resource.metadata().annotations.as_ref()?.get(key).map(String::as_str)
}

fn class_name(claim: &Claim) -> Option<&str> {
    let by_field = || claim.spec.as_ref()?.storage_class_name.as_deref();
    annotation(claim, "volume.beta.kubernetes.io/storage-class").or_else(by_field)
}

/// For a claim that names none, the user's default comes before the built-in one.
fn class_of(store: &Store, claim: &Claim) -> Option<Arc<StorageClass>> {
    if let Some(name) = class_name(claim) {
        return store.get("", name);
    }
    let defaults = store
        .list::<StorageClass>()
        .into_iter()
        .filter(|class| annotation(&**class, IS_DEFAULT) == Some("true"));
    defaults.max_by_key(|class| {
        (class.name() != BUILT_IN_CLASS, class.metadata.creation_timestamp.clone())
    })
}

pub fn is_bound(claim: &Claim) -> bool {
    claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"))
}

pub fn waits_for_pod(store: &Store, claim: &Claim) -> bool {
    let mode = class_of(store, claim).and_then(|class| class.volume_binding_mode.clone());
    mode.as_deref() == Some("WaitForFirstConsumer") && named_volume(claim).is_none()
}

pub fn can_provision(store: &Store, claim: &Claim) -> bool {
    class_of(store, claim).is_some_and(|class| class.provisioner != NO_PROVISIONER)
}

pub fn not_bound(claim: &Claim) -> anyhow::Error {
    let cause = claim
        .status
        .as_ref()
        .and_then(|status| status.conditions.as_ref()?.first()?.message.as_ref());
    let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
    Awaited::Claim(claim.key()).because(format!("{} is not bound{cause}", claim.key()))
}

fn named_volume(claim: &Claim) -> Option<&str> {
    claim.spec.as_ref()?.volume_name.as_deref().filter(|name| !name.is_empty())
}

fn claim_ref(volume: &PersistentVolume) -> Option<&ObjectReference> {
    volume.spec.as_ref()?.claim_ref.as_ref()
}

/// The volume that is bound to a claim, or kept for it.
pub fn volume_of(store: &Store, claim: &Claim) -> Option<Arc<PersistentVolume>> {
    let is_for_claim = |volume: &Arc<PersistentVolume>| {
        claim_ref(volume).is_some_and(|wanted| {
            (wanted.namespace.as_deref(), wanted.name.as_deref())
                == (Some(claim.namespace()), Some(claim.name()))
                && wanted.uid.as_deref().is_none_or(|uid| uid == claim.uid())
        })
    };
    match named_volume(claim) {
        Some(name) => store.get("", name).filter(is_for_claim),
        None => store.list().into_iter().find(is_for_claim),
    }
}

/// The free volumes that would do, smallest first. A claim with no class may take one with none.
pub fn candidates(store: &Store, claim: &Claim) -> Vec<Arc<PersistentVolume>> {
    let wanted = claim.spec.clone().unwrap_or_default();
    let requested = requested_size(claim);
    let size = |volume: &PersistentVolume| {
        Some(Quantity::of(volume.spec.as_ref()?.capacity.as_ref()?.get("storage")?))
    };
    let default_class = class_of(store, claim);
    let classes = [
        class_name(claim).unwrap_or_default(),
        default_class.as_ref().map_or("", |class| class.name()),
    ];
    let classes = &classes[..if class_name(claim).is_some() { 1 } else { 2 }];
    let mut volumes = store.list::<PersistentVolume>();
    volumes.retain(|volume| {
        let Some(offer) = volume.spec.as_ref().filter(|spec| spec.claim_ref.is_none()) else {
            return false;
        };
        let labels = volume.metadata.labels.clone().unwrap_or_default();
        let is_block = |mode: &Option<String>| mode.as_deref() == Some("Block");
        !is_deleting(&**volume)
            && named_volume(claim).is_none_or(|name| name == volume.name())
            && classes.contains(&offer.storage_class_name.as_deref().unwrap_or_default())
            && size(volume) >= requested
            && is_block(&offer.volume_mode) == is_block(&wanted.volume_mode)
            && wanted
                .access_modes
                .iter()
                .flatten()
                .all(|mode| offer.access_modes.iter().flatten().any(|each| each == mode))
            && wanted.selector.as_ref().is_none_or(|wanted| selector::matches(wanted, &labels))
    });
    volumes.sort_by_key(|volume| size(volume));
    volumes
}

/// Deletes claims whose owner has gone, and removes deleted volumes that no claim is bound to.
pub fn collect_garbage(engine: &Engine, owners: &HashSet<&str>) -> Result<()> {
    let claims = engine.store.list::<Claim>();
    for claim in
        claims.iter().filter(|claim| owner_of(&***claim).is_some_and(|uid| !owners.contains(uid)))
    {
        let is_ephemeral =
            claim.metadata.owner_references.iter().flatten().any(|owner| owner.kind == "Pod");
        // A named run's workloads go at its end, and their claims are what it keeps.
        if is_ephemeral || !matches!(engine.folder.tenure, Tenure::Named(_)) {
            engine.delete(&claim.key(), None)?;
        }
    }
    for volume in engine.store.list::<PersistentVolume>() {
        let bound_to = claim_ref(&volume).and_then(|claim| claim.uid.as_deref());
        if is_deleting(&*volume) && !claims.iter().any(|claim| Some(claim.uid()) == bound_to) {
            engine.forget(&volume.key())?;
        } else if volume.status.is_none() {
            engine.store.observe(&volume.key(), |volume| set_phase(volume, "Available"));
        }
    }
    Ok(())
}

fn set_phase(volume: &mut PersistentVolume, phase: &str) {
    volume.status.get_or_insert_default().phase = Some(phase.into());
}

/// Runs from a claim's creation to its removal.
pub async fn tend_claim(engine: Arc<Engine>, claim: Arc<Claim>) {
    let (key, engine) = (claim.key(), &*engine);
    let current = || engine.store.get::<Claim>(&key.namespace, &key.name).unwrap_or(claim.clone());
    let show_wait = || {
        let waits = engine.waits.of(&key).into_iter();
        let condition = |message| PersistentVolumeClaimCondition {
            type_: "Waiting".into(),
            status: "True".into(),
            message: Some(message),
            ..Default::default()
        };
        let conditions: Vec<_> = waits.map(|(_, wait)| condition(wait.message)).collect();
        engine.store.observe(&key, |claim: &mut Claim| {
            let status = claim.status.get_or_insert_default();
            status.phase.get_or_insert("Pending".into());
            status.conditions = Some(conditions).filter(|conditions| !conditions.is_empty());
        });
    };
    let deleted = async {
        let mut changes =
            engine.store.watch(&[Kind::PersistentVolumeClaim]).and(&engine.holds.changed);
        while !is_deleting(&*current()) || engine.holds.is_claim_held(&key) {
            changes.next().await;
        }
    };
    let bound = async {
        let waiting = engine.waits.begin(&key, Step::Bind, &show_wait);
        engine.retry(waiting, "its volume is being created", || bind(engine, current())).await;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        () = deleted => {}
        () = bound => {}
    }
    let waiting = engine.waits.begin(&key, Step::Undo, &show_wait);
    tokio::select! {
        biased;
        () = engine.waits.until_abandoned(&key) => {}
        () = engine.retry(waiting, "its volume is being deleted", || release(engine, current())) => {
            engine.tended_claims.lock().remove(claim.uid());
        }
    }
}

async fn bind(engine: &Engine, claim: Arc<Claim>) -> Result<()> {
    let store = &engine.store;
    let volume = match volume_of(store, &claim) {
        Some(_) if is_bound(&claim) => return Ok(()),
        Some(volume) => volume,
        None => find_or_provision(engine, &claim).await?,
    };
    store.update(&volume.key(), |volume: &mut PersistentVolume| {
        volume.spec.get_or_insert_default().claim_ref = Some(reference_to(&claim));
        set_phase(volume, "Bound");
    })?;
    let offer = volume.spec.clone().unwrap_or_default();
    store.update(&claim.key(), |claim: &mut Claim| {
        claim
            .metadata
            .annotations
            .iter_mut()
            .for_each(|annotations| drop(annotations.remove(PROVISIONING)));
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

pub fn outgrows(present: &Claim, applied: &Claim) -> bool {
    let capacity = present.status.as_ref().and_then(|it| it.capacity.as_ref()?.get("storage"));
    capacity.zip(requested_size(applied)).is_some_and(|(has, asks)| asks > Quantity::of(has))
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

async fn find_or_provision(engine: &Engine, claim: &Claim) -> Result<Arc<PersistentVolume>> {
    let store = &engine.store;
    let node = annotation(claim, SELECTED_NODE).and_then(|name| engine.node(name));
    if node.is_none() && waits_for_pod(store, claim) {
        bail!(Awaited::Object.because("it waits for the first pod that uses it"));
    }
    let is_reachable = |volume: &Arc<PersistentVolume>| {
        let affinity =
            volume.spec.as_ref().and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
        node.zip(affinity).is_none_or(|(node, required)| {
            selector::matches_node(required, node.name(), &node.labels())
        })
    };
    let found = candidates(store, claim).into_iter().find(is_reachable);
    if let Some(volume) = found.filter(|_| annotation(claim, PROVISIONING).is_none()) {
        return Ok(volume);
    }
    let no_match = "no free PersistentVolume has its class, size, access modes and volume mode";
    let why_not = match (named_volume(claim), class_name(claim)) {
        (None, _) if can_provision(store, claim) => return provision(engine, claim).await,
        (Some(name), _) => {
            format!("persistentvolume/{name} is missing, taken, or differs in class, size or modes")
        }
        (None, Some(name)) if !name.is_empty() && class_of(store, claim).is_none() => {
            format!("{no_match}, and there is no StorageClass {name}; add one of the two")
        }
        _ => format!("{no_match}; add one"),
    };
    bail!(Awaited::Object.because(why_not))
}

/// May be repeated: the volume's name comes from the claim's uid, and provisioners go by that name.
async fn provision(engine: &Engine, claim: &Claim) -> Result<Arc<PersistentVolume>> {
    let store = &engine.store;
    let Some(class) = class_of(store, claim) else {
        bail!(Awaited::Object.because("its StorageClass is gone"))
    };
    let wanted = claim.spec.clone().unwrap_or_default();
    ensure!(
        wanted.selector.is_none(),
        "a claim with a selector cannot be provisioned; add a PersistentVolume that matches"
    );
    let name = format!("pvc-{}", claim.uid());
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
        store.update(&claim.key(), |claim: &mut Claim| {
            let annotations = claim.metadata.annotations.get_or_insert_default();
            annotations.remove(PROVISIONING);
            annotations
                .extend(provisioning.then(|| (PROVISIONING.into(), class.provisioner.clone())));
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
        let path = local::provision(&engine.root.claims(), &name)?.to_string_lossy().into_owned();
        let spec = volume.spec.get_or_insert_default();
        spec.local = Some(LocalVolumeSource { path, fs_type: None });
        // A local volume has to name its nodes, and every node has this folder.
        let any = serde_json::json!({"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]});
        spec.node_affinity =
            serde_json::from_value(serde_json::json!({"required": {"nodeSelectorTerms": [any]}}))?;
    } else {
        let node = annotation(claim, SELECTED_NODE);
        let call =
            Provisioning::prepare((store, &engine.drivers), claim, &class, node, volume).await?;
        mark(true)?;
        volume = match call.create().await {
            Err(error) if !csi::may_have_happened(&error) => return mark(false).and(Err(error)),
            created => created?,
        };
    }
    store.create(volume)?;
    engine.events.normal(
        &claim.key(),
        "ProvisioningSucceeded",
        format_args!("created persistentvolume/{name}"),
    );
    store.require("", &name)
}

/// Applies the reclaim policy, and removes the claim last, so that a crash repeats the rest.
async fn release(engine: &Engine, claim: Arc<Claim>) -> Result<()> {
    let store = &engine.store;
    let mut volume = volume_of(store, &claim)
        .filter(|volume| claim_ref(volume).is_some_and(|bound| bound.uid.is_some()));
    if volume.is_none() && annotation(&*claim, PROVISIONING).is_some() {
        // Only a second CreateVolume can tell the id of what an unanswered one may have made.
        volume = Some(provision(engine, &claim).await?);
    }
    if let Some(volume) = volume {
        let spec = volume.spec.clone().unwrap_or_default();
        let provisioner = annotation(&*volume, PROVISIONED_BY).unwrap_or_default();
        let is_built_in = local::PROVISIONERS.contains(&provisioner)
            && volume.name() == format!("pvc-{}", claim.uid());
        let is_drivers = spec.csi.as_ref().is_some_and(|source| source.driver == provisioner);
        // What mountlet did not provision, it never deletes.
        if spec.persistent_volume_reclaim_policy.as_deref() == Some("Delete")
            && (is_built_in || is_drivers)
        {
            csi::delete((store, &engine.drivers), &volume, |name| engine.node(name).is_some())
                .await?;
            if is_built_in {
                let (claims, name) = (engine.root.claims(), volume.name().to_owned());
                tokio::task::spawn_blocking(move || local::delete(&claims, &name)).await??;
            }
            engine.forget(&volume.key())?;
        } else {
            store.update(&volume.key(), |volume| set_phase(volume, "Released"))?;
            let place = spec
                .csi
                .map(|source| format!("{} of driver {}", source.volume_handle, source.driver));
            if let Some(place) =
                place.or(spec.local.map(|source| source.path)).filter(|_| is_built_in || is_drivers)
            {
                report::notice(format_args!(
                    "{}: its reclaim policy keeps the volume {place}",
                    claim.key()
                ));
            }
        }
    }
    engine.forget(&Key::new(Kind::PersistentVolumeClaim, claim.namespace(), claim.name()))
}
