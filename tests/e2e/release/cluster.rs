//! Upgrading the driver on a real Kubernetes from the release.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;

use serde_json::{Value, json};

use super::released;
use crate::cluster_fixtures::{Cluster, SYSTEM, events_of, restarts};
use crate::mounter_fixtures::*;
use crate::sandbox::{MOUNTLET, eventually, project, rerun_under, sh};

/// Returns the driver's routes, its metrics with their labels' names, and the keys of its log.
fn surface() -> BTreeSet<String> {
    let get = |route| {
        sh(&format!("{SYSTEM} exec ds/mountlet-driver -- wget -qO- http://127.0.0.1:9808/{route}"))
    };
    let values = regex::Regex::new(r#"="[^"]*"| \S+$"#).unwrap();
    let mut facts: BTreeSet<String> =
        ["healthz", "readyz"].map(|it| format!("{it} {}", get(it))).into();
    for line in get("metrics").lines().filter(|line| !line.starts_with("# HELP")) {
        facts.insert(if line.starts_with('#') {
            line.into()
        } else {
            values.replace_all(line, "").into()
        });
    }
    for line in sh(&format!("{SYSTEM} logs ds/mountlet-driver")).lines() {
        let line: Value = line.parse().unwrap();
        let keys = line.as_object().unwrap().keys();
        facts.extend(keys.map(|key| format!("log {} {} {key}", line["level"], line["reason"])));
    }
    facts
}

#[test]
fn the_releases_volumes_outlive_an_upgrade_on_kubernetes() {
    rerun_under(&[project("tests/reference/with-cluster").to_str().unwrap()], |sandbox| {
        let (cluster, folder) = (Cluster(sandbox), share("docs"));
        let install = |program: &str, image: &str| {
            cluster.import(image, program);
            sh(&format!("{program} driver manifests --image {image} | kubectl apply -f -"));
            cluster.await_driver();
        };
        let heal = |pod: &Demanding| {
            Process::bindfs("docs").kill();
            pod.assert_whole();
        };
        cluster.import(BINDFS, "bindfs");
        install(released().to_str().unwrap(), "localhost/mountlet:released");
        cluster.apply(&[mounter("m", json!({})), demanding_pod("app", volume("m", "docs"))]);
        let (pod, supervisor) = (Demanding::find("app"), Process::supervisor());
        heal(&pod);
        eventually("the healing is told", || events_of("app").contains("VolumeHealed"));
        let (before, layout) = (surface(), pod.layout());
        assert!(before.contains("mountlet_failures_total{mounter,reason}"), "{before:#?}");

        let mut file = File::create(pod.app.path("/data/log")).unwrap();
        let written = std::thread::scope(|scope| {
            let upgrade = scope.spawn(|| install(MOUNTLET, "localhost/mountlet:next"));
            let mut written = 0;
            eventually("the upgrade is done", || {
                let is_done = upgrade.is_finished();
                file.write_all(b"x").and_then(|()| file.sync_all()).unwrap();
                written += 1;
                is_done
            });
            written
        });
        drop(file);
        assert_eq!(fs::read(folder.join("log")).unwrap().len(), written);

        heal(&pod);
        assert_eq!((Process::supervisor(), pod.layout()), (supervisor, layout));
        assert_eq!(restarts("app"), "0 0");
        share("new");
        cluster.apply(&[crate::mounter_fixtures::pod("new", volume("m", "new"), IDLE)]);
        Process::app("new");
        let after = surface();
        assert_eq!(Vec::from_iter(before.difference(&after)), [""; 0], "{after:#?}");
        cluster.delete("pod/app pod/new");
    });
}
