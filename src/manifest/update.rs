//! What may change when an object is applied over an older one.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::{Kind, Object, Quantity};

/// Refuses a change that the API server would refuse. Both objects are as `load` made them.
pub fn check_update(old: &Object, new: &Object) -> Result<()> {
    let kind = new.kind();
    let key = new.key();
    let (old, new) = (serde_json::to_value(old)?, serde_json::to_value(new)?);
    if let Some((field, rule)) = forbidden_change(kind, &old, &new) {
        if matches!(
            kind,
            Kind::PersistentVolumeClaim | Kind::VolumeSnapshot | Kind::VolumeSnapshotContent
        ) {
            bail!(
                "{key}: {field}: {rule}; give it another name, as deleting it may delete its data"
            );
        }
        bail!("{key}: {field}: {rule}; delete {key} and apply it again, or give it another name");
    }
    Ok(())
}

const IMMUTABLE: &str = "cannot be changed";

/// The first field that changed and may not, and the rule that says so.
fn forbidden_change(kind: Kind, old: &Value, new: &Value) -> Option<(String, &'static str)> {
    let (old_spec, new_spec) = (&old["spec"], &new["spec"]);
    let fixed = |fields: &[&str]| {
        let changed = fields.iter().find_map(|field| {
            let pointer = format!("/{}", field.replace('.', "/"));
            let [old, new] = [old, new].map(|it| it.pointer(&pointer).unwrap_or(&Value::Null));
            difference(field, old, new, &[])
        });
        changed.map(|field| (field, IMMUTABLE))
    };
    let fixed_but =
        |free: &[&str]| difference("spec", old_spec, new_spec, free).map(|it| (it, IMMUTABLE));
    let sealed = || {
        let changed = fixed(&["immutable", "data", "binaryData"]);
        let (field, _) = changed.filter(|_| old["immutable"] == true)?;
        Some((field, "cannot be changed, as the object is marked immutable"))
    };
    match kind {
        Kind::Endpoints | Kind::Service | Kind::Mounter | Kind::VolumeSnapshotClass => None,
        Kind::VolumeSnapshot => fixed(&["spec.source"]),
        Kind::VolumeSnapshotContent => fixed(&["spec.source", "spec.driver"]),
        Kind::ConfigMap => sealed(),
        Kind::Secret => fixed(&["type"]).or_else(sealed),
        Kind::CSIDriver => fixed(&["spec.attachRequired", "spec.volumeLifecycleModes"]),
        Kind::StorageClass => {
            fixed(&["provisioner", "parameters", "reclaimPolicy", "volumeBindingMode"])
        }
        Kind::PersistentVolume => {
            let mut free = vec![
                "spec.accessModes",
                "spec.capacity",
                "spec.claimRef",
                "spec.mountOptions",
                "spec.persistentVolumeReclaimPolicy",
                "spec.storageClassName",
                "spec.volumeAttributesClassName",
            ];
            let may_be_added = [
                ("spec.nodeAffinity", &old_spec["nodeAffinity"]),
                (
                    "spec.csi.controllerExpandSecretRef",
                    &old_spec["csi"]["controllerExpandSecretRef"],
                ),
            ];
            free.extend(may_be_added.iter().filter(|(_, old)| old.is_null()).map(|it| it.0));
            fixed_but(&free)
        }
        Kind::PersistentVolumeClaim => {
            let mut free =
                vec!["spec.resources.requests.storage", "spec.volumeAttributesClassName"];
            let may_be_added = [
                ("spec.volumeName", &old_spec["volumeName"]),
                ("spec.storageClassName", &old_spec["storageClassName"]),
            ];
            free.extend(may_be_added.iter().filter(|(_, old)| old.is_null()).map(|it| it.0));
            // A claim stays bound when the field is left out.
            free.extend(new_spec["volumeName"].is_null().then_some("spec.volumeName"));
            fixed_but(&free).or_else(|| shrunk_claim(old_spec, new_spec))
        }
        Kind::DaemonSet | Kind::Deployment => fixed(&["spec.selector"]),
        Kind::StatefulSet => fixed(&[
            "spec.selector",
            "spec.serviceName",
            "spec.podManagementPolicy",
            "spec.volumeClaimTemplates",
        ]),
        Kind::Job => fixed_but(&free_in_job(old_spec, new_spec)),
        Kind::Pod => pod_change(old_spec, new_spec),
    }
}

fn shrunk_claim(old: &Value, new: &Value) -> Option<(String, &'static str)> {
    let [old, new] = [old, new].map(|spec| quantity(&spec["resources"]["requests"]["storage"]));
    (new < old).then(|| ("spec.resources.requests.storage".to_owned(), "cannot shrink"))
}

