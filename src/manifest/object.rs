//! The kinds of object that mountlet acts on.

use std::fmt;
use std::sync::Arc;

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{
    ConfigMap, Endpoints, PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec, Pod,
    PodSpec, PodTemplateSpec, Secret, Service,
};
use k8s_openapi::api::storage::v1::{CSIDriver, StorageClass};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::mounter::Mounter;
use super::snapshot::{VolumeSnapshot, VolumeSnapshotClass, VolumeSnapshotContent};

/// One of the types in [`Object`].
pub trait Resource: k8s_openapi::Metadata<Ty = ObjectMeta> + Clone + Into<Object> {
    const OBJECT_KIND: Kind;

    fn from_object(object: &Object) -> Option<&Arc<Self>>;

    fn name(&self) -> &str {
        self.metadata().name.as_deref().unwrap_or_default()
    }

    /// Returns the namespace, which is empty for a kind that has no namespaces.
    fn namespace(&self) -> &str {
        self.metadata().namespace.as_deref().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self.metadata().uid.as_deref().unwrap_or_default()
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata().annotations.as_ref()?.get(key).map(String::as_str)
    }

    fn key(&self) -> Key {
        Key::new(Self::OBJECT_KIND, self.namespace(), self.name())
    }
}

macro_rules! kinds {
    ($($kind:ident),*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Kind {
            $($kind),*
        }

        impl Kind {
            /// All kinds. Each comes after the kinds that it refers to.
            pub const ALL: &[Kind] = &[$(Kind::$kind),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Kind::$kind => <$kind as k8s_openapi::Resource>::KIND),*
                }
            }

            pub fn api_version(self) -> &'static str {
                match self {
                    $(Kind::$kind => <$kind as k8s_openapi::Resource>::API_VERSION),*
                }
            }
        }

        /// An object of any kind that mountlet acts on. It is cheap to clone.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(untagged)]
        pub enum Object {
            $($kind(Arc<$kind>)),*
        }

        impl Object {
            pub fn deserialize_as<'de, D: serde::Deserializer<'de>>(
                kind: Kind,
                deserializer: D,
            ) -> Result<Self, D::Error> {
                match kind {
                    $(Kind::$kind => Arc::deserialize(deserializer).map(Self::$kind)),*
                }
            }

            pub fn kind(&self) -> Kind {
                match self {
                    $(Self::$kind(_) => Kind::$kind),*
                }
            }

            pub fn metadata(&self) -> &ObjectMeta {
                match self {
                    $(Self::$kind(object) => &object.metadata),*
                }
            }

            pub fn metadata_mut(&mut self) -> &mut ObjectMeta {
                match self {
                    $(Self::$kind(object) => &mut Arc::make_mut(object).metadata),*
                }
            }
        }

        $(
            impl From<$kind> for Object {
                fn from(object: $kind) -> Self {
                    Self::$kind(Arc::new(object))
                }
            }

            impl Resource for $kind {
                const OBJECT_KIND: Kind = Kind::$kind;

                fn from_object(object: &Object) -> Option<&Arc<Self>> {
                    match object {
                        Object::$kind(object) => Some(object),
                        _ => None,
                    }
                }
            }
        )*
    };
}

kinds!(
    ConfigMap,
    Secret,
    Endpoints,
    Service,
    CSIDriver,
    Mounter,
    StorageClass,
    PersistentVolume,
    PersistentVolumeClaim,
    VolumeSnapshotClass,
    VolumeSnapshotContent,
    VolumeSnapshot,
    DaemonSet,
    Deployment,
    StatefulSet,
    Job,
    Pod
);

/// The kinds that stand for data. A named run keeps them, and their deletion takes work.
pub const STORAGE: [Kind; 4] = [
    Kind::PersistentVolume,
    Kind::PersistentVolumeClaim,
    Kind::VolumeSnapshot,
    Kind::VolumeSnapshotContent,
];

