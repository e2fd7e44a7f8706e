//! A pod's volumes, laid out on the node as the kubelet lays them out.
//!
//! Setting a volume up may be repeated, and tearing down needs only what is in the pod's folder, so
//! both can be taken up again after a crash.

mod atomic;
mod bind;
mod claim;
pub mod csi;
pub mod downward;
mod empty_dir;
pub mod escape;
mod files;
mod host_path;
pub mod local;
mod network;
mod ownership;
mod projected;
mod sub_path;
pub mod utility;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{self as api, Pod, PodSpec, Secret};
use serde::{Deserialize, Serialize};
use tokio_util::task::TaskTracker;

pub use bind::{Planned, arrange, check_propagation};
pub use claim::{claim_name, requested_size};
pub use files::{KUBELET_DIR, NodeFiles};

use crate::image::{self, Image, Logins, PullPolicy};
use crate::linux::{mount, remove};
use crate::manifest::{Key, Kind, Resource};
use crate::state::Keep;
use crate::store::Store;

/// What volumes need of their node.
pub struct VolumeContext {
    pub name: String,
    pub files: NodeFiles,
    pub store: Arc<Store>,
    pub images: image::Store,
    pub drivers: Arc<csi::Drivers>,
    pub mount_pods: Box<dyn utility::MountPods>,
    /// What records have to survive.
    pub keep: Keep,
    /// An id that changes whenever the node has lost its mounts, as in a reboot.
    pub boot: String,
}

/// A volume that is ready for containers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    /// The volume's path, as the node sees it. For a raw block volume, it is the device.
    pub path: PathBuf,
    /// Whether it is read-only whatever a container asks for.
    pub read_only: bool,
    content: Content,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Content {
    /// Files that a pod may write to.
    Ordinary,
    /// A mount by a utility, which can vanish when its daemon dies.
    Share,
    /// Files that mountlet writes, from objects.
    Projected,
    Image,
}

impl Volume {
    fn ordinary(path: PathBuf, read_only: bool) -> Self {
        Self { path, read_only, content: Content::Ordinary }
    }
}

/// The volumes of one pod.
#[derive(Clone)]
pub struct Volumes {
    pub node: Arc<VolumeContext>,
    pub pod: Arc<Pod>,
    /// The pod's blocking work. It goes on when its caller is cancelled, so teardown waits for it.
    pub work: TaskTracker,
}

impl Volumes {
    pub async fn set_up(&self, volume: &api::Volume) -> Result<Volume> {
        let name = volume.name.clone();
        if let Some(source) = volume.empty_dir.clone() {
            self.blocking(move |pod| empty_dir::set_up(pod, &name, &source)).await
        } else if let Some(source) = volume.host_path.clone() {
            self.blocking(move |pod| host_path::set_up(&pod.node.files, &source, false)).await
        } else if let Some(projection) = projected::Projection::of(volume) {
            self.blocking(move |pod| projection.set_up(pod)).await
        } else if let Some(source) = &volume.image {
            self.set_up_image(name, source).await
        } else if let Some(source) = &volume.csi {
            csi::publish_inline(self, &name, source, csi::Attempt::SetUp).await
        } else if let Some(share) = network::Share::inline(&self.pod, volume) {
            share.set_up(self).await
        } else if claim_name(&self.pod, volume).is_some() {
            claim::set_up(self, volume, csi::Attempt::SetUp).await
        } else {
            bail!("this kind of volume is not supported; use a csi volume")
        }
    }

    async fn set_up_image(&self, name: String, source: &api::ImageVolumeSource) -> Result<Volume> {
        let reference = source.reference.as_deref().unwrap_or_default();
        let image = self.image(reference, source.pull_policy.as_deref()).await?;
        self.blocking(move |pod| {
            let folder = pod.dir("image", &name);
            let path = folder.join("mount");
            let target = pod.node.files.create_dir(&path, 0o755)?;
            if !mount::is_mount_point(&target)? {
                image.pin(&pod.node.files.locate(&folder))?;
                crate::container::mount_image(&image, &target)?;
            }
            Ok(Volume { path, read_only: true, content: Content::Image })
        })
        .await
    }

    /// Gets an image with the pod's pull secrets and the node's login. A secret that is missing is
    /// skipped, as by the kubelet.
    pub async fn image(&self, reference: &str, policy: Option<&str>) -> Result<Image> {
        let login = |name: &str| {
            let secret = self.node.store.get::<Secret>(self.pod.namespace(), name)?;
            let data = secret.data.as_ref()?;
            Some(data.get(".dockerconfigjson").or(data.get(".dockercfg"))?.0.clone())
        };
        let names = || self.spec().image_pull_secrets.iter().flatten().map(|it| it.name.as_str());
        let logins = Logins {
            secrets: names().filter_map(login).collect(),
            kubelet_file: Some(self.node.files.real(&Path::new(KUBELET_DIR).join("config.json"))?),
        };
        let image = self.node.images.get(reference, PullPolicy::of(policy), &logins).await;
        match names().find(|name| login(name).is_none()) {
            Some(name) => image.with_context(|| {
                format!("the pull secret {name} is missing, or has no key .dockerconfigjson")
            }),
            None => image,
        }
    }

