//! What the tests of Mounters share, on one machine and on Kubernetes.
//!
//! They run in a PID namespace of their own, so every process that they find is theirs.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::sandbox::{BUSYBOX, eventually, sh};

pub const BINDFS: &str = "localhost/bindfs:test";
pub const SHARES: &str = "/run/cases/shares";
/// The share that most tests use.
pub const DOCS: &str = "/run/cases/shares/docs";

/// Makes a share that holds `greeting` and `sub/inner`, and returns its folder.
pub fn share(name: &str) -> PathBuf {
    let folder = format!("{SHARES}/{name}");
    sh(&format!("mkdir -p {folder}/sub; cd {folder}; echo hello >greeting; echo inner >sub/inner"));
    sh(&format!("chmod -R a+rwX {folder}"));
    folder.into()
}

/// A Mounter that serves a share with bindfs. The fields of `changes` replace those of its spec.
pub fn mounter(name: &str, changes: Value) -> Value {
    let spec = json!({
        "image": BINDFS,
        "command": ["bindfs", "-f", "-p", "a+rwX", "/shares/$(share)", "$(MOUNT_POINT)"],
        "namespaces": ["*"],
        "parameters": [{"name": "share", "pattern": "[a-z]+"}],
        "volumeMounts": [{"name": "shares", "mountPath": "/shares"}],
        "volumes": [{"name": "shares", "hostPath": {"path": SHARES, "type": "Directory"}}],
    });
    let spec = merged(spec, changes);
    json!({"apiVersion": "mountlet.dev/v1alpha1", "kind": "Mounter", "metadata": {"name": name}, "spec": spec})
}

/// The changes to a Mounter that run `script`, with the share's folder as `$1`.
pub fn scripted(script: &str) -> Value {
    json!({"command": ["sh", "-c", script, "sh", "/shares/$(share)"]})
}

/// Keeps what is written to itself, and stores it only some time after the unmount.
pub fn write_back() -> Value {
    scripted("mkdir -p /tmp/c; bindfs -f -p a+rwX /tmp/c $MOUNT_POINT && sleep 1 && cp /tmp/c/* $1")
}

/// Adds a relay to the changes to a Mounter.
pub fn transparent(stored_by: &str, changes: Value) -> Value {
    merged(json!({"healing": "Transparent", "writesStoredBy": stored_by}), changes)
}

pub fn merged(mut object: Value, changes: Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

pub fn volume(mounter: &str, share: &str) -> Value {
    let attributes = json!({"mounter": mounter, "share": share});
    json!({"name": "data", "csi": {"driver": "csi.mountlet.dev", "volumeAttributes": attributes}})
}

/// A pod that passes the `restricted` level, and runs `script` with `volume` at `/data`. Its
/// process is found as `app-NAME`.
pub fn pod(name: &str, volume: Value, script: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "terminationGracePeriodSeconds": 5,
        "securityContext": {"runAsUser": 1000, "runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": "app",
            "image": BUSYBOX,
            "command": ["sh", "-c", script, format!("app-{name}")],
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        }],
        "volumes": [volume],
    }})
}

pub const IDLE: &str = "trap 'exit 0' TERM; sleep 9999 & wait";
/// Appends to one open file, and exits at the first error.
pub const WRITER: &str =
    "trap 'exit 0' TERM; exec 3>>/data/log; while echo line >&3; do sleep 0.02; done; exit 1";

