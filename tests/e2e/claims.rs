//! Claims of a Mounter's StorageClass, on one machine.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::healing_fixtures::{SWITCH, Serve, apply, switchable};
use crate::mounter::{assert_nothing_is_left, once, run, with_bindfs};
use crate::mounter_fixtures::*;
use crate::sandbox::{eventually, mountlet, mountlet_with_input, sh};
use crate::serve::{ctl, ready};

/// A class of the Mounter `m`, whose store is [`DOCS`].
pub fn class(name: &str, parameters: Value, changes: Value) -> Value {
    let parameters = merged(json!({"mounter": "m", "share": "docs"}), parameters);
    let class = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name},
        "provisioner": "csi.mountlet.dev", "parameters": parameters});
    merged(class, changes)
}

fn sub_dir(template: &str) -> Value {
    json!({"mountlet.dev/subDir": template})
}

pub fn claim(name: &str, class: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": {
        "storageClassName": class, "accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}},
    }})
}

pub fn claimed(name: &str) -> Value {
    json!({"name": "data", "persistentVolumeClaim": {"claimName": name}})
}

pub fn secret(name: &str, key: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {"key": key}})
}

/// The parameters of a class whose volumes get the Secret of this name.
pub fn with_login(name: &str) -> Value {
    json!({"csi.storage.k8s.io/node-publish-secret-name": name,
        "csi.storage.k8s.io/node-publish-secret-namespace": "${pvc.namespace}"})
}

fn stored(path: &str) -> PathBuf {
    PathBuf::from(DOCS).join(path)
}

fn top_of_store() -> String {
    sh(&format!("ls -A {DOCS}")).replace('\n', " ")
}

/// Makes a claim, and has a pod write a file of its name there.
fn use_claim(name: &str, class: &str) {
    let mut writer = once(claimed(name), &format!("echo data >/data/{name}"));
    writer["metadata"]["name"] = name.into();
    apply(&[claim(name, class), writer]);
    ctl(&format!("wait pod/{name} --for=jsonpath={{.status.phase}}=Succeeded --timeout=60s"));
    ctl(&format!("delete pod {name}"));
}

#[test]
fn a_run_gives_each_kind_of_claim_its_own_folder_and_deletes_it() {
    with_bindfs(|sandbox| {
        let utility =
            scripted("grep -q hunter2 $SECRETS_DIR/key && exec bindfs -f $1 $MOUNT_POINT");
        for mode in ["Immediate", "WaitForFirstConsumer"] {
            let template = json!({"spec": claim("", "c")["spec"]});
            let ephemeral = json!({"name": "data", "ephemeral": {"volumeClaimTemplate": template}});
            for (volume, more) in
                [(claimed("test-data"), vec![claim("test-data", "c")]), (ephemeral, vec![])]
            {
                let objects = [
                    mounter("m", utility.clone()),
                    secret("test-data", "hunter2"),
                    class("c", with_login("${pvc.name}"), json!({"volumeBindingMode": mode})),
                    once(
                        volume,
                        "mkdir /data/a; echo x >/data/a/b; chmod 500 /data/a; ls -A /data",
                    ),
                ];
                run(sandbox, &[&objects[..], &more].concat()).success().prints("a\n");
                assert_eq!(top_of_store(), "greeting sub ");
            }
        }
        let named = [
            mounter("m", utility),
            secret("a", "hunter2"),
            class("c", merged(with_login("a"), sub_dir("named")), json!({})),
            claim("a", "c"),
            once(claimed("a"), "echo x >/data/file"),
        ];
        mountlet(&["run", "--name", "n", &sandbox.write("named.yaml", manifest(&named))]).success();
        assert!(stored("named/file").exists());
        mountlet(&["prune", "--name", "n"]).success();
        assert_eq!(top_of_store(), "greeting sub ");

        let kept =
            class("c", sub_dir("${pvc.namespace}/${pvc.name}"), json!({"reclaimPolicy": "Retain"}));
        let objects = [
            mounter("m", json!({})),
            kept,
            claim("a", "c"),
            once(claimed("a"), "echo x >>/data/log"),
        ];
        (0..2).for_each(|_| drop(run(sandbox, &objects).success()));
        assert_eq!(fs::read_to_string(stored("default/a/log")).unwrap(), "x\nx\n");
    });
}

