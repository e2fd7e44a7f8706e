//! The calls into libc that `std` does not offer.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_long, c_short, c_ulong};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

pub const SIGINT: u8 = 2;
pub const SIGKILL: u8 = 9;
pub const SIGTERM: u8 = 15;
const SIGCHLD: c_int = 17;
const SIG_IGN: usize = 1;
const SIG_BLOCK: c_int = 0;
const SIG_SETMASK: c_int = 2;
const WNOHANG: c_int = 1;
const WEXITED: c_int = 4;
const WNOWAIT: c_int = 0x100_0000;
const P_ALL: c_int = 0;
const IN_MOVED_TO: u32 = 0x80;
pub const POLLIN: c_short = 1;
pub const POLLOUT: c_short = 4;
const F_SETFD: c_int = 2;
const F_SETFL: c_int = 4;
const O_NONBLOCK: c_int = 0o4000;
pub const O_CLOEXEC: c_int = 0o2000000;
const PR_SET_CHILD_SUBREAPER: c_int = 36;
const PR_SET_NO_NEW_PRIVS: c_int = 38;
const SYS_RT_SIGACTION: c_long = match () {
    () if cfg!(target_arch = "x86_64") => 13,
    () if cfg!(target_arch = "powerpc64") => 173,
    () if cfg!(any(target_arch = "x86", target_arch = "arm", target_arch = "s390x")) => 174,
    () => 134,
};
const SYS_PIDFD_OPEN: c_long = 434;
const SYS_CLOSE_RANGE: c_long = 436;
const SYS_PIDFD_GETFD: c_long = 438;

/// A descriptor to wait for.
#[repr(C)]
pub struct PollFd {
    fd: c_int,
    events: c_short,
    pub revents: c_short,
}

impl PollFd {
    /// Without a descriptor, it is never ready.
    pub fn new(fd: Option<BorrowedFd<'_>>, events: c_short) -> Self {
        Self { fd: fd.map_or(-1, |fd| fd.as_raw_fd()), events, revents: 0 }
    }
}

#[repr(C)]
struct SignalSet([u64; 16]);

unsafe extern "C" {
    safe fn setsid() -> c_int;
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    pub fn syscall(number: c_long, ...) -> c_long;
    pub fn prctl(option: c_int, ...) -> c_int;
    pub fn dup2(from: c_int, to: c_int) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn signal(signal: c_int, handler: usize) -> usize;
    fn sigprocmask(how: c_int, set: &SignalSet, old: Option<&mut SignalSet>) -> c_int;
    fn signalfd(fd: c_int, set: &SignalSet, flags: c_int) -> c_int;
    fn waitpid(pid: c_int, status: &mut c_int, options: c_int) -> c_int;
    fn waitid(kind: c_int, id: u32, info: &mut [u64; 16], options: c_int) -> c_int;
    safe fn inotify_init1(flags: c_int) -> c_int;
    fn inotify_add_watch(fd: c_int, path: *const c_char, events: u32) -> c_int;
    fn poll(fds: *mut PollFd, count: c_ulong, timeout: c_int) -> c_int;
}

pub fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Leaves the caller's session, and lets go of what the caller's own parent left open.
/// Call it before anything is opened.
pub fn detach() {
    setsid();
    // SAFETY: nothing in this process owns a descriptor above 2 yet.
    unsafe { syscall(SYS_CLOSE_RANGE, 3 as c_ulong, c_ulong::from(u32::MAX), 0 as c_ulong) };
}

pub fn listener_on_stdin() -> io::Result<UnixListener> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Makes orphans among the descendants children of this process.
pub fn adopt_orphans() -> io::Result<()> {
    // SAFETY: this option takes one integer.
    checked(unsafe { prctl(PR_SET_CHILD_SUBREAPER, 1 as c_ulong) }).map(drop)
}

/// Makes sure that no program gives this process more privileges than it has.
pub fn renounce_privileges() -> io::Result<()> {
    let (on, unused): (c_ulong, c_ulong) = (1, 0);
    // SAFETY: this option takes integers.
    checked(unsafe { prctl(PR_SET_NO_NEW_PRIVS, on, unused, unused, unused) }).map(drop)
}

pub fn reap_children_unseen() {
    // SAFETY: no handler is installed.
    unsafe { signal(SIGCHLD, SIG_IGN) };
}

/// Blocks all signals, and returns a file that is readable when one has come. Children inherit the
/// mask, so start them first.
pub fn signals_as_file() -> io::Result<File> {
    let all = SignalSet([u64::MAX; 16]);
    // SAFETY: `all` is as large as a `sigset_t`, and the new descriptor has no other owner.
    unsafe {
        checked(sigprocmask(SIG_BLOCK, &all, None))?;
        Ok(File::from_raw_fd(checked(signalfd(-1, &all, O_NONBLOCK | O_CLOEXEC))?))
    }
}

/// Returns the numbers of the signals that have come to a file from [`signals_as_file`].
pub fn take_signals(file: &mut File) -> Vec<u8> {
    // A `signalfd_siginfo`, which starts with the signal's number.
    let mut record = [0; 128];
    let next = || {
        file.read_exact(&mut record).ok()?;
        Some(u32::from_ne_bytes(*record.first_chunk()?) as u8)
    };
    std::iter::from_fn(next).collect()
}

