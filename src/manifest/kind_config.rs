//! The nodes of a kind `Cluster` file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::decode::Decoder;
use super::field::{Faults, Field};
use super::problem::Source;
use super::text::{self, Node, Value};
use super::{Problem, Propagation};

pub(super) const API_VERSION: &str = "kind.x-k8s.io/v1alpha4";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KindCluster {
    /// The nodes, in the order of the file. There is at least one.
    pub nodes: Vec<KindNode>,
    /// A notice that names the keys that need a real cluster.
    pub notice: Option<String>,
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
    let tree = match text::parse(text).into_iter().next() {
        Some(document) => document.map_err(|error| vec![error.in_file(file)])?,
        None => Node { line: 1, value: Value::Null },
    };
    let source = Source { file: file.into(), tree };
    let faults = Faults::default();
    let cluster = decode(&source.tree, &faults.root());
    let problems = faults.into_problems(&source, None);
    cluster.filter(|_| problems.is_empty()).ok_or(problems)
}

fn decode(tree: &Node, at: &Field) -> Option<KindCluster> {
    for (key, value) in [("kind", "Cluster"), ("apiVersion", API_VERSION)] {
        if tree.string(key) != Some(value) {
            let cure = format!("write {key}: {value}");
            at.child(key).refuse_with("this is not a cluster file that kind reads", cure);
            return None;
        }
    }
    let mut tree = tree.clone();
    quote_labels(&mut tree);
    let decoded = ClusterFile::deserialize(Decoder::new(&tree, at.clone()));
    Some(decoded.inspect_err(|error| at.refuse(error.to_string())).ok()?.into_cluster(at))
}

/// Turns the nodes' label values into strings. kind takes `ingress-ready: true` as a label, where
/// Kubernetes wants quotes.
fn quote_labels(tree: &mut Node) {
    let nodes = tree.entries_mut().and_then(|entries| entries.get_mut("nodes"));
    let Some(Node { value: Value::List(nodes), .. }) = nodes else { return };
    let labels = std::sync::Arc::make_mut(nodes)
        .iter_mut()
        .filter_map(|node| node.entries_mut()?.get_mut("labels")?.entries_mut());
    for label in labels.flat_map(BTreeMap::values_mut) {
        let text = match label.value {
            Value::Bool(boolean) => boolean.to_string(),
            Value::Integer(integer) => integer.to_string(),
            Value::Float(float) => float.to_string(),
            _ => continue,
        };
        label.value = Value::String(text.into());
    }
}

/// A key that needs a real cluster.
type Unused = Option<IgnoredAny>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClusterFile {
    #[serde(rename = "kind")]
    _kind: IgnoredAny,
    #[serde(rename = "apiVersion")]
    _api_version: IgnoredAny,
    name: String,
    nodes: Vec<NodeEntry>,
    networking: Unused,
    feature_gates: Unused,
    runtime_config: Unused,
    kubeadm_config_patches: Unused,
    #[serde(rename = "kubeadmConfigPatchesJSON6902")]
    kubeadm_json_patches: Unused,
    containerd_config_patches: Unused,
    #[serde(rename = "containerdConfigPatchesJSON6902")]
    containerd_json_patches: Unused,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeEntry {
    role: String,
    labels: BTreeMap<String, String>,
    extra_mounts: Vec<MountEntry>,
    image: Unused,
    extra_port_mappings: Unused,
    kubeadm_config_patches: Unused,
    #[serde(rename = "kubeadmConfigPatchesJSON6902")]
    kubeadm_json_patches: Unused,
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
    fn into_cluster(mut self, at: &Field) -> KindCluster {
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
        KindCluster { nodes, notice: self.notice() }
    }

    fn notice(&self) -> Option<String> {
        let of_cluster = [
            ("networking", self.networking),
            ("featureGates", self.feature_gates),
            ("runtimeConfig", self.runtime_config),
            ("kubeadmConfigPatches", self.kubeadm_config_patches),
            ("kubeadmConfigPatchesJSON6902", self.kubeadm_json_patches),
            ("containerdConfigPatches", self.containerd_config_patches),
            ("containerdConfigPatchesJSON6902", self.containerd_json_patches),
        ];
        let of_nodes = self.nodes.iter().flat_map(|node| {
            [
                ("image", node.image),
                ("extraPortMappings", node.extra_port_mappings),
                ("kubeadmConfigPatches", node.kubeadm_config_patches),
                ("kubeadmConfigPatchesJSON6902", node.kubeadm_json_patches),
            ]
        });
        let keys: BTreeSet<_> =
            of_nodes.chain(of_cluster).filter_map(|(key, value)| value.map(|_| key)).collect();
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
mod tests {
    use super::*;

    fn cluster(body: &str) -> Result<KindCluster, Vec<Problem>> {
        parse("kind.yaml", &format!("kind: Cluster\napiVersion: {API_VERSION}\n{body}"))
    }

    #[test]
    fn nodes_are_named_as_kind_names_them() {
        let names =
            |body| Vec::from_iter(cluster(body).unwrap().nodes.into_iter().map(|it| it.name));
        assert_eq!(names(""), ["kind-control-plane"]);
        assert_eq!(
            names("name: a\nnodes: [{role: worker}, {}, {role: worker}]"),
            ["a-worker", "a-control-plane", "a-worker2"]
        );
    }

    #[test]
    fn mounts_labels_and_unused_keys() {
        let body = "
networking: {ipFamily: dual}
nodes:
- image: kindest/node
  labels: {ingress-ready: true}
  extraMounts:
  - {hostPath: ./a/../b, containerPath: /c/./d/, readOnly: yes, propagation: Bidirectional}";
        let KindCluster { nodes, notice } = cluster(body).unwrap();
        assert_eq!(notice.unwrap(), "ignored keys that need a real cluster: image, networking");
        assert_eq!(nodes[0].labels["ingress-ready"], "true");
        let expected = ExtraMount {
            host_path: std::env::current_dir().unwrap().join("b"),
            container_path: "/c/d".into(),
            read_only: true,
            selinux_relabel: false,
            propagation: Propagation::Bidirectional,
        };
        assert_eq!(nodes[0].extra_mounts, [expected]);
    }

    #[test]
    fn every_fault_is_reported() {
        let body = "nodes:
- role: master
  extraMounts:
  - {hostPath: /a, containerPath: /a, mountPropagation: None}
  - {hostPath: /a, containerPath: a, propagation: rslave}
  - {containerPath: /a/}";
        let problems = Vec::from_iter(cluster(body).unwrap_err().iter().map(Problem::to_string));
        let expected = [
            ":4: nodes[0].role: \"master\" is not a role",
            ":6: nodes[0].extraMounts[0].mountPropagation: unknown field; did you mean propagation?",
            ":7: nodes[0].extraMounts[1].containerPath: must be an absolute path",
            "rslave is spelled HostToContainer",
            ":8: nodes[0].extraMounts[2].hostPath: required",
            "another extra mount of this node has the same path",
        ];
        assert_eq!(problems.len(), expected.len(), "{problems:#?}");
        assert!(problems.iter().zip(expected).all(|(it, part)| it.contains(part)), "{problems:#?}");
        assert!(
            parse("kind.yaml", "kind: Cluster\napiVersion: kind.sigs.k8s.io/v1alpha3").is_err()
        );
    }
}
