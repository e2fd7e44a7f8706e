//! A copy of the objects of one kind, which a watch keeps up to date.
//!
//! Unlike kube's store, it tells what an object was before, and what vanished while the watch was
//! broken.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::StreamExt;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::requests::Object;

pub struct Cache<K> {
    objects: Mutex<BTreeMap<String, Arc<K>>>,
    /// Cancelled after the first list.
    filled: CancellationToken,
}

/// An object that has come, changed or gone.
pub struct Change<'a, K> {
    /// The last version that is known.
    pub object: &'a K,
    /// The version before, of an object that has neither come nor gone.
    pub before: Option<&'a K>,
}

impl<K> Default for Cache<K> {
    fn default() -> Self {
        Self { objects: Mutex::default(), filled: CancellationToken::new() }
    }
}

/// Returns `NAMESPACE/NAME`, or the name of an object that has no namespace.
pub fn key_of(object: &impl Object) -> String {
    match object.namespace() {
        Some(namespace) => format!("{namespace}/{}", object.name_any()),
        None => object.name_any(),
    }
}

impl<K: Object> Cache<K> {
    pub fn get(&self, key: &str) -> Option<Arc<K>> {
        self.objects.lock().get(key).cloned()
    }

    pub fn all(&self) -> Vec<Arc<K>> {
        self.objects.lock().values().cloned().collect()
    }

    pub async fn filled(&self) {
        self.filled.cancelled().await;
    }

    /// Watches for ever. It keeps the objects that `is_wanted`, and reports each change to them
    /// once the cache has it.
    pub async fn follow(
        &self,
        api: Api<K>,
        selection: watcher::Config,
        is_wanted: fn(&K) -> bool,
        on_change: impl Fn(Change<'_, K>),
    ) {
        let stream = watcher(api, selection).default_backoff();
        let mut stream = stream.modify(|it| it.meta_mut().managed_fields = None).boxed();
        let mut listed = BTreeMap::new();
        while let Some(event) = stream.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) if is_wanted(&object) => {
                    listed.insert(key_of(&object), Arc::new(object));
                }
                Ok(Event::InitApply(_)) => {}
                Ok(Event::InitDone) => self.replace(std::mem::take(&mut listed), &on_change),
                Ok(Event::Apply(object)) if is_wanted(&object) => {
                    let object = Arc::new(object);
                    let before = self.objects.lock().insert(key_of(&*object), Arc::clone(&object));
                    on_change(Change { object: &object, before: before.as_deref() });
                }
                Ok(Event::Apply(object) | Event::Delete(object)) => {
                    let before = self.objects.lock().remove(&key_of(&object));
                    if before.is_some() {
                        on_change(Change { object: &object, before: None });
                    }
                }
                Err(error) => tracing::warn!(%error, "cannot watch {}", K::plural(&())),
            }
        }
    }

    fn replace(&self, listed: BTreeMap<String, Arc<K>>, on_change: &impl Fn(Change<'_, K>)) {
        let old = std::mem::replace(&mut *self.objects.lock(), listed.clone());
        let same_in = |all: &BTreeMap<String, Arc<K>>, key: &str, object: &K| {
            all.get(key).filter(|it| it.uid() == object.uid()).cloned()
        };
        for (key, object) in &old {
            if same_in(&listed, key, object).is_none() {
                on_change(Change { object, before: None });
            }
        }
        for (key, object) in &listed {
            let before = same_in(&old, key, object);
            if before.as_ref().is_none_or(|it| it.resource_version() != object.resource_version()) {
                on_change(Change { object, before: before.as_deref() });
            }
        }
        self.filled.cancel();
    }
}
