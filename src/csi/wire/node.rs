//! Mounting volumes on a node.

use super::{CapacityRange, Map, Topology, VolumeCapability};

service! {
    "csi.v1.Node":
    NodeStageVolume(NodeStageVolumeRequest) -> NodeStageVolumeResponse;
    NodeUnstageVolume(NodeUnstageVolumeRequest) -> NodeUnstageVolumeResponse;
    NodePublishVolume(NodePublishVolumeRequest) -> NodePublishVolumeResponse;
    NodeUnpublishVolume(NodeUnpublishVolumeRequest) -> NodeUnpublishVolumeResponse;
    NodeGetVolumeStats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse;
    NodeExpandVolume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse;
    NodeGetCapabilities(NodeGetCapabilitiesRequest) -> NodeGetCapabilitiesResponse;
    NodeGetInfo(NodeGetInfoRequest) -> NodeGetInfoResponse;
}

messages! {
    NodeStageVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(btree_map = "string, string", tag = 2)] publish_context: Map,
        #[prost(string, tag = 3)] staging_target_path: String,
        #[prost(message, optional, tag = 4)] volume_capability: Option<VolumeCapability>,
        #[prost(btree_map = "string, string", tag = 5)] secrets: Map,
        #[prost(btree_map = "string, string", tag = 6)] volume_context: Map,
    }

    NodeStageVolumeResponse {}

    NodeUnstageVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(string, tag = 2)] staging_target_path: String,
    }

    NodeUnstageVolumeResponse {}

    NodePublishVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(btree_map = "string, string", tag = 2)] publish_context: Map,
        #[prost(string, tag = 3)] staging_target_path: String,
        #[prost(string, tag = 4)] target_path: String,
        #[prost(message, optional, tag = 5)] volume_capability: Option<VolumeCapability>,
        #[prost(bool, tag = 6)] readonly: bool,
        #[prost(btree_map = "string, string", tag = 7)] secrets: Map,
        #[prost(btree_map = "string, string", tag = 8)] volume_context: Map,
    }

    NodePublishVolumeResponse {}

    NodeUnpublishVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(string, tag = 2)] target_path: String,
    }

    NodeUnpublishVolumeResponse {}

    NodeGetVolumeStatsRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(string, tag = 2)] volume_path: String,
        #[prost(string, tag = 3)] staging_target_path: String,
    }

    NodeGetVolumeStatsResponse {
        #[prost(message, repeated, tag = 1)] usage: Vec<VolumeUsage>,
        #[prost(message, optional, tag = 2)] volume_condition: Option<VolumeCondition>,
    }

    VolumeUsage {
        #[prost(int64, tag = 1)] available: i64,
        #[prost(int64, tag = 2)] total: i64,
        #[prost(int64, tag = 3)] used: i64,
        #[prost(enumeration = "Unit", tag = 4)] unit: i32,
    }

    VolumeCondition {
        #[prost(bool, tag = 1)] abnormal: bool,
        #[prost(string, tag = 2)] message: String,
    }

    NodeExpandVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(string, tag = 2)] volume_path: String,
        #[prost(message, optional, tag = 3)] capacity_range: Option<CapacityRange>,
        #[prost(string, tag = 4)] staging_target_path: String,
        #[prost(message, optional, tag = 5)] volume_capability: Option<VolumeCapability>,
        #[prost(btree_map = "string, string", tag = 6)] secrets: Map,
    }

    NodeExpandVolumeResponse {
        #[prost(int64, tag = 1)] capacity_bytes: i64,
    }

    NodeGetCapabilitiesRequest {}

    NodeGetCapabilitiesResponse {
        #[prost(message, repeated, tag = 1)] capabilities: Vec<NodeCapabilityEntry>,
    }

    NodeCapabilityEntry {
        #[prost(message, optional, tag = 1)] rpc: Option<NodeRpc>,
    }

    NodeRpc {
        #[prost(enumeration = "NodeCapability", tag = 1)] r#type: i32,
    }

    NodeGetInfoRequest {}

    NodeGetInfoResponse {
        #[prost(string, tag = 1)] node_id: String,
        #[prost(int64, tag = 2)] max_volumes_per_node: i64,
        #[prost(message, optional, tag = 3)] accessible_topology: Option<Topology>,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Unit {
    Unknown = 0,
    Bytes = 1,
    Inodes = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum NodeCapability {
    Unknown = 0,
    StageUnstageVolume = 1,
    GetVolumeStats = 2,
    ExpandVolume = 3,
    VolumeCondition = 4,
    SingleNodeMultiWriter = 5,
    VolumeMountGroup = 6,
}

impl FromIterator<NodeCapability> for NodeGetCapabilitiesResponse {
    fn from_iter<I: IntoIterator<Item = NodeCapability>>(offered: I) -> Self {
        let wrap = |kind: NodeCapability| NodeCapabilityEntry {
            rpc: Some(NodeRpc { r#type: kind.into() }),
        };
        Self { capabilities: offered.into_iter().map(wrap).collect() }
    }
}
