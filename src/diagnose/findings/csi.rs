//! CSI node plugins, which are known by their registrar. A controller's pod has none.

use std::path::{Path, PathBuf};

use super::pod::{Container, Mount, Pod, real};
use super::{Code, Finding, host_mounts};
use crate::manifest::SidecarKind;

const KUBELET: &str = "/var/lib/kubelet";
const REGISTRY: &str = "plugins_registry";
const ANNOUNCED: &str = "kubelet-registration-path";
/// The flags that tell drivers where to listen.
const ENDPOINT_FLAGS: [&str; 5] =
    ["endpoint", "csi-endpoint", "csi-address", "csi-socket-path", "csi-socket"];
/// Parts of the image names of the helpers that stand beside a driver.
const SIDECARS: [&str; 7] = [
    "livenessprobe",
    "liveness-probe",
    "provisioner",
    "attacher",
    "resizer",
    "snapshotter",
    "health-monitor",
];

/// A path that a container is told, and the field that tells it.
struct Setting {
    path: PathBuf,
    field: String,
}

pub fn find(pod: &Pod) -> Vec<Finding> {
    let Some((registrar, announced)) = registrar(pod) else { return Vec::new() };
    let others = pod.containers.iter().filter(|it| it.lasts && it.field != registrar.field);
    let mut drivers: Vec<_> = others.filter(|container| !is_sidecar(container)).collect();
    // Some drivers register themselves, under the same flag.
    if registrar.mounts.values().any(Mount::is_bidirectional) {
        drivers.push(registrar);
    }
    let mut found = Vec::from_iter(socket(pod, registrar, &announced, &drivers));
    found.extend(registry(pod, registrar));
    found.extend(mounts(pod, &drivers));
    found
}

/// Looks for a node plugin that mounts on the host. One that registers itself counts too.
pub fn find_host_mounts(pod: &Pod) -> Option<Finding> {
    let mut mounts = pod.containers.iter().flat_map(|it| it.mounts.values());
    if registrar(pod).is_none() && !mounts.any(|it| it.origin().ends_with(REGISTRY)) {
        return None;
    }
    let pods = kubelet_folder(pod).join("pods");
    let is_driver =
        |it: &&Container| it.lasts && !is_sidecar(it) && SidecarKind::of(it.spec).is_none();
    let mut drivers = Vec::from_iter(pod.containers.iter().filter(is_driver));
    // Beside a container that has the pods' folder, others are helpers.
    if drivers.iter().any(|it| it.locate(&pods).is_some()) {
        drivers.retain(|it| it.locate(&pods).is_some());
    }
    drivers.iter().find_map(|it| Some(host_mounts::sign(pod, it, &pods)?.into_finding(pod, it)))
}

fn is_sidecar(container: &Container) -> bool {
    let name = container.spec.image.as_deref().and_then(|image| image.rsplit('/').next());
    let has_privileges = container.mounts.values().any(Mount::is_bidirectional);
    !has_privileges && SIDECARS.iter().any(|it| name.is_some_and(|name| name.contains(it)))
}

/// The kubelet's folder, as far as the pod gives it away.
pub fn kubelet_folder(pod: &Pod) -> PathBuf {
    let folders =
        pod.containers.iter().flat_map(|it| it.mounts.values()).filter_map(Mount::host_path);
    let mut registries = folders.filter(|folder| folder.ends_with(REGISTRY));
    registries.find_map(|it| Some(it.parent()?.to_owned())).unwrap_or_else(|| KUBELET.into())
}

fn registrar<'a>(pod: &'a Pod) -> Option<(&'a Container<'a>, Setting)> {
    pod.containers.iter().find_map(|it| Some((it, flag(it, ANNOUNCED)?)))
}

