//! One start of a container: from its place in the pod's spec to a running monitor.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{self as api, VolumeMount};
use serde::{Deserialize, Serialize};

use super::sandbox::Sandbox;
use super::{Worker, dns, oom};
use crate::container::log::Retention;
use crate::container::{Bind, Container, Device, Spec, User};
use crate::image::Image;
use crate::linux::{path, remove};
use crate::node::env::{self, Env};
use crate::node::object::is_mounter_pod;
use crate::state::{Keep, record};
use crate::volume::escape::{Escape, Expected};
use crate::volume::{self, KUBELET_DIR, NodeFiles, Planned, spec_of};

const ORIGIN: &str = "origin.json";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What a later process has to know of the image that a container was started from.
#[derive(Default, Serialize, Deserialize)]
pub struct Origin {
    pub image: String,
    pub image_id: String,
    pub stop_signal: Option<String>,
}

impl Origin {
    pub fn of(container: &Container) -> Option<Self> {
        let consequence = "the container's image is not known until it restarts";
        record::read_or_set_aside(&container.dir.join(ORIGIN), consequence).ok().flatten()
    }
}

/// What is known of a start by the time that its root is mounted.
struct Launch<'a> {
    files: &'a NodeFiles,
    spec: &'a api::Container,
    container: &'a Container,
    env: &'a Env,
    image: &'a Image,
    root: &'a Path,
    sandbox: &'a Sandbox,
}

impl Worker {
    /// Tells whether the output of this pod's containers is the run's own.
    pub(super) fn streams_output(&self) -> bool {
        self.context.role.output_for(&self.pod()).is_some()
    }

    /// Starts a container's monitor. Blocks. What it returns is to be completed once the container has started.
    pub(super) fn launch(
        &self,
        spec: &api::Container,
        container: &Container,
        image: &Image,
    ) -> Result<Option<Expected>> {
        // An earlier try may have got part of the way.
        if container.dir.exists() {
            self.context.containers.clean_up(container)?;
            remove::tree(&container.dir)?;
        }
        let (pod, sandbox) = (self.pod(), self.sandbox.get().context("the pod has no sandbox")?);
        let files = &self.node.get().context("the pod has no node")?.files;
        let env = env::of(&self.context.api.store, &pod, spec)?;
        dns::restore_hosts(&self.dir(), &pod, sandbox)?;
        container.create(&sandbox.id)?;
        let origin = Origin {
            image: spec.image.clone().unwrap_or_default(),
            image_id: image.id.clone(),
            stop_signal: image.config.stop_signal.clone(),
        };
        record::write(&container.dir.join(ORIGIN), &origin, Keep::Crash)?;
        let root = container.mount_root(image)?;

        let pod_security = spec_of(&pod).security_context.clone().unwrap_or_default();
        let security = spec.security_context.clone().unwrap_or_default();
        let launch = Launch { files, spec, container, env: &env, image, root: &root, sandbox };
        let (binds, escapes) = self.binds(&launch)?;
        let working_dir = spec.working_dir.as_deref().filter(|dir| !dir.is_empty());
        let seccomp_dir = Path::new(KUBELET_DIR).join("seccomp");
        let oci = Spec {
            args: arguments(spec, image, &env)?,
            env: environment(image, sandbox, env)?,
            cwd: path::clean(working_dir.unwrap_or(&image.config.working_dir)),
            user: User::resolve(&pod_security, &security, &image.config.user, &root)?,
            stdin: spec.stdin == Some(true),
            namespaces: &sandbox.namespaces,
            binds,
            devices: self.devices(files, spec)?,
            pod_security: &pod_security,
            security: &security,
            seccomp_profile: &|name| seccomp_profile(files, &seccomp_dir.join(name)),
            resources: &spec.resources.clone().unwrap_or_default(),
            oom_score_adjustment: oom::adjustment(&pod, spec),
            // A supervisor that outlives its utility keeps that one's cache for the next.
            is_oom_group: !is_mounter_pod(&pod),
        };
        let expected = self.expect_escapes(spec, container, &escapes)?;
        let retention =
            if self.streams_output() { Retention::UntilRead } else { Retention::Rotate };
        container.launch(&oci, &self.context.containers.shim, retention)?;
        Ok(expected)
    }

