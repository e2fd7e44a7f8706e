//! subPath. The pod can write the path, so what is checked and what is bound are one descriptor.

use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::NodeFiles;
use crate::linux::fd_path;
use crate::log::OrLog;

/// The path on the node that `sub_path` leads to. `volume` has no symlinks.
pub fn resolve(files: &NodeFiles, volume: &Path, sub_path: &str) -> Result<PathBuf> {
    let stays_below = |name| matches!(name, Component::Normal(_) | Component::CurDir);
    if !Path::new(sub_path).components().all(stays_below) {
        bail!("subPath {sub_path} must be relative, and must not contain ..");
    }
    let resolved =
        files.resolve(&volume.join(sub_path)).with_context(|| format!("subPath {sub_path}"))?;
    ensure!(
        resolved.starts_with(volume),
        "subPath {sub_path} leads out of its volume through a symlink; make it a real folder, or \
         give its target a volume of its own"
    );
    ensure!(
        resolved == volume.join(sub_path) || !has_dangling_link(files, volume, sub_path)?,
        "subPath {sub_path} goes through a symlink to nothing; create its target, or remove it"
    );
    Ok(resolved)
}

fn has_dangling_link(files: &NodeFiles, volume: &Path, sub_path: &str) -> Result<bool> {
    let mut reached = volume.to_owned();
    for name in Path::new(sub_path) {
        let is_link = files.locate(&reached.join(name)).is_symlink();
        reached = files.resolve(&reached.join(name))?;
        if is_link && !files.locate(&reached).exists() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Opens the result of [`resolve`]. Fails if a part of it has become a symlink since.
pub fn open(real: &Path) -> rustix::io::Result<OwnedFd> {
    open_below(CWD, real)
}

/// As [`open`], and makes missing folders with the mode of the volume's top.
pub fn open_or_create(real: &Path, volume: &Path) -> Result<OwnedFd> {
    let opened = match open(real) {
        Err(Errno::NOENT) => create(real, volume),
        opened => opened,
    };
    opened
        .map_err(|errno| match errno {
            Errno::LOOP => anyhow::anyhow!("a part of it turned into a symlink"),
            errno => errno.into(),
        })
        .with_context(|| format!("cannot open the subPath {}", real.display()))
}

fn create(real: &Path, volume: &Path) -> rustix::io::Result<OwnedFd> {
    let mode = Mode::from_raw_mode(rustix::fs::stat(volume)?.st_mode);
    let mut folder = open("/".as_ref())?;
    for name in real.iter().skip(1).map(Path::new) {
        folder = match open_below(&folder, name) {
            Err(Errno::NOENT) => {
                let made = rustix::fs::mkdirat(&folder, name, mode);
                made.or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })?;
                let new = open_below(&folder, name)?;
                if made.is_ok()
                    && rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(&new)?.st_mode)
                        .is_dir()
                {
                    // The kubelet fails here once, and at its next try takes the folder as it is.
                    rustix::fs::chmod(fd_path(&new), mode).or_debug("set a new subPath's mode");
                }
                new
            }
            opened => opened?,
        };
    }
    Ok(folder)
}

fn open_below(folder: impl std::os::fd::AsFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    rustix::fs::openat2(folder, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_symlink_swapped_in_after_the_check_is_not_followed() {
        let scratch = tempfile::tempdir().unwrap();
        let (volume, outside) = (scratch.path().join("volume"), scratch.path().join("outside"));
        fs::create_dir_all(volume.join("a")).unwrap();
        fs::create_dir(&outside).unwrap();
        let files = NodeFiles::of_host("/node".into(), "/claims".into());
        let checked = ["a", "a/new"].map(|sub_path| resolve(&files, &volume, sub_path).unwrap());

        fs::remove_dir(volume.join("a")).unwrap();
        symlink(&outside, volume.join("a")).unwrap();
        for real in checked {
            let error = open_or_create(&real, &volume).unwrap_err();
            assert!(format!("{error:#}").contains("turned into a symlink"));
        }
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
        assert!(resolve(&files, &volume, "a").is_err());
    }
}
