//! The state that `run` and `serve` share, and the loop that keeps it as the objects ask.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::control::{self, Holds};
use super::events::Events;
use super::folder::{Folder, Tenure};
use super::member::{self, Node};
use super::network::{Network, NetworkMode};
use super::output::Output;
use super::pod::{self, Worker};
use super::registration::{self, Providers};
use super::tree::Tree;
use super::turns::Turns;
use super::waits::Waits;
use super::{mounters, prospects, sidecar};
use crate::container::Runtime;
use crate::csi::Trace;
use crate::manifest::kind_config::{ExtraMount, KindNode};
use crate::manifest::{Kind, Resource};
use crate::state::{self, Root};
use crate::store::Store;
use crate::volume::csi::Drivers;
use crate::volume::escape::Ledger;
use crate::volume::{self, NodeFiles};
use crate::{embedded, image, report};

/// What the user chose for a node.
#[derive(Clone, Default)]
pub struct Options {
    /// The nodes of a kind config.
    pub nodes: Option<Vec<KindNode>>,
    pub runtime: Option<PathBuf>,
    pub network: NetworkMode,
    /// The sockets of drivers that run outside any pod.
    pub csi_drivers: Vec<PathBuf>,
    /// Whether to use the `csi_drivers` of the process before instead.
    pub keep_external_drivers: bool,
    pub trace_csi: Option<PathBuf>,
}

impl Options {
    pub fn node_configs(&self) -> Vec<KindNode> {
        self.nodes.clone().unwrap_or_else(|| vec![member::of_host()])
    }
}

/// What the next process needs to take this engine over.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// As they were configured.
    nodes: Vec<KindNode>,
    /// Whether they have trees of their own, rather than the host's.
    private: bool,
    /// Each node's extra mounts now, after `node mount add` and `rm`.
    pub extra_mounts: HashMap<String, Vec<ExtraMount>>,
    runtime: Runtime,
    csi_drivers: Vec<PathBuf>,
}

pub struct Engine {
    pub root: Root,
    pub folder: Folder,
    pub settings: Mutex<Settings>,
    pub changing_mounts: Mutex<()>,
    pub store: Arc<Store>,
    pub nodes: Vec<Node>,
    pub drivers: Arc<Drivers>,
    pub runtime: Arc<Runtime>,
    /// The embedded program.
    pub shim: PathBuf,
    pub network: Network,
    pub ledger: Ledger,
    pub events: Events,
    pub waits: Waits,
    pub holds: Holds,
    pub turns: Turns,
    pub providers: Providers,
    /// Where containers' output goes, under `run`.
    pub output: OnceLock<Output>,
    /// By the pod's uid.
    pub workers: Mutex<HashMap<String, Arc<Worker>>>,
    /// The uids of the claims that have a task.
    pub tended_claims: Mutex<HashSet<String>>,
    /// Set once the engine is being taken down: no pod is made or replaced.
    pub closing: AtomicBool,
    /// Ends the background tasks, once the engine has been dismantled.
    pub gone: CancellationToken,
}

impl Engine {
    /// Makes the node, or takes over what an earlier process left of it.
    pub fn open(root: &Root, folder: Folder, options: &Options) -> Result<Arc<Self>> {
        let opened = Self::assemble(root, folder.clone(), options).inspect_err(|_| {
            if matches!(folder.tenure, Tenure::ThrowAway(_)) && !folder.pods().exists() {
                let _ = folder.remove();
            }
        })?;
        if let Err(error) = opened.prepare_nodes() {
            if opened.store.list::<Pod>().is_empty() {
                opened.dismantle()?;
            }
            return Err(error);
        }
        Ok(opened)
    }

