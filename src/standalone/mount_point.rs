//! The user's folder: whether it can be mounted on, when it is unmounted, and who is using it.

use std::fs::{self, File};
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags};

use super::place::Place;
use super::program;
use crate::diagnose::{self, Holders, Machine};
use crate::linux::process::Process;
use crate::linux::{self, fuse, mountinfo};
use crate::mounter::MountPoint;
use crate::protocol::FOLDER;

/// Returns a folder's path without symlinks. It does not ask what is mounted there, which may be dead.
pub fn resolve(given: &Path) -> Result<PathBuf> {
    let shown = given.display();
    // A slash at its end would make the kernel ask.
    let plain = PathBuf::from_iter(given.components());
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = match rustix::fs::open(plain, flags, Mode::empty()) {
        Err(errno) if errno.kind() == NotFound => {
            bail!("{shown} does not exist; make it with mkdir")
        }
        Err(errno) if errno.kind() == NotADirectory => bail!("{shown} is not a folder; name one"),
        opened => opened.with_context(|| format!("cannot open {shown}"))?,
    };
    let path = linux::fd_path(&folder).read_link().context("is /proc mounted?")?;
    ensure!(path.to_str().is_some(), "the path of {shown} is not UTF-8; rename it");
    Ok(path)
}

/// Returns the type of the mount that is on top at `path`, if there is one.
pub fn top_type(path: &Path) -> Result<Option<String>> {
    Ok(mountinfo::own()?.into_iter().rfind(|mount| mount.point == path).map(|mount| mount.fs_type))
}

/// Fails if a mount on `path` would hide something.
pub fn ensure_free(path: &Path) -> Result<()> {
    let shown = path.display();
    match top_type(path)?.as_deref() {
        Some(kind) if fuse::is_fuse(kind) => {
            bail!(
                "{shown} has a mount of type {kind} already; unmount that, or name another folder"
            )
        }
        // An automount point has nothing in it, and a look would wait for this very mount.
        Some("autofs") => return Ok(()),
        _ => {}
    }
    let first = fs::read_dir(path).and_then(|mut entries| entries.next().transpose());
    match first.with_context(|| format!("cannot list {shown}"))? {
        Some(entry) => bail!(
            "{shown} is not empty, and a mount would hide {:?} and whatever else is in it; move \
             that away, or name another folder",
            entry.file_name()
        ),
        None => Ok(()),
    }
}

/// Waits until somebody has unmounted the folder.
pub async fn unmounted(point: &MountPoint, place: &Place) -> Result<()> {
    // Polling the table reports each change.
    let table = linux::readable(File::open("/proc/self/mountinfo")?.into())?;
    loop {
        // Not on the pool. Without root the unmount ends the utility, which must not be noticed first.
        match point.device(&place.folder()) {
            Ok(None) => return Ok(()),
            Ok(Some(_)) => table.readable().await?.clear_ready(),
            Err(_) => tokio::time::sleep(linux::SHORTAGE_PAUSE).await,
        }
    }
}

/// Finds who uses the mount, or has a bind of it that an unmount would leave. Blocks.
pub fn holders(point: &MountPoint, place: &Place) -> Result<Option<Holders>> {
    let anchors = place.folder().anchors();
    let seen_at = match point.sighting(&place.folder())?.filter(|it| !it.is_covered) {
        Some(sighting) => Some(sighting.path),
        None => {
            mountinfo::own()?.into_iter().map(|it| it.point).rfind(|it| it.starts_with(&anchors))
        }
    };
    let Some(path) = seen_at else { return Ok(None) };
    let machine = Machine::read()?;
    let namespace = machine.namespace_of(Process::own())?;
    let own_namespace = program::namespace(place);
    let of_others = Vec::from_iter(Place::all()?.iter().filter_map(program::namespace));
    let is_own = |process: Process, path: &Path| {
        let its = process.namespace_link("mnt").ok();
        // Where mounts are not shared, every later supervisor has a copy of this one.
        let is_copy = path == point.path && its.is_some_and(|it| of_others.contains(&it));
        path.starts_with(place.top())
            || path.starts_with(FOLDER)
            || is_copy
            || its.is_some() && its == own_namespace
    };
    let holders = diagnose::holders(machine, &diagnose::Place { namespace, path });
    Ok(holders.of_mount(&point.path, is_own))
}
