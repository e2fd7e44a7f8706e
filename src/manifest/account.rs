//! The one part of a ServiceAccount that means something on one machine: its pull secrets.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::LocalObjectReference;

use super::Object;
use super::text::{Node, Value};

/// By namespace and name.
#[derive(Default)]
pub struct PullSecrets(HashMap<(String, String), Vec<LocalObjectReference>>);

impl PullSecrets {
    /// `namespace` is kubectl's `-n`.
    pub fn read(&mut self, account: &Node, namespace: Option<&str>) {
        let list = account.get("imagePullSecrets").map(|node| &node.value);
        let (Some(metadata), Some(Value::List(items))) = (account.get("metadata"), list) else {
            return;
        };
        let namespace = metadata.string("namespace").or(namespace).unwrap_or("default");
        let names = items.iter().filter_map(|item| item.string("name"));
        let secrets = names.map(|name| LocalObjectReference { name: name.to_owned() }).collect();
        let name = metadata.string("name").unwrap_or_default();
        self.0.insert((namespace.to_owned(), name.to_owned()), secrets);
    }

    /// As the API server's admission does, to a pod that has none of its own.
    pub fn lend_to(&self, object: &mut Object) {
        let namespace = object.key().namespace;
        let secrets = object.pod_spec().and_then(|(spec, _)| {
            let account = spec.service_account_name.as_deref().filter(|name| !name.is_empty());
            let has_none = spec.image_pull_secrets.as_ref().is_none_or(Vec::is_empty);
            self.0.get(&(namespace, account.unwrap_or("default").to_owned())).filter(|_| has_none)
        });
        if let Some(secrets) = secrets
            && let Some(spec) = object.pod_spec_mut()
        {
            spec.image_pull_secrets = Some(secrets.clone());
        }
    }
}
