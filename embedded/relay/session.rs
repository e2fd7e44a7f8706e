//! The relay's socket to one utility, which takes it for the FUSE device.

use std::fs::File;
use std::io::{ErrorKind, IoSlice, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use super::calls::{self, Inbox, SHUT_RD, SHUT_WR};
use crate::fuse::Relay;
use crate::fuse::wire::in_header;
use crate::socket;
use crate::sys::{self, POLLIN, POLLOUT, PollFd};

/// The pause before a packet is sent again for which the kernel had no memory.
const MEMORY_PAUSE: Duration = Duration::from_millis(1);

pub struct Session {
    pub generation: u32,
    /// The utility has taken over.
    pub is_ready: bool,
    socket: File,
    /// A copy of the utility's end, which keeps what the utility has not read.
    far_end: OwnedFd,
    lifeline: OwnedFd,
    is_listening: bool,
    is_closing: bool,
    sending: Sending,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sending {
    Free,
    WaitsForRoom,
    WaitsForMemory,
    Over,
}

/// What the supervisor says on the lifeline.
pub enum Signal {
    Drain,
    Ended,
}

impl Session {
    pub const DESCRIPTORS: usize = 3;

    pub fn new(generation: u32, [socket, far_end, lifeline]: [OwnedFd; Self::DESCRIPTORS]) -> Self {
        let is_usable = sys::set_nonblocking(&socket).and(sys::set_nonblocking(&lifeline)).is_ok();
        Self {
            generation,
            is_ready: false,
            socket: socket.into(),
            far_end,
            lifeline,
            is_listening: true,
            is_closing: false,
            sending: if is_usable { Sending::Free } else { Sending::Over },
        }
    }

    /// Returns what to wait for: the socket, and the lifeline.
    pub fn waits(session: Option<&Self>) -> [PollFd; 2] {
        let is_full = session.is_some_and(|it| it.sending == Sending::WaitsForRoom);
        let socket = session.filter(|it| it.is_listening).map(|it| it.socket.as_fd());
        [
            PollFd::new(socket, if is_full { POLLIN | POLLOUT } else { POLLIN }),
            PollFd::new(session.map(|it| it.lifeline.as_fd()), POLLIN),
        ]
    }

    pub fn patience(&self) -> Option<Duration> {
        (self.sending == Sending::WaitsForMemory).then_some(MEMORY_PAUSE)
    }

    pub fn receive(&mut self, inbox: &mut Inbox) -> Option<Vec<u8>> {
        let message = inbox.receive(self.socket.as_fd()).ok()?;
        // An empty packet cannot be told from the end.
        self.is_listening &= !message.is_empty();
        self.is_listening.then_some(message)
    }

    /// Sends the relay's requests, as far as there is room.
    pub fn send(&mut self, relay: &mut Relay) {
        if self.sending == Sending::Over {
            return;
        }
        let mut sending = Sending::Free;
        relay.send(|parts| {
            sending = match (&self.socket).write_vectored(&parts.map(IoSlice::new)) {
                Ok(_) => Sending::Free,
                Err(error) if error.kind() == ErrorKind::WouldBlock => Sending::WaitsForRoom,
                Err(error) if error.kind() == ErrorKind::BrokenPipe => Sending::Over,
                Err(_) => Sending::WaitsForMemory,
            };
            sending == Sending::Free
        });
        self.sending = sending;
        if self.is_closing && sending == Sending::Free {
            calls::shut_down(self.socket.as_fd(), SHUT_WR);
            // If the supervisor does not hear this, it has a limit of its own.
            let _ = socket::send(self.lifeline.as_raw_fd(), &[0], None);
            self.sending = Sending::Over;
        }
    }

    /// Lets the utility read the end of its socket, after the requests that wait.
    pub fn close(&mut self) {
        (self.is_closing, self.is_ready) = (true, false);
    }

    pub fn signal(&self) -> Option<Signal> {
        match calls::receive_start(self.lifeline.as_fd(), &mut [0]) {
            Ok(1..) => Some(Signal::Drain),
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            _ => Some(Signal::Ended),
        }
    }

    /// Returns the numbers of the requests that the utility has not read, and never will now.
    /// After this, only what it has sent already can be received.
    pub fn take_back_unread(&self) -> Vec<u64> {
        calls::shut_down(self.socket.as_fd(), SHUT_RD);
        let next = || {
            let mut header = [0; in_header::SIZE];
            let length = calls::receive_start(self.far_end.as_fd(), &mut header).ok()?;
            (length > 0).then(|| in_header::UNIQUE.get(&header))
        };
        std::iter::from_fn(next).collect()
    }
}
