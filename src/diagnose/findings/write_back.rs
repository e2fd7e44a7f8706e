//! Mounters whose utility stores a file only some time after its close, and is not waited for.

use super::{Code, Finding, Severity};
use crate::manifest::Document;
use crate::manifest::mounter::MounterSpec;

/// A program, one of its flags, and the values that make it write back. A switch has none.
const FLAGS: [(&str, &str, &[&str]); 4] = [
    ("rclone", "--vfs-cache-mode", &["minimal", "writes", "full"]),
    ("juicefs", "--writeback", &[]),
    ("blobfuse2", "--lazy-write", &[]),
    ("mount.juicefs", "writeback", &[]),
];

pub fn find(document: &Document, spec: &MounterSpec) -> Option<Finding> {
    let (field, flag) = write_back_flag(spec).filter(|_| spec.pre_unmount.is_none())?;
    let what_happens = format!(
        "with {flag}, the utility stores a file only after its close, and the unmount does not wait \
         for that, so a pod can succeed and its last writes be lost"
    );
    let fix = "give the Mounter a preUnmount that waits until all is stored, or remove the flag";
    Some(Finding {
        code: Code::WriteBackWithoutDrain,
        severity: Severity::Warning,
        problem: document.problem(&field, what_happens).with_cure(fix),
        growth: Vec::new(),
    })
}

/// Returns the flag, after the field that has it.
pub fn write_back_flag(spec: &MounterSpec) -> Option<(String, &'static str)> {
    let words = words(spec);
    let value_of = |flag: &str| {
        let place = words.iter().rposition(|(_, word)| word == flag)?;
        Some((&words[place].0, words.get(place + 1).map_or("", |(_, word)| word)))
    };
    let runs = |program| words.iter().any(|(_, word)| word.rsplit('/').next() == Some(program));
    FLAGS.into_iter().find_map(|(program, flag, values)| {
        let (field, value) = value_of(flag).filter(|_| runs(program))?;
        let is_on = if values.is_empty() { value != "false" } else { values.contains(&value) };
        is_on.then(|| (field.clone(), flag))
    })
}

/// Splits the command, scripts too, into words with their fields. rclone's variables count as flags.
fn words(spec: &MounterSpec) -> Vec<(String, String)> {
    let variables = spec.env.iter().enumerate().filter_map(|(index, variable)| {
        let flag = variable.name.strip_prefix("RCLONE_")?.to_lowercase().replace('_', "-");
        Some((format!("spec.env[{index}]"), format!("--{flag}={}", variable.value.as_ref()?)))
    });
    let arguments = spec.command.iter().enumerate();
    let arguments = arguments.map(|(index, text)| (format!("spec.command[{index}]"), text.clone()));
    let is_gap = |it: char| it.is_whitespace() || "=,;\"'\\".contains(it);
    let mut words = Vec::new();
    for (field, text) in variables.chain(arguments) {
        let parts = text.split(is_gap).filter(|word| !word.is_empty());
        words.extend(parts.map(|word| (field.clone(), word.to_owned())));
    }
    words
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_flag_is_found_however_it_is_written() {
        let cached = json!([{"name": "RCLONE_VFS_CACHE_MODE", "value": "full"}]);
        for (command, env, field) in [
            (json!(["rclone", "--vfs-cache-mode=writes"]), json!([]), Some("command[1]")),
            (
                json!(["/bin/rclone", "m", "--vfs-cache-mode", "full"]),
                json!([]),
                Some("command[2]"),
            ),
            (
                json!(["sh", "-c", "rclone \\\n --vfs-cache-mode 'full'"]),
                json!([]),
                Some("command[2]"),
            ),
            (json!(["rclone"]), cached.clone(), Some("env[0]")),
            (json!(["juicefs", "--writeback", "a"]), json!([]), Some("command[1]")),
            (json!(["mount.juicefs", "-o", "a,writeback"]), json!([]), Some("command[2]")),
            (json!(["rclone", "--vfs-cache-mode=off"]), cached.clone(), None),
            (json!(["rclone", "--vfs-write-back=0s"]), cached, Some("env[0]")),
            (json!(["juicefs", "--writeback=false"]), json!([]), None),
            (json!(["other", "--writeback"]), json!([]), None),
        ] {
            let spec = serde_json::from_value(json!({"command": command, "env": env})).unwrap();
            let found = write_back_flag(&spec).map(|(field, _)| field);
            assert_eq!(found, field.map(|it| format!("spec.{it}")), "{command}");
        }
    }
}
