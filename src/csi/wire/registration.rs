//! How a plugin makes itself known. The plugin serves, and the kubelet calls.

/// The [`PluginInfo::type`] of a CSI driver.
pub const CSI_PLUGIN: &str = "CSIPlugin";

service! {
    "pluginregistration.Registration":
    GetInfo(InfoRequest) -> PluginInfo;
    NotifyRegistrationStatus(RegistrationStatus) -> RegistrationStatusResponse;
}

messages! {
    InfoRequest {}

    /// A plugin's description of itself. `endpoint` is the driver's socket as the kubelet sees it.
    /// If it is empty, the registration socket serves CSI too.
    PluginInfo {
        #[prost(string, tag = 1)] r#type: String,
        #[prost(string, tag = 2)] name: String,
        #[prost(string, tag = 3)] endpoint: String,
        #[prost(string, repeated, tag = 4)] supported_versions: Vec<String>,
    }

    RegistrationStatus {
        #[prost(bool, tag = 1)] plugin_registered: bool,
        #[prost(string, tag = 2)] error: String,
    }

    RegistrationStatusResponse {}
}
