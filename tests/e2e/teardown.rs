//! However a run ends, it loses no file, unmounts nothing of the host's, and leaves nothing.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::csi::{EVERYTHING, claimed, deployed, with_driver};
use crate::pods::{
    Host, Running, assert_no_cgroup, claim, container, host_path, object, of_claim, pod, pod_with,
    run, run_command, uid_variable, with_busybox,
};
use crate::sandbox::{BUSYBOX, MOUNTLET, Output, Sandbox, eventually, mountlet, sandbox, sh};
use crate::serve::{FOREVER, apply, ctl, field, ready, serve};

/// Has the host's `data`, with a disk below it, in every place where a careless teardown would hurt.
fn reckless(sandbox: &Sandbox, end: &str) -> Value {
    let mounts = json!([
        {"name": "scratch", "mountPath": "/scratch", "mountPropagation": "Bidirectional"},
        {"name": "data", "mountPath": "/scratch/nested", "mountPropagation": "Bidirectional"},
        {"name": "data", "mountPath": "/sub", "subPath": "disk", "mountPropagation": "Bidirectional"},
        {"name": "outer", "mountPath": "/run", "mountPropagation": "Bidirectional"},
        {"name": "data", "mountPath": "/run/escaped"},
    ]);
    let script = format!(
        "mkdir /scratch/bound; mount --rbind /scratch/nested /scratch/bound; echo $UID; {end}"
    );
    let more = json!({"volumeMounts": mounts, "securityContext": {"privileged": true}, "env": uid_variable()});
    let volumes = json!([{"name": "scratch"}, host_path("data", sandbox.dir.join("data")), host_path("outer", sandbox.dir.join("outer"))]);
    pod("reckless", &[container("c", &script, more)], json!({"volumes": volumes}))
}

fn with_disk(body: impl FnOnce(&Sandbox, &dyn Fn(&str))) {
    with_busybox(|sandbox| {
        sh(
            "mkdir -p data/disk; mount -t tmpfs disk data/disk; echo a >data/canary; echo b >data/disk/canary",
        );
        let host = Host::now();
        body(sandbox, &|uid| {
            host.assert_unchanged();
            assert_no_cgroup(uid.trim());
            assert_eq!(sh("cat data/canary data/disk/canary"), "a\nb\n");
        });
    });
}

#[test]
fn after_success_failure_and_ctrl_c() {
    with_disk(|sandbox, assert_clean| {
        assert_clean(
            &run(&[reckless(sandbox, "true")], &[]).success().says("on Kubernetes").stdout,
        );
        assert_clean(&run(&[reckless(sandbox, "exit 2")], &[]).exits(2).stdout);
        let mut running = Running::run(&[reckless(sandbox, "sleep 600")], &[]);
        let uid = running.line();
        running.stop(Signal::INT).exits(130);
        assert_clean(&uid);
    });
}

#[test]
fn after_kill_9_prune_or_the_next_run_finishes_the_job() {
    with_disk(|sandbox, assert_clean| {
        for next in [&|| mountlet(&["prune"]), &|| {
            run(&[pod_with("true", json!([{"name": "v"}]), json!({}))], &[])
        }] as [&dyn Fn() -> _; 2]
        {
            let mut running =
                Running::run(&[reckless(sandbox, "sleep 600")], &["--network", "cni"]);
            let uid = running.line();
            running.stop(Signal::KILL);
            next().success();
            assert_clean(&uid);
        }
    });
}

#[test]
fn after_kill_9_at_any_moment() {
    with_disk(|sandbox, assert_clean| {
        let pod = [reckless(sandbox, "true")];
        let start = std::time::Instant::now();
        let uid = run(&pod, &[]).success().stdout;
        let whole_run = start.elapsed();
        for step in 0..40 {
            let running = Running::run(&pod, &[]);
            std::thread::sleep(whole_run * step / 40);
            let printed = running.stop(Signal::KILL).stdout;
            mountlet(&["prune"]).success();
            assert_clean(if printed.is_empty() { &uid } else { &printed });
        }
    });
}

#[test]
fn after_a_kill_that_took_the_runs_namespaces_too() {
    with_disk(|sandbox, assert_clean| {
        sandbox.write("pod.json", reckless(sandbox, "sleep 600").to_string());
        let inside = format!(
            "{MOUNTLET} run --network none pod.json >uid & until [ -s uid ]; do sleep 0.02; done"
        );
        sh(&format!(
            "unshare --mount --pid --fork --mount-proc sh -c 'mount --make-rshared /; {inside}'"
        ));
        mountlet(&["prune"]).success();
        assert_clean(&fs::read_to_string("uid").unwrap());
    });
}

