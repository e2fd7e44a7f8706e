//! nfs and glusterfs volumes, mounted by a registered mount pod or by the host.
//!
//! GlusterFS is real. NFS needs a kernel that has it, so a script takes the place of `mount`.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::mounter_fixtures::Process;
use crate::pods::{Host, claim, host_path, merged, object, of_claim, pod_with, run, with_busybox};
use crate::sandbox::{Sandbox, eventually, project, sh};
use crate::serve::{FOREVER, apply, ctl, exec, field, ready, serve, try_ctl};

const IMAGE: &str = "localhost/mount-utilities:1";
const SERVER: &str = "10.77.0.1";
const PLUGIN_CONTAINERS: &str = "/var/lib/kubelet/plugin-containers";

pub fn template() -> String {
    fs::read_to_string(project("examples/mount-pod.yaml")).unwrap()
}

/// Serves the volume `v` from the folder `brick`, and loads an image with the client.
fn with_gluster(body: impl FnOnce(&Sandbox)) {
    with_busybox(|sandbox| {
        sandbox.load_recipe("mount-pod");
        sh(&format!(
            "mount -t tmpfs state /var/lib/glusterd; mount -t tmpfs logs /var/log/glusterfs
            ip link add storage type bridge; ip addr add {SERVER}/24 dev storage
            ip link set storage up; glusterd
            gluster --mode=script volume create v {SERVER}:$PWD/brick force
            gluster --mode=script volume start v"
        ));
        body(sandbox);
    });
}

fn hide_from_host(program: &str) {
    sh(&format!("if [ -e /sbin/{program} ]; then mount --bind /dev/null /sbin/{program}; fi"));
}

/// Loads the template's image with scripts for utilities, and takes the host's NFS utility away.
pub fn load_scripts(sandbox: &Sandbox, scripts: &[(&str, &str)]) {
    hide_from_host("mount.nfs");
    let write = |(name, text): &(&str, &str)| sandbox.write(&format!("bin/{name}"), text);
    let files: Vec<String> = scripts.iter().map(write).collect();
    sh("chmod +x bin/*");
    let programs: Vec<&str> = files.iter().map(String::as_str).chain(["tini"]).collect();
    sandbox.load_image(IMAGE, &programs);
}

/// Loads an image whose `mount` makes a tmpfs that holds its command, and whose `umount` logs its.
fn with_recorder(body: impl FnOnce(&Sandbox)) {
    with_busybox(|sandbox| {
        let mount = r#"#!/bin/sh -e
            for target; do :; done
            busybox mount -t tmpfs recorded "$target"
            echo mount "$@" >"$target/command""#;
        let umount = "#!/bin/sh -e\nbusybox umount \"$1\"; echo umount \"$1\" >/proc/1/fd/1";
        load_scripts(sandbox, &[("mount", mount), ("umount", umount)]);
        body(sandbox);
    });
}

fn endpoints() -> Value {
    let subset = json!({"addresses": [{"ip": SERVER}], "ports": [{"port": 1}]});
    object("Endpoints", "gluster", json!({"subsets": [subset]}))
}

fn gluster() -> Value {
    json!({"glusterfs": {"endpoints": "gluster", "path": "v"}})
}

fn nfs(server: &str) -> Value {
    json!({"nfs": {"server": server, "path": "/export"}})
}

/// A pod that has `source` at `/data`.
fn consumer(name: &str, source: Value, script: &str) -> Value {
    let mut pod = pod_with(script, json!([merged(json!({"name": "data"}), source)]), json!({}));
    pod["metadata"]["name"] = name.into();
    pod
}

/// A PersistentVolume `share`, its claim, and a pod that uses it.
fn persistent(source: Value, options: &[&str], script: &str) -> Vec<Value> {
    let spec = json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "mountOptions": options});
    vec![
        object("PersistentVolume", "share", json!({"spec": merged(spec, source)})),
        claim("share", json!({"storageClassName": "", "volumeName": "share"})),
        consumer("test", of_claim("data", "share"), script),
    ]
}

/// The GlusterFS client that serves a pod.
fn client_of(pod: &str) -> Process {
    let log = format!("/{pod}-glusterfs.log");
    Process::wait_for("the client", |words| words.iter().any(|word| word.ends_with(&log)))
}

fn is_on_host(process: Process) -> bool {
    let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/mnt")).unwrap();
    namespace(&process.0.to_string()) == namespace("self")
}

