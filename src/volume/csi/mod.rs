//! CSI volumes: what the kubelet and the controller sidecars would send to a driver.
//!
//! Each call that leaves something to undo is written down first. A record is removed only by the
//! call that undoes it, or by an error which promises that nothing was done.

mod drivers;
mod expand;
mod provision;
mod publish;
pub mod snapshot;
mod stage;

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Secret, SecretReference};
use k8s_openapi::api::storage::v1::{CSIDriver, CSIDriverSpec};
use sha2::{Digest, Sha256};

pub use drivers::{Controller, Drivers, RegisteredPlugin, Role, Sidecar};
pub use expand::{Resizer, expand_on_node};
pub use provision::{Provisioning, delete, deletion_secret, home};
pub use publish::{
    Attempt, ask_for_statistics, driver_at, publish_inline, publish_persistent, unpublish_all,
};
pub use snapshot::Snapshotter;

use crate::csi::CallError;
use crate::csi::wire::{self, Map, Mode, VolumeCapability};
use crate::manifest::mounter::DRIVER;
use crate::pending::Awaited;
use crate::store::Store;

/// The kubelet's limit for a call to a node plugin.
const NODE_TIMEOUT: Duration = Duration::from_secs(120);

fn sha256(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

/// The CSIDriver object's settings, if there is one.
pub fn settings(store: &Store, driver: &str) -> Option<CSIDriverSpec> {
    store.get::<CSIDriver>("", driver).map(|object| object.spec.clone())
}

/// Converts a failed call into an error that says what it waits for. Kubernetes repeats a call
/// after any error.
fn failed(driver: &str, error: &CallError) -> anyhow::Error {
    let awaited = match error.code() {
        tonic::Code::InvalidArgument if driver != DRIVER => Awaited::Correction,
        _ if driver != DRIVER || error.is_uncertain() => Awaited::Retry,
        // mountlet's own driver says so when a utility has failed. Its other errors are refusals.
        tonic::Code::Internal => Awaited::Server,
        _ => Awaited::Object,
    };
    awaited.because(format!("driver {driver}: {error}"))
}

/// Marks the error of a call after which the driver may hold a volume or a snapshot.
#[derive(Debug)]
struct MayHaveHappened;

impl std::fmt::Display for MayHaveHappened {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("it may still be in the making")
    }
}

pub fn may_have_happened(error: &anyhow::Error) -> bool {
    error.downcast_ref::<MayHaveHappened>().is_some()
}

fn secrets(store: &Store, reference: Option<&SecretReference>) -> Result<Map> {
    let Some(SecretReference { name: Some(name), namespace }) = reference else {
        return Ok(Map::new());
    };
    let secret = store.require::<Secret>(namespace.as_deref().unwrap_or("default"), name)?;
    let as_text = |(key, value): (&String, &k8s_openapi::ByteString)| {
        let text = String::from_utf8(value.0.clone()).ok();
        let text = text
            .with_context(|| format!("key {key} of secret/{name} is not UTF-8, as CSI requires"));
        Ok((key.clone(), text?))
    };
    secret.data.iter().flatten().map(as_text).collect()
}

/// How a volume is to be used.
#[derive(Clone, Debug, Default)]
struct Access {
    block: bool,
    fs_type: String,
    mount_flags: Vec<String>,
}

impl Access {
    /// Returns the CSI capability for this use. `multi_writer` says whether the driver tells one
    /// writing pod from one writing node.
    fn capability(
        &self,
        access_mode: &str,
        multi_writer: bool,
        group: Option<u32>,
    ) -> VolumeCapability {
        let mode = match access_mode {
            "ReadOnlyMany" => Mode::MultiNodeReaderOnly,
            "ReadWriteMany" => Mode::MultiNodeMultiWriter,
            "ReadWriteOncePod" if multi_writer => Mode::SingleNodeSingleWriter,
            _ if multi_writer => Mode::SingleNodeMultiWriter,
            _ => Mode::SingleNodeWriter,
        };
        let mount = wire::MountVolume {
            fs_type: self.fs_type.clone(),
            mount_flags: self.mount_flags.clone(),
            volume_mount_group: group.map(|gid| gid.to_string()).unwrap_or_default(),
        };
        VolumeCapability {
            block: self.block.then_some(wire::BlockVolume {}),
            mount: (!self.block).then_some(mount),
            access_mode: Some(wire::AccessMode { mode: mode.into() }),
        }
    }
}
