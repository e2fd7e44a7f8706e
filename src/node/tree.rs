//! The private file tree of a kind node, and its extra mounts.
//!
//! A mount is put together in a private place, gets its own propagation and then `rshared`, as in
//! kind, and is moved into the tree last. Running pods therefore see it arrive whole.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{XattrFlags, setxattr};
use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};

use super::folder::create_public_dir;
use crate::linux::{self, fd_path, mount, path, remove, walk};
use crate::log::OrLog;
use crate::manifest::Propagation;
use crate::manifest::kind_config::ExtraMount;
use crate::state::{self, Keep, record};
use crate::volume::escape::{Escape, Ledger};
use crate::volume::{self, KUBELET_DIR, NodeFiles};

/// The folders that are never relabelled, as that would break the host.
const SYSTEM_FOLDERS: &str = "/ /bin /boot /dev /etc /home /lib /lib64 /media /mnt /opt /proc /root \
    /run /sbin /srv /sys /tmp /usr /usr/bin /usr/lib /usr/lib64 /usr/local /usr/sbin /var /var/lib /var/log";
const RECORD: &str = "mounts.json";
const CONTAINER_LABEL: &[u8] = b"system_u:object_r:container_file_t:s0";

pub struct Tree<'a> {
    pub files: &'a NodeFiles,
    /// A folder of this tree's own, in memory.
    pub scratch: PathBuf,
    pub ledger: &'a Ledger,
}

/// An extra mount that has been made, or was about to be.
#[derive(Clone, Serialize, Deserialize)]
struct Placed {
    mount: ExtraMount,
    target: PathBuf,
    /// The mount that was on top at `target` before.
    beneath: Option<u64>,
    /// Its name in the ledger, in case it lies inside a Bidirectional one.
    owner: String,
    /// Whether the mount point was made for it.
    made_point: bool,
}

