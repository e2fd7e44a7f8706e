//! The controller on a real Kubernetes. A cluster is slow to start, so one serves all.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster_fixtures::{Cluster, SYSTEM};
use crate::mounter_fixtures::*;
use crate::sandbox::{MOUNTLET, Output, eventually, project, rerun_under, sh};

const IMAGE: &str = "localhost/mountlet:test";
const AS_CONTROLLER: &str = "--as=system:serviceaccount:mountlet-system:mountlet-controller";
const HELPERS: &str = "--selector mountlet.dev/deletes";

#[test]
fn claims_work_on_kubernetes() {
    rerun_under(&[project("tests/reference/with-cluster").to_str().unwrap()], |sandbox| {
        let cluster = Cluster(sandbox);
        cluster.install_controller();
        cluster.a_wrong_class_is_named_until_it_is_mended();
        cluster.a_claim_grows();
        cluster.token_requests_follow_the_mounters();
        cluster.claims_get_folders();
        cluster.only_a_folder_that_nobody_needs_is_deleted();
        let helper = cluster.a_deletion_fails_while_its_store_is_away();
        cluster.the_controller_is_confined(&helper);
        cluster.a_deletion_outlasts_its_pod_and_the_controller();
        cluster.a_leader_that_has_lost_the_lease_exits();
    });
}

/// A class for the share `store`. The fields of `changes` are added to its parameters.
fn class(name: &str, fields: Value, changes: Value) -> Value {
    let parameters =
        json!({"mounter": "plain", "share": "store", "mountlet.dev/subDir": "${pvc.name}"});
    let class = json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name},
        "provisioner": "csi.mountlet.dev", "parameters": merged(parameters, changes),
    });
    merged(class, fields)
}

fn claim(name: &str, class: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": {
        "storageClassName": class, "accessModes": ["ReadWriteMany"],
        "resources": {"requests": {"storage": "1Gi"}},
    }})
}

/// A pod that writes the file `note` into each claim, and into each of the `volumes`.
fn writer(name: &str, claims: &[&str], mut volumes: Vec<Value>) -> Value {
    let of_claim = |it| json!({"name": it, "persistentVolumeClaim": {"claimName": it}});
    volumes.extend(claims.iter().map(of_claim));
    let mount = |it: &Value| json!({"name": it["name"], "mountPath": format!("/data/{}", it["name"].as_str().unwrap())});
    let script = format!("for it in /data/*; do echo kept >$it/note || exit; done; {IDLE}");
    let mut pod = pod(name, Value::Null, &script);
    pod["spec"]["containers"][0]["volumeMounts"] = volumes.iter().map(mount).collect();
    pod["spec"]["volumes"] = volumes.into();
    pod
}

fn folder(name: &str) -> PathBuf {
    Path::new(SHARES).join("store").join(name)
}

fn field(object: &str, path: &str) -> String {
    sh(&format!("kubectl get {object} --ignore-not-found -o 'jsonpath={{{path}}}'"))
}

/// As `eventually`, with pauses, as each check starts a program.
#[track_caller]
fn soon(what: &str, condition: impl Fn() -> bool) {
    eventually(what, || {
        let holds = condition();
        if !holds {
            std::thread::sleep(Duration::from_millis(200));
        }
        holds
    });
}

#[track_caller]
fn await_field(object: &str, path: &str, value: &str) {
    soon(&format!("{path} of {object} is {value:?}"), || field(object, path) == value);
}

#[track_caller]
fn await_event(object: &str, reason: &str, words: &str) {
    let selection = format!("--field-selector involvedObject.name={object},reason={reason}");
    soon(&format!("{object} has a {reason} with {words:?}"), || {
        field(&format!("events {selection}"), ".items[*].message").contains(words)
    });
}

#[track_caller]
fn await_gone(volumes: &[&str]) {
    let volumes = format!("pv {}", volumes.join(" "));
    await_field(&volumes, "..metadata.name", "");
}

