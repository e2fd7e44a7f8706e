//! A volume's folder. Its layout is a released format.
//!
//! | Name | Holds |
//! |-|-|
//! | `volume.json` | The host's record. It is written first and removed last. |
//! | `publications/` | The host's record of each publication, if the volume can have many. |
//! | `pod/` | A tmpfs that the supervisor sees: its program, the control socket, the secrets and the token. |
//! | `pod/outdated` | Exists from a change of the secrets until the next generation's start. |
//! | `pod/nested/` | Mount tables that show what consumers have mounted within the volume. |
//! | `pod/flushing` | Exists from the unmount until the utility's end has been reported. |
//! | `mounts/N` | The anchor of connection N. |
//! | `relay.sock` | Where the relay listens, if the volume has one. |
//! | `out/mnt` | The utility's mount point, which is its user's. |
//!
//! A healing makes folders in `mounts` and `out`, so those are in memory, where a full disk cannot
//! stop it. In a volume of an earlier release they may be on the disk. Without root, nothing here
//! is a mount.

use std::fs;
use std::io::ErrorKind::{DirectoryNotEmpty, NotFound};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::MountFlags;

use super::{Credentials, VolumeSpec};
use crate::embedded::PROGRAM;
use crate::linux::{mount, remove};
use crate::protocol::{FUSERMOUNTS, MOUNT_POINT, SECRETS, TOKEN};
use crate::state;

pub const POD_DIR: &str = "pod";
pub const OUT: &str = "out";
/// The embedded program's jobs, in [`POD_DIR`].
pub const SUPERVISOR: &str = "bin/supervisor";
pub const FUSERMOUNT: &str = "bin/fusermount";
pub const RELAY: &str = "bin/mountlet-relay";
pub const RELAY_SOCKET: &str = "relay.sock";

#[derive(Clone)]
pub struct Folder(PathBuf);

impl Folder {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the folder's name, by which the volume is known.
    pub fn id(&self) -> &str {
        self.0.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    pub fn pod_dir(&self) -> PathBuf {
        self.0.join(POD_DIR)
    }

    pub fn anchors(&self) -> PathBuf {
        self.0.join("mounts")
    }

    pub fn utility_mount_point(&self) -> PathBuf {
        self.0.join(MOUNT_POINT)
    }

    pub fn record(&self) -> PathBuf {
        self.0.join("volume.json")
    }

    pub fn publications(&self) -> PathBuf {
        self.0.join("publications")
    }

    pub fn outdated_mark(&self) -> PathBuf {
        self.pod_dir().join("outdated")
    }

    pub fn nested(&self) -> PathBuf {
        self.pod_dir().join("nested")
    }

    pub fn flush_mark(&self) -> PathBuf {
        self.pod_dir().join("flushing")
    }

    /// Tells whether the volume's mounts are there. After a reboot only the folder is.
    pub fn is_mounted(&self) -> Result<bool> {
        mount::is_mount_point(&self.pod_dir())
    }

    /// Makes what the supervisor needs.
    pub fn prepare_pod_dir(&self, spec: &VolumeSpec, credentials: &Credentials) -> Result<()> {
        let (pod_dir, user) = (self.pod_dir(), spec.user);
        for folder in [&pod_dir, &self.anchors(), &self.0.join(OUT)] {
            create_open_dir(folder)?;
        }
        if spec.unprivileged().is_none() {
            [&self.0.join(OUT), &self.anchors(), &pod_dir]
                .into_iter()
                .try_for_each(|it| mount_tmpfs(it))?;
        }
        for folder in ["bin", SECRETS, OUT] {
            create_open_dir(&pod_dir.join(folder))?;
        }
        create_file(&pod_dir.join(SUPERVISOR), PROGRAM, 0o555, 0)?;
        for name in FUSERMOUNTS.map(|it| format!("bin/{it}")).into_iter().chain([RELAY.into()]) {
            fs::hard_link(pod_dir.join(SUPERVISOR), pod_dir.join(name))?;
        }
        self.write_credentials(credentials, user)
    }

    /// Makes the files equal to `credentials`. A reader finds each one whole.
    pub fn write_credentials(&self, credentials: &Credentials, user: u32) -> Result<()> {
        let (pod_dir, Credentials { secrets, token }) = (self.pod_dir(), credentials);
        let files = secrets.iter().map(|(key, value)| (pod_dir.join(SECRETS).join(key), value));
        let files = Vec::from_iter(files.chain(token.iter().map(|it| (pod_dir.join(TOKEN), it))));
        for (file, value) in &files {
            if fs::read(file).ok().as_deref() != Some(value.as_bytes()) {
                let next = pod_dir.join("next");
                remove::tree(&next)?;
                create_file(&next, value.as_bytes(), 0o400, user)?;
                fs::rename(next, file)
                    .with_context(|| format!("cannot write {}", file.display()))?;
            }
        }
        let mut present = state::list(&pod_dir.join(SECRETS))?;
        present.retain(|file| files.iter().all(|(wanted, _)| wanted != file));
        present.iter().try_for_each(|file| remove::tree(file))
    }

    /// Reads the credentials back.
    pub fn credentials(&self) -> Result<Credentials> {
        let read = |file: &Path| {
            fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
        };
        let mut credentials = Credentials::default();
        for file in state::list(&self.pod_dir().join(SECRETS))? {
            let key = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
            credentials.secrets.insert(key, read(&file)?);
        }
        let token = self.pod_dir().join(TOKEN);
        credentials.token = token.try_exists()?.then(|| read(&token)).transpose()?;
        Ok(credentials)
    }

    /// Tells whether the utility can be shown its mount. The pod of an earlier release's volume
    /// has a folder of its own at that place.
    pub fn shows_own_mount(&self) -> Result<bool> {
        mount::is_mount_point(&self.0.join(OUT))
    }

    /// Makes the utility's mount point anew, without what is mounted there.
    pub fn clear_utility_mount(&self, user: u32) -> Result<()> {
        let point = self.utility_mount_point();
        remove::tree(&point)?;
        create_open_dir(&point)?;
        Ok(give_to(&fs::File::open(point)?, user)?)
    }

    /// Removes the anchors, and the mount that the utility sees.
    pub fn unmount(&self) -> Result<()> {
        remove::tree(&self.anchors())?;
        remove::tree(&self.utility_mount_point())
    }

    pub fn remove(&self) -> Result<()> {
        [self.anchors(), self.0.join(OUT), self.pod_dir(), self.0.clone()]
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

/// Mounts a tmpfs whose files and sockets SELinux lets a container use, where the policy has a
/// label for that.
fn mount_tmpfs(folder: &Path) -> Result<()> {
    let mount = |more: &str| {
        let (flags, options) =
            (MountFlags::NOSUID | MountFlags::NODEV, format!("mode=755,size=16m{more}"));
        mount::new("tmpfs", folder, flags, options.as_bytes())
    };
    let has_selinux = fs::read_to_string("/proc/filesystems")?.contains("selinuxfs");
    if has_selinux && mount(",context=system_u:object_r:container_file_t:s0").is_ok() {
        return Ok(());
    }
    mount("")
}

/// Creates a folder that everybody can enter, whatever the umask.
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
        give_to(&file, owner)
    };
    create().with_context(|| format!("cannot write {}", path.display()))
}

/// Sets a file's user and group. Without root, the utility has this process's user anyway.
fn give_to(file: &fs::File, owner: u32) -> std::io::Result<()> {
    let owner = rustix::process::geteuid().is_root().then_some(owner);
    std::os::unix::fs::fchown(file, owner, owner)
}
