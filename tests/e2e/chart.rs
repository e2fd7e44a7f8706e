//! The Helm chart and the alert rules, with the real Helm 3 and 4, and promtool.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::cluster_fixtures::{Helm, SYSTEM};
use crate::sandbox::{MOUNTLET, Output, mountlet, peers, project, rerun_under, sh};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Objects by `KIND/NAME`.
type Objects = BTreeMap<String, Value>;

fn parse(yaml: &str) -> Objects {
    let mut objects = Objects::new();
    for object in serde_saphyr::from_multiple::<Value>(yaml).unwrap() {
        let [kind, name] = [&object["kind"], &object["metadata"]["name"]].map(Value::as_str);
        let key = format!("{}/{}", kind.unwrap(), name.unwrap());
        assert!(objects.insert(key.clone(), object).is_none(), "{key} is there twice");
    }
    objects
}

fn template(helm: Helm, values: &Value) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, values.to_string()).unwrap();
    helm.on_chart(&format!("template mountlet --values {}", file.path().display()))
}

/// Returns the chart's objects, which have to be the same under each Helm.
fn render(values: Value) -> Objects {
    let [old, new] = Helm::ALL.map(|helm| parse(&template(helm, &values).success().stdout));
    assert_eq!(old, new);
    new
}

fn shipped_mounters() -> Vec<String> {
    let entries = fs::read_dir(project("mounters")).unwrap().flatten();
    let folders = entries.filter(|entry| entry.path().is_dir());
    folders.map(|entry| entry.file_name().into_string().unwrap()).collect()
}

fn remove_helms_marks(object: &mut Value) {
    let metadata = object["metadata"].as_object_mut().unwrap();
    for field in ["labels", "annotations"] {
        let Some(Value::Object(marks)) = metadata.get_mut(field) else { continue };
        marks.retain(|key, value| !key.contains("helm.sh/") && value != "Helm");
        if marks.is_empty() {
            metadata.remove(field);
        }
    }
}

#[test]
fn the_chart_is_what_the_command_prints() {
    let digest = format!("sha256:{}", "a".repeat(64));
    let image = json!({"repository": "registry.example:5000/a/b", "tag": "1.0", "digest": digest});
    for (values, options) in [
        (json!({}), format!("--image localhost/mountlet:{VERSION}")),
        (
            json!({"image": image, "kubeletDir": "/var/lib/k0s/kubelet/"}),
            format!(
                "--image registry.example:5000/a/b:1.0@{digest} --kubelet-dir /var/lib/k0s/kubelet/"
            ),
        ),
    ] {
        let arguments = format!("driver manifests {options}");
        let printed = parse(&mountlet(&Vec::from_iter(arguments.split(' '))).success().stdout);
        let mut rendered = render(values);
        rendered.values_mut().for_each(remove_helms_marks);
        assert!(rendered.keys().eq(printed.keys()), "run scripts/update-deploy");
        for (key, object) in &printed {
            assert_eq!(&rendered[key], object, "{key} differs; run scripts/update-deploy");
        }
    }
}

#[test]
fn its_mounters_are_the_shipped_ones() {
    let names = shipped_mounters();
    let all = Value::from_iter(names.iter().map(|name| (name, json!({"enabled": true}))));
    let rendered = render(json!({"mounters": all}));
    for name in names {
        let file = fs::read_to_string(project(&format!("mounters/{name}/mounter.yaml"))).unwrap();
        let key = format!("Mounter/{name}");
        assert_eq!(rendered[&key], parse(&file)[&key]);
    }
}

#[test]
fn values_reach_their_objects() {
    let (secrets, variable) = (json!([{"name": "registry"}]), json!({"name": "A", "value": "1"}));
    let workload = |pool: &str| {
        json!({
            "nodeSelector": {"pool": pool},
            "tolerations": [],
            "affinity": {"nodeAffinity": {}},
            "resources": {"limits": {"memory": "1Gi"}},
            "podAnnotations": {"pool": pool},
            "env": [variable],
        })
    };
    let mut values = json!({
        "image": {"pullPolicy": "Always"},
        "imagePullSecrets": secrets,
        "driver": workload("all"),
        "controller": workload("system"),
        "mounters": {"s3": {"enabled": true, "image": "s3:2", "namespaces": ["*"]}},
        "monitoring": {"enabled": true, "labels": {"release": "prometheus"}},
        "openshift": true,
    });
    values["controller"]["replicas"] = 0.into();
    let objects = render(values.clone());

    for (kind, name) in [("DaemonSet", "driver"), ("Deployment", "controller")] {
        let pod = &objects[&format!("{kind}/mountlet-{name}")]["spec"]["template"];
        let (given, container) = (&values[name], &pod["spec"]["containers"][0]);
        for field in ["nodeSelector", "tolerations", "affinity"] {
            assert_eq!(pod["spec"][field], given[field]);
        }
        assert_eq!(pod["metadata"]["annotations"], given["podAnnotations"]);
        assert_eq!(pod["spec"]["imagePullSecrets"], secrets);
        assert_eq!(container["resources"], given["resources"]);
        assert_eq!(container["imagePullPolicy"], "Always");
        assert!(
            matches!(&container["env"].as_array().unwrap()[..], [_, .., it] if *it == variable)
        );
        let binding = &objects[&format!("RoleBinding/mountlet-{name}-scc")];
        assert_eq!(binding["subjects"][0]["name"], pod["spec"]["serviceAccountName"]);
    }
    assert_eq!(objects["Deployment/mountlet-controller"]["spec"]["replicas"], 0);

    let mounter = &objects["Mounter/s3"]["spec"];
    assert_eq!((&mounter["image"], &mounter["namespaces"]), (&json!("s3:2"), &json!(["*"])));
    assert_eq!(mounter["imagePullSecrets"], secrets);

    let (rule, monitor) = (&objects["PrometheusRule/mountlet"], &objects["PodMonitor/mountlet"]);
    let alerts = fs::read_to_string(project("deploy/alerts.yaml")).unwrap();
    assert_eq!(rule["spec"], serde_saphyr::from_str::<Value>(&alerts).unwrap());
    assert_eq!(rule["metadata"]["labels"], values["monitoring"]["labels"]);
    let driver = &objects["DaemonSet/mountlet-driver"]["spec"];
    assert_eq!(monitor["spec"]["selector"], driver["selector"]);
    assert_eq!(
        monitor["spec"]["podMetricsEndpoints"][0]["port"],
        driver["template"]["spec"]["containers"][0]["ports"][0]["name"]
    );
}

