//! Manifests that are written for rancher's local-path-provisioner.
//!
//! That program needs the Kubernetes API. The built-in provisioner answers to its name, and keeps
//! the data in the state folder, so the user has to hear which of the configured folders stay empty.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaimSpec};
use k8s_openapi::api::storage::v1::StorageClass;
use serde::Deserialize;

use crate::manifest::{IS_DEFAULT_CLASS, Object, Resource};
use crate::report;
use crate::volume::local::PROVISIONERS;

const PROGRAM: &str = "local-path-provisioner";
const RANCHERS: &str = PROVISIONERS[1];
/// The parameters of a class that choose a claim's folder.
const PARAMETERS: [&str; 2] = ["nodePath", "pathPattern"];
const OWN_FOLDER: &str = "for a folder of your own, write a hostPath PersistentVolume";

/// The provisioner's `config.json`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    node_path_map: Option<Vec<NodePaths>>,
    shared_file_system_path: Option<String>,
    storage_class_configs: Option<BTreeMap<String, Config>>,
}

#[derive(Deserialize)]
struct NodePaths {
    paths: Option<Vec<String>>,
}

impl Config {
    fn of(map: &ConfigMap) -> Option<Self> {
        serde_json::from_str(map.data.as_ref()?.get("config.json")?).ok()
    }

    /// Returns the folders for one class, or with `None` for all.
    fn folders(&self, class: Option<&str>) -> BTreeSet<&str> {
        let by_node = self.node_path_map.iter().flatten().flat_map(|it| it.paths.iter().flatten());
        let general = by_node.chain(&self.shared_file_system_path).map(String::as_str);
        let classes = self.storage_class_configs.iter().flatten();
        let chosen = classes.filter(|(name, _)| class.is_none_or(|class| class == *name));
        let all = general.chain(chosen.flat_map(|(_, config)| config.folders(None)));
        all.filter(|folder| !folder.is_empty()).collect()
    }
}

/// Tells whether [`report`] has to know the node's StorageClasses and ConfigMaps, for this object.
pub fn depends_on_others(object: &Object) -> bool {
    match object {
        Object::ConfigMap(map) => folders_in(map, None).is_some(),
        Object::StorageClass(class) => class.provisioner == RANCHERS,
        other => runs_the_provisioner(other) || !other.claim_specs().is_empty(),
    }
}

/// Warns of what will not work as the `given` objects say. `present` are those that the node has
/// already, and `claims` is the built-in provisioner's folder.
pub fn report(given: &[Object], present: &[Object], claims: &Path) {
    let claims = claims.display();
    let keys = BTreeSet::from_iter(given.iter().map(Object::key));
    let all = || given.iter().chain(present.iter().filter(|it| !keys.contains(&it.key())));
    let maps = Vec::from_iter(all().filter_map(ConfigMap::from_object));
    let programs = Vec::from_iter(given.iter().filter(|it| runs_the_provisioner(it)));
    for program in &programs {
        report::warning(format_args!(
            "{}: {PROGRAM} needs the Kubernetes API, so it cannot work here; leave it out, as \
             mountlet provisions for {RANCHERS} by itself, in {claims}",
            program.key()
        ));
    }

    let new_maps = given.iter().filter_map(ConfigMap::from_object);
    let new_folders = Vec::from_iter(new_maps.filter_map(|map| folders_in(map, None)));
    let mut has_named_folders = false;
    for class in all().filter_map(StorageClass::from_object) {
        let (key, provisioner) = (class.key(), class.provisioner.as_str());
        let is_new = keys.contains(&key);
        let is_reconfigured =
            provisioner == RANCHERS && !(new_folders.is_empty() && programs.is_empty());
        let is_used = || {
            given.iter().flat_map(Object::claim_specs).any(|(claim, _)| is_of_class(claim, class))
        };
        let unused = unused_settings(class, &maps).join(", ");
        let taken = format!(
            "{key}: mountlet's built-in provisioner takes its claims, and keeps their data in {claims}"
        );
        if !PROVISIONERS.contains(&provisioner) {
            // The Helm chart names the provisioner after its release. No CSI driver has a slash.
            if is_new && provisioner.contains('/') && provisioner.contains("local-path") {
                report::warning(format_args!(
                    "{key}: nothing provisions for {provisioner} here, as {PROGRAM} needs the \
                     Kubernetes API; with provisioner: {RANCHERS}, mountlet does so in {claims}"
                ));
            }
        } else if !unused.is_empty() && (is_new || is_reconfigured || is_used()) {
            report::warning(format_args!("{taken}. It does not use {unused}; {OWN_FOLDER}"));
            has_named_folders |= provisioner == RANCHERS;
        } else if is_new && provisioner == RANCHERS {
            report::notice(taken);
        }
    }
    if !has_named_folders && !new_folders.is_empty() {
        report::warning(format_args!(
            "mountlet keeps the data of claims for {RANCHERS} in {claims}. It does not use {}; \
             {OWN_FOLDER}",
            new_folders.join(", ")
        ));
    }
}

/// Names what would choose the folders of a class's claims on Kubernetes.
fn unused_settings(class: &StorageClass, maps: &[&Arc<ConfigMap>]) -> Vec<String> {
    let parameter = |name| Some(format!("the {name} {}", class.parameters.as_ref()?.get(name)?));
    let maps = maps.iter().filter(|_| class.provisioner == RANCHERS);
    let configured = maps.filter_map(|map| folders_in(map, Some(class.name())));
    PARAMETERS.into_iter().filter_map(parameter).chain(configured).collect()
}

/// Names the folders in a ConfigMap, if it is one of the provisioner's.
fn folders_in(map: &ConfigMap, class: Option<&str>) -> Option<String> {
    let folders = Vec::from_iter(Config::of(map)?.folders(class)).join(" and ");
    (!folders.is_empty()).then(|| format!("{folders} of {}", map.key()))
}

fn runs_the_provisioner(object: &Object) -> bool {
    let containers = object.pod_spec().into_iter().flat_map(|(spec, _)| &spec.containers);
    containers.filter_map(|it| it.image.as_ref()?.rsplit('/').next()).any(|it| it.contains(PROGRAM))
}

fn is_of_class(claim: &PersistentVolumeClaimSpec, class: &StorageClass) -> bool {
    match &claim.storage_class_name {
        Some(name) => name == class.name(),
        None => class.annotation(IS_DEFAULT_CLASS) == Some("true"),
    }
}
