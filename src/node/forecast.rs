//! Whether a wait can end with no help from the user, judged by what the pods here could still do.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use super::abilities::{can_be_mount_pod, can_make, mounter_consumers, registrars};
use super::object::{has_finished, is_deleting, is_foreground, is_mounter_pod, is_ready};
use super::pod::Workers;
use super::registration::Providers;
use super::skipped;
use super::waits::{Step, Wait, Waits};
use crate::manifest::{Key, Resource, SidecarKind};
use crate::pending::Awaited;
use crate::store::Store;
use crate::volume::csi::Drivers;
use crate::volume::{containers, spec_of};

#[derive(Clone)]
pub struct Forecast {
    pub store: Arc<Store>,
    pub waits: Arc<Waits>,
    pub workers: Arc<Workers>,
    pub providers: Arc<Providers>,
    pub drivers: Arc<Drivers>,
}

impl Forecast {
    /// Tells whether something here could end the wait.
    pub fn can_progress(&self, key: &Key, wait: &Wait) -> bool {
        let helpers = || {
            self.store
                .list::<Pod>()
                .into_iter()
                .filter(|pod| pod.key() != *key && self.can_help(pod))
        };
        match &wait.awaited {
            None | Some(Awaited::Object | Awaited::Correction) => false,
            Some(Awaited::Progress | Awaited::Retry) => true,
            Some(Awaited::Claim(claim)) => {
                self.waits.of(claim).iter().all(|(_, wait)| self.can_progress(claim, wait))
            }
            Some(Awaited::Path { node_path, .. }) => helpers().any(|pod| can_make(&pod, node_path)),
            Some(Awaited::MountPod(_)) => helpers().any(|pod| can_be_mount_pod(&pod)),
            Some(Awaited::Server) => {
                let is_consumer = mounter_consumers(&self.store);
                helpers().any(|pod| !is_mounter_pod(&pod) && !is_consumer(&pod))
            }
            Some(Awaited::Peer) => self.is_background_work_starting(),
            Some(Awaited::Driver(name)) => helpers().any(|pod| {
                let provided = self.providers.drivers_of(pod.uid());
                provided.len() < registrars(&pod)
                    || name.as_ref().is_some_and(|name| provided.contains(name))
            }),
            Some(Awaited::Controller(_)) => {
                let controllers = self.drivers.controller_pods("");
                helpers().any(|pod| controllers.iter().any(|uid| uid == pod.uid()))
            }
            Some(Awaited::OtherPod(uid)) => {
                let pod = self.workers.get(uid).map(|worker| worker.pod());
                pod.is_none_or(|pod| is_foreground(&pod) || is_deleting(&*pod))
            }
        }
    }

    /// Tells whether a pod may still do its job. It will not once it has ended, or has an error
    /// that only the user can cure. A liveness probe's container that is stuck does not count.
    pub fn can_help(&self, pod: &Pod) -> bool {
        let is_essential = |step: &Step| {
            let container =
                containers(spec_of(pod)).find(|each| Some(each.name.as_str()) == step.container());
            container.and_then(SidecarKind::of) != Some(SidecarKind::LivenessProbe)
        };
        let is_stuck = |(step, wait): &(Step, Wait)| {
            let is_hopeless = match wait.awaited {
                Some(Awaited::Peer) => !self.is_background_work_starting(),
                _ => needs_user(wait),
            };
            is_hopeless && is_essential(step)
        };
        !has_finished(pod) && !self.waits.of(&pod.key()).iter().any(is_stuck)
    }

    /// Tells whether a background pod is on its way to being ready.
    fn is_background_work_starting(&self) -> bool {
        let is_blocked =
            |(_, wait): &(Step, Wait)| needs_user(wait) || wait.awaited == Some(Awaited::Peer);
        self.store.list::<Pod>().iter().any(|pod| {
            let waits = self.waits.of(&pod.key());
            let lacks_driver = |(_, wait): &(Step, Wait)| {
                matches!(wait.awaited, Some(Awaited::Driver(_) | Awaited::Claim(_)))
            };
            !is_foreground(pod)
                && !is_ready(pod)
                && !skipped::is_idle(spec_of(pod))
                && !has_finished(pod)
                && !waits.iter().any(|wait| is_blocked(wait) || lacks_driver(wait))
        })
    }
}

fn needs_user(wait: &Wait) -> bool {
    matches!(wait.awaited, None | Some(Awaited::Object))
}
