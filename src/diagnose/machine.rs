//! The mount tables of all processes, in one model.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::model::{Id, Model, Mount, Namespace, Sharing};
use super::owner::Owner;
use super::text::safe;
use crate::linux::probe::Probe;
use crate::linux::process::Process;
use crate::linux::{mountinfo, path};
use crate::report;

/// How long a file system gets to answer.
pub const PATIENCE: Duration = Duration::from_secs(2);

/// The model of a live machine, in which each mount carries its line of the kernel's table.
pub type Tables = Model<Rc<mountinfo::Mount>>;

pub struct Machine {
    pub model: Tables,
    /// The model's namespaces, ordered by their first process, so that the host's comes first.
    pub spaces: Vec<Space>,
    /// Whether some processes could not be looked at, for lack of privilege.
    pub is_partial: bool,
}

pub struct Space {
    pub inode: u64,
    pub processes: Vec<Process>,
    /// The process whose table was read.
    witness: Process,
}

/// A path in a mount namespace.
pub struct Place {
    pub namespace: Namespace,
    pub path: PathBuf,
}

impl Machine {
    pub fn read() -> Result<Self> {
        let mut machine = Self { model: Model::default(), spaces: Vec::new(), is_partial: false };
        let mut members: HashMap<u64, Vec<Process>> = HashMap::new();
        for process in Process::all() {
            match process.namespace("mnt") {
                Ok(inode) => members.entry(inode).or_default().push(process),
                Err(error) => machine.is_partial |= error.kind() == io::ErrorKind::PermissionDenied,
            }
        }
        let mut members = Vec::from_iter(members);
        members.sort_by_key(|(_, processes)| processes[0]);
        for (inode, processes) in members {
            if let Some((witness, table)) = widest_table(&processes) {
                import(&mut machine.model, table);
                machine.spaces.push(Space { inode, processes, witness });
            }
        }
        ensure!(!machine.spaces.is_empty(), "cannot read any mount table; is /proc mounted?");
        Ok(machine)
    }

    pub fn owner(&self, namespace: Namespace) -> Owner {
        Owner::of(self.spaces[namespace].processes[0])
    }

    pub fn namespace_of(&self, process: Process) -> Result<Namespace> {
        let pid = process.0;
        let inode = match process.namespace("mnt") {
            Ok(inode) => inode,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                bail!("cannot look at process {pid}; run as root")
            }
            Err(_) => bail!("no program runs as process {pid}; give its id as `ps` shows it here"),
        };
        let position = self.spaces.iter().position(|space| space.inode == inode);
        position.with_context(|| format!("cannot read the mount table of process {pid}"))
    }

    /// What `path` means to `process`.
    pub fn place(&self, process: Process, path: &Path) -> Result<Place> {
        let namespace = self.namespace_of(process)?;
        Ok(Place { namespace, path: path::below(&process.root(), &resolve(process, path)?) })
    }

    /// A path by which this process gets to `path` of a namespace.
    pub fn reach(&self, namespace: Namespace, path: &Path) -> PathBuf {
        let witness = self.spaces[namespace].witness;
        path::below(&witness.file("root"), path.strip_prefix(witness.root()).unwrap_or(path))
    }

    /// Every mount of every namespace.
    pub fn mounts(&self) -> impl Iterator<Item = Id> {
        (0..self.spaces.len()).flat_map(|namespace| self.model.subtree(self.model.root(namespace)))
    }

    /// Describes a mount, such as `/data in pod default/web, container app (containerd, pid 7)`.
    pub fn name(&self, id: Id) -> String {
        format!("{} in {}", safe(&self.model[id].point), self.owner(self.model.namespace(id)))
    }
}

