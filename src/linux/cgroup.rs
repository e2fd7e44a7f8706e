//! Control groups. Each is named by its path, which is the same in every hierarchy.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal};

use crate::log::OrLog;
use crate::protocol::NODE_CGROUP;

pub(super) const TOP: &str = "/sys/fs/cgroup";
/// How long killed processes get to go. One that waits on a dead disk never does.
const PATIENCE: Duration = Duration::from_secs(30);
/// The child that has the processes of a group for other groups. Docker and kind name it so too.
const LEAF: &str = "init";
const VACATING_PASSES: usize = 20;
/// What a process counts for, in the units of cgroup v2 and v1.
const DEFAULT_WEIGHT: usize = 100;
const DEFAULT_SHARES: usize = 1024;
const MOST_WEIGHT: usize = 10_000;

/// Whether the machine has cgroup v2 alone.
pub fn is_unified() -> bool {
    HIERARCHIES.first().is_some_and(|first| first == Path::new(TOP))
}

/// Tells whether controllers are spread over cgroup v1 and v2, which crun refuses.
pub fn is_hybrid() -> bool {
    let controllers = fs::read_to_string(Path::new(TOP).join("unified/cgroup.controllers"));
    controllers.is_ok_and(|names| !names.trim().is_empty())
}

static HIERARCHIES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    if Path::new(TOP).join("cgroup.controllers").exists() {
        vec![TOP.into()]
    } else {
        children(Path::new(TOP))
    }
});

fn children(group: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(group).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders.map(|entry| entry.path()).collect()
}

/// Whether the machine can enforce limits of `controller`, such as `memory`.
pub fn has_controller(controller: &str) -> bool {
    if !is_unified() {
        return Path::new(TOP).join(controller).join("cgroup.procs").exists();
    }
    let available = fs::read_to_string(Path::new(TOP).join("cgroup.controllers"));
    available.is_ok_and(|names| names.split_whitespace().any(|name| name == controller))
        && !is_top_occupied()
}

/// Tells whether [`vacate_top`] has to leave a process, as that is in another PID namespace.
fn is_top_occupied() -> bool {
    let members = || fs::read_to_string(Path::new(TOP).join("cgroup.procs")).unwrap_or_default();
    Path::new(TOP).join("cgroup.type").exists() && members().lines().any(|pid| pid == "0")
}

/// Whether a memory limit can also cover swap.
pub fn can_limit_swap() -> bool {
    if is_unified() {
        // The machine's top group has no such file, and that of a container may have no children.
        let mut groups = children(Path::new(TOP)).into_iter().chain([TOP.into()]);
        groups.any(|group| group.join("memory.swap.max").exists())
    } else {
        Path::new(TOP).join("memory/memory.memsw.limit_in_bytes").exists()
    }
}

/// Whether the kernel has killed a process of the group for lack of memory.
pub fn saw_out_of_memory(name: &str) -> bool {
    let file = if is_unified() {
        format!("{TOP}/{name}/memory.events")
    } else {
        format!("{TOP}/memory/{name}/memory.oom_control")
    };
    let counters = fs::read_to_string(file).unwrap_or_default();
    counters.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
}

pub fn exists(name: &str) -> bool {
    HIERARCHIES.iter().any(|hierarchy| hierarchy.join(name).exists())
}

/// Returns the weight that the kubelet gives all pods together: that of a busy process for each core.
pub fn weight_of_all_cores() -> usize {
    (DEFAULT_WEIGHT * std::thread::available_parallelism().map_or(1, usize::from)).min(MOST_WEIGHT)
}

/// Gives a group at the top [`weight_of_all_cores`]. It is made if no runtime has done so yet.
pub fn weigh(name: &str) -> io::Result<()> {
    let (top, weight) = (Path::new(TOP), weight_of_all_cores());
    let (group, file, value) = if is_unified() {
        fs::write(top.join("cgroup.subtree_control"), "+cpu")?;
        (top.join(name), "cpu.weight", weight)
    } else {
        (top.join("cpu").join(name), "cpu.shares", weight * DEFAULT_SHARES / DEFAULT_WEIGHT)
    };
    fs::create_dir_all(&group)?;
    fs::write(group.join(file), value.to_string())
}

/// Moves a process into a group for other groups. Under cgroup v2, it needs a child of its own.
pub fn join_parent(name: &str, pid: u32) -> Result<()> {
    let parents = HIERARCHIES.iter().map(|hierarchy| hierarchy.join(name));
    // systemd uses only some hierarchies, and a runtime has the others for its containers.
    for parent in parents.filter(|it| is_unified() || is_systemds(it) && it.exists()) {
        let group = parent.join(LEAF);
        fs::create_dir(&group).or_debug("create a cgroup");
        fs::write(group.join("cgroup.procs"), pid.to_string())
            .with_context(|| format!("cannot join {}", group.display()))?;
    }
    Ok(())
}

