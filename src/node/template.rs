//! Making objects from the templates in other objects.

use k8s_openapi::api::core::v1::{
    PersistentVolumeClaim, PersistentVolumeClaimSpec, Pod, PodTemplateSpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use crate::manifest::{self, Object};

pub fn generated_name(stem: &str) -> String {
    manifest::generate_name(&format!("{stem:.57}-"))
}

pub fn pod(owner: &Object, template: &PodTemplateSpec, name: String) -> Pod {
    let metadata = metadata(owner, template.metadata.as_ref(), name, true);
    Pod { metadata, spec: template.spec.clone(), status: None }
}

/// Makes a claim from a template. One that is `owned` is deleted with `maker`.
pub fn claim(
    maker: &Object,
    template: Option<&ObjectMeta>,
    spec: Option<&PersistentVolumeClaimSpec>,
    name: String,
    owned: bool,
) -> PersistentVolumeClaim {
    PersistentVolumeClaim {
        metadata: metadata(maker, template, name, owned),
        spec: spec.cloned(),
        status: None,
    }
}

fn metadata(
    maker: &Object,
    template: Option<&ObjectMeta>,
    name: String,
    owned: bool,
) -> ObjectMeta {
    let reference = OwnerReference {
        api_version: maker.kind().api_version().to_owned(),
        kind: maker.kind().name().to_owned(),
        name: maker.key().name,
        uid: maker.metadata().uid.clone().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: Some(true),
    };
    ObjectMeta {
        name: Some(name),
        namespace: maker.metadata().namespace.clone(),
        labels: template.and_then(|template| template.labels.clone()),
        annotations: template.and_then(|template| template.annotations.clone()),
        owner_references: owned.then(|| vec![reference]),
        ..ObjectMeta::default()
    }
}

pub fn label<'a>(pod: &'a Pod, key: &str) -> Option<&'a str> {
    pod.metadata.labels.as_ref()?.get(key).map(String::as_str)
}

pub fn set_label(pod: &mut Pod, key: &str, value: impl ToString) {
    pod.metadata.labels.get_or_insert_default().insert(key.to_owned(), value.to_string());
}
