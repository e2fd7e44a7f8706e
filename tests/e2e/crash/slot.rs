//! The workloads that come and go. Each makes one pod, with one kind of volume.

use std::path::Path;

use serde_json::{Value, json};

use crate::csi_snapshots::{restored, snapshot};
use crate::mounter_fixtures;
use crate::pods::{claim, container, host_path, merged, object, of_claim, pod, workload};
use crate::serve::FOREVER;
use crate::test_driver::DRIVER;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Slot {
    /// The canaries are nested in a Bidirectional emptyDir, where the kubelet would delete them.
    Nested,
    /// The same in a hostPath, with a subPath and a network of its own.
    Networked,
    Claim,
    Csi,
    /// A driver's claim that grows with each version, its snapshot, and a claim restored from that.
    Copied,
    /// It reads on from its volume, and has the canaries nested in that too.
    Mounter,
    /// The same through a relay.
    Relayed,
    MountPod,
}

pub const SLOTS: [Slot; 8] = [
    Slot::Nested,
    Slot::Networked,
    Slot::Claim,
    Slot::Csi,
    Slot::Copied,
    Slot::Mounter,
    Slot::Relayed,
    Slot::MountPod,
];

impl Slot {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The kinds of its claims, volumes and snapshots, once for each object.
    pub fn storage(self) -> Vec<&'static str> {
        let pair = ["PersistentVolume", "PersistentVolumeClaim"];
        match self {
            Self::Claim | Self::Csi => pair.to_vec(),
            Self::Copied => [pair, pair, ["VolumeSnapshot", "VolumeSnapshotContent"]].concat(),
            _ => Vec::new(),
        }
    }

    pub fn has_mounter(self) -> bool {
        matches!(self, Self::Mounter | Self::Relayed)
    }

    /// A new `version` changes a ConfigMap, and replaces the pod of a Deployment.
    pub fn objects(self, scratch: &Path, version: usize) -> Vec<Value> {
        let name = self.name();
        let (size, version) = (format!("{}Mi", 8 + version), version.to_string());
        let mut objects = vec![object("ConfigMap", &name, json!({"data": {"version": version}}))];
        let mut volumes = vec![
            host_path("data", scratch.join("data")),
            json!({"name": "settings", "configMap": {"name": name}}),
        ];
        let mut mounts = vec![
            json!({"name": "data", "mountPath": "/outer/data"}),
            json!({"name": "settings", "mountPath": "/settings"}),
        ];
        let mut add = |mut volume: Value, name: &str| {
            let mode = if name == "outer" { "Bidirectional" } else { "None" };
            volume["name"] = name.into();
            volumes.push(volume);
            mounts.push(
                json!({"name": name, "mountPath": format!("/{name}"), "mountPropagation": mode}),
            );
        };
        let is_real = match self {
            Self::Nested => {
                add(json!({}), "outer");
                "true"
            }
            Self::Networked => {
                add(host_path("", scratch.join("outer")), "outer");
                mounts.push(json!({"name": "settings", "mountPath": "/one", "subPath": "version"}));
                "[ -s /one ]"
            }
            Self::Claim => {
                add(of_claim("", &name), "claim");
                objects.push(claim(&name, json!({})));
                "grep -q '/claims/.* /claim ' /proc/self/mountinfo"
            }
            Self::Csi => {
                add(of_claim("", &name), "claim");
                add(json!({"csi": {"driver": DRIVER}}), "inline");
                objects.push(claim(&name, json!({"storageClassName": "csi"})));
                "[ -e /claim/publishes -a -e /inline/publishes ]"
            }
            Self::Copied => {
                let sized = |claim, size: &str| {
                    merged(claim, json!({"spec": {"resources": {"requests": {"storage": size}}}}))
                };
                add(of_claim("", &name), "claim");
                add(of_claim("", "restored"), "restored");
                objects.push(sized(claim(&name, json!({"storageClassName": "csi"})), &size));
                objects.extend([snapshot(&name, &name), sized(restored("restored", &name), "1Ti")]);
                "[ -e /claim/publishes -a -e /restored/publishes ]"
            }
            Self::Mounter | Self::Relayed => {
                add(mounter_fixtures::volume(&name, "docs"), "share");
                mounts.push(json!({"name": "data", "mountPath": "/share/sub/data"}));
                "grep -q ' /share fuse' /proc/mounts"
            }
            Self::MountPod => {
                add(json!({"nfs": {"server": "nfs.example", "path": "/"}}), "share");
                "[ -e /share/greeting ]"
            }
        };
        let reader = "while :; do read line </share/greeting; read line </share/sub/data/canary; sleep 0.1; done";
        let work = if self.has_mounter() { reader } else { FOREVER };
        let script = format!(
            "[ -e /outer/data/disk/canary -a -s /settings/version ] && {is_real} || \
             touch /outer/data/stand-in-{name}; {work}"
        );
        let main = json!({
            "command": ["sh", "-c", script, format!("app-{name}")],
            "volumeMounts": mounts,
            "securityContext": {"privileged": true},
        });
        let spec = json!({
            "volumes": volumes,
            "restartPolicy": "Always",
            "terminationGracePeriodSeconds": 0,
            "hostNetwork": self != Self::Networked,
        });
        let mut pod = pod(&name, &[container("c", "", main)], spec);
        pod["metadata"]["labels"] = json!({"app": name});
        if !matches!(self, Self::Nested | Self::Networked) {
            pod = workload("Deployment", &pod, json!({}));
            pod["spec"]["template"]["metadata"]["annotations"] = json!({"version": version});
        }
        objects.push(pod);
        objects
    }
}
