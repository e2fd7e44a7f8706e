//! What programs can rely on. Each test collects facts from the release and from this build in the
//! same way, and this build may only add to them.

use std::collections::BTreeSet;
use std::fs;

use regex::Regex;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::released;
use crate::mounter::with_bindfs;
use crate::mounter_fixtures::{self as mounters, IDLE, Process, mounter, scripted, volume};
use crate::pods::{self, Running, claim, container, host_path, of_claim, pod, pod_with, workload};
use crate::sandbox::{eventually, mountlet, project, sh, with_program};
use crate::serve::{FOREVER, apply, ctl, ready, serve, try_ctl};

type Facts = BTreeSet<String>;

/// `landmarks` are facts of the release, by which a collection that finds nothing would show.
#[track_caller]
fn assert_kept(collect: impl Fn() -> Facts, landmarks: &[&str]) {
    let (before, now) = (with_program(&released(), &collect), collect());
    for landmark in landmarks {
        assert!(before.contains(*landmark), "{landmark} is not among {before:#?}");
    }
    assert_eq!(Vec::from_iter(before.difference(&now)), [""; 0], "these have gone");
}

fn add_help(command: &[&str], facts: &mut Facts) {
    let help = mountlet(&[command, &["-h"]].concat()).success().stdout;
    let (name, help) = (command.join(" "), help.split("\nExample").next().unwrap());
    let mut add = |fact: &str| facts.insert(format!("{name}: {fact}"));
    let flag = Regex::new(r"^ +(?:(-\w), )?(--[\w-]+)( ?\[?=?<)?").unwrap();
    let setting = Regex::new(r"\[(env|default|possible values|alias|aliases): ([^\]]*)\]").unwrap();
    // An entry starts a line with little indentation, and may go on over more.
    for entry in Regex::new(r"\n {7,}").unwrap().replace_all(help, " ").lines() {
        let mut subject = entry.split_whitespace().next().unwrap_or_default();
        if let Some(found) = flag.captures(entry) {
            subject = found.get(2).unwrap().as_str();
            add(&format!("{subject}{}", if found.get(3).is_some() { " VALUE" } else { "" }));
            found.get(1).map(|short| add(&format!("{} is {subject}", short.as_str())));
        }
        for found in setting.captures_iter(entry) {
            for value in found[2].split(", ") {
                add(&format!("{subject} {} {value}", &found[1]));
            }
        }
    }
    let listed =
        help.split_once("Commands:\n").map_or("", |(_, rest)| rest.split("\n\n").next().unwrap());
    for found in Regex::new(r"(?m)^  (\w+)").unwrap().captures_iter(listed) {
        if &found[1] != "help" {
            add_help(&[command, &[&found[1]]].concat(), facts);
        }
    }
}

#[test]
fn commands_and_flags_stay() {
    let collect = || {
        let mut facts = Facts::new();
        add_help(&[], &mut facts);
        facts
    };
    let landmarks = [
        "run: --start-timeout VALUE",
        "run: --start-timeout default 5m",
        "run: --network possible values host",
        "get: -A is --all-namespaces",
        "node mount add: --help",
        "driver: --listen env MOUNTLET_LISTEN=",
    ];
    crate::sandbox::sandbox(|_| assert_kept(collect, &landmarks));
}

/// Adds the path and type of each value in `json`.
fn add_keys(path: &str, json: &Value, facts: &mut Facts) {
    match json {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, it)| add_keys(&format!("{path}.{key}"), it, facts))
        }
        Value::Array(items) => {
            items.iter().for_each(|it| add_keys(&format!("{path}[]"), it, facts))
        }
        Value::String(_) => drop(facts.insert(format!("{path} text"))),
        Value::Number(_) => drop(facts.insert(format!("{path} number"))),
        Value::Bool(_) => drop(facts.insert(format!("{path} boolean"))),
        Value::Null => {}
    }
    facts.insert(path.to_owned());
}

fn one(name: &str, script: &str, more: Value, spec: Value) -> Value {
    pod(name, &[container("c", script, more)], spec)
}

