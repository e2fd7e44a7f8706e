//! Making volumes and snapshots, and attaching volumes to a node.

use super::{Map, Topology, VolumeCapability};

service! {
    "csi.v1.Controller":
    CreateVolume(CreateVolumeRequest) -> CreateVolumeResponse;
    DeleteVolume(DeleteVolumeRequest) -> DeleteVolumeResponse;
    ControllerPublishVolume(ControllerPublishVolumeRequest) -> ControllerPublishVolumeResponse;
    ControllerUnpublishVolume(ControllerUnpublishVolumeRequest)
        -> ControllerUnpublishVolumeResponse;
    ValidateVolumeCapabilities(ValidateVolumeCapabilitiesRequest)
        -> ValidateVolumeCapabilitiesResponse;
    ControllerExpandVolume(ControllerExpandVolumeRequest) -> ControllerExpandVolumeResponse;
    CreateSnapshot(CreateSnapshotRequest) -> CreateSnapshotResponse;
    DeleteSnapshot(DeleteSnapshotRequest) -> DeleteSnapshotResponse;
    ListSnapshots(ListSnapshotsRequest) -> ListSnapshotsResponse;
    ControllerGetCapabilities(ControllerGetCapabilitiesRequest)
        -> ControllerGetCapabilitiesResponse;
}

