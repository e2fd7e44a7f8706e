//! Built-in volumes, propagation between a pod and the host, and claims.

use std::fs;

use serde_json::json;

use crate::pods::{
    Host, Running, claim, container, host_path, object, of_claim, pod, pod_with, run, with_busybox,
};
use crate::sandbox::{mountlet, sh};

#[test]
fn a_network_namespace_that_a_pod_pins_is_usable_on_the_host() {
    with_busybox(|_| {
        let script = "touch /v/made; unshare -n sh -c 'ip link set lo name inside; mount --bind /proc/self/ns/net /v/made'";
        let mount = json!({"mountPropagation": "Bidirectional"});
        run(&[pod_with(script, json!([host_path("v", "/run/netns")]), mount)], &[]).success();
        assert!(sh("ip netns exec made ip -o link").contains("inside"));
    });
}

#[test]
fn a_disk_that_the_host_mounts_later_reaches_a_running_pod() {
    with_busybox(|sandbox| {
        let script = "echo up; until [ -e /v/disk/f ]; do sleep 0.02; done; cat /v/disk/f";
        let pod = pod_with(
            script,
            json!([host_path("v", sandbox.dir.join("media"))]),
            json!({"mountPropagation": "HostToContainer"}),
        );
        let mut running = Running::run(&[pod], &[]);
        assert_eq!(running.line(), "up");
        sh(
            "mkdir files media/disk; echo hello >files/f; truncate -s 8M disk; mkfs.ext4 -q -d files disk; mount -o loop disk media/disk",
        );
        running.finish().success().prints("hello\n");
        assert_eq!(sh("cat media/disk/f; umount media/disk"), "hello\n");
    });
}

#[test]
fn a_private_host_mount_is_refused_and_the_nodes_own_still_works() {
    with_busybox(|sandbox| {
        sh("mount --make-rprivate /; mkdir -p disk; mount -t tmpfs t disk; mkdir disk/sub");
        let (host, disk) = (Host::now(), sandbox.dir.join("disk"));
        for mount in [
            json!({"mountPropagation": "Bidirectional"}),
            json!({"mountPropagation": "HostToContainer", "subPath": "sub"}),
        ] {
            let pod = pod_with("echo started", json!([host_path("v", &disk)]), mount);
            run(&[pod], &[])
                .exits(125)
                .prints("")
                .says(&format!("mount --make-rshared {}", disk.display()));
        }
        let case = crate::sandbox::project("tests/conformance/runs/propagation-sidecar.yaml");
        mountlet(&["run", "--no-prefix", case.to_str().unwrap()])
            .success()
            .prints("/v/sub/f: mounted\n");
        host.assert_unchanged();
    });
}

#[test]
fn recursive_read_only_covers_submounts() {
    with_busybox(|sandbox| {
        sh("mkdir -p tree/sub; mount -t tmpfs t tree/sub");
        let script = "touch /v/sub/f 2>/dev/null && echo writable || echo read-only";
        for (mode, expected) in
            [("Disabled", "writable\n"), ("IfPossible", "read-only\n"), ("Enabled", "read-only\n")]
        {
            let mount = json!({"readOnly": true, "recursiveReadOnly": mode});
            run(&[pod_with(script, json!([host_path("v", sandbox.dir.join("tree"))]), mount)], &[])
                .success()
                .prints(expected);
        }
        sh("touch tree/sub/by-host");
    });
}

#[test]
fn an_image_is_a_read_only_volume() {
    with_busybox(|sandbox| {
        sandbox.load_image("bare-name", &[]);
        let volume = json!([{"name": "v", "image": {"reference": "bare-name"}}]);
        run(&[pod_with("head -c 5 /v/etc/passwd; ! touch /v/f", volume.clone(), json!({}))], &[])
            .success()
            .prints("root:");
        run(&[pod_with("ls /v", volume.clone(), json!({"subPath": "etc"}))], &[])
            .success()
            .prints("group\npasswd\n");
        run(&[pod_with("true", volume, json!({"subPath": "absent"}))], &[])
            .exits(125)
            .says("absent");
    });
}

