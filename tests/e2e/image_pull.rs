//! `image pull`, against Debian's `docker-registry` on the sandbox's own loopback.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::image_fixtures::*;
use crate::pods::{merged, object, pod_with, run};
use crate::sandbox::{BUSYBOX, MOUNTLET, Output, eventually, mountlet, sandbox, sh};

const REGISTRY: &str = "127.0.0.1:5000";
const PROXY: &str = "127.0.0.1:5001";
const APP: &str = "127.0.0.1:5000/team/app:1";
const PROXIED_APP: &str = "127.0.0.1:5001/team/app:1";
const APP_FILES: &str = "b=2 c=3";
/// `user:secret`
const BASIC: &str = "dXNlcjpzZWNyZXQ=";

fn app() -> [Vec<u8>; 3] {
    [layer("file a 1"), layer("file b 2\nfile .wh.a"), layer("file c 3")]
}

/// Writes straight into the registry's storage.
fn publish(blobs: &Blobs, tag: &str, top: &Value) {
    let repository = "storage/docker/registry/v2/repositories/team/app";
    for (digest, content) in &blobs.0 {
        write(stored(digest), content);
        for kind in ["_layers", "_manifests/revisions"] {
            write(format!("{repository}/{kind}/{}/link", digest.replace(':', "/")), digest);
        }
    }
    write(
        format!("{repository}/_manifests/tags/{tag}/current/link"),
        top["digest"].as_str().unwrap(),
    );
}

fn stored(digest: &str) -> String {
    format!("storage/docker/registry/v2/blobs/sha256/{}/{}/data", &digest[7..9], &digest[7..])
}

/// Serves `app()` until the sandbox ends, and returns its digest.
#[expect(clippy::zombie_processes)]
fn start_registry(tls: Value, auth: Value) -> String {
    let mut blobs = Blobs::default();
    let image = blobs.image(&app());
    publish(&blobs, "1", &image);
    let mut config = json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": "storage"}},
        "http": {"addr": REGISTRY, "tls": tls},
    });
    if !auth.is_null() {
        config["auth"] = auth;
    }
    write("registry.yaml", config.to_string());
    let mut registry = Command::new("docker-registry");
    registry.args(["serve", "registry.yaml"]).stdout(Stdio::null()).stderr(Stdio::null());
    registry.spawn().expect("this test needs the package docker-registry");
    eventually("the registry listens", || TcpStream::connect(REGISTRY).is_ok());
    image["digest"].as_str().unwrap().to_owned()
}

fn pull_command(reference: &str) -> Command {
    let mut command = Command::new(MOUNTLET);
    command
        .args(["image", "pull", reference])
        .env_clear()
        .env("MOUNTLET_ROOT", "root")
        .env("HOME", ".");
    command
}

fn pull(reference: &str) -> Output {
    Output::of(&mut pull_command(reference))
}

fn start_pull(reference: &str) -> Child {
    pull_command(reference).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn log_in(file: &str, entry: Value) {
    write(file, json!({"auths": {REGISTRY: entry}}).to_string());
}

/// Answers each request on `PROXY` with the bytes that `answer` gives, and hangs up.
fn serve(answer: impl Fn(&str) -> Vec<u8> + Send + Sync + 'static) {
    let (listener, answer) = (TcpListener::bind(PROXY).unwrap(), Arc::new(answer));
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let (mut reader, answer) = (BufReader::new(stream.unwrap()), answer.clone());
            std::thread::spawn(move || {
                let mut request = String::new();
                while reader.read_line(&mut request).is_ok_and(|length| length > 2) {}
                let length = request.lines().find_map(|line| line.strip_prefix("content-length: "));
                let length = length.map_or(0, |length| length.parse().unwrap());
                reader.by_ref().take(length).read_to_string(&mut request).unwrap();
                // The client may have been killed.
                let _ = reader.get_mut().write_all(&answer(&request));
            });
        }
    });
}

fn forward(request: &str) -> Vec<u8> {
    let (mut stream, mut answer) = (TcpStream::connect(REGISTRY).unwrap(), Vec::new());
    stream.write_all(request.replacen("\r\n", "\r\nconnection: close\r\n", 1).as_bytes()).unwrap();
    stream.read_to_end(&mut answer).unwrap();
    answer
}

fn reply(head: &str, body: &str) -> Vec<u8> {
    let length = body.len();
    format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}").into()
}

