//! The cases in `tests/conformance`, which hold what real Kubernetes did.

use std::fs;
use std::path::Path;

use crate::pods::{Host, with_busybox};
use crate::sandbox::{mountlet, project};

fn manifests(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(project("tests/conformance").join(folder)).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path().into_os_string().into_string().unwrap());
    let mut paths: Vec<String> = paths.filter(|path| path.ends_with(".yaml")).collect();
    paths.sort();
    assert!(!paths.is_empty());
    paths
}

/// Returns each manifest of a folder, with what is expected of it.
fn cases(folder: &str) -> Vec<(String, String)> {
    let with_expectation = |path: String| {
        let file = Path::new(&path).with_extension("expected");
        let expected = fs::read_to_string(&file).unwrap_or_default();
        // Any output holds the empty text, so such a case could not fail.
        assert!(!expected.trim().is_empty(), "{} is missing or empty", file.display());
        (path, expected)
    };
    manifests(folder).into_iter().map(with_expectation).collect()
}

pub fn check_runs(options: &[&str], except: &[&str]) {
    for (case, expected) in cases("runs") {
        if except.iter().any(|name| case.ends_with(name)) {
            continue;
        }
        println!("{case}");
        let host = Host::now();
        mountlet(&[&["run", "--no-prefix", &case], options].concat()).success().prints(&expected);
        host.assert_unchanged();
    }
}

#[test]
fn pods_see_what_they_see_under_the_kubelet() {
    with_busybox(|_| check_runs(&[], &[]));
}

#[test]
fn what_the_api_server_refuses_touches_nothing() {
    crate::sandbox::sandbox(|sandbox| {
        for (case, field) in cases("refused") {
            mountlet(&["run", &case]).exits(125).says(field.trim());
            assert!(!sandbox.root().exists());
        }
    });
}

#[test]
fn what_the_kubelet_retries_for_ever_fails_with_its_cause() {
    with_busybox(|_| {
        let host = Host::now();
        for (case, word) in cases("stuck") {
            mountlet(&["run", &case]).exits(125).says(word.trim()).says("cannot start").prints("");
            host.assert_unchanged();
        }
    });
}

#[test]
fn hazards_lose_no_file_and_leave_no_mount() {
    with_busybox(|_| {
        let host = Host::now();
        for case in manifests("hazards") {
            mountlet(&["run", &case]).success();
            host.assert_unchanged();
        }
        assert_eq!(fs::read_to_string("/run/cases/hazard/data/canary").unwrap(), "precious\n");
    });
}
