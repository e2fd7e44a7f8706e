//! Puts the live connection in the place of each dead mount, in every mount namespace.
//!
//! Nothing here may look into a dead mount: its calls are held back until this is done.

mod index;
mod nested;
mod replacement;
mod swap;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow, ensure};
use tokio_util::sync::CancellationToken;

pub use index::NamespaceIndex;
pub use nested::NestedNotes;

use super::anchor::Anchor;
use super::mounts::Remounted;
use crate::linux::mount_namespace::MountNamespace;
use crate::linux::mountinfo::Mount;
use crate::linux::process::Process;
use crate::linux::{self, DeviceId};
use crate::log::OrLog;
use index::Sighting;
use replacement::Replacement;
use swap::Method;
use table::Table;

/// The limit on passes. Containers start and stop meanwhile, so passes are repeated until one finds
/// nothing to do.
const MOST_PASSES: usize = 8;
const TRIES: usize = 3;
/// How long a dead volume that is nested in this one gets to come back too.
const SIBLING_WAIT: Duration = Duration::from_secs(30);

/// One healing of one volume.
pub struct Healing {
    pub live: Arc<Anchor>,
    pub dead: Vec<Arc<Anchor>>,
    /// When the last of `dead` died.
    pub died_at: Instant,
    pub index: Arc<NamespaceIndex>,
    pub notes: NestedNotes,
    /// Tells whether calls have been let fail, so that the kernel may have dropped mounts.
    pub have_calls_failed: Box<dyn Fn() -> bool + Send + Sync>,
    /// Tells whether a device is a dead connection of another volume of the pod.
    pub of_sibling: Box<dyn Fn(DeviceId) -> Option<Successor> + Send + Sync>,
    pub can_attach_beneath: bool,
    /// Cancelled once the live connection has died too.
    pub cancelled: CancellationToken,
}

/// A dead connection, and the one that takes its place.
pub struct Successor {
    pub dead: Arc<Anchor>,
    pub live: Option<Arc<Anchor>>,
}

/// A mount that could not be replaced.
struct Failure {
    tries: usize,
    pass: usize,
    device: DeviceId,
    complaint: String,
}

/// What a healing has come to so far.
#[derive(Default)]
struct Progress {
    pass: usize,
    /// Whether this pass has met a dead mount that it has tried, or has left for the next.
    has_worked: bool,
    /// By the ids of the namespace and of the mount.
    failures: BTreeMap<(u64, u64), Failure>,
    /// Why this pass could not look into some namespace.
    unchecked: Option<Error>,
    lost: Vec<String>,
    users: BTreeSet<Process>,
}

impl Healing {
    /// Replaces all that it can. Blocks while the live utility is slow to find a subPath.
    pub fn run(&self) -> Result<Remounted> {
        let mut progress = Progress::default();
        let shortage = self.make_passes(&mut progress).err();
        ensure!(!self.cancelled.is_cancelled(), "the new utility has ended");
        let Progress { failures, unchecked, mut lost, users, .. } = progress;
        lost.dedup();
        let (must_wait, users) = (shortage.is_some(), users.into_iter().collect());
        let mut outcome = Remounted { lost, must_wait, users, ..Default::default() };
        for failure in failures.into_values() {
            let dead = self.dead.iter().find(|anchor| anchor.device == failure.device);
            outcome.left.extend(dead.map(|anchor| anchor.connection));
            outcome.failures.push(failure.complaint);
        }
        if let Some(error) = shortage.or(unchecked) {
            outcome.left.extend(self.dead.iter().map(|anchor| anchor.connection));
            outcome.failures.push(format!("not every container could be checked: {error:#}"));
        }
        outcome.failures.dedup();
        Ok(outcome)
    }

    /// Goes through the namespaces until there is nothing to do. Fails for lack of descriptors,
    /// threads or memory.
    fn make_passes(&self, progress: &mut Progress) -> Result<()> {
        let devices = Vec::from_iter(self.dead.iter().map(|anchor| anchor.device));
        for pass in 0..MOST_PASSES {
            (progress.pass, progress.has_worked) = (pass, false);
            let found = self.index.find(&devices, self.died_at)?;
            found.sightings.iter().for_each(|it| learn_groups(&self.dead, &it.table));
            let mut errors = found.unchecked;
            errors.extend(found.sightings.iter().filter_map(|it| self.mend(it, progress).err()));
            errors.sort_by_key(|error| linux::is_shortage(&**error));
            progress.unchecked = errors.pop();
            if let Some(error) = progress.unchecked.take_if(|error| linux::is_shortage(&**error)) {
                return Err(error);
            }
            progress.failures.retain(|_, failure| failure.pass == pass);
            if !progress.has_worked || self.cancelled.is_cancelled() {
                return Ok(());
            }
        }
        progress.unchecked = Some(anyhow!("dead mounts keep turning up"));
        Ok(())
    }

