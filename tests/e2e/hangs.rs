//! A utility whose server does not answer is reported, holds up nothing else, and can be deleted.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::healing_fixtures::{Serve, apply, await_event, await_ready};
use crate::mounter::{once, with_bindfs};
use crate::mounter_fixtures::*;
use crate::pods::{self, Host, Running, container, host_path, pod_with, run_command};
use crate::sandbox::{Output, eventually, mountlet, sh};
use crate::serve::{ctl, try_ctl};

const SHORT_FLUSH: (&str, &str) = ("MOUNTLET_FLUSH_WAIT", "300ms");

fn hang(server: &Server, readers: usize) {
    server.process.signal(Signal::STOP);
    start_readers(readers);
    await_call_of("bindfs");
}

#[test]
fn a_silent_utility_is_reported_and_stays() {
    with_bindfs(|_| {
        let (serve, server) = (Serve::start(&[]), Server::start("far"));
        // With a cache, a utility answers for its root while its server is away.
        let cached = "mkdir -p /tmp/top; ln -sf $1/greeting /tmp/top; exec bindfs -f --resolve-symlinks /tmp/top $MOUNT_POINT";
        let [remount, relayed] = each_healing();
        let mounters = [("remount", remount), ("relayed", relayed), ("cached", scripted(cached))];
        for (name, changes) in &mounters {
            apply(&[mounter(name, changes.clone()), pod(name, volume(name, "far"), READER)]);
        }
        ctl("wait pod --all --for=condition=Ready --timeout=90s");
        let utilities = || Process::all(|words| words.first() == Some(&"bindfs"));
        let before = utilities();
        let await_all = |reason: &str| {
            eventually(reason, || ctl("get events").matches(reason).count() == mounters.len());
        };
        hang(&server, mounters.len());
        await_all("VolumeUnresponsive");
        server.process.signal(Signal::CONT);
        await_all("VolumeResponsive");
        assert_eq!(utilities(), before);
        assert_eq!(try_ctl("delete pod --all").success().stderr, "");
        serve.stop(Signal::TERM);
    });
}

#[test]
fn a_mounter_can_have_a_silent_utility_restarted() {
    with_bindfs(|_| {
        for healing in each_healing() {
            let serve = Serve::start(&[]);
            let changes = merged(healing, json!({"restartUnresponsiveAfterSeconds": 2}));
            apply(&[mounter("m", changes), pod("app", volume("m", "docs"), IDLE)]);
            await_ready();
            let utility = Process::bindfs("docs");
            utility.signal(Signal::STOP);
            assert_eq!(Process::app("app").read("/data/greeting"), "hello\n");
            assert!(!utility.is_running());
            await_event("so it is restarted");
            serve.finish();
        }
    });
}

