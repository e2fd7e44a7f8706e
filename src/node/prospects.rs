//! What the pods that are here could still bring about, and so whether a wait has any prospect.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{self as api, Pod};

use super::control::{has_finished, is_deleting, is_foreground, phase, remaining};
use super::engine::Engine;
use super::mounters;
use super::registration::REGISTRY_DIR;
use super::waits::{Step, Wait};
use crate::container::Container;
use crate::linux::path;
use crate::manifest::{Key, Propagation, Resource};
use crate::pending::Awaited;
use crate::volume::utility::{self, Registration};
use crate::volume::{containers, spec_of};

const MOUNT_POD_DIR: &str = "/var/lib/kubelet/plugin-containers";
/// How long a running pod gets to register as a mount pod before the host's utility is used.
const TIME_TO_REGISTER: Duration = Duration::from_secs(5);

/// The hostPaths that a container can write to.
fn writable_paths<'a>(
    pod: &'a Pod,
    container: &'a api::Container,
) -> impl Iterator<Item = PathBuf> + 'a {
    let writable =
        container.volume_mounts.iter().flatten().filter(|mount| mount.read_only != Some(true));
    writable.filter_map(|mount| {
        let volume =
            spec_of(pod).volumes.iter().flatten().find(|volume| volume.name == mount.name)?;
        Some(path::clean(
            Path::new(&volume.host_path.as_ref()?.path)
                .join(mount.sub_path.as_deref().unwrap_or_default()),
        ))
    })
}

/// Whether the pod can write to `wanted`, or makes it on the way to a folder below it.
fn can_make(pod: &Pod, wanted: &Path) -> bool {
    let mut paths = containers(spec_of(pod)).flat_map(|container| writable_paths(pod, container));
    paths.any(|path| wanted.starts_with(&path) || path.starts_with(wanted))
}

/// How many drivers a pod may register.
pub fn registrars(pod: &Pod) -> usize {
    let is_registrar = |container: &&api::Container| {
        writable_paths(pod, container).any(|path| path.starts_with(REGISTRY_DIR))
    };
    containers(spec_of(pod))
        .filter(is_registrar)
        .count()
        .max(can_make(pod, REGISTRY_DIR.as_ref()).into())
}

pub fn uses_propagation(pod: &Pod, mode: Propagation) -> bool {
    let mut mounts =
        containers(spec_of(pod)).flat_map(|container| container.volume_mounts.iter().flatten());
    mounts.any(|mount| Propagation::of(mount) == mode)
}

impl Engine {
    /// Whether something here could end the wait, with no help from the user.
    pub(super) fn has_prospect(&self, key: &Key, wait: &Wait) -> bool {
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
                self.waits.of(claim).iter().all(|(_, wait)| self.has_prospect(claim, wait))
            }
            Some(Awaited::Path { node_path, .. }) => helpers().any(|pod| can_make(&pod, node_path)),
            Some(Awaited::MountPod(_)) => {
                helpers().any(|pod| can_make(&pod, MOUNT_POD_DIR.as_ref()))
            }
            Some(Awaited::Server) => {
                let is_consumer = mounters::consumer_test(self);
                helpers().any(|pod| !mounters::is_mounter_pod(&pod) && !is_consumer(&pod))
            }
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
                let pod = self.worker(uid).map(|worker| worker.pod());
                pod.is_none_or(|pod| is_foreground(&pod) || is_deleting(&*pod))
            }
        }
    }

    /// A pod is of no help once it has ended, or has an error that only the user can cure. A side
    /// container that is stuck, such as a liveness probe, does not count.
    fn can_help(&self, pod: &Pod) -> bool {
        let is_essential = |step: &Step| {
            let container =
                containers(spec_of(pod)).find(|each| Some(each.name.as_str()) == step.container());
            container.is_none_or(|container| {
                !container.image.as_deref().unwrap_or_default().contains("livenessprobe")
            })
        };
        let is_stuck = |(step, wait): &(Step, Wait)| {
            matches!(wait.awaited, None | Some(Awaited::Object)) && is_essential(step)
        };
        !has_finished(pod) && !self.waits.of(&pod.key()).iter().any(is_stuck)
    }
}

/// The mount pods of one node.
pub struct MountPods {
    pub engine: Weak<Engine>,
    pub node: String,
}

impl MountPods {
    fn pods(&self) -> Vec<Arc<Pod>> {
        let mut pods =
            self.engine.upgrade().map(|engine| engine.store.list::<Pod>()).unwrap_or_default();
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
        let container = self
            .engine
            .upgrade()
            .and_then(|engine| engine.worker(pod.uid())?.running(&wanted.container_name));
        container.with_context(|| {
            format!("container {} of {named} is not running", wanted.container_name)
        })
    }

    fn starting(&self, asker: &Key) -> Option<Key> {
        let engine = self.engine.upgrade()?;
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
            let waits = engine.waits.of(key);
            key == asker
                || waits.iter().any(|it| matches!(it.1.awaited, Some(Awaited::MountPod(_))))
        };
        let mut pods = self.pods();
        pods.retain(|pod| can_make(pod, MOUNT_POD_DIR.as_ref()) && engine.can_help(pod));
        pods.iter().filter(|pod| is_new(pod)).map(|pod| pod.key()).find(|key| !needs_one(key))
    }
}
