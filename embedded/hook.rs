//! A Mounter's `readinessProbe` and `preUnmount`.
//!
//! `hook SECONDS COMMAND...` makes one run, and writes its verdict to stdout. It is a process of its
//! own, so that the supervisor never takes a hook's exit status or its orphans for the utility's.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::processes::signal_descendants;
use crate::protocol::MAX_PACKET;
use crate::sys;
use crate::tail::Output;

/// The verdict of a run that has succeeded. Any other says how it has failed.
const SUCCESS: &str = "ok";

pub fn main(arguments: &[OsString]) -> io::Result<()> {
    let [seconds, program, arguments @ ..] = arguments else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let seconds = seconds.to_string_lossy().parse().map_err(io::Error::other)?;
    sys::adopt_orphans()?;
    let mut signals = sys::signals_as_file()?;
    let verdict = run(Command::new(program).args(arguments), seconds, &mut signals);
    let verdict = verdict.unwrap_or_else(|it| format!("cannot run {}: {it}", program.display()));
    // In one piece, which the buffer of `stdout` would not keep it in.
    File::from(io::stdout().as_fd().try_clone_to_owned()?).write_all(verdict.as_bytes())?;
    loop {
        while sys::reap().is_some() {}
        if !sys::has_children() {
            return Ok(());
        }
        signal_descendants(sys::SIGKILL);
        sys::wait_readable([signals.as_fd()])?;
        sys::take_signals(&mut signals);
    }
}

fn run(command: &mut Command, seconds: u64, signals: &mut File) -> io::Result<String> {
    let mut output = Output::of(command)?;
    let child = sys::unblocking_signals(command).spawn()?.id();
    let deadline = Instant::now() + Duration::from_secs(seconds);
    let failure = loop {
        let left = deadline.saturating_duration_since(Instant::now());
        sys::ready(output.fd().into_iter().chain([signals.as_fd()]), Some(left))?;
        sys::take_signals(signals);
        let ended = std::iter::from_fn(sys::reap).find(|&(pid, _)| pid == child);
        output.copy();
        match ended {
            Some((_, status)) if status.success() => return Ok(SUCCESS.to_owned()),
            Some((_, status)) => break format!("failed ({status})"),
            None if left.is_zero() => break format!("did not end within {seconds}s"),
            None => {}
        }
    };
    Ok(match output.tail.text().trim() {
        "" => failure,
        said => format!("{failure}: {said}"),
    })
}

/// The supervisor's side of a run.
pub struct Run(PipeReader);

impl Run {
    /// `arguments` are those of the job.
    pub fn start(
        arguments: &[OsString],
        environment: Vec<(OsString, OsString)>,
    ) -> io::Result<Self> {
        let (verdict, writer) = io::pipe()?;
        sys::set_nonblocking(&verdict)?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("hook").args(arguments).envs(environment);
        // It is reaped with the utility's processes.
        drop(command.stdin(Stdio::null()).stdout(writer).spawn()?);
        Ok(Self(verdict))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub fn verdict(&mut self) -> Option<Result<(), String>> {
        let mut text = [0; MAX_PACKET];
        let length = self.0.read(&mut text).ok()?;
        Some(match &*String::from_utf8_lossy(&text[..length]) {
            SUCCESS => Ok(()),
            "" => Err("was cut short by the end of the utility".to_owned()),
            failure => Err(failure.to_owned()),
        })
    }
}
