//! The kinds of `snapshot.storage.k8s.io/v1`, and what a class's parameters mean to a snapshotter.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{ObjectReference, SecretReference};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use serde::{Deserialize, Serialize};

use super::storage_class::{secret_templates, secret_use};
use super::validate::Format;
use super::{CSI_PREFIX, Key, Kind, Resource, text_of};

type Map = BTreeMap<String, String>;

pub const GROUP: &str = "snapshot.storage.k8s.io";
/// The calls that a class can name a Secret for.
const SECRET_USES: [&str; 4] =
    ["snapshotter", "snapshotter-list", "group-snapshotter", "group-snapshotter-get"];

/// Declares a kind of this group, with its fields beside the usual three.
macro_rules! kind {
    ($(#[$doc:meta])* $name:ident, $plural:literal, $scope:ty {
        $($(#[$attribute:meta])* $field:ident: $type:ty,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {
            pub api_version: String,
            pub kind: String,
            pub metadata: ObjectMeta,
            $($(#[$attribute])* pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                use k8s_openapi::Resource;
                Self {
                    api_version: Self::API_VERSION.into(),
                    kind: Self::KIND.into(),
                    metadata: ObjectMeta::default(),
                    $($field: Default::default(),)*
                }
            }
        }

        impl k8s_openapi::Resource for $name {
            const API_VERSION: &str = "snapshot.storage.k8s.io/v1";
            const GROUP: &str = GROUP;
            const KIND: &str = stringify!($name);
            const VERSION: &str = "v1";
            const URL_PATH_SEGMENT: &str = $plural;
            type Scope = $scope;
        }

        impl k8s_openapi::Metadata for $name {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

/// Declares parts of objects whose fields are all optional.
macro_rules! parts {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {$(
            #[serde(skip_serializing_if = "Option::is_none")]
            pub $field: Option<$type>,
        )*}
    )*};
}

kind!(VolumeSnapshotClass, "volumesnapshotclasses", ClusterResourceScope {
    driver: String,
    deletion_policy: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<Map>,
});

kind!(
    /// A user's wish for a snapshot. It is to its content what a claim is to its volume.
    VolumeSnapshot, "volumesnapshots", NamespaceResourceScope {
        spec: SnapshotSpec,
        #[serde(skip_serializing_if = "Option::is_none")]
        status: Option<SnapshotStatus>,
    }
);

kind!(
    /// A snapshot that a driver holds.
    VolumeSnapshotContent, "volumesnapshotcontents", ClusterResourceScope {
        spec: ContentSpec,
        #[serde(skip_serializing_if = "Option::is_none")]
        status: Option<ContentStatus>,
    }
);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SnapshotSpec {
    pub source: SnapshotSource,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_snapshot_class_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentSpec {
    pub driver: String,
    pub deletion_policy: String,
    pub source: ContentSource,
    pub volume_snapshot_ref: ObjectReference,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_snapshot_class_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_volume_mode: Option<String>,
}

parts! {
    SnapshotSource {
        persistent_volume_claim_name: String,
        volume_snapshot_content_name: String,
    }

    SnapshotStatus {
        bound_volume_snapshot_content_name: String,
        creation_time: Time,
        ready_to_use: bool,
        restore_size: Quantity,
        error: SnapshotError,
    }

    SnapshotError {
        time: Time,
        message: String,
    }

    ContentSource {
        volume_handle: String,
        snapshot_handle: String,
    }

    ContentStatus {
        snapshot_handle: String,
        creation_time: i64,
        ready_to_use: bool,
        restore_size: i64,
    }
}

impl VolumeSnapshot {
    pub fn is_ready(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.ready_to_use == Some(true))
    }

    /// Returns the claim that it is taken of, unless it stands for a snapshot that existed.
    pub fn claim(&self) -> Option<Key> {
        let name = self.spec.source.persistent_volume_claim_name.as_ref()?;
        Some(Key::new(Kind::PersistentVolumeClaim, self.namespace(), name))
    }

    /// Returns the content that it has, or will have.
    pub fn content(&self) -> Key {
        let named = self.spec.source.volume_snapshot_content_name.clone();
        let name = named.unwrap_or_else(|| format!("snapcontent-{}", self.uid()));
        Key::new(Kind::VolumeSnapshotContent, "", &name)
    }
}

impl VolumeSnapshotContent {
    pub fn is_ready(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.ready_to_use == Some(true))
    }

    /// Tells whether the snapshot existed, and was not taken for this object.
    pub fn is_imported(&self) -> bool {
        self.spec.source.snapshot_handle.is_some()
    }

    /// Returns the driver's id of the snapshot, once that is known.
    pub fn handle(&self) -> Option<&String> {
        let told = self.status.as_ref().and_then(|status| status.snapshot_handle.as_ref());
        told.or(self.spec.source.snapshot_handle.as_ref())
    }

    /// Returns the VolumeSnapshot that it is bound to, or kept for.
    pub fn snapshot(&self) -> Key {
        let ObjectReference { namespace, name, .. } = &self.spec.volume_snapshot_ref;
        Key::new(Kind::VolumeSnapshot, text_of(namespace), text_of(name))
    }
}

impl VolumeSnapshotClass {
    /// Returns the parameters that the driver gets.
    pub fn driver_parameters(&self) -> Result<Map> {
        let mut parameters = self.parameters.clone().unwrap_or_default();
        for (key, _) in parameters.extract_if(.., |key, _| key.starts_with(CSI_PREFIX)) {
            let purpose = secret_use(&key[CSI_PREFIX.len()..]);
            ensure!(
                purpose.is_some_and(|purpose| SECRET_USES.contains(&purpose)),
                "{} has the unknown parameter {key}; correct or remove it",
                self.key()
            );
        }
        Ok(parameters)
    }

    /// Returns the Secret for one kind of call. Its namespace takes nothing that the snapshot's
    /// author can choose, who could then use any namespace's Secret.
    pub fn secret(
        &self,
        purpose: &str,
        snapshot: &VolumeSnapshot,
    ) -> Result<Option<SecretReference>> {
        let (class, key) = (self.key(), format!("{CSI_PREFIX}{purpose}-secret-name"));
        let Some([name, namespace]) = secret_templates(&class, &self.parameters, &key)? else {
            return Ok(None);
        };
        let fill = |template: &str| {
            template
                .replace("${volumesnapshotcontent.name}", &snapshot.content().name)
                .replace("${volumesnapshot.namespace}", snapshot.namespace())
        };
        let name = fill(name).replace("${volumesnapshot.name}", snapshot.name());
        let namespace = fill(namespace);
        ensure!(
            Format::Subdomain.allows(&name) && Format::Label.allows(&namespace),
            "{class}: {name:?} in {namespace:?} is not a Secret's name; both parts take \
             ${{volumesnapshotcontent.name}} and ${{volumesnapshot.namespace}}, and the name also \
             ${{volumesnapshot.name}}"
        );
        Ok(Some(SecretReference { name: Some(name), namespace: Some(namespace) }))
    }
}
