//! The pod or container that a process belongs to, found without asking any daemon.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::text::safe;
use crate::linux::cgroup;
use crate::linux::process::Process;

const UID_LENGTH: usize = 36;
const ID_LENGTH: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Owner {
    pub pid: i32,
    pub command: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<&'static str>,
    /// The pod's name, with its namespace in front where that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
}

impl Owner {
    pub fn of(process: Process) -> Self {
        // This may all be happening inside a container, which is then not worth naming.
        let outer = cgroup::of_process(1);
        let groups = cgroup::of_process(process.0);
        let names = groups.iter().filter(|it| !outer.contains(it)).flat_map(|it| it.rsplit('/'));
        let mut found = names.filter_map(|name| {
            of_mountlet(name, process).or_else(|| Some(of_container(container_id(name)?, process)))
        });
        Self { pid: process.0, command: process.command(), ..found.next().unwrap_or_default() }
    }

    fn new(runtime: &'static str, pod: Option<String>, container: Option<String>) -> Self {
        Self { runtime: Some(runtime), pod, container, ..Self::default() }
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match (&self.pod, &self.container) {
            (Some(pod), Some(container)) => format!("pod {pod}, container {container}"),
            (Some(pod), None) => format!("pod {pod}"),
            (None, Some(container)) => format!("container {container}"),
            (None, None) if self.pid == 1 => "the host".to_owned(),
            (None, None) => self.command.clone(),
        };
        let runtime = self.runtime.map(|runtime| format!("{runtime}, ")).unwrap_or_default();
        write!(formatter, "{} ({runtime}pid {})", safe(name), self.pid)
    }
}

/// Reads the owner from a cgroup named `mountlet-<pod uid>-<container>-<attempt>`.
fn of_mountlet(group: &str, process: Process) -> Option<Owner> {
    let (uid, rest) = group.strip_prefix("mountlet-")?.split_at_checked(UID_LENGTH)?;
    let (container, _attempt) = rest.strip_prefix('-')?.rsplit_once('-')?;
    let pod = process.variable("HOSTNAME").unwrap_or_else(|| uid.to_owned());
    Some(Owner::new("mountlet", Some(pod), Some(container.to_owned())))
}

/// Finds the container id in a cgroup named `ID`, `crio-ID.scope`, `x.slice:cri-containerd:ID` or
/// the like.
fn container_id(group: &str) -> Option<&str> {
    let is_id =
        |word: &&str| word.len() == ID_LENGTH && word.bytes().all(|b| b.is_ascii_hexdigit());
    group.split(['-', '.', ':']).find(is_id).filter(|_| !group.contains("conmon"))
}

fn of_container(id: &str, process: Process) -> Owner {
    let named = of_containerd(id).or_else(|| of_cri_o(id));
    named.or_else(|| of_docker(id)).or_else(|| of_podman(id)).unwrap_or_else(|| {
        let in_pod = process.variable("KUBERNETES_SERVICE_HOST");
        let pod = in_pod.and_then(|_| process.variable("HOSTNAME"));
        Owner { pod, container: Some(id[..12].to_owned()), ..Owner::default() }
    })
}

fn of_containerd(id: &str) -> Option<Owner> {
    let config = ["/run/containerd", "/run/k3s/containerd"].iter().find_map(|state| {
        read(&format!("{state}/io.containerd.runtime.v2.task/k8s.io/{id}/config.json"))
    })?;
    let keys = ["cri.sandbox-namespace", "cri.sandbox-name", "cri.container-name"];
    of_pod("containerd", &config["annotations"], keys)
}

const KUBELET_LABELS: [&str; 3] = ["pod.namespace", "pod.name", "container.name"];

fn of_cri_o(id: &str) -> Option<Owner> {
    let file = format!("/run/containers/storage/overlay-containers/{id}/userdata/config.json");
    of_pod("CRI-O", &read(&file)?["annotations"], KUBELET_LABELS)
}

fn of_docker(id: &str) -> Option<Owner> {
    let config = read(&format!("/var/lib/docker/containers/{id}/config.v2.json"))?;
    of_pod("Docker", &config["Config"]["Labels"], KUBELET_LABELS).or_else(|| {
        let name = config["Name"].as_str()?.trim_start_matches('/');
        Some(Owner::new("Docker", None, Some(name.to_owned())))
    })
}

fn of_podman(id: &str) -> Option<Owner> {
    ["overlay", "vfs", "btrfs", "zfs"].iter().find_map(|driver| {
        let all =
            read(&format!("/var/lib/containers/storage/{driver}-containers/containers.json"))?;
        let name = all.as_array()?.iter().find(|it| it["id"] == id)?["names"][0].as_str()?;
        Some(Owner::new("podman", None, Some(name.to_owned())))
    })
}

fn of_pod(runtime: &'static str, labels: &Value, keys: [&str; 3]) -> Option<Owner> {
    let [namespace, pod, container] =
        keys.map(|key| labels[format!("io.kubernetes.{key}")].as_str());
    Some(Owner::new(runtime, Some(format!("{}/{}", namespace?, pod?)), container.map(Into::into)))
}

fn read(file: &str) -> Option<Value> {
    serde_json::from_slice(&std::fs::read(file).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_id_in_each_runtimes_group() {
        let id = "0123456789abcdef".repeat(4);
        for group in ["ID", "docker-ID.scope", "crio-ID", "a.slice:cri-containerd:ID", "libpod-ID"]
        {
            assert_eq!(container_id(&group.replace("ID", &id)), Some(id.as_str()));
        }
        for group in ["crio-conmon-ID.scope", "ID0", "session-4.scope"] {
            assert_eq!(container_id(&group.replace("ID", &id)), None);
        }
    }

    #[test]
    fn a_container_name_may_hold_dashes() {
        let uid = "6f9619ff-8b86-4d01-b42d-00cf4fc964ff";
        let owner = of_mountlet(&format!("mountlet-{uid}-csi-node-2-11"), Process(0)).unwrap();
        assert_eq!(owner.to_string(), format!("pod {uid}, container csi-node-2 (mountlet, pid 0)"));
    }
}
