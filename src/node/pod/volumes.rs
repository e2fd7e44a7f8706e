//! Setting a pod's volumes up, and keeping them current while it runs.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use k8s_openapi::api::core::v1 as api;
use tokio::time::Instant;

use super::Worker;
use crate::backoff::Backoff;
use crate::linux::path;
use crate::log::OrLog;
use crate::manifest::Kind;
use crate::manifest::mounter::DRIVER;
use crate::node::retry::BACKOFF;
use crate::node::waits::Step;
use crate::pending::is_missing;
use crate::state::{self, Keep, record};
use crate::volume::{Volume, Volumes, csi};

/// The pauses between repeated publishes: short at first, to show a driver's author the effect,
/// and later at the kubelet's pace.
const REPUBLISH: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

impl Worker {
    pub(super) async fn set_up_volumes(&self) {
        let Some(volumes) = self.volumes() else { return };
        // Another hostPath of the pod may lie in a folder that one of these makes.
        let makes_folder = |volume: &&api::Volume| {
            volume
                .host_path
                .as_ref()
                .is_some_and(|source| source.type_.as_deref() == Some("DirectoryOrCreate"))
        };
        let (first, rest): (Vec<_>, Vec<_>) = volumes.used().partition(makes_folder);
        for group in [first, rest] {
            join_all(group.into_iter().map(|volume| self.set_up_volume(volume))).await;
        }
    }

    async fn set_up_volume(&self, volume: &api::Volume) {
        let driver = self.volumes().and_then(|volumes| volumes.driver_of(volume));
        let doing = driver.map_or("it is being set up".into(), |name| {
            format!("waiting for the CSI driver {name} to publish it")
        });
        let ready = self
            .retry(Step::Volume(volume.name.clone()), &doing, || self.ready_volume(volume))
            .await;
        self.ready_volumes.lock().insert(volume.name.clone(), ready);
        // So the containers start on the larger volume. A failure does not hold them back.
        if let Some((claim, size)) = self.expansion_due(volume) {
            self.expand(volume, &claim, size).await;
        }
    }

    /// Sets a volume up. One that an earlier process has set up since the last reboot is left as it is.
    async fn ready_volume(&self, volume: &api::Volume) -> Result<Volume> {
        let folder = self.memory().join("volumes");
        let file = folder.join(&volume.name);
        if let Some(ready) = record::read_or_set_aside(&file, "the volume is set up again")? {
            return Ok(ready);
        }
        let ready = self.volumes().context("the pod has no node")?.set_up(volume).await?;
        state::create_private_dir(&folder)?;
        record::write(&file, &ready, Keep::Crash)?;
        Ok(ready)
    }

    /// Returns where a volume is on its node, once it is set up.
    pub fn volume(&self, name: &str) -> Option<Volume> {
        self.ready_volumes.lock().get(name).cloned()
    }

    /// Has the driver look at each Mounter's volume in which a container has other mounts. It then
    /// knows them, even if the kernel drops them in an outage while mountlet is down.
    pub(super) async fn show_nested_mounts(&self, container: &api::Container) {
        let Some(volumes) = self.volumes() else { return };
        let mounts = || container.volume_mounts.iter().flatten();
        let holds_another = |outer: &api::VolumeMount| {
            let place = path::clean(&outer.mount_path);
            mounts().any(|it| {
                path::clean(&it.mount_path).parent().is_some_and(|it| it.starts_with(&place))
            })
        };
        for volume in volumes.used() {
            if mounts().any(|mount| mount.name == volume.name && holds_another(mount))
                && volumes.driver_of(volume).as_deref() == Some(DRIVER)
                && let Some(ready) = self.volume(&volume.name)
            {
                csi::ask_for_statistics(&volumes, &ready).await.or_debug("show nested mounts");
            }
        }
    }

    pub(super) async fn keep_volumes_fresh(&self) -> Infallible {
        tokio::join!(self.follow_objects(), self.republish(), self.follow_expansions());
        std::future::pending().await
    }

    async fn follow_objects(&self) {
        let keys = self.volumes().and_then(|volumes| volumes.projected_objects());
        let Some(keys) = keys.filter(|_| self.context.role.can_objects_change()) else { return };
        let store = &self.context.api.store;
        let version =
            |key| store.object(key).map(|it| (it.metadata().uid.clone(), it.metadata().generation));
        let versions = || Vec::from_iter(keys.iter().map(version));
        let mut objects = store.watch(&[Kind::ConfigMap, Kind::Secret]);
        let mut desired = self.desired.subscribe();
        let mut backoff = BACKOFF;
        while let Some(volumes) = self.volumes() {
            let (written, mut due) = (versions(), None);
            match volumes.refresh().await {
                Ok(()) => backoff.reset(),
                Err(error) => {
                    // An object announces itself, but room on the disk does not.
                    due = (!is_missing(&error)).then(|| Instant::now() + backoff.next());
                    let error = error.context("a volume keeps its old content");
                    self.context.api.events.warn(&self.key, "FailedMount", error);
                }
            }
            let own_change = async {
                while versions() == written && due.is_none_or(|due| Instant::now() < due) {
                    objects.next_before(due).await;
                }
            };
            tokio::select! {
                () = own_change => {}
                _ = desired.changed() => {}
            }
        }
    }

    /// Repeats the publish of each volume whose driver asks for that.
    async fn republish(&self) {
        let Some(volumes) = self.volumes() else { return };
        join_all(volumes.used().map(|volume| self.republish_volume(&volumes, volume))).await;
    }

    /// Brings a Mounter's volume its Secret when that changes. Nothing else calls for a publish.
    async fn follow_secret(&self, volumes: &Volumes, volume: &api::Volume) {
        let key = volumes.publish_secret(volume).filter(|_| self.context.role.can_objects_change());
        let (Some(key), store) = (key, &self.context.api.store) else { return };
        let (mut changes, mut backoff) = (store.watch(&[Kind::Secret]), BACKOFF);
        let mut published = None;
        loop {
            let (secret, mut due) = (store.object(&key), None);
            if secret.is_some() && secret != published {
                match volumes.republish(volume).await {
                    Ok(()) => (published, backoff) = (secret, BACKOFF),
                    Err(error) => {
                        due = Some(Instant::now() + backoff.next());
                        let error =
                            error.context(format!("volume {} keeps its Secret", volume.name));
                        self.context.api.events.warn(&self.key, "FailedMount", error);
                    }
                }
            }
            changes.next_before(due).await;
        }
    }

    async fn republish_volume(&self, volumes: &Volumes, volume: &api::Volume) {
        match volumes.driver_of(volume).as_deref() {
            Some(DRIVER) => return self.follow_secret(volumes, volume).await,
            Some(_) => {}
            None => return,
        }
        let mut changes = self.context.api.store.watch(&[Kind::Secret, Kind::CSIDriver]);
        let mut pauses = REPUBLISH;
        loop {
            if !volumes.needs_republish(volume) {
                changes.next().await;
                continue;
            }
            changes.next_before(Some(Instant::now() + pauses.next())).await;
            if let Err(error) = volumes.republish(volume).await {
                let error = error.context(format!("volume {} stays as it is", volume.name));
                self.context.api.events.warn(&self.key, "FailedMount", error);
            }
        }
    }
}
