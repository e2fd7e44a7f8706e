//! CSI volumes when something goes wrong: a driver fails, hangs or misbehaves, or mountlet is killed.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::csi::{
    EVERYTHING, PUBLISH, UNPUBLISH, WHOLE_LIFE, claimed, deployed, inline, take_calls, with_driver,
};
use crate::pods::{Running, container, gated, object, pod_with, run, run_command};
use crate::sandbox::{eventually, mountlet, sh};
use crate::serve::{FOREVER, apply, ctl, exec, ready, serve};
use crate::test_driver::DRIVER;

#[test]
fn only_an_uncertain_publish_is_followed_by_an_unpublish() {
    with_driver(|_, driver| {
        let objects = [deployed(driver, &[]), inline("echo ran")];
        // INVALID_ARGUMENT is the one answer that ends a run by itself.
        driver.set_fault(PUBLISH, json!({"code": 3, "message": "injected"}));
        run(&objects, &[]).exits(125).says("cannot start").says("injected");
        assert_eq!(take_calls(driver), [PUBLISH; 5]);
        for code in (1..=16).filter(|&code| code != 3) {
            driver.set_fault(PUBLISH, json!({"code": code, "message": "injected"}));
            let running = Running::run(&objects, &["--trace-csi", "trace"]);
            eventually("the error is shown", || running.stderr().contains("injected"));
            // An interrupt in the middle of a call would make that one uncertain.
            eventually("it is in a long pause", || {
                let answered = fs::read_to_string("trace").unwrap().matches(PUBLISH).count();
                answered >= 3 && answered == driver.requests(PUBLISH).len()
            });
            running.stop(Signal::INT).exits(130).prints("");
            let undone = take_calls(driver).last().unwrap() == UNPUBLISH;
            assert_eq!(undone, [1, 4, 8, 10, 14].contains(&code), "code {code}");
        }
        driver.set_fault(PUBLISH, json!({"code": 14, "times": 2, "after": true}));
        driver.set_fault(UNPUBLISH, json!({"code": 5, "times": 1}));
        run(&objects, &[]).success().prints("ran\n");
        assert_eq!(take_calls(driver), [PUBLISH, PUBLISH, PUBLISH, UNPUBLISH, UNPUBLISH]);
    });
}

#[test]
fn a_slow_publish_ends_before_its_unpublish_begins() {
    with_driver(|_, driver| {
        driver.set_fault(PUBLISH, json!({"hang": true}));
        let mut command = run_command(&[deployed(driver, &[]), inline("true")], &[]);
        let running = Running::spawn(command.env("MOUNTLET_LOG", "debug"));
        eventually("the driver is at it", || !driver.requests(PUBLISH).is_empty());
        running.signal(Signal::INT);
        eventually("the unpublish is due", || running.stderr().contains("an abandoned call"));
        assert_eq!(driver.requests(UNPUBLISH).len(), 0);
        driver.clear_fault(PUBLISH);
        running.finish().exits(130);
        assert_eq!(take_calls(driver), [PUBLISH, UNPUBLISH]);
        assert_eq!(sh(&format!("ls {DRIVER}/volumes")), "");
    });
}

#[test]
fn a_driver_that_hangs_holds_up_no_other_pod_and_is_named_at_the_timeout() {
    with_driver(|_, driver| {
        driver.set_fault(PUBLISH, json!({"hang": true}));
        let running = Running::run(
            &[deployed(driver, &[]), inline("true"), gated("other", "echo unhindered")],
            &["--start-timeout", "8s", "--trace-csi", "trace"],
        );
        eventually("the driver hangs", || !driver.requests(PUBLISH).is_empty());
        fs::write("gate/open", "").unwrap();
        running
            .finish()
            .exits(125)
            .prints("unhindered\n")
            .says(&format!("waiting for the CSI driver {DRIVER}"));
        assert_eq!(take_calls(driver), [PUBLISH, UNPUBLISH]);
        assert!(fs::read_to_string("trace").unwrap().contains("Cancelled"));
    });
}

#[test]
fn a_driver_that_needs_the_api_is_named_with_its_last_output() {
    with_driver(|_, driver| {
        let complaint = "unable to load in-cluster configuration, KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT must be defined";
        let failing = driver.manifest(&[], json!({})).replace(
            "        args:",
            &format!("        command: [sh, -c, 'echo {complaint}; exit 1']\n        args:"),
        );
        run(&[failing.into(), inline("true")], &[])
            .exits(125)
            .says("needs the Kubernetes API")
            .says(complaint);
    });
}

#[test]
fn a_driver_that_recovers_is_not_given_up_for_what_it_has_said() {
    with_driver(|_, driver| {
        let script =
            "echo no KUBERNETES_SERVICE_HOST; echo >>/tries/n; [ $(wc -l </tries/n) -gt 3 ]";
        let tries = json!({"volumeMounts": [{"name": "tries", "mountPath": "/tries"}]});
        let init = container("patient", script, tries).to_string();
        let manifest = driver.manifest(&[], json!({}));
        let manifest = manifest
            .replace(
                "      containers:",
                &format!("      initContainers: [{init}]\n      containers:"),
            )
            .replace("      volumes:\n", "      volumes:\n      - {name: tries}\n");
        run(&[manifest.into(), inline("echo ran")], &[])
            .success()
            .prints("ran\n")
            .says("being restarted");
    });
}