fn free_in_job(old: &Value, new: &Value) -> Vec<&'static str> {
    let mut free = vec![
        "spec.activeDeadlineSeconds",
        "spec.backoffLimit",
        "spec.manualSelector",
        "spec.maxFailedIndexes",
        "spec.parallelism",
        "spec.podReplacementPolicy",
        "spec.suspend",
        "spec.ttlSecondsAfterFinished",
    ];
    if new["completionMode"] == "Indexed" && new["completions"] == new["parallelism"] {
        free.push("spec.completions");
    }
    if old["suspend"] == true {
        free.extend([
            "spec.template.metadata.annotations",
            "spec.template.metadata.labels",
            "spec.template.spec.affinity.nodeAffinity",
            "spec.template.spec.nodeSelector",
            "spec.template.spec.schedulingGates",
            "spec.template.spec.tolerations",
        ]);
    }
    free
}

fn pod_change(old: &Value, new: &Value) -> Option<(String, &'static str)> {
    let list = |spec: &'_ Value, name: &str| spec[name].as_array().cloned().unwrap_or_default();
    let is_within = |name: &str, part: &Value, whole: &Value| {
        let whole = list(whole, name);
        list(part, name).iter().all(|item| {
            whole.iter().any(|other| difference("", item, other, &[".tolerationSeconds"]).is_none())
        })
    };
    let deadline = |spec: &Value| spec["activeDeadlineSeconds"].as_i64().unwrap_or(i64::MAX);
    if deadline(new) > deadline(old) {
        return Some(("spec.activeDeadlineSeconds".to_owned(), "can only be lowered"));
    }
    if !is_within("tolerations", old, new) {
        return Some(("spec.tolerations".to_owned(), "can only be added to"));
    }
    if !is_within("schedulingGates", new, old) {
        return Some(("spec.schedulingGates".to_owned(), "can only be removed"));
    }
    let mut free = vec![
        "spec.activeDeadlineSeconds",
        "spec.containers[].image",
        "spec.initContainers[].image",
        // The server keeps the policy that it derived from the first image.
        "spec.containers[].imagePullPolicy",
        "spec.initContainers[].imagePullPolicy",
        "spec.schedulingGates",
        "spec.tolerations",
    ];
    if !list(old, "schedulingGates").is_empty() {
        free.extend(["spec.nodeSelector", "spec.affinity.nodeAffinity"]);
    }
    let field = difference("spec", old, new, &free)?;
    Some((field, "cannot be changed, as little but the images of a pod can"))
}

/// The path of the first difference outside the `free` fields, in which `[]` is any index.
fn difference(path: &str, old: &Value, new: &Value, free: &[&str]) -> Option<String> {
    if old == new || free.contains(&without_indexes(path).as_str()) {
        return None;
    }
    match (old, new) {
        (Value::Object(_), Value::Object(_) | Value::Null) | (Value::Null, Value::Object(_)) => {
            let mut keys = [old, new].into_iter().filter_map(Value::as_object).flatten();
            let inner = keys.find_map(|(key, _)| {
                difference(&format!("{path}.{key}"), &old[key], &new[key], free)
            });
            // In these maps, an empty string is a value like any other.
            let keys = |it: &Value| it.as_object().map_or(0, serde_json::Map::len);
            let is_data = matches!(path, "data" | "binaryData" | "parameters");
            inner.or_else(|| (is_data && keys(old) != keys(new)).then(|| path.to_owned()))
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            let mut pairs = old.iter().zip(new).enumerate();
            pairs.find_map(|(index, (old, new))| {
                difference(&format!("{path}[{index}]"), old, new, free)
            })
        }
        _ if is_same_amount(path, old, new) || is_unset(path, old) && is_unset(path, new) => None,
        _ => Some(path.to_owned()),
    }
}

fn without_indexes(path: &str) -> String {
    let mut parts = path.split('[');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |all, part| all + "[" + part.trim_start_matches(|it: char| it.is_numeric()))
}

fn quantity(value: &Value) -> Option<Quantity> {
    Quantity::parse(value.as_str()?).ok()
}

fn is_same_amount(path: &str, old: &Value, new: &Value) -> bool {
    (path.contains(".resources.") || path.ends_with(".sizeLimit"))
        && quantity(old).is_some_and(|old| Some(old) == quantity(new))
}

/// Whether the API server would store `value` as it stores an absent field.
fn is_unset(path: &str, value: &Value) -> bool {
    let name = path.rsplit('.').next().unwrap_or_default();
    match value {
        Value::Bool(false) => {
            ["hostIPC", "hostNetwork", "hostPID", "readOnly", "stdin", "stdinOnce", "tty"]
                .contains(&name)
        }
        Value::String(string) => string.is_empty() && name != "storageClassName",
        _ => value.is_null() || *value == json!([]) || *value == 0 && name == "initialDelaySeconds",
    }
}
