//! The lasting node, and the commands that talk to it.

mod skipped;

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::pods::{
    Host, Running, claim, container, host_path, object, of_claim, pod, pod_with, with_busybox,
    workload, yaml,
};
use crate::sandbox::{
    BUSYBOX, MOUNTLET, Output, eventually, mountlet, mountlet_with_input, sandbox, sh,
};

pub const FOREVER: &str = "trap 'exit 0' TERM; while :; do sleep 600 & wait; done";

pub fn serve(options: &[&str]) -> Running {
    let network: &[&str] =
        if options.contains(&"--network") { &[] } else { &["--network", "none"] };
    let mut serve = Running::start(&[&["serve"], network, options].concat());
    assert_eq!(serve.line(), "ready");
    serve
}

#[track_caller]
pub fn apply(objects: &[Value]) -> Output {
    mountlet_with_input(&["apply", "-f", "-"], &yaml(objects)).success()
}

/// Runs a command whose words have no spaces, and returns its stdout.
#[track_caller]
pub fn ctl(command: &str) -> String {
    try_ctl(command).success().stdout
}

pub fn try_ctl(command: &str) -> Output {
    mountlet(&command.split(' ').collect::<Vec<_>>())
}

#[track_caller]
pub fn ready(pod: &str) {
    ctl(&format!("wait --for=condition=Ready pod/{pod} --timeout=90s"));
}

#[track_caller]
pub fn exec(pod: &str, script: &str) -> String {
    mountlet(&["exec", pod, "--", "sh", "-c", script]).success().stdout
}

#[track_caller]
pub fn field(object: &str, path: &str) -> String {
    ctl(&format!("get {object} -o jsonpath={{{path}}}"))
}

fn idle(name: &str) -> Value {
    pod(name, &[container("c", FOREVER, json!({}))], json!({}))
}

#[test]
fn the_commands_feel_like_kubectls() {
    with_busybox(|_| {
        try_ctl("get pods").exits(1).says("mountlet serve");
        let (host, node) = (Host::now(), serve(&[]));
        try_ctl("serve").exits(1).says("another serve");
        let mut watcher = Running::start(&["get", "pods", "-w", "-o", "name"]);
        let settings = json!([{"name": "v", "configMap": {"name": "late"}}]);
        let mut web = pod_with(
            &format!("echo one; echo two >&2; {FOREVER}"),
            settings,
            json!({"mountPropagation": "HostToContainer"}),
        );
        web["metadata"]["labels"] = json!({"app": "web"});
        mountlet_with_input(&["apply", "--dry-run=client", "-"], &web.to_string())
            .prints("pod/test created (dry run)\n");
        apply(std::slice::from_ref(&web)).prints("pod/test created\n");
        assert_eq!(watcher.line(), "pod/test");

        eventually("it says what it waits for", || {
            ctl("get pods").contains("ConfigMap \"late\" not found")
        });
        try_ctl("logs test").exits(1).says("late");
        assert_eq!(
            ctl("-n default get pods -o name") + &ctl("-n other get pods -o name"),
            "pod/test\n"
        );
        try_ctl("wait --for=condition=Ready pod/test --timeout=0.1")
            .exits(1)
            .says("timed out")
            .says("late");
        assert!(ctl("describe pod test").contains("FailedMount"));
        let warnings = r#".items[?(@.reason=="FailedMount")].involvedObject.name"#;
        assert_eq!(field("events", warnings), "test");
        assert!(ctl("get events").contains("pod/test") && ctl("get ev -n other").is_empty());
        apply(&[object("ConfigMap", "late", json!({})), web.clone()])
            .prints("configmap/late created\npod/test unchanged\n");
        ready("test");

        let table = ctl("get po -l app=web -o wide");
        let words: Vec<Vec<&str>> =
            table.lines().map(|line| line.split_whitespace().collect()).collect();
        assert_eq!(words[0], ["NAME", "READY", "STATUS", "RESTARTS", "AGE", "IP", "NODE"]);
        assert_eq!(words[1][..4], ["test", "1/1", "Running", "0"]);
        assert_eq!(
            ctl("get pods -o json").parse::<Value>().unwrap()["items"][0]["status"]["phase"],
            "Running"
        );
        mountlet_with_input(&["check", "-"], &ctl("get pod,cm -o yaml")).success();
        assert!(ctl("get pods --show-labels").ends_with("app=web\n"));
        let described = ctl("describe pod/test");
        assert!(
            ["configMap", "name=late", "ready at", "HostToContainer at test:/v"]
                .iter()
                .all(|text| described.contains(text)),
            "{described}"
        );
        try_ctl("get pod absent").exits(1).says("not found");

        eventually("both lines are logged", || ctl("logs test").lines().count() == 2);
        assert_eq!(ctl("logs test --tail=1").lines().count(), 1);
        mountlet_with_input(&["exec", "-i", "test", "--", "sh", "-c", "cat; exit 4"], "piped")
            .exits(4)
            .prints("piped");
        assert!(
            sh(&format!("script -qec '{MOUNTLET} exec -it test -- tty' /dev/null"))
                .contains("/dev/pts/")
        );
        web["spec"]["containers"][0]["workingDir"] = "/v".into();
        mountlet_with_input(&["apply", "-"], &web.to_string()).exits(1).says("workingDir");

        let follower = Running::start(&["logs", "-f", "test"]);
        eventually("the follower has connected", || {
            sh(&format!("ls -l /proc/{}/fd", follower.pid())).contains("0.log")
        });
        assert_eq!(ctl("delete pod test"), "pod \"test\" deleted\n");
        assert_eq!(follower.finish().success().stdout.lines().count(), 2);
        try_ctl("delete pod test").exits(1).says("not found");
        node.stop(Signal::TERM).success();
        watcher.finish().exits(1);
        host.assert_unchanged();
    });
}

