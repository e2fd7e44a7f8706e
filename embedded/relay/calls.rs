//! The relay's calls into libc.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::fuse::MAX_MESSAGE;
use crate::sys::{self, checked};

const ENODEV: i32 = 19;
const MSG_DONTWAIT: c_int = 0x40;
pub const SHUT_RD: c_int = 0;
pub const SHUT_WR: c_int = 1;
const CLONE_NEWNS: c_int = 0x2_0000;
const CLONE_NEWNET: c_int = 0x4000_0000;
const MS_RDONLY_NOSUID_NODEV_NOEXEC: c_ulong = 0xf;
const MS_REC_PRIVATE: c_ulong = 0x4_4000;
const MNT_DETACH: c_int = 2;
/// Up to this size a message is copied out of the buffer. A larger one takes the buffer with it.
const LARGEST_COPY: usize = 32 << 10;

unsafe extern "C" {
    fn read(fd: c_int, buffer: *mut c_void, length: usize) -> isize;
    fn recv(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize;
    fn fork() -> c_int;
    fn mount(
        source: *const c_char,
        target: *const c_char,
        kind: *const c_char,
        flags: c_ulong,
        options: *const c_char,
    ) -> c_int;
    fn pivot_root(new: *const c_char, old: *const c_char) -> c_int;
    fn umount2(target: *const c_char, flags: c_int) -> c_int;
    fn setgroups(count: usize, groups: *const u32) -> c_int;
    safe fn shutdown(fd: c_int, how: c_int) -> c_int;
    safe fn unshare(flags: c_int) -> c_int;
    safe fn setresgid(real: u32, effective: u32, saved: u32) -> c_int;
    safe fn setresuid(real: u32, effective: u32, saved: u32) -> c_int;
    #[cfg(target_env = "gnu")]
    safe fn mallopt(option: c_int, value: c_int) -> c_int;
    #[cfg(target_env = "gnu")]
    safe fn malloc_trim(kept: usize) -> c_int;
}

/// A buffer for the largest message. Its pages cost nothing until one is that large.
#[derive(Default)]
pub struct Inbox(Vec<u8>);

impl Inbox {
    pub fn read(&mut self, device: BorrowedFd<'_>) -> io::Result<Vec<u8>> {
        // SAFETY: `take` passes a buffer of this length.
        self.take(|buffer| unsafe { read(device.as_raw_fd(), buffer, MAX_MESSAGE) })
    }

    /// Receives a packet without waiting. One that is too long is cut short.
    pub fn receive(&mut self, socket: BorrowedFd<'_>) -> io::Result<Vec<u8>> {
        // SAFETY: `take` passes a buffer of this length.
        self.take(|buffer| unsafe { recv(socket.as_raw_fd(), buffer, MAX_MESSAGE, MSG_DONTWAIT) })
    }

    fn take(&mut self, fill: impl FnOnce(*mut c_void) -> isize) -> io::Result<Vec<u8>> {
        self.0.clear();
        self.0.reserve_exact(MAX_MESSAGE);
        let length = checked(fill(self.0.as_mut_ptr().cast()) as c_int)? as usize;
        // SAFETY: the call has written this many bytes.
        unsafe { self.0.set_len(length) };
        if length <= LARGEST_COPY {
            return Ok(self.0.clone());
        }
        let mut message = std::mem::take(&mut self.0);
        message.shrink_to_fit();
        Ok(message)
    }
}

/// After any other error of a read there is no request, or its caller has taken it back.
pub fn is_unmounted(error: &io::Error) -> bool {
    error.raw_os_error() == Some(ENODEV)
}

/// Receives the start of a packet without waiting, and drops its rest.
pub fn receive_start(socket: BorrowedFd<'_>, start: &mut [u8]) -> io::Result<usize> {
    let buffer = start.as_mut_ptr().cast();
    // SAFETY: the pointer and the length describe `start`.
    let length = unsafe { recv(socket.as_raw_fd(), buffer, start.len(), MSG_DONTWAIT) };
    Ok(checked(length as c_int)? as usize)
}

pub fn shut_down(socket: BorrowedFd<'_>, how: c_int) {
    shutdown(socket.as_raw_fd(), how);
}

/// Forks, and returns whether this is the child. That has stdout in the place of stderr.
/// Call it before there are threads.
pub fn fork_into_background() -> io::Result<bool> {
    // SAFETY: there is one thread, and both descriptors stay open.
    unsafe { Ok(checked(fork())? == 0 && checked(sys::dup2(1, 2)).map(|_| true)?) }
}

/// Leaves the network and all mounts. The root becomes a `/proc` that has only the processes.
pub fn leave_namespaces() -> io::Result<()> {
    let make = |kind: &CStr, target: &CStr, flags, options: &CStr| {
        // SAFETY: all are C strings.
        checked(unsafe {
            mount(kind.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, options.as_ptr())
        })
    };
    checked(unshare(CLONE_NEWNS | CLONE_NEWNET))?;
    // Without this, the detach below would reach the node's own mounts.
    make(c"", c"/", MS_REC_PRIVATE, c"")?;
    make(c"proc", c"/proc", MS_RDONLY_NOSUID_NODEV_NOEXEC, c"subset=pid")?;
    std::env::set_current_dir("/proc")?;
    // SAFETY: all are C strings.
    unsafe {
        checked(pivot_root(c".".as_ptr(), c".".as_ptr()))?;
        checked(umount2(c".".as_ptr(), MNT_DETACH)).map(drop)
    }
}

/// Becomes a user and a group of this number for good, with no capabilities.
pub fn become_user(id: u32) -> io::Result<()> {
    // SAFETY: an empty list is not read.
    checked(unsafe { setgroups(0, std::ptr::null()) })?;
    checked(setresgid(id, id, id))?;
    checked(setresuid(id, id, id))?;
    sys::renounce_privileges()
}

/// Keeps the allocator from asking the kernel for each large message's pages anew.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    {
        const M_TRIM_THRESHOLD: c_int = -1;
        const M_MMAP_THRESHOLD: c_int = -3;
        mallopt(M_TRIM_THRESHOLD, 128 << 20);
        mallopt(M_MMAP_THRESHOLD, 4 << 20);
    }
}

pub fn give_back_freed_memory() {
    #[cfg(target_env = "gnu")]
    malloc_trim(0);
}