messages! {
    CreateVolumeRequest {
        #[prost(string, tag = 1)] name: String,
        #[prost(message, optional, tag = 2)] capacity_range: Option<CapacityRange>,
        #[prost(message, repeated, tag = 3)] volume_capabilities: Vec<VolumeCapability>,
        #[prost(btree_map = "string, string", tag = 4)] parameters: Map,
        #[prost(btree_map = "string, string", tag = 5)] secrets: Map,
        #[prost(message, optional, tag = 6)] volume_content_source: Option<VolumeContentSource>,
        #[prost(message, optional, tag = 7)]
        accessibility_requirements: Option<TopologyRequirement>,
    }

    CreateVolumeResponse {
        #[prost(message, optional, tag = 1)] volume: Option<Volume>,
    }

    CapacityRange {
        #[prost(int64, tag = 1)] required_bytes: i64,
        #[prost(int64, tag = 2)] limit_bytes: i64,
    }

    /// What a new volume is filled from. It has either `snapshot` or `volume`.
    VolumeContentSource {
        #[prost(message, optional, tag = 1)] snapshot: Option<SnapshotSource>,
        #[prost(message, optional, tag = 2)] volume: Option<VolumeSource>,
    }

    SnapshotSource {
        #[prost(string, tag = 1)] snapshot_id: String,
    }

    VolumeSource {
        #[prost(string, tag = 1)] volume_id: String,
    }

    TopologyRequirement {
        #[prost(message, repeated, tag = 1)] requisite: Vec<Topology>,
        #[prost(message, repeated, tag = 2)] preferred: Vec<Topology>,
    }

    Volume {
        #[prost(int64, tag = 1)] capacity_bytes: i64,
        #[prost(string, tag = 2)] volume_id: String,
        #[prost(btree_map = "string, string", tag = 3)] volume_context: Map,
        #[prost(message, optional, tag = 4)] content_source: Option<VolumeContentSource>,
        #[prost(message, repeated, tag = 5)] accessible_topology: Vec<Topology>,
    }

    DeleteVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(btree_map = "string, string", tag = 2)] secrets: Map,
    }

    DeleteVolumeResponse {}

    ControllerPublishVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(string, tag = 2)] node_id: String,
        #[prost(message, optional, tag = 3)] volume_capability: Option<VolumeCapability>,
        #[prost(bool, tag = 4)] readonly: bool,
        #[prost(btree_map = "string, string", tag = 5)] secrets: Map,
        #[prost(btree_map = "string, string", tag = 6)] volume_context: Map,
    }

    ControllerPublishVolumeResponse {
        #[prost(btree_map = "string, string", tag = 1)] publish_context: Map,
    }

    ControllerUnpublishVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(string, tag = 2)] node_id: String,
        #[prost(btree_map = "string, string", tag = 3)] secrets: Map,
    }

    ControllerUnpublishVolumeResponse {}

    ValidateVolumeCapabilitiesRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(message, repeated, tag = 3)] volume_capabilities: Vec<VolumeCapability>,
    }

    ValidateVolumeCapabilitiesResponse {
        #[prost(message, optional, tag = 1)] confirmed: Option<Confirmed>,
        #[prost(string, tag = 2)] message: String,
    }

    Confirmed {
        #[prost(message, repeated, tag = 2)] volume_capabilities: Vec<VolumeCapability>,
    }

    ControllerExpandVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(message, optional, tag = 2)] capacity_range: Option<CapacityRange>,
        #[prost(btree_map = "string, string", tag = 3)] secrets: Map,
        #[prost(message, optional, tag = 4)] volume_capability: Option<VolumeCapability>,
    }

    ControllerExpandVolumeResponse {
        #[prost(int64, tag = 1)] capacity_bytes: i64,
        #[prost(bool, tag = 2)] node_expansion_required: bool,
    }

    CreateSnapshotRequest {
        #[prost(string, tag = 1)] source_volume_id: String,
        #[prost(string, tag = 2)] name: String,
        #[prost(btree_map = "string, string", tag = 3)] secrets: Map,
        #[prost(btree_map = "string, string", tag = 4)] parameters: Map,
    }

    CreateSnapshotResponse {
        #[prost(message, optional, tag = 1)] snapshot: Option<Snapshot>,
    }

    Snapshot {
        #[prost(int64, tag = 1)] size_bytes: i64,
        #[prost(string, tag = 2)] snapshot_id: String,
        #[prost(string, tag = 3)] source_volume_id: String,
        #[prost(message, optional, tag = 4)] creation_time: Option<Timestamp>,
        #[prost(bool, tag = 5)] ready_to_use: bool,
    }

    Timestamp {
        #[prost(int64, tag = 1)] seconds: i64,
        #[prost(int32, tag = 2)] nanos: i32,
    }

    DeleteSnapshotRequest {
        #[prost(string, tag = 1)] snapshot_id: String,
        #[prost(btree_map = "string, string", tag = 2)] secrets: Map,
    }

    DeleteSnapshotResponse {}

    ListSnapshotsRequest {
        #[prost(string, tag = 4)] snapshot_id: String,
        #[prost(btree_map = "string, string", tag = 5)] secrets: Map,
    }

    ListSnapshotsResponse {
        #[prost(message, repeated, tag = 1)] entries: Vec<SnapshotEntry>,
    }

    SnapshotEntry {
        #[prost(message, optional, tag = 1)] snapshot: Option<Snapshot>,
    }

    ControllerGetCapabilitiesRequest {}

    ControllerGetCapabilitiesResponse {
        #[prost(message, repeated, tag = 1)] capabilities: Vec<ControllerCapabilityEntry>,
    }

    ControllerCapabilityEntry {
        #[prost(message, optional, tag = 1)] rpc: Option<ControllerRpc>,
    }

    ControllerRpc {
        #[prost(enumeration = "ControllerCapability", tag = 1)] r#type: i32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum ControllerCapability {
    Unknown = 0,
    CreateDeleteVolume = 1,
    PublishUnpublishVolume = 2,
    CreateDeleteSnapshot = 5,
    ListSnapshots = 6,
    CloneVolume = 7,
    PublishReadonly = 8,
    ExpandVolume = 9,
    SingleNodeMultiWriter = 13,
}

impl FromIterator<ControllerCapability> for ControllerGetCapabilitiesResponse {
    fn from_iter<I: IntoIterator<Item = ControllerCapability>>(offered: I) -> Self {
        let wrap = |kind: ControllerCapability| ControllerCapabilityEntry {
            rpc: Some(ControllerRpc { r#type: kind.into() }),
        };
        Self { capabilities: offered.into_iter().map(wrap).collect() }
    }
}
