//! Runs a volume's supervisor as a process, which outlives this one.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::time::timeout;

use super::enter::{self, Entry};
use super::{Program, rclone, with_mount_point};
use crate::linux::process::Process;
use crate::linux::{self, lock, path, systemd};
use crate::log::OrLog;
use crate::mounter::{Hooks, Launcher, Progress, SUPERVISOR, blocking};
use crate::protocol::{DEVICE, Hook, MOUNT_POINT};
use crate::standalone::place::Place;
use crate::state;

/// The supervisor has the lock on this file, which holds the number of its mount namespace.
const LOCK: &str = "supervisor";
/// What its namespace has at `/dev/fuse`.
pub const PLACEHOLDER: &str = "device";
/// A FIFO with the utility's output. While no command reads it, what does not fit is dropped.
pub const OUTPUT: &str = "output";
const OUTPUT_BYTES: usize = 1 << 20;
const LONGEST_LINE: u64 = 16 << 10;
/// The time that a supervisor gets to stop, as a mounter pod does.
const GRACE: Duration = Duration::from_secs(10);
/// How long killed processes may take to end. After that they do nothing more, if they ever end.
const KILL_TIME: Duration = Duration::from_secs(2);
const KILL_PAUSE: Duration = Duration::from_millis(2);

pub struct ProcessLauncher {
    place: Place,
    /// Is `None` for a volume that is only to be removed.
    program: Option<Program>,
    has_drain: bool,
    heal_wait: Duration,
    /// Held during a start, which goes on if its caller is dropped.
    starting: Arc<tokio::sync::Mutex<()>>,
}

impl ProcessLauncher {
    pub fn new(
        place: Place,
        program: Option<Program>,
        has_drain: bool,
        heal_wait: Duration,
    ) -> Result<Self> {
        let output = place.path().join(OUTPUT);
        match rustix::fs::mknodat(CWD, &output, FileType::Fifo, Mode::from_raw_mode(0o600), 0) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno).context(format!("cannot make {}", output.display())),
        }
        Ok(Self { place, program, has_drain, heal_wait, starting: Arc::default() })
    }

    /// Gives `show` each line that the utility prints, from the first that nobody has read.
    pub async fn follow_output(&self, show: impl Fn(&[u8])) -> Result<()> {
        let output = self.place.path().join(OUTPUT);
        let output = pipe::OpenOptions::new().read_write(true).open_receiver(output)?;
        rustix::pipe::fcntl_setpipe_size(&output, OUTPUT_BYTES).or_debug("enlarge a pipe");
        let (mut output, mut line) = (BufReader::new(output), Vec::new());
        while (&mut output).take(LONGEST_LINE).read_until(b'\n', &mut line).await? > 0 {
            show(&line);
            line.clear();
        }
        Ok(())
    }

    /// Tells whether the supervisor still has the shim for each `fusermount`. An upgrade of the
    /// host's package takes it away.
    pub fn has_shim(&self) -> bool {
        let (Some(program), Some(supervisor)) = (&self.program, self.supervisor()) else {
            return true;
        };
        !program.fusermounts().iter().any(|file| sees(supervisor, file, file))
    }

    pub fn kill(&self) {
        if let Some(supervisor) = self.open_supervisor() {
            pidfd_send_signal(supervisor, Signal::KILL).or_debug("kill the supervisor");
        }
    }

    fn supervisor(&self) -> Option<Process> {
        lock::holder(File::open(self.place.path().join(LOCK)).ok()?).ok()?
    }

    /// Returns a pidfd of the supervisor.
    fn open_supervisor(&self) -> Option<OwnedFd> {
        let supervisor = self.supervisor()?;
        open_process(supervisor).filter(|_| self.supervisor() == Some(supervisor))
    }

    fn command(&self) -> Result<tokio::process::Command> {
        let program = self.program.as_ref().context("the mount is being removed")?;
        // In the supervisor's namespace, `pod/` covers the top.
        let view = self.place.top();
        let placeholder = self.place.path().join(PLACEHOLDER);
        fs::write(&placeholder, view.as_os_str().as_encoded_bytes())?;
        fs::set_permissions(&placeholder, PermissionsExt::from_mode(0o666))?;
        let entry = Entry {
            place: self.place.path().into(),
            fusermounts: program.fusermounts().into_iter().map(PathBuf::into_os_string).collect(),
            account: program.account.clone(),
        };
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command.arg0(enter::PROGRAM).arg(serde_json::to_string(&entry)?);
        command.arg(view.join(SUPERVISOR)).arg("supervise");
        command.arg(self.heal_wait.as_secs().to_string()).arg("FUSE");
        if program.needs_drain {
            let drain = rclone::drain(&program.words, view.join(SUPERVISOR).as_os_str());
            command.arg(Hook::PreUnmount.name()).arg((1 + drain.len()).to_string());
            command.arg(rclone::DRAIN_TIME.as_secs().to_string()).args(drain);
        }
        command.args(["--", "--"]);
        command.args(with_mount_point(&program.words, view.join(MOUNT_POINT).as_os_str()));
        command.env_remove(systemd::NOTIFY_SOCKET);
        command.envs(program.account.iter().flat_map(|account| account.variables()));
        command.stdout(Stdio::null()).stderr(Stdio::piped());
        Ok(command)
    }
}

impl Launcher for ProcessLauncher {
    fn describe(&self) -> String {
        "mountlet's supervisor".to_owned()
    }

