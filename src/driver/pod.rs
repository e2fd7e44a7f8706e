//! The pod that runs a volume's utility.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Pod, VolumeMount};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::record::Record;
use super::{Backend, Consumer, NAMESPACE};
use crate::csi::wire::Map;
use crate::linux::apparmor;
use crate::manifest::mounter::{Mode, MounterSpec, OWN_VOLUMES};
use crate::mounter::{FUSERMOUNT, OUT, POD_DIR, SUPERVISOR};
use crate::protocol::{FOLDER, Hook, MOUNT_POINT, SECRETS, TOKEN};

/// Marks a mounter pod. Its value is the name of the volume's folder.
pub const VOLUME_LABEL: &str = "mountlet.dev/volume";
/// A mounter pod's Mounter: as an annotation, and as a label if the name is short enough for one.
pub const MOUNTER_KEY: &str = "mountlet.dev/mounter";
/// The condition, and readiness gate, which says that a mounter pod's volume is healthy.
pub const SERVING: &str = "mountlet.dev/Serving";
const CONSUMER_ANNOTATION: &str = "mountlet.dev/pod";
/// Keeps the kubelet sending this token, whatever becomes of the Mounter.
pub const AUDIENCE_ANNOTATION: &str = "mountlet.dev/audience";
const NAMESPACE_LABEL: &str = "mountlet.dev/namespace";
const PERSISTENT_VOLUME_ANNOTATION: &str = "mountlet.dev/persistent-volume";
/// Follows the volume's id in the label of a pod that only pulls an image.
pub const TRIAL_SUFFIX: &str = "-trial";
const LONGEST_LABEL: usize = 63;
const NOBODY: i64 = 65534;
/// The time that a pod gets to stop, beyond that of its `preUnmount`.
const GRACE_SECONDS: u32 = 10;
/// The paths at which the shim covers the image's own `fusermount`. libfuse tries the one that it
/// was built with before `PATH`.
const FUSERMOUNTS: [&str; 2] = ["/bin/fusermount", "/usr/bin/fusermount"];
const FUSERMOUNTS_3: [&str; 2] = ["/bin/fusermount3", "/usr/bin/fusermount3"];
const LOCAL_FUSERMOUNT: &str = "/usr/local/bin/fusermount3";

/// What a pod needs to know of its node.
pub struct Place<'a> {
    /// The volume's, as a hostPath names it.
    folder: &'a Path,
    heal_wait: Duration,
    /// Ubuntu's AppArmor confines whatever runs as `/usr/bin/fusermount3`, also in a container.
    confines_fusermount: bool,
}

impl<'a> Place<'a> {
    pub fn new(folder: &'a Path, heal_wait: Duration) -> Self {
        Self { folder, heal_wait, confines_fusermount: apparmor::may_have_profile("fusermount3") }
    }
}

pub fn user_of(spec: &MounterSpec) -> i64 {
    spec.run_as_user.unwrap_or(if spec.mode == Mode::Fuse { NOBODY } else { 0 })
}

/// Builds the pod, without a name. `values` are those of the parameters.
pub fn build(spec: &MounterSpec, record: &Record, mut values: Map, place: &Place) -> Result<Pod> {
    let fs_group = record.fs_group.unwrap_or_default();
    let token =
        spec.service_account_token.as_ref().map(|_| ("TOKEN_FILE", format!("{FOLDER}/{TOKEN}")));
    values.extend(token.clone().map(|(name, path)| (name.to_owned(), path)));
    values.insert("MOUNT_POINT".to_owned(), format!("{FOLDER}/{MOUNT_POINT}"));
    values.insert("SECRETS_DIR".to_owned(), format!("{FOLDER}/{SECRETS}"));
    // A Mounter may have a parameter or a variable of this name.
    if spec.env.iter().all(|given| given.name != "FS_GROUP") {
        values.entry("FS_GROUP".to_owned()).or_insert(fs_group.to_string());
    }

    let own_env = ["MOUNT_POINT", "SECRETS_DIR"].map(|name| (name, values[name].clone()));
    let own_env = own_env
        .into_iter()
        .chain([("FS_GROUP", fs_group.to_string()), ("HOME", "/tmp".into())])
        .chain(token);
    let own_env = own_env.filter(|(name, _)| spec.env.iter().all(|given| given.name != *name));
    let mut env: Vec<Value> =
        own_env.map(|(name, it)| json!({"name": name, "value": it})).collect();
    for mut variable in spec.env.iter().cloned() {
        variable.value = variable.value.map(|value| expand(&value, &values));
        env.push(json!(variable));
    }

    let (volumes, mounts) = volumes(spec, place);
    let command = command(spec, &values, place.heal_wait);
    // The relay has as long to close the files as the hook has to run.
    let drain_seconds = spec.pre_unmount.as_ref().map_or(0, |hook| 2 * hook.seconds());
    Ok(serde_json::from_value(json!({
        "metadata": metadata(spec, record, place),
        "spec": {
            // The kubelet would wait for minutes between restarts. The driver makes a new pod.
            "restartPolicy": "Never",
            "hostNetwork": spec.host_network,
            "dnsPolicy": if spec.host_network == Some(true) { "ClusterFirstWithHostNet" } else { "ClusterFirst" },
            "enableServiceLinks": false,
            "serviceAccountName": spec.service_account_name,
            "automountServiceAccountToken": spec.service_account_name.is_some(),
            "imagePullSecrets": spec.image_pull_secrets,
            "terminationGracePeriodSeconds": GRACE_SECONDS + drain_seconds,
            "readinessGates": [{"conditionType": SERVING}],
            "volumes": volumes,
            "containers": [{
                "name": "mounter",
                "image": spec.image,
                "imagePullPolicy": spec.image_pull_policy,
                "command": command,
                "env": env,
                "resources": spec.resources,
                "volumeMounts": mounts,
                "securityContext": security(spec),
                "terminationMessagePolicy": "FallbackToLogsOnError",
            }],
        },
    }))?)
}

