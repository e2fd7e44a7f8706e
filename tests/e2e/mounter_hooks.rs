//! What a Mounter is told of its pod, and what it tells: readiness, drains, and ends that repeat.

use std::fs::{self, File};
use std::io::Write;

use serde_json::{Value, json};

use crate::healing_fixtures::{Serve, apply, await_event, await_ready, delete_mounter_pod, events};
use crate::mounter::{once, run, with_bindfs};
use crate::mounter_fixtures::*;
use crate::sandbox::{eventually, mountlet};
use crate::serve::ctl;

pub fn hook(script: &str, times: Value) -> Value {
    merged(json!({"exec": {"command": ["sh", "-c", script, "sh", "/shares/$(share)"]}}), times)
}

/// Serves a cache in its pod's `/tmp`, which only `script` can store.
pub fn cached(script: &str, times: Value) -> Value {
    let utility =
        scripted("mkdir -p /tmp/c; cp $1/* /tmp/c; exec bindfs -f -p a+rwX /tmp/c $MOUNT_POINT");
    merged(utility, json!({"preUnmount": hook(script, times)}))
}

fn is_mounter_ready() -> bool {
    let pods: Value = ctl("get pods -n mountlet-system -o json").parse().unwrap();
    let mut conditions = pods["items"][0]["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == "Ready" && it["status"] == "True")
}

#[test]
fn no_application_sees_a_utility_before_it_is_ready() {
    with_bindfs(|_| {
        for healing in each_healing() {
            // It shows an empty folder at first, as one does that has not logged in yet.
            let utility = scripted(
                "rm -rf /tmp/c; mkdir /tmp/c; exec bindfs -f -p a+rwX /tmp/c $MOUNT_POINT",
            );
            let probe = "touch $1/asked; rm $1/go && cp -p $1/greeting $MOUNT_POINT";
            let probe = json!({"readinessProbe": hook(probe, json!({"failureThreshold": 90}))});
            let let_go = || {
                eventually("the probe runs", || fs::remove_file(format!("{DOCS}/asked")).is_ok());
                eventually("the probe runs again", || fs::exists(format!("{DOCS}/asked")).unwrap());
                fs::write(format!("{DOCS}/go"), "").unwrap();
            };
            let serve = Serve::start(&[]);
            let app =
                pod("app", volume("m", "docs"), &format!("cat /data/greeting || exit; {IDLE}"));
            apply(&[mounter("m", merged(merged(utility, probe), healing)), app]);
            let_go();
            await_ready();
            eventually("it has read", || ctl("logs app") == "hello\n");

            let app = Process::app("app");
            fs::remove_file(format!("{DOCS}/asked")).unwrap();
            Process::wait_for("bindfs", |words| words.first() == Some(&"bindfs")).kill();
            std::thread::scope(|scope| {
                let lister = scope.spawn(|| fs::read_dir(app.path("/data")).unwrap().count());
                let_go();
                assert_eq!(lister.join().unwrap(), 1);
            });
            serve.finish();
            fs::remove_file(format!("{DOCS}/asked")).unwrap();
        }
    });
}

#[test]
fn a_probe_that_does_not_succeed_stops_the_pod_with_the_reason() {
    with_bindfs(|sandbox| {
        let times = json!({"timeoutSeconds": 1, "failureThreshold": 2});
        for (probe, words) in [
            (hook("echo wrong key; exit 3", times.clone()), "failed (exit status: 3): wrong key"),
            (
                hook("echo dialling; sleep 999 & sleep 999", times),
                "did not end within 1s: dialling",
            ),
            (json!({"exec": {"command": ["absent"]}, "failureThreshold": 1}), "cannot run absent"),
        ] {
            for healing in each_healing() {
                let mounter = mounter("m", merged(json!({"readinessProbe": probe}), healing));
                run(sandbox, &[mounter, once(volume("m", "docs"), "echo started")])
                    .exits(125)
                    .prints("")
                    .says(&format!("the readinessProbe of Mounter m {words}"));
            }
        }
    });
}

#[test]
fn a_drain_stores_the_last_writes_or_the_run_says_that_it_has_not() {
    with_bindfs(|sandbox| {
        for (round, healing) in each_healing().into_iter().enumerate() {
            let run_with = |script, times| {
                let mounter = mounter("m", merged(cached(script, times), healing.clone()));
                run(
                    sandbox,
                    &[mounter, once(volume("m", "docs"), &format!("echo {round} >/data/last"))],
                )
            };
            run_with("sleep 1; cp $MOUNT_POINT/last $1", json!({})).success();
            assert_eq!(fs::read_to_string(format!("{DOCS}/last")).unwrap(), format!("{round}\n"));
            run_with("echo the store is full; exit 1", json!({}))
                .exits(125)
                .says("writes may be lost: the preUnmount of Mounter m failed (exit status: 1): the store is full");
            run_with("sleep 999", json!({"timeoutSeconds": 1}))
                .exits(125)
                .says("did not end within 1s");
        }
    });
}

#[test]
fn a_mount_that_the_kernel_serves_has_hooks_too() {
    with_bindfs(|sandbox| {
        let mut changes = scripted("mount -t tmpfs -o mode=777 cache $MOUNT_POINT");
        changes["mode"] = "Privileged".into();
        changes["readinessProbe"] = hook("cp $1/greeting $MOUNT_POINT", json!({}));
        changes["preUnmount"] = hook("cp $MOUNT_POINT/copy $1", json!({}));
        let app = once(volume("m", "docs"), "cp /data/greeting /data/copy");
        run(sandbox, &[mounter("m", changes), app]).success();
        assert_eq!(fs::read_to_string(format!("{DOCS}/copy")).unwrap(), "hello\n");
    });
}

#[test]
fn a_pod_that_is_stopped_is_drained_and_one_that_is_killed_is_reported() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let changes = transparent("Write", cached("cp -p /tmp/c/open $1", json!({})));
        apply(&[mounter("m", changes), pod("app", volume("m", "docs"), IDLE)]);
        await_ready();
        let app = Process::app("app");
        let mut open = File::create(app.path("/data/open")).unwrap();
        open.write_all(b"before\n").unwrap();
        delete_mounter_pod();
        open.write_all(b"after\n").unwrap();
        drop(open);
        assert_eq!(app.read("/data/open"), "before\nafter\n");
        assert!(!events().contains("FlushCutShort"), "{}", events());

        Process::supervisor().kill();
        await_event("the preUnmount of Mounter m was not run");
        assert_eq!(app.read("/data/open"), "before\n");
        serve.finish();
    });
}

