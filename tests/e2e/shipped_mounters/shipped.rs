//! A shipped Mounter with its store, ready to run pods.

use std::fs;
use std::path::PathBuf;
use std::sync::Once;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::stores::{self, DOCS, EXT4_IMAGE, S3_URL, SECRET};
use crate::loads::{APP_IMAGE, app_pod};
use crate::mounter_fixtures::{Process, own_mounts, pod};
use crate::pods::{merged, run, with_busybox};
use crate::sandbox::{Output, Sandbox, eventually, project, sh};
use crate::serve::{apply, ctl, ready, serve};

#[derive(Clone)]
pub struct Shipped {
    pub name: &'static str,
    program: &'static str,
    mounter: Value,
    /// The objects that come before the example's pod.
    settings: Vec<Value>,
    example: Value,
}

impl Shipped {
    /// Loads the Mounter's image, and makes the store that its example names.
    pub fn start(sandbox: &Sandbox, name: &'static str) -> Self {
        let (program, make_store): (_, fn()) = match name {
            "squashfs" => ("squashfuse", stores::make_squashfs),
            "ext4" => ("fuse2fs", stores::make_ext4),
            "sshfs" => ("sshfs", stores::start_sshd),
            "rclone" => ("rclone", stores::start_s3),
            "s3" => ("s3fs", stores::start_s3),
            "gocryptfs" => ("gocryptfs", stores::make_vault),
            "restic" => ("restic", stores::make_backups),
            _ => panic!("no Mounter {name} is shipped"),
        };
        std::thread::scope(|scope| {
            scope.spawn(make_store);
            load_images(sandbox, name);
        });
        let read = |file| fs::read_to_string(project(&format!("mounters/{name}/{file}"))).unwrap();
        let mut example = read("example.yaml")
            .replace("https://s3.example.com", S3_URL)
            .replace("SECRET-KEY", SECRET)
            .replace("PASS-PHRASE", SECRET);
        if name == "sshfs" {
            example = example
                .replace("files.example.com", "127.0.0.1")
                .replace("HOST-KEY", stores::ssh_key("host.pub").trim())
                .replace("PRIVATE-KEY", &json!(stores::ssh_key("user")).to_string());
        }
        let mut settings: Vec<Value> = example.split("\n---\n").map(parse).collect();
        let example = settings.pop().unwrap();
        Self { name, program, mounter: read("mounter.yaml").into(), settings, example }
    }

    /// Returns a key of the example's Secret.
    pub fn secret(&self, key: &str) -> String {
        let secret = self.settings.iter().find(|it| it["kind"] == "Secret").unwrap();
        secret["stringData"][key].as_str().unwrap().to_owned()
    }

    /// Returns a copy in which a key of the example's Secret has this value, or is missing.
    pub fn with_secret(&self, key: &str, value: Option<&str>) -> Self {
        self.with_entry("stringData", key, value)
    }

    /// Returns a copy in which a key of the example's ConfigMap has this value.
    pub fn with_setting(&self, key: &str, value: &str) -> Self {
        self.with_entry("data", key, Some(value))
    }

    fn with_entry(&self, field: &str, key: &str, value: Option<&str>) -> Self {
        let mut copy = self.clone();
        let entries = copy.settings.iter_mut().find_map(|it| it.get_mut(field)).unwrap();
        match value {
            Some(value) => entries[key] = value.into(),
            None => drop(entries.as_object_mut().unwrap().remove(key)),
        }
        copy
    }

    /// Returns the Mounter, what it needs, and `pod`.
    pub fn objects(&self, pod: Value) -> Vec<Value> {
        [std::slice::from_ref(&self.mounter), &self.settings, &[pod]].concat()
    }

    pub fn run(&self, pod: Value) -> Output {
        run(&self.objects(pod), &["--no-prefix"])
    }

    pub fn run_example(&self) -> Output {
        self.run(self.example.clone())
    }

    /// Returns the example's volume, with `attributes` added to its own.
    pub fn volume(&self, attributes: Value) -> Value {
        let volume = self.example["spec"]["volumes"][0].clone();
        merged(volume, json!({"csi": {"volumeAttributes": attributes}}))
    }

    /// Returns the folder in which a pod finds the store's files.
    pub fn docs(&self) -> &'static str {
        if self.name == "restic" { "/data/snapshots/latest" } else { "/data" }
    }

    /// Returns a pod that runs `script` once, as user 1000, with the volume at `/data`.
    pub fn pod(&self, attributes: Value, script: &str) -> Value {
        let pod = pod("test", self.volume(attributes), script);
        merged(pod, json!({"spec": {"restartPolicy": "Never"}}))
    }

    pub fn run_script(&self, attributes: Value, script: &str) -> Output {
        self.run(self.pod(attributes, script))
    }

    /// Calls `body` with an application that has the volume at `/data`, on a lasting node. Returns
    /// what the deletion of its pod has printed, with the pod's events.
    pub fn with_app(&self, attributes: Value, body: impl FnOnce(Process)) -> String {
        let node = serve(&[]);
        apply(&self.objects(app_pod(self.volume(attributes))));
        ready("app");
        let app = Process::app("app");
        assert_eq!(app.read(&format!("{}/greeting", self.docs())), "hello\n");
        assert!(!self.utility().proc("cmdline").contains(SECRET));
        body(app);
        assert_eq!(Process::app("app"), app);
        ctl("delete pod app");
        let events = ctl("get events");
        eventually("no mount is left", || own_mounts().iter().all(|it| !it.contains(" - fuse")));
        node.stop(Signal::TERM).success();
        events
    }

    /// Returns the process that serves the only volume.
    pub fn utility(&self) -> Process {
        let serves = |words: &[&str]| {
            words.first() == Some(&self.program)
                && (self.name != "rclone" || words.get(1) == Some(&"mount"))
        };
        Process::wait_for(self.program, serves)
    }

    /// Returns a new folder with what the store has now, read past the Mounter.
    pub fn stored(&self) -> PathBuf {
        let folder = tempfile::tempdir_in(".").unwrap().keep();
        let copy = folder.to_str().unwrap();
        match self.name {
            "ext4" => drop(sh(&format!("debugfs -c -R 'rdump / {copy}' {EXT4_IMAGE}"))),
            "sshfs" => drop(sh(&format!("cp -r {DOCS}/. {copy}"))),
            "rclone" | "s3" => {
                stores::in_s3(&["copy", ":s3:example-bucket/docs", copy]).success();
            }
            "gocryptfs" => stores::in_vault(&format!("cp -r /run/plain/. {copy}")),
            name => panic!("nothing is written to {name}"),
        }
        folder
    }

    pub fn stored_file(&self, name: &str) -> String {
        fs::read_to_string(self.stored().join(name)).unwrap()
    }
}

/// Calls `body` with each of these Mounters in one sandbox, as the S3 server takes long to start.
pub fn with_each(names: &[&'static str], body: impl Fn(&Shipped)) {
    with_busybox(|sandbox| {
        for name in names {
            println!("Mounter {name}");
            body(&Shipped::start(sandbox, name));
        }
    });
}

fn load_images(sandbox: &Sandbox, mounter: &str) {
    static APP_IMAGES: Once = Once::new();
    APP_IMAGES.call_once(|| {
        sandbox.load_image("docker.io/library/busybox:1.37", &[]);
        sandbox.load_image(APP_IMAGE, &["sqlite3"]);
    });
    sandbox.load_recipe(mounter);
}

fn parse(yaml: &str) -> Value {
    serde_saphyr::from_str(yaml).unwrap()
}
