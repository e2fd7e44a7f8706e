//! Whatever layers hold, nothing outside their tree changes, and nothing in it speaks to overlayfs.
//! Sound layers without links unpack to what the OCI image specification says.

#![no_main]

mod input;
mod jail;
mod model;

use std::fs::{self, Metadata};
use std::io::BufReader;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use mountlet_fuzz::image::tree::Tree;
use mountlet_fuzz::image::unpack;

use crate::input::Layer;
use crate::jail::TREE;

libfuzzer_sys::fuzz_target!(init: jail::enter(), |input: (u8, Vec<Layer>)| {
    let (buffer_size, layers) = (usize::from(input.0) * 8 + 1, input.1);
    let (outside, tree) = (jail::outside(), Tree::open(TREE.as_ref()).unwrap());
    let result = layers.iter().try_for_each(|layer| {
        unpack::apply(&tree, BufReader::with_capacity(buffer_size, &layer.tar()[..]))
    });
    assert_eq!(jail::outside(), outside);

    let found = list(TREE.as_ref());
    for (path, status) in &found {
        assert!(!status.file_type().is_char_device() || status.rdev() != 0, "{path:?} is a whiteout");
        let mut names = vec![0; 1 << 16];
        let length = rustix::fs::llistxattr(path, &mut names).unwrap();
        for name in names[..length].split(|byte| *byte == 0) {
            assert!(!name.starts_with(b"trusted.overlay.") && !name.starts_with(b"user.overlay."));
        }
    }
    if let Some(expected) = model::unpack(&layers) {
        result.unwrap();
        let describe = |(path, status): &(PathBuf, Metadata)| {
            let content = status.is_file().then(|| fs::read(path).unwrap());
            (path.strip_prefix(TREE).unwrap().to_owned(), content)
        };
        assert_eq!(found.iter().map(describe).collect::<model::Files>(), expected);
    }
    for (path, status) in found.iter().rev() {
        if status.is_dir() { fs::remove_dir(path) } else { fs::remove_file(path) }.unwrap();
    }
});

/// All that is below a folder. Each folder comes before what it holds.
fn list(folder: &Path) -> Vec<(PathBuf, Metadata)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (path, status) = (entry.path(), entry.metadata().unwrap());
        let below = if status.is_dir() { list(&path) } else { Vec::new() };
        found.push((path, status));
        found.extend(below);
    }
    found
}
