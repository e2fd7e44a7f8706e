//! The `Mounter` kind: a mount utility in an image, and what pods may ask of it.

mod admission;
pub mod attributes;
pub mod classes;
mod faults;
pub mod volumes;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Container, EnvVar, LocalObjectReference, PodSpec, ResourceRequirements, SecurityContext,
    Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

pub use admission::Refusal;

/// The CSI driver that serves Mounters.
pub const DRIVER: &str = "csi.mountlet.dev";
/// The volume attribute that names the Mounter.
pub const MOUNTER_ATTRIBUTE: &str = "mounter";
/// No parameter can have these names.
pub const RESERVED_NAMES: [&str; 3] = [MOUNTER_ATTRIBUTE, "MOUNT_POINT", "SECRETS_DIR"];
/// The names of mountlet's own volumes in a mounter pod start with this.
pub const OWN_VOLUMES: &str = "mountlet-";
/// The labels, annotations and volume attributes that mountlet gives a meaning start with this.
pub const OWN_KEYS: &str = "mountlet.dev/";
/// The largest number in a `readinessProbe` or a `preUnmount`: a day's seconds.
const MOST_OF_HOOK: i64 = 86400;
#[cfg(test)]
const NAME_PATTERN: &str = "^[A-Za-z_][A-Za-z0-9_.-]*$";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mounter {
    pub api_version: String,
    pub kind: String,
    pub metadata: ObjectMeta,
    pub spec: MounterSpec,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<MounterStatus>,
}

/// What the controller has found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase")]
pub struct MounterStatus {
    /// The generation of the Mounter that was checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    pub valid: bool,
    /// The first fault of a Mounter that is not valid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// How many volumes it serves. Pods that share a utility count once.
    pub volumes: i64,
}

