//! A claim's data source: the claim that it clones, or the snapshot that it restores.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::PersistentVolumeClaim as Claim;

use super::{PROVISIONING, not_bound, volume_of};
use crate::csi::wire;
use crate::manifest::snapshot::{self, VolumeSnapshot, VolumeSnapshotContent};
use crate::manifest::{Key, Kind, Object, Quantity, Resource};
use crate::node::object::{granted_size, is_bound, is_deleting};
use crate::pending::Awaited;
use crate::store::Store;
use crate::volume::{csi, requested_size};

const ALLOW_MODE_CHANGE: &str = "snapshot.storage.kubernetes.io/allow-volume-mode-change";

/// What a driver fills a new volume from.
pub struct Source {
    pub content: wire::VolumeContentSource,
    /// The node whose controller has it.
    pub node: Option<String>,
    driver: String,
    size: Option<Quantity>,
    /// The volume mode that a copy has to have.
    mode: Option<String>,
    is_deleting: bool,
}

/// Returns the source of a claim that `driver` is to provision, once it can be copied.
pub fn resolve(store: &Store, claim: &Claim, driver: &str) -> Result<Option<Source>> {
    let Some(key) = key_of(claim)? else { return Ok(None) };
    ensure_no_circle(store, claim)?;
    let source = match key.kind {
        Kind::VolumeSnapshot => of_snapshot(store, &key)?,
        _ => of_claim(store, &key)?,
    };
    // A call that may have begun has to be repeated, and its source stays until then.
    if claim.annotation(PROVISIONING).is_some() {
        return Ok(Some(source));
    }
    let mode = claim.spec.as_ref().and_then(|spec| spec.volume_mode.as_deref());
    let obstacle = match (source.size, &source.mode) {
        _ if source.is_deleting => "is being deleted".to_owned(),
        _ if source.driver != driver => {
            format!("belongs to the CSI driver {}; use a StorageClass of that", source.driver)
        }
        (Some(size), _) if requested_size(claim) < Some(size) => {
            format!("has {size}; request at least that")
        }
        (_, Some(its)) if its != mode.unwrap_or("Filesystem") => {
            format!("has volumeMode: {its}; give the claim the same")
        }
        _ => return Ok(Some(source)),
    };
    bail!(Awaited::Object.because(format!("its source {key} {obstacle}")))
}

/// Fails while a driver may be copying from `source`.
pub fn ensure_unused(store: &Store, source: &Key) -> Result<()> {
    let claims = store.list::<Claim>();
    let mut copies = claims.iter().filter(|claim| claim.annotation(PROVISIONING).is_some());
    match copies.find(|claim| key_of(claim).ok().flatten().as_ref() == Some(source)) {
        Some(copy) if copy.key() != *source => {
            Err(Awaited::Claim(copy.key()).because(format!("{} is being made from it", copy.key())))
        }
        _ => Ok(()),
    }
}

fn key_of(claim: &Claim) -> Result<Option<Key>> {
    let spec = claim.spec.clone().unwrap_or_default();
    let by_reference =
        spec.data_source_ref.map(|it| (it.api_group, it.kind, it.name, it.namespace));
    let local = spec.data_source.map(|it| (it.api_group, it.kind, it.name, None));
    let Some((group, kind, name, namespace)) = local.or(by_reference) else { return Ok(None) };
    ensure!(
        namespace.is_none_or(|it| it.is_empty() || it == claim.namespace()),
        "a dataSourceRef in another namespace needs a cluster; put the claim beside its source"
    );
    let kind = match (group.as_deref().unwrap_or_default(), kind.as_str()) {
        ("", "PersistentVolumeClaim") => Kind::PersistentVolumeClaim,
        (snapshot::GROUP, "VolumeSnapshot") => Kind::VolumeSnapshot,
        _ => bail!("a dataSource of kind {kind} needs a cluster; use a claim or a VolumeSnapshot"),
    };
    Ok(Some(Key::new(kind, claim.namespace(), &name)))
}

/// Refuses a claim that would wait for itself.
fn ensure_no_circle(store: &Store, claim: &Claim) -> Result<()> {
    let awaited = |key: &Key| match store.object(key)? {
        Object::PersistentVolumeClaim(it) if !is_bound(&it) => key_of(&it).ok()?,
        Object::VolumeSnapshot(it) if !it.is_ready() => it.claim(),
        _ => None,
    };
    let mut seen = BTreeSet::new();
    let chain = std::iter::successors(awaited(&claim.key()), awaited);
    if chain.take_while(|key| seen.insert(key.clone())).any(|key| key == claim.key()) {
        bail!(Awaited::Object.because("it would be a copy of itself; correct its dataSource"));
    }
    Ok(())
}

fn of_claim(store: &Store, key: &Key) -> Result<Source> {
    let original = store.require::<Claim>(&key.namespace, &key.name)?;
    let volume = volume_of(store, &original).filter(|_| is_bound(&original));
    let volume = volume.ok_or_else(|| not_bound(&original))?;
    let spec = volume.spec.clone().unwrap_or_default();
    let source = spec.csi.with_context(|| {
        format!("its source {key} is not a CSI driver's; copy its files with a pod instead")
    })?;
    let volume_source = Some(wire::VolumeSource { volume_id: source.volume_handle });
    Ok(Source {
        content: wire::VolumeContentSource { snapshot: None, volume: volume_source },
        node: csi::home(&*volume).map(String::from),
        driver: source.driver,
        // A driver may have given more than was asked for, and will do so again.
        size: requested_size(&original).min(granted_size(&original)),
        mode: spec.volume_mode,
        is_deleting: is_deleting(&*original),
    })
}

fn of_snapshot(store: &Store, key: &Key) -> Result<Source> {
    let snapshot = store.require::<VolumeSnapshot>(&key.namespace, &key.name)?;
    if !snapshot.is_ready() {
        let error = snapshot.status.clone().and_then(|status| status.error?.message);
        let cause = error.map(|cause| format!(": {cause}")).unwrap_or_default();
        bail!(Awaited::Claim(key.clone()).because(format!("{key} is not ready{cause}")));
    }
    let content = store.require::<VolumeSnapshotContent>("", &snapshot.content().name)?;
    let snapshot_id = content.handle().cloned().unwrap_or_default();
    let may_change = content.annotation(ALLOW_MODE_CHANGE) == Some("true");
    Ok(Source {
        content: wire::VolumeContentSource {
            snapshot: Some(wire::SnapshotSource { snapshot_id }),
            volume: None,
        },
        node: csi::home(&*content).map(String::from),
        driver: content.spec.driver.clone(),
        size: content.status.as_ref().and_then(|it| it.restore_size).map(Quantity::of_bytes),
        mode: content.spec.source_volume_mode.clone().filter(|_| !may_change),
        is_deleting: is_deleting(&*snapshot),
    })
}
