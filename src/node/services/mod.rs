//! Services on one machine: their addresses, their firewall rules and their name server.
//!
//! Nothing is set up before the first Service. From then on it stays for as long as the node does,
//! since applications keep the name server that they have read.

mod name_server;
mod table;

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::watch;

use super::api_server::ApiServer;
use super::folder::Folder;
use super::network::{Bridge, Forward, Network, NetworkMode, proxy};
use super::object::{cluster_ip, is_external_name, is_headless};
use super::retry::BACKOFF;
use super::service_names::{Misses, hint};
use crate::container::ParentCgroup;
use crate::dns::{self, Miss};
use crate::manifest::{Key, Kind, Resource};
use crate::volume::spec_of;
use crate::{report, store};
use table::{Candidates, Table};

/// The place of the name server among the Services' addresses, as in a cluster.
const NAME_SERVER: u32 = 10;

pub struct Services {
    api: Arc<ApiServer>,
    network: Arc<Network>,
    cgroup: Arc<ParentCgroup>,
    socket: PathBuf,
    /// Whether the node has been dismantled. It is locked while the host is being changed.
    is_closed: Mutex<bool>,
    state: Mutex<State>,
    /// Tells of a change of the state.
    changed: watch::Sender<()>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Idle,
    /// Services do not work, and pods do without them.
    Failed,
    /// With the name server's address.
    Serving(Ipv4Addr),
}

impl Services {
    pub fn new(
        api: Arc<ApiServer>,
        network: Arc<Network>,
        cgroup: Arc<ParentCgroup>,
        folder: &Folder,
    ) -> Self {
        let (is_closed, state, changed) = Default::default();
        Self {
            api,
            network,
            cgroup,
            socket: folder.dir.join("dns.sock"),
            is_closed,
            state,
            changed,
        }
    }

    /// Returns the name server for a new pod, once the Services that there are can be used.
    pub async fn name_server(&self) -> Option<Ipv4Addr> {
        let mut changes = self.api.store.watch(&[Kind::Service]).and(&self.changed);
        loop {
            let (services, state) = (self.api.store.list::<Service>(), *self.state.lock());
            match state {
                State::Failed => return None,
                State::Idle if services.is_empty() => return None,
                State::Serving(address) if services.iter().all(|it| it.status.is_some()) => {
                    return Some(address);
                }
                _ => changes.next().await,
            }
        }
    }

    /// Returns the name server, once there is one.
    pub async fn first_name_server(&self) -> Ipv4Addr {
        let mut changes = self.api.store.watch(&[]).and(&self.changed);
        loop {
            if let State::Serving(address) = *self.state.lock() {
                return address;
            }
            changes.next().await;
        }
    }

    /// Follows the objects for ever. After a restart, what is in place stays until the pods have been
    /// `adopted`, as none is ready before that.
    pub async fn run(self: Arc<Self>, adopted: impl Future<Output = ()>) {
        let store = &self.api.store;
        let mut changes = store.watch(&[Kind::Service]);
        if self.socket.exists() && self.network.has_services() {
            adopted.await;
        } else {
            while store.objects(Kind::Service).is_empty() {
                changes.next().await;
            }
        }
        if self.network.mode == NetworkMode::None {
            report::notice("Services do not work, as --network is none");
            return self.set_state(State::Failed);
        }
        let (mut backoff, mut told, mut misses) = (BACKOFF, None, Misses::default());
        loop {
            let began = tokio::time::Instant::now();
            let error = match self.serve(&mut misses).await {
                Ok(()) => None,
                Err(error) => Some(format!("Services do not work: {error:#}")),
            };
            if let Some(message) = error.as_ref() {
                self.set_state(State::Failed);
                store.list::<Service>().iter().for_each(|it| self.show(&it.key(), false, message));
                if error != told {
                    report::warning(message);
                }
            }
            told = error;
            if began.elapsed() > BACKOFF.longest() {
                backoff.reset();
            }
            backoff.sleep().await;
        }
    }

