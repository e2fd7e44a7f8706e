//! A volume as its host sees it: what it is made from, and the handle to its task.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, timeout_at};

use super::{Launcher, MountPoint, Observer, SubDir};
use crate::manifest::mounter::{Healing, Mode, ProbeTimes, WritesStoredBy};

/// All that a host gives the core for one volume.
pub struct VolumeConfig {
    pub spec: VolumeSpec,
    pub origin: Origin,
    /// Those that are wanted from the start. There has to be at least one.
    pub publications: Vec<Publication>,
    pub launcher: Arc<dyn Launcher>,
    pub observer: Observer,
    pub killed: Killed,
}

/// Waits until a publication's consumer has been deleted, and its time to stop is over. It is asked
/// only while calls are held up.
pub type Killed = Box<dyn Fn(&Publication) -> BoxFuture<'static, Kill> + Send + Sync>;

/// How a consumer was killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kill {
    AfterGrace,
    /// Its owner has asked that nothing be waited for.
    Forced,
}

/// What stays the same for a volume's whole life.
#[derive(Clone, Debug)]
pub struct VolumeSpec {
    /// The name of its Mounter, or of its program if it has none.
    pub mounter: String,
    /// Whether it has a Mounter. If not, it is a program of the host.
    pub has_mounter: bool,
    pub mode: Mode,
    pub healing: Healing,
    pub writes_stored_by: Option<WritesStoredBy>,
    /// The utility's user, who owns the secrets' files.
    pub user: u32,
    /// Those that hold for all its publications. They are set on the anchor, where `read_only`
    /// is a flag of the file system that no consumer can lift.
    pub restrictions: Restrictions,
    /// What its publications show, if not the whole store.
    pub sub_dir: Option<SubDir>,
    /// The target of its only publication, if that is not the core's to make and to remove.
    pub mount_point: Option<MountPoint>,
}

/// How the core watches over a utility. An update can change it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hooks {
    /// How long a utility may leave calls unanswered before it is replaced.
    pub restart_after: Option<Duration>,
    pub readiness_probe: Option<ProbeTimes>,
    /// The time limit of its `preUnmount`, if it has one.
    pub pre_unmount: Option<Duration>,
    /// What it has cached outlives its supervisor, so only the unmount needs `preUnmount`.
    pub has_lasting_cache: bool,
}

/// What a utility is given that has to stay secret.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    pub secrets: BTreeMap<String, String>,
    /// It changes often, and a utility has to read it again by itself.
    pub token: Option<String>,
}

impl Credentials {
    pub(super) fn values(&self) -> impl Iterator<Item = &String> {
        self.secrets.values().chain(&self.token)
    }
}

/// What a planned restart replaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restart {
    /// The utility, if it was started with another Secret than the latest.
    Utility,
    /// The supervisor too, for whatever definition the launcher has by then.
    Supervisor,
}

impl VolumeSpec {
    pub fn is_relayed(&self) -> bool {
        self.healing == Healing::Transparent
    }

    /// Returns what messages call the utility.
    pub(super) fn utility(&self) -> String {
        let name = &self.mounter;
        if self.has_mounter { format!("the utility of Mounter {name}") } else { name.clone() }
    }

    /// Returns what messages call its `preUnmount`.
    pub(super) fn pre_unmount(&self) -> String {
        let what = if self.has_mounter {
            "the preUnmount of Mounter"
        } else {
            "the wait for the uploads of"
        };
        format!("{what} {}", self.mounter)
    }

    /// Returns the mount point, if the core has no right to mount by itself.
    pub(super) fn unprivileged(&self) -> Option<&MountPoint> {
        self.mount_point.as_ref().filter(|it| it.is_by_fusermount)
    }

    pub(super) fn source(&self) -> &str {
        self.mount_point.as_ref().map_or(&self.mounter, |it| &it.source)
    }
}

pub enum Origin {
    /// Nothing of the volume exists yet.
    New(Credentials),
    /// An earlier process left the volume's folder, and perhaps its mounts and its utility.
    Existing,
}

/// A bind of a volume for one consumer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Publication {
    /// The mount point. It tells a volume's publications apart.
    pub target: PathBuf,
    /// The host's id for whoever uses it. Volumes of one consumer may be nested in each other.
    pub consumer: String,
    pub restrictions: Restrictions,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Restrictions {
    pub read_only: bool,
    pub no_exec: bool,
}

