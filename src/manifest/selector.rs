//! Which labels a selector picks.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorTerm};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::items;

/// An empty selector matches everything.
pub fn matches(selector: &LabelSelector, labels: &BTreeMap<String, String>) -> bool {
    selector.match_labels.iter().flatten().all(|(key, value)| labels.get(key) == Some(value))
        && items(&selector.match_expressions).iter().all(|rule| {
            holds(labels.get(&rule.key).map(String::as_str), &rule.operator, items(&rule.values))
        })
}

/// One matching term is enough. An empty term matches nothing.
pub fn matches_node(
    selector: &NodeSelector,
    node_name: &str,
    labels: &BTreeMap<String, String>,
) -> bool {
    selector.node_selector_terms.iter().any(
        |NodeSelectorTerm { match_expressions, match_fields }| {
            let label = |key: &str| labels.get(key).map(String::as_str);
            let field = |key: &str| (key == "metadata.name").then_some(node_name);
            let on_labels = items(match_expressions).iter().map(|rule| (rule, label(&rule.key)));
            let on_fields = items(match_fields).iter().map(|rule| (rule, field(&rule.key)));
            let mut rules = on_labels.chain(on_fields).peekable();
            rules.peek().is_some()
                && rules.all(|(rule, actual)| holds(actual, &rule.operator, items(&rule.values)))
        },
    )
}

fn holds(actual: Option<&str>, operator: &str, values: &[String]) -> bool {
    let is_listed = values.iter().any(|value| Some(value.as_str()) == actual);
    let numbers = || Some((actual?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match operator {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => actual.is_some(),
        "DoesNotExist" => actual.is_none(),
        "Gt" => numbers().is_some_and(|(actual, bound)| actual > bound),
        "Lt" => numbers().is_some_and(|(actual, bound)| actual < bound),
        _ => false,
    }
}
