//! Puts the live generation in the place of each dead mount, in every mount namespace.
//!
//! Nothing here may look into a dead mount: its calls are held back until this is done.

mod replacement;
mod swap;
mod table;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio_util::sync::CancellationToken;

use super::anchor::Anchor;
use crate::linux::mount_namespace::{Inside, MountNamespace};
use crate::linux::mountinfo::Mount;
use replacement::Replacement;
use swap::Method;
use table::Table;

/// Containers start and stop meanwhile, so passes are repeated until one finds nothing to do.
const MOST_PASSES: usize = 8;
const TRIES: usize = 2;

pub struct Healing {
    pub live: Arc<Anchor>,
    pub dead: Vec<Arc<Anchor>>,
    pub before: Arc<Snapshot>,
    pub can_attach_beneath: bool,
    /// Once the live generation has died too.
    pub cancelled: CancellationToken,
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
pub struct Snapshot(HashMap<u64, Table>);

impl Snapshot {
    pub fn take(device: (u32, u32)) -> Self {
        let tables = MountNamespace::all().filter_map(|it| Some((it.id, table_of(&it).ok()?)));
        Self(tables.filter(|(_, table)| table.mounts().any(|it| it.device == device)).collect())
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
        let own = table_of(&MountNamespace::of("self")?)?;
        for anchor in &self.dead {
            let entry = own.mounts().find(|mount| mount.point == anchor.path);
            anchor.group.get_or_init(|| entry.and_then(|entry| entry.shared));
        }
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

    fn dead_anchor(&self, mount: &Mount) -> Option<&Anchor> {
        self.dead.iter().map(Arc::as_ref).find(|anchor| anchor.device == mount.device)
    }

    fn is_dead(&self, mount: &Mount) -> bool {
        self.dead_anchor(mount).is_some()
    }

    fn lies_in_dead(&self, table: &Table, mount: &Mount) -> bool {
        let mut around = table.ancestors(mount).filter(|ancestor| ancestor.point != mount.point);
        around.any(|ancestor| self.is_dead(ancestor) && table.is_visible(ancestor))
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
        let before = self.before.0.get(&namespace.id);
        let before = before.filter(|it| it.get(old.id).is_some_and(|it| it.device == old.device));
        let nested = before.unwrap_or(table).nested(old);
        let Replacement { tree, lost } = Replacement::build(self, old, &nested)?;
        ensure!(!self.cancelled.is_cancelled(), "the new utility has ended");
        method.swap(namespace, old, &tree, self.bench())?;
        Ok(lost)
    }
}

fn last_three(path: &Path) -> impl Iterator<Item = &std::ffi::OsStr> {
    path.iter().rev().take(3)
}

fn table_of(namespace: &MountNamespace) -> Result<Table> {
    namespace.enter(Inside::table).map(Table::new)
}
