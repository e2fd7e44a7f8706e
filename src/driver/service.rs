//! The CSI Identity and Node services. Each call is safe to repeat.

use std::collections::HashMap;
use std::convert::Infallible;
use std::mem;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::deletion::Deletions;
use super::open_volume::OpenVolume;
use super::request::{Circumstances, PublishRequest, require};
use super::volumes::{Entry, SetAside, VolumeState, Volumes};
use super::{Backend, Event, KubeletPaths, pod, record};
use crate::csi::server::Server;
use crate::csi::wire::{
    self, ControllerCapability, NodeCapability, Unit, VolumeCondition, VolumeUsage,
};
use crate::linux::{self, mount};
use crate::manifest::mounter::DRIVER;
use crate::mounter::{Core, Error, EventKind, Health, Settings, blocking, call, remove_target};

/// A call that takes longer is answered with what it waits for. The work goes on.
pub(super) const CALL_TIME: Duration = Duration::from_secs(20);
const UNPUBLISH_TIME: Duration = Duration::from_secs(100);
const STATISTICS_TIME: Duration = Duration::from_secs(5);

pub struct MounterService {
    node_name: String,
    pub(super) volumes: Volumes,
    pub(super) deletions: Deletions,
    /// What this process has granted, by the volume's id. Only a repeated call looks at it.
    pub(super) sizes: Mutex<HashMap<String, i64>>,
    /// For each target whose publish is under way, what an unpublish cancels.
    publishing: Mutex<HashMap<String, Arc<CancellationToken>>>,
}

impl MounterService {
    /// Takes over the volumes that an earlier driver left. After an error, nothing has been started.
    pub fn start(
        backend: Arc<dyn Backend>,
        node_name: String,
        paths: KubeletPaths,
    ) -> Result<Arc<Self>> {
        let core = Core::new(Settings::from_environment(backend.is_in_container())?);
        let (volumes, (deletions, sizes, publishing)) =
            (Volumes::adopt(backend, paths, core)?, Default::default());
        Ok(Arc::new(Self { node_name, volumes, deletions, sizes, publishing }))
    }

    /// Tells whether there is a volume with this value of [`super::VOLUME_LABEL`].
    pub fn has_volume(&self, id: &str) -> bool {
        self.volumes.contains(id.trim_end_matches(pod::TRIAL_SUFFIX))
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
            .on(|_, _: wire::GetPluginCapabilitiesRequest| async {
                Ok(wire::GetPluginCapabilitiesResponse::from_iter([
                    wire::PluginCapability::ControllerService,
                ])
                .with_expansion(wire::Expansion::Online))
            })
            .on(|_, _: wire::ControllerGetCapabilitiesRequest| async {
                use ControllerCapability::{CreateDeleteVolume, ExpandVolume};
                Ok([CreateDeleteVolume, ExpandVolume].into_iter().collect())
            })
            .on(|_, _: wire::ProbeRequest| async { Ok(wire::ProbeResponse { ready: Some(true) }) })
            .on(|_, _: wire::NodeGetCapabilitiesRequest| async {
                use NodeCapability::{GetVolumeStats, VolumeCondition, VolumeMountGroup};
                Ok([GetVolumeStats, VolumeCondition, VolumeMountGroup].into_iter().collect())
            })
            .on(|service, _: wire::NodeGetInfoRequest| async move {
                let node_id = service.node_name.clone();
                Ok(wire::NodeGetInfoResponse { node_id, ..Default::default() })
            })
            .on(Self::create_volume)
            .on(Self::delete_volume)
            .on(Self::validate_capabilities)
            .on(Self::expand_volume)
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
        let (request, given) = PublishRequest::of(&call)?;
        let target = self.volumes.paths.locate(&request.target);
        let target = target.inspect_err(|refusal| self.refuse(&request, refusal))?;
        let withdrawn =
            Arc::clone(self.publishing.lock().entry(request.target.clone()).or_default());
        let published =
            withdrawn.run_until_cancelled(self.publish_at(&target, &request, &given)).await;
        drop(withdrawn);
        self.publishing.lock().retain(|_, token| Arc::strong_count(token) > 1);
        published.unwrap_or_else(|| Err(status_of(Error::Unmounted)))?;
        Ok(wire::NodePublishVolumeResponse {})
    }

    async fn publish_at(
        &self,
        target: &Path,
        request: &PublishRequest,
        given: &Circumstances,
    ) -> Result<(), Status> {
        let deadline = Instant::now() + CALL_TIME;
        if let Some(deletion) = given.deletion {
            // The pod gets an empty folder, by which a repeated call knows that the work is done.
            if !target.exists() {
                self.deletions.delete(&self.volumes, request, given, deletion, deadline).await?;
            }
            return linux::create_mount_point(target, true).map_err(uncertain);
        }
        let mut is_first_attempt = true;
        loop {
            let open = self.find_or_admit(target, request, given, deadline).await?;
            if !open.is_ending() {
                if open.members.lock().request(target) != Some(request) {
                    return Err(Status::already_exists("another volume is mounted at this path"));
                }
                open.refresh(target, given.credentials(&open.record.nature));
                // The kubelet repeats the call to bring the Secret, and holds its pod up meanwhile.
                if matches!(open.volume.health(), Health::Healing(_)) && is_mounted(target).await {
                    return Ok(());
                }
                match open.volume.publish(request.publication(target), deadline).await {
                    // Once only, as it may be this call's Secret that is out of date.
                    Err(Error::Unmounted)
                        if open.is_ending() && mem::take(&mut is_first_attempt) => {}
                    result => return result.map_err(status_of),
                }
            }
            // The next utility must not meet this one.
            if timeout_at(deadline, open.volume.gone()).await.is_err() {
                let health = open.volume.health();
                return Err(Status::deadline_exceeded(health.wait_reason().unwrap_or_default()));
            }
        }
    }

