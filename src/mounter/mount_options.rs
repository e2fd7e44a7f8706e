//! What a utility may choose of its FUSE mount.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::mount::MountFlags;

use super::{Access, VolumeSpec};
use crate::fuse::MAX_READ;
use crate::linux::fuse;

const LONGEST_SUBTYPE: usize = 64;
/// That of a relay's connection on a user's folder. It makes `umount` call mountlet's helper.
const OWN_SUBTYPE: &str = "mountlet";
const FLAGS: [(&str, MountFlags); 5] = [
    ("ro", MountFlags::RDONLY),
    ("noexec", MountFlags::NOEXEC),
    ("noatime", MountFlags::NOATIME),
    ("sync", MountFlags::SYNCHRONOUS),
    ("dirsync", MountFlags::DIRSYNC),
];

/// Mounts a new connection for consumers, and returns its descriptor. `options` are the utility's
/// wish.
pub fn mount(spec: &VolumeSpec, options: &str, point: &Path) -> Result<OwnedFd> {
    ensure!(
        spec.is_relayed() || only_user(spec, options).is_none(),
        "only a relay can keep a mount to its user and root; give the utility --allow-other or \
         -o allow_other, or use --healing transparent"
    );
    let Allowed { flags, subtype, kept } = Allowed::for_consumers(spec, options);
    fuse::mount(spec.source(), subtype.unwrap_or(&spec.mounter), point, flags, &kept)
}

/// As [`mount`], for the connection that only a relayed utility sees.
pub fn mount_own(spec: &VolumeSpec, options: &str, point: &Path) -> Result<OwnedFd> {
    let Allowed { flags, subtype, kept } = Allowed::in_volume(spec, options);
    fuse::mount(&spec.mounter, subtype.unwrap_or(&spec.mounter), point, flags, &kept)
}

/// Returns the options with which `fusermount3` makes the same mount as [`mount`].
pub fn for_fusermount(spec: &VolumeSpec, options: &str) -> String {
    let Allowed { flags, subtype, mut kept } = Allowed::for_consumers(spec, options);
    kept.extend(FLAGS.iter().filter(|(_, flag)| flags.contains(*flag)).map(|it| it.0.to_owned()));
    kept.extend(subtype.map(|name| format!("subtype={name}")));
    kept.push(format!("fsname={}", spec.source().replace('\\', "\\\\").replace(',', "\\,")));
    kept.join(",")
}

/// Returns the only user beside root who may use the mount, if the kernel cannot see to that.
pub fn only_user(spec: &VolumeSpec, options: &str) -> Option<u32> {
    let is_closed = spec.mount_point.as_ref().is_some_and(|it| it.access == Access::UserAndRoot);
    (is_closed && !options.split(',').any(|it| it == "allow_other")).then_some(spec.user)
}

/// Those of a utility's options that can only restrict, tune or name its own mount.
struct Allowed<'a> {
    flags: MountFlags,
    /// Some utilities look for it in the mount table.
    subtype: Option<&'a str>,
    kept: Vec<String>,
}

impl<'a> Allowed<'a> {
    fn for_consumers(spec: &VolumeSpec, options: &'a str) -> Self {
        let mut allowed = Self::in_volume(spec, options);
        if spec.mount_point.is_some() && spec.is_relayed() {
            allowed.subtype = Some(OWN_SUBTYPE);
        }
        allowed
    }

    fn in_volume(spec: &VolumeSpec, options: &'a str) -> Self {
        let access = spec.mount_point.as_ref().map_or(Access::Everybody, |it| it.access);
        let mut allowed = Self::of(options, spec.is_relayed().then_some(MAX_READ as u32), access);
        if spec.restrictions.read_only {
            allowed.flags |= MountFlags::RDONLY;
        }
        if spec.restrictions.no_exec {
            allowed.flags |= MountFlags::NOEXEC;
        }
        allowed
    }

    fn of(options: &'a str, mut max_read: Option<u32>, mut access: Access) -> Self {
        let (mut flags, mut subtype) = (MountFlags::NOSUID | MountFlags::NODEV, None);
        let mut checks_modes = false;
        for option in options.split(',') {
            flags.extend(FLAGS.iter().filter(|(name, _)| *name == option).map(|it| it.1));
            match option.split_once('=').unwrap_or((option, "")) {
                ("allow_other", "") => access = Access::Everybody,
                ("default_permissions", "") => checks_modes = true,
                ("max_read", bytes) => max_read = max_read.into_iter().chain(bytes.parse()).min(),
                ("subtype", name) if is_plain(name) => subtype = Some(name),
                _ => {}
            }
        }
        let kept = [
            (access != Access::Owner).then(|| "allow_other".to_owned()),
            checks_modes.then(|| "default_permissions".to_owned()),
            max_read.map(|bytes| format!("max_read={bytes}")),
        ];
        Self { flags, subtype, kept: kept.into_iter().flatten().collect() }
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
        let Allowed { flags, subtype, kept } = Allowed::of(options, None, Access::Owner);
        assert_eq!(flags, MountFlags::NOSUID | MountFlags::NODEV | MountFlags::RDONLY);
        assert_eq!((subtype, kept), (Some("a"), vec!["max_read=4096".to_owned()]));
        assert_eq!(
            Allowed::of("max_read=131072", Some(8192), Access::Owner).kept,
            ["max_read=8192"]
        );
    }

    #[test]
    fn other_users_get_in_if_the_utility_or_the_host_says_so() {
        for (options, access, expected) in [
            ("rw", Access::Owner, ""),
            ("allow_other", Access::Owner, "allow_other"),
            ("rw", Access::UserAndRoot, "allow_other"),
            ("default_permissions", Access::Everybody, "allow_other,default_permissions"),
        ] {
            assert_eq!(Allowed::of(options, None, access).kept.join(","), expected);
        }
    }
}
