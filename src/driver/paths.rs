//! Where the kubelet keeps things, and where the driver keeps its volumes among them.

use std::path::{Path, PathBuf};

use anyhow::Result;
use sha2::{Digest, Sha256};
use tonic::Status;

use crate::linux::path;
use crate::manifest::mounter::DRIVER;
use crate::mounter::Folder;
use crate::state;

/// The kubelet's folder. The local node keeps it elsewhere than its pods believe.
pub struct KubeletPaths {
    /// As requests and hostPaths name it.
    pub named: PathBuf,
    /// Where this process finds it.
    pub real: PathBuf,
}

/// Returns the id of the volume that is only at `target`, which is as the kubelet names it.
pub fn volume_id(target: &str) -> String {
    let hash = Sha256::digest(path::clean(target).as_os_str().as_encoded_bytes());
    hex::encode(&hash[..12])
}

/// Returns an id that no volume has had.
pub fn new_id() -> String {
    volume_id(&uuid::Uuid::new_v4().to_string())
}

fn volumes_dir(kubelet_dir: &Path) -> PathBuf {
    kubelet_dir.join("plugins").join(DRIVER).join("volumes")
}

impl KubeletPaths {
    pub(super) fn folder(&self, id: &str) -> Folder {
        Folder::new(volumes_dir(&self.real).join(id))
    }

    /// Returns a volume's folder, as a hostPath names it.
    pub(super) fn named_folder(&self, id: &str) -> PathBuf {
        volumes_dir(&self.named).join(id)
    }

    pub(super) fn all_folders(&self) -> Result<Vec<Folder>> {
        Ok(state::list(&volumes_dir(&self.real))?.into_iter().map(Folder::new).collect())
    }

    /// Returns where this process finds a target that the kubelet names.
    pub(super) fn locate(&self, target: &str) -> Result<PathBuf, Status> {
        let pods = self.named.join("pods");
        match path::clean(target).strip_prefix(&pods) {
            Ok(rest) if rest.iter().count() > 1 => Ok(self.real.join("pods").join(rest)),
            _ => Err(Status::invalid_argument(format!(
                "{target} is not in {}; install the driver with the right --kubelet-dir",
                pods.display()
            ))),
        }
    }
}
