//! The same everyday work on each shipped Mounter, as root and as user 1000. Each piece either
//! works, or fails with an error that the Mounter's page predicts. The store is exact either way.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::shipped::Shipped;
use super::stores::{self, SECRET};
use crate::pods::pod_with;
use crate::sandbox::{Output, Sandbox, eventually, project, sh};

const TOOLS: &str = "localhost/tools:test";
const INPUT: &str = "/run/input";
const USERS: [u32; 2] = [0, 1000];

/// Each script is all that a pod does, in an empty folder. The paths start a process, whose end
/// closes the files that it has inherited, and GNU tar, where the shell would take busybox's.
const WORK: [(&str, &str); 6] = [
    ("redirection", "{ /bin/echo one; /bin/echo two; /bin/echo three; } >report"),
    ("append", "for line in $(seq 5); do echo $line >>log; done"),
    ("tar", "$(which tar) xf $INPUT/tree.tar"),
    ("git", "git clone -q --template= $INPUT/tree.bundle . && git status -s && git diff --quiet"),
    ("rename", "for n in $(seq 10); do seq $n >draft; mv draft same; seq $n >t; mv t n$n; done"),
    ("exit", "cat $INPUT/large >large"),
];

/// Returns the error that the Mounter's page predicts for a piece of work, if it is to fail.
fn predicted(mounter: &str, work: &str, user: u32) -> Option<&'static str> {
    match (mounter, work, user) {
        ("squashfs" | "restic", "second pod", _) => None,
        ("squashfs" | "ext4", "wrong login", _) => Some("Permission denied"),
        ("sshfs", "wrong login", _) => Some("Permission denied (publickey"),
        ("rclone", "wrong login", _) => Some("SignatureDoesNotMatch"),
        ("s3", "wrong login", _) => Some("invalid credentials"),
        ("gocryptfs", "wrong login", _) => Some("Password incorrect"),
        ("restic", "wrong login", _) => Some("wrong password"),
        ("squashfs" | "restic", ..) => Some("Read-only file system"),
        ("ext4", "second pod", _) => Some("in use by another volume"),
        ("sshfs" | "gocryptfs", "tar", 0) => Some("Cannot change ownership"),
        ("s3", "tar", 0) => Some("Cannot change mode"),
        ("s3", "git", 0) => Some("dubious ownership"),
        _ => None,
    }
}

test_each!(does_the_work: squashfs, ext4, sshfs, rclone, s3, gocryptfs, restic);

fn does_the_work(sandbox: &Sandbox, shipped: &Shipped) {
    sandbox.load_image(TOOLS, &["git", "tar"]);
    make_input();
    let listing = shipped.run_example().success().stdout;
    assert_eq!(listing.replace("lost+found\n", ""), "greeting\nloads\nunread\n");
    for user in USERS {
        for (work, script) in WORK {
            write_and_compare(shipped, user, work, script);
        }
        share_with_a_second_pod(shipped, user);
        log_in_wrongly(shipped, user);
    }
}

fn make_input() {
    sh(&format!(
        "mkdir -p {INPUT}/tree/sub; cd {INPUT}/tree; seq 600000 >../large
        for n in 1 200 30000; do seq $n >sub/file-$n; done; echo true >'a name'; : >empty
        tar cf ../tree.tar *; git init -q -b main; git add .
        git -c user.name=test -c user.email=test@example.com commit -qm first
        git bundle create -q ../tree.bundle HEAD main; chmod -R a+rX .."
    ));
}

/// Returns a pod that runs `script` as `user`, and tells the Mounter so if that has a `uid`.
fn pod_of(shipped: &Shipped, user: u32, script: &str) -> Value {
    let has_owners = ["squashfs", "ext4", "restic"].contains(&shipped.name);
    let attributes = if has_owners { json!({}) } else { json!({"uid": user.to_string()}) };
    let volumes =
        json!([shipped.volume(attributes), {"name": "input", "hostPath": {"path": INPUT}}]);
    let script = format!("set -e; INPUT=/input; cd {}; {script}", shipped.docs());
    let mut pod = pod_with(&script, volumes, json!({}));
    pod["spec"]["containers"][0]["image"] = TOOLS.into();
    pod["spec"]["securityContext"] = json!({"runAsUser": user});
    pod
}

