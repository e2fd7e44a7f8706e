//! What the controller and node services share.

use super::Map;

messages! {
    /// How a volume is to be used. It has either `block` or `mount`.
    VolumeCapability {
        #[prost(message, optional, tag = 1)] block: Option<BlockVolume>,
        #[prost(message, optional, tag = 2)] mount: Option<MountVolume>,
        #[prost(message, optional, tag = 3)] access_mode: Option<AccessMode>,
    }

    BlockVolume {}

    MountVolume {
        #[prost(string, tag = 1)] fs_type: String,
        #[prost(string, repeated, tag = 2)] mount_flags: Vec<String>,
        #[prost(string, tag = 3)] volume_mount_group: String,
    }

    AccessMode {
        #[prost(enumeration = "Mode", tag = 1)] mode: i32,
    }

    Topology {
        #[prost(btree_map = "string, string", tag = 1)] segments: Map,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Mode {
    Unknown = 0,
    SingleNodeWriter = 1,
    SingleNodeReaderOnly = 2,
    MultiNodeReaderOnly = 3,
    MultiNodeSingleWriter = 4,
    MultiNodeMultiWriter = 5,
    SingleNodeSingleWriter = 6,
    SingleNodeMultiWriter = 7,
}
