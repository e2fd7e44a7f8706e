//! Nodes from a kind config: private trees, extra mounts, and scheduling.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::mounter_fixtures::Process;
use crate::pods::{
    Host, Running, container, host_path, pod, pod_with, run, with_busybox, workload,
};
use crate::sandbox::{Sandbox, eventually, sh};
use crate::serve::{FOREVER, apply, ctl, exec, field, ready, serve, try_ctl};

const MODES: [&str; 3] = ["None", "HostToContainer", "Bidirectional"];

pub fn config(sandbox: &Sandbox, nodes: Value) -> String {
    sandbox.write(
        "kind.yaml",
        json!({"kind": "Cluster", "apiVersion": "kind.x-k8s.io/v1alpha4", "nodes": nodes})
            .to_string(),
    )
}

#[test]
fn propagation_composes_over_both_hops() {
    with_busybox(|sandbox| {
        for (on_node, in_pod) in MODES.into_iter().flat_map(|one| MODES.map(|other| (one, other))) {
            sh("mkdir -p shared/down shared/up shared/sync; rm -f shared/sync/go");
            let host = Host::now();
            let config = config(
                sandbox,
                json!([{"extraMounts": [{"hostPath": "shared", "containerPath": "/shared", "propagation": on_node}]}]),
            );
            let script = "mount -t tmpfs up /v/up; touch /v/up/f; echo up; until [ -e /v/sync/go ]; do sleep 0.02; done; ls /v/down; umount /v/up";
            let mut pod = pod_with(
                script,
                json!([host_path("v", "/shared")]),
                json!({"mountPropagation": in_pod}),
            );
            pod["spec"]["containers"][0]["securityContext"]["privileged"] = true.into();
            let mut running = Running::run(&[pod], &["--config", &config]);
            assert_eq!(running.line(), "up");
            if on_node == "None" && in_pod != "None" {
                let Process(pid) =
                    Process::wait_for("the pod", |words| words.last() == Some(&script));
                let said = try_ctl(&format!("explain shared/down --to {pid}")).exits(1).stdout;
                let fix = "HostToContainer on the extra mount /shared of node kind-control-plane";
                assert!(said.contains(fix), "{said}");
            }
            let went_up = fs::exists("shared/up/f").unwrap();
            sh("mount -t tmpfs down shared/down; touch shared/down/f shared/sync/go");
            let went_down = running.finish().success().stdout == "f\n";
            let expected =
                ([on_node, in_pod] == ["Bidirectional"; 2], on_node != "None" && in_pod != "None");
            assert_eq!(
                (went_up, went_down),
                expected,
                "{on_node} on the node, {in_pod} in the pod"
            );
            sh("umount shared/down");
            host.assert_unchanged();
        }
    });
}

#[test]
fn a_pod_reaches_the_host_only_through_extra_mounts() {
    with_busybox(|sandbox| {
        sh(
            "mkdir -p data/disk udev; mount -t tmpfs disk data/disk; echo a >data/disk/canary; echo b >file; touch /run/of-host",
        );
        sh(
            "ln -s /etc data/absolute; ln -s ../../../../../../../../../etc data/relative; touch udev/rule",
        );
        let host = Host::now();
        let mounts = json!([
            {"hostPath": "file", "containerPath": "/data/inner/file"},
            {"hostPath": "data", "containerPath": "/data", "propagation": "Bidirectional", "selinuxRelabel": true},
            {"hostPath": "data", "containerPath": "/locked", "readOnly": true},
            {"hostPath": "udev", "containerPath": "/var/run/udev"},
            {"hostPath": "/dev", "containerPath": "/dev"},
            {"hostPath": "udev", "containerPath": "/sys/kernel/debug"},
        ]);
        let config = config(sandbox, json!([{"extraMounts": mounts}]));
        let script = "ls -A /a /r /n/tmp; ls /n/run; ls /n/run/udev /n/sys/kernel/debug | grep -c rule; cat /n/data/inner/file /n/data/disk/canary
            test -c /n/dev/null -a -e /n/proc/1 -a -d /n/var/lib/kubelet/pods -a ! -e /n/bin/mount || echo broken
            for p in /l/f /l/disk/f /n/lib/modules/f; do touch $p 2>/dev/null && echo $p is writable; done; true";
        let volumes = json!([
            host_path("n", "/"),
            host_path("a", "/data/absolute"),
            host_path("r", "/data/relative"),
            host_path("l", "/locked")
        ]);
        let seen = run(&[pod_with(script, volumes, json!({}))], &["--config", &config]).success();
        seen.prints("/a:\n\n/n/tmp:\n\n/r:\nudev\n2\nb\na\n");
        host.assert_unchanged();
        assert_eq!(sh("cat data/disk/canary file"), "a\nb\n");
    });
}

