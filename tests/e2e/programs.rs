//! A real program of each FUSE library, with its ordinary command line, in each way of healing.
//! `docs/programs.md` lists them.

use std::fs;
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::healing_fixtures::{Serve, apply, await_ready, events};
use crate::loads::{self, APP_IMAGE, Load, app_pod};
use crate::mounter::{once, run, with_bindfs};
use crate::mounter_fixtures::*;
use crate::sandbox::{Sandbox, eventually, peers, sh};
use crate::serve::ctl;

const IMAGE: &str = "localhost/program:test";
const KILLS: u64 = 10;

struct Program<'a> {
    /// What goes to `make-image`.
    files: &'a [&'a str],
    /// Its first word names the process that serves.
    command: &'a str,
    /// A script that makes the store, in the share, where the loads' files are.
    prepare: &'a str,
    /// The loads' files have to be written through the mount.
    has_own_format: bool,
    stored_by: &'a str,
    loads: &'a [Load],
}

const PLAIN: Program = Program {
    files: &[],
    command: "",
    prepare: "true",
    has_own_format: false,
    stored_by: "Write",
    loads: &loads::ALL,
};
const SQUASHED: Program =
    Program { prepare: "mksquashfs . ../image; mv ../image .", loads: loads::READERS, ..PLAIN };

impl Program<'_> {
    fn mounter(&self, healing: Value) -> Value {
        let command = Vec::from_iter(self.command.split_whitespace());
        let own = json!({"image": IMAGE, "command": command, "hostNetwork": true});
        mounter("m", merged(own, healing))
    }

    /// Kills the process that serves.
    fn kill(&self) {
        let name = Path::new(self.command.split(' ').next().unwrap()).file_name();
        let is_it =
            |words: &[&str]| words.first().is_some_and(|it| Path::new(it).file_name() == name);
        let mut found = Vec::new();
        // One that forks has two for a moment.
        eventually("one process serves", || {
            found = Process::all(is_it);
            found.len() == 1
        });
        found[0].kill();
    }

    fn works(&self) {
        with_bindfs(|sandbox| self.works_in(sandbox));
    }

    fn works_in(&self, sandbox: &Sandbox) {
        sandbox.load_image(IMAGE, self.files);
        sandbox.load_image(APP_IMAGE, &["sqlite3"]);
        loads::prepare(DOCS.as_ref());
        sh(&format!("cd {DOCS}; {}; chown -R 65534 .", self.prepare));

        for healing in [json!({}), transparent(self.stored_by, json!({}))] {
            run(sandbox, &[self.mounter(healing), once(volume("m", "docs"), "ls /data")]).success();
        }

        let serve = Serve::start(&[]);
        apply(&[self.mounter(json!({})), app_pod(volume("m", "docs"))]);
        await_ready();
        let app = Process::app("app");
        if self.has_own_format {
            loads::prepare(&app.path("/data"));
        }
        for round in 0..3 {
            self.kill();
            // Not through `fs`, whose `statx` some builds of libfuse 3.18 never answer.
            let read = ctl(&format!("exec app -- cat /data/loads/many/a-rather-long-name-{round}"));
            assert_eq!(read, "x\n");
        }
        serve.finish();

        let serve = Serve::start(&[]);
        apply(&[
            self.mounter(transparent(self.stored_by, json!({}))),
            app_pod(volume("m", "docs")),
        ]);
        await_ready();
        let done = loads::run(Process::app("app"), self.loads, KILLS, |_| self.kill());
        // The next utility has only what is in the store.
        ctl("delete pod app");
        let said = ctl("get events");
        assert!(!said.contains("FileLost") && !said.contains("FlushCutShort"), "{said}");
        apply(&[app_pod(volume("m", "docs"))]);
        await_ready();
        sh(&format!("cp -r {}/loads .", Process::app("app").path("/data").display()));
        done.assert_stored_in(".".as_ref());
        assert!(!events().contains("HealingFailed"), "{}", events());
        serve.finish();
    }
}

#[test]
fn libfuse_2() {
    let command = "bindfs -p a+rwX /shares/docs $(MOUNT_POINT)";
    Program { files: &["bindfs"], command, ..PLAIN }.works();
}

#[test]
fn the_fork_of_libfuse_in_mergerfs() {
    let command = "mergerfs -o cache.files=partial /shares/docs $(MOUNT_POINT)";
    Program { files: &["mergerfs"], command, ..PLAIN }.works();
}

#[test]
fn an_old_libfuse_3() {
    let command = "squashfuse /shares/docs/image $(MOUNT_POINT)";
    Program { files: &["squashfuse"], command, ..SQUASHED }.works();
}

#[test]
fn a_descriptor_as_the_mount_point() {
    let command = "squashfuse /shares/docs/image /dev/fd/3";
    Program { files: &["squashfuse"], command, ..SQUASHED }.works();
}

