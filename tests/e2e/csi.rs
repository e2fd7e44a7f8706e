//! CSI volumes on the local node, against the test driver.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::pods::{
    Host, Running, claim, container, merged, object, of_claim, pod, pod_with, run, with_busybox,
    workload, yaml,
};
use crate::sandbox::{Sandbox, eventually, mountlet, mountlet_with_input};
use crate::serve::{FOREVER, apply, ctl, ready, serve};
use crate::test_driver::{self, DRIVER, TestDriver};

pub const PUBLISH: &str = "NodePublishVolume";
pub const UNPUBLISH: &str = "NodeUnpublishVolume";
pub const WHOLE_LIFE: [&str; 8] = [
    "CreateVolume",
    "ControllerPublishVolume",
    "NodeStageVolume",
    PUBLISH,
    UNPUBLISH,
    "NodeUnstageVolume",
    "ControllerUnpublishVolume",
    "DeleteVolume",
];
pub const EVERYTHING: [&str; 3] = ["--controller", "--attach", "--stage"];

/// Checks at the end that the host is as it was.
pub fn with_driver(body: impl FnOnce(&Sandbox, &TestDriver)) {
    with_busybox(|sandbox| {
        mountlet(&["image", "load", &test_driver::image(sandbox)]).success();
        let host = Host::now();
        body(sandbox, &TestDriver::new(sandbox, DRIVER));
        mountlet(&["prune", "--serve"]).success();
        host.assert_unchanged();
    });
}

pub fn deployed(driver: &TestDriver, flags: &[&str]) -> Value {
    driver.manifest(flags, json!({})).into()
}

pub fn inline(script: &str) -> Value {
    pod_with(script, json!([{"name": "v", "csi": {"driver": DRIVER}}]), json!({}))
}

pub fn claimed(script: &str) -> [Value; 3] {
    [
        object("StorageClass", "csi", json!({"provisioner": DRIVER})),
        claim("data", json!({"storageClassName": "csi"})),
        pod_with(script, json!([of_claim("v", "data")]), json!({})),
    ]
}

/// The calls that concern volumes, which are then forgotten.
pub fn take_calls(driver: &TestDriver) -> Vec<String> {
    let calls = driver
        .calls()
        .into_iter()
        .map(|(method, _)| method)
        .filter(|method| method.ends_with("Volume"))
        .collect();
    fs::write(driver.data.join("calls.jsonl"), "").unwrap();
    calls
}

#[test]
fn inline_volumes_are_distinct_and_get_only_publish_and_unpublish() {
    with_driver(|_, driver| {
        let same = json!({"driver": DRIVER, "nodePublishSecretRef": {"name": "login"}});
        let volumes = json!([{"name": "a", "csi": same}, {"name": "b", "csi": same}]);
        let secret = object("Secret", "login", json!({"stringData": {"token": "not-for-traces"}}));
        let objects = [
            deployed(driver, &EVERYTHING),
            pod_with("touch /a/f; ls /a /b", volumes, json!({})),
            secret.clone(),
        ];
        run(&objects, &["--trace-csi", "trace"]).success().prints("/a:\nf\n\n/b:\n");
        assert_eq!(driver.requests(PUBLISH)[0]["secrets"]["token"], "not-for-traces");
        assert_eq!(take_calls(driver), [PUBLISH, PUBLISH, UNPUBLISH, UNPUBLISH]);
        let trace = fs::read_to_string("trace").unwrap();
        let lines: Vec<Value> = trace.lines().map(|line| line.parse().unwrap()).collect();
        assert!(
            lines.iter().all(|line| line["duration_ms"].is_number()
                && line["node"].is_string()
                && line["driver"] == DRIVER)
                && trace.contains(PUBLISH)
                && !trace.contains("not-for-traces")
        );

        let elsewhere = merged(secret, json!({"metadata": {"namespace": "other"}}));
        run(&[objects[0].clone(), objects[1].clone(), elsewhere], &[])
            .exits(125)
            .says("Secret \"login\" not found");
    });
}

