//! Who still has files of a dead connection, which no remount can give back.

use std::collections::BTreeSet;

use crate::diagnose::Owner;
use crate::linux::DeviceId;
use crate::linux::process::Process;

/// Names each container, or process outside of any, that uses a file of one of `devices`. It looks
/// only at `users`.
pub fn of(devices: impl Iterator<Item = DeviceId>, users: Vec<Process>) -> Vec<String> {
    let devices: Vec<_> = devices.collect();
    let is_holder = |process: &Process| devices.iter().any(|&device| process.has_files_on(device));
    let name = |process| match Owner::of(process) {
        Owner { container: Some(container), .. } => format!("container {container}"),
        Owner { command, pid, .. } => format!("{command} (pid {pid})"),
    };
    let names: BTreeSet<_> = users.into_iter().filter(is_holder).map(name).collect();
    names.into_iter().collect()
}