#[test]
fn the_newest_libfuse_3() {
    let program = format!("{}/libfuse/bin/squashfuse_ll", peers());
    let command = &format!("{program} /shares/docs/image $(MOUNT_POINT)");
    Program { files: &["--keep", &program], command, ..SQUASHED }.works();
}

#[test]
fn go_fuse() {
    Program {
        files: &["gocryptfs"],
        command: "gocryptfs -passfile /shares/docs/key /shares/docs/cipher $(MOUNT_POINT)",
        prepare: "mkdir cipher; echo word >key; gocryptfs -q -init -scryptn 10 -passfile key cipher",
        has_own_format: true,
        ..PLAIN
    }
    .works();
}

#[test]
fn bazil() {
    let command = "rclone mount /shares/docs $(MOUNT_POINT) --daemon --umask=0";
    Program { files: &["rclone"], command, stored_by: "Close", loads: loads::STREAMERS, ..PLAIN }
        .works();
}

#[test]
fn jacobsa() {
    with_bindfs(|sandbox| {
        let mut store = Command::new(format!("{}/gcs/store/bin/gcp-storage-emulator", peers()));
        store.args("start -qM --host 127.0.0.1 --port 9023 --default-bucket docs".split(' '));
        let mut store = store.stdout(Stdio::null()).spawn().unwrap();
        eventually("the store listens", || TcpStream::connect("127.0.0.1:9023").is_ok());
        Program {
            // It needs the loader, which comes with any other program.
            files: &[&format!("{}/gcs/bin/gcsfuse", peers()), "env"],
            command: "gcsfuse --custom-endpoint=http://127.0.0.1:9023/storage/v1/ --anonymous-access \
                --enable-hns=false --implicit-dirs --file-mode=666 --dir-mode=777 docs $(MOUNT_POINT)",
            has_own_format: true,
            stored_by: "Close",
            loads: loads::READERS,
            ..PLAIN
        }
        .works_in(sandbox);
        store.kill().and_then(|()| store.wait()).unwrap();
    });
}

const FUSER: &str = "simple --data-dir /shares/docs/data --mount-point $(MOUNT_POINT)";

#[test]
fn fuser() {
    Program {
        files: &[&format!("{}/fuser/bin/simple", peers())],
        // With this flag it lets all users in.
        command: &format!("{FUSER} --auto-unmount"),
        has_own_format: true,
        loads: loads::STREAMERS,
        ..PLAIN
    }
    .works();
}

#[test]
fn a_program_that_keeps_other_users_out_is_refused_with_the_cure() {
    with_bindfs(|sandbox| {
        sandbox.load_image(IMAGE, &[&format!("{}/fuser/bin/simple", peers())]);
        for healing in each_healing() {
            let mounter = Program { command: FUSER, ..PLAIN }.mounter(healing);
            run(sandbox, &[mounter, once(volume("m", "docs"), "echo started")])
                .exits(125)
                .prints("")
                .says("give it --allow-other");
        }
    });
}

#[test]
fn a_privileged_program_mounts_with_its_own_fusermount_or_with_the_shim() {
    with_bindfs(|sandbox| {
        for files in [&["rclone"][..], &["rclone", "fusermount", "fusermount3"]] {
            sandbox.load_image(IMAGE, files);
            let command = "rclone mount /shares/docs $(MOUNT_POINT) --allow-other";
            let program = Program { command, ..PLAIN };
            let serve = Serve::start(&[]);
            apply(&[
                program.mounter(json!({"mode": "Privileged"})),
                pod("app", volume("m", "docs"), IDLE),
            ]);
            await_ready();
            let app = Process::app("app");
            assert_eq!(app.read("/data/greeting"), "hello\n");
            program.kill();
            assert_eq!(app.read("/data/sub/inner"), "inner\n");
            serve.finish();
        }
    });
}

/// Ubuntu has such a profile. Here it is only listed.
#[test]
fn where_apparmor_confines_fusermount3_the_shim_runs_from_another_path() {
    with_bindfs(|sandbox| {
        sandbox.load_image(IMAGE, &["squashfuse"]);
        sh(&format!("cd {DOCS}; {}", SQUASHED.prepare));
        sh("mount -t tmpfs security /sys/kernel/security; mkdir /sys/kernel/security/apparmor");
        fs::write("/sys/kernel/security/apparmor/profiles", "fusermount3 (enforce)\n").unwrap();
        let script = "! /usr/bin/fusermount3 -V && exec squashfuse -f $1/image $MOUNT_POINT";
        let mounter = mounter("m", merged(scripted(script), json!({"image": IMAGE})));
        let reader = once(volume("m", "docs"), "grep -q hello /data/greeting");
        run(sandbox, &[mounter, reader]).success();
    });
}
