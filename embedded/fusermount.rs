//! The `fusermount` shim: it gets a FUSE descriptor from the driver, and passes it to the caller.
//!
//! The mount point in the arguments is ignored. The driver mounts the pod's one volume.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::driver::Driver;
use crate::protocol::Message;
use crate::{socket, sys};

pub fn main(arguments: &[OsString]) -> io::Result<()> {
    let options = mount_options(arguments);
    let mut arguments = arguments.iter().map(|argument| argument.to_string_lossy());
    let mut caller = std::env::var("_FUSE_COMMFD").ok();
    while let Some(argument) = arguments.next() {
        match &*argument {
            "--" => break,
            "-o" | "--options" => drop(arguments.next()),
            // libfuse asks again without it.
            "--sync-init" => std::process::exit(1),
            "--comm-fd" => caller = arguments.next().map(String::from),
            // Only the driver unmounts.
            "--unmount" | "--auto-unmount" => return Ok(()),
            "-V" | "--version" => {
                println!("fusermount3 version: 3.0.0");
                return Ok(());
            }
            other if other.starts_with("-o") || other.starts_with("--") => {}
            flags if flags.starts_with('-') && flags.contains(['u', 'U']) => return Ok(()),
            _ => {}
        }
    }
    let caller = caller.and_then(|number| number.parse().ok()).ok_or_else(|| {
        io::Error::other("_FUSE_COMMFD is not set; this utility needs `mode: Privileged`")
    })?;
    let device = mount(options)?;
    socket::send(caller, &[0], Some(device.as_fd()))
}

/// `premount NUMBER COMMAND...` becomes a utility whose mount point is `/dev/fd/NUMBER`.
pub fn premount(arguments: &[OsString]) -> io::Result<()> {
    let [number, program, arguments @ ..] = arguments else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let number = number.to_string_lossy().parse().map_err(io::Error::other)?;
    sys::bequeath(mount(mount_options(arguments))?, number)?;
    let error = Command::new(program).args(arguments).exec();
    Err(io::Error::other(format!("cannot run {}: {error}", program.display())))
}

/// Joins the values of all `-o` flags.
fn mount_options(arguments: &[OsString]) -> String {
    let mut options = Vec::new();
    let mut arguments = arguments.iter().map(|argument| argument.to_string_lossy());
    while let Some(argument) = arguments.next() {
        match &*argument {
            "-o" | "--options" => options.extend(arguments.next().map(String::from)),
            other => options.extend(other.strip_prefix("-o").map(String::from)),
        }
    }
    options.join(",")
}

fn mount(options: String) -> io::Result<OwnedFd> {
    let request = Message::Mount(options);
    loop {
        match Driver::connect() {
            Ok(driver) => {
                driver.send(&request, None);
                match driver.receive() {
                    Some((Some(Message::Mounted), Some(device))) => return Ok(device),
                    Some((Some(Message::Refused(reason)), _)) => {
                        return Err(io::Error::other(reason));
                    }
                    Some(_) => return Err(io::Error::other("the driver sent no descriptor")),
                    None => {}
                }
            }
            Err(absent) if absent.cause.kind() == io::ErrorKind::PermissionDenied => {
                let cure = "see whether AppArmor or SELinux confines fusermount on this node";
                let cause = absent.cause;
                return Err(io::Error::other(format!("cannot call the driver: {cause}; {cure}")));
            }
            Err(absent) => drop(sys::ready(absent.fd(), absent.patience())?),
        }
    }
}
