//! The FUSE device: mounting with it, and answering in place of a server that has died.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::MountFlags;

use super::process::Process;
use super::{DeviceId, detached};
use crate::fuse::wire::{Reply, in_header, opcode};
use crate::log::OrLog;

const DEVICE_NUMBER: DeviceId = DeviceId { major: 10, minor: 229 };
const NOTIFY_RESEND: i32 = 7;
const USUAL_READAHEAD_KIB: usize = 128;
/// The first size of the buffer for requests. The kernel refuses a buffer that could not take the
/// largest write that the server asked for.
const USUAL_BUFFER: usize = (1 << 20) + (8 << 10);
const LARGEST_BUFFER: usize = 512 << 20;

/// Mounts a new connection for root, and returns its descriptor. Calls wait until a server reads
/// from that. `options` are more of the kernel's.
pub fn mount(
    source: &str,
    subtype: &str,
    target: &Path,
    flags: MountFlags,
    options: &[String],
) -> Result<OwnedFd> {
    let device = rustix::fs::open("/dev/fuse", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
        .context("cannot open /dev/fuse; run `modprobe fuse` on the host")?;
    let own = format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd());
    let options = CString::new([&[own], options].concat().join(","))?;
    rustix::mount::mount(source, target, format!("fuse.{subtype}"), flags, options.as_c_str())
        .with_context(|| format!("cannot mount FUSE on {}", target.display()))?;
    Ok(device)
}

/// Rounds the kernel's readahead up to a whole number of reads of this size, unless the server has
/// asked for less than the usual. Call it after INIT, which lowers the value.
pub fn round_readahead_up(device: DeviceId, read_size: usize) -> io::Result<()> {
    let setting = format!("/sys/class/bdi/{device}/read_ahead_kb");
    if std::fs::read_to_string(&setting)?.trim() != USUAL_READAHEAD_KIB.to_string() {
        return Ok(());
    }
    std::fs::write(setting, USUAL_READAHEAD_KIB.next_multiple_of(read_size >> 10).to_string())
}

pub fn is_fuse(fs_type: &str) -> bool {
    matches!(fs_type.split('.').next(), Some("fuse" | "fuseblk"))
}

/// Whether a descriptor from a pod really is the FUSE device.
pub fn is_device(fd: &OwnedFd) -> bool {
    detached::cached_status(fd).is_ok_and(|status| {
        FileType::from_raw_mode(status.stx_mode.into()) == FileType::CharacterDevice
            && DeviceId { major: status.stx_rdev_major, minor: status.stx_rdev_minor }
                == DEVICE_NUMBER
    })
}

/// Queues again what the dead server had read and not answered. Needs Linux 6.9.
pub fn resend(device: &OwnedFd) -> io::Result<()> {
    reply(device, 0, NOTIFY_RESEND)
}

pub struct Request {
    opcode: u32,
    unique: u64,
    /// The calling thread, as the process that made the mount numbers it.
    pub caller: Process,
}

impl Request {
    /// Takes up to `most` requests. Fails with `WouldBlock` if there is none, and with ENODEV once
    /// the file system is gone.
    pub fn take(device: &OwnedFd, most: usize) -> io::Result<Vec<Self>> {
        // Whoever else has the descriptor can change this at any time.
        rustix::fs::fcntl_setfl(device, OFlags::NONBLOCK)?;
        let mut buffer = vec![0; USUAL_BUFFER];
        let mut requests = Vec::new();
        while requests.len() < most {
            match rustix::io::read(device, &mut buffer) {
                Ok(_) => requests.push(Self::parse(&buffer)),
                Err(Errno::INVAL) if buffer.len() < LARGEST_BUFFER => {
                    buffer = vec![0; buffer.len() * 2];
                }
                Err(errno) if requests.is_empty() => return Err(errno.into()),
                Err(_) => break,
            }
        }
        Ok(requests)
    }

    fn parse(header: &[u8]) -> Self {
        let caller = Process(in_header::PID.get(header).cast_signed());
        Self {
            opcode: in_header::OPCODE.get(header),
            unique: in_header::UNIQUE.get(header),
            caller,
        }
    }

    /// Whether the caller may have come by a path, rather than by a file that was open before.
    pub fn may_be_by_path(&self) -> bool {
        use opcode::{FLUSH, FSYNC, READ, READDIR, READDIRPLUS, WRITE};
        self.verdict() == Some(Errno::STALE.raw_os_error())
            && !matches!(self.opcode, READ | WRITE | FSYNC | FLUSH | READDIR | READDIRPLUS)
    }

    /// Answers the request in place of the server, mostly with ESTALE. On that, the kernel walks
    /// the caller's path once more, and finds what is mounted there now.
    pub fn refuse(&self, device: &OwnedFd) {
        if let Some(errno) = self.verdict() {
            // This fails if the caller has been killed meanwhile.
            reply(device, self.unique, -errno).or_debug("refuse a FUSE request");
        }
    }

    fn verdict(&self) -> Option<i32> {
        match self.opcode {
            opcode::FORGET | opcode::BATCH_FORGET | opcode::INTERRUPT => None,
            opcode::RELEASE | opcode::RELEASEDIR | opcode::DESTROY => Some(0),
            // A `close` that succeeded would say that the data has been stored.
            opcode::FLUSH => Some(Errno::IO.raw_os_error()),
            _ => Some(Errno::STALE.raw_os_error()),
        }
    }
}

fn reply(device: &OwnedFd, unique: u64, error: i32) -> io::Result<()> {
    rustix::io::write(device, &Reply::empty().into_message(unique, error))?;
    Ok(())
}