/// A pod that uses its volume in every way: with each propagation, read-only, by subPaths, and with
/// other volumes inside. Its processes are `app-NAME` and `app-NAME-peer`.
pub fn demanding_pod(name: &str, volume: Value) -> Value {
    sh("mkdir -p /run/cases/other; echo other >/run/cases/other/file");
    let container = |name: &str, process: String, mounts: Value| json!({"name": name, "image": BUSYBOX, "command": ["sh", "-c", IDLE, process], "volumeMounts": mounts});
    let plain = json!([
        {"name": "data", "mountPath": "/data"},
        {"name": "scratch", "mountPath": "/data/scratch"},
        {"name": "other", "mountPath": "/data/scratch/other", "readOnly": true},
        {"name": "other", "mountPath": "/data/single", "subPath": "file"},
        {"name": "data", "mountPath": "/data/again", "subPath": "sub"},
        {"name": "data", "mountPath": "/data-ro", "readOnly": true, "mountPropagation": "HostToContainer"},
        {"name": "data", "mountPath": "/data-sub", "subPath": "sub"},
        {"name": "data", "mountPath": "/data-file", "subPath": "greeting"},
    ]);
    let both_ways =
        json!([{"name": "data", "mountPath": "/data", "mountPropagation": "Bidirectional"}]);
    let peer = container("peer", format!("app-{name}-peer"), both_ways);
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "containers": [
            container("app", format!("app-{name}"), plain),
            merged(peer, json!({"securityContext": {"privileged": true}})),
        ],
        "volumes": [
            volume,
            {"name": "scratch", "emptyDir": {}},
            {"name": "other", "hostPath": {"path": "/run/cases/other"}},
        ],
    }})
}

pub struct Demanding {
    pub app: Process,
    pub peer: Process,
}

impl Demanding {
    pub fn find(name: &str) -> Self {
        let (app, peer) = (Process::app(name), Process::app(&format!("{name}-peer")));
        fs::write(app.path("/data/scratch/note"), "kept\n").unwrap();
        Self { app, peer }
    }

    /// Each call has to succeed at the first try.
    #[track_caller]
    pub fn assert_whole(&self) {
        for (path, content) in [
            ("/data/greeting", "hello\n"),
            ("/data/scratch/note", "kept\n"),
            ("/data/scratch/other/file", "other\n"),
            ("/data/single", "other\n"),
            ("/data/again/inner", "inner\n"),
            ("/data-ro/greeting", "hello\n"),
            ("/data-sub/inner", "inner\n"),
            ("/data-file", "hello\n"),
        ] {
            assert_eq!(self.app.read(path), content, "{path}");
        }
        assert_eq!(self.peer.read("/data/greeting"), "hello\n");
        for path in ["/data-ro/new", "/data/scratch/other/new"] {
            let refusal = fs::write(self.app.path(path), "").unwrap_err();
            assert_eq!(refusal.kind(), std::io::ErrorKind::ReadOnlyFilesystem, "{path}");
        }
    }

    pub fn layout(&self) -> Vec<String> {
        [self.app.layout(), self.peer.layout()].concat()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(pub i32);

impl Process {
    /// Lists them as they are now, oldest first. A runtime reports a start just before it executes
    /// the command, so the process of a pod that has become ready has to be waited for.
    pub fn all(is_wanted: impl Fn(&[&str]) -> bool) -> Vec<Self> {
        let matches = |entry: fs::DirEntry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let line = fs::read_to_string(entry.path().join("cmdline")).ok()?;
            is_wanted(&line.split_terminator('\0').collect::<Vec<_>>()).then_some(Self(pid))
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(matches).collect()
    }

    #[track_caller]
    pub fn wait_for(what: &str, is_wanted: impl Fn(&[&str]) -> bool) -> Self {
        let mut found = None;
        eventually(&format!("{what} runs"), || {
            found = Self::all(&is_wanted).first().copied();
            found.is_some()
        });
        found.unwrap()
    }

    #[track_caller]
    pub fn app(name: &str) -> Self {
        let name = format!("app-{name}");
        Self::wait_for(&name, |words| words.first() == Some(&"sh") && words.last() == Some(&&*name))
    }

    #[track_caller]
    pub fn bindfs(share: &str) -> Self {
        let folder = format!("/shares/{share}");
        Self::wait_for("bindfs", |words| {
            words.first() == Some(&"bindfs") && words.contains(&&*folder)
        })
    }

    /// Of the only mounter pod.
    #[track_caller]
    pub fn supervisor() -> Self {
        Self::wait_for("the supervisor", |words| words.get(1) == Some(&"supervise"))
    }

    /// Of the only volume that has one.
    #[track_caller]
    pub fn relay() -> Self {
        Self::wait_for("the relay", |words| words.get(1) == Some(&"relay"))
    }

    pub fn signal(self, signal: Signal) {
        kill_process(Pid::from_raw(self.0).unwrap(), signal).unwrap();
    }

    /// Returns once it can answer nothing any more.
    pub fn kill(self) {
        self.signal(Signal::KILL);
        self.wait_for_end();
    }

    pub fn wait_for_end(self) {
        eventually("the process has ended", || !self.is_running());
    }

    pub fn is_running(self) -> bool {
        // A thread that outlives the first can still take a FUSE request, which then fails with EIO.
        let mut threads =
            fs::read_dir(format!("/proc/{}/task", self.0)).into_iter().flatten().flatten();
        threads.any(|it| fs::read(it.path().join("cmdline")).is_ok_and(|line| !line.is_empty()))
    }

    /// Leads through the process's own mounts.
    pub fn path(self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.0).into()
    }

    #[track_caller]
    pub fn read(self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    pub fn proc(self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.0)).unwrap()
    }

