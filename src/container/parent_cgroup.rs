//! The cgroup that holds the cgroups of a node's containers.
//!
//! Within it, a container's CPU request weighs against other pods, and not against the host's
//! processes. Under systemd it is a scope with `Delegate=yes`, as systemd takes the controllers
//! away from any group that it does not know. Otherwise it lies at the top of each hierarchy.

use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::linux::{cgroup, systemd};
use crate::log::OrLog;
use crate::report;

#[derive(Debug)]
pub struct ParentCgroup {
    /// It is the same for each process that opens the node.
    pub id: String,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Absent,
    /// The runtime makes it.
    AtTop {
        has_weight: bool,
    },
    Scope(Holder),
    Removed,
}

impl ParentCgroup {
    /// Names the group of the node in the folder `dir`.
    pub fn of(dir: &Path) -> Result<Self> {
        let status = dir.metadata().with_context(|| format!("cannot open {}", dir.display()))?;
        // Containers that share a machine may each have a node at this path.
        let hash = Sha256::digest(format!("{dir:?} {} {}", status.dev(), status.ino()));
        Ok(Self { id: hex::encode(&hash[..6]), state: Mutex::default() })
    }

    fn name(&self) -> String {
        format!("mountlet-pods-{}", self.id)
    }

    fn scope(&self) -> String {
        format!("system.slice/{}.scope", self.name())
    }

    /// Gets the group ready for a container, and returns its path. Blocks.
    pub fn prepare(&self) -> Result<String> {
        let mut state = self.state.lock();
        match &mut *state {
            State::Removed => bail!("the node has been removed"),
            State::AtTop { .. } => return Ok(self.name()),
            State::Scope(holder) => {
                if holder.0.try_wait()?.is_none() {
                    return Ok(self.scope());
                }
            }
            State::Absent => {}
        }
        if systemd::is_init() {
            match self.hold_scope() {
                Ok(holder) => {
                    *state = State::Scope(holder);
                    return Ok(self.scope());
                }
                Err(error) => report::warning(error.context(
                    "systemd gives the containers no scope, so their cgroups lie beside its own",
                )),
            }
        }
        cgroup::vacate_top()?;
        *state = State::AtTop { has_weight: false };
        Ok(self.name())
    }

    /// Takes in a process that has to last as the containers do. systemd would end it with the
    /// service that has started it. Blocks.
    pub fn take_in(&self, pid: u32) -> Result<()> {
        if self.prepare()? == self.scope() {
            cgroup::join_parent(&self.scope(), pid)
        } else {
            Ok(())
        }
    }

    /// Gives the group its CPU weight. That waits for a lock of the kernel, so no start waits for it.
    pub fn weigh(&self) {
        let is_due = match &mut *self.state.lock() {
            State::AtTop { has_weight } => !std::mem::replace(has_weight, true),
            _ => false,
        };
        if is_due && cgroup::has_controller("cpu") {
            cgroup::weigh(&self.name()).or_warn("set the CPU weight of the pods");
        }
    }

    fn hold_scope(&self) -> Result<Holder> {
        let properties = [
            "Delegate=yes",
            "TasksMax=infinity",
            // At a shutdown, systemd would signal all containers at once.
            "DefaultDependencies=no",
            &format!("CPUWeight={}", cgroup::weight_of_all_cores()),
        ];
        let mut command = systemd::run(&self.name(), "mountlet's containers", properties);
        let holder = match Holder::start(command.args(["--scope", "--slice=system", "cat"])) {
            // The containers of an earlier process have kept it.
            Err(_) if cgroup::exists(&self.scope()) => Holder::start(&mut Command::new("cat"))?,
            holder => holder?,
        };
        cgroup::join_parent(&self.scope(), holder.0.id())?;
        Ok(holder)
    }

    /// Returns each path that a container's cgroup may have. Earlier releases had no parent.
    pub fn places_of(&self, id: &str) -> impl Iterator<Item = String> {
        let in_scope = systemd::is_booted().then(|| format!("{}/{id}", self.scope()));
        in_scope.into_iter().chain([format!("{}/{id}", self.name()), id.to_owned()])
    }

    /// Removes the group. No container may be running.
    pub fn remove(&self) -> Result<()> {
        // This ends the holder, and systemd removes a scope that has no process.
        *self.state.lock() = State::Removed;
        if systemd::is_booted() {
            cgroup::remove_beside_systemd(&self.scope())?;
        }
        cgroup::remove(&self.name())
    }
}

/// A `cat` that keeps the scope while no container does. It ends with mountlet, whose pipe it reads.
#[derive(Debug)]
struct Holder(Child);

impl Holder {
    /// Returns once `cat` itself runs.
    fn start(command: &mut Command) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let started = command.current_dir("/").process_group(0).spawn();
        let mut holder = Self(started.with_context(|| format!("cannot run {command:?}"))?);
        let Child { stdin: Some(input), stdout: Some(output), stderr: Some(errors), .. } =
            &mut holder.0
        else {
            bail!("it has no pipes")
        };
        if input.write_all(b".").and_then(|()| output.read_exact(&mut [0])).is_err() {
            bail!("{}", std::io::read_to_string(errors)?.trim());
        }
        Ok(holder)
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).or_debug("end the holder of a scope");
    }
}
