//! What containers, utilities and manifests say stays text, and stays within bounds.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::process::Signal;
use serde_json::json;

use crate::mounter::{once, with_bindfs};
use crate::mounter_fixtures::{mounter, scripted, volume};
use crate::pods::{
    Running, container, host_path, object, pod, pod_with, run, run_command, with_busybox,
};
use crate::sandbox::{Output, eventually, sh};
use crate::serve::{FOREVER, apply, ctl, exec, ready, serve, try_ctl};

const HOSTILE: &str = "x\x1b]0;title\x07\x1b[2J\nerror: forged\rz\u{202e}";
const SAY_HOSTILE: &str = r"printf 'x\033]0;title\007\302\2332J\nerror: forged\rz\377\n'";

#[track_caller]
fn assert_is_text(said: &str) {
    let steers = |it: char| it.is_control() && it != '\n' || it == '\u{202e}';
    assert!(!said.contains(steers) && !said.contains("\nerror: forged"), "{said:?}");
    assert!(said.contains("title"), "{said}");
}

#[test]
fn nobody_steers_the_terminal_or_forges_a_line() {
    with_bindfs(|_| {
        let named = |name: &str, mut pod: serde_json::Value| {
            pod["metadata"]["name"] = name.into();
            pod
        };
        let script = format!("{SAY_HOSTILE} | tee /dev/termination-log; exit 1");
        let absent =
            json!([{"name": "v", "hostPath": {"path": format!("/no/{HOSTILE}"), "type": "File"}}]);
        let odd_mount = json!({"mountPath": format!("/{HOSTILE}"), "subPath": HOSTILE});
        let objects = [
            pod("crash", &[container("c", &script, json!({}))], json!({"restartPolicy": "Always"})),
            named("path", pod_with("true", absent, json!({}))),
            named(
                "mount",
                pod_with(FOREVER, json!([host_path("v", format!("/run/{HOSTILE}"))]), odd_mount),
            ),
            named("utility", once(volume("m", "docs"), "true")),
            mounter("m", scripted(&format!("{SAY_HOSTILE}; exit 1"))),
        ];
        let node = serve(&[]);
        apply(&objects);
        for name in ["crash", "path", "mount", "utility"] {
            eventually(name, || ctl(&format!("describe pod {name}")).contains("title"));
        }
        for command in ["get pods", "get pods -o wide", "get events", "describe pods"] {
            assert_is_text(&ctl(command));
        }
        assert_is_text(&try_ctl("wait pod/path --for=condition=Ready --timeout=1ms").stderr);
        ctl("delete pod --all --force");
        assert_is_text(&node.stop(Signal::TERM).stderr);
        assert_is_text(&run(&objects[1..2], &[]).exits(125).stderr);
        assert_is_text(&run(&objects[3..], &[]).exits(125).stderr);
    });
}

#[test]
fn a_path_that_is_not_utf_8_gets_an_error() {
    with_busybox(|sandbox| {
        let odd = sandbox.dir.join(OsStr::from_bytes(b"odd\xff"));
        std::fs::create_dir(&odd).unwrap();
        std::os::unix::fs::symlink(&odd, "link").unwrap();
        let objects =
            [pod_with("true", json!([host_path("v", sandbox.dir.join("link"))]), json!({}))];
        run(&objects, &[]).exits(125).says("is not UTF-8");
        for root in [odd, sandbox.dir.join("link")] {
            Output::of(run_command(&objects, &[]).arg("--root").arg(root))
                .exits(125)
                .says("is not UTF-8");
        }
    });
}

#[test]
fn a_utilitys_long_last_line_is_shown() {
    with_bindfs(|_| {
        let script = "echo fatal: $(seq 3000) denied; exit 1";
        let objects = [mounter("m", scripted(script)), once(volume("m", "docs"), "true")];
        run(&objects, &[]).exits(125).says("fatal: 1 2 3").says("2999 3000 denied");
    });
}

#[test]
fn a_container_waits_for_a_reader_that_has_paused() {
    with_busybox(|_| {
        let script = "echo up; exec dd if=/dev/zero bs=1M count=120 2>/dev/null";
        let mut running =
            Running::run(&[pod("p", &[container("c", script, json!({}))], json!({}))], &[]);
        running.line();
        let files = || sh("ls root/nodes/*/pods/*/*/*.log | wc -l");
        eventually("the log is full", || files() == "5\n");
        // Nothing marks that it has stopped.
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_eq!(files(), "5\n");
        assert_eq!(running.finish().success().stdout.len(), 120 << 20);
    });
}

#[test]
fn the_log_of_a_flooding_container_has_an_end() {
    with_busybox(|_| {
        let node = serve(&[]);
        apply(&[pod("p", &[container("c", "exec yes flood", json!({}))], json!({}))]);
        eventually("its log rotates", || {
            !sh("ls root/nodes/*/pods/*/*/9.log root/nodes/*/pods/*/*/??*.log 2>/dev/null || true")
                .is_empty()
        });
        assert!("flood\n".starts_with(&ctl("logs p --tail 1")));
        assert!(ctl("logs p --tail 50000").lines().count() == 50_000);
        ctl("delete pod p --force");
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn a_config_map_reaches_only_the_volumes_that_are_made_from_it() {
    with_busybox(|_| {
        let node = serve(&[]);
        let map = |name, text| object("ConfigMap", name, json!({"data": {"key": text}}));
        let reader = |name: &str| {
            let mut pod =
                pod_with(FOREVER, json!([{"name": "v", "configMap": {"name": name}}]), json!({}));
            pod["metadata"]["name"] = name.into();
            pod
        };
        apply(&[map("one", "1"), map("other", "1"), reader("one"), reader("other")]);
        ready("one");
        ready("other");
        // A volume that was looked at again would be put right.
        sh(
            "for file in root/nodes/*/live/nodes/*/var/lib/kubelet/pods/*/volumes/*/v/key; do printf 0 >$file; done",
        );
        for text in ["2", "3"] {
            apply(&[map("one", text)]);
            eventually("it follows", || exec("one", "cat /v/key") == text);
        }
        assert_eq!(exec("other", "cat /v/key"), "0");
        ctl("delete pod --all");
        node.stop(Signal::TERM).success();
    });
}
