//! Repeating a step until it works, each time that what it lacked may have come.

use std::collections::HashMap;
use std::mem::discriminant;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::api_server::ApiServer;
use super::reservations::Reservations;
use super::service_names;
use super::waits::{Step, Waiting};
use crate::backoff::Backoff;
use crate::linux::watch::PathWatch;
use crate::manifest::Kind;
use crate::pending::Awaited;
use crate::report;
use crate::volume::csi::Drivers;

/// The node's pauses between attempts, and between the starts of a container.
pub const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(60));

/// An attempt that takes less is not worth showing as a wait.
const NOTICEABLE: Duration = Duration::from_millis(100);

/// A driver that is still starting may refuse a good request, so it is asked this often.
const REFUSALS_TO_BELIEVE: u32 = 5;

/// Knows the sources of change that can end a wait.
#[derive(Clone)]
pub struct Retrier {
    pub api: Arc<ApiServer>,
    pub reservations: Arc<Reservations>,
    pub drivers: Arc<Drivers>,
}

impl Retrier {
    /// Returns an error's text, with a hint if that names a Service that is not there.
    fn explained(&self, error: &anyhow::Error) -> String {
        let message = format!("{error:#}");
        let missing = service_names::named_in(&message).find(|it| !self.api.store.knows(it));
        match missing.map(|service| service_names::hint(&service)) {
            Some(hint) if !message.contains(&hint) => format!("{} ({hint})", message.trim_end()),
            _ => message,
        }
    }

    /// Repeats `attempt` until it works, each time that what it lacked may have come. `doing` says
    /// what a slow attempt is busy with.
    pub async fn retry<T, F: Future<Output = Result<T>>>(
        &self,
        waiting: Waiting<'_>,
        doing: &str,
        mut attempt: impl FnMut() -> F,
    ) -> T {
        let (key, step) = &waiting.id;
        // A long wait for one thing must not delay the first retry after another.
        let mut backoffs = HashMap::new();
        let mut watched: Option<PathWatch> = None;
        let (mut last_awaited, mut refusals) = (None, 0);
        loop {
            let watch = |kinds| self.api.store.watch(kinds).and(&self.drivers.changed);
            let mut objects = watch(Kind::NOT_RUN).and(&self.reservations.changed);
            // An attempt notes its progress in objects, and so would wake itself and its like.
            let mut corrections = watch(&[]).and(&self.api.corrected);
            waiting.try_again();
            let mut running = pin!(attempt());
            let outcome = match tokio::time::timeout(NOTICEABLE, &mut running).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    // After an error, that error is the better thing to show; after a wait, it is stale.
                    if last_awaited != Some(Awaited::Retry) {
                        waiting.set(doing, Some(Awaited::Progress), false);
                    }
                    running.await
                }
            };
            let error = match outcome {
                Ok(value) => return value,
                Err(error) => error,
            };
            let (mut awaited, message) = (Awaited::by(&error).cloned(), self.explained(&error));
            let backoff = backoffs.entry(awaited.as_ref().map(discriminant)).or_insert(BACKOFF);
            refusals = if awaited == Some(Awaited::Correction) { refusals + 1 } else { 0 };
            if refusals > 0 && (refusals < REFUSALS_TO_BELIEVE || *step == Step::Undo) {
                awaited = Some(Awaited::Retry);
            }
            let described = step.describe(&message);
            // Every pod with a new claim waits for it.
            let is_fault = !matches!(awaited, Some(Awaited::Claim(_) | Awaited::Progress));
            let is_new = self.api.events.record(key, is_fault, step.reason(), described.clone());
            // A node that is being taken down tells of every failure by itself.
            if is_new && awaited == Some(Awaited::Retry) && !self.api.is_closing() {
                report::warning(format_args!("{key}: {described}; trying again"));
            }
            waiting.set(&message, awaited.clone(), true);
            last_awaited.clone_from(&awaited);

            let file = awaited.as_ref().and_then(Awaited::file);
            if let (Some(file), None) = (file, &watched) {
                // The file may have come before the watch did, so look once more.
                watched = PathWatch::new(file).ok();
                if watched.is_some() {
                    continue;
                }
            }
            let file_changed = async {
                match watched.take() {
                    Some(watch) => watch.changed().await,
                    None => std::future::pending().await,
                }
            };
            match awaited {
                // What these await announces itself, so a node that waits for them is idle.
                Some(
                    Awaited::Object | Awaited::Claim(_) | Awaited::Driver(_) | Awaited::OtherPod(_),
                ) => {
                    objects.next().await;
                }
                _ => tokio::select! {
                    () = backoff.sleep() => {}
                    () = corrections.next() => {}
                    () = file_changed => {}
                },
            }
        }
    }
}
