//! The local host of the driver for Mounters, which runs inside this process.
//!
//! Its pods are ordinary pods in the store. Nothing of it starts until a volume names it.

use std::collections::HashSet;
use std::path::Path;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use k8s_openapi::api::core::v1::{PersistentVolume, Pod};
use k8s_openapi::api::storage::v1::CSIDriver;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::engine::Engine;
use super::member::Node;
use super::waits::Step;
use crate::linux::socket;
use crate::manifest::mounter::{DRIVER, Mounter};
use crate::manifest::{self, Key, Kind, Resource};
use crate::mounter::{self, Driver, Event, NAMESPACE, PodObserver, VOLUME_LABEL, What};
use crate::volume::{KUBELET_DIR, claim_name, spec_of};
use crate::{report, state};

pub fn is_mounter_pod(pod: &Pod) -> bool {
    pod.namespace() == NAMESPACE
        && pod.metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(VOLUME_LABEL))
}

/// Tells whether a pod has a volume of the driver's.
pub fn consumer_test(engine: &Engine) -> impl Fn(&Pod) -> bool + use<> {
    let claim_of = |volume: &Arc<PersistentVolume>| {
        let spec =
            volume.spec.as_ref().filter(|it| it.csi.iter().any(|csi| csi.driver == DRIVER))?;
        let claim = spec.claim_ref.as_ref()?;
        Some((claim.namespace.clone()?, claim.name.clone()?))
    };
    let claims: HashSet<_> = engine.store.list().iter().filter_map(claim_of).collect();
    move |pod| {
        spec_of(pod).volumes.iter().flatten().any(|volume| {
            let is_ours = |claim| claims.contains(&(pod.namespace().to_owned(), claim));
            volume.csi.iter().any(|csi| csi.driver == DRIVER)
                || claim_name(pod, volume).is_some_and(is_ours)
        })
    }
}

/// Starts the driver on every node, if one of `pods` has a use for it. What an earlier process left
/// on disk belongs to a pod that is still there.
pub fn start_if_needed(engine: &Arc<Engine>, pods: &[Arc<Pod>]) {
    let is_consumer = consumer_test(engine);
    if !pods.iter().any(|pod| is_mounter_pod(pod) || is_consumer(pod)) {
        return;
    }
    if let Err(error) = engine.nodes.iter().try_for_each(|node| start(engine, node)) {
        let error = error.context(format!("the driver {DRIVER} cannot start"));
        for pod in pods.iter().filter(|pod| is_consumer(pod)) {
            engine.events.warn(&pod.key(), "FailedMount", &error);
        }
    }
}

fn start(engine: &Arc<Engine>, node: &Node) -> Result<()> {
    if engine.drivers.get(node.name(), DRIVER).is_ok() {
        return Ok(());
    }
    let name = node.name().to_owned();
    let real_kubelet_dir = node.host.files.locate(Path::new(KUBELET_DIR));
    let folder = real_kubelet_dir.join("plugins").join(DRIVER);
    let endpoint = folder.join("csi.sock");
    state::create_private_dir(&folder)?;
    let _ = std::fs::remove_file(&endpoint);
    let listener = socket::listen(&endpoint).context("cannot make its socket")?;
    if engine.store.get::<CSIDriver>("", DRIVER).is_none() {
        engine.store.create(mounter::csi_driver())?;
    }
    let host = Arc::new(Host { engine: Arc::downgrade(engine), node: name.clone() });
    let kubelet_dir = KUBELET_DIR.into();
    let driver =
        Driver::start(host, mounter::Node { name: name.clone(), kubelet_dir, real_kubelet_dir })?;
    engine.drivers.add_built_in(&name, DRIVER, endpoint);
    tokio::spawn(async move {
        let Err(error) = driver.serve(listener).await;
        report::warning(format_args!("the driver {DRIVER} has stopped: {error}"));
    });
    Ok(())
}

struct Host {
    engine: Weak<Engine>,
    node: String,
}

impl Host {
    fn engine(&self) -> Result<Arc<Engine>> {
        self.engine.upgrade().context("the node is gone")
    }

    fn create(&self, mut pod: Pod) -> Result<()> {
        let engine = self.engine()?;
        // A consumer that is stopping may still need a new utility, for its last writes.
        let is_consumer = consumer_test(&engine);
        let has_consumer = || engine.store.list::<Pod>().iter().any(|it| is_consumer(it));
        ensure!(!engine.is_closing() || has_consumer(), "the node is being taken down");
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
        engine.store.create(pod)
    }
}

impl mounter::Host for Host {
    fn mounter<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Mounter>>>> {
        ready(self.engine().map(|engine| engine.store.get("", name))).boxed()
    }

    fn start_pod(&self, pod: Pod) -> BoxFuture<'_, Result<()>> {
        ready(self.create(pod)).boxed()
    }

    fn watch_pod<'a>(&'a self, name: &'a str, is_done: PodObserver<'a>) -> BoxFuture<'a, ()> {
        async move {
            let Ok(engine) = self.engine() else { return };
            let mut changes = engine.store.watch(&[Kind::Pod]).and(&engine.waits.changed);
            while !is_done(observe(&engine, name).as_deref()) {
                changes.next().await;
            }
        }
        .boxed()
    }

    fn delete_pod<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<()>> {
        let key = Key::new(Kind::Pod, NAMESPACE, name);
        ready(self.engine().and_then(|engine| engine.delete(&key, None))).boxed()
    }

    fn record(&self, Event { what, consumer, message, .. }: Event<'_>) {
        let Ok(engine) = self.engine() else { return };
        let key = Key::new(Kind::Pod, &consumer.namespace, &consumer.name);
        match what {
            // The pod has the answer to its request.
            What::Mounted(_) | What::Unmounted | What::Refused | What::MountFailed => {}
            What::Healed(_) => {
                report::notice(format_args!("{key}: {message}"));
                engine.events.normal(&key, what.reason(), message);
            }
            _ => engine.events.warn(&key, what.reason(), message),
        }
    }
}

/// The pod. If it waits for what nothing here could bring, it counts as failed, so that the cause
/// reaches its consumer.
fn observe(engine: &Engine, name: &str) -> Option<Arc<Pod>> {
    let mut pod = engine.store.get::<Pod>(NAMESPACE, name)?;
    let key = pod.key();
    let mut waits = engine.waits.of(&key).into_iter();
    let lost = waits.find(|(step, wait)| {
        wait.failed
            && !matches!(step, Step::Image(_) | Step::Undo)
            && !engine.has_prospect(&key, wait)
    });
    if let Some((step, wait)) = lost {
        let status = Arc::make_mut(&mut pod).status.get_or_insert_default();
        status.phase = Some("Failed".to_owned());
        (status.reason, status.message) = (Some(step.reason().to_owned()), Some(wait.message));
    }
    Some(pod)
}
