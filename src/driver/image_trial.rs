//! Gets an update's image onto the node while the old utility still serves. Otherwise
//! applications would wait for the pull, and their calls fail if that is slow.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, Pod};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Backend, pod, pod_status};
use crate::log::OrLog;
use crate::mounter::Progress;

const PULL_TIME: Duration = Duration::from_secs(600);

pub fn is_needed(running: &Pod, next: &Pod) -> bool {
    let image = |pod| container(pod).map(|it| &it.image);
    image(running) != image(next)
        || container(next).is_some_and(|it| it.image_pull_policy.as_deref() == Some("Always"))
}

fn container(pod: &Pod) -> Option<&Container> {
    pod.spec.as_ref()?.containers.first()
}

/// Runs a pod that has the image of `next`, and does nothing. It goes also if this is dropped.
pub async fn run(backend: Arc<dyn Backend>, next: Pod) -> Result<(), String> {
    let (pod, dropped) = (pod::trial_of(next), CancellationToken::new());
    let _guard = dropped.clone().drop_guard();
    let trial = async move {
        let name = pod.metadata.name.clone().unwrap_or_default();
        let mut verdict = Err("its image has not been pulled within 10 minutes".to_owned());
        match backend.create_pod(pod).await {
            Err(error) => verdict = Err(format!("cannot create a pod: {error:#}")),
            Ok(()) => {
                let mut is_decided = |pod: Option<&Pod>| {
                    verdict = match pod_status::progress(pod) {
                        _ if pod.is_some_and(pod_status::has_started) => Ok(()),
                        Some(Progress::Lost(how)) => Err(format!("a pod with the change {how}")),
                        _ => return false,
                    };
                    true
                };
                let watch = timeout(PULL_TIME, backend.watch_pod(&name, &mut is_decided));
                dropped.run_until_cancelled(watch).await;
            }
        }
        backend.delete_pod(&name).await.or_warn("delete the pod that has pulled an image");
        verdict
    };
    tokio::spawn(trial).await.map_err(|error| error.to_string())?
}

/// Deletes the pods of an earlier process's trials.
pub async fn delete_leftovers(backend: Arc<dyn Backend>) {
    for pod in backend.pods().await {
        if pod::volume_of(&pod).is_some_and(|id| id.ends_with(pod::TRIAL_SUFFIX)) {
            let name = pod.metadata.name.as_deref().unwrap_or_default();
            backend.delete_pod(name).await.or_warn("delete the pod that has pulled an image");
        }
    }
}
