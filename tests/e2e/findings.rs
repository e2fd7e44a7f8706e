//! The hazards that `mountlet check` finds.

use serde_json::{Value, json};

use crate::pods::merged;
use crate::sandbox::{mountlet, mountlet_with_input, project, sandbox};
use crate::serve::serve;

fn findings_with(manifest: &str, more: &[&str]) -> Vec<Value> {
    let arguments = [&["check", "--strict", "-o", "json", "-"], more].concat();
    let output = mountlet_with_input(&arguments, manifest);
    let verdict: Value = serde_json::from_str(&output.stdout).unwrap();
    assert!(verdict["valid"] == true, "{output}");
    let findings = verdict["findings"].as_array().unwrap().clone();
    output.exits((!findings.is_empty()).into());
    findings
}

fn codes(manifest: &str) -> String {
    let findings = findings_with(manifest, &[]);
    Vec::from_iter(findings.iter().map(|finding| finding["code"].as_str().unwrap())).join(" ")
}

fn case(name: &str) -> String {
    std::fs::read_to_string(project(&format!("tests/conformance/{name}.yaml"))).unwrap()
}

/// From words such as `/host/path:/container/path:Bidirectional`. A source may also be `emptyDir`,
/// `memory`, `claim` or `secret`.
fn pod(mounts: &str) -> Value {
    let (mut volumes, mut volume_mounts) = (Vec::new(), Vec::new());
    for (index, word) in mounts.split(' ').enumerate() {
        let (name, parts) = (format!("v{index}"), Vec::from_iter(word.split(':')));
        volumes.push(match parts[0] {
            "emptyDir" => json!({"name": name, "emptyDir": {}}),
            "memory" => json!({"name": name, "emptyDir": {"medium": "Memory"}}),
            "claim" => json!({"name": name, "persistentVolumeClaim": {"claimName": "c"}}),
            "secret" => json!({"name": name, "secret": {"secretName": "s"}}),
            path => json!({"name": name, "hostPath": {"path": path}}),
        });
        volume_mounts
            .push(json!({"name": name, "mountPath": parts[1], "mountPropagation": parts.get(2)}));
    }
    let container = json!({
        "name": "c", "image": "i", "securityContext": {"privileged": true},
        "volumeMounts": volume_mounts,
    });
    let spec = json!({"restartPolicy": "Never", "containers": [container], "volumes": volumes});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec})
}

#[test]
fn flags_what_the_kubelet_was_seen_to_do() {
    assert_eq!(codes(&case("hazards/mount-left-in-emptydir")), "bidirectional-emptydir");
    let deletes = codes(&case("hazards/teardown-deletes-nested-data"));
    assert_eq!(deletes, "nested-mount teardown-deletes-data");
    let found = findings_with(&case("hazards/nested-volume-multiplies"), &[]);
    assert_eq!((&found[0]["growth"], &found[0]["line"]), (&json!([1, 3, 7, 15]), &json!(14)));

    let file = project("tests/conformance/hazards/nested-volume-multiplies.yaml");
    let output = mountlet(&["check", file.to_str().unwrap()]).success();
    output.prints("valid: 1 object, 1 warning\n").says("multiplies.yaml:14").says("[nested-mount]");
}

#[test]
fn judges_each_layout() {
    for (mounts, expected) in [
        ("/a:/a:Bidirectional /b:/ab", ""),
        ("/a:/a:HostToContainer /b:/a/b:Bidirectional", ""),
        ("/a:/a/:Bidirectional /b:/a//b/c", "nested-mount"),
        ("/a:/a:Bidirectional /b:/a/b /c:/a/b/c", "nested-mount"),
        ("/a:/a:Bidirectional /:/a/host:Bidirectional", "nested-mount"),
        ("/run:/run:Bidirectional", "nested-mount"),
        ("/a:/run/a:Bidirectional /b:/var/run/a/b", "nested-mount"),
        ("/var:/var:Bidirectional", ""),
        ("/a:/var:Bidirectional", "nested-mount"),
        ("/dev:/dev:Bidirectional", "nested-mount nested-mount"),
        ("/etc:/etc:Bidirectional", "nested-mount nested-mount nested-mount"),
        ("emptyDir:/s:Bidirectional claim:/s/d", "nested-mount teardown-deletes-data"),
        ("emptyDir:/s:Bidirectional secret:/s/d", "nested-mount bidirectional-emptydir"),
        ("memory:/s:Bidirectional claim:/s/d", "nested-mount bidirectional-emptydir"),
        ("emptyDir:/s:HostToContainer claim:/s/d", ""),
        ("/:/host", "pins-volumes"),
        ("/:/host:HostToContainer", ""),
        ("/var/lib/kubelet/:/k", "pins-volumes"),
        ("/var/lib/kubelet/pods:/k /var/lib/kubelet/plugins:/p", "pins-volumes pins-volumes"),
        ("/var/lib/kubelet/plugins/driver:/csi /var/lib/kubelet/plugins_registry:/r", ""),
    ] {
        assert_eq!(codes(&pod(mounts).to_string()), expected, "{mounts}");
    }
    let mut without_token = pod("/run:/run:Bidirectional");
    without_token["spec"]["automountServiceAccountToken"] = false.into();
    assert_eq!(codes(&without_token.to_string()), "");
}

