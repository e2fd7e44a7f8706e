//! What limits and protects a container is enforced, or refused.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::mounter::with_bindfs;
use crate::mounter_fixtures::{SHARES, merged, mounter, scripted, volume};
use crate::pods::{
    claim, container, host_path, object, of_claim, pod, pod_with, run, with_busybox,
};
use crate::sandbox::{Output, eventually, sh};
use crate::serve::{apply, ctl, field, ready, serve};

fn run_one(script: &str, own: Value, of_pod: Value) -> Output {
    run(&[pod("p", &[container("c", script, own)], of_pod)], &[])
}

#[test]
fn memory_and_cpu_are_limited() {
    with_busybox(|_| {
        let limits = json!({"resources": {"limits": {"memory": "32Mi", "cpu": "500m"}}});
        let script = "cd /sys/fs/cgroup; cat cpu/cpu.cfs_quota_us 2>/dev/null || cut -d' ' -f1 cpu.max; exec dd if=/dev/zero of=/dev/null bs=200M count=1";
        run_one(script, limits, json!({})).exits(137).prints("50000\n").says("out of memory");
    });
}

#[test]
fn a_cpu_request_weighs_against_other_pods_alone() {
    with_busybox(|_| {
        let node = serve(&[]);
        let script = "exec sleep 600";
        let requesting = json!({"resources": {"requests": {"cpu": "100m"}}});
        let containers = [container("a", script, requesting), container("b", script, json!({}))];
        apply(&[pod("p", &containers, json!({}))]);
        ready("p");
        let cpu = sh("findmnt -rn -t cgroup -O cpu -o TARGET || findmnt -rn -t cgroup2 -o TARGET");
        let uid = field("pod/p", ".metadata.uid");
        let find =
            |name| sh(&format!("find {} -name '*{uid}-{name}-0' 2>/dev/null || :", cpu.trim()));
        let (a, b) = (PathBuf::from(find("a").trim()), PathBuf::from(find("b").trim()));
        let parent = a.parent().unwrap();
        let weight = |group: &Path| -> usize {
            let read = |name| std::fs::read_to_string(group.join(name));
            read("cpu.shares").or_else(|_| read("cpu.weight")).unwrap().trim().parse().unwrap()
        };
        assert!(b.parent() == Some(parent) && parent != Path::new(cpu.trim()));
        assert!(weight(&b) < weight(&a));
        eventually("the pods have a process's weight for each core", || {
            let cores = std::thread::available_parallelism().unwrap().get();
            [100 * cores, 1024 * cores].contains(&weight(parent))
        });
        ctl("delete pod p --now");
        node.stop(rustix::process::Signal::TERM);
        assert!(!parent.exists());
    });
}

#[test]
fn a_pod_that_outgrows_its_disk_limit_is_evicted() {
    with_busybox(|_| {
        let fill =
            |path: &str| format!("dd if=/dev/zero of={path} bs=1M count=3 2>/dev/null; sleep 600");
        let volume = json!([{"name": "v", "emptyDir": {"sizeLimit": "1Mi"}}]);
        run(&[pod_with(&fill("/v/f"), volume, json!({}))], &[])
            .exits(137)
            .says("sizeLimit of volume v");
        let limit = json!({"resources": {"limits": {"ephemeral-storage": "1Mi"}}});
        run_one(&fill("/f"), limit, json!({})).exits(137).says("evicted");
    });
}

#[test]
fn seccomp_profiles_apply() {
    with_busybox(|sandbox| {
        let profile = |profile: Value| json!({"securityContext": {"seccompProfile": profile}});
        let script = "unshare -U true 2>/dev/null && echo may || echo may not";
        run_one(script, json!({}), json!({})).success().prints("may\n");
        run_one(script, profile(json!({"type": "RuntimeDefault"})), json!({}))
            .success()
            .prints("may not\n");

        let local = profile(json!({"type": "Localhost", "localhostProfile": "own/no-mkdir.json"}));
        run_one("true", local.clone(), json!({})).exits(125).says("no-mkdir.json");
        sh("mount -t tmpfs scratch /var/lib");
        let rule = json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"});
        let allow_the_rest = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
        sandbox.write("/var/lib/kubelet/seccomp/own/no-mkdir.json", allow_the_rest.to_string());
        run_one("touch /f && ! mkdir /d", local, json!({})).success().says("not permitted");
    });
}

#[test]
fn namespaces_are_the_pods_own_unless_it_asks() {
    with_busybox(|_| {
        let script = "for n in net ipc pid; do readlink /proc/self/ns/$n; done";
        let of_host = sh(script);
        let shares = |spec: Value, options: &[&str]| -> Vec<bool> {
            let seen = run(&[pod("p", &[container("c", script, json!({}))], spec)], options)
                .success()
                .stdout;
            seen.lines().zip(of_host.lines()).map(|(one, other)| one == other).collect()
        };
        assert_eq!(shares(json!({}), &[]), [false, false, false]);
        assert_eq!(shares(json!({}), &["--network", "host"]), [true, false, false]);
        assert_eq!(
            shares(json!({"hostNetwork": true, "hostIPC": true, "hostPID": true}), &[]),
            [true, true, true]
        );

        let first = container("a", "echo hello >/dev/shm/f; exec cat", json!({"stdin": true}));
        let wait = "until [ -e /dev/shm/f ] && killall cat 2>/dev/null; do sleep 0.02; done; cat /dev/shm/f; ls -A /proc/1/root/ 2>/dev/null; true";
        let pod = pod(
            "p",
            &[first, container("b", wait, json!({}))],
            json!({"shareProcessNamespace": true}),
        );
        let host = crate::pods::Host::now();
        run(&[pod], &["--no-prefix"]).exits(143).prints("hello\n");
        host.assert_unchanged();
    });
}

