//! The store's files: tags name records, and records list layers.
//!
//! A tag is written last, so all that it leads to is whole. Reading takes no lock but a shared one
//! on the record, which keeps `prune` away from it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::reference::{Reference, Version};
use super::scratch::{self, Scratch};
use super::{Config, Image};
use crate::report;
use crate::state::{self, Keep};

pub const TAGS: &str = "tags";
pub const RECORDS: &str = "records";
pub const LAYERS: &str = "layers";
pub const PINS: &str = "pins";
pub const SCRATCH: &str = "scratch";

/// The images below one state folder, shared by all processes that use it.
#[derive(Clone, Debug)]
pub struct Store {
    path: Arc<Path>,
}

/// What the user can do about a tag or a record that cannot be read.
pub(super) const CURE: &str = "pull or load the image again";

/// A name, and the image that it stands for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tag {
    pub name: String,
    pub id: Digest,
    /// The digests of the indexes and the manifest that lead to the image, outermost first.
    pub digests: Vec<Digest>,
    /// The bytes in its layers, as they were pulled or loaded.
    pub size: u64,
    /// Whether it came from an archive rather than a registry.
    pub loaded: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub layers: Vec<String>,
    pub config: Config,
}

impl Store {
    pub fn new(root: &state::Root) -> Self {
        Self { path: root.images().into() }
    }

    /// Every name in the store, in order.
    pub fn list(&self) -> Result<Vec<Tag>> {
        let mut tags = Vec::new();
        for file in self.names_in(TAGS)?.iter().filter(|file| !file.starts_with('.')) {
            match read_tag(&self.folder(TAGS).join(file)) {
                Ok(tag) => tags.extend(tag),
                Err(error) => report::warning(error),
            }
        }
        tags.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(tags)
    }

    /// Removes a name, or all names of the image with this id, and returns them. The layers stay
    /// until `prune`.
    pub fn untag(&self, name_or_id: &str) -> Result<Vec<String>> {
        let _lock = self.lock()?;
        let mut tags = match name_or_id.parse::<Reference>() {
            Ok(reference) if self.tag_path(&reference.to_string()).exists() => {
                vec![reference.to_string()]
            }
            Ok(reference) => self.tags_by_digest(&reference)?.map(|tag| tag.name).collect(),
            Err(_) => Vec::new(),
        };
        let id = name_or_id.strip_prefix("sha256:").unwrap_or(name_or_id);
        if tags.is_empty() && id.len() >= 12 {
            let with_id = self.list()?.into_iter().filter(|tag| tag.id.hex().starts_with(id));
            tags.extend(with_id.map(|tag| tag.name));
        }
        ensure!(
            !tags.is_empty(),
            "image {name_or_id} is not in the store; see `mountlet image ls`"
        );
        for name in &tags {
            fs::remove_file(self.tag_path(name))
                .with_context(|| format!("cannot remove {name}"))?;
        }
        self.sync(TAGS)?;
        Ok(tags)
    }

    pub(super) fn find(&self, reference: &Reference) -> Result<Option<(Tag, Image)>> {
        let mut previous = None;
        loop {
            let tag = match read_tag(&self.tag_path(&reference.to_string()))? {
                None => self.tags_by_digest(reference)?.next(),
                tag => tag,
            };
            let Some(tag) = tag.filter(|tag| previous.as_ref() != Some(tag)) else {
                return Ok(None);
            };
            if let Some(image) = self.hold(&tag.id)? {
                return Ok(Some((tag, image)));
            }
            // The tag has moved since it was read, and its old image is gone.
            previous = Some(tag);
        }
    }

    /// The tags of the same repository that were reached through the reference's digest.
    fn tags_by_digest(&self, reference: &Reference) -> Result<impl Iterator<Item = Tag>> {
        let Version::Digest(digest) = &reference.version else { return Ok(Vec::new().into_iter()) };
        let mut tags = self.list()?;
        tags.retain(|tag| {
            let is_sibling = |other: Reference| {
                other.registry == reference.registry && other.repository == reference.repository
            };
            tag.digests.contains(digest) && tag.name.parse().is_ok_and(is_sibling)
        });
        Ok(tags.into_iter())
    }

