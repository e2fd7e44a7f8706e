//! How `run` starts, restarts and stops containers, and what it prints and returns.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::pods::{
    Host, Running, container, gated, host_path, object, pod, pod_with, run, run_command,
    with_busybox, workload,
};
use crate::sandbox::{BUSYBOX, MOUNTLET, Output, eventually, mountlet, sh};

fn simple(name: &str, script: &str) -> Value {
    pod(name, &[container("c", script, json!({}))], json!({}))
}

/// A container that has the pod's emptyDir at `/v`.
fn sharing(name: &str, script: &str, more: Value) -> Value {
    container(
        name,
        script,
        crate::pods::merged(json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}), more),
    )
}

fn shared_pod(containers: &[Value], more: Value) -> Value {
    pod("test", containers, crate::pods::merged(json!({"volumes": [{"name": "v"}]}), more))
}

#[test]
fn streams_stay_apart_and_the_first_failure_gives_the_code() {
    with_busybox(|_| {
        run(&[simple("a", "printf 'x\\n\\0y'; echo err >&2; exit 7")], &[])
            .exits(7)
            .prints("x\n\0y")
            .says("err\n");
        let both = [simple("a", "exit 3"), gated("b", "printf late; exit 4")];
        let running = Running::spawn(&mut run_command(&both, &[]));
        let failure = "pod/a failed: container c exited with 3";
        eventually(failure, || running.stderr().contains(failure));
        fs::write("gate/open", "").unwrap();
        running.finish().exits(3).prints("[b/c] late\n");
        let missing =
            pod("a", &[json!({"name": "c", "image": BUSYBOX, "command": ["nowhere"]})], json!({}));
        run(&[missing], &[]).exits(128).says("nowhere");
        run(&[simple("a", "echo goodbye >/dev/termination-log; exit 1")], &[])
            .exits(1)
            .says("exited with 1: goodbye");
        mountlet(&["run", "--no-such-flag"]).exits(125);
    });
}

#[test]
fn much_output_arrives_whole_through_a_slow_reader() {
    with_busybox(|sandbox| {
        let file = sandbox.write("pod.json", simple("a", "seq 2500000").to_string());
        let got = sh(&format!("{MOUNTLET} run --network none {file} | (sleep 2; cksum)"));
        assert_eq!(got, sh("seq 2500000 | cksum"));

        let (host, file) = (
            Host::now(),
            sandbox.write("pod.json", simple("a", "while sleep 0.1; do echo y; done").to_string()),
        );
        assert_eq!(sh(&format!("{MOUNTLET} run --network none {file} | head -n 1")), "y\n");
        host.assert_unchanged();
    });
}

#[test]
fn init_containers_run_in_order_and_a_failed_one_ends_the_pod() {
    with_busybox(|_| {
        let init = |script| json!({"initContainers": [container("one", "echo 1", json!({})), container("two", script, json!({}))]});
        let main = [container("main", "echo 3", json!({}))];
        run(&[pod("p", &main, init("echo 2"))], &["--no-prefix"]).success().prints("1\n2\n3\n");
        run(&[pod("p", &main, init("exit 9"))], &["--no-prefix"]).exits(9).prints("1\n");
    });
}

#[test]
fn sidecars_are_restarted_and_stop_last_in_reverse_order() {
    with_busybox(|_| {
        let sidecar = |name: &str, first: &str| {
            let script = format!(
                "{first}; trap 'echo {name} stops; exit 1' TERM; touch /v/{name}; while :; do sleep 0.02; done"
            );
            let probe = json!({"exec": {"command": ["test", "-e", format!("/v/{name}")]}, "periodSeconds": 1, "failureThreshold": 60});
            sharing(name, &script, json!({"restartPolicy": "Always", "startupProbe": probe}))
        };
        let sidecars =
            [sidecar("a", "[ -e /v/once ] || { touch /v/once; exit 1; }"), sidecar("b", "true")];
        let spec = json!({"initContainers": sidecars, "terminationGracePeriodSeconds": 60});
        let pod = shared_pod(&[sharing("main", "ls /v | xargs", json!({}))], spec);
        run(&[pod], &["--no-prefix"]).success().prints("a b once\nb stops\na stops\n");
    });
}

