//! What the machine can do, learned by doing it in a mount namespace that is then thrown away.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::CWD;
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags};
use rustix::process::PidfdFlags;
use rustix::thread::LinkNameSpaceType;

use super::{Check, Status};
use crate::container::Runtime;
use crate::diagnose::text::safe;
use crate::embedded;
use crate::linux::namespace::Namespace;
use crate::linux::probe::Probe;
use crate::linux::{cgroup, mount};

/// How long the trials may take together. It is long enough for a runtime on a machine that is very
/// busy.
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// A trial of one thing that the machine should do. It gets an empty tmpfs to work in.
type Trial = fn(&Path) -> Result<Vec<Check>>;

pub fn all() -> Result<Vec<Check>> {
    let mut checks = vec![cgroups()];
    if !rustix::process::geteuid().is_root() {
        let message = "shared mounts, the kernel, FUSE and the runtime were not tried";
        checks.push(Check::new("trials", Status::Warning, message).with_fix("run as root"));
        return Ok(checks);
    }
    let outcome = Probe::start(try_all)?.finish(Instant::now() + TIME_LIMIT);
    checks.extend(outcome.unwrap_or_else(|| failed("trials", anyhow!("they did not end"))));
    Ok(checks)
}

fn try_all() -> Vec<Check> {
    let scratch = match isolate() {
        Ok(scratch) => scratch,
        Err(error) => return failed("shared-mount", error),
    };
    let trials: [(&str, Trial); _] =
        [("shared-mount", shared_mount), ("kernel", kernel), ("fuse", fuse), ("runtime", runtimes)];
    let run = |(name, trial): (&str, Trial)| {
        let folder = scratch.join(name);
        tmpfs(&folder).and_then(|()| trial(&folder)).unwrap_or_else(|error| failed(name, error))
    };
    trials.into_iter().flat_map(run).collect()
}

fn failed(name: &str, error: anyhow::Error) -> Vec<Check> {
    vec![Check::new(name, Status::Problem, safe(format!("{error:#}")))]
}

/// Leaves the machine's mount namespace, and covers a folder that no trial needs with a tmpfs.
fn isolate() -> Result<&'static Path> {
    Namespace::Mount.unshare().context("cannot mount (inside a container, use --privileged)")?;
    mount::set_propagation(Path::new("/"), mount::RPRIVATE)?;
    let scratch = ["/dev/shm", "/tmp"].into_iter().map(Path::new).find(|it| it.is_dir());
    let scratch = scratch.context("there is neither /dev/shm nor /tmp to work in")?;
    tmpfs(scratch)?;
    Ok(scratch)
}

fn tmpfs(target: &Path) -> Result<()> {
    fs::create_dir_all(target)?;
    mount::new("tmpfs", target, MountFlags::empty(), b"")
}

fn shared_mount(scratch: &Path) -> Result<Vec<Check>> {
    let target = scratch.join("target");
    mount::set_propagation(scratch, mount::SHARED)?;
    let first = File::open("/proc/self/ns/mnt")?;
    Namespace::Mount.unshare()?;
    tmpfs(&target)?;
    rustix::thread::move_into_link_name_space(first.as_fd(), Some(LinkNameSpaceType::Mount))?;
    ensure!(mount::is_mount_point(&target)?, "a mount did not travel between two namespaces");
    Ok(vec![Check::new("shared-mount", Status::Ok, "a mount travelled between two namespaces")])
}

