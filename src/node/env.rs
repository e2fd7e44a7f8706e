//! A container's environment, and `$(VAR)`.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::{self as api, ConfigMap, EnvVarSource, Pod, Secret};

use crate::manifest::Resource;
use crate::pending::Awaited;
use crate::pending::is_missing;
use crate::store::Store;
use crate::volume::{downward, spec_of};

pub type Env = BTreeMap<String, String>;

/// Returns the variables that the manifest gives a container. The image's own are not among them,
/// and do not expand.
pub fn of(store: &Store, pod: &Pod, container: &api::Container) -> Result<Env> {
    let mut env = Env::new();
    for source in container.env_from.iter().flatten() {
        let values = match (&source.config_map_ref, &source.secret_ref) {
            (Some(map), _) => optionally(map.optional, config_map(store, pod, &map.name))?,
            (_, Some(reference)) => {
                optionally(reference.optional, secret(store, pod, &reference.name))?
            }
            (None, None) => None,
        };
        let prefix = source.prefix.as_deref().unwrap_or_default();
        env.extend(
            values.into_iter().flatten().map(|(key, value)| (format!("{prefix}{key}"), value)),
        );
    }
    for variable in container.env.iter().flatten() {
        let value = match &variable.value_from {
            Some(source) => value_from(store, pod, container, source)?,
            None => Some(expand(variable.value.as_deref().unwrap_or_default(), |name| {
                env.get(name).cloned()
            })),
        };
        env.extend(value.map(|value| (variable.name.clone(), value)));
    }
    Ok(env)
}

fn value_from(
    store: &Store,
    pod: &Pod,
    container: &api::Container,
    source: &EnvVarSource,
) -> Result<Option<String>> {
    let pick = |kind: &str, name: &str, key: &str, mut values: Env| {
        let missing = || format!("{kind}/{name} has no key {key}; add it, or set optional: true");
        values.remove(key).ok_or_else(|| Awaited::Object.because(missing()))
    };
    if let Some(field) = &source.field_ref {
        downward::field(pod, &field.field_path).map(Some)
    } else if let Some(resource) = &source.resource_field_ref {
        downward::resource(spec_of(pod), &container.name, resource).map(Some)
    } else if let Some(api::ConfigMapKeySelector { name, key, optional }) =
        &source.config_map_key_ref
    {
        optionally(
            *optional,
            config_map(store, pod, name).and_then(|values| pick("configmap", name, key, values)),
        )
    } else if let Some(api::SecretKeySelector { name, key, optional }) = &source.secret_key_ref {
        optionally(
            *optional,
            secret(store, pod, name).and_then(|values| pick("secret", name, key, values)),
        )
    } else {
        bail!("this source of a variable is not supported")
    }
}

fn optionally<T>(optional: Option<bool>, found: Result<T>) -> Result<Option<T>> {
    match found {
        Err(error) if optional == Some(true) && is_missing(&error) => Ok(None),
        found => found.map(Some),
    }
}

fn config_map(store: &Store, pod: &Pod, name: &str) -> Result<Env> {
    Ok(store.require::<ConfigMap>(pod.namespace(), name)?.data.clone().unwrap_or_default())
}

fn secret(store: &Store, pod: &Pod, name: &str) -> Result<Env> {
    let secret = store.require::<Secret>(pod.namespace(), name)?;
    let values = secret.data.iter().flatten();
    Ok(values
        .map(|(key, value)| (key.clone(), String::from_utf8_lossy(&value.0).into_owned()))
        .collect())
}

/// Replaces each `$(NAME)` that `value_of` knows, once, and `$$` with `$`.
pub fn expand(mut text: &str, mut value_of: impl FnMut(&str) -> Option<String>) -> String {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once('$') {
        expanded += before;
        text = match after.strip_prefix('(').and_then(|rest| rest.split_once(')')) {
            Some((name, rest)) => {
                expanded += &value_of(name).unwrap_or_else(|| format!("$({name})"));
                rest
            }
            None => {
                expanded.push('$');
                after.strip_prefix('$').unwrap_or(after)
            }
        };
    }
    expanded + text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn with_a(text: &str) -> String {
        expand(text, |name| (name == "A").then(|| "$(A)!".to_owned()))
    }

    #[test]
    fn references_expand_as_in_kubernetes() {
        for (text, expected) in [
            ("x$(A)y", "x$(A)!y"),
            ("$(B) $A ${A} $", "$(B) $A ${A} $"),
            ("$$(A) $$$(A)", "$(A) $$(A)!"),
            ("$(A", "$(A"),
            ("$(x $(A))", "$(x $(A))"),
            ("$()", "$()"),
        ] {
            assert_eq!(with_a(text), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn doubling_each_dollar_protects_any_text(text in "[$()Aü ]*") {
            prop_assert_eq!(with_a(&text.replace('$', "$$")), text);
        }
    }
}
