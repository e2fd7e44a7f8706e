//! Each shipped Mounter's utility is killed while files are in use.

use std::fs::{self, File};
use std::io::{Read, Write};

use rustix::fs::{Advice, fadvise};
use serde_json::json;

use super::shipped::Shipped;
use super::stores::{DOCS, EXT4_IMAGE, upload_loads};
use crate::loads::{self, Done, Load};
use crate::mounter_fixtures::Process;
use crate::pods::with_busybox;
use crate::sandbox::{Sandbox, sh};
use crate::serve::ctl;

/// Kills the utility 20 times under these loads, and asserts that no file is reported lost.
fn crash_under(shipped: &Shipped, app: Process, loads: &[Load]) -> Done {
    let done = loads::run(app, loads, 20, |_| shipped.utility().kill());
    let events = ctl("describe pod app");
    assert!(!events.contains("FileLost"), "{events}");
    done
}

/// Kills the utility, and reads a file that the kernel has not cached, at the first try.
fn crash(shipped: &Shipped, app: Process) {
    shipped.utility().kill();
    assert_eq!(app.read(&format!("{}/unread", shipped.docs())), "hello\n");
}

/// Writes and syncs `/data/synced`, and leaves it open.
fn write_synced(app: Process) -> File {
    let mut file = File::create(app.path("/data/synced")).unwrap();
    file.write_all(b"synced\n").unwrap();
    file.sync_all().unwrap();
    file
}

test_each!(keeps_all_writes: sshfs, s3, gocryptfs);

fn keeps_all_writes(_: &Sandbox, shipped: &Shipped) {
    if shipped.name == "s3" {
        upload_loads();
    }
    let mut done = None;
    shipped.with_app(json!({}), |app| {
        let _open = write_synced(app);
        crash(shipped, app);
        assert_eq!(shipped.stored_file("synced"), "synced\n");
        done = Some(crash_under(shipped, app, &loads::ALL));
    });
    done.unwrap().assert_stored_in(&shipped.stored());
}

#[test]
fn rclone() {
    with_busybox(|sandbox| {
        let shipped = Shipped::start(sandbox, "rclone");
        upload_loads();
        let mut done = None;
        shipped.with_app(json!({}), |app| {
            done = Some(crash_under(&shipped, app, loads::STREAMERS));
        });
        done.unwrap().assert_stored_in(&shipped.stored());
    });
}

#[test]
fn sshfs_heals_a_broken_connection() {
    with_busybox(|sandbox| {
        let shipped = Shipped::start(sandbox, "sshfs");
        shipped.with_app(json!({}), |app| {
            let utility = shipped.utility();
            Process::wait_for("ssh", |words| words.first() == Some(&"ssh")).kill();
            utility.wait_for_end();
            assert_eq!(app.read("/data/unread"), "hello\n");
        });
    });
}

#[test]
fn squashfs() {
    with_busybox(|sandbox| {
        let shipped = Shipped::start(sandbox, "squashfs");
        shipped.with_app(json!({}), |app| {
            crash(&shipped, app);
            crash_under(&shipped, app, loads::READERS);
        });
    });
}

#[test]
fn restic() {
    with_busybox(|sandbox| {
        let shipped = Shipped::start(sandbox, "restic");
        // This login can only read, so it leaves no lock behind either.
        let shipped = shipped.with_secret("AWS_ACCESS_KEY_ID", Some("READER-KEY"));
        let path = format!("{}/loads/locked", shipped.docs());
        let expected = fs::read(format!("{DOCS}/loads/locked")).unwrap();
        shipped.with_app(json!({}), |app| {
            let mut file = File::open(app.path(&path)).unwrap();
            for (round, part) in expected.chunks(expected.len().div_ceil(20)).enumerate() {
                shipped.utility().kill();
                fadvise(&file, 0, None, Advice::DontNeed).unwrap();
                let mut found = vec![0; part.len()];
                file.read_exact(&mut found).unwrap();
                assert!(found == part, "round {round}");
            }
            crash(&shipped, app);
        });
    });
}

fn content_of(round: usize) -> String {
    format!("round {round}\n").repeat(1 + round * round * 50)
}

/// Writes a file across a crash, and returns whether all calls have succeeded.
fn is_told_stored(shipped: &Shipped, app: Process, round: usize) -> bool {
    let write = || {
        let mut file = File::create(app.path(&format!("/data/round-{round}")))?;
        file.write_all(content_of(round).as_bytes())?;
        if round.is_multiple_of(3) {
            file.sync_all()?;
        }
        shipped.utility().kill();
        file.write_all(content_of(round).as_bytes())?;
        loads::close(file)
    };
    write().is_ok()
}

#[test]
fn ext4() {
    with_busybox(|sandbox| {
        let shipped = Shipped::start(sandbox, "ext4");
        let check = || sh(&format!("e2fsck -fn {EXT4_IMAGE}"));
        shipped.with_app(json!({}), |app| {
            let reader = shipped.run_script(json!({"access": "ro"}), "true");
            reader.exits(125).says("in use by another volume");
            let _open = write_synced(app);
            fs::create_dir(app.path("/data/folder")).unwrap();
            fs::write(app.path("/data/folder/unsynced"), [1; 100_000]).unwrap();
            crash(&shipped, app);
            assert_eq!(shipped.stored_file("synced"), "synced\n");
            fs::write(app.path("/data/after"), "after\n").unwrap();
        });
        check();
        shipped
            .run_script(json!({"access": "ro"}), "cd /data; cat synced after; touch other")
            .prints("synced\nafter\n")
            .says("Read-only file system");

        let mut stored_rounds = Vec::new();
        shipped.with_app(json!({}), |app| {
            stored_rounds = (0..20).filter(|&round| is_told_stored(&shipped, app, round)).collect();
        });
        check();
        assert!(!stored_rounds.is_empty());
        let stored = shipped.stored();
        for round in stored_rounds {
            let found = fs::read_to_string(stored.join(format!("round-{round}"))).unwrap();
            assert!(found == content_of(round).repeat(2), "round {round}");
        }
    });
}
