//! Puts the live generation in the place of each dead mount, in every mount namespace.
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
use crate::linux::mount_namespace::{Inside, MountNamespace};
use crate::linux::mountinfo::Mount;
use replacement::Replacement;
use swap::Method;
use table::Table;

/// Containers start and stop meanwhile, so passes are repeated until one finds nothing to do.
const MOST_PASSES: usize = 8;
const TRIES: usize = 3;
/// How long a dead volume that is nested in this one gets to come back too.
const SIBLING_WAIT: Duration = Duration::from_secs(30);

pub struct Healing {
    pub live: Arc<Anchor>,
    pub dead: Vec<Arc<Anchor>>,
    pub before: Arc<Snapshot>,
    /// Tells whether a device is a dead generation of another volume of the pod.
    pub of_sibling: Box<dyn Fn((u32, u32)) -> Option<Succession> + Send + Sync>,
    pub can_attach_beneath: bool,
    /// Once the live generation has died too.
    pub cancelled: CancellationToken,
}

/// A dead generation, and the one that takes its place.
pub struct Succession {
    pub dead: Arc<Anchor>,
    pub live: Option<Arc<Anchor>>,
}

#[derive(Default)]
pub struct Outcome {
    /// The devices of which a mount is still in use.
    pub left: Vec<(u32, u32)>,
    pub complaints: Vec<String>,
}

/// The tables that had dead mounts, by namespace. Take it before calls are let fail: a failed
/// lookup makes the kernel drop the mounts that are nested there.
#[derive(Default)]
pub struct Snapshot(Mutex<HashMap<u64, Arc<Table>>>);

impl Snapshot {
    /// An earlier table stays, as it may know more.
    pub fn take(&self, devices: &[(u32, u32)]) {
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

struct Failure {
    tries: usize,
    pass: usize,
    device: (u32, u32),
    complaint: String,
}

impl Healing {
    /// Blocks while the live utility is slow to find a subPath.
    pub fn run(&self) -> Result<Outcome> {
        learn_groups(&self.dead)?;
        let mut outcome = Outcome::default();
        let mut failures = BTreeMap::new();
        for pass in 0..MOST_PASSES {
            let mut has_worked = false;
            for namespace in MountNamespace::all() {
                has_worked |= self.mend(&namespace, pass, &mut failures, &mut outcome.complaints);
            }
            ensure!(!self.cancelled.is_cancelled(), "the new utility has ended");
            failures.retain(|_, failure| failure.pass == pass);
            if !has_worked {
                break;
            }
        }
        for failure in failures.into_values() {
            outcome.left.push(failure.device);
            outcome.complaints.push(failure.complaint);
        }
        outcome.complaints.dedup();
        Ok(outcome)
    }

    /// Whether there was anything to try.
    fn mend(
        &self,
        namespace: &MountNamespace,
        pass: usize,
        failures: &mut BTreeMap<(u64, u64), Failure>,
        complaints: &mut Vec<String>,
    ) -> bool {
        let Ok(mut table) = table_of(namespace) else { return false };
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
            let Ok(changed) = table_of(namespace) else { break };
            table = changed;
        }
        has_worked
    }

    /// A folder to mount on, in a scratch namespace.
    fn bench(&self) -> &Path {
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

    /// For a dead mount of this volume or of a sibling, whose new utility it waits for.
    fn succession(&self, mount: &Mount) -> Option<Succession> {
        if let Some(dead) = self.dead_anchor(mount) {
            return Some(Succession { dead: dead.clone(), live: Some(self.live.clone()) });
        }
        let deadline = Instant::now() + SIBLING_WAIT;
        loop {
            let found = (self.of_sibling)(mount.device)?;
            if found.live.is_some() || self.cancelled.is_cancelled() || Instant::now() > deadline {
                let _ = learn_groups(std::slice::from_ref(&found.dead));
                return Some(found);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// A mount within a dead one is rebuilt with it.
    fn needs_healing(&self, table: &Table, mount: &Mount) -> bool {
        // `ID/mounts/N`, wherever the kubelet's folder is seen.
        let is_anchor =
            |anchor: &Anchor| mount.point.iter().rev().take(3).eq(last_three(&anchor.path));
        self.dead_anchor(mount).is_some_and(|anchor| !is_anchor(anchor))
            && table.is_visible(mount)
            && !self.lies_in_dead(table, mount)
    }

    /// Returns what it could not keep of the mounts within.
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
        let has_died = |&device: &(u32, u32)| (self.of_sibling)(device).is_some();
        ensure!(!taken_alive.iter().any(has_died), "a volume within it has died meanwhile");
        ensure!(!self.cancelled.is_cancelled(), "the new utility has ended");
        method.swap(namespace, old, &tree, self.bench())?;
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
