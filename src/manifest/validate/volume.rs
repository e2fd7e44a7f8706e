//! The volumes of a pod.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{
    DownwardAPIVolumeFile, EphemeralVolumeSource, KeyToPath, PodSpec, ProjectedVolumeSource, Volume,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::format::Format;
use super::rules::{PULL_POLICIES, quoted};
use super::{env, meta, source, storage};
use crate::manifest::field::Field;
use crate::manifest::{Quantity, items, text_of};

const FILE_FIELDS: &[&str] = &[
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "metadata.labels",
    "metadata.annotations",
];

pub fn all(pod: &PodSpec, at: &Field) {
    let mut names = HashSet::new();
    for (volume, at) in at.each("volumes", &pod.volumes) {
        at.child("name").format(&volume.name, Format::Label);
        at.child("name").unique(&volume.name, &mut names);
        source::check(volume, source::OF_POD, &at);
        built_in(volume, &at);
    }
}

/// Checks the volume rules that only a Pod has to meet, and not a template.
pub fn of_named_pod(pod: &PodSpec, pod_name: &str, at: &Field) {
    let claim_of = |volume: &Volume| format!("{pod_name}-{}", volume.name);
    let ephemeral = items(&pod.volumes).iter().filter(|volume| volume.ephemeral.is_some());
    let own_claims: HashSet<String> = ephemeral.map(claim_of).collect();
    for (volume, at) in at.each("volumes", &pod.volumes) {
        if let Some(image) = &volume.image {
            at.child("image.reference").required(text_of(&image.reference));
        }
        if let Some(claim) = &volume.persistent_volume_claim {
            let rule = "is the claim of one of this pod's ephemeral volumes";
            at.child("persistentVolumeClaim.claimName")
                .refuse_if(own_claims.contains(&claim.claim_name), rule);
        }
        let is_long = volume.ephemeral.is_some() && claim_of(volume).len() > 253;
        at.child("name").refuse_if(is_long, "with the pod's name, is too long to name a claim");
    }
}

fn built_in(volume: &Volume, at: &Field) {
    if let Some(limit) = volume.empty_dir.as_ref().and_then(|it| it.size_limit.as_ref()) {
        let is_negative = Quantity::of(limit) < Quantity::default();
        at.child("emptyDir.sizeLimit").refuse_if(is_negative, "must not be negative");
    }
    if let Some(source) = &volume.config_map {
        let at = at.child("configMap");
        at.child("defaultMode").file_mode(source.default_mode);
        keys(&source.items, &at);
    }
    if let Some(source) = &volume.secret {
        let at = at.child("secret");
        at.child("defaultMode").file_mode(source.default_mode);
        keys(&source.items, &at);
    }
    if let Some(source) = &volume.downward_api {
        let at = at.child("downwardAPI");
        at.child("defaultMode").file_mode(source.default_mode);
        downward_files(&source.items, &at);
    }
    if let Some(source) = &volume.projected {
        projected(source, &at.child("projected"));
    }
    if let Some(source) = &volume.csi {
        at.child("csi.driver").format(&source.driver, Format::DriverName);
        if let Some(secret) = &source.node_publish_secret_ref {
            let name = at.child("csi.nodePublishSecretRef.name");
            if name.required(&secret.name) {
                name.reported_at(&at.child("csi.name")).format(&secret.name, Format::Subdomain);
            }
        }
    }
    if let Some(source) = &volume.ephemeral {
        ephemeral(source, &at.child("ephemeral.volumeClaimTemplate"));
    }
    if let Some(source) = &volume.image {
        at.child("image.pullPolicy").one_of_if_set(&source.pull_policy, PULL_POLICIES);
    }
}

fn keys(keys: &Option<Vec<KeyToPath>>, at: &Field) {
    for (item, at) in at.each("items", keys) {
        at.child("key").required(&item.key);
        at.child("path").projected_path(&item.path);
        at.child("mode").file_mode(item.mode);
    }
}

fn downward_files(files: &Option<Vec<DownwardAPIVolumeFile>>, source: &Field) {
    for (file, at) in source.each("items", files) {
        let at = at.reported_at(source);
        at.child("path").projected_path(&file.path);
        at.child("mode").file_mode(file.mode);
        at.exactly_one(&[
            ("fieldRef", file.field_ref.is_some()),
            ("resourceFieldRef", file.resource_field_ref.is_some()),
        ]);
        if let Some(selector) = &file.field_ref {
            env::field_ref(selector, FILE_FIELDS, &at.child("fieldRef"));
        }
        if let Some(selector) = &file.resource_field_ref {
            let at = at.child("resourceFieldRef");
            at.child("containerName").required(text_of(&selector.container_name));
            env::resource_ref(selector, &at);
        }
    }
}

fn projected(source: &ProjectedVolumeSource, volume: &Field) {
    volume.child("defaultMode").file_mode(source.default_mode);
    let mut taken = HashSet::new();
    for (part, at) in volume.each("sources", &source.sources) {
        let kinds = [
            ("secret", part.secret.is_some()),
            ("configMap", part.config_map.is_some()),
            ("downwardAPI", part.downward_api.is_some()),
            ("serviceAccountToken", part.service_account_token.is_some()),
        ];
        if kinds.iter().any(|&(_, is_set)| is_set) {
            at.exactly_one(&kinds);
        }
        let mut paths = Vec::new();
        let secret = part.secret.as_ref().map(|it| ("secret", &it.name, &it.items));
        let config_map = part.config_map.as_ref().map(|it| ("configMap", &it.name, &it.items));
        for (kind, name, list) in secret.into_iter().chain(config_map) {
            at.child(kind).child("name").required(name);
            keys(list, &at.child(kind));
            paths.extend(items(list).iter().map(|item| &item.path));
        }
        if let Some(downward) = &part.downward_api {
            downward_files(&downward.items, &at.child("downwardAPI"));
            paths.extend(items(&downward.items).iter().map(|file| &file.path));
        }
        if let Some(token) = &part.service_account_token {
            let at = at.child("serviceAccountToken");
            at.child("expirationSeconds").within(token.expiration_seconds, 600..=1 << 32);
            at.child("path").reported_at(&volume.child("path")).projected_path(&token.path);
        }
        for path in paths.into_iter().filter(|path| !path.is_empty() && !taken.insert(*path)) {
            at.refuse(format!("the path {} is used twice, and must be unique", quoted(path)));
        }
    }
}

fn ephemeral(source: &EphemeralVolumeSource, at: &Field) {
    let Some(template) = &source.volume_claim_template else { return at.refuse("required") };
    if let Some(metadata) = &template.metadata {
        let at = at.child("metadata");
        meta::labels_and_annotations(metadata, &at);
        let rest = ObjectMeta { labels: None, annotations: None, ..metadata.clone() };
        let rest = serde_json::to_value(rest).unwrap_or_default();
        for (name, _) in rest.as_object().into_iter().flatten().filter(|(_, value)| *value != "") {
            at.child(name).refuse_with("cannot be set", "give only labels and annotations");
        }
    }
    storage::claim(&template.spec, &at.child("spec"));
}
