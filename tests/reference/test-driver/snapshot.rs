//! Snapshots and copies. A snapshot's id is its name, and it is kept as a volume is.

use std::process::Command;

use anyhow::{Result, ensure};
use tonic::Status;

use crate::volume::Volume;
use crate::{Driver, Work};
use mountlet::internal::csi::wire::*;

/// While this file is in the data folder, no snapshot is ready.
const UPLOADING: &str = "uploading";

impl Work for CreateSnapshotRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        ensure!(driver.snapshots, Status::unimplemented("snapshots were not offered"));
        let mut snapshot = Volume::snapshot(driver, &self.name)?;
        if !snapshot.exists() {
            copy(&Volume::open(driver, &self.source_volume_id)?, &mut snapshot)?;
        }
        Ok(CreateSnapshotResponse { snapshot: Some(describe(driver, self.name, &snapshot)) })
    }
}

impl Work for ListSnapshotsRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        let found = Some(Volume::snapshot(driver, &self.snapshot_id)?).filter(Volume::exists);
        let entry = |it| SnapshotEntry { snapshot: Some(describe(driver, self.snapshot_id, &it)) };
        Ok(ListSnapshotsResponse { entries: found.map(entry).into_iter().collect() })
    }
}

impl Work for DeleteSnapshotRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        Volume::snapshot(driver, &self.snapshot_id)?.delete(driver)?;
        Ok(DeleteSnapshotResponse {})
    }
}

pub fn fill(driver: &Driver, volume: &mut Volume, source: &VolumeContentSource) -> Result<()> {
    let original = match (&source.snapshot, &source.volume) {
        (Some(it), _) => Volume::snapshot(driver, &it.snapshot_id)?,
        (None, it) => Volume::open(driver, &it.clone().unwrap_or_default().volume_id)?,
    };
    copy(&original, volume)
}

fn copy(from: &Volume, to: &mut Volume) -> Result<()> {
    ensure!(from.exists(), Status::not_found("the source does not exist"));
    let mut command = Command::new("cp");
    command.arg("-a").arg(from.files()?.join(".")).arg(to.files()?);
    ensure!(command.status()?.success(), "cannot copy the files");
    to.capacity = from.capacity;
    to.save()
}

fn describe(driver: &Driver, id: String, snapshot: &Volume) -> Snapshot {
    Snapshot {
        size_bytes: snapshot.capacity,
        snapshot_id: id,
        creation_time: Some(Timestamp { seconds: 1_700_000_000, nanos: 0 }),
        ready_to_use: !driver.data.join(UPLOADING).exists(),
        ..Default::default()
    }
}
