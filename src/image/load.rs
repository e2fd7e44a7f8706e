//! Loads OCI archives, OCI layout folders and the archives of `docker save`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::archive::Archive;
use super::digest::{Digest, Hashing};
use super::install::Install;
use super::oci::{self, Configuration, Descriptor, Document, NESTING_LIMIT};
use super::progress;
use super::reference::{Reference, Version};
use super::store::{Store, Tag};

const WHOLE_NAME: &str = "io.containerd.image.name";
const NAME_OR_TAG: &str = "org.opencontainers.image.ref.name";

/// The size above which a load is announced. A smaller image is loaded before anyone wonders.
const WORTH_A_NOTICE: u64 = 100 << 20;

/// An image as an archive describes it.
#[derive(Clone)]
struct Listed {
    /// A whole name, or in an OCI layout often just a tag.
    label: Option<String>,
    digests: Vec<Digest>,
    config: Blob,
    layers: Vec<Blob>,
}

#[derive(Clone)]
struct Blob {
    file: String,
    digest: Option<Digest>,
}

impl Store {
    /// Adds the images in an archive, a folder or `-`. `name` is for an image that has none, or
    /// replaces that of the only one.
    pub fn load(&self, path: &Path, name: Option<&str>) -> Result<Vec<Tag>> {
        super::require_root()?;
        let name = name.map(str::parse).transpose()?;
        let load = || -> Result<Vec<Tag>> {
            let archive = Archive::open(path, self)?;
            let images = assign_names(list(&archive)?, name)?;
            let load_one = |(name, image): &(Reference, Listed)| {
                self.load_image(&archive, name, image).with_context(|| format!("image {name}"))
            };
            images.iter().map(load_one).collect()
        };
        load().with_context(|| format!("cannot load {}", path.display()))
    }

    fn load_image(&self, archive: &Archive, name: &Reference, listed: &Listed) -> Result<Tag> {
        if let Version::Digest(digest) = &name.version {
            ensure!(listed.digests.contains(digest), "its manifest does not have that digest");
        }
        let configuration =
            Configuration::parse(&listed.config.read(archive)?, listed.layers.len())?;
        let id = configuration.id.clone();
        let mut install = Install::begin(self, configuration)?;
        let files = listed.layers.iter().filter_map(|layer| archive.file(&layer.file).ok());
        let size = files.map(|file| file.limit()).sum();
        if size > WORTH_A_NOTICE && !install.wanted().is_empty() {
            progress::announce("loading", name, size);
        }
        for number in install.wanted() {
            let layer = &listed.layers[number];
            let open = |doing| {
                let file = archive.file(&layer.file)?;
                let bar = progress::bar(&format!("layer {}", number + 1), file.limit());
                anyhow::Ok(bar.with_message(doing).wrap_read(file))
            };
            let mut add = || -> Result<()> {
                if let Some(digest) = &layer.digest {
                    digest.check(&Hashing::new(open("checking")?).finish()?)?;
                }
                install.add(open("unpacking")?)
            };
            add().with_context(|| format!("layer {}", layer.file))?;
        }
        let _held = install.finish()?;
        let digests = listed.digests.clone();
        let tag = Tag { name: name.to_string(), id, digests, size, loaded: true };
        self.tag(&tag)?;
        Ok(tag)
    }
}

impl Blob {
    fn of(descriptor: &Descriptor) -> Self {
        let digest = descriptor.digest.clone();
        Self { file: format!("blobs/sha256/{}", digest.hex()), digest: Some(digest) }
    }

    /// Describes a blob by its file name. Docker gives only file names, but most of them are
    /// digests.
    fn named(file: String) -> Self {
        let hex = file.strip_prefix("blobs/sha256/").or(file.strip_suffix(".json"));
        Self { digest: hex.and_then(|hex| format!("sha256:{hex}").parse().ok()), file }
    }

    fn read(&self, archive: &Archive) -> Result<Vec<u8>> {
        let content = archive.document(&self.file)?;
        if let Some(digest) = &self.digest {
            digest.check(&Digest::of(&content)).with_context(|| self.file.clone())?;
        }
        Ok(content)
    }
}

impl Listed {
    fn name(&self) -> Option<&str> {
        self.label.as_deref().filter(|label| label.contains(['/', ':']))
    }
}

