//! Reading what a driver offers. Capabilities that mountlet does not know are passed over.

use super::wire::{
    ControllerCapability, ControllerGetCapabilitiesResponse, Expansion,
    GetPluginCapabilitiesResponse, NodeCapability, NodeGetCapabilitiesResponse, PluginCapability,
};

impl GetPluginCapabilitiesResponse {
    pub fn has(&self, wanted: PluginCapability) -> bool {
        let mut offered = self.capabilities.iter().flat_map(|entry| &entry.service);
        offered.any(|service| service.r#type() == wanted)
    }

    pub fn expands(&self, wanted: Expansion) -> bool {
        let mut offered = self.capabilities.iter().flat_map(|entry| &entry.volume_expansion);
        offered.any(|expansion| expansion.r#type() == wanted)
    }
}

impl ControllerGetCapabilitiesResponse {
    pub fn has(&self, wanted: ControllerCapability) -> bool {
        self.capabilities.iter().flat_map(|entry| &entry.rpc).any(|rpc| rpc.r#type() == wanted)
    }
}

impl NodeGetCapabilitiesResponse {
    pub fn has(&self, wanted: NodeCapability) -> bool {
        self.capabilities.iter().flat_map(|entry| &entry.rpc).any(|rpc| rpc.r#type() == wanted)
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn capabilities_of_a_later_specification_are_passed_over() {
        let unknown_value = [0x0a, 4, 0x0a, 2, 0x08, 99];
        let unknown_kind = [0x0a, 4, 0x12, 2, 0x08, 1];
        let mount_group = [0x0a, 4, 0x0a, 2, 0x08, 6];
        let bytes = [unknown_value, unknown_kind, mount_group].concat();
        let offered = NodeGetCapabilitiesResponse::decode(&bytes[..]).unwrap();
        assert!(offered.has(NodeCapability::VolumeMountGroup));
        assert!(!offered.has(NodeCapability::StageUnstageVolume));
    }
}
