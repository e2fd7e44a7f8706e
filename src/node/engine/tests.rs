//! Tests of the controllers, on an engine without mounts. Its pods match no node, so none starts.

use std::fs;
use std::path::PathBuf;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim as Claim};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::container::Runtime;
use crate::manifest::{Key, Object, Resource};
use crate::node::containers::Containers;
use crate::node::folder::NodeLifetime;
use crate::node::object::is_deleting;
use crate::node::settings::Settings;
use crate::state;
use crate::store::Store;
use crate::volume::escape::Ledger;

struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Runs an engine, as one process would, until `test` ends.
    fn with_engine(&self, test: impl AsyncFnOnce(&Engine)) {
        let root = Root::open(self.0.path()).unwrap();
        let folder = Folder::lock(&root, &NodeLifetime::Lasting).unwrap().unwrap();
        let runtime = Runtime::named("true".as_ref()).unwrap();
        let settings = Settings {
            network: Default::default(),
            nodes: vec![local_node::of_host()],
            private: false,
            extra_mounts: Default::default(),
            runtime: runtime.clone(),
            csi_drivers: Vec::new(),
        };
        let store = Arc::new(Store::open(folder.objects()).unwrap());
        let (runtime, ledger) = (Arc::new(runtime), Ledger::new(root.path().join("ledger")));
        let parent_cgroup = Arc::new(crate::container::ParentCgroup::of(&folder.dir).unwrap());
        let containers = Containers {
            folder: folder.clone(),
            runtime,
            parent_cgroup,
            shim: PathBuf::new(),
            ledger,
        };
        let mounted = MountedFolder {
            containers,
            store,
            settings,
            boot: "1".into(),
            are_mounts_intact: true,
        };
        let engine =
            Engine::assemble(&root, mounted, Drivers::default(), &Options::default(), Role::Serve);
        let mut process = tokio::runtime::Builder::new_current_thread();
        process.enable_all().start_paused(true).build().unwrap().block_on(async {
            let engine = Arc::new(engine);
            engine.start().await.unwrap();
            test(&engine).await;
        });
        folder.unlock().unwrap();
    }

    /// Empties the file of the only object of a kind.
    fn damage(&self, kind: Kind) {
        let files = state::list(&self.0.path().join("nodes/serve/objects")).unwrap();
        let prefix = format!("{}-", kind.name());
        let is_it =
            |file: &&PathBuf| file.file_name().unwrap().to_str().unwrap().starts_with(&prefix);
        fs::write(files.iter().find(is_it).unwrap(), "").unwrap();
    }

    fn claim_folders(&self) -> usize {
        state::list(&self.0.path().join("claims")).unwrap().len()
    }
}

/// The clock is paused, so this returns once no task has anything to do.
async fn settle() {
    tokio::time::sleep(std::time::Duration::from_secs(10)).await;
}

async fn apply(engine: &Engine, objects: &[Value]) {
    for object in objects {
        let object: Object = serde_json::from_value(object.clone()).unwrap();
        engine.api.apply(object).unwrap();
    }
    settle().await;
}

/// A StatefulSet `db` that owns a claim `data-db-N` for each replica, and its class.
fn database(replicas: u32) -> [Value; 2] {
    let labels = json!({"app": "db"});
    let pod =
        json!({"nodeSelector": {"disk": "none"}, "containers": [{"name": "c", "image": "i"}]});
    let claim = json!({"storageClassName": "quick", "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Mi"}}});
    [
        json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "quick"},
            "provisioner": "mountlet.dev/local", "reclaimPolicy": "Delete"}),
        json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db", "namespace": "n"}, "spec": {
            "replicas": replicas,
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": labels},
            "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete"},
            "template": {"metadata": {"labels": labels}, "spec": pod},
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
        }}),
    ]
}

fn pod_names(engine: &Engine) -> Vec<String> {
    engine.api.store.list::<Pod>().iter().map(|pod| pod.name().to_owned()).collect()
}

