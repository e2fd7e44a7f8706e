//! The host's way of starting a supervisor.

use std::path::Path;

use anyhow::Result;
use futures_util::future::BoxFuture;

use super::Hooks;

/// Starts and stops the supervisors of one volume, one at a time.
///
/// The core may drop any of these futures.
pub trait Launcher: Send + Sync {
    /// Names the latest supervisor's place for a message, such as "the mounter pod NAME".
    fn describe(&self) -> String;

    /// Puts on disk what the host needs to open the volume again. Comes before any other act.
    fn record(&self) -> BoxFuture<'_, Result<()>>;

    /// Puts on disk that a publication may be bound, or that it no longer is.
    fn record_publication<'a>(
        &'a self,
        target: &'a Path,
        may_be_bound: bool,
    ) -> BoxFuture<'a, Result<()>>;

    /// Asks for a new supervisor, which will call on the volume's control socket. Its definition
    /// is chosen before this returns.
    fn launch(&self) -> BoxFuture<'_, Result<()>>;

    /// Tidies what a utility has left outside its supervisor's place, before its successor starts.
    fn tidy(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// Returns those of the latest supervisor's definition.
    fn hooks(&self) -> Hooks;

    /// Tells whether the latest supervisor has a new definition, which has not served yet.
    fn is_on_trial(&self) -> bool;

    /// Keeps the new definition, or has the next supervisor get the one before it.
    fn end_trial(&self, has_served: bool) -> BoxFuture<'_, Result<()>>;

    /// Waits until there is something to say about the latest supervisor, other than `known`.
    fn progress<'a>(&'a self, known: Option<&'a Progress>) -> BoxFuture<'a, Progress>;

    /// Waits until the latest supervisor has gone, and says why if the host has evicted it. The
    /// host may know that only after a successor has been launched.
    fn eviction(&self) -> BoxFuture<'static, Option<String>>;

    /// Begins to stop the latest supervisor, if there is one. It must not overtake a `launch`
    /// whose future was dropped.
    fn stop(&self) -> BoxFuture<'_, Result<()>>;

    /// Waits until the latest supervisor has gone.
    fn stopped(&self) -> BoxFuture<'_, ()>;
}

/// News of a supervisor that has not called yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It may still come, and waits for this.
    Delayed(String),
    /// It will not come. The text follows [`Launcher::describe`], such as "was deleted".
    Lost(String),
}
