//! The conformance and security tests on other runtimes than the distribution's runc.

use crate::pods::{RUNTIME, with_busybox};
use crate::sandbox::{peers, project, sh};
use crate::{conformance, security};

fn check_all_on(program: String) {
    with_busybox(|_| {
        sh(project("tests/reference/unmix-cgroups").to_str().unwrap());
        // That case shows what the runtime itself puts in /dev, and was recorded on runc.
        let except: &[&str] = if program.ends_with("crun") { &["system-mounts.yaml"] } else { &[] };
        conformance::check_runs(&["--runtime", &program, "--network", "none"], except);
        RUNTIME.set(program).unwrap();
        security::check_all();
    });
}

#[test]
fn the_distributions_crun() {
    check_all_on("crun".to_owned());
}

#[test]
fn a_current_crun() {
    check_all_on(format!("{}/podman/bin/crun", peers()));
}

#[test]
fn a_current_runc() {
    check_all_on(format!("{}/podman/bin/runc", peers()));
}
