//! Starting the pods' name server, finding it again, and ending it. `dns` is its other side.

use std::io::{Read, Write};
use std::net::{SocketAddrV4, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::container::ParentCgroup;
use crate::dns;
use crate::linux::{remove, socket};
use crate::log::OrLog;

/// Its port on the bridge. The host may have a name server of its own on 53.
pub const PORT: u16 = 15353;

/// Calls the server behind `path`, after starting it on `address` if there is none. Blocks.
pub fn connect(path: &Path, address: SocketAddrV4, cgroup: &ParentCgroup) -> Result<UnixStream> {
    if let Ok(stream) = socket::connect(path) {
        return Ok(stream);
    }
    let cannot_listen = || format!("cannot listen on {address}");
    let udp = UdpSocket::bind(address).with_context(cannot_listen)?;
    let tcp = TcpListener::bind(address).with_context(cannot_listen)?;
    let listener = socket::listen_anew(path)?;
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command.arg0(dns::PROGRAM).env_clear().current_dir("/").process_group(0);
    command.stdin(OwnedFd::from(listener)).stdout(OwnedFd::from(udp)).stderr(OwnedFd::from(tcp));
    let mut server = command.spawn().context("cannot start the name server")?;
    server
        .id()
        .map_or(Ok(()), |pid| cgroup.take_in(pid))
        .or_warn("keep the name server with the pods");
    tokio::spawn(async move { server.wait().await });
    Ok(socket::connect(path)?)
}

/// Ends the server, if there is one.
pub fn stop(path: &Path) -> Result<()> {
    if let Ok(mut server) = socket::connect(path) {
        server.set_read_timeout(Some(Duration::from_secs(5)))?;
        let ended = server.write_all(b"\n").and_then(|()| server.read_to_end(&mut Vec::new()));
        ended.or_debug("see the name server end");
    }
    remove::tree(path)
}
