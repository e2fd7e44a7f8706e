//! Unix packet sockets. A packet can carry a descriptor.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Mode};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{fd_path, mount, readable};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 16;

/// Replaces the socket `name` by a rename, so that it takes calls as soon as it can be seen.
pub fn listen(folder: &Path, name: &str, mode: u32) -> io::Result<OwnedFd> {
    let (folder, draft, socket) = (mount::open_path(folder)?, ".draft", new_socket()?);
    // There is mostly none. If one stays, the bind says so.
    let _ = rustix::fs::unlinkat(&folder, draft, AtFlags::empty());
    rustix::net::bind(&socket, &SocketAddrUnix::new(fd_path(&folder).join(draft))?)?;
    rustix::net::listen(&socket, BACKLOG)?;
    rustix::fs::chmodat(&folder, draft, Mode::from_raw_mode(mode), AtFlags::empty())?;
    rustix::fs::renameat(&folder, draft, &folder, name)?;
    Ok(socket)
}

/// Returns two connected sockets that block. Each can send `buffer` bytes before the other reads.
pub fn pair(buffer: Option<usize>) -> io::Result<[OwnedFd; 2]> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    let ends = <[_; 2]>::from(rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?);
    if let Some(bytes) = buffer {
        ends.iter().try_for_each(|end| sockopt::set_socket_send_buffer_size_force(end, bytes))?;
    }
    Ok(ends)
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}

pub struct Listener(AsyncFd<OwnedFd>);

impl Listener {
    /// Replaces the socket `name`. Whoever can enter `folder` may connect.
    pub fn replace(folder: &Path, name: &str) -> io::Result<Self> {
        Ok(Self(readable(listen(folder, name, 0o666)?)?))
    }

    pub async fn accept(&self) -> io::Result<Socket> {
        let accept = |listener: &OwnedFd| Ok(rustix::net::accept_with(listener, FLAGS)?);
        Ok(Socket(readable(self.0.async_io(Interest::READABLE, accept).await?)?))
    }
}

pub struct Socket(AsyncFd<OwnedFd>);

impl Socket {
    pub fn connect(folder: &Path, name: &str) -> io::Result<Self> {
        let (folder, socket) = (mount::open_path(folder)?, new_socket()?);
        rustix::net::connect(&socket, &SocketAddrUnix::new(fd_path(&folder).join(name))?)?;
        Ok(Self(readable(socket)?))
    }

    /// Sends a packet, with `fd` if there is one. It fails rather than wait for a peer that does
    /// not read.
    pub fn send(&self, packet: &[u8], fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        if fd.is_some() {
            rights.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
        }
        rustix::net::sendmsg(&self.0, &[IoSlice::new(packet)], &mut rights, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Receives a packet, and returns its length and descriptor. The length is 0 once the peer has
    /// gone.
    pub async fn receive(&self, packet: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
        self.0.async_io(Interest::READABLE, |socket| receive(socket, packet)).await
    }
}

/// As [`Socket::receive`], for any socket.
pub fn receive(socket: &OwnedFd, packet: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(packet)];
    let got = rustix::net::recvmsg(socket, buffers, &mut rights, RecvFlags::CMSG_CLOEXEC)?;
    let fd = rights.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    Ok((got.bytes, fd))
}
