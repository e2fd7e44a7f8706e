//! An engine's folder under the state folder: its lock and its mounts. See `docs/state.md`.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::mount::MountFlags;

use crate::linux::{mount, remove};
use crate::manifest::{Kind, STORAGE};
use crate::state::{self, Keep, Root};
use crate::store;

/// How long a node's state lasts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeLifetime {
    /// Until its run ends.
    ThrowAway(String),
    /// Claims and drivers' state stay for the next run of this name.
    Named(String),
    /// `serve`.
    Lasting,
    /// Until the `mountlet mount` of this id is unmounted.
    Mount(String),
}

impl NodeLifetime {
    pub fn throw_away() -> Self {
        Self::ThrowAway(format!("{:08x}", uuid::Uuid::new_v4().as_fields().0))
    }

    /// Tells whether the node's folder goes when its command ends.
    pub fn is_brief(&self) -> bool {
        matches!(self, Self::ThrowAway(_) | Self::Mount(_))
    }

    /// Returns those that have a folder.
    pub fn all(root: &Root) -> Result<Vec<Self>> {
        let parse = |folder: PathBuf| match folder.file_name()?.to_str()? {
            "serve" => Some(Self::Lasting),
            name => match name.split_once('-')? {
                ("run", id) => Some(Self::ThrowAway(id.to_owned())),
                ("named", name) => Some(Self::Named(name.to_owned())),
                ("mount", id) => Some(Self::Mount(id.to_owned())),
                _ => None,
            },
        };
        Ok(state::list(&root.path().join("nodes"))?.into_iter().filter_map(parse).collect())
    }

    pub fn dir(&self, root: &Root) -> PathBuf {
        root.path().join("nodes").join(match self {
            Self::ThrowAway(id) => format!("run-{id}"),
            Self::Named(name) => format!("named-{name}"),
            Self::Lasting => "serve".to_owned(),
            Self::Mount(id) => format!("mount-{id}"),
        })
    }
}

/// An engine's folder. It is locked until [`Folder::unlock`], or the end of the process.
#[derive(Clone)]
pub struct Folder {
    pub lifetime: NodeLifetime,
    pub dir: PathBuf,
    lock: Arc<File>,
}

