//! What a ServiceAccount means for the pods beside it: their pull secrets, and their token's mount.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::LocalObjectReference;

use super::Object;
use super::text::{Node, Value};

/// The ServiceAccounts, by namespace and name.
#[derive(Default)]
pub struct Accounts(HashMap<(String, String), Account>);

struct Account {
    pull_secrets: Vec<LocalObjectReference>,
    withholds_token: bool,
}

impl Accounts {
    /// Notes a ServiceAccount's settings. `namespace` is kubectl's `-n`.
    pub fn read(&mut self, account: &Node, namespace: Option<&str>) {
        let Some(metadata) = account.get("metadata") else { return };
        let value = |key| account.get(key).map(|node| &node.value);
        let items =
            if let Some(Value::List(items)) = value("imagePullSecrets") { &items[..] } else { &[] };
        let names = items.iter().filter_map(|item| item.string("name"));
        let account = Account {
            pull_secrets: names
                .map(|name| LocalObjectReference { name: name.to_owned() })
                .collect(),
            withholds_token: matches!(
                value("automountServiceAccountToken"),
                Some(Value::Bool(false))
            ),
        };
        let namespace = metadata.string("namespace").or(namespace).unwrap_or("default");
        let name = metadata.string("name").unwrap_or_default();
        self.0.insert((namespace.to_owned(), name.to_owned()), account);
    }

    /// Gives a pod its account's settings where it has none of its own, as the API server's
    /// admission does.
    pub fn apply_to(&self, object: &mut Object) {
        let namespace = object.key().namespace;
        let account = object.pod_spec().and_then(|(spec, _)| {
            let name = spec.service_account_name.as_deref().filter(|name| !name.is_empty());
            self.0.get(&(namespace, name.unwrap_or("default").to_owned()))
        });
        let Some((account, spec)) = account.and_then(|it| Some((it, object.pod_spec_mut()?)))
        else {
            return;
        };
        if !account.pull_secrets.is_empty()
            && spec.image_pull_secrets.as_ref().is_none_or(Vec::is_empty)
        {
            spec.image_pull_secrets = Some(account.pull_secrets.clone());
        }
        if account.withholds_token {
            spec.automount_service_account_token.get_or_insert(false);
        }
    }
}