#[test]
fn lifecycle_modes_are_enforced_both_ways() {
    with_driver(|_, driver| {
        let with_modes = |modes: Value| {
            Value::from(driver.manifest(&["--controller"], json!({"volumeLifecycleModes": modes})))
        };
        run(&[with_modes(json!([])), inline("true")], &[]).exits(125).says("Ephemeral");
        run(&[&[with_modes(json!(["Ephemeral"]))][..], &claimed("true")].concat(), &[])
            .exits(125)
            .says("Persistent");
        assert_eq!(take_calls(driver), ["CreateVolume", "DeleteVolume"]);

        let mut typo = claimed("true");
        typo[0]["provisioner"] = "typo.example.com".into();
        run(&[&[deployed(driver, &[])][..], &typo].concat(), &[])
            .exits(125)
            .says("typo.example.com has not registered");
    });
}

#[test]
fn a_claim_goes_through_its_whole_life_and_is_staged_once() {
    with_driver(|_, driver| {
        let objects = [
            &[deployed(driver, &[&EVERYTHING[..], &["--topology=zone=a"]].concat())][..],
            &claimed("touch /v/f"),
        ]
        .concat();
        run(&objects, &[]).success();
        assert_eq!(
            driver.requests("CreateVolume")[0]["accessibility_requirements"]["preferred"][0]["segments"]
                ["zone"],
            "a"
        );
        assert_eq!(take_calls(driver), WHOLE_LIFE);

        let mut pair = objects.clone();
        pair[3] = pod_with(
            "touch /v/$HOSTNAME; until [ -e /v/test -a -e /v/twin ]; do sleep 0.02; done",
            json!([of_claim("v", "data")]),
            json!({}),
        );
        pair.push(merged(
            pair[3].clone(),
            json!({"metadata": {"name": "twin"}, "spec": {"nodeSelector": {"zone": "a"}}}),
        ));
        run(&pair, &[]).success();
        assert_eq!(
            take_calls(driver),
            [&WHOLE_LIFE[..4], &[PUBLISH, UNPUBLISH], &WHOLE_LIFE[4..]].concat()
        );

        let mut retained = objects;
        retained[1]["reclaimPolicy"] = "Retain".into();
        run(&retained, &[]).success().says("keeps the volume");
        assert_eq!(take_calls(driver), WHOLE_LIFE[..7]);
    });
}

#[test]
fn a_named_run_keeps_its_volume_until_prune_starts_the_driver_to_delete_it() {
    with_driver(|_, driver| {
        let objects =
            [&[deployed(driver, &["--controller"])][..], &claimed("echo >>/v/n; wc -l </v/n")]
                .concat();
        run(&objects, &["--name", "kept"]).success().prints("1\n");
        run(&objects, &["--name", "kept"]).success().prints("2\n");
        mountlet(&["prune", "--name", "kept"]).success();
        assert_eq!(
            take_calls(driver),
            ["CreateVolume", PUBLISH, UNPUBLISH, PUBLISH, UNPUBLISH, "DeleteVolume"]
        );
    });
}

#[test]
fn a_stateful_set_gets_raw_block_volumes() {
    with_driver(|_, driver| {
        let device = json!({"volumeDevices": [{"name": "disk", "devicePath": "/dev/disk"}]});
        let script = format!(
            "echo $HOSTNAME | dd of=/dev/disk conv=fsync 2>/dev/null; head -c 4 /dev/disk; {FOREVER}"
        );
        let template = claim("disk", json!({"storageClassName": "csi", "volumeMode": "Block"}));
        let set = workload(
            "StatefulSet",
            &pod("s", &[container("c", &script, device)], json!({})),
            json!({"replicas": 2, "volumeClaimTemplates": [template]}),
        );
        let running = Running::run(
            &[deployed(driver, &EVERYTHING), claimed("")[0].clone(), set],
            &["--verbose"],
        );
        eventually("both have written", || {
            ["[s-0/c] s-0", "[s-1/c] s-1"].iter().all(|line| running.stderr().contains(line))
        });
        running.stop(Signal::INT).success();
        assert_eq!(driver.requests("DeleteVolume").len(), 2);
    });
}

