//! The device nodes of a container.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use serde_json::{Value, json};

/// Folders and nodes of the host's `/dev` that a container gets its own of.
const NOT_SHARED: [&str; 8] = ["pts", "shm", "fd", "mqueue", "console", "ptmx", ".lxc", ".udev"];

/// An entry of the OCI spec's `linux.devices`, if `status` is that of a device.
pub fn describe(path: &Path, status: &fs::Metadata) -> Option<Value> {
    let kind = match status.file_type() {
        kind if kind.is_block_device() => "b",
        kind if kind.is_char_device() => "c",
        _ => return None,
    };
    Some(json!({
        "path": path.to_str()?,
        "type": kind,
        "major": rustix::fs::major(status.rdev()),
        "minor": rustix::fs::minor(status.rdev()),
        "fileMode": status.mode() & 0o777,
        "uid": status.uid(),
        "gid": status.gid(),
    }))
}

/// Returns the device nodes that the host has now, which a privileged container gets.
pub fn of_host() -> Vec<Value> {
    let (mut devices, mut folders) = (Vec::new(), vec![Path::new("/dev").to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            match entry.metadata() {
                _ if NOT_SHARED.iter().any(|name| entry.file_name() == *name) => {}
                Ok(status) if status.is_dir() => folders.push(entry.path()),
                Ok(status) => devices.extend(describe(&entry.path(), &status)),
                Err(_) => {}
            }
        }
    }
    devices
}
