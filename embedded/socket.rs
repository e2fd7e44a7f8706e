//! Packet sockets, and descriptors sent over them.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use crate::sys::{O_CLOEXEC, checked};

const AF_UNIX: u16 = 1;
const SOCK_SEQPACKET: c_int = 5;
const SOL_SOCKET: c_int = 1;
const SCM_RIGHTS: c_int = 1;
const MSG_NOSIGNAL: c_int = 0x4000;
const MSG_CMSG_CLOEXEC: c_int = 0x4000_0000;

#[repr(C)]
struct Address {
    family: u16,
    path: [u8; 108],
}

#[repr(C)]
struct Buffer {
    start: *mut c_void,
    length: usize,
}

/// A `cmsghdr` with one descriptor.
#[repr(C)]
struct Rights {
    length: usize,
    level: c_int,
    kind: c_int,
    fd: c_int,
}

const RIGHTS_LENGTH: usize = std::mem::offset_of!(Rights, fd) + size_of::<c_int>();

#[repr(C)]
struct Header<'a> {
    name: usize,
    name_length: u32,
    buffer: &'a mut Buffer,
    buffers: usize,
    rights: &'a mut Rights,
    rights_length: usize,
    flags: c_int,
}

impl<'a> Header<'a> {
    fn new(buffer: &'a mut Buffer, rights: &'a mut Rights, rights_length: usize) -> Self {
        Self { name: 0, name_length: 0, buffer, buffers: 1, rights, rights_length, flags: 0 }
    }
}

unsafe extern "C" {
    safe fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    #[link_name = "connect"]
    fn connect_to(fd: c_int, address: &Address, length: u32) -> c_int;
    fn sendmsg(fd: c_int, header: &Header<'_>, flags: c_int) -> isize;
    fn recvmsg(fd: c_int, header: &mut Header<'_>, flags: c_int) -> isize;
}

pub fn connect(path: &str) -> io::Result<OwnedFd> {
    let mut address = Address { family: AF_UNIX, path: [0; 108] };
    address.path[..path.len()].copy_from_slice(path.as_bytes());
    let fd = checked(socket(AF_UNIX.into(), SOCK_SEQPACKET | O_CLOEXEC, 0))?;
    // SAFETY: the new descriptor has no other owner, and the length is that of `address`.
    unsafe {
        let socket = OwnedFd::from_raw_fd(fd);
        checked(connect_to(fd, &address, size_of::<Address>() as u32))?;
        Ok(socket)
    }
}

pub fn send(socket: RawFd, bytes: &[u8], fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut buffer = Buffer { start: bytes.as_ptr().cast_mut().cast(), length: bytes.len() };
    let number = fd.map_or(-1, |fd| fd.as_raw_fd());
    let mut rights =
        Rights { length: RIGHTS_LENGTH, level: SOL_SOCKET, kind: SCM_RIGHTS, fd: number };
    let header = Header::new(&mut buffer, &mut rights, fd.map_or(0, |_| RIGHTS_LENGTH));
    // SAFETY: the header describes `bytes` and `rights`, which the call only reads.
    checked(unsafe { sendmsg(socket, &header, MSG_NOSIGNAL) } as c_int).map(drop)
}

/// Receives a packet, and returns its length and descriptor. The length is 0 once the other side
/// has gone.
pub fn receive(socket: RawFd, bytes: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut buffer = Buffer { start: bytes.as_mut_ptr().cast(), length: bytes.len() };
    let mut rights = Rights { length: 0, level: 0, kind: 0, fd: -1 };
    let mut header = Header::new(&mut buffer, &mut rights, RIGHTS_LENGTH);
    // SAFETY: the header describes `bytes` and `rights`, and the call writes within them.
    let length = checked(unsafe { recvmsg(socket, &mut header, MSG_CMSG_CLOEXEC) } as c_int)?;
    let has_fd = rights.kind == SCM_RIGHTS && rights.fd >= 0;
    // SAFETY: the kernel has just made this descriptor for this process.
    Ok((length as usize, has_fd.then(|| unsafe { OwnedFd::from_raw_fd(rights.fd) })))
}
