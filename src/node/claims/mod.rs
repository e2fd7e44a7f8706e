//! Claims: which class and which volume each has or could have. `controller` acts on that,
//! and on their growth and their snapshots.

mod controller;
pub mod expansion;
pub mod folders;
pub mod retention;
pub mod snapshots;
mod source;

use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::core::v1::{
    ObjectReference, PersistentVolume, PersistentVolumeClaim as Claim,
    PersistentVolumeClaimCondition as Condition,
};
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

pub use controller::ClaimController;

use super::object::is_deleting;
use crate::manifest::{IS_DEFAULT_CLASS, Key, Kind, Quantity, Resource, selector};
use crate::pending::Awaited;
use crate::store::Store;
use crate::volume::{local, requested_size};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// The annotation of a claim for which a provisioner may hold a volume that no PersistentVolume
/// names yet. It holds the class as JSON, since the call has to be repeated even if that is deleted.
/// Earlier releases wrote the provisioner's name.
const PROVISIONING: &str = "mountlet.dev/provisioning";
const BUILT_IN_CLASS: &str = "standard";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

pub fn add_built_in_class(store: &Store) -> Result<()> {
    if store.knows(&Key::new(Kind::StorageClass, "", BUILT_IN_CLASS)) {
        return Ok(());
    }
    let annotations = Some([(IS_DEFAULT_CLASS.into(), "true".into())].into());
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

fn class_name(claim: &Claim) -> Option<&str> {
    let by_field = || claim.spec.as_ref()?.storage_class_name.as_deref();
    claim.annotation("volume.beta.kubernetes.io/storage-class").or_else(by_field)
}

/// Returns a claim's class. For a claim that names none, the user's default comes before the built-in one.
fn class_of(store: &Store, claim: &Claim) -> Option<Arc<StorageClass>> {
    let mark = claim.annotation(PROVISIONING);
    if let Some(used) = mark.and_then(|it| serde_json::from_str::<Arc<StorageClass>>(it).ok()) {
        // A class that has been corrected is preferred, if its driver is the one that was called.
        let present = store.get::<StorageClass>("", used.name());
        return present.filter(|it| it.provisioner == used.provisioner).or(Some(used));
    }
    if let Some(name) = class_name(claim) {
        return store.get("", name);
    }
    // It may be the default, and another class may delete the data that it would have kept.
    if store.has_set_aside(Kind::StorageClass) {
        return None;
    }
    let defaults = store
        .list::<StorageClass>()
        .into_iter()
        .filter(|class| class.annotation(IS_DEFAULT_CLASS) == Some("true"));
    defaults.max_by_key(|class| {
        (class.name() != BUILT_IN_CLASS, class.metadata.creation_timestamp.clone())
    })
}

/// Returns the class of a claim whose CreateVolume may have been carried out, and has no answer.
pub fn class_in_doubt(store: &Store, claim: &Claim) -> Option<Arc<StorageClass>> {
    claim.annotation(PROVISIONING).and_then(|_| class_of(store, claim))
}

fn provisioned_name(claim: &Claim) -> String {
    format!("pvc-{}", claim.uid())
}

fn condition(kind: &str, message: impl Into<String>) -> Condition {
    let (type_, status, message) = (kind.into(), "True".into(), Some(message.into()));
    Condition { type_, status, message, ..Default::default() }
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

/// Returns where a volume's data is, if it is in a folder or with a CSI driver.
pub fn place_of(volume: &PersistentVolume) -> Option<String> {
    let spec = volume.spec.as_ref()?;
    let with_driver =
        spec.csi.as_ref().map(|csi| format!("{} of driver {}", csi.volume_handle, csi.driver));
    with_driver.or_else(|| Some(spec.local.as_ref()?.path.clone()))
}

/// Returns the volume that is bound to a claim, or kept for it.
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

/// Returns the free volumes that would do, smallest first. A claim with no class may take one with none.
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
