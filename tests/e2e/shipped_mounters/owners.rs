//! Who owns a volume's files, and who may use them.

use serde_json::{Value, json};

use super::shipped::{Shipped, with_each};
use super::stores::{self, DOCS, EXT4_IMAGE};
use crate::pods::{merged, with_busybox};
use crate::sandbox::{Output, sh};

fn run_in_group(shipped: &Shipped, group: u32, attributes: Value, script: &str) -> Output {
    let context = json!({"spec": {"securityContext": {"runAsGroup": 1000, "fsGroup": group}}});
    shipped.run(merged(shipped.pod(attributes, script), context))
}

#[test]
fn uid_gid_and_fs_group_set_the_owner() {
    with_each(&["sshfs", "rclone", "s3", "gocryptfs"], shows_the_given_owner);
}

fn shows_the_given_owner(shipped: &Shipped) {
    let own = "cd /data; mkdir -p folder; echo x | tee folder/old >file; chmod 640 file; stat -c %u:%g file folder";
    run_in_group(shipped, 2000, json!({"uid": "1000"}), own)
        .success()
        .prints("1000:2000\n1000:2000\n");
    run_in_group(shipped, 2000, json!({"uid": "1000", "gid": "3000"}), own)
        .success()
        .prints("1000:3000\n1000:3000\n");

    // Without either parameter any user can write, also in another's file and folder.
    let stranger = shipped.pod(json!({}), "cd /data; echo y >>file; echo z >folder/new");
    shipped
        .run(merged(stranger, json!({"spec": {"securityContext": {"runAsUser": 77}}})))
        .success();
    assert_eq!(shipped.stored_file("file") + &shipped.stored_file("folder/new"), "x\ny\nz\n");
    if shipped.name == "gocryptfs" {
        shipped.run_script(json!({"gid": "3000"}), "true").exits(125).says("gid needs uid");
    }
}

#[test]
fn ext4_goes_by_all_groups_of_a_pod() {
    with_busybox(|sandbox| {
        let shipped = Shipped::start(sandbox, "ext4");
        for change in ["mkdir team", "sif team gid 2000", "sif team mode 042770"] {
            sh(&format!("debugfs -w -R '{change}' {EXT4_IMAGE}"));
        }
        let write = "echo x >/data/team/file; stat -c %u:%g /data/team/file";
        run_in_group(&shipped, 2000, json!({}), write).success().prints("1000:1000\n");
        run_in_group(&shipped, 3000, json!({}), write).exits(1).says("Permission denied");
        for forbidden in ["chown 0 team/file", "chmod 777 team", "chown 1000 greeting"] {
            run_in_group(&shipped, 2000, json!({}), &format!("cd /data; {forbidden}"))
                .exits(1)
                .says("Operation not permitted");
        }
    });
}

#[test]
fn read_only_stores_keep_their_modes() {
    with_busybox(|sandbox| {
        stores::make_docs();
        sh(&format!("cd {DOCS}; echo secret >private; chmod 600 private"));
        for name in ["squashfs", "restic"] {
            let shipped = Shipped::start(sandbox, name);
            shipped
                .run_script(json!({}), &format!("cd {}; cat greeting private", shipped.docs()))
                .prints("hello\n")
                .says("Permission denied");
        }
    });
}
