//! Unix packet sockets. A packet can carry a descriptor.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Mode};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{fd_path, mount, readable};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 16;

pub struct Listener(AsyncFd<OwnedFd>);

impl Listener {
    /// Replaces the socket `name` by a rename, so that it takes calls as soon as it can be seen.
    /// Whoever can enter `folder` may connect.
    pub fn replace(folder: &Path, name: &str) -> io::Result<Self> {
        let (folder, draft) = (mount::open_path(folder)?, ".draft");
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        // There is mostly none. If one stays, the bind says so.
        let _ = rustix::fs::unlinkat(&folder, draft, AtFlags::empty());
        rustix::net::bind(&socket, &SocketAddrUnix::new(fd_path(&folder).join(draft))?)?;
        rustix::net::listen(&socket, BACKLOG)?;
        rustix::fs::chmodat(&folder, draft, Mode::from_raw_mode(0o666), AtFlags::empty())?;
        rustix::fs::renameat(&folder, draft, &folder, name)?;
        Ok(Self(readable(socket)?))
    }

    pub async fn accept(&self) -> io::Result<Socket> {
        let accept = |listener: &OwnedFd| Ok(rustix::net::accept_with(listener, FLAGS)?);
        Ok(Socket(readable(self.0.async_io(Interest::READABLE, accept).await?)?))
    }
}

pub struct Socket(AsyncFd<OwnedFd>);

impl Socket {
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
        let receive = |socket: &OwnedFd| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut rights = RecvAncillaryBuffer::new(&mut space);
            let buffers = &mut [IoSliceMut::new(packet)];
            let got = rustix::net::recvmsg(socket, buffers, &mut rights, RecvFlags::CMSG_CLOEXEC)?;
            let fd = rights.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
                _ => None,
            });
            Ok((got.bytes, fd))
        };
        self.0.async_io(Interest::READABLE, receive).await
    }
}
