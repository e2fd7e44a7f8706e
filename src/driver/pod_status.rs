//! What a mounter pod's status says.

use k8s_openapi::api::core::v1::{Pod, PodCondition};

use super::SERVING;
use crate::mounter::Progress;

/// The kubelet's reasons for a container that waits, by what they mean.
const PULL_FAILURES: [&str; 7] = [
    "ErrImagePull",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "ImageInspectError",
    "InvalidImageName",
    "RegistryUnavailable",
    "SignatureValidationFailed",
];
const START_FAILURES: [&str; 6] = [
    "CreateContainerConfigError",
    "CreateContainerError",
    "PostStartHookError",
    "PreCreateHookError",
    "PreStartHookError",
    "RunContainerError",
];
/// The kubelet's reason for a pod that it does not admit is this and the resource's name.
const LACK_OF: &str = "OutOf";

/// Returns what a pod's status says about a supervisor that has not called yet.
pub fn progress(pod: Option<&Pod>) -> Option<Progress> {
    trouble(pod).map(Progress::Lost).or_else(|| Some(Progress::Delayed(delay(pod)?.to_owned())))
}

pub fn has_started(pod: &Pod) -> bool {
    let containers = pod.status.iter().flat_map(|it| it.container_statuses.iter().flatten());
    let mut states = containers.filter_map(|container| container.state.as_ref());
    states.any(|state| state.running.is_some() || state.terminated.is_some())
}

/// Returns why the pod will not come to run a supervisor, if it will not.
fn trouble(pod: Option<&Pod>) -> Option<String> {
    let Some(pod) = pod else { return Some("was deleted".to_owned()) };
    let text = |field: &Option<String>| field.as_deref().unwrap_or_default().trim().to_owned();
    let status = pod.status.as_ref()?;
    let state = status.container_statuses.iter().flatten().find_map(|it| it.state.as_ref());
    let (phase, reason, message) =
        (text(&status.phase), text(&status.reason), text(&status.message));
    if reason.starts_with(LACK_OF) {
        return Some(format!("does not fit on the node: {message}"));
    }
    if phase == "Failed" && !reason.is_empty() {
        return Some(format!("has failed: {reason}: {message}"));
    }
    if let Some(end) = state.and_then(|state| state.terminated.as_ref()) {
        let (reason, code, message) = (text(&end.reason), end.exit_code, text(&end.message));
        return Some(format!("has ended: {reason} (exit code {code}) {message}").trim().to_owned());
    }
    if matches!(phase.as_str(), "Failed" | "Succeeded") {
        return Some("has ended".to_owned());
    }
    let waiting = state?.waiting.as_ref()?;
    let (reason, message) = (text(&waiting.reason), text(&waiting.message));
    if PULL_FAILURES.contains(&&*reason) {
        Some(format!("cannot pull its image: {reason}: {message}"))
    } else {
        START_FAILURES.contains(&&*reason).then(|| format!("cannot start: {reason}: {message}"))
    }
}

/// Returns what a pod that may yet start is waiting for, if it says.
fn delay(pod: Option<&Pod>) -> Option<&str> {
    let state = pod?.status.as_ref()?.container_statuses.as_ref()?.first()?.state.as_ref()?;
    let waiting = state.waiting.as_ref()?;
    waiting.message.as_deref().or(waiting.reason.as_deref())
}

/// Returns the reason why a pod has been evicted or preempted, if it has.
pub fn eviction(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let mut conditions = status.conditions.iter().flatten();
    let disruption = conditions.find(|it| it.type_ == "DisruptionTarget" && it.status == "True");
    match disruption {
        Some(it) => Some(format!("{}: {}", it.reason.as_ref()?, it.message.as_ref()?)),
        None => status.message.clone().filter(|_| status.reason.as_deref() == Some("Evicted")),
    }
}

/// Returns the condition that a mounter pod's readiness gate waits for.
pub fn serving(trouble: Option<&str>) -> PodCondition {
    PodCondition {
        type_: SERVING.to_owned(),
        status: if trouble.is_some() { "False" } else { "True" }.to_owned(),
        message: Some(trouble.unwrap_or("the volume is served").to_owned()),
        last_transition_time: Some(crate::store::now()),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_that_will_not_run_is_explained() {
        let waiting = |reason| {
            let state = json!({"waiting": {"reason": reason, "message": "m"}});
            json!({"phase": "Pending", "containerStatuses": [{"state": state}]})
        };
        for (status, expected) in [
            (waiting("ContainerCreating"), None),
            (json!({"phase": "Running"}), None),
            (waiting("ErrImagePull"), Some("cannot pull its image: ErrImagePull: m")),
            (waiting("CreateContainerError"), Some("cannot start: CreateContainerError: m")),
            (
                json!({"phase": "Failed", "reason": "OutOfcpu", "message": "m"}),
                Some("does not fit on the node: m"),
            ),
        ] {
            let pod = serde_json::from_value(json!({"status": status})).unwrap();
            assert_eq!(trouble(Some(&pod)).as_deref(), expected);
        }
    }

    #[test]
    fn an_eviction_is_told_from_other_ends() {
        let disruption =
            json!({"type": "DisruptionTarget", "status": "True", "reason": "R", "message": "m"});
        for (status, expected) in [
            (json!({"phase": "Failed", "reason": "Evicted", "message": "m"}), Some("m")),
            (json!({"phase": "Running", "conditions": [disruption]}), Some("R: m")),
            (json!({"phase": "Failed", "reason": "OutOfcpu", "message": "m"}), None),
        ] {
            let pod = serde_json::from_value(json!({"status": status})).unwrap();
            assert_eq!(eviction(&pod).as_deref(), expected);
        }
    }
}
