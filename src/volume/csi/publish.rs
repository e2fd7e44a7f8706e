//! NodePublishVolume and NodeUnpublishVolume: a volume's tie to one pod.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{CSIVolumeSource, PersistentVolume, SecretReference};
use k8s_openapi::api::storage::v1::CSIDriverSpec;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use super::stage::{self, BLOCK_DIR, Staged};
use super::{Access, NODE_TIMEOUT, RegisteredPlugin, failed, secrets, settings, sha256};
use crate::csi::wire::{self, Map, NodeCapability};
use crate::linux::{mount, mountinfo, remove};
use crate::manifest::mounter::DRIVER;
use crate::manifest::{CSI_PREFIX, Key, Kind, Resource};
use crate::pending::Awaited;
use crate::volume::ownership::FsGroup;
use crate::volume::{Volume, Volumes, downward};
use crate::{report, state};

const VOL_DATA: &str = "vol_data.json";
const STATISTICS_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    SetUp,
    /// A repeated publish, for `requiresRepublish`. The volume is in use, so a failure changes
    /// nothing.
    Republish,
}

/// The kubelet's `vol_data.json`. While it exists, the volume may be published.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct VolData {
    #[serde(rename = "specVolID")]
    name: String,
    volume_handle: String,
    driver_name: String,
    node_name: String,
    volume_lifecycle_mode: String,
    #[serde(rename = "attachmentID")]
    attachment_id: String,
}

/// What inline and persistent volumes have in common.
pub(super) struct Source {
    /// The volume's name in the pod, or the PersistentVolume's.
    pub name: String,
    pub driver: String,
    pub handle: String,
    pub access: Access,
    pub access_modes: Vec<String>,
    pub attributes: Map,
    inline: bool,
    read_only: bool,
    secret: Option<SecretReference>,
}

impl Source {
    pub fn of(persistent: &PersistentVolume, read_only: bool) -> Self {
        let spec = persistent.spec.clone().unwrap_or_default();
        let volume = spec.csi.unwrap_or_default();
        Self {
            name: persistent.name().to_owned(),
            driver: volume.driver,
            handle: volume.volume_handle,
            access: Access {
                block: spec.volume_mode.as_deref() == Some("Block"),
                fs_type: volume.fs_type.unwrap_or_default(),
                mount_flags: spec.mount_options.unwrap_or_default(),
            },
            access_modes: spec.access_modes.unwrap_or_default(),
            attributes: volume.volume_attributes.unwrap_or_default(),
            inline: false,
            read_only,
            secret: volume.node_publish_secret_ref,
        }
    }

    /// Returns the access mode that the attacher and the resizer go by.
    pub fn widest_mode(&self) -> &str {
        let widest = self.access_modes.iter().find(|mode| *mode == "ReadWriteMany");
        widest.or(self.access_modes.first()).map_or("", String::as_str)
    }

    /// Returns the capability to send to the node plugin. The kubelet looks at the first access
    /// mode alone.
    pub fn node_capability(
        &self,
        driver: &RegisteredPlugin,
        pod: &Volumes,
    ) -> wire::VolumeCapability {
        let group =
            FsGroup::of(pod.spec()).filter(|_| driver.has(NodeCapability::VolumeMountGroup));
        let mode = self.access_modes.first().map_or("", String::as_str);
        let multi_writer = driver.has(NodeCapability::SingleNodeMultiWriter);
        self.access.capability(mode, multi_writer, group.map(|group| group.gid))
    }

    fn lifecycle(&self) -> &'static str {
        if self.inline { "Ephemeral" } else { "Persistent" }
    }
}

