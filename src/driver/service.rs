//! The CSI Identity and Node services. Each call is safe to repeat.

use std::convert::Infallible;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::Status;

use super::record::Record;
use super::request::{PublishRequest, fs_group, require};
use super::volumes::{Entry, OpenVolume, VolumeState, Volumes};
use super::{Backend, Event, KubeletPaths, paths, pod};
use crate::csi::server::Server;
use crate::csi::wire::{self, NodeCapability, Unit, VolumeCondition, VolumeUsage};
use crate::linux::{apparmor, mount};
use crate::manifest::mounter::{DRIVER, PreUnmount, ReadinessProbe};
use crate::mounter::{Core, Error, EventKind, Health, Settings, blocking, call, remove_target};

/// A call that takes longer is answered with what it waits for. The work goes on.
const CALL_TIME: Duration = Duration::from_secs(20);
const UNPUBLISH_TIME: Duration = Duration::from_secs(100);
const STATISTICS_TIME: Duration = Duration::from_secs(5);

pub struct MounterService {
    node_name: String,
    volumes: Volumes,
}

impl MounterService {
    /// Takes over the volumes that an earlier driver left. After an error, nothing has been started.
    pub fn start(
        backend: Arc<dyn Backend>,
        node_name: String,
        paths: KubeletPaths,
    ) -> Result<Arc<Self>> {
        let core = Core::new(Settings::from_environment(backend.is_in_container())?);
        Ok(Arc::new(Self { node_name, volumes: Volumes::adopt(backend, paths, core)? }))
    }

    /// Tells whether there is a volume with this value of [`super::VOLUME_LABEL`].
    pub fn has_volume(&self, id: &str) -> bool {
        self.volumes.contains(id)
    }

