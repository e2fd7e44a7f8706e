//! Builds what takes a dead mount's place: the same part of the new file system, with the same
//! flags and propagation, and with the same mounts within. It is complete before anybody sees it.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, MountPropagationFlags};

use super::table::{Table, sub_path};
use super::{Healing, Successor};
use crate::linux::detached::{self, Detached};
use crate::linux::mount_namespace::{MountNamespace, in_scratch};
use crate::linux::mountinfo::Mount;
use crate::linux::{self, DeviceId, mount};
use crate::mounter::anchor::Anchor;

pub struct Replacement {
    pub tree: Detached,
    /// A complaint for each nested mount that could not be made again.
    pub lost: Vec<String>,
    /// The devices of the nested mounts that were believed to work.
    pub taken_alive: Vec<DeviceId>,
}

/// One mount of the replacement.
struct Part {
    mount: Detached,
    /// What it becomes a peer of once the mounts within it are in place. They would spread before.
    peer: Option<Detached>,
}

impl Replacement {
    pub fn build(healing: &Healing, old: &Mount, nested: &[&Mount]) -> Result<Self> {
        let holds_any = |outer: &Mount| {
            nested.iter().any(|it| it.point != outer.point && it.point.starts_with(&outer.point))
        };
        let dead = healing.dead_anchor(old).context("it is not dead")?;
        let top = Part::of_volume(dead, &healing.live, old, !nested.is_empty())?;
        let mut taken_alive = Vec::new();
        if nested.is_empty() {
            return Ok(Self { tree: top.mount, lost: Vec::new(), taken_alive });
        }
        // The driver's own view may be a container's, and PID 1 sees the whole node.
        let mut node = Vec::new();
        for process in ["self", "1"] {
            match MountNamespace::of(process).and_then(|it| Ok((Table::of(&it)?, it))) {
                Err(error) if linux::is_shortage(&*error) => return Err(error),
                view => node.extend(view),
            }
        }
        let part_for = |inner: &&Mount| match healing.successor(inner) {
            Some(Successor { dead, live: Some(live) }) => {
                taken_alive.push(live.device);
                Part::of_volume(&dead, &live, inner, holds_any(inner))
            }
            Some(_) => Err(anyhow!("its own utility has not come back")),
            None => {
                taken_alive.push(inner.device);
                Part::of_node(healing, &node, inner, holds_any(inner))
            }
        };
        let parts: Vec<Result<Part>> = nested.iter().map(part_for).collect();

        // Before Linux 6.15, nothing can be mounted on a detached mount.
        in_scratch(|| {
            top.mount.attach(mount::open_path(healing.scratch_mount_point())?)?;
            let (mut placed, mut lost) = (Vec::new(), Vec::new());
            for (inner, part) in nested.iter().zip(parts) {
                let way = inner.point.strip_prefix(&old.point)?;
                match part.and_then(|part| part.place(&top.mount, way).map(|()| part)) {
                    Ok(part) => placed.push(part),
                    Err(error) if may_pass(&error) => {
                        return Err(
                            error.context(format!("cannot mount {}", inner.point.display()))
                        );
                    }
                    Err(error) => {
                        if let Err(error) = close_off(&top.mount, way)
                            && may_pass(&error)
                        {
                            return Err(error);
                        }
                        lost.push(format!(
                            "the mount at {} is gone until the container restarts: {error:#}",
                            inner.point.display()
                        ));
                    }
                }
            }
            for Part { mount, peer } in placed.iter().chain([&top]) {
                peer.iter().try_for_each(|peer| mount.join(peer))?;
            }
            Ok(Self { tree: Detached::rbind(&top.mount)?, lost, taken_alive })
        })
    }
}

impl Part {
    fn of_volume(dead: &Anchor, live: &Anchor, old: &Mount, holds_mounts: bool) -> Result<Self> {
        let way = sub_path(old).strip_prefix("/")?;
        let source = open_beneath(live, way, ResolveFlags::NO_XDEV).map_err(|errno| {
            let cause =
                if errno == Errno::LOOP { anyhow!("it is a symlink now") } else { errno.into() };
            cause.context(format!("cannot open the subPath {}", way.display()))
        })?;
        Self::bind(&source, old, dead.group.get().copied().flatten(), holds_mounts)
    }

