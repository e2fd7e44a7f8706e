//! The driver on a node of a real cluster: beside a kubelet, and with the Kubernetes API as its
//! backend.

mod api;
pub mod controller;
#[cfg(test)]
mod crd;
mod http;
mod install;
mod metrics;
mod text;

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use tokio::signal::unix::{SignalKind, signal};

pub use install::manifests;

use crate::csi::server::Registrar;
use crate::driver::{KubeletPaths, MounterService};
use crate::linux::{self, mount, socket};
use crate::log::OrLog;
use crate::manifest::mounter::DRIVER;
use crate::state;

pub struct Config {
    pub node_name: String,
    pub kubelet_dir: PathBuf,
    /// The uid of the pod that this process runs in.
    pub pod_uid: Option<String>,
    /// The address for `/metrics`, `/healthz` and `/readyz`.
    pub listen: Option<SocketAddr>,
}

/// Serves until SIGTERM or SIGINT. Volumes stay as they are, for the next driver.
pub async fn run(config: Config) -> Result<()> {
    let Config { node_name, kubelet_dir, pod_uid, listen } = config;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    check_kubelet_dir(&kubelet_dir, pod_uid.as_deref())?;
    let own_dir = kubelet_dir.join("plugins").join(DRIVER);
    let _lock = lock(&own_dir)?;
    linux::prepare_process();

    let web = http::listen(listen).await?;
    let cluster = api::Cluster::connect(&node_name).await?;
    let paths = KubeletPaths { named: kubelet_dir.clone(), real: kubelet_dir.clone() };
    let driver = MounterService::start(cluster.clone(), node_name, paths)?;

    let endpoint = own_dir.join("csi.sock");
    let registration = kubelet_dir.join(format!("plugins_registry/{DRIVER}-reg.sock"));
    let (csi, registry) = (listen_anew(&endpoint)?, listen_anew(&registration)?);
    let is_registered = Arc::new(AtomicBool::new(false));
    let site = http::Site {
        driver: Arc::clone(&driver),
        metrics: Arc::clone(&cluster.metrics),
        is_registered: Arc::clone(&is_registered),
    };
    let registrar = Registrar {
        driver: DRIVER.to_owned(),
        endpoint: endpoint.to_string_lossy().into_owned(),
        on_verdict: Box::new(move |verdict| {
            is_registered.store(verdict.is_ok(), Ordering::Relaxed);
            match verdict {
                Ok(()) => tracing::info!("registered with the kubelet"),
                Err(error) => tracing::error!(error, "refused by the kubelet"),
            }
        }),
    };
    let (version, volumes) = (env!("CARGO_PKG_VERSION"), driver.volume_states().len());
    tracing::info!(version, volumes, "started");
    let result = tokio::select! {
        Err(error) = Arc::clone(&driver).serve(csi) => Err(error).context("the CSI socket failed"),
        Err(error) = registrar.serve(registry) => Err(error).context("the registration socket failed"),
        () = site.serve(web) => Ok(()),
        () = cluster.follow(&driver) => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    fs::remove_file(registration).or_warn("remove the registration socket");
    result
}

fn check_kubelet_dir(folder: &Path, pod_uid: Option<&str>) -> Result<()> {
    let own_pod = folder.join("pods").join(pod_uid.unwrap_or_default());
    for proof in [own_pod, folder.join("plugins_registry")] {
        ensure!(
            proof.is_dir(),
            "{} is not the folder of this node's kubelet, as there is no {}; install the driver \
             with --kubelet-dir set to the kubelet's --root-dir",
            folder.display(),
            proof.display()
        );
    }
    ensure!(
        mount::sharing(folder)?.shared,
        "mounts in {} would not reach the kubelet; mount it with mountPropagation: Bidirectional",
        folder.display()
    );
    Ok(())
}

/// Keeps other drivers off this node, as two would heal against each other.
fn lock(own_dir: &Path) -> Result<File> {
    state::create_private_dir(own_dir)?;
    let lock = File::open(own_dir)?;
    ensure!(lock.try_lock().is_ok(), "another driver runs on this node; stop it first");
    Ok(lock)
}

fn listen_anew(path: &Path) -> Result<UnixListener> {
    socket::listen_anew(path).with_context(|| format!("cannot listen on {}", path.display()))
}
