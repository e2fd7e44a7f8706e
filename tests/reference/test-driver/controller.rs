//! The controller service. A volume's id is its name, and its context is its parameters.

use anyhow::{Result, ensure};
use tonic::Status;

use crate::volume::Volume;
use crate::{Driver, Growth, Work, offered};
use mountlet::internal::csi::wire::{self, *};

/// The key of `publish_context` that names the node.
pub const ATTACHED_TO: &str = "attachedTo";

impl Work for ControllerGetCapabilitiesRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        Ok(offered([
            (true, ControllerCapability::CreateDeleteVolume),
            (driver.attach, ControllerCapability::PublishUnpublishVolume),
            (driver.snapshots, ControllerCapability::CreateDeleteSnapshot),
            (driver.snapshots, ControllerCapability::ListSnapshots),
            (driver.snapshots, ControllerCapability::CloneVolume),
            (driver.expands_beside(Growth::Node), ControllerCapability::ExpandVolume),
            (driver.multi_writer, ControllerCapability::SingleNodeMultiWriter),
        ]))
    }
}

impl Work for CreateVolumeRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        ensure!(!self.volume_capabilities.is_empty(), Status::invalid_argument("no capability"));
        let capacity = self.capacity_range.unwrap_or_default().required_bytes;
        let mut volume = Volume::open(driver, &self.name)?;
        ensure!(
            !volume.exists() || volume.capacity == capacity,
            Status::already_exists("the volume exists with another size")
        );
        if let Some(source) = self.volume_content_source.as_ref().filter(|_| !volume.exists()) {
            crate::snapshot::fill(driver, &mut volume, source)?;
        }
        volume.capacity = capacity;
        volume.save()?;
        let volume = wire::Volume {
            capacity_bytes: capacity,
            volume_id: self.name,
            volume_context: self.parameters,
            content_source: self.volume_content_source,
            accessible_topology: driver.topology().into_iter().collect(),
        };
        Ok(CreateVolumeResponse { volume: Some(volume) })
    }
}

impl Work for DeleteVolumeRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        let volume = Volume::open(driver, &self.volume_id)?;
        ensure!(
            !volume.attached && !volume.staged && volume.targets.is_empty(),
            Status::failed_precondition("the volume is still attached, staged or published")
        );
        volume.delete(driver)?;
        Ok(DeleteVolumeResponse {})
    }
}

impl Work for ControllerExpandVolumeRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        ensure!(driver.expands_beside(Growth::Node), Status::unimplemented("it was not offered"));
        let mut volume = Volume::open(driver, &self.volume_id)?;
        ensure!(volume.exists(), Status::not_found("no such volume"));
        ensure!(
            driver.expand != Some(Growth::Offline) || volume.targets.is_empty(),
            Status::failed_precondition("the volume is published")
        );
        let required = self.capacity_range.unwrap_or_default().required_bytes;
        volume.capacity = volume.capacity.max(required);
        volume.save()?;
        Ok(ControllerExpandVolumeResponse {
            capacity_bytes: volume.capacity,
            node_expansion_required: driver.expands_beside(Growth::Controller),
        })
    }
}

impl Work for ControllerPublishVolumeRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        ensure!(driver.attach, Status::unimplemented("attaching was not offered"));
        let mut volume = Volume::open(driver, &self.volume_id)?;
        ensure!(self.volume_capability.is_some(), Status::invalid_argument("no capability"));
        ensure!(self.node_id == driver.node_id, Status::not_found("no such node"));
        volume.attached = true;
        volume.save()?;
        let publish_context = [(ATTACHED_TO.to_owned(), self.node_id)].into();
        Ok(ControllerPublishVolumeResponse { publish_context })
    }
}

impl Work for ControllerUnpublishVolumeRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        ensure!(driver.attach, Status::unimplemented("attaching was not offered"));
        let mut volume = Volume::open(driver, &self.volume_id)?;
        ensure!(
            !volume.staged && volume.targets.is_empty(),
            Status::failed_precondition("the volume is still staged or published")
        );
        if std::mem::take(&mut volume.attached) {
            volume.save()?;
        }
        Ok(ControllerUnpublishVolumeResponse {})
    }
}
