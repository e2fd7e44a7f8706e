//! Runs a volume's supervisor in a mounter pod. There is one at a time, and its name is on disk
//! before it is created. An update takes effect with the next pod.

use std::mem;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::Instrument;

use super::members::Members;
use super::record::{self, Definition, Record};
use super::{Backend, NAMESPACE, pod, pod_status};
use crate::backoff::Backoff;
use crate::mounter::{Folder, Health, Hooks, Launcher, Progress, blocking};

const BRIEF: Duration = Duration::from_secs(1);
const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));

pub struct PodLauncher {
    backend: Arc<dyn Backend>,
    folder: Folder,
    record: Mutex<Record>,
    members: Arc<Mutex<Members>>,
    next: Mutex<Next>,
    /// Held while the record is written and the pod created, which goes on if its caller is dropped.
    creation: Arc<tokio::sync::Mutex<()>>,
}

/// What the next pod is to run.
#[derive(Default)]
struct Next {
    /// The Mounter's latest definition, if its volumes are to take that.
    offer: Option<Definition>,
    goes_back: bool,
}

impl PodLauncher {
    pub fn new(
        backend: Arc<dyn Backend>,
        folder: Folder,
        record: Record,
        members: Arc<Mutex<Members>>,
    ) -> Self {
        let (next, creation) = Default::default();
        Self { backend, folder, record: Mutex::new(record), members, next, creation }
    }

    fn name(&self) -> Option<String> {
        self.record.lock().definition.pod.metadata.name.clone()
    }

    pub fn pod(&self) -> Pod {
        self.record.lock().definition.pod.clone()
    }

    pub fn revision(&self) -> Option<String> {
        self.record.lock().definition.revision.clone()
    }

    pub fn offer(&self, definition: Option<Definition>) {
        let revision = definition.as_ref().and_then(|it| it.revision.as_ref());
        self.record.lock().rejected.take_if(|rejected| revision != Some(rejected));
        self.next.lock().offer = definition;
    }

    pub fn forget_rejection(&self) {
        self.record.lock().rejected = None;
    }

    /// Returns the pod of the definition on offer, unless that is in use or has been rolled back.
    pub fn due(&self) -> Option<Pod> {
        let (record, next) = (self.record.lock(), self.next.lock());
        let offer = next.offer.as_ref()?;
        let is_known = [&record.definition.revision, &record.rejected].contains(&&offer.revision);
        (!is_known).then(|| offer.pod.clone())
    }

    /// Chooses the next pod's definition and name.
    fn prepare_launch(&self) -> Record {
        let consumer = self.members.lock().requests().next().map(|it| it.consumer.clone());
        let (record, next) = (&mut *self.record.lock(), &mut *self.next.lock());
        if mem::take(&mut next.goes_back)
            && let Some(fallback) = record.fallback.take()
        {
            record.definition = fallback;
        } else if let Some(offer) =
            next.offer.clone().filter(|it| it.revision != record.definition.revision)
        {
            let last = mem::replace(&mut record.definition, offer);
            record.fallback.get_or_insert(last);
        }
        let (mounter, consumer) = (
            &record.request.attributes.mounter,
            consumer.as_ref().unwrap_or(&record.request.consumer),
        );
        pod::christen(&mut record.definition.pod, mounter, self.folder.id(), consumer);
        record.clone()
    }

    /// Keeps the pod's readiness equal to the volume's health, until the volume has gone. A brief
    /// outage is not worth a write.
    pub async fn follow_health(&self, mut health: watch::Receiver<Health>) {
        let (mut shown, mut backoff) = (None, RETRIES);
        let has_gate = self.pod().spec.iter().any(|it| it.readiness_gates.is_some());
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
        async move {
            let _no_creation = self.creation.lock().await;
            let (record, folder) = (self.record.lock().clone(), self.folder.clone());
            blocking(move || record.write(&folder)).await
        }
        .boxed()
    }

    fn record_publication<'a>(
        &'a self,
        target: &'a Path,
        may_be_bound: bool,
    ) -> BoxFuture<'a, Result<()>> {
        let (is_shared, folder) = (self.record.lock().sharing.is_some(), self.folder.clone());
        let request = self.members.lock().request(target).cloned();
        async move {
            match request {
                // The volume's own record has its only publication.
                _ if !is_shared => Ok(()),
                Some(request) if may_be_bound => {
                    blocking(move || record::write_publication(&folder, &request)).await
                }
                Some(request) => {
                    blocking(move || record::remove_publication(&folder, &request.target)).await
                }
                None if may_be_bound => bail!("it has been unpublished meanwhile"),
                None => Ok(()),
            }
        }
        .boxed()
    }

    fn hooks(&self) -> Hooks {
        self.record.lock().definition.hooks()
    }

    fn is_on_trial(&self) -> bool {
        let has_fallback = self.record.lock().fallback.is_some();
        has_fallback && !self.next.lock().goes_back
    }

    fn end_trial(&self, has_served: bool) -> BoxFuture<'_, Result<()>> {
        let mut record = self.record.lock();
        record.rejected = record.definition.revision.clone().filter(|_| !has_served);
        // Until the next pod has a name, the record has to describe the one that exists.
        record.fallback.take_if(|_| has_served);
        self.next.lock().goes_back = !has_served;
        drop(record);
        self.record()
    }

    fn launch(&self) -> BoxFuture<'_, Result<()>> {
        let record = self.prepare_launch();
        async move {
            let creating = Arc::clone(&self.creation).lock_owned().await;
            let (backend, folder) = (Arc::clone(&self.backend), self.folder.clone());
            let create = async move {
                let _creating = creating;
                let pod =
                    blocking(move || record.write(&folder).map(|()| record.definition.pod)).await?;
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
