//! Calling a driver.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use tokio::sync::Mutex;
use tonic::{Code, Status};

use super::Trace;
use super::abandoned::Abandoned;
use super::connection::Connection;
use super::secrets::redactor;
use super::wire::Call;
use crate::linux::socket;

/// How long a call goes on by default once nobody waits for it. Many drivers finish a call that was
/// cancelled, and might do so after the call that undoes it.
const GRACE: Duration = Duration::from_secs(5);

/// A driver's socket. Clones share one connection, which carries any number of calls at once.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    /// How long a call goes on once nobody waits for it.
    grace: Duration,
}

struct Shared {
    socket: PathBuf,
    trace: Option<Trace>,
    open: Mutex<Option<(SocketIdentity, Connection)>>,
    abandoned: Abandoned,
}

/// What tells one socket file from another: its inode and its time. The time is needed since the
/// number of a removed socket is given to the next.
type SocketIdentity = (u64, SystemTime);

impl Client {
    /// Makes a client, which connects at the first call, and again whenever the driver has been
    /// replaced.
    pub fn new(socket: PathBuf, trace: Option<Trace>) -> Self {
        let (open, abandoned) = Default::default();
        Self { shared: Arc::new(Shared { socket, trace, open, abandoned }), grace: GRACE }
    }

    /// Makes the client cancel an abandoned call at once. This is for a driver that is known to
    /// keep the calls for one volume in order.
    pub fn without_grace(self) -> Self {
        Self { grace: Duration::ZERO, ..self }
    }

    /// Sends `request` once. If the future is dropped, the call is cancelled after a grace period,
    /// and holds back the next call for its volume until then.
    pub async fn call<R: Call>(
        &self,
        request: R,
        timeout: Duration,
    ) -> Result<R::Response, CallError> {
        let (shared, volume) = (self.shared.clone(), volume_of(&request));
        let send = async move { shared.send(request, timeout).await };
        match volume {
            Some(volume) => self.shared.abandoned.run(volume, self.grace, send).await,
            None => send.await,
        }
    }
}

/// Returns the volume that a request is about. CreateVolume knows it only by name.
fn volume_of(request: &impl Call) -> Option<String> {
    let fields = serde_json::to_value(request).ok()?;
    Some(fields["volume_id"].as_str().or(fields["name"].as_str())?.to_owned())
}

impl Shared {
    async fn send<R: Call>(&self, request: R, timeout: Duration) -> Result<R::Response, CallError> {
        let (time, start) = (SystemTime::now(), Instant::now());
        let mut traced = Traced { trace: self.trace.as_ref(), time, start, request: &request };
        let exchange = async { self.connect().await?.call(R::PATH, &request, Some(timeout)).await };
        let late = || {
            let timeout = humantime::format_duration(timeout);
            Status::deadline_exceeded(format!("no answer within {timeout}"))
        };
        let answer = match tokio::time::timeout(timeout, exchange).await {
            Ok(Ok(answer)) => answer,
            // A server resets the stream at the deadline, and its clock may be the quicker one.
            Ok(Err(_)) if start.elapsed() >= timeout => Err(late()),
            Ok(Err(broken)) => Err(Status::unavailable(format!("{broken:#}"))),
            Err(_) => Err(late()),
        };
        let outcome = answer.map_err(|status| CallError {
            path: R::PATH,
            code: status.code(),
            message: redactor(&request).mask(status.message()),
        });
        traced.record(&outcome);
        outcome
    }

    async fn connect(&self) -> Result<Connection> {
        let Shared { socket, open, .. } = self;
        let cannot_connect = || format!("cannot connect to {}", socket.display());
        let mut open = open.lock().await;
        // In a rolling update, the old driver still answers when the new one has taken its path.
        let identity = identify(socket).with_context(cannot_connect)?;
        if let Some((known, connection)) = &*open
            && *known == identity
            && !connection.is_closed()
        {
            return Ok(connection.clone());
        }
        let stream = socket::connect_async(socket).await.with_context(cannot_connect)?;
        let connection = Connection::new(stream).await.with_context(cannot_connect)?;
        *open = Some((identity, connection.clone()));
        Ok(connection)
    }
}

/// Writes a call to the trace once: when it ends, or when it is dropped.
struct Traced<'a, R: Call> {
    trace: Option<&'a Trace>,
    time: SystemTime,
    start: Instant,
    request: &'a R,
}

impl<R: Call> Traced<'_, R> {
    fn record(&mut self, outcome: &Result<R::Response, CallError>) {
        if let Some(trace) = self.trace.take() {
            trace.record(self.time, self.start.elapsed(), self.request, outcome);
        }
    }
}

impl<R: Call> Drop for Traced<'_, R> {
    fn drop(&mut self) {
        let message = "mountlet stopped waiting for the answer".to_owned();
        self.record(&Err(CallError { path: R::PATH, code: Code::Cancelled, message }));
    }
}

fn identify(socket: &Path) -> std::io::Result<SocketIdentity> {
    let metadata = socket.metadata()?;
    Ok((metadata.ino(), metadata.modified()?))
}

/// A call that failed. Its text holds none of the request's secrets.
#[derive(Clone, Debug)]
pub struct CallError {
    path: &'static str,
    code: Code,
    pub(super) message: String,
}

impl CallError {
    /// Returns the gRPC status code. UNAVAILABLE also stands for a connection that failed, and for
    /// a reply that made no sense.
    pub fn code(&self) -> Code {
        self.code
    }

    /// Whether the driver may have done the work, or may still do it. As in kubelet 1.34,
    /// `pkg/volume/csi/csi_client.go`, any other code promises that nothing is left to undo.
    pub fn is_uncertain(&self) -> bool {
        use Code::{Aborted, Cancelled, DeadlineExceeded, ResourceExhausted, Unavailable};
        matches!(
            self.code,
            Cancelled | DeadlineExceeded | ResourceExhausted | Aborted | Unavailable
        )
    }

    /// The same for CreateVolume and CreateSnapshot, where RESOURCE_EXHAUSTED means a lack of room.
    pub fn may_have_created(&self) -> bool {
        self.is_uncertain() && self.code != Code::ResourceExhausted
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let method = self.path.rsplit('/').next().unwrap_or_default();
        write!(formatter, "{method}: {:?}: {}", self.code, self.message)
    }
}

impl std::error::Error for CallError {}
