//! A table that the kernel could write is read exactly, and no line of any other is passed over.

#![no_main]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use arbitrary::{Arbitrary, Unstructured};
use mountlet::internal::linux::mountinfo::{self, Mount};
use mountlet::internal::linux::{DeviceId, restriction};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(table) = mountinfo::parse(bytes) {
        let lines = bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        assert_eq!(table.len(), lines.count());
        survives_the_kernel(&table);
    }
    let lines = Vec::<Line>::arbitrary_take_rest(Unstructured::new(bytes)).unwrap_or_default();
    survives_the_kernel(&Vec::from_iter(lines.into_iter().map(Mount::from)));
});

fn survives_the_kernel(table: &[Mount]) {
    let text: Vec<u8> = table.iter().flat_map(as_the_kernel_writes).collect();
    // Paths are equal even if their slashes differ, but their `Debug` texts are not.
    assert_eq!(format!("{:?}", mountinfo::parse(&text).unwrap()), format!("{table:?}"));
}

fn as_the_kernel_writes(mount: &Mount) -> Vec<u8> {
    let Mount { id, parent, device: DeviceId { major, minor }, .. } = mount;
    let mut fields = vec![
        format!("{id} {parent} {major}:{minor}").into_bytes(),
        escape(&mount.root),
        escape(&mount.point),
        Vec::from_iter(restriction::names(mount.restrictions).chain(["relatime"])).join(",").into(),
    ];
    fields.extend(mount.shared.map(|group| format!("shared:{group}").into()));
    fields.extend(mount.master.map(|group| format!("master:{group} propagate_from:1").into()));
    fields.extend(mount.unbindable.then(|| "unbindable".into()));
    // The file system's own `ro` says nothing about the mount.
    fields.extend(["-".into(), escape(&mount.fs_type), escape(&mount.source), "ro\n".into()]);
    fields.join(&b' ')
}

fn escape(text: impl AsRef<OsStr>) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b' ' | b'\t' | b'\n' | b'\\' | b'#' => format!("\\{byte:03o}").into_bytes(),
        _ => vec![byte],
    };
    text.as_ref().as_bytes().iter().flat_map(escape).collect()
}

#[derive(Arbitrary)]
struct Line<'a> {
    ids: [u64; 2],
    device: (u32, u32),
    names: [&'a [u8]; 3],
    flags: [bool; 3],
    groups: [Option<u64>; 2],
    fs_type: String,
}

impl From<Line<'_>> for Mount {
    fn from(line: Line<'_>) -> Self {
        let Line {
            ids: [id, parent],
            device: (major, minor),
            groups: [shared, master],
            fs_type,
            ..
        } = line;
        let [read_only, no_exec, unbindable] = line.flags;
        let options =
            [if read_only { "ro" } else { "rw,nosuid" }, if no_exec { ",noexec" } else { "" }];
        let [root, point, source] = line.names.map(|name| OsStr::from_bytes(name).to_owned());
        let (root, point) = (root.into(), point.into());
        Self {
            id,
            parent,
            device: DeviceId { major, minor },
            root,
            point,
            restrictions: restriction::parse(options.concat().as_bytes()),
            shared,
            master,
            unbindable,
            fs_type,
            source,
        }
    }
}