fn kernel(scratch: &Path) -> Result<Vec<Check>> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let pidfd = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty());
    let features = [
        ("openat2", mount::is_mount_point(scratch).is_ok(), Status::Problem, "Linux 5.6"),
        ("pidfd", pidfd.is_ok(), Status::Problem, "Linux 5.3"),
        ("overlayfs", overlay(scratch).is_ok(), Status::Problem, "`modprobe overlay`"),
        ("recursiveReadOnly", mount::has_recursive_read_only(), Status::Warning, "Linux 5.12"),
        (
            "MOVE_MOUNT_BENEATH (for healing)",
            beneath(scratch).is_ok(),
            Status::Warning,
            "Linux 6.5",
        ),
    ];
    let names = Vec::from_iter(features.iter().map(|feature| feature.0)).join(", ");
    let lacking =
        features.into_iter().filter(|feature| !feature.1).map(|(name, _, status, needs)| {
            let message = format!("Linux {release} does not offer {name}");
            Check::new("kernel", status, message).with_fix(format!("it takes {needs}"))
        });
    let mut checks = Vec::from_iter(lacking);
    if checks.is_empty() {
        checks.push(Check::new("kernel", Status::Ok, format!("Linux {release} has {names}")));
    }
    Ok(checks)
}

fn overlay(scratch: &Path) -> Result<()> {
    let [upper, lower] = ["upper", "lower"].map(|name| scratch.join(name));
    fs::create_dir(&upper).and_then(|()| fs::create_dir(&lower))?;
    let options = format!("lowerdir={}:{}", upper.display(), lower.display());
    mount::new("overlay", &upper, MountFlags::RDONLY, options.as_bytes())
}

fn beneath(scratch: &Path) -> Result<()> {
    let target = scratch.join("target");
    tmpfs(&target)?;
    let copy = rustix::mount::open_tree(CWD, &target, OpenTreeFlags::OPEN_TREE_CLONE)?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_BENEATH;
    Ok(rustix::mount::move_mount(copy, "", CWD, &target, flags)?)
}

fn fuse(scratch: &Path) -> Result<Vec<Check>> {
    let attempt = || {
        let device = File::options().read(true).write(true).open("/dev/fuse");
        let device = device.context("cannot open /dev/fuse")?;
        let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd());
        mount::new("fuse", scratch, MountFlags::empty(), options.as_bytes())
    };
    Ok(vec![match attempt() {
        Ok(()) => Check::new("fuse", Status::Ok, "a FUSE file system can be mounted"),
        Err(error) => Check::new("fuse", Status::Warning, format!("FUSE does not work: {error:#}"))
            .with_fix("run `modprobe fuse`; a container needs --device /dev/fuse"),
    }])
}

/// Tries each installed runtime. One that works is enough, as mountlet then chooses it.
fn runtimes(scratch: &Path) -> Result<Vec<Check>> {
    let (installed, shim) = (Runtime::installed()?, embedded::install(scratch)?);
    let trials = installed.iter().map(|it| (it, it.trial(&shim, &scratch.join("bundle"))));
    let (working, broken): (Vec<_>, Vec<_>) = trials.partition(|(_, result)| result.is_ok());
    let status = if working.is_empty() { Status::Problem } else { Status::Warning };
    let works = working.iter().map(|(runtime, _)| {
        Check::new("runtime", Status::Ok, format!("{} ran a container", safe(&runtime.program)))
    });
    let errors = broken.into_iter().filter_map(|(_, result)| result.err());
    let fails = errors.map(|error| Check::new("runtime", status, safe(format!("{error:#}"))));
    Ok(works.chain(fails).collect())
}

fn cgroups() -> Check {
    let version = if cgroup::is_unified() { "cgroup v2" } else { "cgroup v1" };
    let (present, missing): (Vec<_>, Vec<_>) =
        ["cpu", "memory", "pids"].into_iter().partition(|name| cgroup::has_controller(name));
    if missing.is_empty() {
        return Check::new(
            "cgroups",
            Status::Ok,
            format!("{version}, with {}", present.join(", ")),
        );
    }
    let message = format!("no controller for {}, so such limits cannot be set", missing.join(", "));
    Check::new("cgroups", Status::Warning, message)
        .with_fix("mount /sys/fs/cgroup, and look for cgroup_disable= on the kernel's command line")
}