#[test]
fn ctrl_c_runs_pre_stop_then_the_signal_then_the_kill() {
    with_busybox(|_| {
        let host = Host::now();
        let hook = |text: &str| json!({"exec": {"command": ["sh", "-c", format!("echo {text} >>/v/log")]}});
        let script = "trap 'cat /v/log' TERM; until [ -e /v/log ]; do sleep 0.02; done; echo up; while :; do sleep 0.02; done";
        let lifecycle = json!({"lifecycle": {"postStart": hook("post"), "preStop": hook("pre")}});
        let pod = shared_pod(
            &[sharing("c", script, lifecycle)],
            json!({"terminationGracePeriodSeconds": 3}),
        );
        let mut running = Running::run(&[pod], &[]);
        assert_eq!(running.line(), "up");
        running.stop(Signal::INT).exits(130).prints("post\npre\n");
        host.assert_unchanged();
    });
}

#[test]
fn a_second_ctrl_c_ends_the_grace_period() {
    with_busybox(|_| {
        let (host, script) =
            (Host::now(), "trap 'echo deaf' TERM; echo up; while :; do sleep 0.02; done");
        let pod = pod(
            "p",
            &[container("c", script, json!({}))],
            json!({"terminationGracePeriodSeconds": 86400}),
        );
        let mut running = Running::run(&[pod], &[]);
        assert_eq!(running.line(), "up");
        running.signal(Signal::INT);
        assert_eq!(running.line(), "deaf");
        running.stop(Signal::INT).exits(130);
        host.assert_unchanged();
    });
}

#[test]
fn a_failed_liveness_probe_or_post_start_hook_kills_the_container() {
    with_busybox(|_| {
        // The second run outlasts its check, which would fail in a container that has ended.
        let script = "[ ! -e /v/ran ] || { echo again; until [ -e /v/passed ]; do sleep 0.02; done; sleep 1; exit 0; }
            touch /v/ran; trap 'exit 0' TERM; while :; do sleep 0.02; done";
        let check = "[ ! -e /v/failed ] || exec touch /v/passed
            until [ -e /v/ran ]; do sleep 0.02; done; sleep 0.3; touch /v/failed; false";
        let fails = json!({"exec": {"command": ["sh", "-c", check]}});
        let probe = crate::pods::merged(
            fails.clone(),
            json!({"failureThreshold": 1, "timeoutSeconds": 30}),
        );
        for (setting, word) in [
            (json!({"livenessProbe": probe}), "liveness probe failed"),
            (json!({"lifecycle": {"postStart": fails}}), "postStart failed"),
        ] {
            let pod =
                shared_pod(&[sharing("c", script, setting)], json!({"restartPolicy": "OnFailure"}));
            run(&[pod], &[]).success().prints("again\n").says(word);
        }
    });
}

#[test]
fn http_and_tcp_probes_reach_a_pod_that_has_loopback_only() {
    with_busybox(|_| {
        let server = |name: &str, port: u16, probe: Value| {
            let probe =
                crate::pods::merged(probe, json!({"periodSeconds": 1, "failureThreshold": 60}));
            let script =
                format!("sleep 0.3; echo {name} >/v/{name}; exec httpd -f -p {port} -h /v");
            let ports = json!([{"name": name, "containerPort": port}]);
            sharing(
                name,
                &script,
                json!({"restartPolicy": "Always", "startupProbe": probe, "ports": ports}),
            )
        };
        let servers = [
            server("web", 80, json!({"httpGet": {"port": "web", "path": "web"}})),
            server("tcp", 81, json!({"tcpSocket": {"port": 81}})),
        ];
        let main = sharing("main", "wget -qO- 127.0.0.1:80/web 127.0.0.1:81/tcp", json!({}));
        let pod = shared_pod(
            &[main],
            json!({"initContainers": servers, "terminationGracePeriodSeconds": 0}),
        );
        run(&[pod], &["--no-prefix"]).success().prints("web\ntcp\n");
    });
}

