//! Healing when something else goes wrong too. It may be late, but it is never given up or untrue.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::healing_fixtures::{
    SWITCH, Serve, apply, assert_heals_after_outage, await_event, await_ready, start_demanding,
    switchable,
};
use crate::mounter::with_bindfs;
use crate::mounter_fixtures::*;
use crate::pods::{self, claim, container, of_claim, pod_with};
use crate::sandbox::{BUSYBOX, eventually, sandbox, sh};
use crate::serve::{FOREVER, ctl, serve};

#[test]
fn a_process_whose_main_thread_has_ended_is_healed() {
    with_bindfs(|sandbox| {
        let source = "#include <pthread.h>\n#include <unistd.h>\nvoid *stay(void *none) { for (;;) pause(); }
            int main() { pthread_t thread; pthread_create(&thread, 0, stay, 0); pthread_exit(0); }";
        sh(&format!(
            "cc -o leader {} -pthread -Wl,--no-as-needed -lgcc_s",
            sandbox.write("leader.c", source)
        ));
        sandbox.load_image(BUSYBOX, &[sandbox.dir.join("leader").to_str().unwrap()]);
        let serve = Serve::start(&[]);
        let mut app = pod("app", volume("m", "docs"), "exec leader");
        app["spec"]["terminationGracePeriodSeconds"] = 0.into();
        apply(&[mounter("m", json!({})), app]);
        eventually("its main thread has ended", || {
            sh("ps -C leader -o stat= || true").starts_with('Z')
        });
        let thread = Process(sh("ps -C leader -L -o tid= | tail -n 1").trim().parse().unwrap());
        Process::bindfs("docs").kill();
        assert_eq!(thread.read("/data/greeting"), "hello\n");
        serve.finish();
    });
}

#[test]
fn a_step_that_fails_is_tried_again_and_only_then_is_the_volume_healed() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        sh(&format!("cd {SHARES}/docs; mkdir -p way/part way/in; echo deep >way/part/file"));
        let mut app = pod("app", volume("m", "docs"), IDLE);
        app["spec"]["volumes"] = json!([volume("m", "docs"), {"name": "scratch"}]);
        app["spec"]["containers"][0]["volumeMounts"] = json!([
            {"name": "data", "mountPath": "/data"},
            {"name": "scratch", "mountPath": "/data/way/in"},
            {"name": "data", "mountPath": "/part", "subPath": "way/part"},
        ]);
        apply(&[mounter("m", json!({})), app]);
        await_ready();
        let app = Process::app("app");
        fs::write(app.path("/data/way/in/note"), "kept").unwrap();
        sh(&format!("chmod 700 {SHARES}/docs/way"));
        Process::bindfs("docs").kill();
        await_event("/part stays dead");
        await_event("cannot mount /data/way/in");
        assert!(!ctl("get events").contains("VolumeHealed"));
        let utility = Process::bindfs("docs");
        sh(&format!("chmod 777 {SHARES}/docs/way"));
        await_event("VolumeHealed");
        assert_eq!([app.read("/part/file"), app.read("/data/way/in/note")], ["deep\n", "kept"]);
        assert!(utility.is_running());
        serve.finish();
    });
}

#[test]
fn nested_volumes_come_back_after_calls_have_failed_and_serve_has_restarted() {
    with_bindfs(|_| {
        let short_wait = [("MOUNTLET_HEAL_WAIT", "1s")];
        for healing in each_healing() {
            for is_down_first in [false, true] {
                let mut serve = Some(Serve::start(&short_wait));
                let pod = start_demanding(merged(healing.clone(), switchable()));
                let layout = pod.layout();
                // What is known of the first mounts is of no use after this.
                Process::bindfs("docs").kill();
                await_event("VolumeHealed");
                fs::write(SWITCH, "").unwrap();
                serve.take_if(|_| is_down_first).into_iter().for_each(|it| it.stop(Signal::KILL));
                Process::bindfs("docs").kill();
                // Until then, the kernel remembers the mount points.
                std::thread::sleep(std::time::Duration::from_millis(1100));
                eventually("calls fail", || fs::read(pod.app.path("/data/greeting")).is_err());
                for path in ["/data/scratch/note", "/data/single", "/data/again/inner"] {
                    // Only a relay keeps these in reach.
                    let _ = fs::read(pod.app.path(path));
                }
                serve.into_iter().for_each(|serve| serve.stop(Signal::TERM));
                let serve = Serve::start(&short_wait);
                assert_heals_after_outage(&pod, &layout);
                serve.finish();
            }
        }
    });
}

