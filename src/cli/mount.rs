//! `mountlet mount`

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::ValueEnum;

use super::{Daemon, input, run_daemon};
use crate::log::OrLog;
use crate::manifest::mounter::{Healing, WritesStoredBy};
use crate::node::run::OWN_FAILURE;
use crate::report;
use crate::standalone::{self, MounterFiles, Outcome, Request, SecretFile, Utility};

const HELP: &str = "\
Prints `ready` once the mount answers, and stays in the foreground. SIGHUP restarts the utility.
SIGTERM, Ctrl-C and umount end the mount. Exits 0, or 125 if writes may be lost, or 1 for an error.

Examples:
  mountlet mount /mnt/media -- rclone mount remote: {}
  mountlet mount /mnt/docs --mounter mounters/squashfs image=docs.sqfs";

#[derive(clap::Args)]
#[command(after_help = HELP)]
#[command(override_usage = "mountlet mount [OPTIONS] <FOLDER> -- <PROGRAM>...
       mountlet mount [OPTIONS] <FOLDER> --mounter <PATH> [NAME=VALUE]...")]
pub struct Args {
    /// An empty folder
    folder: PathBuf,

    /// The Mounter's parameters
    #[arg(value_name = "NAME=VALUE")]
    parameters: Vec<String>,

    /// A FUSE program of this host and its arguments, with {} for its mount point
    #[arg(last = true, conflicts_with = "mounter")]
    program: Vec<OsString>,

    /// Run this Mounter's image: a file, a folder, or the name of one that the package ships
    #[arg(long, value_name = "PATH")]
    mounter: Option<PathBuf>,

    /// A manifest with ConfigMaps and Secrets for the Mounter; may be repeated
    #[arg(short, long, value_name = "FILE", requires = "mounter", conflicts_with = "program")]
    filename: Vec<PathBuf>,

    /// A file with a value of the Mounter's Secret, or a folder of them; may be repeated
    #[arg(long, value_name = "[KEY=]FILE", requires = "mounter", conflicts_with = "program")]
    secret: Vec<String>,

    /// What applications keep when the utility crashes [default: transparent]
    #[arg(long, value_name = "MODE", ignore_case = true)]
    healing: Option<HealingArg>,

    /// The call after which a write outlasts the utility [default: both an fsync and a close]
    #[arg(long, value_name = "CALL", ignore_case = true)]
    writes_stored_by: Option<StoredByArg>,

    /// Let nobody write to the mount
    #[arg(long)]
    read_only: bool,

    /// Run the utility as this user
    #[arg(long, value_name = "NAME|UID")]
    user: Option<String>,

    /// How long the utility may take to mount
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = input::duration)]
    start_timeout: Duration,

    /// For mount.mountlet: the line's source. The command then leaves its caller once it is ready.
    #[arg(long, hide = true)]
    fstab_source: Option<String>,

    /// For mount.mountlet
    #[arg(long, hide = true)]
    no_exec: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum HealingArg {
    /// Open files, working directories, mappings and locks
    Transparent,
    /// Only paths, at no cost in speed
    Remount,
}

#[derive(Clone, Copy, ValueEnum)]
enum StoredByArg {
    Write,
    Fsync,
    Close,
}

pub fn run(root: &Path, args: Args) -> Result<ExitCode> {
    let (path, is_detached) = (args.folder.clone(), args.fstab_source.is_some());
    let request = args.into_request(root)?;
    if is_detached {
        rustix::process::setsid().or_debug("leave the caller's session");
    }
    let on_ready = || {
        if is_detached {
            log_to_syslog().or_warn("turn to the system's log");
        }
    };
    Ok(match run_daemon(Daemon::Mount, standalone::mount(request, on_ready))? {
        Outcome::Stored => ExitCode::SUCCESS,
        Outcome::WritesMayBeLost(_) => {
            report::error(format_args!(
                "{} is unmounted, but could not be flushed",
                path.display()
            ));
            OWN_FAILURE.into()
        }
    })
}

impl Args {
    fn into_request(self, root: &Path) -> Result<Request> {
        let utility = match self.mounter {
            Some(mounter) => Utility::Mounter(MounterFiles {
                mounter,
                more: self.filename,
                parameters: self
                    .parameters
                    .iter()
                    .map(|it| parameter(it))
                    .collect::<Result<_>>()?,
                secrets: self.secret.iter().map(|it| secret_file(it)).collect(),
            }),
            None if self.program.is_empty() || !self.parameters.is_empty() => bail!(
                "name a program after --, as in `mountlet mount /mnt/media -- rclone mount remote: \
                 {{}}`, or a Mounter with --mounter"
            ),
            None => Utility::Program(self.program),
        };
        Ok(Request {
            path: self.folder,
            utility,
            healing: self.healing.map(|mode| match mode {
                HealingArg::Transparent => Healing::Transparent,
                HealingArg::Remount => Healing::Remount,
            }),
            writes_stored_by: self.writes_stored_by.map(|call| match call {
                StoredByArg::Write => WritesStoredBy::Write,
                StoredByArg::Fsync => WritesStoredBy::Fsync,
                StoredByArg::Close => WritesStoredBy::Close,
            }),
            read_only: self.read_only,
            no_exec: self.no_exec,
            user: self.user,
            start_timeout: self.start_timeout,
            source: self.fstab_source,
            root: root.to_owned(),
        })
    }
}

fn parameter(word: &str) -> Result<(String, String)> {
    match word.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => bail!("{word:?} is not a parameter; write NAME=VALUE"),
    }
}

fn secret_file(word: &str) -> SecretFile {
    match word.split_once('=').filter(|(key, _)| !key.contains('/')) {
        Some((key, path)) => SecretFile { key: Some(key.to_owned()), path: path.into() },
        None => SecretFile { key: None, path: word.into() },
    }
}

/// Lets go of stdout and stderr, for whose end the caller of `mount` may be waiting.
fn log_to_syslog() -> Result<()> {
    let mut logger = Command::new("logger");
    logger.args(["--tag", "mountlet", "--priority", "daemon.notice"]).stdin(Stdio::piped());
    let logger = logger.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let log = match logger.ok().and_then(|logger| logger.stdin) {
        Some(pipe) => OwnedFd::from(pipe),
        None => File::options().write(true).open("/dev/null")?.into(),
    };
    rustix::stdio::dup2_stdout(&log)?;
    Ok(rustix::stdio::dup2_stderr(&log)?)
}
