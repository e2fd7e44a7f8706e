//! A volume's folder, `plugins/csi.mountlet.dev/volumes/ID` in the kubelet's.
//!
//! | Name | Holds |
//! |-|-|
//! | `volume.json` | The [`Record`]. It is written first and removed last. |
//! | `pod/` | A tmpfs that the mounter pod sees: the supervisor, the socket and the secrets. |
//! | `mounts/N` | The anchor of generation N. |
//! | `out/mnt` | Where a privileged utility mounts. |

use std::fs;
use std::io::ErrorKind::{DirectoryNotEmpty, NotFound};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Node;
use super::protocol::{MOUNT_POINT, SECRETS};
use super::request::Order;
use crate::csi::wire::Map;
use crate::embedded::PROGRAM;
use crate::linux::{mount, path, remove};
use crate::manifest::mounter::{DRIVER, Mode};
use crate::state::{self, Keep};

pub const SHOWN: &str = "pod";
pub const OUT: &str = "out";
pub const SUPERVISOR: &str = "bin/supervisor";
pub const STAND_IN: &str = "bin/fusermount";
const RECORD: &str = "volume.json";

/// All that is needed to go on after a restart. A Mounter's later changes do not reach it.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub order: Order,
    pub mode: Mode,
    pub user: u32,
    /// It has a name once it may exist.
    pub pod: Pod,
}

#[derive(Clone)]
pub struct Folder(PathBuf);

impl Folder {
    fn parent(kubelet_dir: &Path) -> PathBuf {
        kubelet_dir.join("plugins").join(DRIVER).join("volumes")
    }

    /// Of the volume at `target`, which is as the kubelet names it.
    pub fn of(kubelet_dir: &Path, target: &str) -> Self {
        let hash = Sha256::digest(path::clean(target).as_os_str().as_encoded_bytes());
        Self(Self::parent(kubelet_dir).join(hex::encode(&hash[..12])))
    }

    pub fn all(node: &Node) -> Result<Vec<Self>> {
        Ok(state::list(&Self::parent(&node.real_kubelet_dir))?.into_iter().map(Self).collect())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn id(&self) -> &str {
        self.0.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    pub fn shown(&self) -> PathBuf {
        self.0.join(SHOWN)
    }

    pub fn anchors(&self) -> PathBuf {
        self.0.join("mounts")
    }

    pub fn utility_mount_point(&self) -> PathBuf {
        self.0.join(MOUNT_POINT)
    }

    pub fn read(&self) -> Result<Option<Record>> {
        state::read_json(&self.0.join(RECORD))
    }

    /// No mount outlives a loss of power, so the record need not.
    pub fn write(&self, record: &Record) -> Result<()> {
        state::create_private_dir(&self.0)?;
        state::write_json(&self.0.join(RECORD), record, Keep::Crash)
    }

    /// Makes what the mounter pod needs.
    pub fn furnish(&self, user: u32, secrets: &Map) -> Result<()> {
        let shown = self.shown();
        for folder in [&shown, &self.anchors(), &self.0.join(OUT)] {
            create_open_dir(folder)?;
        }
        mount::new("tmpfs", &shown, MountFlags::NOSUID | MountFlags::NODEV, b"mode=755,size=16m")?;
        for folder in ["bin", SECRETS, OUT] {
            create_open_dir(&shown.join(folder))?;
        }
        create_file(&shown.join(SUPERVISOR), PROGRAM, 0o555, 0)?;
        for name in [STAND_IN, "bin/fusermount3"] {
            fs::hard_link(shown.join(SUPERVISOR), shown.join(name))?;
        }
        secrets.iter().try_for_each(|(key, value)| {
            create_file(&shown.join(SECRETS).join(key), value.as_bytes(), 0o400, user)
        })
    }

    pub fn secrets(&self) -> Vec<String> {
        let files = state::list(&self.shown().join(SECRETS)).unwrap_or_default();
        files.iter().filter_map(|file| fs::read_to_string(file).ok()).collect()
    }

    /// Takes away what a privileged utility has mounted.
    pub fn clear_utility_mount(&self) -> Result<()> {
        remove::tree(&self.utility_mount_point())?;
        create_open_dir(&self.utility_mount_point())
    }

    pub fn remove(&self) -> Result<()> {
        [self.anchors(), self.0.join(OUT), self.shown(), self.0.clone()]
            .iter()
            .try_for_each(|part| remove::tree(part))
    }
}

/// Unmounts a volume's target, and removes it if it is empty. It need not exist.
pub fn remove_target(target: &Path) -> Result<()> {
    mount::detach_all(target)?;
    // This also takes the mount from namespaces that the unmount did not reach.
    match fs::remove_dir(target) {
        Err(error) if !matches!(error.kind(), NotFound | DirectoryNotEmpty) => {
            Err(error).with_context(|| format!("cannot remove {}", target.display()))
        }
        _ => Ok(()),
    }
}

/// Whatever the umask.
fn create_open_dir(path: &Path) -> Result<()> {
    fs::create_dir(path)
        .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(0o755)))
        .with_context(|| format!("cannot create {}", path.display()))
}

fn create_file(path: &Path, content: &[u8], mode: u32, owner: u32) -> Result<()> {
    let create = || {
        let mut file = fs::File::options().write(true).create_new(true).mode(0o400).open(path)?;
        file.write_all(content)?;
        file.set_permissions(fs::Permissions::from_mode(mode))?;
        std::os::unix::fs::fchown(&file, Some(owner), Some(owner))
    };
    create().with_context(|| format!("cannot write {}", path.display()))
}