    fn assemble(root: &Root, folder: Folder, options: &Options) -> Result<Arc<Self>> {
        let shim = embedded::install(&root.path().join("programs"))?;
        let earlier: Option<Settings> = state::read_json(&folder.settings())?;
        let store = Arc::new(Store::open(folder.objects())?);
        let in_use = folder.boot().is_some() && !store.list::<Pod>().is_empty();
        let settings = Self::settle(root, &folder, &shim, options, earlier.clone(), in_use)?;
        let drivers =
            Arc::new(Drivers::new(options.trace_csi.as_deref().map(Trace::create).transpose()?));

        let same_nodes = earlier.as_ref().is_some_and(|earlier| earlier.has_same_nodes(&settings));
        let boot = match folder.boot() {
            Some(boot) if same_nodes => boot,
            _ => folder.mount(settings.nodes.iter().map(|node| settings.folder_name(node)))?,
        };
        // A restart has to work on a full disk.
        if earlier.as_ref() != Some(&settings) || !folder.settings().exists() {
            state::write_json(&folder.settings(), &settings, folder.keep())?;
        }
        Ok(Arc::new_cyclic(|engine| {
            let node = |config: &KindNode| {
                let files = if settings.private { NodeFiles::private } else { NodeFiles::of_host };
                let host = volume::Host {
                    name: config.name.clone(),
                    files: files(folder.node(settings.folder_name(config)), root.claims()),
                    store: store.clone(),
                    images: image::Store::new(root),
                    drivers: drivers.clone(),
                    mount_pods: Box::new(prospects::MountPods {
                        engine: engine.clone(),
                        node: config.name.clone(),
                    }),
                    keep: folder.keep(),
                    boot: boot.clone(),
                };
                Node {
                    config: config.clone(),
                    host: Arc::new(host),
                    watched: AtomicBool::new(false),
                }
            };
            Self {
                root: root.clone(),
                nodes: settings.nodes.iter().map(node).collect(),
                runtime: Arc::new(settings.runtime.clone()),
                network: Network::new(options.network, &folder),
                ledger: Ledger::new(root.path().join("escapes.json")),
                settings: Mutex::new(settings),
                changing_mounts: Mutex::default(),
                folder,
                store,
                drivers,
                shim,
                events: Events::default(),
                waits: Waits::default(),
                holds: Holds::default(),
                turns: Turns::new(),
                providers: Providers::default(),
                output: OnceLock::new(),
                workers: Mutex::default(),
                tended_claims: Mutex::default(),
                closing: AtomicBool::new(false),
                gone: CancellationToken::new(),
            }
        }))
    }

    /// Joins the user's choices with those that running pods depend on.
    fn settle(
        root: &Root,
        folder: &Folder,
        shim: &std::path::Path,
        options: &Options,
        earlier: Option<Settings>,
        in_use: bool,
    ) -> Result<Settings> {
        let runtime = match (&options.runtime, &earlier) {
            (Some(name), _) => Runtime::named(name)?,
            (None, Some(earlier)) if in_use => earlier.runtime.clone(),
            (None, _) => {
                let memo = root.path().join("runtime.json");
                Runtime::choose(&Runtime::installed()?, &memo, shim, &folder.dir.join("trial"))?
            }
        };
        let nodes = options.node_configs();
        let extra_mounts =
            nodes.iter().map(|node| (node.name.clone(), node.extra_mounts.clone())).collect();
        let (private, csi_drivers) = (options.nodes.is_some(), options.csi_drivers.clone());
        let fresh = Settings { nodes, private, extra_mounts, runtime, csi_drivers };
        let Some(earlier) = earlier else { return Ok(fresh) };

        let mut settings = fresh.clone();
        if !fresh.private || fresh.nodes == earlier.nodes {
            settings = Settings { runtime: fresh.runtime, ..earlier.clone() };
            if !options.keep_external_drivers {
                settings.csi_drivers = fresh.csi_drivers;
            }
        }
        ensure!(
            !in_use || (settings.has_same_nodes(&earlier) && settings.runtime == earlier.runtime),
            "there are pods on other nodes, or on another runtime, than were asked for now; start \
             with the earlier options and delete them. `mountlet prune --serve` removes them too, \
             but with all claims"
        );
        Ok(settings)
    }

