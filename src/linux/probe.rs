//! Work that may never return, done in a child process.
//!
//! A thread would not do: a call that a stalled file system has accepted cannot be killed, and
//! would keep the whole process from ending.

use std::io::{PipeReader, Read};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal, WaitOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::log::OrLog;

pub struct Probe<T> {
    child: Pid,
    answer: PipeReader,
    result: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> Probe<T> {
    /// Starts `work`, which may change its namespaces. The caller must have only one thread.
    pub fn start(work: impl FnOnce() -> T) -> Result<Self> {
        let threads = std::fs::read_dir("/proc/self/task").context("cannot read /proc")?.count();
        ensure!(threads == 1, "cannot fork a process that has {threads} threads");
        let (answer, writer) = std::io::pipe()?;
        let null = std::fs::File::options().write(true).open("/dev/null")?;
        // SAFETY: there is no other thread, so the child inherits no lock that is held.
        let pid = unsafe { libc::fork() };
        ensure!(pid >= 0, "cannot fork: {}", std::io::Error::last_os_error());
        if let Some(child) = Pid::from_raw(pid) {
            return Ok(Self { child, answer, result: PhantomData });
        }
        // Whoever reads our output must not wait for a child that is stuck.
        // The child has no other way to say that this failed, and can do its work anyway.
        let _ = (rustix::stdio::dup2_stdout(&null), rustix::stdio::dup2_stderr(&null));
        // The parent sees any failure as a missing answer.
        let _ = catch_unwind(AssertUnwindSafe(|| serde_json::to_writer(writer, &work())));
        // SAFETY: ends the child without running the destructors of the parent's values.
        unsafe { libc::_exit(0) }
    }

    /// The result, if it comes by `deadline`.
    pub fn finish(mut self, deadline: Instant) -> Option<T> {
        let patience = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        let mut waiting = [PollFd::new(&self.answer, PollFlags::IN)];
        if rustix::event::poll(&mut waiting, patience.as_ref()) != Ok(1) {
            rustix::process::kill_process(self.child, Signal::KILL).or_debug("kill a probe");
            return None;
        }
        let mut answer = Vec::new();
        self.answer.read_to_end(&mut answer).ok()?;
        rustix::process::waitpid(Some(self.child), WaitOptions::empty()).or_debug("reap a probe");
        serde_json::from_slice(&answer).ok()
    }
}
