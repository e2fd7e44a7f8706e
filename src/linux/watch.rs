//! Waiting for a file to appear.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::unix::AsyncFd;

use crate::log::OrLog;

/// Notices the next step towards a path's existence or change.
pub struct PathWatch(Option<AsyncFd<OwnedFd>>);

impl PathWatch {
    /// Watches the deepest folder above `path` that exists.
    pub fn new(path: &Path) -> io::Result<Self> {
        let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let events = WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::CLOSE_WRITE;
        let mut folders = path.ancestors().skip(1);
        if !folders.any(|folder| inotify::add_watch(&watcher, folder, events).is_ok()) {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Self(Some(super::readable(watcher)?)))
    }

    pub async fn changed(&self) {
        if let Some(watcher) = &self.0 {
            watcher.readable().await.or_debug("watch a path");
        }
    }
}

impl Drop for PathWatch {
    /// Closes the watch on another thread. The close waits some milliseconds for the kernel, which
    /// nobody else should have to.
    fn drop(&mut self) {
        let watcher = self.0.take().map(AsyncFd::into_inner);
        tokio::task::spawn_blocking(move || drop(watcher));
    }
}
