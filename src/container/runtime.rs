//! The OCI runtime: which one, and whether it works here.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::linux::{self, cgroup, remove};
use crate::state::{self, Keep};

/// The runtimes to look for, fastest first.
const KNOWN: [&str; 2] = ["crun", "runc"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Runtime {
    pub program: PathBuf,
}

/// The result of a trial, which holds as long as its circumstances do.
#[derive(Serialize, Deserialize)]
struct Verdict {
    circumstances: String,
    runtime: Runtime,
}

impl Runtime {
    /// The runtime of this name or path.
    pub fn named(name: &Path) -> Result<Self> {
        let program = linux::find_program(name).with_context(|| {
            format!("there is no runtime {}; install it, or leave out --runtime", name.display())
        })?;
        Ok(Self { program })
    }

    /// The runtimes that are installed, fastest first.
    pub fn installed() -> Result<Vec<Self>> {
        let found: Vec<_> =
            KNOWN.iter().filter_map(|name| Self::named(name.as_ref()).ok()).collect();
        ensure!(
            !found.is_empty(),
            "no container runtime is installed; install runc or crun (apt-get install runc), \
             or name one with --runtime"
        );
        Ok(found)
    }

    /// The first of `candidates` that can start a container. The answer is kept in `memo`, since a
    /// trial costs as much as a whole run.
    pub fn choose(candidates: &[Self], memo: &Path, shim: &Path, scratch: &Path) -> Result<Self> {
        if let [only] = candidates {
            return Ok(only.clone());
        }
        let circumstances = circumstances(candidates);
        // A memo that cannot be read is only made again.
        let known = state::record::read::<Verdict>(memo, "remove it").ok().flatten();
        if let Some(verdict) = known.filter(|verdict| verdict.circumstances == circumstances) {
            return Ok(verdict.runtime);
        }
        let mut failures = String::new();
        for runtime in candidates {
            match runtime.trial(shim, scratch) {
                Ok(()) => {
                    let verdict = Verdict { circumstances, runtime: runtime.clone() };
                    state::record::write(memo, &verdict, Keep::Crash)?;
                    return Ok(verdict.runtime);
                }
                Err(error) => failures += &format!("\n  {error:#}"),
            }
        }
        bail!("no container runtime works on this machine:{failures}")
    }

    /// Runs a container that holds only the embedded program, in the new folder `bundle`.
    pub fn trial(&self, shim: &Path, bundle: &Path) -> Result<()> {
        let id = format!("mountlet-trial-{}", uuid::Uuid::new_v4().simple());
        let config = json!({
            "ociVersion": "1.0.2",
            "root": {"path": "rootfs"},
            "process": {"args": ["/shim", "true"], "cwd": "/", "user": {"uid": 0, "gid": 0}},
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
                {"destination": "/shim", "type": "bind", "source": shim, "options": ["bind", "ro"]},
            ],
            "linux": {
                "namespaces": [{"type": "mount"}, {"type": "pid"}],
                "cgroupsPath": format!("/{id}"),
                "resources": {"devices": [{"allow": false, "access": "rwm"}]},
            },
        });
        cgroup::vacate_top()?;
        state::create_private_dir(&bundle.join("rootfs"))?;
        fs::write(bundle.join("config.json"), config.to_string())?;
        let mut command = self.command(bundle);
        let output = command.args(["run", &id]).current_dir(bundle).stdin(Stdio::null()).output();
        cgroup::remove(&id)?;
        remove::tree(bundle)?;
        let output = output.with_context(|| format!("cannot run {}", self.program.display()))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        let cure = if cgroup::is_hybrid() && self.is_crun() {
            "runc works on hybrid cgroups, as this machine has (apt-get install runc)"
        } else {
            "choose another with --runtime. Inside a container, mountlet needs --privileged"
        };
        ensure!(
            output.status.success(),
            "{} cannot start a container here ({}); {cure}",
            self.program.display(),
            complaint.trim()
        );
        Ok(())
    }

    pub(super) fn is_crun(&self) -> bool {
        self.program.ends_with("crun")
    }

    /// Returns the start of a command line for the runtime. Each container has a state folder of
    /// its own, so that removing it is all the clean-up.
    pub(super) fn command(&self, bundle: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("--root").arg(bundle.join("state")).env_remove("NOTIFY_SOCKET");
        command
    }
}

fn circumstances(candidates: &[Runtime]) -> String {
    let changed = |runtime: &Runtime| fs::metadata(&runtime.program).map_or(0, |file| file.ctime());
    let programs: Vec<_> = candidates.iter().map(|each| (&each.program, changed(each))).collect();
    format!("{programs:?}, boot {}, cgroup v2 {}", linux::boot_id(), cgroup::is_unified())
}

/// The last error in a runtime's JSON log.
pub fn last_error(log: &Path) -> Option<String> {
    let log = fs::read_to_string(log).ok()?;
    let mut entries = log.lines().filter_map(|line| line.parse::<serde_json::Value>().ok());
    Some(entries.rfind(|entry| entry["level"] == "error")?["msg"].as_str()?.to_owned())
}
