//! Healing under `mountlet serve`. The tests reach an application's mounts through `/proc/PID/root`.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::healing_fixtures::*;
use crate::mounter::{assert_nothing_is_left, with_bindfs};
use crate::mounter_fixtures::*;
use crate::sandbox::{eventually, mountlet, sh};
use crate::serve::ctl;

fn failed_starts() -> u64 {
    let events: Value = ctl("get events -o json").parse().unwrap();
    let failures =
        events["items"].as_array().unwrap().iter().filter(|it| it["reason"] == "HealingFailed");
    failures.map(|event| event["count"].as_u64().unwrap()).sum()
}

fn is_stale(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::StaleNetworkFileHandle
}

#[test]
fn every_kind_of_mount_heals_after_every_kind_of_death() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        // A script around the utility outlives it.
        let pod = start_demanding(scripted("bindfs -f -p a+rwX $1 $MOUNT_POINT; sleep 1"));
        let (layout, count) = (pod.layout(), own_mounts().len());
        let deaths: [&dyn Fn(); 4] = [
            &|| Process::bindfs("docs").kill(),
            &|| Process::bindfs("docs").signal(Signal::TERM),
            &|| Process::supervisor().kill(),
            &delete_mounter_pod,
        ];
        for death in deaths {
            let utility = Process::bindfs("docs");
            death();
            utility.wait_for_end();
            pod.assert_whole();
            assert_eq!(pod.layout(), layout);
            eventually("no mount is left over", || own_mounts().len() == count);
        }
        await_event("VolumeHealed");
        serve.finish();
    });
}

#[test]
fn nested_volumes_that_die_together_heal_in_any_order() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let shares = [share("docs"), share("inner")];
        let mut app = pod("app", volume("m", "docs"), IDLE);
        let inner = merged(volume("m", "inner"), json!({"name": "inner"}));
        app["spec"]["volumes"] = json!([volume("m", "docs"), inner, {"name": "scratch"}]);
        app["spec"]["containers"][0]["volumeMounts"] = json!([
            {"name": "data", "mountPath": "/data"},
            {"name": "inner", "mountPath": "/data/in"},
            {"name": "scratch", "mountPath": "/data/in/scratch"},
        ]);
        apply(&[mounter("m", switchable()), app]);
        await_ready();
        let (app, count) = (Process::app("app"), own_mounts().len());
        fs::write(app.path("/data/in/scratch/note"), "kept").unwrap();
        fs::write(shares[1].join("own"), "inner").unwrap();
        let layout = app.layout();
        for late in [None, Some(0), Some(1)].into_iter().cycle().take(12) {
            let down = late.map(|index: usize| shares[index].join("down"));
            down.iter().for_each(|file| fs::write(file, "").unwrap());
            let before = failed_starts();
            let utilities = [Process::bindfs("docs"), Process::bindfs("inner")];
            utilities.iter().for_each(|utility| utility.signal(Signal::KILL));
            utilities.iter().for_each(|utility| utility.wait_for_end());
            if let Some(file) = down {
                eventually("the late one has failed twice", || failed_starts() >= before + 2);
                fs::remove_file(file).unwrap();
            }
            // A call that meets both dead mounts may fail.
            eventually("it is whole", || fs::read(app.path("/data/in/own")).is_ok());
            assert_eq!(app.read("/data/in/scratch/note"), "kept");
            eventually("no mount is left over", || own_mounts().len() == count);
            assert_eq!(app.layout(), layout);
        }
        serve.finish();
    });
}

#[test]
fn a_utility_that_is_killed_for_memory_heals() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let hungry = "(until rm $1/eat 2>/dev/null; do sleep 0.05; done; exec tail /dev/zero) & \
                      echo 1000 >/proc/self/oom_score_adj; exec bindfs -f -p a+rwX $1 $MOUNT_POINT";
        let limits = json!({"resources": {"limits": {"memory": "32Mi"}}});
        let pod = start_demanding(merged(scripted(hungry), limits));
        let utility = Process::bindfs("docs");
        fs::write(format!("{SHARES}/docs/eat"), "").unwrap();
        utility.wait_for_end();
        pod.assert_whole();
        assert!(ctl("get events").contains("it ran out of memory"));
        serve.finish();
    });
}

