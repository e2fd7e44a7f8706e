//! The driver for Mounters, as it runs inside the local node.
//!
//! Nothing of it starts until a volume names it. It then has a thread of its own, so that a healing
//! never waits for the node's, which writes the store to disk. Its pods are ordinary pods there.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::storage::v1::CSIDriver;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::abilities::mounter_consumers;
use super::api_server::ApiServer;
use super::claims::folders;
use super::forecast::Forecast;
use super::local_node::{LocalNode, Nodes};
use super::object::is_mounter_pod;
use super::waits::Step;
use crate::csi::wire::NodeCapability;
use crate::driver::{
    self, Backend, Consumer, Event, KubeletPaths, MounterService, NAMESPACE, PodObserver,
};
use crate::executor::Executor;
use crate::linux::socket;
use crate::log::OrLog;
use crate::manifest::mounter::attributes::{Attributes, Deletion};
use crate::manifest::mounter::{DRIVER, Mounter, MounterSpec};
use crate::manifest::{self, Key, Kind, Resource};
use crate::mounter::{EventKind, Kill};
use crate::volume::{KUBELET_DIR, spec_of};
use crate::{report, state};

pub struct BuiltInDriver {
    pub api: Arc<ApiServer>,
    pub forecast: Forecast,
    /// Ends its threads.
    pub gone: CancellationToken,
    pub threads: Mutex<Vec<JoinHandle<()>>>,
}

impl BuiltInDriver {
    /// Starts the driver on every node, if one of `pods` or a claim has a use for it. What an
    /// earlier process left on disk belongs to one that is still there.
    pub fn start_if_needed(&self, nodes: &Nodes, pods: &[Arc<Pod>]) {
        let mut lacking = nodes
            .iter()
            .filter(|it| self.forecast.drivers.get(it.name(), DRIVER).is_err())
            .peekable();
        if lacking.peek().is_none() {
            return;
        }
        let store = &self.api.store;
        let is_consumer = mounter_consumers(store);
        let is_needed = pods.iter().any(|pod| is_mounter_pod(pod) || is_consumer(pod))
            || store.list().iter().any(|claim| folders::is_folder(store, claim));
        if !is_needed {
            return;
        }
        if let Err(error) = lacking.try_for_each(|node| self.start(node)) {
            let error = error.context(format!("the driver {DRIVER} cannot start"));
            for pod in pods.iter().filter(|pod| is_consumer(pod)) {
                self.api.events.warn(&pod.key(), "FailedMount", &error);
            }
        }
    }

    /// Waits for its threads, once `gone` is cancelled, so that none works in a folder that goes.
    pub fn join(&self) {
        for thread in std::mem::take(&mut *self.threads.lock()) {
            // A panic there has ended the process already.
            let _ = thread.join();
        }
    }

    pub fn backend(&self, node: &str) -> Arc<dyn Backend> {
        Arc::new(LocalBackend {
            api: self.api.clone(),
            forecast: self.forecast.clone(),
            node: node.to_owned(),
            node_thread: Handle::current(),
        })
    }

    fn start(&self, node: &LocalNode) -> Result<()> {
        let paths = KubeletPaths { named: KUBELET_DIR.into(), real: node.kubelet_dir() };
        let folder = paths.real.join("plugins").join(DRIVER);
        let endpoint = folder.join("csi.sock");
        state::create_private_dir(&folder)?;
        let listener = socket::listen_anew(&endpoint).context("cannot make its socket")?;
        if self.api.store.get::<CSIDriver>("", DRIVER).is_none() {
            self.api.store.create(driver::csi_driver())?;
        }
        let (backend, name) = (self.backend(node.name()), node.name().to_owned());
        let (report_start, started) = mpsc::channel();
        let serve = async move {
            let service = MounterService::start(backend, name, paths);
            let tell = |result| report_start.send(result).or_debug("report the driver's start");
            let Ok(service) = service.map_err(|error| tell(Err(error))) else { return };
            tell(Ok(()));
            let Err(error) = service.serve(listener).await;
            report::warning(format_args!("the driver {DRIVER} takes no more calls: {error}"));
            // Its volumes still have to be healed.
            std::future::pending().await
        };
        let (executor, gone) = (Executor::new()?, self.gone.clone());
        let thread = std::thread::Builder::new().name("mounters".into());
        let thread = thread.spawn(move || {
            executor.run(gone.run_until_cancelled(serve));
        });
        self.threads.lock().push(thread?);
        started.recv()??;
        // The node has no use for the driver's statistics.
        let offered = [NodeCapability::VolumeMountGroup];
        self.forecast.drivers.add_built_in(node.name(), DRIVER, endpoint, &offered);
        Ok(())
    }
}

struct LocalBackend {
    api: Arc<ApiServer>,
    forecast: Forecast,
    node: String,
    node_thread: Handle,
}

impl LocalBackend {
    /// Makes a change to the store on the node's thread, where all changes are made.
    fn change(
        &self,
        change: impl FnOnce(&ApiServer) -> Result<()> + Send + 'static,
    ) -> BoxFuture<'_, Result<()>> {
        let api = self.api.clone();
        async move { self.node_thread.spawn(async move { change(&api) }).await? }.boxed()
    }
}

impl Backend for LocalBackend {
    fn mounter<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Mounter>>>> {
        let readable = self.api.store.ensure_readable(&Key::new(Kind::Mounter, "", name));
        ready(readable.map(|()| self.api.store.get("", name))).boxed()
    }

