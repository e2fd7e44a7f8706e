//! A volume's `volume.json`, and the records of its publications. They are a released format.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};

use super::paths;
use super::request::PublishRequest;
use crate::linux::remove;
use crate::manifest::mounter::{Healing, Mode, ProbeTimes, WritesStoredBy};
use crate::mounter::{Folder, Hooks, Restrictions, SubDir, VolumeSpec};
use crate::state::{self, Keep, record};

/// What the user can do about a record that cannot be read, other than restore it.
pub const CURE: &str = "delete the pod that uses the volume";

/// All that is needed to go on after a restart.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    /// The first request. That of a shared volume may have been withdrawn since.
    #[serde(rename = "order")]
    pub request: PublishRequest,
    #[serde(flatten)]
    pub nature: Nature,
    #[serde(flatten)]
    pub definition: Definition,
    /// The definition that has served last, while a new one is on trial.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Definition>,
    /// The last revision that was rolled back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejected: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fs_group: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sharing: Option<Sharing>,
    /// The driver has mounted the store for itself, to delete a claim's folder.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_for_deletion: bool,
}

/// What a volume has of its Mounter for its whole life, as its mount and its relay depend on it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Nature {
    pub mode: Mode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub healing: Option<Healing>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub writes_stored_by: Option<WritesStoredBy>,
    pub user: u32,
    /// That of its token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audience: Option<String>,
}

/// What a volume has of its Mounter until an update.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Definition {
    /// A hash of the Mounter. A volume without one has a supervisor that no later pod can run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart_after_seconds: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readiness_probe: Option<ProbeTimes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pre_unmount_seconds: Option<u32>,
    /// The mounter pod. It has a name once it may exist.
    pub pod: Pod,
}

/// What consumers have in common who share a utility, beside their attributes and their fsGroup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sharing {
    pub namespace: String,
    /// Its name and its handle. Inline volumes have none, and share only with equal Secrets.
    pub persistent_volume: Option<(String, String)>,
    /// Whose token the utility has, if it has one.
    pub service_account: Option<String>,
    /// These hold for all, unlike a pod's own `readOnly`.
    pub read_only: bool,
    pub no_exec: bool,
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

    pub fn spec(&self) -> VolumeSpec {
        let (attributes, nature) = (&self.request.attributes, &self.nature);
        let shared = |it: &Sharing| Restrictions { read_only: it.read_only, no_exec: it.no_exec };
        VolumeSpec {
            mounter: attributes.mounter.clone(),
            has_mounter: true,
            mode: nature.mode,
            healing: nature.healing.unwrap_or_default(),
            writes_stored_by: nature.writes_stored_by,
            user: nature.user,
            restrictions: self.sharing.as_ref().map_or(self.request.restrictions(), shared),
            sub_dir: SubDir::of(attributes).filter(|_| !self.is_for_deletion),
            mount_point: None,
        }
    }

    /// Returns the requests whose targets may be bound. There is at least one.
    pub fn publications(&self, folder: &Folder) -> Result<Vec<PublishRequest>> {
        let read = |file: &PathBuf| record::read(file, CURE)?.context("a record has gone");
        let mut requests: Vec<_> =
            publication_files(folder)?.iter().map(read).collect::<Result<_>>()?;
        if requests.is_empty() {
            requests.push(self.request.clone());
        }
        Ok(requests)
    }
}

impl Nature {
    /// Names the Mounter's field in which `other` differs, if there is one.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let fields = [
            ("mode", self.mode != other.mode),
            ("healing", self.healing.unwrap_or_default() != other.healing.unwrap_or_default()),
            ("writesStoredBy", self.writes_stored_by != other.writes_stored_by),
            ("runAsUser", self.user != other.user),
            ("serviceAccountToken", self.audience != other.audience),
        ];
        fields.into_iter().find_map(|(field, differs)| differs.then_some(field))
    }
}

impl Definition {
    pub fn hooks(&self) -> Hooks {
        let seconds = |count: u32| Duration::from_secs(count.into());
        Hooks {
            restart_after: self.restart_after_seconds.map(seconds),
            readiness_probe: self.readiness_probe,
            pre_unmount: self.pre_unmount_seconds.map(seconds),
            has_lasting_cache: false,
        }
    }
}

/// Returns the record of a shared volume's publication. Its name tells its target, also if nothing
/// can be read.
pub fn publication_file(folder: &Folder, target: &str) -> PathBuf {
    folder.publications().join(paths::volume_id(target)).with_extension("json")
}

pub fn publication_files(folder: &Folder) -> Result<Vec<PathBuf>> {
    let mut files = state::list(&folder.publications())?;
    files.retain(|file| file.extension().is_some_and(|it| it == "json"));
    Ok(files)
}

pub fn write_publication(folder: &Folder, request: &PublishRequest) -> Result<()> {
    state::create_private_dir(&folder.publications())?;
    record::write(&publication_file(folder, &request.target), request, Keep::Crash)
}

pub fn remove_publication(folder: &Folder, target: &str) -> Result<()> {
    remove::tree(&publication_file(folder, target))
}
