//! One utility for many pods, on one machine.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::claims::{claim, claimed, class, secret};
use crate::healing_fixtures::{Serve, apply};
use crate::mounter::{assert_nothing_is_left, with_bindfs};
use crate::mounter_fixtures::*;
use crate::mounter_hooks::cached;
use crate::records::find;
use crate::sandbox::{eventually, sh};
use crate::serve::ctl;

pub fn mounter_pods() -> Vec<Value> {
    let pods: Value = ctl("get pods -n mountlet-system -o json").parse().unwrap();
    pods["items"].as_array().unwrap().clone()
}

/// A claim `c`, bound to a hand-written volume that is the whole of [`DOCS`].
fn whole_store() -> [Value; 2] {
    let volume = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "docs"}, "spec": {
        "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteMany"], "storageClassName": "by-hand",
        "csi": merged(volume("m", "docs")["csi"].clone(), json!({"volumeHandle": "docs"})),
    }});
    [volume, claim("c", "by-hand")]
}

pub fn start(name: &str, volume: Value, change: impl FnOnce(&mut Value)) -> Process {
    let mut pod = pod(name, volume, IDLE);
    change(&mut pod);
    apply(&[pod]);
    Process::app(name)
}

fn finish(serve: Serve) {
    ctl("delete pods --all");
    assert_nothing_is_left();
    serve.stop(Signal::TERM);
}

#[test]
fn the_pods_of_a_claim_share_a_utility_through_every_kind_of_end() {
    with_bindfs(|_| {
        for healing in each_healing() {
            let serve = Serve::start(&[]);
            let notes = json!({"podLabels": {"team": "a"}, "podAnnotations": {"a/b": "c"}, "imagePullPolicy": "Never"});
            apply(&[
                mounter("m", merged(healing, notes)),
                class("c", json!({}), json!({})),
                claim("c", "c"),
            ]);
            let reader = start("reader", claimed("c"), |pod| {
                pod["spec"]["volumes"][0]["persistentVolumeClaim"]["readOnly"] = true.into()
            });
            let writer = start("writer", claimed("c"), |_| {});
            fs::write(writer.path("/data/file"), "one").unwrap();
            assert_eq!(
                fs::write(reader.path("/data/file"), "").unwrap_err().kind(),
                ErrorKind::ReadOnlyFilesystem
            );
            let [pod] = &mounter_pods()[..] else { panic!("{:?}", mounter_pods()) };
            let labels = &pod["metadata"]["labels"];
            assert_eq!(
                [
                    &labels["team"],
                    &labels["mountlet.dev/mounter"],
                    &labels["mountlet.dev/namespace"]
                ],
                ["a", "m", "default"]
            );
            assert_eq!(
                [
                    &pod["metadata"]["annotations"]["a/b"],
                    &pod["spec"]["containers"][0]["imagePullPolicy"]
                ],
                ["c", "Never"]
            );

            Process::bindfs("docs").kill();
            assert_eq!([reader, writer].map(|it| it.read("/data/file")), ["one"; 2]);
            ctl("delete pod reader");
            serve.stop(Signal::KILL);
            let serve = Serve::start(&[]);
            let utility = Process::bindfs("docs");
            let late = start("late", claimed("c"), |_| {});
            ctl("delete pod writer");
            assert_eq!((late.read("/data/file"), Process::bindfs("docs")), ("one".into(), utility));

            start("grouped", claimed("c"), |pod| {
                pod["spec"]["securityContext"]["fsGroup"] = 7.into()
            });
            assert_eq!(ctl("get mounter m -o jsonpath={.status.volumes}").trim(), "2");
            assert!(ctl("get mounters").contains("VALID"));
            ctl("delete pods,pvc --all");
            finish(serve);
        }
    });
}

#[test]
fn the_writes_of_a_pod_that_leaves_are_stored_while_another_keeps_a_file_open() {
    with_bindfs(|_| {
        for healing in each_healing() {
            let serve = Serve::start(&[]);
            let store = "cp /tmp/c/* $1; echo ${OTHERS_REMAIN:-last} >>$1/sub/runs";
            apply(&[mounter("m", merged(cached(store, json!({})), healing))]);
            apply(&whole_store());
            let [first, second] = ["first", "second"].map(|name| start(name, claimed("c"), |_| {}));
            let mut open = File::create(second.path("/data/open")).unwrap();
            fs::write(first.path("/data/result"), "done").unwrap();
            ctl("delete pod first");
            assert_eq!(sh(&format!("cat {DOCS}/result; rm {DOCS}/result")), "done");
            open.write_all(b"goes on").unwrap();
            drop(open);
            finish(serve);
            assert_eq!(
                sh(&format!("cd {DOCS}; cat open sub/runs; rm sub/runs")),
                "goes ontrue\nlast\n"
            );
        }
    });
}

#[test]
fn inline_volumes_share_only_if_asked_and_with_equal_secrets_in_one_namespace() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let mut foreign = secret("one", "1");
        foreign["metadata"]["namespace"] = "other".into();
        let sharing = mounter("sharing", json!({"shareInlineVolumes": true}));
        apply(&[mounter("m", json!({})), sharing, secret("one", "1"), secret("two", "2"), foreign]);
        let cases = [
            ("m", "one", "default", 1),
            ("m", "one", "default", 2),
            ("sharing", "one", "default", 3),
            ("sharing", "one", "default", 3),
            ("sharing", "two", "default", 4),
            ("sharing", "one", "other", 5),
        ];
        for (index, (mounter, secret, namespace, utilities)) in cases.into_iter().enumerate() {
            start(&format!("p{index}"), volume(mounter, "docs"), |pod| {
                pod["metadata"]["namespace"] = namespace.into();
                pod["spec"]["volumes"][0]["csi"]["nodePublishSecretRef"] = json!({"name": secret});
            });
            assert_eq!(mounter_pods().len(), utilities, "case {index}");
        }
        ctl("delete pods --all -n other");
        finish(serve);
    });
}

#[test]
fn a_shared_volume_whose_record_is_damaged_stays_until_its_last_pod_has_gone() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        apply(&[mounter("m", json!({}))]);
        apply(&whole_store());
        let [_, second] = ["first", "second"].map(|name| start(name, claimed("c"), |_| {}));
        serve.stop(Signal::TERM);
        fs::write(&find("-name volume.json")[0], "{").unwrap();
        let serve = Serve::start(&[]);
        ctl("delete pod first");
        assert_eq!(second.read("/data/greeting"), "hello\n");
        finish(serve);
    });
}

#[test]
fn a_pod_of_a_hung_volume_can_be_deleted_and_the_others_go_on() {
    with_bindfs(|_| {
        for healing in each_healing() {
            let serve = Serve::start(&[("MOUNTLET_FLUSH_WAIT", "2s")]);
            apply(&[mounter("m", healing)]);
            apply(&whole_store());
            let stays = start("stays", claimed("c"), |_| {});
            start("goes", claimed("c"), |pod| {
                pod["spec"]["containers"][0]["command"][2] = WRITER.into();
                pod["spec"]["terminationGracePeriodSeconds"] = 1.into();
            });
            assert_grows(DOCS.as_ref());
            let utility = Process::bindfs("docs");
            utility.signal(Signal::STOP);
            ctl("delete pod goes --timeout=60s");
            if utility.is_running() {
                utility.signal(Signal::CONT);
            }
            eventually("the other has its volume", || {
                fs::read(stays.path("/data/greeting")).is_ok()
            });
            finish(serve);
        }
    });
}
