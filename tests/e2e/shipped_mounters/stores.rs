//! The stores behind the shipped Mounters. Each holds the same files, those of [`DOCS`].
//!
//! A server starts once in a sandbox, however often it is asked for, and ends with the sandbox.

use std::fs::{self, File};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::Once;

use serde_json::json;

use crate::loads;
use crate::sandbox::{Output, eventually, peers, sh};

/// Has `greeting` and `unread`, which both say hello, and `loads`. sshd serves this very folder.
pub const DOCS: &str = "/srv/share/docs";
pub const S3_URL: &str = "http://127.0.0.1:8333";
/// The secret key of the S3 logins `ACCESS-KEY` and `READER-KEY`, and each store's password.
pub const SECRET: &str = "not-for-argv";
pub const EXT4_IMAGE: &str = "/srv/mountlet/ext4/data.img";
pub const VAULT: &str = "/srv/mountlet/gocryptfs/vault";

/// Makes [`DOCS`], on a private `/srv`.
pub fn make_docs() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        sh(&format!(
            "mount -t tmpfs -o mode=755 srv /srv; mkdir -p {DOCS} /srv/mountlet
            cd /srv/mountlet; mkdir squashfs ext4 gocryptfs; echo {SECRET} >/srv/password
            cd {DOCS}; echo hello | tee greeting >unread; chmod 777 ."
        ));
        loads::prepare(DOCS.as_ref());
    });
}

#[expect(clippy::zombie_processes)]
fn start_server(script: &str, port: u16) {
    let log = File::create(format!("server-{port}.log")).unwrap();
    let mut server = Command::new("unshare");
    server.args(["--mount", "sh", "-ec", script]).stdout(Stdio::null()).stderr(log);
    server.spawn().unwrap();
    eventually("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
}

/// Starts SeaweedFS, with the folder `docs` in the bucket `example-bucket`. That lacks the
/// many files of the loads, which take long to upload, until [`upload_loads`].
pub fn start_s3() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let identity = |key: &str, actions: &[&str]| {
            let keys = json!({"accessKey": key, "secretKey": SECRET});
            json!({"name": key, "credentials": [keys], "actions": actions})
        };
        let identities = [
            identity("ACCESS-KEY", &["Admin", "Read", "Write", "List"]),
            identity("READER-KEY", &["Read", "List"]),
        ];
        fs::create_dir("/run/s3").unwrap();
        fs::write("/run/s3/s3.json", json!({"identities": identities}).to_string()).unwrap();
        let options = "server -dir=. -ip=127.0.0.1 -master.telemetry=false -volume.minFreeSpace=0 \
            -master.peers=none -master.volumeSizeLimitMB=16 -volume.max=32 -s3 -s3.config=s3.json";
        // Its parts talk through sockets in /tmp, where those of another test's server would be.
        let weed =
            format!("mount -t tmpfs tmp /tmp; cd /run/s3; exec {}/s3/bin/weed {options}", peers());
        start_server(&weed, 8333);
        make_docs();
        eventually("the store takes files", || {
            in_s3(&["copy", "--exclude=many/**", "/srv/share", ":s3:example-bucket"]).code == 0
        });
    });
}

/// Makes the S3 server take the access key `key`, with [`SECRET`].
pub fn add_s3_login(key: &str) {
    configure_s3(&format!(
        "-user={key} -access_key={key} -secret_key={SECRET} -actions=Read,Write,List"
    ));
    eventually("the server takes the key", || s3_takes(key));
}

/// Takes back what [`add_s3_login`] has given.
pub fn revoke_s3_login(key: &str) {
    configure_s3(&format!("-user={key} -delete"));
    eventually("the server refuses the key", || !s3_takes(key));
}

fn configure_s3(options: &str) {
    let shell =
        format!("{}/s3/bin/weed shell -master=127.0.0.1:9333 -filer=127.0.0.1:8888", peers());
    sh(&format!("echo s3.configure {options} -apply | {shell}"));
}

