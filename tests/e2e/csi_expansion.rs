//! The expansion of claims, against the test driver.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::csi::{PUBLISH, claimed, deployed, take_calls, with_driver};
use crate::pods::{merged, object, run};
use crate::sandbox::eventually;
use crate::serve::{FOREVER, apply, ctl, field, ready, serve};
use crate::test_driver::TestDriver;

const CONTROLLER: &str = "ControllerExpandVolume";
const NODE: &str = "NodeExpandVolume";

/// The driver, a class that allows expansion, its claim, and a pod.
fn growing(driver: &TestDriver, expansion: &str, script: &str) -> Vec<Value> {
    let flags = ["--controller", "--stage", &format!("--expand={expansion}")];
    let mut objects = [&[deployed(driver, &flags)][..], &claimed(script)].concat();
    objects[1]["allowVolumeExpansion"] = true.into();
    objects
}

fn sized(size: &str) -> Value {
    merged(claimed("")[1].clone(), json!({"spec": {"resources": {"requests": {"storage": size}}}}))
}

fn await_capacity(size: &str) {
    ctl(&format!("wait pvc/data --for=jsonpath={{.status.capacity.storage}}={size} --timeout=90s"));
}

#[test]
fn a_claim_in_use_grows_in_two_steps_through_failures_and_kills() {
    with_driver(|_, driver| {
        let mut node = serve(&[]);
        let mut objects = growing(driver, "online", FOREVER);
        objects[1]["parameters"] = json!({
            "csi.storage.k8s.io/secret-name": "all", "csi.storage.k8s.io/secret-namespace": "default",
            "csi.storage.k8s.io/controller-modify-secret-name": "unused",
            "csi.storage.k8s.io/controller-modify-secret-namespace": "default",
        });
        objects.push(object("Secret", "all", json!({"stringData": {"key": "word"}})));
        apply(&objects);
        ready("test");
        let created = &driver.requests("CreateVolume")[0];
        assert_eq!(created["secrets"]["key"], "word");
        assert!(!created.to_string().contains("controller-modify"));
        for (call, size) in [(CONTROLLER, "16Mi"), (NODE, "32Mi")] {
            take_calls(driver);
            driver.set_fault(call, json!({"hang": true}));
            apply(&[sized(size)]);
            eventually("the call hangs", || !driver.requests(call).is_empty());
            assert_ne!(field("pvc/data", ".status.capacity.storage"), size);
            node.stop(Signal::KILL);
            driver.set_fault(call, json!({"code": 13, "times": 1}));
            node = serve(&[]);
            await_capacity(size);
            assert!(ctl("get pv").contains(size));
        }
        let (published, asked) = (field("pod/test", ".metadata.uid"), &driver.requests(NODE)[0]);
        assert!(asked["volume_path"].as_str().unwrap().contains(&published));
        assert!(asked["staging_target_path"].as_str().unwrap().ends_with("globalmount"));
        for request in [asked, &driver.requests(CONTROLLER)[0]] {
            assert_eq!(request["capacity_range"]["required_bytes"], 32 << 20);
            assert_eq!(request["secrets"]["key"], "word");
        }
        assert_eq!(field("pvc/data", ".status.conditions"), "");

        // A request that the driver refuses can be taken back.
        driver.set_fault(CONTROLLER, json!({"code": 11, "message": "too large"}));
        apply(&[sized("1Pi")]);
        eventually("the claim says why", || ctl("get pvc").contains("too large"));
        apply(&[sized("32Mi")]);
        eventually("that is over", || field("pvc/data", ".status.conditions").is_empty());
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn each_node_that_has_the_volume_does_its_step() {
    with_driver(|sandbox, driver| {
        let mounts = json!([{"hostPath": driver.data, "containerPath": driver.data}]);
        let nodes = ["control-plane", "worker", "worker"]
            .map(|role| json!({"role": role, "extraMounts": mounts}));
        let node = serve(&["--config", &crate::kind::config(sandbox, json!(nodes))]);
        let shared = |claim| merged(claim, json!({"spec": {"accessModes": ["ReadWriteMany"]}}));
        let mut objects = growing(driver, "online", FOREVER);
        objects[2] = shared(objects[2].clone());
        let pod = objects.pop().unwrap();
        apply(&objects);
        let names = ["kind-worker", "kind-worker2"];
        for name in names {
            let placed = json!({"metadata": {"name": name}, "spec": {"nodeName": name}});
            apply(&[merged(pod.clone(), placed)]);
            ready(name);
        }
        // One node fails, and has to go on after the other has ended the claim's expansion.
        driver.set_fault(NODE, json!({"code": 13, "times": 1}));
        apply(&[shared(sized("16Mi"))]);
        await_capacity("16Mi");
        eventually("the failed call is repeated", || driver.requests(NODE).len() > 2);
        let asked = json!(driver.requests(NODE)).to_string();
        for name in names {
            assert!(asked.contains(&field(&format!("pod/{name}"), ".metadata.uid")), "{name}");
        }
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn an_offline_driver_expands_between_two_pods() {
    with_driver(|_, driver| {
        let node = serve(&[]);
        let objects = growing(driver, "offline", FOREVER);
        apply(&objects);
        ready("test");
        apply(&[sized("16Mi")]);
        eventually("the claim says why it waits", || ctl("get pvc").contains("stop pod/test"));
        assert_eq!(driver.requests(CONTROLLER).len(), 0);
        ctl("delete pod test");
        ctl("wait pvc/data --for=condition=FileSystemResizePending --timeout=90s");
        assert_eq!(field("pvc/data", ".status.capacity.storage"), "8Mi");
        apply(&objects[3..]);
        ready("test");
        assert_eq!(field("pvc/data", ".status.capacity.storage"), "16Mi");
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn a_named_run_starts_its_pod_on_the_larger_volume() {
    with_driver(|_, driver| {
        for (expansion, expected) in [
            ("offline", &[CONTROLLER, "NodeStageVolume", PUBLISH, NODE][..]),
            ("controller", &[CONTROLLER, "NodeStageVolume", PUBLISH]),
            ("node", &["NodeStageVolume", PUBLISH, NODE]),
        ] {
            let mut objects = growing(driver, expansion, "true");
            run(&objects, &["--name", expansion]).success();
            take_calls(driver);
            objects[2] = sized("16Mi");
            run(&objects, &["--name", expansion]).success();
            let calls = take_calls(driver);
            assert_eq!(calls[..calls.len() - 2], *expected);
            objects[0] = deployed(driver, &["--controller", "--stage"]);
            objects[2] = sized("32Mi");
            run(&objects, &["--name", expansion]).success().says("cannot expand volumes");
            ctl(&format!("prune --name {expansion}"));
        }
    });
}
