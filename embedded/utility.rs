//! One run of a mount utility, with all the processes that it starts.

use std::ffi::OsString;
use std::fs;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use crate::lifeline::Lifeline;
use crate::tail::Tail;
use crate::{seccomp, sys};

pub struct Utility {
    pub generation: u32,
    main: u32,
    /// The exit status of the main process or, if that succeeded, of the first that failed after
    /// it.
    status: Option<ExitStatus>,
    output: Option<PipeReader>,
    tail: Tail,
    /// A pidfd for each process that has the FUSE descriptor.
    servers: Vec<OwnedFd>,
    pub lifeline: Option<Lifeline>,
    /// The pod's count of OOM kills when this run started.
    memory_kills: u64,
    is_doomed: bool,
    pub is_finishing: bool,
    is_terminating: bool,
}

impl Utility {
    pub fn start(
        generation: u32,
        (program, arguments): (&OsString, &[OsString]),
        environment: Vec<(OsString, OsString)>,
        is_relayed: bool,
    ) -> io::Result<Self> {
        let (output, writer) = io::pipe()?;
        sys::set_nonblocking(&output)?;
        let mut command = Command::new(program);
        command.args(arguments).envs(environment);
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        if is_relayed {
            seccomp::forbid_spliced_replies(&mut command);
        }
        let memory_kills = memory_kills();
        let main = sys::unblocking_signals(&mut command).spawn()?.id();
        let (output, tail, servers) = (Some(output), Tail::default(), Vec::new());
        let (is_doomed, is_terminating) = (false, false);
        Ok(Self {
            generation,
            main,
            status: None,
            output,
            tail,
            servers,
            lifeline: None,
            memory_kills,
            is_doomed,
            is_finishing: false,
            is_terminating,
        })
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let own = self.output.iter().map(AsFd::as_fd).chain(self.servers.iter().map(AsFd::as_fd));
        own.chain(self.lifeline.as_ref().and_then(Lifeline::fd))
    }

    /// Returns how long the supervisor may sleep before [`Utility::reap`] has something to do.
    pub fn patience(&self) -> Option<Duration> {
        self.lifeline.as_ref()?.patience()
    }

    /// Passes some output on to the pod's log. Returns whether there was any.
    pub fn copy_output(&mut self) -> bool {
        let mut buffer = [0; 64 << 10];
        match self.output.as_mut().map(|pipe| pipe.read(&mut buffer)) {
            Some(Ok(0)) => self.output = None,
            Some(Ok(length)) => {
                // A closed log must not stop the utility.
                let _ = io::stderr().write_all(&buffer[..length]);
                self.tail.push(&buffer[..length]);
                return true;
            }
            _ => {}
        }
        false
    }

    pub fn last_output(&self) -> String {
        let output = self.tail.text();
        if memory_kills() > self.memory_kills {
            return format!("it ran out of memory; raise the Mounter's limits.memory\n{output}");
        }
        output
    }

    /// Ties the utility's life to the processes that serve the mount, since a script around them
    /// may outlive them. Returns a copy of their descriptor, where that is allowed.
    pub fn watch_servers(&mut self) -> Option<OwnedFd> {
        self.servers.clear();
        let socket = self.lifeline.as_ref().map(|it| format!("socket:[{}]", it.socket));
        let (file, mut device) = (socket.as_deref().unwrap_or("dev/fuse"), None);
        for pid in processes().filter(|&pid| pid != std::process::id()) {
            if let (Some(number), Ok(server)) = (descriptor_of(pid, file), sys::open_process(pid)) {
                device = device.or_else(|| sys::copy_descriptor(&server, number).ok());
                self.servers.push(server);
            }
        }
        device.filter(|_| socket.is_none())
    }

    /// Lets the utility take its time, as its volume is being unmounted.
    pub fn finish(&mut self) {
        self.servers.clear();
        self.is_finishing = true;
    }

    pub fn kill(&mut self) {
        self.is_doomed = true;
    }

    pub fn terminate(&mut self) {
        self.is_terminating = true;
        match &mut self.lifeline {
            Some(lifeline) if !self.is_finishing => {
                // What runs beside the server may be storing its data.
                self.servers.clear();
                lifeline.ask_for_drain();
            }
            _ => signal_descendants(sys::SIGTERM),
        }
    }

    /// Reaps the utility's processes, and returns how it ended once none of them is left.
    pub fn reap(&mut self) -> Option<ExitStatus> {
        if self.lifeline.as_mut().is_some_and(Lifeline::has_run_out) {
            signal_descendants(sys::SIGTERM);
        }
        let servers = self.servers.iter().map(AsFd::as_fd);
        if sys::ready(servers, Some(Duration::ZERO)).is_ok_and(|any| !any.is_empty()) {
            self.watch_servers();
            self.is_doomed |= self.servers.is_empty();
        }
        while let Some((pid, status)) = sys::reap() {
            // A utility that forks into the background has succeeded so far.
            self.is_doomed |= pid == self.main && !status.success() && !self.is_terminating;
            if pid == self.main || self.status.is_some_and(|first| first.success()) {
                self.status = Some(status);
            }
        }
        if !sys::has_children() {
            return Some(self.status.unwrap_or(ExitStatus::from_raw(0)));
        }
        if self.is_doomed {
            // One that is born meanwhile is adopted, and goes in the next round.
            signal_descendants(sys::SIGKILL);
        }
        None
    }
}

/// How many processes of this container the kernel has killed for memory, under cgroup v2 or v1.
fn memory_kills() -> u64 {
    let read = |name| fs::read_to_string(Path::new("/sys/fs/cgroup").join(name));
    let counters = read("memory.events").or_else(|_| read("memory/memory.oom_control"));
    let count = |line: &str| line.strip_prefix("oom_kill ")?.parse().ok();
    counters.ok().and_then(|text| text.lines().find_map(count)).unwrap_or(0)
}

fn processes() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Sends `signal` to this process's descendants. That leaves out what `kubectl exec` has started.
fn signal_descendants(signal: u8) {
    let parent_of = |pid: u32| -> Option<u32> {
        let status = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let after_name = status.rsplit(|&byte| byte == b')').next()?;
        str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?.parse().ok()
    };
    let mut others: Vec<_> = processes().map(|pid| (pid, parent_of(pid))).collect();
    let mut parents = vec![std::process::id()];
    while let Some(parent) = parents.pop() {
        for (child, _) in others.extract_if(.., |(_, its)| *its == Some(parent)) {
            sys::send_signal(child, signal);
            parents.push(child);
        }
    }
}

/// Returns the number under which a process has open a file whose name ends with `name`.
fn descriptor_of(pid: u32, name: &str) -> Option<i32> {
    let is_it = |link: &Path| link.read_link().is_ok_and(|file| file.ends_with(name));
    let mut entries = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
    entries.find(|entry| is_it(&entry.path()))?.file_name().to_str()?.parse().ok()
}
