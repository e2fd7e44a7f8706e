//! What the relay gives up before it hears from a utility: files, the network, and root.

use std::fs;
use std::io;
use std::path::Path;

use super::calls;
use crate::protocol::NODE_CGROUP;

/// The relay's user and group. Debian reserves it, and mounter pods run as the next one.
const USER: u32 = 65533;
/// As the kubelet has it for a pod's sandbox: any container is killed for memory first.
const OOM_SCORE: &str = "-998";
const NODE_CGROUPS: &str = "/proc/1/root/sys/fs/cgroup";

pub fn enter(leaves_cgroup: bool) -> io::Result<()> {
    if leaves_cgroup && let Err(error) = leave_cgroup() {
        eprintln!("it will end with the driver, as it cannot leave that cgroup: {error}");
    }
    if !leaves_cgroup {
        outlast_session()?;
    }
    // In a container, even root may not be allowed to lower it.
    let _ = fs::write("/proc/self/oom_score_adj", OOM_SCORE);
    let explain =
        |step| move |error: io::Error| io::Error::other(format!("cannot {step}: {error}"));
    calls::leave_namespaces().map_err(explain("leave the node's mounts and network"))?;
    calls::become_user(USER).map_err(explain("give up root"))
}

/// Does what a user other than root can of that. The relay finds the processes in its working folder.
pub fn enter_as_user() -> io::Result<()> {
    outlast_session()?;
    std::env::set_current_dir("/proc")?;
    crate::sys::renounce_privileges()
}

/// Blocks signals. When systemd ends a session or a unit, it signals all processes at once, and the
/// relay is needed for the last writes.
fn outlast_session() -> io::Result<()> {
    crate::sys::signals_as_file().map(drop)
}

/// Leaves the driver's container, all of whose processes are killed when the driver is restarted.
fn leave_cgroup() -> io::Result<()> {
    let top = Path::new(NODE_CGROUPS);
    let join = |group: &Path| fs::write(group.join("cgroup.procs"), "0");
    if top.join("cgroup.controllers").exists() {
        fs::create_dir_all(top.join(NODE_CGROUP))?;
        return join(&top.join(NODE_CGROUP));
    }
    let hierarchies = fs::read_dir(top)?.flatten().map(|entry| entry.path());
    hierarchies.filter(|it| it.join("cgroup.procs").exists()).try_for_each(|it| join(&it))
}
