//! Helpers around the CSI driver in `tests/reference/test-driver`, and its proof against a kubelet.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::sandbox::{MOUNTLET, Output, Sandbox, eventually, project, rerun_under, sh};

pub const DRIVER: &str = "test.csi.mountlet.dev";
pub const IMAGE: &str = "localhost/test-driver:test";

/// The driver's program. `cargo test` builds it, but not when given `--test`.
pub fn program() -> PathBuf {
    let program = Path::new(MOUNTLET).with_file_name("examples/test-driver");
    let changed = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    let sources = project("tests/reference/test-driver").read_dir().unwrap();
    let newest = sources.map(|source| changed(&source.unwrap().path())).max().unwrap();
    assert!(changed(&program) >= newest, "run `cargo build --example test-driver` first");
    program
}

/// Packs the driver, with busybox, as [`IMAGE`], and returns the archive.
pub fn image(sandbox: &Sandbox) -> String {
    let archive = format!("{}/test-driver.tar", sandbox.dir.display());
    let mut make = Command::new(project("tests/reference/make-image"));
    make.args([IMAGE, &archive]).arg(program()).args(["--entrypoint", r#"["test-driver"]"#]);
    Output::of(&mut make).success();
    archive
}

/// A test's view of one driver, through the driver's data folder.
pub struct TestDriver {
    pub name: String,
    pub data: PathBuf,
}

impl TestDriver {
    /// `name` is [`DRIVER`], unless a test needs a second driver.
    pub fn new(sandbox: &Sandbox, name: &str) -> Self {
        let data = sandbox.dir.join(name);
        fs::create_dir_all(data.join("faults")).unwrap();
        Self { name: name.to_owned(), data }
    }

    /// A CSIDriver and a DaemonSet, both called `name`, that run the driver with `flags`.
    ///
    /// The fields of `spec` replace those of a CSIDriver that has both lifecycle modes and pod
    /// information, and requires attaching if the driver offers it.
    pub fn manifest(&self, flags: &[&str], spec: Value) -> String {
        let Self { name, data } = self;
        let mut merged = json!({
            "volumeLifecycleModes": ["Persistent", "Ephemeral"],
            "podInfoOnMount": true,
            "attachRequired": flags.contains(&"--attach"),
        });
        merged.as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
        let own = format!(
            "--name={name} --socket=/csi/csi.sock --data=/data --register=/registration \
             --endpoint=/var/lib/kubelet/plugins/{name}/csi.sock"
        );
        let args: Value = own.split(' ').chain(flags.iter().copied()).collect();
        let data = json!(data);
        format!(
            "\
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {{name: {name}}}
spec: {merged}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{name: {name}}}
spec:
  selector: {{matchLabels: {{app: {name}}}}}
  template:
    metadata: {{labels: {{app: {name}}}}}
    spec:
      automountServiceAccountToken: false
      containers:
      - name: driver
        image: {IMAGE}
        args: {args}
        securityContext: {{privileged: true}}
        volumeMounts:
        - {{name: socket, mountPath: /csi}}
        - {{name: registry, mountPath: /registration}}
        - {{name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: Bidirectional}}
        - {{name: plugins, mountPath: /var/lib/kubelet/plugins, mountPropagation: Bidirectional}}
        - {{name: data, mountPath: /data}}
      volumes:
      - {{name: socket, hostPath: {{path: /var/lib/kubelet/plugins/{name}, type: DirectoryOrCreate}}}}
      - {{name: registry, hostPath: {{path: /var/lib/kubelet/plugins_registry, type: Directory}}}}
      - {{name: pods, hostPath: {{path: /var/lib/kubelet/pods, type: Directory}}}}
      - {{name: plugins, hostPath: {{path: /var/lib/kubelet/plugins, type: Directory}}}}
      - {{name: data, hostPath: {{path: {data}, type: Directory}}}}
"
        )
    }

    /// Each call so far, as it arrived: its method, such as `NodePublishVolume`, and its request.
    pub fn calls(&self) -> Vec<(String, Value)> {
        let lines = fs::read_to_string(self.data.join("calls.jsonl")).unwrap_or_default();
        let parse = |line: &str| {
            let call: Value = serde_json::from_str(line).unwrap();
            let method = call["method"].as_str().unwrap().rsplit('/').next().unwrap();
            (method.to_owned(), call["request"].clone())
        };
        lines.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(parse).collect()
    }

    pub fn requests(&self, method: &str) -> Vec<Value> {
        self.calls().into_iter().filter(|call| call.0 == method).map(|call| call.1).collect()
    }

    /// The methods that changed, or tried to change, the volume `id`, in order.
    pub fn history(&self, id: &str) -> Vec<String> {
        let calls = self.calls().into_iter().filter(|(method, _)| method != "NodeGetVolumeStats");
        let about = |request: &Value| request["volume_id"] == id || request["name"] == id;
        calls.filter(|call| about(&call.1)).map(|call| call.0).collect()
    }

    /// `fault` has any of `code`, `message`, `times`, `after`, `delay_ms` and `hang`.
    pub fn set_fault(&self, method: &str, fault: Value) {
        let draft = self.data.join("fault");
        fs::write(&draft, fault.to_string()).unwrap();
        fs::rename(draft, self.data.join("faults").join(method)).unwrap();
    }

    /// Calls that hang go on.
    pub fn clear_fault(&self, method: &str) {
        fs::remove_file(self.data.join("faults").join(method)).unwrap();
    }

    /// The folder that holds a volume's `files`, or its `block`, until it is deleted.
    pub fn volume(&self, id: &str) -> PathBuf {
        self.data.join("volumes").join(id)
    }
}

/// Loop devices outlive a sandbox, so those of a failed test are released here.
impl Drop for TestDriver {
    fn drop(&mut self) {
        let release = "for block in volumes/*/block; do
            [ ! -e \"$block\" ] || losetup -n -O NAME -j \"$block\" | xargs -r losetup -d
        done";
        let _ = Command::new("sh").args(["-c", release]).current_dir(&self.data).status();
    }
}

const WORKLOAD: &str = r#"
apiVersion: v1
kind: Secret
metadata: {name: key}
stringData: {token: not-a-real-token}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: files}
spec:
  capacity: {storage: 1Mi}
  accessModes: [ReadWriteOncePod]
  mountOptions: [noatime]
  csi:
    driver: test.csi.mountlet.dev
    volumeHandle: files-1
    fsType: ext4
    volumeAttributes: {size: small}
    nodeStageSecretRef: {name: key, namespace: default}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: files}
