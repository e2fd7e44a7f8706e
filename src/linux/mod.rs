//! The kernel's interfaces. This is the only module that may use `unsafe`.

#![allow(unsafe_code)]

pub mod mount;
pub mod mountinfo;
pub mod remove;
pub mod socket;

use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

/// A path that names exactly what `fd` is open on, for calls that take no descriptor.
pub fn fd_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}
