//! Namespaces that no process has to hold open.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use super::mount;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Namespace {
    Mount,
    Network,
    Ipc,
    /// A PID namespace. It is entered by the children of the thread, and can be pinned once it has
    /// one.
    Pid,
}

impl Namespace {
    /// Moves the calling thread into a new namespace. Call it within [`on_own_thread`].
    pub fn unshare(self) -> Result<()> {
        let flag = match self {
            Self::Mount => UnshareFlags::NEWNS,
            Self::Network => UnshareFlags::NEWNET,
            Self::Ipc => UnshareFlags::NEWIPC,
            Self::Pid => UnshareFlags::NEWPID,
        };
        // SAFETY: only `UnshareFlags::FILES` is unsafe, as it parts a thread from its descriptors.
        unsafe { rustix::thread::unshare_unsafe(flag) }
            .with_context(|| format!("cannot make a {self:?} namespace"))
    }

    /// Keeps the calling thread's namespace alive, by a mount on the new file `pin`.
    pub fn pin(self, pin: &Path) -> Result<()> {
        let name = match self {
            Self::Mount => "mnt",
            Self::Network => "net",
            Self::Ipc => "ipc",
            Self::Pid => "pid_for_children",
        };
        File::create(pin).with_context(|| format!("cannot create {}", pin.display()))?;
        mount::bind(&Path::new("/proc/thread-self/ns").join(name), pin)
    }
}

/// Moves a process that has one thread into a new user namespace, in which it keeps its ids.
pub fn unshare_user() -> Result<()> {
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    // SAFETY: only `UnshareFlags::FILES` is unsafe, as it parts a thread from its descriptors.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER) }
        .context("cannot make a user namespace")?;
    let write = |name, text: &str| std::fs::write(Path::new("/proc/self").join(name), text);
    write("setgroups", "deny")
        .and_then(|()| write("uid_map", &format!("{uid} {uid} 1")))
        .and_then(|()| write("gid_map", &format!("{gid} {gid} 1")))
        .context("cannot keep the user's ids in a user namespace")
}

/// Runs `work` on a thread that ends with it, so that it may change namespaces.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| anyhow!("a thread panicked"))?
    })
}

/// Runs `work` in the network namespace that is pinned at `pin`.
pub fn in_network<T: Send>(pin: &Path, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let namespace = File::open(pin).with_context(|| format!("cannot open {}", pin.display()))?;
    on_own_thread(|| {
        let kind = Some(LinkNameSpaceType::Network);
        rustix::thread::move_into_link_name_space(namespace.as_fd(), kind)?;
        work()
    })
}