#[test]
fn wrong_values_are_refused() {
    for (values, word) in [
        (json!({"kubeletdir": "/a"}), "kubeletdir"),
        (json!({"kubeletDir": "kubelet"}), "kubeletDir"),
        (json!({"image": {"repository": "mountlet:1"}}), "repository"),
        (json!({"image": {"tag": 1.10}}), "tag"),
        (json!({"driver": {"resources": {"request": {}}}}), "request"),
        (json!({"driver": {"replicas": 2}}), "replicas"),
        (json!({"mounters": {"s4": {"enabled": true}}}), "s4"),
        (json!({"mounters": {"s3": {"namespace": ["a"]}}}), "namespace"),
    ] {
        for helm in Helm::ALL {
            template(helm, &values).exits(1).says("schema").says(word);
        }
    }
}

#[test]
fn the_packed_chart_names_the_published_images() {
    let folder = tempfile::tempdir().unwrap();
    let all = shipped_mounters().into_iter().map(|name| format!("mounters.{name}.enabled=true"));
    let objects = parse(&sh(&format!(
        "PATH={}/helm4/bin:$PATH; cd {}
        {} registry.example/mountlet . >&2
        helm template mountlet mountlet-{VERSION}.tgz --set {}",
        peers(),
        folder.path().display(),
        project("scripts/package-chart").display(),
        Vec::from_iter(all).join(","),
    )));
    let driver = &objects["DaemonSet/mountlet-driver"]["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(driver["image"], format!("registry.example/mountlet:{VERSION}"));
    for name in shipped_mounters() {
        let image = &objects[&format!("Mounter/{name}")]["spec"]["image"];
        assert_eq!(*image, format!("registry.example/mountlet-{name}:{VERSION}"));
    }
}

#[test]
fn alerts_fire_when_they_should() {
    let mut promtool = Command::new(format!("{}/promtool/usr/bin/promtool", peers()));
    Output::of(promtool.args(["test", "rules"]).arg(project("tests/e2e/alerts.test.yaml")))
        .success();
}

/// The node lacks the images, as only the objects matter here.
#[test]
fn a_release_is_installed_upgraded_and_removed_on_kubernetes() {
    rerun_under(&[project("tests/reference/with-cluster").to_str().unwrap()], |_| {
        let mounters = || sh("kubectl get mounters -o jsonpath={.items[*].metadata.name}");
        let outdate_the_definition = || {
            let field =
                "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/podLabels";
            let patch = json!([{"op": "remove", "path": field}]);
            sh(&format!("kubectl patch crd/mounters.mountlet.dev --type json -p '{patch}'"));
        };
        let is_up_to_date = || sh("kubectl get crd -o json").contains("\"podLabels\"");

        // The installation from nothing under Helm 4 is in `cluster_storage`.
        let [old, new] = Helm::ALL;
        old.on_chart("install other --create-namespace").exits(1).says("helm install mountlet");
        sh("kubectl delete crd/mounters.mountlet.dev");
        let installed =
            old.on_chart("install mountlet --create-namespace --set mounters.s3.enabled=true");
        assert!(installed.success().stdout.contains("enforce=privileged"));
        assert_eq!(mounters(), "s3");

        outdate_the_definition();
        old.on_chart("upgrade mountlet --set mounters.sshfs.enabled=true").success();
        assert!(is_up_to_date());
        assert_eq!(mounters(), "sshfs");

        sh(&format!("kubectl apply -f {}", project("mounters/ext4/mounter.yaml").display()));
        old.run("uninstall mountlet").success();
        assert_eq!(mounters(), "ext4");
        assert_eq!(sh(&format!("{SYSTEM} get daemonsets -o name")), "");

        sh(&format!("{MOUNTLET} driver manifests --image localhost/before | kubectl apply -f -"));
        outdate_the_definition();
        new.on_chart("install mountlet --take-ownership --force-conflicts").success();
        assert!(is_up_to_date());
        assert!(!sh(&format!("{SYSTEM} get daemonsets -o wide")).contains("localhost/before"));
    });
}
