//! Whatever layers hold, nothing outside their tree changes, and nothing in it speaks to overlayfs.
//! Sound layers without links unpack to what the OCI image specification says.

#![no_main]

mod input;
mod jail;
mod model;

use std::fs::{self, File, Metadata};
use std::io::{BufReader, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use mountlet::internal::image::tree::Tree;
use mountlet::internal::image::unpack;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::input::{Input, Kind, Layer};
use crate::jail::TREE;

libfuzzer_sys::fuzz_target!(init: jail::enter(), |input: Input| {
    let (buffer_size, layers) = (usize::from(input.buffer_size) * 8 + 1, input.layers);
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
    if let (Ok(()), Some(layer)) = (&result, layers.last()) {
        the_kernel_finds_the_last_file(layer);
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

/// Symlinks have to lead the unpacker where they will lead a container.
fn the_kernel_finds_the_last_file(layer: &Layer) {
    let Some(entry) = layer.entries.last().filter(|_| layer.is_sound()) else { return };
    let Kind::File(content) = &entry.kind else { return };
    let (top, path) = (File::open(TREE).unwrap(), model::folder_of(entry).join(entry.name.text()));
    let open =
        || rustix::fs::openat2(&top, &path, OFlags::RDONLY, Mode::empty(), ResolveFlags::IN_ROOT);
    // A mount or a rename anywhere on the machine interrupts such a lookup.
    match std::iter::repeat_with(open).find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap()
    {
        // The file has replaced a step on its own way.
        Err(Errno::NOTDIR) => {}
        opened => {
            let mut found = Vec::new();
            File::from(opened.unwrap()).read_to_end(&mut found).unwrap();
            assert_eq!(found, *content);
        }
    }
}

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
