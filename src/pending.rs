//! An error that something else may yet cure.
//!
//! A lasting node retries every error. A run gives up at once, unless the error is a [`Pending`]
//! and something in the run could bring what it awaits.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::manifest::Key;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// An object to be applied, changed or deleted.
    Object,
    /// A file on the node: its path as pods name it, and where that really is.
    Path { node_path: PathBuf, real: PathBuf },
    /// A CSI driver to register: the one of this name, or any that brings topology labels.
    Driver(Option<String>),
    /// A claim or a snapshot to get further, which has a wait of its own.
    Claim(Key),
    /// A driver's controller to listen on its socket, if it is known where that will be.
    Controller(Option<PathBuf>),
    /// A pod to offer a mount utility, by writing this file.
    MountPod(PathBuf),
    /// The pod of this uid to end.
    OtherPod(String),
    /// A pod to bring up what a mount utility could not reach.
    Server,
    /// Another pod to become ready, as a driver that keeps crashing may depend on it.
    Peer,
    /// Work that is under way.
    Progress,
    /// Nothing: the same call may work next time.
    Retry,
    /// The same, though the driver has said that the request itself is wrong.
    Correction,
}

#[derive(Clone, Debug)]
pub struct Pending {
    pub awaited: Awaited,
    message: String,
}

impl Awaited {
    pub fn because(self, message: impl fmt::Display) -> anyhow::Error {
        Pending { awaited: self, message: format!("{message:#}") }.into()
    }

    /// The file whose coming ends the wait.
    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::Path { real: file, .. } | Self::Controller(Some(file)) | Self::MountPod(file) => {
                Some(file)
            }
            _ => None,
        }
    }

    pub fn by(error: &anyhow::Error) -> Option<&Self> {
        error.downcast_ref::<Pending>().map(|pending| &pending.awaited)
    }
}

/// Tells whether an error says that an object or its key is absent, rather than unreadable.
pub fn is_missing(error: &anyhow::Error) -> bool {
    Awaited::by(error) == Some(&Awaited::Object)
}

impl fmt::Display for Pending {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Pending {}
