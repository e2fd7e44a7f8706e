//! A mount that `mountlet mount` keeps, as `mounts` and `doctor` show it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::text::count;
use crate::linux::DeviceId;

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct KeptMount {
    #[serde(skip)]
    pub path: PathBuf,
    /// Holds mountlet's own mounts of it.
    #[serde(skip)]
    pub state_dir: PathBuf,
    /// Is `None` while nothing is mounted.
    #[serde(skip)]
    pub device: Option<DeviceId>,
    pub utility: String,
    /// That of the command, if it runs.
    pub pid: Option<i32>,
    pub state: MountState,
    /// What it waits for, or what is wrong with it.
    pub reason: Option<String>,
    pub healings: u64,
    pub last_healing: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum MountState {
    #[default]
    Starting,
    Serving,
    /// Its utility does not answer, or keeps ending.
    Impaired,
    Healing,
    Stopping,
    /// Its command has been killed, so nothing would heal it.
    Unattended,
}

impl MountState {
    /// Returns a summary such as `serving, 2 healings`.
    pub fn with_healings(self, healings: u64) -> String {
        format!("{}, {}", format!("{self:?}").to_lowercase(), count(healings as usize, "healing"))
    }
}
