//! A container's capabilities, by containerd's rules.

use k8s_openapi::api::core::v1::Capabilities;
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set};

const DEFAULT: CapabilitySet = CapabilitySet::AUDIT_WRITE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);

/// Whether `name` means something in a manifest's `capabilities.add`.
pub fn is_capability(name: &str) -> bool {
    name.eq_ignore_ascii_case("ALL") || CapabilitySet::from_name(&name.to_uppercase()).is_some()
}

/// Returns all capabilities that this process could hand on.
pub fn all() -> CapabilitySet {
    let named = CapabilitySet::all().iter_names().map(|(_, capability)| capability);
    named.filter(|&each| capability_is_in_bounding_set(each).unwrap_or(false)).collect()
}

/// Returns the default capabilities, with a container's changes. `ALL` is applied before single
/// names, and a drop after an add.
pub fn requested(change: Option<&Capabilities>) -> CapabilitySet {
    let Some(Capabilities { add, drop }) = change else { return DEFAULT };
    let upper = |names: &Option<Vec<String>>| -> Vec<String> {
        names.iter().flatten().map(|name| name.to_uppercase()).collect()
    };
    let (add, drop) = (upper(add), upper(drop));
    let has_all = |names: &[String]| names.iter().any(|name| name == "ALL");
    let base = match (has_all(&add), has_all(&drop)) {
        (_, true) => CapabilitySet::empty(),
        (true, false) => all(),
        (false, false) => DEFAULT,
    };
    let added: CapabilitySet =
        add.iter().filter_map(|name| CapabilitySet::from_name(name)).collect();
    // containerd ignores a name with this prefix. For a drop, that would not be safe.
    let dropped = drop.iter().map(|name| name.trim_start_matches("CAP_"));
    (base | added) - dropped.filter_map(CapabilitySet::from_name).collect()
}

pub fn oci_names(set: CapabilitySet) -> Vec<String> {
    let name = |(name, _): (&str, _)| format!("CAP_{name}");
    set.iter_names().map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(add: &[&str], drop: &[&str]) -> Vec<String> {
        let list = |names: &[&str]| Some(names.iter().map(ToString::to_string).collect());
        oci_names(requested(Some(&Capabilities { add: list(add), drop: list(drop) })))
    }

    #[test]
    fn the_default_is_containerds() {
        assert_eq!(requested(None).bits(), 0xa804_25fb);
    }

    #[test]
    fn single_names_win_over_all_and_drops_over_adds() {
        assert_eq!(names(&["syslog", "SYS_ADMIN"], &["all"]), ["CAP_SYS_ADMIN", "CAP_SYSLOG"]);
        assert_eq!(names(&["ALL", "KILL", "BPF"], &["ALL", "CAP_KILL"]), ["CAP_BPF"]);
    }
}
