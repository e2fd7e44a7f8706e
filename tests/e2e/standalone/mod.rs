//! `mountlet mount`. Each test mounts the folder `store` on `mnt`, in its working folder.

mod containers;
mod ending;
mod fstab;
mod image;
mod program;
mod unprivileged;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use crate::mounter_fixtures::Process;
use crate::pods::{Host, Running};
use crate::sandbox::{Output, Sandbox, command, eventually, sandbox, sh};

const BINDFS: &str = "-- bindfs -f store {}";

/// Runs `body` in a sandbox, and asserts that it leaves nothing behind.
fn with_store(body: impl FnOnce(&Sandbox)) {
    sandbox(|sandbox| leaving_nothing(|| body(sandbox)));
}

fn leaving_nothing(body: impl FnOnce()) {
    sh("mkdir -p store mnt; echo hello >store/greeting; chmod a+rx .; chmod -R a+rwX store");
    let host = Host::now();
    body();
    host.assert_unchanged();
    assert_eq!(sh("ls -A mnt; ls /run/mountlet root/nodes 2>/dev/null | grep -v : || true"), "");
}

/// Returns `mountlet mount mnt` with these arguments, which are split as by a shell.
fn mount_command(arguments: &str) -> Command {
    let mut command = command();
    command.args(["mount", "mnt"]).args(shlex::split(arguments).unwrap());
    command
}

#[track_caller]
fn start(command: &mut Command) -> Running {
    let mut running = Running::spawn(command);
    assert_eq!(running.line(), "ready");
    running
}

#[track_caller]
fn mount(arguments: &str) -> Running {
    start(&mut mount_command(arguments))
}

fn try_mount(arguments: &str) -> Output {
    Output::of(&mut mount_command(arguments))
}

#[track_caller]
fn await_words(command: &Running, words: &str, times: usize) {
    eventually(&format!("it has said {words:?}"), || {
        command.stderr().matches(words).count() >= times
    });
}

/// Returns the only process of this program.
#[track_caller]
fn utility(program: &str) -> Process {
    let mut found = Vec::new();
    eventually("one utility runs", || {
        found = Process::all(|words| words.first() == Some(&program));
        found.len() == 1
    });
    found[0]
}

/// Sends SIGHUP, and waits for the new utility.
#[track_caller]
fn restart(command: &Running) {
    let before = command.stderr().matches("updated within").count();
    await_words(command.signal(Signal::HUP), "updated within", before + 1);
}

/// Counts the mounts on `mnt`.
fn mounts_on_folder() -> usize {
    let point = format!(" {} ", std::path::absolute("mnt").unwrap().display());
    fs::read_to_string("/proc/self/mountinfo").unwrap().matches(&point).count()
}

/// A file that is appended to through one descriptor.
struct Log {
    file: File,
    written: String,
}

impl Log {
    fn open() -> Self {
        let written = fs::read_to_string("store/log").unwrap_or_default();
        Self { file: File::options().append(true).create(true).open("mnt/log").unwrap(), written }
    }

    #[track_caller]
    fn append(&mut self, line: &str) {
        writeln!(self.file, "{line}").unwrap();
        self.written += &format!("{line}\n");
    }

    #[track_caller]
    fn assert_stored_in(self, store: impl AsRef<Path>) {
        crate::loads::close(self.file).unwrap();
        assert_eq!(fs::read_to_string(store.as_ref().join("log")).unwrap(), self.written);
    }
}
