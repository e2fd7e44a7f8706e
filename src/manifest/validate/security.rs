//! The security contexts of pods and containers.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use k8s_openapi::api::core::v1::{
    AppArmorProfile, PodSecurityContext, PodSpec, SeccompProfile, SecurityContext,
};
use serde::Serialize;

use super::format::Format;
use crate::manifest::field::Field;
use crate::manifest::items;

const IDS: RangeInclusive<i64> = 0..=i32::MAX as i64;
const PROFILE_TYPES: &[&str] = &["Localhost", "RuntimeDefault", "Unconfined"];

pub fn of_pod(pod: &PodSpec, at: &Field) {
    let is_set = |flag: Option<bool>| flag == Some(true);
    let is_shared_twice = is_set(pod.share_process_namespace) && is_set(pod.host_pid);
    at.child("shareProcessNamespace")
        .reported_at(&at.child("securityContext.shareProcessNamespace"))
        .refuse_if(is_shared_twice, "cannot go with hostPID");
    let host =
        [("hostNetwork", pod.host_network), ("hostPID", pod.host_pid), ("hostIPC", pod.host_ipc)];
    for (name, _) in host.into_iter().filter(|&(_, flag)| is_set(flag)) {
        let api_name = if name == "hostNetwork" { name.to_owned() } else { name.replace('h', "H") };
        at.child(name)
            .reported_at(&at.child(&api_name))
            .refuse_if(pod.host_users == Some(false), "cannot go with hostUsers: false");
    }
    let Some(context) = &pod.security_context else { return };
    let at = at.child("securityContext");
    at.child("runAsUser").within(context.run_as_user, IDS);
    at.child("runAsGroup").within(context.run_as_group, IDS);
    at.child("fsGroup").within(context.fs_group, IDS);
    for (&group, at) in at.each("supplementalGroups", &context.supplemental_groups) {
        at.within(Some(group), IDS);
    }
    at.child("fsGroupChangePolicy")
        .one_of_if_set(&context.fs_group_change_policy, &["Always", "OnRootMismatch"]);
    at.child("supplementalGroupsPolicy")
        .one_of_if_set(&context.supplemental_groups_policy, &["Merge", "Strict"]);
    at.child("seLinuxChangePolicy")
        .one_of_if_set(&context.se_linux_change_policy, &["Recursive", "MountOption"]);
    sysctls(context, pod, &at);
    profiles(&context.seccomp_profile, &context.app_armor_profile, &at);
    fits_os(context, pod, &at);
}

pub fn of_container(context: &SecurityContext, pod: &PodSpec, at: &Field) {
    at.child("runAsUser").within(context.run_as_user, IDS);
    at.child("runAsGroup").within(context.run_as_group, IDS);
    at.child("procMount").one_of_if_set(&context.proc_mount, &["Default", "Unmasked"]);
    let is_exposed =
        context.proc_mount.as_deref() == Some("Unmasked") && pod.host_users != Some(false);
    at.child("procMount").refuse_if(is_exposed, "Unmasked needs hostUsers: false on the pod");
    if context.allow_privilege_escalation == Some(false) {
        let at = at.child("allowPrivilegeEscalation");
        at.refuse_if(context.privileged == Some(true), "cannot be false when privileged is true");
        let mut added = context.capabilities.iter().flat_map(|it| items(&it.add));
        at.refuse_if(added.any(|it| it == "CAP_SYS_ADMIN"), "cannot be false with CAP_SYS_ADMIN");
    }
    profiles(&context.seccomp_profile, &context.app_armor_profile, at);
    fits_os(context, pod, at);
}

fn sysctls(context: &PodSecurityContext, pod: &PodSpec, at: &Field) {
    let mut names = HashSet::new();
    for (sysctl, at) in at.each("sysctls", &context.sysctls) {
        let at = at.child("name");
        at.format(&sysctl.name, Format::Sysctl);
        at.unique(&sysctl.name, &mut names);
        let name = sysctl.name.replace('/', ".");
        let is_ipc = name == "kernel.sem"
            || ["kernel.shm", "kernel.msg", "fs.mqueue."].iter().any(|it| name.starts_with(it));
        let is_network = name.starts_with("net.");
        at.refuse_if(is_network && pod.host_network == Some(true), "cannot go with hostNetwork");
        at.refuse_if(is_ipc && pod.host_ipc == Some(true), "cannot go with hostIPC");
    }
}

fn profiles(seccomp: &Option<SeccompProfile>, app_armor: &Option<AppArmorProfile>, at: &Field) {
    let profile = |kind: &str, name: &Option<String>, at: &Field| {
        at.child("type").one_of(kind, PROFILE_TYPES);
        match (kind, name) {
            ("Localhost", None) => at.child("localhostProfile").refuse("required"),
            ("Localhost", Some(_)) | (_, None) => {}
            (_, Some(_)) => at.child("localhostProfile").refuse("is only for the type Localhost"),
        }
    };
    if let Some(SeccompProfile { type_, localhost_profile }) = seccomp {
        let at = at.child("seccompProfile");
        profile(type_, localhost_profile, &at);
        localhost_profile.iter().for_each(|path| at.child("localhostProfile").descending(path));
    }
    if let Some(AppArmorProfile { type_, localhost_profile }) = app_armor {
        let at = at.child("appArmorProfile");
        profile(type_, localhost_profile, &at);
        let is_padded =
            localhost_profile.as_ref().is_some_and(|it| it.is_empty() || it != it.trim());
        at.child("localhostProfile")
            .refuse_if(is_padded, "must be a name, with no space around it");
    }
}

/// Refuses the other operating system's options in a pod that names its own.
fn fits_os(context: &impl Serialize, pod: &PodSpec, at: &Field) {
    let Some(os) = &pod.os else { return };
    let Ok(serde_json::Value::Object(fields)) = serde_json::to_value(context) else { return };
    for (name, value) in fields {
        let is_foreign = match (os.name.as_str(), name.as_str()) {
            (_, "runAsNonRoot") => false,
            ("linux", name) => name == "windowsOptions",
            ("windows", name) => name != "windowsOptions" && value != serde_json::json!([]),
            _ => false,
        };
        if is_foreign {
            at.child(&name).refuse(format!("cannot be set when os.name is {}", os.name));
        }
    }
}
