//! What a utility may choose of its FUSE mount.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::Result;
use rustix::mount::MountFlags;

use super::VolumeSpec;
use crate::fuse::MAX_READ;
use crate::linux::fuse;

const LONGEST_SUBTYPE: usize = 64;

/// Mounts a new connection, and returns its descriptor. `options` are the utility's wish.
pub fn mount(spec: &VolumeSpec, options: &str, point: &Path) -> Result<OwnedFd> {
    let max_read = spec.is_relayed().then_some(MAX_READ as u32);
    let Allowed { mut flags, subtype, kept } = Allowed::of(options, max_read);
    if spec.restrictions.read_only {
        flags |= MountFlags::RDONLY;
    }
    if spec.restrictions.no_exec {
        flags |= MountFlags::NOEXEC;
    }
    fuse::mount(&spec.mounter, subtype.unwrap_or(&spec.mounter), point, flags, &kept)
}

/// Those of a utility's options that can only restrict, tune or name its own mount.
struct Allowed<'a> {
    flags: MountFlags,
    /// Some utilities look for it in the mount table.
    subtype: Option<&'a str>,
    kept: Vec<String>,
}

impl<'a> Allowed<'a> {
    fn of(options: &'a str, mut max_read: Option<u32>) -> Self {
        let (mut flags, mut subtype, mut kept) =
            (MountFlags::NOSUID | MountFlags::NODEV, None, Vec::new());
        for option in options.split(',') {
            match option.split_once('=').unwrap_or((option, "")) {
                ("ro", "") => flags |= MountFlags::RDONLY,
                ("noexec", "") => flags |= MountFlags::NOEXEC,
                ("noatime", "") => flags |= MountFlags::NOATIME,
                ("sync", "") => flags |= MountFlags::SYNCHRONOUS,
                ("dirsync", "") => flags |= MountFlags::DIRSYNC,
                ("default_permissions", "") => kept.push("default_permissions".to_owned()),
                ("max_read", bytes) => max_read = max_read.into_iter().chain(bytes.parse()).min(),
                ("subtype", name) if is_plain(name) => subtype = Some(name),
                _ => {}
            }
        }
        kept.extend(max_read.map(|bytes| format!("max_read={bytes}")));
        Self { flags, subtype, kept }
    }
}

fn is_plain(name: &str) -> bool {
    (1..=LONGEST_SUBTYPE).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_utility_cannot_loosen_its_mount() {
        let options =
            "suid,dev,ro,fd=0,user_id=5,max_read=4096,max_read=x,blkdev,subtype=a,subtype=a b";
        let Allowed { flags, subtype, kept } = Allowed::of(options, None);
        assert_eq!(flags, MountFlags::NOSUID | MountFlags::NODEV | MountFlags::RDONLY);
        assert_eq!((subtype, kept), (Some("a"), vec!["max_read=4096".to_owned()]));
        assert_eq!(Allowed::of("max_read=131072", Some(8192)).kept, ["max_read=8192"]);
    }
}
