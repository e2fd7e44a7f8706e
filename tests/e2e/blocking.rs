//! Whatever else is stuck, volumes heal.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::json;

use crate::mounter::with_bindfs;
use crate::mounter_fixtures::*;
use crate::pods::{Running, object};
use crate::sandbox::{MOUNTLET, Output, eventually, sh};
use crate::serve::{apply, ctl, ready, serve};

fn start_app() -> Process {
    apply(&[mounter("m", json!({})), pod("app", volume("m", "docs"), IDLE)]);
    ready("app");
    Process::app("app")
}

fn assert_heals(app: Process) {
    Process::bindfs("docs").kill();
    assert_eq!(app.read("/data/greeting"), "hello\n");
}

#[test]
fn while_nobody_reads_stderr() {
    with_bindfs(|_| {
        let (_unread, stderr) = UnixStream::pair().unwrap();
        stderr.set_nonblocking(true).unwrap();
        while (&stderr).write(&[0; 4096]).is_ok() {}
        stderr.set_nonblocking(false).unwrap();
        let mut command = Command::new(MOUNTLET);
        command.args(["serve", "--network", "none"]).env("MOUNTLET_LOG", "debug");
        let stderr = std::os::fd::OwnedFd::from(stderr);
        let mut node = command.stdout(Stdio::piped()).stderr(stderr).spawn().unwrap();
        BufReader::new(node.stdout.take().unwrap()).lines().next().unwrap().unwrap();

        assert_heals(start_app());
        ctl("delete pod/app");
        Process(node.id().cast_signed()).signal(Signal::TERM);
        assert!(node.wait().unwrap().success());
    });
}

#[test]
fn while_the_store_waits_for_its_disk() {
    with_bindfs(|_| {
        sh("mkdir -p disk root/nodes/serve/objects; bindfs $PWD/disk root/nodes/serve/objects");
        let disk = Process::wait_for("the disk", |words| words.first() == Some(&"bindfs"));
        let node = serve(&[]);
        let app = start_app();
        disk.signal(Signal::STOP);
        std::thread::scope(|scope| {
            let applying = scope.spawn(|| apply(&[object("ConfigMap", "c", json!({}))]));
            let waiting_in = || fs::read_to_string(format!("/proc/{}/wchan", node.pid())).unwrap();
            eventually("the node's thread waits for the disk", || {
                ["fuse", "request_wait_answer"].iter().any(|name| waiting_in().contains(name))
            });
            assert_heals(app);
            assert!(!applying.is_finished());
            disk.signal(Signal::CONT);
        });
        ctl("delete pod/app");
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn the_debug_level_follows_each_volume() {
    with_bindfs(|_| {
        let command = |level| {
            let mut command = Command::new(MOUNTLET);
            command.args(["serve", "--network", "none"]).env("MOUNTLET_LOG", level);
            command
        };
        Output::of(&mut command("loud")).exits(1).says("set it to debug, info, warning or error");
        let mut node = Running::spawn(&mut command("debug"));
        node.line();
        assert_heals(start_app());
        ctl("delete pod/app");
        let log = node.stop(Signal::TERM).success().stderr;
        let state = regex::Regex::new(
            r"debug: entering a state \(generation=2 mounter=m state=Serving volume=\w{24}\)",
        );
        assert!(state.unwrap().is_match(&log), "{log}");
    });
}