fn metadata(spec: &MounterSpec, record: &Record, place: &Place) -> Value {
    let (mut labels, mut annotations) = (spec.pod_labels.clone(), spec.pod_annotations.clone());
    let (mounter, consumer) = (&record.request.attributes.mounter, &record.request.consumer);
    let id = place.folder.file_name().unwrap_or_default().to_string_lossy();
    let own =
        [(VOLUME_LABEL, &*id), (MOUNTER_KEY, mounter), (NAMESPACE_LABEL, &consumer.namespace)];
    let own = own.into_iter().filter(|(_, value)| (1..=LONGEST_LABEL).contains(&value.len()));
    labels.extend(own.map(|(key, value)| (key.to_owned(), value.to_owned())));
    annotations.insert(MOUNTER_KEY.to_owned(), mounter.clone());
    annotations
        .extend(record.nature.audience.clone().map(|it| (AUDIENCE_ANNOTATION.to_owned(), it)));
    if let Some((name, _)) = record.sharing.as_ref().and_then(|it| it.persistent_volume.clone()) {
        annotations.insert(PERSISTENT_VOLUME_ANNOTATION.to_owned(), name);
    }
    json!({"namespace": NAMESPACE, "labels": labels, "annotations": annotations})
}

/// Gives a pod a new name, and names one of its consumers.
pub fn christen(pod: &mut Pod, mounter: &str, id: &str, consumer: &Consumer) {
    pod.metadata.name = Some(name(mounter, id));
    let note = format!("{}/{}", consumer.namespace, consumer.name);
    pod.metadata.annotations.get_or_insert_default().insert(CONSUMER_ANNOTATION.to_owned(), note);
}

/// Makes of a mounter pod one that has its image, needs nothing else, and ends at once.
pub fn trial_of(mut pod: Pod) -> Pod {
    let id = format!("{}{TRIAL_SUFFIX}", volume_of(&pod).unwrap_or_default());
    pod.metadata.name = Some(name(purpose(&pod).0, &id) + TRIAL_SUFFIX);
    pod.metadata.labels.get_or_insert_default().insert(VOLUME_LABEL.to_owned(), id);
    let (spec, link) = (pod.spec.get_or_insert_default(), format!("{OWN_VOLUMES}link"));
    spec.readiness_gates = None;
    spec.volumes.iter_mut().for_each(|all| all.retain(|volume| volume.name == link));
    for container in &mut spec.containers {
        container.command = Some(vec![format!("{FOLDER}/{SUPERVISOR}"), "true".to_owned()]);
        (container.env, container.resources) = (None, None);
        container.volume_mounts.iter_mut().for_each(|all| all.retain(|mount| mount.name == link));
    }
    pod
}

