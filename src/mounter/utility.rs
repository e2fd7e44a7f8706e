//! What a volume's supervisor is doing, as far as it has said.

use std::fmt;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use super::connections::ConnectionId;
use super::control::Peer;
use crate::protocol::{Hook, Message};

/// The number of one run of the utility. It only grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(pub u32);

impl Generation {
    /// Returns the following generation. It saturates, as a supervisor can claim any number.
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl From<Generation> for u32 {
    fn from(generation: Generation) -> Self {
        generation.0
    }
}

impl fmt::Display for Generation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

pub enum Utility {
    /// No supervisor is connected.
    NoSupervisor,
    /// The supervisor is connected, and runs nothing.
    Idle { supervisor: Peer },
    /// `Start` was sent, and `Ended` has not come.
    Running { supervisor: Peer, generation: Generation },
}

/// What a supervisor has said about the running utility.
pub enum News {
    /// The last output of a utility that has not mounted yet.
    Output(String),
    /// The FUSE descriptor that a privileged utility has opened by itself.
    Device(ConnectionId, OwnedFd),
    /// It is dead, and some of its processes do not end.
    Stuck,
    Forked,
    Ran(Hook, Result<(), String>),
    Ended(End),
}

/// How a generation has ended.
pub enum End {
    Exited {
        status: ExitStatus,
        output: String,
    },
    /// The supervisor has gone, and has taken the utility with it.
    SupervisorGone,
}

impl End {
    /// Makes one from a wait status.
    pub fn of(status: i32, output: String) -> Self {
        Self::Exited { status: ExitStatus::from_raw(status), output }
    }

    pub fn is_success(&self) -> bool {
        matches!(self, Self::Exited { status, .. } if status.success())
    }
}

impl Utility {
    pub fn supervisor(&self) -> Option<&Peer> {
        match self {
            Self::NoSupervisor => None,
            Self::Idle { supervisor } | Self::Running { supervisor, .. } => Some(supervisor),
        }
    }

    pub fn generation(&self) -> Option<Generation> {
        match self {
            Self::Running { generation, .. } => Some(*generation),
            Self::NoSupervisor | Self::Idle { .. } => None,
        }
    }

    /// Sends a message to the supervisor, if there is one.
    pub fn tell(&self, message: &Message) {
        if let Some(supervisor) = self.supervisor() {
            supervisor.send(message);
        }
    }

    /// Waits for news of the running utility, and follows it. Only the supervisor's word counts,
    /// so a slow utility is never given up. Nothing is lost if the future is dropped.
    pub async fn news(&mut self) -> News {
        loop {
            let Some(supervisor) = self.supervisor().cloned() else {
                return std::future::pending().await;
            };
            let was_running = self.generation().is_some();
            let news = match supervisor.receive().await {
                Some((Message::Output(output), _)) => News::Output(output),
                Some((Message::Hold(id), Some(device))) => News::Device(ConnectionId(id), device),
                Some((Message::Ended(status, output), _)) => {
                    *self = Self::Idle { supervisor };
                    News::Ended(End::of(status, output))
                }
                Some((Message::Forked, _)) => News::Forked,
                Some((Message::Stuck, _)) => News::Stuck,
                // A mount that the kernel serves has hooks, and no utility.
                Some((Message::Ran(hook, verdict), _)) => return News::Ran(hook, verdict),
                Some(_) => continue,
                None => {
                    *self = Self::NoSupervisor;
                    News::Ended(End::SupervisorGone)
                }
            };
            if was_running {
                return news;
            }
        }
    }

    /// Waits for the end of the running utility. Returns `None` if none runs.
    pub async fn end(&mut self) -> Option<End> {
        self.generation()?;
        loop {
            if let News::Ended(end) = self.news().await {
                return Some(end);
            }
        }
    }
}