/// Makes `ca.crt`, and `own.crt` with `own.key` for 127.0.0.1.
fn make_certificates() {
    sh("new='openssl req -x509 -newkey rsa:2048 -nodes'
        $new -subj /CN=ca -keyout ca.key -out ca.crt
        $new -subj /CN=own -keyout own.key -out own.crt -CA ca.crt -CAkey ca.key \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE");
}

#[test]
fn pulls_by_tag_digest_and_platform() {
    sandbox(|_| {
        let digest = start_registry(json!({}), Value::Null);
        let output = pull(APP).success().prints(&format!("{APP}\n")).says("pulling");
        assert_eq!(output.stderr.lines().count(), 1, "{output}");
        assert_eq!(files(APP), APP_FILES);
        assert_eq!(pull(&format!("{REGISTRY}/team/app@{digest}")).success().stderr, "");
        pull(&format!("{REGISTRY}/team/app:absent")).exits(1).says("404").says("the tag");

        let mut blobs = Blobs::default();
        let (both, foreign) = (blobs.index(&["mips", ARCHITECTURE]), blobs.index(&["mips"]));
        publish(&blobs, "1", &foreign);
        pull(APP).exits(1).says("only for [linux/mips]");
        publish(&blobs, "1", &both);
        pull(APP).success();
        assert_eq!((files(APP), count("layers")), (format!("built-for={ARCHITECTURE}"), 1));
    });
}

#[test]
fn corrupt_blobs_and_manifests_are_refused() {
    sandbox(|_| {
        let manifest = start_registry(json!({}), Value::Null);
        let last = digest(&app()[2]);
        for content in [layer("file c 4"), vec![0; 10], vec![0; 5000]] {
            write(stored(&last), content);
            pull(APP).exits(1).says(&last).says("corrupt");
        }
        sh(&format!("echo >>{}", stored(&manifest)));
        pull(&format!("{REGISTRY}/team/app@{manifest}")).exits(1).says("manifest: the content is");
        assert_eq!((listed().len(), count("scratch")), (0, 0));
    });
}

#[test]
fn tls_needs_a_trusted_authority() {
    sandbox(|_| {
        make_certificates();
        start_registry(json!({"certificate": "own.crt", "key": "own.key"}), Value::Null);
        pull(APP).exits(1).says("/etc/docker/certs.d/127.0.0.1:5000/ca.crt");
        Output::of(pull_command(APP).env("SSL_CERT_FILE", "ca.crt")).success();
        write(format!("etc/docker/certs.d/{REGISTRY}/ca.crt"), fs::read("ca.crt").unwrap());
        sh("mount -t overlay -o lowerdir=etc:/etc etc /etc");
        pull(APP).success();
        assert_eq!(files(APP), APP_FILES);
    });
}

#[test]
fn basic_credentials_come_from_docker_or_podman() {
    sandbox(|_| {
        sh("htpasswd -Bbc passwords user secret");
        start_registry(json!({}), json!({"htpasswd": {"realm": "test", "path": "passwords"}}));
        pull(APP).exits(1).says("401").says("imagePullSecrets");
        log_in(".docker/config.json", json!({"username": "user", "password": "wrong"}));
        pull(APP).exits(1).says("the credentials");
        log_in("/run/containers/0/auth.json", json!({"auth": BASIC}));
        pull(APP).success();
        assert_eq!(files(APP), APP_FILES);
    });
}

#[test]
fn a_pod_pulls_with_its_own_secret_or_its_accounts_or_its_nodes_login() {
    sandbox(|sandbox| {
        sh("htpasswd -Bbc passwords user secret");
        start_registry(json!({}), json!({"htpasswd": {"realm": "test", "path": "passwords"}}));
        sandbox.load_image(BUSYBOX, &[]);
        let logins = json!({"auths": {REGISTRY: {"auth": BASIC}}}).to_string();
        let secret =
            object("Secret", "login", json!({"stringData": {".dockerconfigjson": logins}}));
        let names = json!({"imagePullSecrets": [{"name": "login"}]});
        let volumes = json!([{"name": "app", "image": {"reference": APP}}]);
        let plain = pod_with("ls /app", volumes, json!({}));
        let with_own = merged(plain.clone(), json!({"spec": names}));

        run(std::slice::from_ref(&with_own), &[]).exits(125).says("pull secret login is missing");
        run(&[with_own, secret.clone()], &[]).success().prints("b\nc\n");
        mountlet(&["image", "rm", APP]).success();
        let account = object("ServiceAccount", "default", names);
        run(&[plain.clone(), secret, account], &[]).success().prints("b\nc\n");

        mountlet(&["image", "rm", APP]).success();
        sandbox.write("login.json", logins);
        let with_login = |file| {
            let mount = json!({"hostPath": file, "containerPath": "/var/lib/kubelet/config.json"});
            let config = crate::kind::config(sandbox, json!([{"extraMounts": [mount]}]));
            run(std::slice::from_ref(&plain), &["--config", &config])
        };
        with_login("missing.json").exits(125).says("config.json: it is not a file");
        with_login("login.json").success().prints("b\nc\n");
    });
}

#[test]
fn tokens_are_fetched_and_renewed() {
    sandbox(|_| {
        make_certificates();
        let claims = json!({
            "iss": "issuer", "aud": "service", "exp": u32::MAX,
            "access": [{"type": "repository", "name": "team/app", "actions": ["pull"]}],
        });
        let token = sh(&format!(
            r#"encode() {{ basenc --base64url -w0 | tr -d =; }}
            chain=$(openssl x509 -in own.crt -outform der | base64 -w0)
            text=$(printf '{{"alg":"RS256","x5c":["%s"]}}' $chain | encode).$(echo '{claims}' | encode)
            printf %s.%s $text $(printf %s $text | openssl dgst -sha256 -sign own.key | encode)"#
        ));
        let is_first = AtomicBool::new(true);
        serve(move |request| {
            let may_pull = request.contains(BASIC) || request.contains("refresh_token=identity");
            if !may_pull || !request.contains("scope=repository%3Ateam%2Fapp%3Apull") {
                return reply("401 Unauthorized", "");
            }
            let token = if is_first.swap(false, SeqCst) { "expired" } else { &token };
            reply("200 OK", &json!({"token": token}).to_string())
        });
        let auth = json!({"token": {
            "realm": format!("http://{PROXY}/token"), "rootcertbundle": "ca.crt",
            "issuer": "issuer", "service": "service",
        }});
        start_registry(json!({}), auth);
        pull(APP).exits(1).says("401");
        for entry in [json!({"auth": BASIC}), json!({"identitytoken": "identity"})] {
            log_in(".docker/config.json", entry);
            pull(APP).success();
            assert_eq!(files(APP), APP_FILES);
            mountlet(&["image", "rm", APP]).success();
        }
    });
}

#[test]
fn faults_are_retried_and_downloads_resume() {
    sandbox(|_| {
        start_registry(json!({}), Value::Null);
        let attempts = Mutex::new(Vec::new());
        serve(move |request| {
            let line = request.lines().next().unwrap_or_default().to_owned();
            let mut attempts = attempts.lock().unwrap();
            attempts.push(line.clone());
            let mut answer = forward(request);
            match attempts.iter().filter(|earlier| **earlier == line).count() {
                _ if line.contains("/v2/ ") => {}
                1 => answer.clear(),
                2 => answer = reply("503 Busy", ""),
                3 => answer.truncate(answer.len() - 20),
                _ if line.contains("/blobs/") && !request.contains("range: ") => answer.clear(),
                _ => {}
            }
            answer
        });
        pull(PROXIED_APP).success();
        assert_eq!(files(PROXIED_APP), APP_FILES);
    });
}

#[test]
fn a_dead_or_silent_registry_is_given_up() {
    sandbox(|_| {
        pull(APP).exits(1).says("cannot reach the registry").says("refused");
        let _silent = TcpListener::bind(REGISTRY).unwrap();
        pull(APP).exits(1).says("did not answer");
        pull("localhost/app").exits(1).says("mountlet image load");
    });
}

#[test]
fn concurrent_pulls_download_once_and_outlive_a_killed_one() {
    static STALLS: AtomicBool = AtomicBool::new(true);
    static DOWNLOADS: AtomicUsize = AtomicUsize::new(0);
    sandbox(|_| {
        start_registry(json!({}), Value::Null);
        serve(|request| {
            if request.contains(&digest(&app()[2])) {
                DOWNLOADS.fetch_add(1, SeqCst);
                eventually("the stall ends", || !STALLS.load(SeqCst));
            }
            forward(request)
        });
        let mut killed = start_pull(PROXIED_APP);
        eventually("the pull stalls", || count("layers") == 2 && DOWNLOADS.load(SeqCst) == 1);
        // This prunes, and must spare the pull's layers.
        mountlet(&["image", "rm", "other"]).exits(1);
        assert_eq!(count("layers"), 2);
        let others = [(); 4].map(|()| start_pull(PROXIED_APP));
        killed.kill().unwrap();
        killed.wait().unwrap();
        assert_eq!(listed().len(), 0);
        STALLS.store(false, SeqCst);
        for other in others {
            Output::from(other.wait_with_output().unwrap()).success();
        }
        assert_eq!((DOWNLOADS.load(SeqCst), count("scratch")), (2, 0));
        assert_eq!(files(PROXIED_APP), APP_FILES);
    });
}

#[test]
fn what_a_killed_pull_left_is_pruned() {
    sandbox(|_| {
        start_registry(json!({}), Value::Null);
        serve(|request| {
            while request.contains(&digest(&app()[2])) {
                std::thread::park();
            }
            forward(request)
        });
        let mut killed = start_pull(PROXIED_APP);
        eventually("the pull stalls", || count("layers") == 2);
        killed.kill().unwrap();
        killed.wait().unwrap();
        mountlet(&["image", "rm", PROXIED_APP]).exits(1);
        assert_eq!(["layers", "records", "scratch"].map(count), [0; 3]);
    });
}
