//! The state of the mounts that `mountlet mount` keeps.

use super::{Check, Status};
use crate::diagnose::text::{quoted, safe};
use crate::diagnose::{KeptMount, MountState};

pub fn check(mount: &KeptMount) -> Check {
    let KeptMount { path, device, utility, pid, state, reason, healings, last_healing, .. } = mount;
    let mut message =
        format!("{} ({}): {}", safe(path), safe(utility), state.with_healings(*healings));
    message.extend(last_healing.iter().map(|time| format!(", the last at {}", safe(time))));
    message.extend(reason.iter().map(|reason| format!("; {}", safe(reason))));
    let see_log = || format!("read the output of process {}", pid.unwrap_or_default());
    let (status, fix) = match state {
        MountState::Serving | MountState::Starting | MountState::Stopping => {
            return Check::new("kept-mounts", Status::Ok, message);
        }
        MountState::Impaired => (Status::Warning, see_log()),
        MountState::Healing => (Status::Problem, see_log()),
        MountState::Unattended if device.is_some() => {
            message += "; its command has been killed, so a crash would not be healed";
            (Status::Problem, format!("run the same `mountlet mount {}` again", quoted(path)))
        }
        MountState::Unattended => {
            message += "; it has been unmounted, and its utility may still run";
            (Status::Warning, "run `mountlet prune`".to_owned())
        }
    };
    Check::new("kept-mounts", status, message).with_fix(fix)
}
