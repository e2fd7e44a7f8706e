//! Which pods others depend on for their volumes, and so must not stop first.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeSpec, Pod, Volume};

use super::abilities::uses_propagation;
use super::claims::snapshots::leaving_contents;
use super::claims::{class_in_doubt, volume_of};
use super::object::{has_finished, is_deleting, is_foreground, is_mounter_pod};
use super::pod::Workers;
use super::registration::Providers;
use super::servers::Fronts;
use crate::manifest::snapshot::VolumeSnapshotContent;
use crate::manifest::{Key, Propagation, Resource};
use crate::store::Store;
use crate::volume::csi::Drivers;
use crate::volume::{claim_name, spec_of};

/// When a node is taken down, its pods stop in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StopOrder {
    /// It may use what other pods provide, and provides nothing.
    Consumer,
    ConsumerAndProvider,
    Other,
    /// Another pod needs it to undo a volume.
    ProviderInUse,
    /// Its driver deletes it, once its volume is unpublished.
    MounterPod,
}

#[derive(Clone)]
pub struct TeardownOrder {
    pub store: Arc<Store>,
    pub workers: Arc<Workers>,
    pub providers: Arc<Providers>,
    pub drivers: Arc<Drivers>,
}

impl TeardownOrder {
    /// Returns the place of `pod` among `all` that are left.
    pub fn place_of(&self, pod: &Pod, all: &[Arc<Pod>]) -> StopOrder {
        if is_mounter_pod(pod) {
            return StopOrder::MounterPod;
        }
        let has_provided_volume = spec_of(pod).volumes.iter().flatten().any(|volume| {
            volume.csi.is_some()
                || volume.nfs.is_some()
                || volume.glusterfs.is_some()
                || claim_name(pod, volume).is_some()
        });
        let is_consumer = is_foreground(pod)
            || has_provided_volume
            || uses_propagation(pod, Propagation::HostToContainer);
        let is_server = self.may_be_server(pod);
        // Stopping late costs nothing here, so a client need not name the Service.
        let needs_it = |other: &Arc<Pod>| {
            self.needs(other, pod) || is_server && self.is_client(other) && !has_finished(other)
        };
        match (self.may_provide(pod), is_consumer) {
            (false, true) => StopOrder::Consumer,
            (true, _) if all.iter().any(needs_it) => StopOrder::ProviderInUse,
            (true, true) => StopOrder::ConsumerAndProvider,
            (_, false) => StopOrder::Other,
        }
    }

    /// Tells whether a pod has a volume that may depend on a server.
    pub fn is_client(&self, pod: &Pod) -> bool {
        spec_of(pod).volumes.iter().flatten().any(|volume| match self.bound_spec(pod, volume) {
            Some(it) => it.csi.is_some() || it.nfs.is_some() || it.glusterfs.is_some(),
            None => volume.csi.is_some() || volume.nfs.is_some() || volume.glusterfs.is_some(),
        })
    }

    /// Returns the PersistentVolume behind a pod's volume, if that is a claim's.
    fn bound_spec(&self, pod: &Pod, volume: &Volume) -> Option<PersistentVolumeSpec> {
        let claim = self.store.get(pod.namespace(), &claim_name(pod, volume)?)?;
        volume_of(&self.store, &claim)?.spec.clone()
    }

    /// Tells whether the pod runs the node plugin or the controller of `driver`.
    fn provides(&self, pod: &Pod, driver: &str) -> bool {
        self.providers.drivers_of(pod.uid()).contains(driver)
            || self.drivers.controller_pods(driver).iter().any(|uid| uid == pod.uid())
    }

    fn may_provide(&self, pod: &Pod) -> bool {
        uses_propagation(pod, Propagation::Bidirectional)
            || self.drivers.is_controller(pod.uid())
            || !self.providers.drivers_of(pod.uid()).is_empty()
            || self.may_be_server(pod)
    }

    /// Tells whether a pod may be the server of others' volumes: it is behind a Service, and has no
    /// such volume itself.
    fn may_be_server(&self, pod: &Pod) -> bool {
        !Fronts::of(&self.store, pod).is_empty() && !self.is_client(pod)
    }

    /// Tells whether it takes `provider` to undo a volume of `consumer`.
    fn needs(&self, consumer: &Pod, provider: &Pod) -> bool {
        let volumes = self.workers.get(consumer.uid()).and_then(|worker| worker.volumes());
        volumes.filter(|_| consumer.uid() != provider.uid()).is_some_and(|volumes| {
            let mut drivers = volumes.used().filter_map(|volume| volumes.driver_of(volume));
            volumes.is_served_by(provider.uid()) || drivers.any(|it| self.provides(provider, &it))
        })
    }

    /// Returns a pod that stays, and whose volume would die with this mount pod.
    pub fn served_by(&self, provider: &Pod, goes: impl Fn(&Pod) -> bool) -> Option<Key> {
        if !uses_propagation(provider, Propagation::Bidirectional) {
            return None;
        }
        let stays = |pod: &Pod| !goes(pod) && !is_deleting(pod) && !has_finished(pod);
        let mut all = self.workers.all().into_iter().filter_map(|worker| worker.volumes());
        all.find(|it| stays(&it.pod) && it.is_served_by(provider.uid())).map(|it| it.pod.key())
    }

    /// As [`Self::has_work_left`], for the pods that are being deleted.
    pub fn serves_the_deleted(&self, provider: &Pod) -> bool {
        self.may_provide(provider) && {
            let pods = self.store.list::<Pod>();
            self.has_work_left(
                provider,
                &Vec::from_iter(pods.iter().filter(|it| is_deleting(&***it))),
            )
        }
    }

    /// Tells whether the pod has yet to undo a volume of a pod in `leaving`, or a deleted claim
    /// or snapshot.
    pub fn has_work_left(&self, provider: &Pod, leaving: &[&Arc<Pod>]) -> bool {
        if !self.may_provide(provider) {
            return false;
        }
        let (store, fronts) = (&self.store, Fronts::of(&self.store, provider));
        let is_server = self.may_be_server(provider);
        let is_deleted = |claim: &&Arc<PersistentVolumeClaim>| is_deleting(&***claim);
        let is_its_claim = |claim: &Arc<PersistentVolumeClaim>| {
            if let Some(it) = volume_of(store, claim).and_then(|volume| volume.spec.clone()?.csi) {
                return self.provides(provider, &it.driver)
                    || is_server && fronts.are_named_by(&it);
            }
            class_in_doubt(store, claim).is_some_and(|it| {
                self.provides(provider, &it.provisioner)
                    || is_server && fronts.are_named_by(&it.parameters)
            })
        };
        let is_its_snapshot = |content: &Arc<VolumeSnapshotContent>| {
            self.provides(provider, &content.spec.driver)
                || is_server && fronts.are_named_by(content)
        };
        let is_its_client = |pod: &Pod| {
            spec_of(pod).volumes.iter().flatten().any(|volume| match self.bound_spec(pod, volume) {
                Some(it) => fronts.are_named_by(&(it.csi, it.nfs)),
                None => fronts.are_named_by(&(&volume.csi, &volume.nfs)),
            })
        };
        leaving.iter().any(|pod| self.needs(pod, provider) || is_server && is_its_client(pod))
            || store.list().iter().filter(is_deleted).any(is_its_claim)
            || leaving_contents(store).iter().any(is_its_snapshot)
    }
}