    pub fn volume_states(&self) -> Vec<VolumeState> {
        self.volumes.states()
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
                use NodeCapability::{GetVolumeStats, VolumeCondition, VolumeMountGroup};
                Ok([GetVolumeStats, VolumeCondition, VolumeMountGroup].into_iter().collect())
            })
            .on(|service, _: wire::NodeGetInfoRequest| async move {
                let node_id = service.node_name.clone();
                Ok(wire::NodeGetInfoResponse { node_id, ..Default::default() })
            })
            .on(Self::publish)
            .on(Self::unpublish)
            .on(Self::statistics)
            .serve(listener)
            .await
    }

    pub(super) async fn publish(
        self: Arc<Self>,
        call: wire::NodePublishVolumeRequest,
    ) -> Result<wire::NodePublishVolumeResponse, Status> {
        let request = PublishRequest::of(&call)?;
        let deadline = Instant::now() + CALL_TIME;
        let entry = match self.volumes.at(&request.target) {
            Some(entry) => entry,
            None => timeout_at(deadline, self.create(&request, call))
                .await
                .map_err(|_| Status::deadline_exceeded("the Mounter cannot be looked up"))??,
        };
        let open = match entry {
            Entry::Open(open) => open,
            Entry::SetAside(reason) => return Err(Status::aborted(reason)),
        };
        if open.request != request && !matches!(open.volume.health(), Health::Stopping(_)) {
            return Err(Status::already_exists("another volume is mounted at this path"));
        }
        open.volume.publish(open.publication.clone(), deadline).await.map_err(status_of)?;
        Ok(wire::NodePublishVolumeResponse {})
    }

    async fn create(
        &self,
        request: &PublishRequest,
        call: wire::NodePublishVolumeRequest,
    ) -> Result<Entry, Status> {
        let refuse = |refusal: &Status| {
            let (consumer, message) = (&request.consumer, refusal.message().to_owned());
            let event = Event { kind: EventKind::Refused, consumer, mounter: "", message };
            self.volumes.backend.record(event);
        };
        let target = self.volumes.paths.locate(&request.target).inspect_err(refuse)?;
        let fs_group = fs_group(&call).inspect_err(refuse)?;
        let record = self.admit(request, fs_group).await.inspect_err(refuse)?;
        // A retry may have overtaken this call meanwhile.
        let known = self.volumes.at(&request.target);
        Ok(known.unwrap_or_else(|| Entry::Open(self.volumes.create(record, target, call.secrets))))
    }

    /// Checks a request against its Mounter, and returns what is to be mounted.
    async fn admit(&self, request: &PublishRequest, fs_group: u32) -> Result<Record, Status> {
        if !mount::has_recursive_read_only() {
            return Err(Status::failed_precondition("Mounters need Linux 5.12 or later"));
        }
        let name = &request.mounter;
        let mounter = self.volumes.backend.mounter(name).await;
        let mounter =
            mounter.map_err(|it| Status::internal(format!("cannot get Mounter {name}: {it:#}")))?;
        let mounter = mounter.ok_or_else(|| {
            Status::not_found(format!(
                "Mounter \"{name}\" not found; create it, or correct the name"
            ))
        })?;
        let (spec, values) = (&mounter.spec, request.admit(&mounter)?);
        let folder = self.volumes.paths.named_folder(&paths::volume_id(&request.target));
        let place = pod::Place {
            folder: &folder,
            heal_wait: self.volumes.core.settings.heal_wait,
            confines_fusermount: apparmor::may_have_profile("fusermount3"),
        };
        let pod = pod::build(spec, request, values, fs_group, &place);
        let pod = pod.map_err(|error| Status::internal(format!("{error:#}")))?;
        Ok(Record {
            request: request.clone(),
            mode: spec.mode,
            healing: spec.healing,
            writes_stored_by: spec.writes_stored_by,
            restart_after_seconds: spec.restart_unresponsive_after_seconds.map(|it| it as u32),
            readiness_probe: spec.readiness_probe.as_ref().map(ReadinessProbe::times),
            pre_unmount_seconds: spec.pre_unmount.as_ref().map(PreUnmount::seconds),
            user: pod::user_of(spec) as u32,
            pod,
        })
    }

    pub(super) async fn unpublish(
        self: Arc<Self>,
        call: wire::NodeUnpublishVolumeRequest,
    ) -> Result<wire::NodeUnpublishVolumeResponse, Status> {
        require("volume_id", &call.volume_id)?;
        require("target_path", &call.target_path)?;
        let done = Ok(wire::NodeUnpublishVolumeResponse {});
        // The driver mounts nothing outside the kubelet's folder.
        let Ok(target) = self.volumes.paths.locate(&call.target_path) else { return done };
        let open = match self.volumes.at(&call.target_path) {
            Some(Entry::Open(open)) => open,
            Some(Entry::SetAside(_)) => {
                self.volumes.open_for_removal(&call.target_path, target).await
            }
            None => {
                let removed = blocking(move || remove_target(&target)).await;
                removed.map_err(|error| status_of(Error::Uncertain(format!("{error:#}"))))?;
                return done;
            }
        };
        let deadline = Instant::now() + UNPUBLISH_TIME;
        open.volume.unpublish(&open.publication.target, deadline).await.map_err(status_of)?;
        done
    }

    pub(super) async fn statistics(
        self: Arc<Self>,
        call: wire::NodeGetVolumeStatsRequest,
    ) -> Result<wire::NodeGetVolumeStatsResponse, Status> {
        require("volume_id", &call.volume_id)?;
        require("volume_path", &call.volume_path)?;
        let (usage, abnormal, message) = match self.volumes.at(&call.volume_path) {
            Some(Entry::SetAside(reason)) => (None, true, reason),
            Some(Entry::Open(open)) if open.request.volume_id == call.volume_id => {
                // This call is the only sign that the pod's containers have started.
                open.volume.note_nested(Instant::now() + STATISTICS_TIME).await;
                let usage = usage(&open, self.volumes.core.settings);
                match open.volume.health().wait_reason() {
                    Some(reason) => (None, true, reason.to_owned()),
                    None => match timeout(STATISTICS_TIME, usage).await {
                        Ok(Ok(usage)) => (Some(usage), false, "the volume is served".to_owned()),
                        Ok(Err(error)) => (None, true, format!("statfs fails: {error}")),
                        Err(_) => (None, false, "the utility is slow to answer".to_owned()),
                    },
                }
            }
            _ => return Err(Status::not_found("no such volume is mounted there")),
        };
        // The kubelet takes an answer without usage for an error, and drops its condition.
        let unknown = || vec![VolumeUsage { unit: Unit::Bytes.into(), ..Default::default() }];
        Ok(wire::NodeGetVolumeStatsResponse {
            usage: usage.unwrap_or_else(unknown),
            volume_condition: Some(VolumeCondition { abnormal, message }),
        })
    }
}

async fn usage(open: &OpenVolume, settings: Settings) -> Result<Vec<VolumeUsage>> {
    let permit = Arc::clone(&open.statvfs_permit).acquire_owned().await?;
    let target = open.publication.target.clone();
    let mount = blocking(move || Ok(mount::open_path(&target)?)).await?;
    let status = tokio::spawn(async move {
        let _permit = permit;
        call::usage(mount, settings).await
    });
    let status = status.await??;
    let entry = |unit: Unit, size: u64, total: u64, free: u64, available: u64| {
        let scaled = |count: u64| count.saturating_mul(size).try_into().unwrap_or(i64::MAX);
        let used = scaled(total.saturating_sub(free));
        VolumeUsage { unit: unit.into(), total: scaled(total), available: scaled(available), used }
    };
    Ok(vec![
        entry(
            Unit::Bytes,
            status.block_size,
            status.blocks,
            status.free_blocks,
            status.available_blocks,
        ),
        entry(Unit::Inodes, 1, status.files, status.free_files, status.free_files),
    ])
}

/// Chooses the code for an error of the core. Only INTERNAL tells the kubelet that nothing is
/// mounted, and so spares it the unpublish.
fn status_of(error: Error) -> Status {
    match error {
        Error::Pending(reason) => Status::deadline_exceeded(reason),
        Error::Failed(cause) => Status::internal(cause),
        Error::Unmounted => Status::aborted("the volume has been unmounted meanwhile"),
        Error::Uncertain(cause) => Status::aborted(cause),
    }
}
