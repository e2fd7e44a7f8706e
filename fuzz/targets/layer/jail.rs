//! A scratch root for the whole process, so that an escape from the tree meets only canaries.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use mountlet::internal::linux::mount;
use rustix::mount::MountFlags;
use rustix::thread::UnshareFlags;

pub const TREE: &str = "/tree";
/// These have the names that entries have, so `/a` and `../b/a` would hit them.
const CANARIES: [&str; 2] = ["/a", "/b/a"];

/// Of the machine, only the working directory stays in sight, for libFuzzer's files.
pub fn enter() {
    // SAFETY: the table of descriptors is not among what is unshared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.expect("this target needs root");
    mount::set_propagation("/".as_ref(), mount::RPRIVATE).unwrap();
    let root = Path::new("/dev/shm");
    mount::new("tmpfs", root, MountFlags::NODEV, b"size=64m").unwrap();
    for (source, target) in [(".", "libfuzzer"), ("/proc/self/fd", "proc/self/fd")] {
        fs::create_dir_all(root.join(target)).unwrap();
        mount::bind(source.as_ref(), &root.join(target)).unwrap();
    }
    std::os::unix::fs::chroot(root).unwrap();
    std::env::set_current_dir("/libfuzzer").unwrap();
    for folder in [TREE, "/b"] {
        fs::create_dir(folder).unwrap();
    }
    for canary in CANARIES {
        fs::write(canary, "canary").unwrap();
    }
}

/// Differs after any change to the canaries or their folders, and to the top folder's rights.
pub fn outside() -> Vec<String> {
    let describe = |path| {
        let status = fs::symlink_metadata(path).unwrap();
        let rights = (status.ino(), status.mode(), status.uid(), status.gid());
        let changed = (path != TREE).then(|| (status.ctime(), status.ctime_nsec(), status.size()));
        format!("{path} {rights:?} {changed:?}")
    };
    ["/", "/b", TREE].into_iter().chain(CANARIES).map(describe).collect()
}