/// A summary of the task's state. Each text says what is being waited for, and holds no secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Starting(String),
    Serving,
    /// It has a utility, but that does not answer or keeps ending, or some consumer still has a dead mount.
    Impaired(String),
    Healing(String),
    Stopping(String),
    /// Nothing is left. Has the reason, if the first mount failed.
    Gone(Option<String>),
}

/// Why a request has not been carried out. No text holds a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// The deadline came while the volume waited for this. The work goes on.
    Pending(String),
    /// The mount failed, and nothing is left of it.
    Failed(String),
    /// The publication was withdrawn meanwhile. A new request starts afresh.
    Unmounted,
    /// A step failed, and the publication may or may not be mounted.
    Uncertain(String),
}

pub(super) type Reply = oneshot::Sender<Result<(), Error>>;

/// What a handle asks of its task. The task drops the reply of a request that its end answers.
pub(super) enum Request {
    Publish { publication: Publication, deadline: Instant, reply: Reply },
    Unpublish { target: PathBuf, reply: Reply },
    NoteNested { reply: Reply },
    SetCredentials(Credentials),
    Restart { restart: Restart, reply: Reply },
    Abandon,
}

/// The handle of a volume. Each request is safe to repeat.
#[derive(Clone)]
pub struct Volume {
    pub(super) requests: mpsc::UnboundedSender<Request>,
    pub(super) health: watch::Receiver<Health>,
}

impl Volume {
    pub fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    pub fn watch_health(&self) -> watch::Receiver<Health> {
        self.health.clone()
    }

    /// Returns once the volume is mounted at the publication's target, and is served.
    pub async fn publish(&self, publication: Publication, deadline: Instant) -> Result<(), Error> {
        let answer = self.ask(deadline, |reply| Request::Publish { publication, deadline, reply });
        answer.await.unwrap_or_else(|| {
            Err(match self.health() {
                Health::Gone(Some(failure)) => Error::Failed(failure),
                Health::Gone(None) => Error::Unmounted,
                other => other.into_pending(),
            })
        })
    }

    /// Removes a publication, which need not exist. Its writes are flushed first. With the last
    /// one, the whole volume goes.
    pub async fn unpublish(&self, target: &Path, deadline: Instant) -> Result<(), Error> {
        let target = target.to_owned();
        let answer = self.ask(deadline, |reply| Request::Unpublish { target, reply });
        answer.await.unwrap_or_else(|| match self.health() {
            Health::Gone(_) => Ok(()),
            other => Err(other.into_pending()),
        })
    }

    /// Notes what consumers have mounted within the volume. Call it after they have started, so
    /// that a healing can restore what the kernel drops while this process is not running.
    pub async fn note_nested(&self, deadline: Instant) {
        self.ask(deadline, |reply| Request::NoteNested { reply }).await;
    }

    /// Rewrites the files of the Secret and the token. It restarts nothing.
    pub fn set_credentials(&self, credentials: Credentials) {
        // A volume that has gone needs none.
        let _ = self.requests.send(Request::SetCredentials(credentials));
    }

    /// Drains and replaces the utility, and waits until one serves again.
    pub async fn restart(&self, restart: Restart, deadline: Instant) -> Result<(), Error> {
        let answer = self.ask(deadline, |reply| Request::Restart { restart, reply }).await;
        answer.unwrap_or_else(|| Err(self.health().into_pending()))
    }

    /// Undoes the volume if it has never been served. Its callers get [`Error::Unmounted`].
    pub fn abandon(&self) {
        // It may have gone by itself.
        let _ = self.requests.send(Request::Abandon);
    }

    /// Waits until nothing is left of the volume.
    pub async fn gone(&self) {
        self.requests.closed().await;
    }

    /// Returns `None` at the deadline, and if the task ends first.
    async fn ask(
        &self,
        deadline: Instant,
        request: impl FnOnce(Reply) -> Request,
    ) -> Option<Result<(), Error>> {
        let (reply, answer) = oneshot::channel();
        self.requests.send(request(reply)).ok()?;
        timeout_at(deadline, answer).await.ok()?.ok()
    }
}

impl Health {
    /// Returns what the volume is waiting for, if anything.
    pub fn wait_reason(&self) -> Option<&str> {
        match self {
            Self::Starting(reason)
            | Self::Impaired(reason)
            | Self::Healing(reason)
            | Self::Stopping(reason) => Some(reason),
            Self::Serving | Self::Gone(_) => None,
        }
    }

    fn into_pending(self) -> Error {
        Error::Pending(self.wait_reason().unwrap_or("the volume is busy").to_owned())
    }
}
