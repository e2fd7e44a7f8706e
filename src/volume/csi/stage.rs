//! Attaching and staging: a volume's tie to one node, which lasts while any pod there holds it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, SecretReference};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::publish::Source;
use super::{NODE_TIMEOUT, RegisteredPlugin, Role, failed, secrets, settings, sha256};
use crate::csi::CallError;
use crate::csi::wire::{self, ControllerCapability, Map, NodeCapability};
use crate::linux::{mount, remove};
use crate::manifest::Resource;
use crate::state::record;
use crate::volume::{VolumeContext, Volumes};
use crate::{report, state};

/// What the user can do about a record that cannot be read.
const CURE: &str = "remove it, and the driver is not told to unstage or detach the volume";
const PLUGIN_DIR: &str = "/var/lib/kubelet/plugins/kubernetes.io/csi";
pub const BLOCK_DIR: &str = "/var/lib/kubelet/plugins/kubernetes.io/csi/volumeDevices";

/// What a publish has to repeat.
#[derive(Default)]
pub struct Staged {
    pub publish_context: Map,
    pub path: String,
}

/// A note in the pod's folder, which leads to the volume's [`Record`].
#[derive(Clone, Default, Serialize, Deserialize)]
struct Identity {
    driver: String,
    handle: String,
}

#[derive(Default, Serialize, Deserialize)]
struct Record {
    /// The PersistentVolume's name.
    name: String,
    block: bool,
    /// The pods that hold the volume, by uid.
    pods: BTreeSet<String>,
    attach: Step,
    node_id: String,
    attach_secret: Option<SecretReference>,
    publish_context: Map,
    stage: Step,
    /// The boot in which the volume was staged. A reboot takes the staging mount away, and changes
    /// this.
    staged_in: String,
    /// The size of the last NodeExpandVolume.
    #[serde(default)]
    expanded_to: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Step {
    #[default]
    Absent,
    Uncertain,
    Done,
}

impl Step {
    /// The state after a call that began in this one.
    fn after<T>(self, outcome: &Result<T, CallError>) -> Self {
        match outcome {
            Ok(_) => Self::Done,
            Err(error) if self == Self::Absent && !error.is_uncertain() => Self::Absent,
            Err(_) => Self::Uncertain,
        }
    }
}

/// One volume on one node. Its user holds the volume's lock.
pub struct OnNode<'a> {
    node: &'a VolumeContext,
    identity: Identity,
    record: Record,
}

/// Attaches and stages the volume unless that is done, and keeps it so until [`release_all`].
pub async fn hold(
    pod: &Volumes,
    source: &Source,
    volume: &CSIPersistentVolumeSource,
    driver: &RegisteredPlugin,
) -> Result<Staged> {
    let node = &*pod.node;
    let mut on_node = OnNode::of(node, source)?;
    if on_node.record.pods.insert(pod.pod.uid().to_owned()) {
        let notes = node.files.create_dir(&notes_dir(pod), 0o750)?;
        record::write(&notes.join(&source.name), &on_node.identity, node.keep)?;
        if on_node.record.name.is_empty() {
            on_node.record.name = source.name.clone();
            on_node.record.block = source.access.block;
        }
        on_node.write_vol_data()?;
        on_node.save()?;
    }
    on_node.attach(source, volume, driver).await?;
    if driver.has(NodeCapability::StageUnstageVolume) {
        on_node.stage(source, volume, driver, pod).await?;
    }
    let path = on_node.staging_path(driver);
    Ok(Staged { publish_context: on_node.record.publish_context, path })
}

/// Lets go of the pod's volumes, which are unpublished by now. The last pod unstages and detaches.
pub async fn release_all(pod: &Volumes) -> Result<()> {
    let node = &*pod.node;
    let release = async |note: PathBuf| {
        let Some(identity) = record::read::<Identity>(&note, CURE)? else { return Ok(()) };
        let _one_call = node.drivers.lock_volume(&identity.driver, &identity.handle).await;
        let mut on_node = OnNode::read(node, identity)?;
        on_node.record.pods.remove(pod.pod.uid());
        if on_node.record.pods.is_empty() {
            on_node.unstage().await?;
            on_node.detach().await?;
            on_node.forget()?;
        } else {
            on_node.save()?;
        }
        remove::tree(&note)
    };
    let mut notes = state::list(&node.files.locate(&notes_dir(pod)))?;
    notes.retain(|note| !state::is_draft(note));
    futures_util::future::join_all(notes.into_iter().map(release)).await.into_iter().collect()
}

