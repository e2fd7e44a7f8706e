//! Pods and their templates.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{PodSpec, PodTemplateSpec};

use super::format::Format;
use super::rules::RESTART_POLICIES;
use super::{container, meta, placement, resources, security, volume};
use crate::manifest::field::Field;
use crate::manifest::{items, text_of};

/// Validates a Pod's spec. A few rules spare templates, which a webhook may still complete.
pub fn pod(pod: &PodSpec, name: &str, at: &Field) {
    spec(pod, at);
    let containers = at.each("containers", [&pod.containers]);
    for (container, at) in containers.chain(at.each("initContainers", &pod.init_containers)) {
        let image = text_of(&container.image);
        at.child("image").refuse_if(image != image.trim(), "must not start or end with a space");
    }
    volume::of_named_pod(pod, name, at);
    let is_gated = !items(&pod.scheduling_gates).is_empty();
    let rule = "cannot be set while there are schedulingGates";
    at.child("nodeName").refuse_if(is_gated && pod.node_name.is_some(), rule);
}

pub fn template(template: &PodTemplateSpec, restart_policies: &[&str], at: &Field) {
    if let Some(metadata) = &template.metadata {
        meta::labels_and_annotations(metadata, &at.child("metadata").reported_at(at));
    }
    let Some(pod) = &template.spec else { return };
    let at = at.child("spec");
    spec(pod, &at);
    match text_of(&pod.restart_policy) {
        policy if restart_policies.contains(&policy) || !RESTART_POLICIES.contains(&policy) => {}
        "Always" => at.child("restartPolicy").refuse_with(
            "cannot be Always, which is the default",
            format!("set it to {}", restart_policies.join(" or ")),
        ),
        policy => at.child("restartPolicy").one_of(policy, restart_policies),
    }
}

fn spec(pod: &PodSpec, at: &Field) {
    volume::all(pod, at);
    container::all(pod, at);
    security::of_pod(pod, at);
    placement::of_pod(pod, at);
    resources::of_pod(pod, at);
    dns(pod, at);
    at.child("restartPolicy").one_of_if_set(&pod.restart_policy, RESTART_POLICIES);
    at.child("activeDeadlineSeconds").within(pod.active_deadline_seconds, 1..=i32::MAX.into());
    at.child("serviceAccountName").format_if_set(&pod.service_account_name, Format::Subdomain);
    if let Some(class) = &pod.runtime_class_name {
        at.child("runtimeClassName").format(class, Format::Subdomain);
    }
    if let Some(os) = &pod.os {
        at.child("os.name").one_of(&os.name, &["linux", "windows"]);
    }
    for (gate, at) in at.each("readinessGates", &pod.readiness_gates) {
        at.child("conditionType").format(&gate.condition_type, Format::QualifiedName);
    }
    let rule = "can only be added to a running pod";
    at.child("ephemeralContainers").refuse_if(pod.ephemeral_containers.is_some(), rule);
    let mut names = HashSet::new();
    for (claim, at) in at.each("resourceClaims", &pod.resource_claims) {
        at.child("name").format(&claim.name, Format::Label);
        at.child("name").unique(&claim.name, &mut names);
        let sources = [
            ("resourceClaimName", &claim.resource_claim_name),
            ("resourceClaimTemplateName", &claim.resource_claim_template_name),
        ];
        at.exactly_one(&sources.map(|(field, name)| (field, name.is_some())));
        for (field, name) in sources {
            name.iter().for_each(|name| at.child(field).format(name, Format::Subdomain));
        }
    }
}

fn dns(pod: &PodSpec, at: &Field) {
    at.child("hostname").format_if_set(&pod.hostname, Format::Label);
    at.child("subdomain").format_if_set(&pod.subdomain, Format::Label);
    for (alias, at) in at.each("hostAliases", &pod.host_aliases) {
        at.child("ip").format(&alias.ip, Format::Ip);
        for (name, at) in at.each("hostnames", &alias.hostnames) {
            at.format(name, Format::Subdomain);
        }
    }
    let policies = ["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"];
    at.child("dnsPolicy").one_of_if_set(&pod.dns_policy, &policies);

    let at = at.child("dnsConfig");
    let servers = pod.dns_config.as_ref().map_or(0, |config| items(&config.nameservers).len());
    let has_none = text_of(&pod.dns_policy) == "None" && servers == 0;
    at.child("nameservers").refuse_if(has_none, "required when dnsPolicy is None");
    at.child("nameservers").refuse_if(servers > 3, "must not have more than 3");
    let Some(config) = &pod.dns_config else { return };
    for (server, at) in at.each("nameservers", &config.nameservers) {
        at.format(server, Format::Ip);
    }
    let searches = items(&config.searches);
    let is_long = searches.len() > 32 || searches.join(" ").len() > 2048;
    at.child("searches").refuse_if(is_long, "must not exceed 32 domains or 2048 characters");
    for (domain, at) in at.each("searches", &config.searches) {
        at.format(domain, Format::SearchDomain);
    }
    for (option, at) in at.each("options", &config.options) {
        at.child("name").required(text_of(&option.name));
    }
}
