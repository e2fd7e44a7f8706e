//! Telling systemd what a service is doing.

use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::log::OrLog;

/// The variable that names systemd's socket. Children must not get it.
pub const NOTIFY_SOCKET: &str = "NOTIFY_SOCKET";

/// Says `ready` on stdout, and to systemd if it asks.
pub fn announce_ready() {
    writeln!(io::stdout(), "ready").or_debug("print to stdout");
    notify("READY=1").or_warn("tell systemd that mountlet is ready");
}

/// Sends lines such as `STATUS=serving`, if this process is a service that may.
pub fn notify(lines: &str) -> io::Result<()> {
    let Some(name) = std::env::var_os(NOTIFY_SOCKET) else { return Ok(()) };
    let address = match name.as_encoded_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(name)?,
    };
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.send_to_addr(lines.as_bytes(), &address).map(drop)
}
