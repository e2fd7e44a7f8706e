//! Where the starts of a pod's containers are kept, and how they are named.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use super::folder::Folder;
use crate::container::{Container, ParentCgroup, Runtime};
use crate::state;
use crate::volume::escape::Ledger;

const ID_PREFIX: &str = "mountlet-";
const UID_LENGTH: usize = uuid::fmt::Hyphenated::LENGTH;

#[derive(Clone)]
pub struct Containers {
    pub folder: Folder,
    pub runtime: Arc<Runtime>,
    pub parent_cgroup: Arc<ParentCgroup>,
    /// The embedded program.
    pub shim: PathBuf,
    pub ledger: Ledger,
}

impl Containers {
    /// Returns a pod's folder on disk, which exists from the moment that the pod holds anything.
    pub fn pod_dir(&self, uid: &str) -> PathBuf {
        self.folder.pods().join(uid)
    }

    /// Returns a pod's folder in memory.
    pub fn pod_memory(&self, uid: &str) -> PathBuf {
        self.folder.memory().join("pods").join(uid)
    }

    /// Names one start of a container, which need not exist.
    pub fn get(&self, uid: &str, name: &str, attempt: u32) -> Container {
        let start = format!("{name}.{attempt}");
        Container {
            id: format!("{ID_PREFIX}{uid}-{name}-{attempt}"),
            dir: self.pod_dir(uid).join(&start),
            bundle: self.pod_memory(uid).join(&start),
            runtime: self.runtime.clone(),
            parent_cgroup: self.parent_cgroup.clone(),
        }
    }

    /// Returns the name and attempt of each start that a pod has on disk.
    pub fn starts_of(&self, uid: &str) -> Result<Vec<(String, u32)>> {
        let parse = |path: PathBuf| {
            let (name, number) = path.file_name()?.to_str()?.split_once('.')?;
            Some((name.to_owned(), number.parse().ok()?))
        };
        Ok(state::list(&self.pod_dir(uid))?.into_iter().filter_map(parse).collect())
    }

    /// Removes all that a start has left but its status and logs. Blocks, and may be repeated.
    pub fn clean_up(&self, container: &Container) -> Result<()> {
        container.clean_up()?;
        self.ledger.release(&container.id)
    }
}

/// Returns the pod whose container has this cgroup.
pub fn uid_of_cgroup(path: &str) -> Option<&str> {
    path.rsplit('/').find_map(|name| name.strip_prefix(ID_PREFIX)?.get(..UID_LENGTH))
}
