//! The node of one `mountlet mount --mounter`. It has no pods but that Mounter's.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;

use super::api_server::NO_GRACE;
use super::engine::Engine;
use super::folder::{Folder, NodeLifetime};
use super::role::Role;
use super::settings::Options;
use super::shutdown::Terms;
use crate::container::log::Log;
use crate::driver::Backend;
use crate::log::OrLog;
use crate::manifest::{Kind, Object, Resource};
use crate::state::Root;
use crate::volume::spec_of;

const TERMS: Terms =
    Terms { keep_claims: false, grace: Some(2), patience: Duration::from_secs(20) };

pub struct MountNode(Arc<Engine>);

impl MountNode {
    pub fn dir(root: &Root, id: &str) -> PathBuf {
        NodeLifetime::Mount(id.to_owned()).dir(root)
    }

    /// Makes the node, or takes over what an earlier process has left of it.
    pub async fn open(root: &Root, id: &str) -> Result<Self> {
        let lifetime = NodeLifetime::Mount(id.to_owned());
        let is_busy = || format!("another process is using {}", lifetime.dir(root).display());
        let folder = Folder::lock_soon(root, &lifetime).await?.with_context(is_busy)?;
        let engine = Engine::open(root, folder, &Options::default(), Role::Mount)?;
        engine.start().await?;
        Ok(Self(engine))
    }

    pub fn apply(&self, objects: &[Object]) -> Result<()> {
        for object in objects {
            self.0.api().apply(object.clone())?;
        }
        Ok(())
    }

    pub fn backend(&self) -> Arc<dyn Backend> {
        self.0.backend()
    }

    /// Gives `show` each line that the pods print, on other threads. With `skips_earlier`, it
    /// leaves out what they have printed so far.
    pub async fn follow_output(
        &self,
        show: impl Fn(&[u8]) + Clone + Send + 'static,
        mut skips_earlier: bool,
    ) {
        let (mut changes, mut followed) = (self.0.api().store.watch(&[Kind::Pod]), BTreeSet::new());
        loop {
            for worker in self.0.forecast().workers.all() {
                let container = worker.running(&spec_of(&worker.pod()).containers[0].name);
                let Some(container) = container.filter(|it| followed.insert(it.id.clone())) else {
                    continue;
                };
                let (log, show) = (container.log(), show.clone());
                let skips_earlier = std::mem::take(&mut skips_earlier);
                tokio::task::spawn_blocking(move || {
                    copy(Log::follow(&log), skips_earlier, show).or_debug("follow a pod's output");
                });
            }
            changes.next().await;
        }
    }

    pub fn kill_pods(&self) -> Result<()> {
        let api = self.0.api();
        api.store.list::<Pod>().iter().try_for_each(|pod| api.delete(&pod.key(), Some(NO_GRACE)))
    }

    pub async fn remove(&self) -> Result<()> {
        let wound_up = self.0.ensure_empty(self.0.shutdown().wind_up(TERMS).await)?;
        self.0.dismantle().and(wound_up)
    }
}

fn copy(mut log: Log, skips_earlier: bool, show: impl Fn(&[u8])) -> Result<()> {
    if skips_earlier {
        log.tail(0, 0)?;
    }
    loop {
        match log.read()? {
            Some(record) => show(&record.text),
            None if log.wait() => {}
            None => return Ok(()),
        }
    }
}
