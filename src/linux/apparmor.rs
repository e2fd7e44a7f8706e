//! What can be seen of the node's AppArmor, also from a container.

use std::fs;

const IS_ENABLED: &str = "/sys/module/apparmor/parameters/enabled";
const PROFILES: &str = "/proc/1/root/sys/kernel/security/apparmor/profiles";

/// Tells whether a profile of this name is loaded. A node that is a container cannot list them.
pub fn may_have_profile(name: &str) -> bool {
    match fs::read_to_string(PROFILES) {
        Ok(profiles) => profiles.lines().any(|line| line.split(' ').next() == Some(name)),
        Err(_) => fs::read_to_string(IS_ENABLED).is_ok_and(|it| it.trim() == "Y"),
    }
}
