//! The identity service.

use anyhow::Result;

use crate::{Driver, Growth, Work, offered};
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
        let services: Self::Response = offered([
            (driver.controller, PluginCapability::ControllerService),
            (driver.topology().is_some(), PluginCapability::VolumeAccessibilityConstraints),
        ]);
        Ok(match driver.expand {
            None => services,
            Some(Growth::Offline) => services.with_expansion(Expansion::Offline),
            Some(_) => services.with_expansion(Expansion::Online),
        })
    }
}

impl Work for ProbeRequest {
    fn work(self, _: &Driver) -> Result<Self::Response> {
        Ok(ProbeResponse { ready: Some(true) })
    }
}
