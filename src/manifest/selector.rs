//! Which labels a selector picks.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorTerm};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::items;

/// Whether `labels` satisfy a selector. An empty selector matches everything.
pub fn matches(selector: &LabelSelector, labels: &BTreeMap<String, String>) -> bool {
    selector.match_labels.iter().flatten().all(|(key, value)| labels.get(key) == Some(value))
        && items(&selector.match_expressions).iter().all(|rule| {
            holds(labels.get(&rule.key).map(String::as_str), &rule.operator, items(&rule.values))
        })
}

/// Whether a node satisfies a node selector. One matching term is enough. An empty term matches
/// nothing.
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn node_terms() {
        let labels = BTreeMap::from([("os".into(), "linux".into()), ("cores".into(), "8".into())]);
        let rule =
            |key, operator, value| json!({"key": key, "operator": operator, "values": [value]});
        let term = |key, operator, value| json!({"matchExpressions": [rule(key, operator, value)]});
        for (terms, expected) in [
            (json!([]), false),
            (json!([{}]), false),
            (json!([term("os", "In", "windows")]), false),
            (json!([term("os", "In", "windows"), term("os", "In", "linux")]), true),
            (json!([term("absent", "NotIn", "a")]), true),
            (json!([term("cores", "Gt", "7")]), true),
            (json!([term("cores", "Lt", "8")]), false),
            (json!([term("os", "Lt", "8")]), false),
            (json!([{"matchFields": [rule("metadata.name", "In", "node")]}]), true),
            (json!([{"matchFields": [rule("metadata.name", "NotIn", "node")]}]), false),
        ] {
            let selector = from_value(json!({"nodeSelectorTerms": terms})).unwrap();
            assert_eq!(matches_node(&selector, "node", &labels), expected, "{terms}");
        }
    }

    #[test]
    fn all_parts_of_a_label_selector_must_hold() {
        let labels = BTreeMap::from([("a".into(), "b".into())]);
        let with = |operator| json!({"matchLabels": {"a": "b"}, "matchExpressions": [{"key": "c", "operator": operator}]});
        assert!(matches(&LabelSelector::default(), &labels));
        assert!(matches(&from_value(with("DoesNotExist")).unwrap(), &labels));
        assert!(!matches(&from_value(with("Exists")).unwrap(), &labels));
    }
}
