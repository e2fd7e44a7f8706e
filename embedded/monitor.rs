//! Starts one container, and owns its output and exit code whether or not mountlet is running.
//!
//! `monitor SEGMENTS open|closed PID_FILE RUNTIME...` runs in the container's folder, with a
//! listening socket as stdin. The files `status` and `N.log` hold the facts; the socket is only a
//! doorbell. A caller gets a byte when the container starts, and end of file when it has ended. A
//! byte that a caller sends is a signal for the container, except that 0 asks for a ring at all
//! output.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::SystemTime;

use crate::log::Log;
use crate::sys;

/// How many reads it takes to empty a pipe of the largest usual size.
const LAST_READS: usize = 64;

pub fn main(arguments: &[OsString]) -> io::Result<()> {
    let [segments, stdin, pid_file, runtime, runtime_arguments @ ..] = arguments else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    sys::detach();
    sys::adopt_orphans()?;
    let log = Log::create(segments.to_string_lossy().parse().map_err(io::Error::other)?)?;
    let listener = sys::listener_on_stdin()?;
    listener.set_nonblocking(true)?;
    let mut status = File::options().append(true).open("status")?;
    let ((stdout, stdout_writer), (stderr, stderr_writer)) = (io::pipe()?, io::pipe()?);
    sys::set_nonblocking(&stdout)?;
    sys::set_nonblocking(&stderr)?;

    record(&mut status, "launched", 0)?;
    let runtime = sys::hearing_all_signals(&mut Command::new(runtime))
        .args(runtime_arguments)
        .stdin(if stdin == "open" { Stdio::piped() } else { Stdio::null() })
        .stdout(stdout_writer)
        .stderr(stderr_writer)
        .spawn()?;
    let signals = sys::signals_as_file()?;
    let streams = vec![('o', stdout), ('e', stderr)];
    let mut monitor = Monitor { listener, callers: Vec::new(), signals, streams, log, status };
    monitor.watch(runtime.id(), Path::new(pid_file))
}

struct Monitor {
    listener: UnixListener,
    callers: Vec<Caller>,
    signals: File,
    streams: Vec<(char, PipeReader)>,
    log: Log,
    status: File,
}

struct Caller {
    socket: UnixStream,
    follows_output: bool,
}

impl Monitor {
    fn watch(&mut self, runtime: u32, pid_file: &Path) -> io::Result<()> {
        let mut ended = Vec::new();
        let mut requests = Vec::new();
        // Until the runtime has gone, what is in the pipes may be its own complaint.
        let started = loop {
            ended.extend(std::iter::from_fn(sys::reap));
            if let Some((_, status)) = ended.iter().find(|(pid, _)| *pid == runtime) {
                break status.success();
            }
            self.sleep(false)?;
            requests.extend(self.take_requests());
            if requests.contains(&sys::SIGKILL) {
                sys::send_signal(runtime, sys::SIGKILL);
            }
        };
        let pid = fs::read_to_string(pid_file).ok().and_then(|pid| pid.trim().parse().ok());
        let Some(container) = pid.filter(|_| started) else { return self.record_failure() };
        // The container runs in any case, and has to be watched.
        let _ = record(&mut self.status, "started", container);
        self.ring(|_| true);

        let status = loop {
            if let Some((_, status)) = ended.drain(..).find(|(pid, _)| *pid == container) {
                break status;
            }
            // The container is a child that has not been reaped, so its id cannot have been reused.
            requests.drain(..).for_each(|signal| sys::send_signal(container, signal));
            let has_room = !self.log.is_full();
            self.sleep(has_room)?;
            if has_room {
                self.copy_output();
            }
            requests.extend(self.take_requests());
            ended.extend(std::iter::from_fn(sys::reap));
        };
        // Under hostPID, what the container left behind may hold the pipes, and write for ever.
        (0..LAST_READS).all(|_| self.copy_output());
        let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(255);
        record(&mut self.status, "exited", code.cast_unsigned())
    }

    fn record_failure(&mut self) -> io::Result<()> {
        let mut complaint = Vec::new();
        for (_, pipe) in &mut self.streams {
            // The pipe does not block, so this ends with an error once it is empty.
            let _ = pipe.read_to_end(&mut complaint);
        }
        // The failure counts without its text.
        let _ = fs::write("runtime.err", complaint);
        record(&mut self.status, "failed", 0)
    }

    fn sleep(&mut self, until_output: bool) -> io::Result<()> {
        let callers = self.callers.iter().map(|caller| caller.socket.as_fd());
        let streams = self.streams.iter().filter(|_| until_output).map(|(_, pipe)| pipe.as_fd());
        let own = [self.listener.as_fd(), self.signals.as_fd()];
        sys::wait_readable(own.into_iter().chain(callers).chain(streams))?;
        sys::take_signals(&mut self.signals);
        Ok(())
    }

    /// Greets new callers, drops those who left, and returns the signals that were asked for.
    fn take_requests(&mut self) -> Vec<u8> {
        while let Ok((socket, _)) = self.listener.accept() {
            if socket.set_nonblocking(true).is_ok() {
                // It may have read the files just before they changed. If it has gone, a read says so.
                let _ = (&socket).write(b".");
                self.callers.push(Caller { socket, follows_output: false });
            }
        }
        let has_follower = |callers: &[Caller]| callers.iter().any(|caller| caller.follows_output);
        let (had_follower, mut signals) = (has_follower(&self.callers), Vec::new());
        self.callers.retain_mut(|caller| {
            let mut byte = [0];
            match caller.socket.read(&mut byte) {
                Ok(0) => return false,
                Ok(_) if byte == [0] => {
                    caller.follows_output = true;
                    // If it has gone, the next read says so.
                    let _ = caller.socket.write(b".");
                }
                Ok(_) => signals.extend(byte),
                Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
            }
            true
        });
        if had_follower && !has_follower(&self.callers) {
            self.log.lose_reader();
        }
        signals
    }

    /// Copies some of the container's output to its log. Returns whether there was any.
    fn copy_output(&mut self) -> bool {
        let mut buffer = [0; 16 << 10];
        let mut copied = false;
        self.streams.retain_mut(|(stream, pipe)| match pipe.read(&mut buffer) {
            Ok(0) => false,
            Ok(length) => {
                self.log.append(now(), *stream, &buffer[..length]);
                copied = true;
                true
            }
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        });
        if copied {
            self.ring(|caller| caller.follows_output);
        }
        copied
    }

    fn ring(&self, wanted: impl Fn(&Caller) -> bool) {
        for caller in self.callers.iter().filter(|caller| wanted(caller)) {
            // A caller whose buffer is full has been rung already.
            let _ = (&caller.socket).write(b".");
        }
    }
}

/// Appends `EVENT NANOSECONDS NUMBER`. The file has its block already, so a full disk does no harm.
fn record(status: &mut File, event: &str, number: u32) -> io::Result<()> {
    status.write_all(format!("{event} {} {number}\n", now()).as_bytes())
}

fn now() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos()
}
