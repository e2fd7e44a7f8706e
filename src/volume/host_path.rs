//! hostPath volumes. They get no fsGroup, and no teardown.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::HostPathVolumeSource;

use super::{NodeFiles, Volume};
use crate::pending::Awaited;

pub fn set_up(files: &NodeFiles, source: &HostPathVolumeSource, read_only: bool) -> Result<Volume> {
    let kind = source.type_.as_deref().unwrap_or_default();
    if !kind.is_empty() {
        ensure_kind(files, source.path.as_ref(), kind)?;
    }
    Ok(Volume::ordinary(source.path.clone().into(), read_only))
}

fn ensure_kind(files: &NodeFiles, path: &Path, kind: &str) -> Result<()> {
    let node_path = files.resolve(path)?;
    let real = files.locate(&node_path);
    let created = match kind {
        "DirectoryOrCreate" if !real.exists() => create_dir(&real),
        "FileOrCreate" if !real.exists() => {
            fs::File::options().append(true).create(true).mode(0o644).open(&real).map(drop)
        }
        _ => Ok(()),
    };
    let found = match created.and_then(|()| fs::metadata(&real)) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let cure = match kind {
                _ if !files.is_hosts() && path.exists() => {
                    "only the host has it, so add it to the kind node's extraMounts"
                }
                "FileOrCreate" => "create its folder, which FileOrCreate does not do",
                "Directory" => "create it, or use type DirectoryOrCreate",
                "File" => "create it, or use type FileOrCreate",
                _ => "start what provides it",
            };
            let message = format!("hostPath {} ({kind}) does not exist; {cure}", path.display());
            return Err(Awaited::Path { node_path, real }.because(message));
        }
        found => found.with_context(|| format!("cannot use hostPath {}", path.display()))?,
    };
    let (wanted, found) = (kind.trim_end_matches("OrCreate"), kind_name(found.file_type()));
    if found != wanted {
        bail!("hostPath {} is a {found}, not a {wanted}; correct its type", path.display());
    }
    Ok(())
}

pub fn create_dir(real: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o755).create(real)
}

fn kind_name(kind: fs::FileType) -> &'static str {
    match kind {
        _ if kind.is_dir() => "Directory",
        _ if kind.is_file() => "File",
        _ if kind.is_socket() => "Socket",
        _ if kind.is_char_device() => "CharDevice",
        _ if kind.is_block_device() => "BlockDevice",
        _ => "named pipe",
    }
}