/// Looks for a mismatch in the socket's paths. The kubelet, the registrar and the driver must all
/// mean one file on the node.
fn socket(
    pod: &Pod,
    registrar: &Container,
    announced: &Setting,
    drivers: &[&Container],
) -> Option<Finding> {
    let mismatch = |field: &str, what_happens, fix| {
        Some(Finding::new(Code::CsiSocketMismatch, pod, field, what_happens, fix))
    };
    let dialled = flag(registrar, "csi-address").unwrap_or_else(|| Setting {
        path: "/run/csi/socket".into(),
        field: announced.field.clone(),
    });
    if !(announced.is_known() && dialled.is_known()) {
        return None;
    }
    let socket = real(&announced.path);
    let listeners: Vec<_> = drivers.iter().filter_map(|&it| Some((it, endpoint(it)?))).collect();
    if !leads_to(registrar, &dialled.path, &socket) {
        let what_happens = format!(
            "the kubelet is sent to {}, but the registrar's socket {}, so the driver is never \
             registered",
            announced.path.display(),
            whereabouts(registrar, &dialled.path),
        );
        let on_node = registrar.locate(&dialled.path).filter(|(it, _)| it.host_path().is_some());
        let is_served = |socket: &Path| {
            listeners.is_empty()
                || listeners.iter().any(|(it, own)| leads_to(it, &own.path, socket))
        };
        let fix = match on_node.filter(|(_, socket)| is_served(socket)) {
            Some((_, socket)) => format!("set --{ANNOUNCED}={}", socket.display()),
            None => format!("make --csi-address lead to {} through a hostPath", socket.display()),
        };
        return mismatch(&announced.field, what_happens, fix);
    }
    let may_serve = |(driver, own): &(&Container, Setting)| {
        !own.is_known() || leads_to(driver, &own.path, &socket)
    };
    // A driver that is told nothing may have the right socket built in.
    let may_serve_unasked = |driver: &&Container| {
        endpoint(driver).is_none()
            && driver.mounts.values().any(|it| socket.starts_with(it.origin()))
    };
    if listeners.iter().any(may_serve) || drivers.iter().any(may_serve_unasked) {
        return None;
    }
    let (driver, own) = listeners.first()?;
    let what_happens = format!(
        "the registrar and the kubelet dial {}, but the driver's socket {}, so the driver is never \
         registered",
        socket.display(),
        whereabouts(driver, &own.path),
    );
    mismatch(&own.field, what_happens, format!("make the endpoint lead to {}", socket.display()))
}

fn registry(pod: &Pod, registrar: &Container) -> Option<Finding> {
    let setting = flag(registrar, "plugin-registration-path").unwrap_or_else(|| Setting {
        path: "/registration".into(),
        field: registrar.field.clone(),
    });
    let is_watched = |(_, folder): (_, PathBuf)| folder.iter().any(|name| name == REGISTRY);
    let has_it_elsewhere = || {
        let is_standard = SidecarKind::of(registrar.spec) == Some(SidecarKind::Registrar);
        !is_standard && registrar.mounts.values().any(|it| is_watched((it, it.origin())))
    };
    if !setting.is_known()
        || registrar.locate(&setting.path).is_some_and(is_watched)
        || has_it_elsewhere()
    {
        return None;
    }
    let what_happens = format!(
        "the registrar's folder {}, where the kubelet does not look, so the driver is never \
         registered",
        whereabouts(registrar, &setting.path)
    );
    let fix = format!("mount the hostPath {} there", kubelet_folder(pod).join(REGISTRY).display());
    Some(Finding::new(Code::CsiSocketMismatch, pod, &setting.field, what_happens, fix))
}

