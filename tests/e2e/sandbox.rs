//! Runs a test in private namespaces, on scratch data, with a time limit.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub const MOUNTLET: &str = env!("CARGO_BIN_EXE_mountlet");
pub const BUSYBOX: &str = "localhost/busybox:test";
const SCRATCH_VARIABLE: &str = "MOUNTLET_TEST_SCRATCH";
const TIME_LIMIT_SECONDS: &str = "600";

/// A path in the repository.
pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Starts the current test again in its own mount, network, PID and UTS namespaces, and runs `body`
/// there. `/` is shared, `/run` is empty, and every process ends with the test.
pub fn sandbox(body: impl FnOnce(&Sandbox)) {
    let setup = "mount -t tmpfs run /run && mount --make-rshared / && ip link set lo up";
    // The shell stays as PID 1, to reap orphans.
    let script = format!("{setup} && \"$@\"; exit $?");
    let unshare = "unshare --mount --net --uts --pid --fork --kill-child --mount-proc sh -c";
    let wrapper: Vec<&str> = unshare.split(' ').chain([&script, "sh"]).collect();
    rerun_under(&wrapper, body);
}

/// Starts the current test again as the last arguments of `wrapper`, and runs `body` there.
pub fn rerun_under(wrapper: &[&str], body: impl FnOnce(&Sandbox)) {
    if let Some(scratch) = std::env::var_os(SCRATCH_VARIABLE) {
        return body(&Sandbox { dir: scratch.into() });
    }
    assert!(rustix::process::geteuid().is_root(), "this test mounts, so it needs root");
    let test = std::thread::current().name().unwrap().to_owned();
    // Its mounts are made in the test's namespace, so none lies below it when it is removed here.
    let scratch = tempfile::Builder::new().prefix("mountlet-test-").tempdir().unwrap();
    let output = Output::of(
        Command::new("timeout")
            .args(["--signal=KILL", TIME_LIMIT_SECONDS])
            .args(wrapper)
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", &test, "--nocapture"])
            .env(SCRATCH_VARIABLE, scratch.path())
            .env("MOUNTLET_ROOT", scratch.path().join("root"))
            .current_dir(scratch.path()),
    );
    assert!(output.code == 0 && output.stdout.contains("1 passed"), "{output}");
}

/// The inside of a sandbox. The working folder is `dir`, and the state folder is `dir/root`.
pub struct Sandbox {
    pub dir: PathBuf,
}

impl Sandbox {
    pub fn root(&self) -> PathBuf {
        self.dir.join("root")
    }

    /// Writes a file below the scratch folder, and returns its whole path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.dir.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path.to_str().unwrap().to_owned()
    }

    /// Loads an image of busybox. `more` goes to `make-image`: programs, `--cmd`, `--entrypoint`.
    pub fn load_image(&self, name: &str, more: &[&str]) {
        let archive = self.dir.join("image.tar");
        let mut make = Command::new(project("tests/reference/make-image"));
        Output::of(make.arg(name).arg(&archive).args(more)).success();
        mountlet(&["image", "load", archive.to_str().unwrap()]).success();
    }

    /// Loads what `build-recipes` made of the recipe in the folder `name`.
    pub fn load_recipe(&self, name: &str) {
        mountlet(&["image", "load", &format!("{}/recipes/{name}.tar", peers())]).success();
    }
}

/// Where `install-peers` and `build-recipes` put things.
pub fn peers() -> String {
    sh("printf %s \"${PEERS:-${XDG_CACHE_HOME:-$HOME/.cache}/mountlet-peers}\"")
}

static OTHER_PROGRAM: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Runs `body` with another binary in the place of this build's.
pub fn with_program<T>(program: &Path, body: impl FnOnce() -> T) -> T {
    assert!(
        std::env::var_os(SCRATCH_VARIABLE).is_some(),
        "only a sandbox has a process of its own"
    );
    *OTHER_PROGRAM.lock().unwrap() = Some(program.into());
    let result = body();
    *OTHER_PROGRAM.lock().unwrap() = None;
    result
}

/// Returns a command for the mountlet under test.
pub fn command() -> Command {
    Command::new(OTHER_PROGRAM.lock().unwrap().as_deref().unwrap_or(MOUNTLET.as_ref()))
}

pub fn mountlet(arguments: &[&str]) -> Output {
    Output::of(command().args(arguments))
}

pub fn mountlet_with_input(arguments: &[&str], input: &str) -> Output {
    let mut command = command();
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // A refusal may come before the input is read.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    child.wait_with_output().unwrap().into()
}

/// Runs a shell script that has to succeed, and returns its stdout.
#[track_caller]
pub fn sh(script: &str) -> String {
    Output::of(Command::new("sh").args(["-ec", script])).success().stdout
}

/// Waits until `condition` holds. The limit is there to end a hang, not to measure speed.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub struct Output {
    /// -1 after a signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")).into()
    }

    #[track_caller]
    pub fn success(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert!(self.code == code, "expected exit code {code}, got {self}");
        self
    }

    #[track_caller]
    pub fn prints(self, stdout: &str) -> Self {
        assert!(self.stdout == stdout, "expected on stdout:\n{stdout}\ngot {self}");
        self
    }

    /// Asserts that stderr holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} on stderr, got {self}");
        self
    }
}

impl From<std::process::Output> for Output {
    fn from(output: std::process::Output) -> Self {
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

impl std::fmt::Display for Output {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { code, stdout, stderr } = self;
        write!(formatter, "exit code {code}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}
