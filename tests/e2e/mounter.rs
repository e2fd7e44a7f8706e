//! Mounters under `mountlet run`.

use std::fs;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::mounter_fixtures::*;
use crate::pods::Running;
use crate::sandbox::{BUSYBOX, MOUNTLET, Output, Sandbox, eventually, mountlet, project, sandbox};
use crate::serve::{apply, ctl, serve};

pub fn with_bindfs(body: impl FnOnce(&Sandbox)) {
    sandbox(|sandbox| {
        sandbox.load_image(BUSYBOX, &[]);
        sandbox.load_image(BINDFS, &["bindfs"]);
        share("docs");
        body(sandbox);
    });
}

pub fn once(volume: Value, script: &str) -> Value {
    let mut pod = pod("test", volume, script);
    pod["spec"]["restartPolicy"] = "Never".into();
    pod
}

pub fn run(sandbox: &Sandbox, objects: &[Value]) -> Output {
    let output = mountlet(&["run", &sandbox.write("objects.yaml", manifest(objects))]);
    assert_nothing_is_left();
    output
}

#[track_caller]
pub fn assert_nothing_is_left() {
    assert_eq!(own_mounts(), [""; 0]);
    let is_ours = |words: &[&str]| {
        words.first() == Some(&"bindfs") || matches!(words.get(1), Some(&"supervise" | &"relay"))
    };
    assert_eq!(Process::all(is_ours), []);
}

fn secret(namespace: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "login", "namespace": namespace},
        "stringData": {"TOKEN": "hunter2", "LD_PRELOAD": "/not/asked/for"}})
}

fn with_secret(mut volume: Value) -> Value {
    volume["csi"]["nodePublishSecretRef"] = json!({"name": "login"});
    volume
}

#[test]
fn the_conformance_case_passes_on_each_runtime_and_on_a_kind_node() {
    with_bindfs(|sandbox| {
        let case = project("tests/conformance/mounter/bindfs.yaml");
        let expected = fs::read_to_string(case.with_extension("expected")).unwrap();
        let node = json!({"role": "control-plane", "extraMounts": [{"hostPath": SHARES, "containerPath": SHARES}]});
        let cluster =
            json!({"kind": "Cluster", "apiVersion": "kind.x-k8s.io/v1alpha4", "nodes": [node]});
        let config = sandbox.write("kind.yaml", cluster.to_string());
        for options in [["--runtime", "runc"], ["--config", &config]] {
            let run =
                mountlet(&[&["run", "--no-prefix", case.to_str().unwrap()], &options[..]].concat());
            assert_eq!(run.success().prints(&expected).stderr, "");
            assert_nothing_is_left();
        }
    });
}

#[test]
fn what_cannot_work_ends_the_run_with_its_cause() {
    with_bindfs(|sandbox| {
        let lost =
            json!([{"name": "shares", "hostPath": {"path": "/run/lost", "type": "Directory"}}]);
        for (changes, (name, share), words) in [
            (json!({}), ("other", "docs"), "Mounter \"other\" not found"),
            (json!({}), ("m", "docs,allow_root"), "must match [a-z]+"),
            (json!({"namespaces": ["team"]}), ("m", "docs"), "closed to namespace default"),
            (json!({}), ("m", "absent"), "Failed to resolve source directory"),
            (json!({"command": ["nonesuch"]}), ("m", "docs"), "cannot run nonesuch"),
            (json!({"command": ["true"]}), ("m", "docs"), "ended (exit status: 0)"),
            (json!({"image": "localhost/absent:test"}), ("m", "docs"), "cannot pull its image"),
            (json!({"volumes": lost}), ("m", "docs"), "hostPath /run/lost"),
        ] {
            run(sandbox, &[mounter("m", changes), once(volume(name, share), "true")])
                .exits(125)
                .says(words);
        }
        let objects = [
            mounter("m", json!({})),
            secret("other"),
            once(with_secret(volume("m", "docs")), "true"),
        ];
        run(sandbox, &objects).exits(125).says("not found in namespace default");
    });
}

#[test]
fn a_utility_gets_its_values_and_secrets_and_no_privilege() {
    with_bindfs(|sandbox| {
        let script = r#"mkdir /tmp/v; {
            echo "$1|$NOTE|$TOKEN|$LD_PRELOAD"; cat $SECRETS_DIR/LD_PRELOAD; echo
            id -u; grep CapBnd /proc/self/status
        } >/tmp/v/seen; exec bindfs -f /tmp/v $MOUNT_POINT"#;
        let changes = json!({
            "command": ["sh", "-c", script, "sh", "$(share)"],
            "parameters": [{"name": "share", "pattern": ".*"}, {"name": "note", "pattern": ".*", "default": "n"}],
            "env": [{"name": "NOTE", "value": "$(note)$(share)"}],
            "secretEnv": ["TOKEN"],
            "runAsUser": 77,
        });
        let value = "a b;$(HOME)$$";
        let look = "cat /data/seen; grep -c ' /data .*ro,nosuid,nodev' /proc/mounts";
        let mut volume = with_secret(volume("m", value));
        volume["csi"]["readOnly"] = true.into();
        let objects = [mounter("m", changes), secret("default"), once(volume, look)];
        run(sandbox, &objects).success().prints(&format!(
            "{value}|n{value}|hunter2|\n/not/asked/for\n77\nCapBnd:\t0000000000000000\n1\n"
        ));

        let leaking =
            merged(scripted("echo bad token $TOKEN; exit 1"), json!({"secretEnv": ["TOKEN"]}));
        let objects = [
            mounter("m", leaking),
            secret("default"),
            once(with_secret(self::volume("m", "docs")), "true"),
        ];
        let said = run(sandbox, &objects).exits(125).says("bad token ***").stderr;
        assert!(!said.contains("hunter2"), "{said}");
    });
}