    fn changed_mounter<'a>(
        &'a self,
        name: &'a str,
        known: Option<&'a MounterSpec>,
    ) -> BoxFuture<'a, Arc<Mounter>> {
        async move {
            let mut changes = self.api.store.watch(&[Kind::Mounter]);
            loop {
                match self.api.store.get::<Mounter>("", name) {
                    Some(mounter) if Some(&mounter.spec) != known => return mounter,
                    _ => changes.next().await,
                }
            }
        }
        .boxed()
    }

    fn deletion_of(&self, volume: &Attributes) -> Deletion {
        folders::deletion_of(&self.api.store, volume)
    }

    fn deletion_given_up<'a>(
        &'a self,
        volume: &'a Attributes,
        deletion: Deletion,
    ) -> BoxFuture<'a, ()> {
        async move {
            let store = &self.api.store;
            let mut changes = store.watch(&[Kind::PersistentVolume]);
            while !folders::is_retained(store, volume) && self.deletion_of(volume) == deletion {
                changes.next().await;
            }
        }
        .boxed()
    }

    fn create_pod(&self, mut pod: Pod) -> BoxFuture<'_, Result<()>> {
        // A pod with such an owner is background work.
        pod.metadata.owner_references = Some(vec![OwnerReference {
            api_version: "v1".to_owned(),
            kind: "Node".to_owned(),
            name: self.node.clone(),
            uid: self.node.clone(),
            controller: Some(true),
            ..Default::default()
        }]);
        let spec = pod.spec.get_or_insert_default();
        spec.node_name = Some(self.node.clone());
        manifest::default_pod(spec);
        self.change(|api| {
            // A consumer that is stopping may still need a new utility, for its last writes.
            let is_consumer = mounter_consumers(&api.store);
            let has_consumer = || api.store.list::<Pod>().iter().any(|it| is_consumer(it));
            let has_deletion = || !folders::leaving_volumes(&api.store).is_empty();
            ensure!(
                !api.is_closing() || has_consumer() || has_deletion(),
                "the node is being taken down"
            );
            api.store.create(pod)
        })
    }

    fn watch_pod<'a>(&'a self, name: &'a str, is_done: PodObserver<'a>) -> BoxFuture<'a, ()> {
        async move {
            let mut changes = self.api.store.watch(&[Kind::Pod]).and(&self.forecast.waits.changed);
            while !is_done(observe(&self.forecast, name).as_deref()) {
                changes.next().await;
            }
        }
        .boxed()
    }

    fn pods(&self) -> BoxFuture<'_, Vec<Arc<Pod>>> {
        let mut pods = self.api.store.list::<Pod>();
        pods.retain(|pod| {
            is_mounter_pod(pod) && spec_of(pod).node_name.as_ref() == Some(&self.node)
        });
        ready(pods).boxed()
    }

    fn delete_pod<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<()>> {
        let key = Key::new(Kind::Pod, NAMESPACE, name);
        self.change(move |api| api.delete(&key, None))
    }

    fn show_health<'a>(
        &'a self,
        name: &'a str,
        trouble: Option<&'a str>,
    ) -> BoxFuture<'a, Result<()>> {
        let (pod, condition) =
            (self.api.store.get::<Pod>(NAMESPACE, name), driver::serving(trouble));
        let worker = pod.and_then(|pod| self.forecast.workers.get(pod.metadata.uid.as_ref()?));
        self.change(|_| {
            worker.context("it has not started")?.set_gate(condition);
            Ok(())
        })
    }

    fn killed<'a>(&'a self, consumer: &'a Consumer) -> BoxFuture<'a, Kill> {
        async move {
            match self.forecast.workers.get(&consumer.uid) {
                Some(worker) => worker.killed().await,
                // Its record cannot be read, and it runs on.
                None => std::future::pending().await,
            }
        }
        .boxed()
    }

    fn record(&self, Event { kind, consumer, message, .. }: Event<'_>) {
        use EventKind::{MountFailed, Mounted, Refused, Unmounted};
        let of = if consumer.is_pod() { Kind::Pod } else { Kind::PersistentVolume };
        let key = Key::new(of, &consumer.namespace, &consumer.name);
        match kind {
            // The caller has the answer to its request.
            Mounted(_) | Unmounted | Refused | MountFailed => tracing::debug!("{key}: {message}"),
            _ if !kind.is_trouble() => {
                report::notice(format_args!("{key}: {message}"));
                self.api.events.normal(&key, kind.reason(), message);
            }
            _ => self.api.events.warn(&key, kind.reason(), message),
        }
    }
}

/// Returns a mounter pod. If it waits for what nothing here could bring, it counts as failed, so that the cause
/// reaches its consumer.
fn observe(forecast: &Forecast, name: &str) -> Option<Arc<Pod>> {
    let mut pod = forecast.store.get::<Pod>(NAMESPACE, name)?;
    let key = pod.key();
    let mut waits = forecast.waits.of(&key).into_iter();
    let lost = waits.find(|(step, wait)| {
        wait.failed
            && !matches!(step, Step::Image(_))
            && !step.is_teardown()
            && !forecast.can_progress(&key, wait)
    });
    if let Some((step, wait)) = lost {
        let status = Arc::make_mut(&mut pod).status.get_or_insert_default();
        status.phase = Some("Failed".to_owned());
        status.reason = Some(step.reason().to_owned());
        status.message = Some(wait.message);
    }
    Some(pod)
}
