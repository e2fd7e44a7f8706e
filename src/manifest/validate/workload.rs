//! The kinds that keep pods running.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::{DaemonSetSpec, DeploymentSpec, ReplicaSet, StatefulSetSpec};
use k8s_openapi::api::core::v1::{PodTemplateSpec, ReplicationController, Volume};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::format::Format;
use super::{meta, pod, storage};
use crate::manifest::field::Field;
use crate::manifest::{items, selector, text_of};

pub fn daemon_set(spec: &DaemonSetSpec, at: &Field) {
    pods(&spec.selector, &spec.template, at);
    at.child("minReadySeconds").at_least(spec.min_ready_seconds, 0);
    at.child("revisionHistoryLimit").at_least(spec.revision_history_limit, 0);
    let Some(strategy) = &spec.update_strategy else { return };
    let at = at.child("updateStrategy");
    at.child("type").one_of_if_set(&strategy.type_, &["RollingUpdate", "OnDelete"]);
    if let (Some(rolling), "RollingUpdate") = (&strategy.rolling_update, text_of(&strategy.type_)) {
        let at = at.child("rollingUpdate");
        let unavailable = share(&rolling.max_unavailable, 100, &at.child("maxUnavailable"));
        let surge = share(&rolling.max_surge, 100, &at.child("maxSurge"));
        at.child("maxUnavailable").refuse_if(unavailable == 0 && surge == 0, BOTH_ZERO);
        let rule = "must be 0 unless maxUnavailable is";
        at.child("maxSurge").refuse_if(unavailable > 0 && surge > 0, rule);
    }
}

const BOTH_ZERO: &str = "cannot be 0 when maxSurge is 0";
const ONLY_ROLLING: &str = "is only for the type RollingUpdate";

pub fn deployment(spec: &DeploymentSpec, at: &Field) {
    pods(&spec.selector, &spec.template, at);
    at.child("replicas").at_least(spec.replicas, 0);
    at.child("minReadySeconds").at_least(spec.min_ready_seconds, 0);
    at.child("revisionHistoryLimit").at_least(spec.revision_history_limit, 0);
    let is_short = spec.progress_deadline_seconds <= spec.min_ready_seconds.or(Some(0));
    at.child("progressDeadlineSeconds").refuse_if(is_short, "must be more than minReadySeconds");
    let Some(strategy) = &spec.strategy else { return };
    let at = at.child("strategy");
    at.child("type").one_of_if_set(&strategy.type_, &["RollingUpdate", "Recreate"]);
    if let Some(rolling) = &strategy.rolling_update {
        let at = at.child("rollingUpdate");
        if text_of(&strategy.type_) == "Recreate" {
            return at.refuse(ONLY_ROLLING);
        }
        let unavailable = share(&rolling.max_unavailable, 100, &at.child("maxUnavailable"));
        let surge = share(&rolling.max_surge, i32::MAX, &at.child("maxSurge"));
        at.child("maxUnavailable").refuse_if(unavailable == 0 && surge == 0, BOTH_ZERO);
    }
}

pub fn stateful_set(spec: &StatefulSetSpec, at: &Field) {
    pods(&spec.selector, &with_claim_volumes(spec), at);
    at.child("replicas").at_least(spec.replicas, 0);
    at.child("minReadySeconds").at_least(spec.min_ready_seconds, 0);
    at.child("ordinals.start").at_least(spec.ordinals.as_ref().and_then(|it| it.start), 0);
    at.child("serviceName").format_if_set(&spec.service_name, Format::Label);
    at.child("podManagementPolicy")
        .one_of_if_set(&spec.pod_management_policy, &["OrderedReady", "Parallel"]);
    if let Some(policy) = &spec.persistent_volume_claim_retention_policy {
        let at = at.child("persistentVolumeClaimRetentionPolicy");
        at.child("whenDeleted").one_of_if_set(&policy.when_deleted, &["Retain", "Delete"]);
        at.child("whenScaled").one_of_if_set(&policy.when_scaled, &["Retain", "Delete"]);
    }
    for (claim, at) in at.each("volumeClaimTemplates", &spec.volume_claim_templates) {
        claim.spec.iter().for_each(|spec| storage::claim(spec, &at.child("spec")));
    }
    let Some(strategy) = &spec.update_strategy else { return };
    let at = at.child("updateStrategy");
    at.child("type").one_of_if_set(&strategy.type_, &["RollingUpdate", "OnDelete"]);
    if let Some(rolling) = &strategy.rolling_update {
        at.child("rollingUpdate").refuse_if(text_of(&strategy.type_) == "OnDelete", ONLY_ROLLING);
        at.child("rollingUpdate.partition").at_least(rolling.partition, 0);
    }
}

