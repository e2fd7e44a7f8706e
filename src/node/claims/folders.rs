//! Claims that are folders of a Mounter's store, and what their deletion needs.

use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim as Claim};

use super::{ClaimController, annotation, class_of, volume_of};
use crate::manifest::mounter::DRIVER;
use crate::manifest::mounter::attributes::{Attributes, Deletion};
use crate::manifest::mounter::volumes::{goes_with_its_claim, source};
use crate::manifest::{Key, Kind, PROVISIONED_BY, Resource};
use crate::node::object::is_deleting;
use crate::store::Store;

/// Tells whether the claim is, or will be, provisioned by the driver for Mounters.
pub fn is_folder(store: &Store, claim: &Claim) -> bool {
    match volume_of(store, claim) {
        Some(volume) => annotation(&*volume, PROVISIONED_BY) == Some(DRIVER),
        None => class_of(store, claim).is_some_and(|class| class.provisioner == DRIVER),
    }
}

/// Tells whether a volume's folder may go, or is another PersistentVolume's too.
pub fn deletion_of(store: &Store, own: &Attributes) -> Deletion {
    let leaving = leaving_volumes(store);
    let mut others = store.list::<PersistentVolume>();
    others.retain(|it| leaving.iter().all(|leaves| leaves.name() != it.name()));
    let mut others = others.iter().filter_map(|it| attributes(it));
    let is_held = others.any(|other| other.holder != own.holder && other.overlaps(own));
    if is_held || store.has_set_aside(Kind::PersistentVolume) {
        Deletion::Hold
    } else {
        Deletion::Folder
    }
}

pub fn is_retained(store: &Store, own: &Attributes) -> bool {
    let volume = own.holder.as_ref().and_then(|name| store.get::<PersistentVolume>("", name));
    volume.is_some_and(|volume| !goes_with_its_claim(&volume))
}

/// Removes the deleted Mounters and Secrets that no deletion of a folder waits for. They are mostly
/// in one file with their claims.
pub fn forget_unneeded(claims: &ClaimController) -> Result<()> {
    let api = &claims.api;
    let objects =
        [Kind::Mounter, Kind::Secret].into_iter().flat_map(|kind| api.store.objects(kind));
    for key in objects.filter(|it| it.metadata().deletion_timestamp.is_some()).map(|it| it.key()) {
        // An owner may have gone a moment ago.
        claims.collect_garbage()?;
        let needs_it = |volume: &Arc<PersistentVolume>| match key.kind {
            Kind::Mounter => attributes(volume).is_some_and(|it| it.mounter == key.name),
            _ => secret_of(volume).as_ref() == Some(&key),
        };
        if !leaving_volumes(&api.store).iter().any(needs_it) {
            api.forget(&key)?;
        }
    }
    Ok(())
}

/// Returns the volumes whose folders are to be deleted, as their claims or those claims' owners are.
pub fn leaving_volumes(store: &Store) -> Vec<Arc<PersistentVolume>> {
    let goes = |claim: &Claim| {
        let mut owners = claim.metadata.owner_references.iter().flatten().filter_map(|owner| {
            store.object(&Key::new(Kind::from_name(&owner.kind)?, claim.namespace(), &owner.name))
        });
        is_deleting(claim) || owners.any(|owner| owner.metadata().deletion_timestamp.is_some())
    };
    let claims = store.list::<Claim>().into_iter().filter(|claim| goes(claim));
    claims
        .filter_map(|claim| volume_of(store, &claim))
        .filter(|it| goes_with_its_claim(it))
        .collect()
}

fn attributes(volume: &PersistentVolume) -> Option<Attributes> {
    Attributes::of(source(volume)?.volume_attributes.as_ref()?).ok()
}

fn secret_of(volume: &PersistentVolume) -> Option<Key> {
    let secret = volume.spec.as_ref()?.csi.as_ref()?.node_publish_secret_ref.as_ref()?;
    Some(Key::new(Kind::Secret, secret.namespace.as_ref()?, secret.name.as_ref()?))
}
