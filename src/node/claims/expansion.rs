//! A claim's growth: the controller's step, and what the status says of the nodes' step.
//!
//! The request itself is the record of intent, and both calls can be repeated.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{
    PersistentVolume, PersistentVolumeClaim as Claim, PersistentVolumeClaimStatus,
};
use k8s_openapi::api::storage::v1::StorageClass;

use super::{ClaimController, class_of, condition, volume_of};
use crate::manifest::{Key, Object, Quantity, Resource};
use crate::node::api_server::ApiServer;
use crate::node::object::{NODE_STEP_IS_DUE, granted_size, has_driver, size_due_on_node};
use crate::node::reservations::Reserved;
use crate::pending::Awaited;
use crate::store::Store;
use crate::volume::csi::Resizer;
use crate::volume::requested_size;

const STORAGE: &str = "storage";

/// Refuses a claim that asks for more than its volume can be given. `beside` is what is applied
/// with it.
pub fn check_growth(store: &Store, object: &Object, beside: &[Object]) -> Result<()> {
    let Object::PersistentVolumeClaim(asked) = object else { return Ok(()) };
    let Some(present) = store.get::<Claim>(asked.namespace(), asked.name()) else { return Ok(()) };
    let is_changed = requested_size(&present) != requested_size(asked);
    // A CreateVolume that may have been carried out can only be repeated as it was.
    ensure!(
        !is_changed || present.annotation(super::PROVISIONING).is_none(),
        "the volume of {} is being created; change its size when it is bound",
        asked.key()
    );
    if !is_changed || !outgrows(&present, asked) {
        return Ok(());
    }
    let mut classes = beside.iter().filter_map(StorageClass::from_object);
    let class = classes.find(|class| Some(class.name()) == super::class_name(&present)).cloned();
    let obstacle = match class.or_else(|| class_of(store, &present)) {
        _ if !volume_of(store, &present).is_some_and(|volume| has_driver(&volume)) => {
            "mountlet expands no volume but a CSI driver's; keep its size, or copy its files to a \
             new claim"
        }
        Some(class) if class.allow_volume_expansion == Some(true) => return Ok(()),
        _ => "its StorageClass has no allowVolumeExpansion: true; add that",
    };
    bail!("{} asks for more than its volume has, and {obstacle}", asked.key())
}

/// Tells whether `asked` requests more than the controller has given the volume of `present`.
fn outgrows(present: &Claim, asked: &Claim) -> bool {
    granted_size(present).zip(requested_size(asked)).is_some_and(|(has, asks)| asks > has)
}

/// Tells whether the controller has yet to expand the claim's volume. One that was kept for a claim
/// may be smaller from the start.
pub fn is_due(store: &Store, claim: &Claim) -> bool {
    outgrows(claim, claim)
        && class_of(store, claim).is_some_and(|class| class.allow_volume_expansion == Some(true))
        && volume_of(store, claim).is_some_and(|volume| has_driver(&volume))
}

/// Returns Kubernetes's conditions for a claim that grows.
pub(super) fn conditions(store: &Store, claim: &Claim) -> impl Iterator<Item = super::Condition> {
    let resizing =
        is_due(store, claim).then(|| condition("Resizing", "its volume is being expanded"));
    let pending = size_due_on_node(claim).map(|_| {
        condition("FileSystemResizePending", "its expansion ends on the node of a pod that uses it")
    });
    resizing.into_iter().chain(pending)
}

/// Gives a claim its new capacity, once a node has done its step.
pub fn finish(api: &ApiServer, key: &Key, size: Quantity) -> Result<()> {
    api.store.update(key, |claim: &mut Claim| {
        let is_last = size_due_on_node(claim).is_none_or(|due| due <= size);
        let status = claim.status.get_or_insert_default();
        let capacity = status.capacity.get_or_insert_default();
        if capacity.get(STORAGE).is_none_or(|has| Quantity::of(has) < size) {
            capacity.insert(STORAGE.into(), size.into());
        }
        if is_last {
            (status.allocated_resources, status.allocated_resource_statuses) = (None, None);
            status.conditions = None;
        }
    })?;
    api.events.normal(key, "VolumeResizeSuccessful", format_args!("its volume has {size} now"));
    Ok(())
}

impl ClaimController {
    pub(super) async fn expand(&self, claim: Arc<Claim>) -> Result<()> {
        let (store, key) = (&self.api.store, claim.key());
        let Some(asked) = requested_size(&claim).filter(|_| is_due(store, &claim)) else {
            return Ok(());
        };
        let volume = volume_of(store, &claim).context("its volume has gone")?;
        let driver = volume.spec.clone().and_then(|spec| spec.csi).unwrap_or_default().driver;
        let resizer = Resizer::find(&self.drivers, &driver, self.home(&*volume)).await?;
        let user = self.reservations.holders(&Reserved::Claim(key.clone())).pop();
        if let Some(user) = user.filter(|_| resizer.is_offline_only()) {
            bail!(Awaited::OtherPod(user.uid).because(format!(
                "the CSI driver {driver} expands only volumes that are not in use; stop {}",
                user.pod
            )));
        }
        let expanded = resizer.expand(store, &self.drivers, &volume, asked.value()).await?;
        let size = if expanded.bytes == asked.value() {
            asked
        } else {
            Quantity::of_bytes(expanded.bytes)
        };
        let amounts = Some([(STORAGE.to_owned(), size.into())].into());
        store.update(&volume.key(), |volume: &mut PersistentVolume| {
            volume.spec.get_or_insert_default().capacity.clone_from(&amounts);
        })?;
        if !expanded.needs_node {
            return finish(&self.api, &key, size);
        }
        store.update(&key, |claim: &mut Claim| {
            claim.status = Some(PersistentVolumeClaimStatus {
                allocated_resources: amounts,
                allocated_resource_statuses: Some(
                    [(STORAGE.into(), NODE_STEP_IS_DUE.into())].into(),
                ),
                ..claim.status.take().unwrap_or_default()
            });
        })
    }
}
