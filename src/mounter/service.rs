//! The CSI Identity and Node services. Each call is safe to repeat.

use std::collections::HashMap;
use std::convert::Infallible;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::folder::{Folder, Record, remove_target};
use super::keeper::Keeper;
use super::request::{Order, require};
use super::settings::Settings;
use super::siblings::Siblings;
use super::volume::{State, Volume};
use super::{Event, Host, Node, What, blocking, pod};
use crate::csi::server::Server;
use crate::csi::wire::{self, NodeCapability, Unit, VolumeCondition, VolumeUsage};
use crate::linux::{mount, path};
use crate::manifest::mounter::DRIVER;

/// A call that takes longer is answered with what it waits for. The work goes on.
const CALL_TIME: Duration = Duration::from_secs(20);
const UNPUBLISH_TIME: Duration = Duration::from_secs(100);
const STATISTICS_TIME: Duration = Duration::from_secs(5);

pub struct Driver {
    host: Arc<dyn Host>,
    node: Node,
    settings: Settings,
    /// By the name of their folder.
    volumes: Mutex<HashMap<String, Arc<Volume>>>,
    siblings: Arc<Siblings>,
}

impl Driver {
    /// Takes over the volumes that an earlier driver left.
    pub fn start(host: Arc<dyn Host>, node: Node) -> Result<Arc<Self>> {
        let settings = Settings::from_environment()?;
        let (volumes, siblings) = Default::default();
        let driver = Arc::new(Self { host, node, settings, volumes, siblings });
        for folder in Folder::all(&driver.node)? {
            match folder.read() {
                Ok(Some(record)) => {
                    let state = State::Healing("the driver is taking it over".to_owned());
                    let volume = driver.add(record.order.clone(), state)?;
                    let keeper = Keeper::new(Arc::clone(&volume), record);
                    driver.run(volume, keeper.resume().map(|()| None));
                }
                Err(error) if mount::is_mount_point(&folder.shown())? => return Err(error),
                // Cut short at its very start or end, or by a loss of power.
                _ => folder.remove()?,
            }
        }
        Ok(driver)
    }

    /// Whether there is a volume with this value of [`super::VOLUME_LABEL`].
    pub fn has_volume(&self, id: &str) -> bool {
        self.volumes.lock().contains_key(id)
    }

    /// For each volume, its Mounter and whether it is being served.
    pub fn census(&self) -> Vec<(String, bool)> {
        let entry = |volume: &Arc<Volume>| {
            (volume.order.mounter.clone(), matches!(*volume.state.borrow(), State::Serving))
        };
        self.volumes.lock().values().map(entry).collect()
    }

    pub async fn serve(self: Arc<Self>, listener: UnixListener) -> std::io::Result<Infallible> {
        Server::new(self)
            .on(|_, _: wire::GetPluginInfoRequest| async {
                let (name, vendor_version) = (DRIVER.into(), env!("CARGO_PKG_VERSION").into());
                Ok(wire::GetPluginInfoResponse { name, vendor_version, ..Default::default() })
            })
            .on(|_, _: wire::GetPluginCapabilitiesRequest| async { Ok(Default::default()) })
            .on(|_, _: wire::ProbeRequest| async { Ok(wire::ProbeResponse { ready: Some(true) }) })
            .on(|_, _: wire::NodeGetCapabilitiesRequest| async {
                let offered = [NodeCapability::GetVolumeStats, NodeCapability::VolumeCondition];
                Ok(offered.into_iter().collect())
            })
            .on(|driver, _: wire::NodeGetInfoRequest| async move {
                let node_id = driver.node.name.clone();
                Ok(wire::NodeGetInfoResponse { node_id, ..Default::default() })
            })
            .on(Self::publish)
            .on(Self::unpublish)
            .on(Self::statistics)
            .serve(listener)
            .await
    }

