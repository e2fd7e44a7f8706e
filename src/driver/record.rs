//! A volume's `volume.json`. It is a released format.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};

use super::request::PublishRequest;
use crate::manifest::mounter::{Healing, Mode, ProbeTimes, WritesStoredBy};
use crate::mounter::{Folder, VolumeSpec};
use crate::state::{self, Keep, record};

/// What the user can do about a record that cannot be read, other than restore it.
pub const CURE: &str = "delete the pod that uses the volume";

/// All that is needed to go on after a restart. A Mounter's later changes do not reach it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    #[serde(rename = "order")]
    pub request: PublishRequest,
    pub mode: Mode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub healing: Option<Healing>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub writes_stored_by: Option<WritesStoredBy>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart_after_seconds: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readiness_probe: Option<ProbeTimes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pre_unmount_seconds: Option<u32>,
    pub user: u32,
    /// The mounter pod. It has a name once it may exist.
    pub pod: Pod,
}

impl Record {
    pub fn read(folder: &Folder) -> Result<Option<Self>> {
        record::read(&folder.record(), CURE)
    }

    /// Writes it without an fsync. No mount outlives a loss of power, so the record need not.
    pub fn write(&self, folder: &Folder) -> Result<()> {
        state::create_private_dir(folder.path())?;
        record::write(&folder.record(), self, Keep::Crash)
    }

    /// Returns the volume's spec. It has one publication, and so takes that one's restrictions.
    pub fn spec(&self) -> VolumeSpec {
        let seconds = |count: u32| Duration::from_secs(count.into());
        VolumeSpec {
            mounter: self.request.mounter.clone(),
            mode: self.mode,
            healing: self.healing.unwrap_or_default(),
            writes_stored_by: self.writes_stored_by,
            restart_after: self.restart_after_seconds.map(seconds),
            readiness_probe: self.readiness_probe,
            pre_unmount: self.pre_unmount_seconds.map(seconds),
            user: self.user,
            restrictions: self.request.restrictions(),
        }
    }
}
