//! The drivers that have registered, and where their controller services are.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, watch};

use super::{NODE_TIMEOUT, failed};
use crate::csi::wire::{self, ControllerCapability, Map, NodeCapability, PluginCapability};
use crate::csi::{Client, Trace};
use crate::manifest::mounter::DRIVER;
use crate::pending::Awaited;
use crate::volume::NodeFiles;

/// A node plugin.
pub struct RegisteredPlugin {
    pub name: String,
    pub node_id: String,
    pub topology: Map,
    /// The socket that it registered through. A driver without one runs outside any pod.
    pub registration: Option<PathBuf>,

    pub(super) client: Client,
    capabilities: wire::NodeGetCapabilitiesResponse,
}

impl RegisteredPlugin {
    pub(super) fn has(&self, capability: NodeCapability) -> bool {
        self.capabilities.has(capability)
    }

    /// A path of the node, as this driver can reach it.
    pub(super) fn path(&self, files: &NodeFiles, node_path: &Path) -> String {
        let in_pod = self.registration.is_some();
        if in_pod { node_path.to_owned() } else { files.locate(node_path) }
            .to_string_lossy()
            .into_owned()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Provisioner,
    Attacher,
    Resizer,
    Snapshotter,
}

impl Role {
    /// Returns the sidecar's default for `--timeout`.
    fn timeout(self) -> Duration {
        Duration::from_secs(match self {
            Self::Provisioner | Self::Resizer => 10,
            Self::Attacher => 15,
            Self::Snapshotter => 60,
        })
    }
}

/// A controller sidecar that was skipped, and whose calls mountlet makes instead.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sidecar {
    pub pod_uid: String,
    pub role: Role,
    pub node: Option<String>,
    /// Its `--csi-address`, once its pod has a node.
    pub socket: Option<PathBuf>,
    pub timeout: Option<Duration>,
    pub extra_create_metadata: bool,
    pub default_fs_type: String,
}

/// A controller service, with the settings of the sidecar that would call it.
pub struct Controller {
    pub(super) driver: String,
    /// Where it runs.
    pub(super) node: String,
    pub(super) client: Client,
    pub(super) timeout: Duration,
    pub(super) extra_create_metadata: bool,
    pub(super) default_fs_type: String,
    pub(super) has_topology: bool,
    pub(super) expands_offline_only: bool,
    capabilities: wire::ControllerGetCapabilitiesResponse,
}

impl Controller {
    pub(super) fn has(&self, capability: ControllerCapability) -> bool {
        self.capabilities.has(capability)
    }
}

struct KnownSidecar {
    sidecar: Sidecar,
    client: Option<Client>,
    /// The name of the driver behind it, once that has answered.
    driver: OnceLock<String>,
}

#[derive(Default)]
pub struct Drivers {
    /// The registered drivers, by node and name.
    registered: Mutex<BTreeMap<(String, String), Arc<RegisteredPlugin>>>,
    sidecars: Mutex<Vec<Arc<KnownSidecar>>>,
    volume_locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    trace: Option<Trace>,
    pub changed: watch::Sender<()>,
}

impl Drivers {
    pub fn new(trace: Option<Trace>) -> Self {
        Self { trace, ..Self::default() }
    }

    fn client(&self, socket: PathBuf, node: Option<&str>, driver: Option<&str>) -> Client {
        Client::new(socket, self.trace.as_ref().map(|trace| trace.of(node, driver)))
    }

    /// Asks the driver behind `endpoint` for its name.
    pub async fn identify(&self, node: Option<&str>, endpoint: &Path) -> Result<String> {
        let client = self.client(endpoint.to_owned(), node, None);
        Ok(client.call(wire::GetPluginInfoRequest {}, Duration::from_secs(10)).await?.name)
    }

