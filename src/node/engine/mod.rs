//! Builds a node's parts, and makes a pass over the objects whenever one has changed.

mod mounted;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::api_server::ApiServer;
use super::claims::{self, ClaimController};
use super::extra_mounts::ExtraMounts;
use super::folder::Folder;
use super::forecast::Forecast;
use super::local_node::{self, Nodes};
use super::mounters::BuiltInDriver;
use super::network::Network;
use super::orphans::Orphans;
use super::pod::PodContext;
use super::registration::{self, PluginRegistry, Providers};
use super::requests::RequestHandler;
use super::reservations::Reservations;
use super::retry::Retrier;
use super::role::Role;
use super::scheduler::Scheduler;
use super::services::Services;
use super::settings::Options;
use super::shutdown::Shutdown;
use super::sidecar;
use super::start_limiter::StartLimiter;
use super::teardown_order::TeardownOrder;
use super::workloads::{self, WorkloadController};
use crate::csi::Trace;
use crate::driver::Backend;
use crate::log::OrLog;
use crate::manifest::{Kind, Resource};
use crate::report;
use crate::state::Root;
use crate::volume::csi::Drivers;
use mounted::{MountedFolder, has_pods};

/// How long running pods get to show that they are ready, before Services go by that.
const READINESS: Duration = Duration::from_secs(3);

/// A node with all its parts. Only the commands know it.
pub struct Engine {
    api: Arc<ApiServer>,
    nodes: Nodes,
    forecast: Forecast,
    pods: Arc<PodContext>,
    workloads: WorkloadController,
    claims: Arc<ClaimController>,
    mounters: BuiltInDriver,
    extra_mounts: Arc<ExtraMounts>,
    /// Whether the mounts of an earlier process were found, and kept.
    are_mounts_intact: bool,
    /// Ends the background tasks, once the engine has been dismantled.
    gone: CancellationToken,
}

impl Engine {
    /// Makes the node, or takes over what an earlier process left of it.
    pub fn open(root: &Root, folder: Folder, options: &Options, role: Role) -> Result<Arc<Self>> {
        let assemble = || {
            let trace = options.trace_csi.as_deref().map(Trace::create).transpose()?;
            let mounted = MountedFolder::open(root, folder.clone(), options, &role)?;
            anyhow::Ok(Self::assemble(root, mounted, Drivers::new(trace), options, role))
        };
        let engine = assemble().inspect_err(|_| {
            if folder.lifetime.is_brief() && !folder.pods().exists() {
                folder.remove().or_warn("remove the run's folder");
            }
        })?;
        if let Err(error) = engine.prepare_nodes() {
            if !has_pods(&engine.api.store) {
                engine.dismantle()?;
            }
            return Err(error);
        }
        Ok(Arc::new(engine))
    }

