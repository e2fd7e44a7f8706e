//! The kubelet's side of plugin registration, and which pod each driver runs in.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::engine::Engine;
use super::member::Node;
use super::{pod, prospects};
use crate::csi::registration::{self, Event, Watcher};
use crate::linux::{cgroup, socket};
use crate::report;

pub const REGISTRY_DIR: &str = "/var/lib/kubelet/plugins_registry";

/// By pod uid, the drivers that have run in it.
#[derive(Default)]
pub struct Providers(Mutex<HashMap<String, BTreeSet<String>>>);

impl Providers {
    pub fn drivers_of(&self, pod_uid: &str) -> BTreeSet<String> {
        self.0.lock().get(pod_uid).cloned().unwrap_or_default()
    }

    /// The socket's listener is in a container, whose cgroup names the pod.
    async fn note(&self, socket: &Path, driver: &str) {
        let listener = async { socket::connect_async(socket).await.ok()?.peer_cred().ok()?.pid() };
        let groups = listener.await.map(cgroup::of_process).unwrap_or_default();
        if let Some(uid) = groups.iter().find_map(|name| pod::uid_of_cgroup(name)) {
            self.0.lock().entry(uid.to_owned()).or_default().insert(driver.to_owned());
        }
    }
}

/// Watches a node's registry once a pod there could write to it. A run without one saves the
/// milliseconds that closing a watch takes.
pub fn watch_if_needed(engine: &Arc<Engine>, node: &Node, pod: &Pod) {
    if prospects::registrars(pod) == 0 || node.watched.swap(true, Ordering::Relaxed) {
        return;
    }
    let (engine, name) = (engine.clone(), node.name().to_owned());
    tokio::spawn(async move {
        if let Some(Err(error)) = engine.gone.run_until_cancelled(watch(&engine, &name)).await {
            report::warning(error.context(format!("no more drivers can register on node {name}")));
        }
    });
}

async fn watch(engine: &Arc<Engine>, node: &str) -> Result<()> {
    let files = &engine.node(node).context("no such node")?.host.files;
    let mut watcher = Watcher::new(&files.locate(REGISTRY_DIR.as_ref()))?;
    let mut under_way: HashMap<PathBuf, JoinHandle<()>> = HashMap::new();
    loop {
        match watcher.next().await? {
            Event::Appeared(socket) => {
                under_way.insert(
                    socket.clone(),
                    tokio::spawn(greet(engine.clone(), node.to_owned(), socket)),
                );
            }
            Event::Gone(socket) => {
                under_way.remove(&socket).inspect(|task| task.abort());
                engine.drivers.deregister(&socket);
            }
        }
    }
}

async fn greet(engine: Arc<Engine>, node: String, socket: PathBuf) {
    let verdict = register(&engine, &node, &socket).await.map_err(|error| format!("{error:#}"));
    // A socket that nobody listens on is what a stopped registrar left behind.
    if let Err(cause) = &verdict
        && socket::connect_async(&socket).await.is_ok()
    {
        let name = socket.file_name().unwrap_or_default().display();
        report::warning(format_args!("the plugin {name} could not register: {cause}"));
    }
    let _ = registration::notify(&socket, verdict).await;
}

async fn register(engine: &Engine, node: &str, socket: &Path) -> Result<()> {
    let info = registration::get_info(socket).await?;
    let files = &engine.node(node).context("no such node")?.host.files;
    let endpoint = match info.endpoint.trim_start_matches("unix://") {
        "" => socket.to_owned(),
        path => files.real(path.as_ref())?,
    };
    engine.providers.note(socket, &info.name).await;
    engine.providers.note(&endpoint, &info.name).await;
    let registered =
        engine.drivers.register(node, &info.name, endpoint, Some(socket.to_owned())).await;
    registered.with_context(|| {
        format!(
            "it names the endpoint {}, which has to be the driver's socket as the node sees it",
            info.endpoint
        )
    })
}

/// Registers drivers that run outside any pod, on every node.
pub async fn add_external(engine: &Engine, sockets: &[PathBuf]) -> Result<()> {
    for socket in sockets {
        let add = async {
            let name = engine.drivers.identify(socket).await?;
            for node in &engine.nodes {
                engine.drivers.register(node.name(), &name, socket.clone(), None).await?;
            }
            anyhow::Ok(())
        };
        add.await.with_context(|| {
            format!("--csi-driver {} does not answer; start the driver first", socket.display())
        })?;
    }
    Ok(())
}