/// Returns the supervisor's command line, which `embedded/supervisor.rs` describes.
fn command(spec: &MounterSpec, values: &Map, heal_wait: Duration) -> Vec<String> {
    let supervisor = format!("{FOLDER}/{SUPERVISOR}");
    let mode = if spec.mode == Mode::Privileged { "Privileged" } else { "FUSE" };
    let mut command =
        vec![supervisor.clone(), "supervise".into(), heal_wait.as_secs().to_string(), mode.into()];
    let probe = spec.readiness_probe.as_ref();
    let probe = probe.map(|it| (Hook::ReadinessProbe, it.times().timeout_seconds, &it.exec));
    let drain = spec.pre_unmount.as_ref().map(|it| (Hook::PreUnmount, it.seconds(), &it.exec));
    for (hook, seconds, exec) in probe.into_iter().chain(drain) {
        let count = 1 + exec.command.len();
        command.extend([hook.name().to_owned(), count.to_string(), seconds.to_string()]);
        command.extend(exec.command.iter().map(|argument| expand(argument, values)));
    }
    command.push("--".to_owned());
    command.extend(spec.secret_env.iter().cloned().chain(["--".to_owned()]));
    if let Some(number) = premounted_descriptor(spec) {
        command.extend([supervisor, "premount".to_owned(), number.to_string()]);
    }
    command.extend(spec.command.iter().map(|argument| expand(argument, values)));
    command
}

/// Returns N, if the Mounter gives its utility `/dev/fd/N` for a mount point.
fn premounted_descriptor(spec: &MounterSpec) -> Option<u16> {
    let words = spec.command.iter().chain(spec.env.iter().flat_map(|variable| &variable.value));
    words.filter_map(|word| word.strip_prefix("/dev/fd/")?.parse().ok()).find(|&number| number > 2)
}

fn security(spec: &MounterSpec) -> Value {
    let user = user_of(spec);
    match spec.mode {
        Mode::Privileged => json!({"privileged": true, "runAsUser": user, "runAsGroup": user}),
        Mode::Fuse => json!({
            "runAsUser": user,
            "runAsGroup": user,
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
            "seccompProfile": {"type": "RuntimeDefault"},
        }),
    }
}

fn volumes(spec: &MounterSpec, place: &Place) -> (Vec<Value>, Vec<Value>) {
    let mut volumes: Vec<Value> = spec.volumes.iter().map(|it| json!(it)).collect();
    let mut mounts: Vec<Value> = spec.volume_mounts.iter().map(|it| json!(it)).collect();
    let mut add = |name: &str, mut source: Value, paths: &[&str], how: Value| {
        source["name"] = format!("{OWN_VOLUMES}{name}").into();
        let is_free = |path: &&&str| {
            spec.volume_mounts.iter().all(|given| Path::new(&given.mount_path) != Path::new(path))
        };
        for path in paths.iter().filter(is_free) {
            let mut mount = how.clone();
            mount["name"] = source["name"].clone();
            mount["mountPath"] = json!(path);
            mounts.push(mount);
        }
        volumes.push(source);
    };
    let host = |path: &Path, kind| json!({"hostPath": {"path": path, "type": kind}});
    let (pod_dir, is_privileged) = (place.folder.join(POD_DIR), spec.mode == Mode::Privileged);
    add("link", host(&pod_dir, "Directory"), &[FOLDER], json!({"readOnly": true}));
    let way = json!({"mountPropagation": if is_privileged { "Bidirectional" } else { "HostToContainer" }});
    add("out", host(&place.folder.join(OUT), "Directory"), &[&format!("{FOLDER}/{OUT}")], way);
    if !is_privileged {
        // libfuse turns to fusermount only if it can open the device and then fails to mount.
        let (mut shims, mut nulls) = (FUSERMOUNTS.to_vec(), vec!["/dev/fuse"]);
        // Past one that cannot be run, it finds the shim on `PATH`.
        if place.confines_fusermount { &mut nulls } else { &mut shims }.extend(FUSERMOUNTS_3);
        let holds_it =
            |given: &VolumeMount| Path::new(LOCAL_FUSERMOUNT).starts_with(&given.mount_path);
        shims.extend((!spec.volume_mounts.iter().any(holds_it)).then_some(LOCAL_FUSERMOUNT));
        add(
            "fusermount",
            host(&pod_dir.join(FUSERMOUNT), "File"),
            &shims,
            json!({"readOnly": true}),
        );
        add("device", host(Path::new("/dev/null"), "CharDevice"), &nulls, json!({}));
        add("tmp", json!({"emptyDir": {}}), &["/tmp"], json!({}));
    }
    (volumes, mounts)
}

/// Replaces each known `$(NAME)`. The kubelet expands the result once more, so values are escaped,
/// and the rest is left for it.
fn expand(template: &str, values: &Map) -> String {
    let (mut expanded, mut rest) = (String::new(), template);
    while let Some(start) = rest.find('$') {
        expanded.push_str(&rest[..start]);
        rest = &rest[start..];
        let reference = rest.strip_prefix("$(").and_then(|after| after.split_once(')'));
        let length = match reference {
            Some((name, _)) => name.len() + "$()".len(),
            None if rest.starts_with("$$") => 2,
            None => 1,
        };
        match reference.and_then(|(name, _)| values.get(name)) {
            Some(value) => expanded.push_str(&value.replace('$', "$$")),
            None => expanded.push_str(&rest[..length]),
        }
        rest = &rest[length..];
    }
    expanded + rest
}

