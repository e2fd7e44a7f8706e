//! fsGroup.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::PodSpec;
use rustix::fs::{AtFlags, FileType, Gid, Mode};

use crate::linux::{fd_path, walk};

const SETGID_AND_SEARCH: u32 = 0o2110;

#[derive(Clone, Copy, Debug)]
pub struct FsGroup {
    pub gid: u32,
    only_on_root_mismatch: bool,
}

impl FsGroup {
    pub fn of(spec: &PodSpec) -> Option<Self> {
        let security = spec.security_context.as_ref()?;
        let policy = security.fs_group_change_policy.as_deref();
        let gid = u32::try_from(security.fs_group?).ok()?;
        Some(Self { gid, only_on_root_mismatch: policy == Some("OnRootMismatch") })
    }

    /// Drops `fsGroupChangePolicy`, which has no effect on volumes that are made for the pod.
    pub fn always(self) -> Self {
        Self { only_on_root_mismatch: false, ..self }
    }

    pub fn apply(self, top: &Path, read_only: bool) -> Result<()> {
        let file_bits = if read_only { 0o440 } else { 0o660 };
        let folder_bits = file_bits | SETGID_AND_SEARCH;
        let matches = |top: std::fs::Metadata| {
            top.gid() == self.gid && top.mode() & folder_bits == folder_bits
        };
        if self.only_on_root_mismatch && top.metadata().is_ok_and(matches) {
            return Ok(());
        }
        let mut progress = Progress::new(top);
        walk::tree(top, |entry, status| {
            progress.step();
            let bits = match FileType::from_raw_mode(status.st_mode) {
                FileType::Symlink => None,
                FileType::Directory => Some(folder_bits),
                _ => Some(file_bits),
            };
            let chown = status.st_gid != self.gid;
            if chown {
                let gid = Some(Gid::from_raw(self.gid));
                rustix::fs::chownat(entry, "", None, gid, AtFlags::EMPTY_PATH)?;
            }
            // A change of owner clears setuid and setgid, which the kubelet puts back.
            let lost_bits = chown && status.st_mode & 0o6000 != 0;
            if let Some(bits) = bits.filter(|bits| lost_bits || status.st_mode & bits != *bits) {
                rustix::fs::chmod(fd_path(entry), Mode::from_raw_mode(status.st_mode | bits))?;
            }
            Ok(())
        })
        .with_context(|| format!("cannot apply fsGroup {}", self.gid))
    }
}

/// Tells the user why a pod with a large volume is slow to start.
struct Progress<'a> {
    top: &'a Path,
    files: u64,
}

impl<'a> Progress<'a> {
    const EVERY: u64 = 100_000;

    fn new(top: &'a Path) -> Self {
        Self { top, files: 0 }
    }

    fn step(&mut self) {
        self.files += 1;
        if self.files.is_multiple_of(Self::EVERY) {
            let name = self.top.file_name().unwrap_or_default().display();
            crate::report::notice(format_args!(
                "fsGroup: {} files of {name} so far; fsGroupChangePolicy: OnRootMismatch skips this \
                 on later starts",
                self.files
            ));
        }
    }
}
