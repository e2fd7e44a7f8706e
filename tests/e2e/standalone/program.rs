//! A program of the host: how it is run, healed, taken over and shown.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rustix::process::Signal;
use serde_json::{Value, json};

use super::*;
use crate::sandbox::mountlet;

#[test]
fn it_has_the_callers_environment_and_reads_its_config_again() {
    with_store(|sandbox| {
        let config = |folder: &str| {
            let text =
                format!("[remote]\ntype = alias\nremote = {}/{folder}\n", sandbox.dir.display());
            sandbox.write(".config/rclone/rclone.conf", text);
        };
        config("store");
        sandbox.write("other/news", "news\n");
        let systemd = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name("systemd").unwrap());
        let mut command = mount_command("-- rclone mount remote: {}");
        command.env("HOME", &sandbox.dir).env_remove("XDG_CONFIG_HOME");
        let command = start(command.env("NOTIFY_SOCKET", "@systemd"));
        assert_eq!(sh("cat mnt/greeting"), "hello\n");
        assert!(!utility("rclone").proc("environ").contains("NOTIFY_SOCKET"));
        config("other");
        restart(&command);
        assert_eq!(sh("cat mnt/news"), "news\n");
        command.stop(Signal::INT).success().prints("");

        let (systemd, mut buffer) = (systemd.unwrap(), [0; 256]);
        systemd.set_nonblocking(true).unwrap();
        let mut heard = String::new();
        while let Ok(length) = systemd.recv(&mut buffer) {
            heard += &format!("{}\n", str::from_utf8(&buffer[..length]).unwrap());
        }
        for line in ["READY=1", "STATUS=serving, 0 healings", "STOPPING=1"] {
            assert!(heard.lines().any(|it| it == line), "{heard}");
        }
    });
}

/// Its note on the file says that the store has all of it, and the unmount would not wait.
#[test]
fn an_append_in_rclones_cache_outlasts_crashes_and_is_uploaded_at_the_end() {
    with_store(|sandbox| {
        for cache in ["", "--cache-dir elsewhere"] {
            sandbox.write("store/log", "stored before\n");
            let arguments = format!("-- rclone mount store {{}} --vfs-cache-mode writes {cache}");
            let command = start(mount_command(&arguments).env("XDG_CACHE_HOME", &sandbox.dir));
            let mut log = Log::open();
            for round in 0..5 {
                log.append("first");
                log.append("second");
                if round == 3 { restart(&command) } else { utility("rclone").kill() }
            }
            log.append("last");
            crate::loads::close(log.file).unwrap();
            command.stop(Signal::TERM).success();
            assert_eq!(sh("cat store/log"), log.written);
        }
    });
}

/// An rclone that had uploaded it by itself would take it for empty.
#[test]
fn a_new_file_in_rclones_cache_is_whole_after_a_restart() {
    with_store(|_| {
        let command = mount("-- rclone mount store {} --vfs-cache-mode full --cache-dir cache");
        let mut log = Log::open();
        log.append("before a crash");
        utility("rclone").kill();
        log.append("before a restart");
        restart(&command);
        sh("ls mnt");
        eventually("it is uploaded", || {
            fs::read_to_string("store/log").is_ok_and(|it| it == log.written)
        });
        log.append("after the upload");
        crate::loads::close(log.file).unwrap();
        command.stop(Signal::TERM).success();
        assert_eq!(sh("cat store/log"), log.written);
    });
}

#[test]
fn what_cannot_be_mounted_gets_its_cause() {
    with_store(|_| {
        for (arguments, words) in [
            ("-- no-such-program {}", "cannot find a program \"no-such-program\""),
            ("-- bindfs store", "no argument of bindfs is {}"),
            ("bindfs store {}", "name a program after --"),
            ("-- bindfs absent {}", "bindfs ended (exit status: 1): Failed to resolve"),
            ("-- true {}", "true ended (exit status: 0)"),
            ("--start-timeout 2 -- sh -c 'echo logging in; sleep 600' {}", "yet: logging in"),
            ("--user nobody-at-all -- bindfs store {}", "there is no user"),
            ("--healing remount --writes-stored-by write -- bindfs store {}", "has no effect"),
        ] {
            try_mount(arguments).exits(1).prints("").says(words);
        }
        for (folder, words) in [
            ("store", "is not empty, and a mount would hide \"greeting\""),
            ("absent", "does not exist"),
            ("store/greeting", "is not a folder"),
        ] {
            mountlet(&["mount", folder, "--", "bindfs", "store", "{}"]).exits(1).says(words);
        }
        sh("bindfs store mnt");
        try_mount(BINDFS).exits(1).says("has a mount of type fuse");
        sh("umount mnt");
    });
}

fn as_user(script: &str) -> Output {
    let user = ["--reuid=1000", "--regid=1000", "--clear-groups", "sh", "-c", script];
    Output::of(Command::new("setpriv").args(user))
}

#[test]
fn other_users_get_in_only_if_the_program_says_so() {
    with_store(|_| {
        let command = mount("--read-only -- bindfs -f --no-allow-other store {}");
        as_user("cat mnt/greeting").exits(1).says("Permission denied");
        assert_eq!(fs::write("mnt/new", "").unwrap_err().raw_os_error(), Some(libc::EROFS));
        command.stop(Signal::TERM).success();

        let command = mount("--user nobody -- rclone mount store {} --config=");
        assert!(utility("rclone").proc("status").contains("Uid:\t65534\t65534\t65534"));
        assert_eq!(
            sh("cat mnt/greeting; setpriv --reuid=65534 cat mnt/greeting"),
            "hello\nhello\n"
        );
        for stranger in ["cat mnt/greeting", "ls mnt", "touch mnt/new"] {
            as_user(stranger).says("Permission denied");
        }
        sh("setpriv --reuid=1000 sh -c 'read -r line' <mnt/greeting");
        command.stop(Signal::TERM).success();

        let remount = "--healing remount --user nobody -- rclone mount store {} --config=";
        try_mount(remount).exits(1).says("only a relay can keep a mount to its user and root");
        let command = mount(&format!("{remount} --allow-other"));
        as_user("cat mnt/greeting").success().prints("hello\n");
        command.stop(Signal::TERM).success();
    });
}

