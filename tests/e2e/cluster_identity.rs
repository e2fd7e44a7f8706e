//! Workload identity, on the cluster of `mounter_cluster`.

use serde_json::{Value, json};

use crate::claims::{claim, claimed, class};
use crate::cluster_fixtures::{Cluster, SYSTEM};
use crate::mounter_fixtures::*;
use crate::sandbox::{eventually, sh};

impl Cluster<'_> {
    pub fn a_utility_has_a_valid_token_of_its_pods(&self) {
        let asking =
            |name, audience| mounter(name, json!({"serviceAccountToken": {"audience": audience}}));
        let retained = json!({"reclaimPolicy": "Retain"});
        let class = class("identity", json!({"mounter": "identity"}), retained);
        let user = |name, account: &str| {
            let mut pod = pod(name, claimed("identity"), IDLE);
            pod["spec"]["serviceAccountName"] = account.into();
            pod
        };
        sh("kubectl create serviceaccount alice");
        self.apply(&[
            asking("identity", "store"),
            asking("other", "elsewhere"),
            class,
            claim("identity", "identity"),
        ]);
        self.apply(&[user("one", "alice"), user("two", "alice")]);
        sh("kubectl wait pod/one pod/two --for=condition=Ready --timeout=90s");
        let supervisor = Process::supervisor();
        assert!(supervisor.proc("environ").contains("TOKEN_FILE=/mountlet/token"));
        // Returns the pod that the token is bound to, if the API server accepts it.
        let owner = || {
            let spec = json!({"token": supervisor.read("/mountlet/token"), "audiences": ["store"]});
            let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": spec});
            let review = sh(&format!(
                "kubectl create -o json -f {}",
                self.0.write("review.json", review.to_string())
            ));
            let user = review.parse::<Value>().unwrap()["status"]["user"].take();
            let pod = user["extra"]["authentication.kubernetes.io/pod-name"][0].as_str();
            pod.filter(|_| user["username"] == "system:serviceaccount:default:alice")
                .map(String::from)
        };
        let first = owner().unwrap();
        sh(&format!("kubectl delete pod {first}"));
        eventually("the token is the other pod's", || owner().is_some_and(|it| it != first));

        self.apply(&[user("bob", "default")]);
        sh("kubectl wait pod/bob --for=condition=Ready --timeout=90s");
        let pods =
            sh(&format!("{SYSTEM} get pods --selector mountlet.dev/mounter=identity -o name"));
        assert_eq!(pods.lines().count(), 2);
        self.delete("pod/one pod/two pod/bob pvc/identity mounter/identity mounter/other --ignore-not-found");
    }
}