    /// Opens an image's record. Unless a tag names it, some of its layers may be missing.
    pub(super) fn hold(&self, id: &Digest) -> Result<Option<Image>> {
        let path = self.folder(RECORDS).join(id.hex());
        let read = || -> io::Result<Option<(File, Vec<u8>)>> {
            let Some(mut file) = if_present(File::open(&path))? else { return Ok(None) };
            file.lock_shared()?;
            let mut json = Vec::new();
            file.read_to_end(&mut json)?;
            Ok(scratch::is_at(&file, &path).then_some((file, json)))
        };
        let read = read().with_context(|| format!("cannot read {}", path.display()))?;
        let Some((file, json)) = read else { return Ok(None) };
        let Record { layers, config } = state::record::decode(&path, &json, CURE)?;
        let layers = layers.iter().map(|name| self.folder(LAYERS).join(name)).collect();
        let (id, store) = (id.to_string(), self.clone());
        Ok(Some(Image { id, layers, config, store, _hold: Arc::new(file) }))
    }

    /// Holds an image's record, which is written first if there is none.
    pub(super) fn hold_or_add(&self, id: &Digest, record: &Record) -> Result<Image> {
        let _lock = self.lock()?;
        if let Ok(Some(image)) = self.hold(id) {
            return Ok(image);
        }
        let path = self.folder(RECORDS).join(id.hex());
        state::record::write(&path, record, Keep::Reboot)?;
        self.hold(id)?.with_context(|| format!("{} has vanished", path.display()))
    }

    /// Names an image, which the caller holds and has unpacked.
    pub(super) fn tag(&self, tag: &Tag) -> Result<()> {
        let path = self.tag_path(&tag.name);
        let lock = self.lock()?;
        let old = read_tag(&path).unwrap_or_default();
        if old.as_ref() != Some(tag) {
            self.sync(LAYERS)?;
            state::record::write(&path, tag, Keep::Reboot)?;
        }
        drop(lock);
        if old.is_some_and(|old| old.id != tag.id) {
            self.prune().map(drop).unwrap_or_else(report::warning);
        }
        Ok(())
    }

    /// Shuts out others who change tags or records, or prune. Never held for long.
    pub(super) fn lock(&self) -> Result<File> {
        let is_new = !self.folder(TAGS).exists();
        for name in [TAGS, RECORDS, LAYERS, PINS, SCRATCH] {
            state::create_private_dir(&self.folder(name))?;
        }
        let lock = || -> io::Result<File> {
            let folder = File::open(&self.path)?;
            if is_new {
                folder.sync_all()?;
            }
            folder.lock().map(|()| folder)
        };
        lock().with_context(|| format!("cannot lock {}", self.path.display()))
    }

    /// Waits for, and takes, the scratch folder of this name.
    pub(super) fn claim(&self, name: &str) -> Result<Scratch> {
        Scratch::claim(self.folder(SCRATCH).join(name))
    }

    pub(super) fn new_scratch(&self) -> Result<Scratch> {
        self.claim(&uuid::Uuid::new_v4().to_string())
    }

    pub(super) fn folder(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub(super) fn names_in(&self, folder: &str) -> Result<Vec<String>> {
        let path = self.folder(folder);
        let list = || -> io::Result<Vec<String>> {
            let entries = if_present(fs::read_dir(&path))?.into_iter().flatten();
            entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
        };
        list().with_context(|| format!("cannot list {}", path.display()))
    }

    /// Makes the names in a folder survive a loss of power.
    pub(super) fn sync(&self, folder: &str) -> Result<()> {
        let path = self.folder(folder);
        File::open(&path)
            .and_then(|folder| folder.sync_all())
            .with_context(|| format!("cannot write {} to disk", path.display()))
    }

    /// Returns the path of a tag's file. The name is hashed, as it can be longer than a file's.
    fn tag_path(&self, name: &str) -> PathBuf {
        self.folder(TAGS).join(Digest::of(name).hex())
    }
}

pub(super) fn read_tag(path: &Path) -> Result<Option<Tag>> {
    state::record::read(path, CURE)
}

pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