impl Kind {
    /// The kinds that neither are nor make pods.
    pub const NOT_RUN: &[Kind] = Self::ALL.split_at(Self::DaemonSet as usize).0;

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.name() == name)
    }

    pub fn is_namespaced(self) -> bool {
        !matches!(
            self,
            Self::CSIDriver
                | Self::Mounter
                | Self::StorageClass
                | Self::PersistentVolume
                | Self::VolumeSnapshotClass
                | Self::VolumeSnapshotContent
        )
    }
}

impl Object {
    pub fn key(&self) -> Key {
        let ObjectMeta { namespace, name, .. } = self.metadata();
        Key::new(self.kind(), namespace.as_deref().unwrap_or(""), name.as_deref().unwrap_or(""))
    }

    pub fn pod_template(&self) -> Option<&PodTemplateSpec> {
        match self {
            Self::Job(job) => Some(&job.spec.as_ref()?.template),
            Self::DaemonSet(set) => Some(&set.spec.as_ref()?.template),
            Self::Deployment(deployment) => Some(&deployment.spec.as_ref()?.template),
            Self::StatefulSet(set) => Some(&set.spec.as_ref()?.template),
            _ => None,
        }
    }

    /// The pod that this object is or makes, and the path of that field.
    pub fn pod_spec(&self) -> Option<(&PodSpec, &'static str)> {
        match self {
            Self::Pod(pod) => Some((pod.spec.as_ref()?, "spec")),
            _ => Some((self.pod_template()?.spec.as_ref()?, "spec.template.spec")),
        }
    }

    /// The claims that this object is or makes, each with the path of its field.
    pub fn claim_specs(&self) -> Vec<(&PersistentVolumeClaimSpec, String)> {
        let mut claims = Vec::new();
        match self {
            Self::PersistentVolumeClaim(claim) => {
                claims.extend(claim.spec.as_ref().map(|spec| (spec, "spec".to_owned())));
            }
            Self::StatefulSet(set) => {
                let templates =
                    set.spec.iter().flat_map(|it| it.volume_claim_templates.iter().flatten());
                claims.extend(templates.enumerate().filter_map(|(index, it)| {
                    Some((it.spec.as_ref()?, format!("spec.volumeClaimTemplates[{index}]")))
                }));
            }
            _ => {}
        }
        if let Some((pod, path)) = self.pod_spec() {
            claims.extend(pod.volumes.iter().flatten().enumerate().filter_map(|(index, it)| {
                let template = it.ephemeral.as_ref()?.volume_claim_template.as_ref()?;
                Some((&template.spec, format!("{path}.volumes[{index}].ephemeral")))
            }));
        }
        claims
    }

    pub fn pod_spec_mut(&mut self) -> Option<&mut PodSpec> {
        let template = match self {
            Self::Pod(pod) => return Arc::make_mut(pod).spec.as_mut(),
            Self::Job(job) => &mut Arc::make_mut(job).spec.as_mut()?.template,
            Self::DaemonSet(set) => &mut Arc::make_mut(set).spec.as_mut()?.template,
            Self::Deployment(deployment) => &mut Arc::make_mut(deployment).spec.as_mut()?.template,
            Self::StatefulSet(set) => &mut Arc::make_mut(set).spec.as_mut()?.template,
            _ => return None,
        };
        template.spec.as_mut()
    }
}

/// Reads what mountlet itself wrote. Manifests take the strict way, through `load`.
impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use serde::de::Error;
        let value = serde_json::Value::deserialize(deserializer)?;
        let kind = value["kind"].as_str().and_then(Kind::from_name);
        let kind = kind.ok_or_else(|| Error::custom("no known kind"))?;
        Self::deserialize_as(kind, value).map_err(Error::custom)
    }
}

/// What names an object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub kind: Kind,
    /// The namespace, which is empty for a kind that has no namespaces.
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        let namespace = if kind.is_namespaced() { namespace } else { "" };
        Self { kind, namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

/// Formats the key as kubectl does: `pod/web`.
impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.kind.name().to_lowercase(), self.name)
    }
}
