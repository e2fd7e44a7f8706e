//! The kubelet's side of plugin registration, and which pod each driver runs in.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::abilities::{REGISTRY_DIR, registrars};
use super::containers::uid_of_cgroup;
use super::folder::Folder;
use super::local_node::{LocalNode, Nodes};
use crate::csi::registration::{self, Event, Watcher};
use crate::linux::{cgroup, socket};
use crate::log::OrLog;
use crate::manifest::Resource;
use crate::report;
use crate::state::record;
use crate::volume::VolumeContext;
use crate::volume::csi::Drivers;

/// The file in a pod's folder that holds its [`Provided`].
const RECORD: &str = "provided.json";

/// The drivers that have run in each pod, by its uid. They are recorded, as a deleted driver has to
/// outlast its volumes even before it has registered with a new process.
pub struct Providers {
    folder: Folder,
    known: Mutex<HashMap<String, Provided>>,
}

#[derive(Default, Serialize, Deserialize)]
struct Provided {
    drivers: BTreeSet<String>,
}

impl Providers {
    pub fn read(folder: Folder, pods: &[Arc<Pod>]) -> Self {
        let read = |pod: &Arc<Pod>| {
            let path = folder.pods().join(pod.uid()).join(RECORD);
            let provided =
                record::read_or_set_aside(&path, "it is written again when the driver registers");
            Some((pod.uid().to_owned(), provided.map_err(report::warning).ok()??))
        };
        Self { known: Mutex::new(pods.iter().filter_map(read).collect()), folder }
    }

    pub fn drivers_of(&self, pod_uid: &str) -> BTreeSet<String> {
        self.known.lock().get(pod_uid).map(|it| it.drivers.clone()).unwrap_or_default()
    }

    /// Notes that `driver` runs in the pod that listens on `socket`.
    ///
    /// The listener is in a container, whose cgroup names the pod.
    async fn note(&self, socket: &Path, driver: &str) {
        let listener = async { socket::connect_async(socket).await.ok()?.peer_cred().ok()?.pid() };
        let groups = listener.await.map(cgroup::of_process).unwrap_or_default();
        let Some(uid) = groups.iter().find_map(|name| uid_of_cgroup(name)) else { return };
        let mut known = self.known.lock();
        let provided = known.entry(uid.to_owned()).or_default();
        if provided.drivers.insert(driver.to_owned()) {
            let path = self.folder.pods().join(uid).join(RECORD);
            record::write(&path, provided, self.folder.keep()).or_warn("record a pod's driver");
        }
    }
}

/// Watches the nodes' `plugins_registry` folders.
pub struct PluginRegistry {
    providers: Arc<Providers>,
    /// The nodes whose folder is being watched.
    watched: Mutex<HashSet<String>>,
    gone: CancellationToken,
}

impl PluginRegistry {
    /// Makes a registry whose watches end when `gone` is cancelled.
    pub fn new(providers: Arc<Providers>, gone: CancellationToken) -> Self {
        Self { providers, watched: Mutex::default(), gone }
    }

    /// Watches a node's registry once a pod there could write to it. A run without one saves the
    /// milliseconds that closing a watch takes.
    pub fn watch_if_needed(&self, node: &LocalNode, pod: &Pod) {
        if registrars(pod) == 0 || !self.watched.lock().insert(node.name().to_owned()) {
            return;
        }
        let (providers, node) = (self.providers.clone(), node.context.clone());
        tokio::spawn(self.gone.clone().run_until_cancelled_owned(async move {
            if let Err(error) = watch(&providers, &node).await {
                let context = format!("no more drivers can register on node {}", node.name);
                report::warning(error.context(context));
            }
        }));
    }
}

async fn watch(providers: &Arc<Providers>, node: &Arc<VolumeContext>) -> Result<()> {
    let mut watcher = Watcher::new(&node.files.locate(REGISTRY_DIR.as_ref()))?;
    let mut under_way: HashMap<PathBuf, JoinHandle<()>> = HashMap::new();
    loop {
        match watcher.next().await? {
            Event::Appeared(socket) => {
                under_way.insert(
                    socket.clone(),
                    tokio::spawn(greet(providers.clone(), node.clone(), socket)),
                );
            }
            Event::Gone(socket) => {
                if let Some(greeting) = under_way.remove(&socket) {
                    greeting.abort();
                }
                node.drivers.deregister(&socket);
            }
        }
    }
}

async fn greet(providers: Arc<Providers>, node: Arc<VolumeContext>, socket: PathBuf) {
    let verdict = register(&providers, &node, &socket).await.map_err(|error| format!("{error:#}"));
    // A socket that nobody listens on is what a stopped registrar left behind.
    if let Err(cause) = &verdict
        && socket::connect_async(&socket).await.is_ok()
    {
        let name = socket.file_name().unwrap_or_default().display();
        report::warning(format_args!("the plugin {name} could not register: {cause}"));
    }
    registration::notify(&socket, verdict).await.or_debug("tell a plugin of its registration");
}

async fn register(providers: &Providers, node: &VolumeContext, socket: &Path) -> Result<()> {
    let info = registration::get_info(socket).await?;
    let endpoint = match info.endpoint.trim_start_matches("unix://") {
        "" => socket.to_owned(),
        path => node.files.real(path.as_ref())?,
    };
    providers.note(socket, &info.name).await;
    providers.note(&endpoint, &info.name).await;
    let registered =
        node.drivers.register(&node.name, &info.name, endpoint, Some(socket.to_owned())).await;
    registered.with_context(|| {
        format!(
            "it names the endpoint {}, which has to be the driver's socket as the node sees it",
            info.endpoint
        )
    })
}

/// Registers drivers that run outside any pod, on every node.
pub async fn add_external(drivers: &Drivers, nodes: &Nodes, sockets: &[PathBuf]) -> Result<()> {
    for socket in sockets {
        let add = async {
            let name = drivers.identify(nodes.iter().next().map(LocalNode::name), socket).await?;
            for node in nodes.iter() {
                drivers.register(node.name(), &name, socket.clone(), None).await?;
            }
            anyhow::Ok(())
        };
        add.await.with_context(|| {
            format!("--csi-driver {} does not answer; start the driver first", socket.display())
        })?;
    }
    Ok(())
}
