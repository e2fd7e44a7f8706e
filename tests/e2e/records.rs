//! Records that cannot be read: each is set aside with its cure, and harms nothing else.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::mounter::{assert_nothing_is_left, with_bindfs};
use crate::mounter_fixtures::*;
use crate::pods::{self, Host, claim, object, of_claim, yaml};
use crate::sandbox::{MOUNTLET, eventually, mountlet_with_input, sh};
use crate::serve::{apply, ctl, field, ready, serve, try_ctl};

/// Returns the files in the state folder that pass a test of `find`, outside images and volumes.
pub fn find(test: &str) -> Vec<PathBuf> {
    let skipped = "-name images -o -name mounts -o -name mount -o -name upper -o -name proc -o -name sys -o -name state";
    sh(&format!("find root \\( {skipped} \\) -prune -o -type f \\( {test} \\) -print"))
        .lines()
        .map(PathBuf::from)
        .collect()
}

fn object_file(kind: &str, name: &str) -> PathBuf {
    let is_named = |file: &PathBuf| {
        let record: Value = fs::read_to_string(file).unwrap().parse().unwrap_or_default();
        record["object"]["metadata"]["name"] == name
    };
    find(&format!("-name '{kind}-*.json'")).into_iter().find(is_named).unwrap()
}

/// A pod `app` with a Mounter's volume, a claim, an ephemeral claim and an optional ConfigMap.
fn objects(changes: Value) -> [Value; 4] {
    let mut app = pod("app", volume("m", "docs"), IDLE);
    let template = json!({"volumeClaimTemplate": {"spec": claim("", json!({}))["spec"]}});
    let others = [
        of_claim("kept", "kept"),
        json!({"name": "own", "ephemeral": template}),
        json!({"name": "config", "configMap": {"name": "config", "optional": true}}),
    ];
    for volume in others {
        let mount = json!({"name": volume["name"], "mountPath": format!("/{}", volume["name"].as_str().unwrap())});
        app["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap().push(mount);
        app["spec"]["volumes"].as_array_mut().unwrap().push(volume);
    }
    let config = object("ConfigMap", "config", json!({"data": {"note": "precious"}}));
    [config, claim("kept", json!({})), mounter("m", changes), app]
}

fn start_app(changes: Value) -> Process {
    apply(&objects(changes));
    ready("app");
    let app = Process::app("app");
    for folder in ["kept", "own", "data"] {
        fs::write(app.path(&format!("/{folder}/note")), "precious").unwrap();
    }
    app
}

#[track_caller]
fn assert_whole(app: Process) {
    for folder in ["kept", "own", "data", "config"] {
        assert_eq!(app.read(&format!("/{folder}/note")), "precious");
    }
}

fn claim_folders() -> usize {
    fs::read_dir("root/claims").unwrap().count()
}

#[test]
fn no_empty_record_stops_serve_or_disturbs_a_pod() {
    with_bindfs(|sandbox| {
        let extra = json!([{"hostPath": SHARES, "containerPath": SHARES}]);
        let kind = json!({"kind": "Cluster", "apiVersion": "kind.x-k8s.io/v1alpha4",
            "nodes": [{"role": "control-plane", "extraMounts": extra}]});
        let config = sandbox.write("kind.yaml", kind.to_string());
        let (host, node) = (Host::now(), serve(&["--config", &config, "--network", "cni"]));
        let (app, utility) = (start_app(json!({})), Process::bindfs("docs"));
        node.stop(Signal::KILL);
        sandbox.write("root/escapes.json", "[]");
        let mounts = own_mounts();

        let records = find(
            "-name '*.json' ! -name config.json -o -name boot -o -name status -o -path '*/memory/pods/*/volumes/*'",
        );
        assert!(records.len() > 25, "{records:#?}");
        for file in records {
            println!("{}", file.display());
            let content = fs::read(&file).unwrap();
            fs::write(&file, "").unwrap();
            let node = serve(&["--network", "cni"]);
            assert!(ctl("describe nodes").contains(SHARES));
            // By the end of this, the node has made some passes.
            let probe = [pods::container("c", "true", json!({}))];
            apply(&[pods::pod("probe", &probe, json!({"hostNetwork": true}))]);
            ctl("wait --for=jsonpath={.status.phase}=Succeeded pod/probe --timeout=90s");
            ctl("delete pod/probe");
            assert_whole(app);
            assert_eq!(
                (Process::bindfs("docs"), &own_mounts(), claim_folders()),
                (utility, &mounts, 2)
            );
            node.stop(Signal::TERM).success();
            fs::write(&file, content).unwrap();
        }
        ctl("prune --serve");
        host.assert_unchanged();
    });
}

#[test]
fn a_bad_volume_record_leaves_the_other_volumes_healing_and_its_own_removable() {
    with_bindfs(|_| {
        let node = serve(&[]);
        let folder = share("bad");
        apply(&[
            mounter("m", json!({})),
            mounter("lazy", write_back()),
            pod("bad", volume("lazy", "bad"), IDLE),
        ]);
        ready("bad");
        let [record] = &find("-name volume.json")[..] else { panic!("not one record") };
        for name in ["one", "two"] {
            share(name);
            apply(&[pod(name, volume("m", name), IDLE)]);
            ready(name);
        }
        node.stop(Signal::KILL);
        fs::write(record, r#"{"version": 2}"#).unwrap();

        let node = serve(&[]);
        eventually("its pod is told", || {
            ctl("describe pod/bad").contains("upgrade mountlet, or delete the pod")
        });
        for name in ["one", "two"] {
            Process::bindfs(name).kill();
            assert!(fs::read_dir(Process::app(name).path("/data")).unwrap().count() > 0);
        }
        assert_eq!(ctl("get pods -n mountlet-system -o name").lines().count(), 3);
        assert_eq!(Process::all(|words| words.first() == Some(&"bindfs")).len(), 3);

        fs::write(Process::app("bad").path("/data/words"), "last").unwrap();
        ctl("delete pods bad one two");
        assert_eq!(fs::read_to_string(folder.join("words")).unwrap(), "last");
        assert_nothing_is_left();
        node.stop(Signal::TERM).success().says("volume.json");
    });
}

#[test]
fn a_pod_whose_record_is_bad_keeps_its_claims_until_it_is_given_up() {
    with_bindfs(|_| {
        let (host, node) = (Host::now(), serve(&[]));
        let app = start_app(write_back());
        let (uid, record) = (field("pod/app", ".metadata.uid"), object_file("Pod", "app"));
        node.stop(Signal::TERM);
        fs::write(&record, "{\"obj").unwrap();

        let node = serve(&[]);
        mountlet_with_input(&["apply", "-f", "-"], &yaml(&objects(write_back())))
            .exits(1)
            .says("pod/app is set aside");
        ctl("delete pvc/kept --wait=false");
        assert!(ctl("describe pvc/kept").contains(&format!("unrecorded-{uid} is still using it")));
        node.stop(Signal::TERM).success().says("remove it to have the pod stopped");
        assert_whole(app);

        fs::remove_file(record).unwrap();
        let node = serve(&[]);
        eventually("it has gone with its claims", || ctl("get pods,pvc -A -o name").is_empty());
        assert_eq!(fs::read_to_string(format!("{SHARES}/docs/note")).unwrap(), "precious");
        node.stop(Signal::TERM).success();
        host.assert_unchanged();
    });
}

#[test]
fn prune_goes_past_a_bad_object_and_deletes_no_data_for_it() {
    with_bindfs(|_| {
        let host = Host::now();
        for (kind, kept) in
            [("ConfigMap", 0), ("Pod", 0), ("PersistentVolumeClaim", 1), ("PersistentVolume", 2)]
        {
            let node = serve(&[]);
            start_app(json!({}));
            let name = match kind {
                "ConfigMap" => "config".into(),
                "Pod" => "app".into(),
                "PersistentVolumeClaim" => "kept".into(),
                _ => field("pvc/kept", ".spec.volumeName"),
            };
            node.stop(Signal::KILL);
            let file = object_file(kind, &name);
            fs::write(&file, "").unwrap();

            let pruned = try_ctl("prune --serve").success().says(".json.unreadable");
            if kind == "PersistentVolumeClaim" {
                pruned.says("its data stays in");
            }
            host.assert_unchanged();
            assert_eq!(find("-path 'root/nodes/*'"), [file.with_added_extension("unreadable")]);
            ctl("prune --serve");
            assert!(!Path::new("root/nodes/serve").exists());
            assert_eq!(
                sh("cat root/claims/*/note 2>/dev/null || true"),
                "precious".repeat(kept),
                "{kind}"
            );
        }
    });
}

#[test]
fn prune_loses_no_last_write_to_the_bad_record_of_a_consumer_or_of_its_mounter_pod() {
    with_bindfs(|_| {
        let host = Host::now();
        let script = "trap 'sleep 0.3; echo last >/data/words; exit' TERM; sleep 9999 & wait";
        for case in ["consumer", "mounter"] {
            let (node, folder) = (serve(&[]), share(case));
            apply(&[mounter("m", write_back()), pod("app", volume("m", case), script)]);
            ready("app");
            let name = match case {
                "consumer" => "pod/app".into(),
                _ => ctl("get pods -n mountlet-system -o name"),
            };
            node.stop(Signal::KILL);
            fs::write(object_file("Pod", name.trim().trim_start_matches("pod/")), "").unwrap();

            try_ctl("prune --serve").success();
            assert_eq!(fs::read_to_string(folder.join("words")).unwrap(), "last\n", "{case}");
            host.assert_unchanged();
        }
    });
}

#[test]
fn a_kind_nodes_pods_do_not_move_to_the_host_when_its_settings_are_lost_in_a_reboot() {
    pods::with_busybox(|sandbox| {
        let kind = json!({"kind": "Cluster", "apiVersion": "kind.x-k8s.io/v1alpha4"});
        let config = sandbox.write("kind.yaml", kind.to_string());
        let idle = [pods::container("c", IDLE, json!({}))];
        sandbox.write("p.yaml", yaml(&[pods::pod("p", &idle, json!({"restartPolicy": "Always"}))]));
        let boot = format!(
            "rm -f up; {MOUNTLET} serve --config {config} >up & until [ -s up ]; do sleep 0.02; done
            {MOUNTLET} apply p.yaml; {MOUNTLET} wait --for=condition=Ready pod/p"
        );
        for _ in 0..2 {
            sh(&format!("unshare --mount --net --pid --fork --mount-proc sh -ec '{boot}'"));
            fs::write("root/nodes/serve/settings.json", "").unwrap();
            for _ in 0..2 {
                try_ctl("serve").exits(1).says("give --config again");
            }
        }
        ctl("prune --serve");
        assert!(!Path::new("root/nodes/serve").exists());
    });
}

#[test]
fn a_volume_is_not_published_on_the_defaults_while_its_drivers_object_is_bad() {
    with_bindfs(|_| {
        let settings =
            object("CSIDriver", "other.example", json!({"spec": {"fsGroupPolicy": "None"}}));
        let settings = merged(settings, json!({"apiVersion": "storage.k8s.io/v1"}));
        let node = serve(&[]);
        apply(&[settings]);
        node.stop(Signal::TERM);
        fs::write(object_file("CSIDriver", "other.example"), "").unwrap();

        let _node = serve(&[]);
        let source = json!({"name": "data", "csi": {"driver": "other.example"}});
        apply(&[pod("app", source, IDLE)]);
        eventually("the pod names the cause", || {
            ctl("describe pod/app").contains("csidriver/other.example is set aside")
        });
    });
}
