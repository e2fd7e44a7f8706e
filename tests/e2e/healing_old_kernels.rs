//! Healing without what Linux 6.5 and 6.9 brought, which `MOUNTLET_ASSUME_KERNEL` takes away.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::json;

use crate::healing_fixtures::*;
use crate::mounter::with_bindfs;
use crate::mounter_fixtures::*;
use crate::sandbox::{Sandbox, eventually, mountlet, sh};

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
        let mounts = names.map(|name| json!({"name": name, "mountPath": format!("/data-{name}")}));
        user["spec"]["volumes"] = json!(volumes);
        user["spec"]["containers"][0]["volumeMounts"] = json!(mounts);
        user["spec"]["terminationGracePeriodSeconds"] = 0.into();
        names.into_iter().for_each(|name| drop(share(name)));
        let serve = Serve::start(&[("MOUNTLET_ASSUME_KERNEL", "6.4")]);
        apply(&[mounter("m", json!({})), user]);
        let app = Process::app("app");
        let layout = app.layout();
        assert_eq!(layout.len(), names.len());
        for _ in 0..30 {
            let utilities = names.map(Process::bindfs);
            utilities.iter().for_each(|it| it.signal(Signal::KILL));
            utilities.iter().for_each(|it| it.wait_for_end());
            for name in names {
                eventually(name, || fs::read_dir(app.path(&format!("/data-{name}"))).is_ok());
                assert_eq!(app.read(&format!("/data-{name}/greeting")), "hello\n");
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
