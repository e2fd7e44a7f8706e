//! Claims that are folders of a Mounter's store, and what their deletion needs.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim as Claim};

use super::{class_of, retention, volume_of};
use crate::manifest::mounter::DRIVER;
use crate::manifest::mounter::attributes::{Attributes, Deletion};
use crate::manifest::mounter::volumes::{goes_with_its_claim, source};
use crate::manifest::{Kind, PROVISIONED_BY, Resource};
use crate::store::Store;

/// Tells whether the claim is, or will be, provisioned by the driver for Mounters.
pub fn is_folder(store: &Store, claim: &Claim) -> bool {
    match volume_of(store, claim) {
        Some(volume) => volume.annotation(PROVISIONED_BY) == Some(DRIVER),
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

/// Returns the volumes whose folders are to be deleted.
pub fn leaving_volumes(store: &Store) -> Vec<Arc<PersistentVolume>> {
    let mut volumes = retention::volumes_of_leaving_claims(store);
    volumes.retain(|volume| goes_with_its_claim(volume));
    volumes
}

pub(super) fn attributes(volume: &PersistentVolume) -> Option<Attributes> {
    Attributes::of(source(volume)?.volume_attributes.as_ref()?).ok()
}