#[test]
fn reads_any_workload_and_its_annotation() {
    let template = json!({"spec": pod("/:/host /run:/run:Bidirectional")["spec"]});
    let mut job = json!({
        "apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "j"},
        "spec": {"schedule": "@daily", "jobTemplate": {"spec": {"template": template}}},
    });
    assert_eq!(codes(&job.to_string()), "nested-mount pins-volumes");
    job["metadata"]["annotations"] = json!({"mountlet.dev/ignore": "other, nested-mount"});
    assert_eq!(codes(&job.to_string()), "pins-volumes");
    job["spec"]["jobTemplate"]["spec"]["template"]["metadata"] =
        json!({"annotations": {"mountlet.dev/ignore": "pins-volumes"}});
    assert_eq!(codes(&job.to_string()), "");
}

#[test]
fn follows_a_csi_drivers_paths_through_its_volumes() {
    let driver = case("csi/driver");
    assert_eq!(codes(&driver), "");
    let (unreachable, mismatch) = ("csi-mounts-unreachable", "csi-socket-mismatch");
    let plugins = "- {name: plugins, mountPath";
    for (old, new, expected) in [
        ("/var/lib/kubelet", "/data/kubelet", ""),
        ("pods, mountPropagation:", "pods, readOnly: true, mountPropagation:", unreachable),
        (plugins, &format!("# {plugins}"), ""),
        ("--csi-address=/csi/csi.sock", "-csi-address, 'unix:///csi//csi.sock'", ""),
        ("=/var/lib/kubelet/plugins/csi-hostpath/", "=$(FROM_A_CONFIG_MAP)/", ""),
        (
            "pods, mountPropagation: Bidirectional",
            "pods, mountPropagation: HostToContainer",
            unreachable,
        ),
        ("mountPath: /var/lib/kubelet/pods", "mountPath: /pods", unreachable),
        ("- {name: pods, mountPath", "# ", unreachable),
        ("csi-hostpath/csi.sock", "other/csi.sock", mismatch),
        ("unix:///csi/csi.sock", "unix:///csi/other.sock", mismatch),
        ("unix:///csi/csi.sock", "unix:///tmp/csi.sock", mismatch),
        ("--csi-address=/csi/csi.sock, ", "", mismatch),
        ("mountPath: /registration", "mountPath: /registry", mismatch),
    ] {
        assert!(driver.contains(old), "{old}");
        assert_eq!(codes(&driver.replace(old, new)), expected, "{new}");
    }
    let with_host_pid = driver.replace(
        "      containers:",
        "      hostPID: true\n      containers:\n      - {name: metrics, image: m}",
    );
    assert_eq!(codes(&with_host_pid.replace("- {name: pods, mountPath", "# ")), "");
    assert_eq!(codes(&with_host_pid.replace("Bidirectional", "HostToContainer")), unreachable);
    let controller = driver.replace("--kubelet-registration-path", "--other");
    assert_eq!(codes(&controller.replace("Bidirectional", "HostToContainer")), "");
}

#[test]
fn finds_propagation_that_stops_at_a_kind_node() {
    let config = tempfile::NamedTempFile::new().unwrap();
    let node = |role, mode| {
        let mount = json!({"hostPath": "/srv", "containerPath": "/mnt/x", "propagation": mode});
        json!({"role": role, "extraMounts": [mount]})
    };
    let nodes = [
        node("control-plane", "None"),
        node("worker", "HostToContainer"),
        node("worker", "Bidirectional"),
    ];
    let cluster =
        json!({"kind": "Cluster", "apiVersion": "kind.x-k8s.io/v1alpha4", "nodes": nodes});
    std::fs::write(&config, cluster.to_string()).unwrap();
    let check = |pod: &Value| {
        findings_with(&pod.to_string(), &["--config", config.path().to_str().unwrap()])
    };

    assert!(check(&pod("/mnt/x/y:/v:HostToContainer /mnt/other:/w:Bidirectional")).is_empty());
    let mut sender = pod("/mnt/x/y:/v:Bidirectional");
    let [found] = &check(&sender)[..] else { panic!("expected one finding") };
    assert_eq!(found["code"], "stops-at-node");
    assert!(found["message"].as_str().unwrap().contains("/mnt/x of kind-worker, so"), "{found}");
    sender["spec"]["nodeName"] = "kind-worker2".into();
    assert!(check(&sender).is_empty());
}

#[test]
fn an_account_that_withholds_its_token_nests_none() {
    let pod = pod("/run:/run:Bidirectional");
    assert_eq!(codes(&pod.to_string()), "nested-mount");
    let account = json!({
        "apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"},
        "automountServiceAccountToken": false,
    });
    assert_eq!(codes(&format!("{account}\n---\n{pod}")), "");
}