fn s3_takes(key: &str) -> bool {
    in_s3_as(key, &["lsf", ":s3:example-bucket"]).code == 0
}

pub fn upload_loads() {
    // A server that has just started refuses some of many uploads at once.
    eventually("the store has the loads' files", || {
        in_s3(&["copy", "--transfers=16", "/srv/share", ":s3:example-bucket"]).code == 0
    });
}

/// Runs rclone on the S3 server itself, past any mount.
pub fn in_s3(arguments: &[&str]) -> Output {
    in_s3_as("ACCESS-KEY", arguments)
}

fn in_s3_as(key: &str, arguments: &[&str]) -> Output {
    let options = format!(
        "--config=/dev/null --retries=1 --low-level-retries=1 --s3-provider=Other \
        --s3-endpoint={S3_URL} --s3-access-key-id={key} --s3-secret-access-key={SECRET}"
    );
    let mut rclone = Command::new("rclone");
    Output::of(rclone.env_clear().args(options.split_whitespace()).args(arguments))
}

/// Starts sshd for the users `files` and `first.last`, who log in with [`ssh_key`] `user`.
pub fn start_sshd() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        make_docs();
        sh("mkdir /run/sshd /run/ssh; cd /run/ssh
            for key in host user other; do ssh-keygen -qt ed25519 -N '' -C '' -f $key; done
            cp user.pub /srv/authorized");
        let users = "sshd:x:100:65534::/run/sshd:/bin/false\nfiles:*:4242:4242::/:/bin/sh\n\
            first.last:*:4243:4243::/:/bin/sh\n";
        fs::write("/run/ssh/passwd", users).unwrap();
        let config = "ListenAddress 127.0.0.1\nAuthorizedKeysFile /srv/authorized\nUsePAM no\n\
            Subsystem sftp internal-sftp\n";
        fs::write("/run/ssh/config", config).unwrap();
        // Only the server sees these users.
        let sshd = "cd /run/ssh; mount --bind passwd /etc/passwd
            exec /usr/sbin/sshd -De -f config -h /run/ssh/host";
        start_server(sshd, 22);
    });
}

/// Returns the key `host`, `user` or `other`, or with `.pub` its public half.
pub fn ssh_key(name: &str) -> String {
    fs::read_to_string(format!("/run/ssh/{name}")).unwrap()
}

/// Makes the image `docs.sqfs`.
pub fn make_squashfs() {
    make_docs();
    sh(&format!("mksquashfs {DOCS} /srv/mountlet/squashfs/docs.sqfs"));
}

/// Makes [`EXT4_IMAGE`], whose root belongs to user 1000.
pub fn make_ext4() {
    make_docs();
    sh(&format!(
        "mkfs.ext4 -E root_owner=1000:0 -d {DOCS} {EXT4_IMAGE} 32M; chown 65534 {EXT4_IMAGE}"
    ));
}

/// Makes the gocryptfs folder [`VAULT`].
pub fn make_vault() {
    make_docs();
    sh(&format!("mkdir {VAULT}; gocryptfs -q -init -scryptn 10 -passfile /srv/password {VAULT}"));
    in_vault(&format!("cp -a {DOCS}/. /run/plain"));
    sh(&format!("chown -R 65534:65534 {VAULT}"));
}

/// Runs `script` with [`VAULT`] decrypted at `/run/plain`.
pub fn in_vault(script: &str) {
    sh(&format!(
        "mkdir -p /run/plain
        gocryptfs -q -nosyslog -passfile /srv/password {VAULT} /run/plain >>gocryptfs.log 2>&1
        {script}; umount /run/plain"
    ));
}

/// Makes a restic repository in the bucket's folder `backups`, with one snapshot.
pub fn make_backups() {
    start_s3();
    sh(&format!(
        "export RESTIC_REPOSITORY=/srv/backups RESTIC_PASSWORD_FILE=/srv/password
        restic --no-cache init; cd {DOCS}; restic --no-cache backup ."
    ));
    in_s3(&["copy", "/srv/backups", ":s3:example-bucket/backups"]).success();
}
