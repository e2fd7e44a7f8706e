//! A pod as its runtime sees it: every mount of every container, and where each comes from.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::{self as api, PodSpec, Volume, VolumeMount};

use crate::diagnose::model::rebase;
use crate::linux::path::{below, clean};
use crate::manifest::{Propagation, Workload};

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub struct Pod<'a> {
    pub workload: &'a Workload<'a>,
    pub containers: Vec<Container<'a>>,
}

pub struct Container<'a> {
    pub spec: &'a api::Container,
    /// The container's field in the pod's spec, such as `initContainers[0]`.
    pub field: String,
    /// Whether it runs beside the main containers. False for an init container that ends before the
    /// others start.
    pub lasts: bool,
    /// The mounts, by their path without symlinks.
    pub mounts: BTreeMap<PathBuf, Mount<'a>>,
    /// Whether `/var/run` is a symlink to `/run`. It is in nearly every image, unless a volume
    /// takes the place of `/var`.
    var_run_is_run: bool,
}

pub struct Mount<'a> {
    /// The mount path, as it was written.
    pub path: &'a str,
    pub propagation: Propagation,
    pub read_only: bool,
    pub source: Source<'a>,
    /// The mount's field in the pod's spec, or `None` for a mount that Kubernetes adds.
    pub field: Option<String>,
}

pub enum Source<'a> {
    /// A volume and its subPath. A subPath that is only known on the node stays an expression.
    Volume(&'a Volume, &'a str),
    Implicit {
        what: &'static str,
        remedy: Option<&'static str>,
    },
}

impl<'a> Pod<'a> {
    pub fn on_linux(workload: &'a Workload) -> Option<Self> {
        let spec = workload.spec;
        let selected = spec.node_selector.as_ref().and_then(|it| it.get("kubernetes.io/os"));
        if spec.os.as_ref().map(|os| &os.name).or(selected).is_some_and(|os| os == "windows") {
            return None;
        }
        let volumes = spec.volumes.iter().flatten().map(|it| (it.name.as_str(), it)).collect();
        let init = spec.init_containers.iter().flatten().enumerate().map(|(index, container)| {
            let is_sidecar = container.restart_policy.as_deref() == Some("Always");
            (container, format!("initContainers[{index}]"), is_sidecar)
        });
        let main = spec.containers.iter().enumerate();
        let all = init.chain(main.map(|(index, it)| (it, format!("containers[{index}]"), true)));
        let containers =
            all.map(|(it, field, lasts)| Container::new(spec, &volumes, it, field, lasts));
        Some(Self { workload, containers: containers.collect() })
    }
}

impl<'a> Container<'a> {
    fn new(
        pod: &PodSpec,
        volumes: &HashMap<&str, &'a Volume>,
        spec: &'a api::Container,
        field: String,
        lasts: bool,
    ) -> Self {
        let written = spec.volume_mounts.iter().flatten().enumerate();
        let written = written.filter_map(|(index, mount): (_, &VolumeMount)| {
            let sub_path = mount.sub_path.as_deref().or(mount.sub_path_expr.as_deref());
            Some(Mount {
                path: &mount.mount_path,
                propagation: Propagation::of(mount),
                read_only: mount.read_only == Some(true),
                source: Source::Volume(volumes.get(&*mount.name)?, sub_path.unwrap_or_default()),
                field: Some(format!("{field}.volumeMounts[{index}]")),
            })
        });
        let all: Vec<_> = implicit_mounts(pod, spec).chain(written).collect();
        let replaces_var = |mount: &Mount| {
            clean(mount.path) == Path::new("/var") && mount.host_path() != Some("/var".into())
        };
        let var_run_is_run = !all.iter().any(replaces_var);
        let mut container = Self { spec, field, lasts, mounts: BTreeMap::new(), var_run_is_run };
        for mount in all {
            container.mounts.insert(container.real(Path::new(mount.path)), mount);
        }
        container
    }

    fn real(&self, path: &Path) -> PathBuf {
        if self.var_run_is_run { real(path) } else { clean(path) }
    }

    /// The mounts that a real path lies on or below, nearest first, each with its own path.
    pub fn around(&self, path: &Path) -> impl Iterator<Item = (&PathBuf, &Mount<'a>)> {
        path.ancestors().filter_map(|ancestor| self.mounts.get_key_value(ancestor))
    }

    /// The mount that `path` lies on, and where on the node that path is.
    pub fn locate(&self, path: &Path) -> Option<(&Mount<'a>, PathBuf)> {
        let path = self.real(path);
        let (point, mount) = self.around(&path).next()?;
        Some((mount, real(&rebase(&path, point, &mount.origin())?)))
    }
}

impl Mount<'_> {
    pub fn volume(&self) -> Option<&Volume> {
        match self.source {
            Source::Volume(volume, _) => Some(volume),
            Source::Implicit { .. } => None,
        }
    }

    pub fn host_path(&self) -> Option<PathBuf> {
        self.volume()?.host_path.is_some().then(|| self.origin())
    }

    /// Its folder on the node. What is not a hostPath gets a made-up one, which nothing else has.
    pub fn origin(&self) -> PathBuf {
        match self.source {
            Source::Volume(volume, sub_path) => {
                let host_path = volume.host_path.as_ref().map(|it| it.path.clone());
                let top = host_path.unwrap_or_else(|| format!("/<volume {}>", volume.name));
                real(&below(Path::new(&top), Path::new(sub_path)))
            }
            Source::Implicit { what, .. } => format!("/<{what}>").into(),
        }
    }

    pub fn name(&self) -> String {
        match self.source {
            Source::Volume(volume, _) => format!("volume {}", volume.name),
            Source::Implicit { what, .. } => what.to_owned(),
        }
    }

    pub fn is_bidirectional(&self) -> bool {
        self.propagation == Propagation::Bidirectional
    }

    pub fn field(&self) -> &str {
        self.field.as_deref().unwrap_or_default()
    }
}

/// A clean path, in a tree where `/var/run` is a symlink to `/run`.
pub fn real(path: &Path) -> PathBuf {
    let path = clean(path);
    rebase(&path, Path::new("/var/run"), Path::new("/run")).unwrap_or(path)
}

/// What admission, the kubelet and containerd add, unless a volume has the same path.
fn implicit_mounts<'a>(
    pod: &PodSpec,
    container: &'a api::Container,
) -> impl Iterator<Item = Mount<'a>> + use<'a> {
    let token = (pod.automount_service_account_token != Some(false)).then_some((
        TOKEN,
        "the service account token",
        Some("set automountServiceAccountToken: false"),
    ));
    let message = container.termination_message_path.as_deref().filter(|path| !path.is_empty());
    let always = [
        (
            message.unwrap_or("/dev/termination-log"),
            "the termination message",
            Some("set terminationMessagePath to a file elsewhere"),
        ),
        ("/etc/hosts", "the pod's hosts file", None),
        ("/etc/hostname", "the pod's hostname file", None),
        ("/etc/resolv.conf", "the pod's resolver file", None),
        ("/dev/shm", "the pod's shared memory", None),
    ];
    always.into_iter().chain(token).map(|(path, what, remedy)| Mount {
        path,
        propagation: Propagation::None,
        read_only: false,
        source: Source::Implicit { what, remedy },
        field: None,
    })
}