    /// Keeps the rules and the names current, until the name server ends.
    async fn serve(self: &Arc<Self>, misses: &mut Misses) -> Result<()> {
        let (bridge, server) = self
            .change_host(|this| {
                let bridge = this.network.bridge_for_services()?;
                let address = SocketAddrV4::new(bridge.gateway, name_server::PORT);
                let server = name_server::connect(&this.socket, address, &this.cgroup)?;
                server.set_nonblocking(true)?;
                Ok((bridge, server))
            })
            .await?;
        let (from_server, mut to_server) = UnixStream::from_std(server)?.into_split();
        let listen = async {
            let mut lines = BufReader::new(from_server).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                serde_json::from_str(&line).into_iter().for_each(|miss| self.hint(&miss, misses));
            }
        };
        let follow = async {
            let store = &self.api.store;
            let mut changes =
                store.watch(&[Kind::Service, Kind::Endpoints, Kind::Pod]).paced(store);
            let (mut forwards, mut zone) = (None, None);
            loop {
                let table = self.table(&bridge)?;
                if forwards.as_ref() != Some(&table.forwards) {
                    let (bridge, all) = (bridge.clone(), forwards.insert(table.forwards).clone());
                    self.change_host(move |_| proxy::write(&bridge, &all)).await?;
                }
                if zone.as_ref() != Some(&table.zone) {
                    let settings = dns::Settings {
                        zone: zone.insert(table.zone).clone(),
                        clients: Some(bridge.pods()),
                    };
                    let line = serde_json::to_string(&settings)? + "\n";
                    if to_server.write_all(line.as_bytes()).await.is_err() {
                        return Ok(());
                    }
                }
                for (key, targets) in &table.targets {
                    let message = if targets.is_empty() {
                        "it has no ready pod"
                    } else {
                        &targets.join(", ")
                    };
                    self.show(key, !targets.is_empty(), message);
                }
                self.set_state(State::Serving(bridge.service_address(NAME_SERVER)));
                changes.next().await;
            }
        };
        tokio::select! {
            () = listen => Ok(()),
            result = follow => result,
        }
    }

    fn table(&self, bridge: &Bridge) -> Result<Table> {
        let store = &self.api.store;
        let address_of = |pod: &Pod| match self.network.mode.is_hosts_for(spec_of(pod)) {
            true => ip_of(pod).map(|it| if it.is_loopback() { bridge.gateway } else { it }),
            false => ip_of(pod).filter(|it| !it.is_loopback()),
        };
        let mut pods = Vec::from_iter(
            store.list::<Pod>().into_iter().filter_map(|it| Some((it.clone(), address_of(&it)?))),
        );
        pods.sort_by_key(|(pod, _)| pod.metadata.creation_timestamp.clone());
        let from = SocketAddrV4::new(bridge.service_address(NAME_SERVER), dns::PORT);
        let to = vec![SocketAddrV4::new(bridge.gateway, name_server::PORT)];
        let forwards = ["udp", "tcp"].map(|protocol| Forward { protocol, from, to: to.clone() });
        let mut table = Table { forwards: forwards.into(), ..Table::default() };
        self.give_addresses(bridge)?;
        let endpoints = store.list();
        for service in store.list::<Service>() {
            table.add(&service, &Candidates { pods: &pods, endpoints: &endpoints });
        }
        Ok(table)
    }

    /// Gives a cluster IP to each Service that needs one. One from before a reboot may lie in
    /// another node's range by now.
    fn give_addresses(&self, bridge: &Bridge) -> Result<()> {
        let store = &self.api.store;
        let services = store.list::<Service>();
        let mut taken = BTreeSet::from_iter(services.iter().filter_map(|it| cluster_ip(it)));
        for service in &services {
            let applied = store.applied(&service.key());
            let chosen =
                applied.as_ref().and_then(Service::from_object).and_then(|it| cluster_ip(it));
            if let Some(address) = chosen.filter(|_| chosen == cluster_ip(service)) {
                let Some(interface) = bridge.take_address(address)? else { continue };
                let message = format!(
                    "its clusterIP {address} is in use on {interface}, so it gets another; reach it by its name"
                );
                self.api.events.warn(&service.key(), "ClusterIPInUse", message);
            }
            let has_one = cluster_ip(service).is_some_and(|it| bridge.is_for_services(it));
            if has_one || is_external_name(service) || is_headless(service) {
                continue;
            }
            // From a random place, so that a client of a deleted Service does not reach the next one.
            let (count, start) = (Bridge::ADDRESSES, uuid::Uuid::new_v4().as_fields().0 >> 1);
            let places = (start..start + count).map(|it| it % count).filter(|&it| it > NAME_SERVER);
            let free = places.map(|it| bridge.service_address(it)).find(|&it| taken.insert(it));
            let address = free.context("there are more Services than addresses; delete some")?;
            store.update(&service.key(), |service: &mut Service| {
                let spec = service.spec.get_or_insert_default();
                (spec.cluster_ip, spec.cluster_ips) =
                    (Some(address.to_string()), Some(vec![address.to_string()]));
            })?;
        }
        Ok(())
    }

    /// Shows whether a Service leads anywhere.
    fn show(&self, key: &Key, is_ready: bool, message: &str) {
        self.api.store.observe(key, |service: &mut Service| {
            let conditions = &mut service.status.get_or_insert_default().conditions;
            if conditions.iter().flatten().all(|shown| shown.message != message) {
                *conditions = Some(vec![Condition {
                    type_: "Ready".into(),
                    status: if is_ready { "True" } else { "False" }.into(),
                    reason: if is_ready { "HasEndpoints" } else { "NoEndpoints" }.into(),
                    message: message.to_owned(),
                    last_transition_time: store::now(),
                    observed_generation: None,
                }]);
            }
        });
    }

    fn hint(&self, miss: &Miss, misses: &mut Misses) {
        let store = &self.api.store;
        let is_namespace = |name: &str| {
            [Kind::Service, Kind::Pod]
                .into_iter()
                .flat_map(|kind| store.objects(kind))
                .any(|it| it.metadata().namespace.as_deref() == Some(name))
        };
        let Some(service) = misses.meant(&miss.name, is_namespace).filter(|it| !store.knows(it))
        else {
            return;
        };
        let message = format!("looked up {}, but {}", miss.name, hint(&service));
        match store.list::<Pod>().iter().find(|pod| ip_of(pod) == Some(miss.client)) {
            Some(pod) => self.api.events.warn(&pod.key(), "ServiceNotFound", message),
            None => report::warning(format_args!("a pod on the host's network {message}")),
        }
    }

    fn set_state(&self, state: State) {
        if std::mem::replace(&mut *self.state.lock(), state) != state {
            self.changed.send_replace(());
        }
    }

    /// Runs blocking work that leaves something on the host, unless it is too late to remove that.
    async fn change_host<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        let guarded = move || match *this.is_closed.lock() {
            true => bail!("the node has been removed"),
            false => work(&this),
        };
        tokio::task::spawn_blocking(guarded).await?
    }

    /// Ends the name server. The rules go with the bridge.
    pub fn close(&self) -> Result<()> {
        *self.is_closed.lock() = true;
        name_server::stop(&self.socket)
    }
}

fn ip_of(pod: &Pod) -> Option<Ipv4Addr> {
    pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()
}