    fn record(&self) -> BoxFuture<'_, Result<()>> {
        ready(state::create_private_dir(self.place.folder().path())).boxed()
    }

    fn record_publication<'a>(&'a self, _: &'a Path, _: bool) -> BoxFuture<'a, Result<()>> {
        ready(Ok(())).boxed()
    }

    fn tidy(&self) -> BoxFuture<'_, ()> {
        async move {
            let Some(program) = self.program.as_ref().filter(|it| it.needs_drain) else { return };
            let since = self.place.folder().pod_dir().join(SUPERVISOR);
            // The other half is for the start.
            let recovered = rclone::recover(program, &since, self.heal_wait / 2).await;
            recovered.or_warn("repair rclone's cache");
        }
        .boxed()
    }

    fn hooks(&self) -> Hooks {
        let pre_unmount = self.has_drain.then_some(rclone::DRAIN_TIME);
        Hooks { pre_unmount, has_lasting_cache: true, ..Hooks::default() }
    }

    fn is_on_trial(&self) -> bool {
        false
    }

    fn end_trial(&self, _: bool) -> BoxFuture<'_, Result<()>> {
        ready(Ok(())).boxed()
    }

    fn launch(&self) -> BoxFuture<'_, Result<()>> {
        async move {
            let starting = Arc::clone(&self.starting).lock_owned().await;
            let (place, mut command) = (self.place.clone(), self.command()?);
            let start = async move {
                let _starting = starting;
                let lock = place.path().join(LOCK);
                blocking(move || kill_all(&place)).await?;
                let mut options = File::options();
                command
                    .stdin(options.write(true).create(true).truncate(true).mode(0o600).open(lock)?);
                let mut child = command.spawn().context("cannot start the supervisor")?;
                // The pipe is closed when it has become the supervisor, or has said why it cannot.
                let mut failure = String::new();
                child.stderr.take().context("no pipe")?.read_to_string(&mut failure).await?;
                tokio::spawn(async move { child.wait().await });
                ensure!(failure.is_empty(), "{}", failure.trim());
                Ok(())
            };
            tokio::spawn(start).await?
        }
        .boxed()
    }

    fn progress<'a>(&'a self, known: Option<&'a Progress>) -> BoxFuture<'a, Progress> {
        async move {
            if known.is_some() {
                return std::future::pending().await;
            }
            ended(self.open_supervisor()).await;
            Progress::Lost("has ended".to_owned())
        }
        .boxed()
    }

    fn eviction(&self) -> BoxFuture<'static, Option<String>> {
        ready(None).boxed()
    }

    fn stop(&self) -> BoxFuture<'_, Result<()>> {
        async move {
            let _no_start = self.starting.lock().await;
            let Some(supervisor) = self.open_supervisor() else { return Ok(()) };
            pidfd_send_signal(&supervisor, Signal::TERM).or_debug("stop the supervisor");
            let watched = supervisor.try_clone()?;
            tokio::spawn(async move {
                if timeout(GRACE, ended(Some(watched))).await.is_err() {
                    pidfd_send_signal(supervisor, Signal::KILL).or_debug("kill the supervisor");
                }
            });
            Ok(())
        }
        .boxed()
    }

    fn stopped(&self) -> BoxFuture<'_, ()> {
        async move {
            ended(self.open_supervisor()).await;
            let place = self.place.clone();
            blocking(move || kill_all(&place)).await.or_warn("end the utility's processes");
        }
        .boxed()
    }
}

/// Returns the number of the latest supervisor's mount namespace. Another may have it by now.
pub fn namespace(place: &Place) -> Option<u64> {
    fs::read_to_string(place.path().join(LOCK)).ok()?.parse().ok()
}

/// Kills what is left in the latest supervisor's namespace. In a pod, its end would do that.
fn kill_all(place: &Place) -> Result<()> {
    let Some(namespace) = namespace(place) else { return Ok(()) };
    let placeholder = place.path().join(PLACEHOLDER);
    let is_inside = |process: Process| {
        process.namespace_link("mnt").is_ok_and(|it| it == namespace)
            && sees(process, DEVICE.as_ref(), &placeholder)
    };
    let deadline = Instant::now() + KILL_TIME;
    loop {
        let all = Process::in_folder("/proc".as_ref())?.into_iter().filter(|&it| is_inside(it));
        let left = Vec::from_iter(all.filter_map(|it| open_process(it).filter(|_| is_inside(it))));
        for process in &left {
            pidfd_send_signal(process, Signal::KILL).or_debug("kill a process of the utility");
        }
        if left.is_empty() || Instant::now() > deadline {
            return Ok(());
        }
        std::thread::sleep(KILL_PAUSE);
    }
}

/// Tells whether a process finds `file` at `path`.
fn sees(process: Process, path: &Path, file: &Path) -> bool {
    let identify = |path: &Path| path.metadata().ok().map(|status| (status.dev(), status.ino()));
    identify(&path::below(&process.file("root"), path)).is_some_and(|it| Some(it) == identify(file))
}

fn open_process(process: Process) -> Option<OwnedFd> {
    pidfd_open(Pid::from_raw(process.0)?, PidfdFlags::empty()).ok()
}

/// Waits until the process of a pidfd has ended.
async fn ended(process: Option<OwnedFd>) {
    let Some(process) = process else { return };
    let wait = async { linux::readable(process)?.readable().await.map(drop) };
    wait.await.or_warn("wait for the supervisor");
}
