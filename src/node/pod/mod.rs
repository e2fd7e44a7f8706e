//! A pod's life, from scheduling to the removal of its folders.
//!
//! The first half, [`Worker::live`], may be dropped at any wait. The second half then stops and
//! undoes whatever the disk says there is, as it would for a pod found after a crash.

mod dns;
mod env;
mod eviction;
mod handler;
mod launch;
mod oom;
mod probe;
mod sandbox;
mod status;
mod stop;
mod supervise;
mod volumes;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::{self as api, Pod};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

pub use env::{expand, of as environment};
pub use status::Failure;

use super::control::{self, has_finished, is_deleting};
use super::engine::Engine;
use super::waits::Step;
use super::{member, registration};
use crate::container::Container;
use crate::linux::{cgroup_lock, remove};
use crate::manifest::{Key, Resource};
use crate::state;
use crate::volume::{self, Volume, Volumes, spec_of};
use sandbox::Sandbox;
use status::State;

pub struct Worker {
    engine: Arc<Engine>,
    pub key: Key,
    pub uid: String,
    /// The pod as it was last applied or deleted. Its status may be old.
    desired: watch::Sender<Arc<Pod>>,
    state: watch::Sender<State>,
    /// Blocking work, which goes on when its caller is dropped.
    work: TaskTracker,
    /// These are known in this order, once the pod has come that far.
    host: OnceLock<Arc<volume::Host>>,
    ready_volumes: Mutex<BTreeMap<String, Volume>>,
    sandbox: OnceLock<Sandbox>,
}

impl Worker {
    pub fn spawn(engine: &Arc<Engine>, pod: Arc<Pod>) {
        let worker = Arc::new(Self {
            engine: engine.clone(),
            key: pod.key(),
            uid: pod.uid().to_owned(),
            state: watch::Sender::new(State::new(&pod)),
            desired: watch::Sender::new(pod.clone()),
            work: TaskTracker::new(),
            host: OnceLock::new(),
            ready_volumes: Mutex::default(),
            sandbox: OnceLock::new(),
        });
        worker.work.close();
        // A pod that an earlier process had begun keeps its node and claims, ahead of any new pod.
        if let Some(node) = engine.node_of(&pod).filter(|_| worker.dir().exists()) {
            engine.store.observe(&worker.key, |pod| control::assign(pod, node));
            control::hold_claims(engine, &pod, node);
            worker.take_place(node);
        }
        engine.workers.lock().insert(worker.uid.clone(), worker.clone());
        tokio::spawn(worker.run());
    }

    pub fn update(&self, pod: &Arc<Pod>) {
        self.desired.send_if_modified(|known| {
            let changed = !Arc::ptr_eq(known, pod) && known.metadata != pod.metadata;
            *known = pod.clone();
            changed
        });
    }

    async fn run(self: Arc<Self>) {
        let mut desired = self.desired.subscribe();
        let failure = if has_finished(&self.pod()) {
            None
        } else {
            self.publish_status();
            let failure = tokio::select! {
                biased;
                _ = desired.wait_for(|pod| is_deleting(&**pod)) => None,
                failure = self.live() => failure,
            };
            Some(failure)
        };
        self.work.wait().await;
        if let Some(failure) = failure {
            self.stop_containers().await;
            self.persist(|| async { self.publish_end(failure.clone()) }).await;
        }
        if !self.persist(|| self.tear_down()).await {
            self.give_up().await;
        }
        self.engine.holds.release(&self.uid);
        self.state.send_modify(|state| state.at_rest = true);

        let _ = desired.wait_for(|pod| is_deleting(&**pod)).await;
        self.persist(|| self.remove()).await;
        self.engine.workers.lock().remove(&self.uid);
        // After an abandoned teardown, the object has to go all the same.
        if self
            .engine
            .store
            .get::<Pod>(&self.key.namespace, &self.key.name)
            .is_some_and(|pod| pod.uid() == self.uid)
        {
            let _ = self.engine.forget(&self.key);
        }
    }