#[test]
fn a_privileged_daemon_heals_too() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let daemon = scripted("bindfs -p a+rwX $1 $MOUNT_POINT");
        let pod = start_demanding(merged(daemon, json!({"mode": "Privileged"})));
        let (layout, count) = (pod.layout(), own_mounts().len());
        for _ in 0..3 {
            Process::bindfs("docs").kill();
            pod.assert_whole();
            assert_eq!(pod.layout(), layout);
            eventually("no mount is left over", || own_mounts().len() == count);
        }
        serve.finish();
    });
}

#[test]
fn a_hundred_kills_cause_no_error_by_path_and_lose_no_synced_write() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let mut app = pod("app", volume("m", "docs"), IDLE);
        let mounts = app["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap();
        mounts.push(json!({"name": "data", "mountPath": "/data-sub", "subPath": "sub"}));
        apply(&[mounter("m", json!({})), app]);
        await_ready();
        let (layout, count) = (Process::app("app").layout(), own_mounts().len());
        let mut acknowledged = Vec::new();
        for round in 0..5 {
            let app = Process::app("app");
            let mut names = (0..).map(|number| format!("{round}-{number}"));
            kill_during(
                20,
                [&mut || stat_once(app), &mut || read_once(app), &mut || {
                    acknowledged.extend(write_once(app, names.next().unwrap()))
                }],
            );
            assert_eq!(app.layout(), layout);
            app.kill();
        }
        assert_eq!(Process::app("app").read("/data-sub/inner"), "inner\n");
        eventually("no mount is left over", || own_mounts().len() == count);
        assert!(acknowledged.len() > 100);
        for name in acknowledged {
            assert_eq!(fs::read_to_string(format!("{SHARES}/docs/sub/{name}")).unwrap(), name);
        }
        serve.finish();
    });
}

/// Kills the utility while each of `steps` is repeated. The kernel tries a path only twice, so each
/// step gets through between two kills.
fn kill_during(kills: usize, steps: [&mut (dyn FnMut() + Send); 3]) {
    let (done, counts) = (AtomicBool::new(false), [const { AtomicUsize::new(0) }; 3]);
    std::thread::scope(|scope| {
        let mut loops = Vec::new();
        for (step, count) in steps.into_iter().zip(&counts) {
            loops.push(scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    step();
                    count.fetch_add(1, Ordering::Relaxed);
                }
            }));
        }
        for _ in 0..kills {
            Process::bindfs("docs").kill();
            for (thread, count) in loops.iter().zip(&counts) {
                let goal = count.load(Ordering::Relaxed) + 3;
                eventually("it goes on", || {
                    count.load(Ordering::Relaxed) >= goal || thread.is_finished()
                });
            }
        }
        done.store(true, Ordering::Relaxed);
    });
}

/// Past the kernel's cache, which would answer with no utility at all.
fn stat_once(app: Process) {
    let (path, flags) = (app.path("/data/greeting"), AtFlags::STATX_FORCE_SYNC);
    assert_eq!(statx(CWD, path, flags, StatxFlags::SIZE).unwrap().stx_size, 6);
}

/// The file may die between the open and the read.
fn read_once(app: Process) {
    let mut text = String::new();
    match File::open(app.path("/data-sub/inner")).unwrap().read_to_string(&mut text) {
        Ok(_) => assert_eq!(text, "inner\n"),
        Err(error) => assert!(is_stale(&error), "{error}"),
    }
}

fn write_once(app: Process, name: String) -> Option<String> {
    let mut file = File::create(app.path(&format!("/data/sub/{name}"))).unwrap();
    file.write_all(name.as_bytes()).and_then(|()| file.sync_all()).ok().map(|()| name)
}

#[test]
fn a_file_that_was_open_gets_errors_and_no_false_success() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let pod = start_demanding(json!({}));
        let mut file = File::create(pod.app.path("/data/open")).unwrap();
        Process::bindfs("docs").kill();
        assert!(is_stale(&file.write_all(b"lost").unwrap_err()));
        assert!(is_stale(&file.sync_all().unwrap_err()));
        drop(file);
        pod.assert_whole();
        serve.finish();
    });
}

#[test]
fn a_sub_path_that_has_become_a_symlink_is_not_followed() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let pod = start_demanding(json!({}));
        let count = own_mounts().len();
        sh(&format!("cd {SHARES}/docs; mv sub real; ln -s /etc sub"));
        Process::bindfs("docs").kill();
        await_event("it is a symlink now");
        assert!(is_stale(&fs::read_dir(pod.app.path("/data-sub")).unwrap_err()));
        assert!(!pod.app.path("/data/again/passwd").exists());
        assert_eq!(pod.app.read("/data/greeting"), "hello\n");

        sh(&format!("cd {SHARES}/docs; rm sub; mv real sub"));
        Process::bindfs("docs").kill();
        fs::read_dir(pod.app.path("/data")).unwrap();
        assert_eq!(pod.app.read("/data-sub/inner"), "inner\n");
        eventually("no mount is left over", || own_mounts().len() == count);
        serve.finish();
    });
}

