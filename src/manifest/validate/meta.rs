//! Names, labels, annotations and label selectors.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};

use super::format::Format;
use crate::manifest::field::Field;
use crate::manifest::{items, text_of};

const MAX_ANNOTATIONS_KIB: usize = 256;

/// Validates an object's metadata. `at` is the object.
pub fn object(metadata: &ObjectMeta, name_format: Format, at: &Field) {
    let at = at.child("metadata");
    let (name, prefix) = (text_of(&metadata.name), text_of(&metadata.generate_name));

    if !prefix.is_empty() && !name_format.allows_prefix(prefix) {
        at.child("generateName").reported_at(&at.child("name")).format(prefix, name_format);
    } else {
        at.child("name").format(name, name_format);
    }
    at.child("namespace").format_if_set(&metadata.namespace, Format::Label);
    labels_and_annotations(metadata, &at);
    for (finalizer, at) in at.each("finalizers", &metadata.finalizers) {
        at.format(finalizer, Format::QualifiedName);
    }
}

pub fn finalizer_domains(metadata: &ObjectMeta, at: &Field) {
    for (name, at) in at.each("metadata.finalizers", &metadata.finalizers) {
        let is_standard = matches!(name.as_str(), "kubernetes" | "orphan" | "foregroundDeletion");
        at.refuse_if(!is_standard && !name.contains('/'), "needs a prefix such as example.com/");
    }
}

pub fn labels_and_annotations(metadata: &ObjectMeta, at: &Field) {
    labels(&metadata.labels, &at.child("labels"));
    annotations(&metadata.annotations, &at.child("annotations"));
}

pub fn annotations(annotations: &Option<BTreeMap<String, String>>, at: &Field) {
    let mut size = 0;
    for (key, value) in annotations.iter().flatten() {
        at.index(key).format(&key.to_ascii_lowercase(), Format::QualifiedName);
        size += key.len() + value.len();
    }
    if size > MAX_ANNOTATIONS_KIB << 10 {
        at.refuse(format!("must not exceed {MAX_ANNOTATIONS_KIB} KiB in all"));
    }
}

pub fn labels(labels: &Option<BTreeMap<String, String>>, at: &Field) {
    for (key, value) in labels.iter().flatten() {
        let at = at.index(key);
        at.format(key, Format::QualifiedName);
        at.format(value, Format::LabelValue);
    }
}

pub fn selector(selector: &LabelSelector, at: &Field) {
    labels(&selector.match_labels, &at.child("matchLabels"));
    for (rule, at) in at.each("matchExpressions", &selector.match_expressions) {
        at.child("operator").one_of(&rule.operator, &["In", "NotIn", "Exists", "DoesNotExist"]);
        requirement(&rule.key, &rule.operator, &rule.values, &at);
        for (value, at) in at.each("values", &rule.values) {
            at.format(value, Format::LabelValue);
        }
    }
}

/// Validates what the rules of label selectors and node selectors have in common.
pub fn requirement(key: &str, operator: &str, values: &Option<Vec<String>>, at: &Field) {
    at.child("key").format(key, Format::QualifiedName);
    let fault = match (operator, items(values).len()) {
        ("In" | "NotIn", 0) => "required",
        ("Exists" | "DoesNotExist", 1..) => "must be empty",
        ("Gt" | "Lt", 0 | 2..) => "must be a single value",
        _ => return,
    };
    at.child("values").refuse(format!("{fault} when the operator is {operator}"));
}
