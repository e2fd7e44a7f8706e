//! The first step of opening a node: reading its folder, and giving that its mounts.

use std::sync::Arc;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;

use crate::container::ParentCgroup;
use crate::log::OrLog;
use crate::manifest::Kind;
use crate::manifest::kind_config::KindNode;
use crate::node::containers::Containers;
use crate::node::folder::Folder;
use crate::node::forecast::Forecast;
use crate::node::local_node::LocalNode;
use crate::node::mount_pods::MountPods;
use crate::node::role::Role;
use crate::node::settings::{self, Options, Settings};
use crate::state::{Root, record};
use crate::store::Store;
use crate::volume::escape::Ledger;
use crate::volume::{NodeFiles, VolumeContext};
use crate::{embedded, image};

/// A node's folder once it has its mounts, and what was found there.
pub struct MountedFolder {
    pub containers: Containers,
    pub store: Arc<Store>,
    pub settings: Settings,
    pub boot: String,
    pub are_mounts_intact: bool,
}

impl MountedFolder {
    /// Mounts the folder, unless an earlier process has mounted it for the same nodes.
    pub fn open(root: &Root, folder: Folder, options: &Options, role: &Role) -> Result<Self> {
        let shim = embedded::install(&root.path().join("programs"))?;
        let (earlier, boot) = (Settings::read(&folder)?, folder.boot()?);
        let store = Arc::new(Store::open(folder.objects())?);
        let in_use = boot.is_some() && (has_pods(&store) || folder.has_pods()?);
        let mut options = options.clone();
        if earlier.is_none() && !in_use && options.nodes.is_none() && has_pods(&store) {
            // On the host's node, the pods of a kind node would get the host's own hostPaths.
            options.nodes = settings::lost_kind_nodes(&folder)?;
            ensure!(
                options.nodes.is_none() || matches!(role, Role::Prune | Role::Halt),
                "the pods may belong to kind nodes, whose settings cannot be read; give --config \
                 again, or remove {} if none was in use",
                record::aside(&folder.settings()).display()
            );
        }
        let settings = Settings::resolve(root, &folder, &shim, &options, earlier.as_ref(), in_use)?;

        let is_same = in_use || earlier.as_ref().is_some_and(|it| it.has_same_nodes(&settings));
        let boot = boot.filter(|_| is_same);
        let are_mounts_intact = boot.is_some();
        let boot = match boot {
            Some(boot) => boot,
            None => folder.mount(settings.nodes.iter().map(|node| settings.folder_name(node)))?,
        };
        // A restart has to work on a full disk.
        let network = earlier.as_ref().map_or(settings.network, |it| it.network);
        if earlier != Some(Settings { network, ..settings.clone() }) || !folder.settings().exists()
        {
            settings.write(&folder)?;
        } else if network != settings.network {
            settings.write(&folder).or_warn("note the network mode");
        }
        let runtime = Arc::new(settings.runtime.clone());
        let ledger = Ledger::new(root.path().join("escapes.json"));
        let parent_cgroup = Arc::new(ParentCgroup::of(&folder.dir)?);
        let containers = Containers { folder, runtime, parent_cgroup, shim, ledger };
        Ok(Self { containers, store, settings, boot, are_mounts_intact })
    }

    pub fn node(&self, root: &Root, config: &KindNode, forecast: &Forecast) -> LocalNode {
        let Self { containers: Containers { folder, .. }, settings, .. } = self;
        let files = if settings.private { NodeFiles::private } else { NodeFiles::of_host };
        let context = VolumeContext {
            name: config.name.clone(),
            files: files(folder.node(settings.folder_name(config)), root.claims()),
            store: self.store.clone(),
            images: image::Store::new(root),
            drivers: forecast.drivers.clone(),
            mount_pods: Box::new(MountPods {
                forecast: forecast.clone(),
                node: config.name.clone(),
            }),
            keep: folder.keep(),
            boot: self.boot.clone(),
        };
        LocalNode { config: config.clone(), context: Arc::new(context) }
    }
}

pub fn has_pods(store: &Store) -> bool {
    !store.list::<Pod>().is_empty() || store.has_set_aside(Kind::Pod)
}
