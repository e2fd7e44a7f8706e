//! Puts the live connection in the place of each dead mount, in every mount namespace.
//!
//! Nothing here may look into a dead mount: its calls are held back until this is done.

mod replacement;
mod swap;
mod table;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::anchor::Anchor;
use super::mounts::Remounted;
use crate::linux::DeviceId;
use crate::linux::mount_namespace::{Inside, MountNamespace};
use crate::linux::mountinfo::Mount;
use crate::log::OrLog;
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
    pub before: Arc<Snapshot>,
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

/// The tables that had dead mounts, by namespace. Take it before calls are let fail: a failed
/// lookup makes the kernel drop the mounts that are nested there.
#[derive(Default)]
pub struct Snapshot(Mutex<HashMap<u64, Arc<Table>>>);

impl Snapshot {
    /// Notes each table that has one of `devices`. An earlier one stays, as it may know more.
    pub fn take(&self, devices: &[DeviceId]) {
        let tables = MountNamespace::all().filter_map(|it| Some((it.id, table_of(&it).ok()?)));
        for (id, table) in tables {
            if table.mounts().any(|it| devices.contains(&it.device)) {
                self.0.lock().entry(id).or_insert(Arc::new(table));
            }
        }
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

/// A mount that could not be replaced.
struct Failure {
    tries: usize,
    pass: usize,
    device: DeviceId,
    complaint: String,
}

impl Healing {
    /// Replaces all that it can. Blocks while the live utility is slow to find a subPath.
    pub fn run(&self) -> Result<Remounted> {
        learn_groups(&self.dead)?;
        let mut outcome = Remounted::default();
        let mut failures = BTreeMap::new();
        let mut unchecked = None;
        for pass in 0..MOST_PASSES {
            let mut has_worked = false;
            unchecked = None;
            for namespace in MountNamespace::all() {
                match self.mend(&namespace, pass, &mut failures, &mut outcome.complaints) {
                    Ok(has_tried) => has_worked |= has_tried,
                    Err(error) => unchecked = Some(error),
                }
            }
            ensure!(!self.cancelled.is_cancelled(), "the new utility has ended");
            failures.retain(|_, failure| failure.pass == pass);
            if !has_worked {
                break;
            }
        }
        for failure in failures.into_values() {
            let dead = self.dead.iter().find(|anchor| anchor.device == failure.device);
            outcome.left.extend(dead.map(|anchor| anchor.connection));
            outcome.complaints.push(failure.complaint);
        }
        if let Some(error) = unchecked {
            // That namespace may have a dead mount, so the anchors stay for the next healing.
            outcome.left.extend(self.dead.iter().map(|anchor| anchor.connection));
            outcome.complaints.push(format!("a mount namespace could not be checked: {error:#}"));
        }
        outcome.complaints.dedup();
        Ok(outcome)
    }

    /// Replaces the dead mounts of one namespace. Returns whether there was any to try.
    fn mend(
        &self,
        namespace: &MountNamespace,
        pass: usize,
        failures: &mut BTreeMap<(u64, u64), Failure>,
        complaints: &mut Vec<String>,
    ) -> Result<bool> {
        let mut table = table_of(namespace)?;
        let mut has_worked = false;
        let ids: Vec<u64> = table.mounts().filter(|it| self.is_dead(it)).map(|it| it.id).collect();
        for id in ids {
            // An earlier step may have reached this one, by propagation.
            let Some(old) = table.get(id).filter(|old| self.needs_healing(&table, old)) else {
                continue;
            };
            let earlier = failures.get_mut(&(namespace.id, id)).map_or(0, |failure| {
                failure.pass = pass;
                failure.tries
            });
            if earlier == TRIES {
                continue;
            }
            has_worked = true;
            match self.replace(namespace, &table, old) {
                Ok(lost) => complaints.extend(lost),
                Err(error) => {
                    let complaint = format!("{} stays dead: {error:#}", old.point.display());
                    let failure =
                        Failure { tries: earlier + 1, pass, device: old.device, complaint };
                    failures.insert((namespace.id, id), failure);
                }
            }
            table = table_of(namespace)?;
        }
        Ok(has_worked)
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
                learn_groups(std::slice::from_ref(&found.dead))
                    .or_warn("find a sibling's peer group");
                return Some(found);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Tells whether a mount has to be replaced by itself. One within a dead one is rebuilt with it.
    fn needs_healing(&self, table: &Table, mount: &Mount) -> bool {
        // `ID/mounts/N`, wherever the kubelet's folder is seen.
        let is_anchor =
            |anchor: &Anchor| mount.point.iter().rev().take(3).eq(last_three(&anchor.path));
        self.dead_anchor(mount).is_some_and(|anchor| !is_anchor(anchor))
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
        let before = self.before.0.lock().get(&namespace.id).cloned();
        let before = before.filter(|it| it.get(old.id).is_some_and(|it| it.device == old.device));
        let nested = before.as_deref().unwrap_or(table).nested(old);
        let Replacement { tree, lost, taken_alive } = Replacement::build(self, old, &nested)?;
        let has_died = |&device: &DeviceId| (self.of_sibling)(device).is_some();
        ensure!(!taken_alive.iter().any(has_died), "a volume within it has died meanwhile");
        ensure!(!self.cancelled.is_cancelled(), "the new utility has ended");
        method.swap(namespace, old, &tree, self.scratch_mount_point())?;
        Ok(lost)
    }
}

fn learn_groups(anchors: &[Arc<Anchor>]) -> Result<()> {
    let own = table_of(&MountNamespace::of("self")?)?;
    for anchor in anchors {
        let entry = own.mounts().find(|mount| mount.point == anchor.path);
        anchor.group.get_or_init(|| entry.and_then(|entry| entry.shared));
    }
    Ok(())
}

fn last_three(path: &Path) -> impl Iterator<Item = &std::ffi::OsStr> {
    path.iter().rev().take(3)
}

fn table_of(namespace: &MountNamespace) -> Result<Table> {
    namespace.enter(Inside::table).map(Table::new)
}
