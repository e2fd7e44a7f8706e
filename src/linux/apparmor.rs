//! What can be seen of the node's AppArmor, also from a container.

use std::fs;

const IS_ENABLED: &str = "/sys/module/apparmor/parameters/enabled";
const PROFILES: &str = "/proc/1/root/sys/kernel/security/apparmor/profiles";

/// Tells whether a profile of this name is loaded. A node that is a container cannot list them.
pub fn may_have_profile(name: &str) -> bool {
    fs::read_to_string(PROFILES).map_or_else(|_| is_enabled(), |profiles| lists(&profiles, name))
}

pub fn is_enabled() -> bool {
    fs::read_to_string(IS_ENABLED).is_ok_and(|it| it.trim() == "Y")
}

/// Looks through lines of `NAME (MODE)`.
fn lists(profiles: &str, name: &str) -> bool {
    profiles.lines().any(|line| line.rsplit_once(" (").is_some_and(|(each, _)| each == name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_is_found_by_its_whole_name() {
        let profiles = "/usr/bin/man (enforce)\nmy app (complain)\n";
        let found = ["/usr/bin/man", "my app", "my", "man"].map(|name| lists(profiles, name));
        assert_eq!(found, [true, true, false, false]);
    }
}
