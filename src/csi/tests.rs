//! The client against the server, over real sockets.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, mpsc};
use tokio::task::AbortHandle;
use tonic::{Code, Status};

use super::server::{Registrar, Server};
use super::wire::*;
use super::{Client, Trace, health, registration};
use crate::linux::socket;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Driver {
    name: &'static str,
    entered: Notify,
    release: Notify,
    finished: Notify,
}

impl Driver {
    fn start(name: &'static str, path: &Path) -> (Arc<Self>, AbortHandle) {
        let driver = Arc::new(Self { name, ..Self::default() });
        let server = Server::new(Arc::clone(&driver)).on(Self::info).on(Self::publish);
        (driver, tokio::spawn(server.serve(socket::listen(path).unwrap())).abort_handle())
    }

    async fn info(self: Arc<Self>, _: NodeGetInfoRequest) -> Result<NodeGetInfoResponse, Status> {
        Ok(NodeGetInfoResponse { node_id: self.name.into(), ..Default::default() })
    }

    /// Handles a test's publish call. The volume's id says what to do.
    async fn publish(
        self: Arc<Self>,
        request: NodePublishVolumeRequest,
    ) -> Result<NodePublishVolumeResponse, Status> {
        if let Ok(code) = request.volume_id.parse() {
            return Err(Status::new(Code::from_i32(code), format!("é {:?}", request.secrets)));
        }
        assert_ne!(request.volume_id, "panic");
        self.entered.notify_one();
        self.release.notified().await;
        self.finished.notify_one();
        Ok(NodePublishVolumeResponse {})
    }
}

fn long_path() -> (TempDir, PathBuf) {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("s".repeat(120));
    (scratch, path)
}

fn publish(id: impl ToString) -> NodePublishVolumeRequest {
    let secrets = [("key".into(), "hunter2".into())].into();
    NodePublishVolumeRequest { volume_id: id.to_string(), secrets, ..Default::default() }
}

async fn who(client: &Client) -> String {
    client.call(NodeGetInfoRequest {}, PATIENCE).await.unwrap().node_id
}

#[tokio::test]
async fn errors_are_final_or_uncertain_as_for_the_kubelet() {
    let (_scratch, path) = long_path();
    Driver::start("a", &path);
    let client = Client::new(path, None);
    for code in 1..=16 {
        let error = client.call(publish(code), PATIENCE).await.unwrap_err();
        assert_eq!(error.code(), Code::from_i32(code));
        assert_eq!(error.is_uncertain(), [1, 4, 8, 10, 14].contains(&code), "{error}");
    }
    assert!(client.call(publish("panic"), PATIENCE).await.unwrap_err().is_uncertain());
    assert_eq!(
        client.call(ProbeRequest {}, PATIENCE).await.unwrap_err().to_string(),
        "Probe: Unimplemented: unknown method /csi.v1.Identity/Probe"
    );
}

#[tokio::test]
async fn a_late_call_holds_up_no_other_and_is_finished() {
    let (_scratch, path) = long_path();
    let (driver, _) = Driver::start("a", &path);
    let client = Client::new(path, None);
    tokio::select! {
        _ = client.call(publish("hang"), PATIENCE) => panic!("the call did not hang"),
        _ = async { driver.entered.notified().await; who(&client).await } => {}
    }
    let error = client.call(publish("hang"), Duration::from_millis(20)).await.unwrap_err();
    assert_eq!(error.to_string(), "NodePublishVolume: DeadlineExceeded: no answer within 20ms");
    driver.release.notify_one();
    tokio::time::timeout(PATIENCE, driver.finished.notified()).await.unwrap();
}

#[tokio::test]
async fn the_client_follows_a_driver_that_dies_or_is_replaced() {
    let (_scratch, path) = long_path();
    let client = Client::new(path.clone(), None);
    assert!(client.call(ProbeRequest {}, PATIENCE).await.unwrap_err().is_uncertain());

    let (driver, serving) = Driver::start("first", &path);
    let kill = async {
        driver.entered.notified().await;
        serving.abort();
    };
    let (answer, ()) = tokio::join!(client.call(publish("hang"), PATIENCE), kill);
    assert_eq!(answer.unwrap_err().code(), Code::Unavailable);

    for name in ["after a death", "beside the old one"] {
        fs::remove_file(&path).unwrap();
        Driver::start(name, &path);
        assert_eq!(who(&client).await, name);
    }
}