#[test]
fn a_deletion_takes_only_what_is_the_claims_own() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let classes = [("own", "${pvc.name}"), ("one", "one"), ("within", "one/in"), ("empty", "")];
        apply(&classes.map(|(name, template)| class(name, sub_dir(template), json!({}))));
        apply(&[mounter("m", json!({}))]);
        for (name, class) in
            [("sub", "own"), ("linked", "own"), ("a", "one"), ("b", "within"), ("c", "empty")]
        {
            use_claim(name, class);
        }
        apply(&[claim("unused", "one")]);
        sh(&format!(
            "ln -s ../sub {DOCS}/linked/link; ln -s /shares/docs/sub {DOCS}/linked/absolute"
        ));
        ctl("delete pvc sub linked a c");
        assert_eq!(top_of_store(), ".mountlet greeting one sub ");
        assert!(["sub/inner", "sub/sub", "one/a", "one/in/b"].iter().all(|it| stored(it).exists()));
        ctl("delete pvc b");
        assert!(stored("one/in/b").exists(), "a claim that has never been mounted has it too");

        use_claim("mounted", "own");
        sh(&format!("mkdir {DOCS}/mounted/inner; mount --bind {DOCS}/sub {DOCS}/mounted/inner"));
        ctl("delete pvc mounted --wait=false");
        eventually("the mount is named", || {
            ctl("describe pvc mounted").contains("is a mount point")
        });
        assert!(stored("sub/inner").exists());
        sh(&format!("umount {DOCS}/mounted/inner"));
        ctl("wait pvc/mounted --for=delete --timeout=90s");
        assert!(!stored("mounted").exists());
        assert_nothing_is_left();
        serve.stop(Signal::TERM);
    });
}

#[test]
fn a_deletion_outlasts_an_outage_and_a_crash_and_keeps_the_objects_that_it_needs() {
    with_bindfs(|sandbox| {
        let serve = Serve::start(&[]);
        let parameters = merged(with_login("login"), sub_dir("${pvc.name}"));
        let objects = [
            mounter("m", switchable()),
            secret("login", "k"),
            class("c", parameters, json!({})),
            claim("a", "c"),
        ];
        apply(&objects);
        use_claim("a", "c");
        sh(&format!("cd {DOCS}/a; seq 3000 | xargs touch; touch {SWITCH}"));
        ctl(&format!("delete -f {} --wait=false", sandbox.write("all.yaml", manifest(&objects))));
        eventually("the volume has an event", || ctl("describe pv").contains("VolumeFailedDelete"));
        fs::remove_file(SWITCH).unwrap();
        eventually("the removal has begun", || {
            stored("a").read_dir().map_or(0, Iterator::count) < 3000
        });
        serve.stop(Signal::KILL);

        let serve = Serve::start(&[]);
        ctl("wait pvc/a mounter/m secret/login --for=delete --timeout=90s");
        assert_eq!(top_of_store(), "greeting sub ");
        assert_nothing_is_left();
        serve.stop(Signal::TERM);
    });
}

