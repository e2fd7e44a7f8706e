//! Jobs and CronJobs.

use k8s_openapi::api::batch::v1::{CronJob, JobSpec, PodFailurePolicyRule, SuccessPolicy};

use super::format::Format;
use super::{meta, pod, schedule, workload};
use crate::manifest::field::Field;
use crate::manifest::{items, text_of};

/// Validates a Job's spec. `root` is the Job.
pub fn job(job: &JobSpec, name: &str, root: &Field) {
    let at = root.child("spec");
    spec(job, &at);
    match (&job.selector, job.manual_selector == Some(true)) {
        (Some(selector), true) => workload::selects(selector, &job.template, &at),
        (None, true) => at.child("selector").refuse("required when manualSelector is true"),
        (Some(selector), false) if *selector != Default::default() => {
            at.child("selector")
                .refuse_with("is generated", "remove it, or set manualSelector: true");
        }
        (_, false) => generated_labels(job, name, root),
    }
    if let ("Indexed", Some(count @ 1..)) = (text_of(&job.completion_mode), job.completions) {
        let fits = Format::Label.allows(&format!("{name}-{}", count - 1));
        root.child("metadata.name").refuse_if(!fits, "with an index added, must be a host name");
    }
}

fn generated_labels(job: &JobSpec, name: &str, root: &Field) {
    root.child("metadata.name")
        .reported_at(&root.child("spec.template.labels"))
        .refuse_if(name.len() > 63, "must not exceed 63 characters, as it becomes a label");
    let labels = job.template.metadata.iter().flat_map(|metadata| metadata.labels.iter().flatten());
    for (key, value) in labels {
        let at = root.child("spec.template.metadata.labels").index(key);
        match key.strip_prefix("batch.kubernetes.io/").unwrap_or(key) {
            "job-name" => at.refuse_if(value != name, "must be the name of the Job"),
            "controller-uid" => at.refuse_with("is generated", "remove it"),
            _ => {}
        }
    }
}

pub fn cron_job(cron_job: &CronJob, at: &Field) {
    meta::object(&cron_job.metadata, Format::Subdomain, at);
    let is_long = text_of(&cron_job.metadata.name).len() > 52;
    at.child("metadata.name").refuse_if(is_long, "must not exceed 52 characters");
    let (Some(cron), at) = (&cron_job.spec, at.child("spec")) else { return };
    if at.child("schedule").required(&cron.schedule) && !schedule::is_valid(&cron.schedule) {
        let cure = "write minute, hour, day, month and weekday, as in \"*/5 * * * *\"";
        at.child("schedule").refuse_with("is not a cron schedule", cure);
    }
    at.child("concurrencyPolicy")
        .one_of_if_set(&cron.concurrency_policy, &["Allow", "Forbid", "Replace"]);
    at.child("startingDeadlineSeconds").at_least(cron.starting_deadline_seconds, 0);
    at.child("successfulJobsHistoryLimit").at_least(cron.successful_jobs_history_limit, 0);
    at.child("failedJobsHistoryLimit").at_least(cron.failed_jobs_history_limit, 0);
    let (Some(job), at) = (&cron.job_template.spec, at.child("jobTemplate.spec")) else { return };
    spec(job, &at);
    at.child("selector").refuse_if(job.selector.is_some(), "is generated, and cannot be set");
    at.child("manualSelector").refuse_if(job.manual_selector == Some(true), "cannot be true");
}

fn spec(job: &JobSpec, at: &Field) {
    // Failures are counted by pod, so a container must not restart in place.
    let restart_policies: &[&str] =
        if job.pod_failure_policy.is_some() { &["Never"] } else { &["Never", "OnFailure"] };
    pod::template(&job.template, restart_policies, &at.child("template"));
    at.child("parallelism").at_least(job.parallelism, 0);
    at.child("completions").at_least(job.completions, 0);
    at.child("activeDeadlineSeconds").at_least(job.active_deadline_seconds, 0);
    at.child("backoffLimit").at_least(job.backoff_limit, 0);
    at.child("ttlSecondsAfterFinished").at_least(job.ttl_seconds_after_finished, 0);
    let replacements: &[&str] = if job.pod_failure_policy.is_some() {
        &["Failed"]
    } else {
        &["Failed", "TerminatingOrFailed"]
    };
    at.child("podReplacementPolicy").one_of_if_set(&job.pod_replacement_policy, replacements);
    indexes(job, at);
    if let Some(controller) = &job.managed_by {
        let is_path = controller
            .split_once('/')
            .is_some_and(|(domain, path)| Format::Subdomain.allows(domain) && !path.is_empty());
        at.child("managedBy")
            .refuse_if(!is_path || controller.len() > 63, "must be like example.com/controller");
    }
    if let Some(policy) = &job.success_policy {
        success_policy(policy, job.completions.unwrap_or(0), &at.child("successPolicy"));
    }
    if let Some(policy) = &job.pod_failure_policy {
        let at = at.child("podFailurePolicy");
        at.child("rules").refuse_if(policy.rules.len() > 20, "must not have more than 20");
        at.each("rules", [&policy.rules]).for_each(|(rule, at)| failure_rule(rule, job, &at));
    }
}

