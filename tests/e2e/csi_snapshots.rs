//! Snapshots, restores and clones, against the test driver.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::csi::{claimed, deployed, with_driver};
use crate::pods::{Running, claim, merged, object, of_claim, pod_with, run, yaml};
use crate::sandbox::{eventually, mountlet, mountlet_with_input, sh};
use crate::serve::{FOREVER, apply, ctl, exec, field, ready, serve, try_ctl};
use crate::test_driver::{DRIVER, TestDriver};

const FLAGS: [&str; 2] = ["--controller", "--snapshots"];

pub fn class(policy: &str) -> Value {
    let is_default = json!({"snapshot.storage.kubernetes.io/is-default-class": "true"});
    let fields = json!({"driver": DRIVER, "deletionPolicy": policy, "metadata": {"annotations": is_default}});
    object("VolumeSnapshotClass", "snapshots", fields)
}

pub fn snapshot(name: &str, claim: &str) -> Value {
    object(
        "VolumeSnapshot",
        name,
        json!({"spec": {"source": {"persistentVolumeClaimName": claim}}}),
    )
}

pub fn restored(name: &str, snapshot: &str) -> Value {
    let source =
        json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": snapshot});
    claim(name, json!({"storageClassName": "csi", "dataSource": source}))
}

fn cloned(name: &str, original: &str) -> Value {
    let source = json!({"kind": "PersistentVolumeClaim", "name": original});
    claim(name, json!({"storageClassName": "csi", "dataSource": source}))
}

fn reader(claim: &str) -> Value {
    let pod = pod_with("cat /v/f", json!([of_claim("v", claim)]), json!({}));
    merged(pod, json!({"metadata": {"name": "reader"}}))
}

fn imported(handle: &str) -> [Value; 2] {
    let spec = json!({
        "driver": DRIVER, "deletionPolicy": "Delete", "source": {"snapshotHandle": handle},
        "volumeSnapshotRef": {"name": "old", "namespace": "default"},
    });
    let source = json!({"source": {"volumeSnapshotContentName": "old"}});
    [
        object("VolumeSnapshotContent", "old", json!({"spec": spec})),
        object("VolumeSnapshot", "old", json!({"spec": source})),
    ]
}

fn await_ready(snapshot: &str) {
    ctl(&format!("wait vs/{snapshot} --for=jsonpath={{.status.readyToUse}}=true --timeout=90s"));
}

fn held(driver: &TestDriver) -> String {
    sh(&format!("ls {}/snapshots 2>/dev/null || true", driver.data.display()))
}

