//! The step from a new process to the supervisor. It is a program of its own, as only a process
//! with one thread can enter a user namespace.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use super::launcher::{OUTPUT, PLACEHOLDER};
use crate::linux::account::Account;
use crate::linux::namespace::{self, Namespace};
use crate::linux::process::Process;
use crate::linux::{self, apparmor, lock, mount};
use crate::mounter::{FUSERMOUNT, OUT};
use crate::protocol::DEVICE;
use crate::standalone::place::Place;

/// The name under which mountlet is this program. Its arguments are an [`Entry`] and a command, and
/// its stdin is the file to lock.
pub(super) const PROGRAM: &str = "mountlet-enter";
/// Ubuntu's AppArmor confines whatever runs from here.
const CONFINED: &str = "/usr/bin/fusermount3";

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub place: OsString,
    /// The files that the shim is to cover.
    pub fusermounts: Vec<OsString>,
    pub account: Option<Account>,
}

/// Becomes the supervisor, if this process was started for that.
pub fn main() -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    let entry = arguments.next().filter(|it| it == PROGRAM).and(arguments.next())?;
    let entry = serde_json::from_str(entry.to_str()?).ok()?;
    let mut command = Command::new(arguments.next()?);
    let errors = io::stderr().as_fd().try_clone_to_owned().ok()?;
    let Err(error) = enter(entry, command.args(arguments));
    // Its reader has been killed otherwise.
    let _ = write!(fs::File::from(errors), "{error:#}");
    Some(ExitCode::FAILURE)
}

fn enter(entry: Entry, supervisor: &mut Command) -> Result<Infallible> {
    let place = Place::at(entry.place.into());
    rustix::process::setsid()?;
    linux::keep_descriptors_from_children();
    ensure!(lock::try_take(io::stdin())?, "an earlier supervisor still runs");
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    supervisor.stderr(rustix::fs::open(place.path().join(OUTPUT), flags, Mode::empty())?);

    let is_root = rustix::process::geteuid().is_root();
    let entered = if is_root { Ok(()) } else { namespace::unshare_user() };
    let entered = entered.and_then(|()| Namespace::Mount.unshare());
    entered.and_then(|()| mount::set_propagation("/".as_ref(), mount::RSLAVE)).context(if is_root {
        "mountlet cannot mount here; inside a container it needs --privileged"
    } else {
        "a mount without root needs user namespaces; see the settings user.max_user_namespaces, \
         kernel.unprivileged_userns_clone and kernel.apparmor_restrict_unprivileged_userns, or use sudo"
    })?;
    rustix::io::write(io::stdin(), Process::own().namespace_link("mnt")?.to_string().as_bytes())?;
    cover_files(&place, &entry.fusermounts)?;

    // A library turns to `fusermount` only if it may not mount by itself.
    rustix::thread::remove_capability_from_bounding_set(CapabilitySet::SYS_ADMIN)?;
    let mut capabilities = rustix::thread::capabilities(None)?;
    capabilities.inheritable.remove(CapabilitySet::SYS_ADMIN);
    rustix::thread::set_capabilities(None, capabilities)?;
    entry.account.iter().try_for_each(Account::assume)?;
    let error = supervisor.exec();
    Err(error).with_context(|| format!("cannot run a program in {}", place.top().display()))
}

/// Makes the mounts by which the namespace differs from the host's.
fn cover_files(place: &Place, fusermounts: &[OsString]) -> Result<()> {
    let (folder, device) = (place.folder(), Path::new(DEVICE));
    ensure!(device.exists(), "there is no {DEVICE}; run `modprobe fuse`");
    mount::bind(&place.path().join(PLACEHOLDER), device)?;
    let (pod_dir, is_confined) = (folder.pod_dir(), apparmor::may_have_profile("fusermount3"));
    for file in fusermounts {
        // Past one that cannot be run, a library finds the shim on `PATH`.
        let is_null = is_confined && file == CONFINED;
        let cover = if is_null { "/dev/null".into() } else { pod_dir.join(FUSERMOUNT) };
        mount::bind(&cover, file.as_ref())?;
    }
    mount::bind(&folder.path().join(OUT), &pod_dir.join(OUT))?;
    mount::rbind(&pod_dir, place.top())
}
