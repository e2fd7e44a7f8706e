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
use crate::driver::{AUDIENCE_ANNOTATION, count_volumes};
use crate::manifest::mounter::{DRIVER, Mounter, MounterStatus};

/// The least time between two writes of a Mounter's status.
pub const DEBOUNCE: Duration = Duration::from_secs(2);

impl Controller {
    pub(super) async fn update_status(&self, name: &str) -> Outcome {
        self.drivers.wake(DRIVER);
        let Some(mounter) = self.caches.mounters.get(name) else { return Ok(Next::Done) };
        let status = status_of(&mounter, &self.caches.mounter_pods.all());
        if mounter.status.as_ref().is_none_or(|shown| is_news(shown, &status)) {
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
        let wanted =
            token_requests(&self.caches.mounters.all(), &self.caches.mounter_pods.all(), present);
        if wanted != present {
            let changes = json!({"spec": {"tokenRequests": wanted}});
            requests::patch(&self.api(), &*driver, changes).await?;
        }
        Ok(Next::Done)
    }
}

fn status_of(mounter: &Mounter, pods: &[Arc<PartialObjectMeta<Pod>>]) -> MounterStatus {
    let faults = mounter.spec.faults();
    MounterStatus {
        observed_generation: mounter.metadata.generation,
        valid: faults.is_empty(),
        message: faults.first().map(|(field, fault)| format!("spec.{field}: {fault}")),
        volumes: count_volumes(pods.iter().map(|pod| &pod.metadata), &mounter.name_any()),
    }
}

/// Tells whether a status is worth a write, which every node's watch gets. So a count is only kept
/// to within 1%.
fn is_news(shown: &MounterStatus, now: &MounterStatus) -> bool {
    *shown != MounterStatus { volumes: shown.volumes, ..now.clone() }
        || 100 * shown.volumes.abs_diff(now.volumes) > now.volumes.unsigned_abs()
}

/// Returns a request for each audience of a valid Mounter or of a running volume. One that is
/// `present` keeps the lifetime that an administrator gave it.
fn token_requests(
    mounters: &[Arc<Mounter>],
    pods: &[Arc<PartialObjectMeta<Pod>>],
    present: &[TokenRequest],
) -> Vec<TokenRequest> {
    let valid = mounters.iter().filter(|it| it.spec.faults().is_empty());
    let tokens = valid.filter_map(|it| it.spec.service_account_token.as_ref());
    let in_use = pods.iter().filter_map(|pod| pod.annotations().get(AUDIENCE_ANNOTATION));
    let audiences: BTreeSet<_> = tokens.map(|it| &it.audience).chain(in_use).collect();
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
    use crate::driver::VOLUME_LABEL;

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
                json!({"annotations": {"mountlet.dev/mounter": mounter}, "labels": {VOLUME_LABEL: volume}});
            object(json!({"metadata": metadata}))
        });
        let status = status_of(&mounter("a", "x"), &pods);
        assert_eq!((status.valid, status.message, status.volumes), (true, None, 2));
        let status = status_of(&mounter("(", "x"), &[]);
        assert!(!status.valid && status.message.unwrap().starts_with("spec.parameters"));
    }

    #[test]
    fn a_large_count_is_not_written_for_each_volume() {
        let count = |volumes| MounterStatus { volumes, ..Default::default() };
        let changes = [(0, 0), (1, 0), (98, 99), (5000, 5010), (5000, 5100)];
        assert_eq!(
            changes.map(|(a, b)| is_news(&count(a), &count(b))),
            [false, true, true, false, true]
        );
    }

    #[test]
    fn tokens_are_requested_for_valid_mounters() {
        let mounters = [mounter("a", "y"), mounter("a", "x"), mounter("a", "y"), mounter("(", "z")];
        let present = json!([{"audience": "old"}, {"audience": "y", "expirationSeconds": 600}]);
        let running = object(json!({"metadata": {"annotations": {AUDIENCE_ANNOTATION: "w"}}}));
        assert_eq!(
            json!(token_requests(&mounters, &[running], &object::<Vec<_>>(present))),
            json!([{"audience": "w"}, {"audience": "x"}, {"audience": "y", "expirationSeconds": 600}])
        );
    }
}
