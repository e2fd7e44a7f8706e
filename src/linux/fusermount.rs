//! The host's `fusermount3`, which mounts FUSE for a user other than root.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::fs::Access;

use super::{find_program, packet};

pub fn find() -> Result<PathBuf> {
    let found = ["fusermount3", "fusermount"].iter().find_map(|it| find_program(it.as_ref()));
    found.context("a mount without root needs fusermount3; install the package fuse3, or use sudo")
}

/// Mounts a new connection, and returns its descriptor.
pub fn mount(point: &Path, options: &str) -> Result<OwnedFd> {
    let program = find()?;
    let status = program.metadata()?;
    let is_setuid = status.uid() == 0 && status.mode() & libc::S_ISUID != 0;
    let is_open = rustix::fs::access("/dev/fuse", Access::READ_OK | Access::WRITE_OK).is_ok();
    let [own_end, its_end] = packet::pair(None)?;
    run(&["-o", options], point, its_end.into()).with_context(|| match (is_setuid, is_open) {
        (_, false) => {
            "a mount without root needs a /dev/fuse that is open to all (mode 666)".to_owned()
        }
        (false, _) => format!("a mount without root needs {} to be setuid root", program.display()),
        _ => "a mount without root was refused".to_owned(),
    })?;
    packet::receive(&own_end, &mut [0])?.1.context("fusermount3 has sent no descriptor")
}

/// Unmounts, unless the mount is in use.
pub fn unmount(point: &Path) -> Result<()> {
    run(&["-u"], point, Stdio::null())
}

/// Unmounts, also if the mount is in use.
pub fn detach(point: &Path) -> Result<()> {
    run(&["-u", "-z"], point, Stdio::null())
}

fn run(flags: &[&str], point: &Path, socket: Stdio) -> Result<()> {
    let mut command = Command::new(find()?);
    command.args(flags).args([OsStr::new("--"), point.as_os_str()]);
    let output = command.env("_FUSE_COMMFD", "0").stdin(socket).output();
    let output = output.context("cannot run fusermount3")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
