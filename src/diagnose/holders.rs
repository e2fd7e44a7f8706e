//! Who keeps a file system busy.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::machine::{Machine, Place};
use super::model::Id;
use super::owner::Owner;
use super::text::{as_json, safe};
use crate::linux::DeviceId;
use crate::linux::process::{HAS_MAPPED, HAS_OPEN, Process, Use};

/// How many paths the text output lists for each holder and kind of hold.
const MOST_PATHS: usize = 3;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Holders {
    #[serde(serialize_with = "as_json")]
    path: PathBuf,
    device: String,
    holders: Vec<Holder>,
    /// The loop devices whose backing file lies on the file system.
    loop_devices: Vec<String>,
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

/// Finds who holds the file system at `place`. It unmounts it in the model, to learn which of its
/// mounts would stay.
pub fn holders(mut machine: Machine, place: &Place) -> Holders {
    let top = machine.model.lookup(place.namespace, &place.path);
    let unmounted =
        block_device(&machine, top, place).or_else(|| left_behind(&machine, top, place));
    let device = unmounted.unwrap_or(machine.model[top].fs.device);
    let is_same = |id: &Id| machine.model[*id].fs.device == device;
    let mounts: Vec<Id> = machine.mounts().filter(is_same).collect();
    let ids: HashSet<u64> = mounts.iter().map(|&id| machine.model[id].fs.id).collect();
    let loop_devices = loop_devices(&machine, device);

    let mut holds: BTreeMap<Process, Vec<Hold>> = BTreeMap::new();
    let mut note = |process, how, path: &Path| {
        holds.entry(process).or_default().push(Hold { how, path: path.into() });
    };
    let processes = machine.spaces.iter().flat_map(|space| &space.processes);
    for &process in processes.filter(|&&process| process != Process::own()) {
        for Use { how, path } in process.uses(device, |id| ids.contains(&id)) {
            note(process, how, &path);
        }
    }
    let Machine { model, spaces, .. } = &mut machine;
    let (path, gone, how) = if unmounted.is_some() {
        (place.path.clone(), HashSet::new(), "has it mounted at")
    } else {
        for child in model.children(top) {
            let process = spaces[place.namespace].processes[0];
            note(process, "has a mount inside it at", &model[child].point);
        }
        let how = "keeps a mount that an unmount here would leave, at";
        (model[top].point.clone(), model.unmount(top), how)
    };
    for id in mounts.into_iter().filter(|id| !gone.contains(id)) {
        note(spaces[model.namespace(id)].processes[0], how, &model[id].point);
    }
    let holder = |(process, holds)| Holder { owner: Owner::of(process), holds };
    let holders = holds.into_iter().map(holder).collect();
    Holders { path, device: device.to_string(), holders, loop_devices }
}

impl Holders {
    /// Returns them under the name `path`, without the holds that are `own`, if any are left.
    pub fn of_mount(
        mut self,
        path: &Path,
        is_own: impl Fn(Process, &Path) -> bool,
    ) -> Option<Self> {
        self.path = path.to_owned();
        self.holders.retain_mut(|Holder { owner, holds }| {
            holds.retain(|hold| !is_own(Process(owner.pid), &hold.path));
            !holds.is_empty()
        });
        (!self.holders.is_empty() || !self.loop_devices.is_empty()).then_some(self)
    }

    /// Tells whether one of them could have written to a file that it has not closed.
    pub fn has_files(&self) -> bool {
        let mut holds = self.holders.iter().flat_map(|holder| &holder.holds);
        holds.any(|hold| [HAS_OPEN, HAS_MAPPED].contains(&hold.how))
            || !self.loop_devices.is_empty()
    }
}

/// The device that `place` is, if it is one. Looks only where a look cannot hang.
fn block_device(machine: &Machine, lies_on: Id, place: &Place) -> Option<DeviceId> {
    matches!(&*machine.model[lies_on].fs.fs_type, "devtmpfs" | "tmpfs").then_some(())?;
    let status = machine.reach(place.namespace, &place.path).metadata().ok()?;
    status.file_type().is_block_device().then_some(())?;
    // btrfs has a device number of its own.
    let mut rows = machine.mounts().map(|id| &machine.model[id].fs);
    let named = rows.find(|row| row.source == place.path).map(|row| row.device);
    let (major, minor) = (rustix::fs::major(status.rdev()), rustix::fs::minor(status.rdev()));
    Some(named.unwrap_or(DeviceId { major, minor }))
}

/// The file system that was unmounted from `place`, if some private copy still has it there.
fn left_behind(machine: &Machine, lies_on: Id, place: &Place) -> Option<DeviceId> {
    let model = &machine.model;
    let folder = model[lies_on].folder_at(&place.path).filter(|it| *it != model[lies_on].root)?;
    let grounds = machine.mounts().filter(|&id| model[id].fs.device == model[lies_on].fs.device);
    let mut copies = grounds.filter_map(|id| model.child_at(id, &model[id].path_of(&folder)?));
    copies.next().map(|id| model[id].fs.device)
}

fn loop_devices(machine: &Machine, device: DeviceId) -> Vec<String> {
    let own = machine.namespace_of(Process::own()).unwrap_or_default();
    let is_backed = |disk: &std::fs::DirEntry| {
        std::fs::read(disk.path().join("loop/backing_file")).is_ok_and(|file| {
            let file = Path::new(OsStr::from_bytes(file.trim_ascii_end()));
            machine.model[machine.model.lookup(own, file)].fs.device == device
        })
    };
    let disks = std::fs::read_dir("/sys/block").into_iter().flatten().flatten();
    disks.filter(is_backed).map(|disk| format!("/dev/{}", safe(disk.file_name()))).collect()
}

impl fmt::Display for Holders {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = format!("{} (device {})", safe(&self.path), self.device);
        if self.holders.is_empty() && self.loop_devices.is_empty() {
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
        self.loop_devices.iter().try_for_each(|name| writeln!(out, "  the loop device {name}"))
    }
}