spec: {volumeName: files, accessModes: [ReadWriteOncePod], resources: {requests: {storage: 1Mi}}}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: raw}
spec:
  capacity: {storage: 1Mi}
  accessModes: [ReadWriteOnce]
  volumeMode: Block
  csi: {driver: test.csi.mountlet.dev, volumeHandle: raw-1}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: raw}
spec:
  volumeName: raw
  volumeMode: Block
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Mi}}
---
apiVersion: v1
kind: Pod
metadata: {name: test}
spec:
  nodeName: node
  restartPolicy: Never
  securityContext: {fsGroup: 2000}
  containers:
  - name: test
    image: localhost/busybox:test
    command: [sh, -ec, 'cat /inline/attributes/colour /inline/secrets/token; echo kept >/files/f;
      echo raw | dd of=/dev/raw conv=fsync status=none']
    volumeMounts: [{name: inline, mountPath: /inline}, {name: files, mountPath: /files}]
    volumeDevices: [{name: raw, devicePath: /dev/raw}]
  volumes:
  - name: inline
    csi:
      driver: test.csi.mountlet.dev
      readOnly: true
      volumeAttributes: {colour: blue}
      nodePublishSecretRef: {name: key}
  - {name: files, persistentVolumeClaim: {claimName: files}}
  - {name: raw, persistentVolumeClaim: {claimName: raw}}
"#;

#[test]
fn a_real_kubelet_registers_the_driver_and_is_understood() {
    rerun_under(&[project("tests/reference/with-cluster").to_str().unwrap()], |sandbox| {
        let driver = TestDriver::new(sandbox, DRIVER);
        let flags =
            ["--stage", "--mount-group", "--multi-writer", "--write-files", "--topology=zone=a"];
        sandbox.write("driver.yaml", driver.manifest(&flags, json!({})));
        sandbox.write("workload.yaml", WORKLOAD);
        sh(&format!("ctr --namespace k8s.io images import {}", image(sandbox)));

        sh("kubectl create -f driver.yaml");
        let verdicts = || driver.requests("NotifyRegistrationStatus");
        eventually("the kubelet gives its verdict", || !verdicts().is_empty());
        assert_eq!(verdicts()[0], json!({"plugin_registered": true}));
        assert_eq!(sh("kubectl get node node -o jsonpath={.metadata.labels.zone}"), "a");
        assert_eq!(sh("kubectl get csinode node -o jsonpath={..nodeID}"), "test-node");

        driver.set_fault("NodeStageVolume", json!({"hang": true}));
        let fault = json!({"code": 14, "message": "später, 100%", "times": 1, "after": true});
        driver.set_fault("NodePublishVolume", fault);
        sh("kubectl create -f workload.yaml");
        eventually("the kubelet reports the fault", || {
            sh("kubectl get events").contains("code = Unavailable desc = später, 100%")
        });
        eventually("staging has begun", || !driver.history("files-1").is_empty());
        assert_eq!(driver.history("files-1"), ["NodeStageVolume"]);
        driver.clear_fault("NodeStageVolume");

        sh("kubectl wait --for=jsonpath={.status.phase}=Succeeded pod/test --timeout=120s");
        assert_eq!(sh("kubectl logs test"), "bluenot-a-real-token");
        let uid = sh("kubectl get pod test -o jsonpath={.metadata.uid}");
        eventually("both claims are unstaged", || {
            driver.requests("NodeUnstageVolume").len() >= 2
                && !sh("cat /proc/self/mountinfo").contains("kubernetes.io/csi/")
        });
        assert_eq!(fs::read(driver.volume("files-1").join("files/f")).unwrap(), b"kept\n");
        assert!(fs::read(driver.volume("raw-1").join("block")).unwrap().starts_with(b"raw\n"));
        assert_requests(&driver, &uid);
    });
}

fn assert_requests(driver: &TestDriver, uid: &str) {
    let sent = |method, expected: Value| {
        let requests = driver.requests(method);
        assert!(requests.contains(&expected), "{expected:#} is not among {:#}", json!(requests));
    };
    let sha = |text: &str| hex::encode(Sha256::digest(text));
    let target =
        |name| format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~csi/{name}/mount");
    let context = |key: &str, value: &str, ephemeral: &str| {
        json!({
            key: value,
            "csi.storage.k8s.io/ephemeral": ephemeral,
            "csi.storage.k8s.io/pod.name": "test",
            "csi.storage.k8s.io/pod.namespace": "default",
            "csi.storage.k8s.io/pod.uid": uid,
            "csi.storage.k8s.io/serviceAccount.name": "default",
        })
    };

    let inline = format!("csi-{}", sha(&format!("{uid}inline")));
    let publish = json!({
        "volume_id": inline,
        "target_path": target("inline"),
        "volume_capability": {"mount": {"volume_mount_group": "2000"}, "access_mode": {"mode": 7}},
        "readonly": true,
        "secrets": {"token": "not-a-real-token"},
        "volume_context": context("colour", "blue", "true"),
    });
    sent("NodePublishVolume", publish);
    assert_eq!(driver.history(&inline)[..2], ["NodePublishVolume"; 2]);

    let csi = "/var/lib/kubelet/plugins/kubernetes.io/csi";
    let staging = format!("{csi}/{DRIVER}/{}/globalmount", sha("files-1"));
    let capability = json!({
        "mount": {"fs_type": "ext4", "mount_flags": ["noatime"], "volume_mount_group": "2000"},
        "access_mode": {"mode": 6},
    });
    let stage = json!({
        "volume_id": "files-1",
        "staging_target_path": staging,
        "volume_capability": capability,
        "secrets": {"token": "not-a-real-token"},
        "volume_context": {"size": "small"},
    });
    sent("NodeStageVolume", stage);
    let publish = json!({
        "volume_id": "files-1",
        "staging_target_path": staging,
        "target_path": target("files"),
        "volume_capability": capability,
        "volume_context": context("size", "small", "false"),
    });
    sent("NodePublishVolume", publish);
    sent("NodeUnpublishVolume", json!({"volume_id": "files-1", "target_path": target("files")}));
    sent("NodeUnstageVolume", json!({"volume_id": "files-1", "staging_target_path": staging}));

    let stage = json!({
        "volume_id": "raw-1",
        "staging_target_path": format!("{csi}/volumeDevices/staging/raw"),
        "volume_capability": {"block": {}, "access_mode": {"mode": 7}},
    });
    sent("NodeStageVolume", stage);
}