#[test]
fn a_dead_or_stalled_fuse_mount_in_an_empty_dir_holds_nothing_up() {
    sandbox(|sandbox| {
        sandbox.load_image(BUSYBOX, &["bindfs"]);
        let host = Host::now();
        let mount = json!({"mountPropagation": "Bidirectional"});
        // A call that is under way as the daemon dies fails with another error.
        let dead = "mkdir /v/m; bindfs /etc /v/m; killall -9 bindfs
            until ls /v/m/passwd 2>&1 | grep 'not connected' >&2; do sleep 0.02; done";
        run(&[pod_with(dead, json!([{"name": "v"}]), mount.clone())], &[])
            .success()
            .says("not connected");
        host.assert_unchanged();

        // The host keeps the connection open, and never answers.
        let mut running =
            Running::run(&[pod_with("echo up; sleep 600", json!([{"name": "v"}]), mount)], &[]);
        assert_eq!(running.line(), "up");
        let target = sh(
            "cd root/nodes/*/live/nodes/*/var/lib/kubelet/pods/*/volumes/*/v; mkdir m; echo $PWD/m",
        );
        let device = fs::File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options = format!(
            "fd={},rootmode=40000,user_id=0,group_id=0",
            std::os::fd::AsRawFd::as_raw_fd(&device)
        );
        let options = std::ffi::CString::new(options).unwrap();
        rustix::mount::mount(
            "stalled",
            target.trim(),
            "fuse",
            rustix::mount::MountFlags::empty(),
            options.as_c_str(),
        )
        .unwrap();
        running.stop(Signal::TERM).exits(143);
        host.assert_unchanged();
    });
}

#[test]
fn a_tree_of_any_depth_is_removed() {
    with_busybox(|_| {
        let host = Host::now();
        let script = "cd /v; p=$(printf 'd/%.0s' $(seq 1000)); for i in 1 2 3 4 5; do mkdir -p new/$p; [ ! -e old ] || mv old new/$p; mv new old; done; chmod 0 old";
        run(&[pod_with(script, json!([{"name": "v"}]), json!({}))], &[]).success();
        host.assert_unchanged();
    });
}

#[test]
fn runs_share_a_root_and_an_escape_stays_while_one_needs_it() {
    with_disk(|sandbox, assert_clean| {
        let wait_for = |file: &str| {
            reckless(
                sandbox,
                &format!("until [ -e /sub/{file} ]; do sleep 0.02; done; cat /run/escaped/canary"),
            )
        };
        let mut first = Running::run(&[wait_for("first")], &[]);
        let uid = first.line();
        let mut second = Running::run(&[wait_for("second")], &[]);
        second.line();
        sh("touch data/disk/first");
        first.finish().success().prints("a\n");
        sh("touch data/disk/second");
        second.finish().success().prints("a\n");
        assert_clean(&uid);
    });
}

#[test]
fn a_mount_on_top_of_a_bind_outlives_that_bind() {
    with_busybox(|sandbox| {
        let host = Host::now();
        let script = "mount -t tmpfs own /v; echo data >/v/top; sleep 0.2; cat /v/top";
        let mount = json!({"subPath": "part", "mountPropagation": "Bidirectional"});
        for _ in 0..8 {
            run(&[pod_with(script, json!([host_path("v", &sandbox.dir)]), mount.clone())], &[])
                .success()
                .prints("data\n");
            assert_eq!(sh("cat part/top; umount part"), "data\n");
        }

        let anywhere =
            json!([{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}]);
        let spec = json!({
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": sandbox.dir.join("part")},
            "nodeAffinity": {"required": {"nodeSelectorTerms": anywhere}},
        });
        let script = "echo up; until [ -e /v/go ]; do sleep 0.02; done";
        let objects = [
            object("PersistentVolume", "part", json!({"spec": spec})),
            claim("part", json!({"volumeName": "part", "storageClassName": ""})),
            pod_with(script, json!([of_claim("v", "part")]), json!({})),
        ];
        let mut running = Running::run(&objects, &[]);
        assert_eq!(running.line(), "up");
        sh("cd part; mount -t tmpfs disk .; echo late >../part/canary; touch go");
        running.finish().success();
        assert_eq!(sh("cat part/canary; umount part"), "late\n");
        host.assert_unchanged();
    });
}

