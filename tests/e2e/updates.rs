//! Changes of a Mounter or a Secret that reach running volumes, on one machine.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::claims::secret;
use crate::healing_fixtures::{Serve, apply, await_event, await_ready, delete_mounter_pod, events};
use crate::mounter::{assert_nothing_is_left, with_bindfs};
use crate::mounter_fixtures::*;
use crate::mounter_hooks::cached;
use crate::sandbox::{eventually, sh};
use crate::serve::ctl;
use crate::sharing::{mounter_pods, start};

/// A Mounter whose utility logs its `version` and its key, and refuses the key `wrong`.
fn versioned(version: &str, changes: Value) -> Value {
    let script = format!(
        "test $key != wrong || {{ echo access denied; exit 1; }}
        echo {version} $key >>$1/starts; exec bindfs -f -p a+rwX $1 $MOUNT_POINT"
    );
    let spec = merged(scripted(&script), json!({"secretEnv": ["key"]}));
    mounter("m", merged(transparent("Write", spec), changes))
}

fn app(script: &str) -> Value {
    let mut app = pod("app", volume("m", "docs"), script);
    app["spec"]["volumes"][0]["csi"]["nodePublishSecretRef"] = json!({"name": "login"});
    app["spec"]["restartPolicy"] = "Never".into();
    app
}

#[track_caller]
fn await_starts(expected: &str) {
    let starts =
        || fs::read_to_string(format!("{DOCS}/starts")).unwrap_or_default().replace('\n', ", ");
    eventually(expected, || starts().len() >= expected.len());
    assert_grows(DOCS.as_ref());
    assert_eq!(starts(), expected);
}

fn await_count(reason: &str, count: u64) {
    eventually(&format!("{count} times {reason}"), || {
        let events: Value = ctl("get events -o json").parse().unwrap();
        let own = events["items"].as_array().unwrap().iter().filter(|it| it["reason"] == reason);
        own.map(|it| it["count"].as_u64().unwrap()).sum::<u64>() == count
    });
}

#[test]
fn a_rolling_update_or_its_roll_back_is_not_noticed() {
    with_bindfs(|sandbox| {
        sandbox.load_image("localhost/bindfs:next", &["bindfs"]);
        let serve = Serve::start(&[("MOUNTLET_HEAL_WAIT", "20s")]);
        let rolling = |version, changes| {
            versioned(version, merged(json!({"updateStrategy": "RollingUpdate"}), changes))
        };
        apply(&[rolling("v1", json!({})), secret("login", "old"), app(WRITER)]);
        await_starts("v1 old, ");
        let (writer, supervisor) = (Process::app("app"), Process::supervisor());
        apply(&[secret("login", "new")]);
        await_starts("v1 old, v1 new, ");
        assert_eq!(Process::supervisor(), supervisor);
        apply(&[rolling("v2", json!({"image": "localhost/bindfs:next"}))]);
        await_count("VolumeUpdated", 2);

        let failures = [
            (
                json!({"image": "localhost/absent:1", "imagePullPolicy": "Never"}),
                "cannot pull its image",
            ),
            (json!({"writesStoredBy": "Close"}), "writesStoredBy cannot change"),
            (scripted("echo no such flag; exit 2"), "no such flag"),
            (scripted("exec sleep 999"), "has not mounted yet"),
        ];
        for (changes, words) in failures {
            apply(&[rolling("v3", merged(json!({"image": "localhost/bindfs:next"}), changes))]);
            await_event(words);
            assert_grows(DOCS.as_ref());
        }
        // What has been rolled back is not tried again.
        serve.stop(Signal::KILL);
        let serve = Serve::start(&[]);
        await_starts("v1 old, v1 new, v2 new, v2 new, v2 new, ");
        // Neither of these two mounts without the other.
        let script =
            "test $key = wrong && echo v4 >>$1/starts && exec bindfs -f -p a+rwX $1 $MOUNT_POINT";
        apply(&[rolling("v4", scripted(script))]);
        await_event("the changed Mounter");
        apply(&[secret("login", "wrong")]);
        await_event("access denied");
        await_count("VolumeUpdated", 1);
        assert!(sh(&format!("cat {DOCS}/starts")).ends_with("v2 new\nv4\n"));
        assert_grows(DOCS.as_ref());
        assert!(
            !events().contains("VolumeInterrupted") && !events().contains("CrashLoop"),
            "{}",
            events()
        );
        assert!(writer.is_running() && mounter_pods().len() == 1);
        serve.finish();
    });
}

#[test]
fn without_a_rolling_update_nothing_restarts_unasked() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        apply(&[versioned("v1", json!({})), secret("login", "old"), app(WRITER)]);
        await_starts("v1 old, ");
        apply(&[versioned("v2", json!({})), secret("login", "new")]);
        eventually("the file follows", || {
            Process::supervisor().read("/mountlet/secrets/key") == "new"
        });
        await_starts("v1 old, ");
        delete_mounter_pod();
        await_starts("v1 old, v1 new, ");
        apply(&[versioned("v3", json!({"updateStrategy": "OnDelete"}))]);
        Process::bindfs("docs").kill();
        await_starts("v1 old, v1 new, v1 new, ");
        delete_mounter_pod();
        await_starts("v1 old, v1 new, v1 new, v3 new, ");
        await_event("VolumeUpdated");
        serve.finish();
    });
}

#[test]
fn a_pending_first_mount_takes_a_corrected_mounter() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        apply(&[mounter("m", scripted("exec sleep 998")), secret("login", "k"), app(IDLE)]);
        Process::wait_for("the utility", |words| words == ["sleep", "998"]);
        apply(&[versioned("v2", json!({}))]);
        await_ready();
        serve.finish();
    });
}

#[test]
fn utilities_are_restarted_two_at_a_time() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let gated = |gate: &str| {
            let script = format!(
                "echo >>$1/starts; until [ -e $1/{gate} ]; do sleep 0.05; done; exec bindfs -f $1 $MOUNT_POINT"
            );
            mounter("m", merged(scripted(&script), json!({"updateStrategy": "RollingUpdate"})))
        };
        let starts = || sh(&format!("wc -l <{DOCS}/starts")).trim().to_owned();
        apply(&[gated("greeting")]);
        let apps = ["a", "b", "c", "d", "e"].map(|name| start(name, volume("m", "docs"), |_| {}));
        apply(&[gated("go")]);
        eventually("two have begun", || starts() == "7");
        assert_eq!(
            (Process::all(|words| words.first() == Some(&"bindfs")).len(), starts()),
            (3, "7".into())
        );
        fs::write(format!("{DOCS}/go"), "").unwrap();
        await_count("VolumeUpdated", 5);
        assert_eq!(apps.map(|it| it.read("/data/greeting")), ["hello\n"; 5]);
        ctl("delete pods --all");
        assert_nothing_is_left();
        serve.stop(Signal::TERM);
    });
}

#[test]
fn a_restart_for_a_secret_is_drained() {
    with_bindfs(|_| {
        for healing in each_healing() {
            let serve = Serve::start(&[]);
            let rolling = merged(healing, json!({"updateStrategy": "RollingUpdate"}));
            apply(&[
                mounter("m", merged(cached("cp /tmp/c/* $1", json!({})), rolling)),
                secret("login", "old"),
                app(IDLE),
            ]);
            fs::write(Process::app("app").path("/data/result"), "done").unwrap();
            apply(&[secret("login", "new")]);
            await_event("VolumeUpdated");
            assert_eq!(sh(&format!("cat {DOCS}/result; rm {DOCS}/result")), "done");
            serve.finish();
        }
    });
}