#[test]
fn a_workload_gets_pods_and_claims_which_go_with_it() {
    let scratch = Scratch::new();
    scratch.with_engine(async |engine| {
        apply(engine, &database(2)).await;
        assert_eq!(pod_names(engine), ["db-0", "db-1"]);
        assert!(
            engine
                .api
                .store
                .list::<Claim>()
                .iter()
                .all(|claim| crate::node::object::is_bound(claim))
        );
        assert_eq!(scratch.claim_folders(), 2);
        let key = Key::new(Kind::Pod, "n", "db-0");
        let [(_, wait)] = &engine.forecast.waits.of(&key)[..] else { panic!("not one wait") };
        assert!(wait.message.contains("nodeSelector") && !engine.forecast.can_progress(&key, wait));

        apply(engine, &database(1)).await;
        assert_eq!((pod_names(engine), scratch.claim_folders()), (vec!["db-0".to_owned()], 2));
        engine.api.delete(&Key::new(Kind::StatefulSet, "n", "db"), None).unwrap();
        settle().await;
        assert_eq!((pod_names(engine).len(), scratch.claim_folders()), (0, 0));
    });
}

#[test]
fn no_unreadable_record_releases_a_claim() {
    for kind in [
        Kind::StatefulSet,
        Kind::Pod,
        Kind::PersistentVolumeClaim,
        Kind::PersistentVolume,
        Kind::StorageClass,
    ] {
        let scratch = Scratch::new();
        scratch.with_engine(async |engine| apply(engine, &database(1)).await);
        scratch.damage(kind);
        scratch.with_engine(async |engine| {
            settle().await;
            let store = &engine.api.store;
            assert!(
                store.knows(&Key::new(Kind::PersistentVolumeClaim, "n", "data-db-0")),
                "{kind:?}"
            );
            assert!(!store.list::<Claim>().iter().any(|claim| is_deleting(&**claim)), "{kind:?}");
            assert_eq!(scratch.claim_folders(), 1, "{kind:?}");
        });
    }
}

#[test]
fn a_deletion_waits_for_the_other_half_of_a_binding_to_be_readable() {
    for (damaged, deleted) in [
        (Kind::PersistentVolume, Kind::PersistentVolumeClaim),
        (Kind::PersistentVolumeClaim, Kind::PersistentVolume),
    ] {
        let scratch = Scratch::new();
        scratch.with_engine(async |engine| apply(engine, &database(1)).await);
        scratch.damage(damaged);
        scratch.with_engine(async |engine| {
            let store = &engine.api.store;
            engine.api.delete(&store.objects(deleted)[0].key(), None).unwrap();
            settle().await;
            assert_eq!(store.list::<Claim>().len() + store.list::<PersistentVolume>().len(), 1);
            assert_eq!(scratch.claim_folders(), 1);
        });
    }
}

#[test]
fn no_other_class_stands_in_for_a_default_that_is_set_aside() {
    let class = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass",
        "metadata": {"name": "safe", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
        "provisioner": "mountlet.dev/local", "reclaimPolicy": "Retain"});
    let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim",
        "metadata": {"name": "c", "namespace": "n", "annotations": {claims::SELECTED_NODE: local_node::of_host().name}},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}});
    let scratch = Scratch::new();
    scratch.with_engine(async |engine| apply(engine, std::slice::from_ref(&class)).await);
    scratch.damage(Kind::StorageClass);
    scratch.with_engine(async |engine| {
        claims::add_built_in_class(&engine.api.store).unwrap();
        apply(engine, &[claim]).await;
        let waits = engine.forecast.waits.of(&Key::new(Kind::PersistentVolumeClaim, "n", "c"));
        assert!(waits[0].1.message.contains("may be the default is set aside"));
        assert_eq!(scratch.claim_folders(), 0);

        apply(engine, &[class]).await;
        let volume = engine.api.store.list::<PersistentVolume>()[0].spec.clone().unwrap();
        assert_eq!(volume.storage_class_name.as_deref(), Some("safe"));
    });
}
