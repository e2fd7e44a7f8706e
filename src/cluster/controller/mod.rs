//! The controller: what a cluster needs once, rather than on each node.
//!
//! It makes a volume for each claim (`provision`), lets it grow (`expand`), and has its folder
//! removed (`deletion`). It also reports on Mounters (`mounters`). It touches no store and reads no
//! Secret.
//!
//! Of its replicas, only the holder of a Lease acts. That one keeps a cache of each kind that it
//! watches. A change wakes the affected object in a queue, whose step works out what is left to do
//! from the objects alone. So a successor needs nothing from its predecessor.

mod cache;
mod deletion;
mod events;
mod expand;
#[cfg(test)]
mod fixtures;
mod lease;
mod mounters;
mod provision;
mod queue;
mod requests;
mod volume;
mod watches;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};

use self::deletion::Turns;
use self::events::Events;
use self::lease::Election;
use self::queue::Queue;
use self::requests::plain;
use self::watches::Caches;
use super::http;
use crate::driver::NAMESPACE;
use crate::log::OrLog;

/// Runs until SIGTERM or SIGINT, or until it has lost the Lease.
pub async fn run(pod_name: String, listen: Option<SocketAddr>) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let web = http::listen(listen).await?;
    let client = Client::try_default().await.context(
        "cannot find the Kubernetes API; install the controller with `mountlet driver manifests`",
    )?;
    let election = Election::new(client.clone(), pod_name.clone());
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "started");
    let act = async {
        let controller = Controller::new(client, &pod_name).await?;
        election.lead(controller.work()).await
    };
    tokio::select! {
        result = act => result?,
        () = http::serve_health(web) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    election.resign().await.or_warn("release the Lease");
    Ok(())
}

struct Controller {
    client: Client,
    /// That of the controller's own pod, which helper pods take after.
    own_pod: PodSpec,
    caches: Caches,
    events: Events,
    /// Claims to provision or expand, as `NAMESPACE/NAME`.
    claims: Queue,
    /// PersistentVolumes to look after, by name.
    volumes: Queue,
    /// Mounters whose status to update, by name.
    statuses: Queue,
    /// The CSIDriver, by name.
    drivers: Queue,
    turns: Mutex<Turns>,
}

impl Controller {
    async fn new(client: Client, pod_name: &str) -> Result<Self> {
        let pods: Api<Pod> = Api::namespaced(client.clone(), NAMESPACE);
        let own_pod = pods.get(pod_name).await.map_err(plain);
        let own_pod = own_pod.context("cannot read the controller's own pod")?;
        Ok(Self {
            events: Events::new(client.clone(), pod_name),
            client,
            own_pod: own_pod.spec.unwrap_or_default(),
            caches: Caches::default(),
            claims: Queue::new("claim", Duration::ZERO),
            volumes: Queue::new("volume", Duration::ZERO),
            statuses: Queue::new("Mounter", mounters::DEBOUNCE),
            drivers: Queue::new("CSIDriver", Duration::ZERO),
            turns: Mutex::default(),
        })
    }

    /// Spawns no task, so dropping it stops all that the controller does.
    async fn work(&self) {
        let steps = async {
            // An object that is missing from a cache has to be one that does not exist.
            self.caches.filled().await;
            tokio::join!(
                self.claims.work(async |key| self.tend_claim(key).await),
                self.volumes.work(async |name| self.tend_volume(name).await),
                self.statuses.work(async |name| self.update_status(name).await),
                self.drivers.work(async |_| self.update_token_requests().await),
            )
        };
        tokio::join!(self.watch(), steps);
    }

    async fn tend_claim(&self, key: &str) -> queue::Outcome {
        match self.caches.claims.get(key) {
            Some(claim) if provision::is_wanted(&claim) => self.provision(&claim).await,
            Some(claim) => self.expand(&claim).await,
            None => Ok(queue::Next::Done),
        }
    }
}