pub async fn publish_inline(
    pod: &Volumes,
    name: &str,
    volume: &CSIVolumeSource,
    attempt: Attempt,
) -> Result<Volume> {
    let in_own_namespace = |name: &str| SecretReference {
        name: Some(name.to_owned()),
        namespace: Some(pod.pod.namespace().to_owned()),
    };
    let source = Source {
        name: name.to_owned(),
        driver: volume.driver.clone(),
        handle: format!("csi-{}", sha256(&format!("{}{name}", pod.pod.uid()))),
        access: Access { fs_type: volume.fs_type.clone().unwrap_or_default(), ..Access::default() },
        access_modes: vec!["ReadWriteOnce".into()],
        attributes: volume.volume_attributes.clone().unwrap_or_default(),
        inline: true,
        read_only: volume.read_only == Some(true),
        secret: volume
            .node_publish_secret_ref
            .as_ref()
            .map(|secret| in_own_namespace(&secret.name)),
    };
    let (driver, settings) = find_driver(pod, &source)?;
    let _one_call = take_turn(pod, &source.driver, &source.handle).await;
    publish(pod, &source, &driver, &settings, Staged::default(), attempt).await
}

pub async fn publish_persistent(
    pod: &Volumes,
    persistent: &PersistentVolume,
    read_only: bool,
    attempt: Attempt,
) -> Result<Volume> {
    let source = Source::of(persistent, read_only);
    let volume = persistent.spec.clone().and_then(|spec| spec.csi).unwrap_or_default();
    let (driver, settings) = find_driver(pod, &source)?;
    let _one_call = take_turn(pod, &source.driver, &source.handle).await;
    let staged = match &*source.driver {
        // It neither attaches nor stages, so there is nothing to note.
        DRIVER => Staged::default(),
        _ => stage::hold(pod, &source, &volume, &driver).await?,
    };
    publish(pod, &source, &driver, &settings, staged, attempt).await
}

/// Waits until no other call for the volume is under way. A Mounter takes one for each pod, so that
/// one pod's flush does not hold up another's start.
pub(super) async fn take_turn(pod: &Volumes, driver: &str, handle: &str) -> OwnedMutexGuard<()> {
    let own = if driver == DRIVER { pod.pod.uid() } else { "" };
    pod.node.drivers.lock_volume(driver, &format!("{handle}{own}")).await
}

/// Finds a volume's driver and its settings. It refuses a driver whose CSIDriver object does not
/// allow this kind of volume.
fn find_driver(
    pod: &Volumes,
    source: &Source,
) -> Result<(std::sync::Arc<RegisteredPlugin>, CSIDriverSpec)> {
    let (name, wanted) = (&source.driver, source.lifecycle());
    // The defaults would not do in its place: they change the owner of every file, for one.
    pod.node.store.ensure_readable(&Key::new(Kind::CSIDriver, "", name))?;
    let (driver, settings) =
        (pod.node.drivers.get(&pod.node.name, name), settings(&pod.node.store, name));
    if settings.is_none() && source.inline {
        let absent = if driver.is_err() { ", and no such driver has registered" } else { "" };
        bail!(Awaited::Object.because(format!(
            "there is no CSIDriver object for {name}{absent}; an inline volume needs one with \
             volumeLifecycleModes: [Ephemeral]"
        )));
    }
    let settings = settings.unwrap_or_default();
    let modes = settings.volume_lifecycle_modes.as_deref().unwrap_or_default();
    if !modes.iter().any(|mode| mode == wanted) && (source.inline || !modes.is_empty()) {
        bail!(Awaited::Object.because(format!(
            "the CSIDriver {name} does not list {wanted} in its volumeLifecycleModes; add it if the \
             driver supports that"
        )));
    }
    Ok((driver?, settings))
}

/// The folder of `vol_data.json`, and the target, as the node sees them.
fn places(pod: &Volumes, name: &str, block: bool) -> (PathBuf, PathBuf) {
    let folder = parent_folder(pod, block).join(name);
    let device = || Path::new(BLOCK_DIR).join("publish").join(name).join(pod.pod.uid());
    let target = if block { device() } else { folder.join("mount") };
    (folder, target)
}

fn parent_folder(pod: &Volumes, block: bool) -> PathBuf {
    pod.pod_dir().join(if block { "volumeDevices" } else { "volumes" }).join("kubernetes.io~csi")
}