#[test]
fn logs_of_several_containers_come_together() {
    with_busybox(|_| {
        let _node = serve(&[]);
        let labelled = |name: &str, containers: &[Value]| {
            let mut pod = pod(name, containers, json!({}));
            pod["metadata"]["labels"] = json!({"app": "web"});
            pod
        };
        let absent = json!({"image": "absent", "imagePullPolicy": "Never"});
        apply(&[
            labelled("a", &[container("c", "seq 12", json!({}))]),
            labelled("b", &["c", "d"].map(|name| container(name, "echo 0", json!({})))),
            labelled("stuck", &[container("c", "true", absent)]),
            idle("other"),
        ]);
        ctl("wait --for=jsonpath={.status.phase}=Succeeded pod/a pod/b");
        try_ctl("logs -l app=web")
            .success()
            .prints("3\n4\n5\n6\n7\n8\n9\n10\n11\n12\n0\n")
            .says("pod/stuck");
        let followed = ctl("logs -l app=web -f --all-containers --prefix --tail=1");
        let mut lines = Vec::from_iter(followed.lines());
        lines.sort_unstable();
        assert_eq!(lines, ["[pod/a/c] 12", "[pod/b/c] 0", "[pod/b/d] 0"]);
        try_ctl("logs -l app=none").success().prints("").says("no pods found");
        ctl("delete pods --all");
    });
}

#[test]
fn a_changed_workload_replaces_its_pods() {
    with_busybox(|_| {
        let _node = serve(&[]);
        let version = |number: u8| {
            let pod = pod(
                "w",
                &[container("c", &format!("echo {number}; {FOREVER}"), json!({}))],
                json!({}),
            );
            [
                ("DaemonSet", json!({})),
                ("Deployment", json!({"replicas": 2})),
                ("StatefulSet", json!({"replicas": 2})),
            ]
            .map(|(kind, more)| workload(kind, &pod, more))
        };
        let all_say = |text: &str| {
            let pods = ctl("get pods -o name");
            pods.lines().count() == 5
                && pods.lines().all(|pod| mountlet(&["logs", pod]).stdout == text)
        };
        apply(&version(1));
        eventually("the first version runs", || all_say("1\n"));
        let uids = field("pods", ".items[*].metadata.uid");
        assert_eq!(apply(&version(1)).stdout.matches("unchanged").count(), 3);
        assert_eq!(field("pods", ".items[*].metadata.uid"), uids);
        assert_eq!(apply(&version(2)).stdout.matches("configured").count(), 3);
        eventually("the second version runs", || all_say("2\n"));
        ctl("wait --for=condition=Available deployment/w");

        ctl("delete pod w-0");
        eventually("the pod is back", || all_say("2\n"));
        ctl("delete ds,deploy,sts w");
        assert_eq!(ctl("get all -o name"), "");
    });
}

