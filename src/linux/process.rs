//! What `/proc` says of other processes. Nothing here waits for a file system that they use.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Statx, StatxFlags};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::DeviceId;
use super::{fd_path, socket};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process(pub i32);

pub const HAS_OPEN: &str = "has open";
pub const HAS_MAPPED: &str = "has mapped";

/// A file that a process keeps in use.
#[derive(PartialEq)]
pub struct Use {
    /// How it uses the file, such as "has open".
    pub how: &'static str,
    pub path: PathBuf,
}

impl Process {
    pub fn own() -> Self {
        Self(rustix::process::getpid().as_raw_nonzero().get())
    }

    /// Returns all processes, lowest id first.
    pub fn all() -> Vec<Self> {
        Self::in_folder("/proc".as_ref()).unwrap_or_default()
    }

    /// Returns the processes in `/proc`, or the threads in a process's `task`, lowest id first.
    pub fn in_folder(folder: &Path) -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        for entry in fs::read_dir(folder)? {
            all.extend(entry?.file_name().to_str().and_then(|name| name.parse().ok()).map(Self));
        }
        all.sort_unstable();
        Ok(all)
    }

    pub fn file(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    pub fn command(self) -> String {
        let name = fs::read(self.file("comm")).unwrap_or_default();
        String::from_utf8_lossy(name.trim_ascii_end()).into_owned()
    }

    /// The inode number of its namespace of one kind, such as `mnt`. A kernel thread, like a
    /// process that has ended, gives `NotFound`.
    pub fn namespace(self, kind: &str) -> io::Result<u64> {
        self.file("exe").read_link()?;
        self.namespace_link(kind)
    }

    /// As [`Process::namespace`], also for a kernel thread.
    pub fn namespace_link(self, kind: &str) -> io::Result<u64> {
        let link = self.file("ns").join(kind).read_link()?;
        let number = link.to_str().and_then(|link| link.split(['[', ']']).nth(1)?.parse().ok());
        number.ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// Where its `/` is in its mount namespace, which is elsewhere only after a `chroot`.
    pub fn root(self) -> PathBuf {
        self.file("root").read_link().unwrap_or_else(|_| "/".into())
    }

    pub fn variable(self, name: &str) -> Option<String> {
        let environment = fs::read(self.file("environ")).ok()?;
        let mut entries = environment.split(|&byte| byte == 0);
        let value = entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some(String::from_utf8_lossy(value).into_owned())
    }

    /// What it uses of the file system `device`, whose mounts are those that `is_mount` accepts.
    /// Neither test is enough: a detached mount is in no table, and btrfs has many devices.
    pub fn uses(self, device: DeviceId, is_mount: impl Fn(u64) -> bool) -> Vec<Use> {
        let own = [("has its root at", "root"), ("works in", "cwd"), ("runs", "exe")];
        let open: Vec<PathBuf> = self.open_files().collect();
        let links = own.into_iter().map(|(how, name)| (how, self.file(name)));
        let links = links.chain(open.iter().map(|link| (HAS_OPEN, link.clone())));
        let lies_there = |link: &Path| {
            cached_status(link)
                .is_ok_and(|it| DeviceId::of(&it) == device || is_mount(it.stx_mnt_id))
        };
        let as_use = |how, link: &Path| {
            lies_there(link).then_some(())?;
            Some(Use { how, path: link.read_link().ok()? })
        };
        let mut uses: Vec<_> = links.filter_map(|(how, link)| as_use(how, &link)).collect();
        let sockets = self.socket_files(&open);
        uses.extend(sockets.filter_map(|file| as_use("has a socket at", &fd_path(&file))));
        uses.dedup();
        for path in self.mapped_files(device) {
            if !uses.iter().any(|known| known.path == path) {
                uses.push(Use { how: HAS_MAPPED, path });
            }
        }
        uses
    }

    /// Tells whether it works in the file system `device`, or has a file of it open or mapped.
    pub fn has_files_on(self, device: DeviceId) -> bool {
        let lies_there =
            |link: PathBuf| cached_status(&link).is_ok_and(|it| DeviceId::of(&it) == device);
        self.open_files().chain([self.file("cwd")]).any(lies_there)
            || !self.mapped_files(device).is_empty()
    }

    fn open_files(self) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(self.file("fd")).into_iter().flatten().flatten().map(|entry| entry.path())
    }

    /// The files that the Unix sockets among `open` are bound to. Needs root and Linux 5.6.
    fn socket_files(self, open: &[PathBuf]) -> impl Iterator<Item = OwnedFd> {
        let pidfd = Pid::from_raw(self.0).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        // Taking a copy of a network socket would move it into this process's traffic class.
        open.iter().filter(|link| is_unix_socket(link)).filter_map(move |link| {
            let number = link.file_name()?.to_str()?.parse().ok()?;
            let socket = pidfd_getfd(pidfd.as_ref()?, number, PidfdGetfdFlags::empty()).ok()?;
            socket::bound_file(socket.as_fd()).ok()
        })
    }

    fn mapped_files(self, DeviceId { major, minor }: DeviceId) -> Vec<PathBuf> {
        let device = format!("{major:02x}:{minor:02x}");
        let maps = fs::read(self.file("maps")).unwrap_or_default();
        let file = |line: &[u8]| {
            let mut fields = line.splitn(6, |&byte| byte == b' ');
            (fields.nth(3)? == device.as_bytes()).then_some(())?;
            let path = fields.nth(1)?.trim_ascii_start();
            Some(OsStr::from_bytes(path).into())
        };
        maps.split(|&byte| byte == b'\n').filter_map(file).collect()
    }
}

/// With no field asked for, even a FUSE mount that is closed to root answers.
fn cached_status(link: &Path) -> rustix::io::Result<Statx> {
    rustix::fs::statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())
}

fn is_unix_socket(link: &Path) -> bool {
    let mut protocol = [0; 32];
    // Only a socket is sure to answer at once.
    link.read_link().is_ok_and(|target| target.as_os_str().as_bytes().starts_with(b"socket:"))
        && rustix::fs::getxattr(link, "system.sockprotoname", &mut protocol).is_ok()
        && protocol.starts_with(b"UNIX")
}
