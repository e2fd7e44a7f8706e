//! The Mounters in `mounters/`, each with its real program and a real store.
//!
//! The manifests are used as they are, and the examples with their placeholders filled in. The
//! images are built from their recipes.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::loads::{self, APP_IMAGE, Done, Load, app_pod};
use crate::mounter_fixtures::{Process, own_mounts, pod};
use crate::pods::{merged, run, with_busybox};
use crate::sandbox::{Output, Sandbox, eventually, peers, project, sh};
use crate::serve::{apply, ctl, ready, serve};

const SECRET_KEY: &str = "not-for-argv";
const S3_PLACEHOLDERS: [(&str, &str); 2] =
    [("https://s3.example.com", "http://127.0.0.1:8333"), ("SECRET-KEY", SECRET_KEY)];
const BAD_PATHS: [&str; 6] = ["/etc", "docs/../..", "..", "docs,ro", "docs -oro", "other:docs"];

struct Shipped {
    name: &'static str,
    program: &'static str,
    /// The Mounter, and the objects that come before the example's pod.
    objects: Vec<Value>,
    example: String,
}

impl Shipped {
    fn load(
        sandbox: &Sandbox,
        name: &'static str,
        program: &'static str,
        placeholders: &[(&str, &str)],
    ) -> Self {
        sandbox.load_recipe(name);
        sandbox.load_image("docker.io/library/busybox:1.37", &[]);
        sandbox.load_image(APP_IMAGE, &["sqlite3"]);
        let read = |file| fs::read_to_string(project(&format!("mounters/{name}/{file}"))).unwrap();
        let fill = |text: String, (from, to): &(&str, &str)| text.replace(from, to);
        let example = placeholders.iter().fold(read("example.yaml"), fill);
        let mut objects = vec![read("mounter.yaml").into()];
        objects.extend(example.split("---\napi").enumerate().map(|(index, text)| {
            Value::from(if index == 0 { text.to_owned() } else { format!("api{text}") })
        }));
        let example = objects.pop().unwrap().as_str().unwrap().to_owned();
        Self { name, program, objects, example }
    }

    fn run(&self, pod: Value) -> Output {
        run(&[&self.objects[..], &[pod]].concat(), &["--no-prefix"])
    }

    fn run_example(&self) -> Output {
        self.run(self.example.clone().into())
    }

    fn volume(&self, attributes: Value) -> Value {
        let attributes = merged(json!({"mounter": self.name}), attributes);
        let mut csi = json!({"driver": "csi.mountlet.dev", "volumeAttributes": attributes});
        if let Some((_, rest)) = self.example.split_once("nodePublishSecretRef: {name: ") {
            csi["nodePublishSecretRef"] = json!({"name": rest.trim_end().trim_end_matches('}')});
        }
        json!({"name": "data", "csi": csi})
    }

    /// Runs `script` as user 1000, with the volume at `/data`.
    fn run_script(&self, attributes: Value, script: &str) -> Output {
        let pod = pod("test", self.volume(attributes), script);
        self.run(merged(pod, json!({"spec": {"restartPolicy": "Never"}})))
    }

    fn assert_refuses(&self, good: &Value, parameter: &str, values: &[&str]) {
        for value in values {
            self.run_script(merged(good.clone(), json!({parameter: value})), "true")
                .exits(125)
                .says(&format!("the parameter {parameter} of Mounter {} must", self.name));
        }
    }

    /// Calls `body` with an application that has the volume at `/data`, on a lasting node.
    fn with_app(&self, attributes: Value, body: impl FnOnce(Process)) {
        let node = serve(&[]);
        apply(&[&self.objects[..], &[app_pod(self.volume(attributes))]].concat());
        ready("app");
        let app = Process::app("app");
        assert_eq!(app.read("/data/greeting"), "hello\n");
        assert!(!self.utility().proc("cmdline").contains(SECRET_KEY));
        body(app);
        assert_eq!(Process::app("app"), app);
        ctl("delete pod app");
        eventually("no mount is left", || own_mounts().iter().all(|it| !it.contains(" - fuse")));
        node.stop(Signal::TERM).success();
    }

    fn utility(&self) -> Process {
        Process::wait_for(self.program, |words| words.first() == Some(&self.program))
    }