#[test]
fn exit_codes_and_json_keys_stay() {
    with_bindfs(|sandbox| {
        let cases = project("tests/conformance");
        std::os::unix::fs::symlink(cases, "cases").unwrap();
        let plain = |script| one("p", script, json!({}), json!({}));
        sandbox.write("good.yaml", plain("true").to_string());
        sandbox.write("seven.yaml", plain("exit 7").to_string());
        sandbox.write(
            "absent.yaml",
            one("p", "", json!({"command": ["absent"]}), json!({})).to_string(),
        );
        let app = mounters::pod("app", volume("m", "docs"), IDLE);
        let mut once = mounters::pod("app", volume("m", "docs"), "true");
        once["spec"]["restartPolicy"] = "Never".into();
        sandbox.write("mounter.yaml", pods::yaml(&[mounter("m", json!({})), once]));
        sh("mkdir busy; mount -t tmpfs busy busy");
        let _holder = fs::File::create("busy/file").unwrap();

        let collect = || {
            let mut facts = Facts::new();
            let mut ask = |command: &str| {
                let output = try_ctl(command);
                facts.insert(format!("{command} exits {}", output.code));
                if command.ends_with("-o json") {
                    add_keys(command, &output.stdout.parse().unwrap(), &mut facts);
                }
            };
            for command in [
                "nonesuch",
                "run --nonesuch",
                "run --network none good.yaml",
                "run --network none seven.yaml",
                "run --network none absent.yaml",
                "run --network none mounter.yaml --trace-csi trace",
                "run cases/refused/two-sources.yaml",
                "run cases/stuck",
                "check good.yaml -o json",
                "check cases/refused/two-sources.yaml -o json",
                "check cases/hazards/nested-volume-multiplies.yaml -o json",
                "check --strict cases/hazards/nested-volume-multiplies.yaml",
                "doctor -o json",
                "mounts --all -o json",
                "explain busy -o json",
                "explain busy --holders -o json",
                "explain busy --to 1 -o json",
                "image ls -o json",
                "image rm nonesuch",
                "get pods",
                "driver",
                "driver manifests --image i",
                "completions bash",
                "prune --name nonesuch",
            ] {
                ask(command);
            }

            let node = serve(&[]);
            let user = pod_with(FOREVER, json!([of_claim("v", "data")]), json!({}));
            let workloads = ["Deployment", "DaemonSet", "StatefulSet"].map(|kind| {
                workload(kind, &one(&kind.to_lowercase(), FOREVER, json!({}), json!({})), json!({}))
            });
            apply(&[mounter("m", json!({})), app.clone(), claim("data", json!({})), user]);
            apply(&workloads);
            ctl("wait --for=condition=Ready pods --all --timeout=90s");
            apply(&[workload("Job", &plain("true"), json!({}))]);
            ctl("wait --for=condition=Complete job/p --timeout=90s");
            for kind in
                "pods jobs deployments daemonsets statefulsets pvc pv sc mounters nodes events"
                    .split(' ')
            {
                ask(&format!("get {kind} -A -o json"));
            }
            for command in [
                "serve",
                "prune --serve",
                "get pod/nonesuch",
                "get pod/nonesuch --ignore-not-found",
                "describe pod/app",
                "logs app",
                "exec app -- false",
                "exec app -- absent",
                "wait --for=delete pod/app --timeout=0.1",
                "apply -f cases/refused/two-sources.yaml",
                "node mount rm nonesuch /x",
                "delete pod/nonesuch",
                "delete pod/app",
            ] {
                ask(command);
            }
            let stopped = node.stop(Signal::TERM).code;
            ask("prune --serve");
            facts.insert(format!("serve exits {stopped} at SIGTERM"));

            for line in fs::read_to_string("trace").unwrap().lines() {
                add_keys("trace", &line.parse().unwrap(), &mut facts);
            }
            for signal in [Signal::HUP, Signal::INT, Signal::TERM] {
                let script = format!("echo; {FOREVER}");
                let mut run = Running::run(&[one("p", &script, json!({}), json!({}))], &[]);
                run.line();
                facts.insert(format!("run exits {} at {}", run.stop(signal).code, signal.as_raw()));
            }
            facts
        };
        let landmarks = [
            "run --network none seven.yaml exits 7",
            "run --network none absent.yaml exits 128",
            "run --nonesuch exits 125",
            "run exits 130 at 2",
            "get pods -A -o json.items[].status.containerStatuses[].restartCount number",
            "trace.request.target_path text",
        ];
        assert_kept(collect, &landmarks);
    });
}

