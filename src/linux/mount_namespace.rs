//! Working inside other processes' mount namespaces.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{MountPropagationFlags, UnmountFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use super::mountinfo::Mount;
use super::namespace::on_own_thread;
use super::{detached, mount};

const LOCK_WAIT: Duration = Duration::from_secs(5);
const LOCK_PAUSE: Duration = Duration::from_millis(1);

pub struct MountNamespace {
    file: File,
    pub id: u64,
}

impl MountNamespace {
    /// Opens the mount namespace of `self`, or of a process or a thread by its id.
    pub fn of(process: &str) -> Result<Self> {
        let path = format!("/proc/{process}/ns/mnt");
        let file = File::open(&path).with_context(|| format!("cannot open {path}"))?;
        Ok(Self { id: file.metadata()?.ino(), file })
    }

    /// Returns a number that no later namespace gets, which takes Linux 6.11. Before, it is `id`.
    pub fn lasting_id(&self) -> u64 {
        let mut id = self.id;
        // SAFETY: this request writes one `u64`, or nothing if it fails.
        unsafe { libc::ioctl(self.file.as_raw_fd(), libc::NS_GET_MNTNS_ID, &raw mut id) };
        id
    }

    /// Whether another user namespace owns it. Its root could lift the flags of a mount put there.
    pub fn is_foreign(&self) -> Result<bool> {
        // SAFETY: this request takes no argument.
        let owner = unsafe { libc::ioctl(self.file.as_raw_fd(), libc::NS_GET_USERNS) };
        if owner < 0 {
            let error = std::io::Error::last_os_error();
            return if super::is_shortage(&error) { Err(error.into()) } else { Ok(true) };
        }
        // SAFETY: the new descriptor has no other owner.
        let owner = unsafe { File::from_raw_fd(owner) };
        Ok(owner.metadata()?.ino() != fs::metadata("/proc/self/ns/user")?.ino())
    }

    /// Runs `work` while no other thread or process does so for this namespace. The wait has a limit,
    /// as a process inside can take the same lock.
    pub fn alone<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let deadline = Instant::now() + LOCK_WAIT;
        while let Err(error) = self.file.try_lock() {
            ensure!(Instant::now() < deadline, "cannot lock its mount namespace: {error}");
            std::thread::sleep(LOCK_PAUSE);
        }
        let result = work();
        self.file.unlock()?;
        result
    }

    /// Runs `work` on a thread that has entered the namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce(Inside) -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            let own = File::open("/proc/thread-self")?;
            unshare(UnshareFlags::FS)?;
            let kind = Some(LinkNameSpaceType::Mount);
            rustix::thread::move_into_link_name_space(self.file.as_fd(), kind)
                .context("cannot enter a mount namespace")?;
            rustix::process::fchdir(own)?;
            work(Inside(()))
        })
    }
}

/// Runs `work` in a copy of this namespace that ends with it, and whose mounts go nowhere else.
pub fn in_scratch<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    on_own_thread(|| {
        unshare(UnshareFlags::FS | UnshareFlags::NEWNS)?;
        mount::set_propagation(Path::new("/"), mount::RPRIVATE)?;
        work()
    })
}

fn unshare(flags: UnshareFlags) -> Result<()> {
    // SAFETY: only `UnshareFlags::FILES` is unsafe, as it parts a thread from its descriptors.
    unsafe { rustix::thread::unshare_unsafe(flags) }.context("cannot unshare")
}

/// A thread in another namespace. `/proc` is not to be trusted there, so the thread's working
/// folder is its own folder in the `/proc` that it came from.
#[derive(Clone, Copy)]
pub struct Inside(());

impl Inside {
    /// Returns the text of the mount table.
    pub fn table(self) -> Result<Vec<u8>> {
        let mut table = Vec::with_capacity(16 << 10);
        File::open("mountinfo")?.read_to_end(&mut table)?;
        Ok(table)
    }

    /// Opens the top of a mount from [`Inside::table`], and makes sure that it is that one.
    pub fn open(self, wanted: &Mount) -> Result<OwnedFd> {
        self.open_on(wanted, &wanted.point)
    }

    /// Opens `path`, and makes sure that it lies on `wanted`.
    pub fn open_on(self, wanted: &Mount, path: &Path) -> Result<OwnedFd> {
        let top = self.open_path(path)?;
        let info = fs::read_to_string(format!("fdinfo/{}", top.as_raw_fd()))?;
        let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
        let is_same = id == Some(wanted.id) && detached::device_of(&top)? == wanted.device;
        ensure!(is_same, "another mount has taken its place");
        Ok(top)
    }

    pub fn open_path(self, path: &Path) -> Result<OwnedFd> {
        let (flags, resolve) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
        Ok(rustix::fs::openat2(CWD, path, flags, Mode::empty(), resolve)?)
    }

    pub fn set_propagation(self, top: &OwnedFd, flags: MountPropagationFlags) -> Result<()> {
        Ok(rustix::mount::mount_change(format!("fd/{}", top.as_raw_fd()), flags)?)
    }

    /// Detaches the mount `top`, as [`mount::detach`] does.
    pub fn detach(self, top: &OwnedFd) -> Result<()> {
        self.set_propagation(top, mount::RPRIVATE)?;
        Ok(rustix::mount::unmount(format!("fd/{}", top.as_raw_fd()), UnmountFlags::DETACH)?)
    }
}
