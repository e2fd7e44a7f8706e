//! What a pod's containers share: namespaces, `/dev/shm`, and the files in `/etc` that name things.
//!
//! The namespaces are held by mounts, so there is no pause container. Only a shared PID namespace
//! needs a process.

use std::io::Read;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{PodSpec, VolumeMount};
use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};

use super::{Worker, dns};
use crate::container::{Isolation, Namespaces};
use crate::linux::namespace::{self, Namespace};
use crate::linux::{interface, mount, path, remove, socket};
use crate::log::OrLog;
use crate::state::{self, Keep, record};
use crate::volume::{containers, spec_of};

const FOLDER: &str = "sandbox";
const PAUSE_SOCKET: &str = "pause.sock";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sandbox {
    /// Tells the containers of this sandbox from those of one before a reboot.
    pub id: String,
    pub namespaces: Namespaces,
    /// With none, the container has its own.
    pub shm: Option<PathBuf>,
    pub ip: Ipv4Addr,
    pub host_ip: Ipv4Addr,
}

impl Worker {
    pub(super) fn network_pin(&self) -> PathBuf {
        self.memory().join(FOLDER).join("net")
    }

    pub(super) async fn set_up_sandbox(self: &Arc<Self>) -> Result<Sandbox> {
        let file = self.memory().join(FOLDER).join("ready.json");
        if let Some(sandbox) = record::read(&file, "delete the pod")? {
            return Ok(sandbox);
        }
        let (network, pod) = (&self.context.network, self.pod());
        network.disconnect(&self.dir(), &self.network_pin()).await?;
        let mut sandbox = self.blocking(Self::make_sandbox).await?;
        if sandbox.namespaces.network != Isolation::Host {
            let connected = network.connect(&self.dir(), &self.network_pin(), &pod).await?;
            sandbox.ip = connected.map_or(Ipv4Addr::LOCALHOST, |(pod, _)| pod);
            sandbox.host_ip = connected.map_or(sandbox.host_ip, |(_, host)| host);
        }
        let mut name_server = None;
        if dns::is_cluster_first(&pod, &sandbox) {
            name_server = self.context.services.name_server().await;
        }
        dns::write_files(&self.dir(), &pod, &sandbox, name_server)?;
        record::write(&file, &sandbox, Keep::Crash)?;
        Ok(sandbox)
    }

    /// Gives the name server to a pod that has started before the first Service.
    pub(super) async fn await_name_server(&self) {
        let pod = self.pod();
        if let Some(sandbox) = self.sandbox.get().filter(|it| dns::is_cluster_first(&pod, it)) {
            let address = self.context.services.first_name_server().await;
            dns::add_name_server(&self.dir(), &pod, sandbox, address)
                .or_warn("give a pod the name server");
        }
    }

    fn make_sandbox(&self) -> Result<Sandbox> {
        let (pod, folder) = (self.pod(), self.memory().join(FOLDER));
        let spec = spec_of(&pod);
        remove_folder(&folder)?;
        state::create_private_dir(&folder)?;
        let shared_unless = |host: bool, name| {
            if host { Isolation::Host } else { Isolation::Shared(folder.join(name)) }
        };
        let namespaces = Namespaces {
            network: shared_unless(self.context.network.mode.is_hosts_for(spec), "net"),
            ipc: match spec.host_ipc == Some(true) {
                false if has_nobody_to_share_with(spec) => Isolation::Own,
                host => shared_unless(host, "ipc"),
            },
            pid: pid_isolation(spec, &folder),
            hostname: (spec.host_network != Some(true))
                .then(|| dns::kernel_hostname(&pod))
                .transpose()?,
        };
        let runtime = tokio::runtime::Handle::current();
        namespace::on_own_thread(|| {
            if let Isolation::Shared(pin) = &namespaces.network {
                Namespace::Network.unshare()?;
                Namespace::Network.pin(pin)?;
                interface::set_up("lo")?;
            }
            if let Isolation::Shared(pin) = &namespaces.ipc {
                Namespace::Ipc.unshare()?;
                Namespace::Ipc.pin(pin)?;
            }
            if let Isolation::Shared(pin) = &namespaces.pid {
                let _in_runtime = runtime.enter();
                Namespace::Pid.unshare()?;
                start_pause(&self.context.containers.shim, &folder)?;
                Namespace::Pid.pin(pin)?;
            }
            Ok(())
        })?;

        let shm = match namespaces.ipc {
            Isolation::Host => Some(PathBuf::from("/dev/shm")),
            Isolation::Own => None,
            Isolation::Shared(_) => Some(mount_shm(folder.join("shm"))?),
        };
        let host_ip = interface::host_address();
        Ok(Sandbox { id: uuid::Uuid::new_v4().to_string(), namespaces, shm, ip: host_ip, host_ip })
    }
}

/// Tells whether a pod has one container that starts once.
///
/// Such a pod needs no mount on the host for its IPC namespace and `/dev/shm`, and each of those
/// slows every later start. A volume above `/dev/shm` would hide the container's own.
fn has_nobody_to_share_with(spec: &PodSpec) -> bool {
    let hides_shm =
        |mount: &VolumeMount| Path::new("/dev").starts_with(path::clean(&mount.mount_path));
    spec.restart_policy.as_deref() == Some("Never")
        && containers(spec).count() == 1
        && !spec.containers[0].volume_mounts.iter().flatten().any(hides_shm)
}

fn mount_shm(target: PathBuf) -> Result<PathBuf> {
    state::create_private_dir(&target)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount::new("tmpfs", &target, flags, b"mode=1777,size=65536k")?;
    Ok(target)
}

fn pid_isolation(spec: &PodSpec, folder: &Path) -> Isolation {
    match (spec.host_pid, spec.share_process_namespace) {
        (Some(true), _) => Isolation::Host,
        (_, Some(true)) => Isolation::Shared(folder.join("pid")),
        _ => Isolation::Own,
    }
}

/// Starts a pod's PID 1. The pod's processes can see it, so it gets no environment, and an empty root.
fn start_pause(shim: &Path, folder: &Path) -> Result<()> {
    let (listener, empty) = (socket::listen(&folder.join(PAUSE_SOCKET))?, folder.join("empty"));
    state::create_private_dir(&empty)?;
    let mut pause = tokio::process::Command::new(shim)
        .arg("pause")
        .env_clear()
        .current_dir(empty)
        .stdin(OwnedFd::from(listener))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot start the pod's PID 1")?;
    tokio::spawn(async move { pause.wait().await });
    Ok(())
}

fn remove_folder(folder: &Path) -> Result<()> {
    if let Ok(mut pause) = socket::connect(&folder.join(PAUSE_SOCKET)) {
        // The call tells it to exit, and the read ends when it has.
        pause.read(&mut [0]).or_debug("wait for the pod's PID 1");
    }
    remove::tree(folder)
}

/// Removes all that a pod has in memory.
pub fn remove(memory: &Path) -> Result<()> {
    remove_folder(&memory.join(FOLDER))?;
    remove::tree(memory)
}
