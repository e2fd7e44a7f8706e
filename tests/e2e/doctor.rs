//! `mountlet doctor`

use std::fs::{self, File};
use std::os::fd::AsRawFd;

use rustix::mount::MountFlags;
use serde_json::Value;

use crate::explain::Neighbour;
use crate::sandbox::{MOUNTLET, mountlet, sandbox, sh};

/// The checks of one name, a line for each: status, message and fix.
fn doctor(name: &str, arguments: &[&str]) -> String {
    let output = mountlet(&[&["doctor", "-o", "json"], arguments].concat());
    let answer: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
    output.exits((answer["healthy"] == false).into());
    let checks = answer["checks"].as_array().unwrap().iter().filter(|check| check["name"] == name);
    let line = |check: &Value| {
        ["status", "message", "fix"].map(|key| check[key].as_str().unwrap_or("")).join(" | ") + "\n"
    };
    checks.map(line).collect()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "expected {parts:?} in {text}");
}

fn table() -> String {
    fs::read_to_string("/proc/self/mountinfo").unwrap()
}

#[test]
fn tries_everything_and_leaves_no_trace() {
    sandbox(|sandbox| {
        let before = table();
        let text = mountlet(&["doctor"]).stdout;
        for name in ["propagation", "namespace", "shared-mount", "kernel", "fuse", "runtime"] {
            assert_has(&text, &[&format!("ok       {name} ")]);
        }
        assert_eq!(table(), before);
        assert!(!sandbox.root().exists());
        sh(&format!("install {MOUNTLET} /run/mountlet; mount --bind /dev/null /dev/fuse"));
        assert_has(&doctor("fuse", &[]), &["warning", "modprobe fuse"]);
        sh("for name in runc crun; do
                if path=$(PATH=$PATH:/usr/sbin command -v $name); then mount -B /bin/false $path; fi
            done");
        assert_has(&doctor("runtime", &[]), &["problem |", "cannot start a container"]);
        let unprivileged = sh("setpriv --reuid 65534 /run/mountlet doctor || true");
        assert_has(&unprivileged, &["ok       propagation", "were not tried"]);
    });
}

#[test]
fn fixes_only_the_path_that_it_is_given() {
    sandbox(|_| {
        sh("mount --make-rprivate /; mkdir -p '/run/a b/in'; mount -t tmpfs in '/run/a b/in'
            touch '/run/a b/in/file'");
        assert_has(&doctor("propagation", &[]), &["problem | / is private", "--fix /"]);
        mountlet(&["doctor", "--fix", "/run/missing"]).exits(1).says("a path that exists");
        assert!(!table().contains("shared:"));

        let fixed = doctor("propagation", &["--fix", "/run/a b"]);
        assert_has(&fixed, &["fixed", r"/run/a\040b /run/a\040b none rbind,shared"]);
        assert_eq!(table().matches("shared:").count(), 1);
        let _container = Neighbour::new("unchanged", "cd '/run/a b'; mkdir x; mount -t tmpfs x x");
        sh("mountpoint '/run/a b/x'; test -e '/run/a b/in/file'");
        let once = table();
        assert_has(&doctor("propagation", &["--fix", "/run/a b"]), &["ok |"]);
        assert_eq!(table(), once);

        assert_has(&doctor("propagation", &["--fix"]), &["fixed", "at boot"]);
        assert_eq!(table().matches("shared:").count(), once.matches("shared:").count() + 1);
    });
}

#[test]
fn finds_a_runtime_that_is_cut_off() {
    sandbox(|_| {
        let _linked = Neighbour::new("unchanged", "printf containerd >/proc/$$/comm");
        assert_has(&doctor("namespace", &[]), &["ok |"]);
        let apart = Neighbour::new("slave", "printf dockerd >/proc/$$/comm");
        let name = format!("problem | dockerd (pid {})", apart.pid);
        assert_has(&doctor("namespace", &[]), &[&name, "MountFlags"]);
    });
}

/// A FUSE mount whose daemon never answers, and dies when the result is dropped.
fn silent_fuse(path: &str) -> File {
    let device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd());
    let options = std::ffi::CString::new(options).unwrap();
    fs::create_dir(path).unwrap();
    rustix::mount::mount("test", path, "fuse.test", MountFlags::empty(), &*options).unwrap();
    device
}

#[test]
fn tells_dead_from_stalled_and_hangs_on_neither() {
    sandbox(|_| {
        drop(silent_fuse("/run/dead"));
        let _daemon = silent_fuse("/run/stalled");
        let found = doctor("dead-mounts", &[]);
        assert_has(&found, &["problem | /run/dead in the host", "umount --lazy /run/dead"]);
        assert_has(&found, &["warning | /run/stalled in the host", "no answer"]);
        assert_eq!(found.lines().count(), 2);
        mountlet(&["mounts", "/run/dead/below"]).success();
        mountlet(&["explain", "/run/stalled", "--holders"]).success();
        mountlet(&["explain", "/run/stalled/below"]).success().says("does not answer");
    });
}

#[test]
fn names_who_is_behind_a_stack_and_warns_of_the_limit() {
    sandbox(|_| {
        sh("mkdir -p /run/outer/inner /run/rootfs");
        let start = "mount -t tmpfs rootfs /run/rootfs; cd /run/rootfs; mkdir outer
            mount --rbind /run/outer outer; mount --rbind /run/outer/inner outer/inner
            mount --make-rprivate outer/inner";
        sh("mount -t tmpfs t /run/rootfs; mount --make-private /run/rootfs");
        let _bystander = Neighbour::new("unchanged", "");
        (0..3).for_each(|_| drop(Neighbour::new("unchanged", start)));
        let container = Neighbour::new("unchanged", start);
        let culprit =
            format!("they come from /run/rootfs/outer/inner in sh (pid {}) |", container.pid);
        assert_has(
            &doctor("stacks", &[]),
            &["15 mounts are stacked at /run/outer/inner", &culprit],
        );

        assert_has(&doctor("mount-count", &[]), &["ok |"]);
        sh("echo 30 >/run/limit; mount --bind /run/limit /proc/sys/fs/mount-max");
        assert_has(&doctor("mount-count", &[]), &["problem |", "fs.mount-max is 30"]);
    });
}