#[test]
fn what_a_host_pid_container_leaves_behind_is_killed() {
    with_busybox(|_| {
        let host = crate::pods::Host::now();
        let uid = json!({"env": crate::pods::uid_variable()});
        let uid =
            run_one("setsid sleep 600 & echo $UID", uid, json!({"hostPID": true})).success().stdout;
        host.assert_unchanged();
        crate::pods::assert_no_cgroup(uid.trim());
    });
}

#[test]
fn what_cannot_be_enforced_is_refused_with_its_place() {
    with_busybox(|_| {
        for (own, of_pod, field) in [
            (json!({}), json!({"hostUsers": false}), "spec.hostUsers"),
            (json!({}), json!({"runtimeClassName": "gvisor"}), "spec.runtimeClassName"),
            (
                json!({}),
                json!({"securityContext": {"sysctls": [{"name": "kernel.msgmax", "value": "1"}]}}),
                "sysctls[0]",
            ),
            (
                json!({}),
                json!({"volumes": [{"name": "v", "gitRepo": {"repository": "x"}}]}),
                "spec.volumes[0].gitRepo",
            ),
            (
                json!({"securityContext": {"appArmorProfile": {"type": "RuntimeDefault"}}}),
                json!({}),
                "appArmorProfile",
            ),
            (
                json!({"resources": {"limits": {"example.com/gpu": 1}}}),
                json!({}),
                "example.com/gpu",
            ),
            (json!({"securityContext": {"runAsNonRoot": true}}), json!({}), "runAsNonRoot"),
        ] {
            run_one("echo started", own, of_pod).exits(125).prints("").says(field);
        }
    });
}

fn flags_at(path: &str) -> String {
    format!("grep ' {path} ' /proc/self/mountinfo | cut -d' ' -f6 | sed 's/,relatime//'")
}

#[test]
fn a_volume_keeps_every_restriction_of_its_source() {
    with_busybox(|sandbox| {
        sh("mkdir -p strict sealed; mount -t tmpfs -o nosuid,nodev,noexec t strict; mkdir strict/part
            mount -t tmpfs t sealed; mount -o remount,bind,ro sealed");
        let volumes = ["strict", "sealed"].map(|name| host_path(name, sandbox.dir.join(name)));
        let script = format!("{}; {}", flags_at("/strict"), flags_at("/sealed"));
        for (mount, access) in [
            (json!({}), "rw"),
            (json!({"readOnly": true}), "ro"),
            (json!({"subPath": "part"}), "rw"),
            (json!({"mountPropagation": "Bidirectional"}), "rw"),
        ] {
            run(&[pod_with(&script, json!(volumes), mount)], &[])
                .success()
                .prints(&format!("{access},nosuid,nodev,noexec\nro\n"));
        }
        sh("mount -o remount,bind,ro,nosymfollow sealed");
        let kept = run(&[pod_with(&flags_at("/sealed"), json!(volumes), json!({}))], &[]);
        // Which it is depends on the runtime.
        if kept.code == 0 {
            kept.prints("ro,nosymfollow\n");
        } else {
            kept.exits(125).says("which crun would drop");
        }
    });
}

#[test]
fn a_mounters_volume_keeps_its_restrictions() {
    with_bindfs(|_| {
        for mode in ["FUSE", "Privileged"] {
            let (size, modes) = (json!({"storage": "1Gi"}), json!(["ReadWriteMany"]));
            let csi = merged(volume("m", "docs")["csi"].take(), json!({"volumeHandle": "docs"}));
            let spec = json!({"capacity": size, "accessModes": modes, "mountOptions": ["ro", "noexec"], "csi": csi});
            // The last field has the file system's own flags, which no runtime can change.
            let script = format!(
                "{}; grep ' /v ' /proc/self/mountinfo | sed 's/.* //; s/,.*//'; ! touch /v/new",
                flags_at("/v")
            );
            let objects = [
                mounter("m", json!({"mode": mode})),
                object("PersistentVolume", "docs", json!({"spec": spec})),
                claim("docs", json!({"storageClassName": "", "accessModes": modes})),
                pod_with(&script, json!([of_claim("v", "docs")]), json!({})),
            ];
            run(&objects, &[]).success().prints("ro,nosuid,nodev,noexec\nro\n");
        }
        // A file system of the node stays writable for the node.
        let bind = merged(scripted("mount --bind $1 $MOUNT_POINT"), json!({"mode": "Privileged"}));
        let mut read_only = volume("m", "docs");
        read_only["csi"]["readOnly"] = true.into();
        let script = format!("{}; touch /node/new", flags_at("/data"));
        let reader = pod_with(&script, json!([read_only, host_path("node", SHARES)]), json!({}));
        run(&[mounter("m", bind), reader], &[]).success().prints("ro,nosuid,nodev\n");
    });
}

/// Runs all these tests in the present sandbox.
pub fn check_all() {
    memory_and_cpu_are_limited();
    a_pod_that_outgrows_its_disk_limit_is_evicted();
    seccomp_profiles_apply();
    namespaces_are_the_pods_own_unless_it_asks();
    what_a_host_pid_container_leaves_behind_is_killed();
    what_cannot_be_enforced_is_refused_with_its_place();
    a_volume_keeps_every_restriction_of_its_source();
    a_mounters_volume_keeps_its_restrictions();
}