    /// Returns the objects that volumes are made from. `None` if no volume has to follow changes.
    pub fn projected_objects(&self) -> Option<Vec<Key>> {
        let projections = Vec::from_iter(self.used().filter_map(projected::Projection::of));
        let objects = projections.iter().flat_map(|each| each.objects(self.pod.namespace()));
        (!projections.is_empty()).then(|| objects.collect())
    }

    /// Brings the volumes that are made from objects up to date. One that fails keeps its content.
    pub async fn refresh(&self) -> Result<()> {
        self.blocking(|pod| {
            let projections = pod.used().filter_map(projected::Projection::of);
            let results: Vec<_> = projections.map(|each| each.set_up(pod).map(drop)).collect();
            results.into_iter().collect()
        })
        .await
    }

    /// The CSI driver behind a volume, if there is one.
    pub fn driver_of(&self, volume: &api::Volume) -> Option<String> {
        let persistent = || claim::bound_volume(self, volume).ok()?.spec.clone()?.csi;
        volume
            .csi
            .as_ref()
            .map(|inline| inline.driver.clone())
            .or_else(|| Some(persistent()?.driver))
    }

    /// Returns the Secret that a CSI volume is published with.
    pub fn publish_secret(&self, volume: &api::Volume) -> Option<Key> {
        if let Some(inline) = &volume.csi {
            let name = &inline.node_publish_secret_ref.as_ref()?.name;
            return Some(Key::new(Kind::Secret, self.pod.namespace(), name));
        }
        let source = claim::bound_volume(self, volume).ok()?.spec.clone()?.csi?;
        let secret = source.node_publish_secret_ref?;
        Some(Key::new(Kind::Secret, &secret.namespace?, &secret.name?))
    }

    pub fn needs_republish(&self, volume: &api::Volume) -> bool {
        let settings =
            self.driver_of(volume).and_then(|driver| csi::settings(&self.node.store, &driver));
        settings.is_some_and(|settings| settings.requires_republish == Some(true))
    }

    pub async fn republish(&self, volume: &api::Volume) -> Result<()> {
        match &volume.csi {
            Some(inline) => {
                csi::publish_inline(self, &volume.name, inline, csi::Attempt::Republish)
                    .await
                    .map(drop)
            }
            None => claim::set_up(self, volume, csi::Attempt::Republish).await.map(drop),
        }
    }

    /// Does this node's step of the expansion of a claim's volume, which is `published`.
    pub async fn expand(&self, volume: &api::Volume, published: &Volume, bytes: i64) -> Result<()> {
        csi::expand_on_node(self, &*claim::bound_volume(self, volume)?, published, bytes).await
    }

    /// Undoes the volumes that others serve. No container may be running.
    pub async fn release(&self) -> Result<()> {
        csi::unpublish_all(self).await?;
        network::unmount_all(self).await
    }

    /// Removes the pod's folder, with the other volumes. Comes after [`Volumes::release`].
    pub async fn remove(&self) -> Result<()> {
        self.blocking(|pod| remove::tree(&pod.node.files.locate(&pod.pod_dir()))).await
    }

    /// Returns the volumes that some container names. The kubelet sets up only those.
    pub fn used(&self) -> impl Iterator<Item = &api::Volume> {
        let is_used = |volume: &&api::Volume| {
            containers(self.spec()).any(|container| {
                container.volume_mounts.iter().flatten().any(|mount| mount.name == volume.name)
                    || container
                        .volume_devices
                        .iter()
                        .flatten()
                        .any(|each| each.name == volume.name)
            })
        };
        self.spec().volumes.iter().flatten().filter(is_used)
    }

    pub fn spec(&self) -> &PodSpec {
        spec_of(&self.pod)
    }

    /// The pod's folder, as the node sees it.
    pub fn pod_dir(&self) -> PathBuf {
        Path::new(KUBELET_DIR).join("pods").join(self.pod.uid())
    }

    fn dir(&self, plugin: &str, name: &str) -> PathBuf {
        self.pod_dir().join(format!("volumes/kubernetes.io~{plugin}/{name}"))
    }

    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let volumes = self.clone();
        self.work.spawn_blocking(move || work(&volumes)).await?
    }
}

/// Returns a pod's spec. A pod that passed validation has one.
pub fn spec_of(pod: &Pod) -> &PodSpec {
    static EMPTY: std::sync::LazyLock<PodSpec> = std::sync::LazyLock::new(PodSpec::default);
    pod.spec.as_ref().unwrap_or(&EMPTY)
}

/// Returns the init containers, then the others.
pub fn containers(spec: &PodSpec) -> impl Iterator<Item = &api::Container> {
    spec.init_containers.iter().flatten().chain(&spec.containers)
}
