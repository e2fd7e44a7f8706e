//! Driving the Kubernetes of `with-cluster`, and mountlet's driver on it.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use mountlet::internal::csi::{Client, wire};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::mounter_fixtures::{Process, manifest, own_mounts};
use crate::sandbox::{Output, Sandbox, eventually, peers, project, sh};

pub const SYSTEM: &str = "kubectl --namespace mountlet-system";

pub struct Cluster<'a>(pub &'a Sandbox);

impl Cluster<'_> {
    /// Gives each node an image of busybox and `program`.
    pub fn import(&self, name: &str, program: &str) {
        sh(&format!(
            "{} {name} image.tar {program}",
            project("tests/reference/make-image").display()
        ));
        self.import_archive("image.tar");
    }

    pub fn import_archive(&self, path: &str) {
        sh(&format!("on-node all ctr --namespace k8s.io images import {path}"));
    }

    pub fn apply(&self, objects: &[Value]) {
        sh(&format!("kubectl apply -f {}", self.0.write("objects.yaml", manifest(objects))));
    }

    pub fn delete(&self, what: &str) {
        sh(&format!("kubectl delete {what} --timeout=90s"));
        self.assert_clean();
    }

    pub fn assert_clean(&self) {
        let folders = Path::new("/var/lib/kubelet/plugins/csi.mountlet.dev/volumes");
        eventually("no mounter pod, mount or folder is left", || {
            own_mounts().is_empty()
                && folders.read_dir().unwrap().next().is_none()
                && sh(&format!("{SYSTEM} get pods --selector mountlet.dev/volume -o name"))
                    .is_empty()
        });
    }

    pub fn await_driver(&self) {
        sh(&format!("{SYSTEM} rollout status daemonset/mountlet-driver --timeout=90s"));
        eventually("the driver has registered", || {
            let log = Output::of(
                Command::new("sh").args(["-c", &format!("{SYSTEM} logs ds/mountlet-driver")]),
            );
            log.stdout.contains("registered with the kubelet")
        });
    }

    fn select_nodes(&self, system: &str) {
        let patch =
            json!({"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/os": system}}}}});
        sh(&format!("{SYSTEM} patch daemonset/mountlet-driver -p '{patch}'"));
    }

    pub fn stop_driver(&self) {
        let driver = Process::wait_for("the driver", |words| words == ["mountlet", "driver"]);
        self.select_nodes("none");
        driver.wait_for_end();
    }

    pub fn start_driver(&self) {
        self.select_nodes("linux");
        self.await_driver();
    }

    pub fn restart_kubelet(&self) {
        let registrations = || {
            sh(&format!("{SYSTEM} logs ds/mountlet-driver || true"))
                .matches("registered with")
                .count()
        };
        let kubelet = Process::wait_for("the kubelet", |words| words.first() == Some(&"kubelet"));
        let (line, before) = (kubelet.proc("cmdline"), registrations());
        kubelet.signal(Signal::TERM);
        kubelet.wait_for_end();
        let mut command = Command::new("kubelet");
        command
            .args(line.split_terminator('\0').skip(1))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        #[expect(clippy::zombie_processes, reason = "it ends with the test's PID namespace")]
        let _kubelet = command.spawn().unwrap();
        eventually("the driver has registered again", || registrations() > before);
    }
}

/// A major version of Helm, which works in the driver's namespace.
#[derive(Clone, Copy)]
pub struct Helm(u8);

impl Helm {
    pub const NEW: Self = Self(4);
    pub const ALL: [Self; 2] = [Self(3), Self::NEW];

    pub fn run(self, arguments: &str) -> Output {
        Output::of(&mut self.command(arguments))
    }

    /// Runs a command that takes the chart as its last argument.
    pub fn on_chart(self, arguments: &str) -> Output {
        Output::of(self.command(arguments).arg(project("deploy/chart")))
    }

    fn command(self, arguments: &str) -> Command {
        let mut helm = Command::new(format!("{}/helm{}/bin/helm", peers(), self.0));
        helm.args(["--namespace", "mountlet-system"]).args(arguments.split(' '));
        helm
    }
}

pub fn events_of(pod: &str) -> String {
    sh(&format!("kubectl get events --field-selector involvedObject.name={pod}"))
}

/// Asks the driver about a pod's only CSI volume, as the kubelet does.
pub fn condition_of(pod: &str) -> wire::VolumeCondition {
    let uid = sh(&format!("kubectl get pod/{pod} -o jsonpath={{.metadata.uid}}"));
    let folder = format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~csi/data");
    let request = wire::NodeGetVolumeStatsRequest {
        volume_id: sh(&format!("jq -j .volumeHandle {folder}/vol_data.json")),
        volume_path: format!("{folder}/mount"),
        ..Default::default()
    };
    let client = Client::new("/var/lib/kubelet/plugins/csi.mountlet.dev/csi.sock".into(), None);
    let call = client.call(request, Duration::from_secs(60));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(call).unwrap().volume_condition.unwrap()
}

pub fn restarts(pod: &str) -> String {
    sh(&format!("kubectl get pod/{pod} -o jsonpath={{.status.containerStatuses[*].restartCount}}"))
}