/// A mount utility in an image. Pods use it through the CSI driver csi.mountlet.dev.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase")]
#[cfg_attr(test, schemars(extend("required" = ["image", "command", "namespaces"])))]
pub struct MounterSpec {
    /// The image that holds the utility.
    #[cfg_attr(test, schemars(length(min = 1)))]
    pub image: String,
    /// The utility and its arguments. $(MOUNT_POINT), $(SECRETS_DIR), $(FS_GROUP) and parameters are expanded.
    #[cfg_attr(test, schemars(length(min = 1)))]
    pub command: Vec<String>,
    /// FUSE runs the utility without privileges. Privileged lets it mount by itself.
    pub mode: Mode,
    /// Transparent keeps open files working when the utility ends. Remount, the default, heals only paths.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healing: Option<Healing>,
    /// The call after which a write outlasts the utility. The default needs both an fsync and a close.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writes_stored_by: Option<WritesStoredBy>,
    /// How long the utility may leave calls unanswered before it is killed and replaced. By default it never is.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(range(min = 1, max = i32::MAX)))]
    pub restart_unresponsive_after_seconds: Option<i64>,
    /// Runs after each start of the utility. Applications get the mount once this has succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub readiness_probe: Option<ReadinessProbe>,
    /// Runs before the unmount and before the utility's pod is stopped. It has to store what the utility has cached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pre_unmount: Option<PreUnmount>,
    /// When running volumes take a changed Mounter or Secret: at once, or when their mounter pod is deleted. By default they keep their Mounter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update_strategy: Option<UpdateStrategy>,
    /// Lets equal inline volumes of one namespace share a utility on a node, as the pods of a PersistentVolume do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share_inline_volumes: Option<bool>,
    /// Gives the utility a token of the application's service account, in the file $(TOKEN_FILE).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_account_token: Option<ServiceAccountToken>,
    /// The namespaces whose pods may use this Mounter. "*" stands for all.
    #[cfg_attr(test, schemars(length(min = 1)))]
    pub namespaces: Vec<String>,
    /// The volume attributes that a pod may set.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(test, schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"])))]
    pub parameters: Vec<Parameter>,
    /// The keys of the volume's Secret that become environment variables.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(test, schemars(inner(pattern(NAME_PATTERN))))]
    pub secret_env: Vec<String>,
    /// As in a container. Values are expanded like the command.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<EnvVar>,
    /// As in a container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
    /// As in a pod.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<Volume>,
    /// As in a container.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volume_mounts: Vec<VolumeMount>,
    /// As in a pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_network: Option<bool>,
    /// As in a container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_pull_policy: Option<PullPolicy>,
    /// Labels for the mounter pods.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pod_labels: BTreeMap<String, String>,
    /// Annotations for the mounter pods.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pod_annotations: BTreeMap<String, String>,
    /// As in a pod. The Secrets are in the driver's namespace.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub image_pull_secrets: Vec<LocalObjectReference>,
    /// A service account in the driver's namespace. Without one, the utility gets no token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_account_name: Option<String>,
    /// The utility's user and group. The default is 65534 for FUSE, and 0 for Privileged.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(range(min = 0, max = i32::MAX)))]
    pub run_as_user: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum Mode {
    #[default]
    #[serde(rename = "FUSE")]
    Fuse,
    Privileged,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum Healing {
    #[default]
    Remount,
    Transparent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum WritesStoredBy {
    Write,
    Fsync,
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum UpdateStrategy {
    RollingUpdate,
    OnDelete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[cfg_attr(test, schemars(extend("required" = ["audience"])))]
pub struct ServiceAccountToken {
    /// Who is to accept the token, such as sts.amazonaws.com.
    #[cfg_attr(test, schemars(length(min = 1)))]
    pub audience: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[cfg_attr(test, schemars(extend("required" = ["name", "pattern"])))]
pub struct Parameter {
    /// The volume attribute, and the name in $(name).
    #[cfg_attr(test, schemars(pattern(NAME_PATTERN)))]
    pub name: String,
    /// A regular expression that has to match the whole value.
    #[cfg_attr(test, schemars(length(min = 1)))]
    pub pattern: String,
    /// Without a default, every volume has to set the parameter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase")]
#[cfg_attr(test, schemars(extend("required" = ["exec"])))]
pub struct ReadinessProbe {
    pub exec: Exec,
    /// The limit on one run.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(range(min = 1, max = MOST_OF_HOOK)))]
    pub timeout_seconds: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(range(min = 1, max = MOST_OF_HOOK)))]
    pub period_seconds: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(range(min = 1, max = MOST_OF_HOOK)))]
    pub failure_threshold: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase")]
#[cfg_attr(test, schemars(extend("required" = ["exec"])))]
pub struct PreUnmount {
    pub exec: Exec,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(range(min = 1, max = MOST_OF_HOOK)))]
    pub timeout_seconds: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[cfg_attr(test, schemars(extend("required" = ["command"])))]
pub struct Exec {
    #[cfg_attr(test, schemars(length(min = 1)))]
    pub command: Vec<String>,
}

/// A readiness probe's times, with their defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbeTimes {
    pub timeout_seconds: u32,
    pub period_seconds: u32,
    pub failure_threshold: u32,
}

impl ReadinessProbe {
    pub fn times(&self) -> ProbeTimes {
        ProbeTimes {
            timeout_seconds: self.timeout_seconds.unwrap_or(10) as u32,
            period_seconds: self.period_seconds.unwrap_or(1) as u32,
            failure_threshold: self.failure_threshold.unwrap_or(30) as u32,
        }
    }
}

impl PreUnmount {
    pub fn seconds(&self) -> u32 {
        self.timeout_seconds.unwrap_or(30) as u32
    }
}

impl Default for Mounter {
    fn default() -> Self {
        use k8s_openapi::Resource;
        let (api_version, kind) = (Self::API_VERSION.into(), Self::KIND.into());
        let (metadata, spec, status) = Default::default();
        Self { api_version, kind, metadata, spec, status }
    }
}

impl k8s_openapi::Resource for Mounter {
    const API_VERSION: &str = "mountlet.dev/v1alpha1";
    const GROUP: &str = "mountlet.dev";
    const KIND: &str = "Mounter";
    const VERSION: &str = "v1alpha1";
    const URL_PATH_SEGMENT: &str = "mounters";
    type Scope = k8s_openapi::ClusterResourceScope;
}

impl k8s_openapi::Metadata for Mounter {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl MounterSpec {
    /// The fields that are as in a pod, in a pod with one container.
    pub fn as_pod(&self) -> PodSpec {
        let container = Container {
            image: Some(self.image.clone()),
            env: Some(self.env.clone()),
            resources: self.resources.clone(),
            volume_mounts: Some(self.volume_mounts.clone()),
            security_context: Some(SecurityContext {
                privileged: Some(self.mode == Mode::Privileged),
                ..Default::default()
            }),
            ..Default::default()
        };
        PodSpec {
            containers: vec![container],
            volumes: Some(self.volumes.clone()),
            service_account_name: self.service_account_name.clone(),
            ..Default::default()
        }
    }
}
