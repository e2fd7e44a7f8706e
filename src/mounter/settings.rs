//! The core's limits, and what the kernel lets it do.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::linux::detached;

/// The longest limit. Any longer one means the same, and could overflow a deadline.
const FOR_EVER: Duration = Duration::from_hours(24 * 365 * 30);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// How long calls wait for a new utility before they fail.
    pub heal_wait: Duration,
    /// How long a utility may go on after its volume is unmounted.
    pub flush_wait: Duration,
    /// How long an unfinished mount is pursued after the last request for it.
    pub abandon_after: Duration,
    /// Whether a mount can be put beneath another (Linux 6.5).
    pub can_attach_beneath: bool,
    /// Whether FUSE can queue the calls in flight again (Linux 6.9).
    pub can_resend: bool,
    /// Whether this process is in a container, which a relay has to leave to outlive it.
    pub is_in_container: bool,
}

impl Settings {
    pub fn from_environment(is_in_container: bool) -> Result<Self> {
        let seconds = |name, default| -> Result<Duration> {
            let given = read(name, "a time such as 90s", |it| humantime::parse_duration(it).ok())?;
            Ok(given.unwrap_or(Duration::from_secs(default)).min(FOR_EVER))
        };
        let kernel = read("MOUNTLET_ASSUME_KERNEL", "a version such as 6.4", |version| {
            let (major, minor) = version.split_once('.')?;
            Some((major.parse::<u32>().ok()?, minor.parse::<u32>().ok()?))
        })?;
        let is_at_least = |version| kernel.is_none_or(|kernel| kernel >= version);
        Ok(Self {
            heal_wait: seconds("MOUNTLET_HEAL_WAIT", 60)?,
            flush_wait: seconds("MOUNTLET_FLUSH_WAIT", 30)?,
            // The kubelet pauses for up to two minutes between its tries.
            abandon_after: seconds("MOUNTLET_ABANDON_AFTER", 180)?,
            can_attach_beneath: is_at_least((6, 5)) && detached::can_attach_beneath(),
            can_resend: is_at_least((6, 9)),
            is_in_container,
        })
    }

    /// Returns the flush wait of a driver in this process. With bad settings there is none.
    pub fn own_flush_wait() -> Duration {
        Self::from_environment(false).map_or(Duration::ZERO, |it| it.flush_wait)
    }
}

fn read<T>(name: &str, expected: &str, parse: fn(&str) -> Option<T>) -> Result<Option<T>> {
    let Some(text) = std::env::var_os(name).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let value = text.to_str().and_then(parse);
    value.map(Some).with_context(|| format!("{name} is {text:?}; set it to {expected}"))
}
