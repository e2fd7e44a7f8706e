//! The identity service.

use anyhow::Result;

use crate::{Driver, Work, offered};
use mountlet::internal::csi::wire::*;

impl Work for GetPluginInfoRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        Ok(GetPluginInfoResponse {
            name: driver.name.clone(),
            vendor_version: env!("CARGO_PKG_VERSION").to_owned(),
            manifest: Map::new(),
        })
    }
}

impl Work for GetPluginCapabilitiesRequest {
    fn work(self, driver: &Driver) -> Result<Self::Response> {
        Ok(offered([
            (driver.controller, PluginCapability::ControllerService),
            (driver.topology().is_some(), PluginCapability::VolumeAccessibilityConstraints),
        ]))
    }
}

impl Work for ProbeRequest {
    fn work(self, _: &Driver) -> Result<Self::Response> {
        Ok(ProbeResponse { ready: Some(true) })
    }
}
