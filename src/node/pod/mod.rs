//! A pod's life, from scheduling to the removal of its folders.
//!
//! The first half, [`Worker::live`], may be dropped at any wait. The second half then stops and
//! undoes whatever the disk says there is, as it would for a pod found after a crash.

mod dns;
mod eviction;
mod expansion;
mod handler;
mod launch;
mod oom;
mod probe;
mod sandbox;
mod status;
mod stop;
mod supervise;
mod teardown;
mod volumes;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::{self as api, Pod};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

pub use status::Failure;

use super::api_server::ApiServer;
use super::containers::Containers;
use super::local_node::LocalNode;
use super::network::Network;
use super::object::{has_finished, is_deleting};
use super::registration::PluginRegistry;
use super::retry::Retrier;
use super::role::Role;
use super::scheduler::{self, Scheduler};
use super::services::Services;
use super::start_limiter::StartLimiter;
use super::waits::{Step, Waits};
use crate::container::Container;
use crate::linux::cgroup_lock;
use crate::log::OrLog;
use crate::manifest::{Key, Resource};
use crate::state;
use crate::volume::{self, Volume, Volumes, spec_of};
use sandbox::Sandbox;
use status::State;

/// What a pod's task uses of its node.
pub struct PodContext {
    pub api: Arc<ApiServer>,
    pub waits: Arc<Waits>,
    pub retrier: Retrier,
    pub scheduler: Scheduler,
    pub plugins: PluginRegistry,
    pub containers: Containers,
    pub network: Arc<Network>,
    pub services: Arc<Services>,
    pub start_limiter: StartLimiter,
    pub role: Role,
    /// Tells whether a pod has yet to undo a volume of a pod or a claim that is being deleted.
    pub has_work_left: Box<dyn Fn(&Pod) -> bool + Send + Sync>,
}

/// The workers of a node, by their pod's uid.
#[derive(Default)]
pub struct Workers(Mutex<HashMap<String, Arc<Worker>>>);

impl Workers {
    pub fn get(&self, uid: &str) -> Option<Arc<Worker>> {
        self.0.lock().get(uid).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Worker>> {
        self.0.lock().values().cloned().collect()
    }

    /// Waits until running pods are shown as such. One that is not ready may never be.
    pub async fn adopted(&self, patience: Duration) {
        let workers = self.all();
        let adopted = join_all(workers.iter().map(|worker| worker.adopted()));
        tokio::time::timeout(patience, adopted).await.or_debug("see all pods adopted in time");
    }

    /// Tells a pod's worker of a change, or starts one.
    pub fn sync(self: &Arc<Self>, context: &Arc<PodContext>, pod: &Arc<Pod>) {
        if let Some(worker) = self.get(pod.uid()) {
            return worker.update(pod);
        }
        let (workers, worker) = (self.clone(), Worker::new(context, pod));
        self.0.lock().insert(worker.uid.clone(), worker.clone());
        let span = tracing::error_span!(parent: None, "pod", pod = %worker.key);
        let life = async move {
            worker.run().await;
            workers.0.lock().remove(&worker.uid);
        };
        tokio::spawn(life.instrument(span));
    }
}

/// The task of one pod, and what it has found out.
pub struct Worker {
    context: Arc<PodContext>,
    pub key: Key,
    pub uid: String,
    /// The pod as it was last applied or deleted. Its status may be old.
    desired: watch::Sender<Arc<Pod>>,
    state: watch::Sender<State>,
    /// Blocking work, which goes on when its caller is dropped.
    work: TaskTracker,
    /// Its node. This and the next two are set in their order, as the pod comes that far.
    node: OnceLock<Arc<volume::VolumeContext>>,
    ready_volumes: Mutex<BTreeMap<String, Volume>>,
    sandbox: OnceLock<Sandbox>,
    /// Cancelled when the pod is to stop for the machine's shutdown.
    halt: CancellationToken,
}

impl Worker {
    fn new(context: &Arc<PodContext>, pod: &Arc<Pod>) -> Arc<Self> {
        let worker = Arc::new(Self {
            context: context.clone(),
            key: pod.key(),
            uid: pod.uid().to_owned(),
            state: watch::Sender::new(State::new(pod)),
            desired: watch::Sender::new(pod.clone()),
            work: TaskTracker::new(),
            node: OnceLock::new(),
            ready_volumes: Mutex::default(),
            sandbox: OnceLock::new(),
            halt: CancellationToken::new(),
        });
        worker.work.close();
        // A pod that an earlier process had begun keeps its node and claims, ahead of any new pod.
        if let Some(node) = context.scheduler.nodes.of(pod).filter(|_| worker.dir().exists()) {
            context.api.store.observe(&worker.key, |pod| scheduler::assign(pod, node));
            context.scheduler.reserve(pod, node);
            worker.take_place(node);
        }
        worker
    }

    fn update(&self, pod: &Arc<Pod>) {
        self.desired.send_if_modified(|known| {
            let changed = !Arc::ptr_eq(known, pod) && known.metadata != pod.metadata;
            *known = pod.clone();
            changed
        });
    }

    async fn run(self: &Arc<Self>) {
        let failure = if has_finished(&self.pod()) {
            None
        } else {
            self.publish_status();
            let failure = tokio::select! {
                biased;
                () = self.dismissed() => None,
                () = self.halt.cancelled() => None,
                failure = self.live() => failure,
            };
            if self.is_halted() && !is_deleting(&*self.pod()) {
                return self.rest_until_reboot().await;
            }
            Some(failure)
        };
        self.stop(failure.is_some()).await;
        if let Some(failure) = failure {
            self.undo(Step::Remove, || async { self.publish_end(failure.clone()) }).await;
        }
        self.tear_down().await;
        self.context.scheduler.reservations.release(&self.uid);
        self.come_to_rest();
        self.deleted().await;
        self.remove().await;
    }

