//! PersistentVolumes, claims, StorageClasses and CSIDrivers.

use std::collections::{BTreeMap, HashSet};

use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, PersistentVolumeClaimSpec, PersistentVolumeSpec,
};
use k8s_openapi::api::storage::v1::{CSIDriverSpec, StorageClass};
use k8s_openapi::apimachinery::pkg::api::resource;

use super::format::Format;
use super::{meta, placement, source};
use crate::manifest::field::Field;
use crate::manifest::{Quantity, items, text_of};

const ACCESS_MODES: &[&str] =
    &["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod"];
const VOLUME_MODES: &[&str] = &["Filesystem", "Block"];

pub fn volume(spec: &PersistentVolumeSpec, at: &Field) {
    access_modes(&spec.access_modes, at);
    size(&spec.capacity, &at.child("capacity"));
    for (name, _) in spec.capacity.iter().flatten().filter(|(name, _)| *name != "storage") {
        at.child("capacity").index(name).one_of(name, &["storage"]);
    }
    let reclaim = at.child("persistentVolumeReclaimPolicy");
    let policy = text_of(&spec.persistent_volume_reclaim_policy);
    reclaim.one_of(policy, &["Retain", "Delete", "Recycle"]);
    let is_root = spec.host_path.as_ref().is_some_and(|it| {
        it.path.starts_with('/') && it.path.split('/').all(|part| matches!(part, "" | "."))
    });
    reclaim.refuse_if(is_root && policy == "Recycle", "cannot be Recycle for the hostPath /");
    at.child("volumeMode").one_of_if_set(&spec.volume_mode, VOLUME_MODES);
    at.child("storageClassName").format_if_set(&spec.storage_class_name, Format::Subdomain);
    if let Some(class) = &spec.volume_attributes_class_name {
        at.child("volumeAttributesClassName").format(class, Format::Subdomain);
        at.child("csi").refuse_if(spec.csi.is_none(), "required with volumeAttributesClassName");
    }
    source::check(spec, source::OF_PERSISTENT_VOLUME, at);
    if let Some(source) = &spec.csi {
        csi(source, &at.child("csi"));
    }
    let at = at.child("nodeAffinity");
    match spec.node_affinity.as_ref().map(|affinity| &affinity.required) {
        Some(Some(selector)) => placement::node_selector(selector, &at.child("required")),
        Some(None) => at.child("required").refuse("required"),
        None if spec.local.is_some() => {
            let cure = "select a node under required.nodeSelectorTerms, or use hostPath";
            at.refuse_with("required for a local volume", cure);
        }
        None => {}
    }
}

fn csi(source: &CSIPersistentVolumeSource, at: &Field) {
    at.child("driver").format(&source.driver, Format::DriverName);
    at.child("volumeHandle").required(&source.volume_handle);
    // The API server does not look at nodeStageSecretRef.
    for (name, secret) in [
        ("controllerPublishSecretRef", &source.controller_publish_secret_ref),
        ("controllerExpandSecretRef", &source.controller_expand_secret_ref),
        ("nodePublishSecretRef", &source.node_publish_secret_ref),
        ("nodeExpandSecretRef", &source.node_expand_secret_ref),
    ] {
        let Some(secret) = secret else { continue };
        at.child(name).child("name").format(text_of(&secret.name), Format::Subdomain);
        at.child(name).child("namespace").format(text_of(&secret.namespace), Format::Label);
    }
}

