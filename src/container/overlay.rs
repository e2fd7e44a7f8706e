//! An image's layers as one file system.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::MountFlags;

use crate::image::Image;
use crate::linux::{fd_path, mount, remove};

pub const UPPER: &str = "upper";
const WORK: &str = "work";

/// Mounts the image on the new folder `target`, with its changes kept in `scratch`.
pub fn mount_writable(image: &Image, scratch: &Path, target: &Path) -> Result<()> {
    let (upper, work) = (scratch.join(UPPER), scratch.join(WORK));
    for folder in [&upper, &work, target] {
        fs::create_dir(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }
    // The upper folder gives `/` its owner and mode.
    let top = fs::metadata(image.layers.last().context("the image has no layers")?)?;
    std::os::unix::fs::chown(&upper, Some(top.uid()), Some(top.gid()))?;
    fs::set_permissions(&upper, top.permissions())?;

    let mut options = Options::lower(image.layers.iter().rev())?;
    options.push(",upperdir=", &upper)?;
    options.push(",workdir=", &work)?;
    // Without `volatile`, which came with Linux 5.10, the unmount syncs the whole disk.
    let volatile = [&options.text[..], b",volatile"].concat();
    mount::new("overlay", target, MountFlags::empty(), &volatile)
        .or_else(|_| mount::new("overlay", target, MountFlags::empty(), &options.text))
        .context("the state folder needs a file system that overlayfs can use, such as ext4, xfs or tmpfs; choose one with --root")
}

/// Mounts the image, read-only, on the empty folder `target`.
pub fn mount_image(image: &Image, target: &Path) -> Result<()> {
    if let [only] = &image.layers[..] {
        // With no upper folder, overlayfs wants two layers. The empty target is the second.
        let options = Options::lower([only, &target.to_owned()])?;
        return mount::new("overlay", target, MountFlags::RDONLY, &options.text);
    }
    mount::new(
        "overlay",
        target,
        MountFlags::RDONLY,
        &Options::lower(image.layers.iter().rev())?.text,
    )
}

pub fn remove_scratch(scratch: &Path) -> Result<()> {
    remove::tree(&scratch.join(UPPER))?;
    remove::tree(&scratch.join(WORK))
}

/// Mount options that name folders by descriptor. That needs no escaping of `,` and `:`, and fits
/// over 200 layers in the one page that options may take.
#[derive(Default)]
struct Options {
    text: Vec<u8>,
    folders: Vec<OwnedFd>,
}

impl Options {
    fn lower<'a>(top_first: impl IntoIterator<Item = &'a PathBuf>) -> Result<Self> {
        let mut options = Self::default();
        for layer in top_first {
            options.push(if options.text.is_empty() { "lowerdir=" } else { ":" }, layer)?;
        }
        Ok(options)
    }

    fn push(&mut self, prefix: &str, folder: &Path) -> Result<()> {
        let folder = mount::open_path(folder)
            .with_context(|| format!("cannot open {}", folder.display()))?;
        self.text.extend(prefix.as_bytes());
        self.text.extend(fd_path(&folder).as_os_str().as_bytes());
        self.folders.push(folder);
        anyhow::ensure!(self.text.len() < 4080, "the image has too many layers; squash it");
        Ok(())
    }
}