impl Folder {
    /// Locks the folder, and creates it if it is new. Returns `None` if another process has it.
    pub fn lock(root: &Root, lifetime: &NodeLifetime) -> Result<Option<Self>> {
        let dir = lifetime.dir(root);
        loop {
            state::create_private_dir(&dir)?;
            let lock = match File::open(&dir) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                lock => lock.with_context(|| format!("cannot open {}", dir.display()))?,
            };
            match lock.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => {
                    return Err(error).with_context(|| format!("cannot lock {}", dir.display()));
                }
            }
            // Its last holder may have removed it meanwhile.
            if fs::metadata(&dir)
                .is_ok_and(|now| lock.metadata().is_ok_and(|held| held.ino() == now.ino()))
            {
                return Ok(Some(Self { lifetime: lifetime.clone(), dir, lock: Arc::new(lock) }));
            }
        }
    }

    /// As [`Self::lock`], after a process that has just been killed. A child of that holds the lock
    /// for the instant before its exec.
    pub async fn lock_soon(root: &Root, lifetime: &NodeLifetime) -> Result<Option<Self>> {
        for _ in 0..50 {
            if let Some(folder) = Self::lock(root, lifetime)? {
                return Ok(Some(folder));
            }
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        Ok(None)
    }

    pub fn unlock(&self) -> Result<()> {
        Ok(self.lock.unlock()?)
    }

    pub fn keep(&self) -> Keep {
        if self.lifetime == NodeLifetime::Lasting { Keep::Reboot } else { Keep::Crash }
    }

    /// Holds every mount of the engine, so that one detach removes them all.
    fn live(&self) -> PathBuf {
        self.dir.join("live")
    }

    /// A tmpfs, for what must not reach the disk or outlive a reboot.
    pub fn memory(&self) -> PathBuf {
        self.live().join("memory")
    }

    pub fn node(&self, name: &str) -> PathBuf {
        self.nodes().join(name)
    }

    pub fn nodes(&self) -> PathBuf {
        self.live().join("nodes")
    }

    /// Holds a folder for each pod, and in that one for each start of a container.
    pub fn pods(&self) -> PathBuf {
        self.dir.join("pods")
    }

    pub fn settings(&self) -> PathBuf {
        if self.lifetime == NodeLifetime::Lasting { self.dir.clone() } else { self.memory() }
            .join("settings.json")
    }

    pub fn objects(&self) -> store::Folders {
        let on_disk: fn(Kind) -> bool = match self.lifetime {
            NodeLifetime::Lasting => |_| true,
            _ => |kind| STORAGE.contains(&kind),
        };
        store::Folders {
            disk: self.dir.join("objects"),
            memory: self.memory().join("objects"),
            on_disk,
        }
    }

    /// Returns the id of the present set of mounts, if [`Self::mount`] has finished since the last
    /// reboot.
    pub fn boot(&self) -> Result<Option<String>> {
        let file = self.boot_file();
        let id = match fs::read(&file) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => None,
            id => String::from_utf8(id.with_context(|| format!("cannot read {}", file.display()))?)
                .ok(),
        };
        let id = id.filter(|id| !id.is_empty());
        // Pods come after it has finished, so their mounts must not be lost with this file.
        if id.is_none() && !state::list(&self.memory().join("pods"))?.is_empty() {
            return self.write_new_boot().map(Some);
        }
        Ok(id)
    }

    fn boot_file(&self) -> PathBuf {
        self.memory().join("boot")
    }

    fn write_new_boot(&self) -> Result<String> {
        let boot = uuid::Uuid::new_v4().to_string();
        state::write_atomically(&self.boot_file(), boot.as_bytes(), Keep::Crash)?;
        Ok(boot)
    }

    /// Tells whether any pod has a folder.
    pub fn has_pods(&self) -> Result<bool> {
        Ok(!state::list(&self.pods())?.is_empty())
    }

    /// Returns a folder in memory for the tree of a kind node.
    pub fn tree_scratch(&self, node: &str) -> PathBuf {
        self.memory().join("trees").join(node)
    }

    /// Gives each node a shared mount of its own, and returns the new [`Self::boot`].
    pub fn mount<'a>(&self, nodes: impl Iterator<Item = &'a str>) -> Result<String> {
        let live = self.live();
        self.unmount()?;
        state::create_private_dir(&self.memory())?;
        mount::bind(&live, &live)
            .context("mountlet cannot mount here; inside a container it needs --privileged")?;
        // A self-bind that stayed a peer of its parent would double every mount below it.
        mount::set_propagation(&live, mount::PRIVATE)?;
        mount::new("tmpfs", &self.memory(), MountFlags::NOSUID, b"mode=700")?;
        for node in nodes.map(|name| self.node(name)) {
            create_public_dir(&node)?;
            mount::bind(&node, &node)?;
            mount::set_propagation(&node, mount::SHARED)?;
        }
        // A recursive bind of the host's tree now leaves all this out, so no pod pins another's volumes.
        mount::set_propagation(&live, mount::UNBINDABLE)?;
        self.write_new_boot()
    }

    pub fn unmount(&self) -> Result<()> {
        mount::detach_all(&self.live())
    }

    pub fn remove(&self) -> Result<()> {
        self.unmount()?;
        remove::tree(&self.dir)
    }

    /// As [`Self::remove`], but spares some files of objects, and the folders that they lie in.
    pub fn remove_all_but(&self, spared: &[PathBuf]) -> Result<()> {
        self.unmount()?;
        if !spared.iter().any(|file| file.exists()) {
            return self.remove();
        }
        let entries = [state::list(&self.dir)?, state::list(&self.objects().disk)?].concat();
        let is_spared = |entry: &&PathBuf| spared.iter().any(|file| file.starts_with(entry));
        entries.iter().filter(|entry| !is_spared(entry)).try_for_each(|entry| remove::tree(entry))
    }
}

pub fn create_public_dir(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))
}