    async fn deleted(&self) {
        until(&self.desired, |pod| is_deleting(&**pod)).await;
    }

    /// Returns when the pod has finished, with the reason if that is not its containers' doing.
    async fn live(self: &Arc<Self>) -> Option<Failure> {
        if self.node.get().is_none() {
            cgroup_lock::warm();
            // It is made beside the volumes. The first container waits for it, and gets any error.
            let parent = self.context.containers.parent_cgroup.clone();
            self.work.spawn_blocking(move || parent.prepare());
            let schedule = || async {
                let node = self.context.scheduler.schedule(&self.pod())?;
                state::create_private_dir(&self.dir())?;
                Ok(node)
            };
            self.take_place(self.retry(Step::Schedule, "", schedule).await);
        }
        let started = async {
            self.set_up_volumes().await;
            let sandbox = self
                .retry(Step::Sandbox, "its network is being set up", || self.set_up_sandbox())
                .await;
            self.sandbox.get_or_init(|| sandbox);
            self.publish_status();
            let count = self.state.borrow().containers.len();
            let containers = join_all((0..count).map(|index| self.supervise(index)));
            tokio::join!(containers, self.keep_volumes_fresh(), self.await_name_server()).1
        };
        tokio::select! {
            never = started => match never {},
            () = until(&self.state, State::has_finished) => None,
            failure = self.enforce_limits() => Some(failure),
        }
    }

    fn take_place(&self, node: &LocalNode) {
        self.node.get_or_init(|| node.context.clone());
        self.context.plugins.watch_if_needed(node, &self.pod());
    }

    async fn retry<T, F: Future<Output = Result<T>>>(
        &self,
        step: Step,
        doing: &str,
        attempt: impl FnMut() -> F,
    ) -> T {
        let show = || self.publish_status();
        self.context
            .retrier
            .retry(self.context.waits.begin(&self.key, step, &show), doing, attempt)
            .await
    }

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let worker = self.clone();
        self.work.spawn_blocking(move || work(&worker)).await?
    }

    /// Returns once the status shows the containers that an earlier process left running.
    pub async fn adopted(&self) {
        let names: Vec<String> =
            self.state.borrow().containers.iter().map(|each| each.status.name.clone()).collect();
        let running: Vec<usize> =
            (0..names.len()).filter(|&index| self.running(&names[index]).is_some()).collect();
        let is_known = |state: &State| {
            running.iter().all(|&index| {
                state.containers[index].status.ready || state.containers[index].concluded.is_some()
            })
        };
        until(&self.state, is_known).await;
    }

    /// Has the pod stopped and its volumes released. Its object and its files stay.
    pub fn halt(&self) {
        self.halt.cancel();
    }

    pub fn is_halted(&self) -> bool {
        self.halt.is_cancelled()
    }

    /// Tells whether it has finished or been halted, and holds nothing but files.
    pub fn is_at_rest(&self) -> bool {
        self.state.borrow().at_rest
    }

    /// Returns the pod with its node and status, as the store has it.
    pub fn pod(&self) -> Arc<Pod> {
        self.stored().unwrap_or_else(|| self.desired.borrow().clone())
    }

    fn stored(&self) -> Option<Arc<Pod>> {
        let stored = self.context.api.store.get::<Pod>(&self.key.namespace, &self.key.name);
        stored.filter(|pod| pod.uid() == self.uid)
    }

    /// Returns the pod's volumes, once it has a node.
    pub fn volumes(&self) -> Option<Volumes> {
        Some(Volumes { node: self.node.get()?.clone(), pod: self.pod(), work: self.work.clone() })
    }

    fn container_spec(&self, index: usize) -> api::Container {
        let (pod, name) = (self.pod(), self.container_name(index));
        volume::containers(spec_of(&pod))
            .find(|container| container.name == name)
            .cloned()
            .unwrap_or_default()
    }

    fn container_name(&self, index: usize) -> String {
        self.state.borrow().containers[index].status.name.clone()
    }

    fn dir(&self) -> PathBuf {
        self.context.containers.pod_dir(&self.uid)
    }

    fn memory(&self) -> PathBuf {
        self.context.containers.pod_memory(&self.uid)
    }

    pub fn container(&self, name: &str, attempt: u32) -> Container {
        self.context.containers.get(&self.uid, name, attempt)
    }

    /// Returns the starts of a container that are on disk, oldest first.
    pub fn attempts(&self, name: &str) -> Vec<u32> {
        let all = self.context.containers.starts_of(&self.uid).into_iter().flatten();
        let mut numbers: Vec<u32> =
            all.filter(|(each, _)| each == name).map(|(_, number)| number).collect();
        numbers.sort_unstable();
        numbers
    }

    /// Returns the container of this name, if it is running.
    pub fn running(&self, name: &str) -> Option<Container> {
        let container = self.container(name, *self.attempts(name).last()?);
        let status = container.status();
        (status.started.is_some() && status.end.is_none()).then_some(container)
    }
}

/// Waits until a value passes `test`.
async fn until<T>(value: &watch::Sender<T>, test: impl FnMut(&T) -> bool) {
    // This fails only once the sender has gone, and that is borrowed here.
    let _ = value.subscribe().wait_for(test).await;
}

/// Waits for a change that a subscriber has not seen.
async fn changed<T>(value: &mut watch::Receiver<T>) {
    if value.changed().await.is_err() {
        std::future::pending().await
    }
}
