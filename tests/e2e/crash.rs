//! `serve` is killed at random points during applies and deletes, and has to converge each time.

use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::pods::{
    Host, claim, container, host_path, object, of_claim, pod, with_busybox, workload, yaml,
};
use crate::sandbox::{Sandbox, eventually, mountlet_with_input, sh};
use crate::serve::{FOREVER, apply, ctl, serve};
use crate::test_driver::{DRIVER, TestDriver};

const KILLS: usize = 200;
const SLOTS: usize = 4;

/// The objects of one slot, which make one pod. Its probe passes only if its volumes are real.
fn objects(sandbox: &Sandbox, slot: usize) -> Vec<Value> {
    let name = format!("p{slot}");
    let (data, outer) = (
        host_path("data", sandbox.dir.join("data")),
        host_path("outer", sandbox.dir.join("outer")),
    );
    let both_ways = |name: &str| json!({"name": name, "mountPath": "/outer", "mountPropagation": "Bidirectional"});
    let at = |name: &str, path: &str| json!({"name": name, "mountPath": path});
    let (volumes, mounts, mut objects) = match slot {
        0 => (
            json!([{"name": "outer"}, data]),
            json!([both_ways("outer"), at("data", "/outer/data")]),
            vec![],
        ),
        1 => (
            json!([outer, data, {"name": "s", "secret": {"secretName": name}}]),
            json!([both_ways("outer"), at("data", "/outer/data"), {"name": "s", "mountPath": "/s", "subPath": "key"}]),
            vec![object("Secret", &name, json!({"stringData": {"key": "x"}}))],
        ),
        2 => (
            json!([data, of_claim("c", &name)]),
            json!([at("data", "/outer/data"), at("c", "/c")]),
            vec![claim(&name, json!({}))],
        ),
        _ => (
            json!([data, of_claim("c", &name), {"name": "i", "csi": {"driver": DRIVER}}]),
            json!([at("data", "/outer/data"), at("c", "/c"), at("i", "/i")]),
            vec![claim(&name, json!({"storageClassName": "csi"}))],
        ),
    };
    let is_real = if slot == 3 { "[ -e /c/publishes -a -e /i/publishes ]" } else { "true" };
    let script = format!(
        "[ -e /outer/data/disk/canary ] && {is_real} || touch /outer/data/stand-in; {FOREVER}"
    );
    let main = container(
        "c",
        &script,
        json!({"volumeMounts": mounts, "securityContext": {"privileged": true}}),
    );
    let pod = pod(
        &name,
        &[main],
        json!({"volumes": volumes, "terminationGracePeriodSeconds": 0, "hostNetwork": slot != 1}),
    );
    objects.push(if slot == 2 { workload("Deployment", &pod, json!({})) } else { pod });
    objects
}

/// The slots that have a ready pod, if no other pod and no stray claim is left.
fn settled() -> Option<[bool; SLOTS]> {
    let listed: Value = ctl("get pods,pvc -o json").parse().unwrap();
    let (mut present, mut claims) = ([false; SLOTS], 0);
    for item in listed["items"].as_array().unwrap() {
        let name = item["metadata"]["name"].as_str().unwrap();
        let is_ready = item["status"]["phase"] == "Bound"
            || item["status"]["containerStatuses"][0]["ready"] == true;
        if !is_ready || !item["metadata"]["deletionTimestamp"].is_null() {
            return None;
        }
        match name.strip_prefix('p') {
            Some(_) if item["kind"] != "Pod" => claims += 1,
            Some(rest) => {
                assert_eq!(item["status"]["containerStatuses"][0]["restartCount"], 0);
                assert!(!std::mem::replace(
                    &mut present[rest[..1].parse::<usize>().unwrap()],
                    true
                ));
            }
            None => {}
        }
    }
    (claims == present[2..].iter().filter(|&&there| there).count()).then_some(present)
}

#[test]
fn serve_converges_after_a_kill_at_any_point() {
    with_busybox(|sandbox| {
        let setting =
            |name: &str| std::env::var(name).ok().map(|number| number.parse::<usize>().unwrap());
        let mut random = TestRng::from_seed(
            RngAlgorithm::ChaCha,
            &[setting("CRASH_SEED").unwrap_or(1) as u8; 32],
        );
        let mut below = |limit: usize| random.next_u32() as usize % limit;
        sh(
            "mkdir -p data/disk; mount -t tmpfs disk data/disk; echo a >data/canary; echo b >data/disk/canary",
        );
        let driver = TestDriver::new(sandbox, DRIVER);
        ctl(&format!("image load {}", crate::test_driver::image(sandbox)));
        let host = Host::now();
        let mut node = serve(&["--network", "cni"]);
        let class = object("StorageClass", "csi", json!({"provisioner": DRIVER}));
        apply(&[
            driver
                .manifest(&["--controller", "--attach", "--stage", "--write-files"], json!({}))
                .into(),
            class,
        ]);

        let mut wanted = [false; SLOTS];
        for round in 0..setting("CRASH_KILLS").unwrap_or(KILLS) {
            let slot = below(SLOTS);
            wanted[slot] = !wanted[slot];
            let command: &[&str] = if wanted[slot] {
                &["apply", "-"]
            } else {
                &["delete", "-f", "-", "--wait=false", "--ignore-not-found"]
            };
            let manifest = yaml(&objects(sandbox, slot));
            // Most kills come early, where most steps are.
            let pause = Duration::from_micros((below(500) * below(500)) as u64);
            let answered = std::thread::scope(|scope| {
                let client = scope.spawn(|| mountlet_with_input(command, &manifest).code == 0);
                std::thread::sleep(pause);
                node.signal(Signal::KILL);
                client.join().unwrap()
            });
            node.finish();
            node = serve(&["--network", "cni"]);
            // What serve has acknowledged, it has to carry out by itself.
            if !answered {
                mountlet_with_input(command, &manifest).success();
            }
            println!("round {round}: {} slot {slot}, killed after {pause:?}", command[0]);
            eventually("the node has converged", || settled() == Some(wanted));
            assert_eq!(sh("cat data/canary data/disk/canary; ls data"), "a\nb\ncanary\ndisk\n");
        }

        node.stop(Signal::KILL);
        ctl("prune --serve");
        host.assert_unchanged();
        assert_eq!(
            sh(&format!("ls root/claims; ls {DRIVER}/volumes; cat data/canary data/disk/canary")),
            "a\nb\n"
        );
    });
}
