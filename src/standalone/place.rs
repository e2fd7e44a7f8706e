//! Where a mount's state is. None of it has a meaning after a reboot, so it lies in `/run`.
//!
//! | Name in `/run/mountlet/ID/` | Holds |
//! |-|-|
//! | `lock` | The lock of the command that attends to the mount. At its end, what it could not store. |
//! | `mount.json` | The [`Record`]. It is written first and removed last. |
//! | `status.json` | What `mounts` and `doctor` show. |
//! | `volumes/ID/` | The core's folder. `volumes` is a shared mount, so that the utility sees its own. |
//! | `supervisor`, `device`, `output` | Those of a host program's launcher. |

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::ErrorKind::NotFound;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::linux::process::Process;
use crate::linux::{lock, mount, remove};
use crate::log::OrLog;
use crate::manifest::mounter::{Healing, Mode, WritesStoredBy};
use crate::mounter::{Folder, MountPoint, Restrictions, VolumeSpec};
use crate::state::{self, Keep, record};

/// What stays the same from a mount to its unmount, whichever command attends to it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub mount_point: MountPoint,
    /// That of the program or the Mounter.
    pub name: String,
    /// A hash of the arguments that say which store it is.
    pub store: String,
    pub mode: Mode,
    pub healing: Healing,
    pub writes_stored_by: Option<WritesStoredBy>,
    pub user: u32,
    pub read_only: bool,
    pub no_exec: bool,
    /// The state folder that has a Mounter's image and node. A program has none.
    pub root: Option<PathBuf>,
    /// Where a program's relative paths begin.
    pub working_dir: Option<OsString>,
    /// Whether the unmount waits for a program's uploads.
    pub has_drain: bool,
}

impl Record {
    pub fn spec(&self) -> VolumeSpec {
        VolumeSpec {
            mounter: self.name.clone(),
            has_mounter: self.root.is_some(),
            mode: self.mode,
            healing: self.healing,
            writes_stored_by: self.writes_stored_by,
            user: self.user,
            restrictions: Restrictions { read_only: self.read_only, no_exec: self.no_exec },
            sub_dir: None,
            mount_point: Some(self.mount_point.clone()),
        }
    }

    /// Names the first thing in which `other` differs, if there is any.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let parts = [
            ("utility", self.name != other.name || self.mode != other.mode),
            ("arguments", self.store != other.store),
            ("--healing", self.healing != other.healing),
            ("--writes-stored-by", self.writes_stored_by != other.writes_stored_by),
            ("--user", self.user != other.user),
            ("--read-only", self.read_only != other.read_only),
            ("noexec", self.no_exec != other.no_exec),
            ("--root", self.root != other.root),
        ];
        parts.into_iter().find_map(|(part, differs)| differs.then_some(part))
    }
}

pub fn hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let text = Vec::from_iter(parts).join(&0);
    hex::encode(&Sha256::digest(text)[..12])
}

/// The folder of one mount.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place(PathBuf);

/// The right to change a place. It ends with this, or with the process.
pub struct Lock(File);

