//! `mountlet explain`. Each prediction is checked by then making the mount.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::mounter_fixtures::Process;
use crate::sandbox::{BUSYBOX, MOUNTLET, Output, mountlet, project, rerun_under, sandbox, sh};

/// A process in a mount namespace of its own.
pub struct Neighbour {
    pub pid: String,
    child: Child,
}

impl Neighbour {
    pub fn new(propagation: &str, setup: &str) -> Self {
        Self::within("1", propagation, setup)
    }

    /// Starts from a copy of the namespace of process `parent`.
    pub fn within(parent: &str, propagation: &str, setup: &str) -> Self {
        let mut child = Command::new("nsenter")
            .args(["-t", parent, "-m", "unshare", "--mount", "--propagation", propagation])
            .args(["sh", "-ec", &format!("{setup}\necho ready; read -r _")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
        assert_eq!(line.unwrap().unwrap(), "ready");
        Self { pid: child.id().to_string(), child }
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

fn explain(arguments: &[&str]) -> Value {
    let output = mountlet(&[&["explain", "-o", "json"], arguments].concat());
    let answer: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
    output.exits((answer["reaches"] == false).into());
    answer
}

/// Holds `explain` against a real mount at `path`, in every namespace of the machine.
fn assert_predicts(pid: &str, path: &str, places: usize) {
    let namespace = |pid: &str| std::fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
    let place = |it: &Value| {
        (namespace(&it["in"]["pid"].to_string()), it["path"].as_str().unwrap().to_owned())
    };
    let answer = explain(&[path, "--pid", pid]);
    let mut predicted: BTreeSet<_> =
        answer["appears"].as_array().unwrap().iter().map(place).collect();
    predicted.insert((namespace(pid), path.to_owned()));

    sh(&format!("nsenter -t {pid} -m sh -ec 'mkdir -p {path}; mount -t tmpfs probe {path}'"));
    let found = sh("grep -s ' tmpfs probe ' /proc/[0-9]*/mountinfo || true");
    let real = found.lines().map(|line| {
        (namespace(line.split('/').nth(2).unwrap()), line.split(' ').nth(4).unwrap().to_owned())
    });
    assert_eq!(predicted, real.filter(|(namespace, _)| namespace.is_some()).collect());
    assert_eq!(predicted.len(), places, "{predicted:?}");
    sh(&format!("nsenter -t {pid} -m umount {path}"));
}

/// Asserts that there is one stop, and that its place, reason and fix hold these words.
#[track_caller]
fn assert_stops(from: &str, path: &str, to: &str, words: [&str; 3]) {
    let answer = explain(&[path, "--pid", from, "--to", to]);
    assert!(answer["reaches"] == false && answer["stops"][1].is_null(), "{answer:#}");
    for (key, words) in ["at", "reason", "fix"].into_iter().zip(words) {
        assert!(answer["stops"][0][key].as_str().unwrap().contains(words), "{answer:#}");
    }
}

#[test]
fn names_the_hop_where_a_mount_stops() {
    sandbox(|sandbox| {
        let peer = Neighbour::new("unchanged", "");
        let private = Neighbour::new("private", "");
        // As a kind node with an extra mount that is HostToContainer, and a pod on it.
        let node = Neighbour::new("slave", "mount --make-rshared /");
        let pod = Neighbour::within(&node.pid, "unchanged", "");
        let in_node = format!("/run in sh (pid {})", node.pid);
        assert_predicts("1", "/run/a", 4);
        assert_predicts(&pod.pid, "/run/a", 2);
        assert_predicts(&private.pid, "/run/a", 1);
        sh("ln -s /run /run/link");
        assert_eq!(explain(&["/run/link/a", "--to", &pod.pid])["appears"][0]["path"], "/run/a");
        assert_eq!(explain(&["/run/a", "--to", "1"])["reaches"], true);

        assert_stops(&pod.pid, "/run/a", &peer.pid, [&in_node, "sends nothing back", "shared"]);
        assert_stops("1", "/run/a", &private.pid, [&private.pid, "receives nothing", "slave"]);
        assert_stops(&private.pid, "/run/a", "1", [&private.pid, "sends nothing", "shared"]);

        sh("mkdir /run/late; mount -t tmpfs late /run/late");
        assert_stops("1", "/run/late/a", &private.pid, ["/run in", "receives nothing", "slave"]);
        let covered = Neighbour::new("slave", "mount -t tmpfs cover /run/late");
        assert_stops("1", "/run/late/a", &covered.pid, ["/run/late in", "covers it", "remove"]);
        sh("mount --make-private /run/late");
        assert_stops("1", "/run/late/a", &peer.pid, ["the host", "private", "--fix /run/late"]);

        mountlet(&["explain", "/", "--to", "99999"]).exits(1).says("process 99999");
        assert!(!sandbox.root().exists());
    });
}

#[test]
fn lists_who_keeps_a_file_system_busy() {
    sandbox(|_| {
        sh("mkdir /run/disk; mount -t tmpfs disk /run/disk; touch /run/disk/file");
        let _innocent = Neighbour::new("slave", "");
        assert!(mountlet(&["explain", "/run/disk", "--holders"]).stdout.starts_with("No process"));
        let copy = Neighbour::new("private", "");
        let reader = Neighbour::new("slave", "cd /run/disk; exec 3<file");
        let text = mountlet(&["explain", "/run/disk/file", "--holders"]).success().stdout;
        let expected = format!(
            "  sh (pid {})\n    keeps a mount that an unmount here would leave, at /run/disk\n  \
             sh (pid {})\n    works in /run/disk\n    has open /run/disk/file\n",
            copy.pid, reader.pid
        );
        assert_eq!(text.split_once('\n').unwrap().1, expected);
    });
}

#[test]
fn a_bound_socket_keeps_its_file_system_busy() {
    sandbox(|_| {
        sh("mkdir /run/disk; mount -t tmpfs disk /run/disk");
        let listen = |path| std::os::unix::net::UnixListener::bind(path).unwrap();
        let (socket, _elsewhere) = (listen("/run/disk/old"), listen("/run/other"));
        sh("mv /run/disk/old /run/disk/socket; ! umount /run/disk");
        let holders = || explain(&["/run/disk", "--holders"])["holders"].clone();
        let expected = json!([{"how": "has a socket at", "path": "/run/disk/socket"}]);
        assert_eq!(holders()[0]["holds"], expected);
        drop(socket);
        assert_eq!(holders(), json!([]));
        sh("umount /run/disk");
    });
}

#[test]
fn finds_the_copy_that_keeps_a_disk_from_detaching() {
    sandbox(|_| {
        sh("mkdir /run/store /run/disk; mount -t tmpfs store /run/store; truncate -s 4M /run/store/i
            mkfs.ext4 -q /run/store/i; mount -o loop /run/store/i /run/disk");
        let disk = sh("findmnt -no SOURCE /run/disk");
        assert_eq!(explain(&["/run/store", "--holders"])["loopDevices"], json!([disk.trim()]));
        let agent = Neighbour::new("private", "");
        sh("umount /run/disk");
        let expected = format!("  sh (pid {})\n    has it mounted at /run/disk\n", agent.pid);
        for path in ["/run/disk", disk.trim()] {
            let text = mountlet(&["explain", path, "--holders"]).success().stdout;
            assert_eq!(text.split_once('\n').unwrap().1, expected);
        }
    });
}

fn pod(name: &str, propagation: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": {
            "containers": [{
                "name": "main", "image": BUSYBOX,
                "command": ["sh", "-c", format!("sleep 600; : pod-{name}")],
                "securityContext": {"privileged": true},
                "volumeMounts": [{"name": "v", "mountPath": "/v", "mountPropagation": propagation}],
            }],
            "volumes": [{"name": "v", "hostPath": {"path": "/run/v", "type": "DirectoryOrCreate"}}],
        },
    })
}

/// Waits for the process of a [`pod`].
fn pid_of(name: &str) -> String {
    let mark = format!(": pod-{name}");
    Process::wait_for(name, |words| words.last().is_some_and(|it| it.ends_with(&mark)))
        .0
        .to_string()
}

#[test]
fn is_right_about_pods_of_a_real_kubelet() {
    rerun_under(&[project("tests/reference/with-cluster").to_str().unwrap()], |sandbox| {
        let modes = [("both", "Bidirectional"), ("in", "HostToContainer"), ("none", "None")];
        let pods = modes.map(|(name, mode)| pod(name, mode).to_string()).join("\n---\n");
        sandbox.write("pods.yaml", pods);
        sh("kubectl apply -f pods.yaml
            kubectl wait --for=condition=Ready pod --all --timeout=180s");
        let [both, inward, none] = modes.map(|(name, _)| pid_of(name));

        assert_predicts("1", "/run/v/a", 3);
        assert_predicts(&both, "/v/a", 3);
        assert_predicts(&inward, "/v/a", 1);
        assert_predicts(&none, "/v/a", 1);
        assert_eq!(explain(&["/v/a", "--pid", &both, "--to", &inward])["reaches"], true);
        let at = "/v in pod default/none, container main (containerd";
        assert_stops(&both, "/v/a", &none, [at, "private", "mountPropagation: HostToContainer"]);
        let at = "/v in pod default/in, container main";
        assert_stops(&inward, "/v/a", &both, [at, "slave", "mountPropagation: Bidirectional"]);
        assert_stops(&none, "/tmp/a", "1", ["/ in pod default/none", "", "container's own root"]);
        assert_stops("1", "/run/other", &both, ["default/both", "none of its mounts", "volume"]);
    });
}

#[test]
fn names_a_pod_of_mountlet_whose_run_shows_the_findings() {
    sandbox(|sandbox| {
        sandbox.load_image(BUSYBOX, &[]);
        let mut agent = pod("agent", "None");
        agent["spec"]["volumes"][0]["hostPath"]["path"] = "/".into();
        agent["spec"]["terminationGracePeriodSeconds"] = 0.into();
        sandbox.write("pod.yaml", agent.to_string());
        let mut run = Command::new(MOUNTLET);
        let run = run.args(["run", "pod.yaml"]).stderr(Stdio::piped()).spawn().unwrap();
        let at = "/v/run in pod agent, container main (mountlet";
        assert_stops("1", "/run/a", &pid_of("agent"), [at, "private", "HostToContainer"]);
        sh(&format!("kill -INT {}", run.id()));
        Output::from(run.wait_with_output().unwrap()).says("[pins-volumes]");
    });
}

#[test]
fn names_a_podman_container() {
    rerun_under(&[project("tests/reference/with-podman").to_str().unwrap()], |_| {
        let pid = sh(&format!(
            "mkdir /run/v; podman run -d --name web --network host -v /run/v:/v {} sleep 600 >&2
            podman inspect --format '{{{{.State.Pid}}}}' web",
            BUSYBOX
        ));
        assert_stops("1", "/run/v/a", pid.trim(), ["/v in container web (podman", "", ":rslave"]);
        sh("podman rm --force --time 0 web");
    });
}
