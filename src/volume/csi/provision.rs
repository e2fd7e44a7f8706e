//! CreateVolume and DeleteVolume, as external-provisioner sends them.

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm,
    PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec, SecretReference,
    VolumeNodeAffinity,
};
use k8s_openapi::api::storage::v1::StorageClass;

use super::{Access, Controller, Drivers, MayHaveHappened, Role, failed, secrets};
use crate::csi::wire::{self, ControllerCapability, Map, Topology};
use crate::manifest::mounter::DRIVER;
use crate::manifest::mounter::attributes::IN_PROGRESS;
use crate::manifest::{ClassSettings, Quantity, Resource};
use crate::store::Store;
use crate::volume::requested_size;

/// The annotation that names the node whose controller made a volume or a snapshot.
pub(super) const PROVISIONED_ON: &str = "mountlet.dev/provisioned-on";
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

impl Provisioning {
    /// Prepares the CreateVolume call for a claim. `volume` is the PersistentVolume to be, without
    /// a source. `node` is where its pod will run, and `content` what it is filled from.
    pub async fn prepare(
        store: &Store,
        drivers: &Drivers,
        claim: &PersistentVolumeClaim,
        class: &StorageClass,
        node: Option<&str>,
        content: Option<wire::VolumeContentSource>,
        mut volume: PersistentVolume,
    ) -> Result<Self> {
        let driver = &class.provisioner;
        let controller = drivers.controller(driver, Role::Provisioner, node).await?;
        ensure!(
            controller.has(ControllerCapability::CreateDeleteVolume),
            "the CSI driver {driver} cannot create volumes; add its controller's deployment, or a PersistentVolume"
        );
        if let Some(content) = &content {
            let (needed, what) = match content.snapshot {
                Some(_) => (ControllerCapability::CreateDeleteSnapshot, "restore snapshots"),
                None => (ControllerCapability::CloneVolume, "clone volumes"),
            };
            ensure!(
                controller.has(needed),
                "the CSI driver {driver} cannot {what}; remove the dataSource"
            );
        }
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
                required_bytes: requested_size(claim).map_or(0, Quantity::value),
                limit_bytes: 0,
            }),
            volume_capabilities: modes
                .map(|mode| access.capability(mode, multi_writer, None))
                .collect(),
            parameters: settings.parameters(controller.extra_create_metadata)?,
            secrets: secrets(store, provisioner_secret.as_ref())?,
            volume_content_source: content,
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
            controller_expand_secret_ref: settings.secret("controller-expand")?,
            node_expand_secret_ref: settings.secret("node-expand")?,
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
        let is_copy = request.volume_content_source.is_some();
        let made = match controller.client.call(request, controller.timeout).await {
            Ok(reply) => reply.volume.unwrap_or_default(),
            Err(error) if error.may_have_created() => {
                return Err(failed(driver, &error).context(MayHaveHappened));
            }
            Err(error) => return Err(failed(driver, &error)),
        };
        ensure!(!made.volume_id.is_empty(), "driver {driver}: CreateVolume gave no volume_id");
        let flaw = if made.capacity_bytes != 0 && made.capacity_bytes < required {
            Some(format!("a volume of {} bytes, not of {required}", made.capacity_bytes))
        } else {
            let flaw = "a volume that names no content_source, and so may be empty";
            (is_copy && made.content_source.is_none()).then(|| flaw.to_owned())
        };
        if let Some(flaw) = flaw {
            let request = wire::DeleteVolumeRequest { volume_id: made.volume_id, secrets };
            let deleted = controller.client.call(request, controller.timeout).await;
            deleted.map_err(|error| failed(driver, &error).context(MayHaveHappened))?;
            bail!("driver {driver} made {flaw}");
        }

        let spec = volume.spec.get_or_insert_default();
        if made.capacity_bytes > required {
            let size = Quantity::of_bytes(made.capacity_bytes);
            spec.capacity = Some([("storage".into(), size.into())].into());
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
    node: Option<&str>,
) -> Result<()> {
    let Some(source) = volume.spec.as_ref().and_then(|spec| spec.csi.as_ref()) else {
        return Ok(());
    };
    let controller = drivers.controller(&source.driver, Role::Provisioner, node).await?;
    let secrets = match secrets(store, deletion_secret(volume).as_ref()) {
        // The Secret may have been deleted long ago; another driver can say if it minds.
        Err(_) if source.driver != DRIVER => Map::new(),
        secrets => secrets?,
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

/// Returns the Secret of a volume's DeleteVolume.
pub fn deletion_secret(volume: &PersistentVolume) -> Option<SecretReference> {
    let source = volume.spec.as_ref()?.csi.as_ref()?;
    if source.driver == DRIVER {
        // It deletes through an ordinary mount.
        return source.node_publish_secret_ref.clone();
    }
    let [name, namespace] = DELETION_SECRET.map(|key| volume.annotation(key).map(String::from));
    Some(SecretReference { name, namespace })
}

/// Returns the node whose controller has made a volume or a snapshot's content.
pub fn home(object: &impl Resource) -> Option<&str> {
    object.annotation(PROVISIONED_ON)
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
