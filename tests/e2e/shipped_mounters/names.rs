//! Parameters take ordinary names, and no value that could be an option or another store.

use std::fs;

use serde_json::json;

use super::shipped::{Shipped, with_each};
use super::stores::in_s3;

/// Names of one file or folder. The last has what is special to a shell, a URL or an option.
const ORDINARY: [&str; 3] = ["Team Files", ".café=2024", "(R&D) Ann's [v1+2] @home -oro ~50% #1!"];
const NEVER: [&str; 12] = [
    "/etc",
    "..",
    "docs/../..",
    "docs/.. ",
    "．．/other",
    "-oro",
    "docs,ro",
    "other:docs",
    r"docs\..\..",
    "{folder-id}",
    "docs?offset=1",
    "$(MOUNT_POINT)",
];

#[test]
fn each_takes_ordinary_names() {
    with_each(
        &["squashfs", "ext4", "sshfs", "rclone", "s3", "gocryptfs", "restic"],
        takes_ordinary_names,
    );
}

fn takes_ordinary_names(shipped: &Shipped) {
    let (parameter, mut example) = match shipped.name {
        "squashfs" => ("image", "docs.sqfs".to_owned()),
        "ext4" => ("image", "data.img".to_owned()),
        "gocryptfs" => ("folder", "vault".to_owned()),
        "restic" => ("path", "backups".to_owned()),
        _ => ("path", "docs".to_owned()),
    };
    let read = format!("cat {}/greeting", shipped.docs());
    for name in ORDINARY {
        let name =
            if shipped.name == "restic" { name.replace(['%', '#'], "") } else { name.to_owned() };
        let value = if parameter == "path" { format!("{name}/{name}/") } else { name };
        put_under(shipped, &mut example, &value);
        shipped.run_script(json!({parameter: value}), &read).success().prints("hello\n");
    }
    assert_refuses(shipped, parameter, &NEVER);
    match shipped.name {
        "squashfs" | "ext4" | "gocryptfs" => {
            shipped.run_script(json!({parameter: "absent"}), "true").exits(125).says("o such file");
            assert_refuses(shipped, parameter, &["folder/name"]);
        }
        "restic" => assert_refuses(shipped, parameter, &["a/%2e%2e", "a#b"]),
        _ => {
            shipped.run_script(json!({"path": ""}), "cat /data/docs/greeting").prints("hello\n");
            for number in ["uid", "gid", "cacheSeconds"] {
                assert_refuses(shipped, number, &["1,ro", "1 -oro", "root"]);
            }
        }
    }
    match shipped.name {
        "ext4" => assert_refuses(shipped, "access", &["rw,fakeroot"]),
        "s3" => assert_refuses(shipped, "bucket", &["a:/b", "bucket,url=x", "bucket/other"]),
        "sshfs" => {
            shipped.run_script(json!({"user": "first.last"}), &read).prints("hello\n");
            assert_refuses(shipped, "user", &["files@localhost:/", "-oPort=1", "a,b", "a b"]);
        }
        _ => {}
    }
}

/// Makes `greeting` readable under `name`. An image or a vault is moved there from `current`.
fn put_under(shipped: &Shipped, current: &mut String, name: &str) {
    let in_bucket = format!(":s3:example-bucket/{name}");
    match shipped.name {
        "rclone" | "s3" => drop(in_s3(&["copy", "/srv/share/docs/greeting", &in_bucket]).success()),
        "restic" => drop(in_s3(&["copy", "/srv/backups", &in_bucket]).success()),
        "sshfs" => {
            fs::create_dir_all(format!("/srv/share/{name}")).unwrap();
            fs::write(format!("/srv/share/{name}greeting"), "hello\n").unwrap();
        }
        mounter => {
            let path = |name| format!("/srv/mountlet/{mounter}/{name}");
            fs::rename(path(current.as_str()), path(name)).unwrap();
            name.clone_into(current);
        }
    }
}

fn assert_refuses(shipped: &Shipped, parameter: &str, values: &[&str]) {
    for value in values {
        shipped
            .run_script(json!({parameter: value}), "true")
            .exits(125)
            .says(&format!("the parameter {parameter} of Mounter {} must", shipped.name));
    }
}
