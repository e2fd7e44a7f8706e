//! Jobs. Finished pods stay until their Job goes, so the pods are the whole count.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::batch::v1::{Job, JobCondition, JobSpec, JobStatus};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, EnvVar, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tokio::time::Instant;

use crate::manifest::{Object, Resource};
use crate::node::api_server::ApiServer;
use crate::node::folder::NodeLifetime;
use crate::node::object::{has_finished, is_deleting, is_ready, phase, remaining};
use crate::node::retry::BACKOFF;
use crate::node::template::{self, label, set_label};
use crate::store;
use crate::volume::spec_of;

const INDEX: &str = "batch.kubernetes.io/job-completion-index";
/// The pods that would tell it may be deleted when a Job fails.
const EXIT_CODE: &str = "mountlet.dev/exit-code";

/// Returns a Job's result: `None` while it runs; else 0, or its last failed container's code and the reason.
pub fn outcome(job: &Job) -> Option<(i32, String)> {
    let ended = job.status.as_ref()?.conditions.as_ref()?.first()?;
    let code = job.annotation(EXIT_CODE).and_then(|code| code.parse().ok());
    let code = if ended.type_ == "Complete" { 0 } else { code.unwrap_or(1) };
    Some((code, ended.message.clone().unwrap_or_default()))
}

/// The first container of a pod to have failed, and how. A sidecar's end does not count.
pub fn exit_code(pod: &Pod) -> Option<(&str, &ContainerStateTerminated)> {
    let failures = counted_containers(pod).filter_map(|status| {
        let ended = [&status.state, &status.last_state]
            .into_iter()
            .find_map(|state| state.as_ref()?.terminated.as_ref())?;
        (ended.exit_code != 0).then_some((status.name.as_str(), ended))
    });
    failures.min_by_key(|(_, ended)| ended.finished_at.clone())
}

fn counted_containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let init = spec_of(pod).init_containers.iter().flatten();
    let sidecars: Vec<&String> =
        init.filter(|each| each.restart_policy.is_some()).map(|each| &each.name).collect();
    let all = pod
        .status
        .iter()
        .flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    all.flatten().flatten().filter(move |status| !sidecars.contains(&&status.name))
}

/// Makes and counts the pods of a Job. Returns when it has to be looked at again, if time alone can call for that.
pub fn reconcile(
    api: &ApiServer,
    lifetime: &NodeLifetime,
    job: &Arc<Job>,
    pods: &[Arc<Pod>],
) -> Result<Option<Instant>> {
    let Some(spec) = &job.spec else { return Ok(None) };
    let in_phase =
        |wanted| pods.iter().filter(move |pod| phase(pod) == wanted && !is_deleting(&***pod));
    let (succeeded, failed) =
        (in_phase("Succeeded").count() as i32, in_phase("Failed").count() as i32);
    let active: Vec<_> = pods.iter().filter(|pod| !has_finished(pod)).collect();
    let stop_active = || active.iter().try_for_each(|pod| api.delete(&pod.key(), None));
    let status = job.status.clone().unwrap_or_default();
    if let Some(ended) = status.conditions.iter().flatten().next() {
        stop_active()?;
        return expire(api, lifetime, job, ended.last_transition_time.as_ref());
    }
    if spec.suspend == Some(true) {
        return stop_active().map(|()| None);
    }

    let start_time = status.start_time.unwrap_or_else(store::now);
    let deadline = spec
        .active_deadline_seconds
        .map(|seconds| remaining(&start_time, Duration::from_secs(seconds as u64)));
    let restarts: i32 = active.iter().map(|pod| failures_in_place(pod)).sum();
    let verdict = if failed + restarts > spec.backoff_limit.unwrap_or(6) {
        Some(("Failed", "BackoffLimitExceeded", "it has reached its backoffLimit"))
    } else if active.is_empty() && succeeded >= spec.completions.unwrap_or(1) {
        Some(("Complete", "CompletionsReached", "it has all its completions"))
    } else {
        (deadline == Some(Duration::ZERO)).then_some((
            "Failed",
            "DeadlineExceeded",
            "it has passed its activeDeadlineSeconds",
        ))
    };
    api.store.update(&job.key(), |job: &mut Job| {
        let status = job.status.insert(JobStatus {
            start_time: Some(start_time),
            active: Some(active.len() as i32).filter(|_| verdict.is_none()),
            ready: Some(active.iter().filter(|pod| is_ready(pod)).count() as i32),
            succeeded: Some(succeeded),
            failed: Some(failed),
            ..JobStatus::default()
        });
        let Some((kind, reason, message)) = verdict else { return };
        status.completion_time = (kind == "Complete").then(store::now);
        status.conditions = Some(vec![JobCondition {
            type_: kind.into(),
            status: "True".into(),
            reason: Some(reason.into()),
            message: Some(message.into()),
            last_transition_time: Some(store::now()),
            last_probe_time: None,
        }]);
        if let Some(ended) = last_failure(pods).filter(|_| kind == "Failed") {
            job.metadata
                .annotations
                .get_or_insert_default()
                .insert(EXIT_CODE.into(), ended.exit_code.to_string());
        }
    })?;
    if verdict.is_some() {
        return Ok(None);
    }

    let failed_at =
        last_failure(pods).and_then(|ended| ended.finished_at.as_ref()).filter(|_| failed > 0);
    let pause = failed_at
        .map(|at| remaining(at, BACKOFF.after(failed as u32 - 1)))
        .filter(|pause| !pause.is_zero());
    if pause.is_none() {
        add_pods(api, job, spec, pods, succeeded)?;
    }
    Ok([pause, deadline]
        .into_iter()
        .flatten()
        .min()
        .and_then(|wait| Instant::now().checked_add(wait)))
}

