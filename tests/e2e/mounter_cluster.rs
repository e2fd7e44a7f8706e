//! The driver as a DaemonSet on a real Kubernetes. A cluster is slow to start, so one serves all.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster_fixtures::{Cluster, SYSTEM, condition_of, events_of, restarts};
use crate::loads::{self, APP_IMAGE, app_pod};
use crate::mounter_fixtures::*;
use crate::mounter_hooks::{cached, hook};
use crate::sandbox::{MOUNTLET, Output, eventually, mountlet, project, rerun_under, sh};

const IMAGE: &str = "localhost/mountlet:test";

#[test]
fn the_kustomize_base_is_what_the_command_prints() {
    let printed = mountlet(&["driver", "manifests", "--image", "mountlet"]).success().stdout;
    assert!(
        fs::read_to_string(project("deploy/driver.yaml")).unwrap() == printed,
        "run scripts/update-deploy"
    );
}

#[test]
fn bad_options_are_refused() {
    let manifests = |more: &[&str]| mountlet(&[&["driver", "manifests"], more].concat());
    manifests(&["--image", "a b"]).exits(1).says("not an image's name");
    manifests(&["--image", "a", "--kubelet-dir", "kubelet"]).exits(1).says("absolute path");
    let moved = manifests(&["--image", "a", "--kubelet-dir", "/var/lib/k0s/kubelet/"]).success();
    assert!(
        moved.stdout.contains("\"/var/lib/k0s/kubelet\"")
            && !moved.stdout.contains("/var/lib/kubelet")
    );
    mountlet(&["driver"]).exits(1).says("--node-name");
}

#[test]
fn mounters_work_on_kubernetes() {
    rerun_under(&[project("tests/reference/with-cluster").to_str().unwrap()], |sandbox| {
        let cluster = Cluster(sandbox);
        cluster.a_wrong_kubelet_folder_is_named();
        cluster.install();
        cluster.the_schema_refuses_bad_mounters();
        cluster.the_conformance_case_passes();
        cluster.replicas_get_their_own_volumes();
        cluster.failures_are_named_in_events();
        cluster.a_driver_is_confined_to_its_node();
        cluster.open_files_outlive_the_driver_and_the_kubelet();
        cluster.volumes_heal();
        cluster.open_files_outlive_the_utility_and_its_pod();
        cluster.a_utility_sees_its_mount_and_is_probed_and_drained();
        cluster.a_utility_has_a_valid_token_of_its_pods();
        cluster.a_crash_loop_shows_on_the_mounter_pod();
        cluster.a_hung_server_is_reported_and_its_pods_can_be_deleted();
        cluster.healing_before_linux_6_5_does_not_trip_the_kubelet();
        cluster.a_pod_deleted_while_the_driver_is_down_leaves_nothing();
        cluster.a_bad_record_harms_only_its_own_volume();
        cluster.a_drain_finishes_with_the_last_writes_stored();
    });
}

