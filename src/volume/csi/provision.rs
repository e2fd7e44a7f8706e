//! CreateVolume and DeleteVolume, as external-provisioner sends them, and ControllerExpandVolume.

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm,
    PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec, SecretReference,
    VolumeNodeAffinity,
};
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as ApiQuantity;

use super::{Access, Controller, Drivers, Role, failed, secrets};
use crate::csi::wire::{self, ControllerCapability, Map, Topology};
use crate::manifest::mounter::DRIVER;
use crate::manifest::mounter::attributes::IN_PROGRESS;
use crate::manifest::{ClassSettings, Resource};
use crate::pending::Awaited;
use crate::store::Store;
use crate::volume::requested_size;

/// The annotation that names the node whose controller made the volume.
const PROVISIONED_ON: &str = "mountlet.dev/provisioned-on";
const DELETION_SECRET: [&str; 2] = [
    "volume.kubernetes.io/provisioner-deletion-secret-name",
    "volume.kubernetes.io/provisioner-deletion-secret-namespace",
];

/// A CreateVolume call that is ready to be sent.
pub struct Provisioning {
    controller: Controller,
    request: wire::CreateVolumeRequest,
    volume: PersistentVolume,
}

/// Marks the error of a call after which the driver may hold a volume.
#[derive(Debug)]
struct MayHaveHappened;

impl std::fmt::Display for MayHaveHappened {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the volume may still be in the making")
    }
}

pub fn may_have_happened(error: &anyhow::Error) -> bool {
    error.downcast_ref::<MayHaveHappened>().is_some()
}

impl Provisioning {
    /// Prepares the CreateVolume call for a claim. `volume` is the PersistentVolume to be, without
    /// a source. `node` is where its pod will run.
    pub async fn prepare(
        store: &Store,
        drivers: &Drivers,
        claim: &PersistentVolumeClaim,
        class: &StorageClass,
        node: Option<&str>,
        mut volume: PersistentVolume,
    ) -> Result<Self> {
        let driver = &class.provisioner;
        let controller = drivers.controller(driver, Role::Provisioner, node).await?;
        ensure!(
            controller.has(ControllerCapability::CreateDeleteVolume),
            "the CSI driver {driver} cannot create volumes; add its controller's deployment, or a PersistentVolume"
        );
        let wanted = claim.spec.clone().unwrap_or_default();
        let name = volume.name().to_owned();
        let settings = ClassSettings { class, claim, volume_name: &name };
        let fs_type = settings
            .get("fstype")
            .or(settings.legacy_fs_type())
            .unwrap_or(&controller.default_fs_type);
        let access = Access {
            block: wanted.volume_mode.as_deref() == Some("Block"),
            fs_type: fs_type.clone(),
            mount_flags: class.mount_options.clone().unwrap_or_default(),
        };
        let multi_writer = controller.has(ControllerCapability::SingleNodeMultiWriter);
        let modes = wanted.access_modes.iter().flatten();
        let provisioner_secret = settings.secret("provisioner")?.filter(|_| driver != DRIVER);
        let request = wire::CreateVolumeRequest {
            capacity_range: Some(wire::CapacityRange {
                required_bytes: requested_bytes(claim),
                limit_bytes: 0,
            }),
            volume_capabilities: modes
                .map(|mode| access.capability(mode, multi_writer, None))
                .collect(),
            parameters: settings.parameters(controller.extra_create_metadata)?,
            secrets: secrets(store, provisioner_secret.as_ref())?,
            volume_content_source: content_source(store, claim)?,
            accessibility_requirements: controller
                .has_topology
                .then(|| topology(drivers, class, node))
                .transpose()?,
            name: name.clone(),
        };

        volume.spec.get_or_insert_default().csi = Some(CSIPersistentVolumeSource {
            driver: driver.clone(),
            fs_type: Some(access.fs_type).filter(|name| !name.is_empty() && !access.block),
            controller_publish_secret_ref: settings.secret("controller-publish")?,
            node_stage_secret_ref: settings.secret("node-stage")?,
            node_publish_secret_ref: settings.secret("node-publish")?,
            ..Default::default()
        });
        if let Some(SecretReference { name: Some(name), namespace: Some(namespace) }) =
            provisioner_secret
        {
            let annotations = DELETION_SECRET.map(String::from).into_iter().zip([name, namespace]);
            volume.metadata.annotations.get_or_insert_default().extend(annotations);
        }
        let annotations = volume.metadata.annotations.get_or_insert_default();
        annotations.insert(PROVISIONED_ON.into(), controller.node.clone());
        Ok(Self { controller, request, volume })
    }

