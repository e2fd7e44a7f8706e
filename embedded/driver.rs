//! The connection from a mounter pod to the driver, which may be restarted at any time.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use crate::protocol::{DEVICE, FOLDER, MAX_PACKET, Message, SOCKET};
use crate::{socket, sys};

/// How often to look for the driver, if the user has no inotify instance to spare.
const BLIND_PAUSE: Duration = Duration::from_secs(1);

/// The folder that the driver shows to the supervisor.
pub static POD_DIR: LazyLock<String> = LazyLock::new(|| {
    let named = Path::new(DEVICE).is_file().then(|| std::fs::read_to_string(DEVICE).ok());
    named.flatten().filter(|it| it.starts_with('/')).unwrap_or_else(|| FOLDER.to_owned())
});

pub fn is_in_pod() -> bool {
    *POD_DIR == FOLDER
}

pub struct Driver(OwnedFd);

/// A driver that could not be reached. It tells when it is worth trying again.
pub struct Absent {
    watch: Option<OwnedFd>,
    pub cause: io::Error,
}

impl Driver {
    pub fn connect() -> Result<Self, Absent> {
        let connect = || socket::connect(&format!("{}/{SOCKET}", *POD_DIR)).map(Self);
        connect().or_else(|_| {
            // The driver renames its socket into place. It may have done so before the watch began.
            let watch = sys::watch_arrivals(&POD_DIR).ok();
            connect().map_err(|cause| Absent { watch, cause })
        })
    }

    pub fn send(&self, message: &Message, fd: Option<BorrowedFd<'_>>) {
        // The next `receive` reports it.
        let _ = socket::send(self.0.as_raw_fd(), &message.encode(), fd);
    }

    /// Receives a message and its descriptor, or returns `None` once the driver has gone. The
    /// message is `None` if it is one that only a later driver knows.
    pub fn receive(&self) -> Option<(Option<Message>, Option<OwnedFd>)> {
        let mut packet = [0; MAX_PACKET];
        let (length, fd) = socket::receive(self.0.as_raw_fd(), &mut packet).ok()?;
        (length > 0).then(|| (Message::decode(&packet[..length]), fd))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Absent {
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.watch.as_ref().map(AsFd::as_fd)
    }

    pub fn patience(&self) -> Option<Duration> {
        self.watch.is_none().then_some(BLIND_PAUSE)
    }
}
