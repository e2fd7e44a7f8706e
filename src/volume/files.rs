//! The file tree of a node: what a hostPath means.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::linux::{mount, path};
use crate::log::OrLog;
use crate::manifest::Propagation;

pub const KUBELET_DIR: &str = "/var/lib/kubelet";

#[derive(Clone, Debug)]
pub struct NodeFiles {
    /// The node's own folder. It holds `var/lib/kubelet`, and for a kind node the whole tree.
    folder: PathBuf,
    /// If the node shows the host's tree: the place in it that the node's kubelet folder hides.
    hidden: Option<PathBuf>,
    /// The built-in StorageClass's folder, which has the host's path on every node.
    claims: PathBuf,
}

impl NodeFiles {
    /// Makes a node's tree that is the host's, but for the kubelet's folder.
    pub fn of_host(folder: PathBuf, claims: PathBuf) -> Self {
        let var_lib = fs::canonicalize("/var/lib").unwrap_or_else(|_| "/var/lib".into());
        Self { folder, hidden: Some(var_lib.join("kubelet")), claims }
    }

    /// Makes a tree that is the node's own.
    pub fn private(folder: PathBuf, claims: PathBuf) -> Self {
        Self { folder, hidden: None, claims }
    }

    pub fn is_hosts(&self) -> bool {
        self.hidden.is_some()
    }

    /// Where a path of the node really is. Follows no symlink.
    pub fn locate(&self, node_path: &Path) -> PathBuf {
        let Some(hidden) = &self.hidden else {
            let is_claim = node_path.starts_with(&self.claims);
            return if is_claim {
                node_path.to_owned()
            } else {
                path::below(&self.folder, node_path)
            };
        };
        match node_path.strip_prefix(hidden).or(node_path.strip_prefix(KUBELET_DIR)) {
            Ok(rest) => path::below(&path::below(&self.folder, KUBELET_DIR.as_ref()), rest),
            Err(_) => node_path.to_owned(),
        }
    }

    /// Follows the symlinks of a path as the node sees them.
    pub fn resolve(&self, node_path: &Path) -> Result<PathBuf> {
        path::resolve(node_path, |path| self.locate(path))
    }

    pub fn real(&self, node_path: &Path) -> Result<PathBuf> {
        Ok(self.locate(&self.resolve(node_path)?))
    }

    /// Creates a folder of mountlet's own below the kubelet's, and says where it really is.
    pub fn create_dir(&self, node_path: &Path, mode: u32) -> Result<PathBuf> {
        let real = self.locate(node_path);
        let create = || {
            let parent = real.parent().unwrap_or(&real);
            fs::DirBuilder::new().recursive(true).mode(0o750).create(parent)?;
            match fs::create_dir(&real) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
                created => created
                    .and_then(|()| fs::set_permissions(&real, PermissionsExt::from_mode(mode))),
            }
        };
        create().with_context(|| format!("cannot create {}", real.display()))?;
        Ok(real)
    }

    /// If `node_path` is a folder of the host above the kubelet's, the way from there down to it.
    pub(super) fn way_to_kubelet(&self, node_path: &Path) -> Option<&Path> {
        let way = self.hidden.as_ref()?.strip_prefix(node_path).ok()?;
        (way != Path::new("")).then_some(way)
    }

    /// Binds the host's `ancestor` on `view`, with the node's kubelet folder in its place.
    ///
    /// That mount must not travel out and hide a real kubelet's folder. So the mount that it goes
    /// on leaves its peers first, and joins them again afterwards.
    pub(super) fn mount_view(&self, ancestor: &Path, view: &Path, mode: Propagation) -> Result<()> {
        let way = self.way_to_kubelet(ancestor).context("not above the kubelet's folder")?;
        let (hidden, cover) = (ancestor.join(way), view.join(way));
        if !hidden.is_symlink() && !hidden.exists() {
            crate::state::create_private_dir(&hidden)?;
            fs::write(self.mount_point_marker(), "")?;
        }
        ensure!(
            !hidden.is_symlink(),
            "{} is a symlink on this node, so a pod that mounts {} would reach a real kubelet's \
             folder; mount a narrower hostPath",
            hidden.display(),
            ancestor.display()
        );
        let is_mount = |folder: &&Path| mount::is_mount_point(folder).unwrap_or(false);
        let holder = hidden.ancestors().skip(1).find(is_mount).unwrap_or(Path::new("/"));
        let holder_in_view =
            path::below(view, holder.strip_prefix(ancestor).unwrap_or("".as_ref()));

        mount::rbind(ancestor, view)?;
        let follows = mode == Propagation::HostToContainer;
        mount::set_propagation(
            &holder_in_view,
            if follows { mount::SLAVE } else { mount::PRIVATE },
        )?;
        if mount::is_stacked_at(&cover)? {
            mount::set_propagation(&cover, mount::RSLAVE)?;
        } else {
            mount::detach_all(&cover)?;
        }
        mount::rbind(&self.locate(&hidden), &cover)?;
        if mode == Propagation::Bidirectional {
            mount::copy_propagation(holder, &holder_in_view).context(
                "a Bidirectional hostPath above /var/lib/kubelet needs Linux 5.15; mount a narrower one",
            )?;
        }
        Ok(())
    }

    fn mount_point_marker(&self) -> PathBuf {
        self.folder.join("made-mount-point")
    }

    /// Takes back the empty folder that [`Self::mount_view`] had to make on the host.
    pub fn remove_mount_point(&self) {
        if let Some(hidden) = self.hidden.as_ref().filter(|_| self.mount_point_marker().exists()) {
            // Removing it would take the cover from the containers of another run.
            let in_use = crate::linux::mountinfo::any_process_has(|mount| {
                mount.root.ends_with("var/lib/kubelet") && mount.point.ends_with("kubelet")
            });
            if !in_use {
                fs::remove_dir(hidden).or_debug("remove the host's empty kubelet folder");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kubelets_folder_is_the_nodes_own() {
        let files = NodeFiles::of_host("/n".into(), "/claims".into());
        for (path, real) in [
            ("/var/lib/kubelet", "/n/var/lib/kubelet"),
            ("/var/lib/kubelet/pods/", "/n/var/lib/kubelet/pods"),
            ("/var/lib/../lib/kubelet/x", "/n/var/lib/kubelet/x"),
            ("/var/lib/kubelet-other", "/var/lib/kubelet-other"),
        ] {
            assert_eq!(files.real(path.as_ref()).unwrap(), Path::new(real));
        }
    }
}
