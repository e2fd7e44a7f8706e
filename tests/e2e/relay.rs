//! `healing: Transparent` under `mountlet serve`.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::healing_fixtures::{
    Serve, apply, await_event, await_ready, delete_mounter_pod, events, start_demanding, switchable,
};
use crate::loads::{self, APP_IMAGE, app_pod, close};
use crate::mounter::with_bindfs;
use crate::mounter_fixtures::*;
use crate::sandbox::{Sandbox, eventually, sh};

/// Calls `body` with an application that has the share `docs` at `/data`, and then deletes that.
fn with_app(changes: Value, environment: &[(&str, &str)], body: impl FnOnce(Process)) {
    with_bindfs(|sandbox| in_sandbox(sandbox, changes, environment, body));
}

fn in_sandbox(
    sandbox: &Sandbox,
    changes: Value,
    environment: &[(&str, &str)],
    body: impl FnOnce(Process),
) {
    sandbox.load_image(APP_IMAGE, &["sqlite3"]);
    let serve = Serve::start(environment);
    apply(&[mounter("m", changes), app_pod(volume("m", "docs"))]);
    await_ready();
    body(Process::app("app"));
    serve.finish();
}

/// Kills the utility of a [`switchable`] Mounter, and lets the next one start after `meanwhile`.
fn outage(meanwhile: impl FnOnce()) {
    fs::write(format!("{DOCS}/down"), "").unwrap();
    Process::bindfs("docs").kill();
    meanwhile();
    fs::remove_file(format!("{DOCS}/down")).unwrap();
}

#[track_caller]
fn assert_errno<T: std::fmt::Debug>(result: std::io::Result<T>, errno: i32) {
    assert_eq!(result.unwrap_err().raw_os_error(), Some(errno));
}

#[test]
fn no_application_notices_100_kills_of_bindfs() {
    with_app(transparent("Write", json!({})), &[], |app| {
        loads::prepare(DOCS.as_ref());
        let mounts = app.proc("mountinfo");
        let done = loads::run(app, &loads::ALL, 100, |_| Process::bindfs("docs").kill());
        assert_eq!(app.proc("mountinfo"), mounts);
        await_no_hidden_file(DOCS);
        done.assert_stored_in(DOCS.as_ref());
        await_event("open files go on");
        assert!(!events().contains("FileLost"), "{}", events());
    });
}

/// The kernel tells of a file's last close in the background.
fn await_no_hidden_file(store: &str) {
    eventually("the unlinked file has gone", || {
        !sh(&format!("ls -a {store}/loads")).contains("unlinked")
    });
}

#[test]
fn open_files_outlast_every_kind_of_death_and_mountlet_itself() {
    with_bindfs(|sandbox| {
        sandbox.load_image(APP_IMAGE, &["sqlite3"]);
        loads::prepare(DOCS.as_ref());
        let mut serve = Some(Serve::start(&[]));
        // It has no `writesStoredBy`, and a script around the utility outlives it.
        let changes = scripted("bindfs -f -p a+rwX $1 $MOUNT_POINT; sleep 1");
        let changes = merged(changes, json!({"healing": "Transparent"}));
        apply(&[mounter("m", changes), app_pod(volume("m", "docs"))]);
        await_ready();
        let mut restart = |signal, meanwhile: &dyn Fn()| {
            serve.take().unwrap().stop(signal);
            meanwhile();
            serve = Some(Serve::start(&[]));
        };
        let done = loads::run(Process::app("app"), &loads::ALL, 16, |round| {
            let utility = Process::bindfs("docs");
            match round % 8 {
                0 => utility.kill(),
                1 => utility.signal(Signal::TERM),
                2 => Process::supervisor().kill(),
                3 => delete_mounter_pod(),
                4 => restart(Signal::KILL, &|| utility.kill()),
                5 => restart(Signal::TERM, &|| Process::supervisor().kill()),
                6 => return restart(Signal::KILL, &|| ()),
                _ => return restart(Signal::TERM, &|| ()),
            }
            utility.wait_for_end();
        });
        await_no_hidden_file(DOCS);
        done.assert_stored_in(DOCS.as_ref());
        serve.unwrap().finish();
    });
}

/// git makes its files so, and unionfs cuts a file by its path, which that mode forbids.
#[test]
fn writes_are_replayed_into_a_file_that_was_made_read_only() {
    with_bindfs(|sandbox| {
        sandbox.load_image("localhost/unionfs:test", &["unionfs"]);
        let script = scripted("exec unionfs -f $1=RW $MOUNT_POINT");
        let changes = merged(script, json!({"image": "localhost/unionfs:test"}));
        in_sandbox(sandbox, transparent("Fsync", changes), &[], |app| {
            let mut options = File::options();
            options.write(true).create_new(true).mode(0o444);
            let mut file = options.open(app.path("/data/object")).unwrap();
            file.write_all(b"before, ").unwrap();
            Process::wait_for("unionfs", |words| words.first() == Some(&"unionfs")).kill();
            file.write_all(b"after").unwrap();
            close(file).unwrap();
        });
        let stored = format!("{DOCS}/object");
        assert_eq!(fs::read_to_string(&stored).unwrap(), "before, after");
        assert_eq!(fs::metadata(&stored).unwrap().mode() & 0o777, 0o444);
    });
}