fn notes_dir(pod: &Volumes) -> PathBuf {
    pod.pod_dir().join("plugins/kubernetes.io~csi")
}

impl<'a> OnNode<'a> {
    pub fn of(node: &'a VolumeContext, source: &Source) -> Result<Self> {
        Self::read(node, Identity { driver: source.driver.clone(), handle: source.handle.clone() })
    }

    /// Returns the `staging_target_path` of the calls that follow the staging.
    pub fn staging_path(&self, driver: &RegisteredPlugin) -> String {
        if driver.has(NodeCapability::StageUnstageVolume) || self.record.block {
            driver.path(&self.node.files, &self.staging())
        } else {
            String::new()
        }
    }

    pub fn has_been_expanded_to(&self, bytes: i64) -> bool {
        self.record.expanded_to >= bytes
    }

    pub fn note_expansion(&mut self, bytes: i64) -> Result<()> {
        self.record.expanded_to = bytes;
        self.save()
    }

    fn read(node: &'a VolumeContext, identity: Identity) -> Result<Self> {
        let mut volume = Self { node, identity, record: Record::default() };
        volume.record = record::read(&volume.record_file(), CURE)?.unwrap_or_default();
        Ok(volume)
    }

    fn folder(&self) -> PathBuf {
        Path::new(PLUGIN_DIR).join(&self.identity.driver).join(sha256(&self.identity.handle))
    }

    fn record_file(&self) -> PathBuf {
        self.node.files.locate(&self.folder().join("mountlet.json"))
    }

    fn staging(&self) -> PathBuf {
        if self.record.block {
            Path::new(BLOCK_DIR).join("staging").join(&self.record.name)
        } else {
            self.folder().join("globalmount")
        }
    }

    /// Writes the kubelet's `vol_data.json`. Drivers read it, to find their volumes after a
    /// restart.
    fn write_vol_data(&self) -> Result<()> {
        let mut folder = self.node.files.create_dir(&self.folder(), 0o750)?;
        if self.record.block {
            let data = Path::new(BLOCK_DIR).join(&self.record.name).join("data");
            folder = self.node.files.create_dir(&data, 0o750)?;
        }
        let data =
            json!({"driverName": self.identity.driver, "volumeHandle": self.identity.handle});
        state::write_json(&folder.join("vol_data.json"), &data, self.node.keep)
    }

    fn save(&self) -> Result<()> {
        record::write(&self.record_file(), &self.record, self.node.keep)
    }

    async fn attach(
        &mut self,
        source: &Source,
        volume: &CSIPersistentVolumeSource,
        driver: &RegisteredPlugin,
    ) -> Result<()> {
        let required =
            settings(&self.node.store, &driver.name).and_then(|spec| spec.attach_required);
        if self.record.attach == Step::Done || required == Some(false) {
            return Ok(());
        }
        let controller = self
            .node
            .drivers
            .controller(&driver.name, Role::Attacher, Some(&self.node.name))
            .await?;
        if !controller.has(ControllerCapability::PublishUnpublishVolume) {
            return Ok(());
        }
        let mut access = source.access.clone();
        if access.fs_type.is_empty() {
            access.fs_type.clone_from(&controller.default_fs_type);
        }
        let multi_writer = controller.has(ControllerCapability::SingleNodeMultiWriter);
        let request = wire::ControllerPublishVolumeRequest {
            volume_id: source.handle.clone(),
            node_id: driver.node_id.clone(),
            volume_capability: Some(access.capability(source.widest_mode(), multi_writer, None)),
            readonly: volume.read_only == Some(true)
                && controller.has(ControllerCapability::PublishReadonly),
            secrets: secrets(&self.node.store, volume.controller_publish_secret_ref.as_ref())?,
            volume_context: source.attributes.clone(),
        };
        self.record.node_id.clone_from(&driver.node_id);
        self.record.attach_secret.clone_from(&volume.controller_publish_secret_ref);
        // As under Kubernetes, even an attach that failed for good is followed by a detach.
        self.record.attach = Step::Uncertain;
        self.save()?;
        let reply = controller.client.call(request, controller.timeout).await;
        self.record.publish_context =
            reply.map_err(|error| failed(&driver.name, &error))?.publish_context;
        self.record.attach = Step::Done;
        self.save()
    }