/// Checks that a driver's mounts can reach the kubelet's `pods` folder. The kubelet names each
/// target by its path on the node, so the driver needs it at that path.
fn mounts(pod: &Pod, drivers: &[&Container]) -> Option<Finding> {
    let pods = kubelet_folder(pod).join("pods");
    let sends = |(mount, folder): (&Mount, PathBuf)| {
        mount.is_bidirectional() && !mount.read_only && folder == pods
    };
    // With the node's root, a driver can chroot. With its processes, it can use nsenter.
    let is_root = |mount: &Mount| mount.is_bidirectional() && mount.origin() == Path::new("/");
    let may_enter = pod.workload.spec.host_pid == Some(true)
        && drivers.iter().all(|driver| driver.locate(&pods).is_none());
    let reaches =
        |it: &&Container| it.locate(&pods).is_some_and(sends) || it.mounts.values().any(is_root);
    if may_enter || drivers.iter().any(reaches) || find_host_mounts(pod).is_some() {
        return None;
    }
    let shows_pods = |mount: &&Mount| pods.starts_with(mount.origin());
    let driver = drivers.iter().find(|driver| driver.mounts.values().any(|it| shows_pods(&it)));
    let driver = driver.or(drivers.iter().find(|it| endpoint(it).is_some())).or(drivers.first())?;
    let folder = pods.display();
    let (field, cause, fix) = match driver.locate(&pods) {
        Some((mount, found)) if found == pods && mount.is_bidirectional() => {
            let what_happens = format!(
                "{} is read-only, so the driver cannot make the folders that it mounts on, and \
                 pods wait for their volumes",
                mount.path
            );
            let (field, fix) = (mount.field(), "remove readOnly".to_owned());
            return Some(Finding::new(Code::CsiMountsUnreachable, pod, field, what_happens, fix));
        }
        Some((mount, found)) if found == pods => (
            mount.field(),
            format!("{} has propagation {}", mount.path, mount.propagation),
            "set mountPropagation: Bidirectional".to_owned(),
        ),
        _ => (
            driver.mounts.values().find(shows_pods).map_or(&*driver.field, Mount::field),
            format!(
                "container {} does not have the node's {folder} at that path",
                driver.spec.name
            ),
            format!("mount the hostPath {folder} at {folder}, Bidirectional"),
        ),
    };
    let what_happens = format!(
        "{cause}, so the driver's mounts never reach the kubelet, and pods get empty folders in \
         place of their volumes"
    );
    Some(Finding::new(Code::CsiMountsUnreachable, pod, field, what_happens, fix))
}

fn leads_to(container: &Container, path: &Path, on_node: &Path) -> bool {
    container.locate(path).is_some_and(|(_, found)| found == on_node)
}

fn whereabouts(container: &Container, path: &Path) -> String {
    let place = match container.locate(path) {
        Some((mount, found)) if mount.host_path().is_some() => {
            format!("{} on the node", found.display())
        }
        Some((mount, _)) => format!("in {}", mount.name()),
        None => "in no volume".to_owned(),
    };
    format!("{} is {place}", path.display())
}

fn endpoint(driver: &Container) -> Option<Setting> {
    let flags = ENDPOINT_FLAGS.iter().filter_map(|name| flag(driver, name));
    let mut variables = driver.spec.env.iter().flatten().enumerate();
    let variable = variables.find(|(_, it)| it.name == "CSI_ENDPOINT").map(|(index, _)| {
        Setting::new(driver, "$(CSI_ENDPOINT)", format!("{}.env[{index}]", driver.field))
    });
    // An `--endpoint` may also be that of the storage service.
    flags.chain(variable).find(|setting| !setting.path.to_string_lossy().contains("://"))
}

/// The last value of a flag, in any spelling that Go takes.
fn flag(container: &Container, name: &str) -> Option<Setting> {
    let lists = [("command", &container.spec.command), ("args", &container.spec.args)];
    let words = lists.into_iter().flat_map(|(list, items)| {
        let items = items.iter().flatten().enumerate();
        // An item may be a whole script for `sh -c`.
        items
            .flat_map(move |(index, item)| item.split_whitespace().map(move |it| (list, index, it)))
    });
    let words: Vec<_> = words.collect();
    words.iter().enumerate().rev().find_map(|(position, (list, index, word))| {
        let rest = word.strip_prefix('-')?.trim_start_matches('-').strip_prefix(name)?;
        let value =
            if rest.is_empty() { words.get(position + 1)?.2 } else { rest.strip_prefix('=')? };
        let field = format!("{}.{list}[{index}]", container.field);
        Some(Setting::new(container, value.trim_matches(['"', '\'']), field))
    })
}

impl Setting {
    fn new(container: &Container, value: &str, field: String) -> Self {
        let mut value = value.to_owned();
        // A variable can refer only to those before it.
        for variable in container.spec.env.iter().flatten().rev() {
            if let Some(text) =
                variable.value.as_ref().filter(|_| value.len() < libc::PATH_MAX as usize)
            {
                value = value.replace(&format!("$({})", variable.name), text);
            }
        }
        let path = value.strip_prefix("unix://").or(value.strip_prefix("unix:")).unwrap_or(&value);
        Self { path: path.into(), field }
    }

    /// Whether the manifest alone gives the path. It does not if the path depends on a ConfigMap, a
    /// shell or the like.
    fn is_known(&self) -> bool {
        !self.path.to_string_lossy().contains('$')
    }
}
