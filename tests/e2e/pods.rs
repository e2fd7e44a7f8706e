//! Helpers for tests that run pods.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::OnceLock;

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use serde_json::{Value, json};

use crate::sandbox::{
    BUSYBOX, Output, Sandbox, command, eventually, mountlet_with_input, sandbox, sh,
};

pub fn with_busybox(body: impl FnOnce(&Sandbox)) {
    sandbox(|sandbox| {
        sandbox.load_image(BUSYBOX, &[]);
        body(sandbox);
    });
}

/// A busybox container that runs a script, with the fields of `more` added.
pub fn container(name: &str, script: &str, more: Value) -> Value {
    merged(
        json!({"name": name, "image": BUSYBOX, "command": ["sh", "-c", script.replace("$$", "$$$$")]}),
        more,
    )
}

/// A pod that is not restarted, and that gets one second to stop.
pub fn pod(name: &str, containers: &[Value], more: Value) -> Value {
    let spec = json!({"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": containers});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": merged(spec, more)})
}

/// A pod `test` whose container `test` has each volume at `/NAME`, with `mount` added to the first.
pub fn pod_with(script: &str, volumes: Value, mount: Value) -> Value {
    let privileged = mount["mountPropagation"] == "Bidirectional";
    let at_its_name = |volume: &Value| json!({"name": volume["name"], "mountPath": format!("/{}", volume["name"].as_str().unwrap())});
    let mut mounts: Vec<Value> = volumes.as_array().unwrap().iter().map(at_its_name).collect();
    mounts[0] = merged(mounts[0].clone(), mount);
    let more = json!({"volumeMounts": mounts, "securityContext": {"privileged": privileged}});
    pod("test", &[container("test", script, more)], json!({"volumes": volumes}))
}

/// A pod whose container `c` runs `script` once the file `gate/open` exists in the working folder.
pub fn gated(name: &str, script: &str) -> Value {
    let script = format!("until [ -e /gate/open ]; do sleep 0.02; done; {script}");
    let mounts = json!({"volumeMounts": [{"name": "gate", "mountPath": "/gate"}]});
    fs::create_dir_all("gate").unwrap();
    let volumes = [host_path("gate", std::path::absolute("gate").unwrap())];
    pod(name, &[container("c", &script, mounts)], json!({"volumes": volumes}))
}

/// A workload of `kind` whose pods are like `pod`.
pub fn workload(kind: &str, pod: &Value, more: Value) -> Value {
    let (name, mut spec) = (&pod["metadata"]["name"], pod["spec"].clone());
    let labels = json!({"app": name});
    if kind == "Job" {
        let spec = merged(json!({"template": {"spec": spec}}), more);
        return json!({"apiVersion": "batch/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    }
    spec["restartPolicy"] = "Always".into();
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": merged(spec, more)})
}

pub fn object(kind: &str, name: &str, fields: Value) -> Value {
    let version = match kind {
        "StorageClass" | "CSIDriver" => "storage.k8s.io/v1",
        _ if kind.starts_with("VolumeSnapshot") => "snapshot.storage.k8s.io/v1",
        _ => "v1",
    };
    merged(json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}}), fields)
}

pub fn claim(name: &str, more: Value) -> Value {
    let spec =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "8Mi"}}});
    object("PersistentVolumeClaim", name, json!({"spec": merged(spec, more)}))
}

pub fn host_path(name: &str, path: impl AsRef<std::path::Path>) -> Value {
    json!({"name": name, "hostPath": {"path": path.as_ref(), "type": "DirectoryOrCreate"}})
}

pub fn of_claim(name: &str, claim: &str) -> Value {
    json!({"name": name, "persistentVolumeClaim": {"claimName": claim}})
}

pub fn merged(mut base: Value, more: Value) -> Value {
    for (key, value) in more.as_object().unwrap() {
        base[key] = if base[key].is_object() && value.is_object() {
            merged(base[key].take(), value.clone())
        } else {
            value.clone()
        };
    }
    base
}

/// A string stands for itself, so that YAML can be among the objects.
pub fn yaml(objects: &[Value]) -> String {
    objects
        .iter()
        .map(|object| {
            format!("---\n{}\n", object.as_str().map_or(object.to_string(), String::from))
        })
        .collect()
}

/// Runs objects to their end, with loopback only unless `options` say otherwise.
pub fn run(objects: &[Value], options: &[&str]) -> Output {
    mountlet_with_input(&run_arguments("-", options), &yaml(objects))
}

