//! How a mount ends: by a signal or `umount`, while it is busy, and when it cannot be flushed.

use rustix::process::Signal;

use super::*;

#[test]
fn a_signal_or_umount_ends_it_and_leaves_what_was_mounted_before() {
    with_store(|_| {
        sh("mount -t tmpfs before mnt");
        for healing in ["transparent", "remount"] {
            let arguments = format!("--healing {healing} {BINDFS}");
            assert_eq!(mount(&arguments).stop(Signal::TERM).success().stderr, "");
            let command = mount(&arguments);
            sh("echo last >mnt/last; umount mnt");
            assert_eq!(command.finish().success().stderr, "");
            assert_eq!(
                (sh("cat store/last; rm store/last"), mounts_on_folder()),
                ("last\n".to_owned(), 1)
            );
        }
        sh("umount mnt");
    });
}

#[test]
fn a_busy_mount_names_its_holders_and_serves_them_until_they_let_go() {
    with_store(|_| {
        let command = mount(BINDFS);
        let mut log = Log::open();
        await_words(command.signal(Signal::TERM), "/mnt/log", 1);
        log.append("meanwhile");
        log.assert_stored_in("store");
        command.finish().success().says(&format!("pid {})", std::process::id()));
    });
}

#[test]
fn holders_that_stay_lose_the_mount_and_none_of_their_writes() {
    with_store(|_| {
        // This one stores a file at its close. Without a relay, nobody tells it of that.
        for (healing, code) in [("transparent", 0), ("remount", 125)] {
            let command = mount(&format!("--healing {healing} -- rclone mount store {{}}"));
            let mut file = File::create(format!("mnt/{healing}")).unwrap();
            file.write_all(b"written\n").unwrap();
            await_words(command.signal(Signal::TERM), "is kept busy by", 1);
            if healing == "remount" {
                command.signal(Signal::INT);
            }
            command.finish().exits(code).says("unmounting all the same");
            file.write_all(b"too late\n").unwrap_err();
        }
        assert_eq!(sh("cat store/transparent"), "written\n");
    });
}

#[test]
fn a_flush_that_fails_exits_with_125() {
    with_store(|_| {
        let command = start(mount_command(BINDFS).env("MOUNTLET_FLUSH_WAIT", "1s"));
        utility("bindfs").signal(Signal::STOP);
        command.stop(Signal::TERM).exits(125).says("writes may be lost");

        let script = "bindfs -f store $0; echo the upload has failed; exit 3";
        let command = mount(&format!("--healing remount -- sh -c '{script}' {{}}"));
        command.stop(Signal::TERM).exits(125).says("(exit status: 3): the upload has failed");
    });
}

#[test]
fn a_signal_ends_a_start_that_hangs() {
    with_store(|_| {
        let command = Running::spawn(&mut mount_command("-- sh -c 'exec sleep 600' {}"));
        utility("sleep");
        command.stop(Signal::INT).success().prints("");
    });
}

#[test]
fn a_file_that_is_held_open_in_rclones_cache_is_stored() {
    with_store(|_| {
        sh("ln -s $(command -v rclone) by-another-name");
        let command =
            mount("-- ./by-another-name mount store {} --vfs-cache-mode writes --cache-dir cache");
        let mut log = Log::open();
        log.append("written");
        await_words(command.signal(Signal::TERM), "is kept busy by", 1);
        command.stop(Signal::TERM).success();
        assert_eq!(sh("cat store/log"), "written\n");
    });
}

#[test]
fn a_later_signal_gives_up_a_wait_for_uploads() {
    with_store(|_| {
        let command = mount(
            "-- rclone mount store {} --vfs-cache-mode writes --vfs-write-back 1h --cache-dir cache",
        );
        sh("echo cached >mnt/file");
        await_words(command.signal(Signal::TERM), "the wait for the uploads", 1);
        std::thread::sleep(std::time::Duration::from_secs(2));
        command.stop(Signal::INT).exits(125).says("writes may be lost");
        assert_eq!(sh("cat $(find cache/vfs -type f)"), "cached\n");
    });
}

#[test]
fn a_forced_unmount_that_fails_is_healed_by_a_new_mount() {
    with_store(|_| {
        let command = mount(BINDFS);
        let log = Log::open();
        sh("! umount --force mnt");
        await_words(&command, "have to be opened again", 1);
        assert_eq!(sh("cat mnt/greeting"), "hello\n");
        drop(log);
        assert_eq!(command.stop(Signal::TERM).success().stderr.matches("healed after").count(), 1);
    });
}

#[test]
fn a_mount_on_top_stays_and_a_renamed_parent_is_followed() {
    with_store(|_| {
        let covered = mount(BINDFS);
        sh("mount -t tmpfs other mnt; echo kept >mnt/file");
        covered.stop(Signal::TERM).success().says("another mount is on top");
        assert_eq!(sh("cat mnt/file; umount mnt; umount mnt"), "kept\n");

        sh("mkdir -p before/mnt");
        let moved = start(command().args(["mount", "before/mnt"]).args(BINDFS.split(' ')));
        sh("mv before after; mount -t tmpfs other mnt; umount mnt");
        restart(&moved);
        assert_eq!(sh("cat after/mnt/greeting"), "hello\n");
        moved.stop(Signal::TERM).success();
    });
}

#[test]
fn where_mounts_are_private_a_later_mount_is_no_holder() {
    sandbox(|_| {
        sh("mount --make-rprivate /; mkdir later");
        leaving_nothing(|| {
            let first = mount(BINDFS);
            let second = start(command().args(["mount", "later"]).args(BINDFS.split(' ')));
            assert_eq!(first.stop(Signal::TERM).success().stderr, "");
            second.stop(Signal::TERM).success();
        });
    });
}
