//! Mounts that are dead, stalled, stacked or too many.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use rustix::io::Errno;

use super::{Check, Status};
use crate::diagnose::machine::{Machine, PATIENCE};
use crate::diagnose::model::Id;
use crate::diagnose::text::{self, quoted, safe};
use crate::linux::probe::Probe;

/// File systems that depend on a server. FUSE's types also carry a suffix.
const REMOTE: [&str; 10] =
    ["fuse", "fuseblk", "virtiofs", "nfs", "nfs4", "cifs", "smb3", "ceph", "9p", "lustre"];
const PROBES_AT_ONCE: usize = 200;
/// The depth from which a stack of mounts is reported. Two layers are normal: an automount, or a
/// volume over a runtime's default.
const SUSPECT_DEPTH: usize = 3;
const MOST_STACKS: usize = 10;
/// How full a mount table has to be to count as crowded. A stack doubles, so half of the limit is
/// one step from it.
const CROWDED_PERCENT: usize = 50;

/// Asks each remote file system once, in whichever namespace shows it.
pub fn unresponsive(machine: &Machine) -> Result<Vec<Check>> {
    let (model, visible, mut seen) = (&machine.model, machine.model.visible(), HashSet::new());
    let is_remote =
        |id: &Id| REMOTE.iter().any(|&it| model[*id].fs.fs_type.split('.').next() == Some(it));
    let mounts = machine.mounts().filter(is_remote).filter(|id| visible.contains(id));
    let mounts: Vec<Id> = mounts.filter(|&id| seen.insert(model[id].fs.device)).collect();
    let mut checks = Vec::new();
    for batch in mounts.chunks(PROBES_AT_ONCE) {
        let probes = batch.iter().map(|&id| ask(machine, id)).collect::<Result<Vec<_>>>()?;
        let deadline = Instant::now() + PATIENCE;
        for (&id, probe) in batch.iter().zip(probes) {
            checks.extend(judge(machine, id, probe.finish(deadline)));
        }
    }
    if checks.is_empty() {
        let message = format!("none among {}", text::count(mounts.len(), "FUSE or network mount"));
        checks.push(Check::new("dead-mounts", Status::Ok, message));
    }
    Ok(checks)
}

/// Starts a `statfs` on a mount, as that call is never answered from a cache. The result is an
/// errno, or 0.
fn ask(machine: &Machine, id: Id) -> Result<Probe<i32>> {
    let path = machine.reach(machine.model.namespace(id), &machine.model[id].point);
    Probe::start(|| rustix::fs::statfs(path).err().map_or(0, Errno::raw_os_error))
}

fn judge(machine: &Machine, id: Id, answer: Option<i32>) -> Option<Check> {
    let name = || format!("{} ({})", machine.name(id), safe(&machine.model[id].fs.fs_type));
    let Some(errno) = answer else {
        let message = format!("{} gave no answer in {} s", name(), PATIENCE.as_secs());
        let fix = "look at its daemon or server; it may only be slow, so leave it mounted";
        return Some(Check::new("dead-mounts", Status::Warning, message).with_fix(fix));
    };
    let cause = match errno {
        libc::ENOTCONN | libc::ECONNABORTED => "its daemon has gone",
        libc::ESTALE => "its server no longer knows it",
        libc::EHOSTDOWN => "its server is down",
        _ => return None,
    };
    if is_anchor(&machine.model[id].point) {
        let message = format!("{} is dead, and not yet replaced in every container", name());
        let fix = "leave it mounted, and do as the HealingFailed event of its pods says";
        return Some(Check::new("dead-mounts", Status::Problem, message).with_fix(fix));
    }
    let enter = match machine.model.namespace(id) {
        0 => String::new(),
        other => format!("nsenter --target {} --mount ", machine.owner(other).pid),
    };
    let point = quoted(&machine.model[id].point);
    let fix = format!("run `{enter}umount --lazy {point}`, mount it again, and restart its users");
    let message = format!("{} is dead: {cause}", name());
    Some(Check::new("dead-mounts", Status::Problem, message).with_fix(fix))
}

/// Tells whether a path is `volumes/ID/mounts/N`, by which mountlet knows a volume's dead mounts.
fn is_anchor(point: &Path) -> bool {
    let names = Vec::from_iter(point.iter().rev().take(5).filter_map(|name| name.to_str()));
    matches!(names[..], [number, "mounts", _, "volumes", _] if number.parse::<u32>().is_ok())
}

struct Stack {
    bottom: Id,
    top: Id,
    depth: usize,
}

