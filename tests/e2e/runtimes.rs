//! The conformance and security tests on other runtimes than the distribution's runc.

use crate::pods::{RUNTIME, with_busybox};
use crate::sandbox::{peers, sh};
use crate::{conformance, security};

fn check_all_on(program: String) {
    with_busybox(|_| {
        // crun refuses a machine that has both versions of cgroups.
        sh("[ -e /sys/fs/cgroup/unified/cgroup.procs ] || exit 0
            mkdir v1; mount -t tmpfs v1 v1
            for c in $(ls /sys/fs/cgroup | grep -v unified); do mkdir v1/$c; mount --bind /sys/fs/cgroup/$c v1/$c; done
            umount -R /sys/fs/cgroup; mount --rbind v1 /sys/fs/cgroup");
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