    /// Registers a driver on a node, in the place of an earlier one of that name.
    pub async fn register(
        &self,
        node: &str,
        name: &str,
        endpoint: PathBuf,
        registration: Option<PathBuf>,
    ) -> Result<()> {
        let client = self.client(endpoint, Some(node), Some(name));
        let info = client.call(wire::NodeGetInfoRequest {}, NODE_TIMEOUT).await?;
        let capabilities = client.call(wire::NodeGetCapabilitiesRequest {}, NODE_TIMEOUT).await?;
        let topology = info.accessible_topology.unwrap_or_default().segments;
        let (name, node_id) = (name.to_owned(), info.node_id);
        let driver =
            RegisteredPlugin { name, node_id, topology, registration, client, capabilities };
        self.registered.lock().insert((node.to_owned(), driver.name.clone()), Arc::new(driver));
        self.changed.send_replace(());
        Ok(())
    }

    /// Adds a driver in this process, which neither stages nor has a topology. Like a driver in a
    /// pod, it is given the paths that pods use.
    pub fn add_built_in(
        &self,
        node: &str,
        name: &str,
        endpoint: PathBuf,
        offered: &[wire::NodeCapability],
    ) {
        let driver = RegisteredPlugin {
            name: name.to_owned(),
            node_id: node.to_owned(),
            topology: Map::new(),
            registration: Some(endpoint.clone()),
            client: self.client(endpoint, Some(node), Some(name)).without_grace(),
            capabilities: offered.iter().copied().collect(),
        };
        self.registered.lock().insert((node.to_owned(), name.to_owned()), Arc::new(driver));
        self.changed.send_replace(());
    }

    pub fn deregister(&self, registration: &Path) {
        self.registered
            .lock()
            .retain(|_, driver| driver.registration.as_deref() != Some(registration));
        self.changed.send_replace(());
    }

    pub fn get(&self, node: &str, name: &str) -> Result<Arc<RegisteredPlugin>> {
        self.registered.lock().get(&(node.to_owned(), name.to_owned())).cloned().ok_or_else(|| {
            Awaited::Driver(Some(name.to_owned())).because(format!(
                "the CSI driver {name} has not registered; add its deployment to the manifests, or \
                 give its socket with --csi-driver"
            ))
        })
    }

    /// Returns all registered drivers, each with its node.
    pub fn all(&self) -> Vec<(String, Arc<RegisteredPlugin>)> {
        self.registered
            .lock()
            .iter()
            .map(|((node, _), driver)| (node.clone(), driver.clone()))
            .collect()
    }

    pub fn set_sidecars(&self, sidecars: Vec<Sidecar>) {
        let mut known = self.sidecars.lock();
        if known.iter().map(|each| &each.sidecar).eq(&sidecars) {
            return;
        }
        let earlier = std::mem::take(&mut *known);
        for sidecar in sidecars {
            let kept = earlier.iter().find(|each| each.sidecar == sidecar).cloned();
            let entry = kept.unwrap_or_else(|| {
                // One client keeps the calls for a volume in order, whichever sidecar's they are.
                let beside = known.iter().find(|each| each.sidecar.socket == sidecar.socket);
                let new = |socket| self.client(socket, sidecar.node.as_deref(), None);
                let client = beside.and_then(|each| each.client.clone());
                let client = client.or_else(|| sidecar.socket.clone().map(new));
                Arc::new(KnownSidecar { sidecar, client, driver: OnceLock::new() })
            });
            known.push(entry);
        }
        self.changed.send_replace(());
    }

    pub fn is_controller(&self, pod_uid: &str) -> bool {
        self.sidecars.lock().iter().any(|each| each.sidecar.pod_uid == pod_uid)
    }

    /// The pods whose sidecars may belong to `driver`.
    pub fn controller_pods(&self, driver: &str) -> Vec<String> {
        let sidecars = self.sidecars.lock();
        let related =
            sidecars.iter().filter(|each| each.driver.get().is_none_or(|name| name == driver));
        related.map(|each| each.sidecar.pod_uid.clone()).collect()
    }

