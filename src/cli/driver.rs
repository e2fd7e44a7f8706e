//! `mountlet driver`.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;

use crate::cluster::{self, Config};

#[derive(clap::Args)]
#[command(after_help = "Example:
  mountlet driver manifests --image registry.example/mountlet:0.1 | kubectl apply -f -")]
pub struct Args {
    /// The kubelet's --root-dir
    #[arg(long, global = true, value_name = "DIR")]
    #[arg(env = "MOUNTLET_KUBELET_DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// The node that this driver serves
    #[arg(long, value_name = "NAME", env = "MOUNTLET_NODE_NAME")]
    node_name: Option<String>,
    /// The driver's own pod, by which it recognises the kubelet's folder
    #[arg(long, value_name = "UID", env = "MOUNTLET_POD_UID")]
    pod_uid: Option<String>,
    /// Where to serve /metrics, /healthz and /readyz [default: port 9808 of every address]
    #[arg(long, value_name = "ADDRESS", env = "MOUNTLET_LISTEN")]
    listen: Option<SocketAddr>,

    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Print the objects that install the driver in a cluster
    #[command(after_help = "Examples:
  mountlet driver manifests --image registry.example/mountlet:0.1 | kubectl apply -f -
  mountlet driver manifests --image registry.example/mountlet:0.1 --kubelet-dir /var/lib/k0s/kubelet")]
    Manifests {
        /// An image that has mountlet on its PATH
        #[arg(long, value_name = "REF")]
        image: String,
    },
    /// Provision and delete the volumes of a cluster's claims, as the installed Deployment does
    #[command(after_help = "Example:
  mountlet driver controller --pod-name mountlet-controller-0")]
    Controller {
        /// The controller's own pod, in the namespace mountlet-system
        #[arg(long, value_name = "NAME", env = "MOUNTLET_POD_NAME")]
        pod_name: String,
        /// Where to serve /healthz and /readyz [default: port 9808 of every address]
        #[arg(long, value_name = "ADDRESS", env = "MOUNTLET_LISTEN")]
        listen: Option<SocketAddr>,
    },
}

pub fn run(Args { kubelet_dir, node_name, pod_uid, listen, command }: Args) -> Result<ExitCode> {
    match command {
        Some(Command::Manifests { image }) => {
            let manifests = cluster::manifests(&image, &kubelet_dir)?;
            super::output::forgive_closed(io::stdout().write_all(manifests.as_bytes()))?;
        }
        Some(Command::Controller { pod_name, listen }) => {
            super::run_daemon(super::Daemon::Driver, cluster::controller::run(pod_name, listen))?;
        }
        None => {
            let node_name = node_name.context(
                "--node-name is missing; to install the driver, see `mountlet driver manifests --help`",
            )?;
            super::run_daemon(
                super::Daemon::Driver,
                cluster::run(Config { node_name, kubelet_dir, pod_uid, listen }),
            )?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
