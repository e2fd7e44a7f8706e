//! A lock that says which process has it.
//!
//! It is a POSIX lock, so it lasts through an `exec`, no child inherits it, and its holder loses it
//! by closing any descriptor of the file.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use rustix::process::{Flock, FlockType};

use super::process::Process;

/// Returns `false` if another process has the lock.
pub fn try_take(file: impl AsFd) -> io::Result<bool> {
    match rustix::fs::fcntl_lock(file, FlockOperation::NonBlockingLockExclusive) {
        Ok(()) => Ok(true),
        Err(Errno::AGAIN | Errno::ACCESS) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// Returns the other process that has the lock. Its id is 0 if it is in another PID namespace.
pub fn holder(file: impl AsFd) -> io::Result<Option<Process>> {
    let found = rustix::process::fcntl_getlk(file, &Flock::from(FlockType::WriteLock))?;
    Ok(found.map(|lock| Process(lock.pid.map_or(0, |pid| pid.as_raw_nonzero().get()))))
}
