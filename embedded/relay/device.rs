//! The kernel's end of the connection.

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use crate::fuse::Kernel;
use crate::sys;
use crate::thread_status::ThreadStatus;

/// How many notifications may wait. Further ones are dropped.
const MOST_NOTIFICATIONS: usize = 4096;

#[derive(Clone)]
pub struct Device {
    file: Arc<File>,
    /// The way to a thread that writes notifications. Most utilities send none.
    notifier: OnceCell<SyncSender<Vec<u8>>>,
}

impl Device {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        sys::set_nonblocking(&fd)?;
        Ok(Self { file: Arc::new(fd.into()), notifier: OnceCell::new() })
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Kernel for Device {
    fn reply(&mut self, message: &[u8]) -> bool {
        (&*self.file).write(message).is_ok()
    }

    fn notify(&mut self, message: Vec<u8>) {
        let notifier = self.notifier.get_or_init(|| {
            let (sender, messages) = mpsc::sync_channel::<Vec<u8>>(MOST_NOTIFICATIONS);
            let file = Arc::clone(&self.file);
            let write_all = move || messages.iter().for_each(|it| drop((&*file).write(&it)));
            // Without the thread, notifications are dropped, and caches expire in their own time.
            let _ = thread::Builder::new().spawn(write_all);
            sender
        });
        // As above.
        let _ = notifier.try_send(message);
    }

    fn is_dying(&mut self, pid: u32) -> bool {
        // The relay's working folder is a `/proc`.
        ThreadStatus::read(pid.to_string()).is_killed()
    }
}
