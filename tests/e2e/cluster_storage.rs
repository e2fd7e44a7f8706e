//! Mounters as the storage of a cluster with two nodes: installed by Helm, with claims on an S3
//! server. A cluster is slow to start, so one serves all.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use serde_json::{Value, json};

use crate::cluster_fixtures::{Cluster, Helm, SYSTEM, events_of, restarts};
use crate::mounter_fixtures::{IDLE, Process, pod};
use crate::sandbox::{MOUNTLET, eventually, peers, project, rerun_under, sh};
use crate::shipped_mounters::stores::{self, S3_URL, SECRET, in_s3};

const S3_IMAGE: &str = "localhost/mountlet-s3";
/// Where both nodes reach the S3 server.
const PROXY: &str = "10.250.0.1:9000";
/// The folder in which the class makes a folder for each claim.
const STORE: &str = ":s3:example-bucket/docs";
const MIB: usize = 1 << 20;

/// Appends 1, 2, 3 and so on through one descriptor, and `end N` when it is stopped. It exits at the
/// first error. `/tmp/lines` has what it was to write.
const APPENDER: &str = r#"trap 'touch /tmp/stop' TERM
    count() {
      n=0; until [ -e /tmp/stop ]; do n=$((n + 1)); echo $n; sleep 0.05; done; echo "end $n"
    }
    count | tee /tmp/lines | cat >>/data/log &
    wait $! || wait $!"#;

/// The bytes that the S3 server has sent through the proxy.
static SENT: AtomicUsize = AtomicUsize::new(0);

#[test]
fn claims_work_on_two_nodes() {
    let with_cluster = project("tests/reference/with-cluster");
    rerun_under(&[with_cluster.to_str().unwrap(), "--nodes", "2"], |sandbox| {
        let cluster = Cluster(sandbox);
        cluster.install_by_helm();
        cluster.a_stateful_set_gets_a_folder_for_each_replica();
        cluster.a_claim_is_written_on_one_node_and_read_on_the_other();
        cluster.ten_replicas_share_a_utility_and_a_download();
        cluster.a_drain_moves_a_writer();
        cluster.the_key_and_the_mounter_change_under_the_writer();
        cluster.deleted_claims_take_their_folders_along();
        cluster.an_uninstallation_keeps_what_users_made();
    });
}