/// Tells whether a path of cgroup v1 lies in a hierarchy by which systemd tracks processes.
fn is_systemds(path: &Path) -> bool {
    ["systemd", "unified"].iter().any(|name| path.starts_with(Path::new(TOP).join(name)))
}

/// Moves all processes out of the top group, if that is a container's, as it is inside Docker.
/// Under cgroup v2, only the machine's own top can both have processes and limit its children.
pub fn vacate_top() -> Result<()> {
    let top = Path::new(TOP);
    let kind = fs::read_to_string(top.join("cgroup.type")).ok();
    let Some(kind) = kind.filter(|_| !is_top_occupied()) else { return Ok(()) };
    if kind.contains("threaded") {
        // A runtime has enabled the controllers that it could, and now no child takes a process.
        for controller in ["-cpu", "-cpuset", "-pids"] {
            fs::write(top.join("cgroup.subtree_control"), controller)
                .or_debug("disable a controller");
        }
    }
    let mut failure = None;
    // Processes may fork meanwhile.
    for _ in 0..VACATING_PASSES {
        let members = fs::read_to_string(top.join("cgroup.procs"))?;
        if members.is_empty() {
            return Ok(());
        }
        let join = |pid| {
            fs::create_dir_all(top.join(LEAF))?;
            fs::write(top.join(LEAF).join("cgroup.procs"), pid)
        };
        for pid in members.lines() {
            failure = join(pid).err().or(failure);
        }
    }
    Err(failure.unwrap_or(io::ErrorKind::ResourceBusy.into())).with_context(|| {
        format!(
            "cannot move the processes of {TOP} to {LEAF} below it; inside a container, mountlet \
             needs --privileged"
        )
    })
}

/// Removes a unit's group from the hierarchies of cgroup v1 where systemd may not do so.
pub fn remove_beside_systemd(name: &str) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    let mut others = HIERARCHIES.iter().filter(|it| !is_unified() && !is_systemds(it));
    others.try_for_each(|hierarchy| remove_group(&hierarchy.join(name), deadline))
}

/// Kills what is left in the group, and removes it. It need not exist.
pub fn remove(name: &str) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    HIERARCHIES.iter().try_for_each(|hierarchy| remove_group(&hierarchy.join(name), deadline))
}

fn remove_group(group: &Path, deadline: Instant) -> Result<()> {
    loop {
        match fs::remove_dir(group) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            Err(error) if error.kind() != io::ErrorKind::NotFound && group.exists() => {
                return Err(error).with_context(|| format!("cannot remove {}", group.display()));
            }
            _ => return Ok(()),
        }
        if Instant::now() > deadline {
            bail!("the processes in {} do not end; one may wait on a dead mount", group.display());
        }
        kill_members(group);
        children(group).iter().try_for_each(|child| remove_group(child, deadline))?;
    }
}

/// Kills the group's processes, and waits a moment for one of them to end.
fn kill_members(group: &Path) {
    let members = || -> Vec<Pid> {
        let listed = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
        listed.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
    };
    let open = |pid| Some((pid, rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok()?));
    let mut processes: Vec<_> = members().into_iter().filter_map(open).collect();
    // An id may have passed to another process before it was opened.
    let still_members = members();
    processes.retain(|(pid, _)| still_members.contains(pid));
    for (_, process) in &processes {
        rustix::process::pidfd_send_signal(process, Signal::KILL)
            .or_debug("kill a process of a cgroup");
    }
    let mut ends: Vec<_> = processes.iter().map(|(_, fd)| PollFd::new(fd, PollFlags::IN)).collect();
    // A group also stays busy for an instant after its last process has left the list.
    let milliseconds = if ends.is_empty() { 1 } else { 500 };
    let timeout = Timespec { tv_sec: 0, tv_nsec: milliseconds * 1_000_000 };
    rustix::event::poll(&mut ends, Some(&timeout)).or_debug("wait for the processes of a cgroup");
}

/// The paths of the groups that a process is in, without their leading `/`.
pub fn of_process(pid: i32) -> Vec<String> {
    let table = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    table.lines().filter_map(|line| Some(line.split_once(":/")?.1.to_owned())).collect()
}

/// Moves a process out of this container, to where a node's relays are. Needs the node's PID 1.
pub fn move_to_node(pid: u32) -> io::Result<()> {
    let top = Path::new("/proc/1/root").join(&TOP[1..]);
    let groups = if top.join("cgroup.controllers").exists() {
        fs::create_dir_all(top.join(NODE_CGROUP))?;
        vec![top.join(NODE_CGROUP)]
    } else {
        children(&top)
    };
    let mut lists = groups.iter().map(|group| group.join("cgroup.procs")).filter(|it| it.exists());
    lists.try_for_each(|list| fs::write(list, pid.to_string()))
}
