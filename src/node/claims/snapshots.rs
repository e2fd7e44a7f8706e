//! A VolumeSnapshot's life: taking or finding its content, and release by the deletion policy.
//!
//! A content is written before the first CreateSnapshot. While it has no handle, the driver may
//! hold a snapshot that only another such call can name.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim as Claim};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use super::{ClaimController, not_bound, source, volume_of};
use crate::manifest::mounter::volumes::is_mounters;
use crate::manifest::snapshot::{
    SnapshotError, SnapshotStatus, VolumeSnapshot as Snapshot, VolumeSnapshotClass as Class,
    VolumeSnapshotContent as Content,
};
use crate::manifest::{Key, Kind, Quantity, Resource};
use crate::node::api_server::ApiServer;
use crate::node::object::{has_driver, is_bound, is_deleting};
use crate::node::waits::{Step, Waits};
use crate::pending::Awaited;
use crate::report;
use crate::store::{self, Store};
use crate::volume::csi::{self, Snapshotter};

const IS_DEFAULT: &str = "snapshot.storage.kubernetes.io/is-default-class";

/// Fails while a snapshot of a deleted claim is to come. Whoever deletes it may rely on that.
pub(super) fn ensure_none_awaited(store: &Store, waits: &Waits, claim: &Claim) -> Result<()> {
    let can_be_taken =
        volume_of(store, claim).is_some_and(|it| has_driver(&it) && !is_mounters(&it));
    let is_awaited = |snapshot: &&Arc<Snapshot>| {
        snapshot.claim() == Some(claim.key())
            && !waits.is_abandoned(&snapshot.key())
            && match content_of(store, snapshot) {
                Some(content) => !content.is_ready(),
                None => {
                    can_be_taken
                        && is_bound(claim)
                        && !is_deleting(&***snapshot)
                        && is_in_time(snapshot, claim)
                }
            }
    };
    let Some(key) = store.list().iter().find(is_awaited).map(|it| it.key()) else { return Ok(()) };
    let message = format!("{key} is being taken of it; wait for that, or delete it");
    Err(Awaited::Claim(key).because(message))
}

/// Tells whether a snapshot was asked for before any deletion of its claim.
fn is_in_time(snapshot: &Snapshot, claim: &Claim) -> bool {
    !is_deleting(claim) || snapshot.metadata.creation_timestamp <= claim.metadata.deletion_timestamp
}

/// Deletes the snapshots of a node that is being removed. That is nobody's wish to lose one that was
/// imported, or that has outlived its VolumeSnapshot, so those get the policy Retain first.
pub fn delete_all(api: &ApiServer) -> Result<()> {
    let store = &api.store;
    for content in store.list::<Content>() {
        let snapshot = snapshot_of(store, &content);
        let is_leaving = snapshot.as_ref().map_or(is_deleting(&*content), |it| is_deleting(&**it));
        if !is_leaving && (content.is_imported() || snapshot.is_none()) {
            store.update(&content.key(), |it: &mut Content| {
                it.spec.deletion_policy = "Retain".into()
            })?;
        }
        api.delete(&content.key(), None)?;
    }
    store.list::<Snapshot>().iter().try_for_each(|snapshot| api.delete(&snapshot.key(), None))
}

/// Returns the contents that are being deleted, or whose snapshots are.
pub fn leaving_contents(store: &Store) -> Vec<Arc<Content>> {
    let mut contents = store.list::<Content>();
    contents.retain(|content| match snapshot_of(store, content) {
        Some(snapshot) => is_deleting(&*snapshot),
        None => is_left_to_delete(store, content),
    });
    contents
}

/// Tells whether a content is deleted, and has no snapshot, not even one that is set aside.
fn is_left_to_delete(store: &Store, content: &Content) -> bool {
    let uid = content.spec.volume_snapshot_ref.uid.as_deref();
    is_deleting(content) && !uid.is_some_and(|uid| store.may_exist(&content.snapshot(), uid))
}

/// Returns the content that is bound to a snapshot.
fn content_of(store: &Store, snapshot: &Snapshot) -> Option<Arc<Content>> {
    let content = store.get::<Content>("", &snapshot.content().name)?;
    (content.spec.volume_snapshot_ref.uid.as_deref() == Some(snapshot.uid())).then_some(content)
}

fn snapshot_of(store: &Store, content: &Content) -> Option<Arc<Snapshot>> {
    let (key, uid) = (content.snapshot(), content.spec.volume_snapshot_ref.uid.as_deref());
    store.get::<Snapshot>(&key.namespace, &key.name).filter(|it| Some(it.uid()) == uid)
}

impl ClaimController {
    /// Gives a task to each new snapshot, and to each deleted content that has no snapshot.
    pub fn tend_new_snapshots(self: &Arc<Self>) {
        let store = &self.api.store;
        for snapshot in store.list::<Snapshot>() {
            if self.tended.lock().insert(snapshot.uid().to_owned()) {
                tokio::spawn(self.clone().tend_snapshot(snapshot));
            }
        }
        for content in store.list::<Content>() {
            if is_left_to_delete(store, &content)
                && self.tended.lock().insert(content.uid().to_owned())
            {
                let this = self.clone();
                tokio::spawn(async move {
                    let (key, doing) = (content.key(), "it is being deleted");
                    let waiting = this.waits.begin(&key, Step::Undo, &|| ());
                    this.wind_up(waiting, content.uid(), doing, || this.dispose(&key)).await;
                });
            }
        }
    }