#[test]
fn a_stateful_set_gets_claims_that_grow_and_heal() {
    with_bindfs(|_| {
        for healing in each_healing() {
            let serve = Serve::start(&[]);
            let (labels, mut spec) =
                (json!({"app": "db"}), pod("db", json!({}), IDLE)["spec"].clone());
            spec["volumes"] = json!([]);
            let set = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"}, "spec": {
                "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec},
                "volumeClaimTemplates": [claim("data", "c")],
                "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete"},
            }});
            let mut larger = claim("data-db-0", "c");
            larger["spec"]["resources"]["requests"]["storage"] = "5Gi".into();
            apply(&[mounter("m", healing), class("c", sub_dir("${pvc.name}"), json!({})), set]);
            let app = Process::app("db");
            // So does an object store forget an empty folder.
            fs::remove_dir(stored("data-db-0")).unwrap();
            Process::bindfs("docs").kill();
            fs::write(app.path("/data/file"), "x").unwrap();
            assert_eq!(app.path("/data").read_dir().unwrap().count(), 1);
            assert!(stored("data-db-0/file").exists());

            mountlet_with_input(&["apply", "-f", "-"], &manifest(&[larger.clone()]))
                .exits(1)
                .says("allowVolumeExpansion");
            apply(&[class("c", sub_dir("${pvc.name}"), json!({"allowVolumeExpansion": true}))]);
            apply(&[larger]);
            ctl("wait pvc/data-db-0 --for=jsonpath={.status.capacity.storage}=5Gi --timeout=60s");
            assert!(ctl("get pv").contains("5Gi"));
            ctl("delete mounter/m statefulset/db storageclass/c --timeout=90s");
            assert_eq!(top_of_store(), "greeting sub ");
            assert_nothing_is_left();
            serve.stop(Signal::TERM);
        }
    });
}

#[test]
fn a_wrong_class_is_named_by_check_and_by_an_event() {
    with_bindfs(|sandbox| {
        let objects =
            [class("c", json!({}), json!({})), claim("a", "c"), once(claimed("a"), "true")];
        run(sandbox, &objects).exits(125).says("Mounter \"m\" not found");
        let serve = Serve::start(&[]);
        let closed = mounter("closed", json!({"namespaces": ["team"]}));
        let cases = [
            (json!({"share": "A"}), json!({}), "must match [a-z]+"),
            (json!({"bucket": "b"}), json!({}), "no parameter \"bucket\""),
            (json!({"mounter": ""}), json!({}), "set the parameter `mounter`"),
            (json!({"mounter": "closed"}), json!({}), "closed to namespace default"),
            (sub_dir("/"), json!({}), "the store's root"),
            (sub_dir("../${pvc.name}"), json!({}), "path element"),
            (sub_dir("${pvc.uid}"), json!({}), "cannot fill in ${pvc.uid}"),
            (json!({"csi.storage.k8s.io/node-publish-secret-name": "a"}), json!({}), "needs both"),
            (json!({}), json!({"mountOptions": ["uid=7"]}), "\"uid\" is not supported"),
        ];
        for (index, (parameters, changes, words)) in cases.into_iter().enumerate() {
            let name = format!("c{index}");
            let objects = [
                mounter("m", json!({})),
                closed.clone(),
                class(&name, parameters, changes),
                claim(&name, &name),
            ];
            mountlet(&["check", &sandbox.write("class.yaml", manifest(&objects))])
                .exits(1)
                .says(words)
                .says("class.yaml:");
            apply(&objects);
            eventually(words, || ctl(&format!("describe pvc {name}")).contains(words));
        }
        apply(&[mounter("closed", json!({})), pod("app", claimed("c3"), IDLE)]);
        ready("app");
        serve.finish();
    });
}

#[test]
fn a_deletion_that_is_given_up_while_its_store_hangs_keeps_the_folder() {
    with_bindfs(|_| {
        let serve = Serve::start(&[]);
        let script = "while [ -e $1/down ]; do sleep 0.0501; done; exec bindfs -f $1 $MOUNT_POINT";
        apply(&[mounter("m", scripted(script)), class("c", sub_dir("${pvc.name}"), json!({}))]);
        use_claim("a", "c");
        fs::write(SWITCH, "").unwrap();
        ctl("delete pvc a --wait=false");
        Process::wait_for("the utility", |words| words == ["sleep", "0.0501"]);
        let mut volume = ctl("get pv -o json").parse::<Value>().unwrap()["items"][0].take();
        volume["spec"]["persistentVolumeReclaimPolicy"] = "Retain".into();
        apply(&[volume]);
        ctl("wait pvc/a --for=delete --timeout=90s");
        assert_nothing_is_left();
        assert!(stored("a/a").exists());
        serve.stop(Signal::TERM);
    });
}
