//! The `Mounter` kind: a mount utility in an image, and what pods may ask of it.

use std::collections::HashSet;
use std::path::Path;

use k8s_openapi::api::core::v1::{
    Container, EnvVar, LocalObjectReference, PodSpec, ResourceRequirements, SecurityContext,
    Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use regex::Regex;
use serde::{Deserialize, Serialize};

/// The CSI driver that serves Mounters.
pub const DRIVER: &str = "csi.mountlet.dev";
/// The volume attribute that names the Mounter.
pub const MOUNTER_ATTRIBUTE: &str = "mounter";
/// No parameter can have these names.
pub const RESERVED_NAMES: [&str; 3] = [MOUNTER_ATTRIBUTE, "MOUNT_POINT", "SECRETS_DIR"];
/// The names of mountlet's own volumes in a mounter pod start with this.
pub const OWN_VOLUMES: &str = "mountlet-";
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
        let (metadata, spec) = Default::default();
        Self { api_version: Self::API_VERSION.into(), kind: Self::KIND.into(), metadata, spec }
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

impl Parameter {
    /// Why `value` cannot be given to a utility, if it cannot.
    pub fn check(&self, value: &str) -> Result<(), String> {
        if value.starts_with('-') {
            Err("must not start with -".to_owned())
        } else if value.split('/').any(|element| element == "..") {
            Err("must not hold .. as a path element".to_owned())
        } else if value.contains(char::is_control) {
            Err("must not hold a control character".to_owned())
        } else if !self.regex()?.is_match(value) {
            Err(format!("must match {}", self.pattern))
        } else {
            Ok(())
        }
    }

    fn regex(&self) -> Result<Regex, String> {
        // Alone first, or `a)|(b` would get out of the anchors.
        let whole =
            Regex::new(&self.pattern).and(Regex::new(&format!(r"\A(?:{})\z", self.pattern)));
        whole.map_err(|error| {
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            format!("is not a regular expression: {cause}")
        })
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

    /// Each fault, after its field below `spec`. What is as in a pod is left to a pod's validation.
    pub fn faults(&self) -> Vec<(String, String)> {
        let mut faults = Vec::new();
        let mut refuse = |field: String, message: &str| faults.push((field, message.to_owned()));
        if self.image.trim().is_empty() {
            refuse("image".into(), "is required");
        }
        if self.command.first().is_none_or(String::is_empty) {
            refuse("command".into(), "is required; the image's entrypoint is not used");
        }
        if self.namespaces.is_empty() {
            refuse("namespaces".into(), r#"is required; list who may use it, or write ["*"]"#);
        }
        for (index, namespace) in self.namespaces.iter().enumerate() {
            let is_allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
            if namespace != "*" && (namespace.is_empty() || !namespace.bytes().all(is_allowed)) {
                refuse(format!("namespaces[{index}]"), r#"must be a namespace's name, or "*""#);
            }
        }
        match self.run_as_user {
            Some(0) if self.mode == Mode::Fuse => refuse(
                "runAsUser".into(),
                "must not be 0 in mode FUSE; choose another user, or mode: Privileged",
            ),
            Some(user) if !(0..=i32::MAX.into()).contains(&user) => {
                refuse("runAsUser".into(), "must be between 0 and 2147483647");
            }
            _ => {}
        }
        let is_transparent = self.healing == Some(Healing::Transparent);
        if is_transparent && self.mode == Mode::Privileged {
            let cure = "use mode: FUSE, or healing: Remount";
            refuse("healing".into(), &format!("a privileged utility cannot have a relay; {cure}"));
        }
        if self.writes_stored_by.is_some() && !is_transparent {
            refuse(
                "writesStoredBy".into(),
                "has no effect; set healing: Transparent, or remove it",
            );
        }
        if self
            .restart_unresponsive_after_seconds
            .is_some_and(|it| !(1..=i32::MAX.into()).contains(&it))
        {
            refuse("restartUnresponsiveAfterSeconds".into(), "must be between 1 and 2147483647");
        }
        self.check_hooks(&mut refuse);
        self.check_names(&mut refuse);
        self.check_volumes(&mut refuse);
        faults
    }

    fn check_hooks(&self, refuse: &mut impl FnMut(String, &str)) {
        let mut check = |hook: &str, exec: &Exec, numbers: &[(&str, Option<i64>)]| {
            if exec.command.first().is_none_or(String::is_empty) {
                refuse(format!("{hook}.exec.command"), "is required");
            }
            for (name, number) in numbers {
                if number.is_some_and(|it| !(1..=MOST_OF_HOOK).contains(&it)) {
                    refuse(
                        format!("{hook}.{name}"),
                        &format!("must be between 1 and {MOST_OF_HOOK}"),
                    );
                }
            }
        };
        if let Some(probe) = &self.readiness_probe {
            let numbers = [
                ("timeoutSeconds", probe.timeout_seconds),
                ("periodSeconds", probe.period_seconds),
                ("failureThreshold", probe.failure_threshold),
            ];
            check("readinessProbe", &probe.exec, &numbers);
        }
        if let Some(hook) = &self.pre_unmount {
            check("preUnmount", &hook.exec, &[("timeoutSeconds", hook.timeout_seconds)]);
        }
    }

    fn check_names(&self, refuse: &mut impl FnMut(String, &str)) {
        let not_a_name = "must be letters, digits, _, . and -, and start with a letter or _";
        let mut seen = HashSet::new();
        for (index, parameter) in self.parameters.iter().enumerate() {
            let field = |name| format!("parameters[{index}].{name}");
            if !is_name(&parameter.name) {
                refuse(field("name"), not_a_name);
            } else if RESERVED_NAMES.contains(&parameter.name.as_str()) {
                refuse(field("name"), "is reserved; choose another");
            } else if !seen.insert(&parameter.name) {
                refuse(field("name"), "is used twice");
            }
            if parameter.pattern.is_empty() {
                refuse(field("pattern"), "is required; make it as narrow as you can");
            } else if let Err(fault) = parameter.regex() {
                refuse(field("pattern"), &fault);
            } else if let Some(Err(fault)) =
                parameter.default.as_ref().map(|it| parameter.check(it))
            {
                refuse(field("default"), &fault);
            }
        }
        for (index, _) in self.secret_env.iter().enumerate().filter(|(_, key)| !is_name(key)) {
            refuse(format!("secretEnv[{index}]"), not_a_name);
        }
    }

    fn check_volumes(&self, refuse: &mut impl FnMut(String, &str)) {
        for (index, volume) in self.volumes.iter().enumerate() {
            if volume.name.starts_with(OWN_VOLUMES) {
                refuse(format!("volumes[{index}].name"), "must not start with mountlet-");
            }
            if volume.csi.as_ref().is_some_and(|csi| csi.driver.eq_ignore_ascii_case(DRIVER)) {
                refuse(format!("volumes[{index}].csi.driver"), "a Mounter cannot use a Mounter");
            }
        }
        for (index, mount) in self.volume_mounts.iter().enumerate() {
            let path = Path::new("/").join(&mount.mount_path);
            if path.starts_with("/mountlet") {
                refuse(format!("volumeMounts[{index}].mountPath"), "must not be in /mountlet");
            }
        }
    }
}

fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_are_checked_whatever_the_pattern_allows() {
        for (pattern, value, fault) in [
            ("[a-z]+", "docs", None),
            ("[a-z]+", "docs,allow_root", Some("must match")),
            ("a|b", "ab", Some("must match")),
            ("a)|(b", "ax", Some("not a regular expression")),
            ("(?s).*", "a..b/.c", None),
            ("(?s).*", "-o", Some("start with -")),
            ("(?s).*", "..", Some("path element")),
            ("(?s).*", "a/../b", Some("path element")),
            ("(?s).*", "a\nb", Some("control character")),
        ] {
            let said = Parameter { pattern: pattern.into(), ..Default::default() }.check(value);
            match fault {
                None => said.unwrap(),
                Some(fault) => assert!(said.unwrap_err().contains(fault), "{pattern} {value}"),
            }
        }
    }

    #[test]
    fn a_privileged_utility_cannot_heal_transparently() {
        let spec = json!({"image": "i", "command": ["c"], "namespaces": ["*"],
            "mode": "Privileged", "healing": "Transparent"});
        let faults = serde_json::from_value::<MounterSpec>(spec).unwrap().faults();
        assert_eq!(faults.iter().map(|(field, _)| field).collect::<Vec<_>>(), ["healing"]);
    }

    #[test]
    fn each_fault_names_its_field() {
        let parameter = json!({"name": "a", "pattern": "x"});
        for (key, value, field) in [
            ("image", json!(""), "image"),
            ("command", json!([]), "command"),
            ("namespaces", json!([]), "namespaces"),
            ("namespaces", json!(["team-*"]), "namespaces[0]"),
            ("preUnmount", json!({"timeoutSeconds": 5}), "preUnmount.exec.command"),
            (
                "readinessProbe",
                json!({"exec": {"command": ["c"]}, "periodSeconds": 0}),
                "readinessProbe.periodSeconds",
            ),
            ("runAsUser", json!(0), "runAsUser"),
            ("runAsUser", json!(-1), "runAsUser"),
            ("writesStoredBy", json!("Fsync"), "writesStoredBy"),
            ("secretEnv", json!(["../x"]), "secretEnv[0]"),
            ("parameters", json!([parameter, parameter]), "parameters[1].name"),
            ("parameters", json!([{"name": "mounter", "pattern": "x"}]), "parameters[0].name"),
            ("parameters", json!([{"name": "a"}]), "parameters[0].pattern"),
            ("parameters", json!([{"name": "a", "pattern": "("}]), "parameters[0].pattern"),
            (
                "parameters",
                json!([{"name": "a", "pattern": "x", "default": "y"}]),
                "parameters[0].default",
            ),
            ("volumes", json!([{"name": "mountlet-tmp"}]), "volumes[0].name"),
            ("volumes", json!([{"name": "a", "csi": {"driver": DRIVER}}]), "volumes[0].csi.driver"),
            (
                "volumeMounts",
                json!([{"name": "a", "mountPath": "mountlet/bin"}]),
                "volumeMounts[0].mountPath",
            ),
        ] {
            let mut spec = json!({"image": "i", "command": ["c"], "namespaces": ["*"]});
            spec[key] = value;
            let faults = serde_json::from_value::<MounterSpec>(spec).unwrap().faults();
            assert_eq!(faults.iter().map(|(field, _)| field).collect::<Vec<_>>(), [field]);
        }
    }
}
