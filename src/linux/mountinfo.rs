//! The mount table, read as bytes: a path need not be UTF-8.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result};
use rustix::mount::MountAttrFlags;

use super::{DeviceId, restriction};

/// One line of `/proc/PID/mountinfo`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub id: u64,
    pub parent: u64,
    pub device: DeviceId,
    /// The folder of the file system that this mount shows.
    pub root: PathBuf,
    pub point: PathBuf,
    pub restrictions: MountAttrFlags,
    /// The peer group that it sends events to, and receives them from.
    pub shared: Option<u64>,
    /// The peer group that it only receives from.
    pub master: Option<u64>,
    pub unbindable: bool,
    pub fs_type: String,
    pub source: OsString,
}

impl Mount {
    pub fn is_read_only(&self) -> bool {
        self.restrictions.contains(MountAttrFlags::MOUNT_ATTR_RDONLY)
    }
}

/// The calling thread's mount table. Its cost grows with the host, so keep it off a pod's start.
pub fn own() -> Result<Vec<Mount>> {
    read(Path::new("/proc/thread-self/mountinfo"))
}

/// Whether any process on the machine sees a mount that is `wanted`.
pub fn any_process_has(wanted: impl Fn(&Mount) -> bool) -> bool {
    let mut seen = std::collections::HashSet::new();
    let processes =
        std::fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    processes
        .filter(|process| process.join("ns/mnt").read_link().is_ok_and(|name| seen.insert(name)))
        .any(|process| {
            read(&process.join("mountinfo")).is_ok_and(|table| table.iter().any(&wanted))
        })
}

pub fn read(file: &Path) -> Result<Vec<Mount>> {
    let table = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    parse(&table).with_context(|| format!("cannot parse {}", file.display()))
}

pub fn parse(table: &[u8]) -> Result<Vec<Mount>> {
    let lines = table.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
    lines
        .map(|line| parse_line(line).with_context(|| format!("bad line {}", line.escape_ascii())))
        .collect()
}

/// Returns the file systems of a table, at a fraction of the cost of [`parse`].
pub fn devices(table: &[u8]) -> impl Iterator<Item = DeviceId> {
    let lines = table.split(|&byte| byte == b'\n');
    lines.filter_map(|line| device(line.split(|&byte| byte == b' ').nth(2)?))
}

fn device(field: &[u8]) -> Option<DeviceId> {
    let (major, minor) = str::from_utf8(field).ok()?.split_once(':')?;
    Some(DeviceId { major: major.parse().ok()?, minor: minor.parse().ok()? })
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|&byte| byte == b' ');
    let (id, parent) = (number(fields.next()?)?, number(fields.next()?)?);
    let device = device(fields.next()?)?;
    let (root, point) = (unescape(fields.next()?).into(), unescape(fields.next()?).into());
    let options = fields.next()?;
    let tags: Vec<&[u8]> = fields.by_ref().take_while(|&field| field != b"-").collect();
    let group = |prefix: &[u8]| tags.iter().find_map(|tag| number(tag.strip_prefix(prefix)?));
    Some(Mount {
        id,
        parent,
        device,
        root,
        point,
        restrictions: restriction::parse(options),
        shared: group(b"shared:"),
        master: group(b"master:"),
        unbindable: tags.contains(&&b"unbindable"[..]),
        fs_type: unescape(fields.next()?).to_string_lossy().into_owned(),
        source: unescape(fields.next()?),
    })
}

fn number<T: FromStr>(field: &[u8]) -> Option<T> {
    str::from_utf8(field).ok()?.parse().ok()
}

/// Decodes a field of the table. The kernel writes a space, tab, newline or backslash as a
/// backslash and three octal digits.
fn unescape(mut field: &[u8]) -> OsString {
    if !field.contains(&b'\\') {
        return OsString::from_vec(field.to_vec());
    }
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', rest @ ..] => {
                bytes.push((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes),
        };
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_every_field() {
        let line = b"36 35 98:0 /a /mnt\\040x ro,noexec shared:7 master:1 - fuse.sshfs  rw\n";
        let expected = Mount {
            id: 36,
            parent: 35,
            device: DeviceId { major: 98, minor: 0 },
            root: "/a".into(),
            point: "/mnt x".into(),
            restrictions: MountAttrFlags::MOUNT_ATTR_RDONLY | MountAttrFlags::MOUNT_ATTR_NOEXEC,
            shared: Some(7),
            master: Some(1),
            unbindable: false,
            fs_type: "fuse.sshfs".into(),
            source: "".into(),
        };
        assert_eq!(parse(line).unwrap(), [expected]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_path_survives_the_kernels_escaping(name in prop::collection::vec(1u8.., 1..40)) {
            let mut line = b"1 1 0:1 / /".to_vec();
            for &byte in &name {
                match byte {
                    b' ' | b'\t' | b'\n' | b'\\' => line.extend(format!("\\{byte:03o}").bytes()),
                    _ => line.push(byte),
                }
            }
            line.extend(b" rw - tmpfs t rw\n");
            let table = parse(&line).unwrap();
            prop_assert_eq!(&table[0].point.as_os_str().as_bytes()[1..], name);
        }

        #[test]
        fn a_line_cut_before_its_source_is_an_error(length in 1usize..34) {
            let line = b"36 35 98:0 / /mnt rw shared:7 - xfs /dev/sda rw";
            prop_assert!(parse(&line[..length]).is_err());
        }
    }
}
