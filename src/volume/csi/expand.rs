//! ControllerExpandVolume as external-resizer sends it, and NodeExpandVolume as the kubelet does.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::PersistentVolume;

use super::publish::{Source, take_turn};
use super::{Controller, Drivers, NODE_TIMEOUT, Role, failed, secrets, stage};
use crate::csi::wire::{self, ControllerCapability, NodeCapability};
use crate::store::Store;
use crate::volume::{Volume, Volumes};

/// The controller service of a volume's driver.
pub struct Resizer(Controller);

/// What the controller has made of a volume.
pub struct Expanded {
    pub bytes: i64,
    /// Whether the nodes that use the volume have a step of their own.
    pub needs_node: bool,
}

impl Resizer {
    pub async fn find(drivers: &Drivers, driver: &str, node: Option<&str>) -> Result<Self> {
        drivers.controller(driver, Role::Resizer, node).await.map(Self)
    }

    /// Tells whether no pod may use a volume while it is expanded.
    pub fn is_offline_only(&self) -> bool {
        self.0.expands_offline_only && self.0.has(ControllerCapability::ExpandVolume)
    }

    pub async fn expand(
        &self,
        store: &Store,
        drivers: &Drivers,
        volume: &PersistentVolume,
        bytes: i64,
    ) -> Result<Expanded> {
        let (Self(controller), source) = (self, Source::of(volume, false));
        let driver = &source.driver;
        if !controller.has(ControllerCapability::ExpandVolume) {
            ensure!(
                drivers.get(&controller.node, driver)?.has(NodeCapability::ExpandVolume),
                "the CSI driver {driver} cannot expand volumes; apply the claim with its old size"
            );
            return Ok(Expanded { bytes, needs_node: true });
        }
        let settings = volume.spec.clone().and_then(|spec| spec.csi).unwrap_or_default();
        let multi_writer = controller.has(ControllerCapability::SingleNodeMultiWriter);
        let capability = source.access.capability(source.widest_mode(), multi_writer, None);
        let request = wire::ControllerExpandVolumeRequest {
            volume_id: source.handle.clone(),
            capacity_range: Some(at_least(bytes)),
            secrets: secrets(store, settings.controller_expand_secret_ref.as_ref())?,
            volume_capability: Some(capability),
        };
        let _one_call = drivers.lock_volume(driver, &source.handle).await;
        let reply = controller.client.call(request, controller.timeout).await;
        let reply = reply.map_err(|error| failed(driver, &error))?;
        let bytes = granted(driver, reply.capacity_bytes, bytes)?;
        Ok(Expanded { bytes, needs_node: reply.node_expansion_required })
    }
}

/// Expands a volume that is published for `pod`, unless another pod of the node has done so.
pub async fn expand_on_node(
    pod: &Volumes,
    volume: &PersistentVolume,
    published: &Volume,
    bytes: i64,
) -> Result<()> {
    let (node, source) = (&*pod.node, Source::of(volume, false));
    let driver = node.drivers.get(&node.name, &source.driver)?;
    ensure!(
        driver.has(NodeCapability::ExpandVolume),
        "the CSI driver {} asks for a NodeExpandVolume, but does not offer that call",
        driver.name
    );
    let _one_call = take_turn(pod, &source.driver, &source.handle).await;
    let mut on_node = stage::OnNode::of(node, &source)?;
    if on_node.has_been_expanded_to(bytes) {
        return Ok(());
    }
    let settings = volume.spec.clone().and_then(|spec| spec.csi).unwrap_or_default();
    let request = wire::NodeExpandVolumeRequest {
        volume_id: source.handle.clone(),
        volume_path: driver.path(&node.files, &published.path),
        capacity_range: Some(at_least(bytes)),
        staging_target_path: on_node.staging_path(&driver),
        volume_capability: Some(source.node_capability(&driver, pod)),
        secrets: secrets(&node.store, settings.node_expand_secret_ref.as_ref())?,
    };
    let reply = driver.client.call(request, NODE_TIMEOUT).await;
    // Its size is not compared: some drivers give what the file system has room for.
    reply.map_err(|error| failed(&driver.name, &error))?;
    on_node.note_expansion(bytes)
}

fn at_least(bytes: i64) -> wire::CapacityRange {
    wire::CapacityRange { required_bytes: bytes, limit_bytes: 0 }
}

/// Returns the size of an expanded volume. A driver that names none has given what was `asked`.
fn granted(driver: &str, told: i64, asked: i64) -> Result<i64> {
    ensure!(
        told == 0 || told >= asked,
        "driver {driver} expanded the volume to {told} bytes, not to {asked}"
    );
    Ok(told.max(asked))
}
