//! Finding the mount pod that runs `mount` for an `nfs` or `glusterfs` volume.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;

use super::abilities::can_be_mount_pod;
use super::forecast::Forecast;
use super::object::{phase, remaining};
use crate::container::Container;
use crate::manifest::{Key, Resource};
use crate::pending::Awaited;
use crate::volume::spec_of;
use crate::volume::utility::{self, Registration};

/// How long a running pod gets to register as a mount pod before the host's utility is used.
const TIME_TO_REGISTER: Duration = Duration::from_secs(5);

/// The mount pods of one node.
pub struct MountPods {
    pub forecast: Forecast,
    pub node: String,
}

impl MountPods {
    fn pods(&self) -> Vec<Arc<Pod>> {
        let mut pods = self.forecast.store.list::<Pod>();
        pods.retain(|pod| spec_of(pod).node_name.as_ref().is_none_or(|node| *node == self.node));
        pods
    }
}

impl utility::MountPods for MountPods {
    fn find(&self, wanted: &Registration) -> Result<Container> {
        let named = format!("pod {}/{}", wanted.pod_namespace, wanted.pod_name);
        let pod = self
            .pods()
            .into_iter()
            .find(|pod| (pod.namespace(), pod.name()) == (&wanted.pod_namespace, &wanted.pod_name));
        let pod = pod.with_context(|| format!("the registered {named} is gone"))?;
        ensure!(pod.uid() == wanted.pod_uid, "the registration is that of an earlier {named}");
        let worker = self.forecast.workers.get(pod.uid());
        let container = worker.and_then(|worker| worker.running(&wanted.container_name));
        container.with_context(|| {
            format!("container {} of {named} is not running", wanted.container_name)
        })
    }

    fn starting(&self, asker: &Key) -> Option<Key> {
        let is_new = |pod: &Pod| {
            let statuses =
                pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
            let mut starts = statuses
                .filter_map(|status| status.state.as_ref()?.running.as_ref()?.started_at.as_ref());
            phase(pod) == "Pending"
                || starts.any(|start| !remaining(start, TIME_TO_REGISTER).is_zero())
        };
        // Two pods that both need a utility would wait for each other.
        let needs_one = |key: &Key| {
            let waits = self.forecast.waits.of(key);
            key == asker
                || waits.iter().any(|it| matches!(it.1.awaited, Some(Awaited::MountPod(_))))
        };
        let mut pods = self.pods();
        pods.retain(|pod| can_be_mount_pod(pod) && self.forecast.can_help(pod));
        pods.iter().filter(|pod| is_new(pod)).map(|pod| pod.key()).find(|key| !needs_one(key))
    }
}
