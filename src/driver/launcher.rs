//! Runs a volume's supervisor in a mounter pod. There is one at a time, and its name is on disk
//! before it is created.

use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tracing::Instrument;

use super::record::Record;
use super::{Backend, NAMESPACE, pod};
use crate::mounter::{Folder, Launcher, Progress, blocking};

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
                    news = pod::progress(pod).filter(|progress| Some(progress) != known);
                    news.is_some()
                };
                self.backend.watch_pod(&name, &mut has_news).await;
            }
            news.unwrap_or_else(|| Progress::Lost("does not exist".to_owned()))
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
