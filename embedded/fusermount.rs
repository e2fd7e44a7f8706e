//! The `fusermount` shim: it gets a FUSE descriptor from the driver, and passes it to the caller.
//!
//! The mount point in the arguments is ignored. The driver mounts the pod's one volume.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use crate::driver::Driver;
use crate::protocol::Message;
use crate::{socket, sys};

pub fn main(arguments: &[OsString]) -> io::Result<()> {
    let mut options = Vec::new();
    let mut arguments = arguments.iter().map(|argument| argument.to_string_lossy());
    let mut caller = std::env::var("_FUSE_COMMFD").ok();
    while let Some(argument) = arguments.next() {
        match &*argument {
            "--" => break,
            "-o" | "--options" => options.extend(arguments.next().map(String::from)),
            "--comm-fd" => caller = arguments.next().map(String::from),
            // Only the driver unmounts.
            "--unmount" | "--auto-unmount" => return Ok(()),
            "-V" | "--version" => {
                println!("fusermount3 version: 3.0.0");
                return Ok(());
            }
            joined if joined.starts_with("-o") => options.push(joined[2..].to_owned()),
            long if long.starts_with("--") => {}
            flags if flags.starts_with('-') && flags.contains(['u', 'U']) => return Ok(()),
            _ => {}
        }
    }
    let caller = caller.and_then(|number| number.parse().ok()).ok_or_else(|| {
        io::Error::other("_FUSE_COMMFD is not set; this utility needs `mode: Privileged`")
    })?;
    let device = mount(options.join(","))?;
    socket::send(caller, &[0], Some(device.as_fd()))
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
            Err(absent) => drop(sys::ready(absent.fd(), absent.patience())?),
        }
    }
}