    /// Returns when the pod has finished, with the reason if that is not its containers' doing.
    async fn live(self: &Arc<Self>) -> Option<Failure> {
        if self.host.get().is_none() {
            cgroup_lock::warm();
            let schedule = || async {
                let node = control::schedule(&self.engine, &self.pod())?;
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
            let _ = self.sandbox.set(sandbox);
            self.publish_status();
            let count = self.state.borrow().containers.len();
            let containers = join_all((0..count).map(|index| self.supervise(index)));
            tokio::join!(containers, self.keep_volumes_fresh()).1
        };
        let mut state = self.state.subscribe();
        tokio::select! {
            never = started => match never {},
            _ = state.wait_for(State::has_finished) => None,
            failure = self.enforce_limits() => Some(failure),
        }
    }

    fn take_place(&self, node: &member::Node) {
        let _ = self.host.set(node.host.clone());
        registration::watch_if_needed(&self.engine, node, &self.pod());
    }

    async fn tear_down(self: &Arc<Self>) -> Result<()> {
        let Some(volumes) = self.volumes() else { return Ok(()) };
        self.clean_up_containers().await?;
        let (dir, pin) = (self.dir(), self.network_pin());
        let (volumes, network) =
            tokio::join!(volumes.tear_down(), self.engine.network.disconnect(&dir, &pin));
        volumes.and(network)?;
        self.blocking(|worker| sandbox::remove(&worker.memory())).await
    }

    /// Does what can be done without the drivers. The claims stay, as they may still be published.
    async fn give_up(self: &Arc<Self>) {
        self.engine
            .waits
            .abandoned
            .send_modify(|keys| keys.extend(control::claims_of(&self.pod())));
        let _ = self.engine.network.disconnect(&self.dir(), &self.network_pin()).await;
        let _ = self.blocking(|worker| sandbox::remove(&worker.memory())).await;
    }

    async fn remove(self: &Arc<Self>) -> Result<()> {
        self.blocking(|worker| remove::tree(&worker.dir())).await?;
        self.engine.forget(&self.key)
    }

    /// Retries a step of the pod's end. Returns false if that has been given up.
    async fn persist<F: Future<Output = Result<()>>>(&self, attempt: impl FnMut() -> F) -> bool {
        tokio::select! {
            biased;
            () = self.retry(Step::Undo, "its volumes are being torn down", attempt) => true,
            () = self.engine.waits.until_abandoned(&self.key) => false,
        }
    }

    async fn retry<T, F: Future<Output = Result<T>>>(
        &self,
        step: Step,
        doing: &str,
        attempt: impl FnMut() -> F,
    ) -> T {
        let show = || self.publish_status();
        self.engine.retry(self.engine.waits.begin(&self.key, step, &show), doing, attempt).await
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
        let _ = self.state.subscribe().wait_for(is_known).await;
    }

    /// Whether it has finished and been torn down, so that only its logs are left.
    pub fn is_at_rest(&self) -> bool {
        self.state.borrow().at_rest
    }

    /// With its node and status, as the store has it.
    pub fn pod(&self) -> Arc<Pod> {
        let stored = self.engine.store.get::<Pod>(&self.key.namespace, &self.key.name);
        stored.filter(|pod| pod.uid() == self.uid).unwrap_or_else(|| self.desired.borrow().clone())
    }

    /// `None` until the pod has a node.
    pub fn volumes(&self) -> Option<Volumes> {
        Some(Volumes { host: self.host.get()?.clone(), pod: self.pod(), work: self.work.clone() })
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

    /// Exists from the moment that the pod holds anything.
    fn dir(&self) -> PathBuf {
        self.engine.folder.pods().join(&self.uid)
    }

    fn memory(&self) -> PathBuf {
        self.engine.folder.memory().join("pods").join(&self.uid)
    }

    pub fn container(&self, name: &str, attempt: u32) -> Container {
        container(&self.engine, &self.uid, name, attempt)
    }

    /// The starts of a container that are on disk, oldest first.
    pub fn attempts(&self, name: &str) -> Vec<u32> {
        let all = attempts_in(&self.dir()).into_iter();
        let mut numbers: Vec<u32> =
            all.filter(|(each, _)| each == name).map(|(_, number)| number).collect();
        numbers.sort_unstable();
        numbers
    }

    /// The container of this name, if it is running.
    pub fn running(&self, name: &str) -> Option<Container> {
        let container = self.container(name, *self.attempts(name).last()?);
        let status = container.status();
        (status.started.is_some() && status.end.is_none()).then_some(container)
    }
}

fn container(engine: &Engine, uid: &str, name: &str, attempt: u32) -> Container {
    let relative = format!("{uid}/{name}.{attempt}");
    Container {
        id: format!("mountlet-{uid}-{name}-{attempt}"),
        dir: engine.folder.pods().join(&relative),
        bundle: engine.folder.memory().join("pods").join(&relative),
        runtime: engine.runtime.clone(),
    }
}

fn attempts_in(pod_dir: &std::path::Path) -> Vec<(String, u32)> {
    let parse = |path: PathBuf| {
        let (name, number) = path.file_name()?.to_str()?.split_once('.')?;
        Some((name.to_owned(), number.parse().ok()?))
    };
    state::list(pod_dir).unwrap_or_default().into_iter().filter_map(parse).collect()
}

/// The pod whose container has this cgroup.
pub fn uid_of_cgroup(name: &str) -> Option<&str> {
    name.strip_prefix("mountlet-")?.get(..36)
}

/// Removes what is left of pods that are not in the store, as after a run whose mounts were lost.
pub async fn remove_orphans(engine: &Engine) -> Result<()> {
    let pods = engine.store.list::<Pod>();
    for dir in state::list(&engine.folder.pods())? {
        let uid = dir.file_name().unwrap_or_default().to_string_lossy();
        if pods.iter().any(|pod| pod.uid() == uid) {
            continue;
        }
        for (name, attempt) in attempts_in(&dir) {
            let orphan = container(engine, &uid, &name, attempt);
            orphan.clean_up()?;
            engine.ledger.release(&orphan.id)?;
        }
        engine.network.disconnect(&dir, "".as_ref()).await?;
        for node in &engine.nodes {
            let kubelet = node.host.files.locate(volume::KUBELET_DIR.as_ref());
            remove::tree(&kubelet.join("pods").join(&*uid))?;
            if pods.is_empty() {
                remove::tree(&kubelet.join("plugins/kubernetes.io/csi"))?;
            }
        }
        remove::tree(&dir)?;
    }
    Ok(())
}
