//! Keeps systemd from unmounting the inner mounts of a line of fstab before its folder.
//!
//! systemd has a unit for every mount, and at a shutdown it stops those that do not lie within each
//! other all at once. The folder's unit waits for the flush, which needs the others. A drop-in for
//! each prefix of their names orders them.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::place::{Place, Record};
use crate::linux::{remove, systemd};
use crate::node::MountNode;
use crate::state::{self, Keep, Root};

const FILE: &str = "mountlet.conf";

/// Comes before the first mount, as systemd reads drop-ins when it first sees one.
pub fn set(place: &Place, record: &Record) -> Result<()> {
    let folder = systemd::escape(&record.mount_point.path);
    let text = format!("[Unit]\nDefaultDependencies=no\nBefore={folder}.mount\n");
    drop_ins(place, record)?.iter().try_for_each(|drop_in| {
        std::fs::create_dir_all(drop_in)?;
        state::write_atomically(&drop_in.join(FILE), text.as_bytes(), Keep::Crash)
    })
}

pub fn unset(place: &Place, record: &Record) -> Result<()> {
    drop_ins(place, record)?.iter().try_for_each(|drop_in| remove::tree(drop_in))
}

fn drop_ins(place: &Place, record: &Record) -> Result<Vec<PathBuf>> {
    if record.mount_point.is_by_fusermount || !systemd::has_our_mounts() {
        return Ok(Vec::new());
    }
    let root = record.root.as_deref().map(Root::open).transpose()?;
    let node = root.map(|root| MountNode::dir(&root, place.id()));
    let drop_in =
        |top: &Path| format!("{}/{}-.mount.d", systemd::RUNTIME_UNITS, systemd::escape(top));
    Ok([place.path()].into_iter().chain(node.as_deref()).map(|top| drop_in(top).into()).collect())
}
