//! The flags by which a mount restricts its users. A bind has those of its source, but a runtime
//! that sets any flag clears the rest.

use rustix::mount::MountAttrFlags;

const NAMES: [(&str, MountAttrFlags); 5] = [
    ("ro", MountAttrFlags::MOUNT_ATTR_RDONLY),
    ("nosuid", MountAttrFlags::MOUNT_ATTR_NOSUID),
    ("nodev", MountAttrFlags::MOUNT_ATTR_NODEV),
    ("noexec", MountAttrFlags::MOUNT_ATTR_NOEXEC),
    ("nosymfollow", MountAttrFlags::MOUNT_ATTR_NOSYMFOLLOW),
];

/// Returns the restrictions among a mount's options, as the mount table has them.
pub fn parse(options: &[u8]) -> MountAttrFlags {
    let flag = |option: &[u8]| NAMES.iter().find(|(name, _)| name.as_bytes() == option);
    options.split(|&byte| byte == b',').filter_map(flag).map(|(_, flag)| *flag).collect()
}

/// Returns the options that set the restrictions among `flags`.
pub fn names(flags: MountAttrFlags) -> impl Iterator<Item = &'static str> {
    NAMES.into_iter().filter(move |(_, flag)| flags.contains(*flag)).map(|(name, _)| name)
}