impl Place {
    /// Returns that of a mount point. Mount namespaces may share a `/run`, and each has its own.
    pub fn of(mount_point: &Path) -> Result<Self> {
        let namespace = Process::own().namespace_link("mnt").context("is /proc mounted?")?;
        let id = hash([&namespace.to_le_bytes(), mount_point.as_os_str().as_encoded_bytes()]);
        Ok(Self(top().join(id)))
    }

    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// Returns this user's, in all mount namespaces.
    pub fn all() -> Result<Vec<Self>> {
        let top = top();
        let is_own = top.symlink_metadata().is_ok_and(|status| is_private(&status));
        Ok(if is_own { state::list(&top)?.into_iter().map(Self).collect() } else { Vec::new() })
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the folder of all this user's places.
    pub fn top(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    pub fn id(&self) -> &str {
        self.0.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    pub fn folder(&self) -> Folder {
        Folder::new(self.volumes().join(self.id()))
    }

    fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    pub fn lock_file(&self) -> PathBuf {
        self.0.join("lock")
    }

    pub fn status_file(&self) -> PathBuf {
        self.0.join("status.json")
    }

    fn record_file(&self) -> PathBuf {
        self.0.join("mount.json")
    }

    /// Locks the place, and makes it if it is new. Returns `None` if another process has it.
    pub fn try_lock(&self) -> Result<Option<Lock>> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false).mode(0o600);
        // Its last holder may remove the place, or the top, at any step.
        loop {
            let attempt = || {
                state::create_private_dir(self.top())?;
                ensure!(
                    is_private(&self.top().symlink_metadata()?),
                    "{} is not this user's alone; remove it",
                    self.top().display()
                );
                state::create_private_dir(&self.0)?;
                let file = options.open(self.lock_file())?;
                let is_taken = lock::try_take(&file)?;
                let is_current = fs::metadata(self.lock_file())?.ino() == file.metadata()?.ino();
                Ok(is_current.then(|| is_taken.then_some(Lock(file))))
            };
            let is_missing = |error: &anyhow::Error| {
                error.downcast_ref().is_some_and(|it: &std::io::Error| it.kind() == NotFound)
            };
            match attempt() {
                Ok(Some(lock)) => return Ok(lock),
                Err(error) if !is_missing(&error) => {
                    return Err(error.context(format!("cannot lock {}", self.0.display())));
                }
                Ok(None) | Err(_) => {}
            }
        }
    }

    /// Returns the command that attends to the mount. The holder of the lock must not ask.
    pub fn attendant(&self) -> Option<Process> {
        lock::holder(File::open(self.lock_file()).ok()?).ok()?
    }

    pub fn record(&self) -> Result<Option<Record>> {
        record::read(&self.record_file(), "unmount the folder and run the command again")
    }

    /// Notes what is about to be mounted, and makes room for it.
    pub fn begin(&self, _: &Lock, record: &Record) -> Result<()> {
        record::write(&self.record_file(), record, Keep::Crash)?;
        let volumes = self.volumes();
        state::create_private_dir(&volumes)?;
        if !record.mount_point.is_by_fusermount {
            mount::bind(&volumes, &volumes)
                .context("mountlet cannot mount here; inside a container it needs --privileged")?;
            // As a peer of its parent, it would send every anchor to other namespaces.
            mount::set_propagation(&volumes, mount::PRIVATE)?;
            mount::set_propagation(&volumes, mount::SHARED)?;
        }
        Ok(())
    }

    /// Removes all but the lock.
    pub fn clear(&self) -> Result<()> {
        let last = [self.record_file(), self.lock_file()];
        let first = state::list(&self.0)?.into_iter().filter(|it| !last.contains(it));
        first.chain([self.record_file()]).try_for_each(|part| remove::tree(&part))
    }

    /// Removes the place. `last_words` are for whoever has its lock file open.
    pub fn remove(&self, Lock(file): Lock, last_words: &str) -> Result<()> {
        std::io::Write::write_all(&mut &file, last_words.as_bytes()).or_debug("note a loss");
        self.clear()?;
        remove::tree(&self.lock_file())?;
        for folder in [&self.0, self.top()] {
            // Another command may have come meanwhile, or have a place of its own.
            let _ = fs::remove_dir(folder);
        }
        Ok(())
    }
}

/// Returns the folder of this user's places.
fn top() -> PathBuf {
    let user = rustix::process::geteuid().as_raw();
    if user == 0 {
        return "/run/mountlet".into();
    }
    let named = std::env::var_os("XDG_RUNTIME_DIR").and_then(|it| fs::canonicalize(it).ok());
    let mut runtime_dirs = [PathBuf::from(format!("/run/user/{user}"))].into_iter().chain(named);
    let own = runtime_dirs.find(|it| it.metadata().is_ok_and(|status| status.uid() == user));
    own.map_or_else(|| format!("/tmp/mountlet-{user}").into(), |it| it.join("mountlet"))
}

fn is_private(status: &fs::Metadata) -> bool {
    status.is_dir()
        && status.uid() == rustix::process::geteuid().as_raw()
        && status.mode() & 0o022 == 0
}
