//! A folder of the user's that is a volume's only target.
//!
//! Unlike a target that the core has made, it stays after the unmount, it may have other mounts, and
//! anybody may be using it to the end. Without root, `fusermount3` mounts each connection right
//! there, and that mount is its anchor.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::anchor::Anchor;
use super::connections::{Connection, ConnectionId};
use super::{Folder, VolumeSpec, mount_options};
use crate::linux::mountinfo::{self, Mount};
use crate::linux::{DeviceId, fuse, fusermount, mount};
use crate::{report, state};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountPoint {
    /// Absolute, and without symlinks.
    pub path: PathBuf,
    /// What the mount table names as the source.
    pub source: String,
    pub access: Access,
    pub is_by_fusermount: bool,
    /// The id that the mount was last seen with, by which it is found if a folder above it is
    /// renamed. It is held while `fusermount3` replaces a dead mount, which it has to unmount first.
    #[serde(skip)]
    last_seen: Arc<Mutex<Option<u64>>>,
}

/// A volume's mount on its mount point.
pub struct Sighting {
    pub device: DeviceId,
    /// Where it is now.
    pub path: PathBuf,
    /// Somebody has mounted something else on top of it.
    pub is_covered: bool,
}

/// Who may use a mount whose utility has not asked for `allow_other`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// Only who has mounted it, as without mountlet.
    Owner,
    /// Only the utility's user, and root, who has mounted it.
    UserAndRoot,
    Everybody,
}

impl MountPoint {
    pub fn new(path: PathBuf, source: String, access: Access) -> Self {
        let is_by_fusermount = !rustix::process::geteuid().is_root();
        Self { path, source, access, is_by_fusermount, last_seen: Arc::default() }
    }

    /// Returns the file system that the volume has mounted here, if it has. That may be dead.
    pub fn device(&self, folder: &Folder) -> Result<Option<DeviceId>> {
        Ok(self.sighting(folder)?.map(|it| it.device))
    }

    pub fn sighting(&self, folder: &Folder) -> Result<Option<Sighting>> {
        let last_seen = &mut self.last_seen.lock();
        // A table that is read during a remount can lack both the old mount and the new.
        self.look(folder, last_seen)?
            .map_or_else(|| self.look(folder, last_seen), |it| Ok(Some(it)))
    }

    fn look(&self, folder: &Folder, last_seen: &mut Option<u64>) -> Result<Option<Sighting>> {
        let (table, anchors) = (mountinfo::own()?, folder.anchors());
        // What is mounted on the mount point propagates to the top of its anchor.
        let is_on_top = |it: &Mount| table.iter().any(|m| m.id == it.parent && m.point == it.point);
        let is_anchor = |it: &&Mount| it.point.parent() == Some(&anchors) && !is_on_top(it);
        let is_anchored =
            |it: &Mount| table.iter().filter(is_anchor).any(|anchor| anchor.device == it.device);
        let is_own = |it: &&Mount| match it.point == self.path {
            true => is_anchored(it) || fuse::is_fuse(&it.fs_type) && it.source == *self.source,
            false => {
                Some(it.id) == *last_seen && is_anchored(it) && !it.point.starts_with(folder.path())
            }
        };
        let own = Vec::from_iter(table.iter().filter(is_own));
        let cover = |mount: &Mount| {
            table.iter().find(|it| it.parent == mount.id && it.point == mount.point)
        };
        // Before Linux 6.5, a remount may have put one on top of another.
        let top = own.iter().find(|mount| cover(mount).is_none()).or(own.last());
        *last_seen = top.map(|mount| mount.id);
        Ok(top.map(|it| Sighting {
            device: it.device,
            path: it.point.clone(),
            is_covered: cover(it).is_some(),
        }))
    }

    /// Takes the volume's mounts away, also if they are in use, and leaves all others.
    pub(super) fn unmount(&self, folder: &Folder) -> Result<()> {
        while let Some(Sighting { path, is_covered, .. }) = self.sighting(folder)? {
            if is_covered {
                report::warning(format_args!(
                    "another mount is on top at {}, so a dead one stays below it; unmount both",
                    path.display()
                ));
                // The removal of the anchors would propagate, and take the other mount away.
                if !self.is_by_fusermount && mount::is_mount_point(&folder.anchors())? {
                    mount::set_propagation(&folder.anchors(), mount::RPRIVATE)?;
                }
                break;
            } else if self.is_by_fusermount {
                fusermount::detach(&path)?;
            } else {
                mount::detach(&path)?;
            }
        }
        Ok(())
    }

    /// Has `fusermount3` mount a new connection, in the place of a dead one. An empty file stands
    /// for it among the anchors.
    pub(super) fn mount(
        &self,
        folder: &Folder,
        id: ConnectionId,
        spec: &VolumeSpec,
        options: &str,
    ) -> Result<(Connection<Anchor>, OwnedFd)> {
        let last_seen = &mut self.last_seen.lock();
        let note = folder.anchors().join(id.to_string());
        fs::write(&note, "").with_context(|| format!("cannot write {}", note.display()))?;
        if self.look(folder, last_seen)?.is_some() {
            fusermount::detach(&self.path)?;
        } else {
            ensure!(notes(folder)?.len() == 1, "{} has been unmounted", self.path.display());
        }
        let device = fusermount::mount(&self.path, &mount_options::for_fusermount(spec, options))?;
        let mounted =
            self.look(folder, last_seen)?.context("fusermount3 has mounted nothing")?.device;
        Ok((Anchor::on_mount_point(id, note, self.path.clone(), mounted), device))
    }

    /// Returns the connection that an earlier process has had `fusermount3` mount, if it is there.
    pub(super) fn find(&self, folder: &Folder) -> Result<Vec<Connection<Anchor>>> {
        let found = notes(folder)?.into_iter().max().zip(self.device(folder)?);
        let open =
            |((id, note), device)| Anchor::on_mount_point(id, note, self.path.clone(), device);
        Ok(Vec::from_iter(found.map(open)))
    }
}

fn notes(folder: &Folder) -> Result<Vec<(ConnectionId, PathBuf)>> {
    let read =
        |note: PathBuf| Some((ConnectionId(note.file_name()?.to_str()?.parse().ok()?), note));
    Ok(state::list(&folder.anchors())?.into_iter().filter_map(read).collect())
}