pub fn send_signal(pid: u32, signal: u8) {
    kill(pid.cast_signed(), signal.into());
}

/// Reaps a child that has ended, if there is one.
pub fn reap() -> Option<(u32, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the call writes one integer.
    let pid = unsafe { waitpid(-1, &mut status, WNOHANG) };
    (pid > 0).then(|| (pid.cast_unsigned(), ExitStatus::from_raw(status)))
}

pub fn set_nonblocking(fd: impl AsFd) -> io::Result<()> {
    // SAFETY: this command takes one integer.
    checked(unsafe { fcntl(fd.as_fd().as_raw_fd(), F_SETFL, O_NONBLOCK) }).map(drop)
}

/// Leaves `fd` open under `number`, for the program that this process is about to become.
pub fn bequeath(fd: OwnedFd, number: RawFd) -> io::Result<()> {
    // SAFETY: this process opens nothing more, and the second command takes one integer.
    unsafe {
        checked(dup2(fd.into_raw_fd(), number))?;
        checked(fcntl(number, F_SETFD, 0)).map(drop)
    }
}

/// Sleeps until one of `fds` can be read or has been closed.
pub fn wait_readable<'a>(fds: impl IntoIterator<Item = BorrowedFd<'a>>) -> io::Result<()> {
    ready(fds, None).map(drop)
}

/// As [`wait_readable`], for at most `limit`. Returns those that are ready.
pub fn ready<'a>(
    fds: impl IntoIterator<Item = BorrowedFd<'a>>,
    limit: Option<Duration>,
) -> io::Result<Vec<RawFd>> {
    let mut fds: Vec<_> = fds.into_iter().map(|fd| PollFd::new(Some(fd), POLLIN)).collect();
    wait(&mut fds, limit)?;
    Ok(fds.iter().filter(|entry| entry.revents != 0).map(|entry| entry.fd).collect())
}

/// Sleeps until one of `fds` is ready, for at most `limit`.
pub fn wait(fds: &mut [PollFd], limit: Option<Duration>) -> io::Result<()> {
    let milliseconds = |limit: Duration| limit.as_micros().div_ceil(1000).try_into();
    let timeout = limit.map_or(-1, |limit| milliseconds(limit).unwrap_or(c_int::MAX));
    // SAFETY: the pointer and the count describe `fds`.
    match checked(unsafe { poll(fds.as_mut_ptr(), fds.len() as c_ulong, timeout) }) {
        Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
        _ => Ok(()),
    }
}

/// Lets the child have the signals that [`signals_as_file`] has blocked.
pub fn unblocking_signals(command: &mut Command) -> &mut Command {
    // SAFETY: `sigprocmask` may be called after a fork, and the set is as large as a `sigset_t`.
    unsafe {
        command.pre_exec(|| checked(sigprocmask(SIG_SETMASK, &SignalSet([0; 16]), None)).map(drop))
    }
}

/// Resets every signal to its default action in the child. What a process ignores, its children
/// ignore too: SIGHUP under `nohup`, and one of its own that glibc's `posix_spawn` leaves behind
/// and its `signal` will not touch.
pub fn hearing_all_signals(command: &mut Command) -> &mut Command {
    let reset = || {
        for number in 1..=64 as c_long {
            // SAFETY: zeroes are the default action, and cover the kernel's `sigaction`.
            unsafe { syscall(SYS_RT_SIGACTION, number, &[0u64; 4], 0usize, 8usize) };
        }
        Ok(())
    };
    // SAFETY: a bare system call may be made after a fork.
    unsafe { command.pre_exec(reset) }
}

pub fn has_children() -> bool {
    // SAFETY: the buffer is as large as a `siginfo_t`.
    unsafe { waitid(P_ALL, 0, &mut [0; 16], WEXITED | WNOHANG | WNOWAIT) == 0 }
}

/// Returns a descriptor that becomes readable when something is renamed into `folder`.
pub fn watch_arrivals(folder: &str) -> io::Result<OwnedFd> {
    let folder = CString::new(folder)?;
    // SAFETY: the new descriptor has no other owner, and `folder` is a C string.
    unsafe {
        let watch = OwnedFd::from_raw_fd(checked(inotify_init1(O_CLOEXEC))?);
        checked(inotify_add_watch(watch.as_raw_fd(), folder.as_ptr(), IN_MOVED_TO))?;
        Ok(watch)
    }
}

/// Returns a pidfd, which becomes readable when the process has ended.
pub fn open_process(pid: u32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes integers, and the new descriptor has no other owner.
    unsafe {
        let fd = syscall(SYS_PIDFD_OPEN, c_ulong::from(pid), 0 as c_ulong);
        Ok(OwnedFd::from_raw_fd(checked(fd as c_int)?))
    }
}

pub fn copy_descriptor(process: &OwnedFd, number: RawFd) -> io::Result<OwnedFd> {
    let (process, number) = (c_long::from(process.as_raw_fd()), c_long::from(number));
    // SAFETY: the call takes integers, and the new descriptor has no other owner.
    unsafe {
        let fd = syscall(SYS_PIDFD_GETFD, process, number, 0 as c_ulong);
        Ok(OwnedFd::from_raw_fd(checked(fd as c_int)?))
    }
}