    async fn stage(
        &mut self,
        source: &Source,
        volume: &CSIPersistentVolumeSource,
        driver: &RegisteredPlugin,
        pod: &Volumes,
    ) -> Result<()> {
        if self.record.stage == Step::Done && self.record.staged_in == self.node.boot {
            return Ok(());
        }
        let request = wire::NodeStageVolumeRequest {
            volume_id: source.handle.clone(),
            publish_context: self.record.publish_context.clone(),
            staging_target_path: driver.path(&self.node.files, &self.staging()),
            volume_capability: Some(source.node_capability(driver, pod)),
            secrets: secrets(&self.node.store, volume.node_stage_secret_ref.as_ref())?,
            volume_context: source.attributes.clone(),
        };
        self.node.files.create_dir(&self.staging(), 0o750)?;
        let before = std::mem::replace(&mut self.record.stage, Step::Uncertain);
        self.record.staged_in.clone_from(&self.node.boot);
        self.save()?;
        let outcome = driver.client.call(request, NODE_TIMEOUT).await;
        self.record.stage = before.after(&outcome);
        self.save()?;
        outcome.map(drop).map_err(|error| failed(&driver.name, &error))
    }

    async fn unstage(&mut self) -> Result<()> {
        if self.record.stage == Step::Absent {
            return Ok(());
        }
        let driver = self.node.drivers.get(&self.node.name, &self.identity.driver)?;
        let request = wire::NodeUnstageVolumeRequest {
            volume_id: self.identity.handle.clone(),
            staging_target_path: driver.path(&self.node.files, &self.staging()),
        };
        self.record.stage = Step::Uncertain;
        self.save()?;
        driver
            .client
            .call(request, NODE_TIMEOUT)
            .await
            .map_err(|error| failed(&driver.name, &error))?;
        let real = self.node.files.locate(&self.staging());
        warn_if_still_mounted(&driver, "NodeUnstageVolume", &real)?;
        mount::detach_all(&real)?;
        self.record.stage = Step::Absent;
        self.save()
    }

    async fn detach(&mut self) -> Result<()> {
        if self.record.attach == Step::Absent {
            return Ok(());
        }
        let driver = self.identity.driver.clone();
        let controller =
            self.node.drivers.controller(&driver, Role::Attacher, Some(&self.node.name)).await?;
        let request = wire::ControllerUnpublishVolumeRequest {
            volume_id: self.identity.handle.clone(),
            node_id: self.record.node_id.clone(),
            secrets: secrets(&self.node.store, self.record.attach_secret.as_ref())?,
        };
        self.record.attach = Step::Uncertain;
        self.save()?;
        controller
            .client
            .call(request, controller.timeout)
            .await
            .map_err(|error| failed(&driver, &error))?;
        self.record.attach = Step::Absent;
        self.save()
    }

    fn forget(&self) -> Result<()> {
        let block_dir = Path::new(BLOCK_DIR);
        let of_block = [
            self.staging(),
            block_dir.join("publish").join(&self.record.name),
            block_dir.join(&self.record.name),
        ];
        let folders = of_block.into_iter().filter(|_| self.record.block).chain([self.folder()]);
        folders.into_iter().try_for_each(|folder| remove::tree(&self.node.files.locate(&folder)))
    }
}

pub fn warn_if_still_mounted(driver: &RegisteredPlugin, call: &str, path: &Path) -> Result<()> {
    if mount::is_mount_point(path)? {
        report::warning(format_args!(
            "the CSI driver {} reported success for {call}, but left {} mounted. mountlet unmounts \
             it, and deletes nothing in it",
            driver.name,
            path.display()
        ));
    }
    Ok(())
}