fn volume_of(claim: &str) -> String {
    await_field(&format!("pvc/{claim}"), ".status.phase", "Bound");
    field(&format!("pvc/{claim}"), ".spec.volumeName")
}

fn helper_of(volume: &str) -> String {
    format!("mountlet-delete-{}", field(&format!("pv/{volume}"), ".metadata.uid"))
}

fn leader() -> String {
    field("-n mountlet-system lease/mountlet-controller", ".spec.holderIdentity")
}

fn controller_in(pod: &str) -> Process {
    let all = Process::all(|words| words == ["mountlet", "driver", "controller"]);
    let own = format!("MOUNTLET_POD_NAME={pod}\0");
    all.into_iter().find(|it| it.proc("environ").contains(&own)).unwrap()
}

fn apply_installation() {
    sh(&format!("{MOUNTLET} driver manifests --image {IMAGE} | kubectl apply -f -"));
}

impl Cluster<'_> {
    fn install_controller(&self) {
        self.import(IMAGE, MOUNTLET);
        self.import(BINDFS, "bindfs");
        apply_installation();
        self.await_driver();
        sh(&format!("{SYSTEM} rollout status deployment/mountlet-controller --timeout=90s"));
        share("store");
        share("away");
        sh("kubectl create secret generic login --from-literal=key=hunter2");
    }

    fn a_wrong_class_is_named_until_it_is_mended(&self) {
        let growing = class("plain", json!({"allowVolumeExpansion": true}), json!({}));
        self.apply(&[growing, claim("first", "plain")]);
        await_event("first", "ProvisioningFailed", "there is no Mounter plain");
        let broken = json!({"parameters": [{"name": "share", "pattern": "("}]});
        self.apply(&[mounter("plain", broken)]);
        await_event("first", "ProvisioningFailed", "Mounter plain is invalid");
        await_field("mounter/plain", ".status.valid", "false");
        assert!(field("mounter/plain", ".status.message").contains("regular expression"));
        self.apply(&[mounter("plain", json!({"namespaces": ["other"]}))]);
        await_event("first", "ProvisioningFailed", "closed to namespace default");
        self.apply(&[mounter("plain", json!({"namespaces": ["default"]}))]);
        await_event("first", "ProvisioningSucceeded", &volume_of("first"));
        await_field(
            "mounter/plain",
            ".status",
            r#"{"observedGeneration":3,"valid":true,"volumes":0}"#,
        );
        assert!(!folder("first").exists());
    }

    fn a_claim_grows(&self) {
        sh(
            r#"kubectl patch pvc/first -p '{"spec": {"resources": {"requests": {"storage": "3Gi"}}}}'"#,
        );
        await_field("pvc/first", ".status.capacity.storage", "3Gi");
        assert_eq!(field(&format!("pv/{}", volume_of("first")), ".spec.capacity.storage"), "3Gi");
    }

    fn token_requests_follow_the_mounters(&self) {
        let (driver, audiences) = ("csidriver/csi.mountlet.dev", ".spec.tokenRequests[*].audience");
        self.apply(&[mounter("identity", json!({"serviceAccountToken": {"audience": "store"}}))]);
        await_field(driver, audiences, "store");
        let version = field(driver, ".metadata.resourceVersion");
        apply_installation();
        assert_eq!(field(driver, ".metadata.resourceVersion"), version);
        sh("kubectl delete mounter/identity");
        await_field(driver, audiences, "");
    }

    fn claims_get_folders(&self) {
        let secret = json!({
            "share": "away",
            "csi.storage.k8s.io/node-publish-secret-name": "login",
            "csi.storage.k8s.io/node-publish-secret-namespace": "${pvc.namespace}",
        });
        let late = json!({"volumeBindingMode": "WaitForFirstConsumer"});
        self.apply(&[
            class("late", late, json!({})),
            class("retained", json!({"reclaimPolicy": "Retain"}), json!({})),
            class("shared", json!({}), json!({"mountlet.dev/subDir": "common"})),
            class("away", json!({}), secret),
            claim("late", "late"),
            claim("retained", "retained"),
            claim("one", "shared"),
            claim("two", "shared"),
            claim("sub", "plain"),
            claim("stuck", "away"),
            claim("given-up", "away"),
        ]);
        volume_of("given-up");
        assert_eq!(field("pvc/late", ".status.phase"), "Pending");

        let template = json!({"volumeClaimTemplate": {"spec": claim("", "late")["spec"]}});
        let scratch = json!({"name": "scratch", "ephemeral": template});
        let claims = ["first", "late", "retained", "one", "sub", "stuck"];
        self.apply(&[writer("app", &claims, vec![scratch])]);
        for name in ["first", "late", "retained", "common", "sub", "../away/stuck", "app-scratch"] {
            eventually(name, || folder(name).join("note").exists());
        }
        await_field("mounter/plain", ".status.volumes", "7");
        let table = sh("kubectl get mounters");
        let columns = Vec::from_iter(table.lines().next().unwrap().split_whitespace());
        assert_eq!(columns, ["NAME", "MODE", "IMAGE", "NAMESPACES", "VALID", "VOLUMES", "AGE"]);
    }

    fn only_a_folder_that_nobody_needs_is_deleted(&self) {
        let [first, late, retained, one, two, sub, scratch] =
            ["first", "late", "retained", "one", "two", "sub", "app-scratch"].map(volume_of);
        // A volume that is deleted before its claim still takes its folder with it.
        sh(&format!("kubectl delete pv/{late} --wait=false"));
        sh("kubectl delete pod/app pvc/first pvc/late pvc/retained pvc/two pvc/sub");
        await_gone(&[&first, &late, &two, &sub, &scratch]);
        for name in ["first", "late", "app-scratch"] {
            assert!(!folder(name).exists(), "{name}");
        }
        assert_eq!(field("events --field-selector reason=VolumeFailedDelete", "..message"), "");
        await_event(&two, "FolderShared", &one);
        await_event(&sub, "FolderKept", "before its claim");
        assert_eq!(field(&format!("pv/{retained}"), ".status.phase"), "Released");
        sh(&format!("kubectl delete pv/{retained} --timeout=30s"));
        for file in ["retained/note", "common/note", "sub/inner", "greeting"] {
            assert!(folder(file).exists(), "{file}");
        }
    }

    /// Returns the helper pod of the claim `stuck`, which is left failing.
    fn a_deletion_fails_while_its_store_is_away(&self) -> Value {
        let [stuck, given_up, one] = ["stuck", "given-up", "one"].map(volume_of);
        fs::rename(folder("../away"), folder("../gone")).unwrap();
        sh("kubectl delete secret/login pvc/stuck pvc/given-up pvc/one");
        await_event(&given_up, "VolumeFailedDelete", "\"login\" not found");
        let helper = helper_of(&given_up);
        let retain = json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}});
        sh(&format!("kubectl patch pv/{given_up} -p '{retain}'"));
        sh("kubectl create secret generic login --from-literal=key=hunter2");
        await_event(&stuck, "VolumeFailedDelete", "/shares/away");

        await_gone(&[&one, &helper]);
        assert!(!folder("common").exists());
        let finalizers = field(&format!("pv/{given_up}"), ".metadata.finalizers[*]");
        assert_eq!(finalizers, "kubernetes.io/pv-protection");
        sh(&format!("kubectl delete pv/{given_up} --timeout=30s"));
        serde_json::from_str(&sh(&format!("{SYSTEM} get pod/{} -o json", helper_of(&stuck))))
            .unwrap()
    }

    fn the_controller_is_confined(&self, helper: &Value) {
        let as_controller = |arguments: &str| {
            let mut kubectl = Command::new("kubectl");
            kubectl.args([AS_CONTROLLER, "-n", "mountlet-system"]).args(arguments.split(' '));
            Output::of(&mut kubectl)
        };
        let create = |object: &Value| {
            let file = self.0.write("probe.yaml", object.to_string());
            as_controller(&format!("create --dry-run=server --validate=false -f {file}"))
        };
        as_controller("get secrets").exits(1).says("forbidden");
        as_controller("get secret login -n default").exits(1).says("forbidden");
        let drivers = "delete --dry-run=server pods --selector app.kubernetes.io/name=mountlet";
        as_controller(drivers).exits(1).says("only helper pods");

        let name = "mountlet-delete-probe";
        let mut pod = helper.clone();
        pod["metadata"] = json!({"name": name, "labels": helper["metadata"]["labels"]});
        pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] = name.into();
        create(&pod).success();
        let container = "/spec/containers/0";
        let volume = |source| json!({"volumes": [merged(json!({"name": "volume"}), source)]});
        for (place, changes, words) in [
            (container, json!({"image": BINDFS}), "the image"),
            (container, json!({"command": ["sh"]}), "only mountlet --version"),
            (container, json!({"envFrom": [{"secretRef": {"name": "a"}}]}), "no environment"),
            (container, json!({"securityContext": {"privileged": true}}), "no privilege"),
            ("/spec", json!({"hostPID": true}), "no privilege"),
            ("/spec", json!({"serviceAccountName": "mountlet-driver"}), "no service account"),
            ("/spec", json!({"automountServiceAccountToken": true}), "its own claim"),
            ("/spec", volume(json!({"secret": {"secretName": "a"}})), "its own claim"),
            ("/spec", volume(json!({"hostPath": {"path": SHARES}})), "its own claim"),
        ] {
            let mut pod = pod.clone();
            let part = pod.pointer_mut(place).unwrap();
            *part = merged(part.take(), changes);
            create(&pod).exits(1).says(words);
        }
        for (source, words) in [
            (json!({"hostPath": {"path": SHARES}}), "only volumes of csi.mountlet.dev"),
            (json!({"csi": {"driver": "csi.mountlet.dev", "volumeHandle": "a"}}), "the attribute"),
        ] {
            let spec = json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1"}});
            let volume = json!({"apiVersion": "v1", "kind": "PersistentVolume",
                "metadata": {"name": name}, "spec": merged(spec, source)});
            create(&volume).exits(1).says(words);
        }
        create(&claim(name, "plain")).exits(1).says("only claims for helper volumes");
        let warnings = field("validatingadmissionpolicies", "..expressionWarnings");
        assert_eq!(warnings, "");
    }

    fn a_deletion_outlasts_its_pod_and_the_controller(&self) {
        let stuck = field(&format!("pv {HELPERS}"), ".items[*].metadata.ownerReferences[0].name");
        // A claim of the same name must not get the folder that is about to be removed.
        self.apply(&[claim("stuck", "away")]);
        await_event("stuck", "Provisioning", &stuck);

        let (old, asked) = (leader(), Instant::now());
        sh(&format!("{SYSTEM} delete pod/{old} --wait=false"));
        soon("another replica leads", || ![old.as_str(), ""].contains(&leader().as_str()));
        assert!(asked.elapsed() < Duration::from_secs(12), "the Lease was not released");

        controller_in(&leader()).kill();
        sh(&format!("{SYSTEM} delete pods {HELPERS} --timeout=90s"));
        fs::rename(folder("../gone"), folder("../away")).unwrap();
        await_gone(&[&stuck]);
        assert!(!folder("../away/stuck").exists() && folder("../away/greeting").exists());
        assert_eq!(sh(&format!("{SYSTEM} get pods,pvc,pv {HELPERS} -o name")), "");
        assert_ne!(volume_of("stuck"), stuck);
        self.assert_clean();
    }

    fn a_leader_that_has_lost_the_lease_exits(&self) {
        let old = leader();
        let process = controller_in(&old);
        process.signal(Signal::STOP);
        self.apply(&[claim("last", "plain")]);
        volume_of("last");
        assert_ne!(leader(), old);
        process.signal(Signal::CONT);
        process.wait_for_end();
    }
}