#[test]
fn a_utility_that_keeps_ending_is_not_ready_and_its_cause_is_quoted() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let script = "test -e $1/mended && exec bindfs -f $1 $MOUNT_POINT
            bindfs $1 $MOUNT_POINT; sleep 1; echo 'panic: the lease is lost'; echo
            for i in `seq 99`; do printf 'goroutine 1 [running]:\\nmain.f(0x1)\\n\\t/src/main.go:9\\n\\n'; done; exit 2";
        apply(&[mounter("m", scripted(script)), pod("app", volume("m", "docs"), IDLE)]);
        await_event(
            "keeps ending; the last time, the utility of Mounter m ended (exit status: 2): panic: the lease",
        );
        eventually("its pod is not ready", || !is_mounter_ready());
        for _ in 0..3 {
            Process::bindfs("docs").wait_for_end();
            assert_eq!(Process::app("app").read("/data/greeting"), "hello\n");
            assert!(!is_mounter_ready());
        }
        fs::write(format!("{DOCS}/mended"), "").unwrap();
        eventually("its pod is ready", is_mounter_ready);
        serve.finish();
    });
}

/// The changes to a Mounter that get its pod evicted once the share has the file `grow`.
fn outgrowing() -> Value {
    let script =
        "(until rm $1/grow; do sleep 0.1; done 2>/dev/null; head -c 2m /dev/zero >/cache/big) &
        exec bindfs -f $1 $MOUNT_POINT";
    let mut spec = mounter("", scripted(script))["spec"].take();
    let mut add = |field: &str, item| spec[field].as_array_mut().unwrap().push(item);
    add("volumes", json!({"name": "cache", "emptyDir": {"sizeLimit": "1Mi"}}));
    add("volumeMounts", json!({"name": "cache", "mountPath": "/cache"}));
    spec
}

#[test]
fn an_eviction_is_named_with_its_reason() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        apply(&[mounter("m", outgrowing()), pod("app", volume("m", "docs"), IDLE)]);
        await_ready();
        fs::write(format!("{DOCS}/grow"), "").unwrap();
        await_event("has been evicted: ");
        assert!(events().contains("cache") && events().contains("MounterEvicted"), "{}", events());
        await_event("VolumeHealed");
        mountlet(&["delete", "pod", "app"]).success();
        serve.stop(rustix::process::Signal::TERM);
    });
}

#[test]
fn the_pods_fs_group_reaches_the_utility_and_changes_no_file() {
    with_bindfs(|sandbox| {
        let command = ["bindfs", "-f", "-g", "$(FS_GROUP)", "/shares/docs", "$(MOUNT_POINT)"];
        let own = json!([{"name": "FS_GROUP", "value": "7"}]);
        for (fs_group, env, shown) in
            [(json!(2000), json!([]), 2000), (json!(null), json!([]), 0), (json!(2000), own, 7)]
        {
            let mut app = once(volume("m", "docs"), "stat -c %g /data/greeting");
            app["spec"]["securityContext"]["fsGroup"] = fs_group;
            run(sandbox, &[mounter("m", json!({"command": command, "env": env})), app])
                .success()
                .prints(&format!("{shown}\n"));
        }
        assert_eq!(rustix::fs::stat(format!("{DOCS}/greeting")).unwrap().st_gid, 0);
    });
}

#[test]
fn a_new_sub_path_is_made_on_a_store_that_refuses_chmod() {
    with_bindfs(|sandbox| {
        let mounter =
            mounter("m", scripted("exec bindfs -f --chmod-deny -p a+rwX $1 $MOUNT_POINT"));
        let mut app = once(volume("m", "docs"), "echo made >/data/file");
        app["spec"]["containers"][0]["volumeMounts"][0]["subPath"] = "new/deeper".into();
        run(sandbox, &[mounter, app]).success();
        assert_eq!(fs::read_to_string(format!("{DOCS}/new/deeper/file")).unwrap(), "made\n");
    });
}
