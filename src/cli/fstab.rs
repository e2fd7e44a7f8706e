//! What `mount` and `umount` run for the type `mountlet`. The helpers are links to the binary.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use rustix::mount::UnmountFlags;

use super::{Daemon, run_daemon};
use crate::linux::account::Account;
use crate::linux::mountinfo;
use crate::log::OrLog;
use crate::standalone::{self, Outcome};
use crate::{linux, report};

/// The exit code by which `mount` and `umount` know a failure.
const FAILURE: u8 = 32;
/// With these, `mount` and `umount` change nothing but their own table.
const ONLY_UTAB: [&str; 3] = ["--fake", "--internal-only", "--no-canonicalize"];
/// Options that are for `mount` or systemd, or that say what holds anyway. The kernel sets no
/// access times on FUSE.
const NOT_FOR_MOUNTLET: [&str; 16] = [
    "",
    "defaults",
    "rw",
    "auto",
    "noauto",
    "nofail",
    "_netdev",
    "nouser",
    "nosuid",
    "nodev",
    "exec",
    "async",
    "relatime",
    "noatime",
    "nodiratime",
    "comment",
];
/// Options that are flags of the command, and those flags.
const FLAGS: [(&str, &str); 9] = [
    ("ro", "--read-only"),
    ("noexec", "--no-exec"),
    ("healing", "--healing"),
    ("writes-stored-by", "--writes-stored-by"),
    // `mount` takes `user` for itself.
    ("run-as", "--user"),
    ("start-timeout", "--start-timeout"),
    ("secret", "--secret"),
    ("filename", "--filename"),
    ("root", "--root"),
];

/// Mounts a line of /etc/fstab whose type is mountlet
#[derive(Parser)]
#[command(name = "mount.mountlet")]
struct MountArgs {
    /// A command with {} for its mount point, or a Mounter
    source: String,
    folder: PathBuf,
    #[arg(short, default_value = "")]
    options: String,
    /// Check the line, and mount nothing
    #[arg(short)]
    fake: bool,
    #[command(flatten)]
    ignored: Ignored,
}

/// Unmounts a mount of mountlet, and waits until its utility has stored everything
#[derive(Parser)]
#[command(name = "umount.fuse.mountlet")]
struct UnmountArgs {
    folder: PathBuf,
    /// Unmount it though it is busy, and do not wait
    #[arg(short)]
    lazy: bool,
    /// Fail the calls that it is answering
    #[arg(short)]
    force: bool,
    #[command(flatten)]
    ignored: Ignored,
}

/// What `mount` and `umount` may pass to any helper.
#[derive(clap::Args)]
struct Ignored {
    #[arg(short, hide = true)]
    no_mtab: bool,
    #[arg(short, hide = true)]
    verbose: bool,
    #[arg(short, hide = true)]
    sloppy: bool,
    #[arg(short, hide = true)]
    read_only: bool,
    #[arg(short, hide = true)]
    type_: Option<String>,
}

/// Does a helper's work, if this process was started under a helper's name.
pub fn main() -> Option<ExitCode> {
    let result = match Path::new(&std::env::args_os().next()?).file_name()?.to_str()? {
        // The second is for the type that the mount table has.
        "mount.mountlet" | "mount.fuse.mountlet" => mount(MountArgs::parse()),
        "umount.fuse.mountlet" => unmount(UnmountArgs::parse()),
        _ => return None,
    };
    Some(result.map_err(report::error).map_or(FAILURE.into(), |()| ExitCode::SUCCESS))
}

/// Starts `mountlet mount`, and leaves it running once it is ready.
fn mount(MountArgs { source, folder, options, fake, .. }: MountArgs) -> Result<()> {
    let arguments = arguments(&source, &options)?;
    if fake {
        return Ok(());
    }
    linux::keep_descriptors_from_children();
    let folder = std::path::absolute(folder)?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0("mountlet").arg("mount").arg(&folder).args(arguments);
    // At boot there is no login, and utilities look for their config files in the home folder.
    let account = Account::find(&rustix::process::geteuid().as_raw().to_string())?;
    let path = ("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin".as_ref());
    let usual = account.variables().into_iter().chain([path]);
    command.envs(usual.filter(|(name, _)| std::env::var_os(name).is_none()));
    let started = command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child = started.context("cannot start mountlet")?;
    let mut line = String::new();
    BufReader::new(child.stdout.take().context("no pipe")?).read_line(&mut line)?;
    if line != "ready\n" {
        child.wait()?;
        bail!("{source:?} has not been mounted");
    }
    add_to_utab(&folder, &options).or_warn("have umount wait for the flush");
    Ok(())
}

