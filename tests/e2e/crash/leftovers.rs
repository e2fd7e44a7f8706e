//! What a node holds, to compare it with what it held with no slot in use.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use super::fault::CALLS;
use crate::test_driver::TestDriver;

/// How many there are of each thing.
pub struct Holdings(BTreeMap<String, usize>);

pub fn names(folder: impl AsRef<Path>) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().into_string().unwrap())
}

impl Holdings {
    /// Cgroups are the whole machine's, so only those of the pods in `uids` count.
    pub fn of(node: u32, uids: &BTreeSet<String>) -> Self {
        let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
        let mounts = table.lines().map(|line| format!("mount {}", line.split(' ').nth(4).unwrap()));
        let processes = names("/proc").filter_map(|pid| {
            let name = fs::read_to_string(format!("/proc/{}/comm", pid.parse::<u32>().ok()?));
            Some(format!("process {}", name.ok()?.trim()))
        });
        let descriptors = names(format!("/proc/{node}/fd")).filter_map(|fd| {
            fd.parse::<u32>().ok().filter(|&number| number > 2)?;
            let target = fs::read_link(format!("/proc/{node}/fd/{fd}")).ok()?;
            Some(format!(
                "descriptor {}",
                target.to_str()?.trim_end_matches(|it| "[0123456789]".contains(it))
            ))
        });
        let groups = ["/sys/fs/cgroup", "/sys/fs/cgroup/memory"]
            .into_iter()
            .flat_map(|top| names(top).flat_map(move |parent| names(format!("{top}/{parent}"))));
        let groups = groups.filter_map(|name| {
            Some(format!("cgroup of {}", uids.get(name.strip_prefix("mountlet-")?.get(..36)?)?))
        });
        let folders =
            ["nodes/serve/pods", "nodes/serve/live/nodes/host/var/lib/kubelet/pods", "claims"].map(
                |folder| {
                    names(format!("root/{folder}")).map(move |name| format!("{folder}/{name}"))
                },
            );
        let all = mounts.chain(processes).chain(descriptors).chain(groups);
        let mut counts = BTreeMap::new();
        for thing in all.chain(folders.into_iter().flatten()) {
            *counts.entry(thing).or_default() += 1;
        }
        Self(counts)
    }

    pub fn beyond(&self, idle: &Self) -> Vec<String> {
        let is_more = |(thing, count): &(&String, &usize)| Some(*count) > idle.0.get(*thing);
        self.0.iter().filter(is_more).map(|(thing, count)| format!("{count} × {thing}")).collect()
    }
}

/// The driver's calls that nothing has undone. A call in `refused` may have needed no undoing.
pub fn unanswered(driver: &TestDriver, refused: &BTreeSet<&str>) -> Vec<String> {
    let mut open = BTreeSet::new();
    for (method, request) in driver.calls() {
        let Some([doing, _]) = CALLS.iter().find(|pair| pair.contains(&&*method)) else { continue };
        let volume = ["volume_id", "name", "snapshot_id"]
            .iter()
            .find_map(|it| request[it].as_str())
            .unwrap();
        let call = format!("{doing} {volume} {}", request["target_path"]);
        if method != *doing {
            open.remove(&call);
        } else if !refused.contains(doing) {
            open.insert(call);
        }
    }
    open.into_iter().collect()
}
