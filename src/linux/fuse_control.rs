//! What the kernel tells of a FUSE connection, and the switch that ends it. None of it asks the
//! server.

use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use rustix::event::{Timespec, epoll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};

use super::DeviceId;

/// The bits of a device's minor number, within the kernel.
const MINOR_BITS: u32 = 20;
const HOSTS_MOUNT: &str = "/sys/fs/fuse/connections";

/// A connection's folder in `fusectl`. It stays that connection's when its number is used again.
pub struct Control(OwnedFd);

impl Control {
    /// Opens it in a mount of its own, as a node need not have one. Other users than root need
    /// the host's.
    pub fn open(DeviceId { major, minor }: DeviceId) -> Result<Self> {
        let mount = || {
            let context = rustix::mount::fsopen("fusectl", FsOpenFlags::FSOPEN_CLOEXEC)?;
            rustix::mount::fsconfig_create(&context)?;
            rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
        };
        let open = || {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            let top = match mount() {
                Err(Errno::PERM) => rustix::fs::open(HOSTS_MOUNT, flags, Mode::empty()),
                own => own,
            };
            rustix::fs::openat(
                top?,
                (major << MINOR_BITS | minor).to_string(),
                flags,
                Mode::empty(),
            )
        };
        open().map(Self).context("cannot open the connection in fusectl")
    }

    /// Counts the calls that have not been answered.
    pub fn waiting(&self) -> Result<u32> {
        let mut count = String::new();
        File::from(self.file("waiting", OFlags::RDONLY)?).read_to_string(&mut count)?;
        Ok(count.trim().parse()?)
    }

    /// Fails all its calls, present and future. Only this frees a killed process whose request the
    /// server has read. The connection need not exist any more.
    pub fn abort(&self) -> Result<()> {
        match self.file("abort", OFlags::WRONLY).and_then(|file| rustix::io::write(file, b"1")) {
            Ok(_) | Err(Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn file(&self, name: &str, access: OFlags) -> rustix::io::Result<OwnedFd> {
        rustix::fs::openat(&self.0, name, access | OFlags::CLOEXEC, Mode::empty())
    }
}

/// Notices new requests on a connection, and takes none of them.
///
/// The device is always writable, and the kernel wakes its pollers at each request. So an
/// edge-triggered poll for writing fires even if the server has read the request meanwhile.
pub struct Arrivals(OwnedFd);

impl Arrivals {
    pub fn from_now(device: &OwnedFd) -> io::Result<Self> {
        let arrivals = Self(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let flags = epoll::EventFlags::OUT | epoll::EventFlags::ET;
        epoll::add(&arrivals.0, device, epoll::EventData::new_u64(0), flags)?;
        arrivals.take()?;
        Ok(arrivals)
    }

    /// Tells whether a request has come since this was last asked.
    pub fn take(&self) -> io::Result<bool> {
        let mut events = [MaybeUninit::uninit()];
        Ok(!epoll::wait(&self.0, &mut events, Some(&Timespec::default()))?.0.is_empty())
    }

    /// Waits for a request.
    pub async fn first(self) -> io::Result<()> {
        super::readable(self.0)?.readable().await.map(drop)
    }
}
