//! The Mounters of remote stores as the backends of a StorageClass.

use std::fs::{self, File};
use std::io::Write;

use rustix::process::Signal;
use serde_json::json;

use super::shipped::with_each;
use crate::claims::{claim, claimed, class, with_login};
use crate::mounter_fixtures::merged;
use crate::serve::{apply, ctl, serve};
use crate::sharing::start;

#[test]
fn a_claim_is_shared_flushed_and_deleted() {
    with_each(&["s3", "rclone", "sshfs"], |shipped| {
        let (node, source) = (serve(&[]), shipped.volume(json!({}))["csi"].clone());
        let login = source["nodePublishSecretRef"]["name"].as_str().map_or(json!({}), with_login);
        let parameters = merged(source["volumeAttributes"].clone(), login);
        let parameters = merged(parameters, json!({"mountlet.dev/subDir": "claims/${pvc.name}"}));
        apply(&shipped.objects(class("c", json!({}), json!({"parameters": parameters}))));
        apply(&[claim("c", "c")]);
        let [first, second] = ["first", "second"].map(|name| start(name, claimed("c"), |_| {}));
        // The folder is still empty, which an object store may not keep.
        shipped.utility().kill();
        let mut open = File::create(second.path("/data/open")).unwrap();
        open.write_all(b"still open").unwrap();
        fs::create_dir(first.path("/data/in")).unwrap();
        fs::write(first.path("/data/in/result"), "done").unwrap();
        ctl("delete pod first");
        assert_eq!(shipped.stored_file("claims/c/in/result"), "done");
        drop(open);
        ctl("delete pod/second pvc/c storageclass/c");
        let stored = shipped.stored();
        assert!(!stored.join("claims/c").exists() && !stored.join(".mountlet").exists());
        assert!(stored.join("greeting").exists());
        assert!(!ctl("get events").contains("FlushCutShort"));
        node.stop(Signal::TERM).success();
    });
}
