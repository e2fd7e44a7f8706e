//! Leader election by a Lease.
//!
//! Clocks of different nodes are never compared. A standby takes the Lease once it has seen no
//! change for the Lease's duration, and a leader stops well before that if it cannot renew it.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::runtime::watcher;
use kube::{Api, Client};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::cache::Cache;
use super::requests::plain;
use crate::driver::NAMESPACE;

const NAME: &str = "mountlet-controller";
const DURATION: Duration = Duration::from_secs(15);
/// How long a leader acts after it has sent its last successful renewal.
const TERM: Duration = Duration::from_secs(10);
const RENEWAL: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_secs(1);
const REQUEST_TIME: Duration = Duration::from_secs(3);

pub struct Election {
    api: Api<Lease>,
    /// The pod's name. A container that has restarted takes its own Lease at once.
    identity: String,
}

impl Election {
    pub fn new(client: Client, identity: String) -> Self {
        Self { api: Api::namespaced(client, NAMESPACE), identity }
    }

    /// Waits for the Lease, and then runs `work`.
    ///
    /// # Errors
    ///
    /// If the Lease is lost. `work` has been dropped by then.
    pub async fn lead(&self, work: impl Future<Output = ()>) -> Result<()> {
        let (lease, renewed) = self.acquire().await;
        tracing::info!("became the leader");
        tokio::select! {
            // After a stall, the end of the term is noticed before any more work is done.
            biased;
            error = self.keep(lease, renewed) => Err(error.context("no longer the leader")),
            () = work => Ok(()),
        }
    }

    /// Frees the Lease, if this pod holds it, so that a standby need not wait.
    pub async fn resign(&self) -> Result<()> {
        let release = async {
            let lease = self.api.get_opt(NAME).await.map_err(plain)?;
            if let Some(mut lease) = lease.filter(|it| holder(it) == Some(&self.identity)) {
                lease.spec.get_or_insert_default().holder_identity = None;
                self.api.replace(NAME, &Default::default(), &lease).await.map_err(plain)?;
            }
            Ok(())
        };
        timeout(REQUEST_TIME, release).await?
    }

    async fn acquire(&self) -> (Lease, Instant) {
        let (cache, changed) = (Cache::default(), Notify::new());
        let selection = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
        let follow = cache.follow(self.api.clone(), selection, |_| true, |_| changed.notify_one());
        let attempts = async {
            cache.filled().await;
            let mut pause = Duration::ZERO;
            loop {
                let seen = cache.get(&format!("{NAMESPACE}/{NAME}"));
                // The holder of a Lease that was deleted acts on until it learns of that.
                pause = seen.as_deref().map_or(pause, |it| wait_of(it, &self.identity));
                if timeout(pause, changed.notified()).await.is_ok() {
                    continue;
                }
                let sent = Instant::now();
                match self.write(seen.as_deref()).await {
                    Ok(lease) => return (lease, sent),
                    Err(error) => tracing::info!("cannot take the Lease: {error:#}"),
                }
                sleep(RETRY).await;
            }
        };
        tokio::select! {
            () = follow => unreachable!("a watch has no end"),
            taken = attempts => taken,
        }
    }

    /// Renews the Lease until that fails, and returns why it did.
    async fn keep(&self, mut lease: Lease, mut renewed: Instant) -> Error {
        loop {
            sleep_until(renewed + RENEWAL).await;
            let end = renewed + TERM;
            match timeout_at(end, self.renew(lease)).await {
                Ok(Ok(next)) => (lease, renewed) = next,
                Ok(Err(error)) => return error,
                Err(_) => return anyhow!("the Lease could not be renewed for {TERM:?}"),
            }
        }
    }

    /// Tries until it succeeds, or the Lease is no longer this pod's.
    async fn renew(&self, mut lease: Lease) -> Result<(Lease, Instant)> {
        loop {
            let sent = Instant::now();
            match self.write(Some(&lease)).await {
                Ok(lease) => return Ok((lease, sent)),
                Err(error) => tracing::warn!("cannot renew the Lease: {error:#}"),
            }
            // A write that had no answer may still have been made.
            if let Ok(Ok(current)) = timeout(REQUEST_TIME, self.api.get_opt(NAME)).await {
                let own = current.filter(|it| holder(it) == Some(&self.identity));
                lease = own.context("the Lease was taken or deleted")?;
            }
            sleep(RETRY).await;
        }
    }

    /// Makes this pod the holder, unless the Lease is no longer as `seen`.
    async fn write(&self, seen: Option<&Lease>) -> Result<Lease> {
        let lease = held_by(seen.cloned().unwrap_or_default(), &self.identity, Timestamp::now());
        let request = async {
            match seen {
                Some(_) => self.api.replace(NAME, &Default::default(), &lease).await,
                None => self.api.create(&Default::default(), &lease).await,
            }
        };
        timeout(REQUEST_TIME, request).await?.map_err(plain)
    }
}

fn holder(lease: &Lease) -> Option<&String> {
    lease.spec.as_ref()?.holder_identity.as_ref().filter(|it| !it.is_empty())
}

/// Returns how long a Lease has to stay as it is before `identity` may take it.
fn wait_of(lease: &Lease, identity: &str) -> Duration {
    if holder(lease).is_none_or(|it| it == identity) {
        return Duration::ZERO;
    }
    let seconds = lease.spec.as_ref().and_then(|it| it.lease_duration_seconds?.try_into().ok());
    seconds.map_or(DURATION, Duration::from_secs)
}

fn held_by(mut lease: Lease, identity: &str, now: Timestamp) -> Lease {
    let is_new = holder(&lease).is_none_or(|it| it != identity);
    lease.metadata.name = Some(NAME.to_owned());
    let spec = lease.spec.get_or_insert_default();
    if is_new {
        spec.holder_identity = Some(identity.to_owned());
        spec.acquire_time = Some(MicroTime(now));
        spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |it| it.saturating_add(1)));
    }
    spec.renew_time = Some(MicroTime(now));
    spec.lease_duration_seconds = Some(DURATION.as_secs() as i32);
    lease
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_lease_of_another_has_to_run_out() {
        let held = held_by(Lease::default(), "a", Timestamp::UNIX_EPOCH);
        assert_eq!(wait_of(&Lease::default(), "a"), Duration::ZERO);
        assert_eq!(wait_of(&held, "a"), Duration::ZERO);
        assert!(wait_of(&held, "b") > TERM);
        let transitions = |by| held_by(held.clone(), by, Timestamp::now()).spec?.lease_transitions;
        assert_eq!(["a", "b"].map(transitions), [Some(0), Some(1)]);
    }
}
