//! What follows from the Mounters: the status of each, and the tokens that kubelets have to fetch.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::storage::v1::TokenRequest;
use kube::ResourceExt;
use kube::core::PartialObjectMeta;
use serde_json::json;

use super::queue::{Next, Outcome};
use super::{Controller, requests};
use crate::driver::{MOUNTER_KEY, VOLUME_LABEL};
use crate::manifest::mounter::{DRIVER, Mounter, MounterStatus};

/// The least time between two writes of a Mounter's status.
pub const DEBOUNCE: Duration = Duration::from_secs(2);
/// Ends the volume label of a pod that only tries a new definition out.
const TRIAL: &str = "-trial";

impl Controller {
    pub(super) async fn update_status(&self, name: &str) -> Outcome {
        let Some(mounter) = self.caches.mounters.get(name) else { return Ok(Next::Done) };
        let status = status_of(&mounter, &self.caches.mounter_pods.all());
        if mounter.status.as_ref() != Some(&status) {
            let mut changes = json!({"status": status});
            // Only a null removes the old message.
            changes["status"]["message"] = status.message.into();
            requests::patch_status(&self.api(), &*mounter, changes).await?;
        }
        Ok(Next::Done)
    }

    /// The installation leaves `tokenRequests` out, so applying it again does not undo this.
    pub(super) async fn update_token_requests(&self) -> Outcome {
        let Some(driver) = self.caches.drivers.get(DRIVER) else { return Ok(Next::Done) };
        let present = driver.spec.token_requests.as_deref().unwrap_or_default();
        let wanted = token_requests(&self.caches.mounters.all(), present);
        if wanted != present {
            let changes = json!({"spec": {"tokenRequests": wanted}});
            requests::patch(&self.api(), &*driver, changes).await?;
        }
        Ok(Next::Done)
    }
}

fn status_of(mounter: &Mounter, pods: &[Arc<PartialObjectMeta<Pod>>]) -> MounterStatus {
    let name = mounter.metadata.name.as_ref();
    let own = pods.iter().filter(|pod| pod.annotations().get(MOUNTER_KEY) == name);
    let volumes = own.filter_map(|pod| pod.labels().get(VOLUME_LABEL));
    let volumes: BTreeSet<_> = volumes.filter(|it| !it.ends_with(TRIAL)).collect();
    let faults = mounter.spec.faults();
    MounterStatus {
        observed_generation: mounter.metadata.generation,
        valid: faults.is_empty(),
        message: faults.first().map(|(field, fault)| format!("spec.{field}: {fault}")),
        volumes: volumes.len() as i64,
    }
}

/// Returns a request for each audience of a valid Mounter. One that is `present` keeps the lifetime
/// that an administrator gave it.
fn token_requests(mounters: &[Arc<Mounter>], present: &[TokenRequest]) -> Vec<TokenRequest> {
    let valid = mounters.iter().filter(|it| it.spec.faults().is_empty());
    let tokens = valid.filter_map(|it| it.spec.service_account_token.as_ref());
    let audiences: BTreeSet<_> = tokens.map(|it| &it.audience).collect();
    let request_for = |audience: &String| {
        let kept = present.iter().find(|it| it.audience == *audience).cloned();
        kept.unwrap_or(TokenRequest { audience: audience.clone(), expiration_seconds: None })
    };
    audiences.into_iter().map(request_for).collect()
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::object;
    use super::*;

    fn mounter(pattern: &str, audience: &str) -> Arc<Mounter> {
        object(json!({"metadata": {"name": "m"}, "spec": {
            "image": "i", "command": ["u", "$(a)", "$(MOUNT_POINT)"], "namespaces": ["*"],
            "parameters": [{"name": "a", "pattern": pattern}],
            "serviceAccountToken": {"audience": audience},
        }}))
    }

    #[test]
    fn a_status_counts_each_volume_once() {
        let pods = [("m", "1"), ("m", "1"), ("m", "2"), ("m", "2-trial"), ("other", "3")];
        let pods = pods.map(|(mounter, volume)| {
            let metadata =
                json!({"annotations": {MOUNTER_KEY: mounter}, "labels": {VOLUME_LABEL: volume}});
            object(json!({"metadata": metadata}))
        });
        let status = status_of(&mounter("a", "x"), &pods);
        assert_eq!((status.valid, status.message, status.volumes), (true, None, 2));
        let status = status_of(&mounter("(", "x"), &[]);
        assert!(!status.valid && status.message.unwrap().starts_with("spec.parameters"));
    }

    #[test]
    fn tokens_are_requested_for_valid_mounters() {
        let mounters = [mounter("a", "y"), mounter("a", "x"), mounter("a", "y"), mounter("(", "z")];
        let present = json!([{"audience": "old"}, {"audience": "y", "expirationSeconds": 600}]);
        assert_eq!(
            json!(token_requests(&mounters, &object::<Vec<_>>(present))),
            json!([{"audience": "x"}, {"audience": "y", "expirationSeconds": 600}])
        );
    }
}
