//! Runs a volume's supervisor in a mounter pod. There is one at a time, and its name is on disk
//! before it is created.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::Instrument;

use super::record::Record;
use super::{Backend, NAMESPACE, pod, pod_status};
use crate::backoff::Backoff;
use crate::mounter::{Folder, Health, Launcher, Progress, blocking};

const BRIEF: Duration = Duration::from_secs(1);
const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));

pub struct PodLauncher {
    backend: Arc<dyn Backend>,
    folder: Folder,
    record: Mutex<Record>,
    /// Held during a creation, which goes on if its caller is dropped.
    creation: Arc<tokio::sync::Mutex<()>>,
}

impl PodLauncher {
    pub fn new(backend: Arc<dyn Backend>, folder: Folder, record: Record) -> Self {
        Self { backend, folder, record: Mutex::new(record), creation: Arc::default() }
    }

    fn name(&self) -> Option<String> {
        self.record.lock().pod.metadata.name.clone()
    }

    /// Keeps the pod's readiness equal to the volume's health, until the volume has gone. A brief
    /// outage is not worth a write.
    pub async fn follow_health(&self, mut health: watch::Receiver<Health>) {
        let (mut shown, mut backoff) = (None, RETRIES);
        let has_gate = self.record.lock().pod.spec.iter().any(|it| it.readiness_gates.is_some());
        loop {
            if *health.borrow_and_update() != Health::Serving {
                // Either way, the health is read again.
                let _ = timeout(BRIEF, health.wait_for(|it| *it == Health::Serving)).await;
            }
            let trouble = match &*health.borrow_and_update() {
                Health::Serving => Some(None),
                Health::Impaired(reason) | Health::Healing(reason) => Some(Some(reason.clone())),
                Health::Starting(_) | Health::Stopping(_) | Health::Gone(_) => None,
            };
            if let Some((name, trouble)) = self.name().filter(|_| has_gate).zip(trouble)
                && let now = Some((name.clone(), trouble.is_some()))
                && now != shown
            {
                let written = self.backend.show_health(&name, trouble.as_deref()).await;
                if let Err(error) = written {
                    tracing::debug!("cannot set the readiness of {name}: {error:#}");
                    // Either way, it is tried again.
                    let _ = timeout(backoff.next(), health.changed()).await;
                    continue;
                }
                (shown, backoff) = (now, RETRIES);
            }
            if health.changed().await.is_err() {
                return;
            }
        }
    }
}

impl Launcher for PodLauncher {
    fn describe(&self) -> String {
        format!("the mounter pod {NAMESPACE}/{}", self.name().unwrap_or_default())
    }

    fn record(&self) -> BoxFuture<'_, Result<()>> {
        let (record, folder) = (self.record.lock().clone(), self.folder.clone());
        blocking(move || record.write(&folder)).boxed()
    }

    fn launch(&self) -> BoxFuture<'_, Result<()>> {
        let record = {
            let mut record = self.record.lock();
            record.pod.metadata.name = Some(pod::name(&record.request.mounter, self.folder.id()));
            record.clone()
        };
        async move {
            let creating = Arc::clone(&self.creation).lock_owned().await;
            let (backend, folder) = (Arc::clone(&self.backend), self.folder.clone());
            let create = async move {
                let _creating = creating;
                let pod = blocking(move || record.write(&folder).map(|()| record.pod)).await?;
                backend.create_pod(pod).await
            };
            let created = tokio::spawn(create.in_current_span()).await?;
            created.with_context(|| format!("cannot create {}", self.describe()))
        }
        .boxed()
    }

    fn progress<'a>(&'a self, known: Option<&'a Progress>) -> BoxFuture<'a, Progress> {
        async move {
            let mut news = None;
            if let Some(name) = self.name() {
                let mut has_news = |pod: Option<&Pod>| {
                    news = pod_status::progress(pod).filter(|progress| Some(progress) != known);
                    news.is_some()
                };
                self.backend.watch_pod(&name, &mut has_news).await;
            }
            news.unwrap_or_else(|| Progress::Lost("does not exist".to_owned()))
        }
        .boxed()
    }

    fn eviction(&self) -> BoxFuture<'static, Option<String>> {
        let (backend, name, place) = (Arc::clone(&self.backend), self.name(), self.describe());
        async move {
            let mut reason = None;
            let mut is_known = |pod: Option<&Pod>| {
                reason = pod.and_then(pod_status::eviction);
                reason.is_some() || pod.is_none()
            };
            backend.watch_pod(&name?, &mut is_known).await;
            Some(format!("{place} has been evicted: {}", reason?))
        }
        .boxed()
    }

    fn stop(&self) -> BoxFuture<'_, Result<()>> {
        async move {
            let _no_creation = self.creation.lock().await;
            let Some(name) = self.name() else { return Ok(()) };
            let deleted = self.backend.delete_pod(&name).await;
            deleted.with_context(|| format!("cannot delete {}", self.describe()))
        }
        .boxed()
    }

    fn stopped(&self) -> BoxFuture<'_, ()> {
        async move {
            if let Some(name) = self.name() {
                self.backend.watch_pod(&name, &mut |pod| pod.is_none()).await;
            }
        }
        .boxed()
    }
}