pub fn stacks(machine: &Machine) -> Vec<Check> {
    let model = &machine.model;
    let (mut stacks, mut positions) = (Vec::new(), HashMap::new());
    for id in machine.mounts() {
        let lower = model.parent(id).filter(|&parent| model.cover(parent) == Some(id));
        let position = lower.and_then(|lower| positions.remove(&lower)).unwrap_or_else(|| {
            stacks.push(Stack { bottom: id, top: id, depth: 0 });
            stacks.len() - 1
        });
        (stacks[position].top, stacks[position].depth) = (id, stacks[position].depth + 1);
        positions.insert(id, position);
    }
    // A stack has copies in other namespaces. The first is the outermost.
    let mut copies: BTreeMap<_, Vec<&Stack>> = BTreeMap::new();
    for stack in stacks.iter().filter(|stack| stack.depth >= SUSPECT_DEPTH) {
        let ground = &model[model.parent(stack.bottom).unwrap_or(stack.bottom)];
        let folder = ground.folder_at(&model[stack.bottom].point);
        copies.entry((ground.fs.device, folder)).or_default().push(stack);
    }
    let mut copies = Vec::from_iter(copies.into_values());
    copies.sort_by_key(|copies| std::cmp::Reverse(copies[0].depth));
    let mut checks = Vec::from_iter(copies.iter().take(MOST_STACKS).map(|it| stacked(machine, it)));
    if copies.is_empty() {
        checks.push(Check::new("stacks", Status::Ok, "no mounts are piling up"));
    } else if copies.len() > MOST_STACKS {
        let message = format!("and {} more", copies.len() - MOST_STACKS);
        checks.push(Check::new("stacks", Status::Problem, message));
    }
    checks
}

fn stacked(machine: &Machine, copies: &[&Stack]) -> Check {
    let (model, first) = (&machine.model, copies[0]);
    let (top, below) = (&model[first.top], model.parent(first.top).map(|it| &model[it]));
    // A copy that a Bidirectional mount has sent is of the same file system as the one below.
    if top.fs.fs_type.starts_with("fuse")
        && below.is_some_and(|it| it.fs.fs_type == top.fs.fs_type && it.fs.device != top.fs.device)
    {
        let message = format!(
            "{} mounts are stacked at {}; each remount of its FUSE file system has added one",
            first.depth,
            machine.name(first.top)
        );
        return Check::new("stacks", Status::Problem, message).with_fix(
            "restart the container, or unmount them all; mountlet's healing: Transparent needs no \
             remount",
        );
    }
    let group_below = |stack: &Stack| model[model.parent(stack.bottom)?].sharing.shared;
    let senders = copies.iter().filter(|stack| {
        let is_elsewhere = model.namespace(stack.top) != model.namespace(first.top);
        is_elsewhere && group_below(stack).is_some_and(|group| Some(group) == group_below(first))
    });
    // Copies that merely arrived are peers of the original. A runtime changes the one that it made.
    let (makers, others): (Vec<&Stack>, Vec<&Stack>) =
        senders.partition(|stack| model[stack.top].sharing != model[first.top].sharing);
    let (suspects, verb) =
        if makers.is_empty() { (others, "they may come from") } else { (makers, "they come from") };
    let suspects: BTreeSet<_> = suspects.iter().map(|stack| machine.name(stack.top)).collect();
    let origin = if !suspects.is_empty() {
        format!("{verb} {}", Vec::from_iter(suspects).join(", or "))
    } else if let Some(uid) = pod_uid(&top.root).or_else(|| pod_uid(&top.point)) {
        format!("they belong to the pod with uid {}", safe(uid))
    } else {
        "no running container sends mounts there; look for one that keeps restarting".to_owned()
    };
    let message =
        format!("{} mounts are stacked at {}; {origin}", first.depth, machine.name(first.top));
    Check::new("stacks", Status::Problem, message).with_fix(format!(
        "move that mount out from below its Bidirectional one (`mountlet check` finds it), stop \
         the container, and repeat `umount {}` until the stack is gone",
        quoted(&top.point)
    ))
}

/// Returns the pod's uid from a path through the kubelet's `pods/UID`.
fn pod_uid(path: &Path) -> Option<&std::ffi::OsStr> {
    path.iter().skip_while(|&name| name != "pods").nth(1)
}

pub fn count(machine: &Machine) -> Check {
    let model = &machine.model;
    let sizes = (0..machine.spaces.len()).map(|it| (model.subtree(model.root(it)).len(), it));
    let (size, namespace) = sizes.rev().max_by_key(|&(size, _)| size).unwrap_or_default();
    let limit = std::fs::read_to_string("/proc/sys/fs/mount-max").ok();
    let Some(limit) = limit.and_then(|text| text.trim().parse::<usize>().ok()) else {
        return Check::new("mount-count", Status::Warning, "cannot read fs.mount-max");
    };
    let owner = machine.owner(namespace);
    let message = format!("{owner} has the most mounts: {size}, where fs.mount-max is {limit}");
    if size * 100 < limit * CROWDED_PERCENT {
        return Check::new("mount-count", Status::Ok, message);
    }
    let message = format!("{message}; at the limit, mounts fail with \"no space left on device\"");
    Check::new("mount-count", Status::Problem, message).with_fix(format!(
        "find the repeats with `mountlet mounts --pid {}`; if all are wanted, raise fs.mount-max",
        owner.pid
    ))
}
