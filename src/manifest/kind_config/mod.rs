//! The nodes of a kind `Cluster` file. The keys that need a real cluster are not used, but are held
//! to kind's rules, so that a file which is valid here is valid there.

mod networking;
mod patches;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use self::networking::{Networking, PortMapping};
use self::patches::JsonPatch;
use super::decode::Decoder;
use super::field::{Faults, Field};
use super::problem::Source;
use super::text::{self, Dialect, Node, Value};
use super::{Problem, Propagation};

pub(super) const API_VERSION: &str = "kind.x-k8s.io/v1alpha4";

/// kind's YAML. Under these keys, it wants booleans or numbers.
const DIALECT: Dialect = Dialect::Kind {
    typed_keys: &[
        "apiServerPort",
        "containerPort",
        "disableDefaultCNI",
        "featureGates",
        "hostPort",
        "readOnly",
        "selinuxRelabel",
    ],
};

#[derive(Clone, Debug, Default)]
pub struct KindCluster {
    /// The nodes, in the order of the file. There is at least one.
    pub nodes: Vec<KindNode>,
    /// A notice that names the keys that need a real cluster.
    pub notice: Option<String>,
    pub tilde_paths: Vec<TildePath>,
}

/// An extra mount's hostPath that starts with `~`, which kind takes for the name of a folder.
#[derive(Clone, Debug)]
pub struct TildePath {
    /// Its file, line and field.
    pub place: Problem,
    pub written: String,
    pub meant: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KindNode {
    pub name: String,
    pub worker: bool,
    /// The node's labels, only those in the file.
    pub labels: BTreeMap<String, String>,
    pub extra_mounts: Vec<ExtraMount>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExtraMount {
    /// The absolute path on the host.
    pub host_path: PathBuf,
    /// The absolute path on the node, with no `.` or `..`.
    pub container_path: PathBuf,
    pub read_only: bool,
    pub selinux_relabel: bool,
    pub propagation: Propagation,
}

pub fn load(path: &Path) -> Result<KindCluster, Vec<Problem>> {
    let text = text::read(path).map_err(|problem| vec![*problem])?;
    parse(&text::name_of(path), &text)
}

fn parse(file: &str, text: &str) -> Result<KindCluster, Vec<Problem>> {
    // Like kind, read the first document alone.
    let tree = match text::parse_as(text, DIALECT).into_iter().next() {
        Some(document) => document.map_err(|error| vec![error.in_file(file)])?,
        None => Node { line: 1, value: Value::Null },
    };
    let source = Source { file: file.into(), tree };
    let faults = Faults::default();
    let cluster = decode(&source, &faults.root());
    let problems = faults.into_problems(&source, None);
    cluster.filter(|_| problems.is_empty()).ok_or(problems)
}

fn decode(source: &Source, at: &Field) -> Option<KindCluster> {
    let tree = &source.tree;
    for (key, value) in [("kind", "Cluster"), ("apiVersion", API_VERSION)] {
        if tree.string(key) != Some(value) {
            let cure = format!("write {key}: {value}");
            at.child(key).refuse_with("this is not a cluster file that kind reads", cure);
            return None;
        }
    }
    let decoded = ClusterFile::deserialize(Decoder::new(tree, at.clone()));
    Some(decoded.inspect_err(|error| at.refuse(error.to_string())).ok()?.into_cluster(source, at))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClusterFile {
    #[serde(rename = "kind")]
    _kind: IgnoredAny,
    #[serde(rename = "apiVersion")]
    _api_version: IgnoredAny,
    name: String,
    nodes: Vec<NodeEntry>,
    networking: Option<Networking>,
    feature_gates: Option<BTreeMap<String, bool>>,
    runtime_config: Option<BTreeMap<String, String>>,
    kubeadm_config_patches: Option<Vec<String>>,
    #[serde(rename = "kubeadmConfigPatchesJSON6902")]
    kubeadm_json_patches: Option<Vec<JsonPatch>>,
    containerd_config_patches: Option<Vec<String>>,
    #[serde(rename = "containerdConfigPatchesJSON6902")]
    containerd_json_patches: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeEntry {
    role: String,
    labels: BTreeMap<String, String>,
    extra_mounts: Vec<MountEntry>,
    image: Option<String>,
    extra_port_mappings: Option<Vec<PortMapping>>,
    kubeadm_config_patches: Option<Vec<String>>,
    #[serde(rename = "kubeadmConfigPatchesJSON6902")]
    kubeadm_json_patches: Option<Vec<JsonPatch>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct MountEntry {
    host_path: String,
    container_path: String,
    read_only: bool,
    selinux_relabel: bool,
    propagation: String,
}

impl ClusterFile {
    fn into_cluster(mut self, source: &Source, at: &Field) -> KindCluster {
        let name = if self.name.is_empty() { "kind" } else { &self.name };
        if !name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-')) {
            at.child("name").refuse("must consist of lower-case letters, digits, '.' and '-'");
        }
        if self.nodes.is_empty() {
            self.nodes.push(NodeEntry::default());
        }
        let mut counts = BTreeMap::new();
        let mut nodes = Vec::new();
        for (node, at) in at.each("nodes", [&self.nodes]) {
            let role = if node.role.is_empty() { "control-plane" } else { &node.role };
            if !matches!(role, "control-plane" | "worker") {
                let message = format!("{role:?} is not a role");
                at.child("role").refuse_with(message, "use control-plane or worker");
            }
            let count = counts.entry(role).and_modify(|count| *count += 1).or_insert(1);
            let number = if *count == 1 { String::new() } else { count.to_string() };
            nodes.push(KindNode {
                name: format!("{name}-{role}{number}"),
                worker: role == "worker",
                labels: node.labels.clone(),
                extra_mounts: extra_mounts(&node.extra_mounts, &at),
            });
        }
        if nodes.iter().all(|node| node.worker) {
            at.child("nodes").refuse_with("has no control plane", "add `- role: control-plane`");
        }
        self.validate_unused(at);
        KindCluster { tilde_paths: self.tilde_paths(&nodes, source), nodes, notice: self.notice() }
    }

    fn tilde_paths(&self, nodes: &[KindNode], source: &Source) -> Vec<TildePath> {
        let mut found = Vec::new();
        for (number, (entry, node)) in self.nodes.iter().zip(nodes).enumerate() {
            let mounts = entry.extra_mounts.iter().zip(&node.extra_mounts).enumerate();
            for (index, (entry, mount)) in mounts.filter(|(_, it)| it.0.host_path.starts_with('~'))
            {
                let field = Some(format!("nodes[{number}].extraMounts[{index}].hostPath"));
                found.push(TildePath {
                    place: source.place(Problem { field, ..Problem::default() }),
                    written: entry.host_path.clone(),
                    meant: mount.host_path.clone(),
                });
            }
        }
        found
    }

    fn validate_unused(&self, at: &Field) {
        if let Some(networking) = &self.networking {
            networking.validate(&at.child("networking"));
        }
        patches::validate_kubeadm(&self.kubeadm_config_patches, &self.kubeadm_json_patches, at);
        patches::validate_containerd(
            &self.containerd_config_patches,
            &self.containerd_json_patches,
            at,
        );
        for (node, at) in at.each("nodes", [&self.nodes]) {
            networking::validate_ports(&node.extra_port_mappings, &at);
            patches::validate_kubeadm(
                &node.kubeadm_config_patches,
                &node.kubeadm_json_patches,
                &at,
            );
        }
    }

    fn notice(&self) -> Option<String> {
        let of_cluster = [
            ("networking", self.networking.is_some()),
            ("featureGates", self.feature_gates.is_some()),
            ("runtimeConfig", self.runtime_config.is_some()),
            ("kubeadmConfigPatches", self.kubeadm_config_patches.is_some()),
            ("kubeadmConfigPatchesJSON6902", self.kubeadm_json_patches.is_some()),
            ("containerdConfigPatches", self.containerd_config_patches.is_some()),
            ("containerdConfigPatchesJSON6902", self.containerd_json_patches.is_some()),
        ];
        let of_nodes = self.nodes.iter().flat_map(|node| {
            [
                ("image", node.image.is_some()),
                ("extraPortMappings", node.extra_port_mappings.is_some()),
                ("kubeadmConfigPatches", node.kubeadm_config_patches.is_some()),
                ("kubeadmConfigPatchesJSON6902", node.kubeadm_json_patches.is_some()),
            ]
        });
        let keys: BTreeSet<_> =
            of_nodes.chain(of_cluster).filter_map(|(key, is_set)| is_set.then_some(key)).collect();
        let keys = Vec::from_iter(keys).join(", ");
        (!keys.is_empty()).then(|| format!("ignored keys that need a real cluster: {keys}"))
    }
}

fn extra_mounts(entries: &Vec<MountEntry>, at: &Field) -> Vec<ExtraMount> {
    let mut targets = BTreeSet::new();
    let mut mounts = Vec::new();
    for (entry, at) in at.each("extraMounts", [entries]) {
        // kind resolves against the working folder, not the file's.
        let host_path = std::path::absolute(&entry.host_path).map(|path| clean(&path));
        let host_path = host_path.inspect_err(|error| match entry.host_path.as_str() {
            "" => at.child("hostPath").refuse("required"),
            _ => at.child("hostPath").refuse(format!("cannot be made absolute: {error}")),
        });
        let container_path = clean(Path::new(&entry.container_path));
        let target = at.child("containerPath");
        if entry.container_path.is_empty() {
            target.refuse("required");
        } else if !entry.container_path.starts_with('/') {
            target.refuse_with("must be an absolute path", "start it with /");
        } else if container_path == Path::new("/") {
            target.refuse_with("cannot be the node's root", "use a folder such as /host");
        } else if !targets.insert(container_path.clone()) {
            target.refuse("another extra mount of this node has the same path");
        }
        let mode = if entry.propagation.is_empty() { "None" } else { &entry.propagation };
        let propagation = Propagation::parse(mode)
            .map_err(|(message, cure)| at.child("propagation").refuse_with(message, cure));
        mounts.push(ExtraMount {
            host_path: host_path.unwrap_or_default(),
            container_path,
            read_only: entry.read_only,
            selinux_relabel: entry.selinux_relabel,
            propagation: propagation.unwrap_or_default(),
        });
    }
    mounts
}

/// Resolves `.` and `..` by their spelling alone, as kind does.
fn clean(path: &Path) -> PathBuf {
    let mut clean = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => _ = clean.pop(),
            _ => {}
        }
    }
    clean
}

#[cfg(test)]
mod tests;