    fn assemble(
        root: &Root,
        mounted: MountedFolder,
        drivers: Drivers,
        options: &Options,
        role: Role,
    ) -> Self {
        let forecast = Forecast {
            store: mounted.store.clone(),
            waits: Arc::default(),
            workers: Arc::default(),
            providers: Arc::new(Providers::read(
                mounted.containers.folder.clone(),
                &mounted.store.list(),
            )),
            drivers: Arc::new(drivers),
        };
        let nodes =
            Nodes::new(mounted.settings.nodes.iter().map(|it| mounted.node(root, it, &forecast)));
        let MountedFolder { containers, settings, are_mounts_intact, .. } = mounted;
        let Forecast { store, waits, workers, providers, drivers } = forecast.clone();
        let (api, gone) = (Arc::new(ApiServer::new(store.clone())), CancellationToken::new());
        let (folder, reservations) = (containers.folder.clone(), Arc::<Reservations>::default());
        let retrier = Retrier {
            api: api.clone(),
            reservations: reservations.clone(),
            drivers: drivers.clone(),
        };
        let teardown_order = TeardownOrder {
            store: store.clone(),
            workers: workers.clone(),
            providers: providers.clone(),
            drivers: drivers.clone(),
        };
        let order = teardown_order.clone();
        let network = Arc::new(Network::new(options.network, &folder));
        let services =
            Services::new(api.clone(), network.clone(), containers.parent_cgroup.clone(), &folder);
        Self {
            extra_mounts: Arc::new(ExtraMounts::new(
                settings,
                nodes.clone(),
                workers.clone(),
                folder.clone(),
                containers.ledger.clone(),
            )),
            claims: Arc::new(ClaimController {
                api: api.clone(),
                nodes: nodes.clone(),
                waits: waits.clone(),
                retrier: retrier.clone(),
                reservations: reservations.clone(),
                drivers: drivers.clone(),
                claims_dir: root.claims(),
                lifetime: folder.lifetime.clone(),
                tended: Default::default(),
            }),
            pods: Arc::new(PodContext {
                api: api.clone(),
                scheduler: Scheduler {
                    store: store.clone(),
                    nodes: nodes.clone(),
                    reservations,
                    expansions: matches!(role, Role::Run { .. }).then(|| waits.clone()),
                },
                waits,
                retrier,
                plugins: PluginRegistry::new(providers.clone(), gone.clone()),
                containers,
                network,
                services: Arc::new(services),
                start_limiter: StartLimiter::new(),
                role,
                has_work_left: Box::new(move |pod| order.serves_the_deleted(pod)),
            }),
            workloads: WorkloadController {
                api: api.clone(),
                nodes: nodes.clone(),
                teardown_order,
                network: options.network,
                lifetime: folder.lifetime,
            },
            mounters: BuiltInDriver {
                api: api.clone(),
                forecast: forecast.clone(),
                gone: gone.clone(),
                threads: Default::default(),
            },
            api,
            nodes,
            forecast,
            are_mounts_intact,
            gone,
        }
    }

    fn prepare_nodes(&self) -> Result<()> {
        for node in self.nodes.iter() {
            self.extra_mounts.converge(node)?;
            local_node::create_kubelet_dirs(&node.context.files)?;
        }
        claims::add_built_in_class(&self.api.store)
    }

    pub fn api(&self) -> &ApiServer {
        &self.api
    }

    pub fn folder(&self) -> &Folder {
        &self.pods.containers.folder
    }

    pub fn forecast(&self) -> &Forecast {
        &self.forecast
    }

    /// Returns the way to run mounter pods on the first node.
    pub fn backend(&self) -> Arc<dyn Backend> {
        self.mounters.backend(self.nodes.iter().next().map_or("", |node| node.name()))
    }

    pub fn shutdown(&self) -> Shutdown {
        Shutdown {
            api: self.api.clone(),
            waits: self.pods.waits.clone(),
            reservations: self.claims.reservations.clone(),
            forecast: self.forecast.clone(),
            order: self.workloads.teardown_order.clone(),
        }
    }