    /// Runs from a snapshot's creation to its removal.
    async fn tend_snapshot(self: Arc<Self>, snapshot: Arc<Snapshot>) {
        let (store, key) = (&self.api.store, snapshot.key());
        let current =
            || store.get::<Snapshot>(&key.namespace, &key.name).unwrap_or(snapshot.clone());
        let show = || self.show_status(&current());
        show();
        let deleted = async {
            let mut changes = store.watch(&[Kind::VolumeSnapshot]);
            while !is_deleting(&*current()) {
                changes.next().await;
            }
        };
        let ready = async {
            let waiting = self.waits.begin(&key, Step::Snapshot, &show);
            self.retrier.retry(waiting, "it is being taken", || self.make_ready(current())).await;
            show();
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = deleted => {}
            () = ready => {}
        }
        let waiting = self.waits.begin(&key, Step::Undo, &show);
        let release = || self.release_snapshot(current());
        self.wind_up(waiting, snapshot.uid(), "it is being deleted", release).await;
    }

    /// Shows the state of a snapshot's content, and why it is not further.
    fn show_status(&self, snapshot: &Snapshot) {
        let content = content_of(&self.api.store, snapshot);
        let told = content.as_ref().and_then(|it| it.status.clone()).unwrap_or_default();
        let waits = self.waits.of(&snapshot.key()).into_iter().map(|(_, wait)| wait);
        let mut failures = waits.filter(|it| it.failed && it.awaited != Some(Awaited::Progress));
        let error = failures.next().map(|wait| {
            let shown = snapshot.status.clone().and_then(|status| status.error);
            let shown = shown.filter(|error| error.message.as_ref() == Some(&wait.message));
            shown.unwrap_or(SnapshotError { time: Some(store::now()), message: Some(wait.message) })
        });
        let time =
            told.creation_time.and_then(|nanos| Timestamp::from_nanosecond(nanos.into()).ok());
        let status = SnapshotStatus {
            bound_volume_snapshot_content_name: content.map(|it| it.name().to_owned()),
            creation_time: time.map(Time),
            ready_to_use: told.ready_to_use.or(Some(false)),
            restore_size: told.restore_size.map(|it| Quantity::of_bytes(it).into()),
            error,
        };
        self.api.store.observe(&snapshot.key(), |it: &mut Snapshot| it.status = Some(status));
    }

    async fn make_ready(&self, snapshot: Arc<Snapshot>) -> Result<()> {
        let store = &self.api.store;
        store.ensure_readable(&snapshot.content())?;
        let content = match (content_of(store, &snapshot), snapshot.claim()) {
            (Some(content), _) if content.is_ready() => return Ok(()),
            (Some(content), _) => content,
            (None, Some(claim)) => self.plan(&snapshot, &claim).await?,
            (None, None) => self.bind_content(&snapshot)?,
        };
        if !self.ask_driver(&snapshot, &content).await? {
            bail!(Awaited::Progress.because("the driver is still at work on it"));
        }
        self.api.events.normal(&snapshot.key(), "SnapshotReady", "it can be restored");
        Ok(())
    }

    /// Writes the content of a snapshot that is to be taken of `claim`.
    async fn plan(&self, snapshot: &Snapshot, claim: &Key) -> Result<Arc<Content>> {
        let store = &self.api.store;
        let (volume, driver) = volume_to_take(store, snapshot, claim)?;
        let class = class_for(store, snapshot, &driver)?;
        let snapshotter = self.snapshotter(&driver, &*volume).await?;
        let content = snapshotter.plan(store, snapshot, &class, &volume)?;
        store.update(&snapshot.key(), |snapshot: &mut Snapshot| {
            snapshot.spec.volume_snapshot_class_name = Some(class.name().to_owned());
        })?;
        store.create(content)?;
        store.require("", &snapshot.content().name)
    }

    /// Binds the content that a snapshot names.
    fn bind_content(&self, snapshot: &Snapshot) -> Result<Arc<Content>> {
        let (store, key) = (&self.api.store, snapshot.content());
        let content = store.require::<Content>("", &key.name)?;
        let obstacle = if is_deleting(&*content) {
            "is being deleted"
        } else if !content.is_imported() || content.spec.volume_snapshot_ref.uid.is_some() {
            "was made for another snapshot; write a new one, with its handle as source.snapshotHandle"
        } else if content.snapshot() != snapshot.key() {
            "does not name this snapshot and its namespace in volumeSnapshotRef; correct that"
        } else {
            store.update(&key, |content: &mut Content| {
                content.spec.volume_snapshot_ref.uid = Some(snapshot.uid().to_owned());
            })?;
            return store.require("", &key.name);
        };
        bail!(Awaited::Object.because(format!("{key} {obstacle}")))
    }

