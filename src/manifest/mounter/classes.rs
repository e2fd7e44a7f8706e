//! What a Mounter's StorageClass gives a claim, and what would keep that pending.

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim as Claim, PersistentVolumeClaimSpec};
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::attributes::{self, Attributes, Names};
use super::{DRIVER, Mounter};
use crate::manifest::{ClassSettings, Document, Manifests, Problem, Resource};

/// Stands for the names that only a claim brings.
const SAMPLE: &str = "sample";

/// Returns the attributes that a class gives the volume of a claim.
pub fn attributes(settings: &ClassSettings<'_>) -> Result<Attributes> {
    let (metadata, volume) = (&settings.claim.metadata, settings.volume_name);
    let names =
        Names { volume, claim: metadata.name.as_deref(), namespace: metadata.namespace.as_deref() };
    check_options(settings.class)?;
    Attributes::of_class(&settings.parameters(false)?, &names)
}

fn check_options(class: &StorageClass) -> Result<()> {
    attributes::mount_options(class.mount_options.as_deref().unwrap_or_default()).map(drop)
}

pub fn refuse_unsupported(wanted: &PersistentVolumeClaimSpec) -> Result<()> {
    ensure!(
        wanted.volume_mode.as_deref() != Some("Block"),
        "a Mounter's volume is no block device; make the claim with volumeMode: Filesystem"
    );
    let (field, reason) = if wanted.data_source.is_some() || wanted.data_source_ref.is_some() {
        ("dataSource or dataSourceRef", "a new volume cannot be filled from a source")
    } else if wanted.selector.is_some() {
        ("selector", "a new volume has no labels to select")
    } else if wanted.volume_attributes_class_name.as_ref().is_some_and(|it| !it.is_empty()) {
        ("volumeAttributesClassName", "a volume's attributes come from its StorageClass")
    } else {
        return Ok(());
    };
    bail!("{reason}; make the claim without a {field}")
}

/// Checks each such class, and the claims that name it. A Mounter that is not among the manifests
/// may be in the cluster.
pub fn problems(manifests: &Manifests) -> Vec<Problem> {
    let mut problems = Vec::new();
    for document in &manifests.documents {
        let class = StorageClass::from_object(&document.object);
        let Some(class) = class.filter(|it| it.provisioner == DRIVER) else { continue };
        let mounter = match check_parameters(manifests, class) {
            Ok(mounter) => mounter,
            Err(error) => {
                let field =
                    if check_options(class).is_err() { "mountOptions" } else { "parameters" };
                problems.push(document.problem(field, format!("{error:#}")));
                continue;
            }
        };
        for document in &manifests.documents {
            for (spec, field) in document.object.claim_specs() {
                if spec.storage_class_name.as_deref() == Some(class.name())
                    && let Err(error) = check_claim(document, spec, mounter)
                {
                    problems.push(document.problem(&field, error.to_string()));
                }
            }
        }
    }
    problems
}

fn check_parameters<'a>(
    manifests: &'a Manifests,
    class: &StorageClass,
) -> Result<Option<&'a Mounter>> {
    let parameters = class.parameters.clone().unwrap_or_default();
    let keys = parameters
        .values()
        .filter_map(|it| it.split_once("${pvc.annotations['")?.1.split_once("']}"));
    let metadata = ObjectMeta {
        name: Some(SAMPLE.into()),
        namespace: Some(SAMPLE.into()),
        annotations: Some(keys.map(|(key, _)| (key.to_owned(), SAMPLE.to_owned())).collect()),
        ..Default::default()
    };
    let claim = Claim { metadata, ..Default::default() };
    let settings = ClassSettings { class, claim: &claim, volume_name: SAMPLE };
    settings.secret("node-publish")?;
    let attributes = attributes(&settings)?;
    let mut mounters = manifests.documents.iter().filter_map(|it| Mounter::from_object(&it.object));
    let mounter = mounters.rfind(|it| it.name() == attributes.mounter).map(|it| &**it);
    mounter.map(|it| it.admit_parameters(&attributes.parameters)).transpose()?;
    Ok(mounter)
}

fn check_claim(
    document: &Document,
    spec: &PersistentVolumeClaimSpec,
    mounter: Option<&Mounter>,
) -> Result<()> {
    mounter.map(|it| it.admit_namespace(&document.object.key().namespace)).transpose()?;
    refuse_unsupported(spec)
}