#[test]
fn a_deployment_keeps_its_old_pod_until_the_new_one_is_ready() {
    with_busybox(|_| {
        let _node = serve(&[]);
        let version = |number: u8, more: Value, volumes: Value| {
            let main = container("c", &format!("echo {number}; {FOREVER}"), more);
            workload("Deployment", &pod("w", &[main], json!({"volumes": volumes})), json!({}))
        };
        let settles_on = |text: &str| {
            eventually("one pod of that version is left", || {
                ctl("get pods -o name").lines().count() == 1
                    && try_ctl("logs deploy/w").stdout == text
                    && field("deploy/w", ".status.readyReplicas") == "1"
            });
        };
        apply(&[version(1, json!({}), json!([]))]);
        settles_on("1\n");
        let first = ctl("get pods -o name");
        apply(&[version(2, json!({"image": "mistyped", "imagePullPolicy": "Never"}), json!([]))]);
        eventually("the new pod is stuck", || ctl("get pods").contains("ErrImageNeverPull"));
        assert_eq!(field(first.trim(), ".metadata.deletionTimestamp"), "");
        assert_eq!(exec(first.trim(), "echo serving"), "serving\n");
        apply(&[version(3, json!({}), json!([]))]);
        settles_on("3\n");

        // A surge would wait for the old pod for ever.
        apply(&[claim("data", json!({"accessModes": ["ReadWriteOncePod"]}))]);
        let port = json!({"ports": [{"containerPort": 80, "hostPort": 8080}]});
        let mount = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
        for (numbers, more, volumes) in
            [([4, 5], port, json!([])), ([6, 7], mount, json!([of_claim("v", "data")]))]
        {
            for number in numbers {
                apply(&[version(number, more.clone(), volumes.clone())]);
                settles_on(&format!("{number}\n"));
            }
        }
        ctl("delete deploy w");
    });
}

#[test]
fn a_changed_config_map_arrives_whole_and_a_sub_path_waits_for_a_restart() {
    with_busybox(|_| {
        let _node = serve(&[]);
        let settings = |data: Value| object("ConfigMap", "settings", json!({"data": data}));
        let secret = |text: &str| object("Secret", "login", json!({"stringData": {"key": text}}));
        let mounts = json!([
            {"name": "all", "mountPath": "/all"},
            {"name": "all", "mountPath": "/one", "subPath": "a"},
            {"name": "deep", "mountPath": "/deep", "subPath": "folder"},
            {"name": "login", "mountPath": "/login"},
        ]);
        let volumes = json!([
            {"name": "all", "configMap": {"name": "settings"}},
            {"name": "deep", "configMap": {"name": "settings", "items": [{"key": "a", "path": "folder/a"}]}},
            {"name": "login", "secret": {"secretName": "login"}},
        ]);
        let main = container(
            "c",
            &format!("cat /one /deep/a; {FOREVER}"),
            json!({"volumeMounts": mounts}),
        );
        apply(&[
            settings(json!({"a": "1", "b": "1"})),
            secret("1"),
            pod("p", &[main], json!({"volumes": volumes, "restartPolicy": "Always"})),
        ]);
        ready("p");
        apply(&[settings(json!({"a": "2", "c": "2"})), secret("2")]);
        eventually("the change arrives", || {
            exec("p", "ls /all | xargs; cat /all/* /login/key 2>&1; true") == "a c\n222"
        });
        assert_eq!(exec("p", "cat /one /deep/a"), "11");

        try_ctl("exec p -- kill 1");
        eventually("it has restarted", || try_ctl("logs p").stdout == "22");
        assert_eq!(ctl("logs p --previous"), "11");
        assert_eq!(sh("find root/nodes/serve/objects -perm /077"), "");
        ctl("delete pod p");
    });
}

