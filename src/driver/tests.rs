//! Tests of the service and the launcher with a fake backend. None gets as far as a mount.

use std::fs;

use futures_util::FutureExt;
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;
use tokio::sync::Semaphore;
use tonic::Code;

use super::launcher::PodLauncher;
use super::record::Record;
use super::*;
use crate::csi::wire;
use crate::mounter::{Folder, Launcher, Progress};

const TARGET: &str = "/kubelet/pods/u-1/volumes/kubernetes.io~csi/data/mount";

/// A record as the first release wrote it, without most of its pod.
const RELEASED_RECORD: &str = r#"{"order":{"volume_id":"csi-1","target":"/kubelet/pods/u-1/volumes/kubernetes.io~csi/data/mount","consumer":{"namespace":"default","name":"app","uid":"u-1"},"mounter":"m","attributes":{"share":"docs"},"read_only":true,"no_exec":false},"mode":"FUSE","user":65534,"pod":{"apiVersion":"v1","kind":"Pod","metadata":{"name":"m-old"}}}"#;

struct FakeBackend {
    calls: Mutex<Vec<String>>,
    /// A creation ends when it gets a permit.
    creations: Semaphore,
    pods: Mutex<Vec<Arc<Pod>>>,
}

impl FakeBackend {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            calls: Mutex::default(),
            creations: Semaphore::new(0),
            pods: Mutex::default(),
        })
    }

    fn note(&self, call: String) {
        self.calls.lock().push(call);
    }
}

impl Backend for FakeBackend {
    fn killed<'a>(&'a self, _: &'a super::Consumer) -> BoxFuture<'a, crate::mounter::Kill> {
        std::future::pending().boxed()
    }

    fn mounter<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<Option<Arc<Mounter>>>> {
        async { Ok(None) }.boxed()
    }

    fn changed_mounter<'a>(
        &'a self,
        _: &'a str,
        _: Option<&'a MounterSpec>,
    ) -> BoxFuture<'a, Arc<Mounter>> {
        std::future::pending().boxed()
    }

    fn create_pod(&self, pod: Pod) -> BoxFuture<'_, Result<()>> {
        async move {
            self.note(format!("creating {}", pod.metadata.name.unwrap()));
            self.creations.acquire().await?.forget();
            self.note("created".into());
            Ok(())
        }
        .boxed()
    }

    fn watch_pod<'a>(&'a self, _: &'a str, is_done: PodObserver<'a>) -> BoxFuture<'a, ()> {
        async move { assert!(is_done(None)) }.boxed()
    }

    fn pods(&self) -> BoxFuture<'_, Vec<Arc<Pod>>> {
        async { self.pods.lock().clone() }.boxed()
    }

    fn delete_pod<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<()>> {
        async move {
            self.note(format!("delete {name}"));
            Ok(())
        }
        .boxed()
    }

    fn show_health<'a>(&'a self, _: &'a str, _: Option<&'a str>) -> BoxFuture<'a, Result<()>> {
        async { Ok(()) }.boxed()
    }

    fn record(&self, event: Event<'_>) {
        self.note(format!("{} for {}", event.kind.reason(), event.consumer.name));
    }
}

fn paths(scratch: &TempDir) -> KubeletPaths {
    KubeletPaths { named: "/kubelet".into(), real: scratch.path().into() }
}

fn start(backend: &Arc<FakeBackend>, scratch: &TempDir) -> Arc<MounterService> {
    MounterService::start(backend.clone(), "node".into(), paths(scratch)).unwrap()
}

fn leave_record(scratch: &TempDir, id: &str, content: &str) -> Folder {
    let folder = paths(scratch).folder(id);
    fs::create_dir_all(folder.path()).unwrap();
    fs::write(folder.record(), content).unwrap();
    folder
}

