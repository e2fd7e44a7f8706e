//! Where a plugin's `mount` and `umount` run: in a pod that has registered for it, or on the host.
//!
//! This is Kubernetes's design of 1.9 to 1.16, with the fallback for a stopped container that its
//! proposal promised.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::{KUBELET_DIR, VolumeContext, Volumes};
use crate::container::{Container, Executed};
use crate::manifest::{Key, Resource};
use crate::pending::Awaited;
use crate::{linux, state};

const TIMEOUT: Duration = Duration::from_secs(120);

/// What a mount pod writes to `plugin-containers/kubernetes.io~PLUGIN.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Registration {
    pub pod_namespace: String,
    pub pod_name: String,
    #[serde(rename = "podUID")]
    pub pod_uid: String,
    pub container_name: String,
}

/// The node's knowledge of its pods.
pub trait MountPods: Send + Sync {
    /// The container that has registered, if it is running. The error says why not.
    fn find(&self, registration: &Registration) -> Result<Container>;

    /// A pod on the node that could register and has only just started, other than `asker`.
    fn starting(&self, asker: &Key) -> Option<Key>;
}

pub enum Utility {
    InPod { container: Container, pod_uid: String },
    OnHost,
}

fn registration_file(plugin: &str) -> PathBuf {
    Path::new(KUBELET_DIR).join(format!("plugin-containers/kubernetes.io~{plugin}.json"))
}

impl Utility {
    /// Finds where a plugin's utility runs. It reads the registration anew each time.
    pub fn find(pod: &Volumes, plugin: &str) -> Result<Self> {
        let node = &*pod.node;
        let file = node.files.locate(&registration_file(plugin));
        let in_pod = || {
            let registration: Registration = state::record::read(&file, "restart the mount pod")?
                .context("none has registered")?;
            let container = node.mount_pods.find(&registration)?;
            anyhow::Ok(Self::InPod { container, pod_uid: registration.pod_uid })
        };
        let program = format!("mount.{plugin}");
        // A kind node's tree has no utilities.
        let on_host = || node.files.is_hosts() && linux::find_program(program.as_ref()).is_some();
        in_pod().or_else(|why| {
            let rest = match node.mount_pods.starting(&pod.pod.key()) {
                _ if !on_host() => format!(
                    "the node has no {program}; apply a mount pod that registers for \
                     kubernetes.io/{plugin}, or install {program}"
                ),
                Some(candidate) => format!("{candidate} may be about to register"),
                None => return Ok(Self::OnHost),
            };
            let message = format!("there is no mount pod for {plugin} ({why:#}), and {rest}");
            Err(Awaited::MountPod(file).because(message))
        })
    }

    /// A path of the node, as the utility can reach it.
    pub fn path(&self, node: &VolumeContext, node_path: &Path) -> String {
        let path =
            if matches!(self, Self::OnHost) { &node.files.locate(node_path) } else { node_path };
        path.to_string_lossy().into_owned()
    }

    /// Runs a command, and returns its output. An error has that too.
    pub async fn run(&self, command: &[String]) -> Result<String> {
        let running = async {
            match self {
                Self::InPod { container, .. } => container.exec(command).await,
                Self::OnHost => run_on_host(command).await,
            }
        };
        let shown = command.join(" ");
        match tokio::time::timeout(TIMEOUT, running).await {
            Ok(Ok(Executed { code: 0, output })) => Ok(output),
            Ok(Ok(Executed { code, output })) => {
                bail!(Awaited::Retry.because(format!("`{shown}` exited with {code}: {output}")))
            }
            Ok(Err(error)) => Err(error),
            Err(_) => bail!(Awaited::Retry.because(format!("`{shown}` did not end in time"))),
        }
    }
}

async fn run_on_host(command: &[String]) -> Result<Executed> {
    let (program, arguments) = command.split_first().context("no command")?;
    let mut command = std::process::Command::new(program);
    command.args(arguments);
    Executed::of(command).await.with_context(|| format!("cannot run {program}"))
}