#[test]
fn a_persistent_volume_can_name_a_mounter() {
    with_bindfs(|sandbox| {
        let size = json!({"storage": "1Gi"});
        let source = merged(volume("m", "docs")["csi"].take(), json!({"volumeHandle": "docs"}));
        let objects = [
            mounter("m", json!({})),
            json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "docs"}, "spec": {
                "capacity": size, "accessModes": ["ReadWriteMany"], "mountOptions": ["noexec"], "csi": source}}),
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "docs"}, "spec": {
                "storageClassName": "", "accessModes": ["ReadWriteMany"], "resources": {"requests": size}}}),
            once(
                json!({"name": "data", "persistentVolumeClaim": {"claimName": "docs"}}),
                "cat /data/greeting; grep -c ' /data .*nosuid,nodev,noexec' /proc/mounts",
            ),
        ];
        run(sandbox, &objects).success().prints("hello\n1\n");
    });
}

#[test]
fn a_privileged_command_mounts_by_itself() {
    with_bindfs(|sandbox| {
        let look =
            "cat /data/greeting; grep ' /data ' /proc/mounts | cut -d' ' -f3,4 | cut -d, -f1-3";
        for (script, kind) in [
            ("bindfs -o suid,dev $1 $MOUNT_POINT", "fuse"),
            (
                "mkdir /m; mount -t tmpfs t /m; cp $1/greeting /m; mount --bind /m $MOUNT_POINT",
                "tmpfs",
            ),
        ] {
            let privileged = mounter("m", merged(scripted(script), json!({"mode": "Privileged"})));
            let run = run(sandbox, &[privileged, once(volume("m", "docs"), look)]);
            run.success().prints(&format!("hello\n{kind} rw,nosuid,nodev\n"));
        }
    });
}

#[test]
fn a_utility_may_flush_for_a_bounded_time() {
    with_bindfs(|sandbox| {
        let writer = once(volume("m", "docs"), "echo last >/data/words");
        run(sandbox, &[mounter("m", write_back()), writer.clone()]).success();
        assert_eq!(fs::read_to_string(format!("{SHARES}/docs/words")).unwrap(), "last\n");

        let failing = scripted("bindfs -f -p a+rwX $1 $MOUNT_POINT; echo upload failed; exit 3");
        let output = run(sandbox, &[mounter("m", failing), writer.clone()]);
        output.exits(125).says("writes may be lost").says("upload failed");

        let endless = mounter("m", scripted("bindfs -f -p a+rwX $1 $MOUNT_POINT; sleep 9999"));
        let file = sandbox.write("endless.yaml", manifest(&[endless, writer]));
        let run = Output::of(
            Command::new(MOUNTLET).args(["run", &file]).env("MOUNTLET_FLUSH_WAIT", "200ms"),
        );
        run.exits(125).says("still running 200ms after the unmount");
        assert_nothing_is_left();
    });
}

#[test]
fn prune_finishes_a_killed_run() {
    with_bindfs(|sandbox| {
        let folder = share("open");
        let file = sandbox.write(
            "objects.yaml",
            manifest(&[mounter("m", json!({})), once(volume("m", "open"), WRITER)]),
        );
        for utility_dies_too in [false, true] {
            let mut run =
                Command::new(MOUNTLET).args(["run", &file]).stderr(Stdio::null()).spawn().unwrap();
            assert_grows(&folder);
            run.kill().unwrap();
            run.wait().unwrap();
            assert_grows(&folder);
            if utility_dies_too {
                Process::bindfs("open").kill();
            }
            mountlet(&["prune"]).success();
            assert_nothing_is_left();
            assert_eq!(fs::read_to_string(folder.join("greeting")).unwrap(), "hello\n");
        }
    });
}

#[test]
fn a_flush_that_fails_while_mountlet_is_down_is_reported_at_its_return() {
    with_bindfs(|sandbox| {
        for (code, is_reported) in [(0, false), (3, true)] {
            let script = format!(
                "bindfs -f -p a+rwX $1 $MOUNT_POINT; touch $1/unmounted
                until rm $1/go 2>/dev/null; do sleep 0.02; done; echo the end; exit {code}"
            );
            let objects = [mounter("m", scripted(&script)), once(volume("m", "docs"), "true")];
            let run = Running::start(&["run", &sandbox.write("objects.yaml", manifest(&objects))]);
            eventually("it flushes", || {
                fs::remove_file(format!("{SHARES}/docs/unmounted")).is_ok()
            });
            run.stop(Signal::KILL);
            fs::write(format!("{SHARES}/docs/go"), "").unwrap();
            eventually("it ends", || {
                Process::all(|words| {
                    words.first() == Some(&"sh") && words.contains(&"/shares/docs")
                })
                .is_empty()
            });
            let said = mountlet(&["prune"]).success().stderr;
            assert_eq!(
                said.contains("writes may be lost") && said.contains("the end"),
                is_reported,
                "{said}"
            );
            assert_nothing_is_left();
        }
    });
}

#[test]
fn deleting_all_pods_at_once_keeps_a_utility_for_the_last_write() {
    with_bindfs(|_| {
        let node = serve(&[]);
        let script = "exec 3>/data/log; trap 'sleep 0.5; echo last >&3; exit' TERM; echo first >&3; sleep 9999 & wait";
        apply(&[mounter("m", json!({})), pod("app", volume("m", "docs"), script)]);
        let log = || fs::read_to_string(format!("{SHARES}/docs/log")).unwrap_or_default();
        eventually("it has written", || log() == "first\n");
        ctl("delete pod --all -A");
        assert_eq!(log(), "first\nlast\n");
        assert_nothing_is_left();
        node.stop(Signal::TERM).success();
    });
}
