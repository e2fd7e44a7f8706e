//! The columns of `get`, for each kind. They are read from the object's JSON.

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::json_path::text;
use crate::manifest::Kind;

pub type Row = Vec<(&'static str, String)>;

/// Returns an object's row, with every column but the name.
pub fn row(kind: Kind, object: &Value, wide: bool) -> Row {
    let (spec, status) = (&object["spec"], &object["status"]);
    let count = |value: &Value| value.as_i64().unwrap_or(0).to_string();
    let ready = || format!("{}/{}", count(&status["readyReplicas"]), count(&spec["replicas"]));
    let keys = || {
        ["data", "binaryData"]
            .iter()
            .filter_map(|field| object[field].as_object())
            .map(|map| map.len())
            .sum::<usize>()
            .to_string()
    };
    let phase = || {
        if object["metadata"]["deletionTimestamp"].is_null() {
            text(&status["phase"])
        } else {
            "Terminating".into()
        }
    };
    let mut row = match kind {
        Kind::Pod => {
            let is_sidecar = |status: &&Value| {
                items(&spec["initContainers"])
                    .any(|each| each["name"] == status["name"] && each["restartPolicy"] == "Always")
            };
            let lasting: Vec<_> = items(&status["initContainerStatuses"])
                .filter(is_sidecar)
                .chain(items(&status["containerStatuses"]))
                .collect();
            let all =
                items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"]));
            vec![
                (
                    "READY",
                    format!(
                        "{}/{}",
                        lasting.iter().filter(|each| each["ready"] == true).count(),
                        lasting.len()
                    ),
                ),
                ("STATUS", pod_status(object)),
                (
                    "RESTARTS",
                    all.filter_map(|each| each["restartCount"].as_i64()).sum::<i64>().to_string(),
                ),
            ]
        }
        Kind::Job => {
            let wanted = spec["completions"].as_i64().unwrap_or(1);
            let state = status["conditions"][0]["type"]
                .as_str()
                .unwrap_or(if spec["suspend"] == true { "Suspended" } else { "Running" });
            vec![
                ("STATUS", state.into()),
                ("COMPLETIONS", format!("{}/{wanted}", count(&status["succeeded"]))),
            ]
        }
        Kind::DaemonSet => vec![
            ("DESIRED", count(&status["desiredNumberScheduled"])),
            ("CURRENT", count(&status["currentNumberScheduled"])),
            ("READY", count(&status["numberReady"])),
            ("UP-TO-DATE", count(&status["updatedNumberScheduled"])),
        ],
        Kind::Deployment => vec![
            ("READY", ready()),
            ("UP-TO-DATE", count(&status["updatedReplicas"])),
            ("AVAILABLE", count(&status["availableReplicas"])),
        ],
        Kind::StatefulSet => vec![("READY", ready())],
        Kind::ConfigMap => vec![("DATA", keys())],
        Kind::Secret => vec![("TYPE", text(&object["type"])), ("DATA", keys())],
        Kind::PersistentVolumeClaim => vec![
            ("STATUS", phase()),
            ("VOLUME", text(&spec["volumeName"])),
            ("CAPACITY", text(&status["capacity"]["storage"])),
            ("ACCESS MODES", access_modes(&status["accessModes"])),
            ("STORAGECLASS", text(&spec["storageClassName"])),
        ],
        Kind::PersistentVolume => vec![
            ("CAPACITY", text(&spec["capacity"]["storage"])),
            ("ACCESS MODES", access_modes(&spec["accessModes"])),
            ("RECLAIM POLICY", text(&spec["persistentVolumeReclaimPolicy"])),
            ("STATUS", phase()),
            (
                "CLAIM",
                ["namespace", "name"]
                    .map(|part| text(&spec["claimRef"][part]))
                    .join("/")
                    .trim_matches('/')
                    .into(),
            ),
            ("STORAGECLASS", text(&spec["storageClassName"])),
        ],
        Kind::StorageClass => vec![
            ("PROVISIONER", text(&object["provisioner"])),
            ("RECLAIMPOLICY", text(&object["reclaimPolicy"])),
            ("VOLUMEBINDINGMODE", text(&object["volumeBindingMode"])),
        ],
        Kind::Service => {
            let ports =
                items(&spec["ports"]).map(|it| format!("{}/{}", it["port"], text(&it["protocol"])));
            let state = &status["conditions"][0];
            vec![
                ("TYPE", text(&spec["type"])),
                ("CLUSTER-IP", text(&spec["clusterIP"])),
                ("PORT(S)", Vec::from_iter(ports).join(",")),
                (
                    "ENDPOINTS",
                    text(if state["status"] == "True" { &state["message"] } else { &Value::Null }),
                ),
            ]
        }
        Kind::VolumeSnapshot => vec![
            ("READYTOUSE", text(&status["readyToUse"])),
            ("SOURCEPVC", text(&spec["source"]["persistentVolumeClaimName"])),
            ("RESTORESIZE", text(&status["restoreSize"])),
            ("SNAPSHOTCLASS", text(&spec["volumeSnapshotClassName"])),
            ("SNAPSHOTCONTENT", text(&status["boundVolumeSnapshotContentName"])),
        ],
        Kind::VolumeSnapshotContent => vec![
            ("READYTOUSE", text(&status["readyToUse"])),
            ("RESTORESIZE", text(&status["restoreSize"])),
            ("DELETIONPOLICY", text(&spec["deletionPolicy"])),
            ("DRIVER", text(&spec["driver"])),
            ("VOLUMESNAPSHOT", text(&spec["volumeSnapshotRef"]["name"])),
            ("HANDLE", text(&status["snapshotHandle"])),
        ],
        Kind::VolumeSnapshotClass => vec![
            ("DRIVER", text(&object["driver"])),
            ("DELETIONPOLICY", text(&object["deletionPolicy"])),
        ],
        Kind::Mounter => vec![
            ("MODE", text(&spec["mode"])),
            ("IMAGE", text(&spec["image"])),
            ("NAMESPACES", items(&spec["namespaces"]).map(text).collect::<Vec<_>>().join(",")),
            ("VALID", text(&status["valid"])),
            ("VOLUMES", count(&status["volumes"])),
        ],
        Kind::CSIDriver => vec![
            ("ATTACHREQUIRED", text(&spec["attachRequired"])),
            ("PODINFOONMOUNT", text(&spec["podInfoOnMount"])),
            ("MODES", items(&spec["volumeLifecycleModes"]).map(text).collect::<Vec<_>>().join(",")),
        ],
        _ => Vec::new(),
    };
    let created = object["metadata"]["creationTimestamp"]
        .as_str()
        .and_then(|time| time.parse::<Timestamp>().ok());
    row.push(("AGE", created.map(|time| age(time.as_second())).unwrap_or_default()));
    if wide && kind == Kind::Pod {
        row.extend([("IP", text(&status["podIP"])), ("NODE", text(&spec["nodeName"]))]);
    }
    match kind {
        Kind::Pod => row.push((MESSAGE, text(&status["message"]))),
        Kind::PersistentVolumeClaim => {
            row.push((MESSAGE, text(&status["conditions"][0]["message"])))
        }
        Kind::Service => {
            let obstacle = items(&status["conditions"]).find(|it| it["status"] == "False");
            row.push((MESSAGE, obstacle.map(|it| text(&it["message"])).unwrap_or_default()));
        }
        Kind::VolumeSnapshot => row.push((MESSAGE, text(&status["error"]["message"]))),
        _ => {}
    }
    row
}

/// The heading of a last column, which is left out when no row has a message.
pub const MESSAGE: &str = "MESSAGE";

pub const LABELS: &str = "LABELS";

pub fn labels(object: &Value) -> (&'static str, String) {
    let all = object["metadata"]["labels"].as_object().into_iter().flatten();
    (LABELS, Vec::from_iter(all.map(|(key, value)| format!("{key}={}", text(value)))).join(","))
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Returns a pod's status, as the one word that kubectl would show.
pub fn pod_status(pod: &Value) -> String {
    let status = &pod["status"];
    let reason_of = |container: &Value| {
        ["waiting", "terminated"]
            .iter()
            .find_map(|state| container["state"][state]["reason"].as_str().map(String::from))
    };
    if !pod["metadata"]["deletionTimestamp"].is_null() {
        return "Terminating".into();
    }
    if let Some(reason) = status["reason"].as_str() {
        return reason.into();
    }
    if pod["spec"]["nodeName"].is_null() || status.is_null() {
        return "Pending".into();
    }
    let init: Vec<_> = items(&status["initContainerStatuses"]).collect();
    let is_initialized = items(&status["conditions"])
        .any(|each| each["type"] == "Initialized" && each["status"] == "True");
    let has_passed = |each: &&Value| {
        each["started"] == true && each["ready"] == true
            || each["state"]["terminated"]["exitCode"] == 0
    };
    if let Some(index) = init
        .iter()
        .position(|each| !has_passed(each))
        .filter(|_| !is_initialized && status["phase"] != "Succeeded")
    {
        let trouble = reason_of(init[index]).filter(|reason| reason != "PodInitializing");
        return format!("Init:{}", trouble.unwrap_or(format!("{index}/{}", init.len())));
    }
    let reasons: Vec<_> = items(&status["containerStatuses"]).filter_map(reason_of).collect();
    let notable = reasons.iter().find(|reason| *reason != "Completed").cloned();
    notable.unwrap_or_else(|| {
        if status["phase"] == "Succeeded" { "Completed".into() } else { text(&status["phase"]) }
    })
}

fn access_modes(modes: &Value) -> String {
    let short = |mode: &Value| match mode.as_str() {
        Some("ReadWriteOnce") => "RWO",
        Some("ReadOnlyMany") => "ROX",
        Some("ReadWriteMany") => "RWX",
        _ => "RWOP",
    };
    items(modes).map(short).collect::<Vec<_>>().join(",")
}

/// The time since a moment that is given in seconds since 1970.
pub fn age(since: i64) -> String {
    match (Timestamp::now().as_second() - since).max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..10_800 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
