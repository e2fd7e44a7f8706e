//! The pod that runs a volume's utility, and what its status says.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::request::PublishRequest;
use super::{Backend, Consumer, NAMESPACE};
use crate::csi::wire::Map;
use crate::manifest::mounter::{Mode, MounterSpec, OWN_VOLUMES};
use crate::mounter::{FUSERMOUNT, OUT, POD_DIR, Progress, SUPERVISOR, Settings};
use crate::protocol::{FOLDER, MOUNT_POINT, SECRETS};

/// Marks a mounter pod. Its value is the name of the volume's folder.
pub const VOLUME_LABEL: &str = "mountlet.dev/volume";
const MOUNTER_ANNOTATION: &str = "mountlet.dev/mounter";
const CONSUMER_ANNOTATION: &str = "mountlet.dev/pod";
/// The kubelet's reasons for a container that waits, by what they mean.
const PULL_FAILURES: [&str; 7] = [
    "ErrImagePull",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "ImageInspectError",
    "InvalidImageName",
    "RegistryUnavailable",
    "SignatureValidationFailed",
];
const START_FAILURES: [&str; 6] = [
    "CreateContainerConfigError",
    "CreateContainerError",
    "PostStartHookError",
    "PreCreateHookError",
    "PreStartHookError",
    "RunContainerError",
];
/// The kubelet's reason for a pod that it does not admit is this and the resource's name.
const LACK_OF: &str = "OutOf";
const NOBODY: i64 = 65534;
/// The paths at which the shim covers the image's own `fusermount`. libfuse tries these before
/// `PATH`.
const FUSERMOUNTS: [&str; 4] =
    ["/bin/fusermount", "/bin/fusermount3", "/usr/bin/fusermount", "/usr/bin/fusermount3"];

pub fn user_of(spec: &MounterSpec) -> i64 {
    spec.run_as_user.unwrap_or(if spec.mode == Mode::Fuse { NOBODY } else { 0 })
}

