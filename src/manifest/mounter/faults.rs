//! What can be wrong with a Mounter.

use std::collections::HashSet;
use std::path::Path;

use super::{
    DRIVER, Exec, Healing, MOST_OF_HOOK, Mode, MounterSpec, OWN_KEYS, OWN_VOLUMES, RESERVED_NAMES,
};

impl MounterSpec {
    /// Each fault, after its field below `spec`. What is as in a pod is left to a pod's validation.
    pub fn faults(&self) -> Vec<(String, String)> {
        let mut faults = Vec::new();
        let mut refuse = |field: String, message: &str| faults.push((field, message.to_owned()));
        if self.image.trim().is_empty() {
            refuse("image".into(), "is required");
        }
        if self.command.first().is_none_or(String::is_empty) {
            refuse("command".into(), "is required; the image's entrypoint is not used");
        }
        if self.namespaces.is_empty() {
            refuse("namespaces".into(), r#"is required; list who may use it, or write ["*"]"#);
        }
        for (index, namespace) in self.namespaces.iter().enumerate() {
            let is_allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
            if namespace != "*" && (namespace.is_empty() || !namespace.bytes().all(is_allowed)) {
                refuse(format!("namespaces[{index}]"), r#"must be a namespace's name, or "*""#);
            }
        }
        match self.run_as_user {
            Some(0) if self.mode == Mode::Fuse => refuse(
                "runAsUser".into(),
                "must not be 0 in mode FUSE; choose another user, or mode: Privileged",
            ),
            Some(user) if !(0..=i32::MAX.into()).contains(&user) => {
                refuse("runAsUser".into(), "must be between 0 and 2147483647");
            }
            _ => {}
        }
        let is_transparent = self.healing == Some(Healing::Transparent);
        if is_transparent && self.mode == Mode::Privileged {
            let cure = "use mode: FUSE, or healing: Remount";
            refuse("healing".into(), &format!("a privileged utility cannot have a relay; {cure}"));
        }
        if self.writes_stored_by.is_some() && !is_transparent {
            refuse(
                "writesStoredBy".into(),
                "has no effect; set healing: Transparent, or remove it",
            );
        }
        if self
            .restart_unresponsive_after_seconds
            .is_some_and(|it| !(1..=i32::MAX.into()).contains(&it))
        {
            refuse("restartUnresponsiveAfterSeconds".into(), "must be between 1 and 2147483647");
        }
        if self.service_account_token.as_ref().is_some_and(|it| it.audience.is_empty()) {
            refuse("serviceAccountToken.audience".into(), "is required");
        }
        let notes = [("podLabels", &self.pod_labels), ("podAnnotations", &self.pod_annotations)];
        for (field, notes) in notes {
            for key in notes.keys().filter(|key| key.starts_with(OWN_KEYS)) {
                refuse(format!("{field}[{key}]"), "is mountlet's own; choose another prefix");
            }
        }
        self.check_hooks(&mut refuse);
        self.check_names(&mut refuse);
        self.check_volumes(&mut refuse);
        faults
    }

    fn check_hooks(&self, refuse: &mut impl FnMut(String, &str)) {
        let mut check = |hook: &str, exec: &Exec, numbers: &[(&str, Option<i64>)]| {
            if exec.command.first().is_none_or(String::is_empty) {
                refuse(format!("{hook}.exec.command"), "is required");
            }
            for (name, number) in numbers {
                if number.is_some_and(|it| !(1..=MOST_OF_HOOK).contains(&it)) {
                    refuse(
                        format!("{hook}.{name}"),
                        &format!("must be between 1 and {MOST_OF_HOOK}"),
                    );
                }
            }
        };
        if let Some(probe) = &self.readiness_probe {
            let numbers = [
                ("timeoutSeconds", probe.timeout_seconds),
                ("periodSeconds", probe.period_seconds),
                ("failureThreshold", probe.failure_threshold),
            ];
            check("readinessProbe", &probe.exec, &numbers);
        }
        if let Some(hook) = &self.pre_unmount {
            check("preUnmount", &hook.exec, &[("timeoutSeconds", hook.timeout_seconds)]);
        }
    }

    fn check_names(&self, refuse: &mut impl FnMut(String, &str)) {
        let not_a_name = "must be letters, digits, _, . and -, and start with a letter or _";
        let mut seen = HashSet::new();
        for (index, parameter) in self.parameters.iter().enumerate() {
            let field = |name| format!("parameters[{index}].{name}");
            if !is_name(&parameter.name) {
                refuse(field("name"), not_a_name);
            } else if RESERVED_NAMES.contains(&parameter.name.as_str()) {
                refuse(field("name"), "is reserved; choose another");
            } else if !seen.insert(&parameter.name) {
                refuse(field("name"), "is used twice");
            }
            if parameter.pattern.is_empty() {
                refuse(field("pattern"), "is required; make it as narrow as you can");
            } else if let Err(fault) = parameter.regex() {
                refuse(field("pattern"), &fault);
            } else if let Some(Err(fault)) =
                parameter.default.as_ref().map(|it| parameter.check(it))
            {
                refuse(field("default"), &fault);
            }
        }
        for (index, _) in self.secret_env.iter().enumerate().filter(|(_, key)| !is_name(key)) {
            refuse(format!("secretEnv[{index}]"), not_a_name);
        }
    }

    fn check_volumes(&self, refuse: &mut impl FnMut(String, &str)) {
        for (index, volume) in self.volumes.iter().enumerate() {
            if volume.name.starts_with(OWN_VOLUMES) {
                refuse(format!("volumes[{index}].name"), "must not start with mountlet-");
            }
            if volume.csi.as_ref().is_some_and(|csi| csi.driver.eq_ignore_ascii_case(DRIVER)) {
                refuse(format!("volumes[{index}].csi.driver"), "a Mounter cannot use a Mounter");
            }
        }
        for (index, mount) in self.volume_mounts.iter().enumerate() {
            let path = Path::new("/").join(&mount.mount_path);
            if path.starts_with("/mountlet") {
                refuse(format!("volumeMounts[{index}].mountPath"), "must not be in /mountlet");
            }
        }
    }
}

fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_privileged_utility_cannot_heal_transparently() {
        let spec = json!({"image": "i", "command": ["c"], "namespaces": ["*"],
            "mode": "Privileged", "healing": "Transparent"});
        let faults = serde_json::from_value::<MounterSpec>(spec).unwrap().faults();
        assert_eq!(faults.iter().map(|(field, _)| field).collect::<Vec<_>>(), ["healing"]);
    }

    #[test]
    fn each_fault_names_its_field() {
        let parameter = json!({"name": "a", "pattern": "x"});
        for (key, value, field) in [
            ("image", json!(""), "image"),
            ("command", json!([]), "command"),
            ("namespaces", json!([]), "namespaces"),
            ("namespaces", json!(["team-*"]), "namespaces[0]"),
            ("preUnmount", json!({"timeoutSeconds": 5}), "preUnmount.exec.command"),
            (
                "readinessProbe",
                json!({"exec": {"command": ["c"]}, "periodSeconds": 0}),
                "readinessProbe.periodSeconds",
            ),
            ("runAsUser", json!(0), "runAsUser"),
            ("runAsUser", json!(-1), "runAsUser"),
            ("writesStoredBy", json!("Fsync"), "writesStoredBy"),
            ("serviceAccountToken", json!({}), "serviceAccountToken.audience"),
            ("podLabels", json!({"mountlet.dev/volume": "a"}), "podLabels[mountlet.dev/volume]"),
            ("secretEnv", json!(["../x"]), "secretEnv[0]"),
            ("parameters", json!([parameter, parameter]), "parameters[1].name"),
            ("parameters", json!([{"name": "mounter", "pattern": "x"}]), "parameters[0].name"),
            ("parameters", json!([{"name": "a"}]), "parameters[0].pattern"),
            ("parameters", json!([{"name": "a", "pattern": "("}]), "parameters[0].pattern"),
            (
                "parameters",
                json!([{"name": "a", "pattern": "x", "default": "y"}]),
                "parameters[0].default",
            ),
            ("volumes", json!([{"name": "mountlet-tmp"}]), "volumes[0].name"),
            ("volumes", json!([{"name": "a", "csi": {"driver": DRIVER}}]), "volumes[0].csi.driver"),
            (
                "volumeMounts",
                json!([{"name": "a", "mountPath": "mountlet/bin"}]),
                "volumeMounts[0].mountPath",
            ),
        ] {
            let mut spec = json!({"image": "i", "command": ["c"], "namespaces": ["*"]});
            spec[key] = value;
            let faults = serde_json::from_value::<MounterSpec>(spec).unwrap().faults();
            assert_eq!(faults.iter().map(|(field, _)| field).collect::<Vec<_>>(), [field]);
        }
    }
}