    /// The mounts at `/data*`, without the numbers that a healing changes.
    pub fn layout(self) -> Vec<String> {
        let describe = |line: &str| {
            let fields: Vec<&str> = line.split(' ').collect();
            let tags: Vec<_> =
                ["shared:", "master:"].into_iter().filter(|it| line.contains(it)).collect();
            let entry = format!("{} {} {} {tags:?}", fields[4], fields[3], &fields[5][..2]);
            fields[4].starts_with("/data").then_some(entry)
        };
        let mut layout: Vec<String> = self.proc("mountinfo").lines().filter_map(describe).collect();
        layout.sort();
        layout
    }
}

/// The lines of this namespace's mount table that belong to Mounters.
pub fn own_mounts() -> Vec<String> {
    let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let is_own = |line: &&str| line.contains("csi.mountlet.dev") || line.contains(" - fuse.");
    table.lines().filter(is_own).map(String::from).collect()
}

/// Waits until a [`WRITER`] has added some more lines.
#[track_caller]
pub fn assert_grows(share: &Path) {
    let length = || share.join("log").metadata().map_or(0, |status| status.len());
    let before = length();
    eventually("the application writes on", || length() > before + 20);
}

/// A stream of JSON objects is a manifest.
pub fn manifest(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{object}\n")).collect()
}

/// The changes to a Mounter for each way of healing.
pub fn each_healing() -> [Value; 2] {
    [json!({}), transparent("Write", json!({}))]
}

/// A file system on the node, over a share. It stands for a server, and hangs while it is stopped.
pub struct Server {
    pub process: Process,
    folder: PathBuf,
}

impl Server {
    pub fn start(name: &str) -> Self {
        let (store, folder) = (share("store"), share(name));
        let (source, point) = (store.display(), folder.display());
        sh(&format!("/usr/bin/bindfs -o nonempty,attr_timeout=0,entry_timeout=0 {source} {point}"));
        let process =
            Process::wait_for("the server", |words| words.first() == Some(&"/usr/bin/bindfs"));
        Self { process, folder }
    }

    pub fn stop(self) {
        self.process.signal(Signal::CONT);
        sh(&format!("umount --lazy {}", self.folder.display()));
        self.process.wait_for_end();
    }
}

/// Opens a file again and again, after [`start_readers`]. Until then a server can be stopped with
/// no file open, which would leave a utility that cannot be killed.
pub const READER: &str = "trap 'exit 0' TERM; until [ -e /tmp/read ]; do sleep 0.02; done; \
    while :; do cat /data/greeting >/dev/null; sleep 0.05; done";

/// Starts the [`READER`] of each of `count` containers.
pub fn start_readers(count: usize) {
    let is_reader = |words: &[&str]| words.iter().any(|word| word.ends_with(READER));
    // One may be the shell's child, which is gone or finds the file there.
    let start = |reader: &Process| fs::File::create_new(reader.path("/tmp/read")).is_ok();
    let mut started = 0;
    eventually("each reader is started", || {
        started += Process::all(is_reader).into_iter().filter(start).count();
        started == count
    });
}

/// Waits until a thread of some process with this name waits for a FUSE server.
pub fn await_call_of(program: &str) {
    let script =
        format!("cat $(pgrep -x {program} | sed 's|.*|/proc/&/task/*/wchan|') /dev/null || true");
    eventually("a call waits", || sh(&script).contains("request_wait_answer"));
}
