//! A program of the host as the utility.
//!
//! Its supervisor is a process in a mount namespace of its own, which differs from the host's only
//! in what a mounter pod has too: the shim, a file for the device, and the volume's `pod/` folder.

mod enter;
mod launcher;
mod rclone;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::EnvVar;

pub use launcher::{ProcessLauncher, namespace};

use crate::linux::account::Account;
use crate::linux::find_program;
use crate::manifest::mounter::MounterSpec;
use crate::protocol::FUSERMOUNTS;
use crate::{diagnose, report};

/// Stands for the utility's mount point.
const PLACEHOLDER: &[u8] = b"{}";
/// Where libraries look for `fusermount` before they turn to `PATH`.
const BUILT_IN_FOLDERS: [&str; 5] = ["/bin", "/usr/bin", "/usr/local/bin", "/sbin", "/usr/sbin"];

#[derive(Clone)]
pub struct Program {
    words: Vec<OsString>,
    file: PathBuf,
    /// Whom it runs as, if not the caller.
    account: Option<Account>,
    /// It is rclone, and has a cache for writes.
    pub needs_drain: bool,
}

impl Program {
    pub fn new(words: Vec<OsString>, account: Option<Account>, is_read_only: bool) -> Result<Self> {
        let name = Path::new(words.first().context("no program is named")?);
        let file = find_program(name).with_context(|| {
            format!("cannot find a program {name:?} to run; install it, or give its whole path")
        })?;
        ensure!(
            words[1..].iter().any(|word| find_placeholder(word.as_bytes()).is_some()),
            "no argument of {} is {{}}; write that in the place of its mount point",
            name.display()
        );
        let is_named =
            |it: &Path| it.file_name().is_some_and(|it| it.as_bytes().starts_with(b"rclone"));
        let is_rclone = is_named(&file) || file.canonicalize().is_ok_and(|it| is_named(&it));
        let flag = write_back_flag(&words, is_rclone).filter(|_| !is_read_only);
        let needs_drain = flag.is_some() && is_rclone;
        if let Some(flag) = flag.filter(|_| !needs_drain) {
            report::warning(format_args!(
                "with {flag}, a file is stored only some time after its close, and the unmount does \
                 not wait for that; what is left stays in the program's cache"
            ));
        }
        Ok(Self { words, file, account, needs_drain })
    }

    pub fn name(&self) -> String {
        self.file.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Returns the files that it could run in the place of the shim.
    fn fusermounts(&self) -> Vec<PathBuf> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let real = self.file.canonicalize().ok();
        let beside = real.iter().chain([&self.file]).filter_map(|it| Some(it.parent()?.to_owned()));
        let folders = BUILT_IN_FOLDERS.map(PathBuf::from).into_iter();
        let folders = folders.chain(std::env::split_paths(&path)).chain(beside);
        let files = folders.flat_map(|folder| FUSERMOUNTS.map(|name| folder.join(name)));
        let mut files = Vec::from_iter(files.filter_map(|file| file.canonicalize().ok()));
        files.sort();
        files.dedup();
        files
    }
}

/// Does the job that this process was started for by another mountlet, if it was.
pub fn helper_main() -> Option<ExitCode> {
    enter::main().or_else(rclone::main)
}

/// Returns the flag with which a program is known to store a file only after its close.
fn write_back_flag(words: &[OsString], is_rclone: bool) -> Option<&'static str> {
    let text = |word: &OsString| word.to_string_lossy().into_owned();
    let variable =
        |(name, value)| EnvVar { name: text(&name), value: Some(text(&value)), value_from: None };
    let mut command = Vec::from_iter(words.iter().map(text));
    // Only rclone has that flag, whatever a script around it is called.
    if is_rclone || command.iter().any(|word| word.contains("--vfs-cache-mode")) {
        command.insert(0, "rclone".to_owned());
    }
    let env = std::env::vars_os().map(variable).collect();
    diagnose::write_back_flag(&MounterSpec { command, env, ..MounterSpec::default() })
        .map(|it| it.1)
}

fn find_placeholder(word: &[u8]) -> Option<usize> {
    word.windows(PLACEHOLDER.len()).position(|it| it == PLACEHOLDER)
}

/// Fills the mount point in. If an argument is `{}` alone, the others stay, as they may be JSON.
fn with_mount_point(words: &[OsString], point: &OsStr) -> Vec<OsString> {
    let has_whole = words.iter().any(|word| word.as_bytes() == PLACEHOLDER);
    let fill = |word: &OsString| {
        let (mut filled, mut rest) = (Vec::new(), word.as_bytes());
        while let Some(at) = find_placeholder(rest).filter(|_| !has_whole || word == "{}") {
            filled.extend([&rest[..at], point.as_bytes()].concat());
            rest = &rest[at + PLACEHOLDER.len()..];
        }
        OsString::from_vec([&filled, rest].concat())
    };
    words.iter().map(fill).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_within_a_word_counts_only_if_none_stands_alone() {
        for (given, expected) in [
            ("fs --json={} {}", "fs --json={} /m"),
            ("fs --at={} --check={}/a:{}", "fs --at=/m --check=/m/a:/m"),
        ] {
            let words = Vec::from_iter(given.split(' ').map(OsString::from));
            assert_eq!(with_mount_point(&words, "/m".as_ref()).join(" ".as_ref()), expected);
        }
    }
}
