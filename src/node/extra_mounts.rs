//! `mountlet node mount add` and `rm`, on the side of `serve`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::engine::Engine;
use super::member::Node;
use super::pod::Worker;
use crate::manifest::kind_config::ExtraMount;
use crate::state;
use crate::volume::KUBELET_DIR;

impl Engine {
    pub async fn add_extra_mount(self: &Arc<Self>, node: String, mount: ExtraMount) -> Result<()> {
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
        self.change_extra_mounts(node, add).await
    }

    pub async fn remove_extra_mount(self: &Arc<Self>, node: String, path: PathBuf) -> Result<()> {
        let remove = move |mounts: &mut Vec<ExtraMount>| {
            let index = mounts.iter().position(|each| each.container_path == path);
            mounts.remove(
                index.with_context(|| format!("there is no extra mount at {}", path.display()))?,
            );
            Ok(())
        };
        self.change_extra_mounts(node, remove).await
    }

    /// If the change fails, the mounts stay as they were.
    async fn change_extra_mounts(
        self: &Arc<Self>,
        name: String,
        change: impl FnOnce(&mut Vec<ExtraMount>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let engine = self.clone();
        let work = move || {
            let _one_at_a_time = engine.changing_mounts.lock();
            let node = engine
                .node(&name)
                .with_context(|| format!("there is no node {name}; see `mountlet get nodes`"))?;
            let tree = engine.tree(node).context(
                "this node shows the host's files; for extra mounts, serve needs --config",
            )?;
            let mut settings = engine.settings.lock().clone();
            let mounts = settings.extra_mounts.entry(name).or_default();
            let before = mounts.clone();
            change(mounts)?;
            let mut changed = before
                .iter()
                .chain(&*mounts)
                .filter(|it| before.contains(it) != mounts.contains(it));
            changed.try_for_each(|mount| engine.ensure_hides_no_pod(node, mount))?;
            // After a crash here, the next start brings the tree back to the settings on disk.
            let saved = tree.converge(mounts).and_then(|()| {
                state::write_json(&engine.folder.settings(), &settings, engine.folder.keep())
            });
            saved.or_else(|error| tree.converge(&before).and(Err(error)))?;
            *engine.settings.lock() = settings;
            Ok(())
        };
        tokio::task::spawn_blocking(work).await?
    }

    /// A teardown goes by what is in the kubelet's folder, so that has to stay the same under a pod.
    fn ensure_hides_no_pod(&self, node: &Node, mount: &ExtraMount) -> Result<()> {
        let place = node.host.files.resolve(&mount.container_path)?;
        let covers = |name| Path::new(KUBELET_DIR).join(name).starts_with(&place);
        let is_here = |worker: &Arc<Worker>| {
            !worker.is_at_rest() && worker.volumes().is_some_and(|it| it.host.name == node.name())
        };
        ensure!(
            !(covers("pods") || covers("plugins")) || !self.all_workers().iter().any(is_here),
            "{} holds the volumes of the node's pods; delete those pods first",
            mount.container_path.display()
        );
        Ok(())
    }
}
