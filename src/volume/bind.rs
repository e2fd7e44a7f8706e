//! From a container's volumeMounts to the binds that the runtime makes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::VolumeMount;

use super::escape::Escape;
use super::{Content, NodeFiles, Volume, atomic, host_path, sub_path};
use crate::container::{Bind, Container, ReadOnly};
use crate::linux::{self, fd_path, mount, path};
use crate::manifest::Propagation;

/// A bind, with what is needed to foresee its effect on the others.
pub struct Planned {
    bind: Bind,
    /// What it shows of the node. `None` for a file that mountlet adds, such as `/etc/hosts`.
    origin: Option<(PathBuf, Content)>,
}

impl Planned {
    pub fn implicit(source: PathBuf, destination: impl AsRef<Path>, read_only: bool) -> Self {
        let read_only = if read_only { ReadOnly::Top } else { ReadOnly::No };
        let destination = path::clean(destination);
        let bind = Bind { source, destination, read_only, propagation: Propagation::None };
        Self { bind, origin: None }
    }

    /// Plans the bind for a volume mount. `sub_path` has been expanded. `index` is the mount's
    /// place among the container's.
    pub fn of_volume(
        files: &NodeFiles,
        volume: &Volume,
        mount: &VolumeMount,
        sub_path: &str,
        container: &Container,
        index: usize,
    ) -> Result<Self> {
        let propagation = Propagation::of(mount);
        let top = files.resolve(&volume.path)?;
        let real_top = files.locate(&top);
        ensure!(
            volume.content != Content::Share || mount::is_mount_point(&real_top)?,
            "the volume's mount is gone, and what the container wrote there would be lost; delete \
             the pod and apply it again"
        );
        // As containerd does for a hostPath that has no type.
        if mount::open_path(&real_top).is_err() {
            host_path::create_dir(&real_top)
                .with_context(|| format!("cannot create {}", top.display()))?;
        }
        let node_path = sub_path::resolve(files, &top, sub_path)?;
        let real = files.locate(&node_path);
        let part = match volume.content {
            _ if node_path == top => None,
            Content::Image => Some(
                sub_path::open(&real).with_context(|| format!("the image has no {sub_path}"))?,
            ),
            _ => Some(sub_path::open_or_create(&real, &real_top)?),
        };
        check_propagation(&real, propagation)?;

        let staged = container.staging().join(index.to_string());
        let source = match part {
            _ if files.way_to_kubelet(&node_path).is_some() => {
                linux::create_mount_point(&staged, true)?;
                files.mount_view(&node_path, &staged, propagation)?;
                staged
            }
            None => real,
            Some(_) if volume.content == Content::Projected && real.is_dir() => {
                let copy = container.bundle.join(format!("snapshot-{index}"));
                atomic::snapshot(&real, &copy)?;
                copy
            }
            Some(part) => {
                linux::create_mount_point(&staged, fd_path(&part).is_dir())?;
                mount::bind(&fd_path(&part), &staged)?;
                staged
            }
        };
        let destination = path::clean(&mount.mount_path);
        let bind = Bind { source, destination, read_only: read_only(volume, mount)?, propagation };
        Ok(Self { bind, origin: Some((node_path, volume.content)) })
    }

    fn is_bidirectional(&self) -> bool {
        self.bind.propagation == Propagation::Bidirectional
    }
}

fn read_only(volume: &Volume, mount: &VolumeMount) -> Result<ReadOnly> {
    Ok(match mount.recursive_read_only.as_deref() {
        Some("Enabled" | "IfPossible") if mount::has_recursive_read_only() => ReadOnly::Recursive,
        Some("Enabled") => bail!("recursiveReadOnly: Enabled needs Linux 5.12; use IfPossible"),
        _ if volume.read_only || mount.read_only == Some(true) => ReadOnly::Top,
        _ => ReadOnly::No,
    })
}

/// Refuses a source whose mount cannot carry `mode`, since the kernel would take it in silence.
pub fn check_propagation(source: &Path, mode: Propagation) -> Result<()> {
    if mode == Propagation::None {
        return Ok(());
    }
    let sharing = mount::sharing(source)?;
    if sharing.shared || (sharing.slave && mode == Propagation::HostToContainer) {
        return Ok(());
    }
    let point = mount::containing(source)?.point;
    let (source, point) = (source.display(), point.display());
    let state = if sharing.slave { "only a slave" } else { "private" };
    bail!(
        "{mode} needs a shared mount, but {source} lies on the mount {point}, which is {state}; \
         run: mount --make-rshared {point}"
    )
}

/// Puts the binds in order, parents first, and foresees which of them will also appear on the node.
/// `root` is the container's mounted image.
pub fn arrange(
    files: &NodeFiles,
    mut planned: Vec<Planned>,
    root: &Path,
) -> Result<(Vec<Bind>, Vec<Escape>)> {
    planned.sort_by_key(|each| (each.bind.destination.components().count(), each.origin.is_none()));
    // Each with its destination after symlinks: `/var/run/x` is usually below `/run`.
    let mut placed: Vec<(PathBuf, Planned)> = Vec::new();
    let mut escapes = Vec::new();
    for next in planned {
        let place = path::resolve(&next.bind.destination, |path| match holder(&placed, path) {
            Some((outer, rest)) => path::below(&outer.bind.source, rest),
            None => path::below(root, path),
        })?;
        if let Some((outer, rest)) = holder(&placed, &place)
            && let Some((outer_path, content)) = &outer.origin
        {
            let on_node = path::below(outer_path, rest);
            if is_better_left_out(&next, outer, rest, &on_node) {
                continue;
            }
            ensure!(
                rest == Path::new("") || !outer.bind.source.is_file(),
                "the mount at {} is a file, but {} lies in it; for a subPath that is a file, end \
                 mountPath with the file's name",
                outer.bind.destination.display(),
                next.bind.destination.display()
            );
            if *content == Content::Projected {
                linux::create_mount_point(
                    &path::below(&outer.bind.source, rest),
                    next.bind.source.is_dir(),
                )?;
            }
            if outer.is_bidirectional() {
                ensure!(
                    on_node != Path::new("/"),
                    "a mount at {} would hide the node's /",
                    place.display()
                );
                let (source, target) = (next.bind.source.clone(), files.locate(&on_node));
                escapes.push(Escape { source, target, destination: next.bind.destination.clone() });
            }
        }
        placed.push((place, next));
    }
    Ok((placed.into_iter().map(|(_, each)| each.bind).collect(), escapes))
}

/// The last bind that covers `path`, and the way from there.
fn holder<'a>(placed: &'a [(PathBuf, Planned)], path: &'a Path) -> Option<(&'a Planned, &'a Path)> {
    placed.iter().rev().find_map(|(place, each)| Some((each, path.strip_prefix(place).ok()?)))
}

fn is_better_left_out(inner: &Planned, outer: &Planned, rest: &Path, on_node: &Path) -> bool {
    match &inner.origin {
        // The volume replaces it; or it would hide the node's own file, or make one in its `/dev`.
        None => {
            let is_new_in_dev =
                on_node.starts_with("/dev") && fs::exists(on_node).is_ok_and(|found| !found);
            rest == Path::new("") || outer.is_bidirectional() || is_new_in_dev
        }
        // The outer mount shows this already, and a second one would double every later mount.
        Some((inner_path, _)) => {
            inner_path == on_node
                && inner.is_bidirectional()
                && outer.is_bidirectional()
                && (inner.bind.read_only, outer.bind.read_only) == (ReadOnly::No, ReadOnly::No)
        }
    }
}
