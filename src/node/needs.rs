//! Which pods others depend on for their volumes, and so must not stop first.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};

use super::control::{has_finished, is_deleting, volume_of};
use super::engine::Engine;
use super::prospects::uses_propagation;
use crate::manifest::{Key, Propagation, Resource};

impl Engine {
    /// Whether the pod runs the node plugin or the controller of `driver`.
    fn provides(&self, pod: &Pod, driver: &str) -> bool {
        self.providers.drivers_of(pod.uid()).contains(driver)
            || self.drivers.controller_pods(driver).iter().any(|uid| uid == pod.uid())
    }

    pub(super) fn may_provide(&self, pod: &Pod) -> bool {
        uses_propagation(pod, Propagation::Bidirectional)
            || self.drivers.is_controller(pod.uid())
            || !self.providers.drivers_of(pod.uid()).is_empty()
    }

    /// Whether it takes `provider` to undo a volume of `consumer`.
    pub(super) fn needs(&self, consumer: &Pod, provider: &Pod) -> bool {
        let volumes = self.worker(consumer.uid()).and_then(|worker| worker.volumes());
        volumes.filter(|_| consumer.uid() != provider.uid()).is_some_and(|volumes| {
            let mut drivers = volumes.used().filter_map(|volume| volumes.driver_of(volume));
            volumes.is_served_by(provider.uid()) || drivers.any(|it| self.provides(provider, &it))
        })
    }

    /// A pod that stays, and whose volume would die with this mount pod.
    pub(super) fn served_by(&self, provider: &Pod, goes: impl Fn(&Pod) -> bool) -> Option<Key> {
        if !uses_propagation(provider, Propagation::Bidirectional) {
            return None;
        }
        let stays = |pod: &Pod| !goes(pod) && !is_deleting(pod) && !has_finished(pod);
        let mut all = self.all_workers().into_iter().filter_map(|worker| worker.volumes());
        all.find(|it| stays(&it.pod) && it.is_served_by(provider.uid())).map(|it| it.pod.key())
    }

    /// Whether the pod has yet to undo a volume of a pod in `leaving`, or of a deleted claim.
    pub(super) fn has_work_left(&self, provider: &Pod, leaving: &[&Arc<Pod>]) -> bool {
        let is_its_claim = |claim: &Arc<PersistentVolumeClaim>| {
            let volume = volume_of(&self.store, claim).filter(|_| is_deleting(&**claim));
            let source = volume.and_then(|volume| volume.spec.clone()?.csi);
            source.is_some_and(|source| self.provides(provider, &source.driver))
        };
        self.may_provide(provider)
            && (leaving.iter().any(|pod| self.needs(pod, provider))
                || self.store.list().iter().any(is_its_claim))
    }
}
