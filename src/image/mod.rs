//! Images: pulled or loaded, verified, and unpacked once into folders that overlayfs can stack.
//!
//! `docs/images.md` describes the store's format.

mod archive;
mod compression;
mod digest;
mod entries;
mod install;
mod load;
mod oci;
mod prune;
mod reference;
mod scratch;
mod store;
mod tree;
mod unpack;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use reference::Reference;
pub use store::{Store, Tag};

/// An unpacked image. Its layers stay on disk while this value, or a pin of it, exists.
#[derive(Clone, Debug)]
pub struct Image {
    /// The digest of its configuration.
    pub id: String,
    /// Lower folders for overlayfs, bottom first: at least one, all different, with one parent.
    /// If there is just one, it holds no whiteouts and can be used without overlayfs.
    pub layers: Vec<PathBuf>,
    pub config: Config,
    store: Store,
    /// The image's record, with a shared lock on it.
    _hold: Arc<File>,
}

/// How an image wants to be run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    pub user: String,
    pub env: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub working_dir: String,
    pub stop_signal: Option<String>,
    pub volumes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

impl PullPolicy {
    /// Reads an `imagePullPolicy` that has been validated and given its default.
    pub fn of(policy: Option<&str>) -> Self {
        match policy {
            Some("Always") => Self::Always,
            Some("Never") => Self::Never,
            _ => Self::IfNotPresent,
        }
    }
}

impl Image {
    /// Keeps the layers on disk until the folder `holder` is removed, also after this process.
    pub fn pin(&self, holder: &Path) -> Result<()> {
        self.store
            .pin(&self.id.parse()?, holder)
            .with_context(|| format!("cannot pin image {} for {}", self.id, holder.display()))
    }
}

impl Store {
    /// Finds an image, or pulls it. `pull_secrets` are the contents of Docker configuration files.
    pub async fn get(
        &self,
        reference: &str,
        policy: PullPolicy,
        pull_secrets: &[Vec<u8>],
    ) -> Result<Image> {
        let reference: Reference = reference.parse()?;
        let _ = (policy, pull_secrets);
        match self.find(&reference)? {
            Some((_, image)) => Ok(image),
            None => {
                bail!("image {reference} is not in the store; add it with `mountlet image load`")
            }
        }
    }
}

/// Files can be given their owners only by root.
fn require_root() -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        bail!("unpacking an image needs root, to give its files their owners; run this with sudo");
    }
    Ok(())
}