#[test]
fn containers_outlive_the_node_and_nothing_is_lost() {
    with_busybox(|sandbox| {
        let node = serve(&[]);
        let script = "echo before; until [ -e /v/go ]; do sleep 0.02; done; echo while down; touch /v/done; exit 6";
        let volumes = json!([host_path("v", sandbox.dir.join("v")), {"name": "memory", "emptyDir": {"medium": "Memory"}}]);
        let mut stays = pod_with(FOREVER, volumes.clone(), json!({"subPath": "sub"}));
        stays["metadata"]["name"] = "stays".into();
        apply(&[pod_with(script, volumes, json!({})), stays]);
        ["test", "stays"].into_iter().for_each(ready);
        exec("stays", "echo kept >/memory/f");
        eventually("the roots are out of the host's table", || {
            !sh("cat /proc/self/mountinfo").contains("rootfs ")
        });
        let before = (
            sh("cat /proc/self/mountinfo"),
            field("pod/stays", ".status.containerStatuses[0].state"),
        );

        node.stop(Signal::KILL);
        let node = serve(&[]);
        ready("stays");
        assert_eq!(
            (
                sh("cat /proc/self/mountinfo"),
                field("pod/stays", ".status.containerStatuses[0].state")
            ),
            before
        );

        node.stop(Signal::TERM).success().says("pods stay as they are (2 of them)");
        sandbox.write("v/go", "");
        eventually("the container ends", || fs::exists("v/done").unwrap());
        let node = serve(&[]);
        ctl("wait --for=jsonpath={.status.phase}=Failed pod/test");
        assert_eq!(
            field("pod/test", ".status.containerStatuses[0].state.terminated.exitCode"),
            "6"
        );
        assert_eq!(ctl("logs test"), "before\nwhile down\n");
        assert_eq!(exec("stays", "cat /memory/f"), "kept\n");

        try_ctl("prune --serve").exits(1).says("running");
        node.stop(Signal::KILL);
        ctl("prune --serve");
        assert_eq!(sh("ls root/nodes; grep -c $PWD /proc/self/mountinfo || true"), "0\n");
    });
}

