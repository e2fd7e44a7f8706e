//! Mounts below a Bidirectional one. The runtime makes them inside the container, from where they
//! travel to the node, and nothing there ever removes them.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::Volume;

use super::pod::{Container, Mount, Pod, Source};
use super::{Code, Finding};
use crate::diagnose::model::{self, Change, Model, Sharing};
use crate::linux::path::below;
use crate::manifest::Propagation;

const STARTS: usize = 4;
/// The count of mounts at which the simulation stops. Some layouts square the count at each start.
const MOST_MOUNTS: usize = 16;

pub fn find(pod: &Pod) -> Vec<Finding> {
    let mut found = Vec::new();
    for container in &pod.containers {
        let mut endangering = Vec::new();
        for (path, inner) in &container.mounts {
            // The way out ends at the first mount that does not send.
            let around = container.around(path).skip(1);
            let way_out: Vec<_> = around.take_while(|(_, it)| it.is_bidirectional()).collect();
            let Some(&outer) = way_out.first() else { continue };
            found.push(escapes(pod, container, outer, (path, inner)));
            let emptied = way_out.iter().find(|(_, it)| it.volume().is_some_and(is_emptied));
            if let Some((point, scratch)) = emptied.filter(|_| inner.volume().is_some_and(lasts)) {
                found.push(is_deleted(pod, scratch, inner));
                endangering.push(*point);
            }
        }
        let others = container.mounts.iter().filter(|(path, _)| !endangering.contains(path));
        found.extend(others.filter_map(|(_, mount)| may_keep_mounts(pod, mount)));
    }
    found
}

type Placed<'a> = (&'a PathBuf, &'a Mount<'a>);

fn escapes(pod: &Pod, container: &Container, outer: Placed, inner: Placed) -> Finding {
    let growth = growth([outer, inner]);
    let ((outer_path, outer), (inner_path, inner)) = (outer, inner);
    let counts = Vec::from_iter(growth.iter().map(usize::to_string)).join(", ");
    let what_happens = format!(
        "{} at {} lies below the Bidirectional mount {}, so on Kubernetes it escapes to the node \
         and stays there: {counts} mounts after the first {} starts of container {}, and so on",
        inner.name(),
        inner.path,
        outer.path,
        growth.len(),
        container.spec.name,
    );
    let shown_anyway = model::rebase(inner_path, outer_path, &outer.origin());
    let narrow = format!("make only the folder below {} that needs it Bidirectional", outer.path);
    let fix = match inner.source {
        Source::Implicit { remedy: Some(remedy), .. } => format!("{remedy}, or {narrow}"),
        Source::Implicit { remedy: None, .. } => narrow,
        Source::Volume(..) if shown_anyway == Some(inner.origin()) => {
            format!("remove this mount, as {} shows the same folder there", outer.path)
        }
        Source::Volume(..) => format!("mount it outside {}", outer.path),
    };
    let field = inner.field.as_deref().unwrap_or(outer.field());
    Finding { growth, ..Finding::new(Code::NestedMount, pod, field, what_happens, fix) }
}

/// Starts and ends a container with these mounts as runc does, on a node with one file system.
fn growth(mounts: [Placed; 2]) -> Vec<usize> {
    let (mut model, rootfs) = (Model::default(), Path::new("/<rootfs>"));
    let (root, point) = ("/".into(), "/".into());
    let node =
        model.insert(None, model::Mount { fs: (), root, point, sharing: Sharing::default() });
    model.change(node, Change::Shared, false);
    let mut counts = Vec::new();
    while counts.len() < STARTS && counts.last() < Some(&MOST_MOUNTS) {
        let container = model.unshare(0);
        let parent = model.root(container);
        let sharing = Sharing::default();
        model.insert(
            Some(parent),
            model::Mount { fs: (), root: "/".into(), point: rootfs.into(), sharing },
        );
        for (path, mount) in mounts {
            let change = match mount.propagation {
                Propagation::None => Change::Private,
                Propagation::HostToContainer => Change::Slave,
                Propagation::Bidirectional => Change::Shared,
            };
            if let Some(id) = model.bind(container, &mount.origin(), &below(rootfs, path), true) {
                model.change(id, change, true);
            }
        }
        model.exit(container);
        counts.push(model.subtree(node).len() - 1);
    }
    counts
}

fn is_deleted(pod: &Pod, scratch: &Mount, data: &Mount) -> Finding {
    let what_happens = format!(
        "on Kubernetes, deleting the pod deletes the files of {}: it escapes into the emptyDir at \
         {}, which the kubelet empties without stopping at mounts",
        data.name(),
        scratch.path,
    );
    let fix = format!("mount it outside {}", scratch.path);
    Finding::new(Code::TeardownDeletesData, pod, data.field(), what_happens, fix)
}

fn may_keep_mounts(pod: &Pod, mount: &Mount) -> Option<Finding> {
    let volume = mount.volume().filter(|it| it.empty_dir.is_some() && mount.is_bidirectional())?;
    let harm = if is_emptied(volume) {
        "deleting the pod deletes the files in it, and the mount stays on the node"
    } else {
        "the kubelet cannot unmount the emptyDir, and the pod does not finish terminating"
    };
    let what_happens = format!(
        "if the container leaves a mount in the Bidirectional emptyDir at {}, then on Kubernetes \
         {harm}",
        mount.path
    );
    let fix = "unmount before the container ends, or use a Mounter".to_owned();
    Some(Finding::new(Code::BidirectionalEmptyDir, pod, mount.field(), what_happens, fix))
}

/// Whether teardown deletes the volume's files, as for an emptyDir on disk. An emptyDir in memory
/// is unmounted instead.
fn is_emptied(volume: &Volume) -> bool {
    volume.empty_dir.as_ref().is_some_and(|it| it.medium.as_deref().is_none_or(str::is_empty))
}

/// Whether its files are meant to outlive the pod, or may be.
fn lasts(volume: &Volume) -> bool {
    let Volume { empty_dir, config_map, secret, downward_api, projected, .. } = volume;
    let is_written_by_kubelet =
        config_map.is_some() || secret.is_some() || downward_api.is_some() || projected.is_some();
    let is_copy = volume.image.is_some() || volume.git_repo.is_some();
    !(empty_dir.is_some() || volume.ephemeral.is_some() || is_written_by_kubelet || is_copy)
}
