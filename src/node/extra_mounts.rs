//! The extra mounts of kind nodes: those of the config, and `mountlet node mount add` and `rm`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::folder::Folder;
use super::local_node::{LocalNode, Nodes};
use super::pod::{Worker, Workers};
use super::settings::Settings;
use super::tree::Tree;
use crate::manifest::kind_config::ExtraMount;
use crate::report;
use crate::state::record::Unreadable;
use crate::volume::KUBELET_DIR;
use crate::volume::escape::Ledger;

/// Owns the node's settings, as extra mounts are the one part of them that changes.
pub struct ExtraMounts {
    settings: Mutex<Settings>,
    /// Held during a change, which takes too long to hold `settings`.
    changing: Mutex<()>,
    nodes: Nodes,
    workers: Arc<Workers>,
    folder: Folder,
    ledger: Ledger,
}

impl ExtraMounts {
    pub fn new(
        settings: Settings,
        nodes: Nodes,
        workers: Arc<Workers>,
        folder: Folder,
        ledger: Ledger,
    ) -> Self {
        Self {
            settings: Mutex::new(settings),
            changing: Mutex::default(),
            nodes,
            workers,
            folder,
            ledger,
        }
    }

    pub fn settings(&self) -> Settings {
        self.settings.lock().clone()
    }

    pub fn of(&self, node: &LocalNode) -> Vec<ExtraMount> {
        self.settings.lock().extra_mounts.get(node.name()).cloned().unwrap_or_default()
    }

    /// Brings a node's tree to its settings.
    pub fn converge(&self, node: &LocalNode) -> Result<()> {
        let converged = self.tree(node).map_or(Ok(()), |tree| tree.converge(&self.of(node)));
        match converged.with_context(|| format!("node {}", node.name())) {
            // The tree works as it is, and only a change needs its record.
            Err(error) if error.is::<Unreadable>() => {
                report::warning(error.context("extra mounts cannot be changed"));
                Ok(())
            }
            other => other,
        }
    }

    /// Takes back what a node's tree has mounted on the host.
    pub fn release(&self, node: &LocalNode) -> Result<()> {
        self.tree(node).map_or(Ok(()), |tree| tree.release())
    }

    /// Returns `None` for the node that shows the host's files.
    fn tree<'a>(&'a self, node: &'a LocalNode) -> Option<Tree<'a>> {
        let (files, scratch) = (&node.context.files, self.folder.tree_scratch(node.name()));
        (!files.is_hosts()).then_some(Tree { files, scratch, ledger: &self.ledger })
    }

    pub async fn add(self: &Arc<Self>, node: String, mount: ExtraMount) -> Result<()> {
        let add = move |mounts: &mut Vec<ExtraMount>| {
            let taken = mounts.iter().find(|each| each.container_path == mount.container_path);
            ensure!(
                taken.is_none_or(|each| *each == mount),
                "{} has another extra mount; remove that first",
                mount.container_path.display()
            );
            mounts.extend(taken.is_none().then_some(mount));
            Ok(())
        };
        self.change(node, add).await
    }

    pub async fn remove(self: &Arc<Self>, node: String, path: PathBuf) -> Result<()> {
        let remove = move |mounts: &mut Vec<ExtraMount>| {
            let index = mounts.iter().position(|each| each.container_path == path);
            mounts.remove(
                index.with_context(|| format!("there is no extra mount at {}", path.display()))?,
            );
            Ok(())
        };
        self.change(node, remove).await
    }

    /// Changes a node's list of mounts, and its tree. If that fails, the mounts stay as they were.
    async fn change(
        self: &Arc<Self>,
        name: String,
        change: impl FnOnce(&mut Vec<ExtraMount>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let this = self.clone();
        let work = move || {
            let _one_at_a_time = this.changing.lock();
            let node = this
                .nodes
                .get(&name)
                .with_context(|| format!("there is no node {name}; see `mountlet get nodes`"))?;
            let tree = this.tree(node).context(
                "this node shows the host's files; for extra mounts, serve needs --config",
            )?;
            let mut settings = this.settings.lock().clone();
            let mounts = settings.extra_mounts.entry(name).or_default();
            let before = mounts.clone();
            change(mounts)?;
            let mut changed = before
                .iter()
                .chain(&*mounts)
                .filter(|it| before.contains(it) != mounts.contains(it));
            changed.try_for_each(|mount| this.ensure_hides_no_pod(node, mount))?;
            // After a crash here, the next start brings the tree back to the settings on disk.
            let saved = tree.converge(mounts).and_then(|()| settings.write(&this.folder));
            saved.or_else(|error| tree.converge(&before).and(Err(error)))?;
            *this.settings.lock() = settings;
            Ok(())
        };
        tokio::task::spawn_blocking(work).await?
    }

    /// Refuses a change that would cover or uncover the folders of pods.
    ///
    /// A teardown goes by what is in the kubelet's folder, so that has to stay the same under a pod.
    fn ensure_hides_no_pod(&self, node: &LocalNode, mount: &ExtraMount) -> Result<()> {
        let place = node.context.files.resolve(&mount.container_path)?;
        let covers = |name| Path::new(KUBELET_DIR).join(name).starts_with(&place);
        let is_here = |worker: &Arc<Worker>| {
            !worker.is_at_rest() && worker.volumes().is_some_and(|it| it.node.name == node.name())
        };
        ensure!(
            !(covers("pods") || covers("plugins")) || !self.workers.all().iter().any(is_here),
            "{} holds the volumes of the node's pods; delete those pods first",
            mount.container_path.display()
        );
        Ok(())
    }
}
