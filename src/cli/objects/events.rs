//! Events, as `get events` shows them.

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::columns::{self, MESSAGE, Row};
use super::get::Item;
use crate::manifest::Key;
use crate::node::Event;
use crate::node::api::{Client, Request};

/// Returns the events of one namespace or of all, oldest first.
pub fn items(client: &Client, namespace: Option<&str>) -> Result<Vec<Item>> {
    let mut events: Vec<(Key, Event)> = client.call(&Request::Events)?;
    events.retain(|(key, _)| namespace.is_none_or(|wanted| wanted == namespace_of(key)));
    events.sort_by_key(|(key, event)| (event.last_seen, key.clone()));
    Ok(events.iter().map(|(key, event)| item(key, event, namespace.is_none())).collect())
}

/// Returns the namespace of an object's events. As in Kubernetes, that is the default one for an
/// object that has no namespace.
fn namespace_of(key: &Key) -> &str {
    if key.kind.is_namespaced() { &key.namespace } else { "default" }
}

fn item(key: &Key, event: &Event, with_namespace: bool) -> Item {
    let mut row = Row::from_iter(with_namespace.then(|| ("NAMESPACE", namespace_of(key).into())));
    row.extend([
        ("LAST SEEN", columns::age(event.last_seen)),
        ("TYPE", event.severity().into()),
        ("REASON", event.reason.clone()),
        ("OBJECT", key.to_string()),
        (MESSAGE, event.message.replace('\n', " ")),
    ]);
    let name = format!("{}.{}", key.name, event.reason.to_lowercase());
    let json = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name, "namespace": namespace_of(key)},
        "involvedObject": {
            "apiVersion": key.kind.api_version(),
            "kind": key.kind.name(),
            "name": key.name,
            "namespace": key.namespace,
        },
        "type": event.severity(),
        "reason": event.reason,
        "message": event.message,
        "count": event.count,
        "lastTimestamp": Timestamp::from_second(event.last_seen).unwrap_or_default().to_string(),
    });
    Item { name: format!("event/{name}"), json, row }
}
