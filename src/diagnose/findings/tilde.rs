//! Paths of the host that start with `~`. Only a shell expands that, so it becomes a folder's name.

use std::path::Path;

use k8s_openapi::api::core::v1::Volume;

use super::pod::Pod;
use super::{Code, Finding, Severity};
use crate::manifest::kind_config::{KindCluster, TildePath};
use crate::manifest::{Document, Object, Problem};

const CURE: &str = "write the home folder's whole path";

/// Returns the warning for a path that a command was given, if it starts with `~`.
pub fn tilde_warning(written: &Path, meant: &Path) -> Option<String> {
    let written = written.to_string_lossy();
    written.starts_with('~').then(|| format!("{}; {CURE}", cause(&written, meant)))
}

pub fn in_pod(pod: &Pod) -> Vec<Finding> {
    let volumes = pod.workload.spec.volumes.as_deref().unwrap_or_default();
    let place = |field: &str, message| pod.workload.problem(field, message);
    host_paths(volumes).filter_map(|(field, path)| on_node(&field, path, place)).collect()
}

/// Looks at a PersistentVolume or a Mounter.
pub fn in_object(document: &Document) -> Vec<Finding> {
    let paths: Vec<(String, &str)> = match &document.object {
        Object::Mounter(mounter) => host_paths(&mounter.spec.volumes).collect(),
        Object::PersistentVolume(volume) => {
            let Some(spec) = &volume.spec else { return Vec::new() };
            let host = spec.host_path.iter().map(|it| ("hostPath.path".to_owned(), &*it.path));
            host.chain(spec.local.iter().map(|it| ("local.path".to_owned(), &*it.path))).collect()
        }
        _ => Vec::new(),
    };
    let place = |field: &str, message| document.problem(&format!("spec.{field}"), message);
    paths.into_iter().filter_map(|(field, path)| on_node(&field, path, place)).collect()
}

pub fn in_cluster(cluster: &KindCluster) -> Vec<Finding> {
    let describe = |it: &TildePath| {
        finding(Problem { message: cause(&it.written, &it.meant), ..it.place.clone() })
    };
    cluster.tilde_paths.iter().map(describe).collect()
}

/// Returns the field and the path of each hostPath.
fn host_paths(volumes: &[Volume]) -> impl Iterator<Item = (String, &str)> {
    volumes.iter().enumerate().filter_map(|(index, volume)| {
        Some((format!("volumes[{index}].hostPath.path"), volume.host_path.as_ref()?.path.as_str()))
    })
}

fn on_node(field: &str, path: &str, place: impl Fn(&str, String) -> Problem) -> Option<Finding> {
    let message = || cause(path, &Path::new("/").join(path));
    path.starts_with('~').then(|| finding(place(field, message())))
}

fn cause(written: &str, meant: &Path) -> String {
    format!("~ is not expanded, so {written} means {}", meant.display())
}

fn finding(problem: Problem) -> Finding {
    let problem = problem.with_cure(CURE);
    Finding {
        code: Code::UnexpandedTilde,
        severity: Severity::Warning,
        problem,
        growth: Vec::new(),
    }
}