#[test]
fn a_shortage_of_descriptors_only_delays_a_healing() {
    with_bindfs(|_| {
        for healing in each_healing() {
            let node = serve(&[]);
            let pod = start_demanding(healing);
            let layout = pod.layout();
            // Each allowance lets the healing get a little further.
            for spare in 0..24 {
                node.limit_descriptors(Some(spare));
                Process::bindfs("docs").kill();
                std::thread::scope(|scope| {
                    scope.spawn(|| pod.assert_whole());
                    std::thread::sleep(std::time::Duration::from_millis(200));
                    node.limit_descriptors(None);
                });
                assert_eq!(pod.layout(), layout, "{}", node.stderr());
            }
            ctl("delete pod app");
            crate::mounter::assert_nothing_is_left();
            node.stop(Signal::TERM).success();
        }
    });
}

#[test]
fn a_volume_that_cannot_be_examined_after_a_restart_is_not_taken_for_gone() {
    with_bindfs(|_| {
        for healing in each_healing() {
            let serve = Serve::start(&[]);
            let pod = start_demanding(healing);
            let utility = Process::bindfs("docs");
            let pod_dir = sh("findmnt -rno TARGET | grep -m1 'csi.mountlet.dev/.*/pod$'");
            let unreadable = format!("{}/secrets/folder", pod_dir.trim());
            serve.stop(Signal::KILL);
            fs::create_dir(&unreadable).unwrap();
            let serve = Serve::start(&[]);
            await_event("cannot read");
            pod.assert_whole();
            fs::remove_dir(unreadable).unwrap();
            assert!(utility.is_running());
            utility.kill();
            await_event("VolumeHealed");
            pod.assert_whole();
            serve.finish();
        }
    });
}

#[test]
fn a_full_disk_stops_neither_healing_nor_any_number_of_deletions() {
    sandbox(|sandbox| {
        sh(
            "truncate -s 96M disk.img; mkfs.ext4 -q -m 0 disk.img; mkdir root; mount -o loop disk.img root",
        );
        sandbox.load_image(BUSYBOX, &[]);
        sandbox.load_image(BINDFS, &["bindfs"]);
        let mut node = serve(&["--network", "cni"]);
        let [remount, relayed] = each_healing();
        let mounters = [
            ("remount", remount),
            ("relayed", relayed),
            ("privileged", json!({"mode": "Privileged"})),
        ];
        for (name, changes) in &mounters {
            share(name);
            apply(&[mounter(name, changes.clone()), pod(name, volume(name, name), IDLE)]);
        }
        let mut large = pods::pod("large", &[container("c", FOREVER, json!({}))], json!({}));
        large["metadata"]["annotations"] = json!({"text": "x".repeat(20_000)});
        apply(&[
            large,
            claim("c", json!({})),
            pod_with(FOREVER, json!([of_claim("v", "c")]), json!({})),
        ]);
        ctl("wait pod --all --for=condition=Ready --timeout=90s");
        let fill = || {
            sh("for try in 1 2; do cat /dev/zero >>root/filler || sync -f root; done 2>/dev/null
                while mktemp -d -p root >/dev/null 2>&1; do :; done");
        };
        for (name, _) in mounters.iter().cycle().take(6) {
            fill();
            Process::bindfs(name).kill();
            assert_eq!(Process::app(name).read("/data/greeting"), "hello\n");
        }
        fill();
        ctl("delete pod/large --wait=false");
        node.stop(Signal::KILL);
        node = serve(&["--network", "cni"]);
        ctl("wait pod/large --for=delete --timeout=90s");
        for object in ["pod/remount", "pod/relayed", "pod/privileged", "pod/test", "pvc/c"] {
            fill();
            ctl(&format!("delete {object} --timeout=90s"));
        }
        assert_eq!(ctl("get pods,pvc,pv -A -o name"), "");
        node.stop(Signal::TERM).success();
    });
}
