//! A key or a config as people paste it into a Secret works, or the error names the cause.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use serde_json::json;

use super::shipped::{Shipped, with_each};
use super::stores::{ssh_key, start_sshd};
use crate::pods::with_busybox;
use crate::sandbox::sh;

fn keys_of(shipped: &Shipped) -> &'static [&'static str] {
    match shipped.name {
        "sshfs" => &["ssh-privatekey"],
        "rclone" => &["rclone.conf"],
        "s3" => &["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"],
        "gocryptfs" => &["password"],
        _ => &["RESTIC_PASSWORD", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"],
    }
}

/// The ways in which editors and shells change a value.
const PASTES: [fn(&str) -> String; 3] = [
    |value| value.trim_end().to_owned(),
    |value| format!("\u{feff}{}\r\n", value.replace('\n', "\r\n")),
    |value| format!("\n  {} \n\n", value.replace('\n', " \n  ")),
];

#[test]
fn pasted_values_work_or_name_the_cause() {
    with_each(&["sshfs", "rclone", "s3", "gocryptfs", "restic"], takes_pasted_secrets);
}

fn takes_pasted_secrets(shipped: &Shipped) {
    for paste in PASTES {
        let change = |changed: Shipped, key: &&str| {
            changed.with_secret(key, Some(&paste(&shipped.secret(key))))
        };
        let pasted = keys_of(shipped).iter().fold(shipped.clone(), change);
        pasted.run_example().success().prints("greeting\nloads\nunread\n");
    }
    for key in keys_of(shipped) {
        // An empty Secret would hide that a key is merely misspelt.
        let misspelt = shipped.with_secret("other", Some("value")).with_secret(key, None);
        let cause = if shipped.name == "sshfs" { "is missing" } else { "has no key" };
        misspelt.run_example().exits(125).says(key).says(cause);
    }
    match shipped.name {
        "sshfs" => names_what_is_wrong_with_a_key(shipped),
        "rclone" => names_what_is_wrong_with_a_config(shipped),
        _ => {}
    }
}

fn names_what_is_wrong_with_a_key(shipped: &Shipped) {
    sh("cd /run/ssh; ssh-keygen -qt ed25519 -N passphrase -f locked
        ssh-keygen -qt ecdsa -m PEM -N passphrase -f locked-pem
        ssh-keygen -qt ecdsa -m PEM -N '' -f pem; cat pem.pub >>/srv/authorized");
    shipped.with_secret("ssh-privatekey", Some(&ssh_key("pem"))).run_example().success();
    for (key, cause) in [
        (ssh_key("user.pub"), "is a public key"),
        (ssh_key("locked"), "has a passphrase"),
        (ssh_key("locked-pem"), "has a passphrase"),
        (ssh_key("user").replace('\n', " "), "has lost its line breaks"),
        (sh("base64 /run/ssh/user"), "is not a private key"),
    ] {
        shipped.with_secret("ssh-privatekey", Some(&key)).run_example().exits(125).says(cause);
    }
    let impostor = format!("127.0.0.1 {}", ssh_key("other.pub"));
    let output = shipped.with_setting("known_hosts", &impostor).run_example();
    output.exits(125).says("Host key verification failed");
}

fn names_what_is_wrong_with_a_config(shipped: &Shipped) {
    let config = shipped.secret("rclone.conf");
    for (from, to, cause) in [
        ("[share]", "[mine]", "defines no remote [share]"),
        ("example-bucket", "absent-bucket", "directory not found"),
    ] {
        let changed = shipped.with_secret("rclone.conf", Some(&config.replace(from, to)));
        changed.run_example().exits(125).says(cause);
    }
}

/// The S3 server has no temporary logins, so one that refuses all takes its place.
#[test]
fn session_tokens_reach_the_server() {
    with_busybox(|sandbox| {
        let listener = TcpListener::bind("127.0.0.1:8400").unwrap();
        let (sender, requests) = mpsc::channel::<Vec<String>>();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head = lines.take_while(|line| !line.is_empty());
                sender.send(head.map(|line| line.to_lowercase()).collect()).unwrap();
                let refusal = "HTTP/1.1 403 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
                stream.write_all(refusal.as_bytes()).unwrap();
            }
        });
        for (name, key, value) in [
            ("s3", "url", "http://127.0.0.1:8400"),
            ("restic", "repository", "s3:http://127.0.0.1:8400/bucket"),
        ] {
            let shipped = Shipped::start(sandbox, name).with_setting(key, value);
            shipped.with_secret("AWS_SESSION_TOKEN", Some("a-token\n")).run_example().exits(125);
            let heads: Vec<_> = requests.try_iter().collect();
            let header = "x-amz-security-token: a-token".to_owned();
            assert!(!heads.is_empty() && heads.iter().all(|it| it.contains(&header)), "{heads:?}");
        }
    });
}

/// The sftp backend saves what it learns about its server, as others save their OAuth tokens.
#[test]
fn rclone_saves_its_config_in_memory() {
    with_busybox(|sandbox| {
        start_sshd();
        let key = ssh_key("user").trim().replace('\n', r"\n");
        let config = format!(
            "[share]\ntype = alias\nremote = server:/srv/share\n\
            [server]\ntype = sftp\nhost = 127.0.0.1\nuser = files\nkey_pem = {key}\n"
        );
        let shipped = Shipped::start(sandbox, "rclone").with_secret("rclone.conf", Some(&config));
        shipped.with_app(json!({}), |app| {
            let path = shipped.utility().path("/private/rclone.conf");
            assert_eq!(sh(&format!("stat -f -c %T {}", path.display())), "tmpfs\n");
            let saved = shipped.utility().read("/private/rclone.conf");
            assert!(saved.contains("shell_type"), "{saved}");
            sh(&format!("echo 'token = refreshed' >>{}", path.display()));
            shipped.utility().kill();
            assert_eq!(app.read("/data/unread"), "hello\n");
            assert!(shipped.utility().read("/private/rclone.conf").contains("token = refreshed"));
        });
        // A folder that the server lacks is made by the first write.
        shipped.run_script(json!({"path": "docs/new"}), "echo x >/data/file").success();
        assert_eq!(sh("cat /srv/share/docs/new/file"), "x\n");
    });
}
