//! `mountlet node mount`, and the nodes as `get` and `describe` show them.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;

use super::columns;
use super::get::Item;
use crate::cli::output;
use crate::linux::path;
use crate::manifest::Propagation;
use crate::manifest::kind_config::{ExtraMount, KindNode};
use crate::node::api::{Client, Request};
use crate::{diagnose, report};

const EXAMPLES: &str = "\
The change lasts until the kind config itself changes. A container that mounts the path itself keeps
what it has; one with a HostToContainer mount of a folder above it follows the change.

Examples:
  mountlet node mount add kind-worker /srv/data /data --propagation HostToContainer
  mountlet node mount rm kind-worker /data";

#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Add and remove extra mounts
    #[command(subcommand, after_help = EXAMPLES)]
    Mount(MountCommand),
}

#[derive(clap::Subcommand)]
pub enum MountCommand {
    /// Mount a file or folder of the host into a node
    #[command(after_help = EXAMPLES)]
    Add {
        /// The node's name, as `get nodes` shows it
        node: String,
        /// The file or folder on the host
        host_path: PathBuf,
        /// Where it appears in the node
        container_path: PathBuf,

        /// Let the node only read it
        #[arg(long)]
        read_only: bool,

        /// Label it for containers, where SELinux is on
        #[arg(long)]
        selinux_relabel: bool,

        /// None, HostToContainer or Bidirectional
        #[arg(long, value_name = "MODE", default_value_t)]
        propagation: Propagation,
    },
    /// Unmount an extra mount. Nothing in it is deleted
    #[command(after_help = EXAMPLES)]
    Rm {
        /// The node's name, as `get nodes` shows it
        node: String,
        /// Where the mount is in the node
        container_path: PathBuf,
    },
}

pub fn run(client: &Client, Command::Mount(command): Command) -> Result<()> {
    let (request, done) = match command {
        MountCommand::Add {
            node,
            host_path,
            container_path,
            read_only,
            selinux_relabel,
            propagation,
        } => {
            let container_path = in_node(container_path)?;
            let written = host_path;
            let host_path = std::path::absolute(&written)?;
            if let Some(warning) = diagnose::tilde_warning(&written, &host_path) {
                report::warning(warning);
            }
            let done = format!("node/{node}: {} mounted", container_path.display());
            let mount =
                ExtraMount { host_path, container_path, read_only, selinux_relabel, propagation };
            (Request::AddMount { node, mount }, done)
        }
        MountCommand::Rm { node, container_path } => {
            let done = format!("node/{node}: {} unmounted", container_path.display());
            (Request::RemoveMount { node, container_path: in_node(container_path)? }, done)
        }
    };
    client.call::<()>(&request)?;
    output::print(|out| writeln!(out, "{done}"))
}

fn in_node(container_path: PathBuf) -> Result<PathBuf> {
    ensure!(
        container_path.is_absolute(),
        "{} is a path in the node, so it has to start with /",
        container_path.display()
    );
    Ok(path::clean(container_path))
}

pub fn items(client: &Client, wide: bool) -> Result<Vec<Item>> {
    Ok(client.nodes()?.into_iter().map(|node| item(node, wide)).collect())
}

fn item(node: KindNode, wide: bool) -> Item {
    let role = if node.worker { "" } else { "control-plane" };
    let mut row =
        vec![("NAME", node.name.clone()), ("STATUS", "Ready".into()), ("ROLES", role.into())];
    let mount = |each: &ExtraMount| {
        let read_only = if each.read_only { "ro," } else { "" };
        format!(
            "{}:{}:{read_only}{}",
            each.host_path.display(),
            each.container_path.display(),
            each.propagation
        )
    };
    if wide {
        row.push((
            "EXTRA MOUNTS",
            node.extra_mounts.iter().map(mount).collect::<Vec<_>>().join(" "),
        ));
    }
    let json = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": node.name, "labels": node.labels},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    });
    row.extend(wide.then(|| columns::labels(&json)));
    Item { name: format!("node/{}", node.name), json, row }
}
