//! A running `mountlet serve` and its pod `app`, for the tests that break a volume.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::Value;

use crate::mounter::assert_nothing_is_left;
use crate::mounter_fixtures::*;
use crate::sandbox::{MOUNTLET, eventually, mountlet, mountlet_with_input};

pub struct Serve(Child);

impl Serve {
    pub fn start(environment: &[(&str, &str)]) -> Self {
        let mut command = Command::new(MOUNTLET);
        command.arg("serve").envs(environment.iter().copied()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n");
        Self(child)
    }

    pub fn stop(mut self, signal: Signal) {
        Process(self.0.id().cast_signed()).signal(signal);
        self.0.wait().unwrap();
    }

    /// Deletes the pod `app`, after which nothing of its volume may remain.
    pub fn finish(self) {
        mountlet(&["delete", "pod", "app"]).success();
        assert_nothing_is_left();
        assert!(
            !mountlet(&["get", "pods", "-A", "-o", "json"]).success().stdout.contains("mounter")
        );
        self.stop(Signal::TERM);
    }
}

pub fn apply(objects: &[Value]) {
    mountlet_with_input(&["apply", "-f", "-"], &manifest(objects)).success();
}

pub fn events() -> String {
    mountlet(&["describe", "pod", "app"]).success().stdout
}

pub fn delete_mounter_pod() {
    mountlet(&["delete", "pods", "-n", "mountlet-system", "-l", "mountlet.dev/volume"]).success();
}

pub fn await_event(words: &str) {
    eventually(words, || events().contains(words));
}

pub fn start_demanding(changes: Value) -> Demanding {
    apply(&[mounter("m", changes), demanding_pod("app", volume("m", "docs"))]);
    await_ready();
    Demanding::find("app")
}

/// While a container starts, the node has some mounts more.
pub fn await_ready() {
    mountlet(&["wait", "pod/app", "--for=condition=Ready", "--timeout=90s"]).success();
}

pub const SWITCH: &str = "/run/cases/shares/docs/down";

/// Serves only while there is no [`SWITCH`].
pub fn switchable() -> Value {
    scripted("test ! -e $1/down && exec bindfs -f -p a+rwX $1 $MOUNT_POINT")
}

/// Lets a [`switchable`] utility start again. The pod has to come back whole, with its `layout`.
pub fn assert_heals_after_outage(pod: &Demanding, layout: &[String]) {
    fs::remove_file(SWITCH).unwrap();
    await_event("VolumeHealed");
    pod.assert_whole();
    assert_eq!(pod.layout(), layout);
}
