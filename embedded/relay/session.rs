//! The relay's socket to one utility, which takes it for the FUSE device.

use std::fs::File;
use std::io::{ErrorKind, IoSlice, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use super::calls::{self, Inbox, SHUT_RD, SHUT_WR};
use crate::fuse::wire::{Request, in_header, opcode};
use crate::fuse::{OwnMount, Relay, Route};
use crate::lifeline::{CLOSE_FILES, END_SESSION};
use crate::socket;
use crate::sys::{self, POLLIN, POLLOUT, PollFd};

/// The pause before a packet is sent again for which the kernel had no memory.
const MEMORY_PAUSE: Duration = Duration::from_millis(1);

pub struct Session {
    pub generation: u32,
    pub stage: Stage,
    /// A drain stops before the utility is told to end, for its `preUnmount`.
    pub stops_short: bool,
    socket: File,
    /// A copy of the utility's end, which keeps what the utility has not read.
    far_end: OwnedFd,
    lifeline: OwnedFd,
    /// The FUSE descriptor of the utility's own mount. Its close fails all calls there.
    own_device: Option<File>,
    /// Is there once the utility has answered INIT.
    own_mount: Option<OwnMount>,
    own_request: Option<Request>,
    is_listening: bool,
    sending: Sending,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Of the relay's requests only INIT is sent, until the utility is known to be ready.
    HeldBack,
    TakingOver,
    Serving,
    /// All files are closed, and none of the relay's requests is sent.
    Drained,
    /// The utility reads the end of its socket, after the requests that wait.
    Closing,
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
    Drain { stops_short: bool },
    Ended,
}

impl Session {
    pub const DESCRIPTORS: usize = 3;

    pub fn new(
        generation: u32,
        stage: Stage,
        [socket, far_end, lifeline]: [OwnedFd; Self::DESCRIPTORS],
    ) -> Self {
        let is_usable = sys::set_nonblocking(&socket).and(sys::set_nonblocking(&lifeline)).is_ok();
        Self {
            generation,
            stage,
            stops_short: false,
            socket: socket.into(),
            far_end,
            lifeline,
            own_device: None,
            own_mount: None,
            own_request: None,
            is_listening: true,
            sending: if is_usable { Sending::Free } else { Sending::Over },
        }
    }

    pub fn serve_own_mount(&mut self, device: OwnedFd) {
        self.own_device = sys::set_nonblocking(&device).ok().map(|()| device.into());
    }

    /// Returns what to wait for: the socket, the lifeline, and the own mount.
    pub fn waits(session: Option<&Self>) -> [PollFd; 3] {
        let is_full = session.is_some_and(|it| it.sending == Sending::WaitsForRoom);
        let socket = session.filter(|it| it.is_listening).map(|it| it.socket.as_fd());
        let has_room = session.filter(|it| it.own_mount.is_some() && it.own_request.is_none());
        [
            PollFd::new(socket, if is_full { POLLIN | POLLOUT } else { POLLIN }),
            PollFd::new(session.map(|it| it.lifeline.as_fd()), POLLIN),
            PollFd::new(has_room.and_then(|it| it.own_device.as_ref()).map(AsFd::as_fd), POLLIN),
        ]
    }

    pub fn patience(&self) -> Option<Duration> {
        (self.sending == Sending::WaitsForMemory).then_some(MEMORY_PAUSE)
    }

    /// Receives a message. One that was for the own mount comes back empty.
    pub fn receive(&mut self, inbox: &mut Inbox) -> Option<Vec<u8>> {
        let mut message = inbox.receive(self.socket.as_fd()).ok()?;
        // An empty packet cannot be told from the end.
        self.is_listening &= !message.is_empty();
        if OwnMount::claim(&mut message) {
            self.answer_own_mount(&message);
            message.clear();
        } else if self.own_mount.is_none() {
            self.own_mount = OwnMount::new(message.clone());
        }
        self.is_listening.then_some(message)
    }

    pub fn hear_own_mount(&mut self, inbox: &mut Inbox) {
        let (Some(device), Some(own_mount)) = (&self.own_device, &self.own_mount) else { return };
        match inbox.read(device.as_fd()).map(|it| Request::parse(it).map(|it| own_mount.route(it)))
        {
            Ok(Some(Route::ToUtility(request))) => self.own_request = Some(request),
            Ok(Some(Route::ToKernel(message))) => self.answer_own_mount(&message),
            Err(error) if calls::is_unmounted(&error) => self.own_device = None,
            _ => {}
        }
    }

    fn answer_own_mount(&self, message: &[u8]) {
        // Its caller may have been killed meanwhile.
        let _ = self.own_device.as_ref().map(|mut device| device.write(message));
    }

    /// Sends the own mount's request and the relay's, as far as there is room.
    pub fn send(&mut self, relay: &mut Relay) {
        if self.sending == Sending::Over {
            return;
        }
        let mut sending = Sending::Free;
        let mut send = |parts: [&[u8]; 2]| {
            sending = match (&self.socket).write_vectored(&parts.map(IoSlice::new)) {
                Ok(_) => Sending::Free,
                Err(error) if error.kind() == ErrorKind::WouldBlock => Sending::WaitsForRoom,
                Err(error) if error.kind() == ErrorKind::BrokenPipe => Sending::Over,
                Err(_) => Sending::WaitsForMemory,
            };
            sending == Sending::Free
        };
        self.own_request.take_if(|request| send(request.parts()));
        if self.own_request.is_none() && self.stage != Stage::Drained {
            let may_pass = |head: &[u8]| {
                self.stage != Stage::HeldBack || in_header::OPCODE.get(head) == opcode::INIT
            };
            relay.send(|parts| may_pass(parts[0]) && send(parts));
        }
        self.sending = sending;
        if self.stage == Stage::Closing && sending == Sending::Free {
            calls::shut_down(self.socket.as_fd(), SHUT_WR);
            self.confirm(END_SESSION);
            (self.sending, self.own_device) = (Sending::Over, None);
        }
    }

    /// Notes that the relay has closed all files.
    pub fn set_drained(&mut self) {
        self.stage = Stage::Drained;
        if self.stops_short {
            self.confirm(CLOSE_FILES);
        }
    }

    fn confirm(&self, step: u8) {
        // If the supervisor does not hear this, it has a limit of its own.
        let _ = socket::send(self.lifeline.as_raw_fd(), &[step], None);
    }

    pub fn signal(&self) -> Option<Signal> {
        let mut step = [END_SESSION];
        match calls::receive_start(self.lifeline.as_fd(), &mut step) {
            Ok(1..) => Some(Signal::Drain { stops_short: step == [CLOSE_FILES] }),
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