    /// Replaces the dead mounts of one namespace.
    fn mend(&self, sighting: &Sighting, progress: &mut Progress) -> Result<()> {
        let mut table = Arc::clone(&sighting.table);
        // One that has the anchors is a view of the whole node, with all of the node's processes.
        if !table.mounts().any(|mount| self.is_anchor(mount)) {
            progress.users.extend(&sighting.members);
        }
        let dead =
            Vec::from_iter(sighting.table.mounts().filter(|it| self.needs_healing(&table, it)));
        // An earlier step may have reached these, by propagation.
        let is_linked = |mount: &Mount| mount.shared.or(mount.master).is_some();
        let mut is_outdated = progress.has_worked
            && dead.iter().any(|it| is_linked(it) || table.get(it.parent).is_some_and(is_linked));
        // The first step is on the node, and reaches most. The next pass's tables show the rest.
        if dead.is_empty() || is_outdated && progress.pass == 0 {
            return Ok(());
        }
        let Some(namespace) = sighting.open()? else {
            // A process that they have forked may live on there.
            progress.has_worked = true;
            return Ok(());
        };
        for seen in dead {
            if is_outdated || table.has_children(seen) {
                table = Arc::new(Table::of(&namespace)?);
            }
            let Some(old) = table.get(seen.id).filter(|old| self.needs_healing(&table, old)) else {
                continue;
            };
            let (key, pass) = ((namespace.id, old.id), progress.pass);
            let earlier = progress.failures.get_mut(&key).map_or(0, |failure| {
                failure.pass = pass;
                failure.tries
            });
            if earlier == TRIES {
                continue;
            }
            (progress.has_worked, is_outdated) = (true, true);
            match self.replace(&namespace, &table, old) {
                Ok(lost) => {
                    progress.failures.remove(&key);
                    progress.lost.extend(lost);
                }
                Err(error) if linux::is_shortage(&*error) => return Err(error),
                Err(error) => {
                    let complaint = format!("{} stays dead: {error:#}", old.point.display());
                    let failure =
                        Failure { tries: earlier + 1, pass, device: old.device, complaint };
                    progress.failures.insert(key, failure);
                }
            }
        }
        Ok(())
    }

    /// Returns a folder to mount on, in a scratch namespace.
    fn scratch_mount_point(&self) -> &Path {
        self.live.path.parent().unwrap_or(&self.live.path)
    }

    fn dead_anchor(&self, mount: &Mount) -> Option<&Arc<Anchor>> {
        self.dead.iter().find(|anchor| anchor.device == mount.device)
    }

    fn is_dead(&self, mount: &Mount) -> bool {
        self.dead_anchor(mount).is_some()
    }

    fn lies_in_dead(&self, table: &Table, mount: &Mount) -> bool {
        let mut around = table.ancestors(mount).filter(|ancestor| ancestor.point != mount.point);
        let is_dead = |it: &Mount| self.is_dead(it) || (self.of_sibling)(it.device).is_some();
        around.any(|ancestor| is_dead(ancestor) && table.is_visible(ancestor))
    }

    /// Returns what replaces a dead mount of this volume or of a sibling, whose new utility it
    /// waits for.
    fn successor(&self, mount: &Mount) -> Option<Successor> {
        if let Some(dead) = self.dead_anchor(mount) {
            return Some(Successor { dead: dead.clone(), live: Some(self.live.clone()) });
        }
        let deadline = Instant::now() + SIBLING_WAIT;
        loop {
            let found = (self.of_sibling)(mount.device)?;
            if found.live.is_some() || self.cancelled.is_cancelled() || Instant::now() > deadline {
                let own = MountNamespace::of("self").and_then(|own| Table::of(&own));
                own.map(|own| learn_groups(std::slice::from_ref(&found.dead), &own))
                    .or_warn("find a sibling's peer group");
                return Some(found);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Tells whether a mount is a dead `ID/mounts/N`, wherever the kubelet's folder is seen.
    fn is_anchor(&self, mount: &Mount) -> bool {
        self.dead_anchor(mount).is_some_and(|it| last_three(&mount.point).eq(last_three(&it.path)))
    }

    /// Tells whether a mount has to be replaced by itself. One within a dead one is rebuilt with it.
    fn needs_healing(&self, table: &Table, mount: &Mount) -> bool {
        self.is_dead(mount)
            && !self.is_anchor(mount)
            && table.is_visible(mount)
            && !self.lies_in_dead(table, mount)
    }

    /// Replaces one dead mount. Returns what it could not keep of the mounts within.
    fn replace(
        &self,
        namespace: &MountNamespace,
        table: &Table,
        old: &Mount,
    ) -> Result<Vec<String>> {
        ensure!(!namespace.is_foreign()?, "it is in another user namespace");
        let method = Method::choose(table, old, self.live.device, self.can_attach_beneath)?;
        let noted = if (self.have_calls_failed)() { self.notes.of(namespace)? } else { None };
        let noted = noted.filter(|noted| noted.shows(old));
        let mut nested = table.nested(old);
        let mut dropped = noted.as_ref().map(|noted| noted.nested(old)).unwrap_or_default();
        dropped.retain(|it| nested.iter().all(|kept| kept.point != it.point));
        nested.extend(dropped);
        nested.sort_by_key(|mount| mount.point.components().count());
        let Replacement { tree, lost, taken_alive } = Replacement::build(self, old, &nested)?;
        let has_died = |&device: &DeviceId| (self.of_sibling)(device).is_some();
        ensure!(!taken_alive.iter().any(has_died), "a volume within it has died meanwhile");
        ensure!(!self.cancelled.is_cancelled(), "the new utility has ended");
        method.swap(namespace, old, &tree, self.scratch_mount_point())?;
        Ok(lost)
    }
}

/// Takes each anchor's peer group from the first table that has the anchor.
fn learn_groups(anchors: &[Arc<Anchor>], table: &Table) {
    for anchor in anchors.iter().filter(|anchor| anchor.group.get().is_none()) {
        let is_it = |mount: &&Mount| mount.device == anchor.device && mount.point == anchor.path;
        if let Some(entry) = table.mounts().find(is_it) {
            anchor.group.get_or_init(|| entry.shared);
        }
    }
}

fn last_three(path: &Path) -> impl Iterator<Item = &std::ffi::OsStr> {
    path.iter().rev().take(3)
}
