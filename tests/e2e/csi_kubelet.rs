//! The same manifests on a real kubelet and on mountlet have to reach a driver as the same requests.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::pods::{claim, container, object, of_claim, pod, uid_variable, yaml};
use crate::sandbox::{BUSYBOX, mountlet, project, rerun_under, sh};
use crate::test_driver::{self, DRIVER, TestDriver};

fn objects() -> Vec<Value> {
    let secret = json!({"name": "login", "namespace": "default"});
    let persistent = |name: &str, mode: &str, access: &str| {
        let source = json!({
            "driver": DRIVER,
            "volumeHandle": format!("handle-{name}"),
            "fsType": "ext4",
            "volumeAttributes": {"tier": name},
            "nodeStageSecretRef": secret,
            "nodePublishSecretRef": secret,
        });
        let spec = json!({"capacity": {"storage": "8Mi"}, "accessModes": [access], "volumeMode": mode, "mountOptions": ["noatime"], "csi": source});
        [
            object("PersistentVolume", name, json!({"spec": spec})),
            claim(
                name,
                json!({"storageClassName": "", "volumeName": name, "volumeMode": mode, "accessModes": [access]}),
            ),
        ]
    };
    let volumes = json!([
        {"name": "plain", "csi": {"driver": DRIVER, "volumeAttributes": {"colour": "blue"}}},
        {"name": "locked", "csi": {"driver": DRIVER, "readOnly": true, "fsType": "xfs", "nodePublishSecretRef": {"name": "login"}}},
        of_claim("once", "once"),
        {"name": "many", "persistentVolumeClaim": {"claimName": "many", "readOnly": true}},
        of_claim("raw", "raw"),
    ]);
    let mounts = ["plain", "locked", "once", "many"]
        .map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let more = json!({"volumeMounts": mounts, "volumeDevices": [{"name": "raw", "devicePath": "/dev/raw"}], "env": uid_variable()});
    let main = container(
        "test",
        "echo $UID; stat -c '%n %a %g' /plain /locked /once /many; stat -c %F /dev/raw",
        more,
    );
    [
        &[object("Secret", "login", json!({"stringData": {"token": "open sesame"}}))][..],
        &persistent("once", "Filesystem", "ReadWriteOncePod"),
        &persistent("many", "Filesystem", "ReadWriteMany"),
        &persistent("raw", "Block", "ReadWriteOnce"),
        &[pod("test", &[main], json!({"volumes": volumes, "securityContext": {"fsGroup": 2000}}))],
    ]
    .concat()
}

/// The pod's output and each volume's requests, with what comes from the pod's uid replaced, and
/// with repeats folded.
fn normalised(driver: &TestDriver, log: &str) -> (String, BTreeMap<String, Vec<(String, Value)>>) {
    let (uid, seen) = log.split_once('\n').unwrap();
    let mut by_volume: BTreeMap<String, Vec<(String, Value)>> = BTreeMap::new();
    for (method, request) in
        driver.calls().into_iter().filter(|(method, _)| method.ends_with("Volume"))
    {
        let mut text = request.to_string().replace(uid, "UID");
        for name in ["plain", "locked"] {
            text = text.replace(&hex::encode(Sha256::digest(format!("{uid}{name}"))), name);
        }
        let request: Value = text.parse().unwrap();
        by_volume.entry(request["volume_id"].to_string()).or_default().push((method, request));
    }
    by_volume.values_mut().for_each(Vec::dedup);
    (seen.to_owned(), by_volume)
}

#[test]
fn a_driver_gets_the_requests_that_the_kubelet_sends() {
    rerun_under(&[project("tests/reference/with-cluster").to_str().unwrap()], |sandbox| {
        let (driver, image) = (TestDriver::new(sandbox, DRIVER), test_driver::image(sandbox));
        sandbox.write(
            "driver.yaml",
            driver.manifest(&["--stage", "--multi-writer", "--mount-group"], json!({})),
        );
        sandbox.write("pod.yaml", yaml(&objects()));

        sh(&format!(
            "ctr --namespace k8s.io images import {image}; kubectl create -f driver.yaml -f pod.yaml"
        ));
        let log = sh(
            "kubectl wait --for=jsonpath={.status.phase}=Succeeded pod/test --timeout=240s >&2; kubectl logs test",
        );
        sh("kubectl delete pod test");
        crate::sandbox::eventually("all are unstaged", || {
            driver.requests("NodeUnstageVolume").len() >= 3
        });
        sh("kubectl delete -f driver.yaml --cascade=foreground");
        let from_kubelet = normalised(&driver, &log);
        assert_eq!(from_kubelet.1.values().map(Vec::len).sum::<usize>(), 2 * 2 + 3 * 4);

        std::fs::write(driver.data.join("calls.jsonl"), "").unwrap();
        sandbox.load_image(BUSYBOX, &[]);
        mountlet(&["image", "load", &image]).success();
        let log = mountlet(&["run", "driver.yaml", "pod.yaml"]).success().stdout;
        let from_mountlet = normalised(&driver, &log);
        assert_eq!(from_mountlet.0, from_kubelet.0);
        for (volume, requests) in &from_kubelet.1 {
            assert_eq!(&from_mountlet.1[volume], requests);
        }
    });
}
