//! Whether mounts can travel between the host and the containers that are started on it.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, bail};

use super::{Check, Status};
use crate::diagnose::machine::{Machine, PATIENCE, directions};
use crate::diagnose::owner::Owner;
use crate::diagnose::text::{quoted, safe};
use crate::linux::probe::Probe;
use crate::linux::process::Process;
use crate::linux::{mount, mountinfo};

/// Programs whose containers start from a copy of their mount namespace, or that mount for them.
const DAEMONS: [&str; 6] = ["containerd", "dockerd", "crio", "kubelet", "k3s-server", "k3s-agent"];

pub fn of_path(machine: &Machine, path: &Path, fix: bool) -> Result<Check> {
    let check = |status, message: String| Check::new("propagation", status, message);
    let mount = &machine.model[machine.model.lookup(machine.namespace_of(Process::own())?, path)];
    let is_point = mount.point == path;
    let subject = if is_point {
        safe(path)
    } else {
        format!("{} lies on {}, which", safe(path), safe(&mount.point))
    };
    let state = format!("{subject} is {}", directions(mount.sharing));
    if mount.sharing.shared.is_some() {
        return Ok(check(Status::Ok, state));
    }
    let word = quoted(path);
    let bind = if is_point { String::new() } else { format!("mount --rbind {word} {word} && ") };
    let command = format!("{bind}mount --make-shared {word}");
    if !fix {
        let refused = if mount.sharing.master.is_some() { "Bidirectional" } else { "propagating" };
        let message = format!("{state}, so {refused} volumes there fail: \"not a shared mount\"");
        let fix = format!("run `mountlet doctor --fix {word}`, which does `{command}`");
        return Ok(check(Status::Problem, message).with_fix(fix));
    }
    let covers_mounts = !is_point && mountinfo::own()?.iter().any(|it| it.point.starts_with(path));
    share(path, is_point)?;
    let lasting = match (is_point, path == Path::new("/")) {
        (_, true) => format!("run `{command}` at boot, before the container runtime starts"),
        (true, _) => "add `shared` to the options of its line in /etc/fstab".to_owned(),
        _ => format!("add `{0} {0} none rbind,shared 0 0` to /etc/fstab", for_fstab(path)),
    };
    let mut message = format!("did `{command}`; restart the containers that use it");
    if covers_mounts {
        message += ". The mounts that were in it lie below their copies, and keep their disks busy \
                    until the bind is unmounted";
    }
    Ok(check(Status::Fixed, message).with_fix(lasting))
}

/// Makes the mount at `path` shared. A folder becomes a mount of its own, so that the rest of its
/// file system stays as it is. The bind is recursive, or it would hide what is mounted there.
fn share(path: &Path, is_point: bool) -> Result<()> {
    let change = || {
        if !is_point {
            mount::rbind(path, path)?;
        }
        mount::set_propagation(path, mount::SHARED)
    };
    let probe = Probe::start(|| change().map_err(|error| format!("{error:#}")))?;
    match probe.finish(Instant::now() + PATIENCE * 5) {
        Some(Ok(())) => Ok(()),
        Some(Err(error)) => bail!("{}; --fix needs root, and a path that exists", safe(error)),
        None => bail!("{} does not answer; `mountlet doctor` names stalled mounts", safe(path)),
    }
}

fn for_fstab(path: &Path) -> String {
    let escaped = |&byte: &u8| match byte {
        b'!'..=b'~' if byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    path.as_os_str().as_bytes().iter().map(escaped).collect()
}

/// Finds runtimes that are cut off from the host, as systemd's `MountFlags=slave` leaves them.
pub fn of_daemons(machine: &Machine, paths: &[PathBuf]) -> Vec<Check> {
    let check = |status, message: String| Check::new("namespace", status, message);
    let Ok(host) = machine.namespace_of(Process(1)) else {
        let message = "the namespaces of the host and its runtimes are closed to this user";
        return vec![check(Status::Warning, message.into()).with_fix("run as root")];
    };
    let mut checks = Vec::new();
    if machine.namespace_of(Process::own()).is_ok_and(|own| own != host) {
        let message = "this command runs outside the host's mount namespace, and judges its own";
        let fix = "for the host, put `nsenter --target 1 --mount` before it";
        checks.push(check(Status::Warning, message.into()).with_fix(fix));
    }
    let model = &machine.model;
    let apart = machine.spaces.iter().enumerate().filter(|&(namespace, _)| namespace != host);
    for (namespace, space) in apart {
        let is_cut_off = |path: &&PathBuf| {
            let [theirs, ours] = [namespace, host].map(|it| model[model.lookup(it, path)].sharing);
            theirs.shared.is_none() || theirs.shared != ours.shared
        };
        let Some(path) = paths.iter().find(is_cut_off) else { continue };
        let mut seen = HashSet::new();
        for daemon in
            space.processes.iter().filter(|&&it| is_daemon_of_host(it)).map(|&it| Owner::of(it))
        {
            if daemon.container.is_some() || !seen.insert(daemon.command.clone()) {
                continue;
            }
            let state = directions(model[model.lookup(namespace, path)].sharing);
            let message = format!(
                "{daemon} has a mount namespace of its own, in which {} is no peer of the host's \
                 ({state}), so its containers' mounts do not reach the host",
                safe(path)
            );
            let fix = "take MountFlags=, PrivateMounts=, PrivateTmp= and the Protect settings out \
                       of its systemd unit, and restart it";
            checks.push(check(Status::Problem, message).with_fix(fix));
        }
    }
    if checks.is_empty() {
        checks.push(check(Status::Ok, "no container runtime is cut off from the host".into()));
    }
    checks
}

/// Whether a process is one of the host's [`DAEMONS`]. One inside a container, such as a kind node,
/// is meant to be apart.
fn is_daemon_of_host(process: Process) -> bool {
    DAEMONS.contains(&process.command().as_str())
        && process.namespace("pid").ok() == Process(1).namespace("pid").ok()
}
