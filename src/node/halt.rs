//! Stopping the pods of `serve` when the machine shuts down.
//!
//! Pods outlive `serve`, so it cannot be the one to do that. It leaves a transient unit with
//! systemd, whose stop runs `mountlet halt`: after `serve` has ended, and before the network and the
//! file systems go. That opens the node as `prune` does, but deletes nothing.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal};

use super::api::SOCKET;
use super::engine::Engine;
use super::folder::{Folder, NodeLifetime};
use super::role::Role;
use super::settings::{Options, Settings};
use crate::container::ParentCgroup;
use crate::linux::{socket, systemd};
use crate::log::OrLog;
use crate::manifest::Kind;
use crate::state::Root;

/// How long a step that fails is tried again.
const PATIENCE: Duration = Duration::from_secs(20);
/// How often the node's lock is tried, for a second each.
const LOCK_TRIES: usize = 30;

/// Stops the pods in order, and unmounts the node. The next `serve` starts them as after a reboot.
pub async fn halt(root: &Root, stops_serve: bool) -> Result<()> {
    if !NodeLifetime::Lasting.dir(root).exists() {
        return Ok(());
    }
    let folder = match stops_serve {
        true => take_from_serve(root).await?,
        false => Folder::lock_soon(root, &NodeLifetime::Lasting).await?,
    };
    let folder = folder.context("the node of serve is running; stop it first")?;
    if folder.boot()?.is_none() {
        return Ok(());
    }
    let network = Settings::read(&folder)?.map(|it| it.network).unwrap_or_default();
    let options = Options { network, keep_external_drivers: true, ..Options::default() };
    let engine = Engine::open(root, folder, &options, Role::Halt)?;
    let api = engine.api();
    api.close();
    // Each of these is a reason to leave the node mounted, but not to leave its pods running.
    let adopted = engine.adopt_orphans().await.and_then(|()| {
        ensure!(
            !api.store.has_set_aside(Kind::Pod),
            "a pod whose record cannot be read may run on"
        );
        Ok(())
    });
    engine.start_without_orphans().await.or_warn("reach the drivers outside the node");
    let halted = engine.shutdown().halt(PATIENCE).await;
    if adopted.is_ok() && engine.forecast().workers.all().iter().all(|it| it.is_at_rest()) {
        engine.dismantle()?;
    }
    adopted.and(halted).and_then(|()| api.events.ensure_no_lost_writes())
}

/// Locks the node. A `serve` that is no service of systemd may still have it.
async fn take_from_serve(root: &Root) -> Result<Option<Folder>> {
    for _ in 0..LOCK_TRIES {
        let peer = async {
            socket::connect_async(&root.path().join(SOCKET)).await.ok()?.peer_cred().ok()?.pid()
        };
        if let Some(serve) = peer.await.and_then(Pid::from_raw) {
            rustix::process::kill_process(serve, Signal::TERM).or_debug("stop serve");
        }
        if let Some(folder) = Folder::lock_soon(root, &NodeLifetime::Lasting).await? {
            return Ok(Some(folder));
        }
    }
    Ok(None)
}

/// The unit that halts a node.
pub struct Unit(String);

impl Unit {
    /// Returns none if no systemd would see the node's mounts, or if it is too late for a change.
    pub fn of(folder: &Folder) -> Result<Option<Self>> {
        let name = format!("mountlet-halt-{}.service", ParentCgroup::of(&folder.dir)?.id);
        Ok((systemd::has_our_mounts() && !systemd::is_stopping()).then_some(Self(name)))
    }

    /// Starts the unit, in the place of an earlier one that may name another program.
    pub fn start(&self, root: &Root) -> Result<()> {
        self.stop();
        let program = std::env::current_exe().context("cannot find this program")?;
        let properties = [
            "Type=oneshot",
            "RemainAfterExit=yes",
            "IgnoreOnIsolate=yes",
            // Network mounts, and those of `mountlet mount`, go once these targets have stopped.
            "Wants=remote-fs.target mountlet-mounts.target",
            "After=remote-fs.target mountlet-mounts.target",
            "After=network.target network-online.target nss-lookup.target",
            "Before=mountlet.service",
            &format!("ExecStop={} halt --at-shutdown", systemd::quote(&program)),
            // It has limits of its own. At 30 minutes, systemd would skip the rest of the shutdown.
            "TimeoutStopSec=25min",
            "LimitNOFILE=1048576",
            "TasksMax=infinity",
        ];
        let mut command = systemd::run(&self.0, "mountlet's pods", properties);
        let is_setting = |name: &OsString| {
            name == "PATH"
                || name == "CNI_PATH"
                || name.as_encoded_bytes().starts_with(b"MOUNTLET_")
        };
        let settings = std::env::vars_os().filter(|(name, _)| is_setting(name));
        for (name, value) in settings.chain([("MOUNTLET_ROOT".into(), root.path().into())]) {
            command.arg("--setenv").arg([name, value].join("=".as_ref()));
        }
        // That folder's file system then stays mounted for as long as the unit runs.
        command.arg("--working-directory").arg(root.path());
        systemd::call(command.args(["--no-block", "true"]))
    }

    pub fn stop(&self) {
        systemd::stop(&self.0).or_debug("stop the unit that halts the node");
    }
}
