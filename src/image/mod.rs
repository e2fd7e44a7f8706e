//! Images: pulled or loaded, verified, and unpacked once into folders that overlayfs can stack.
//!
//! `docs/images.md` describes the store's format.

mod archive;
mod compression;
mod credentials;
mod digest;
mod entries;
mod install;
mod load;
mod oci;
mod progress;
mod prune;
mod pull;
mod reference;
mod registry;
mod scratch;
mod store;
mod transport;
pub mod tree;
pub mod unpack;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::report;
pub use credentials::Logins;
use reference::{LOCAL_ONLY, Reference};
pub use store::{Store, Tag};
use transport::Unreachable;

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
    /// Finds an image, or pulls it.
    pub async fn get(&self, reference: &str, policy: PullPolicy, logins: &Logins) -> Result<Image> {
        let reference: Reference = reference.parse()?;
        let may_ask = policy != PullPolicy::Never && reference.registry != LOCAL_ONLY;
        match self.find(&reference)? {
            Some((tag, image)) if policy != PullPolicy::Always || tag.loaded || !may_ask => {
                return Ok(image);
            }
            None if policy == PullPolicy::Never => bail!(
                "image {reference} is not in the store, and imagePullPolicy is Never; \
                 add it with `mountlet image load` or `mountlet image pull`"
            ),
            _ => {}
        }
        // Boxed, so that the many calls that end above do not carry a pull's state.
        let pulled = Box::pin(self.pull_reference(&reference, logins)).await;
        if let Err(error) = &pulled
            && error.is::<Unreachable>()
            && let Some((_, image)) = self.find(&reference)?
        {
            report::warning(format!("using {reference} as it is in the store: {error:#}"));
            return Ok(image);
        }
        pulled.with_context(|| format!("cannot pull {reference}"))
    }

    /// Brings an image up to date with its registry, whatever the store has. Returns its whole
    /// name.
    pub async fn pull(&self, reference: &str) -> Result<String> {
        let reference: Reference = reference.parse()?;
        let pull = async {
            require_root()?;
            self.pull_reference(&reference, &Logins::default()).await
        };
        pull.await.with_context(|| format!("cannot pull {reference}"))?;
        Ok(reference.to_string())
    }
}

/// Fails unless this process is root, as only root can give files their owners.
fn require_root() -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        bail!("unpacking an image needs root, to give its files their owners; run this with sudo");
    }
    Ok(())
}

#[cfg(test)]
mod tests;
