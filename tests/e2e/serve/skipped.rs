//! What the user is told of programs that need the Kubernetes API.

use serde_json::json;

use super::{FOREVER, apply, ctl, exec, serve, try_ctl};
use crate::pods::{claim, container, object, pod, run, with_busybox, workload};

#[test]
fn the_folders_of_ranchers_provisioner_are_said_to_be_unused() {
    with_busybox(|sandbox| {
        let config = json!({"nodePathMap": [{"node": "any", "paths": ["/opt/mine"]}]}).to_string();
        let map = object("ConfigMap", "paths", json!({"data": {"config.json": config}}));
        let class = |name, parameters| {
            let fields = json!({"provisioner": "rancher.io/local-path", "parameters": parameters});
            object("StorageClass", name, fields)
        };
        let image = json!({"image": "localhost/rancher/local-path-provisioner:v1"});
        let program = pod("provisioner", &[container("c", "", image)], json!({}));
        let program = workload("Deployment", &program, json!({"replicas": 0}));
        let (real, unused) =
            (sandbox.root().join("claims"), "not use /opt/mine of configmap/paths");
        let real = real.to_str().unwrap();
        let brief = pod("brief", &[container("c", "true", json!({}))], json!({}));
        let all = [program, class("a", json!({})), map.clone(), brief];
        run(&all, &[]).success().says("cannot work here").says(real).says(unused);

        let _node = serve(&[]);
        apply(&[map]).says(real).says(unused);
        apply(&[class("a", json!({}))]).says(real).says(unused);
        apply(&[class("b", json!({"nodePath": "/srv", "pathPattern": "x"}))])
            .says("the nodePath /srv, the pathPattern x");
        apply(&[claim("one", json!({"storageClassName": "a"}))]).says(unused);
        assert_eq!(apply(&[claim("two", json!({}))]).stderr, "");
    });
}

#[test]
fn a_skipped_sidecar_never_looks_alive() {
    with_busybox(|_| {
        let _node = serve(&[]);
        let sidecar = json!({"name": "side", "image": "localhost/csi-provisioner:v5"});
        let mixed = pod("mixed", &[sidecar.clone(), container("c", FOREVER, json!({}))], json!({}));
        let alone = pod("alone", &[sidecar], json!({}));
        apply(&[
            workload("Deployment", &mixed, json!({})),
            workload("Deployment", &alone, json!({})),
            workload("StatefulSet", &alone, json!({"replicas": 2})),
        ]);
        let waited = try_ctl("wait --for=condition=Available deploy --all --timeout=90s").success();
        waited
            .prints("deployment.apps/mixed condition met\n")
            .says("deployment/alone runs no container");
        ctl("wait --for=create pod/alone-1 --timeout=90s");
        try_ctl("wait --for=condition=Ready pod/alone-1 --timeout=90s")
            .exits(1)
            .says("never ready");
        ctl("wait --for=jsonpath={.status.reason}=Skipped pod/alone-1 --timeout=90s");

        for (objects, state) in [
            ("deploy/alone", " 0/1 "),
            ("sts/alone", " 0/2 "),
            ("pod/alone-1", " Skipped "),
            ("deploy/mixed", " 1/1 "),
            ("pods -l app=mixed", " Running "),
        ] {
            let table = ctl(&format!("get {objects}"));
            assert!(table.contains(state) && table.contains("skipped side: "), "{table}");
        }
        assert!(ctl("describe pods -l app=mixed").contains("Skipped, CSI controller sidecars"));
        try_ctl("logs deploy/mixed -c side").exits(1).says("was skipped").says("Kubernetes API");
        try_ctl("exec deploy/mixed -c side -- true").exits(1).says("was skipped");
        assert_eq!(exec("deploy/mixed", "echo here"), "here\n");
        ctl("delete deploy,sts --all");
    });
}