#[test]
fn the_next_command_takes_over_from_a_killed_one() {
    with_store(|_| {
        let first = mount(BINDFS);
        try_mount(BINDFS).exits(1).says(&format!("mounted already, by process {}", first.pid()));
        let mut log = Log::open();
        first.stop(Signal::KILL);
        log.append("with no command");
        try_mount("-- bindfs -f /etc {}").exits(1).says("differs in its arguments");
        try_mount(&format!("--read-only {BINDFS}")).exits(1).says("differs in its --read-only");

        utility("bindfs").kill();
        // Its relative path has to lead where it did.
        let mut elsewhere = command();
        elsewhere.args(["mount", "../mnt/"]).args(BINDFS.split(' ')).current_dir("store");
        let second = start(&mut elsewhere);
        log.append("after a crash with no command");
        restart(&second);
        log.append("with a new supervisor");
        assert_eq!(mounts_on_folder(), 1);
        log.assert_stored_in("store");
        second.stop(Signal::TERM).success();
    });
}

#[test]
fn the_bare_folder_stays_covered_whichever_parts_are_killed() {
    with_store(|_| {
        let mut command = mount(BINDFS);
        let mut log = Log::open();
        let first = utility("bindfs");
        first.signal(Signal::STOP);
        Process::supervisor().kill();
        log.append("after the supervisor");
        assert!(!first.is_running());
        log.assert_stored_in("store");

        for healing in ["transparent", "remount"] {
            command.stop(Signal::TERM).success();
            let arguments = format!("--healing {healing} {BINDFS}");
            mount(&arguments).stop(Signal::KILL);
            let is_part =
                |words: &[&str]| matches!(words.get(1), Some(&("relay" | "supervise" | "-f")));
            for part in Process::all(is_part) {
                // It may have ended with another.
                let _ = rustix::process::kill_process(
                    rustix::process::Pid::from_raw(part.0).unwrap(),
                    Signal::KILL,
                );
                part.wait_for_end();
            }
            fs::write("mnt/bare", "").unwrap_err();
            command = mount(&arguments);
            assert_eq!((sh("cat mnt/greeting"), mounts_on_folder()), ("hello\n".to_owned(), 1));
        }
        command.stop(Signal::TERM).success();
    });
}

#[test]
fn a_command_that_is_killed_at_any_moment_is_followed_by_one_mount() {
    with_store(|_| {
        let mut random = fastrand::Rng::with_seed(1);
        let mut pause =
            |most| std::thread::sleep(std::time::Duration::from_micros(random.u64(..most)));
        for _ in 0..20 {
            let starting = Running::spawn(&mut mount_command(BINDFS));
            pause(60_000);
            starting.stop(Signal::KILL);
            let stopping = mount(BINDFS);
            assert_eq!((sh("cat mnt/greeting"), mounts_on_folder()), ("hello\n".to_owned(), 1));
            stopping.signal(Signal::TERM);
            pause(40_000);
            stopping.stop(Signal::KILL);
        }
        mount(BINDFS).stop(Signal::TERM).success();
    });
}

/// The upgrade of a package renames a new file over the old, which takes the shim off it.
#[test]
fn it_heals_after_fusermount_has_been_upgraded() {
    with_store(|_| {
        sh(
            "mkdir upper work; mount -t overlay usr -o lowerdir=/usr/bin,upperdir=upper,workdir=work /usr/bin",
        );
        let command = mount(BINDFS);
        let mut log = Log::open();
        sh("cd /usr/bin; cp -p fusermount3 new; mv new fusermount3");
        utility("bindfs").kill();
        log.append("after the upgrade");
        log.assert_stored_in("store");
        command.stop(Signal::TERM).success();
        sh("umount --lazy /usr/bin");
    });
}

#[test]
fn mounts_and_doctor_show_its_state_and_its_healings() {
    with_store(|_| {
        let shown = || -> Value {
            let table = mountlet(&["mounts", "mnt", "-o", "json"]).success().stdout;
            serde_json::from_str::<Value>(&table).unwrap()[0]["mountlet"].take()
        };
        let command = mount(BINDFS);
        utility("bindfs").kill();
        await_words(&command, "healed after", 1);
        restart(&command);
        eventually("it serves", || shown()["state"] == "serving");
        let facts = ["utility", "pid", "healings"].map(|key| shown()[key].take());
        assert_eq!(facts, [json!("bindfs"), json!(command.pid()), json!(1)]);
        assert!(mountlet(&["mounts"]).stdout.contains("kept by mountlet: serving, 1 healing"));
        assert!(mountlet(&["doctor"]).stdout.contains("/mnt (bindfs): serving, 1 healing"));

        command.stop(Signal::KILL);
        assert_eq!(shown()["state"], "unattended");
        assert!(mountlet(&["doctor"]).exits(1).stdout.contains("run the same `mountlet mount"));
        mountlet(&["prune"]).success().prints("");
        assert_eq!(sh("cat mnt/greeting; umount mnt"), "hello\n");
        assert!(mountlet(&["prune"]).success().stdout.contains("finished the unmount"));
    });
}