/// Applies the template, and returns its pod's name and its registration for GlusterFS.
fn start_mount_pod() -> (String, PathBuf) {
    apply(&[template().into()]);
    let mut name = String::new();
    eventually("the mount pod is there", || {
        name = ctl("get pods -l app=mount-pod -o name").trim().replace("pod/", "");
        !name.is_empty()
    });
    ready(&name);
    let init = Process::wait_for("tini", |words| words.first() == Some(&"tini"));
    let file = init.path(&format!("{PLUGIN_CONTAINERS}/kubernetes.io~glusterfs.json"));
    eventually("it has registered", || file.exists());
    (name, file)
}

#[test]
fn a_run_mounts_glusterfs_with_a_utility_that_only_the_mount_pod_has() {
    with_gluster(|_| {
        hide_from_host("mount.glusterfs");
        let host = Host::now();
        let writer = consumer("test", gluster(), "echo hello >/data/greeting");
        run(&[endpoints(), writer.clone()], &[])
            .exits(125)
            .says("apply a mount pod that registers for kubernetes.io/glusterfs")
            .says("or install mount.glusterfs");
        run(&[writer.clone(), template().into()], &[]).exits(125).says("\"gluster\" not found");

        let late = template().replace("cd /var", "sleep 1; cd /var");
        let output = run(&[writer, endpoints(), late.into()], &[]).success();
        assert!(!output.stderr.contains("warning"), "{output}");
        assert_eq!(fs::read_to_string("brick/greeting").unwrap(), "hello\n");

        let script =
            "cat /data/greeting; touch /data/new 2>&1; grep -c ' /data .*noexec' /proc/mounts";
        let mut objects = persistent(gluster(), &["ro", "noexec", "log-level=INFO"], script);
        objects.extend([endpoints(), template().into()]);
        run(&objects, &["--no-prefix"])
            .success()
            .prints("hello\ntouch: /data/new: Read-only file system\n1\n");
        host.assert_unchanged();
    });
}

#[test]
fn a_mount_pod_that_serves_is_deleted_only_by_force() {
    with_gluster(|_| {
        hide_from_host("mount.glusterfs");
        let (host, node) = (Host::now(), serve(&[]));
        apply(&[
            endpoints(),
            consumer("one", gluster(), FOREVER),
            consumer("two", gluster(), FOREVER),
        ]);
        eventually("they wait", || ctl("describe pod one").contains("there is no mount pod"));
        let (mount_pod, _) = start_mount_pod();
        ready("one");
        ready("two");
        exec("one", "echo shared >/data/file");

        ctl("delete pod one");
        eventually("its client has been reaped", || {
            let all = exec(&mount_pod, "cat /proc/[0-9]*/status /proc/[0-9]*/cmdline || true");
            all.contains("two-glusterfs.log")
                && !all.contains("one-glusterfs.log")
                && !all.contains("(zombie)")
        });

        // The record of who serves whom outlives the node.
        node.stop(Signal::KILL);
        let node = serve(&[]);
        eventually("the pod is taken up again", || ctl("describe pod two").contains("ready at"));
        for object in [&format!("pod/{mount_pod}"), "daemonset/mount-pod"] {
            try_ctl(&format!("delete {object}")).exits(1).says("two").says("--force");
        }
        let changed =
            template().replace("OnDelete", "RollingUpdate").replace("glusterfs nfs", "glusterfs");
        apply(&[changed.into()]);
        eventually("the update is held", || {
            ctl("describe daemonset/mount-pod").contains("UpdateHeld")
        });
        assert_eq!(exec("two", "cat /data/file"), "shared\n");

        let client = client_of("two");
        ctl("delete daemonset/mount-pod --force");
        client.wait_for_end();
        // The connection ends with the last of the client's threads.
        eventually("the mount is dead", || {
            exec("two", "cat /data/file 2>&1 || true").contains("not connected")
        });
        ctl("delete pod two");
        assert_eq!(fs::read_to_string("brick/file").unwrap(), "shared\n");

        // With nothing to serve, it needs no force.
        start_mount_pod();
        ctl("delete daemonset/mount-pod");
        eventually("no pod is left", || ctl("get pods -o name").is_empty());
        node.stop(Signal::TERM).success();
        host.assert_unchanged();
    });
}

