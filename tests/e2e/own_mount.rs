//! A utility that looks at its own mount, and dies there.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::healing_fixtures::{Serve, apply, await_event, await_ready, delete_mounter_pod, events};
use crate::mounter::{once, run, with_bindfs};
use crate::mounter_fixtures::*;
use crate::sandbox::{eventually, sh};
use crate::serve::ctl;

/// Serves from the background, while a helper holds files of the mount and, like many a real one,
/// a lock that the next generation needs.
const HELD_BY_HELPER: &str = "exec 9>/tmp/lock; flock -n 9 || exit
    bindfs -p a+rwX $1 $MOUNT_POINT; cd $MOUNT_POINT; exec 3<greeting 4<sub/inner sleep 9999";

fn start(changes: Value, environment: &[(&str, &str)]) -> (Serve, Process) {
    let serve = Serve::start(environment);
    apply(&[mounter("m", changes), pod("app", volume("m", "docs"), IDLE)]);
    await_ready();
    (serve, Process::app("app"))
}

fn helper() -> Process {
    let holds_files = |it: &Process| fs::read_link(format!("/proc/{}/fd/4", it.0)).is_ok();
    let mut found = None;
    eventually("the helper holds its files", || {
        found = Process::all(|words| words == ["sleep", "9999"]).into_iter().find(holds_files);
        found.is_some()
    });
    found.unwrap()
}

#[test]
fn each_generation_sees_its_own_mount_and_nothing_of_the_last() {
    with_bindfs(|_| {
        for (round, healing) in each_healing().into_iter().enumerate() {
            let script = format!(
                "test -z \"$(ls -A $MOUNT_POINT)\" && bindfs -p a+rwX $1 $MOUNT_POINT &&
                cat $MOUNT_POINT/greeting >>$MOUNT_POINT/seen-{round}"
            );
            let (serve, _) = start(merged(scripted(&script), healing), &[]);
            for count in 1..=3 {
                let seen = || fs::read_to_string(format!("{DOCS}/seen-{round}"));
                eventually("it has read", || seen().is_ok_and(|it| it == "hello\n".repeat(count)));
                Process::bindfs("docs").kill();
            }
            await_event("VolumeHealed");
            ctl("wait pod --all -n mountlet-system --for=condition=Ready");
            serve.finish();
        }
    });
}

#[test]
fn processes_that_hold_files_of_a_dead_utilitys_mount_are_freed() {
    with_bindfs(|sandbox| {
        sandbox.load_image(BINDFS, &["bindfs", "flock"]);
        let old_kernel = [("MOUNTLET_ASSUME_KERNEL", "6.4"), ("MOUNTLET_FLUSH_WAIT", "1s")];
        for (healing, is_old) in
            each_healing().into_iter().map(|it| (it, false)).chain([(json!({}), true)])
        {
            let environment = &old_kernel[usize::from(!is_old)..];
            let (serve, app) = start(merged(scripted(HELD_BY_HELPER), healing), environment);
            let deaths: [&dyn Fn(); 3] = [
                &|| Process::bindfs("docs").kill(),
                &|| Process::supervisor().signal(Signal::KILL),
                &delete_mounter_pod,
            ];
            for (round, death) in deaths.into_iter().enumerate() {
                let (helper, utility) = (helper(), Process::bindfs("docs"));
                death();
                utility.wait_for_end();
                let write = || fs::write(app.path(&format!("/data/{round}")), "");
                match is_old {
                    true => eventually("the volume heals", || write().is_ok()),
                    false => write().unwrap(),
                }
                eventually("the helper has gone", || {
                    !fs::exists(format!("/proc/{}", helper.0)).unwrap()
                });
            }
            // Calls go on just before a healing is complete, so the next death may cut that short.
            let is_failure =
                |line: &str| line.contains("HealingFailed") && !line.ends_with("has ended");
            assert!(!events().lines().any(is_failure), "{}", events());
            serve.finish();
        }
    });
}

/// Its one thread waits for its own answer to the close, so the kernel never reports its end.
#[test]
fn a_server_that_dies_with_a_file_of_its_own_mount_open_is_noticed() {
    with_bindfs(|sandbox| {
        let source = sandbox.write(
            "hold.c",
            "#include <fcntl.h>\n#include <pthread.h>\n#include <unistd.h>\n\
            static void *hold(void *unused) { while (open(\"/mountlet/out/mnt/greeting\", O_RDONLY) < 0) usleep(9999); \
            creat(\"/tmp/held\", 0644); return 0; }\n\
            __attribute__((constructor)) static void start(void) { pthread_t it; pthread_create(&it, 0, hold, 0); }",
        );
        sh(&format!("cc -shared -fPIC -o {SHARES}/hold.so {source}"));
        let script =
            "rm -f /tmp/held; LD_PRELOAD=/shares/hold.so bindfs -f -p a+rwX $1 $MOUNT_POINT; exit";
        for healing in each_healing() {
            let (serve, app) = start(merged(scripted(script), healing), &[]);
            for round in 0..2 {
                let utility = Process::bindfs("docs");
                eventually("it holds its file", || utility.path("/tmp/held").exists());
                utility.kill();
                fs::write(app.path(&format!("/data/{round}")), "").unwrap();
            }
            let utility = Process::bindfs("docs");
            eventually("it holds its file", || utility.path("/tmp/held").exists());
            serve.finish();
            assert!(!utility.is_running());
        }
    });
}

#[test]
fn the_shim_makes_libfuse_do_without_sync_init() {
    with_bindfs(|sandbox| {
        let script = "_FUSE_COMMFD=1 fusermount3 --sync-init -o rw -- $MOUNT_POINT
            test $? = 1 && exec bindfs -f $1 $MOUNT_POINT";
        let reader = once(volume("m", "docs"), "grep -q hello /data/greeting");
        run(sandbox, &[mounter("m", scripted(script)), reader]).success();
    });
}