    /// Has the driver take or find a snapshot, notes its answer, and returns whether it is ready.
    async fn ask_driver(&self, snapshot: &Snapshot, content: &Content) -> Result<bool> {
        let store = &self.api.store;
        let snapshotter = self.snapshotter(&content.spec.driver, content).await?;
        let told = if content.is_imported() {
            let class = content.spec.volume_snapshot_class_name.as_ref();
            let class = class.map(|name| store.require::<Class>("", name)).transpose()?;
            let secret = class.map(|it| it.secret("snapshotter-list", snapshot)).transpose()?;
            snapshotter.look_up(store, content, secret.flatten()).await?
        } else {
            match snapshotter.create(store, content).await {
                Err(error) if content.handle().is_none() && !csi::may_have_happened(&error) => {
                    return self.api.forget(&content.key()).and(Err(error));
                }
                told => told?,
            }
        };
        let is_ready = told.ready_to_use == Some(true);
        store.update(&content.key(), |content: &mut Content| content.status = Some(told))?;
        Ok(is_ready)
    }

    /// Applies the deletion policy, and removes the snapshot last, so that a crash repeats the rest.
    async fn release_snapshot(&self, snapshot: Arc<Snapshot>) -> Result<()> {
        let (store, key) = (&self.api.store, snapshot.key());
        store.ensure_readable(&snapshot.content())?;
        source::ensure_unused(store, &key)?;
        let is_under_way = |content: &Arc<Content>| !content.is_ready() && !content.is_imported();
        if let Some(content) = content_of(store, &snapshot).filter(is_under_way) {
            // This also waits out an earlier call, which could else undo the deletion.
            if let Err(error) = self.ask_driver(&snapshot, &content).await {
                let lacks_handle =
                    content_of(store, &snapshot).is_some_and(|it| it.handle().is_none());
                let was_sent = Awaited::by(&error) == Some(&Awaited::Retry);
                if lacks_handle || was_sent && csi::may_have_happened(&error) {
                    return Err(error);
                }
            }
        }
        if let Some(content) = content_of(store, &snapshot) {
            if is_deleting(&*content) || content.spec.deletion_policy == "Delete" {
                self.dispose(&content.key()).await?;
            } else {
                tell_that_it_stays(&key, &content);
            }
        }
        self.api.forget(&key)
    }

    /// Removes a content, and if its policy says so, the driver's snapshot.
    async fn dispose(&self, key: &Key) -> Result<()> {
        let store = &self.api.store;
        let Some(content) = store.get::<Content>("", &key.name) else { return Ok(()) };
        if content.spec.deletion_policy != "Delete" {
            tell_that_it_stays(key, &content);
        } else if content.handle().is_some() {
            self.snapshotter(&content.spec.driver, &*content)
                .await?
                .delete(store, &content)
                .await?;
        }
        self.api.forget(key)
    }

    /// Finds a driver's controller, on the node that has made `object` if there are several.
    async fn snapshotter(&self, driver: &str, object: &impl Resource) -> Result<Snapshotter> {
        Snapshotter::find(&self.drivers, driver, self.home(object)).await
    }
}

fn tell_that_it_stays(deleted: &Key, content: &Content) {
    if let Some(handle) = content.handle() {
        let driver = &content.spec.driver;
        report::notice(format_args!("{deleted}: driver {driver} keeps the snapshot {handle}"));
    }
}

/// Returns the volume of a snapshot's claim, and its driver.
fn volume_to_take(
    store: &Store,
    snapshot: &Snapshot,
    key: &Key,
) -> Result<(Arc<PersistentVolume>, String)> {
    let claim = store.require::<Claim>(&key.namespace, &key.name)?;
    if !is_in_time(snapshot, &claim) {
        bail!(Awaited::Object.because(format!("{key} is being deleted")));
    }
    let volume = volume_of(store, &claim).filter(|_| is_bound(&claim));
    let volume = volume.ok_or_else(|| not_bound(&claim))?;
    let source = volume.spec.clone().and_then(|spec| spec.csi);
    let source = source.with_context(|| {
        format!("{key} is not a CSI driver's, so it has no snapshots; copy its files instead")
    })?;
    Ok((volume, source.driver))
}

/// Returns the class that a snapshot names, or else the default one of `driver`.
fn class_for(store: &Store, snapshot: &Snapshot, driver: &str) -> Result<Arc<Class>> {
    let obstacle = match &snapshot.spec.volume_snapshot_class_name {
        Some(name) => match store.require::<Class>("", name)? {
            class if class.driver == driver => return Ok(class),
            class => {
                format!("{} is for {}, and the claim is of {driver}", class.key(), class.driver)
            }
        },
        None => {
            let mut defaults = store.list::<Class>();
            defaults.retain(|it| it.driver == driver && it.annotation(IS_DEFAULT) == Some("true"));
            match &defaults[..] {
                [class] => return Ok(class.clone()),
                all => format!("the CSI driver {driver} has {} default classes", all.len()),
            }
        }
    };
    let cure = "name a VolumeSnapshotClass of that driver in volumeSnapshotClassName";
    bail!(Awaited::Object.because(format!("{obstacle}; {cure}")))
}