#[test]
fn an_extra_mount_that_cannot_work_is_refused() {
    with_busybox(|sandbox| {
        sh("mkdir private; mount -t tmpfs t private; mount --make-private private");
        let host = Host::now();
        for (mount, word) in [
            (
                json!({"hostPath": "private", "containerPath": "/p", "propagation": "Bidirectional"}),
                "mount --make-rshared",
            ),
            (
                json!({"hostPath": "/usr", "containerPath": "/p", "selinuxRelabel": true}),
                "system folder",
            ),
            (
                json!({"hostPath": "private", "containerPath": "/p", "mountPropagation": "None"}),
                "propagation",
            ),
        ] {
            let config = config(sandbox, json!([{"extraMounts": [mount]}]));
            run(&[pod_with("true", json!([{"name": "v"}]), json!({}))], &["--config", &config])
                .exits(125)
                .says(word);
            host.assert_unchanged();
        }
    });
}

#[test]
fn pods_go_to_the_nodes_that_they_select() {
    with_busybox(|sandbox| {
        let config = config(
            sandbox,
            json!([{"role": "control-plane"}, {"role": "worker"}, {"role": "worker", "labels": {"disk": "fast"}}]),
        );
        let node = serve(&["--config", &config]);
        assert_eq!(
            ctl("get nodes -o name"),
            "node/kind-control-plane\nnode/kind-worker\nnode/kind-worker2\n"
        );
        let with = |name: &str, spec: Value| pod(name, &[container("c", FOREVER, json!({}))], spec);
        let rule = json!({"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"});
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}});
        apply(&[
            with("a", json!({})),
            with("b", json!({"nodeSelector": {"disk": "fast"}})),
            with("c", json!({"affinity": {"nodeAffinity": required}})),
            with("d", json!({"nodeName": "kind-worker2"})),
            workload("DaemonSet", &with("e", json!({})), json!({})),
        ]);
        eventually("all have a pod", || ctl("get pods -o name").lines().count() == 7);
        ctl("wait --for=condition=Ready pods --all --timeout=90s");
        let mut nodes: Vec<String> = field("pods", ".items[*].spec.nodeName")
            .split(' ')
            .map(|name| name[5..].to_owned())
            .collect();
        nodes[4..].sort();
        assert_eq!(
            nodes,
            ["worker", "worker2", "control-plane", "worker2", "control-plane", "worker", "worker2"]
        );
        node.stop(Signal::TERM);
        ctl("prune --serve");
    });
}

#[test]
fn extra_mounts_change_on_a_running_node() {
    with_busybox(|sandbox| {
        sh("mkdir -p data/disk; mount -t tmpfs disk data/disk; echo a >data/disk/canary");
        let (host, config) = (Host::now(), config(sandbox, json!([{}])));
        let node = serve(&["--config", &config]);
        apply(&[pod_with(
            FOREVER,
            json!([host_path("v", "/mnt")]),
            json!({"mountPropagation": "HostToContainer"}),
        )]);
        ready("test");
        ctl("node mount add kind-control-plane data /mnt/data --propagation Bidirectional");
        assert_eq!(exec("test", "cat /v/data/disk/canary"), "a\n");
        try_ctl("node mount add kind-control-plane /usr /mnt/data")
            .exits(1)
            .says("another extra mount");
        try_ctl("node mount add kind-control-plane data /var/lib")
            .exits(1)
            .says("those pods first");
        try_ctl("node mount add kind-control-plane /usr /mnt/x --selinux-relabel")
            .exits(1)
            .says("system folder");

        let mounts = sh("cat /proc/self/mountinfo | grep -v rootfs");
        node.stop(Signal::KILL);
        let node = serve(&["--config", &config]);
        assert_eq!(sh("cat /proc/self/mountinfo | grep -v rootfs"), mounts);
        sh("mount -t tmpfs late data");
        try_ctl("node mount rm kind-control-plane /mnt/data").exits(1).says("on top of");
        sh("umount data");
        ctl("node mount rm kind-control-plane /mnt/data");
        assert_eq!(exec("test", "ls /v"), "");
        try_ctl("node mount rm kind-control-plane /mnt/data").exits(1).says("no extra mount");

        ctl("node mount add kind-control-plane data /mnt/data --propagation Bidirectional");
        node.stop(Signal::TERM);
        ctl("prune --serve");
        host.assert_unchanged();
        assert_eq!(sh("cat data/disk/canary"), "a\n");
    });
}

#[test]
fn a_tilde_in_an_extra_mount_gets_a_warning() {
    crate::sandbox::sandbox(|sandbox| {
        let mounts = json!([{"extraMounts": [{"hostPath": "~/a", "containerPath": "/a"}]}]);
        let node = serve(&["--config", &config(sandbox, mounts)]);
        let meant = |name| format!("so ~/{name} means {}/~/{name};", sandbox.dir.display());
        try_ctl("node mount add kind-control-plane ~/b /b").success().says(&meant("b"));
        node.stop(Signal::TERM).says(&meant("a"));
        ctl("prune --serve");
    });
}