#[test]
fn jobs_count_completions_and_failures() {
    with_busybox(|_| {
        let indexed = json!({"completions": 3, "completionMode": "Indexed"});
        let job = workload("Job", &simple("j", "echo $JOB_COMPLETION_INDEX $(hostname)"), indexed);
        run(&[job], &["--no-prefix"]).success().prints("0 j-0\n1 j-1\n2 j-2\n");
        for policy in ["Never", "OnFailure"] {
            let pod = pod(
                "j",
                &[container("c", "echo try; exit 5", json!({}))],
                json!({"restartPolicy": policy}),
            );
            run(&[workload("Job", &pod, json!({"backoffLimit": 2}))], &[])
                .exits(5)
                .prints("try\ntry\ntry\n")
                .says("backoffLimit");
        }
        let slow = workload("Job", &simple("j", "sleep 600"), json!({"activeDeadlineSeconds": 1}));
        run(&[slow], &[]).exits(1).says("activeDeadlineSeconds");
    });
}

#[test]
fn background_work_is_silent_and_stops_after_the_pods() {
    with_busybox(|sandbox| {
        let volumes = json!([host_path("v", sandbox.dir.join("shared"))]);
        let helper = |name: &str| {
            let script = "echo noise; trap 'ls /v/done >/v/$HOSTNAME.saw; exit' TERM; touch /v/$HOSTNAME.up; while :; do sleep 0.02; done";
            let mut pod = pod_with(script, volumes.clone(), json!({}));
            (pod["metadata"]["name"], pod["spec"]["terminationGracePeriodSeconds"]) =
                (name.into(), 60.into());
            pod
        };
        let mut windows = helper("windows");
        windows["spec"]["nodeSelector"] = json!({"kubernetes.io/os": "windows"});
        windows["spec"]["containers"][0]["image"] = "localhost/absent".into();
        let objects = [
            workload("DaemonSet", &helper("d"), json!({})),
            workload("DaemonSet", &windows, json!({})),
            workload("Deployment", &helper("e"), json!({"replicas": 2})),
            workload("StatefulSet", &helper("s"), json!({"replicas": 2})),
            json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": "r"}}),
            pod_with(
                "until [ $(ls /v | wc -l) = 5 ]; do sleep 0.02; done; touch /v/done; ls /v/s-*",
                volumes.clone(),
                json!({}),
            ),
        ];
        let output = run(&objects, &[])
            .success()
            .prints("/v/s-0.up\n/v/s-1.up\n")
            .says("daemonset/windows selects no node");
        assert!(!output.stderr.contains("noise"));
        assert_eq!(sh("cat shared/*.saw"), "/v/done\n".repeat(5));

        let running = Running::run(&objects[..1], &["--verbose"]);
        crate::sandbox::eventually("the helper speaks", || {
            running.stderr().contains("/test] noise")
        });
        running.stop(Signal::TERM).success().prints("");
    });
}