#[test]
fn calls_wait_up_to_the_limit_but_a_slow_utility_is_not_dead() {
    with_bindfs(|_| {
        let serve = Serve::start(&[("MOUNTLET_HEAL_WAIT", "1s")]);
        let pod = start_demanding(switchable());
        let (layout, utility) = (pod.layout(), Process::bindfs("docs"));
        utility.signal(Signal::STOP);
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| pod.app.read("/data/greeting"));
            // Nothing marks the end of the limit, as it must not apply here.
            std::thread::sleep(Duration::from_millis(1500));
            utility.signal(Signal::CONT);
            assert_eq!(waiting.join().unwrap(), "hello\n");
        });
        assert_eq!(Process::bindfs("docs"), utility);

        fs::write(SWITCH, "").unwrap();
        utility.kill();
        for path in ["/data/greeting", "/data/scratch/note", "/data/sub/inner", "/data-file"] {
            eventually("calls fail", || {
                fs::read(pod.app.path(path)).is_err_and(|it| is_stale(&it))
            });
        }
        await_event("calls fail until there is one");
        assert_heals_after_outage(&pod, &layout);
        serve.finish();
    });
}

#[test]
fn an_application_that_restarts_during_an_outage_gets_the_healed_volume() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let pod = start_demanding(switchable());
        let (layout, count) = (pod.layout(), own_mounts().len());
        fs::write(SWITCH, "").unwrap();
        Process::bindfs("docs").kill();
        pod.app.kill();
        pod.peer.kill();
        // By then the starts are held up, and the node still answers.
        eventually("three starts of the utility have failed", || {
            let said = mountlet(&["describe", "pod", "app"]).success().stdout;
            said.lines().any(|line| line.contains("HealingFailed") && line.contains("x3"))
        });
        fs::remove_file(SWITCH).unwrap();
        let pod = Demanding::find("app");
        pod.assert_whole();
        assert_eq!(pod.layout(), layout);
        eventually("no mount is left over", || own_mounts().len() == count);
        serve.finish();
    });
}

#[test]
fn an_open_file_outlives_mountlet_and_a_crash_meanwhile_heals() {
    with_bindfs(|_| {
        let folder = share("open");
        let mut serve = Serve::start(&[]);
        apply(&[mounter("m", json!({})), pod("app", volume("m", "open"), WRITER)]);
        let (app, utility) = (Process::app("app"), Process::bindfs("open"));
        for signal in [Signal::TERM, Signal::KILL] {
            serve.stop(signal);
            assert_grows(&folder);
            serve = Serve::start(&[]);
            assert_grows(&folder);
        }
        assert!(app.is_running() && utility.is_running());
        serve.finish();

        let mut serve = Serve::start(&[]);
        let pod = start_demanding(json!({}));
        serve.stop(Signal::KILL);
        Process::bindfs("docs").kill();
        serve = std::thread::scope(|scope| {
            scope.spawn(|| pod.assert_whole());
            Serve::start(&[])
        });

        // With both gone, nobody holds calls back.
        serve.stop(Signal::KILL);
        let utility = Process::bindfs("docs");
        Process::supervisor().kill();
        utility.wait_for_end();
        let serve = Serve::start(&[]);
        await_event("VolumeHealed");
        pod.assert_whole();
        serve.finish();
    });
}

#[test]
fn a_pending_mount_is_undone_by_a_deletion_and_by_prune() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        apply(&[mounter("m", scripted("sleep 9999")), pod("app", volume("m", "docs"), IDLE)]);
        Process::supervisor();
        assert_eq!(Process::all(|words| words.last() == Some(&"app-app")), []);
        serve.finish();

        let serve = Serve::start(&[]);
        apply(&[pod("app", volume("m", "docs"), IDLE)]);
        Process::wait_for("the utility", |words| {
            words == ["sleep", "9999"] || words.starts_with(&["sh", "-c", "sleep 9999"])
        });
        serve.stop(Signal::KILL);
        assert_eq!(mountlet(&["prune", "--serve"]).success().stderr, "");
        assert_nothing_is_left();
    });
}
