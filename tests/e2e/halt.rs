//! `mountlet halt`, which a shutdown runs. `tests/guest` has systemd's part in that.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::csi::{EVERYTHING, WHOLE_LIFE, claimed, deployed, take_calls, with_driver};
use crate::mounter::with_bindfs;
use crate::mounter_fixtures::{self, mounter, share, volume, write_back};
use crate::pods::{Host, container, host_path, pod, pod_with, with_busybox, workload};
use crate::sandbox::eventually;
use crate::serve::{apply, ctl, exec, field, ready, serve, try_ctl};

/// Returns a script that writes to `file` as it starts, and again some time after its SIGTERM.
fn writer(file: &str) -> String {
    format!(
        "trap 'sleep 1; echo last >>{file}; exit 0' TERM; echo started >>{file}; touch /tmp/up
        while :; do sleep 600 & wait; done"
    )
}

fn await_start(pod: &str) {
    ready(pod);
    exec(pod, "until [ -e /tmp/up ]; do sleep 0.02; done");
}

fn restarting(mut pod: Value) -> Value {
    pod["spec"]["restartPolicy"] = "OnFailure".into();
    pod
}

#[test]
fn a_driver_undoes_its_volumes_before_it_stops_and_keeps_them() {
    with_driver(|_, driver| {
        let (host, node) = (Host::now(), serve(&[]));
        let [class, claim, user] = claimed(&writer("/v/log"));
        apply(&[deployed(driver, &EVERYTHING), class, claim, restarting(user)]);
        await_start("test");
        try_ctl("halt").exits(1).says("stop it first");
        node.stop(Signal::TERM);
        ctl("halt");
        assert_eq!(take_calls(driver).last().unwrap(), "ControllerUnpublishVolume");
        host.assert_unchanged();
        ctl("halt");

        let node = serve(&[]);
        await_start("test");
        assert_eq!(take_calls(driver), WHOLE_LIFE[1..4]);
        assert_eq!(exec("test", "cat /v/log"), "started\nlast\nstarted\n");
        node.stop(Signal::TERM);
    });
}

#[test]
fn a_utility_stores_the_last_writes() {
    with_bindfs(|_| {
        let (store, node) = (share("docs"), serve(&[]));
        let user = mounter_fixtures::pod("app", volume("m", "docs"), &writer("/data/log"));
        // It stands for the store's server, which has to be there until the flush.
        let script = "trap 'cp /v/log /v/seen; exit' TERM; touch /tmp/up; sleep 600 & wait";
        let server = pod_with(script, json!([host_path("v", store.to_str().unwrap())]), json!({}));
        apply(&[mounter("m", write_back()), user, server]);
        ["app", "test"].into_iter().for_each(await_start);
        node.stop(Signal::KILL);
        ctl("halt");
        assert_eq!(fs::read_to_string(store.join("seen")).unwrap(), "started\nlast\n");

        let node = serve(&[]);
        await_start("app");
        assert_eq!(ctl("get pods -n mountlet-system -o name").lines().count(), 1);
        node.stop(Signal::TERM);
        ctl("prune --serve");
    });
}

#[test]
fn interrupted_work_is_no_success_and_a_deaf_pod_holds_nothing_up() {
    with_busybox(|_| {
        let (host, node) = (Host::now(), serve(&[]));
        let named = |name: &str, script: &str| {
            let mut pod = pod_with(script, json!([{"name": "v"}]), json!({}));
            pod["metadata"]["name"] = name.into();
            pod
        };
        let deaf = container("c", "exec sleep 9999", json!({}));
        apply(&[
            named("done", "true"),
            named("once", &writer("/v/log")),
            restarting(named("again", &writer("/v/log"))),
            workload("Job", &named("job", &writer("/v/log")), json!({})),
            restarting(pod("deaf", &[deaf], json!({"terminationGracePeriodSeconds": 9999}))),
            pod_with("true", json!([{"name": "v", "configMap": {"name": "absent"}}]), json!({})),
        ]);
        let jobs = || ctl("get pods -o name").lines().filter(|it| it.contains("job-")).count();
        ["once", "again"].into_iter().for_each(await_start);
        ready("deaf");
        eventually("the others have begun", || {
            field("pod/done", ".status.phase") == "Succeeded" && jobs() == 1
        });
        ctl("wait --for=condition=Ready pods -l job-name=job");
        node.stop(Signal::TERM);
        ctl("halt");
        host.assert_unchanged();

        let node = serve(&[]);
        await_start("again");
        assert_eq!(exec("again", "cat /v/log"), "started\nlast\nstarted\n");
        ctl("wait --for=jsonpath={.status.phase}=Failed pod/once");
        let ended = ".status.containerStatuses[0].state.terminated";
        assert_eq!(field("pod/once", &format!("{ended}.reason")), "NodeShutdown");
        assert_eq!(field("pod/done", ".status.phase"), "Succeeded");
        assert_eq!(field("pod/test", ".status.phase"), "Pending");
        eventually("the Job goes on", || jobs() == 2);
        node.stop(Signal::TERM);
        ctl("prune --serve");
        host.assert_unchanged();
    });
}
