//! Pulls an image: finds its manifest, and unpacks each missing layer while the next ones download.

use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{StreamExt, stream};
use indicatif::ProgressBar;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::credentials::{self, Credential, Logins};
use super::digest::Digest;
use super::install::Install;
use super::oci::{self, Configuration, DOCUMENT_LIMIT, Document, Manifest, NESTING_LIMIT};
use super::reference::{LOCAL_ONLY, Reference, Version};
use super::registry::{Refusal, Registry};
use super::scratch::Scratch;
use super::store::{Store, Tag};
use super::{Image, progress};

/// How many blobs of one image download at once. It is also the most that lie on disk, waiting to
/// be unpacked.
const PARALLEL_DOWNLOADS: usize = 3;
/// The limit on pulls at once. A pull that waits for a lock takes up a thread, and the lock's owner
/// must still find one.
static PULLS: Semaphore = Semaphore::const_new(16);

impl Store {
    /// Pulls an image from its registry.
    pub(super) async fn pull_reference(
        &self,
        reference: &Reference,
        logins: &Logins,
    ) -> Result<Image> {
        ensure!(
            reference.registry != LOCAL_ONLY,
            "{LOCAL_ONLY}/ names no registry; add the image with `mountlet image load FILE`"
        );
        let mut registry = Registry::connect(reference).await?;
        let (name, logins) = (reference.clone(), logins.clone());
        let candidates = spawn_blocking(move || credentials::candidates(&name, &logins)).await?;
        let has_credentials = candidates.iter().any(|found| *found != Credential::Anonymous);
        let version = match &reference.version {
            Version::Tag(tag) => tag.clone(),
            Version::Digest(digest) => digest.to_string(),
        };
        let mut first_refusal = None;
        for credential in candidates {
            registry.log_in_as(credential);
            // An entry that cannot be read is passed over, as a pull is its cure.
            if let Ok(Some((tag, image))) = self.find(reference)
                && !tag.loaded
                && registry.peek(&version).await?.is_some_and(|now| tag.digests.contains(&now))
            {
                return Ok(image);
            }
            match registry.manifest(&version).await {
                Ok(json) => return self.pull_from(Arc::new(registry), reference, json).await,
                Err(error) => _ = first_refusal.get_or_insert(error.downcast::<Refusal>()?),
            }
        }
        let refusal = first_refusal.context("no credentials were tried")?;
        let cure = match refusal.status.as_u16() {
            401 | 403 if has_credentials => "check the name, and the credentials for this registry",
            401 | 403 => {
                "check the name; if it is private, it needs a login for this registry in imagePullSecrets or from `docker login`"
            }
            _ => "check the name and the tag",
        };
        Err(anyhow!("{refusal}; {cure}"))
    }

    async fn pull_from(
        &self,
        registry: Arc<Registry>,
        reference: &Reference,
        json: Vec<u8>,
    ) -> Result<Image> {
        let (manifest, digests) = descend(&registry, reference, json).await?;
        let id = manifest.config.digest.clone();
        let size = manifest.layers.iter().fold(0, |sum, layer| layer.size.saturating_add(sum));
        let tag = Tag { name: reference.to_string(), id: id.clone(), digests, size, loaded: false };

        let _turn = PULLS.acquire().await?;
        let (store, name) = (self.clone(), id.hex().to_owned());
        let scratch = spawn_blocking(move || store.claim(&name)).await??;
        let held = self.hold(&id).unwrap_or_default();
        let image = match held.filter(|image| image.layers.iter().all(|layer| layer.exists())) {
            Some(image) => image,
            None => self.download(registry, reference, &manifest, &scratch).await?,
        };
        let store = self.clone();
        spawn_blocking(move || store.tag(&tag).map(|()| image)).await?
    }

    async fn download(
        &self,
        registry: Arc<Registry>,
        reference: &Reference,
        Manifest { config, layers }: &Manifest,
        scratch: &Scratch,
    ) -> Result<Image> {
        ensure!(config.size <= DOCUMENT_LIMIT, "its configuration exceeds {DOCUMENT_LIMIT} bytes");
        let file = registry.download(config, scratch.file()?, &ProgressBar::hidden()).await;
        let mut json = Vec::new();
        file.with_context(|| format!("configuration {}", config.digest))?.read_to_end(&mut json)?;
        let configuration = Configuration::parse(&json, layers.len())?;
        let store = self.clone();
        let mut install = spawn_blocking(move || Install::begin(&store, configuration)).await??;

        let wanted: Vec<_> = install.wanted().into_iter().map(|n| layers[n].clone()).collect();
        let bytes = wanted.iter().fold(0, |sum, layer| layer.size.saturating_add(sum));
        progress::announce("pulling", reference, bytes);
        // Tasks of their own, so that they go on while this one awaits an unpacking.
        let start = |layer: oci::Descriptor| {
            let (registry, file) = (registry.clone(), scratch.file());
            let bar = progress::bar(layer.digest.hex(), layer.size);
            let download =
                async move { anyhow::Ok((registry.download(&layer, file?, &bar).await?, bar)) };
            AbortOnDropHandle::new(tokio::spawn(download))
        };
        let mut downloads = stream::iter(wanted.clone()).map(start).buffered(PARALLEL_DOWNLOADS);
        for layer in &wanted {
            let place = || format!("layer {}", layer.digest);
            let (file, bar) = downloads.next().await.with_context(place)??.with_context(place)?;
            bar.set_message("unpacking");
            let add = spawn_blocking(move || install.add(file).map(|()| install));
            install = add.await?.with_context(place)?;
        }
        spawn_blocking(move || install.finish()).await?
    }
}

/// Follows indexes to this machine's manifest. Also returns the digests of all on the way.
async fn descend(
    registry: &Registry,
    reference: &Reference,
    mut json: Vec<u8>,
) -> Result<(Manifest, Vec<Digest>)> {
    let mut expected = match &reference.version {
        Version::Digest(digest) => digest.clone(),
        Version::Tag(_) => Digest::of(&json),
    };
    let mut digests = Vec::new();
    while digests.len() <= NESTING_LIMIT {
        expected.check(&Digest::of(&json)).context("manifest")?;
        digests.push(expected);
        match Document::parse(&json)? {
            Document::Manifest(manifest) => return Ok((manifest, digests)),
            Document::Index(entries) => expected = oci::choose(&entries)?.digest.clone(),
        }
        json = registry.manifest(&expected.to_string()).await?;
    }
    bail!("its indexes nest more than {NESTING_LIMIT} deep")
}
