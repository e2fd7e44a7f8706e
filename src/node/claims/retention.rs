//! Deleted Mounters, Secrets and Services stay while the end of a volume or a snapshot needs them.
//! They are mostly in one file with their claims, and so are deleted together.

use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::core::v1::{
    PersistentVolume, PersistentVolumeClaim as Claim, Pod, SecretReference,
};

use super::{ClaimController, class_in_doubt, folders, provisioned_name, snapshots, volume_of};
use crate::manifest::{ClassSettings, Key, Kind, Object, Resource};
use crate::node::api_server::KEPT_FOR_CLAIMS;
use crate::node::object::{is_deleting, selects};
use crate::store::Store;
use crate::volume::csi;

/// Removes the deleted objects that no deletion waits for.
pub fn forget_unneeded(claims: &ClaimController) -> Result<()> {
    let api = &claims.api;
    let objects = KEPT_FOR_CLAIMS.into_iter().flat_map(|kind| api.store.objects(kind));
    for key in objects.filter(|it| it.metadata().deletion_timestamp.is_some()).map(|it| it.key()) {
        // An owner may have gone a moment ago.
        claims.collect_garbage()?;
        if !is_needed(&api.store, &key) {
            api.forget(&key)?;
        }
    }
    Ok(())
}

fn is_needed(store: &Store, key: &Key) -> bool {
    if let Some(Object::Service(service)) = store.object(key) {
        // Its pods stay for as long as volumes may need them.
        return store
            .list::<Pod>()
            .iter()
            .any(|pod| selects(&service, pod) && is_leaving(store, &**pod));
    }
    if key.kind == Kind::Mounter {
        let volumes = folders::leaving_volumes(store);
        return volumes
            .iter()
            .filter_map(|it| folders::attributes(it))
            .any(|it| it.mounter == key.name);
    }
    let is_deleted = |volume: &&Arc<PersistentVolume>| {
        let policy =
            volume.spec.as_ref().and_then(|it| it.persistent_volume_reclaim_policy.as_deref());
        policy == Some("Delete")
    };
    let (volumes, contents) =
        (volumes_of_leaving_claims(store), snapshots::leaving_contents(store));
    let of_volumes = volumes.iter().filter(is_deleted).filter_map(|it| csi::deletion_secret(it));
    let of_contents = contents.iter().map(|it| csi::snapshot::deletion_secret(it));
    let claims = store.list::<Claim>();
    let of_claims = claims.iter().filter_map(|it| secret_of_undoing(store, it));
    let wanted =
        SecretReference { name: Some(key.name.clone()), namespace: Some(key.namespace.clone()) };
    of_volumes.chain(of_contents).chain(of_claims).any(|secret| secret == wanted)
}

/// Returns the Secret of the CreateVolume that has to be repeated before a deleted claim can go.
fn secret_of_undoing(store: &Store, claim: &Claim) -> Option<SecretReference> {
    let class = class_in_doubt(store, claim).filter(|_| is_leaving(store, claim))?;
    ClassSettings { class: &class, claim, volume_name: &provisioned_name(claim) }
        .secret("provisioner")
        .ok()?
}

/// Returns the volumes of the claims that are being deleted, or whose owners are.
pub(super) fn volumes_of_leaving_claims(store: &Store) -> Vec<Arc<PersistentVolume>> {
    let claims = store.list::<Claim>().into_iter().filter(|claim| is_leaving(store, &**claim));
    claims.filter_map(|claim| volume_of(store, &claim)).collect()
}

fn is_leaving(store: &Store, object: &impl Resource) -> bool {
    let mut owners = object.metadata().owner_references.iter().flatten().filter_map(|owner| {
        store.object(&Key::new(Kind::from_name(&owner.kind)?, object.namespace(), &owner.name))
    });
    is_deleting(object) || owners.any(|owner| owner.metadata().deletion_timestamp.is_some())
}
