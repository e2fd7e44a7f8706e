//! Requests and limits.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceRequirements};

use super::format::Format;
use crate::manifest::field::Field;
use crate::manifest::{Quantity, items, text_of};

pub fn of_container(container: &Container, pod: &PodSpec, at: &Field) {
    if let Some(resources) = &container.resources {
        let at = at.child("resources");
        amounts(resources, &["cpu", "memory", "ephemeral-storage"], &at);
        for (claim, at) in at.each("claims", &resources.claims) {
            let is_known = items(&pod.resource_claims).iter().any(|it| it.name == claim.name);
            at.child("name").refuse_if(!is_known, "is not among the pod's resourceClaims");
        }
    }
    let mut names = HashSet::new();
    let list = at.child("resizePolicy");
    for (policy, at) in at.each("resizePolicy", &container.resize_policy) {
        at.child("resourceName").one_of(&policy.resource_name, &["cpu", "memory"]);
        at.child("resourceName").unique(&policy.resource_name, &mut names);
        let allowed: &[&str] = match text_of(&pod.restart_policy) {
            "Never" => &["NotRequired"],
            _ => &["NotRequired", "RestartContainer"],
        };
        at.child("restartPolicy").reported_at(&list).one_of(&policy.restart_policy, allowed);
    }
}

/// Validates the requests and limits of a whole pod.
pub fn of_pod(pod: &PodSpec, at: &Field) {
    let Some(resources) = &pod.resources else { return };
    let own = at.child("resources");
    amounts(resources, &["cpu", "memory"], &own);
    own.child("claims").refuse_if(!items(&resources.claims).is_empty(), "is only for containers");
    for (name, budget) in resources.limits.iter().flatten() {
        for (container, at) in at.each("containers", [&pod.containers]) {
            let limit = container.resources.as_ref().and_then(|it| it.limits.as_ref()?.get(name));
            if limit.is_some_and(|limit| Quantity::of(limit) > Quantity::of(budget)) {
                let message = format!("must not exceed the pod's limit of {}", budget.0);
                at.child("resources.limits").index(name).refuse(message);
            }
        }
    }
    for (name, budget) in resources.requests.iter().flatten() {
        let requests = pod.containers.iter().filter_map(|container| {
            Some(Quantity::of(container.resources.as_ref()?.requests.as_ref()?.get(name)?))
        });
        let sum = requests.map(Quantity::milli_value).fold(0, i64::saturating_add);
        let rule = "must cover the sum of the containers' requests";
        own.child("requests").index(name).refuse_if(sum > Quantity::of(budget).milli_value(), rule);
    }
}

fn amounts(resources: &ResourceRequirements, standard: &[&str], at: &Field) {
    let ResourceRequirements { limits, requests, .. } = resources;
    for (name, limit) in limits.iter().flatten() {
        amount(name, Quantity::of(limit), standard, &at.child("limits").index(name));
    }
    for (name, request) in requests.iter().flatten() {
        let limit = limits.as_ref().and_then(|limits| limits.get(name)).map(Quantity::of);
        let request = Quantity::of(request);
        // It is most likely a default, and its faults are those of the limit.
        if limit == Some(request) {
            continue;
        }
        let own = at.child("requests").index(name);
        amount(name, request, standard, &own);
        let is_exact = is_extended(name) || name.starts_with("hugepages-");
        match limit {
            None if is_exact => at.child("limits").index(name).refuse("required with a request"),
            Some(limit) if is_exact => own.refuse(format!("must equal the limit of {limit}")),
            Some(limit) if request > limit => {
                own.refuse(format!("must not exceed the limit of {limit}"));
            }
            _ => {}
        }
    }
    let names = || [limits, requests].into_iter().flatten().flatten().map(|(name, _)| name);
    let has_huge_pages = names().any(|name| name.starts_with("hugepages-"));
    let has_basics = names().any(|name| name == "cpu" || name == "memory");
    at.refuse_if(has_huge_pages && !has_basics, "huge pages need cpu or memory beside them");
}

/// Whether a device plugin, and not Kubernetes itself, counts this resource.
fn is_extended(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/")
}

fn amount(name: &str, amount: Quantity, standard: &[&str], at: &Field) {
    at.refuse_if(amount < Quantity::default(), "must not be negative");
    if let Some(size) = name.strip_prefix("hugepages-") {
        let size = Quantity::parse(size).map_or(0, Quantity::value);
        at.refuse_if(size <= 0 || amount.value() % size != 0, "must be a whole number of pages");
    } else if name.contains('/') {
        at.format(name, Format::QualifiedName);
        let is_fraction = amount.milli_value() % 1000 != 0;
        at.refuse_if(is_extended(name) && is_fraction, "must be a whole number");
    } else {
        at.one_of(name, standard);
    }
}