/// Reads the mount table of the process that sees the most. A process in a `chroot` sees only a
/// part of its namespace, so another is preferred.
fn widest_table(processes: &[Process]) -> Option<(Process, Vec<mountinfo::Mount>)> {
    let mut witnesses: Vec<_> = processes.iter().map(|&it| (it.root(), it)).collect();
    witnesses.sort_by_key(|(root, it)| (root.as_os_str().len(), *it != Process::own()));
    witnesses.into_iter().find_map(|(root, process)| {
        let mut table = mountinfo::read(&process.file("mountinfo")).ok()?;
        if root != Path::new("/") {
            table.iter_mut().for_each(|mount| mount.point = path::below(&root, &mount.point));
        }
        Some((process, table))
    })
}

/// Adds a table to `model` as a new namespace, and returns its root.
pub fn import(model: &mut Tables, table: Vec<mountinfo::Mount>) -> Id {
    let ids: HashSet<u64> = table.iter().map(|row| row.id).collect();
    let (mut tops, mut children) = (Vec::new(), HashMap::<u64, Vec<_>>::new());
    for row in table {
        if row.parent != row.id && ids.contains(&row.parent) {
            children.entry(row.parent).or_default().push(row);
        } else {
            tops.push(row);
        }
    }
    let root = tops.iter().position(|row| row.point == Path::new("/"));
    let root = root.map_or_else(unseen_root, |position| tops.swap_remove(position));
    tops.extend(children.remove(&root.id).unwrap_or_default());
    let root = model.insert(None, modelled(root));
    let mut pending = vec![(root, tops)];
    while let Some((parent, mut rows)) = pending.pop() {
        // Mounts are later visited in about this order, which is faster if they lie so in memory.
        rows.sort_by(|a, b| a.point.as_os_str().cmp(b.point.as_os_str()));
        for row in rows {
            let below = children.remove(&row.id);
            let id = model.insert(Some(parent), modelled(row));
            pending.extend(below.map(|rows| (id, rows)));
        }
    }
    root
}

fn modelled(row: mountinfo::Mount) -> Mount<Rc<mountinfo::Mount>> {
    let sharing = Sharing { shared: row.shared, master: row.master, unbindable: row.unbindable };
    Mount { root: row.root.clone(), point: row.point.clone(), sharing, fs: Rc::new(row) }
}

/// Returns a placeholder for a root mount. The table of a process in a `chroot` lacks the mount
/// that its root lies on.
fn unseen_root() -> mountinfo::Mount {
    mountinfo::Mount {
        id: 0,
        parent: 0,
        device: Default::default(),
        root: "/".into(),
        point: "/".into(),
        restrictions: rustix::mount::MountAttrFlags::empty(),
        shared: None,
        master: None,
        unbindable: false,
        fs_type: "unknown".into(),
        source: "outside-the-chroot".into(),
    }
}

/// Follows symlinks as `process` would, as far as the file systems on the way answer.
pub fn resolve(process: Process, path: &Path) -> Result<PathBuf> {
    ensure!(
        path.is_absolute() || process == Process::own(),
        "{} is relative; with --pid, give the whole path as that process sees it",
        safe(path)
    );
    let path = std::path::absolute(path).context("the path cannot be made absolute")?;
    let root = process.file("root");
    let probe = Probe::<Option<OsString>>::start(|| {
        path.ancestors().find_map(|start| {
            let resolved = path::resolve(start, |path| path::below(&root, path)).ok()?;
            Some(path::clean(resolved.join(path.strip_prefix(start).ok()?)).into())
        })
    })?;
    let resolved = probe.finish(Instant::now() + PATIENCE).flatten();
    Ok(resolved.map(PathBuf::from).unwrap_or_else(|| {
        report::notice(format!("{} does not answer, so no symlink was followed", safe(&path)));
        path::clean(&path)
    }))
}

/// A mount's propagation in plain words.
pub fn directions(sharing: Sharing) -> String {
    match (sharing.shared, sharing.master) {
        (Some(group), None) => format!("shared: sends and receives in group {group}"),
        (Some(group), Some(master)) => {
            format!("shared and slave: sends and receives in group {group}, receives from {master}")
        }
        (None, Some(master)) => format!("slave: only receives from group {master}"),
        (None, None) if sharing.unbindable => "private and unbindable".to_owned(),
        (None, None) => "private".to_owned(),
    }
}
