//! What the OCI image specification says that layers of files, folders and whiteouts add up to.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::input::{Entry, Kind, Layer, Step};

/// The content of each file, and `None` for each folder.
pub type Files = BTreeMap<PathBuf, Option<Vec<u8>>>;

/// `None` if the layers hold more than the model knows, or put something below a file.
pub fn unpack(layers: &[Layer]) -> Option<Files> {
    let mut files = Files::new();
    for layer in layers {
        let entries = layer.is_sound().then_some(&layer.entries)?;
        // A reader cannot know that a later whiteout will clear the way.
        let mut unhidden = files.clone();
        // Wherever a whiteout stands in its layer, it hides only what the lower layers have.
        entries.iter().for_each(|entry| hide(&mut files, entry));
        for entry in entries {
            add(&mut files, entry)?;
            add(&mut unhidden, entry)?;
        }
    }
    Some(files)
}

fn hide(files: &mut Files, entry: &Entry) {
    let folder = folder_of(entry);
    match entry.kind {
        Kind::Whiteout => remove(files, &folder.join(entry.name.text())),
        Kind::Opaque => files.retain(|path, _| *path == folder || !path.starts_with(&folder)),
        _ => {}
    }
}

fn add(files: &mut Files, entry: &Entry) -> Option<()> {
    let content = match &entry.kind {
        Kind::File(data) => Some(data.clone()),
        Kind::Sparse(_, hole, data) => Some([&vec![0; (*hole).into()], &data[..]].concat()),
        Kind::Folder | Kind::Opaque => None,
        Kind::Whiteout => return Some(()),
        Kind::Symlink(_) | Kind::HardLink(_) | Kind::Device(..) => return None,
    };
    let folder = folder_of(entry);
    for parent in folder.ancestors().filter(|parent| !parent.as_os_str().is_empty()) {
        files.entry(parent.to_owned()).or_default().is_none().then_some(())?;
    }
    if !matches!(entry.kind, Kind::Opaque) {
        let path = folder.join(entry.name.text());
        if content.is_some() {
            remove(files, &path);
        }
        files.insert(path, content);
    }
    Some(())
}

fn remove(files: &mut Files, top: &Path) {
    files.retain(|path, _| !path.starts_with(top));
}

pub fn folder_of(entry: &Entry) -> PathBuf {
    let mut folder = PathBuf::new();
    for step in &entry.folder {
        match step {
            Step::Into(name) => folder.push(name.text()),
            Step::Up => drop(folder.pop()),
            Step::Empty => {}
        }
    }
    folder
}