    /// Kills the utility 20 times under these loads, and asserts that no file is reported lost.
    fn crash_under(&self, app: Process, loads: &[Load]) -> Done {
        let done = loads::run(app, loads, 20, |_| self.utility().kill());
        let events = ctl("describe pod app");
        assert!(!events.contains("FileLost"), "{events}");
        done
    }

    /// Kills the utility, and reads a file that the kernel has not cached, at the first try.
    fn crash(&self, app: Process, uncached: &str) {
        self.utility().kill();
        assert_eq!(app.read(&format!("/data/{uncached}")), "hello\n");
    }
}

/// Writes and syncs `/data/synced`, and leaves it open.
fn write_synced(app: Process) -> File {
    let mut file = File::create(app.path("/data/synced")).unwrap();
    file.write_all(b"synced\n").unwrap();
    file.sync_all().unwrap();
    file
}

/// Makes the folder `/srv/share/docs`, on a private `/srv`.
fn make_docs() {
    sh("mount -t tmpfs -o mode=755 srv /srv; mkdir -p /srv/share/docs /srv/mountlet
        cd /srv/share/docs; echo hello | tee greeting >unread; chmod 777 .");
    loads::prepare("/srv/share/docs".as_ref());
}

/// It ends with the sandbox.
#[expect(clippy::zombie_processes)]
fn start_server(command: &mut Command, port: u16) {
    let log = File::create("server.log").unwrap();
    command.stdout(Stdio::null()).stderr(log).spawn().unwrap();
    eventually("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
}

/// Starts SeaweedFS, with the docs in the bucket `example-bucket`.
fn start_s3(sandbox: &Sandbox) {
    let keys = json!({"accessKey": "ACCESS-KEY", "secretKey": SECRET_KEY});
    let identity = json!({"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]});
    sandbox.write("/run/s3/s3.json", json!({"identities": [identity]}).to_string());
    let options = "server -dir=. -ip=127.0.0.1 -master.telemetry=false -volume.minFreeSpace=0 \
        -master.volumeSizeLimitMB=16 -volume.max=32 -s3 -s3.config=s3.json";
    // Its parts talk through sockets in /tmp, where those of another test's server would be.
    let weed =
        format!("mount -t tmpfs tmp /tmp; cd /run/s3; exec {}/s3/bin/weed {options}", peers());
    start_server(Command::new("unshare").args(["--mount", "sh", "-ec", &weed]), 8333);
    make_docs();
    eventually("the store takes files", || {
        in_store(&["copy", "/srv/share", ":s3:example-bucket"]).code == 0
    });
}

/// Runs rclone on the store itself, past any mount.
fn in_store(arguments: &[&str]) -> Output {
    let options = "--config=/dev/null --retries=1 --low-level-retries=1 \
        --s3-provider=Other --s3-endpoint=http://127.0.0.1:8333 \
        --s3-access-key-id=ACCESS-KEY --s3-secret-access-key";
    let mut rclone = Command::new("rclone");
    rclone.env_clear().args(options.split_whitespace()).arg(SECRET_KEY);
    Output::of(rclone.args(arguments))
}

/// Asserts that the store has exactly what the loads have written.
fn assert_in_bucket(done: Option<Done>) {
    in_store(&["copy", ":s3:example-bucket/docs/loads", "copy/loads"]).success();
    done.unwrap().assert_stored_in("copy".as_ref());
}

fn stored(name: &str) -> String {
    in_store(&["cat", &format!(":s3:example-bucket/docs/{name}")]).stdout
}

#[test]
fn squashfs() {
    with_busybox(|sandbox| {
        make_docs();
        sh("cd /srv/share/docs; echo secret >private; chmod 600 private
            mkdir /srv/mountlet/squashfs; mksquashfs . /srv/mountlet/squashfs/docs.sqfs");
        let shipped = Shipped::load(sandbox, "squashfs", "squashfuse", &[]);
        let docs = json!({"image": "docs.sqfs"});
        shipped.run_example().success().prints("greeting\nloads\nprivate\nunread\n");
        shipped
            .run_script(docs.clone(), "cd /data; cat greeting private; touch new")
            .prints("hello\n")
            .says("Permission denied")
            .says("Read-only file system");
        shipped.run_script(json!({"image": "absent"}), "true").exits(125).says("No such file");
        shipped.assert_refuses(&docs, "image", &BAD_PATHS);
        shipped.with_app(docs, |app| {
            shipped.crash(app, "unread");
            shipped.crash_under(app, loads::READERS);
        });
    });
}

fn content_of(round: usize) -> String {
    format!("round {round}\n").repeat(1 + round * round * 50)
}

/// Writes a file across a crash, and returns whether all calls have succeeded.
fn is_told_stored(shipped: &Shipped, app: Process, round: usize) -> bool {
    let write = || {
        let mut file = File::create(app.path(&format!("/data/round-{round}")))?;
        file.write_all(content_of(round).as_bytes())?;
        if round.is_multiple_of(3) {
            file.sync_all()?;
        }
        shipped.utility().kill();
        file.write_all(content_of(round).as_bytes())?;
        loads::close(file)
    };
    write().is_ok()
}

#[test]
fn ext4() {
    with_busybox(|sandbox| {
        const IMAGE: &str = "/srv/mountlet/ext4/data.img";
        make_docs();
        sh(&format!(
            "mkdir /srv/mountlet/ext4; mkfs.ext4 -E root_owner=1000:0 -d /srv/share/docs {IMAGE} 16M
            chown 65534 {IMAGE}"
        ));
        let stored = |name: &str| sh(&format!("debugfs -c -R 'cat {name}' {IMAGE}"));
        let shipped = Shipped::load(sandbox, "ext4", "fuse2fs", &[]);
        let (data, reader) =
            (json!({"image": "data.img"}), json!({"image": "data.img", "access": "ro"}));
        shipped.run_example().success().prints("greeting\nloads\nlost+found\nunread\n");
        shipped.run_script(data.clone(), "echo written >/data/new").success();
        sh(&format!("e2fsck -fn {IMAGE}"));
        shipped
            .run_script(reader.clone(), "cat /data/new; touch /data/other")
            .prints("written\n")
            .says("Read-only file system");
        shipped.run_script(json!({"image": "absent"}), "true").exits(125).says("absent");
        shipped.assert_refuses(&data, "image", &[&BAD_PATHS[..], &["data.img?offset=1"]].concat());
        shipped.assert_refuses(&data, "access", &["rw,fakeroot"]);

        shipped.with_app(data.clone(), |app| {
            for second in [data, reader] {
                shipped.run_script(second, "true").exits(125).says("in use by another volume");
            }
            let _open = write_synced(app);
            fs::create_dir(app.path("/data/folder")).unwrap();
            fs::write(app.path("/data/folder/unsynced"), [1; 100_000]).unwrap();
            shipped.crash(app, "unread");
            assert_eq!(stored("synced"), "synced\n");
            fs::write(app.path("/data/after"), "after\n").unwrap();
        });
        sh(&format!("e2fsck -fn {IMAGE}"));
        assert_eq!(stored("synced") + &stored("after"), "synced\nafter\n");

        let mut stored_rounds = Vec::new();
        shipped.with_app(json!({"image": "data.img"}), |app| {
            stored_rounds = (0..20).filter(|&round| is_told_stored(&shipped, app, round)).collect();
        });
        sh(&format!("e2fsck -fn {IMAGE}"));
        assert!(!stored_rounds.is_empty());
        for round in stored_rounds {
            assert!(
                stored(&format!("round-{round}")) == content_of(round).repeat(2),
                "round {round}"
            );
        }
    });
}

#[test]
fn sshfs() {
    with_busybox(|sandbox| {
        make_docs();
        sandbox.write(
            "passwd",
            "sshd:x:100:65534::/run/sshd:/bin/false\nfiles:*:4242:4242::/:/bin/sh\n",
        );
        sh("for key in host user other; do ssh-keygen -qt ed25519 -N '' -C '' -f $key; done
            cp user.pub /srv/authorized; mkdir /run/sshd");
        let config = "ListenAddress 127.0.0.1\nAuthorizedKeysFile /srv/authorized\nUsePAM no\n\
            Subsystem sftp internal-sftp -l DEBUG1\nLogLevel DEBUG1\n";
        sandbox.write("sshd_config", config);
        // Only the server sees these users.
        let sshd =
            "mount --bind passwd /etc/passwd; exec /usr/sbin/sshd -De -f sshd_config -h $PWD/host";
        start_server(Command::new("unshare").args(["--mount", "sh", "-ec", sshd]), 22);

        let key = |name| fs::read_to_string(name).unwrap();
        let (host_key, user_key) = (key("host.pub"), json!(key("user")).to_string());
        let placeholders = [
            ("files.example.com", "127.0.0.1"),
            ("HOST-KEY", host_key.trim()),
            ("PRIVATE-KEY", &user_key),
        ];
        let mut shipped = Shipped::load(sandbox, "sshfs", "sshfs", &placeholders);
        let docs = json!({"user": "files", "path": "docs"});
        shipped.run_example().success().prints("greeting\nloads\nunread\n");
        shipped.run_script(json!({"user": "files"}), "echo written >/data/docs/new").success();
        assert_eq!(key("/srv/share/docs/new"), "written\n");
        shipped.run_script(json!({"user": "other"}), "true").exits(125).says("Permission denied");
        shipped.assert_refuses(&docs, "path", &BAD_PATHS);
        shipped.assert_refuses(&docs, "user", &["files@localhost:/", "-oPort=1", "a,b"]);

        shipped.with_app(docs.clone(), |app| {
            let _open = write_synced(app);
            shipped.crash(app, "unread");
            assert_eq!(key("/srv/share/docs/synced"), "synced\n");

            let utility = shipped.utility();
            Process::wait_for("ssh", |words| words.first() == Some(&"ssh")).kill();
            utility.wait_for_end();
            assert_eq!(app.read("/data/new"), "written\n");
        });

        let mut done = None;
        shipped.with_app(docs, |app| done = Some(shipped.crash_under(app, &loads::ALL)));
        done.unwrap().assert_stored_in("/srv/share/docs".as_ref());

        let settings = shipped.objects[1].as_str().unwrap();
        shipped.objects[1] = settings.replace(host_key.trim(), key("other.pub").trim()).into();
        shipped.run_example().exits(125).says("Host key verification failed");
    });
}

#[test]
fn rclone() {
    with_busybox(|sandbox| {
        start_s3(sandbox);
        let shipped = Shipped::load(sandbox, "rclone", "rclone", &S3_PLACEHOLDERS);
        let docs = json!({"path": "docs"});
        shipped.run_example().success().prints("greeting\nloads\nunread\n");
        shipped.run_script(json!({}), "echo written >/data/docs/new").success();
        assert_eq!(stored("new"), "written\n");
        shipped.assert_refuses(&docs, "path", &BAD_PATHS);

        let mut done = None;
        shipped.with_app(docs, |app| {
            let mut open = write_synced(app);
            fs::write(app.path("/data/closed"), "closed\n").unwrap();
            shipped.crash(app, "unread");
            open.write_all(b"more\n").unwrap();
            loads::close(open).unwrap();
            assert_eq!(stored("closed") + &stored("synced"), "closed\nsynced\nmore\n");
            done = Some(shipped.crash_under(app, loads::STREAMERS));
        });
        assert_in_bucket(done);
    });
}

#[test]
fn s3() {
    with_busybox(|sandbox| {
        start_s3(sandbox);
        let mut shipped = Shipped::load(sandbox, "s3", "s3fs", &S3_PLACEHOLDERS);
        let docs = json!({"bucket": "example-bucket", "path": "docs"});
        shipped.run_example().success().prints("greeting\nloads\nunread\n");
        let script = "cd /data/docs; cat greeting >new; echo again >>new";
        shipped.run_script(json!({"bucket": "example-bucket"}), script).success();
        assert_eq!(stored("new"), "hello\nagain\n");
        shipped.assert_refuses(&docs, "path", &BAD_PATHS);
        shipped.assert_refuses(&docs, "bucket", &["a:/b", "bucket,url=x", "bucket/other"]);

        let mut done = None;
        shipped.with_app(docs, |app| {
            let _open = write_synced(app);
            shipped.crash(app, "unread");
            assert_eq!(stored("synced"), "synced\n");
            done = Some(shipped.crash_under(app, &loads::ALL));
        });
        assert_in_bucket(done);

        shipped.objects[1] =
            shipped.objects[1].as_str().unwrap().replace(SECRET_KEY, "wrong").into();
        shipped.run_example().exits(125).says("credentials");
    });
}