#[test]
fn a_wait_ends_at_once_unless_another_pod_could_cure_it() {
    with_busybox(|sandbox| {
        let file = json!([{"name": "v", "hostPath": {"path": sandbox.dir.join("d/late"), "type": "File"}}]);
        let waiter = pod_with("cat /v", file, json!({}));
        run(std::slice::from_ref(&waiter), &[]).exits(125).says("cannot start").says("d/late");

        let maker = |script| {
            workload(
                "DaemonSet",
                &pod_with(script, json!([host_path("d", sandbox.dir.join("d"))]), json!({})),
                json!({}),
            )
        };
        let objects = [waiter.clone(), maker("echo no luck; exec sleep 600")];
        run(&objects, &["--start-timeout", "2s"])
            .exits(125)
            .says("--start-timeout")
            .says("d/late")
            .says("no luck");
        run(&[waiter, maker("sleep 0.5; echo made >/d/x; mv /d/x /d/late; exec sleep 600")], &[])
            .success()
            .prints("made\n");

        let elsewhere = pod(
            "p",
            &[container("c", "true", json!({}))],
            json!({"nodeSelector": {"disk": "fast"}}),
        );
        run(&[elsewhere], &[]).exits(125).says("nodeSelector");
        let absent = pod("p", &[json!({"name": "c", "image": "localhost/absent:1"})], json!({}));
        run(&[absent], &[]).exits(125).says("localhost/absent:1");
    });
}

#[test]
fn an_exported_pod_runs_as_it_is() {
    with_busybox(|_| {
        let token = json!({"name": "kube-api-access-x7k2p", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}});
        let mount = json!({"name": token["name"], "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"});
        let main = container(
            "c",
            "echo ${KUBERNETES_SERVICE_HOST-unset}",
            json!({"volumeMounts": [mount]}),
        );
        let mut exported = pod("p", &[main], json!({"nodeName": "far-away", "volumes": [token]}));
        exported["metadata"]["uid"] = "11111111-2222-3333-4444-555555555555".into();
        exported["status"] = json!({"phase": "Succeeded"});
        run(&[object("List", "", json!({"metadata": null, "items": [exported]}))], &[])
            .success()
            .prints("unset\n")
            .says("nodeName");
    });
}

#[test]
fn a_missing_runtime_or_privilege_names_the_cure() {
    with_busybox(|sandbox| {
        let objects = [simple("p", "true")];
        run(&objects, &["--runtime", "absent"]).exits(125).says("--runtime");
        let broken = sandbox.write("broken", "#!/bin/sh\necho out of order >&2; exit 1\n");
        sh("chmod +x broken");
        let host = Host::now();
        run(&objects, &["--runtime", &broken]).exits(125).says("out of order").says("--runtime");
        host.assert_unchanged();

        sandbox.write("/run/pod.json", objects[0].to_string());
        fs::copy(MOUNTLET, "/run/mountlet").unwrap();
        let as_nobody = [
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "/run/mountlet",
            "run",
            "/run/pod.json",
        ];
        Output::of(std::process::Command::new("setpriv").args(as_nobody)).exits(125).says("sudo");
    });
}

#[test]
fn a_state_folder_on_overlayfs_works() {
    crate::sandbox::sandbox(|sandbox| {
        sh("mkdir l u w root && mount -t overlay o -o lowerdir=l,upperdir=u,workdir=w root");
        sandbox.load_image(BUSYBOX, &[]);
        let script = "echo hello >/v/f; rm /bin/vi; cp /v/f /g; cat /g";
        run(&[pod_with(script, json!([{"name": "v"}]), json!({}))], &[])
            .success()
            .prints("hello\n");
    });
}

#[test]
fn runc_works_on_cgroup_v2() {
    with_busybox(|_| {
        sh("umount -R /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup");
        let output = run(&[simple("p", "grep ^0 /proc/self/cgroup")], &["--runtime", "runc"]);
        output.success().prints("0::/\n");

        // Where cgroup v1 has the memory controller, v2 lacks it, and the limit has to be refused.
        let limits = json!({"resources": {"limits": {"memory": "64Mi"}}});
        let limited = run(
            &[pod("p", &[container("c", "cat /sys/fs/cgroup/memory.max", limits)], json!({}))],
            &["--runtime", "runc"],
        );
        if fs::read_to_string("/sys/fs/cgroup/cgroup.controllers").unwrap().contains("memory") {
            limited.success().prints("67108864\n");
        } else {
            limited.exits(125).says("memory controller");
        }
    });
}