    async fn find_or_admit(
        &self,
        target: &Path,
        request: &PublishRequest,
        given: &Circumstances,
        deadline: Instant,
    ) -> Result<Arc<OpenVolume>, Status> {
        let find = || match self.volumes.at(&request.target, target)? {
            Entry::Open(open) => Some(Ok(open)),
            Entry::SetAside(SetAside { reason, .. }) => Some(Err(Status::aborted(reason))),
        };
        if let Some(known) = find() {
            return known;
        }
        let mounter = self.volumes.mounter(request, deadline).await;
        // A retry may have overtaken this call meanwhile.
        find().unwrap_or_else(|| {
            let admitted =
                mounter.and_then(|it| self.volumes.admit(&it, request, given, target.to_owned()));
            admitted.inspect_err(|refusal| self.refuse(request, refusal))
        })
    }

    fn refuse(&self, request: &PublishRequest, refusal: &Status) {
        let (consumer, message) = (&request.consumer, refusal.message().to_owned());
        self.volumes.backend.record(Event {
            kind: EventKind::Refused,
            consumer,
            mounter: "",
            message,
        });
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
        let named = call.target_path;
        self.publishing.lock().remove(&named).iter().for_each(|publish| publish.cancel());
        self.deletions.cancel(&named);
        let open = match self.volumes.at(&named, &target) {
            Some(Entry::Open(open)) => open,
            Some(Entry::SetAside(SetAside { folder, .. })) => {
                if record::publication_files(&folder).map_err(uncertain)?.len() > 1 {
                    remove_target(&target).map_err(uncertain)?;
                    return record::remove_publication(&folder, &named)
                        .map_err(uncertain)
                        .and(done);
                }
                self.volumes.open_for_removal(folder.id(), &named, target.clone()).await
            }
            None => {
                return blocking(move || remove_target(&target)).await.map_err(uncertain).and(done);
            }
        };
        open.unpublish(&target, Instant::now() + UNPUBLISH_TIME).await.map_err(status_of)?;
        done
    }

    pub(super) async fn statistics(
        self: Arc<Self>,
        call: wire::NodeGetVolumeStatsRequest,
    ) -> Result<wire::NodeGetVolumeStatsResponse, Status> {
        require("volume_id", &call.volume_id)?;
        require("volume_path", &call.volume_path)?;
        let unknown = || Status::not_found("no such volume is mounted there");
        let target = self.volumes.paths.locate(&call.volume_path).map_err(|_| unknown())?;
        let is_it = |open: &OpenVolume| {
            open.members.lock().request(&target).is_some_and(|it| it.volume_id == call.volume_id)
        };
        let (usage, abnormal, message) = match self.volumes.at(&call.volume_path, &target) {
            Some(Entry::SetAside(SetAside { reason, .. })) => (None, true, reason),
            Some(Entry::Open(open)) if is_it(&open) => {
                // This call is the only sign that the pod's containers have started.
                open.volume.note_nested(Instant::now() + STATISTICS_TIME).await;
                let usage = usage(&open, &target, self.volumes.core.settings);
                match open.volume.health().wait_reason() {
                    Some(reason) => (None, true, reason.to_owned()),
                    None => match timeout(STATISTICS_TIME, usage).await {
                        Ok(Ok(usage)) => (Some(usage), false, "the volume is served".to_owned()),
                        Ok(Err(error)) => (None, true, format!("statfs fails: {error}")),
                        Err(_) => (None, false, "the utility is slow to answer".to_owned()),
                    },
                }
            }
            _ => return Err(unknown()),
        };
        // The kubelet takes an answer without usage for an error, and drops its condition.
        let unknown = || vec![VolumeUsage { unit: Unit::Bytes.into(), ..Default::default() }];
        Ok(wire::NodeGetVolumeStatsResponse {
            usage: usage.unwrap_or_else(unknown),
            volume_condition: Some(VolumeCondition { abnormal, message }),
        })
    }
}

async fn is_mounted(target: &Path) -> bool {
    let target = target.to_owned();
    blocking(move || mount::is_mount_point(&target)).await.unwrap_or(false)
}

async fn usage(open: &OpenVolume, target: &Path, settings: Settings) -> Result<Vec<VolumeUsage>> {
    let permit = Arc::clone(&open.statvfs_permit).acquire_owned().await?;
    let target = target.to_owned();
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
pub(super) fn status_of(error: Error) -> Status {
    match error {
        Error::Pending(reason) => Status::deadline_exceeded(reason),
        Error::Failed(cause) => Status::internal(cause),
        Error::Unmounted => Status::aborted("the volume has been unmounted meanwhile"),
        Error::Uncertain(cause) => Status::aborted(cause),
    }
}

fn uncertain(error: anyhow::Error) -> Status {
    status_of(Error::Uncertain(format!("{error:#}")))
}