pub fn claim(spec: &PersistentVolumeClaimSpec, at: &Field) {
    access_modes(&spec.access_modes, at);
    let requests = spec.resources.as_ref().map_or(&None, |resources| &resources.requests);
    size(requests, &at.child("resources.requests").reported_at(&at.child("resources")));
    at.child("volumeMode").one_of_if_set(&spec.volume_mode, VOLUME_MODES);
    at.child("storageClassName").format_if_set(&spec.storage_class_name, Format::Subdomain);
    at.child("volumeAttributesClassName")
        .format_if_set(&spec.volume_attributes_class_name, Format::Subdomain);
    if let Some(selector) = &spec.selector {
        meta::selector(selector, &at.child("selector"));
    }
    let (Some(source), Some(mirror)) = (&spec.data_source, &spec.data_source_ref) else { return };
    let is_same = (&source.api_group, &source.kind, &source.name)
        == (&mirror.api_group, &mirror.kind, &mirror.name);
    let at = at.child("dataSource");
    at.refuse_if(!is_same, "must match dataSourceRef");
    at.child("name").required(&source.name);
    at.child("kind").required(&source.kind);
    at.child("apiGroup").format_if_set(&source.api_group, Format::Subdomain);
    let is_other_core_kind =
        text_of(&source.api_group).is_empty() && source.kind != "PersistentVolumeClaim";
    at.child("apiGroup").refuse_if(is_other_core_kind, "required unless the source is a claim");
}

fn access_modes(modes: &Option<Vec<String>>, at: &Field) {
    for (mode, at) in at.each("accessModes", modes) {
        at.one_of(mode, ACCESS_MODES);
    }
    let (modes, at) = (items(modes), at.child("accessModes"));
    if modes.is_empty() {
        at.refuse_with("required", "most volumes want [ReadWriteOnce]");
    }
    let single = modes.iter().filter(|mode| *mode == "ReadWriteOncePod").count();
    at.refuse_if(single > 0 && single < modes.len(), "ReadWriteOncePod goes with no other mode");
}

fn size(amounts: &Option<BTreeMap<String, resource::Quantity>>, at: &Field) {
    let at = at.index("storage");
    match amounts.as_ref().and_then(|amounts| amounts.get("storage")).map(Quantity::of) {
        Some(size) => at.refuse_if(size <= Quantity::default(), "must be more than zero"),
        None => at.refuse_with("required", "give a size such as 1Gi"),
    }
}

pub fn class(class: &StorageClass, at: &Field) {
    at.child("provisioner").format(&class.provisioner.to_lowercase(), Format::QualifiedName);
    at.child("reclaimPolicy").one_of_if_set(&class.reclaim_policy, &["", "Delete", "Retain"]);
    at.child("volumeBindingMode")
        .one_of_if_set(&class.volume_binding_mode, &["Immediate", "WaitForFirstConsumer"]);
    if let Some(parameters) = &class.parameters {
        let at = at.child("parameters");
        let size: usize = parameters.iter().map(|(key, value)| key.len() + value.len()).sum();
        let is_large = parameters.len() > 512 || size > 256 << 10;
        at.refuse_if(is_large, "must not exceed 512 entries or 256 KiB");
        at.refuse_if(parameters.contains_key(""), "must not have an empty key");
    }
    for (index, (term, at)) in at.each("allowedTopologies", &class.allowed_topologies).enumerate() {
        let rules = at.child("matchLabelExpressions");
        rules.refuse_if(items(&term.match_label_expressions).is_empty(), "required");
        rules.refuse_if(items(&class.allowed_topologies)[..index].contains(term), "must be unique");
        let mut keys = HashSet::new();
        for (rule, at) in at.each("matchLabelExpressions", &term.match_label_expressions) {
            at.child("key").format(&rule.key, Format::QualifiedName);
            at.child("key").unique(&rule.key, &mut keys);
            at.child("values").refuse_if(rule.values.is_empty(), "required");
            let mut values = HashSet::new();
            at.each("values", [&rule.values]).for_each(|(value, at)| at.unique(value, &mut values));
        }
    }
}

pub fn csi_driver(spec: &CSIDriverSpec, at: &Field) {
    at.child("fsGroupPolicy")
        .one_of_if_set(&spec.fs_group_policy, &["ReadWriteOnceWithFSType", "File", "None"]);
    for (mode, at) in at.each("volumeLifecycleModes", &spec.volume_lifecycle_modes) {
        at.one_of(mode, &["Persistent", "Ephemeral"]);
    }
    let mut audiences = HashSet::new();
    for (request, at) in at.each("tokenRequests", &spec.token_requests) {
        at.child("audience").refuse_if(!audiences.insert(&request.audience), "must be unique");
        at.child("expirationSeconds").within(request.expiration_seconds, 600..=1 << 32);
    }
}