/// The template as its pods will have it: each claim template is a volume, and hides its namesake.
fn with_claim_volumes(spec: &StatefulSetSpec) -> PodTemplateSpec {
    let mut template = spec.template.clone();
    let pod = template.spec.get_or_insert_default();
    // The controller sets these.
    pod.hostname = None;
    pod.subdomain = None;
    let volumes = pod.volumes.get_or_insert_default();
    for claim in items(&spec.volume_claim_templates) {
        let name = text_of(&claim.metadata.name).to_owned();
        let mut volume = Volume { name: name.clone(), ..Volume::default() };
        volume.persistent_volume_claim.get_or_insert_default().claim_name = name;
        match volumes.iter_mut().find(|it| it.name == volume.name) {
            Some(namesake) => *namesake = volume,
            None => volumes.push(volume),
        }
    }
    template
}

pub fn replica_set(set: &ReplicaSet, at: &Field) {
    meta::object(&set.metadata, Format::Subdomain, at);
    let (Some(spec), at) = (&set.spec, at.child("spec")) else { return };
    spec.template.iter().for_each(|template| pods(&spec.selector, template, &at));
    at.child("replicas").at_least(spec.replicas, 0);
    at.child("minReadySeconds").at_least(spec.min_ready_seconds, 0);
}

pub fn replication_controller(controller: &ReplicationController, at: &Field) {
    meta::object(&controller.metadata, Format::Subdomain, at);
    let (Some(spec), at) = (&controller.spec, at.child("spec")) else { return };
    let selector = LabelSelector { match_labels: spec.selector.clone(), match_expressions: None };
    match &spec.template {
        Some(template) => pods(&selector, template, &at),
        None => {
            at.child("selector").refuse_if(spec.selector.is_none(), "required");
            at.child("template").refuse("required");
        }
    }
    at.child("replicas").at_least(spec.replicas, 0);
    at.child("minReadySeconds").at_least(spec.min_ready_seconds, 0);
}

fn pods(selector: &LabelSelector, template: &PodTemplateSpec, at: &Field) {
    let has_labels = selector.match_labels.as_ref().is_some_and(|labels| !labels.is_empty());
    if !has_labels && items(&selector.match_expressions).is_empty() {
        at.child("selector").refuse_with("required", "repeat the template's labels in matchLabels");
    }
    selects(selector, template, at);
    let at = at.child("template");
    pod::template(template, &["Always"], &at);
    let has_deadline =
        template.spec.as_ref().is_some_and(|it| it.active_deadline_seconds.is_some());
    at.child("spec.activeDeadlineSeconds").refuse_if(has_deadline, "is only for Pods and Jobs");
}

/// Validates a selector, and checks that it matches the template's labels. `at` is the spec that
/// has both.
pub fn selects(selector: &LabelSelector, template: &PodTemplateSpec, at: &Field) {
    meta::selector(selector, &at.child("selector"));
    let labels = template.metadata.as_ref().and_then(|metadata| metadata.labels.as_ref());
    if !selector::matches(selector, labels.unwrap_or(&BTreeMap::new())) {
        let cure = "give the template every label that the selector asks for";
        at.child("template.metadata.labels").refuse_with("do not match the selector", cure);
    }
}

/// Validates a count or a percentage of pods. Returns its number, which is negative if it is
/// invalid.
fn share(value: &Option<IntOrString>, most_percent: i32, at: &Field) -> i32 {
    let number = match value {
        None => 0,
        Some(IntOrString::Int(count)) => *count,
        Some(IntOrString::String(text)) => {
            let digits = text.strip_suffix('%').filter(|digits| !digits.starts_with(['+', '-']));
            digits.and_then(|it| it.parse().ok()).filter(|&it| it <= most_percent).unwrap_or(-1)
        }
    };
    at.refuse_if(number < 0, "must be a number of pods, or a percentage such as 25%");
    number
}