/// Lists the images in an archive. Docker 25 and later write both tables. OCI's has the digests,
/// but not always the names.
fn list(archive: &Archive) -> Result<Vec<Listed>> {
    let oci = archive.has("index.json").then(|| list_oci(archive).context("index.json"));
    let is_named = |images: &[Listed]| images.iter().all(|image| image.name().is_some());
    match oci {
        Some(Ok(images)) if !images.is_empty() && is_named(&images) => Ok(images),
        _ if archive.has("manifest.json") => list_docker(archive).context("manifest.json"),
        Some(images) => images,
        None => bail!(
            "it has neither index.json nor manifest.json; make it with `docker save`, \
             `podman save` or `skopeo copy`"
        ),
    }
}

fn list_oci(archive: &Archive) -> Result<Vec<Listed>> {
    let Document::Index(entries) = Document::parse(&archive.document("index.json")?)? else {
        bail!("it is not an index");
    };
    // Entries with one label and different platforms are one image.
    let mut groups: Vec<(Option<String>, Vec<Descriptor>)> = Vec::new();
    for entry in entries {
        let whole = |name: &String| {
            if name.contains(['/', ':']) { name.clone() } else { format!("{name}:latest") }
        };
        let label = entry
            .annotations
            .get(WHOLE_NAME)
            .map(whole)
            .or(entry.annotations.get(NAME_OR_TAG).cloned());
        match groups.iter_mut().find(|(other, _)| *other == label && entry.platform.is_some()) {
            Some((_, group)) => group.push(entry),
            None => groups.push((label, vec![entry])),
        }
    }
    groups.into_iter().map(|(label, entries)| descend(archive, label, entries)).collect()
}

fn descend(
    archive: &Archive,
    label: Option<String>,
    mut entries: Vec<Descriptor>,
) -> Result<Listed> {
    let mut digests = Vec::new();
    while digests.len() <= NESTING_LIMIT {
        let entry = oci::choose(&entries)?;
        digests.push(entry.digest.clone());
        match Document::parse(&Blob::of(entry).read(archive)?)? {
            Document::Index(inner) => entries = inner,
            Document::Manifest(manifest) => {
                let layers = manifest.layers.iter().map(Blob::of).collect();
                return Ok(Listed { label, digests, config: Blob::of(&manifest.config), layers });
            }
        }
    }
    bail!("its indexes nest more than {NESTING_LIMIT} deep")
}

fn list_docker(archive: &Archive) -> Result<Vec<Listed>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Saved {
        config: String,
        #[serde(default, deserialize_with = "oci::nullable")]
        repo_tags: Vec<String>,
        #[serde(default, deserialize_with = "oci::nullable")]
        layers: Vec<String>,
    }
    let mut images = Vec::new();
    for saved in serde_json::from_slice::<Vec<Saved>>(&archive.document("manifest.json")?)? {
        let layers = saved.layers.into_iter().map(Blob::named).collect();
        let config = Blob::named(saved.config);
        let image = Listed { label: None, digests: Vec::new(), config, layers };
        if saved.repo_tags.is_empty() {
            images.push(image.clone());
        }
        for name in saved.repo_tags {
            let name = name.parse::<Reference>()?.to_string();
            images.push(Listed { label: Some(name), ..image.clone() });
        }
    }
    Ok(images)
}

fn assign_names(images: Vec<Listed>, given: Option<Reference>) -> Result<Vec<(Reference, Listed)>> {
    let first = images.first().context("it holds no image")?;
    if let Some(given) = &given {
        let has_given_tag = |image: &&Listed| matches!(&given.version, Version::Tag(tag) if image.label.as_ref() == Some(tag));
        let is_one_image = images.iter().all(|image| image.config.file == first.config.file);
        if let Some(image) = images.iter().find(has_given_tag).or(is_one_image.then_some(first)) {
            return Ok(vec![(given.clone(), image.clone())]);
        }
        ensure!(
            images.iter().filter(|image| image.name().is_none()).count() == 1,
            "it holds several images, and --name does not single one out by its tag"
        );
    }
    let name = |image: Listed| match (image.name(), &given, &image.label) {
        (Some(name), ..) => Ok((name.parse()?, image)),
        (None, Some(given), _) => Ok((given.clone(), image)),
        (None, None, tag) => bail!(
            "it holds an image without a name; give one, as in --name localhost/app:{}",
            tag.as_deref().unwrap_or("test")
        ),
    };
    images.into_iter().map(name).collect()
}
