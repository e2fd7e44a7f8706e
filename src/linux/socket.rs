//! Unix sockets at paths of any length.
//!
//! A socket address holds 107 bytes, which a path in a pod's folder exceeds. Such a socket is
//! reached through a descriptor instead.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::fd_path;

/// Connects to the socket at `path`. Blocks while the listener's backlog is full.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    if fits(path) {
        return UnixStream::connect(path);
    }
    let socket = open(path)?;
    UnixStream::connect(fd_path(&socket))
}

/// Connects to the socket at `path`. Fails with `WouldBlock` while the listener's backlog is full.
pub async fn connect_async(path: &Path) -> io::Result<tokio::net::UnixStream> {
    if fits(path) {
        return tokio::net::UnixStream::connect(path).await;
    }
    let socket = open(path)?;
    tokio::net::UnixStream::connect(fd_path(&socket)).await
}

/// Listens on a new socket at `path`. Fails with `AddrInUse` if `path` exists.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    if fits(path) {
        return UnixListener::bind(path);
    }
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let folder = open(&parent.join("."))?;
    let short = fd_path(&folder).join(name);
    if fits(&short) {
        return UnixListener::bind(short);
    }
    // The name alone is too long, so the socket is made under another.
    let draft = format!(".draft-{}", uuid::Uuid::new_v4().simple());
    let listener = UnixListener::bind(fd_path(&folder).join(&draft))?;
    let linked = rustix::fs::linkat(&folder, &draft, &folder, name, AtFlags::empty());
    rustix::fs::unlinkat(&folder, &draft, AtFlags::empty())?;
    linked.map_err(|errno| if errno == Errno::EXIST { Errno::ADDRINUSE } else { errno })?;
    Ok(listener)
}

/// As [`listen`], in the place of a socket that an earlier process has left.
pub fn listen_anew(path: &Path) -> io::Result<UnixListener> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => listen(path),
    }
}

/// The file that a Unix socket is bound to, wherever that is by now, opened as a path.
pub fn bound_file(socket: BorrowedFd) -> io::Result<OwnedFd> {
    const SIOCUNIXFILE: u32 = 0x89e0;
    // SAFETY: the request takes no argument.
    match unsafe { libc::ioctl(socket.as_raw_fd(), SIOCUNIXFILE as _) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and nothing else owns it.
        file => Ok(unsafe { OwnedFd::from_raw_fd(file) }),
    }
}

fn fits(path: &Path) -> bool {
    SocketAddr::from_pathname(path).is_ok()
}

fn open(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[tokio::test]
    async fn paths_of_any_length_work_alike() {
        for (folder, name) in [(1, 1), (200, 1), (1, 90), (1, 255), (255, 255)] {
            let scratch = tempfile::tempdir().unwrap();
            let folder = scratch.path().join("f".repeat(folder));
            let path = folder.join("n".repeat(name));
            assert_eq!(listen(&path).unwrap_err().kind(), io::ErrorKind::NotFound);
            std::fs::create_dir(&folder).unwrap();
            assert_eq!(connect(&path).unwrap_err().kind(), io::ErrorKind::NotFound);

            let listener = listen(&path).unwrap();
            connect(&path).unwrap().write_all(b"hello").unwrap();
            let mut heard = String::new();
            listener.accept().unwrap().0.read_to_string(&mut heard).unwrap();
            assert_eq!(heard, "hello");
            connect_async(&path).await.unwrap();

            assert_eq!(listen(&path).unwrap_err().kind(), io::ErrorKind::AddrInUse);
            assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
        }
    }
}