#[test]
fn nested_mounts_and_sub_paths_stay_even_past_the_wait_limit() {
    with_bindfs(|_| {
        let serve = Serve::start(&[("MOUNTLET_HEAL_WAIT", "1s")]);
        let script = "test ! -e $1/down && exec bindfs -f -o entry_timeout=0,attr_timeout=99 -p a+rwX $1 $MOUNT_POINT";
        let pod = start_demanding(transparent("Write", scripted(script)));
        pod.assert_whole();
        let (mounts, mut open) =
            (pod.app.proc("mountinfo"), File::open(pod.app.path("/data/greeting")).unwrap());
        outage(|| {
            assert_errno(fs::write(pod.app.path("/data/new"), ""), libc::ENOTCONN);
            for path in ["/data/scratch/note", "/data/single"] {
                // The kernel asks for the name again, and on an error would drop the mount on it.
                fs::metadata(pod.app.path(path)).ok();
            }
            await_event("calls fail until there is one");
        });
        await_event("open files go on");
        pod.assert_whole();
        assert_eq!(pod.app.proc("mountinfo"), mounts);
        assert_eq!(std::io::read_to_string(&mut open).unwrap(), "hello\n");
        drop(open);
        serve.finish();
    });
}

#[test]
fn a_utility_that_is_killed_for_memory_is_not_noticed() {
    // Without swap, the container cannot hold this file, and the kernel kills bindfs first.
    let script =
        "(until rm $1/eat 2>/dev/null; do sleep 0.05; done; head -c 99m /dev/zero | tail -c 99m) &
        echo 1000 >/proc/self/oom_score_adj; exec bindfs -f -p a+rwX $1 $MOUNT_POINT";
    let changes = merged(scripted(script), json!({"resources": {"limits": {"memory": "32Mi"}}}));
    with_app(transparent("Write", changes), &[], |app| {
        loads::prepare(DOCS.as_ref());
        let done = loads::run(app, loads::STREAMERS, 1, |_| {
            let utility = Process::bindfs("docs");
            fs::write(format!("{DOCS}/eat"), "").unwrap();
            utility.wait_for_end();
        });
        done.assert_stored_in(DOCS.as_ref());
        await_event("open files go on");
    });
}

#[test]
fn a_readers_close_that_meets_a_crash_waits_for_no_successor() {
    with_app(transparent("Write", switchable()), &[], |app| {
        fs::write(format!("{DOCS}/file"), "").unwrap();
        let file = File::open(app.path("/data/file")).unwrap();
        Process::bindfs("docs").signal(Signal::STOP);
        let closing = std::thread::spawn(|| close(file));
        eventually("the close waits", || {
            let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
            let mut places = threads.flat_map(|it| fs::read_to_string(it.path().join("wchan")));
            places.any(|it| it.contains("request") || it.contains("fuse"))
        });
        outage(|| closing.join().unwrap().unwrap());
    });
}

#[test]
fn a_file_that_was_replaced_in_the_store_is_stale() {
    with_app(transparent("Write", switchable()), &[], |app| {
        let names = ["renamed-over", "rewritten", "removed", "untouched"];
        let open = names.map(|name| {
            fs::write(format!("{DOCS}/{name}"), "first version").unwrap();
            File::open(app.path(&format!("/data/{name}"))).unwrap()
        });
        outage(|| {
            sh(&format!(
                "cd {DOCS}; printf 'other version' | tee rewritten >new
                touch -r renamed-over new; mv new renamed-over; rm removed"
            ));
        });
        let [lost @ .., untouched] = open.map(std::io::read_to_string);
        lost.into_iter().for_each(|read| assert_errno(read, libc::ESTALE));
        assert_eq!(untouched.unwrap(), "first version");
        assert_eq!(
            app.read("/data/renamed-over") + &app.read("/data/rewritten"),
            "other version".repeat(2)
        );
        await_event("/renamed-over has to be opened again");
    });
}