fn indexes(job: &JobSpec, at: &Field) {
    at.child("completionMode").one_of_if_set(&job.completion_mode, &["NonIndexed", "Indexed"]);
    at.child("backoffLimitPerIndex").at_least(job.backoff_limit_per_index, 0);
    if job.max_failed_indexes.is_some() {
        let most = job.completions.unwrap_or(i32::MAX).into();
        at.child("maxFailedIndexes").within(job.max_failed_indexes, 0..=most);
        let is_missing = job.backoff_limit_per_index.is_none();
        at.child("backoffLimitPerIndex").refuse_if(is_missing, "required with maxFailedIndexes");
    }
    if text_of(&job.completion_mode) == "Indexed" {
        at.child("completions").refuse_if(job.completions.is_none(), "required when Indexed");
        at.child("parallelism").within(job.parallelism, 0..=100_000);
        return;
    }
    for (name, is_set) in [
        ("backoffLimitPerIndex", job.backoff_limit_per_index.is_some()),
        ("maxFailedIndexes", job.max_failed_indexes.is_some()),
        ("successPolicy", job.success_policy.is_some()),
    ] {
        at.child(name).refuse_if(is_set, "needs completionMode: Indexed");
    }
}

fn success_policy(policy: &SuccessPolicy, completions: i32, at: &Field) {
    at.child("rules").refuse_if(!(1..=20).contains(&policy.rules.len()), "must have 1 to 20 rules");
    for (rule, at) in at.each("rules", [&policy.rules]) {
        let is_empty = rule.succeeded_count.is_none() && rule.succeeded_indexes.is_none();
        at.refuse_if(is_empty, "needs succeededCount or succeededIndexes");
        at.child("succeededCount").within(rule.succeeded_count, 0..=completions.into());
        let indexes = text_of(&rule.succeeded_indexes).split_terminator([',', '-']);
        let indexes: Option<Vec<i32>> = indexes.map(|index| index.parse().ok()).collect();
        let is_valid = indexes
            .is_some_and(|it| it.is_sorted_by(|a, b| a < b) && it.last() < Some(&completions));
        at.child("succeededIndexes")
            .refuse_if(!is_valid, "must be rising indexes below completions, as in 0,2-4");
    }
}

fn failure_rule(rule: &PodFailurePolicyRule, job: &JobSpec, at: &Field) {
    at.child("action").one_of(&rule.action, &["Count", "FailIndex", "FailJob", "Ignore"]);
    let has_no_index = rule.action == "FailIndex" && job.backoff_limit_per_index.is_none();
    at.child("action").refuse_if(has_no_index, "FailIndex needs backoffLimitPerIndex");
    at.exactly_one(&[
        ("onExitCodes", rule.on_exit_codes.is_some()),
        ("onPodConditions", !items(&rule.on_pod_conditions).is_empty()),
    ]);
    for (pattern, at) in at.each("onPodConditions", &rule.on_pod_conditions) {
        at.child("type").format(&pattern.type_, Format::QualifiedName);
        at.child("status").one_of(&pattern.status, &["", "True", "False", "Unknown"]);
    }
    let (Some(codes), at) = (&rule.on_exit_codes, at.child("onExitCodes")) else { return };
    at.child("operator").one_of(&codes.operator, &["In", "NotIn"]);
    if let (Some(name), Some(pod)) = (&codes.container_name, &job.template.spec) {
        let is_known =
            pod.containers.iter().chain(items(&pod.init_containers)).any(|it| it.name == *name);
        at.child("containerName").refuse_if(!is_known, "is not a container of the template");
    }
    at.child("values").refuse_if(codes.values.is_empty(), "required");
    let mut previous = None;
    for (&code, at) in at.each("values", [&codes.values]) {
        at.refuse_if(code == 0 && codes.operator == "In", "cannot be 0 with the operator In");
        at.refuse_if(previous.replace(code) >= Some(code), "must be more than the one before");
    }
}
