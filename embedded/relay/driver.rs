//! The relay's line to the driver, which may be restarted at any time and then calls again.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;

use crate::protocol::{MAX_PACKET, Message};
use crate::socket;
use crate::sys::{self, POLLIN, POLLOUT, PollFd};

/// How many losses are kept for a driver that is away, or slow. The rest are counted.
const MOST_LOSSES: usize = 256;

pub struct Driver {
    listener: UnixListener,
    line: Option<OwnedFd>,
    unsent: VecDeque<Message>,
    unnamed_losses: u64,
}

impl Driver {
    /// Takes the call of the driver that has started this process.
    pub fn accept() -> io::Result<Self> {
        let listener = sys::listener_on_stdin()?;
        let mut driver = Self { listener, line: None, unsent: VecDeque::new(), unnamed_losses: 0 };
        driver.take_call()?;
        Ok(driver)
    }

    fn take_call(&mut self) -> io::Result<()> {
        let (line, _) = self.listener.accept()?;
        line.set_nonblocking(true)?;
        self.line = Some(line.into());
        Ok(())
    }

    pub fn await_first_message(&mut self) -> io::Result<Option<(Message, Option<OwnedFd>)>> {
        sys::wait_readable(self.line.as_ref().map(AsFd::as_fd))?;
        Ok(self.receive())
    }

    /// Takes a later driver's call, and tells it which connection this is and who serves it.
    pub fn greet(&mut self, connection: u32, device: BorrowedFd<'_>, serving: Option<u32>) {
        if self.take_call().is_ok() {
            self.send(&Message::Hold(connection), Some(device));
            self.send(&Message::Hello(serving), None);
        }
    }

    /// Returns what to wait for: a new call, and the line.
    pub fn waits(&self) -> [PollFd; 2] {
        let events = if self.unsent.is_empty() { POLLIN } else { POLLIN | POLLOUT };
        let line = PollFd::new(self.line.as_ref().map(AsFd::as_fd), events);
        [PollFd::new(Some(self.listener.as_fd()), POLLIN), line]
    }

    pub fn receive(&mut self) -> Option<(Message, Option<OwnedFd>)> {
        let mut packet = [0; MAX_PACKET];
        match socket::receive(self.line.as_ref()?.as_raw_fd(), &mut packet) {
            Ok((length @ 1.., fd)) => return Some((Message::decode(&packet[..length])?, fd)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => self.line = None,
        }
        None
    }

    /// Keeps a message until a driver can take it. Of all but losses, the latest of a kind is enough.
    pub fn queue(&mut self, mut message: Message) {
        match &mut message {
            Message::Lost(_) if self.unsent.len() >= MOST_LOSSES => {
                return self.unnamed_losses += 1;
            }
            // The end has the file's name and the cause.
            Message::Lost(text) => {
                let excess = text.len().saturating_sub(MAX_PACKET / 2);
                text.drain(..text.ceil_char_boundary(excess));
            }
            other => {
                let kind = std::mem::discriminant(other);
                self.unsent.retain(|earlier| std::mem::discriminant(earlier) != kind);
            }
        }
        self.unsent.push_back(message);
    }

    pub fn flush(&mut self) {
        while self.unsent.front().is_some_and(|message| self.send(message, None)) {
            self.unsent.pop_front();
            if self.unsent.is_empty() && self.unnamed_losses > 0 {
                let count = std::mem::take(&mut self.unnamed_losses);
                self.queue(Message::Lost(format!("{count} more files are lost")));
            }
        }
    }

    fn send(&self, message: &Message, fd: Option<BorrowedFd<'_>>) -> bool {
        let send = |line: &OwnedFd| socket::send(line.as_raw_fd(), &message.encode(), fd).is_ok();
        self.line.as_ref().is_some_and(send)
    }

    pub fn is_connected(&self) -> bool {
        self.line.is_some()
    }

    pub fn has_unheard_loss(&self) -> bool {
        self.unsent.iter().any(|message| matches!(message, Message::Lost(_)))
    }
}