/// Deletes a pod whose server hangs. `hold_up` gets it stuck.
fn assert_can_be_deleted(script: &str, hold_up: impl Fn()) {
    with_bindfs(|_| {
        for healing in each_healing() {
            let (serve, server) = (Serve::start(&[SHORT_FLUSH]), Server::start("far"));
            let mut app = pod("app", volume("m", "far"), script);
            let mounts = app["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap();
            mounts.push(json!({"name": "data", "mountPath": "/sub", "subPath": "sub"}));
            apply(&[mounter("m", healing), app]);
            await_ready();
            server.process.signal(Signal::STOP);
            hold_up();
            try_ctl("delete pod app --force --timeout=90s").success().says("writes may be lost");
            assert!(ctl("get events").contains("FlushCutShort"));
            assert_eq!(ctl("get pods -A -o name"), "");
            serve.stop(Signal::TERM);
            server.stop();
            crate::mounter::assert_nothing_is_left();
        }
    });
}

#[test]
fn a_pod_can_be_deleted_while_it_waits_for_its_server() {
    assert_can_be_deleted(READER, || {
        start_readers(1);
        await_call_of("bindfs");
    });
}

#[test]
fn a_pod_can_be_deleted_while_its_restart_waits_for_its_server() {
    assert_can_be_deleted(IDLE, || {
        // Until then, the kernel remembers the subPath.
        std::thread::sleep(Duration::from_millis(1100));
        Process::app("app").kill();
        await_call_of("bindfs");
    });
}

#[test]
fn a_pod_can_be_deleted_while_only_its_flush_waits_for_its_server() {
    assert_can_be_deleted(IDLE, || {});
}

/// A process closes its files as it ends, and no signal ends the wait for a FUSE server's answer.
#[test]
fn a_pod_can_be_deleted_even_if_its_utility_cannot_be_killed() {
    with_bindfs(|_| {
        for healing in each_healing() {
            let (serve, server) = (Serve::start(&[SHORT_FLUSH]), Server::start("far"));
            let script = format!("exec 3</data/greeting; touch /tmp/open; {READER}");
            apply(&[mounter("m", healing), pod("app", volume("m", "far"), &script)]);
            let app = Process::app("app");
            eventually("a file is open", || app.path("/tmp/open").exists());
            hang(&server, 1);
            try_ctl("delete pod app --force --timeout=90s").success().says("writes may be lost");
            eventually("its pod is named", || ctl("get events -A").contains("FailedKillPod"));
            server.stop();
            eventually("its pod goes", || ctl("get pods -A -o name").is_empty());
            serve.stop(Signal::TERM);
            crate::mounter::assert_nothing_is_left();
        }
    });
}

#[test]
fn serve_can_be_restarted_while_it_waits_for_a_utility() {
    with_bindfs(|_| {
        let (serve, server) = (Serve::start(&[]), Server::start("far"));
        apply(&[mounter("m", json!({})), pod("app", volume("m", "far"), READER)]);
        await_ready();
        hang(&server, 1);
        Process::wait_for("a call of its own", |words| words == ["mountlet-call", "\"ping\""]);
        serve.stop(Signal::KILL);
        let serve = Serve::start(&[SHORT_FLUSH]);
        try_ctl("delete pod app --timeout=90s").success().says("writes may be lost");
        serve.stop(Signal::TERM);
    });
}

#[test]
fn a_run_that_hangs_can_be_interrupted_or_pruned_and_holds_up_no_other() {
    with_bindfs(|_| {
        let server = Server::start("far");
        let host = Host::now();
        let start = || {
            server.process.signal(Signal::CONT);
            let reader = once(volume("m", "far"), &format!("echo up; {READER}"));
            let mut command = run_command(&[mounter("m", json!({})), reader], &[]);
            let mut running = Running::spawn(command.envs([SHORT_FLUSH]));
            running.line();
            hang(&server, 1);
            running
        };
        start().stop(Signal::INT).exits(125).says("writes may be lost");
        host.assert_unchanged();

        start().stop(Signal::KILL);
        let mut other =
            run_command(&[pods::pod("p", &[container("c", "echo hi", json!({}))], json!({}))], &[]);
        Output::of(other.env("MOUNTLET_FLUSH_WAIT", "1h"))
            .success()
            .prints("hi\n")
            .says("is slow to tear down");
        let mut prune = crate::sandbox::command();
        Output::of(prune.arg("prune").envs([SHORT_FLUSH])).success().says("writes may be lost");
        host.assert_unchanged();
    });
}

/// The server has read the request, so no signal ends the wait, and it is not mountlet's to abort.
#[test]
fn a_prune_that_cannot_stop_a_pod_says_so_and_leaves_it_whole() {
    with_bindfs(|sandbox| {
        let server = Server::start("far");
        sh(&format!("mkdir near; bindfs {SHARES}/far near"));
        let host = Host::now();
        let volumes: Value =
            json!([host_path("data", sandbox.dir.join("near")), {"name": "scratch"}]);
        let script = format!("echo kept >/scratch/note; echo up; {READER}");
        let mut running = Running::run(&[pod_with(&script, volumes, json!({}))], &[]);
        running.line();
        hang(&server, 1);
        running.stop(Signal::KILL);
        mountlet(&["prune"]).exits(1).says("do not end").says("The node stays as it is");
        assert_eq!(
            sh("cat root/nodes/*/live/nodes/*/var/lib/kubelet/pods/*/volumes/*/*/note"),
            "kept\n"
        );
        server.process.signal(Signal::CONT);
        mountlet(&["prune"]).success();
        host.assert_unchanged();
    });
}

#[test]
fn a_slow_removal_outlasts_the_start_timeout() {
    with_bindfs(|_| {
        sh("mkdir -p disk root/claims; /usr/bin/bindfs $PWD/disk root/claims");
        let disk = Process::wait_for("the disk", |words| words.first() == Some(&"/usr/bin/bindfs"));
        let script = "touch /v/file; echo up; until [ -e /gate/open ]; do sleep 0.02; done";
        let volumes = json!([
            pods::of_claim("v", "v"),
            host_path("gate", std::path::absolute("gate").unwrap())
        ]);
        let objects = [pods::claim("v", json!({})), pod_with(script, volumes, json!({}))];
        let mut running = Running::run(&objects, &["--start-timeout", "3s"]);
        running.line();
        disk.signal(Signal::STOP);
        sh("touch gate/open");
        // Nothing marks the end of the limit, as it must not apply here.
        std::thread::sleep(Duration::from_secs(4));
        disk.signal(Signal::CONT);
        running.finish().success();
        assert_eq!(sh("ls disk"), "");
    });
}
