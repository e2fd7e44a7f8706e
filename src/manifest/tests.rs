//! What `load` makes of valid input, and what may be applied over it.

use serde_json::{Value, json};

use super::*;

fn load_text(text: &str, namespace: Option<&str>) -> Manifests {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    load(&[file.path().to_owned()], namespace)
}

fn object(text: &str) -> Object {
    let mut manifests = load_text(text, None);
    assert_eq!(manifests.problems, []);
    manifests.documents.remove(0).object
}

fn stored(text: &str) -> Value {
    serde_json::to_value(object(text)).unwrap()
}

fn pod(spec: &str) -> String {
    format!("{{apiVersion: v1, kind: Pod, metadata: {{name: a}}, spec: {{{spec}}}}}")
}

#[test]
fn a_pod_gets_its_defaults() {
    let stored = stored(&pod("hostNetwork: true, nodeName: '', volumes: [{name: v}, \
        {name: w, secret: {secretName: s}}], containers: [{name: c, image: i, env: null, args: [], \
        ports: [{containerPort: 80}], resources: {limits: {cpu: 0.5}}, \
        readinessProbe: {httpGet: {port: 80}, periodSeconds: 0}}]"));
    assert_eq!(stored["metadata"], json!({"name": "a", "namespace": "default"}));
    let container = json!({
        "name": "c", "image": "i", "imagePullPolicy": "Always",
        "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File",
        "ports": [{"containerPort": 80, "hostPort": 80, "protocol": "TCP"}],
        "resources": {"limits": {"cpu": "500m"}, "requests": {"cpu": "500m"}},
        "readinessProbe": {
            "httpGet": {"port": 80, "path": "/", "scheme": "HTTP"},
            "periodSeconds": 10, "timeoutSeconds": 1, "successThreshold": 1, "failureThreshold": 3,
        },
    });
    let spec = json!({
        "containers": [container], "hostNetwork": true, "restartPolicy": "Always",
        "dnsPolicy": "ClusterFirst", "schedulerName": "default-scheduler", "securityContext": {},
        "enableServiceLinks": true, "terminationGracePeriodSeconds": 30,
        "volumes": [
            {"name": "v", "emptyDir": {}},
            {"name": "w", "secret": {"secretName": "s", "defaultMode": 0o644}},
        ],
    });
    assert_eq!(stored["spec"], spec);
}

#[test]
fn only_latest_is_always_pulled() {
    for (image, policy) in [
        ("a:1", "IfNotPresent"),
        ("a:latest", "Always"),
        ("host:5000/a", "Always"),
        ("a@sha256:00", "IfNotPresent"),
    ] {
        let stored = stored(&pod(&format!("containers: [{{name: c, image: '{image}'}}]")));
        assert_eq!(stored["spec"]["containers"][0]["imagePullPolicy"], policy, "{image}");
    }
}

#[test]
fn image_volumes_are_validated() {
    let text =
        pod("containers: [{name: c, image: i}], volumes: [{name: v, image: {pullPolicy: x}}]");
    let fields = load_text(&text, None).problems.into_iter().map(|problem| problem.field.unwrap());
    assert!(fields.eq(["spec.volumes[0].image.pullPolicy", "spec.volumes[0].image.reference"]));
}

#[test]
fn string_data_wins_and_names_are_generated() {
    let stored = stored(
        "{apiVersion: v1, kind: Secret, metadata: {generateName: s-}, \
         data: {a: eA==, b: eA==}, stringData: {b: hi}}",
    );
    assert_eq!(stored["data"], json!({"a": "eA==", "b": "aGk="}));
    assert_eq!((&stored["stringData"], &stored["type"]), (&Value::Null, &json!("Opaque")));
    assert_eq!(stored["metadata"]["name"].as_str().unwrap().strip_prefix("s-").unwrap().len(), 5);
}

#[test]
fn namespaces_and_lists() {
    let text = "
{apiVersion: v1, kind: ConfigMapList, items: [{metadata: {name: a}}]}
---
{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: b, namespace: ignored}}
---
{apiVersion: v1, kind: Secret, metadata: {name: c, namespace: other}}";
    let manifests = load_text(text, Some("given"));
    let namespaces = manifests.documents.iter().map(|it| it.object.metadata().namespace.as_deref());
    assert!(namespaces.eq([Some("given"), None]));
    assert_eq!(manifests.problems[0].field.as_deref(), Some("metadata.namespace"));
}

#[test]
fn an_object_given_twice() {
    let map = |value| {
        format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: a}}, data: {{a: {value}}}}}")
    };
    let twice = |first: &str, second: &str| load_text(&format!("{first}\n---\n{second}"), None);
    let same = twice(&map("b"), &map("b"));
    assert_eq!((same.documents.len(), same.notices.len(), same.problems.len()), (1, 0, 0));
    let replaced = twice(&map("b"), &map("c"));
    assert_eq!(replaced.documents[0].object, object(&map("c")));
    assert!(replaced.notices[0].contains(":3 replaces the one at"));
    let named = |name| pod(&format!("containers: [{{name: {name}, image: i}}]"));
    assert_eq!(twice(&named("c"), &named("d")).problems[0].line, Some(3));
}