#[test]
fn a_deep_tree_is_measured_and_removed_with_few_descriptors() {
    with_busybox(|_| {
        let host = Host::now();
        let script = "cd /v; p=$(printf 'd/%.0s' $(seq 1000)); mkdir old; dd if=/dev/zero of=old/file bs=1M count=40 2>/dev/null
            for i in 1 2 3; do mkdir -p new/$p; mv old new/$p; mv new old; done; echo deep; sleep 600";
        let pod =
            pod_with(script, json!([{"name": "v", "emptyDir": {"sizeLimit": "45Mi"}}]), json!({}));
        fs::write("pod.json", pod.to_string()).unwrap();
        let mut limited = Command::new("prlimit");
        limited.args(["--nofile=100", MOUNTLET, "run", "--network=none", "pod.json"]);
        Output::of(&mut limited).exits(137).says("sizeLimit of volume v");
        host.assert_unchanged();
    });
}

#[test]
fn a_size_that_cannot_be_measured_is_reported_and_measured_again() {
    with_busybox(|_| {
        let node = serve(&[]);
        let volumes = json!([{"name": "v", "emptyDir": {"sizeLimit": "1Mi"}}]);
        apply(&[pod_with("exec sleep 600", volumes, json!({}))]);
        ready("test");
        node.limit_descriptors(Some(0));
        eventually("it says so", || node.stderr().contains("v cannot be checked now"));
        sh("cd root/nodes/*/live/nodes/*/var/lib/kubelet/pods/*/volumes/*/v; fallocate -l 2M file");
        node.limit_descriptors(None);
        eventually("it is evicted", || field("pod/test", ".status.reason") == "Evicted");
        assert!(ctl("get events").contains("FailedMeasurement"));
        ctl("delete pod test");
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn an_escape_of_a_killed_start_goes_with_the_one_on_top_of_it() {
    with_disk(|sandbox, assert_clean| {
        // This runtime lets the run be killed before its mounts are made.
        let script = "#!/bin/sh\ntouch $GATE/waiting; until [ -e $GATE/open ]; do sleep 0.02; done; exec runc \"$@\"";
        let runtime =
            sandbox.write("runtime", script.replace("$GATE", sandbox.dir.to_str().unwrap()));
        sh("chmod +x runtime");
        let killed = Running::run(
            &[reckless(sandbox, "touch /sub/up; exec sleep 600")],
            &["--runtime", &runtime],
        );
        eventually("it is starting", || fs::exists("waiting").unwrap());
        killed.stop(Signal::KILL);
        sh("touch open");
        eventually("it has started", || fs::exists("data/disk/up").unwrap());

        let node = serve(&[]);
        apply(&[reckless(sandbox, "exec sleep 600")]);
        ready("reckless");
        let uid = field("pod/reckless", ".metadata.uid");
        mountlet(&["prune"]).success();
        ctl("delete pod reckless");
        node.stop(Signal::TERM).success();
        assert_clean(&uid);
    });
}

#[test]
fn a_network_that_cannot_be_undone_keeps_no_claim() {
    with_busybox(|sandbox| {
        let host = Host::now();
        // It refuses to undo what is in the namespace, or anything at all.
        for (refuses, code) in [("[ -n \"$CNI_NETNS\" ]", 0), ("true", 125)] {
            let bridge = format!(
                "#!/bin/sh\n[ $CNI_COMMAND = DEL ] && {refuses} && exit 1\nexec /usr/lib/cni/bridge"
            );
            sandbox.write("cni/bridge", bridge);
            sh("chmod +x cni/bridge; ln -sf /usr/lib/cni/host-local cni");
            let objects =
                [claim("c", json!({})), pod_with("true", json!([of_claim("v", "c")]), json!({}))];
            let mut run = run_command(&objects, &["--network", "cni"]);
            Output::of(run.env("CNI_PATH", sandbox.dir.join("cni"))).exits(code);
            assert_eq!(sh("ls root/claims"), "");
            eventually("the pod's link has gone", || !sh("ip link").contains("veth"));
            host.assert_unchanged();
        }
    });
}

#[test]
fn prune_does_not_warn_of_a_driver_that_is_running() {
    with_driver(|_, driver| {
        let node = serve(&[]);
        apply(&[&[deployed(driver, &EVERYTHING)][..], &claimed(FOREVER)].concat());
        // No pod has to stop before this one is released.
        apply(&[claim("unused", json!({"storageClassName": "csi"}))]);
        ctl("wait --for=jsonpath={.status.phase}=Bound pvc/unused --timeout=90s");
        ready("test");
        node.stop(Signal::TERM);
        assert_eq!(mountlet(&["prune", "--serve"]).success().stderr, "");
        assert_eq!(driver.requests("DeleteVolume").len(), 2);
    });
}
