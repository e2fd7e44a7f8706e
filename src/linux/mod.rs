//! The kernel's interfaces. This is the only module that may use `unsafe`.

#![allow(unsafe_code)]

pub mod account;
pub mod apparmor;
pub mod cgroup;
pub mod cgroup_lock;
pub mod descent;
pub mod detached;
pub mod fuse;
pub mod fuse_control;
pub mod fusermount;
pub mod interface;
pub mod lock;
pub mod mount;
pub mod mount_namespace;
pub mod mountinfo;
pub mod namespace;
pub mod packet;
pub mod path;
pub mod probe;
pub mod process;
pub mod remove;
pub mod restriction;
pub mod signal;
pub mod socket;
pub mod systemd;
pub mod walk;
pub mod watch;

use std::error::Error;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::log::OrLog;

/// The number of a device, or of the file system that stands for one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId {
    pub major: u32,
    pub minor: u32,
}

impl DeviceId {
    /// Returns the file system that a file lies on.
    pub fn of(status: &rustix::fs::Statx) -> Self {
        Self { major: status.stx_dev_major, minor: status.stx_dev_minor }
    }
}

impl std::fmt::Display for DeviceId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}:{}", self.major, self.minor)
    }
}

/// A path that names exactly what `fd` is open on, for calls that take no descriptor.
pub fn fd_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Lets a task wait until `fd` can be read. The descriptor must stay in what is returned.
pub fn readable(fd: OwnedFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps one descriptor open until it is dropped, with the `AsyncFd`.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// Returns the number of the system call's error that has caused `error`.
pub fn errno_of(error: &(dyn Error + 'static)) -> Option<Errno> {
    std::iter::successors(Some(error), |error| (*error).source()).find_map(|error| {
        error.downcast_ref().copied().or_else(|| Errno::from_io_error(error.downcast_ref()?))
    })
}

/// The pause before a call is tried again after a shortage, whose end the kernel does not announce.
pub const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

/// Tells whether a call has failed for lack of descriptors, threads or memory, and so says nothing
/// about what it was meant to look at.
pub fn is_shortage(error: &(dyn Error + 'static)) -> bool {
    matches!(errno_of(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN))
}

/// Makes a folder or an empty file, with its parents, unless something is there.
pub fn create_mount_point(path: &Path, folder: bool) -> anyhow::Result<()> {
    let create = || match path.parent() {
        _ if mount::open_path(path).is_ok() => Ok(()),
        Some(parent) if !folder => {
            std::fs::create_dir_all(parent)?;
            std::fs::File::create_new(path).map(drop)
        }
        _ => std::fs::create_dir_all(path),
    };
    create().with_context(|| format!("cannot create the mount point {}", path.display()))
}

/// Looks for a bare name on `PATH`, and then where programs for root are, which `PATH` may lack.
pub fn find_program(name: &Path) -> Option<PathBuf> {
    let runs = |path: &PathBuf| {
        path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
    };
    if name.components().count() > 1 {
        return std::path::absolute(name).ok().filter(runs);
    }
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.filter_map(|folder| std::path::absolute(folder.join(name)).ok()).find(runs)
}

/// Returns the kernel's boot id, which differs after each boot.
pub fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

/// Makes modes independent of the caller's umask, and allows a descriptor for each of many
/// containers.
pub fn prepare_process() {
    use rustix::process::{Resource, getrlimit, setrlimit, umask};
    umask(rustix::fs::Mode::from_raw_mode(0o022));
    let mut files = getrlimit(Resource::Nofile);
    // Containers inherit this, and some programs loop over every possible descriptor.
    files.current = files.maximum.map(|maximum| maximum.min(1 << 20));
    setrlimit(Resource::Nofile, files).or_debug("raise the limit on open files");
}

/// Keeps what this process's parent has left open from the programs that it runs, which may last.
pub fn keep_descriptors_from_children() {
    // SAFETY: the call takes integers, and closes nothing in this process.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}
