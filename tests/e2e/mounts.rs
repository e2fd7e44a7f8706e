//! `mountlet mounts`

use serde_json::Value;

use crate::explain::Neighbour;
use crate::sandbox::{MOUNTLET, mountlet, sandbox, sh};

#[test]
fn draws_directions_and_folds_a_stack() {
    sandbox(|sandbox| {
        sh("mkdir /run/t; mount -t tmpfs top /run/t; cd /run/t; mkdir peer slave stack
            mount --bind peer peer; mount --bind peer slave; mount --make-slave slave
            mount --make-private .; mount -t tmpfs pile stack
            for i in 1 2 3 4; do mount --bind stack stack; done");
        let text = mountlet(&["mounts", "/run/t"]).success().stdout;
        let lines: Vec<_> = text.lines().collect();
        assert_eq!(lines.len(), 4, "{text}");
        assert!(lines[0].starts_with("/run/t ") && lines[0].ends_with("private"), "{text}");
        let (_, group) = lines[1].split_once("shared: sends and receives in group ").unwrap();
        assert!(lines[2].ends_with(&format!("slave: only receives from group {group}")), "{text}");
        assert!(lines[3].starts_with("└─/run/t/stack"), "{text}");
        assert!(lines[3].ends_with("stacked 5 times"), "{text}");
        assert_eq!(mountlet(&["mounts", "--all", "/run/t"]).success().stdout.lines().count(), 8);

        let dot = mountlet(&["mounts", "/run/t", "-o", "dot"]).success().stdout;
        assert!(dot.contains(&format!("-> g{group} [color=blue, dir=back]")), "{dot}");
        assert!(!sandbox.root().exists());
    });
}

#[test]
fn odd_names_are_read_exactly_and_printed_safely() {
    sandbox(|_| {
        sh(r#"mkdir /run/t; cd /run/t
            for name in 'a b' 'c\nd"' 'e\377\033[2J'; do
                name=$(printf "$name"); mkdir "$name"; mount -t tmpfs t "$name"
            done"#);
        let text = mountlet(&["mounts", "/run/t"]).success().stdout;
        for name in ["/run/t/a b ", r#"/run/t/c\nd" "#, r"/run/t/e\xff\x1b[2J "] {
            assert!(text.contains(name), "{text}");
        }
        let json = mountlet(&["mounts", "/run/t", "-o", "json"]).success().stdout;
        let mounts: Vec<Value> = serde_json::from_str(&json).unwrap();
        let paths: Vec<_> = mounts.iter().map(|mount| mount["path"].as_str().unwrap()).collect();
        assert_eq!(paths, ["/run", "/run/t/a b", "/run/t/c\nd\"", r"/run/t/e\xff\x1b[2J"]);
        let dot = mountlet(&["mounts", "/run/t", "-o", "dot"]).success().stdout;
        assert!(dot.contains(r#"label="/run/t/c\\nd\"\n"#), "{dot}");
        let named = sh(&format!(r#"{MOUNTLET} mounts "$(printf '/run/t/e\377\033[2J')""#));
        assert!(named.starts_with(r"/run/t/e\xff") && named.lines().count() == 1, "{named}");
    });
}

#[test]
fn shows_another_process_or_a_saved_table() {
    sandbox(|_| {
        let other = Neighbour::new("private", "mkdir /run/own; mount -t tmpfs own /run/own");
        let theirs = mountlet(&["mounts", "--pid", &other.pid, "/run/own"]).success().stdout;
        assert_eq!(theirs, "/run/own  tmpfs own  private\n");
        sh(&format!("cat /proc/{}/mountinfo >saved", other.pid));
        mountlet(&["mounts", "--file", "saved", "/run/own"]).success().prints(&theirs);
        mountlet(&["mounts", "--pid", "99999"]).exits(1).says("no process 99999");
        mountlet(&["mounts", "--pid", &other.pid, "own"]).exits(1).says("is relative");
        mountlet(&["mounts", "--file", "/etc/passwd"]).exits(1).says("cannot parse /etc/passwd");
    });
}