/// The failures of containers that are restarted within their pod.
fn failures_in_place(pod: &Pod) -> i32 {
    let is_down = |status: &ContainerStatus| {
        let waiting = status.state.as_ref().and_then(|state| state.waiting.as_ref());
        waiting.is_some_and(|waiting| waiting.reason.as_deref() == Some("CrashLoopBackOff"))
    };
    counted_containers(pod).map(|status| status.restart_count + i32::from(is_down(status))).sum()
}

fn last_failure(pods: &[Arc<Pod>]) -> Option<&ContainerStateTerminated> {
    pods.iter()
        .filter_map(|pod| Some(exit_code(pod)?.1))
        .max_by_key(|ended| ended.finished_at.clone())
}

fn add_pods(
    api: &ApiServer,
    job: &Arc<Job>,
    spec: &JobSpec,
    pods: &[Arc<Pod>],
    succeeded: i32,
) -> Result<()> {
    let parallelism = spec.parallelism.unwrap_or(1);
    // Without `completions`, the first success is the sign that the work is done.
    let to_do =
        spec.completions.map_or(if succeeded > 0 { 0 } else { parallelism }, |all| all - succeeded);
    let missing =
        to_do.min(parallelism) - pods.iter().filter(|pod| !has_finished(pod)).count() as i32;
    let taken = pods.iter().filter(|pod| phase(pod) != "Failed");
    let taken: BTreeSet<i32> = taken.filter_map(|pod| label(pod, INDEX)?.parse().ok()).collect();
    for index in (0..).filter(|index| !taken.contains(index)).take(missing.max(0) as usize) {
        let is_indexed = spec.completion_mode.as_deref() == Some("Indexed");
        let stem =
            if is_indexed { format!("{}-{index}", job.name()) } else { job.name().to_owned() };
        let mut pod = template::pod(
            &Object::Job(job.clone()),
            &spec.template,
            template::generated_name(&stem),
        );
        for prefix in ["", "batch.kubernetes.io/"] {
            set_label(&mut pod, &format!("{prefix}job-name"), job.name());
            set_label(&mut pod, &format!("{prefix}controller-uid"), job.uid());
        }
        if is_indexed {
            set_index(&mut pod, index, stem);
        }
        api.events.normal(&job.key(), "SuccessfulCreate", format_args!("created {}", pod.key()));
        api.store.create(pod)?;
    }
    Ok(())
}

fn set_index(pod: &mut Pod, index: i32, hostname: String) {
    set_label(pod, INDEX, index);
    pod.metadata.annotations.get_or_insert_default().insert(INDEX.into(), index.to_string());
    let spec = pod.spec.get_or_insert_default();
    spec.hostname = Some(hostname);
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        let variable = EnvVar {
            name: "JOB_COMPLETION_INDEX".into(),
            value: Some(index.to_string()),
            value_from: None,
        };
        container.env.get_or_insert_default().insert(0, variable);
    }
}

/// Applies `ttlSecondsAfterFinished`. A run needs the result, and removes everything soon enough.
fn expire(
    api: &ApiServer,
    lifetime: &NodeLifetime,
    job: &Job,
    ended: Option<&Time>,
) -> Result<Option<Instant>> {
    let ttl = job.spec.as_ref().and_then(|spec| spec.ttl_seconds_after_finished);
    let (Some(ttl), Some(ended), NodeLifetime::Lasting) = (ttl, ended, lifetime) else {
        return Ok(None);
    };
    match remaining(ended, Duration::from_secs(ttl as u64)) {
        Duration::ZERO => api.delete(&job.key(), None).map(|()| None),
        wait => Ok(Instant::now().checked_add(wait)),
    }
}