/// The controller plugin in a Deployment of its own, with the standard sidecars.
fn controller(driver: &TestDriver) -> Value {
    let mounts =
        json!([{"name": "socket", "mountPath": "/csi/"}, {"name": "data", "mountPath": "/data"}]);
    let arguments = [
        format!("--name={DRIVER}"),
        "--socket=/csi/c.sock".into(),
        "--data=/data".into(),
        "--controller".into(),
        "--attach".into(),
    ];
    let plugin = json!({"name": "plugin", "image": test_driver::IMAGE, "args": arguments, "volumeMounts": mounts});
    let sidecar = |name: &str, args: Value| {
        let env = json!([{"name": "ADDRESS", "value": "unix:///csi/c.sock"}]);
        json!({"name": name, "image": format!("127.0.0.1:9/any/csi-{name}:v9"), "args": args, "env": env, "volumeMounts": mounts})
    };
    let containers = [
        sidecar(
            "provisioner",
            json!(["-csi-address=$(ADDRESS)", "--timeout", "1s", "--extra-create-metadata"]),
        ),
        sidecar("attacher", json!(["--csi-address", "/csi/c.sock"])),
        sidecar("resizer", json!([])),
        plugin,
    ];
    let volumes = json!([{"name": "socket"}, crate::pods::host_path("data", &driver.data)]);
    workload("Deployment", &pod("controller", &containers, json!({"volumes": volumes})), json!({}))
}

#[test]
fn controller_sidecars_are_skipped_and_their_calls_go_to_their_socket() {
    with_driver(|_, driver| {
        let node_plugin = driver.manifest(&[], json!({"attachRequired": true}));
        driver.set_fault("CreateVolume", json!({"hang": true, "times": 1}));
        let output =
            run(&[&[node_plugin.into(), controller(driver)][..], &claimed("true")].concat(), &[]);
        output.success().says("skipped attacher, provisioner, resizer").says("no answer within 1s");
        assert_eq!(
            driver.requests("CreateVolume")[1]["parameters"]["csi.storage.k8s.io/pvc/name"],
            "data"
        );
        assert_eq!(take_calls(driver)[1..], [0, 1, 3, 4, 6, 7].map(|step| WHOLE_LIFE[step]));
    });
}

#[test]
fn a_driver_outside_any_pod_gets_paths_that_it_can_reach() {
    with_driver(|sandbox, driver| {
        let socket = sandbox.dir.join("csi.sock");
        run(&[inline("true")], &["--csi-driver", "csi.sock"]).exits(125);
        let mut command = std::process::Command::new(test_driver::program());
        command
            .args(["--name", DRIVER, "--write-files"])
            .args(EVERYTHING)
            .arg("--socket")
            .arg(&socket)
            .arg("--data")
            .arg(&driver.data);
        let mut process = command.spawn().unwrap();
        eventually("it listens", || socket.exists());
        run(&claimed("cat /v/publishes"), &["--csi-driver", "csi.sock"]).success();
        assert_eq!(take_calls(driver), WHOLE_LIFE);
        process.kill().and_then(|()| process.wait()).unwrap();
    });
}

