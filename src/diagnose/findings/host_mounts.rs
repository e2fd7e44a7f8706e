//! CSI drivers that mount in the mount namespace of the host's PID 1, and not in their container's.
//!
//! Under a kubelet they need no Bidirectional mount. On mountlet's node they cannot work, since the
//! kubelet's folder that their pod sees is not the one that PID 1 has.

use std::path::Path;

use super::pod::{Container, Mount, Pod};
use super::{Code, Finding};

/// The paths by which a container can ask the host's systemd to start a program.
const SYSTEMD: [&str; 2] = ["/run/systemd", "/run/systemd/private"];
/// The same through the system bus, which drivers also use for other things.
const BUS: [&str; 2] = ["/run/dbus", "/run/dbus/system_bus_socket"];
/// What a command or a variable says when a container enters the host's namespace.
const ENTERING: [&str; 2] = ["nsenter", "/1/ns/mnt"];

/// What shows that a driver mounts on the host.
pub struct Sign {
    field: String,
    /// The driver's means, to follow "has".
    means: &'static str,
}

/// Looks for a sign in one of a driver's containers. `pods` is the kubelet's folder of that name.
///
/// Many drivers have the host's processes or root only to run a tool there, such as `iscsiadm`. So
/// most signs count only if the container cannot send mounts of its own to `pods`.
pub fn sign(pod: &Pod, driver: &Container, pods: &Path) -> Option<Sign> {
    let shown = driver.locate(pods).filter(|(_, folder)| folder == pods);
    let sends = shown.as_ref().is_some_and(|(mount, _)| mount.is_bidirectional());
    let mount_of = |is_it: &dyn Fn(&Path) -> bool, means| {
        let is_meant = |mount: &&Mount| mount.host_path().is_some_and(|path| is_it(&path));
        driver.mounts.values().find(is_meant).map(|it| Sign { field: it.field().to_owned(), means })
    };
    let is_socket = |path: &Path| {
        SYSTEMD.iter().chain(BUS.iter().filter(|_| !sends)).any(|it| path == Path::new(it))
    };
    if let Some(sign) = mount_of(&is_socket, "the socket of the host's systemd") {
        return Some(sign);
    }
    if !can_enter(driver) {
        return None;
    }
    let shows_init =
        |path: &Path| path.starts_with("/proc") && Path::new("/proc/1/ns/mnt").starts_with(path);
    let proc = mount_of(&shows_init, "the host's /proc");
    let processes = (pod.workload.spec.host_pid == Some(true))
        .then(|| Sign { field: "hostPID".to_owned(), means: "the host's processes" });
    if speaks_of_entering(driver) {
        return proc.or(processes).or_else(|| mount_of(&|it| it == "/", "the host's root"));
    }
    // With hostPID alone, a driver that has `pods` more likely lacks a Bidirectional.
    proc.filter(|_| !sends).or(processes.filter(|_| driver.locate(pods).is_none()))
}

/// Tells whether a container may call `setns`.
fn can_enter(container: &Container) -> bool {
    container.spec.security_context.as_ref().is_some_and(|security| {
        let mut added = security.capabilities.iter().flat_map(|it| it.add.iter().flatten());
        security.privileged == Some(true) || added.any(|name| name == "SYS_ADMIN" || name == "ALL")
    })
}

fn speaks_of_entering(container: &Container) -> bool {
    let spec = container.spec;
    let words = spec.command.iter().chain(&spec.args).flatten().cloned();
    let variables = spec.env.iter().flatten();
    let variables =
        variables.map(|it| format!("{}={}", it.name, it.value.as_deref().unwrap_or("")));
    words.chain(variables).map(|text| text.to_lowercase()).any(|text| {
        let is_for_mounts = !(text.contains("iscsi") || text.ends_with("=false"));
        is_for_mounts && ENTERING.iter().any(|word| text.contains(word))
    })
}

impl Sign {
    pub fn into_finding(self, pod: &Pod, driver: &Container) -> Finding {
        let what_happens = format!(
            "container {} has {}, so it seems to mount in PID 1's mount namespace, by nsenter or \
             systemd. The node's kubelet folder is not there, so such mounts fail or never reach a \
             pod",
            driver.spec.name, self.means
        );
        let fix = "make the driver mount in its own container, with /var/lib/kubelet \
                   Bidirectional, or run it on the host and give its socket with --csi-driver";
        Finding::new(Code::CsiMountsOnHost, pod, &self.field, what_happens, fix.to_owned())
    }
}