#[test]
fn locks_reach_the_store_again_and_one_that_is_lost_fails_its_file() {
    let script = "test ! -e $1/down &&
        exec bindfs -f --multithreaded --enable-lock-forwarding -p a+rwX $1 $MOUNT_POINT";
    with_app(transparent("Write", scripted(script)), &[], |app| {
        let open = |path: &Path| File::options().read(true).write(true).open(path).unwrap();
        let [kept, lost] =
            ["greeting", "sub/inner"].map(|it| open(&app.path(&format!("/data/{it}"))));
        let [kept_rival, lost_rival] =
            ["greeting", "sub/inner"].map(|it| open(&Path::new(DOCS).join(it)));
        [&kept, &lost].iter().for_each(|file| file.lock().unwrap());
        kept_rival.try_lock().unwrap_err();

        outage(|| lost_rival.lock().unwrap());
        kept.write_all_at(b"j", 0).unwrap();
        kept_rival.try_lock().unwrap_err();
        assert_errno(lost.write_all_at(b"j", 0), libc::EIO);
        await_event("/sub/inner has to be opened again: its lock could not be taken again");
        kept.unlock().unwrap();
        kept_rival.try_lock().unwrap();
    });
}

#[test]
fn writes_beyond_the_journal_fail_loudly_after_a_crash_but_not_after_a_planned_restart() {
    with_app(transparent("Close", json!({})), &[], |app| {
        let write_much = |name| {
            let mut file = File::create(app.path(name)).unwrap();
            file.write_all(&vec![7; 65 << 20]).unwrap();
            file
        };
        let mut file = write_much("/data/drained");
        delete_mounter_pod();
        file.write_all(b"more").unwrap();
        close(file).unwrap();
        assert_eq!(fs::metadata(format!("{DOCS}/drained")).unwrap().size(), (65 << 20) + 4);

        let mut file = write_much("/data/crashed");
        Process::bindfs("docs").kill();
        assert_errno(file.write_all(b"more"), libc::EIO);
        assert_errno(file.sync_all(), libc::EIO);
        assert_errno(close(file), libc::EIO);
        await_event("/crashed has lost writes");
    });
}

#[test]
fn a_process_that_waits_for_a_hung_or_absent_utility_can_be_killed() {
    with_app(transparent("Write", switchable()), &[], |app| {
        let kill_a_waiter = || {
            let mut cat = Command::new("cat").arg(app.path("/data/never-seen")).spawn().unwrap();
            let wchan = || Process(cat.id().cast_signed()).proc("wchan");
            eventually("cat waits", || wchan().contains("request") || wchan().contains("fuse"));
            cat.kill().unwrap();
            eventually("cat has ended", || cat.try_wait().unwrap().is_some());
        };
        let utility = Process::bindfs("docs");
        utility.signal(Signal::STOP);
        kill_a_waiter();
        utility.signal(Signal::CONT);
        outage(kill_a_waiter);
        assert_eq!(app.read("/data/greeting"), "hello\n");
    });
}

#[test]
fn a_request_that_kills_each_utility_fails_and_the_volume_goes_on() {
    // A write past this size is a SIGXFSZ.
    let script = "ulimit -c 0; ulimit -f 2048; exec bindfs -f -p a+rwX $1 $MOUNT_POINT";
    with_app(transparent("Write", scripted(script)), &[], |app| {
        loads::prepare(DOCS.as_ref());
        let file = File::create(app.path("/data/poison")).unwrap();
        let poison = |_| assert_errno(file.write_all_at(b"x", 1 << 30), libc::EIO);
        loads::run(app, loads::STREAMERS, 3, poison).assert_stored_in(DOCS.as_ref());
        file.write_all_at(b"x", 0).unwrap();
    });
}

#[test]
fn a_killed_relay_gives_a_remount_that_names_the_holders() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let holder = pod("app", volume("m", "docs"), &format!("exec 3</data/greeting; {IDLE}"));
        apply(&[mounter("m", transparent("Write", json!({}))), holder]);
        await_ready();
        let (app, relay) = (Process::app("app"), Process::relay());
        eventually("the file is open", || Path::new(&format!("/proc/{}/fd/3", app.0)).exists());
        assert!(
            relay.proc("status").contains("Uid:\t65533\t")
                && relay.proc("status").contains("CapEff:\t0000000000000000")
        );
        assert_eq!(relay.proc("mountinfo").lines().count(), 1);

        let mut dead = File::open(app.path("/data/sub/inner")).unwrap();
        relay.kill();
        assert_eq!(app.read("/data/greeting"), "hello\n");
        let error = dead.read(&mut [0]).unwrap_err().kind();
        assert!(matches!(error, ErrorKind::StaleNetworkFileHandle | ErrorKind::NotConnected));
        await_event("the relay has ended");
        await_event("restart what still holds dead files: container app");

        let open = File::open(app.path("/data/sub/inner")).unwrap();
        Process::bindfs("docs").kill();
        assert_eq!(std::io::read_to_string(open).unwrap(), "inner\n");
        drop(dead);
        serve.finish();
    });
}