    /// Finds a driver's controller service, at the socket of a sidecar in that role, or else at the
    /// provisioner's or the registered one. A driver that offers no controller service has a
    /// controller with no capabilities.
    ///
    /// A driver whose volumes are local has a controller on each node, so the one on `node` goes
    /// first.
    pub async fn controller(
        &self,
        driver: &str,
        role: Role,
        node: Option<&str>,
    ) -> Result<Controller> {
        let is_built_in = driver == DRIVER;
        let mut sidecar =
            if is_built_in { None } else { self.sidecar_of(driver, role, node).await? };
        if sidecar.is_none() && !is_built_in && matches!(role, Role::Resizer | Role::Snapshotter) {
            sidecar = self.sidecar_of(driver, Role::Provisioner, node).await?;
        }
        let (node, client, sidecar) = match sidecar {
            Some((client, sidecar)) => {
                let node = sidecar.node.clone().unwrap_or_default();
                (node, client, Some(sidecar).filter(|it| it.role == role))
            }
            None => {
                let any = || Some(self.all().into_iter().find(|(_, it)| it.name == driver)?.0);
                let node = node.map(String::from).or_else(any).unwrap_or_default();
                let client = self.get(&node, driver)?.client.clone();
                (node, client, None)
            }
        };
        let usual = if is_built_in { NODE_TIMEOUT } else { role.timeout() };
        let timeout = sidecar.as_ref().and_then(|sidecar| sidecar.timeout).unwrap_or(usual);
        let plugin = client.call(wire::GetPluginCapabilitiesRequest {}, timeout).await;
        let plugin = plugin.map_err(|error| failed(driver, &error))?;
        let mut capabilities = wire::ControllerGetCapabilitiesResponse::default();
        if plugin.has(PluginCapability::ControllerService) {
            match client.call(wire::ControllerGetCapabilitiesRequest {}, timeout).await {
                Ok(offered) => capabilities = offered,
                // A node plugin may name the service that only its controller's pod runs.
                Err(error) if error.code() == tonic::Code::Unimplemented => {}
                Err(error) => bail!(failed(driver, &error)),
            }
        }
        Ok(Controller {
            driver: driver.to_owned(),
            node,
            client,
            timeout,
            extra_create_metadata: is_built_in
                || sidecar.as_ref().is_some_and(|each| each.extra_create_metadata),
            default_fs_type: sidecar.map(|each| each.default_fs_type).unwrap_or_default(),
            has_topology: plugin.has(PluginCapability::VolumeAccessibilityConstraints),
            expands_offline_only: plugin.expands(wire::Expansion::Offline)
                && !plugin.expands(wire::Expansion::Online),
            capabilities,
        })
    }

    /// Finds a driver's sidecar in `role`. It waits while a sidecar that has not answered yet could
    /// be the one.
    async fn sidecar_of(
        &self,
        driver: &str,
        role: Role,
        node: Option<&str>,
    ) -> Result<Option<(Client, Sidecar)>> {
        let mut sidecars = self.sidecars.lock().clone();
        let is_elsewhere = |known: &Arc<KnownSidecar>| known.sidecar.node.as_deref() != node;
        sidecars.sort_by_key(is_elsewhere);
        let (mut silent, mut is_silent_here) = (None, false);
        for known in sidecars.iter().filter(|known| known.sidecar.role == role) {
            if is_silent_here && is_elsewhere(known) {
                break;
            }
            if let (None, Some(client)) = (known.driver.get(), &known.client)
                && known.sidecar.socket.as_ref().is_some_and(|socket| socket.exists())
                && let Ok(info) =
                    client.call(wire::GetPluginInfoRequest {}, Duration::from_secs(2)).await
            {
                known.driver.get_or_init(|| info.name);
            }
            match (known.driver.get(), &known.client) {
                (Some(name), Some(client)) if name == driver => {
                    return Ok(Some((client.clone(), known.sidecar.clone())));
                }
                (Some(_), _) => {}
                (None, _) => {
                    silent = Some(known.sidecar.socket.clone());
                    is_silent_here = node.is_some() && !is_elsewhere(known);
                }
            }
        }
        match silent {
            None => Ok(None),
            Some(socket) => Err(Awaited::Controller(socket)
                .because(format!("the controller of the CSI driver {driver} does not answer yet"))),
        }
    }

    /// Takes a volume's lock. It is held during a call, so that there is one at a time for each
    /// volume.
    pub(super) async fn lock_volume(&self, driver: &str, handle: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.volume_locks.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let slot = locks.entry(format!("{driver}^{handle}")).or_default();
            let lock = slot.upgrade().unwrap_or_default();
            *slot = Arc::downgrade(&lock);
            lock
        };
        lock.lock_owned().await
    }
}