    pub async fn create(self) -> Result<PersistentVolume> {
        let Self { controller, request, mut volume } = self;
        let (driver, secrets) = (&controller.driver, request.secrets.clone());
        let required = request.capacity_range.as_ref().map_or(0, |range| range.required_bytes);
        let made = match controller.client.call(request, controller.timeout).await {
            Ok(reply) => reply.volume.unwrap_or_default(),
            Err(error)
                if error.is_uncertain() && error.code() != tonic::Code::ResourceExhausted =>
            {
                return Err(failed(driver, &error).context(MayHaveHappened));
            }
            Err(error) => return Err(failed(driver, &error)),
        };
        ensure!(!made.volume_id.is_empty(), "driver {driver}: CreateVolume gave no volume_id");
        if made.capacity_bytes != 0 && made.capacity_bytes < required {
            let request = wire::DeleteVolumeRequest { volume_id: made.volume_id, secrets };
            let deleted = controller.client.call(request, controller.timeout).await;
            deleted.map_err(|error| failed(driver, &error).context(MayHaveHappened))?;
            bail!(
                "driver {driver} made a volume of {} bytes, not of {required}",
                made.capacity_bytes
            );
        }

        let spec = volume.spec.get_or_insert_default();
        if made.capacity_bytes > required {
            spec.capacity =
                Some([("storage".into(), ApiQuantity(made.capacity_bytes.to_string()))].into());
        }
        set_affinity(spec, &made.accessible_topology);
        let source = spec.csi.get_or_insert_default();
        source.volume_handle = made.volume_id;
        let attributes = source.volume_attributes.insert(made.volume_context);
        attributes.insert(
            "storage.kubernetes.io/csiProvisionerIdentity".into(),
            format!("mountlet-{driver}"),
        );
        Ok(volume)
    }
}

pub async fn delete(
    store: &Store,
    drivers: &Drivers,
    volume: &PersistentVolume,
    is_node: impl Fn(&str) -> bool,
) -> Result<()> {
    let Some(source) = volume.spec.as_ref().and_then(|spec| spec.csi.as_ref()) else {
        return Ok(());
    };
    let node = volume.metadata.annotations.as_ref().and_then(|all| all.get(PROVISIONED_ON));
    let node = node.map(String::as_str).filter(|name| is_node(name));
    let controller = drivers.controller(&source.driver, Role::Provisioner, node).await?;
    let [name, namespace] =
        DELETION_SECRET.map(|key| volume.metadata.annotations.as_ref()?.get(key).cloned());
    let secrets = if source.driver == DRIVER {
        // It deletes through an ordinary mount.
        secrets(store, source.node_publish_secret_ref.as_ref())?
    } else {
        // The Secret may have been deleted together with the claim; the driver can say if it minds.
        secrets(store, Some(&SecretReference { name, namespace })).unwrap_or_default()
    };
    let request = wire::DeleteVolumeRequest { volume_id: source.volume_handle.clone(), secrets };
    let _one_call = drivers.lock_volume(&source.driver, &source.volume_handle).await;
    loop {
        match controller.client.call(request.clone(), controller.timeout).await {
            Err(error) if source.driver == DRIVER && error.to_string().ends_with(IN_PROGRESS) => {}
            deleted => return deleted.map(drop).map_err(|error| failed(&source.driver, &error)),
        }
    }
}