#[test]
fn a_real_kubelets_folder_is_out_of_reach() {
    with_busybox(|sandbox| {
        sh(
            "mount -t tmpfs scratch /var/lib; mkdir -p /var/lib/kubelet/real /var/lib/other; ln -s /var/lib/kubelet link",
        );
        sh("mount -t tmpfs real /var/lib/kubelet/real");
        let host = Host::now();
        let link = sandbox.dir.join("link");
        for (path, inside) in [
            ("/var/lib/kubelet", ""),
            (link.to_str().unwrap(), ""),
            ("/var/lib", "kubelet"),
            ("/", "var/lib/kubelet"),
        ] {
            for mode in ["None", "HostToContainer", "Bidirectional"] {
                let script = format!("cd /v/{inside}; touch mark; ls | xargs");
                let pod = pod_with(
                    &script,
                    json!([{"name": "v", "hostPath": {"path": path}}]),
                    json!({"mountPropagation": mode}),
                );
                run(&[pod], &[])
                    .success()
                    .prints("mark plugin-containers plugins plugins_registry pods\n");
                host.assert_unchanged();
            }
        }
        assert_eq!(sh("ls /var/lib/kubelet"), "real\n");

        // Beside the kubelet's folder, the host's tree is still the host's.
        let script = "mount -t tmpfs from-pod /v/other; mount -t tmpfs hidden /v/kubelet/plugins";
        run(
            &[pod_with(
                script,
                json!([host_path("v", "/var/lib")]),
                json!({"mountPropagation": "Bidirectional"}),
            )],
            &[],
        )
        .success();
        assert_eq!(
            sh("grep -o 'from-pod\\|hidden' /proc/mounts; umount /var/lib/other"),
            "from-pod\n"
        );

        sh("umount /var/lib/kubelet/real; rmdir /var/lib/kubelet/real /var/lib/kubelet");
        run(
            &[pod_with("ls -d /v/kubelet/pods", json!([host_path("v", "/var/lib")]), json!({}))],
            &[],
        )
        .success();
        assert_eq!(sh("ls /var/lib"), "other\n");
    });
}

#[test]
fn a_sub_path_that_is_swapped_for_a_symlink_never_leads_out() {
    with_busybox(|sandbox| {
        sandbox.write("secret/canary", "");
        sandbox.write("volume/folder/inside", "");
        sh("ln -s $PWD/secret volume/link");
        let (folder, link) = (sandbox.dir.join("volume/folder"), sandbox.dir.join("volume/link"));
        let pod = pod_with(
            "ls /v",
            json!([host_path("v", sandbox.dir.join("volume"))]),
            json!({"subPath": "folder"}),
        );
        std::thread::scope(|scope| {
            // Either can be in place at the start, so this goes on until it has met both often.
            let runs = scope.spawn(|| {
                let (mut started, mut refused) = (0, 0);
                while started < 10 || refused < 10 {
                    assert!(started + refused < 300, "{started} started, {refused} were refused");
                    let output = run(std::slice::from_ref(&pod), &[]);
                    if output.code == 0 {
                        output.prints("inside\n");
                        started += 1;
                    } else {
                        output.exits(125).says("subPath").prints("");
                        refused += 1;
                    }
                }
            });
            while !runs.is_finished() {
                use rustix::fs::{CWD, RenameFlags, renameat_with};
                renameat_with(CWD, &folder, CWD, &link, RenameFlags::EXCHANGE).unwrap();
                std::thread::sleep(std::time::Duration::from_micros(20));
            }
        });
    });
}

