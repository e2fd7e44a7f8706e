//! Healing under `mountlet serve`. The tests reach an application's mounts through `/proc/PID/root`.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::mounter::{assert_nothing_is_left, with_bindfs};
use crate::mounter_fixtures::*;
use crate::sandbox::{MOUNTLET, Sandbox, eventually, mountlet, mountlet_with_input, sh};
use crate::serve::ctl;

pub struct Serve(Child);

impl Serve {
    pub fn start(environment: &[(&str, &str)]) -> Self {
        let mut command = Command::new(MOUNTLET);
        command.arg("serve").envs(environment.iter().copied()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n");
        Self(child)
    }

    pub fn stop(mut self, signal: Signal) {
        Process(self.0.id().cast_signed()).signal(signal);
        self.0.wait().unwrap();
    }

    /// Deletes the pod `app`, after which nothing of its volume may remain.
    pub fn finish(self) {
        mountlet(&["delete", "pod", "app"]).success();
        assert_nothing_is_left();
        assert!(
            !mountlet(&["get", "pods", "-A", "-o", "json"]).success().stdout.contains("mounter")
        );
        self.stop(Signal::TERM);
    }
}

pub fn apply(objects: &[Value]) {
    mountlet_with_input(&["apply", "-f", "-"], &manifest(objects)).success();
}

pub fn events() -> String {
    mountlet(&["describe", "pod", "app"]).success().stdout
}

pub fn delete_mounter_pod() {
    mountlet(&["delete", "pods", "-n", "mountlet-system", "-l", "mountlet.dev/volume"]).success();
}

pub fn await_event(words: &str) {
    eventually(words, || events().contains(words));
}

pub fn start_demanding(changes: Value) -> Demanding {
    apply(&[mounter("m", changes), demanding_pod("app", volume("m", "docs"))]);
    await_ready();
    Demanding::find("app")
}

/// While a container starts, the node has some mounts more.
pub fn await_ready() {
    mountlet(&["wait", "pod/app", "--for=condition=Ready", "--timeout=90s"]).success();
}

pub const SWITCH: &str = "/run/cases/shares/docs/down";

/// Serves only while there is no [`SWITCH`].
pub fn switchable() -> Value {
    scripted("test ! -e $1/down && exec bindfs -f -p a+rwX $1 $MOUNT_POINT")
}

/// Lets a [`switchable`] utility start again. The pod has to come back whole, with its `layout`.
pub fn assert_heals_after_outage(pod: &Demanding, layout: &[String]) {
    fs::remove_file(SWITCH).unwrap();
    await_event("VolumeHealed");
    pod.assert_whole();
    assert_eq!(pod.layout(), layout);
}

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

/// Kills the utility while it works on an open, which a lease on the real file holds up.
fn open_in_flight(sandbox: &Sandbox, app: Process) -> io::Result<File> {
    let script = "import fcntl, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
file = open(sys.argv[1])
fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
print(flush=True)
signal.sigwait([signal.SIGIO])
print(flush=True)
signal.pause()";
    let mut python = Command::new("python3");
    python.arg(sandbox.write("lease.py", script)).arg(format!("{SHARES}/docs/leased"));
    sh(&format!("touch {SHARES}/docs/leased"));
    let mut holder = python.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(holder.stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();
    std::thread::scope(|scope| {
        let opening = scope.spawn(|| File::open(app.path("/data/leased")));
        lines.next().unwrap().unwrap();
        Process::bindfs("docs").kill();
        holder.kill().unwrap();
        holder.wait().unwrap();
        opening.join().unwrap()
    })
}

#[test]
fn a_call_in_flight_fails_only_before_linux_6_9() {
    with_bindfs(|sandbox| {
        for (kernel, error) in [("6.9", None), ("6.8", Some(io::ErrorKind::ConnectionAborted))] {
            let serve = Serve::start(&[("MOUNTLET_ASSUME_KERNEL", kernel)]);
            let pod = start_demanding(json!({}));
            let layout = pod.layout();
            assert_eq!(open_in_flight(sandbox, pod.app).err().map(|it| it.kind()), error);
            pod.assert_whole();
            assert_eq!(pod.layout(), layout);
            serve.finish();
        }
    });
}

#[test]
fn before_linux_6_5_no_mount_piles_up() {
    with_bindfs(|_| {
        let serve = Serve::start(&[("MOUNTLET_ASSUME_KERNEL", "6.4")]);
        let pod = start_demanding(json!({}));
        let (count, layout) = (own_mounts().len(), pod.layout());
        for healings in 1..=20 {
            if healings < 3 {
                // Once the kernel's names have expired, a lookup of a subPath fails in the dead mount.
                std::thread::sleep(std::time::Duration::from_millis(1100));
            }
            Process::bindfs("docs").kill();
            pod.assert_whole();
            assert_eq!(pod.layout(), layout);
            eventually("nothing piles up on the node", || own_mounts().len() == count);
        }
        serve.finish();
    });
}

#[test]
fn before_linux_6_5_the_volumes_of_a_container_heal_at_once() {
    with_bindfs(|_| {
        let names = ["one", "two", "three", "four"];
        let mut user = pod("app", volume("m", "docs"), "while sleep 600; do :; done");
        let volumes = names.map(|name| merged(volume("m", name), json!({"name": name})));
        let mounts = names.map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
        user["spec"]["volumes"] = json!(volumes);
        user["spec"]["containers"][0]["volumeMounts"] = json!(mounts);
        user["spec"]["terminationGracePeriodSeconds"] = 0.into();
        names.into_iter().for_each(|name| drop(share(name)));
        let serve = Serve::start(&[("MOUNTLET_ASSUME_KERNEL", "6.4")]);
        apply(&[mounter("m", json!({})), user]);
        let app = Process::app("app");
        let layout = app.layout();
        for _ in 0..30 {
            let utilities = names.map(Process::bindfs);
            utilities.iter().for_each(|it| it.signal(Signal::KILL));
            utilities.iter().for_each(|it| it.wait_for_end());
            for name in names {
                eventually(name, || fs::read_dir(app.path(&format!("/{name}"))).is_ok());
                assert_eq!(app.read(&format!("/{name}/greeting")), "hello\n");
            }
            eventually("each mount is as it was", || app.layout() == layout);
        }
        serve.finish();
    });
}

#[test]
fn before_linux_6_5_a_mount_on_another_is_covered_up_to_a_count() {
    with_bindfs(|_| {
        share("docs");
        let serve = Serve::start(&[("MOUNTLET_ASSUME_KERNEL", "6.4")]);
        let script = "mount --bind /data /data; while sleep 600; do :; done";
        let mut stacker = pod("app", volume("m", "docs"), script);
        stacker["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
        stacker["spec"]["securityContext"] = json!({});
        apply(&[mounter("m", json!({})), stacker]);
        let app = Process::app("app");
        let stacked = || app.layout().iter().filter(|it| it.starts_with("/data ")).count();
        let count = |words| events().matches(words).count();
        for depth in 2..=16 {
            eventually("the new mount is on top", || stacked() == depth);
            assert_eq!(app.read("/data/greeting"), "hello\n");
            Process::bindfs("docs").kill();
        }
        eventually("the new mount is on top", || stacked() == 17);
        assert_eq!(app.read("/data/greeting"), "hello\n");
        Process::bindfs("docs").kill();
        await_event("use healing: Transparent");
        let healings = count("VolumeHealed");
        Process::bindfs("docs").kill();
        eventually("it has failed again", || {
            events().lines().any(|it| it.contains("HealingFailed") && it.contains("(x2)"))
        });
        assert!(count("VolumeHealed") <= healings && stacked() == 17);

        let diagnosis = mountlet(&["doctor"]).exits(1).stdout;
        assert!(
            !diagnosis.contains("Bidirectional") && !diagnosis.contains("umount"),
            "{diagnosis}"
        );
        assert!(diagnosis.contains("healing: Transparent"), "{diagnosis}");
        app.kill();
        assert_eq!(Process::app("app").read("/data/greeting"), "hello\n");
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