impl Cluster<'_> {
    fn a_wrong_kubelet_folder_is_named(&self) {
        self.import(IMAGE, MOUNTLET);
        self.import(BINDFS, "bindfs");
        sh(&format!(
            "{MOUNTLET} driver manifests --image {IMAGE} --kubelet-dir /var/log | kubectl apply -f -"
        ));
        eventually("the driver names the cure", || {
            sh(&format!("{SYSTEM} get pods -o yaml")).contains("--kubelet-dir")
        });
    }

    fn install(&self) {
        let base = project("deploy");
        sh(&format!("kubectl kustomize {} >base.yaml", base.display()));
        sh(&format!("{MOUNTLET} driver manifests --image {IMAGE} | kubectl apply -f -"));
        sh("kubectl apply --dry-run=server -f base.yaml");
        self.await_driver();
        sh("kubectl label namespace default pod-security.kubernetes.io/enforce=privileged");
        sh("kubectl create namespace strict");
        sh("kubectl label namespace strict pod-security.kubernetes.io/enforce=restricted");
        share("docs");
        self.apply(&[mounter("plain", json!({}))]);
        assert!(sh("kubectl get mounters").contains(&format!("FUSE   {BINDFS}")));
    }

    fn the_schema_refuses_bad_mounters(&self) {
        for (changes, words) in [
            (json!({"mode": "fuse"}), "spec.mode"),
            (json!({"namespaces": null}), "spec.namespaces"),
            (json!({"runAsUser": 0}), "must not be 0"),
            (json!({"mode": "Privileged", "healing": "Transparent"}), "cannot have a relay"),
            (json!({"writesStoredBy": "Fsync"}), "set healing: Transparent"),
            (json!({"parameters": [{"name": "a"}]}), "pattern"),
            (json!({"parameters": [{"name": "mounter", "pattern": "a"}]}), "parameters[0].name"),
            (json!({"volumes": [{"name": "a", "hostpath": {}}]}), "hostpath"),
        ] {
            let file = self.0.write("bad.yaml", manifest(&[mounter("bad", changes)]));
            Output::of(Command::new("kubectl").args(["apply", "-f", &file])).exits(1).says(words);
        }
    }

    fn the_conformance_case_passes(&self) {
        let case = project("tests/conformance/mounter/bindfs.yaml");
        sh(&format!("kubectl apply -f {}", case.display()));
        sh("kubectl wait pod/test --for=jsonpath={.status.phase}=Succeeded --timeout=90s");
        assert_eq!(
            sh("kubectl logs test"),
            fs::read_to_string(case.with_extension("expected")).unwrap()
        );
        self.delete("pod/test");
    }

    fn replicas_get_their_own_volumes(&self) {
        let spec = &pod("replica", volume("plain", "docs"), IDLE)["spec"];
        let labels = json!({"app": "replica"});
        self.apply(&[json!({
            "apiVersion": "apps/v1", "kind": "Deployment",
            "metadata": {"name": "replica", "namespace": "strict"},
            "spec": {"replicas": 2, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
        })]);
        sh("kubectl --namespace strict rollout status deployment/replica --timeout=90s");
        let mut replicas = Vec::new();
        eventually("both replicas run", || {
            replicas = Process::all(|words| words.last() == Some(&"app-replica"));
            replicas.len() == 2
        });
        let device = |app: &Process| rustix::fs::stat(app.path("/data/greeting")).unwrap().st_dev;
        assert_ne!(device(&replicas[0]), device(&replicas[1]));
        let status = Process::bindfs("docs").proc("status");
        assert!(
            status.contains("Uid:\t65534\t") && status.contains("CapBnd:\t0000000000000000"),
            "{status}"
        );
        self.delete("--namespace strict deployment/replica");
    }

    fn failures_are_named_in_events(&self) {
        let cases = [
            ("big", json!({"resources": {"requests": {"cpu": 4000}}}), "does not fit on the node"),
            ("absent", json!({"image": "localhost/absent:test"}), "cannot pull its image"),
            ("closed", json!({"namespaces": ["strict"]}), "closed to namespace default"),
            (
                "failing",
                scripted("echo no login with $(cat $SECRETS_DIR/key); exit 3"),
                "no login with ***",
            ),
        ];
        sh("kubectl create secret generic login --from-literal=key=hunter2");
        for (name, changes, _) in &cases {
            let mut volume = volume(name, "docs");
            volume["csi"]["nodePublishSecretRef"] = json!({"name": "login"});
            self.apply(&[mounter(name, changes.clone()), pod(name, volume, IDLE)]);
        }
        for (name, _, words) in &cases {
            eventually(words, || events_of(name).contains(words));
        }
        let said = sh(&format!("{SYSTEM} logs daemonset/mountlet-driver"));
        assert!(said.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{said}");
        assert!(
            !(said + &sh("kubectl get pods,events --all-namespaces -o yaml")).contains("hunter2")
        );
        self.delete("pods big absent closed failing");
    }

    fn a_driver_is_confined_to_its_node(&self) {
        let driver = sh(&format!(
            "{SYSTEM} get pods --selector app.kubernetes.io/name=mountlet -o jsonpath={{.items[0].metadata.name}}"
        ));
        let token = sh(&format!(
            "{SYSTEM} create token mountlet-driver --bound-object-kind Pod --bound-object-name {driver}"
        ));
        let as_driver = |arguments: &str| {
            let mut kubectl = Command::new("kubectl");
            Output::of(
                kubectl
                    .args(["--token", token.trim(), "-n", "mountlet-system"])
                    .args(arguments.split(' ')),
            )
        };
        let create_on = |node: &str| {
            let mut pod = pod("probe", json!({"name": "data", "emptyDir": {}}), IDLE);
            pod["metadata"]["labels"] = json!({"mountlet.dev/volume": "0"});
            pod["spec"]["nodeName"] = node.into();
            as_driver(&format!(
                "create --dry-run=server -f {}",
                self.0.write("probe.yaml", pod.to_string())
            ))
        };
        create_on("node").success();
        create_on("other").exits(1).says("only on its own node");
        create_on("").exits(1).says("only on its own node");
        as_driver(&format!("delete --dry-run=server pod {driver}"))
            .exits(1)
            .says("only mounter pods");
        let status = format!("/api/v1/namespaces/mountlet-system/pods/{driver}/status?dryRun=All");
        let patch = format!(
            "curl -sk -X PATCH -d '{{}}' -H 'Content-Type: application/merge-patch+json' \
            -H 'Authorization: Bearer {}' \"$(kubectl config view -o jsonpath={{..server}}){status}\"",
            token.trim()
        );
        assert!(sh(&patch).contains("only mounter pods"), "{}", sh(&patch));
        as_driver("get secrets").exits(1).says("forbidden");
        as_driver("get pods --all-namespaces").exits(1).says("forbidden");
    }

    fn open_files_outlive_the_driver_and_the_kubelet(&self) {
        let folder = share("open");
        self.apply(&[pod("writer", volume("plain", "open"), WRITER)]);
        assert_grows(&folder);
        let (app, utility) = (Process::app("writer"), Process::bindfs("open"));

        sh(&format!("{SYSTEM} delete pod --selector app.kubernetes.io/name=mountlet"));
        self.await_driver();
        assert_grows(&folder);
        sh(&format!("ctr --namespace k8s.io images tag {IMAGE} {IMAGE}-next"));
        sh(&format!("{SYSTEM} set image daemonset/mountlet-driver driver={IMAGE}-next"));
        self.await_driver();
        assert_grows(&folder);
        self.restart_kubelet();
        assert_grows(&folder);

        assert!(app.is_running() && utility.is_running());
        assert_eq!(restarts("writer"), "0");
        self.delete("pod/writer");
    }

    fn volumes_heal(&self) {
        share("heal");
        self.apply(&[demanding_pod("heal", volume("plain", "heal"))]);
        let pod = Demanding::find("heal");
        let (layout, count) = (pod.layout(), own_mounts().len());
        let assert_healed = || {
            pod.assert_whole();
            assert_eq!(pod.layout(), layout);
            eventually("no mount is left over", || own_mounts().len() == count);
        };
        Process::bindfs("heal").kill();
        assert_healed();

        let utility = Process::bindfs("heal");
        sh(&format!("{SYSTEM} delete pods --selector mountlet.dev/volume --wait=false"));
        utility.wait_for_end();
        assert_healed();
        let metrics = "wget -qO- http://127.0.0.1:9808/metrics";
        let metrics = sh(&format!("{SYSTEM} exec daemonset/mountlet-driver -- {metrics}"));
        for line in [
            r#"mountlet_healings_total{mounter="plain"} 2"#,
            r#"mountlet_healing_duration_seconds_count{mounter="plain"} 2"#,
            r#"mountlet_failures_total{mounter="plain",reason="VolumeInterrupted"} 2"#,
            r#"mountlet_volumes{mounter="plain",served="true"} 1"#,
        ] {
            assert!(metrics.contains(line), "{metrics}");
        }

        self.stop_driver();
        Process::bindfs("heal").kill();
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| fs::read_dir(pod.app.path("/data")).map(Iterator::count));
            self.start_driver();
            assert!(waiting.join().unwrap().unwrap() >= 2);
        });
        assert_healed();
        assert_eq!(restarts("heal"), "0 0");
        let events = events_of("heal");
        assert!(
            events.contains("VolumeInterrupted") && events.contains("VolumeHealed"),
            "{events}"
        );
        self.delete("pod/heal");
    }

    fn open_files_outlive_the_utility_and_its_pod(&self) {
        self.import(APP_IMAGE, "sqlite3");
        let folder = share("relayed");
        loads::prepare(&folder);
        let relayed = mounter("relayed", transparent("Write", json!({})));
        self.apply(&[relayed, app_pod(volume("relayed", "relayed"))]);
        let (app, relay) = (Process::app("app"), Process::relay());
        let mounts = app.proc("mountinfo");
        let delete = |selector| sh(&format!("{SYSTEM} delete pods --selector {selector}"));
        let done = loads::run(app, &loads::ALL, 5, |round| {
            let utility = Process::bindfs("relayed");
            match round {
                1 => drop(delete("mountlet.dev/volume")),
                2 => {
                    delete("app.kubernetes.io/name=mountlet");
                    return self.await_driver();
                }
                3 => {
                    self.stop_driver();
                    utility.kill();
                    self.start_driver();
                }
                _ => utility.kill(),
            }
            utility.wait_for_end();
        });
        assert!(relay.is_running());
        assert_eq!((app.proc("mountinfo"), restarts("app")), (mounts, "0".into()));
        let events = events_of("app");
        assert!(events.contains("open files go on") && !events.contains("FileLost"), "{events}");
        self.delete("pod/app");
        relay.wait_for_end();
        done.assert_stored_in(&folder);
    }

    fn a_utility_sees_its_mount_and_is_probed_and_drained(&self) {
        for healing in each_healing() {
            let folder = share("hooks");
            let mut changes = merged(cached("cp /tmp/c/* $1", json!({})), healing);
            changes["readinessProbe"] = hook("echo $FS_GROUP >$MOUNT_POINT/group", json!({}));
            let mut app = pod("hooks", volume("hooks", "hooks"), IDLE);
            app["spec"]["securityContext"]["fsGroup"] = 2000.into();
            self.apply(&[mounter("hooks", changes), app]);
            let app = Process::app("hooks");
            assert_eq!(app.read("/data/group"), "2000\n");
            fs::write(app.path("/data/first"), "first").unwrap();
            sh(&format!("{SYSTEM} delete pods --selector mountlet.dev/volume"));
            fs::copy(app.path("/data/first"), app.path("/data/last")).unwrap();
            self.delete("pod/hooks");
            assert_eq!(sh(&format!("cd {}; cat last; rm first last", folder.display())), "first");
            assert!(!events_of("hooks").contains("FlushCutShort"), "{}", events_of("hooks"));
        }
    }

    fn a_crash_loop_shows_on_the_mounter_pod(&self) {
        let folder = share("loop");
        let script =
            "bindfs $1 $MOUNT_POINT; until test -e $1/fail; do sleep 0.2; done; sleep 1; exit 1";
        self.apply(&[mounter("loop", scripted(script)), pod("loop", volume("loop", "loop"), IDLE)]);
        Process::app("loop");
        let await_readiness = |value| {
            let wait = format!("--for=condition=Ready={value} --timeout=90s");
            sh(&format!("{SYSTEM} wait pod --selector mountlet.dev/volume {wait}"))
        };
        await_readiness(true);
        fs::write(folder.join("fail"), "").unwrap();
        await_readiness(false);
        eventually("the loop is named", || events_of("loop").contains("MounterCrashLoop"));
        assert!(condition_of("loop").abnormal);
        fs::remove_file(folder.join("fail")).unwrap();
        await_readiness(true);
        self.delete("pod/loop");
    }

    fn a_hung_server_is_reported_and_its_pods_can_be_deleted(&self) {
        sh(&format!("{SYSTEM} set env daemonset/mountlet-driver MOUNTLET_FLUSH_WAIT=3s"));
        self.await_driver();
        let server = Server::start("far");
        let pods = [("hung", "plain"), ("forced", "plain"), ("hung-relayed", "relayed")];
        self.apply(&pods.map(|(name, mounter)| pod(name, volume(mounter, "far"), READER)));
        sh("kubectl wait pod --all --for=condition=Ready --timeout=90s");
        assert!(!condition_of("hung").abnormal);
        server.process.signal(Signal::STOP);
        start_readers(pods.len());
        for (name, _) in pods {
            eventually(name, || events_of(name).contains("VolumeUnresponsive"));
            eventually(name, || condition_of(name).abnormal);
        }
        let metrics = "wget -qO- http://127.0.0.1:9808/metrics";
        let metrics = sh(&format!("{SYSTEM} exec daemonset/mountlet-driver -- {metrics}"));
        for line in [
            r#"mountlet_failures_total{mounter="plain",reason="VolumeUnresponsive"} 2"#,
            r#"mountlet_volumes{mounter="relayed",served="false"} 1"#,
        ] {
            assert!(metrics.contains(line), "{metrics}");
        }
        // The driver's own calls are stuck too.
        sh(&format!(
            "{SYSTEM} delete pod --selector app.kubernetes.io/name=mountlet --timeout=90s"
        ));
        self.await_driver();
        sh("kubectl delete pod/forced --force");
        self.delete("pod/hung pod/hung-relayed");
        for (name, _) in pods {
            eventually(name, || events_of(name).contains("FlushCutShort"));
        }
        server.stop();
    }

    fn healing_before_linux_6_5_does_not_trip_the_kubelet(&self) {
        sh(&format!("{SYSTEM} set env daemonset/mountlet-driver MOUNTLET_ASSUME_KERNEL=6.1"));
        self.await_driver();
        self.apply(&[demanding_pod("old", volume("plain", "heal"))]);
        let (pod, count) = (Demanding::find("old"), own_mounts().len());
        for _ in 0..3 {
            Process::bindfs("heal").kill();
            pod.assert_whole();
            eventually("nothing piles up on the node", || own_mounts().len() == count);
        }
        pod.app.kill();
        Demanding::find("old").assert_whole();
        self.delete("pod/old");
    }

    fn a_pod_deleted_while_the_driver_is_down_leaves_nothing(&self) {
        self.apply(&[pod("orphan", volume("plain", "docs"), IDLE)]);
        let app = Process::app("orphan");
        self.stop_driver();
        sh("kubectl delete pod/orphan --wait=false");
        app.wait_for_end();
        assert!(!own_mounts().is_empty());
        self.start_driver();
        self.assert_clean();
    }

    fn a_bad_record_harms_only_its_own_volume(&self) {
        let folder = share("bad");
        self.apply(&[
            mounter("cached", cached("cp /tmp/c/words $1", json!({}))),
            pod("bad", volume("cached", "bad"), IDLE),
        ]);
        let bad = Process::app("bad");
        let record = sh("ls /var/lib/kubelet/plugins/csi.mountlet.dev/volumes/*/volume.json");
        self.apply(&[pod("good", volume("plain", "docs"), IDLE)]);
        let good = Process::app("good");
        self.stop_driver();
        fs::write(record.trim(), "").unwrap();
        self.start_driver();

        eventually("the cure is named", || events_of("bad").contains("delete the pod that uses"));
        Process::bindfs("docs").kill();
        assert_eq!(good.read("/data/greeting"), "hello\n");
        fs::write(bad.path("/data/words"), "last").unwrap();
        self.delete("pod/bad pod/good");
        assert_eq!(fs::read_to_string(folder.join("words")).unwrap(), "last");
    }

    fn a_drain_finishes_with_the_last_writes_stored(&self) {
        let folder = share("drain");
        let script = "trap 'sleep 2; echo last >/data/words; exit' TERM; sleep 9999 & wait";
        self.apply(&[
            mounter("lazy", write_back()),
            pod("leaver", volume("lazy", "drain"), script),
        ]);
        sh("kubectl wait pod/leaver --for=condition=Ready --timeout=90s");
        // Without --force, a drain refuses any pod that has no controller.
        let owner = json!([{"apiVersion": "v1", "kind": "Node", "name": "node", "controller": true,
            "uid": sh("kubectl get node/node -o jsonpath={.metadata.uid}")}]);
        sh(&format!(
            "kubectl patch pod/leaver -p '{}'",
            json!({"metadata": {"ownerReferences": owner}})
        ));
        let drain = "drain node --ignore-daemonsets --delete-emptydir-data --timeout=90s";
        Output::of(Command::new("kubectl").args(drain.split(' ')))
            .success()
            .says("disruption budget");
        assert_eq!(fs::read_to_string(folder.join("words")).unwrap(), "last\n");
        self.assert_clean();
    }
}