#[tokio::test]
async fn a_trace_is_private_and_holds_no_secret() {
    let (scratch, path) = long_path();
    Driver::start("a", &path);
    let file = scratch.path().join("trace");
    fs::write(&file, "older\n").unwrap();
    let client = Client::new(path, Some(Trace::create(&file).unwrap()));
    who(&client).await;
    client.call(publish(5), PATIENCE).await.unwrap_err();

    assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
    let steady = |line: &str| {
        let mut line: serde_json::Map<String, Value> = serde_json::from_str(line).unwrap();
        humantime::parse_rfc3339(line.remove("time").unwrap().as_str().unwrap()).unwrap();
        assert!(line.remove("duration_ms").unwrap().is_f64());
        Value::from(line)
    };
    assert_eq!(
        fs::read_to_string(file).unwrap().lines().map(steady).collect::<Vec<_>>(),
        [
            json!({
                "method": "/csi.v1.Node/NodeGetInfo",
                "request": {},
                "response": {"node_id": "a"},
            }),
            json!({
                "method": "/csi.v1.Node/NodePublishVolume",
                "request": {"volume_id": "5", "secrets": {"key": "***"}},
                "error": {"code": "NotFound", "message": r#"é {"key": "***"}"#},
            }),
        ]
    );
}

#[tokio::test]
async fn registration_waits_for_the_plugin_to_listen() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("reg.sock");
    let bound = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&bound, &SocketAddrUnix::new(&path).unwrap()).unwrap();
    let (tell, mut verdicts) = mpsc::unbounded_channel();
    let registrar = Registrar {
        driver: "example.com".into(),
        endpoint: "/csi.sock".into(),
        on_verdict: Box::new(move |verdict| tell.send(verdict).unwrap()),
    };
    // On this runtime, the task first runs once `get_info` has been refused.
    tokio::spawn(async move {
        rustix::net::listen(&bound, 1).unwrap();
        registrar.serve(bound.into()).await
    });

    let info = registration::get_info(&path).await.unwrap();
    assert_eq!((&*info.name, &*info.endpoint), ("example.com", "/csi.sock"));
    for verdict in [Ok(()), Err("taken".to_owned())] {
        registration::notify(&path, verdict.clone()).await.unwrap();
        assert_eq!(verdicts.recv().await, Some(verdict));
    }
}

#[tokio::test]
async fn a_refused_plugin_may_hang_up() {
    let (_scratch, path) = long_path();
    let listener = socket::listen(&path).unwrap();
    std::thread::spawn(move || listener.incoming().take(2).for_each(drop));
    registration::notify(&path, Err("taken".to_owned())).await.unwrap();
    registration::notify(&path, Ok(())).await.unwrap_err();
}

#[derive(prost::Message, serde::Serialize)]
struct Check {
    #[prost(string, tag = 1)]
    service: String,
}

impl Call for Check {
    const PATH: &str = "/grpc.health.v1.Health/Check";
    /// The serving status. On the wire, this is a message with a number in its first field.
    type Response = u32;
}

#[tokio::test]
async fn only_a_serving_service_is_healthy() {
    let (_scratch, path) = long_path();
    let server = Server::new(Arc::new(())).on(|_, check: Check| async move {
        check.service.parse().map_err(|_| Status::not_found("no such service"))
    });
    tokio::spawn(server.serve(socket::listen(&path).unwrap()));
    let port = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let check = async |service| {
        let stream = TcpStream::connect(port.local_addr().unwrap()).await.unwrap();
        let mut outer = port.accept().await.unwrap().0;
        let mut inner = socket::connect_async(&path).await.unwrap();
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut outer, &mut inner).await });
        health::check(stream, service).await.map_err(|error| error.to_string())
    };
    assert_eq!(check("1").await, Ok(()));
    assert!(check("2").await.unwrap_err().contains("NotServing"));
    assert!(check("99").await.unwrap_err().contains("Unknown"));
    assert!(check("other").await.unwrap_err().contains("no such service"));
}
