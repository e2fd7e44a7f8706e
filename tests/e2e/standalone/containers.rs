//! Containers that bind the folder notice neither a crash nor a restart.

use rustix::process::Signal;

use super::{await_words, leaving_nothing, mount, restart, utility};
use crate::loads::{self, APP_IMAGE, Load};
use crate::mounter_fixtures::Process;
use crate::sandbox::{project, rerun_under, sh};

const KILLS: u64 = 20;

fn with_podman(body: impl FnOnce()) {
    rerun_under(&[project("tests/reference/with-podman").to_str().unwrap()], |_| {
        let make_image = project("tests/reference/make-image");
        sh(&format!(
            "{} {APP_IMAGE} app.tar sqlite3; podman load -qi app.tar",
            make_image.display()
        ));
        leaving_nothing(body);
    });
}

/// Starts a container that has the folder at `/data`.
fn container(name: &str, propagation: &str) -> Process {
    let pid = sh(&format!(
        "podman run -d --name {name} --network none -v $PWD/mnt:/data:{propagation} {APP_IMAGE} sleep 600 >&2
        podman inspect --format '{{{{.State.Pid}}}}' {name}"
    ));
    Process(pid.trim().parse().unwrap())
}

fn survives(program: &str, arguments: &str, loads: &[Load]) {
    loads::prepare("store".as_ref());
    let command = mount(&format!("-- {program} {arguments}"));
    let [app, others @ ..] = ["rprivate", "rslave", "rshared"].map(|it| container(it, it));
    let done = loads::run(app, loads, KILLS + 1, |round| {
        if round == KILLS / 2 {
            return restart(&command);
        }
        let healings = command.stderr().matches("healed after").count();
        utility(program).kill();
        await_words(&command, "healed after", healings + 1);
    });
    for other in others {
        assert_eq!(other.read("/data/greeting"), "hello\n");
    }

    command.signal(Signal::TERM);
    for name in ["rprivate", "rslave", "rshared"] {
        await_words(&command, &format!("container {name} (podman"), 1);
    }
    sh("podman rm --all --force --time 0");
    let said = command.finish().success().stderr;
    assert!(!said.contains("lost"), "{said}");
    done.assert_stored_in("store".as_ref());
}

#[test]
fn with_bindfs() {
    with_podman(|| survives("bindfs", "-f store {}", &loads::ALL));
}

#[test]
fn with_rclone() {
    with_podman(|| survives("rclone", "mount store {}", loads::STREAMERS));
}