    async fn publish(
        self: Arc<Self>,
        request: wire::NodePublishVolumeRequest,
    ) -> Result<wire::NodePublishVolumeResponse, Status> {
        let order = Order::of(&request)?;
        let deadline = Instant::now() + CALL_TIME;
        let volume = match self.volume_at(&order.target) {
            Some(volume) => volume,
            None => timeout_at(deadline, self.begin(&order, &request.secrets))
                .await
                .map_err(|_| Status::deadline_exceeded("the Mounter cannot be looked up"))??,
        };
        if volume.order != order && !volume.stop.is_cancelled() {
            return Err(Status::already_exists("another volume is mounted at this path"));
        }
        volume.wanted_until.send_replace(deadline);
        let is_settled = |state: &State| matches!(state, State::Serving | State::Gone(_));
        let _ = timeout_at(deadline, volume.state.subscribe().wait_for(is_settled)).await;
        let state = volume.state.borrow().clone();
        match state {
            State::Gone(Some(failure)) => Err(failure),
            State::Starting(cause) | State::Healing(cause) | State::Stopping(cause) => {
                Err(Status::deadline_exceeded(cause))
            }
            State::Serving
                if !volume.stop.is_cancelled()
                    && mount::is_mount_point(&volume.target).map_err(unsure)? =>
            {
                Ok(wire::NodePublishVolumeResponse {})
            }
            // This call's own caller may have unpublished it, so only a new call starts afresh.
            State::Serving | State::Gone(None) => {
                volume.stop.cancel();
                Err(Status::aborted("the volume has been unmounted meanwhile"))
            }
        }
    }

    async fn begin(
        self: &Arc<Self>,
        order: &Order,
        secrets: &wire::Map,
    ) -> Result<Arc<Volume>, Status> {
        let record = self.admit(order).await.inspect_err(|refusal| {
            let (consumer, message) = (&order.consumer, refusal.message().to_owned());
            self.host.record(Event { what: What::Refused, consumer, mounter: "", message });
        })?;
        // A retry may have overtaken this call meanwhile.
        if let Some(volume) = self.volume_at(&order.target) {
            return Ok(volume);
        }
        let volume = self.add(order.clone(), State::Starting("it is being prepared".to_owned()))?;
        self.run(
            Arc::clone(&volume),
            Keeper::new(Arc::clone(&volume), record).start(secrets.clone()),
        );
        Ok(volume)
    }

    async fn admit(&self, order: &Order) -> Result<Record, Status> {
        self.locate(&order.target)?;
        if !mount::has_recursive_read_only() {
            return Err(Status::failed_precondition("Mounters need Linux 5.12 or later"));
        }
        let name = &order.mounter;
        let mounter = self.host.mounter(name).await;
        let mounter =
            mounter.map_err(|it| Status::internal(format!("cannot get Mounter {name}: {it:#}")))?;
        let mounter = mounter.ok_or_else(|| {
            Status::not_found(format!(
                "Mounter \"{name}\" not found; create it, or correct the name"
            ))
        })?;
        let (spec, values) = (&mounter.spec, order.admit(&mounter)?);
        let folder = Folder::of(&self.node.kubelet_dir, &order.target);
        let pod = pod::build(spec, order, values, folder.path(), &self.settings);
        let pod = pod.map_err(|error| Status::internal(format!("{error:#}")))?;
        Ok(Record { order: order.clone(), mode: spec.mode, user: pod::user_of(spec) as u32, pod })
    }

    fn add(&self, order: Order, state: State) -> Result<Arc<Volume>, Status> {
        let volume = Arc::new(Volume {
            host: Arc::clone(&self.host),
            settings: self.settings,
            siblings: Arc::clone(&self.siblings),
            folder: Folder::of(&self.node.real_kubelet_dir, &order.target),
            target: self.locate(&order.target)?,
            order,
            state: watch::Sender::new(state),
            stop: CancellationToken::new(),
            wanted_until: watch::Sender::new(Instant::now()),
            statistics_turn: Arc::new(Semaphore::new(1)),
        });
        self.volumes.lock().insert(volume.folder.id().to_owned(), Arc::clone(&volume));
        Ok(volume)
    }

    fn run(
        self: &Arc<Self>,
        volume: Arc<Volume>,
        life: impl Future<Output = Option<Status>> + Send + 'static,
    ) {
        let driver = Arc::clone(self);
        tokio::spawn(async move {
            let failure = life.await;
            driver.volumes.lock().remove(volume.folder.id());
            volume.state.send_replace(State::Gone(failure));
        });
    }