#[test]
fn a_driver_that_is_deleted_with_its_consumers_sees_them_off() {
    with_driver(|_, driver| {
        let node = serve(&[]);
        let objects = [&[deployed(driver, &EVERYTHING)][..], &claimed(FOREVER)].concat();
        apply(&objects);
        ready("test");
        mountlet_with_input(&["delete", "-f", "-", "--timeout=90s"], &yaml(&objects)).success();
        assert_eq!(take_calls(driver), WHOLE_LIFE);
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn a_deleted_driver_sees_its_volumes_off_after_a_kill_too() {
    with_driver(|_, driver| {
        let whole = [deployed(driver, &EVERYTHING)];
        let apart =
            [driver.manifest(&[], json!({"attachRequired": true})).into(), controller(driver)];
        let (claimed, inline) = (claimed(FOREVER), [inline(FOREVER)]);
        for (deployment, consumer, call) in [
            (&whole[..], &inline[..], UNPUBLISH),
            (&whole, &claimed, UNPUBLISH),
            (&whole, &claimed, "DeleteVolume"),
            (&apart, &claimed, UNPUBLISH),
            (&apart, &claimed, "DeleteVolume"),
        ] {
            let node = serve(&[]);
            let objects = [deployment, consumer].concat();
            apply(&objects);
            ready("test");
            take_calls(driver);
            driver.set_fault(call, json!({"hang": true}));
            mountlet_with_input(&["delete", "-f", "-", "--wait=false"], &yaml(&objects)).success();
            eventually("the call hangs", || !driver.requests(call).is_empty());
            node.stop(Signal::KILL);
            take_calls(driver);
            let node = serve(&[]);
            eventually("it is repeated", || !driver.requests(call).is_empty());
            assert!(!ctl("get pods -l app").contains("Terminating"));
            driver.clear_fault(call);
            eventually("all is gone", || ctl("get pods,ds,deploy,pvc,pv -o name").is_empty());
            assert_eq!(fs::read_dir(driver.volume("")).unwrap().count(), 0);
            node.stop(Signal::TERM).success();
        }
    });
}

#[test]
fn a_claim_without_an_answer_is_undone_when_its_class_has_gone() {
    with_driver(|_, driver| {
        let node = serve(&[]);
        let class = json!({
            "metadata": {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
            "parameters": {
                "tier": "cold",
                "csi.storage.k8s.io/provisioner-secret-name": "login",
                "csi.storage.k8s.io/provisioner-secret-namespace": "default",
            },
        });
        let objects = [
            deployed(driver, &["--controller"]),
            object("Secret", "login", json!({"stringData": {"key": "word"}})),
            merged(claimed("")[0].clone(), class),
            claimed("")[1].clone(),
            claim("by-default", json!({})),
        ];
        driver.set_fault("CreateVolume", json!({"hang": true, "after": true}));
        apply(&objects);
        let volumes = || fs::read_dir(driver.volume("")).map_or(0, Iterator::count);
        eventually("both are made", || volumes() == 2);
        mountlet_with_input(&["delete", "-f", "-", "--wait=false"], &yaml(&objects)).success();
        ctl("wait --for=delete sc/csi --timeout=90s");
        node.stop(Signal::KILL);
        driver.clear_fault("CreateVolume");
        let node = serve(&[]);
        eventually("all is gone", || ctl("get pods,pvc,pv,secrets -o name").is_empty());
        assert_eq!(volumes(), 0);
        let last = driver.requests("CreateVolume").pop().unwrap();
        assert_eq!(last["parameters"], json!({"tier": "cold"}));
        assert_eq!(driver.requests("DeleteVolume")[0]["secrets"]["key"], "word");
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn a_volume_is_made_and_deleted_by_the_driver_on_its_node() {
    with_driver(|sandbox, driver| {
        let node = |role: &str| json!({"role": role, "extraMounts": [{"hostPath": role, "containerPath": driver.data}]});
        let config = crate::kind::config(sandbox, json!([node("control-plane"), node("worker")]));
        let mut objects = [&[deployed(driver, &EVERYTHING)][..], &claimed("true")].concat();
        objects[1]["volumeBindingMode"] = "WaitForFirstConsumer".into();
        run(&objects, &["--config", &config]).success();
        let on = |role| TestDriver { name: DRIVER.into(), data: sandbox.dir.join(role) };
        assert_eq!(take_calls(&on("worker")), WHOLE_LIFE);
        assert_eq!(take_calls(&on("control-plane")), [""; 0]);
    });
}
