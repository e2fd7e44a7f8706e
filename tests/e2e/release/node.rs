//! Upgrading one machine from the release.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::released;
use crate::mounter::assert_nothing_is_left;
use crate::mounter_fixtures::*;
use crate::pods::{claim, object, of_claim};
use crate::sandbox::{BUSYBOX, MOUNTLET, Output, Sandbox, eventually, sandbox, with_program};
use crate::serve::{apply, ctl, exec, field, ready, serve};

/// A Mounter that shows its Secret, and a pod that has it beside a claim.
fn objects() -> [Value; 4] {
    let script = "cp -f $SECRETS_DIR/key $1/login; exec bindfs -f -p a+rwX $1 $MOUNT_POINT";
    let mut volume = volume("m", "docs");
    volume["csi"]["nodePublishSecretRef"] = json!({"name": "login"});
    let mut app = pod("app", volume, IDLE);
    app["spec"]["volumes"].as_array_mut().unwrap().push(of_claim("kept", "kept"));
    let mounts = app["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap();
    mounts.push(json!({"name": "kept", "mountPath": "/kept"}));
    let secret = object("Secret", "login", json!({"stringData": {"key": "hunter2"}}));
    [secret, claim("kept", json!({})), mounter("m", scripted(script)), app]
}

fn load_images(sandbox: &Sandbox) {
    sandbox.load_image(BUSYBOX, &[]);
    sandbox.load_image(BINDFS, &["bindfs"]);
}

fn stored_objects() -> String {
    let specs = "{.items[*].metadata.uid}{.items[*].spec}{.items[*].data}";
    ctl(&format!("get pods,pvc,pv,secrets,mounters -o jsonpath={specs}")) + &ctl("image ls -o json")
}

#[test]
fn a_state_folder_of_the_release_opens_whole_after_a_reboot() {
    sandbox(|sandbox| {
        let folder = share("docs");
        let before = with_program(&released(), || {
            load_images(sandbox);
            // The release runs in namespaces of its own, whose end stands for a loss of power.
            let mut machine = Command::new("unshare");
            machine.args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
            machine.arg(released()).args(["serve", "--network", "none"]);
            let mut node = crate::pods::Running::spawn(&mut machine);
            assert_eq!(node.line(), "ready");
            apply(&objects());
            ready("app");
            fs::write(Process::app("app").path("/kept/note"), "precious\n").unwrap();
            let before = stored_objects();
            node.stop(Signal::KILL);
            before
        });
        eventually("its pods have gone", || Process::all(|it| it.contains(&"monitor")).is_empty());
        fs::remove_file(folder.join("login")).unwrap();

        let node = serve(&[]);
        ready("app");
        assert_eq!(
            exec("app", "cat /kept/note /data/greeting /data/login"),
            "precious\nhello\nhunter2"
        );
        assert_eq!(stored_objects(), before);
        ctl("delete pod/app pvc/kept");
        assert_nothing_is_left();
        assert!(!node.stop(Signal::TERM).success().stderr.contains("cannot read"));
    });
}

#[test]
fn live_volumes_of_the_release_are_adopted_healed_and_removed() {
    sandbox(|sandbox| {
        let folder = share("docs");
        for (mode, stop) in [("FUSE", Signal::TERM), ("Privileged", Signal::KILL)] {
            let node = with_program(&released(), || {
                load_images(sandbox);
                let node = serve(&[]);
                apply(&[
                    mounter("m", json!({"mode": mode})),
                    demanding_pod("app", volume("m", "docs")),
                ]);
                ready("app");
                node
            });
            let (pod, supervisor) = (Demanding::find("app"), Process::supervisor());
            // So that the release leaves a second generation behind.
            Process::bindfs("docs").kill();
            pod.assert_whole();
            let (layout, utility) = (pod.layout(), Process::bindfs("docs"));
            let mut file = File::create(pod.app.path("/data/log")).unwrap();
            let mut write = || file.write_all(b"x").and_then(|()| file.sync_all()).unwrap();

            node.stop(stop);
            write();
            let node = serve(&[]);
            ready("app");
            write();
            drop(file);
            assert_eq!(fs::read(folder.join("log")).unwrap(), b"xx");

            utility.kill();
            pod.assert_whole();
            assert_eq!((Process::supervisor(), pod.layout()), (supervisor, layout.clone()));
            let utility = Process::bindfs("docs");
            supervisor.kill();
            utility.wait_for_end();
            pod.assert_whole();
            assert_eq!(pod.layout(), layout);
            assert_eq!(field("pod/app", ".status.containerStatuses[*].restartCount"), "0 0");

            ctl("delete pod/app");
            assert_nothing_is_left();
            assert!(!node.stop(Signal::TERM).success().stderr.contains("was not running"));
        }
    });
}

#[test]
fn the_released_supervisor_flushes_for_this_build_and_an_upgrade_can_be_undone() {
    sandbox(|sandbox| {
        let folder = share("docs");
        load_images(sandbox);
        for (first, second) in [(released(), MOUNTLET.into()), (MOUNTLET.into(), released())] {
            let node = with_program(&first, || serve(&[]));
            apply(&[mounter("m", write_back()), pod("app", volume("m", "docs"), IDLE)]);
            ready("app");
            let words = first.to_str().unwrap();
            fs::write(Process::app("app").path("/data/words"), words).unwrap();
            node.stop(Signal::TERM);

            let node = with_program(&second, || serve(&[]));
            ctl("delete pod/app");
            assert_eq!(fs::read_to_string(folder.join("words")).unwrap(), words);
            assert_nothing_is_left();
            let Output { stderr, .. } = node.stop(Signal::TERM).success();
            assert!(!stderr.contains("warning"), "{stderr}");
        }
    });
}