    async fn unpublish(
        self: Arc<Self>,
        request: wire::NodeUnpublishVolumeRequest,
    ) -> Result<wire::NodeUnpublishVolumeResponse, Status> {
        require("volume_id", &request.volume_id)?;
        require("target_path", &request.target_path)?;
        if let Some(volume) = self.volume_at(&request.target_path) {
            volume.stop.cancel();
            let is_gone = |state: &State| matches!(state, State::Gone(_));
            let _ = timeout(UNPUBLISH_TIME, volume.state.subscribe().wait_for(is_gone)).await;
            if let State::Starting(cause) | State::Healing(cause) | State::Stopping(cause) =
                &*volume.state.borrow()
            {
                return Err(Status::deadline_exceeded(cause));
            }
        } else if let Ok(target) = self.locate(&request.target_path) {
            blocking(move || remove_target(&target)).await.map_err(unsure)?;
        }
        Ok(wire::NodeUnpublishVolumeResponse {})
    }

    async fn statistics(
        self: Arc<Self>,
        request: wire::NodeGetVolumeStatsRequest,
    ) -> Result<wire::NodeGetVolumeStatsResponse, Status> {
        require("volume_id", &request.volume_id)?;
        require("volume_path", &request.volume_path)?;
        let volume = self.volume_at(&request.volume_path);
        let volume = volume.filter(|volume| volume.order.volume_id == request.volume_id);
        let volume = volume.ok_or_else(|| Status::not_found("no such volume is mounted there"))?;
        let state = volume.state.borrow().clone();
        let (usage, abnormal, message) = match state {
            State::Starting(cause) | State::Healing(cause) | State::Stopping(cause) => {
                (None, true, cause)
            }
            _ => match timeout(STATISTICS_TIME, usage(&volume)).await {
                Ok(Ok(usage)) => (Some(usage), false, "the volume is served".to_owned()),
                Ok(Err(error)) => (None, true, format!("statfs fails: {error}")),
                Err(_) => (None, false, "the utility is slow to answer".to_owned()),
            },
        };
        // The kubelet takes an answer without usage for an error, and drops its condition.
        let unknown = || vec![VolumeUsage { unit: Unit::Bytes.into(), ..Default::default() }];
        Ok(wire::NodeGetVolumeStatsResponse {
            usage: usage.unwrap_or_else(unknown),
            volume_condition: Some(VolumeCondition { abnormal, message }),
        })
    }

    fn volume_at(&self, target: &str) -> Option<Arc<Volume>> {
        self.volumes.lock().get(Folder::of(Path::new(""), target).id()).cloned()
    }

    /// Where this process finds a path that the kubelet names.
    fn locate(&self, target: &str) -> Result<PathBuf, Status> {
        let pods = self.node.kubelet_dir.join("pods");
        match path::clean(target).strip_prefix(&pods) {
            Ok(rest) if rest.iter().count() > 1 => {
                Ok(self.node.real_kubelet_dir.join("pods").join(rest))
            }
            _ => Err(Status::invalid_argument(format!(
                "{target} is not in {}; install the driver with the right --kubelet-dir",
                pods.display()
            ))),
        }
    }
}

async fn usage(volume: &Volume) -> Result<Vec<VolumeUsage>> {
    let turn = Arc::clone(&volume.statistics_turn).acquire_owned().await?;
    let target = volume.target.clone();
    let status = blocking(move || Ok((rustix::fs::statvfs(target)?, turn).0)).await?;
    let entry = |unit: Unit, size: u64, total: u64, free: u64, available: u64| {
        let scaled = |count: u64| count.saturating_mul(size).try_into().unwrap_or(i64::MAX);
        let used = scaled(total.saturating_sub(free));
        VolumeUsage { unit: unit.into(), total: scaled(total), available: scaled(available), used }
    };
    Ok(vec![
        entry(Unit::Bytes, status.f_frsize, status.f_blocks, status.f_bfree, status.f_bavail),
        entry(Unit::Inodes, 1, status.f_files, status.f_ffree, status.f_ffree),
    ])
}

/// With this code, the kubelet does not take it that nothing is mounted.
fn unsure(error: anyhow::Error) -> Status {
    Status::aborted(format!("{error:#}"))
}
