//! Who a driver is.

use super::Map;

service! {
    "csi.v1.Identity":
    GetPluginInfo(GetPluginInfoRequest) -> GetPluginInfoResponse;
    GetPluginCapabilities(GetPluginCapabilitiesRequest) -> GetPluginCapabilitiesResponse;
    Probe(ProbeRequest) -> ProbeResponse;
}

messages! {
    GetPluginInfoRequest {}

    GetPluginInfoResponse {
        #[prost(string, tag = 1)] name: String,
        #[prost(string, tag = 2)] vendor_version: String,
        #[prost(btree_map = "string, string", tag = 3)] manifest: Map,
    }

    GetPluginCapabilitiesRequest {}

    GetPluginCapabilitiesResponse {
        #[prost(message, repeated, tag = 1)] capabilities: Vec<PluginCapabilityEntry>,
    }

    /// One capability of a plugin. It has one of the two fields.
    PluginCapabilityEntry {
        #[prost(message, optional, tag = 1)] service: Option<PluginService>,
        #[prost(message, optional, tag = 2)] volume_expansion: Option<VolumeExpansion>,
    }

    VolumeExpansion {
        #[prost(enumeration = "Expansion", tag = 1)] r#type: i32,
    }

    PluginService {
        #[prost(enumeration = "PluginCapability", tag = 1)] r#type: i32,
    }

    ProbeRequest {}

    /// Whether the driver is ready. One that does not say is ready.
    ProbeResponse {
        #[prost(message, optional, tag = 1)] ready: Option<bool>,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum PluginCapability {
    Unknown = 0,
    ControllerService = 1,
    VolumeAccessibilityConstraints = 2,
}

/// Whether a volume can be expanded while it is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Expansion {
    Unknown = 0,
    Online = 1,
    Offline = 2,
}

impl FromIterator<PluginCapability> for GetPluginCapabilitiesResponse {
    fn from_iter<I: IntoIterator<Item = PluginCapability>>(offered: I) -> Self {
        let wrap = |kind: PluginCapability| PluginCapabilityEntry {
            service: Some(PluginService { r#type: kind.into() }),
            volume_expansion: None,
        };
        Self { capabilities: offered.into_iter().map(wrap).collect() }
    }
}

impl GetPluginCapabilitiesResponse {
    pub fn with_expansion(mut self, expansion: Expansion) -> Self {
        let volume_expansion = Some(VolumeExpansion { r#type: expansion.into() });
        self.capabilities.push(PluginCapabilityEntry { service: None, volume_expansion });
        self
    }
}
