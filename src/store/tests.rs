use futures_util::FutureExt;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod};
use serde_json::json;
use tempfile::TempDir;

use super::*;

fn open(scratch: &TempDir) -> Store {
    let (disk, memory) = (scratch.path().join("disk"), scratch.path().join("memory"));
    Store::open(Folders { disk, memory, on_disk: |kind| kind != Kind::Pod }).unwrap()
}

fn named<T: serde::de::DeserializeOwned>(name: &str) -> T {
    serde_json::from_value(json!({"metadata": {"name": name, "namespace": "n"}})).unwrap()
}

/// Returns a store whose ConfigMap and claim `bad` cannot be read, beside a sound ConfigMap.
fn damaged(scratch: &TempDir) -> (Store, [Key; 2]) {
    let store = open(scratch);
    let bad: [Object; 2] =
        [named::<ConfigMap>("bad").into(), named::<PersistentVolumeClaim>("bad").into()];
    store.create(named::<ConfigMap>("good")).unwrap();
    for object in &bad {
        store.create(object.clone()).unwrap();
        fs::write(store.file(&object.key()).0, "{torn").unwrap();
    }
    (open(scratch), bad.map(|object| object.key()))
}

#[test]
fn updates_outlive_the_process_and_observations_do_not() {
    let scratch = TempDir::new().unwrap();
    let (store, key) = (open(&scratch), Key::new(Kind::ConfigMap, "n", "c"));
    store.create(named::<ConfigMap>("c")).unwrap();
    store.update(&key, |map: &mut ConfigMap| map.immutable = Some(true)).unwrap();
    let written = store.object(&key);
    store.observe(&key, |map: &mut ConfigMap| map.immutable = None);
    assert_ne!(store.object(&key), written);
    assert_eq!(open(&scratch).get::<ConfigMap>("n", "c").unwrap().immutable, Some(true));

    store.remove(&key).unwrap();
    assert_eq!(open(&scratch).object(&key), None);
}

#[test]
fn a_kind_that_need_not_outlive_a_reboot_stays_off_the_disk() {
    let scratch = TempDir::new().unwrap();
    open(&scratch).create(named::<Pod>("p")).unwrap();
    assert!(!scratch.path().join("disk").exists());
    assert_eq!(open(&scratch).list::<Pod>().len(), 1);
}

#[tokio::test]
async fn a_subscriber_hears_of_real_changes_to_its_kinds() {
    let scratch = TempDir::new().unwrap();
    let store = open(&scratch);
    let mut changes = store.watch(&[Kind::ConfigMap]);
    store.create(named::<Pod>("p")).unwrap();
    assert!(changes.next().now_or_never().is_none());
    store.create(named::<ConfigMap>("c")).unwrap();
    assert!(changes.next().now_or_never().is_some());
    store.update(&Key::new(Kind::ConfigMap, "n", "c"), |_: &mut ConfigMap| {}).unwrap();
    assert!(changes.next().now_or_never().is_none());
}

#[test]
fn an_unreadable_object_is_neither_there_nor_deleted() {
    let scratch = TempDir::new().unwrap();
    let (store, [map, _]) = damaged(&scratch);
    assert_eq!(store.list::<ConfigMap>().len(), 1);
    assert!(store.knows(&map) && store.may_exist(&map, "any"));
    let error = store.require::<ConfigMap>("n", "bad").unwrap_err();
    assert!(!crate::pending::is_missing(&error));
    assert!(error.to_string().ends_with("restore the file, or apply the object again"), "{error}");
    store.remove(&map).unwrap();
    assert!(store.file(&map).0.exists());
}

#[test]
fn only_an_object_that_nothing_knows_by_uid_can_be_replaced() {
    let scratch = TempDir::new().unwrap();
    let (store, [map, claim]) = damaged(&scratch);
    store.create(named::<ConfigMap>("bad")).unwrap();
    store.require::<ConfigMap>("n", "bad").unwrap();
    let kept = store.file(&map).0.with_added_extension("unreadable");
    assert_eq!(fs::read(kept).unwrap(), b"{torn");

    assert!(store.create(named::<PersistentVolumeClaim>("bad")).is_err());
    assert_eq!(fs::read(store.file(&claim).0).unwrap(), b"{torn");
    let kept = store.give_up_set_aside(|_| true).unwrap();
    assert!(!store.knows(&claim) && !open(&scratch).knows(&claim));
    assert_eq!(fs::read(&kept[0]).unwrap(), b"{torn");
}