/// Enters a mount into libmount's own table. Of a folder that is not in there, `umount` learns only
/// the type `fuse`, and so runs no helper.
fn add_to_utab(folder: &Path, options: &str) -> Result<()> {
    let folder = standalone::resolve(folder)?;
    let mount = mountinfo::own()?.into_iter().rfind(|it| it.point == folder);
    let mount = mount.context("it is not mounted")?;
    let mut noted = vec!["x-mountlet"];
    noted.extend(options.split(',').find(|&option| option == "_netdev"));
    // A mount that a utility has made has a type of its own, such as nfs4.
    noted.extend((mount.fs_type != "fuse.mountlet").then_some("helper=fuse.mountlet"));
    let mut command = Command::new("mount");
    command.args(ONLY_UTAB).args(["--types=fuse.mountlet", "--options", &noted.join(",")]);
    let output = command.arg("--source").arg(mount.source).arg("--target").arg(folder).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// `umount` leaves that to a helper that an option has named.
fn remove_from_utab(folder: &Path) -> Result<()> {
    let folder = standalone::resolve(folder)?;
    if !mountinfo::own()?.iter().any(|it| it.point == folder && it.fs_type != "autofs") {
        // `mount` may have added a line of its own, as it finds none with the source in fstab.
        for _ in 0..2 {
            Command::new("umount").args(ONLY_UTAB).arg(&folder).output()?;
        }
    }
    Ok(())
}

/// Returns the arguments of `mountlet mount FOLDER` that say the same as a line's two fields.
fn arguments(source: &str, options: &str) -> Result<Vec<String>> {
    let is_program = source.contains("{}");
    ensure!(
        is_program || !source.contains(' ') || Path::new(source).exists(),
        "{source:?} has no {{}}; write that in the place of the program's mount point"
    );
    let mut arguments = vec![format!("--fstab-source={source}")];
    for option in options.split(',') {
        let name = option.split('=').next().unwrap_or_default();
        if let Some((_, flag)) = FLAGS.iter().find(|(known, _)| *known == name) {
            arguments.push(option.replacen(name, flag, 1));
        } else if name == "remount" {
            bail!("options cannot change while it is mounted; SIGHUP restarts the utility");
        } else if !NOT_FOR_MOUNTLET.contains(&name) && !name.to_lowercase().starts_with("x-") {
            ensure!(
                !is_program && option.contains('=') && !option.starts_with('-'),
                "mountlet has no option {name:?}; remove it, or if it is the program's, put it into its command"
            );
            arguments.push(option.to_owned());
        }
    }
    if is_program {
        let words =
            shlex::split(source).with_context(|| format!("{source:?} leaves a quote open"))?;
        arguments.extend(["--".to_owned()].into_iter().chain(words));
    } else {
        arguments.push(format!("--mounter={source}"));
    }
    Ok(arguments)
}

fn unmount(UnmountArgs { folder, lazy, force, .. }: UnmountArgs) -> Result<()> {
    let mut flags = UnmountFlags::empty();
    flags.set(UnmountFlags::DETACH, lazy);
    flags.set(UnmountFlags::FORCE, force);
    let outcome = run_daemon(Daemon::Mount, standalone::unmount(&folder, flags))?;
    remove_from_utab(&folder).or_debug("remove the mount from utab");
    match outcome {
        Outcome::Stored => Ok(()),
        Outcome::WritesMayBeLost(what) => bail!("{} is unmounted, but {what}", folder.display()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_becomes_the_command_that_says_the_same() {
        for (source, options, expected) in [
            (
                "rclone mount 'my drive:' {}",
                "rw,_netdev,x-systemd.after=a,run-as=media,noexec",
                Ok("--user=media|--no-exec|--|rclone|mount|my drive:|{}"),
            ),
            (
                "squashfs",
                "ro,image=a=b,secret=key=/k",
                Ok("--read-only|image=a=b|--secret=key=/k|--mounter=squashfs"),
            ),
            ("rclone mount a:", "", Err("has no {}")),
            ("rclone mount 'a: {}", "", Err("quote open")),
            ("rclone mount a: {}", "vfs-cache-mode=full", Err("no option \"vfs-cache-mode\"")),
            ("squashfs", "suid", Err("no option \"suid\"")),
            ("squashfs", "remount,ro", Err("cannot change")),
        ] {
            match (arguments(source, options), expected) {
                (Ok(words), Ok(expected)) => assert_eq!(words[1..].join("|"), expected),
                (Err(error), Err(words)) => assert!(error.to_string().contains(words), "{error}"),
                (other, _) => panic!("{source} {options}: {other:?}"),
            }
        }
    }
}