/// Returns the command that [`run`] would run, with the objects in a file.
pub fn run_command(objects: &[Value], options: &[&str]) -> Command {
    let (_, file) = tempfile::NamedTempFile::new_in(".").unwrap().keep().unwrap();
    fs::write(&file, yaml(objects)).unwrap();
    let mut command = command();
    command.args(run_arguments(file.to_str().unwrap(), options));
    command
}

/// The runtime of all later runs in this sandbox.
pub static RUNTIME: OnceLock<String> = OnceLock::new();

fn run_arguments<'a>(file: &'a str, options: &[&'a str]) -> Vec<&'a str> {
    let network: &[&str] =
        if options.contains(&"--network") { &[] } else { &["--network", "none"] };
    let runtime = RUNTIME.get().map(|program| vec!["--runtime", program]).unwrap_or_default();
    [&["run", file], network, &runtime, options].concat()
}

/// A mountlet in the background. Its stderr goes to a file.
pub struct Running {
    child: Child,
    stdout: BufReader<ChildStdout>,
    stderr: tempfile::NamedTempFile,
}

impl Running {
    pub fn start(arguments: &[&str]) -> Self {
        Self::spawn(command().args(arguments))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let stderr = tempfile::NamedTempFile::new_in(".").unwrap();
        let mut child =
            command.stdout(Stdio::piped()).stderr(stderr.reopen().unwrap()).spawn().unwrap();
        Self { stdout: BufReader::new(child.stdout.take().unwrap()), child, stderr }
    }

    pub fn run(objects: &[Value], options: &[&str]) -> Self {
        Self::spawn(&mut run_command(objects, &[&["--no-prefix"], options].concat()))
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(
            self.stdout.read_line(&mut line).unwrap() > 0,
            "it ended early:\n{}",
            self.stderr()
        );
        line.trim_end().to_owned()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(self.stderr.path()).unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Lets it open only `spare` more descriptors, or with `None` as many as it may.
    pub fn limit_descriptors(&self, spare: Option<usize>) {
        let open = || fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count();
        let maximum = getrlimit(Resource::Nofile).maximum;
        let limit = Rlimit { current: spare.map(|it| (open() + it) as u64).or(maximum), maximum };
        prlimit(Pid::from_raw(self.pid().cast_signed()), Resource::Nofile, limit).unwrap();
    }

    pub fn signal(&self, signal: Signal) -> &Self {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self
    }

    pub fn finish(mut self) -> Output {
        let stdout = std::io::read_to_string(&mut self.stdout).unwrap();
        Output {
            code: self.child.wait().unwrap().code().unwrap_or(-1),
            stdout,
            stderr: self.stderr(),
        }
    }

    pub fn stop(self, signal: Signal) -> Output {
        self.signal(signal);
        self.finish()
    }
}

/// What a node must leave as it found it.
#[derive(Debug, PartialEq)]
pub struct Host {
    mounts: BTreeSet<String>,
    processes: BTreeSet<String>,
    interfaces: String,
    runs: Vec<String>,
}

impl Host {
    pub fn now() -> Self {
        let names = |folder: &str| {
            fs::read_dir(folder)
                .into_iter()
                .flatten()
                .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        };
        let command = |pid: String| {
            Some(format!("{pid} {}", fs::read_to_string(format!("/proc/{pid}/comm")).ok()?))
        };
        Self {
            interfaces: sh("ip -o link | cut -d: -f2"),
            mounts: fs::read_to_string("/proc/self/mountinfo")
                .unwrap()
                .lines()
                .map(String::from)
                .collect(),
            processes: names("/proc")
                .filter(|name| name.parse::<u32>().is_ok())
                .filter_map(command)
                .collect(),
            runs: names("root/nodes").filter(|name| name.starts_with("run-")).collect(),
        }
    }

    #[track_caller]
    pub fn assert_unchanged(&self) {
        let now = Self::now();
        let changed: Vec<_> = now.mounts.symmetric_difference(&self.mounts).collect();
        assert!(changed.is_empty(), "these mounts came or went: {changed:#?}");
        assert_eq!((&now.interfaces, &now.runs), (&self.interfaces, &self.runs));
        // PID 1 may not have reaped an orphan yet.
        eventually("no process is left", || Self::now().processes.is_subset(&self.processes));
    }
}

#[track_caller]
pub fn assert_no_cgroup(pod_uid: &str) {
    assert_eq!(pod_uid.len(), 36);
    assert_eq!(
        sh(&format!("find /sys/fs/cgroup -maxdepth 3 -name '*{pod_uid}*' 2>/dev/null || true")),
        ""
    );
}

pub fn uid_variable() -> Value {
    json!([{"name": "UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}])
}