impl Tree<'_> {
    /// Mounts what is missing, and unmounts what is no longer wanted.
    pub fn converge(&self, wanted: &[ExtraMount]) -> Result<()> {
        state::create_private_dir(&self.scratch)?;
        let mut placed: Vec<Placed> = match read_record(&self.scratch)? {
            Some(placed) => placed,
            None => self.mount_basics().map(|()| Vec::new())?,
        };
        let is_there = |each: &Placed| mount::id_at(&each.target) != each.beneath;
        let is_sound = |each: &Placed| wanted.contains(&each.mount) && is_there(each);
        let gone = placed.iter().filter(|each| !is_sound(each)).map(|each| &each.mount);
        let new = wanted.iter().filter(|&mount| !placed.iter().any(|each| each.mount == *mount));
        let changed: Vec<PathBuf> =
            gone.chain(new).map(|mount| mount.container_path.clone()).collect();

        // What lies inside a mount that comes or goes is taken off first, and put back after it.
        let is_affected =
            |each: &Placed| changed.iter().any(|path| each.mount.container_path.starts_with(path));
        while let Some(index) = placed.iter().rposition(is_affected) {
            self.take_off(&placed.remove(index))?;
            state::write_json(&self.record(), &placed, Keep::Crash)?;
        }
        let mut missing: Vec<_> = wanted
            .iter()
            .filter(|&mount| !placed.iter().any(|each| each.mount == *mount))
            .collect();
        missing.sort_by_key(|mount| mount.container_path.components().count());
        for mount in missing {
            let (from, to) = (mount.host_path.display(), mount.container_path.display());
            self.put_on(mount, &mut placed)
                .with_context(|| format!("extra mount {from} at {to}"))?;
        }
        state::write_json(&self.record(), &placed, Keep::Crash)
    }

    /// Takes back what escaped to the host. The rest goes when the engine's folder is unmounted.
    pub fn release(&self) -> Result<()> {
        let consequence = "mounts that escaped to the host may stay; `mountlet doctor` finds them";
        let placed: Vec<Placed> =
            record::read_or_set_aside(&self.record(), consequence)?.unwrap_or_default();
        placed.iter().rev().try_for_each(|each| self.ledger.release(&each.owner))
    }

    fn record(&self) -> PathBuf {
        self.scratch.join(RECORD)
    }

    fn mount_basics(&self) -> Result<()> {
        let at = |path: &str| self.files.locate(path.as_ref());
        let host_folders = ["/dev", "/sys", "/proc", "/lib/modules"];
        for folder in ["/etc", "/mnt", "/opt", "/var/lib", "/var/log", "/tmp", "/run"]
            .iter()
            .chain(&host_folders)
        {
            mount::detach_all(&at(folder))?;
            create_public_dir(&at(folder))?;
        }
        if !at("/var/run").is_symlink() {
            symlink("/run", at("/var/run"))?;
        }
        mount::new("tmpfs", &at("/tmp"), MountFlags::NOSUID | MountFlags::NODEV, b"mode=1777")?;
        mount::new("tmpfs", &at("/run"), MountFlags::NOSUID | MountFlags::NODEV, b"mode=755")?;
        for folder in host_folders {
            // A host without modules gets the node's empty folder, read-only all the same.
            let source = Path::new(folder).canonicalize().unwrap_or_else(|_| at(folder));
            let staged =
                self.stage(&source, Propagation::HostToContainer, folder == "/lib/modules")?;
            mount::relocate(&staged, &at(folder))?;
        }
        Ok(())
    }

    fn stage(&self, source: &Path, mode: Propagation, read_only: bool) -> Result<PathBuf> {
        let staged = self.scratch.join("staged");
        remove::tree(&staged)?;
        linux::create_mount_point(&staged, source.is_dir())?;
        mount::rbind(source, &staged)?;
        match mode {
            Propagation::None => mount::set_propagation(&staged, mount::RPRIVATE)?,
            Propagation::HostToContainer => mount::set_propagation(&staged, mount::RSLAVE)?,
            Propagation::Bidirectional => {}
        }
        mount::set_propagation(&staged, mount::RSHARED)?;
        if read_only {
            mount::set_read_only(&staged)?;
        }
        Ok(staged)
    }

    fn put_on(&self, mount: &ExtraMount, placed: &mut Vec<Placed>) -> Result<()> {
        let source = prepare_source(mount)?;
        let node_path = self.files.resolve(&mount.container_path)?;
        ensure!(
            node_path != Path::new("/"),
            "it would hide the whole node; choose another containerPath"
        );
        let target = self.files.locate(&node_path);
        let made_point = !target.exists();
        linux::create_mount_point(&target, source.is_dir())?;
        ensure!(
            target.is_dir() == source.is_dir(),
            "one is a file and the other a folder; correct containerPath"
        );
        let staged = self.stage(&source, mount.propagation, mount.read_only)?;

        let outer = placed
            .iter()
            .rev()
            .find_map(|each| Some((&each.mount, target.strip_prefix(&each.target).ok()?)));
        let escape = outer
            .filter(|(outer, _)| outer.propagation == Propagation::Bidirectional)
            .map(|(outer, rest)| {
                let on_host =
                    path::below(&outer.host_path.canonicalize().unwrap_or_default(), rest);
                Escape { source: source.clone(), target: on_host, destination: node_path }
            });
        let owner = uuid::Uuid::new_v4().to_string();
        placed.push(Placed {
            mount: mount.clone(),
            beneath: mount::id_at(&target),
            target: target.clone(),
            owner: owner.clone(),
            made_point,
        });
        state::write_json(&self.record(), placed, Keep::Crash)?;
        let expected = escape.map(|escape| self.ledger.expect(&owner, &[escape])).transpose()?;
        mount::relocate(&staged, &target)?;
        expected.map_or(Ok(()), volume::escape::Expected::happened)
    }

    fn is_covered(&self, placed: &Placed) -> Result<bool> {
        Ok(mount::id_at(&placed.target) != placed.beneath
            && mount::is_stacked_at(&placed.target)?
            && Some(mount::containing(&placed.target)?.parent) != placed.beneath)
    }

    fn take_off(&self, placed: &Placed) -> Result<()> {
        ensure!(
            placed.mount.propagation != Propagation::Bidirectional || !self.is_covered(placed)?,
            "something is mounted on top of {}, and the host would lose that too; unmount it first",
            placed.mount.container_path.display()
        );
        self.ledger.release(&placed.owner)?;
        // A pod may have stacked mounts of its own on it.
        while mount::id_at(&placed.target) != placed.beneath
            && mount::is_mount_point(&placed.target)?
        {
            mount::detach(&placed.target)?;
        }
        // A pod's copy that has mounts of its own is not reached by the unmount, but goes with this.
        if placed.made_point
            && fs::remove_dir(&placed.target).is_err()
            && fs::metadata(&placed.target).is_ok_and(|file| file.is_file() && file.len() == 0)
        {
            fs::remove_file(&placed.target).or_warn("remove the mount point of an extra mount");
        }
        Ok(())
    }
}

