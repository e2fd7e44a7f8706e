//! Events on claims and volumes. Steps are repeated, so what was just said is not said again.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::cache::key_of;
use super::requests::{Object, plain};
use crate::cluster::text::shortened;
use crate::manifest::mounter::DRIVER;

/// How often a lasting trouble is reported. Kubernetes forgets an Event after an hour.
pub const REPEAT: Duration = Duration::from_secs(300);

pub struct Events {
    recorder: Recorder,
    /// When each recent event was sent, by its hash.
    sent: Mutex<HashMap<u64, Instant>>,
}

impl Events {
    pub fn new(client: Client, pod_name: &str) -> Self {
        let reporter =
            Reporter { controller: DRIVER.to_owned(), instance: Some(pod_name.to_owned()) };
        Self { recorder: Recorder::new(client, reporter), sent: Mutex::default() }
    }

    pub async fn tell(&self, object: &impl Object, reason: &str, note: &str) {
        self.send(object, EventType::Normal, reason, note).await;
    }

    pub async fn warn(&self, object: &impl Object, reason: &str, note: &str) {
        self.send(object, EventType::Warning, reason, note).await;
    }

    async fn send(&self, object: &impl Object, type_: EventType, reason: &str, note: &str) {
        let mut hasher = DefaultHasher::new();
        (object.uid(), reason, note).hash(&mut hasher);
        let hash = hasher.finish();
        if self.sent.lock().get(&hash).is_some_and(|it| it.elapsed() < REPEAT) {
            return;
        }
        match type_ {
            EventType::Normal => tracing::info!(reason, object = key_of(object), "{note}"),
            EventType::Warning => tracing::warn!(reason, object = key_of(object), "{note}"),
        }
        // The recorder folds events of one action into a series, whose note cannot change.
        let action = format!("Reconcile-{:08x}", hash as u32);
        let note = Some(shortened(note));
        let event = Event { type_, reason: reason.to_owned(), note, action, secondary: None };
        let regarding = ObjectReference { resource_version: None, ..object.object_ref(&()) };
        if let Err(error) = self.recorder.publish(&event, &regarding).await {
            return tracing::warn!("cannot record an Event: {:#}", plain(error));
        }
        let mut sent = self.sent.lock();
        sent.retain(|_, time| time.elapsed() < REPEAT);
        sent.insert(hash, Instant::now());
    }
}