#[test]
fn a_pod_that_is_deleted_around_a_crash_is_still_unpublished_and_unstaged() {
    with_driver(|_, driver| {
        for (flags, hangs) in [
            (&["--controller", "--no-mount", "--write-files"][..], UNPUBLISH),
            (&EVERYTHING, "NodeUnstageVolume"),
        ] {
            let node = serve(&[]);
            apply(&[&[deployed(driver, flags)][..], &claimed(FOREVER)].concat());
            ready("test");
            driver.set_fault(hangs, json!({"code": 14}));
            ctl("delete pod/test pvc/data --wait=false");
            eventually("the teardown is stuck", || ctl("get pod test").contains(hangs));
            node.stop(Signal::KILL);
            take_calls(driver);
            driver.clear_fault(hangs);

            let node = serve(&[]);
            ctl("wait --for=delete pod/test pvc/data --timeout=90s");
            let calls = take_calls(driver);
            assert_eq!(
                (calls[0].as_str(), calls.last().unwrap().as_str()),
                (hangs, "DeleteVolume")
            );
            node.stop(Signal::TERM);
            ctl("prune --serve");
        }
    });
}

#[test]
fn a_killed_run_still_gets_its_whole_teardown() {
    with_driver(|_, driver| {
        let mut running = Running::run(
            &[&[deployed(driver, &EVERYTHING)][..], &claimed("echo up; sleep 600")].concat(),
            &[],
        );
        assert_eq!(running.line(), "up");
        running.stop(Signal::KILL);
        mountlet(&["prune"]).success();
        assert_eq!(take_calls(driver), WHOLE_LIFE);
    });
}

#[test]
fn a_failed_republish_keeps_the_volume_and_a_new_driver_pod_carries_on() {
    with_driver(|_, driver| {
        let node = serve(&[]);
        let secret = |text: &str| object("Secret", "login", json!({"stringData": {"key": text}}));
        let user = pod_with(
            FOREVER,
            json!([{"name": "v", "csi": {"driver": DRIVER, "nodePublishSecretRef": {"name": "login"}}}]),
            json!({}),
        );
        apply(&[
            driver.manifest(&["--write-files"], json!({"requiresRepublish": true})).into(),
            secret("one"),
            user,
        ]);
        ready("test");
        driver.set_fault(PUBLISH, json!({"code": 13, "message": "injected"}));
        apply(&[secret("two")]);
        eventually("a republish has failed", || node.stderr().contains("injected"));
        assert_eq!(exec("test", "cat /v/secrets/key"), "one");

        ctl(&format!("delete pods -l app={DRIVER}"));
        driver.clear_fault(PUBLISH);
        eventually("the new content arrives", || exec("test", "cat /v/secrets/key") == "two");
        ctl("delete pod test");
        assert_eq!(take_calls(driver).last().unwrap(), UNPUBLISH);
        node.stop(Signal::TERM);
    });
}

#[test]
fn a_driver_that_mounts_again_is_named_and_its_mounts_do_not_multiply() {
    with_driver(|_, driver| {
        let running = Running::run(
            &[
                driver.manifest(&["--mount-again"], json!({"requiresRepublish": true})).into(),
                inline(FOREVER),
            ],
            &[],
        );
        eventually("it has published three times", || driver.requests(PUBLISH).len() >= 3);
        eventually("one mount is left", || {
            sh("grep -c '~csi/v/mount ' /proc/self/mountinfo") == "1\n"
        });
        running.stop(Signal::INT).says(&format!("driver {DRIVER} mounted"));
    });
}

#[test]
fn a_mount_that_stays_in_the_drivers_container_does_not_start_the_pod() {
    with_driver(|_, driver| {
        let careless =
            driver.manifest(&[], json!({})).replace(", mountPropagation: Bidirectional", "");
        run(&[careless.into(), inline("echo started")], &[])
            .exits(125)
            .prints("")
            .says("stayed inside")
            .says(DRIVER);
        assert_eq!(take_calls(driver).last().unwrap(), UNPUBLISH);
    });
}

#[test]
fn a_mount_that_the_driver_leaves_costs_no_data() {
    with_driver(|_, driver| {
        let mut objects = [
            &[deployed(driver, &["--controller", "--leave-mount"])][..],
            &claimed("echo precious >/v/f"),
        ]
        .concat();
        objects[1]["reclaimPolicy"] = "Retain".into();
        run(&objects, &[]).success().says("but left");
        assert_eq!(sh(&format!("cat {DRIVER}/volumes/*/files/f")), "precious\n");
    });
}

#[test]
fn a_driver_that_never_unpublishes_costs_no_data() {
    with_driver(|_, driver| {
        driver.set_fault(UNPUBLISH, json!({"code": 13, "message": "injected"}));
        let objects =
            [&[deployed(driver, &["--controller"])][..], &claimed("echo precious >/v/f")].concat();
        run(&objects, &["--start-timeout", "6s"]).exits(125).says("giving up").says("injected");
        assert_eq!(sh(&format!("cat {DRIVER}/volumes/*/files/f")), "precious\n");
    });
}