impl Cluster<'_> {
    fn install_by_helm(&self) {
        thread::scope(|scope| {
            scope.spawn(stores::start_s3);
            scope.spawn(|| self.import_archive(&format!("{}/recipes/s3.tar", peers())));
            self.import("localhost/mountlet:test", MOUNTLET);
        });
        stores::add_s3_login("OLD-KEY");
        start_proxy();

        let values = json!({
            "image": {"tag": "test"},
            "mounters": {"s3": {"enabled": true, "updateStrategy": "RollingUpdate"}},
        });
        let values = self.0.write("values.yaml", values.to_string());
        Helm::NEW.on_chart(&format!("install mountlet --create-namespace -f {values}")).success();
        assert!(sh("kubectl get namespace/mountlet-system --show-labels").contains("=privileged"));
        sh(&format!(
            "{SYSTEM} create configmap s3 --from-literal=url=http://{PROXY} \
            --from-literal=region=us-east-1"
        ));
        let class = json!({
            "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "s3"},
            "provisioner": "csi.mountlet.dev",
            "parameters": {
                "mounter": "s3", "bucket": "example-bucket", "path": "docs", "cache": "reads",
                "mountlet.dev/subDir": "${pvc.namespace}/${pvc.name}",
                "csi.storage.k8s.io/node-publish-secret-name": "s3-login",
                "csi.storage.k8s.io/node-publish-secret-namespace": "${pvc.namespace}",
            },
        });
        self.apply(&[class, login("OLD-KEY")]);
        self.await_driver();
        sh(&format!("{SYSTEM} rollout status deployment/mountlet-controller --timeout=90s"));
    }

    fn a_stateful_set_gets_a_folder_for_each_replica(&self) {
        let script = format!("hostname >/data/$(hostname); {IDLE}");
        let mut set = stateful_set("set", 2, &script);
        set["spec"]["template"]["spec"]["volumes"] = json!([]);
        set["spec"]["volumeClaimTemplates"] = json!([claim("data", "ReadWriteOnce")]);
        self.apply(&[set]);
        await_replicas("set");
        for name in ["set-0", "set-1"] {
            let file = format!("default/data-{name}/{name}");
            eventually(&file, || stored(&file) == format!("{name}\n"));
            assert_eq!(sh(&format!("kubectl exec {name} -- ls -A /data")), format!("{name}\n"));
        }
        self.delete("statefulset/set --cascade=foreground");
    }

    fn a_claim_is_written_on_one_node_and_read_on_the_other(&self) {
        let on = |node: &str| {
            let mut pod = pod(&format!("on-{node}"), shared_volume(), IDLE);
            pod["spec"]["nodeName"] = node.into();
            pod
        };
        self.apply(&[claim("shared", "ReadWriteMany")]);
        // These pods bypass the scheduler, which would wait for that.
        sh("kubectl wait pvc/shared --for=jsonpath={.status.phase}=Bound --timeout=90s");
        self.apply(&[on("node"), on("node2")]);
        sh("kubectl wait pod --all --for=condition=Ready --timeout=90s");
        for (writer, reader) in [("on-node", "on-node2"), ("on-node2", "on-node")] {
            sh(&format!("kubectl exec {writer} -- sh -c 'echo hello >/data/{writer}'"));
            let read = format!("kubectl exec {reader} -- cat /data/{writer} || true");
            eventually("the other node sees the file", || sh(&read) == "hello\n");
        }
        assert_eq!(mounter_pods(".spec.nodeName"), ["node", "node2"]);
        self.delete("pod/on-node pod/on-node2");
    }

    fn ten_replicas_share_a_utility_and_a_download(&self) {
        let sum = sh("head -c 64M /dev/urandom | tee model | md5sum");
        let target = format!("{STORE}/default/shared/model");
        eventually("the store has the file", || in_s3(&["copyto", "model", &target]).code == 0);

        // A machine may reclaim the kernel's cache at any time. s3fs keeps a copy of an open file.
        let script = format!("exec 3</data/model; md5sum <&3; {IDLE}");
        let mut set = stateful_set("reader", 10, &script);
        set["spec"]["template"]["spec"]["nodeName"] = "node".into();
        let before = SENT.load(Ordering::SeqCst);
        self.apply(&[set]);
        await_replicas("reader");
        eventually("all have read it", || {
            sh("kubectl logs --selector app=reader") == sum.repeat(10)
        });
        assert_eq!(mounter_pods(".spec.nodeName"), ["node"]);
        assert_eq!(sh("kubectl exec reader-0 -- sh -c 'md5sum </data/model'"), sum);
        let sent = SENT.load(Ordering::SeqCst) - before;
        assert!((64 * MIB..80 * MIB).contains(&sent), "the store has sent {sent} bytes");
        self.delete("statefulset/reader --cascade=foreground");
    }

    fn a_drain_moves_a_writer(&self) {
        sh("kubectl cordon node");
        self.apply(&[stateful_set("writer", 1, APPENDER)]);
        await_replicas("writer");
        sh("kubectl uncordon node");
        await_more_lines();

        sh("kubectl drain node2 --ignore-daemonsets --delete-emptydir-data --timeout=90s");
        assert!(stored("default/shared/log").contains("\nend "));
        await_replicas("writer");
        assert_eq!(sh("kubectl get pod/writer-0 -o jsonpath={.spec.nodeName}"), "node");
        assert_eq!(mounter_pods(".spec.nodeName"), ["node"]);
        await_more_lines();
    }

    fn the_key_and_the_mounter_change_under_the_writer(&self) {
        stores::add_s3_login("NEW-KEY");
        self.apply(&[login("NEW-KEY")]);
        // The kubelet hands the Secret over when it next syncs the pod, which a change brings on.
        sh("kubectl annotate pod/writer-0 key=new");
        await_updates(1);
        stores::revoke_s3_login("OLD-KEY");
        await_more_lines();

        sh(&format!("on-node all ctr --namespace k8s.io images tag {S3_IMAGE}:1 {S3_IMAGE}:2"));
        let upgrade =
            format!("upgrade mountlet --reuse-values --set mounters.s3.image={S3_IMAGE}:2");
        Helm::NEW.on_chart(&upgrade).success();
        await_updates(2);
        eventually("the new image serves", || {
            mounter_pods(".spec.containers[0].image") == [format!("{S3_IMAGE}:2")]
        });
        await_more_lines();

        let script = sh("kubectl get mounter/s3 -o jsonpath={.spec.command[2]}");
        let script = script.replace("umask=0000", "umask=0000,retries=7");
        let patch = json!([{"op": "replace", "path": "/spec/command/2", "value": script}]);
        let patch = self.0.write("patch.json", patch.to_string());
        sh(&format!("kubectl patch mounter/s3 --type json --patch-file {patch}"));
        await_updates(3);
        Process::wait_for("s3fs with the new flag", |words| {
            words.first() == Some(&"s3fs") && words.iter().any(|word| word.ends_with("retries=7"))
        });
        await_more_lines();

        assert_eq!(restarts("writer-0"), "0");
        self.delete("statefulset/writer --cascade=foreground");
        assert_eq!(whole_runs(&stored("default/shared/log")), 2);
        let events = events_of("writer-0");
        for reason in ["FileLost", "FlushCutShort", "HealingFailed", "UpdateRolledBack"] {
            assert!(!events.contains(reason), "{events}");
        }
    }

    fn deleted_claims_take_their_folders_along(&self) {
        sh("kubectl delete persistentvolumeclaims --all --timeout=90s");
        eventually("the volumes are deleted", || sh("kubectl get pv -o name").is_empty());
        let left = in_s3(&["lsf", "--recursive", STORE]).success().stdout;
        assert!(!left.lines().any(|it| it.starts_with("default/") && it != "default/"), "{left}");
        assert_eq!(stored("greeting"), "hello\n");
        self.assert_clean();
    }

    fn an_uninstallation_keeps_what_users_made(&self) {
        Helm::NEW.run("uninstall mountlet").success();
        let deletions = "-o jsonpath={.items[*].metadata.deletionTimestamp}";
        let kept = "crd/mounters.mountlet.dev namespace/mountlet-system configmap/s3";
        assert_eq!(sh(&format!("{SYSTEM} get {kept} {deletions}")), "");
    }
}