    fn binds(&self, launch: &Launch<'_>) -> Result<(Vec<Bind>, Vec<Escape>)> {
        let Launch { files, spec, container, env, image, root, sandbox } = *launch;
        let mut planned = Vec::new();
        for (index, mount) in spec.volume_mounts.iter().flatten().enumerate() {
            let volume = self.volume(&mount.name).context("a volume is not set up")?;
            let plan = sub_path(mount, env).and_then(|sub_path| {
                Planned::of_volume(files, &volume, mount, &sub_path, container, index)
            });
            planned.push(plan.with_context(|| format!("volume {}", mount.name))?);
        }
        let security = spec.security_context.as_ref();
        let read_only_root =
            security.and_then(|security| security.read_only_root_filesystem) == Some(true);
        for name in dns::FILES {
            let read_only = read_only_root && name != "hosts";
            planned.push(Planned::implicit(
                self.dir().join(name),
                Path::new("/etc").join(name),
                read_only,
            ));
        }
        planned.extend(sandbox.shm.clone().map(|shm| Planned::implicit(shm, "/dev/shm", false)));
        if let Some(destination) =
            spec.termination_message_path.as_ref().filter(|path| !path.is_empty())
        {
            let log = container.termination_log();
            fs::File::create(&log)?.set_permissions(PermissionsExt::from_mode(0o666))?;
            planned.push(Planned::implicit(log, destination, false));
        }
        // An image's VOLUME stays writable under a read-only root, and lasts as long as the root does.
        for destination in image.config.volumes.iter().filter(|_| read_only_root) {
            let source = path::below(
                root,
                &path::resolve(destination.as_ref(), |name| path::below(root, name))?,
            );
            if source != root {
                fs::create_dir_all(&source)?;
                planned.push(Planned::implicit(source, destination, false));
            }
        }
        volume::arrange(files, planned, root)
    }

    fn devices(&self, files: &NodeFiles, spec: &api::Container) -> Result<Vec<Device>> {
        let device = |each: &api::VolumeDevice| {
            let volume = self.volume(&each.name).context("a volume is not set up")?;
            let (source, destination) = (files.real(&volume.path)?, path::clean(&each.device_path));
            Ok(Device { source, destination, read_only: volume.read_only })
        };
        spec.volume_devices.iter().flatten().map(device).collect()
    }

    fn expect_escapes(
        &self,
        spec: &api::Container,
        container: &Container,
        escapes: &[Escape],
    ) -> Result<Option<Expected>> {
        for Escape { destination, .. } in escapes {
            let message = format!(
                "container {}: {} lies below a Bidirectional mount, so it also appears on the node. \
                 mountlet removes it when the container ends; Kubernetes would leave it, double it at \
                 each restart, and delete its files if it lies in an emptyDir",
                spec.name,
                destination.display()
            );
            // `check`'s findings have told the user already.
            self.context.api.events.record(&self.key, true, "MountEscapes", message);
        }
        (!escapes.is_empty())
            .then(|| self.context.containers.ledger.expect(&container.id, escapes))
            .transpose()
    }
}

/// Finds a seccomp profile. A run's kubelet folder is new, so a profile that is not in it is read from the host's.
fn seccomp_profile(files: &NodeFiles, node_path: &Path) -> PathBuf {
    let on_node = files.real(node_path).ok().filter(|real| real.exists());
    on_node.unwrap_or_else(|| {
        if files.is_hosts() { node_path.to_owned() } else { files.locate(node_path) }
    })
}

fn sub_path(mount: &VolumeMount, env: &Env) -> Result<String> {
    let Some(expression) = mount.sub_path_expr.as_deref().filter(|text| !text.is_empty()) else {
        return Ok(mount.sub_path.clone().unwrap_or_default());
    };
    let mut missing = Vec::new();
    let expanded = env::expand(expression, |name| {
        let value = env.get(name).filter(|value| !value.is_empty()).cloned();
        missing.extend(value.is_none().then(|| name.to_owned()));
        value
    });
    ensure!(
        missing.is_empty(),
        "subPathExpr {expression} needs a value for {}; set it under env",
        missing.join(", ")
    );
    Ok(expanded)
}

fn arguments(spec: &api::Container, image: &Image, env: &Env) -> Result<Vec<String>> {
    let expand = |words: &Option<Vec<String>>| -> Vec<String> {
        words
            .iter()
            .flatten()
            .map(|word| env::expand(word, |name| env.get(name).cloned()))
            .collect()
    };
    let (command, args, config) = (expand(&spec.command), expand(&spec.args), &image.config);
    let entrypoint = if config.entrypoint == [""] { &[][..] } else { &config.entrypoint };
    let all = match (command.is_empty(), args.is_empty()) {
        (true, true) => [entrypoint, &config.cmd].concat(),
        (true, false) => [entrypoint, &args].concat(),
        (false, _) => [command, args].concat(),
    };
    ensure!(!all.is_empty(), "neither the image nor the manifest names a program; set command");
    Ok(all)
}

fn environment(image: &Image, sandbox: &Sandbox, own: Env) -> Result<Vec<String>> {
    let mut env = Env::from([
        ("PATH".into(), DEFAULT_PATH.into()),
        ("HOSTNAME".into(), dns::seen_hostname(sandbox)),
    ]);
    let of_image = image.config.env.iter().filter_map(|entry| entry.split_once('='));
    env.extend(of_image.map(|(name, value)| (name.to_owned(), value.to_owned())).chain(own));
    let entry = |(name, value): (String, String)| {
        // The runtime's own complaint would quote the value, which may be a secret.
        ensure!(
            !value.contains('\0'),
            "the variable {name} holds a NUL byte; mount it as a file instead"
        );
        Ok(format!("{name}={value}"))
    };
    env.into_iter().map(entry).collect()
}