async fn publish(
    pod: &Volumes,
    source: &Source,
    driver: &RegisteredPlugin,
    settings: &CSIDriverSpec,
    staged: Staged,
    attempt: Attempt,
) -> Result<Volume> {
    let node = &pod.node;
    let (folder, target) = places(pod, &source.name, source.access.block);
    let request = wire::NodePublishVolumeRequest {
        volume_id: source.handle.clone(),
        publish_context: staged.publish_context,
        staging_target_path: staged.path,
        target_path: driver.path(&node.files, &target),
        volume_capability: Some(source.node_capability(driver, pod)),
        readonly: source.read_only,
        secrets: secrets(&node.store, source.secret.as_ref())?,
        volume_context: volume_context(pod, source, settings),
    };
    let folder = node.files.create_dir(&folder, 0o750)?;
    node.files.create_dir(target.parent().unwrap_or(&target), 0o750)?;
    let (record, real) = (folder.join(VOL_DATA), node.files.locate(&target));
    let is_first = !record.exists();
    if is_first {
        state::write_json(&record, &vol_data(&node.name, source), node.keep)?;
    }

    let mounted_before = mount::is_mount_point(&real)?.then(|| mount::id_at(&real));
    let outcome = driver.client.call(request, NODE_TIMEOUT).await;
    if mounted_before.is_some_and(|before| before != mount::id_at(&real)) {
        refuse_stacking(driver, &real)?;
    }
    if let Err(error) = outcome {
        if is_first && !error.is_uncertain() && !mount::is_mount_point(&real)? {
            forget(&folder, &real)?;
        }
        return Err(failed(&driver.name, &error));
    }
    if attempt == Attempt::SetUp {
        let group = group_to_apply(pod, source, driver, settings);
        let (name, seen_by_driver) = (driver.name.clone(), driver.path(&node.files, &target));
        pod.blocking(move |_| {
            ensure_arrived(&name, &real, seen_by_driver.as_ref())?;
            group.map_or(Ok(()), |group| group.apply(&real, false))
        })
        .await?;
    }
    Ok(Volume::ordinary(target, source.read_only))
}

fn vol_data(node: &str, source: &Source) -> VolData {
    VolData {
        name: source.name.clone(),
        volume_handle: source.handle.clone(),
        driver_name: source.driver.clone(),
        node_name: node.to_owned(),
        volume_lifecycle_mode: source.lifecycle().to_owned(),
        attachment_id: format!(
            "csi-{}",
            sha256(&format!("{}{}{node}", source.handle, source.driver))
        ),
    }
}

fn volume_context(pod: &Volumes, source: &Source, settings: &CSIDriverSpec) -> Map {
    let mut context = source.attributes.clone();
    if settings.pod_info_on_mount == Some(true) {
        let facts = [
            ("pod.name", pod.pod.name()),
            ("pod.namespace", pod.pod.namespace()),
            ("pod.uid", pod.pod.uid()),
            ("serviceAccount.name", downward::service_account(pod.spec())),
            ("ephemeral", if source.inline { "true" } else { "false" }),
        ];
        context.extend(facts.map(|(key, value)| (format!("{CSI_PREFIX}{key}"), value.to_owned())));
    }
    context
}

fn group_to_apply(
    pod: &Volumes,
    source: &Source,
    driver: &RegisteredPlugin,
    settings: &CSIDriverSpec,
) -> Option<FsGroup> {
    let has_one_writer = source.access_modes.iter().any(|mode| mode.starts_with("ReadWriteOnce"));
    let wanted = match settings.fs_group_policy.as_deref() {
        Some("None") => false,
        Some("File") => true,
        _ => has_one_writer && !source.access.fs_type.is_empty(),
    };
    let possible = !source.read_only && !source.access.block;
    FsGroup::of(pod.spec())
        .filter(|_| wanted && possible && !driver.has(NodeCapability::VolumeMountGroup))
}

