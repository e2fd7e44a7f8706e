//! What the commands and `serve` say to each other: one request for each connection, as a line of
//! JSON, and replies likewise. Both ends are the same program, so this is no public interface.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use super::api_server::Applied;
use super::events::Event;
use crate::container::log::Location;
use crate::linux::socket;
use crate::manifest::kind_config::{ExtraMount, KindNode};
use crate::manifest::{Key, Kind, Object};

pub(super) const SOCKET: &str = "serve.sock";

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Replies with `Vec<KindNode>`: the nodes with their present labels and extra mounts.
    Nodes,
    /// Applies all or none. Replies with `Vec<Applied>`.
    Apply {
        objects: Vec<Object>,
        dry_run: bool,
    },
    /// Replies with `Vec<Object>`; with `watch`, again after each change.
    List {
        kinds: Vec<Kind>,
        watch: bool,
    },
    /// Replies with `Details`.
    Describe(Key),
    /// Replies with `Vec<(Key, Event)>`.
    Events,
    Delete {
        keys: Vec<Key>,
        grace: Option<i64>,
        force: bool,
    },
    /// Replies with `ContainerAccess`.
    Container(ContainerRequest),
    AddMount {
        node: String,
        mount: ExtraMount,
    },
    RemoveMount {
        node: String,
        container_path: PathBuf,
    },
}

#[derive(Serialize, Deserialize)]
pub struct ContainerRequest {
    pub pod: Key,
    pub name: String,
    /// Whether the start before the last one is meant.
    pub previous: bool,
    /// A command to run in it, if any.
    pub exec: Vec<String>,
    pub terminal: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Details {
    pub events: Vec<Event>,
    pub waits: Vec<String>,
    /// For a pod: each volume's name and state.
    pub volumes: Vec<(String, String)>,
}

#[derive(Serialize, Deserialize)]
pub struct ContainerAccess {
    pub log: Location,
    /// The runtime's command line that runs `exec` in it.
    pub exec: Vec<OsString>,
}

pub struct Client {
    socket: PathBuf,
}

impl Client {
    pub fn new(root: &Path) -> Self {
        Self { socket: root.join(SOCKET) }
    }

    pub fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.send(request)?.next()?.context("serve took too long")
    }

    pub fn nodes(&self) -> Result<Vec<KindNode>> {
        self.call(&Request::Nodes)
    }

    pub fn send(&self, request: &Request) -> Result<Replies> {
        let mut stream = socket::connect(&self.socket).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => anyhow!("only root can talk to serve; use sudo"),
            _ => anyhow!(
                "no node is serving at {}; start one with `mountlet serve`, with the same --root",
                self.socket.display()
            ),
        })?;
        stream.write_all(&[serde_json::to_vec(request)?, vec![b'\n']].concat()).context(GONE)?;
        Ok(Replies(BufReader::new(stream)))
    }
}

const GONE: &str = "serve has stopped; start it again, and repeat the command";

pub struct Replies(BufReader<UnixStream>);

impl Replies {
    /// Sets the time after which [`Replies::next`] gives `None`.
    pub fn set_deadline(&self, deadline: std::time::Instant) -> Result<()> {
        let left = deadline.saturating_duration_since(std::time::Instant::now());
        Ok(self
            .0
            .get_ref()
            .set_read_timeout(Some(left.max(std::time::Duration::from_millis(1))))?)
    }

    pub fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            Ok(_) if line.ends_with('\n') => {}
            _ => bail!(GONE),
        }
        let reply: Result<T, String> =
            serde_json::from_str(&line).context("serve is of another version; restart it")?;
        reply.map(Some).map_err(anyhow::Error::msg)
    }
}