    fn prepare_nodes(&self) -> Result<()> {
        for node in &self.nodes {
            if let Some(tree) = self.tree(node) {
                let wanted = self.settings.lock().extra_mounts.get(node.name()).cloned();
                tree.converge(&wanted.unwrap_or_default())
                    .with_context(|| format!("node {}", node.name()))?;
            }
            member::create_kubelet_dirs(&node.host.files)?;
        }
        control::add_built_in_class(&self.store)
    }

    /// `None` for the node that shows the host's files.
    pub fn tree<'a>(&'a self, node: &'a Node) -> Option<Tree<'a>> {
        let (files, scratch) =
            (&node.host.files, self.folder.memory().join("trees").join(node.name()));
        (!files.is_hosts()).then_some(Tree { files, scratch, ledger: &self.ledger })
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name() == name)
    }

    /// The node that a pod has, or the only one that it could have.
    pub fn node_of(&self, pod: &Pod) -> Option<&Node> {
        match (volume::spec_of(pod).node_name.as_deref(), &self.nodes[..]) {
            (None | Some(""), [only]) => Some(only),
            (name, _) => self.node(name?),
        }
    }

    pub fn worker(&self, uid: &str) -> Option<Arc<Worker>> {
        self.workers.lock().get(uid).cloned()
    }

    pub fn all_workers(&self) -> Vec<Arc<Worker>> {
        self.workers.lock().values().cloned().collect()
    }

    pub fn is_closing(&self) -> bool {
        self.closing.load(Ordering::Relaxed)
    }

    /// Starts to act on the objects, and goes on in the background.
    pub async fn start(self: &Arc<Self>) -> Result<()> {
        pod::remove_orphans(self).await?;
        let external = self.settings.lock().csi_drivers.clone();
        let registered = registration::add_external(self, &external).await;
        let engine = self.clone();
        let mut changes = self.store.watch(Kind::ALL).and(&self.drivers.changed).paced(&self.store);
        let mut due = self.reconcile();
        tokio::spawn(self.gone.clone().run_until_cancelled_owned(async move {
            loop {
                changes.next_before(due).await;
                due = engine.reconcile();
            }
        }));
        registered
    }

    /// One pass over all objects. Returns when the next one is due, if time alone can call for it.
    fn reconcile(self: &Arc<Self>) -> Option<Instant> {
        let due = control::reconcile(self).unwrap_or_else(|error| {
            report::warning(error);
            Some(Instant::now() + std::time::Duration::from_secs(1))
        });
        let pods = self.store.list::<Pod>();
        mounters::start_if_needed(self, &pods);
        for pod in &pods {
            match self.worker(pod.uid()) {
                Some(worker) => worker.update(pod),
                None => Worker::spawn(self, pod.clone()),
            }
        }
        for claim in self.store.list::<PersistentVolumeClaim>() {
            if self.tended_claims.lock().insert(claim.uid().to_owned()) {
                tokio::spawn(control::tend_claim(self.clone(), claim));
            }
        }
        self.drivers.set_sidecars(sidecar::of_pods(self, &pods));
        due
    }

    /// Removes the mounts and the network. No pod may be running.
    pub fn dismantle(&self) -> Result<()> {
        self.gone.cancel();
        let network = self.network.remove();
        for node in &self.nodes {
            self.tree(node).map_or(Ok(()), |tree| tree.release())?;
            node.host.files.remove_mount_point();
        }
        self.folder.unmount()?;
        network?;
        match self.folder.tenure {
            Tenure::ThrowAway(_) => self.folder.remove(),
            _ => Ok(()),
        }
    }
}

impl Settings {
    fn has_same_nodes(&self, other: &Self) -> bool {
        let names = |settings: &Self| {
            settings.nodes.iter().map(|node| node.name.clone()).collect::<Vec<_>>()
        };
        self.private == other.private && names(self) == names(other)
    }

    /// A machine's name can change between two runs, and its drivers' state should not go with it.
    fn folder_name<'a>(&self, node: &'a KindNode) -> &'a str {
        if self.private { &node.name } else { "host" }
    }
}