/// Builds the pod, without a name. `folder` is the volume's, as a hostPath names it.
pub fn build(
    spec: &MounterSpec,
    request: &PublishRequest,
    mut values: Map,
    folder: &Path,
    settings: &Settings,
) -> Result<Pod> {
    values.insert("MOUNT_POINT".to_owned(), format!("{FOLDER}/{MOUNT_POINT}"));
    values.insert("SECRETS_DIR".to_owned(), format!("{FOLDER}/{SECRETS}"));

    let wait = settings.heal_wait.as_secs().to_string();
    let mut command = vec![format!("{FOLDER}/{SUPERVISOR}"), "supervise".to_owned(), wait];
    command.extend(spec.secret_env.iter().cloned().chain(["--".to_owned()]));
    command.extend(spec.command.iter().map(|argument| expand(argument, &values)));

    let own_env = ["MOUNT_POINT", "SECRETS_DIR"].map(|name| (name, values[name].as_str()));
    let own_env = own_env.into_iter().chain([("HOME", "/tmp")]);
    let own_env = own_env.filter(|(name, _)| spec.env.iter().all(|given| given.name != *name));
    let mut env: Vec<Value> =
        own_env.map(|(name, it)| json!({"name": name, "value": it})).collect();
    for mut variable in spec.env.iter().cloned() {
        variable.value = variable.value.map(|value| expand(&value, &values));
        env.push(json!(variable));
    }

    let (volumes, mounts) = volumes(spec, folder);
    let consumer = &request.consumer;
    Ok(serde_json::from_value(json!({
        "metadata": {
            "namespace": NAMESPACE,
            "labels": {VOLUME_LABEL: folder.file_name().and_then(|name| name.to_str())},
            "annotations": {
                MOUNTER_ANNOTATION: request.mounter,
                CONSUMER_ANNOTATION: format!("{}/{}", consumer.namespace, consumer.name),
            },
        },
        "spec": {
            // The kubelet would wait for minutes between restarts. The driver makes a new pod.
            "restartPolicy": "Never",
            "hostNetwork": spec.host_network,
            "dnsPolicy": if spec.host_network == Some(true) { "ClusterFirstWithHostNet" } else { "ClusterFirst" },
            "enableServiceLinks": false,
            "serviceAccountName": spec.service_account_name,
            "automountServiceAccountToken": spec.service_account_name.is_some(),
            "imagePullSecrets": spec.image_pull_secrets,
            "terminationGracePeriodSeconds": 10,
            "volumes": volumes,
            "containers": [{
                "name": "mounter",
                "image": spec.image,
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

fn volumes(spec: &MounterSpec, folder: &Path) -> (Vec<Value>, Vec<Value>) {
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
    let (pod_dir, empty) = (folder.join(POD_DIR), json!({"emptyDir": {}}));
    add("link", host(&pod_dir, "Directory"), &[FOLDER], json!({"readOnly": true}));
    if spec.mode == Mode::Privileged {
        let outward = json!({"mountPropagation": "Bidirectional"});
        add("out", host(&folder.join(OUT), "Directory"), &[&format!("{FOLDER}/{OUT}")], outward);
    } else {
        let shim = host(&pod_dir.join(FUSERMOUNT), "File");
        add("fusermount", shim, &FUSERMOUNTS, json!({"readOnly": true}));
        // libfuse turns to fusermount only if it can open this and then fails to mount.
        add("device", host(Path::new("/dev/null"), "CharDevice"), &["/dev/fuse"], json!({}));
        add("out", empty.clone(), &[&format!("{FOLDER}/{OUT}")], json!({}));
        add("tmp", empty, &["/tmp"], json!({}));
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
pub fn name(mounter: &str, id: &str) -> String {
    let prefix: String = mounter.chars().take(40).collect();
    let random = uuid::Uuid::new_v4().simple().to_string();
    format!("{}-{}-{}", prefix.replace('.', "-"), &id[..8], &random[..5])
}

/// Returns the id of the volume that a pod serves, if it is a mounter pod.
pub fn volume_of(pod: &Pod) -> Option<&str> {
    let id = pod.metadata.labels.as_ref()?.get(VOLUME_LABEL)?;
    (pod.metadata.namespace.as_deref() == Some(NAMESPACE)).then_some(id)
}

/// Finds a volume's mounter pod by its label. One that is not being deleted comes first.
pub async fn find(backend: &dyn Backend, id: &str) -> Option<Arc<Pod>> {
    let own = backend.pods().await.into_iter().filter(|pod| volume_of(pod) == Some(id));
    own.min_by_key(|pod| pod.metadata.deletion_timestamp.is_some())
}

/// Returns the Mounter and the consumer that a mounter pod names. It does not know the uid.
pub fn purpose(pod: &Pod) -> (&str, Consumer) {
    let note = |key| pod.metadata.annotations.as_ref().and_then(|all| all.get(key));
    let consumer = note(CONSUMER_ANNOTATION).and_then(|text| text.split_once('/'));
    let (namespace, name) = consumer.unwrap_or_default();
    let consumer = Consumer { namespace: namespace.into(), name: name.into(), uid: String::new() };
    (note(MOUNTER_ANNOTATION).map_or("", String::as_str), consumer)
}

/// Returns what a pod's status says about a supervisor that has not called yet.
pub fn progress(pod: Option<&Pod>) -> Option<Progress> {
    trouble(pod).map(Progress::Lost).or_else(|| Some(Progress::Delayed(delay(pod)?.to_owned())))
}

/// Returns why the pod will not come to run a supervisor, if it will not.
fn trouble(pod: Option<&Pod>) -> Option<String> {
    let Some(pod) = pod else { return Some("was deleted".to_owned()) };
    let text = |field: &Option<String>| field.as_deref().unwrap_or_default().trim().to_owned();
    let status = pod.status.as_ref()?;
    let state = status.container_statuses.iter().flatten().find_map(|it| it.state.as_ref());
    let (phase, reason, message) =
        (text(&status.phase), text(&status.reason), text(&status.message));
    if reason.starts_with(LACK_OF) {
        return Some(format!("does not fit on the node: {message}"));
    }
    if phase == "Failed" && !reason.is_empty() {
        return Some(format!("has failed: {reason}: {message}"));
    }
    if let Some(end) = state.and_then(|state| state.terminated.as_ref()) {
        let (reason, code, message) = (text(&end.reason), end.exit_code, text(&end.message));
        return Some(format!("has ended: {reason} (exit code {code}) {message}").trim().to_owned());
    }
    if matches!(phase.as_str(), "Failed" | "Succeeded") {
        return Some("has ended".to_owned());
    }
    let waiting = state?.waiting.as_ref()?;
    let (reason, message) = (text(&waiting.reason), text(&waiting.message));
    if PULL_FAILURES.contains(&&*reason) {
        Some(format!("cannot pull its image: {reason}: {message}"))
    } else {
        START_FAILURES.contains(&&*reason).then(|| format!("cannot start: {reason}: {message}"))
    }
}

/// Returns what a pod that may yet start is waiting for, if it says.
fn delay(pod: Option<&Pod>) -> Option<&str> {
    let state = pod?.status.as_ref()?.container_statuses.as_ref()?.first()?.state.as_ref()?;
    let waiting = state.waiting.as_ref()?;
    waiting.message.as_deref().or(waiting.reason.as_deref())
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

    #[test]
    fn a_pod_that_will_not_run_is_explained() {
        let waiting = |reason| {
            let state = json!({"waiting": {"reason": reason, "message": "m"}});
            json!({"phase": "Pending", "containerStatuses": [{"state": state}]})
        };
        for (status, expected) in [
            (waiting("ContainerCreating"), None),
            (json!({"phase": "Running"}), None),
            (waiting("ErrImagePull"), Some("cannot pull its image: ErrImagePull: m")),
            (waiting("CreateContainerError"), Some("cannot start: CreateContainerError: m")),
            (
                json!({"phase": "Failed", "reason": "OutOfcpu", "message": "m"}),
                Some("does not fit on the node: m"),
            ),
        ] {
            let pod = serde_json::from_value(json!({"status": status})).unwrap();
            assert_eq!(trouble(Some(&pod)).as_deref(), expected);
        }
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