/// Returns the extra mounts that the tree with this scratch folder has now.
pub fn placed_mounts(scratch: &Path) -> Result<Vec<ExtraMount>> {
    Ok(read_record(scratch)?.into_iter().flatten().map(|placed| placed.mount).collect())
}

fn read_record(scratch: &Path) -> Result<Option<Vec<Placed>>> {
    record::read(&scratch.join(RECORD), "delete the node's pods, and restart mountlet")
}

/// Returns the real path of an extra mount's hostPath, once it is fit for use.
fn prepare_source(mount: &ExtraMount) -> Result<PathBuf> {
    // As under Docker.
    if !mount.host_path.exists() {
        create_public_dir(&mount.host_path)?;
    }
    let source = mount.host_path.canonicalize()?;
    if let Ok(rest) = Path::new(KUBELET_DIR).strip_prefix(&mount.container_path) {
        ensure!(
            path::below(&source, rest) != Path::new(KUBELET_DIR),
            "the node would keep its pods in a real kubelet's folder; choose another containerPath"
        );
    }
    volume::check_propagation(&source, mount.propagation)?;
    if mount.selinux_relabel {
        let label = |entry: &Path| {
            Ok(setxattr(entry, "security.selinux", CONTAINER_LABEL, XattrFlags::empty())?)
        };
        relabel(&source, Path::new("/sys/fs/selinux/enforce").exists().then_some(label))?;
    }
    Ok(source)
}

/// Gives `label` each entry of a tree. There is no `label` where SELinux is off.
fn relabel(source: &Path, label: Option<impl Fn(&Path) -> std::io::Result<()>>) -> Result<()> {
    let home = std::env::home_dir();
    ensure!(
        !SYSTEM_FOLDERS.split(' ').any(|folder| source == Path::new(folder))
            && home.as_deref() != Some(source),
        "selinuxRelabel on the system folder {} would break the host; remove it",
        source.display()
    );
    let Some(label) = label else { return Ok(()) };
    walk::tree(source, |entry, _| label(&fd_path(entry)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relabelling_covers_the_tree_and_follows_no_symlink() {
        let scratch = tempfile::tempdir().unwrap();
        let scratch = scratch.path().canonicalize().unwrap();
        let (tree, outside) = (scratch.join("tree"), scratch.join("outside"));
        fs::create_dir_all(tree.join("deep")).unwrap();
        fs::write(&outside, "").unwrap();
        symlink(&outside, tree.join("link")).unwrap();

        let labelled = parking_lot::Mutex::new(std::collections::BTreeSet::new());
        let label = |entry: &Path| {
            labelled.lock().insert(entry.read_link()?);
            Ok(())
        };
        relabel(&tree, Some(label)).unwrap();
        assert!(relabel("/usr".as_ref(), Some(label)).is_err());
        assert_eq!(*labelled.lock(), [tree.join("deep"), tree.join("link"), tree].into());
    }
}
