//! Keeps the kernel's lock on moves between cgroups quick while a container is being started.
//!
//! After a quiet spell that lock takes an RCU grace period, a quarter of a container's start.
//! Moving this process to where it is already spends that time beside the preparations.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::cgroup::{TOP, is_unified};
use crate::log::OrLog;

/// The pause between moves. The lock stays quick for one more grace period, which is a few timer
/// ticks.
const PAUSE: Duration = Duration::from_millis(6);
/// The limit on moves. A start that takes longer is stuck, and gains nothing.
const MOST_MOVES: usize = 200;

/// A guard that keeps the lock quick. That goes on until the last guard is dropped, and happens
/// once in any case.
pub struct Warmth {
    _owner: Arc<()>,
}

pub fn warm() -> Warmth {
    static CURRENT: Mutex<Weak<()>> = Mutex::new(Weak::new());
    let mut current = CURRENT.lock();
    let _owner = current.upgrade().unwrap_or_else(|| {
        let wanted = Arc::new(());
        *current = Arc::downgrade(&wanted);
        let owners = current.clone();
        std::thread::Builder::new()
            .spawn(move || keep_moving(&owners))
            .or_debug("keep the cgroup lock quick");
        wanted
    });
    Warmth { _owner }
}

fn keep_moving(owners: &Weak<()>) -> Option<()> {
    let pid = std::process::id().to_string();
    let members = own_group(&pid)?;
    for _ in 0..MOST_MOVES {
        fs::write(&members, &pid).ok()?;
        std::thread::sleep(PAUSE);
        owners.upgrade()?;
    }
    None
}

/// Returns the `cgroup.procs` file that lists this process.
fn own_group(pid: &str) -> Option<PathBuf> {
    let table = fs::read_to_string("/proc/self/cgroup").ok()?;
    let (marker, hierarchy) = if is_unified() { ("::/", "") } else { (":pids:/", "pids") };
    let (_, own) = table.lines().find_map(|line| line.split_once(marker))?;
    let members = Path::new(TOP).join(hierarchy).join(own).join("cgroup.procs");
    // In a container, the table's path may name another group of the hierarchy that is mounted.
    let is_member = fs::read_to_string(&members).ok()?.lines().any(|member| member == pid);
    is_member.then_some(members)
}