#[test]
fn without_a_good_registration_the_host_mounts() {
    with_gluster(|_| {
        // A pod that could register itself does not wait for itself.
        let volumes =
            json!([merged(json!({"name": "data"}), gluster()), host_path("k", PLUGIN_CONTAINERS)]);
        run(&[endpoints(), pod_with("touch /data/file", volumes, json!({}))], &[]).success();

        let _node = serve(&[]);
        apply(&[endpoints()]);
        let mounts_on_host = |name: &str| {
            apply(&[consumer(name, gluster(), FOREVER)]);
            ready(name);
            exec(name, "test -e /data/file");
            let is_on_host = is_on_host(client_of(name));
            ctl(&format!("delete pod {name}"));
            is_on_host
        };
        let (_, file) = start_mount_pod();
        let good: Value = fs::read_to_string(&file).unwrap().parse().unwrap();
        let with = |changes: Value| merged(good.clone(), changes).to_string();

        let ended = consumer("ended", json!({"emptyDir": {}}), "true");
        apply(&[ended]);
        eventually("its container has stopped", || {
            field("pod/ended", ".status.phase") == "Succeeded"
        });
        let uid = field("pod/ended", ".metadata.uid");

        for (name, content) in [
            ("stale", with(json!({"podUID": uid}))),
            ("gone", with(json!({"podName": "absent"}))),
            ("unknown-container", with(json!({"containerName": "absent"}))),
            ("stopped", with(json!({"podName": "ended", "podUID": uid, "containerName": "test"}))),
            ("incomplete", "{}".to_owned()),
            ("malformed", "{\"podName\": ".to_owned()),
        ] {
            fs::write(&file, content).unwrap();
            assert!(mounts_on_host(name), "{name}");
        }
        fs::remove_file(&file).unwrap();
        assert!(mounts_on_host("missing"));
        fs::write(&file, good.to_string()).unwrap();
        assert!(!mounts_on_host("good"));
    });
}

#[test]
fn a_container_never_starts_on_the_folder_that_a_dead_client_leaves() {
    with_gluster(|_| {
        let _node = serve(&[]);
        start_mount_pod();
        let script = "echo start >>/data/log; until [ -e /dev/stop ]; do sleep 0.05; done";
        let mut pod = consumer("test", gluster(), script);
        pod["spec"]["restartPolicy"] = "Always".into();
        apply(&[endpoints(), pod.clone()]);
        let log = || fs::read_to_string("brick/log").unwrap_or_default();
        eventually("it has started", || log() == "start\n");

        // The other process of that name waits to unmount, as `auto_unmount` asks.
        let clients =
            Process::all(|words| words.iter().any(|it| it.ends_with("test-glusterfs.log")));
        clients.iter().find(|it| !it.proc("status").contains("Threads:\t1\n")).unwrap().kill();
        eventually("the mount is gone", || !sh("cat /proc/mounts").contains("fuse.glusterfs"));
        try_ctl("exec test -- touch /dev/stop");
        eventually("the restart is refused", || ctl("describe pod test").contains("mount is gone"));
        ctl("delete pod test");
        apply(&[pod]);
        eventually("a new pod has the volume", || log() == "start\nstart\n");
    });
}

#[test]
fn the_mount_pod_gets_the_kubelets_commands_for_nfs_and_stops_last() {
    with_recorder(|_| {
        let host = Host::now();
        let show = "cat /data/command";
        let inline = |source| vec![consumer("test", source, show)];
        let read_only = merged(nfs("nfs.example"), json!({"nfs": {"readOnly": true}}));
        let with_options = persistent(nfs("192.0.2.1"), &["nfsvers=4.1", "hard", "hard"], show);
        for (mut objects, arguments, name) in [
            (inline(nfs("nfs.example")), "nfs.example:/export", "data"),
            (inline(nfs("2001:db8::1")), "[2001:db8::1]:/export", "data"),
            (inline(read_only), "-o ro nfs.example:/export", "data"),
            (with_options, "-o hard,nfsvers=4.1 192.0.2.1:/export", "share"),
        ] {
            objects.push(template().into());
            let output = run(&objects, &["--no-prefix", "--verbose"]).success();
            let all = format!("{}{}", output.stdout, output.stderr);
            let target = all.split_whitespace().find(|word| word.contains("~nfs/")).unwrap();
            assert!(target.starts_with("/var/lib/kubelet/pods/"), "{output}");
            assert!(target.ends_with(&format!("/volumes/kubernetes.io~nfs/{name}")), "{output}");
            assert!(all.contains(&format!("mount -t nfs {arguments} {target}\n")), "{output}");
            assert!(all.contains(&format!("umount {target}\n")), "{output}");
        }
        host.assert_unchanged();
    });
}

#[test]
fn what_cannot_be_mounted_is_explained() {
    with_recorder(|_| {
        let (host, pod) = (Host::now(), consumer("test", nfs("nfs.example"), "true"));
        run(std::slice::from_ref(&pod), &[]).exits(125).says("or install mount.nfs");
        let one_way = template().replace("Bidirectional", "HostToContainer");
        run(&[pod, one_way.into()], &[]).exits(125).says("did not reach the node");
        let pod = consumer("test", nfs("--bind"), "true");
        run(&[pod, template().into()], &[]).exits(125).says("would be taken for an option");
        host.assert_unchanged();
    });
}
