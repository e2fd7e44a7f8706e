//! Turns an image's layer blobs into folders in the store.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::mount::MountFlags;

use super::compression::{BUFFER_SIZE, decompress};
use super::digest::{Digest, Hashing};
use super::oci::{Configuration, Platform};
use super::scratch::Scratch;
use super::store::{LAYERS, Record, Store};
use super::tree::{FOLDER_MODE, Tree};
use super::{Image, unpack};
use crate::linux::{fd_path, mount};
use crate::report;

/// The most layers that are stacked rather than flattened. This many folder names of this length
/// fit in a mount's 4096 bytes of options, with room to spare.
const STACK_LIMIT: usize = 128;
const NAME_LENGTH: usize = 24;

/// An image on its way into the store.
pub struct Install {
    image: Image,
    diff_ids: Vec<Digest>,
    missing: VecDeque<Missing>,
}

/// A folder that this install has the sole right to make.
struct Missing {
    /// Its place in the image's stack.
    position: usize,
    /// The blobs that are still to go into it: one, or all if the image is flattened.
    blobs: Range<usize>,
    scratch: Scratch,
}

impl Install {
    /// Starts an install. It waits for others who are unpacking the same layers.
    pub fn begin(store: &Store, configuration: Configuration) -> Result<Self> {
        let Configuration { id, platform, config, diff_ids } = configuration;
        check_platform(&platform)?;
        drop(store.lock()?);
        // overlayfs cannot write its whiteouts to another overlayfs.
        let can_stack = (1..=STACK_LIMIT).contains(&diff_ids.len())
            && !mount::is_on_overlayfs(&store.folder(LAYERS))?;
        let layers = folder_names(&diff_ids, can_stack);
        // The record comes first, so that `prune` spares the layers from now on.
        let image = store.hold_or_add(&id, &Record { layers, config })?;
        let is_flat = image.layers.len() != diff_ids.len();
        let mut missing = VecDeque::new();
        // Everyone claims from the bottom up, so no two can wait for each other.
        for (position, folder) in image.layers.iter().enumerate() {
            if folder.exists() {
                continue;
            }
            let scratch = store.claim(&folder.file_name().unwrap_or_default().to_string_lossy())?;
            if !folder.exists() {
                fs::create_dir(content(&scratch))?;
                rustix::fs::chmod(content(&scratch), FOLDER_MODE)?;
                let blobs = if is_flat { 0..diff_ids.len() } else { position..position + 1 };
                missing.push_back(Missing { position, blobs, scratch });
            }
        }
        Ok(Self { image, diff_ids, missing })
    }

    /// The numbers of the blobs that `add` needs, in the order that it needs them.
    pub fn wanted(&self) -> Vec<usize> {
        self.missing.iter().flat_map(|folder| folder.blobs.clone()).collect()
    }

    /// Unpacks the next wanted blob.
    pub fn add(&mut self, blob: impl Read) -> Result<()> {
        let folder = self.missing.front_mut().context("no layer is missing")?;
        let number = folder.blobs.next().context("no layer is missing")?;
        let tree = stack(&self.image.layers[..folder.position], &folder.scratch)?;
        let mut tar = Hashing::new(decompress(blob)?);
        unpack::apply(&tree, BufReader::with_capacity(BUFFER_SIZE, &mut tar))?;
        self.diff_ids[number].check(&tar.finish()?).context("unpacked")?;
        drop(tree);
        self.publish_complete()
    }

    pub fn finish(mut self) -> Result<Image> {
        self.publish_complete()?;
        ensure!(self.missing.is_empty(), "a layer is missing");
        Ok(self.image)
    }

    fn publish_complete(&mut self) -> Result<()> {
        let Some(folder) = self.missing.pop_front_if(|folder| folder.blobs.is_empty()) else {
            return Ok(());
        };
        let (source, target) = (content(&folder.scratch), &self.image.layers[folder.position]);
        // One call for the whole file system is far quicker than an fsync for each file.
        let publish = || -> io::Result<()> {
            rustix::fs::syncfs(File::open(&source)?)?;
            fs::rename(&source, target)
        };
        publish().with_context(|| format!("cannot write {}", target.display()))
    }
}

fn check_platform(platform: &Platform) -> Result<()> {
    let own = Platform::own();
    ensure!(platform.os.is_empty() || platform.os == own.os, "it is for {platform}, not for {own}");
    if !platform.architecture.is_empty() && platform.architecture != own.architecture {
        report::warning(format!("the image is for {platform}, but this machine is {own}"));
    }
    Ok(())
}

/// Returns the names of an image's layer folders. What a layer unpacks to depends on those below
/// it, so a folder is named after them all.
fn folder_names(diff_ids: &[Digest], can_stack: bool) -> Vec<String> {
    let mut chain: Vec<Digest> = Vec::new();
    for id in diff_ids {
        chain.push(chain.last().map_or(id.clone(), |below| Digest::of(format!("{below} {id}"))));
    }
    if !can_stack {
        chain = vec![Digest::of(format!("flat {}", chain.last().map_or("", Digest::hex)))];
    }
    chain.iter().map(|id| id.hex()[..NAME_LENGTH].to_owned()).collect()
}

fn content(scratch: &Scratch) -> PathBuf {
    scratch.path().join("content")
}

/// A tree that shows `lowers`, and whose changes go to the scratch folder's content.
fn stack(lowers: &[PathBuf], scratch: &Scratch) -> Result<Tree> {
    if lowers.is_empty() {
        return Ok(Tree::open(&content(scratch))?);
    }
    let (work, merged) = (scratch.path().join("work"), scratch.path().join("merged"));
    fs::create_dir(&work)?;
    fs::create_dir(&merged)?;
    // A descriptor's path is short, and has no comma or colon to escape.
    let name = |folder: &File| fd_path(folder).display().to_string();
    let open = |path: &Path| File::open(path).with_context(|| format!("cannot open {path:?}"));
    let lowers = lowers.iter().rev().map(|lower| open(lower)).collect::<Result<Vec<_>>>()?;
    let (upper, work) = (open(&content(scratch))?, open(&work)?);
    // With any of these features, the result would not stand as a lower folder of another mount.
    let options = format!(
        "lowerdir={},upperdir={},workdir={},index=off,metacopy=off,redirect_dir=off",
        Vec::from_iter(lowers.iter().map(name)).join(":"),
        name(&upper),
        name(&work),
    );
    mount::new("overlay", &merged, MountFlags::NODEV | MountFlags::NOEXEC, options.as_bytes())
        .context("unpacking needs the right to mount, and --root on a local file system")?;
    // From here on the mount lives only in the descriptor, and ends with it.
    let tree = Tree::open(&merged);
    mount::detach(&merged)?;
    Ok(tree?)
}
