//! The CSI Controller service, which the local node calls. On Kubernetes, `cluster` takes the same
//! decisions from the API's objects.
//!
//! Only a deletion reaches the store. A volume's id holds all there is to know of it, and its folder
//! is made at its first mount.

use std::sync::Arc;

use tokio::time::Instant;
use tonic::Status;

use super::Consumer;
use super::definition::status_of;
use super::request::{Circumstances, PublishRequest, invalid, mount_options, require};
use super::service::{CALL_TIME, MounterService};
use crate::csi::wire;
use crate::manifest::CSI_PREFIX;
use crate::manifest::mounter::attributes::{Attributes, Names};

impl MounterService {
    pub(super) async fn create_volume(
        self: Arc<Self>,
        call: wire::CreateVolumeRequest,
    ) -> Result<wire::CreateVolumeResponse, Status> {
        require("name", &call.name)?;
        check_capabilities(&call.volume_capabilities)?;
        if call.volume_content_source.is_some() {
            return Err(invalid(
                "a Mounter makes empty folders, not copies; remove the dataSource",
            ));
        }
        let given = |key| call.parameters.get(&format!("{CSI_PREFIX}{key}")).map(String::as_str);
        let (claim, namespace) = (given("pvc/name"), given("pvc/namespace"));
        let attributes =
            Attributes::of_class(&call.parameters, &Names { volume: &call.name, claim, namespace });
        let request =
            PublishRequest { attributes: attributes.map_err(invalid)?, ..Default::default() };
        let mounter = self.volumes.mounter(&request, Instant::now() + CALL_TIME).await?;
        // Each publish is checked again, with its pod's namespace.
        namespace.map_or(Ok(()), |it| mounter.admit_namespace(it)).map_err(status_of)?;
        mounter.admit_parameters(&request.attributes.parameters).map_err(status_of)?;

        let (volume_id, range) = (request.attributes.id(), call.capacity_range.unwrap_or_default());
        let mut sizes = self.sizes.lock();
        let capacity_bytes = *sizes.entry(volume_id.clone()).or_insert(range.required_bytes);
        if capacity_bytes < range.required_bytes || (1..capacity_bytes).contains(&range.limit_bytes)
        {
            return Err(Status::already_exists("a volume of this name has another size"));
        }
        let volume_context = request.attributes.to_map();
        let volume =
            wire::Volume { capacity_bytes, volume_id, volume_context, ..Default::default() };
        Ok(wire::CreateVolumeResponse { volume: Some(volume) })
    }

    pub(super) async fn delete_volume(
        self: Arc<Self>,
        call: wire::DeleteVolumeRequest,
    ) -> Result<wire::DeleteVolumeResponse, Status> {
        require("volume_id", &call.volume_id)?;
        if let Some(attributes) = Attributes::of_id(&call.volume_id) {
            let deletion = self.volumes.backend.deletion_of(&attributes);
            let consumer = Consumer {
                name: attributes.holder.clone().unwrap_or_default(),
                ..Default::default()
            };
            let request = PublishRequest { attributes, consumer, ..Default::default() };
            let given = Circumstances::with_secrets(call.secrets)?;
            let deadline = Instant::now() + CALL_TIME;
            self.deletions.delete(&self.volumes, &request, &given, deletion, deadline).await?;
        }
        self.sizes.lock().remove(&call.volume_id);
        Ok(wire::DeleteVolumeResponse {})
    }

    pub(super) async fn validate_capabilities(
        self: Arc<Self>,
        call: wire::ValidateVolumeCapabilitiesRequest,
    ) -> Result<wire::ValidateVolumeCapabilitiesResponse, Status> {
        let wire::ValidateVolumeCapabilitiesRequest { volume_id, volume_capabilities, .. } = call;
        if volume_capabilities.is_empty() {
            return Err(invalid("volume_capabilities is missing"));
        }
        require_provisioned(&volume_id)?;
        Ok(match check_capabilities(&volume_capabilities) {
            Ok(()) => wire::ValidateVolumeCapabilitiesResponse {
                confirmed: Some(wire::Confirmed { volume_capabilities }),
                ..Default::default()
            },
            Err(refusal) => wire::ValidateVolumeCapabilitiesResponse {
                message: refusal.message().to_owned(),
                ..Default::default()
            },
        })
    }

    /// Sizes are not enforced, so any is granted.
    pub(super) async fn expand_volume(
        self: Arc<Self>,
        call: wire::ControllerExpandVolumeRequest,
    ) -> Result<wire::ControllerExpandVolumeResponse, Status> {
        let range = call.capacity_range.ok_or_else(|| invalid("capacity_range is missing"))?;
        require_provisioned(&call.volume_id)?;
        let mut sizes = self.sizes.lock();
        let size = sizes.entry(call.volume_id).or_default();
        *size = range.required_bytes.max(*size);
        Ok(wire::ControllerExpandVolumeResponse {
            capacity_bytes: *size,
            node_expansion_required: false,
        })
    }
}

fn require_provisioned(id: &str) -> Result<(), Status> {
    require("volume_id", id)?;
    let unknown = || Status::not_found("no StorageClass has made such a volume");
    Attributes::of_id(id).map(drop).ok_or_else(unknown)
}

fn check_capabilities(capabilities: &[wire::VolumeCapability]) -> Result<(), Status> {
    if capabilities.is_empty() {
        return Err(invalid("volume_capabilities is missing"));
    }
    capabilities.iter().try_for_each(|capability| mount_options(capability).map(drop))
}