#[test]
fn after_a_reboot_what_was_applied_starts_and_claims_keep_their_data() {
    with_busybox(|sandbox| {
        let mounts = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}, {"name": "s", "mountPath": "/s"}]});
        let (init, main) = (
            container("init", "echo init >>/v/log", mounts.clone()),
            container("c", &format!("cat /s/key >>/v/log; {FOREVER}"), mounts),
        );
        let volumes =
            json!([of_claim("v", "data"), {"name": "s", "secret": {"secretName": "login"}}]);
        let objects = [
            claim("data", json!({})),
            object("Secret", "login", json!({"stringData": {"key": "main\n"}})),
            pod(
                "p",
                &[main],
                json!({"initContainers": [init], "volumes": volumes, "restartPolicy": "Always"}),
            ),
            pod("once", &[container("c", "echo only once", json!({}))], json!({})),
        ];
        sandbox.write("all.yaml", yaml(&objects));
        let first_boot = format!(
            "{MOUNTLET} serve >up & until [ -s up ]; do sleep 0.02; done; {MOUNTLET} apply all.yaml
            {MOUNTLET} wait --for=jsonpath={{.status.phase}}=Succeeded pod/once
            until grep -qs main root/claims/*/log; do sleep 0.02; done"
        );
        sh(&format!("unshare --mount --net --pid --fork --mount-proc sh -ec '{first_boot}'"));

        let _node = serve(&["--network", "cni"]);
        ready("p");
        eventually("both have run again", || exec("p", "cat /v/log") == "init\nmain\ninit\nmain\n");
        assert_eq!(
            (field("pod/once", ".status.phase"), ctl("logs once")),
            ("Succeeded".into(), "only once\n".into())
        );
        ctl("delete -f all.yaml");
        assert_eq!(sh("ls root/claims"), "");
    });
}

#[test]
fn logs_rotate() {
    with_busybox(|_| {
        let _node = serve(&[]);
        let script = "yes $(printf %01000d 0) | head -n 80000; echo end";
        apply(&[pod("p", &[container("c", script, json!({}))], json!({}))]);
        ctl("wait --for=jsonpath={.status.phase}=Succeeded pod/p --timeout=90s");
        assert_eq!(sh("ls root/nodes/serve/pods/*/c.0/*.log | wc -l"), "5\n");
        assert_eq!(ctl("logs p --tail 1"), "end\n");
    });
}

#[test]
fn a_claim_that_is_in_use_outlasts_its_deletion() {
    with_busybox(|_| {
        let _node = serve(&[]);
        apply(&[
            claim("data", json!({})),
            pod_with(FOREVER, json!([of_claim("v", "data")]), json!({})),
            idle("other"),
        ]);
        ready("test");
        let larger = claim("data", json!({"resources": {"requests": {"storage": "1Gi"}}}));
        mountlet_with_input(&["apply", "-"], &yaml(&[larger])).exits(1).says("expands no volume");
        try_ctl("delete pvc data --timeout=0.1").exits(1).says("pod/test is still using it");
        assert!(ctl("get pvc").contains("Terminating"));
        assert_eq!(exec("test", "echo still >/v/f; cat /v/f"), "still\n");
        ctl("delete pods --all");
        ctl("wait --for=delete pvc/data");
        assert_eq!(ctl("get pv -o name") + &sh("ls root/claims"), "");
    });
}

#[test]
fn a_stateful_sets_claim_can_be_exported_and_reset() {
    with_busybox(|_| {
        let _node = serve(&[]);
        let mounts = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
        let pod = pod("db", &[container("c", FOREVER, mounts)], json!({}));
        let templates = json!({"volumeClaimTemplates": [claim("v", json!({}))]});
        apply(&[workload("StatefulSet", &pod, templates)]);
        let files = || try_ctl("exec db-0 -- ls -a /v").stdout;
        eventually("it runs", || files() == ".\n..\n");
        exec("db-0", "touch /v/old");
        apply(&[ctl("get pvc -o yaml").into()]);
        mountlet_with_input(&["check", "-"], &ctl("get pv -o yaml")).success();
        assert_eq!(files(), ".\n..\nold\n");

        ctl("delete pvc v-db-0 --wait=false");
        ctl("delete pod db-0");
        eventually("it has a new claim", || files() == ".\n..\n");
    });
}

#[test]
fn the_pod_that_filled_the_disk_can_be_deleted() {
    sandbox(|sandbox| {
        sh("mkdir root; mount -t tmpfs -o size=32m disk root");
        sandbox.load_image(BUSYBOX, &[]);
        let node = serve(&[]);
        apply(&[pod_with(FOREVER, json!([{"name": "v"}]), json!({}))]);
        ready("test");
        exec("test", "! cat /dev/zero >/v/all");
        mountlet_with_input(&["apply", "-"], &yaml(&[idle("next")])).exits(1).says("No space");
        node.stop(Signal::KILL);
        let _node = serve(&[]);
        ctl("delete pod test");
        apply(&[idle("next")]);
        ready("next");
    });
}

#[test]
fn nodes_and_events_are_listed_among_other_types() {
    sandbox(|sandbox| {
        let _node = serve(&["--config", &crate::kind::config(sandbox, json!([]))]);
        apply(&[
            object("ConfigMap", "a", json!({})),
            claim("b", json!({"storageClassName": "no"})),
        ]);
        let node = "node/kind-control-plane";
        assert_eq!(
            ctl("get cm,Nodes,pvc -o name"),
            format!("configmap/a\n{node}\npersistentvolumeclaim/b\n")
        );
        assert_eq!(ctl(&format!("get {node} cm/a -o name")), format!("{node}\nconfigmap/a\n"));
        assert_eq!(ctl("get cm,nodes -l kubernetes.io/os -o name"), format!("{node}\n"));
        eventually("the claim has an event", || {
            let tables = ctl("get no,ev");
            tables.contains(node) && tables.contains("persistentvolumeclaim/b")
        });
        assert!(ctl("describe cm,nodes").contains("kind-control-plane"));
        try_ctl("get cm/a node/x -o name")
            .exits(1)
            .prints("configmap/a\n")
            .says("node/x not found");
        try_ctl("delete cm,nodes --all").exits(1).says("can only be shown");
    });
}
