//! How a node is set up: what the user asks for now, and what an earlier process was asked for.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::folder::Folder;
use super::network::NetworkMode;
use super::{local_node, tree};
use crate::container::Runtime;
use crate::linux::mount;
use crate::manifest::kind_config::{ExtraMount, KindNode};
use crate::state::{self, Root, record};

/// The folder of the node that shows the host's files.
const HOST_FOLDER: &str = "host";

/// What the user chose for a node.
#[derive(Clone, Default)]
pub struct Options {
    /// The nodes of a kind config.
    pub nodes: Option<Vec<KindNode>>,
    pub runtime: Option<PathBuf>,
    pub network: NetworkMode,
    /// The sockets of drivers that run outside any pod.
    pub csi_drivers: Vec<PathBuf>,
    /// Whether to use the `csi_drivers` of the process before instead.
    pub keep_external_drivers: bool,
    pub trace_csi: Option<PathBuf>,
}

impl Options {
    pub fn node_configs(&self) -> Vec<KindNode> {
        self.nodes.clone().unwrap_or_else(|| vec![local_node::of_host()])
    }
}

/// What the next process needs to take this engine over.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// As they were configured.
    pub nodes: Vec<KindNode>,
    /// Whether they have trees of their own, rather than the host's.
    pub private: bool,
    /// Each node's extra mounts now, after `node mount add` and `rm`.
    pub extra_mounts: HashMap<String, Vec<ExtraMount>>,
    pub runtime: Runtime,
    /// For `halt`, which may have to replace a mounter pod.
    #[serde(default)]
    pub network: NetworkMode,
    pub csi_drivers: Vec<PathBuf>,
}

impl Settings {
    pub fn read(folder: &Folder) -> Result<Option<Self>> {
        let consequence = "the nodes are taken as they are mounted. Give --config, --runtime and \
                           --csi-driver again, if they were in use";
        record::read_or_set_aside(&folder.settings(), consequence)
    }

    pub fn write(&self, folder: &Folder) -> Result<()> {
        record::write(&folder.settings(), self, folder.keep())
    }

    /// Joins the user's choices with the `earlier` ones. If the node is `in_use`, pods depend on those.
    pub fn resolve(
        root: &Root,
        folder: &Folder,
        shim: &Path,
        options: &Options,
        earlier: Option<&Self>,
        in_use: bool,
    ) -> Result<Self> {
        let runtime = match (&options.runtime, earlier) {
            (Some(name), _) => Runtime::named(name)?,
            (None, Some(earlier)) if in_use => earlier.runtime.clone(),
            (None, _) => {
                let memo = root.path().join("runtime.json");
                Runtime::choose(&Runtime::installed()?, &memo, shim, &folder.dir.join("trial"))?
            }
        };
        let nodes = options.node_configs();
        let extra_mounts =
            nodes.iter().map(|node| (node.name.clone(), node.extra_mounts.clone())).collect();
        let (private, csi_drivers) = (options.nodes.is_some(), options.csi_drivers.clone());
        let network = options.network;
        let fresh = Settings { nodes, private, extra_mounts, runtime, network, csi_drivers };
        let earlier = match earlier {
            Some(earlier) => earlier.clone(),
            None if in_use => fresh.with_mounted_nodes(folder)?,
            None => return Ok(fresh),
        };

        let mut settings = fresh.clone();
        if !fresh.private || fresh.nodes == earlier.nodes {
            settings = Settings { runtime: fresh.runtime, network, ..earlier.clone() };
            if !options.keep_external_drivers {
                settings.csi_drivers = fresh.csi_drivers;
            }
        }
        ensure!(
            !in_use || (settings.has_same_nodes(&earlier) && settings.runtime == earlier.runtime),
            "there are pods on other nodes, or on another runtime, than were asked for now; start \
             with the earlier options and delete them. `mountlet prune --serve` removes them too, \
             but with all claims"
        );
        Ok(settings)
    }

    /// Stands in for settings that are lost, with the nodes and extra mounts that are mounted now.
    fn with_mounted_nodes(&self, folder: &Folder) -> Result<Self> {
        let mut names = Vec::new();
        for path in state::list(&folder.nodes())? {
            if mount::is_mount_point(&path)? {
                names.push(name_of(&path));
            }
        }
        let is_as_asked = names.len() == self.nodes.len()
            && self.nodes.iter().all(|node| names.iter().any(|it| it == self.folder_name(node)));
        let mut found = self.clone();
        if !is_as_asked {
            found.private = names != [HOST_FOLDER];
            found.nodes = names.into_iter().map(bare_node).collect();
        }
        for node in found.nodes.iter().filter(|_| found.private) {
            let placed = tree::placed_mounts(&folder.tree_scratch(&node.name))?;
            found.extra_mounts.insert(node.name.clone(), placed);
        }
        Ok(found)
    }

    pub fn has_same_nodes(&self, other: &Self) -> bool {
        let names = |settings: &Self| {
            settings.nodes.iter().map(|node| node.name.clone()).collect::<Vec<_>>()
        };
        self.private == other.private && names(self) == names(other)
    }

    /// Returns the name of a node's folder.
    ///
    /// A machine's name can change between two runs, and its drivers' state should not go with it.
    pub fn folder_name<'a>(&self, node: &'a KindNode) -> &'a str {
        if self.private { &node.name } else { HOST_FOLDER }
    }
}

/// Returns the kind nodes that have a folder, if there are any and the settings are set aside.
pub fn lost_kind_nodes(folder: &Folder) -> Result<Option<Vec<KindNode>>> {
    let names = state::list(&folder.nodes())?.into_iter().map(|path| name_of(&path));
    let nodes: Vec<_> = names.filter(|name| name != HOST_FOLDER).map(bare_node).collect();
    Ok((!nodes.is_empty() && record::aside(&folder.settings()).exists()).then_some(nodes))
}

fn name_of(folder: &Path) -> String {
    folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Returns a kind node of which only the name is known.
fn bare_node(name: String) -> KindNode {
    KindNode { name, ..local_node::of_host() }
}
