//! A Mounter's image as the utility.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::*;
use crate::mounter_fixtures::{BINDFS as IMAGE, DOCS, manifest, merged, mounter, scripted, share};
use crate::sandbox::{mountlet, project};

const MOUNTER: &str = "--mounter mounter.yaml share=docs";

fn with_image(body: impl FnOnce(&dyn Fn(Value))) {
    with_store(|sandbox| {
        sandbox.load_image(IMAGE, &["bindfs"]);
        share("docs");
        body(&|changes| drop(sandbox.write("mounter.yaml", manifest(&[mounter("m", changes)]))));
    });
}

#[test]
fn it_heals_and_is_updated_rolled_back_and_taken_over() {
    with_image(|define| {
        define(json!({}));
        let command = mount(MOUNTER);
        let mut log = Log::open();
        utility("bindfs").kill();
        log.append("after a crash");

        define(scripted("echo second definition; exec bindfs -f -p a+rwX $1 $MOUNT_POINT"));
        restart(&command);
        await_words(&command, "second definition", 1);
        log.append("after an update");
        define(scripted("echo broken; exit 1"));
        await_words(command.signal(Signal::HUP), "goes back to the last one", 1);
        log.append("after a roll-back");
        define(json!({"runAsUser": 7}));
        await_words(command.signal(Signal::HUP), "spec.runAsUser cannot change", 1);
        define(json!({"image": 7}));
        await_words(command.signal(Signal::HUP), "files are not valid", 1);

        define(json!({}));
        command.stop(Signal::KILL);
        mountlet(&["prune"]).success().prints("");
        try_mount("--mounter mounter.yaml share=other").exits(1).says("differs in its arguments");
        let command = mount(MOUNTER);
        utility("bindfs").kill();
        log.append("after a takeover");
        log.assert_stored_in(DOCS);
        command.stop(Signal::TERM).success();
    });
}

#[test]
fn secrets_come_from_files_and_are_shown_nowhere() {
    with_image(|define| {
        let script = "! grep -q junk /admins/KEY || exit; echo $KEY and $(cat /admins/KEY) at $URL; cat $SECRETS_DIR/* >$1/seen; \
            exec bindfs -f $1 $MOUNT_POINT";
        let url =
            json!({"name": "URL", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "url"}}});
        let mut changes = merged(scripted(script), json!({"secretEnv": ["KEY"], "env": [url]}));
        let usual = mounter("m", json!({}))["spec"].take();
        changes["volumes"] =
            json!([usual["volumes"][0], {"name": "a", "secret": {"secretName": "a"}}]);
        changes["volumeMounts"] =
            json!([usual["volumeMounts"][0], {"name": "a", "mountPath": "/admins"}]);
        define(changes);
        let settings =
            crate::pods::object("ConfigMap", "c", json!({"data": {"url": "the-server"}}));
        fs::write("settings.yaml", manifest(&[settings])).unwrap();
        fs::write("key", "first-secret").unwrap();

        let command = mount(&format!("{MOUNTER} -f settings.yaml --secret KEY=key"));
        assert_eq!(sh("cat mnt/seen"), "first-secret");
        fs::write("key", "second-secret").unwrap();
        restart(&command);
        assert_eq!(sh(&format!("cat {DOCS}/seen")), "second-secret");
        await_words(&command, "at the-server", 2);
        fs::write("key", "junk").unwrap();
        await_words(command.signal(Signal::HUP), "at the-server", 3);
        assert_eq!(sh("cat mnt/greeting"), "hello\n");
        assert_eq!(Process::all(|words| words.concat().contains("second-secret")), []);
        let said = command.stop(Signal::TERM).success().stderr;
        assert!(!said.contains("-secret"), "{said}");

        let refusal = try_mount(&format!("{MOUNTER} --secret KEY=pasted-value")).exits(1);
        assert!(!refusal.says("the file of the secret KEY").stderr.contains("pasted"));
    });
}

#[test]
fn what_cannot_be_mounted_gets_its_cause() {
    with_image(|define| {
        for (changes, arguments, words) in [
            (json!({}), "", "needs the parameter share; add share=VALUE"),
            (json!({}), "share=DOCS", "must match [a-z]+"),
            (json!({}), "share=docs colour=red", "no parameter \"colour\""),
            (json!({}), "docs", "write NAME=VALUE"),
            (json!({}), "share=docs --user root", "must not be 0"),
            (json!({}), "share=absent", "Failed to resolve"),
            (json!({"image": "localhost/absent:1"}), "share=docs", "mountlet image load"),
            (
                json!({"mode": "Privileged"}),
                "share=docs --healing transparent",
                "cannot have a relay",
            ),
        ] {
            define(changes);
            try_mount(&format!("--mounter mounter.yaml {arguments}")).exits(1).says(words);
        }
    });
}

#[test]
fn a_privileged_mounters_mount_of_the_kernel_is_kept() {
    with_image(|define| {
        define(merged(scripted("mount -t tmpfs own $MOUNT_POINT"), json!({"mode": "Privileged"})));
        mount(MOUNTER).stop(Signal::KILL);
        sh("echo kept >mnt/file");
        let command = mount(MOUNTER);
        assert_eq!(sh("cat mnt/file; umount mnt"), "kept\n");
        command.finish().success();
    });
}

#[test]
fn a_shipped_mounters_folder_is_enough() {
    sandbox(|sandbox| {
        sandbox.load_recipe("squashfs");
        sh("mount -t tmpfs -o mode=755 srv /srv; mkdir -p /srv/mountlet/squashfs");
        leaving_nothing(|| {
            sh("mksquashfs store /srv/mountlet/squashfs/docs.sqfs");
            let folder = project("mounters/squashfs");
            let command = mount(&format!("--mounter {} image=docs.sqfs", folder.display()));
            assert_eq!(sh("cat mnt/greeting"), "hello\n");
            assert_eq!(command.stop(Signal::TERM).success().stderr, "");
        });
    });
}
