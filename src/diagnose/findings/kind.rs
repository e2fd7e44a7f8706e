//! Propagation that a pod asks for, and that a kind node's extra mount does not carry on.

use std::collections::BTreeMap;
use std::path::Path;

use k8s_openapi::api::core::v1::PodSpec;

use super::pod::{Mount, Pod, real};
use super::{Code, Finding};
use crate::manifest::Propagation;
use crate::manifest::kind_config::{ExtraMount, KindCluster, KindNode};

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

pub fn find(pod: &Pod, cluster: &KindCluster) -> Vec<Finding> {
    let may_run = |node: &&KindNode| may_run(pod.workload.spec, node, cluster);
    let nodes: Vec<_> = cluster.nodes.iter().filter(may_run).collect();
    let mut found = Vec::new();
    for mount in pod.containers.iter().flat_map(|container| container.mounts.values()) {
        let Some(folder) = mount.host_path() else { continue };
        let mut stops: BTreeMap<&Path, Vec<&str>> = BTreeMap::new();
        for node in &nodes {
            for extra in crossed(node, &folder).filter(|it| !carries(it, mount.propagation)) {
                stops.entry(&extra.container_path).or_default().push(&node.name);
            }
        }
        found.extend(stops.into_iter().map(|(extra, nodes)| stop(pod, mount, extra, &nodes)));
    }
    found
}

fn stop(pod: &Pod, mount: &Mount, extra: &Path, nodes: &[&str]) -> Finding {
    let lost = if mount.is_bidirectional() {
        "the container's mounts do not reach the host"
    } else {
        "the host's later mounts do not reach the container"
    };
    let what_happens = format!(
        "{} is {}, but that stops at the extra mount {} of {}, so {lost}",
        mount.path,
        mount.propagation,
        extra.display(),
        nodes.join(", "),
    );
    let fix = format!("set propagation: {} on that extra mount", mount.propagation);
    Finding::new(Code::StopsAtNode, pod, mount.field(), what_happens, fix)
}

/// The extra mount that `folder` lies on, and those inside it. A pod that takes the node's whole
/// tree is not after any one of them.
fn crossed<'a>(node: &'a KindNode, folder: &Path) -> impl Iterator<Item = &'a ExtraMount> {
    let around = node.extra_mounts.iter().filter(|it| folder.starts_with(real(&it.container_path)));
    let inside = node.extra_mounts.iter().filter(move |it| {
        let path = real(&it.container_path);
        folder != Path::new("/") && path != folder && path.starts_with(folder)
    });
    around.max_by_key(|it| real(&it.container_path)).into_iter().chain(inside)
}

fn carries(extra: &ExtraMount, wanted: Propagation) -> bool {
    wanted == Propagation::None || [wanted, Propagation::Bidirectional].contains(&extra.propagation)
}

/// Whether a pod may run on `node`, by name, selector and the control plane's taint. Affinity is
/// taken to allow every node.
fn may_run(pod: &PodSpec, node: &KindNode, cluster: &KindCluster) -> bool {
    if let Some(name) = pod.node_name.as_ref().filter(|name| !name.is_empty()) {
        return *name == node.name;
    }
    let matches = |(key, value): (&String, &String)| match key.as_str() {
        "kubernetes.io/hostname" => *value == node.name,
        "kubernetes.io/os" | "kubernetes.io/arch" => true,
        CONTROL_PLANE => !node.worker,
        _ => node.labels.get(key) == Some(value),
    };
    let is_tainted = !node.worker && cluster.nodes.len() > 1;
    let mut tolerated = pod.tolerations.iter().flatten().map(|it| it.key.as_deref().unwrap_or(""));
    let tolerates = tolerated.any(|key| key.is_empty() || key == CONTROL_PLANE);
    // What selects the control plane is meant to run there.
    let is_selected = pod.node_selector.as_ref().is_some_and(|selector| {
        selector.keys().any(|key| !matches!(&**key, "kubernetes.io/os" | "kubernetes.io/arch"))
    });
    pod.node_selector.iter().flatten().all(matches) && (!is_tainted || tolerates || is_selected)
}
