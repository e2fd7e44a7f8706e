//! Where a pod may run: selectors, affinity, tolerations and spread.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{
    Affinity, NodeSelector, NodeSelectorTerm, PodAffinityTerm, PodSpec, Toleration,
    WeightedPodAffinityTerm,
};

use super::format::Format;
use super::meta;
use crate::manifest::field::Field;
use crate::manifest::{items, text_of};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

pub fn of_pod(pod: &PodSpec, at: &Field) {
    at.child("nodeName").format_if_set(&pod.node_name, Format::Subdomain);
    meta::labels(&pod.node_selector, &at.child("nodeSelector"));
    at.child("priorityClassName").format_if_set(&pod.priority_class_name, Format::Subdomain);
    at.child("preemptionPolicy")
        .one_of_if_set(&pod.preemption_policy, &["PreemptLowerPriority", "Never"]);
    if let Some(it) = &pod.affinity {
        affinity(it, &at.child("affinity"));
    }
    at.each("tolerations", &pod.tolerations).for_each(|(it, at)| toleration(it, &at));
    let mut gates = HashSet::new();
    for (gate, at) in at.each("schedulingGates", &pod.scheduling_gates) {
        at.child("name").format(&gate.name, Format::QualifiedName);
        at.child("name").unique(&gate.name, &mut gates);
    }
    spread(pod, at);
}

pub fn node_selector(selector: &NodeSelector, at: &Field) {
    at.child("nodeSelectorTerms").refuse_if(selector.node_selector_terms.is_empty(), "required");
    for (term, at) in at.each("nodeSelectorTerms", [&selector.node_selector_terms]) {
        node_term(term, &at);
        for (rule, at) in at.each("matchExpressions", &term.match_expressions) {
            at.each("values", &rule.values).for_each(|(it, at)| at.format(it, Format::LabelValue));
        }
    }
}

fn node_term(term: &NodeSelectorTerm, at: &Field) {
    for (rule, at) in at.each("matchExpressions", &term.match_expressions) {
        let operators = ["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"];
        at.child("operator").one_of(&rule.operator, &operators);
        meta::requirement(&rule.key, &rule.operator, &rule.values, &at);
    }
    for (rule, at) in at.each("matchFields", &term.match_fields) {
        at.child("key").one_of(&rule.key, &["metadata.name"]);
        at.child("operator").one_of(&rule.operator, &["In", "NotIn"]);
        at.child("values").refuse_if(items(&rule.values).len() != 1, "must be a single value");
        at.each("values", &rule.values).for_each(|(it, at)| at.format(it, Format::Subdomain));
    }
}

fn affinity(affinity: &Affinity, at: &Field) {
    if let Some(node) = &affinity.node_affinity {
        let at = at.child("nodeAffinity");
        if let Some(selector) = &node.required_during_scheduling_ignored_during_execution {
            node_selector(selector, &at.child(REQUIRED));
        }
        let preferred = &node.preferred_during_scheduling_ignored_during_execution;
        for (term, at) in at.each(PREFERRED, preferred) {
            at.child("weight").within(Some(term.weight), 1..=100);
            node_term(&term.preference, &at.child("preference"));
        }
    }
    if let Some(it) = &affinity.pod_affinity {
        pod_terms(
            &it.required_during_scheduling_ignored_during_execution,
            &it.preferred_during_scheduling_ignored_during_execution,
            &at.child("podAffinity"),
        );
    }
    if let Some(it) = &affinity.pod_anti_affinity {
        pod_terms(
            &it.required_during_scheduling_ignored_during_execution,
            &it.preferred_during_scheduling_ignored_during_execution,
            &at.child("podAntiAffinity"),
        );
    }
}

fn pod_terms(
    required: &Option<Vec<PodAffinityTerm>>,
    preferred: &Option<Vec<WeightedPodAffinityTerm>>,
    at: &Field,
) {
    at.each(REQUIRED, required).for_each(|(term, at)| pod_term(term, &at));
    for (term, at) in at.each(PREFERRED, preferred) {
        at.child("weight").within(Some(term.weight), 1..=100);
        pod_term(&term.pod_affinity_term, &at.child("podAffinityTerm"));
    }
}

fn pod_term(term: &PodAffinityTerm, at: &Field) {
    at.child("topologyKey").format(&term.topology_key, Format::QualifiedName);
    term.label_selector.iter().for_each(|it| meta::selector(it, &at.child("labelSelector")));
    term.namespace_selector
        .iter()
        .for_each(|it| meta::selector(it, &at.child("namespaceSelector")));
    at.each("namespaces", &term.namespaces).for_each(|(it, at)| at.format(it, Format::Label));
    let matched = at.each("matchLabelKeys", &term.match_label_keys);
    for (key, at) in matched.chain(at.each("mismatchLabelKeys", &term.mismatch_label_keys)) {
        at.format(key, Format::QualifiedName);
        at.refuse_if(term.label_selector.is_none(), "needs a labelSelector");
    }
}

fn toleration(toleration: &Toleration, at: &Field) {
    let (operator, value) = (text_of(&toleration.operator), text_of(&toleration.value));
    at.child("key").format_if_set(&toleration.key, Format::QualifiedName);
    at.child("operator").one_of(operator, &["", "Equal", "Exists"]);
    let is_keyless = text_of(&toleration.key).is_empty() && operator != "Exists";
    at.child("operator").refuse_if(is_keyless, "must be Exists when there is no key");
    let of_value = at.child("value").reported_at(&at.child("operator"));
    of_value.format(value, Format::LabelValue);
    of_value.refuse_if(operator == "Exists" && !value.is_empty(), "cannot go with Exists");
    let effect = text_of(&toleration.effect);
    at.child("effect").one_of(effect, &["", "NoSchedule", "PreferNoSchedule", "NoExecute"]);
    let is_timed = toleration.toleration_seconds.is_some() && effect != "NoExecute";
    at.child("effect").refuse_if(is_timed, "must be NoExecute with tolerationSeconds");
}

fn spread(pod: &PodSpec, at: &Field) {
    let mut seen = HashSet::new();
    for (rule, at) in at.each("topologySpreadConstraints", &pod.topology_spread_constraints) {
        at.child("maxSkew").at_least(Some(rule.max_skew), 1);
        at.child("topologyKey").required(&rule.topology_key);
        let action = &rule.when_unsatisfiable;
        at.child("whenUnsatisfiable").one_of(action, &["DoNotSchedule", "ScheduleAnyway"]);
        let is_repeated = !seen.insert((&rule.topology_key, action));
        at.refuse_if(is_repeated, "repeats the topologyKey and whenUnsatisfiable of another");
        at.child("minDomains").at_least(rule.min_domains, 1);
        let is_soft = rule.min_domains.is_some() && action != "DoNotSchedule";
        at.child("minDomains").refuse_if(is_soft, "needs whenUnsatisfiable: DoNotSchedule");
        for (key, at) in at.each("matchLabelKeys", &rule.match_label_keys) {
            at.format(key, Format::QualifiedName);
            at.refuse_if(rule.label_selector.is_none(), "needs a labelSelector");
        }
        let policies = ["Honor", "Ignore"];
        at.child("nodeAffinityPolicy").one_of_if_set(&rule.node_affinity_policy, &policies);
        at.child("nodeTaintsPolicy").one_of_if_set(&rule.node_taints_policy, &policies);
        rule.label_selector.iter().for_each(|it| meta::selector(it, &at.child("labelSelector")));
    }
}