#[test]
fn a_write_back_flag_needs_a_drain() {
    let command = json!({"command": ["rclone", "mount", "--vfs-cache-mode", "writes"]});
    let mut mounter = crate::mounter_fixtures::mounter("m", command);
    let found = findings_with(&mounter.to_string(), &[]);
    assert_eq!(
        (&found[0]["code"], &found[0]["field"]),
        (&json!("write-back-without-drain"), &json!("spec.command[2]"))
    );
    let mut drained = mounter.clone();
    drained["spec"]["preUnmount"] = json!({"exec": {"command": ["wait-for-uploads"]}});
    mounter["metadata"]["annotations"] = json!({"mountlet.dev/ignore": "write-back-without-drain"});
    assert_eq!([drained, mounter].map(|it| codes(&it.to_string())), ["", ""]);
}

#[test]
fn a_tilde_is_no_home_folder() {
    let (config, volume) = (tempfile::NamedTempFile::new().unwrap(), json!({"path": "~me/data"}));
    let nodes = json!([{"extraMounts": [{"hostPath": "~/data", "containerPath": "/data"}]}]);
    let cluster =
        json!({"kind": "Cluster", "apiVersion": "kind.x-k8s.io/v1alpha4", "nodes": nodes});
    std::fs::write(&config, cluster.to_string()).unwrap();
    let spec =
        json!({"capacity": {"storage": 1}, "accessModes": ["ReadWriteOnce"], "hostPath": volume});
    let volume = crate::pods::object("PersistentVolume", "v", json!({"spec": spec}));
    let manifest = format!("{}\n{volume}", pod("/a~:/a ~/b:/b"));
    let found = findings_with(&manifest, &["--config", config.path().to_str().unwrap()]);
    assert!(found.iter().all(|it| it["code"] == "unexpanded-tilde"), "{found:?}");
    assert_eq!(
        Vec::from_iter(found.iter().map(|it| &it["field"])),
        ["nodes[0].extraMounts[0].hostPath", "spec.volumes[1].hostPath.path", "spec.hostPath.path"]
    );
}

#[test]
fn a_driver_that_mounts_on_the_host_is_warned_of_by_the_node_alone() {
    const SENDS: &str = "/var/lib/kubelet:/var/lib/kubelet:Bidirectional";
    const FOLLOWS: &str = "/var/lib/kubelet:/var/lib/kubelet:HostToContainer";
    let registry = "/var/lib/kubelet/plugins_registry:/registration";
    let driver = |mounts: &str, host_pid: bool, argument: &str| {
        let mut pod = pod(&format!("{mounts} /var/lib/kubelet/plugins/d:/run/csi {registry}"));
        let mut registrar = pod["spec"]["containers"][0].clone();
        let own = registrar["volumeMounts"].as_array_mut().unwrap();
        own.drain(..own.len() - 2);
        let flag = "--kubelet-registration-path=/var/lib/kubelet/plugins/d/socket";
        let fields = json!({"name": "r", "image": "csi-node-driver-registrar", "args": [flag]});
        pod["spec"]["containers"][0]["args"] = json!([argument]);
        pod["spec"]["containers"].as_array_mut().unwrap().push(merged(registrar, fields));
        merged(pod, json!({"spec": {"hostPID": host_pid}})).to_string()
    };
    sandbox(|_| {
        let _node = serve(&[]);
        let (on_host, unreachable) = ("csi-mounts-on-host", "csi-mounts-unreachable");
        for (mounts, host_pid, argument, expected) in [
            (format!("{FOLLOWS} /proc:/host/proc"), false, "", on_host),
            (format!("{FOLLOWS} /run/systemd/private:/s"), false, "", on_host),
            (format!("{SENDS} /var/run/systemd:/run/systemd"), false, "", on_host),
            (format!("{FOLLOWS} /:/host:HostToContainer"), false, "--use-nsenter", on_host),
            ("/dev:/dev".to_owned(), true, "", on_host),
            (FOLLOWS.to_owned(), true, "", unreachable),
            (format!("{FOLLOWS} /proc/mounts:/m"), false, "", unreachable),
            (format!("{SENDS} /proc:/host/proc /run/dbus:/run/dbus"), true, "", ""),
            (format!("{SENDS} /:/host:Bidirectional"), true, "--iscsiadm=nsenter", ""),
            ("/:/host:Bidirectional".to_owned(), false, "chroot", ""),
        ] {
            let manifest = driver(&mounts, host_pid, argument);
            assert_eq!(codes(&manifest), expected.replace(on_host, ""), "{mounts}");
            let said =
                mountlet_with_input(&["apply", "--dry-run", "-"], &manifest).success().stderr;
            assert_eq!(said.contains(on_host), expected == on_host, "{mounts}: {said}");
        }
    });
}
