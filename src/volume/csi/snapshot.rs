//! CreateSnapshot, ListSnapshots and DeleteSnapshot, as external-snapshotter sends them.
//!
//! A content holds all that its calls need, so they can be repeated when its class has gone.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, SecretReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::provision::PROVISIONED_ON;
use super::{Controller, Drivers, MayHaveHappened, Role, failed, secrets};
use crate::csi::wire::{self, ControllerCapability};
use crate::manifest::snapshot::{
    ContentSource, ContentSpec, ContentStatus, VolumeSnapshot, VolumeSnapshotClass,
    VolumeSnapshotContent as Content,
};
use crate::manifest::{CSI_PREFIX, Kind, Resource};
use crate::store::Store;

/// The annotation with the parameters of CreateSnapshot, as JSON.
const PARAMETERS: &str = "mountlet.dev/parameters";
const DELETION_SECRET: [&str; 2] = [
    "snapshot.storage.kubernetes.io/deletion-secret-name",
    "snapshot.storage.kubernetes.io/deletion-secret-namespace",
];

/// The controller service of a driver that has snapshots.
pub struct Snapshotter(Controller);

impl Snapshotter {
    pub async fn find(drivers: &Drivers, driver: &str, node: Option<&str>) -> Result<Self> {
        let controller = drivers.controller(driver, Role::Snapshotter, node).await?;
        ensure!(
            controller.has(ControllerCapability::CreateDeleteSnapshot),
            "the CSI driver {driver} has no snapshots; copy the claim's files instead"
        );
        Ok(Self(controller))
    }

    /// Returns the content for a snapshot that is yet to be taken.
    pub fn plan(
        &self,
        store: &Store,
        snapshot: &VolumeSnapshot,
        class: &VolumeSnapshotClass,
        volume: &PersistentVolume,
    ) -> Result<Content> {
        let (name, volume) = (snapshot.content().name, volume.spec.clone().unwrap_or_default());
        let mut parameters = class.driver_parameters()?;
        if self.0.extra_create_metadata {
            let names = [
                ("volumesnapshot/name", snapshot.name()),
                ("volumesnapshot/namespace", snapshot.namespace()),
                ("volumesnapshotcontent/name", &name),
            ];
            parameters.extend(names.map(|(key, it)| (format!("{CSI_PREFIX}{key}"), it.to_owned())));
        }
        let mut annotations = wire::Map::from([
            (PARAMETERS.into(), serde_json::to_string(&parameters)?),
            (PROVISIONED_ON.into(), self.0.node.clone()),
        ]);
        if let Some(secret) = class.secret("snapshotter", snapshot)? {
            secrets(store, Some(&secret))?;
            let parts = [secret.name, secret.namespace].map(Option::unwrap_or_default);
            annotations.extend(DELETION_SECRET.map(String::from).into_iter().zip(parts));
        }
        let spec = ContentSpec {
            driver: class.driver.clone(),
            deletion_policy: class.deletion_policy.clone(),
            source: ContentSource {
                volume_handle: volume.csi.map(|source| source.volume_handle),
                snapshot_handle: None,
            },
            volume_snapshot_ref: ObjectReference {
                api_version: Some(Kind::VolumeSnapshot.api_version().into()),
                kind: Some(Kind::VolumeSnapshot.name().into()),
                namespace: Some(snapshot.namespace().into()),
                name: Some(snapshot.name().into()),
                uid: Some(snapshot.uid().into()),
                ..Default::default()
            },
            volume_snapshot_class_name: Some(class.name().into()),
            source_volume_mode: volume.volume_mode,
        };
        let metadata =
            ObjectMeta { name: Some(name), annotations: Some(annotations), ..Default::default() };
        Ok(Content { metadata, spec, ..Default::default() })
    }

    /// Has the snapshot taken. A repeated call tells how far it has come.
    pub async fn create(&self, store: &Store, content: &Content) -> Result<ContentStatus> {
        let (Controller { driver, client, timeout, .. }, spec) = (&self.0, &content.spec);
        let prepare = || {
            let parameters = content.annotation(PARAMETERS).map(serde_json::from_str).transpose();
            anyhow::Ok(wire::CreateSnapshotRequest {
                source_volume_id: spec.source.volume_handle.clone().unwrap_or_default(),
                name: format!("snapshot-{}", spec.volume_snapshot_ref.uid.as_deref().unwrap_or("")),
                secrets: secrets(store, Some(&deletion_secret(content)))?,
                parameters: parameters.context(PARAMETERS)?.unwrap_or_default(),
            })
        };
        let made = match client.call(prepare().context(MayHaveHappened)?, *timeout).await {
            Ok(reply) => reply.snapshot.unwrap_or_default(),
            Err(error) if error.may_have_created() => {
                return Err(failed(driver, &error).context(MayHaveHappened));
            }
            Err(error) => return Err(failed(driver, &error)),
        };
        ensure!(
            !made.snapshot_id.is_empty(),
            "driver {driver}: CreateSnapshot gave no snapshot_id"
        );
        Ok(status_of(made))
    }

    /// Asks about a snapshot that existed. If the driver cannot list any, it counts as ready.
    pub async fn look_up(
        &self,
        store: &Store,
        content: &Content,
        secret: Option<SecretReference>,
    ) -> Result<ContentStatus> {
        let Controller { driver, client, timeout, .. } = &self.0;
        let snapshot_id = content.handle().cloned().unwrap_or_default();
        if !self.0.has(ControllerCapability::ListSnapshots) {
            let assumed = wire::Snapshot { snapshot_id, ready_to_use: true, ..Default::default() };
            return Ok(status_of(assumed));
        }
        let request = wire::ListSnapshotsRequest {
            snapshot_id: snapshot_id.clone(),
            secrets: secrets(store, secret.as_ref())?,
        };
        let listed =
            client.call(request, *timeout).await.map_err(|error| failed(driver, &error))?;
        let mut all = listed.entries.into_iter().filter_map(|entry| entry.snapshot);
        all.find(|it| it.snapshot_id == snapshot_id).map(status_of).with_context(|| {
            let content = content.key();
            format!(
                "driver {driver} has no snapshot {snapshot_id}; correct the handle in {content}"
            )
        })
    }

    pub async fn delete(&self, store: &Store, content: &Content) -> Result<()> {
        let Controller { driver, client, timeout, .. } = &self.0;
        let request = wire::DeleteSnapshotRequest {
            snapshot_id: content.handle().cloned().unwrap_or_default(),
            // The Secret may have been deleted long ago; the driver can say if it minds.
            secrets: secrets(store, Some(&deletion_secret(content))).unwrap_or_default(),
        };
        client.call(request, *timeout).await.map(drop).map_err(|error| failed(driver, &error))
    }
}

/// Returns the Secret of a content's calls. It has no name if there is none.
pub fn deletion_secret(content: &Content) -> SecretReference {
    let [name, namespace] = DELETION_SECRET.map(|key| content.annotation(key).map(String::from));
    SecretReference { name, namespace }
}

fn status_of(snapshot: wire::Snapshot) -> ContentStatus {
    let nanos = |time: wire::Timestamp| {
        time.seconds.saturating_mul(1_000_000_000).saturating_add(time.nanos.into())
    };
    ContentStatus {
        snapshot_handle: Some(snapshot.snapshot_id),
        creation_time: snapshot.creation_time.map(nanos),
        ready_to_use: Some(snapshot.ready_to_use),
        restore_size: Some(snapshot.size_bytes).filter(|&size| size > 0),
    }
}
