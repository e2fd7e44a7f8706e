//! Giving a claim the larger size that it asks for. Sizes are not enforced, so only numbers change.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::apimachinery::pkg::api::resource;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::queue::{Next, Outcome};
use super::{Controller, requests, volume};
use crate::manifest::Quantity;

/// Returns the request of a bound claim that has less.
pub fn wanted_size(claim: &PersistentVolumeClaim) -> Option<&resource::Quantity> {
    let status = claim.status.as_ref().filter(|it| it.phase.as_deref() == Some("Bound"))?;
    let wanted = storage(&claim.spec.as_ref()?.resources.as_ref()?.requests)?;
    (Quantity::of(wanted) > Quantity::of(storage(&status.capacity)?)).then_some(wanted)
}

fn storage(amounts: &Option<BTreeMap<String, resource::Quantity>>) -> Option<&resource::Quantity> {
    amounts.as_ref()?.get("storage")
}

impl Controller {
    pub(super) async fn expand(&self, claim: &PersistentVolumeClaim) -> Outcome {
        let name = claim.spec.as_ref().and_then(|it| it.volume_name.as_deref());
        let volume = name.and_then(|name| self.caches.volumes.get(name));
        let volume =
            volume.filter(|it| volume::claim_of(it).is_some_and(|it| it.uid == claim.metadata.uid));
        let (Some(volume), Some(wanted)) = (volume, wanted_size(claim)) else {
            return Ok(Next::Done);
        };
        let present = volume.spec.as_ref().and_then(|it| storage(&it.capacity));
        let enough = present.filter(|it| Quantity::of(it) >= Quantity::of(wanted));
        let size = enough.unwrap_or(wanted);
        let capacity = json!({"capacity": {"storage": size}});
        let claims = Api::namespaced(self.client.clone(), &claim.namespace().unwrap_or_default());
        let grow = async {
            if enough.is_none() {
                requests::patch(&self.api(), &*volume, json!({"spec": capacity})).await?;
            }
            requests::patch_status(&claims, claim, json!({"status": capacity})).await
        };
        if let Err(error) = grow.await {
            if !error.is::<requests::Outdated>() {
                self.events.warn(claim, "VolumeResizeFailed", &format!("{error:#}")).await;
            }
            return Err(error);
        }
        let note = format!("the size is now {}; mountlet does not enforce it", size.0);
        self.events.tell(claim, "VolumeResizeSuccessful", &note).await;
        Ok(Next::Done)
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::object;
    use super::*;

    #[test]
    fn only_a_bound_claim_that_has_less_grows() {
        for (phase, request, grows) in [
            ("Bound", "2Gi", true),
            ("Bound", "1024Mi", false),
            ("Bound", "900M", false),
            ("Lost", "2Gi", false),
        ] {
            let claim = object(json!({
                "spec": {"resources": {"requests": {"storage": request}}},
                "status": {"phase": phase, "capacity": {"storage": "1Gi"}},
            }));
            assert_eq!(wanted_size(&claim).is_some(), grows, "{phase} {request}");
        }
    }
}