/// Has a volume expanded whose driver needs no step on the node for that.
pub async fn expand(
    drivers: &Drivers,
    volume: &PersistentVolume,
    claim: &PersistentVolumeClaim,
) -> Result<()> {
    let source = volume.spec.clone().and_then(|spec| spec.csi).unwrap_or_default();
    let controller = drivers.controller(&source.driver, Role::Provisioner, None).await?;
    let range = wire::CapacityRange { required_bytes: requested_bytes(claim), limit_bytes: 0 };
    let request = wire::ControllerExpandVolumeRequest {
        volume_id: source.volume_handle,
        capacity_range: Some(range),
    };
    let expanded = controller.client.call(request, controller.timeout).await;
    expanded.map(drop).map_err(|error| failed(&source.driver, &error))
}

fn requested_bytes(claim: &PersistentVolumeClaim) -> i64 {
    requested_size(claim).map_or(0, |size| size.value())
}

fn content_source(
    store: &Store,
    claim: &PersistentVolumeClaim,
) -> Result<Option<wire::VolumeContentSource>> {
    let spec = claim.spec.clone().unwrap_or_default();
    let by_reference = spec.data_source_ref.map(|source| (source.kind, source.name));
    let Some((kind, name)) =
        spec.data_source.map(|source| (source.kind, source.name)).or(by_reference)
    else {
        return Ok(None);
    };
    ensure!(
        kind == "PersistentVolumeClaim",
        "a dataSource of kind {kind} needs a cluster; clone a claim instead"
    );
    let original = store.require::<PersistentVolumeClaim>(claim.namespace(), &name)?;
    let handle = || {
        let volume =
            store.get::<PersistentVolume>("", original.spec.as_ref()?.volume_name.as_ref()?)?;
        Some(volume.spec.as_ref()?.csi.as_ref()?.volume_handle.clone())
    };
    let volume_id = handle().ok_or_else(|| {
        Awaited::Progress.because(format!("claim {name} is not bound to a CSI volume"))
    })?;
    Ok(Some(wire::VolumeContentSource {
        snapshot: None,
        volume: Some(wire::VolumeSource { volume_id }),
    }))
}

/// Every node that has the driver and that the class allows, with the pod's node first.
fn topology(
    drivers: &Drivers,
    class: &StorageClass,
    node: Option<&str>,
) -> Result<wire::TopologyRequirement> {
    let mut nodes = drivers.all();
    nodes.retain(|(_, driver)| driver.name == class.provisioner);
    nodes.sort_by_key(|(name, _)| Some(name.as_str()) != node);
    drivers.get(
        node.or(nodes.first().map(|(name, _)| name.as_str())).unwrap_or_default(),
        &class.provisioner,
    )?;

    let terms = class.allowed_topologies.as_deref().unwrap_or_default();
    let is_allowed = |segments: &Map| {
        terms.is_empty()
            || terms.iter().any(|term| {
                let mut rules = term.match_label_expressions.iter().flatten();
                rules.all(|rule| {
                    segments.get(&rule.key).is_some_and(|value| rule.values.contains(value))
                })
            })
    };
    let mut preferred: Vec<Topology> = Vec::new();
    for (_, driver) in nodes.iter().filter(|(_, driver)| is_allowed(&driver.topology)) {
        if !preferred.iter().any(|known| known.segments == driver.topology) {
            preferred.push(Topology { segments: driver.topology.clone() });
        }
    }
    ensure!(!preferred.is_empty(), "no node matches the allowedTopologies of {}", class.key());
    preferred.retain(|each| !each.segments.is_empty());
    Ok(wire::TopologyRequirement { requisite: preferred.clone(), preferred })
}

fn set_affinity(spec: &mut PersistentVolumeSpec, accessible: &[Topology]) {
    let rule = |(key, value): (&String, &String)| NodeSelectorRequirement {
        key: key.clone(),
        operator: "In".into(),
        values: Some(vec![value.clone()]),
    };
    let terms =
        accessible.iter().filter(|each| !each.segments.is_empty()).map(|each| NodeSelectorTerm {
            match_expressions: Some(each.segments.iter().map(rule).collect()),
            match_fields: None,
        });
    let selector = NodeSelector { node_selector_terms: terms.collect() };
    if !selector.node_selector_terms.is_empty() {
        spec.node_affinity = Some(VolumeNodeAffinity { required: Some(selector) });
    }
}
