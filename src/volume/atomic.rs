//! A folder of files that changes all at once, in the kubelet's layout.
//!
//! Each name is a symlink through `..data`, which is a symlink to the current generation. One
//! rename of `..data` switches them all, so a reader never finds a mix.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use k8s_openapi::jiff::Timestamp;

use super::ownership::FsGroup;
use crate::linux::{remove, walk};
use crate::state;

const DATA: &str = "..data";

/// The files of a folder, by relative path.
pub type Payload = BTreeMap<PathBuf, File>;

#[derive(Clone, Debug)]
pub struct File {
    pub content: Vec<u8>,
    pub mode: u32,
}

pub fn write(folder: &Path, payload: &Payload, group: Option<FsGroup>) -> Result<()> {
    let generation = match fs::read_link(folder.join(DATA)) {
        Ok(current) if holds(&folder.join(&current), payload) => current,
        _ => switch_to_new_generation(folder, payload, group)?,
    };
    let mut missing: BTreeSet<&OsStr> =
        payload.keys().filter_map(|path| path.iter().next()).collect();
    for entry in state::list(folder)? {
        let name = entry.file_name().unwrap_or_default();
        let is_old_generation =
            name.as_bytes().starts_with(b"..") && name != DATA && name != generation;
        // Anything else is a mount point for another volume.
        let is_link = fs::read_link(&entry).is_ok_and(|target| target.starts_with(DATA));
        if !missing.remove(name) && (is_link || is_old_generation) {
            remove::tree(&entry)?;
        }
    }
    for name in missing {
        symlink(Path::new(DATA).join(name), folder.join(name))?;
    }
    Ok(())
}

fn holds(generation: &Path, payload: &Payload) -> bool {
    let mut files = 0;
    let counted = walk::tree(generation, |_, status| {
        files += usize::from(rustix::fs::FileType::from_raw_mode(status.st_mode).is_file());
        Ok(())
    });
    let is_same = |(path, file): (&PathBuf, &File)| {
        fs::read(generation.join(path)).is_ok_and(|content| content == file.content)
    };
    counted.is_ok() && files == payload.len() && payload.iter().all(is_same)
}

fn switch_to_new_generation(
    folder: &Path,
    payload: &Payload,
    group: Option<FsGroup>,
) -> Result<PathBuf> {
    let (now, random) = (Timestamp::now(), uuid::Uuid::new_v4().as_fields().0);
    let name = PathBuf::from(format!("..{}.{random}", now.strftime("%Y_%m_%d_%H_%M_%S")));
    let generation = folder.join(&name);
    super::host_path::create_dir(&generation)?;
    for (path, file) in payload {
        write_file(&generation.join(path), file).with_context(|| {
            format!("cannot write {}; no path may lie inside another item's file", path.display())
        })?;
    }
    if let Some(group) = group {
        group.always().apply(folder, true)?;
    }
    let draft = folder.join("..data_tmp");
    // There is mostly none. If one stays, the next line says so.
    let _ = fs::remove_file(&draft);
    symlink(&name, &draft)?;
    fs::rename(draft, folder.join(DATA))?;
    Ok(name)
}

fn write_file(path: &Path, file: &File) -> io::Result<()> {
    path.parent().map_or(Ok(()), super::host_path::create_dir)?;
    let mut output = fs::File::options().write(true).create_new(true).mode(0o600).open(path)?;
    output.write_all(&file.content)?;
    output.set_permissions(PermissionsExt::from_mode(file.mode))
}

/// Copies a folder of a generation, with its owners and modes, so that it outlives that generation.
pub fn snapshot(source: &Path, copy: &Path) -> Result<()> {
    use std::os::unix::fs::MetadataExt;
    let status = fs::metadata(source)?;
    if status.is_dir() {
        fs::create_dir_all(copy)?;
        for entry in state::list(source)? {
            snapshot(&entry, &copy.join(entry.file_name().unwrap_or_default()))?;
        }
    } else {
        fs::copy(source, copy)?;
    }
    std::os::unix::fs::chown(copy, Some(status.uid()), Some(status.gid()))?;
    Ok(fs::set_permissions(copy, status.permissions())?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn payloads() -> impl Strategy<Value = Vec<Payload>> {
        let path =
            prop::sample::select(&["a", "b", "d/e", "d/f/g", "x/y"][..]).prop_map(PathBuf::from);
        let file = "[01]?".prop_map(|text| File { content: text.into_bytes(), mode: 0o644 });
        prop::collection::vec(prop::collection::btree_map(path, file, 0..4), 1..5)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

        #[test]
        fn the_folder_shows_the_last_payload_and_nothing_else(payloads in payloads()) {
            let folder = tempfile::tempdir().unwrap();
            let folder = folder.path();
            fs::create_dir(folder.join("mount-point")).unwrap();
            for payload in &payloads {
                write(folder, payload, None).unwrap();
                let generation = fs::read_link(folder.join(DATA)).unwrap();
                for (path, file) in payload {
                    prop_assert_eq!(&fs::read(folder.join(path)).unwrap(), &file.content);
                }
                let mut expected: BTreeSet<_> =
                    payload.keys().map(|path| folder.join(path.iter().next().unwrap())).collect();
                expected.extend([folder.join(DATA), folder.join(&generation), folder.join("mount-point")]);
                prop_assert_eq!(BTreeSet::from_iter(state::list(folder).unwrap()), expected);

                write(folder, payload, None).unwrap();
                prop_assert_eq!(fs::read_link(folder.join(DATA)).unwrap(), generation);
            }
        }
    }
}
