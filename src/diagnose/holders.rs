//! Who keeps a file system busy.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::machine::{Machine, Place};
use super::model::Id;
use super::owner::Owner;
use super::text::{as_json, safe};
use crate::linux::process::{Process, Use};

/// In text, for each holder and kind of hold.
const MOST_PATHS: usize = 3;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Holders {
    #[serde(serialize_with = "as_json")]
    mount: PathBuf,
    fs_type: String,
    device: String,
    holders: Vec<Holder>,
}

#[derive(Serialize)]
struct Holder {
    #[serde(flatten)]
    owner: Owner,
    holds: Vec<Hold>,
}

#[derive(Serialize)]
struct Hold {
    how: &'static str,
    #[serde(serialize_with = "as_json")]
    path: PathBuf,
}

/// Unmounts the file system at `place` in the model, to learn which of its mounts would stay.
pub fn holders(mut machine: Machine, place: &Place) -> Holders {
    let top = machine.model.lookup(place.namespace, &place.path);
    let row = machine.model[top].fs.clone();
    let is_same = |id: &Id| machine.model[*id].fs.device == row.device;
    let mounts: Vec<Id> = machine.mounts().filter(is_same).collect();
    let ids: HashSet<u64> = mounts.iter().map(|&id| machine.model[id].fs.id).collect();

    let mut holds: BTreeMap<Process, Vec<Hold>> = BTreeMap::new();
    let mut note = |process, how, path: &Path| {
        holds.entry(process).or_default().push(Hold { how, path: path.into() });
    };
    let processes = machine.spaces.iter().flat_map(|space| &space.processes);
    for &process in processes.filter(|&&process| process != Process::own()) {
        for Use { how, path } in process.uses(row.device, |id| ids.contains(&id)) {
            note(process, how, &path);
        }
    }
    let first_in = |namespace: usize| machine.spaces[namespace].processes[0];
    for child in machine.model.children(top) {
        note(first_in(place.namespace), "has a mount inside it at", &machine.model[child].point);
    }
    let gone = machine.model.unmount(top);
    for id in mounts.into_iter().filter(|id| !gone.contains(id)) {
        let process = first_in(machine.model.namespace(id));
        note(
            process,
            "keeps a mount that an unmount here would leave, at",
            &machine.model[id].point,
        );
    }
    let holder = |(process, holds)| Holder { owner: Owner::of(process), holds };
    Holders {
        mount: row.point.clone(),
        fs_type: row.fs_type.clone(),
        device: format!("{}:{}", row.device.0, row.device.1),
        holders: holds.into_iter().map(holder).collect(),
    }
}

impl fmt::Display for Holders {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name =
            format!("{} ({}, device {})", safe(&self.mount), safe(&self.fs_type), self.device);
        if self.holders.is_empty() {
            return writeln!(out, "No process keeps {name} busy.");
        }
        writeln!(out, "{name} is kept busy by:")?;
        for Holder { owner, holds } in &self.holders {
            writeln!(out, "  {owner}")?;
            for alike in holds.chunk_by(|a, b| a.how == b.how) {
                for Hold { how, path } in alike.iter().take(MOST_PATHS) {
                    writeln!(out, "    {how} {}", safe(path))?;
                }
                if alike.len() > MOST_PATHS {
                    writeln!(out, "    and {} more", alike.len() - MOST_PATHS)?;
                }
            }
        }
        Ok(())
    }
}