fn login(key: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3-login"},
        "stringData": {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": SECRET},
    })
}

fn claim(name: &str, mode: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": {
        "storageClassName": "s3", "accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}},
    }})
}

fn shared_volume() -> Value {
    json!({"name": "data", "persistentVolumeClaim": {"claimName": "shared"}})
}

/// Returns a StatefulSet whose pods run `script` with the claim `shared` at `/data`.
fn stateful_set(name: &str, replicas: u32, script: &str) -> Value {
    let labels = json!({"app": name});
    let mut spec = pod(name, shared_volume(), script)["spec"].take();
    spec["terminationGracePeriodSeconds"] = 60.into();
    json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name}, "spec": {
        "replicas": replicas,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": spec},
    }})
}

fn await_replicas(name: &str) {
    sh(&format!("kubectl rollout status statefulset/{name} --timeout=90s"));
}

/// Returns a field of each mounter pod, sorted.
fn mounter_pods(field: &str) -> Vec<String> {
    let get =
        format!("{SYSTEM} get pods -l mountlet.dev/volume -o 'jsonpath={{.items[*]{field}}}'");
    let mut values: Vec<String> = sh(&get).split_whitespace().map(String::from).collect();
    values.sort();
    values
}

/// Reads a file past any mount. One that is missing is empty.
fn stored(path: &str) -> String {
    in_s3(&["cat", &format!("{STORE}/{path}")]).stdout
}

fn await_more_lines() {
    let count = || sh("kubectl exec writer-0 -- cat /tmp/lines || true").lines().count();
    let before = count();
    eventually("the writer goes on", || count() > before + 10);
}

/// Waits until the writer's volume has been updated this often.
fn await_updates(count: u64) {
    let get = "kubectl get events -o json \
        --field-selector involvedObject.name=writer-0,reason=VolumeUpdated";
    eventually(&format!("update {count} is done"), || {
        let events: Value = serde_json::from_str(&sh(get)).unwrap();
        let repeats = |event: &Value| event["series"]["count"].as_u64().unwrap_or(1);
        events["items"].as_array().unwrap().iter().map(repeats).sum::<u64>() >= count
    });
}

/// Checks that a log has whole runs of [`APPENDER`] and nothing else, and returns their number.
#[track_caller]
fn whole_runs(log: &str) -> usize {
    let ends: Vec<usize> =
        log.lines().filter_map(|line| line.strip_prefix("end ")?.parse().ok()).collect();
    let run = |&end: &usize| (1..=end).map(|it| it.to_string()).chain([format!("end {end}")]);
    assert_eq!(Vec::from_iter(log.lines()), Vec::from_iter(ends.iter().flat_map(run)));
    ends.len()
}

/// Leads from [`PROXY`] to the S3 server, and counts into [`SENT`].
fn start_proxy() {
    let listener = TcpListener::bind(PROXY).unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(S3_URL.trim_start_matches("http://")).unwrap();
            let copies = (client.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || forward(copies.0, copies.1, &AtomicUsize::new(0)));
            thread::spawn(move || forward(server, client, &SENT));
        }
    });
}

fn forward(mut from: TcpStream, mut to: TcpStream, count: &AtomicUsize) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    to.set_nodelay(true)?;
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        count.fetch_add(length, Ordering::SeqCst);
        to.write_all(&buffer[..length])?;
    }
    to.shutdown(Shutdown::Write)
}
