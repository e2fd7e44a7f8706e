//! Environment variables, and the downward API's selectors.

use k8s_openapi::api::core::v1::{
    Container, EnvVar, EnvVarSource, ObjectFieldSelector, ResourceFieldSelector,
};

use super::format::Format;
use crate::manifest::field::Field;
use crate::manifest::{Quantity, text_of};

const ENV_FIELDS: &[&str] = &[
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "spec.nodeName",
    "spec.serviceAccountName",
    "status.hostIP",
    "status.hostIPs",
    "status.podIP",
    "status.podIPs",
];
const RESOURCES: &[&str] = &[
    "limits.cpu",
    "limits.memory",
    "limits.ephemeral-storage",
    "requests.cpu",
    "requests.memory",
    "requests.ephemeral-storage",
];
const BYTE_DIVISORS: &[&str] =
    &["1", "1k", "1M", "1G", "1T", "1P", "1E", "1Ki", "1Mi", "1Gi", "1Ti", "1Pi", "1Ei"];

pub fn all(container: &Container, at: &Field) {
    for (EnvVar { name, value, value_from }, at) in at.each("env", &container.env) {
        at.child("name").format(name, Format::EnvName);
        if let Some(source) = value_from {
            let at = at.child("valueFrom");
            at.refuse_if(value.is_some(), "cannot go with value");
            value_source(source, &at);
        }
    }
    for (source, at) in at.each("envFrom", &container.env_from) {
        at.child("prefix").format_if_set(&source.prefix, Format::EnvName);
        let names = [
            ("configMapRef", source.config_map_ref.as_ref().map(|it| &it.name)),
            ("secretRef", source.secret_ref.as_ref().map(|it| &it.name)),
        ];
        at.exactly_one(&names.map(|(field, name)| (field, name.is_some())));
        for (field, name) in names {
            if let Some(name) = name.filter(|name| !Format::Subdomain.allows_prefix(name)) {
                at.child(field).child("name").format(name, Format::Subdomain);
            }
        }
    }
}

fn value_source(source: &EnvVarSource, at: &Field) {
    at.exactly_one(&[
        ("fieldRef", source.field_ref.is_some()),
        ("resourceFieldRef", source.resource_field_ref.is_some()),
        ("configMapKeyRef", source.config_map_key_ref.is_some()),
        ("secretKeyRef", source.secret_key_ref.is_some()),
        ("fileKeyRef", source.file_key_ref.is_some()),
    ]);
    if let Some(selector) = &source.field_ref {
        field_ref(selector, ENV_FIELDS, &at.child("fieldRef"));
    }
    if let Some(selector) = &source.resource_field_ref {
        resource_ref(selector, &at.child("resourceFieldRef"));
    }
    let key_ref = |name: &str, key: &str, at: Field| {
        at.child("name").format(name, Format::Subdomain);
        at.child("key").format(key, Format::DataKey);
    };
    if let Some(it) = &source.config_map_key_ref {
        key_ref(&it.name, &it.key, at.child("configMapKeyRef"));
    }
    if let Some(it) = &source.secret_key_ref {
        key_ref(&it.name, &it.key, at.child("secretKeyRef"));
    }
}

/// Validates a `fieldRef`. Beside the `allowed` fields, one label or annotation may be picked.
pub fn field_ref(selector: &ObjectFieldSelector, allowed: &[&str], at: &Field) {
    let path = selector.field_path.as_str();
    if text_of(&selector.api_version) != "v1" {
        let at = at.child("apiVersion").reported_at(&at.child("fieldPath"));
        at.one_of_if_set(&selector.api_version, &["v1"]);
    }
    let at = at.child("fieldPath");
    match path.strip_suffix("']").and_then(|path| path.split_once("['")) {
        Some(("metadata.labels", key)) => at.format(key, Format::QualifiedName),
        Some(("metadata.annotations", key)) => {
            at.format(&key.to_ascii_lowercase(), Format::QualifiedName);
        }
        _ if allowed.contains(&path) => {}

        _ if path.starts_with("metadata.labels") || path.starts_with("metadata.annotations") => {
            at.refuse_with("must pick one key", "write it as metadata.labels['KEY']");
        }
        _ => at.one_of(path, allowed),
    }
}

pub fn resource_ref(selector: &ResourceFieldSelector, at: &Field) {
    let resource = selector.resource.as_str();
    if !matches!(resource.split_once(".hugepages-"), Some(("limits" | "requests", _))) {
        at.child("resource").one_of(resource, RESOURCES);
    }
    if let Some(divisor) = selector.divisor.as_ref().filter(|it| Quantity::of(it).value() != 0) {
        let allowed = if resource.ends_with(".cpu") { &["1m", "1"] } else { BYTE_DIVISORS };
        at.child("divisor").one_of(&divisor.0, allowed);
    }
}