/// Returns a new name for the pod of the volume `id`.
fn name(mounter: &str, id: &str) -> String {
    let prefix: String = mounter.chars().take(40).collect();
    let random = uuid::Uuid::new_v4().simple().to_string();
    format!("{}-{}-{}", prefix.replace('.', "-"), &id[..8], &random[..5])
}

/// Returns the id of the volume that a pod serves, if it is a mounter pod.
pub fn volume_of(pod: &Pod) -> Option<&str> {
    let id = pod.metadata.labels.as_ref()?.get(VOLUME_LABEL)?;
    (pod.metadata.namespace.as_deref() == Some(NAMESPACE)).then_some(id)
}

/// Counts the volumes of a Mounter that these pods serve.
pub fn count_volumes<'a>(pods: impl IntoIterator<Item = &'a ObjectMeta>, mounter: &str) -> i64 {
    let id_of = |pod: &'a ObjectMeta| {
        pod.annotations.as_ref()?.get(MOUNTER_KEY).filter(|it| *it == mounter)?;
        pod.labels.as_ref()?.get(VOLUME_LABEL).filter(|id| !id.ends_with(TRIAL_SUFFIX))
    };
    BTreeSet::from_iter(pods.into_iter().filter_map(id_of)).len() as i64
}

/// Finds a volume's mounter pod by its label. One that is not being deleted comes first.
pub async fn find(backend: &dyn Backend, id: &str) -> Option<Arc<Pod>> {
    let own = backend.pods().await.into_iter().filter(|pod| volume_of(pod) == Some(id));
    own.min_by_key(|pod| pod.metadata.deletion_timestamp.is_some())
}

/// Returns the limit of a mounter pod's `preUnmount`, if it has one.
pub fn pre_unmount_seconds(pod: &Pod) -> Option<u32> {
    let grace = u32::try_from(pod.spec.as_ref()?.termination_grace_period_seconds?).ok()?;
    Some(grace.checked_sub(GRACE_SECONDS)? / 2).filter(|&seconds| seconds > 0)
}

/// Returns the PersistentVolume whose pods share a mounter pod.
pub fn persistent_volume_of(pod: &Pod) -> Option<&str> {
    pod.metadata.annotations.as_ref()?.get(PERSISTENT_VOLUME_ANNOTATION).map(String::as_str)
}

/// Returns the Mounter and the consumer that a mounter pod names. It does not know the uid.
pub fn purpose(pod: &Pod) -> (&str, Consumer) {
    let note = |key| pod.metadata.annotations.as_ref().and_then(|all| all.get(key));
    let consumer = note(CONSUMER_ANNOTATION).and_then(|text| text.split_once('/'));
    let (namespace, name) = consumer.unwrap_or_default();
    let consumer = Consumer { namespace: namespace.into(), name: name.into(), uid: String::new() };
    (note(MOUNTER_KEY).map_or("", String::as_str), consumer)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// What the kubelet makes of an argument, in a container whose only variable is `ENV=env`.
    fn by_kubelet(argument: &str) -> String {
        let token = regex::Regex::new(r"\$\$|\$\([^)]*\)").unwrap();
        let replace = |found: &regex::Captures| match &found[0] {
            "$$" => "$".to_owned(),
            "$(ENV)" => "env".to_owned(),
            other => other.to_owned(),
        };
        token.replace_all(argument, replace).into_owned()
    }

    #[test]
    fn the_authors_own_references_are_left_to_the_kubelet() {
        let values = Map::from([("a".into(), "1".into())]);
        let expanded = expand("$(a) $$(a) $(ENV) $(other) $ $(a", &values);
        assert_eq!(by_kubelet(&expanded), "1 $(a) env $(other) $ $(a");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_value_arrives_as_it_was_given(
            first in r"(\$|\(|\)|ENV|b){0,6}",
            second in r"(\$|\(|\)|ENV|a){0,6}",
        ) {
            let values = Map::from([("a".into(), first.clone()), ("b".into(), second.clone())]);
            let expanded = expand("<$(a)$(b)(ENV)>", &values);
            prop_assert_eq!(by_kubelet(&expanded), format!("<{first}{second}(ENV)>"));
        }
    }
}
