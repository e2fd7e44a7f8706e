//! The cases in `tests/conformance`, which hold what real Kubernetes did.

use std::fs;
use std::path::PathBuf;

use crate::pods::{Host, with_busybox};
use crate::sandbox::{mountlet, project};

/// Each manifest of a folder, with what is expected of it.
fn cases(folder: &str) -> Vec<(String, String)> {
    let entries = fs::read_dir(project("tests/conformance").join(folder)).unwrap();
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().unwrap() == "yaml");
    paths.sort();
    assert!(!paths.is_empty());
    let with_expectation = |path: PathBuf| {
        let expected = fs::read_to_string(path.with_extension("expected")).unwrap_or_default();
        (path.to_str().unwrap().to_owned(), expected)
    };
    paths.into_iter().map(with_expectation).collect()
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
        for (case, _) in cases("hazards") {
            mountlet(&["run", &case]).success();
            host.assert_unchanged();
        }
        assert_eq!(fs::read_to_string("/run/cases/hazard/data/canary").unwrap(), "precious\n");
    });
}