#[test]
fn what_a_cluster_set_is_dropped_with_one_notice() {
    let mut manifests = load_text(include_str!("../../tests/e2e/check/exported.yaml"), None);
    manifests.drop_foreign_node_names(&["local".to_owned()]);
    assert_eq!(manifests.problems, []);
    assert_eq!(manifests.notices.len(), 1, "{:?}", manifests.notices);
    let objects = Vec::from_iter(manifests.documents.iter().map(|document| &document.object));
    let text = serde_json::to_string(&objects).unwrap();
    for gone in ["uid", "status", "kube-api-access", "nodeName", "resourceVersion", "last-applied"]
    {
        assert!(!text.contains(gone), "{gone} is in {text}");
    }
    assert!(manifests.notices[0].contains("nodeName") && text.contains("\"mountPath\":\"/data\""));

    let mut by_hand = load_text(&pod("nodeName: far, containers: [{name: c, image: i}]"), None);
    by_hand.drop_foreign_node_names(&[]);
    assert!(by_hand.documents[0].object.pod_spec().unwrap().0.node_name.is_some());
}

#[test]
fn updates() {
    let pod = pod("containers: [{name: c, image: 'i:1', args: [old]}], hostPID: false");
    let map =
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}, immutable: true, data: {a: old}}";
    let claim = "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: a}, \
        spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 2Gi}}}}";
    let volume = "{apiVersion: v1, kind: PersistentVolume, metadata: {name: a}, \
        spec: {accessModes: [ReadWriteOnce], capacity: {storage: 2Gi}, hostPath: {path: /old}}}";
    let class = "{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: a}, \
        provisioner: p, parameters: {a: old}}";
    let job = "{apiVersion: batch/v1, kind: Job, metadata: {name: a}, spec: {backoffLimit: 1, \
        template: {spec: {restartPolicy: Never, containers: [{name: c, image: old}]}}}}";
    let set = "{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: a}, spec: {selector: \
        {matchLabels: {a: tier}}, template: {metadata: {labels: {a: tier}}, spec: {containers: \
        [{name: c, image: old}]}}}}";
    for (text, from, to, refused) in [
        (pod.as_str(), "i:1", "i:latest", None),
        (&pod, ", hostPID: false", "", None),
        (&pod, "hostPID: false", "tolerations: [{operator: Exists}]", None),
        (&pod, "old", "new", Some("spec.containers[0].args[0]")),
        (
            &pod,
            "hostPID: false",
            "automountServiceAccountToken: false",
            Some("spec.automountServiceAccountToken"),
        ),
        (map, "name: a", "name: a, labels: {a: b}", None),
        (map, "old", "new", Some("data.a")),
        (map, "old", "old, b: ''", Some("data")),
        (map, "true", "false", Some("immutable")),
        (claim, "2Gi", "3Gi", None),
        (claim, "2Gi", "1Gi", Some("spec.resources.requests.storage")),
        (claim, "WriteOnce", "OnlyMany", Some("spec.accessModes[0]")),
        (volume, "2Gi", "1Gi", None),
        (volume, "old", "new", Some("spec.hostPath.path")),
        (class, "old", "new", Some("parameters.a")),
        (job, "Limit: 1", "Limit: 2", None),
        (job, "old", "new", Some("spec.template.spec.containers[0].image")),
        (set, "old", "new", None),
        (set, "tier", "other", Some("spec.selector.matchLabels.a")),
    ] {
        let error = check_update(&object(text), &object(&text.replace(from, to))).err();
        let error = error.map(|error| error.to_string());
        assert_eq!(error.as_ref().and_then(|it| it.split(": ").nth(1)), refused, "{from} to {to}");
    }
}

#[test]
fn services_and_snapshots_are_refused_at_the_field_that_is_wrong() {
    let service = |spec: &str| {
        format!("{{apiVersion: v1, kind: Service, metadata: {{name: s}}, spec: {{{spec}}}}}")
    };
    let snapshot = |version: &str, spec: &str| {
        format!(
            "{{apiVersion: snapshot.storage.k8s.io/{version}, kind: VolumeSnapshot, metadata: {{name: s}}, spec: {{{spec}}}}}"
        )
    };
    for (text, field) in [
        (service("clusterIP: None"), ""),
        (service("clusterIP: '', ports: [{port: 80, targetPort: 0}]"), ""),
        (service(""), "spec.ports"),
        (service("ports: [{port: 80}, {port: 81, name: b}]"), "spec.ports[0].name"),
        (service("ports: [{port: 80, targetPort: '80'}]"), "spec.ports[0].targetPort"),
        (service("ports: [{port: 80, nodePort: 30001}]"), "spec.ports[0].nodePort"),
        (service("ports: [{port: 80}], clusterIP: 127.0.0.1"), "spec.clusterIP"),
        (service("type: ExternalName"), "spec.externalName"),
        (snapshot("v1", "source: {persistentVolumeClaimName: c}"), ""),
        (snapshot("v1", "source: {}"), "spec.source"),
        (snapshot("v1alpha1", "source: {name: c}"), ""),
    ] {
        let problems = load_text(&text, None).problems;
        assert_eq!(
            String::from_iter(problems.into_iter().filter_map(|it| it.field)),
            field,
            "{text}"
        );
    }
}
