//! What the controller watches, and which objects each change wakes.

use k8s_openapi::api::core::v1::{Event, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::{CSIDriver, StorageClass};
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};

use super::cache::{Cache, Change, key_of};
use super::deletion::helpers;
use super::requests::Object;
use super::{Controller, expand, provision};
use crate::driver::{MOUNTER_KEY, NAMESPACE, VOLUME_LABEL};
use crate::manifest::mounter::volumes::is_mounters;
use crate::manifest::mounter::{DRIVER, Mounter};

#[derive(Default)]
pub struct Caches {
    pub claims: Cache<PersistentVolumeClaim>,
    /// Those of mountlet's driver.
    pub volumes: Cache<PersistentVolume>,
    pub classes: Cache<StorageClass>,
    pub mounters: Cache<Mounter>,
    /// Only mountlet's own.
    pub drivers: Cache<CSIDriver>,
    pub mounter_pods: Cache<PartialObjectMeta<Pod>>,
    pub helper_pods: Cache<Pod>,
    /// The warnings about helper pods.
    pub warnings: Cache<Event>,
}

impl Caches {
    pub async fn filled(&self) {
        tokio::join!(
            self.claims.filled(),
            self.volumes.filled(),
            self.classes.filled(),
            self.mounters.filled(),
            self.drivers.filled(),
            self.mounter_pods.filled(),
            self.helper_pods.filled(),
            self.warnings.filled(),
        );
    }
}

impl Controller {
    pub(super) async fn watch(&self) {
        let Self { caches, client, .. } = self;
        let all = Config::default;
        tokio::join!(
            caches.claims.follow(self.api(), all(), |_| true, |it| self.claim_changed(it)),
            caches.volumes.follow(self.api(), all(), is_mounters, |it| { self.volume_changed(it) }),
            caches.classes.follow(self.api(), all(), |_| true, |_| self.claims.wake_waiting()),
            caches.mounters.follow(self.api(), all(), |_| true, |it| self.mounter_changed(it)),
            caches.drivers.follow(
                self.api(),
                all().fields(&format!("metadata.name={DRIVER}")),
                |_| true,
                |_| self.drivers.wake(DRIVER),
            ),
            caches.mounter_pods.follow(
                Api::namespaced(client.clone(), NAMESPACE),
                all().labels(VOLUME_LABEL),
                |_| true,
                |it| self.mounter_pod_changed(it),
            ),
            caches.helper_pods.follow(
                Api::namespaced(client.clone(), NAMESPACE),
                all().labels(helpers::LABEL),
                |_| true,
                |it| self.wake_owner(it.object),
            ),
            caches.warnings.follow(
                Api::namespaced(client.clone(), NAMESPACE),
                all().fields("type=Warning,involvedObject.kind=Pod"),
                |it| it.involved_object.name.as_deref().is_some_and(helpers::is_name),
                |it| self.warning_changed(it.object),
            ),
        );
    }

    /// Returns the client for a kind, in all namespaces.
    pub(super) fn api<K: Object>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    fn claim_changed(&self, Change { object: claim, before }: Change<'_, PersistentVolumeClaim>) {
        if provision::is_wanted(claim) || expand::wanted_size(claim).is_some() {
            self.claims.wake(&key_of(claim));
        }
        self.wake_owner(claim);
        if before.is_none() {
            // A volume may be seen as Released before its claim is seen to go.
            let bound = claim.spec.as_ref().and_then(|it| it.volume_name.clone());
            for name in bound.into_iter().chain([provision::volume_name(claim)]) {
                if self.caches.volumes.get(&name).is_some() {
                    self.volumes.wake(&name);
                }
            }
        }
    }

    fn volume_changed(&self, Change { object, before }: Change<'_, PersistentVolume>) {
        if helpers::is_name(&object.name_any()) {
            return self.wake_owner(object);
        }
        self.volumes.wake(&object.name_any());
        // Whether a folder may be removed, or given to a new claim, depends on the other volumes.
        for name in self.turns.lock().running() {
            self.volumes.wake(name);
        }
        if before.is_none_or(|it| it.spec != object.spec) {
            self.claims.wake_waiting();
        }
    }

    fn mounter_changed(&self, Change { object, before }: Change<'_, Mounter>) {
        self.statuses.wake(&object.name_any());
        if before.is_none_or(|it| it.spec != object.spec) {
            self.claims.wake_waiting();
            self.drivers.wake(DRIVER);
        }
    }

    fn mounter_pod_changed(&self, Change { object, before }: Change<'_, PartialObjectMeta<Pod>>) {
        if before.is_none_or(|it| it.labels() != object.labels())
            && let Some(mounter) = object.annotations().get(MOUNTER_KEY)
        {
            self.statuses.wake(mounter);
        }
    }

    fn warning_changed(&self, warning: &Event) {
        let name = warning.involved_object.name.as_deref().unwrap_or_default();
        if let Some(pod) = self.caches.helper_pods.get(&format!("{NAMESPACE}/{name}")) {
            self.wake_owner(&*pod);
        }
    }

    /// Wakes the volume that an object helps to delete, if it is a helper.
    fn wake_owner(&self, object: &impl Object) {
        if let Some(name) = helpers::owner_of(object) {
            self.volumes.wake(name);
        }
    }
}
