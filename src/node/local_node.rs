//! One node of an engine. There is one that shows the host's files, or those of a kind config.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Pod, PodSpec};

use crate::manifest::kind_config::KindNode;
use crate::manifest::selector;
use crate::volume::{self, KUBELET_DIR, NodeFiles};

pub struct LocalNode {
    /// As it was configured. Its extra mounts may have changed since; see `tree`.
    pub config: KindNode,
    pub context: Arc<volume::VolumeContext>,
}

/// All nodes of an engine. Cheap to clone.
#[derive(Clone)]
pub struct Nodes(Arc<[LocalNode]>);

impl Nodes {
    pub fn new(nodes: impl Iterator<Item = LocalNode>) -> Self {
        Self(nodes.collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &LocalNode> {
        self.0.iter()
    }

    pub fn get(&self, name: &str) -> Option<&LocalNode> {
        self.iter().find(|node| node.name() == name)
    }

    /// Returns the node that a pod has, or the only one that it could have.
    pub fn of(&self, pod: &Pod) -> Option<&LocalNode> {
        match (volume::spec_of(pod).node_name.as_deref(), &*self.0) {
            (None | Some(""), [only]) => Some(only),
            (name, _) => self.get(name?),
        }
    }
}

impl LocalNode {
    pub fn name(&self) -> &str {
        &self.config.name
    }

    /// Returns its labels, with the topology of its drivers.
    pub fn labels(&self) -> BTreeMap<String, String> {
        let mut labels = labels(&self.config);
        for (_, driver) in self.context.drivers.all().iter().filter(|(node, _)| node == self.name())
        {
            labels.extend(driver.topology.clone());
        }
        labels
    }

    /// Returns where this process finds the node's kubelet folder.
    pub fn kubelet_dir(&self) -> PathBuf {
        self.context.files.locate(Path::new(KUBELET_DIR))
    }

    pub fn is_selected_by(&self, spec: &PodSpec) -> bool {
        selects(spec, self.name(), &self.labels())
    }
}

/// Returns the config of the node that shows the host's files.
pub fn of_host() -> KindNode {
    let name = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    let is_usable = !name.is_empty()
        && name.chars().all(|each| each.is_ascii_alphanumeric() || "-.".contains(each));
    let name = if is_usable { name } else { "localhost".to_owned() };
    KindNode { name, worker: true, labels: BTreeMap::new(), extra_mounts: Vec::new() }
}

pub fn labels(node: &KindNode) -> BTreeMap<String, String> {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let usual = [
        ("kubernetes.io/os", "linux"),
        ("kubernetes.io/arch", architecture),
        ("kubernetes.io/hostname", &node.name),
        ("beta.kubernetes.io/os", "linux"),
        ("beta.kubernetes.io/arch", architecture),
    ];
    let role = (!node.worker).then_some(("node-role.kubernetes.io/control-plane", ""));
    let usual =
        usual.into_iter().chain(role).map(|(key, value)| (key.to_owned(), value.to_owned()));
    usual.chain(node.labels.clone()).collect()
}

/// Whether a pod's nodeName, nodeSelector and required node affinity allow a node.
pub fn selects(spec: &PodSpec, name: &str, labels: &BTreeMap<String, String>) -> bool {
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required =
        affinity.and_then(|each| each.required_during_scheduling_ignored_during_execution.as_ref());
    spec.node_name.as_deref().is_none_or(|wanted| wanted.is_empty() || wanted == name)
        && spec.node_selector.iter().flatten().all(|(key, value)| labels.get(key) == Some(value))
        && required.is_none_or(|required| selector::matches_node(required, name, labels))
}

/// Creates the folders that drivers expect of a kubelet.
pub fn create_kubelet_dirs(files: &NodeFiles) -> Result<()> {
    let create = |name| files.create_dir(&Path::new(KUBELET_DIR).join(name), 0o750).map(drop);
    ["pods", "plugins", "plugins_registry", "plugin-containers"].into_iter().try_for_each(create)
}