/// The reasons of the local node's events. Those of the driver alone are in `src/cluster/metrics.rs`,
/// and `mount_pods.rs` has `UpdateHeld`.
const REASONS: &str = "BackOff ContainerStatusUnknown CreateContainerConfigError ErrImagePull \
    FailedCreate FailedCreatePodSandBox FailedMount FailedPreStopHook FailedScheduling \
    FailedTeardown FlushCutShort HealingFailed Killing MountEscapes OOMKilled ProvisioningFailed \
    ProvisioningSucceeded StartError Started SuccessfulCreate Unhealthy VolumeHealed \
    VolumeInterrupted";

fn troubled_objects(scratch: &std::path::Path) -> Vec<Value> {
    let (none, fails) = (json!({}), json!({"exec": {"command": ["false"]}}));
    let idle = |name, more, spec| one(name, FOREVER, more, spec);
    let sick = json!({"livenessProbe": pods::merged(fails.clone(), json!({"failureThreshold": 1})), "lifecycle": {"preStop": fails}});
    let long_name =
        json!({"hostname": "h".repeat(60), "subdomain": "s", "setHostnameAsFQDN": true});
    let mut escaping = pod_with(
        FOREVER,
        json!([host_path("v", scratch.join("v")), {"name": "in"}]),
        json!({"mountPropagation": "Bidirectional"}),
    );
    escaping["spec"]["containers"][0]["volumeMounts"][1]["mountPath"] = "/v/in".into();
    let mut flushing = mounters::pod("flushing", volume("failing", "other"), "true");
    flushing["spec"]["restartPolicy"] = "Never".into();
    let claims = json!({"volumes": [of_claim("v", "data")]});
    vec![
        mounter("m", scripted("! rm $1/down && exec bindfs -f $1 $MOUNT_POINT")),
        mounter("failing", scripted("bindfs -f $1 $MOUNT_POINT; exit 3")),
        mounters::pod("app", volume("m", "docs"), IDLE),
        mounters::pod("unmounted", volume("absent", "docs"), IDLE),
        flushing,
        escaping,
        claim("data", none.clone()),
        claim("classless", json!({"storageClassName": "absent"})),
        idle("db-0", none.clone(), claims),
        workload("StatefulSet", &idle("db", none.clone(), none.clone()), none.clone()),
        workload("Job", &one("job", "true", none.clone(), none.clone()), none.clone()),
        idle("sick", sick, json!({"restartPolicy": "Always"})),
        idle("named", none.clone(), long_name),
        idle("homeless", none.clone(), json!({"nodeSelector": {"a": "b"}})),
        idle("imageless", json!({"image": "localhost/absent:test"}), none.clone()),
        idle("unset", json!({"envFrom": [{"configMapRef": {"name": "absent"}}]}), none.clone()),
        idle("broken", json!({"command": ["absent"]}), none.clone()),
        one("hungry", "tail /dev/zero", json!({"resources": {"limits": {"memory": "16Mi"}}}), none),
    ]
}

#[test]
fn event_reasons_stay() {
    with_bindfs(|sandbox| {
        mounters::share("other");
        let seen = |wanted: &str| {
            eventually(&format!("there are the events {wanted}"), || {
                let reasons = ctl("get events -o jsonpath={.items[*].reason}");
                wanted.split_whitespace().all(|reason| reasons.split(' ').any(|it| it == reason))
            });
        };
        let provoke_all = || {
            let node = serve(&[]);
            apply(&troubled_objects(&sandbox.dir));
            ready("app");
            ready("db-0");
            let uid = |pod| crate::serve::field(pod, ".metadata.uid");
            let id = format!("mountlet-{}-c-0", uid("pod/db-0"));
            Process::wait_for("a monitor", |it| {
                it.get(1) == Some(&"monitor") && it.contains(&&*id)
            })
            .kill();
            fs::write(format!("{}/docs/down", mounters::SHARES), "").unwrap();
            Process::bindfs("docs").kill();
            seen("VolumeHealed");
            let kubelet = "root/nodes/serve/live/nodes/host/var/lib/kubelet";
            let record = format!(
                "{kubelet}/pods/{}/volumes/kubernetes.io~csi/data/vol_data.json",
                uid("pod/app")
            );
            let content = fs::read(&record).unwrap();
            fs::write(&record, "").unwrap();
            ctl("delete pod/app --wait=false");
            seen(REASONS);
            fs::write(&record, content).unwrap();
            node.stop(Signal::TERM);
            ctl("prune --serve");
        };
        with_program(&released(), provoke_all);
        provoke_all();
    });
}
