//! A mount by a user other than root.

use std::os::unix::process::CommandExt;

use rustix::process::Signal;

use super::*;
use crate::sandbox::MOUNTLET;

const USER: u32 = 1000;
/// With this, the test itself can use the mount.
const SHARED: &str = "-- bindfs -f -o allow_other store {}";

/// Runs `body` on a host that is set up as a desktop is, and lets users share their mounts.
fn with_user(body: impl FnOnce()) {
    sandbox(|_| {
        sh(&format!(
            "mkdir -p store mnt dev /run/user/{USER}; chown {USER} mnt /run/user/{USER}; cp {MOUNTLET} .
            mount -t tmpfs dev dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
            echo user_allow_other >fuse.conf; mount --bind fuse.conf /etc/fuse.conf"
        ));
        leaving_nothing(body);
        assert_eq!(sh(&format!("ls -A /run/user/{USER}")), "");
    });
}

fn as_user(arguments: &str) -> Command {
    let mut command = Command::new("./mountlet");
    command.args(["mount", "mnt"]).args(arguments.split(' ')).uid(USER).gid(USER);
    command
}

#[test]
fn it_heals_restarts_and_is_taken_over() {
    with_user(|| {
        let arguments = "-- mergerfs -f -o allow_other,cache.files=off store {}";
        let command = start(&mut as_user(arguments));
        let mut log = Log::open();
        utility("mergerfs").kill();
        log.append(&"a write that is larger than a socket's buffer ".repeat(100_000));
        restart(&command);
        log.append("after a restart");
        command.stop(Signal::KILL);
        let command = start(&mut as_user(arguments));
        utility("mergerfs").kill();
        log.append("after a takeover");
        log.assert_stored_in("store");

        Process::relay().kill();
        await_words(&command, "have to be opened again", 1);
        assert_eq!((sh("cat mnt/greeting"), mounts_on_folder()), ("hello\n".to_owned(), 1));
        command.stop(Signal::TERM).success();
    });
}

#[test]
fn it_ends_with_fusermount_or_while_it_is_busy() {
    with_user(|| {
        let command = start(&mut as_user(SHARED));
        Output::of(Command::new("fusermount3").args(["-u", "mnt"]).uid(USER).gid(USER)).success();
        assert_eq!(command.finish().success().stderr, "");

        let command = start(&mut as_user(SHARED));
        let mut log = Log::open();
        log.append("written");
        command.stop(Signal::TERM).success();
        log.file.write_all(b"too late").unwrap_err();
        assert_eq!(sh("cat store/log"), "written\n");
    });
}

#[test]
fn what_is_missing_is_named() {
    with_user(|| {
        let refusal = |arguments: &str| Output::of(&mut as_user(arguments)).exits(1);
        refusal("--mounter mounter.yaml").says("a Mounter's image needs root");
        refusal("--user 7 -- bindfs store {}").says("--user needs root");
        for (lack, cure, words) in [
            (
                "mount --bind /dev/null /usr/bin/fusermount3",
                "umount /usr/bin/fusermount3",
                "install the package fuse3",
            ),
            (
                "cp /usr/bin/fusermount3 plain; chmod 755 plain; mount --bind plain /usr/bin/fusermount3",
                "umount /usr/bin/fusermount3",
                "to be setuid root",
            ),
            ("chmod 600 dev/fuse", "chmod 666 dev/fuse", "a /dev/fuse that is open to all"),
            (": >fuse.conf", "echo user_allow_other >fuse.conf", "user_allow_other"),
            ("chown 0 mnt", "chown 1000 mnt", "no write access"),
        ] {
            sh(lack);
            refusal(SHARED).says(words);
            sh(cure);
        }
        // A process in a chroot may not make a user namespace.
        let script = format!(
            "mkdir jail; mount --rbind / jail; chroot --userspec={USER}:{USER} jail sh -c \"cd $PWD; ./mountlet mount mnt {SHARED}\""
        );
        Output::of(Command::new("unshare").args(["--mount", "sh", "-ec", &script]))
            .exits(1)
            .says("needs user namespaces");
    });
}
