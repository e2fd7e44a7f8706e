//! The store as the node uses it. `tests/e2e/image*.rs` cover unpacking and registries.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::state::Root;

const NAME: &str = "localhost/app:test";

struct Fixture {
    folder: tempfile::TempDir,
    store: Store,
}

impl Fixture {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(&Root::open(&folder.path().join("root")).unwrap());
        Self { folder, store }
    }

    /// Adds an image of one layer, which holds the file `version`. It is written straight into the
    /// store, as unpacking needs root.
    fn load(&self, name: &str, version: u8) -> Tag {
        let id = digest::Digest::of([version]);
        let record =
            store::Record { layers: vec![id.hex().to_owned()], config: Default::default() };
        let image = self.store.hold_or_add(&id, &record).unwrap();
        fs::create_dir_all(&image.layers[0]).unwrap();
        fs::write(image.layers[0].join("version"), [version]).unwrap();
        let name = name.parse::<Reference>().unwrap().to_string();
        let tag = Tag { name, id, digests: Vec::new(), size: 1, loaded: true };
        self.store.tag(&tag).unwrap();
        tag
    }

    fn get(&self, name: &str, policy: PullPolicy) -> Result<Image> {
        fn sendable<T: Send>(future: T) -> T {
            future
        }
        // Without a runtime, so that a thread pool, a timer or a socket would panic.
        let logins = Logins::default();
        let get = sendable(self.store.get(name, policy, &logins));
        futures_util::FutureExt::now_or_never(get).expect("it should not wait")
    }
}

#[test]
fn a_loaded_image_needs_no_registry() {
    let fixture = Fixture::new();
    let tag = fixture.load("app", 1);
    for policy in ["Always", "IfNotPresent", "Never"] {
        let image = fixture.get("docker.io/library/app:latest", PullPolicy::of(Some(policy)));
        assert_eq!(image.unwrap().id, tag.id.to_string());
    }
}

#[test]
fn an_absent_image_that_cannot_be_pulled_names_the_cure() {
    let fixture = Fixture::new();
    for (name, policy) in [(NAME, PullPolicy::Always), ("app", PullPolicy::Never)] {
        let error = fixture.get(name, policy).unwrap_err();
        assert!(format!("{error:#}").contains("mountlet image load"), "{error:#}");
    }
}

#[test]
fn an_unreachable_registry_falls_back_on_the_store() {
    let fixture = Fixture::new();
    // Bound but not listening, so the port is ours and refuses.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let name = format!("{}/app", socket.local_addr().unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let get = || runtime.block_on(fixture.store.get(&name, PullPolicy::Always, &Logins::default()));
    assert!(get().is_err());
    let tag = Tag { loaded: false, ..fixture.load(&name, 1) };
    fixture.store.tag(&tag).unwrap();
    assert_eq!(get().unwrap().id, tag.id.to_string());
    assert!(runtime.block_on(fixture.store.pull(&name)).is_err());
}

#[test]
fn pull_secrets_are_tried_in_turn() {
    let fixture = Fixture::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let registry = listener.local_addr().unwrap().to_string();
    let tag = Tag {
        loaded: false,
        digests: vec![digest::Digest::of("")],
        ..fixture.load(&format!("{registry}/app"), 1)
    };
    fixture.store.tag(&tag).unwrap();
    let current = format!("200 OK\r\ndocker-content-digest: {}", tag.digests[0]);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: String = lines.take_while(|line| !line.is_empty()).collect();
            let refusal = "401 Unauthorized\r\nwww-authenticate: Basic realm=\"test\"";
            let head = if request.contains("dXNlcjpyaWdodA==") { &current } else { refusal };
            write!(stream, "HTTP/1.1 {head}\r\nconnection: close\r\n\r\n").unwrap();
        }
    });
    let secrets = ["wrong", "right"].map(|password| {
        json!({&registry: {"username": "user", "password": password}}).to_string().into_bytes()
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let get = |secrets: &[Vec<u8>]| {
        let logins = Logins { secrets: secrets.to_vec(), kubelet_file: None };
        runtime.block_on(fixture.store.get(&tag.name, PullPolicy::Always, &logins))
    };
    assert_eq!(get(&secrets[..]).unwrap().id, tag.id.to_string());
    // A refusal is an answer, so the store's copy does not stand in.
    assert!(format!("{:#}", get(&secrets[..1]).unwrap_err()).contains("401"));
}

#[test]
fn no_layer_is_pruned_for_a_record_that_cannot_be_read() {
    for folder in [store::TAGS, store::RECORDS] {
        let fixture = Fixture::new();
        fixture.load(NAME, 1);
        fs::write(&crate::state::list(&fixture.store.folder(folder)).unwrap()[0], "").unwrap();
        assert_eq!(fixture.store.prune().unwrap().layers, 0);
        let error = fixture.get(NAME, PullPolicy::Never).unwrap_err();
        assert!(format!("{error:#}").contains("load the image again"), "{error:#}");
    }
}

#[derive(Clone, Debug)]
enum Step {
    Load(u8),
    Get,
    PinAndDrop,
    Drop,
    RemoveHolder,
    Untag,
}

fn step() -> impl Strategy<Value = Step> {
    let plain = vec![Step::Get, Step::PinAndDrop, Step::Drop, Step::RemoveHolder, Step::Untag];
    prop_oneof![1 => (0..3u8).prop_map(Step::Load), 3 => prop::sample::select(plain)]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, ..crate::seeded() })]

    #[test]
    fn exactly_the_named_held_and_pinned_layers_stay(steps in prop::collection::vec(step(), 24)) {
        let fixture = Fixture::new();
        let (mut named, mut held, mut pinned) = (None, Vec::new(), Vec::new());
        for (number, step) in steps.into_iter().enumerate() {
            match step {
                Step::Load(version) => {
                    fixture.load(NAME, version);
                    named = Some(version);
                }
                Step::Get => held.extend(named.zip(fixture.get(NAME, PullPolicy::Never).ok())),
                Step::PinAndDrop => if let Some((version, image)) = held.pop() {
                    let holder = fixture.folder.path().join(number.to_string());
                    fs::create_dir(&holder).unwrap();
                    image.pin(&holder).unwrap();
                    pinned.push((version, holder));
                },
                Step::Drop => drop(held.pop()),
                Step::RemoveHolder => if let Some((_, holder)) = pinned.pop() {
                    fs::remove_dir(holder).unwrap();
                },
                Step::Untag => prop_assert_eq!(fixture.store.untag(NAME).is_ok(), named.take().is_some()),
            }
            fixture.store.prune().unwrap();
            let users = held.iter().map(|user| user.0).chain(pinned.iter().map(|user| user.0));
            let expected: std::collections::BTreeSet<u8> = users.chain(named).collect();
            let layers = fs::read_dir(fixture.store.folder(store::LAYERS)).unwrap();
            let version = |layer: fs::DirEntry| fs::read(layer.path().join("version")).unwrap()[0];
            prop_assert_eq!(expected, layers.flatten().map(version).collect());
        }
    }
}