    pub fn orphans(&self) -> Orphans<'_> {
        Orphans {
            store: &self.api.store,
            nodes: &self.nodes,
            containers: &self.pods.containers,
            network: &self.pods.network,
            reservations: &self.claims.reservations,
            are_mounts_intact: self.are_mounts_intact,
        }
    }

    pub fn request_handler(&self) -> RequestHandler {
        RequestHandler {
            api: self.api.clone(),
            nodes: self.nodes.clone(),
            waits: self.pods.waits.clone(),
            workers: self.forecast.workers.clone(),
            reservations: self.claims.reservations.clone(),
            teardown_order: self.workloads.teardown_order.clone(),
            extra_mounts: self.extra_mounts.clone(),
        }
    }

    /// Starts to act on the objects, and goes on in the background.
    pub async fn start(self: &Arc<Self>) -> Result<()> {
        self.adopt_orphans().await?;
        self.start_without_orphans().await
    }

    /// Gives each orphan an object, by which it is torn down.
    pub async fn adopt_orphans(&self) -> Result<()> {
        let placeholders = self.orphans().collect().await?;
        placeholders.into_iter().try_for_each(|pod| self.api.store.create(pod))
    }

    /// As [`Self::start`], for a caller that deals with the orphans. It fails only if a driver
    /// outside any pod is away, and has started all the same.
    pub async fn start_without_orphans(self: &Arc<Self>) -> Result<()> {
        let (store, drivers) = (&self.api.store, &self.forecast.drivers);
        let external = self.extra_mounts.settings().csi_drivers;
        let registered = registration::add_external(drivers, &self.nodes, &external).await;
        let engine = self.clone();
        let mut changes = store.watch(Kind::ALL).and(&drivers.changed).paced(store);
        // Whether a deleted driver has work left depends on the pods of an earlier process.
        self.sync_pods();
        let mut due = self.reconcile();
        // At a halt no pod becomes ready, and the rules have to last until the volumes are flushed.
        if !matches!(self.pods.role, Role::Halt) {
            let workers = self.forecast.workers.clone();
            let adopted = async move { workers.adopted(READINESS).await };
            tokio::spawn(
                self.gone
                    .clone()
                    .run_until_cancelled_owned(self.pods.services.clone().run(adopted)),
            );
        }
        tokio::spawn(self.gone.clone().run_until_cancelled_owned(async move {
            loop {
                changes.next_before(due).await;
                due = engine.reconcile();
            }
        }));
        registered
    }

    /// Makes one pass over all objects. Returns when the next is due, if time alone can call for it.
    fn reconcile(&self) -> Option<Instant> {
        let retry = self.claims.collect_garbage().err().map(|error| {
            report::warning(error);
            Instant::now() + workloads::RETRY
        });
        let due = self.workloads.reconcile().into_iter().chain(retry).min();
        claims::retention::forget_unneeded(&self.claims).or_warn("remove a deleted object");
        self.sync_pods();
        self.claims.tend_new_claims();
        self.claims.tend_new_snapshots();
        due
    }

    /// Gives each pod a worker, and notes what the pods need and offer.
    fn sync_pods(&self) {
        let pods = self.api.store.list::<Pod>();
        if !matches!(self.pods.role, Role::Mount) {
            self.mounters.start_if_needed(&self.nodes, &pods);
        }
        for pod in &pods {
            self.forecast.workers.sync(&self.pods, pod);
        }
        self.forecast.drivers.set_sidecars(sidecar::of_pods(&self.api.store, &self.nodes, &pods));
    }

    /// Passes on the result of a wind-up that has left no pod. Otherwise it fails, as nothing may
    /// be dismantled.
    pub fn ensure_empty(&self, wound_up: Result<()>) -> Result<Result<()>> {
        let Some(pod) = self.api.store.list::<Pod>().pop() else { return Ok(wound_up) };
        let cause = wound_up.err().unwrap_or_else(|| anyhow!("{} is still there", pod.key()));
        Err(anyhow!("{cause:#}. The node stays as it is, and `mountlet prune` can finish it later"))
    }

    /// Removes the mounts and the network. No pod may be running.
    pub fn dismantle(&self) -> Result<()> {
        self.dismantle_sparing(&[])
    }

    /// As [`Self::dismantle`]. A throw-away run's folder goes too, but for the `spared` files.
    pub fn dismantle_sparing(&self, spared: &[PathBuf]) -> Result<()> {
        self.gone.cancel();
        self.mounters.join();
        let network = self.pods.services.close().and(self.pods.network.remove());
        for node in self.nodes.iter() {
            self.extra_mounts.release(node)?;
            node.context.files.remove_mount_point();
        }
        self.folder().unmount()?;
        network.and(self.pods.containers.parent_cgroup.remove())?;
        if self.folder().lifetime.is_brief() {
            self.folder().remove_all_but(spared)
        } else {
            Ok(())
        }
    }
}