#[test]
fn a_snapshot_is_restored_once_it_is_ready_and_goes_with_its_secret() {
    with_driver(|_, driver| {
        let node = serve(&[]);
        let parameters = json!({"parameters": {
            "tier": "cold",
            "csi.storage.k8s.io/snapshotter-secret-name": "of-${volumesnapshot.name}",
            "csi.storage.k8s.io/snapshotter-secret-namespace": "${volumesnapshot.namespace}",
        }});
        let mut objects = [&[deployed(driver, &FLAGS)][..], &claimed(FOREVER)].concat();
        objects.push(object("Secret", "of-s", json!({"stringData": {"key": "word"}})));
        objects.push(merged(class("Delete"), parameters));
        apply(&objects);
        ready("test");
        exec("test", "echo before >/v/f");
        fs::write(driver.data.join("uploading"), "").unwrap();
        objects.extend([snapshot("s", "data"), restored("copy", "s"), reader("copy")]);
        apply(&objects);
        eventually("it has asked again", || driver.requests("CreateSnapshot").len() > 1);
        exec("test", "echo after >/v/f");
        assert_eq!(field("vs/s", ".status.readyToUse"), "false");
        assert_eq!(driver.requests("CreateVolume").len(), 1);
        fs::remove_file(driver.data.join("uploading")).unwrap();
        ctl("wait pod/reader --for=jsonpath={.status.phase}=Succeeded --timeout=90s");
        assert_eq!(ctl("logs reader"), "before\n");
        assert_eq!(field("vs/s", ".status.restoreSize"), "8Mi");
        let request = &driver.requests("CreateSnapshot")[0];
        assert_eq!(request["name"], format!("snapshot-{}", field("vs/s", ".metadata.uid")));
        assert_eq!(request["parameters"], json!({"tier": "cold"}));
        assert_eq!(request["secrets"]["key"], "word");

        mountlet_with_input(&["delete", "-f", "-", "--timeout=90s"], &yaml(&objects)).success();
        assert_eq!(driver.requests("DeleteSnapshot")[0]["secrets"]["key"], "word");
        assert_eq!((held(driver), ctl("get vs,vsc,pv,secrets -o name")), Default::default());
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn a_retained_snapshot_is_imported_by_its_handle_and_only_a_delete_removes_that() {
    with_driver(|_, driver| {
        let writer = [&[deployed(driver, &FLAGS)][..], &claimed("echo kept >/v/f")].concat();
        run(&writer, &["--name", "db"]).success();
        // The run waits for its snapshot, though its pod does not.
        let taking = [&writer[..], &[class("Retain"), snapshot("s", "data")]].concat();
        driver.set_fault("CreateSnapshot", json!({"code": 3}));
        run(&taking, &["--name", "db"]).exits(125).says("volumesnapshot/s is not done");
        driver.set_fault("CreateSnapshot", json!({"code": 14, "times": 3}));
        run(&taking, &["--name", "db"]).success();
        let handle = held(driver).trim().to_owned();
        mountlet(&["prune", "--name", "db"])
            .success()
            .says(&format!("keeps the snapshot {handle}"));

        let using = |handle| {
            [&writer[..2], &imported(handle), &[restored("copy", "old"), reader("copy")]].concat()
        };
        run(&using("typo"), &[]).exits(125).says("has no snapshot typo");
        run(&using(&handle), &[]).success().prints("kept\n").says("keeps the snapshot");
        let node = serve(&[]);
        apply(&using(&handle)[..4]);
        await_ready("old");
        try_ctl("delete vsc/old --timeout=0.2").exits(1);
        assert_eq!(held(driver).trim(), handle);
        ctl("delete vs/old --timeout=90s");
        assert_eq!((held(driver), ctl("get vsc -o name")), Default::default());
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn the_search_for_an_imported_snapshot_outlasts_faults_and_a_cut_prune_keeps_it() {
    with_driver(|_, driver| {
        let settings = [deployed(driver, &FLAGS), class("Retain")];
        run(&[&settings[..], &claimed("true"), &[snapshot("s", "data")]].concat(), &[]).success();
        let handle = held(driver).trim().to_owned();
        let objects = [&settings[..], &imported(&handle)].concat();
        let node = serve(&[]);
        driver.set_fault("ListSnapshots", json!({"hang": true}));
        apply(&objects);
        eventually("the call hangs", || !driver.requests("ListSnapshots").is_empty());
        assert_eq!(field("vs/old", ".status.readyToUse"), "false");
        node.stop(Signal::KILL);
        driver.set_fault("ListSnapshots", json!({"code": 13, "message": "no index"}));
        let node = serve(&[]);
        eventually("it says why", || field("vs/old", ".status.error.message").contains("no index"));
        driver.clear_fault("ListSnapshots");
        await_ready("old");
        assert_eq!(field("vs/old", ".status.error"), "");

        // A copy without an answer holds the snapshot, and so the prune.
        driver.set_fault("CreateVolume", json!({"hang": true, "after": true}));
        let calls = || driver.requests("CreateVolume").len();
        let before = calls();
        apply(&[claimed("")[0].clone(), restored("copy", "old")]);
        eventually("the copy is made", || calls() > before);
        node.stop(Signal::KILL);
        let before = calls();
        let prune = Running::start(&["prune", "--serve"]);
        eventually("the prune is at it", || calls() > before);
        prune.stop(Signal::KILL);
        driver.clear_fault("CreateVolume");
        let node = serve(&[]);
        eventually("the rest goes", || ctl("get vs,vsc,pvc -o name").is_empty());
        assert_eq!(held(driver).trim(), handle);
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn a_snapshot_without_an_answer_holds_its_claim_and_is_deleted_after_a_kill() {
    with_driver(|_, driver| {
        let node = serve(&[]);
        driver.set_fault("CreateSnapshot", json!({"hang": true, "after": true}));
        let storage = &claimed("")[..2];
        apply(
            &[&[deployed(driver, &FLAGS), class("Delete"), snapshot("s", "data")], storage]
                .concat(),
        );
        eventually("it is taken", || !held(driver).is_empty());
        try_ctl("delete pvc/data --timeout=0.2").exits(1).says("volumesnapshot/s is being taken");
        ctl("delete vs/s vsclass/snapshots --wait=false");
        node.stop(Signal::KILL);
        driver.clear_fault("CreateSnapshot");
        driver.set_fault("DeleteSnapshot", json!({"code": 13, "times": 2}));
        let node = serve(&[]);
        ctl("wait --for=delete vs/s pvc/data --timeout=90s");
        assert_eq!((held(driver), ctl("get vsc,pv -o name")), Default::default());
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn a_claim_outlasts_a_snapshot_that_fails_at_first_and_that_goes_without_its_secret() {
    with_driver(|_, driver| {
        let node = serve(&[]);
        let login = json!({"parameters": {
            "csi.storage.k8s.io/snapshotter-secret-name": "login",
            "csi.storage.k8s.io/snapshotter-secret-namespace": "default",
        }});
        let settings = [
            deployed(driver, &FLAGS),
            merged(class("Delete"), login),
            object("Secret", "login", json!({})),
        ];
        apply(&[&settings, &claimed("")[..2]].concat());
        ctl("wait pvc/data --for=jsonpath={.status.phase}=Bound --timeout=90s");
        driver.set_fault("CreateSnapshot", json!({"code": 8}));
        apply(&[snapshot("s", "data")]);
        ctl("delete pvc/data --wait=false");
        eventually("it has failed again", || driver.requests("CreateSnapshot").len() > 2);
        fs::write(driver.data.join("uploading"), "").unwrap();
        driver.clear_fault("CreateSnapshot");
        eventually("it has a handle", || ctl("get vsc").contains("snapshot-"));
        assert_eq!(driver.requests("DeleteVolume").len(), 0);
        ctl("delete secret/login --timeout=90s");
        ctl("delete vs/s --timeout=90s");
        ctl("wait --for=delete pvc/data --timeout=90s");
        assert_eq!(held(driver), "");
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn a_copy_that_cannot_be_made_says_why() {
    with_driver(|_, driver| {
        let refused = |flags: &[&str], more: &[Value], cause: &str| {
            let start = [deployed(driver, flags), reader("copy")];
            run(&[&start, &claimed("")[..2], more].concat(), &[]).exits(125).says(cause);
        };
        let (taken, copy) = (snapshot("s", "data"), restored("copy", "s"));
        let with = |claim: &Value, spec: Value| merged(claim.clone(), json!({"spec": spec}));
        let small = with(&copy, json!({"resources": {"requests": {"storage": "1Mi"}}}));
        let block = with(&claimed("")[1], json!({"volumeMode": "Block"}));
        let block = merged(block, json!({"metadata": {"name": "block"}}));
        refused(&FLAGS, std::slice::from_ref(&copy), "VolumeSnapshot \"s\" not found");
        refused(&FLAGS, &[taken.clone(), copy.clone()], "has 0 default classes");
        refused(&FLAGS, &[class("Delete"), taken.clone(), small], "has 8Mi; request at least");
        refused(&FLAGS, &[snapshot("s", "copy"), copy.clone()], "a copy of itself");
        refused(&FLAGS, &[block, cloned("copy", "block")], "has volumeMode: Block");
        refused(&FLAGS[..1], &[class("Delete"), taken, copy], "has no snapshots");
        refused(&FLAGS[..1], &[cloned("copy", "data")], "cannot clone");
        assert_eq!(held(driver), "");
    });
}

#[test]
fn refused_claims_are_retried_at_the_pace_of_the_back_off() {
    with_driver(|_, driver| {
        let node = serve(&[]);
        driver.set_fault("CreateVolume", json!({"code": 3}));
        let other = claim("other", json!({"storageClassName": "csi"}));
        let started = std::time::Instant::now();
        apply(
            &[&[deployed(driver, &FLAGS), other, cloned("copy", "data")], &claimed("")[..2]]
                .concat(),
        );
        eventually("both are past a fifth refusal", || driver.requests("CreateVolume").len() >= 14);
        // The pauses alone take this long, however fast or slow the machine is.
        assert!(started.elapsed().as_secs() >= 3);
        driver.clear_fault("CreateVolume");
        apply(&[object("ConfigMap", "correction", json!({}))]);
        ctl("wait pvc --all --for=jsonpath={.status.phase}=Bound --timeout=90s");
        let source = json!({"volume": {"volume_id": field("pvc/data", ".spec.volumeName")}});
        assert!(
            driver.requests("CreateVolume").iter().any(|it| it["volume_content_source"] == source)
        );
        node.stop(Signal::TERM).success();
    });
}