#[test]
fn claims_go_with_the_run_unless_it_has_a_name() {
    with_busybox(|_| {
        let ephemeral = json!({"name": "e", "ephemeral": {"volumeClaimTemplate": {"spec": claim("", json!({}))["spec"]}}});
        let counter = pod_with(
            "echo >>/v/n; echo >>/e/n; cat /v/n /e/n | wc -l",
            json!([of_claim("v", "data"), ephemeral]),
            json!({}),
        );
        let objects = [claim("data", json!({})), counter];
        for _ in 0..2 {
            run(&objects, &[]).success().prints("2\n").says("--name");
        }
        assert_eq!(sh("ls root/claims"), "");
        for count in ["2\n", "3\n"] {
            run(&objects, &["--name", "kept"]).success().prints(count);
        }
        assert_eq!(sh("ls root/claims | wc -l"), "1\n");

        let mut holder = Running::run(
            &[pod("p", &[container("c", "echo up; sleep 600", json!({}))], json!({}))],
            &["--name", "kept"],
        );
        assert_eq!(holder.line(), "up");
        run(&objects, &["--name", "kept"]).exits(125).says("using the name kept");
        mountlet(&["prune", "--name", "kept"]).exits(1).says("running");
        holder.stop(rustix::process::Signal::KILL);
        run(&objects, &["--name", "kept"]).success().prints("4\n");

        mountlet(&["prune", "--name", "kept"]).success();
        assert_eq!(sh("ls root/claims root/nodes"), "root/claims:\n\nroot/nodes:\n");
    });
}

#[test]
fn retained_and_static_volumes_keep_their_files() {
    with_busybox(|sandbox| {
        let class = object(
            "StorageClass",
            "kept",
            json!({"provisioner": "mountlet.dev/local", "reclaimPolicy": "Retain"}),
        );
        let writer = pod_with("echo hello >/v/f", json!([of_claim("v", "data")]), json!({}));
        run(&[class, claim("data", json!({"storageClassName": "kept"})), writer.clone()], &[])
            .success()
            .says("keeps the volume");
        assert_eq!(sh("cat root/claims/*/f"), "hello\n");

        let source = json!({"path": sandbox.dir.join("static"), "type": "DirectoryOrCreate"});
        let spec = json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "persistentVolumeReclaimPolicy": "Delete", "hostPath": source});
        let volume = object("PersistentVolume", "static", json!({"spec": spec}));
        run(&[volume.clone(), claim("data", json!({})), writer.clone()], &[]).success();
        assert_eq!(fs::read_to_string("static/f").unwrap(), "hello\n");

        let too_large = claim(
            "data",
            json!({"storageClassName": "", "resources": {"requests": {"storage": "2Gi"}}}),
        );
        run(&[volume, too_large, writer], &[]).exits(125).says("no free PersistentVolume");
    });
}

#[test]
fn fs_group_follows_its_change_policy_on_a_local_volume() {
    with_busybox(|sandbox| {
        sh("mkdir -p disk/mounted; touch disk/old outside; ln -s ../outside disk/link");
        let rule = json!({"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]});
        let spec = json!({
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": sandbox.dir.join("disk")},
            "mountOptions": ["noexec"],
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}},
        });
        let groups = |policy: &str| {
            let mut pod = pod_with(
                "stat -c %g /v /v/old | xargs; grep -c ' /v .*noexec' /proc/mounts",
                json!([of_claim("v", "data")]),
                json!({}),
            );
            pod["spec"]["securityContext"] =
                json!({"fsGroup": 2000, "fsGroupChangePolicy": policy});
            run(
                &[
                    object("PersistentVolume", "disk", json!({"spec": spec})),
                    claim("data", json!({})),
                    pod,
                ],
                &[],
            )
            .success()
        };
        groups("OnRootMismatch").prints("2000 2000\n1\n");
        sh("chgrp 7 disk/old");
        groups("OnRootMismatch").prints("2000 7\n1\n");
        groups("Always").prints("2000 2000\n1\n");
        assert_eq!(sh("stat -c %g outside"), "0\n");
    });
}

#[test]
fn read_write_once_pod_admits_one_pod_at_a_time() {
    with_busybox(|_| {
        let user = |name: &str| {
            let mut pod = pod_with(
                "mkdir /v/lock && sleep 0.5 && rmdir /v/lock",
                json!([of_claim("v", "data")]),
                json!({}),
            );
            pod["metadata"]["name"] = name.into();
            pod
        };
        run(
            &[
                claim("data", json!({"accessModes": ["ReadWriteOncePod"]})),
                user("a"),
                user("b"),
                user("c"),
            ],
            &[],
        )
        .success();
    });
}
