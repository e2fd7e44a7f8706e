//! Keeps track of a volume's mounter pod. There is at most one, and its name is on disk first.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::folder::Record;
use super::link::{Greeting, Link};
use super::volume::Volume;
use super::{NAMESPACE, blocking, pod};
use crate::csi::wire::Map;

/// A pod that was deleted by force is gone from the API while its supervisor still runs.
const LAST_WORD: Duration = Duration::from_millis(500);
/// The pod's grace period, and time for the kubelet to say that it is over.
const REMOVAL_TIME: Duration = Duration::from_secs(30);

pub struct Runner {
    volume: Arc<Volume>,
    record: Record,
    /// Goes on if its caller is cancelled, so that a deletion cannot overtake it.
    creation: Option<JoinHandle<Result<()>>>,
}

impl Runner {
    pub fn new(volume: Arc<Volume>, record: Record) -> Self {
        Self { volume, record, creation: None }
    }

    fn name(&self) -> Option<&str> {
        self.record.pod.metadata.name.as_deref()
    }

    pub async fn furnish(&self, secrets: Map) -> Result<()> {
        let (folder, user) = (self.volume.folder.clone(), self.record.user);
        folder.write(&self.record)?;
        blocking(move || folder.furnish(user, &secrets)).await
    }

    /// Waits for the supervisor of an earlier driver, unless its pod is lost.
    pub async fn meet_again(&self, link: &mut Link) -> Option<Greeting> {
        let lost = async {
            self.trouble().await;
            sleep(LAST_WORD).await;
        };
        tokio::select! {
            greeting = link.supervisors.recv() => greeting,
            () = lost => None,
        }
    }

    /// Starts a new pod, and waits for its supervisor. No utility may be running.
    pub async fn replace_pod(&mut self, link: &mut Link) -> Result<Greeting> {
        let volume = Arc::clone(&self.volume);
        if let Some(name) = self.name() {
            volume.host.delete_pod(name).await.with_context(|| format!("cannot delete {self}"))?;
        }
        while link.supervisors.try_recv().is_ok() {}
        self.record.pod.metadata.name = Some(pod::name(&volume.order.mounter, volume.folder.id()));
        volume.folder.write(&self.record)?;
        volume.waits_for(&format!("{self} has not started yet"));

        let (host, pod) = (Arc::clone(&volume.host), self.record.pod.clone());
        let created = self.creation.insert(tokio::spawn(async move { host.start_pod(pod).await }));
        let created = created.await;
        self.creation = None;
        created?.with_context(|| format!("cannot create {self}"))?;
        tokio::select! {
            biased;
            Some(greeting) = link.supervisors.recv() => Ok(greeting),
            trouble = self.trouble() => Err(anyhow!("{self} {trouble}")),
        }
    }

    async fn trouble(&self) -> String {
        let mut trouble = None;
        if let Some(name) = self.name() {
            let mut is_in_trouble = |pod: Option<&Pod>| {
                if let Some(cause) = pod::delay(pod) {
                    self.volume.waits_for(&format!("{self} has not started yet: {cause}"));
                }
                trouble = pod::trouble(pod);
                trouble.is_some()
            };
            self.volume.host.watch_pod(name, &mut is_in_trouble).await;
        }
        trouble.unwrap_or_default()
    }

    /// Waits for a creation that is under way.
    pub async fn settle(&mut self) {
        if let Some(creation) = self.creation.take() {
            let _ = creation.await;
        }
    }

    pub async fn remove_pod(&self) -> Result<()> {
        let (Some(name), host) = (self.name(), &self.volume.host) else { return Ok(()) };
        self.volume.waits_for(&format!("{self} is stopping"));
        host.delete_pod(name).await.with_context(|| format!("cannot delete {self}"))?;
        // The next pod's utility must not meet this one. A finalizer must not keep the volume.
        let _ = timeout(REMOVAL_TIME, host.watch_pod(name, &mut |pod| pod.is_none())).await;
        Ok(())
    }
}

impl fmt::Display for Runner {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the mounter pod {NAMESPACE}/{}", self.name().unwrap_or_default())
    }
}