fn publish(target: &str) -> wire::NodePublishVolumeRequest {
    let pod = [("namespace", "default"), ("name", "app"), ("uid", "u-1")];
    let pod = pod.map(|(key, value)| (format!("csi.storage.k8s.io/pod.{key}"), value.to_owned()));
    let mount = Some(wire::MountVolume::default());
    wire::NodePublishVolumeRequest {
        volume_id: "csi-1".into(),
        target_path: target.into(),
        volume_capability: Some(wire::VolumeCapability { mount, ..Default::default() }),
        volume_context: pod.into_iter().chain([("mounter".into(), "m".into())]).collect(),
        ..Default::default()
    }
}

fn unpublish() -> wire::NodeUnpublishVolumeRequest {
    wire::NodeUnpublishVolumeRequest { volume_id: "csi-1".into(), target_path: TARGET.into() }
}

#[test]
fn a_record_keeps_the_released_format() {
    let scratch = TempDir::new().unwrap();
    let folder = leave_record(&scratch, &paths::volume_id(TARGET), RELEASED_RECORD);
    assert_eq!(folder.id(), "a67ea2df1174af853d5ed810");
    let record = Record::read(&folder).unwrap().unwrap();
    assert!(record.spec().restrictions.read_only);
    record.write(&folder).unwrap();
    let mut expected: serde_json::Value = RELEASED_RECORD.parse().unwrap();
    expected["version"] = json!(1);
    assert_eq!(
        fs::read_to_string(folder.record()).unwrap().parse::<serde_json::Value>().unwrap(),
        expected
    );
}

#[tokio::test]
async fn a_refusal_has_its_code_and_its_event_and_leaves_nothing() {
    let (scratch, backend) = (TempDir::new().unwrap(), FakeBackend::new());
    let service = start(&backend, &scratch);
    for (target, code) in
        [(TARGET, Code::NotFound), ("/elsewhere/u-1/mount", Code::InvalidArgument)]
    {
        assert_eq!(service.clone().publish(publish(target)).await.unwrap_err().code(), code);
    }
    assert_eq!(*backend.calls.lock(), ["VolumeRefused for app"; 2]);
    service.clone().unpublish(unpublish()).await.unwrap();
    assert!(service.volume_states().is_empty() && scratch.path().read_dir().unwrap().count() == 0);
}

#[tokio::test]
async fn after_a_reboot_folders_and_pods_are_removed_whatever_their_records_hold() {
    let (scratch, backend) = (TempDir::new().unwrap(), FakeBackend::new());
    leave_record(&scratch, &paths::volume_id(TARGET), RELEASED_RECORD);
    leave_record(&scratch, "torn", "");
    let metadata =
        json!({"name": "m-torn", "namespace": NAMESPACE, "labels": {VOLUME_LABEL: "torn"}});
    backend
        .pods
        .lock()
        .push(serde_json::from_value::<Pod>(json!({"metadata": metadata})).unwrap().into());
    start(&backend, &scratch).unpublish(unpublish()).await.unwrap();
    assert_eq!(*backend.calls.lock(), ["delete m-torn", "delete m-old"]);
    assert!(paths(&scratch).all_folders().unwrap().is_empty());
}

#[tokio::test]
async fn a_pods_name_is_on_disk_first_and_its_deletion_cannot_overtake_its_creation() {
    let (scratch, backend) = (TempDir::new().unwrap(), FakeBackend::new());
    let folder = leave_record(&scratch, &paths::volume_id(TARGET), RELEASED_RECORD);
    let read = || Record::read(&folder).unwrap().unwrap();
    let members = Arc::new(Mutex::new(members::Members::new(Default::default(), false)));
    let launcher = PodLauncher::new(backend.clone(), folder.clone(), read(), members);
    let is_creating = async {
        while backend.calls.lock().is_empty() {
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        _ = launcher.launch() => panic!("the creation has no permit"),
        () = is_creating => {}
    }
    let name = read().definition.pod.metadata.name.unwrap();
    let mut stop = launcher.stop();
    assert!((&mut stop).now_or_never().is_none());
    backend.creations.add_permits(1);
    stop.await.unwrap();
    assert_eq!(
        *backend.calls.lock(),
        [format!("creating {name}"), "created".into(), format!("delete {name}")]
    );
    assert_eq!(launcher.progress(None).await, Progress::Lost("was deleted".into()));
}