/// Asserts that a run has succeeded, or has failed as the Mounter's section of the page says.
#[track_caller]
fn assert_as_predicted(shipped: &Shipped, work: &str, user: u32, output: Output) {
    println!("{work} as {user}");
    let Some(error) = predicted(shipped.name, work, user) else {
        output.success();
        return;
    };
    assert_ne!(output.says(error).code, 0);
    let page = fs::read_to_string(project("mounters/README.md")).unwrap();
    let section = page.split("\n## ").find(|it| it.starts_with(&format!("{}\n", shipped.name)));
    assert!(section.unwrap().contains(error), "the page does not predict {error:?}");
}

fn is_read_only(shipped: &Shipped) -> bool {
    ["squashfs", "restic"].contains(&shipped.name)
}

/// Runs `script` on the volume and on the node's own disk, and compares the store with the latter.
fn write_and_compare(shipped: &Shipped, user: u32, work: &str, script: &str) {
    let folder = format!("{work}-{user}");
    let script = format!("mkdir {folder}; cd {folder}; {script}");
    assert_as_predicted(shipped, work, user, shipped.run(pod_of(shipped, user, &script)));
    if is_read_only(shipped) {
        return;
    }
    sh(&format!("INPUT={INPUT}; {script}"));
    let stored = shipped.stored().join(&folder);
    assert_eq!(checksums(&stored), checksums(folder.as_ref()), "{work} as {user}");
    if work == "git" {
        sh(&format!("cd {}; chown -R 0 .; git fsck --strict", stored.display()));
    }
}

/// Lists each file below `folder` with its checksum, but for what git writes anew in each clone.
fn checksums(folder: &Path) -> String {
    let varying = "-path ./.git/logs -o -path ./.git/index -o -path ./.git/config";
    let find = format!(r"find . \( {varying} \) -prune -o -type f -exec sha256sum {{}} +");
    sh(&format!("cd {}; {find} | sort", folder.display()))
}

/// One pod has read a file. It goes on to see what a second pod makes of it, and what that adds.
fn share_with_a_second_pod(shipped: &Shipped, user: u32) {
    let (name, added) = (format!("shared-{user}"), format!("added-{user}"));
    if is_read_only(shipped) {
        shipped.with_app(json!({}), |_| {
            let second = shipped.run(pod_of(shipped, user, "cat greeting")).prints("hello\n");
            assert_as_predicted(shipped, "second pod", user, second);
        });
        return;
    }
    shipped.run(pod_of(shipped, user, &format!("echo first >{name}"))).success();
    shipped.with_app(json!({}), |app| {
        let read = |name: &str| fs::read_to_string(app.path(&format!("/data/{name}"))).ok();
        assert_eq!((read(&name), read(&added)), (Some("first\n".into()), None));
        let script = format!("echo a-longer-second-version | tee {name} >{added}");
        assert_as_predicted(
            shipped,
            "second pod",
            user,
            shipped.run(pod_of(shipped, user, &script)),
        );
        if predicted(shipped.name, "second pod", user).is_none() {
            let is_new = |name| read(name).is_some_and(|it| it == "a-longer-second-version\n");
            eventually("the first pod reads both files", || is_new(&name) && is_new(&added));
        }
    });
}

/// For an image, that is a mode which shuts the utility's user out.
fn log_in_wrongly(shipped: &Shipped, user: u32) {
    let wrong = match shipped.name {
        "sshfs" => shipped.with_secret("ssh-privatekey", Some(&stores::ssh_key("other"))),
        "rclone" => {
            let config = shipped.secret("rclone.conf").replace(SECRET, "mistaken");
            shipped.with_secret("rclone.conf", Some(&config))
        }
        "s3" => shipped.with_secret("AWS_SECRET_ACCESS_KEY", Some("mistaken")),
        "gocryptfs" => shipped.with_secret("password", Some("mistaken")),
        "restic" => shipped.with_secret("RESTIC_PASSWORD", Some("mistaken")),
        _ => shipped.clone(),
    };
    let chmod =
        |mode| sh(&format!("find /srv/mountlet -maxdepth 2 -type f -exec chmod {mode} {{}} +"));
    chmod("0");
    let output = wrong.run(pod_of(shipped, user, "echo started")).exits(125).prints("");
    assert_as_predicted(shipped, "wrong login", user, output);
    chmod("644");
}
