//! Running another command in a running container.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::Container;
use crate::linux::cgroup;
use crate::log::OrLog;

/// The most bytes of output that are kept. The kubelet keeps as much of a probe's output.
const OUTPUT_LIMIT: usize = 10 << 10;

pub struct Executed {
    pub code: i32,
    /// stdout and stderr together.
    pub output: String,
}

impl Container {
    /// The runtime's command that runs `command` as the container's own process is run.
    pub fn exec_command(&self, command: &[String], terminal: bool) -> Command {
        self.exec_with(if terminal { &["--tty", "--env", "TERM=xterm"] } else { &[] }, command)
    }

    fn exec_with(&self, options: &[&str], command: &[String]) -> Command {
        let mut runtime = self.runtime.command(&self.bundle);
        runtime.arg("exec").args(options).arg(&self.id).args(command);
        runtime
    }

    /// Runs `command` to its end. Dropping the future kills the command.
    pub async fn exec(&self, command: &[String]) -> Result<Executed> {
        let pid_file = self.bundle.join(format!("exec-{}", uuid::Uuid::new_v4().simple()));
        let runtime = self.exec_with(&["--pid-file", &pid_file.to_string_lossy()], command);
        let _guard = KillOnDrop { pid_file, cgroup: &self.id };
        Executed::of(runtime).await.context("cannot run the container runtime")
    }
}

impl Executed {
    /// Runs `command` to its end, and collects its output. Dropping the future kills the process.
    pub async fn of(command: Command) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        let mut child = tokio::process::Command::from(command)
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        let mut reader = tokio::net::unix::pipe::Receiver::from_owned_fd(reader.into())?;
        let mut output = Vec::new();
        // A daemon that the command leaves behind may hold the pipe, so its end is not awaited.
        let status = tokio::select! {
            biased;
            () = collect(&mut reader, &mut output) => child.wait().await?,
            status = child.wait() => status?,
        };
        let mut rest = [0; OUTPUT_LIMIT];
        output
            .extend(rustix::io::read(&reader, &mut rest).map_or(&[][..], |length| &rest[..length]));
        let output = String::from_utf8_lossy(&output).trim().to_owned();
        Ok(Self { code: status.code().unwrap_or(255), output })
    }
}

async fn collect(mut reader: impl AsyncRead + Unpin, output: &mut Vec<u8>) {
    let mut chunk = [0; 1024];
    while let Ok(length @ 1..) = reader.read(&mut chunk).await {
        if output.len() < OUTPUT_LIMIT {
            output.extend(&chunk[..length]);
        }
    }
}

struct KillOnDrop<'a> {
    pid_file: PathBuf,
    cgroup: &'a str,
}

impl Drop for KillOnDrop<'_> {
    fn drop(&mut self) {
        let pid = fs::read_to_string(&self.pid_file).ok().and_then(|pid| pid.trim().parse().ok());
        let is_own = |path: &String| path.split('/').any(|name| name == self.cgroup);
        let inside = |&pid: &i32| cgroup::of_process(pid).iter().any(is_own);
        if let Some(pid) = pid.filter(inside).and_then(Pid::from_raw) {
            // The runtime gives the command a session, and so a process group, of its own.
            rustix::process::kill_process_group(pid, Signal::KILL).or_debug("kill a command");
        }
        fs::remove_file(&self.pid_file).or_debug("remove a pid file");
    }
}