    /// Binds the node's own mount of the same files as `old`, since a mount cannot be copied from
    /// under a dead one.
    fn of_node(
        healing: &Healing,
        node: &[(Table, MountNamespace)],
        old: &Mount,
        holds_mounts: bool,
    ) -> Result<Self> {
        let mut candidates = Vec::new();
        for (table, namespace) in node {
            let same = table.mounts().filter(|it| it.device == old.device);
            let same = same.filter(|it| old.root.starts_with(&it.root));
            let usable = same.filter(|it| table.is_visible(it) && !healing.lies_in_dead(table, it));
            candidates.extend(usable.map(|candidate| (candidate, namespace)));
        }
        let group = old.shared.filter(|_| old.master.is_none()).or(old.master);
        candidates
            .sort_by_key(|(it, _)| (it.is_read_only() && !old.is_read_only(), it.shared != group));
        let mut result = Err(anyhow!("the node has no mount of the same files"));
        for (candidate, namespace) in candidates {
            result = namespace.enter(|inside| {
                let way = old.root.strip_prefix(&candidate.root)?;
                let source = open_beneath(inside.open(candidate)?, way, ResolveFlags::NO_XDEV)?;
                Self::bind(&source, old, candidate.shared, holds_mounts)
            });
            if result.as_ref().map_or_else(may_pass, |_| true) {
                break;
            }
        }
        result
    }

    /// Binds `source` with the flags and propagation of `old`.
    ///
    /// `group` is the peer group of what `old` was bound from.
    fn bind(source: &OwnedFd, old: &Mount, group: Option<u64>, holds_mounts: bool) -> Result<Self> {
        let was_peer = group.is_some() && old.shared == group;
        let propagation = match old.master {
            _ if was_peer && !holds_mounts => MountPropagationFlags::empty(),
            Some(_) if !was_peer => mount::SLAVE,
            _ => mount::PRIVATE,
        };
        let mount = Detached::bind(source).context("cannot bind")?;
        mount.change(old.restrictions, propagation).context("cannot set the flags of a bind")?;
        let peer = (was_peer && holds_mounts).then(|| Detached::bind(source)).transpose()?;
        Ok(Self { mount, peer })
    }

    fn place(&self, top: &Detached, way: &Path) -> Result<()> {
        let status = detached::cached_status(&self.mount)?;
        let is_folder = FileType::from_raw_mode(status.stx_mode.into()).is_dir();
        let point = open_or_create(top, way, is_folder).context("cannot open its mount point")?;
        Ok(self.mount.attach(point)?)
    }
}

/// Tells whether an error may be gone at the next try, so that nothing is to be given up for it.
fn may_pass(error: &anyhow::Error) -> bool {
    let lasting = [
        Errno::NOENT,
        Errno::LOOP,
        Errno::NOTDIR,
        Errno::ISDIR,
        Errno::XDEV,
        Errno::INVAL,
        Errno::ROFS,
    ];
    linux::errno_of(&**error).is_some_and(|errno| !lasting.contains(&errno))
}

/// Makes a place read-only, so that what is meant for a lost mount does not go to the volume.
fn close_off(top: &Detached, way: &Path) -> Result<()> {
    let point = open_beneath(top, way, ResolveFlags::empty())?;
    let cover = Detached::bind(&point)?;
    cover.change(MountAttrFlags::MOUNT_ATTR_RDONLY, mount::PRIVATE)?;
    Ok(cover.attach(&point)?)
}

/// Opens a mount point, and makes it if it is missing.
///
/// The runtime made it once, but a store without real folders may not have kept it.
fn open_or_create(top: &Detached, way: &Path, is_folder: bool) -> rustix::io::Result<OwnedFd> {
    let opened = open_beneath(top, way, ResolveFlags::empty());
    let (Err(Errno::NOENT), Some(parent), Some(name)) = (&opened, way.parent(), way.file_name())
    else {
        return opened;
    };
    let parent = open_or_create(top, parent, true)?;
    if is_folder {
        rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o755))?;
    } else {
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        rustix::fs::openat(&parent, name, flags, Mode::from_raw_mode(0o644))?;
    }
    open_beneath(top, way, ResolveFlags::empty())
}

/// Opens a path below `top`. A pod can write these paths, so no symlink is followed.
fn open_beneath(top: impl AsFd, way: &Path, more: ResolveFlags) -> rustix::io::Result<OwnedFd> {
    if way == Path::new("") {
        return rustix::io::fcntl_dupfd_cloexec(top, 0);
    }
    // Without `..` or symlinks, the way cannot lead out.
    let (flags, resolve) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS | more);
    rustix::fs::openat2(top, way, flags, Mode::empty(), resolve | ResolveFlags::BENEATH)
}