/// Removes a second mount at `target`, after a repeated publish has changed the mount there. A
/// replacement is fine; a second one is not.
fn refuse_stacking(driver: &RegisteredPlugin, target: &Path) -> Result<()> {
    if mountinfo::own()?.iter().filter(|mount| mount.point == target).count() > 1 {
        mount::detach(target)?;
        report::warning(format_args!(
            "the CSI driver {} mounted {} again on a repeated NodePublishVolume, which must be \
             idempotent. mountlet removed the second mount; under Kubernetes they would multiply",
            driver.name,
            target.display()
        ));
    }
    Ok(())
}

/// Fails if a published volume has stayed inside the driver's container. A pod must not start on an
/// empty folder that stands in for its volume. Files without a mount are fine, as some drivers only
/// write.
fn ensure_arrived(driver: &str, real: &Path, seen_by_driver: &Path) -> Result<()> {
    let has_files = || real.read_dir().is_ok_and(|mut entries| entries.next().is_some());
    if mount::is_mount_point(real)? || has_files() {
        return Ok(());
    }
    if !real.exists() || mountinfo::any_process_has(|mount| mount.point == seen_by_driver) {
        bail!(
            "the CSI driver {driver} published the volume, but it stayed inside the driver's own \
             container; mount /var/lib/kubelet there with mountPropagation: Bidirectional"
        );
    }
    Ok(())
}

fn forget(folder: &Path, target: &Path) -> Result<()> {
    remove::tree(target)?;
    remove::tree(folder)
}

/// Returns the driver that may have published the volume in this folder of a pod.
pub fn driver_at(folder: &Path) -> Option<String> {
    // The unpublish reports a record that cannot be read.
    Some(state::record::read::<VolData>(&folder.join(VOL_DATA), "").ok()??.driver_name)
}

/// Asks a driver for the statistics of a published volume, as the kubelet does once a minute.
pub async fn ask_for_statistics(pod: &Volumes, volume: &Volume) -> Result<()> {
    let node = &pod.node;
    let record = node.files.locate(&volume.path).with_file_name(VOL_DATA);
    let data = state::record::read::<VolData>(&record, "")?.context("it is not published")?;
    let driver = node.drivers.get(&node.name, &data.driver_name)?;
    let (volume_id, volume_path) = (data.volume_handle, driver.path(&node.files, &volume.path));
    let request = wire::NodeGetVolumeStatsRequest { volume_id, volume_path, ..Default::default() };
    let answer = driver.client.call(request, STATISTICS_TIMEOUT).await;
    answer.map(drop).map_err(|error| failed(&driver.name, &error))
}

/// Undoes all that the pod's folder records. A volume that fails holds up no other.
pub async fn unpublish_all(pod: &Volumes) -> Result<()> {
    let mut calls = Vec::new();
    for block in [false, true] {
        let folders = state::list(&pod.node.files.locate(&parent_folder(pod, block)))?;
        calls.extend(folders.into_iter().map(|folder| unpublish(pod, folder, block)));
    }
    futures_util::future::join_all(calls).await.into_iter().collect::<Result<()>>()?;
    stage::release_all(pod).await
}

async fn unpublish(pod: &Volumes, folder: PathBuf, block: bool) -> Result<()> {
    let node = &pod.node;
    let cure = "remove it, and the volume is unmounted without a call to its driver";
    let Some(data) = state::record::read::<VolData>(&folder.join(VOL_DATA), cure)? else {
        return Ok(());
    };
    let (_, target) = places(pod, &data.name, block);
    let driver = node.drivers.get(&node.name, &data.driver_name)?;
    let _one_call = take_turn(pod, &data.driver_name, &data.volume_handle).await;
    let request = wire::NodeUnpublishVolumeRequest {
        volume_id: data.volume_handle,
        target_path: driver.path(&node.files, &target),
    };
    driver
        .client
        .call(request, NODE_TIMEOUT)
        .await
        .map_err(|error| failed(&driver.name, &error))?;
    let real = node.files.locate(&target);
    stage::warn_if_still_mounted(&driver, "NodeUnpublishVolume", &real)?;
    pod.blocking(move |_| forget(&folder, &real)).await
}
