//! What would keep the claims of a Mounter's StorageClass pending.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::PersistentVolumeClaim as Claim;
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::attributes::{self, Attributes, Names};
use super::{DRIVER, Mounter};
use crate::manifest::{ClassSettings, Document, Manifests, Object, Problem, Resource};

/// Stands for the names that only a claim brings.
const SAMPLE: &str = "sample";

/// Checks each such class, and the claims that name it. A Mounter that is not among the manifests
/// may be in the cluster.
pub fn problems(manifests: &Manifests) -> Vec<Problem> {
    let mut problems = Vec::new();
    for document in &manifests.documents {
        let class = StorageClass::from_object(&document.object);
        let Some(class) = class.filter(|it| it.provisioner == DRIVER) else { continue };
        if let Err(error) =
            attributes::mount_options(class.mount_options.as_deref().unwrap_or_default())
        {
            problems.push(document.problem("mountOptions", error.to_string()));
        }
        let mounter = match check_parameters(manifests, class) {
            Ok(mounter) => mounter,
            Err(error) => {
                problems.push(document.problem("parameters", format!("{error:#}")));
                continue;
            }
        };
        for document in &manifests.documents {
            for (field, claim) in claims_of(document) {
                let spec = claim.spec.as_ref();
                if spec.and_then(|it| it.storage_class_name.as_deref()) == Some(class.name())
                    && let Err(error) = check_claim(document, &claim, mounter)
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
    let names = Names { volume: SAMPLE, claim: Some(SAMPLE), namespace: Some(SAMPLE) };
    let attributes = Attributes::of_class(&settings.parameters(false)?, &names)?;
    let mut mounters = manifests.documents.iter().filter_map(|it| Mounter::from_object(&it.object));
    let mounter = mounters.rfind(|it| it.name() == attributes.mounter).map(|it| &**it);
    mounter.map(|it| it.admit_parameters(&attributes.parameters)).transpose()?;
    Ok(mounter)
}

fn check_claim(document: &Document, claim: &Claim, mounter: Option<&Mounter>) -> Result<()> {
    let spec = claim.spec.clone().unwrap_or_default();
    mounter.map(|it| it.admit_namespace(&document.object.key().namespace)).transpose()?;
    ensure!(
        spec.volume_mode.as_deref() != Some("Block"),
        "a Mounter cannot serve a raw block volume; remove volumeMode"
    );
    ensure!(
        spec.data_source.is_none() && spec.data_source_ref.is_none(),
        "a Mounter makes empty folders, not copies; remove the dataSource"
    );
    Ok(())
}

/// Returns the claims that an object is or makes, each after its field.
fn claims_of(document: &Document) -> Vec<(String, Claim)> {
    let mut claims = Vec::new();
    match &document.object {
        Object::PersistentVolumeClaim(claim) => {
            claims.push(("spec".to_owned(), Claim::clone(claim)))
        }
        Object::StatefulSet(set) => {
            let templates =
                set.spec.iter().flat_map(|it| it.volume_claim_templates.iter().flatten());
            let field = |index| format!("spec.volumeClaimTemplates[{index}]");
            claims.extend(templates.enumerate().map(|(index, it)| (field(index), it.clone())));
        }
        _ => {}
    }
    let Some((pod, path)) = document.object.pod_spec() else { return claims };
    for (index, volume) in pod.volumes.iter().flatten().enumerate() {
        if let Some(template) =
            volume.ephemeral.as_ref().and_then(|it| it.volume_claim_template.as_ref())
        {
            let claim = Claim { spec: Some(template.spec.clone()), ..Default::default() };
            claims.push((format!("{path}.volumes[{index}].ephemeral"), claim));
        }
    }
    claims
}
