//! The downward API: facts about a pod, for its files and its environment.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{Pod, PodSpec, ResourceFieldSelector};

use super::{containers, spec_of};
use crate::manifest::{Quantity, Resource};

pub fn field(pod: &Pod, path: &str) -> Result<String> {
    let (metadata, spec, status) = (&pod.metadata, spec_of(pod), pod.status.as_ref());
    let (path, key) = match path.strip_suffix("']").and_then(|path| path.split_once("['")) {
        Some((path, key)) => (path, Some(key)),
        None => (path, None),
    };
    let map = |map: &Option<BTreeMap<String, String>>| match key {
        Some(key) => map.as_ref()?.get(key).cloned(),
        None => map.as_ref().map(format_map),
    };
    let value = match path {
        "metadata.name" => Some(pod.name().to_owned()),
        "metadata.namespace" => Some(pod.namespace().to_owned()),
        "metadata.uid" => Some(pod.uid().to_owned()),
        "metadata.labels" => map(&metadata.labels),
        "metadata.annotations" => map(&metadata.annotations),
        "spec.nodeName" | "spec.node" => spec.node_name.clone(),
        "spec.serviceAccountName" => Some(service_account(spec).to_owned()),
        "status.hostIP" | "status.hostIPs" => status.and_then(|status| status.host_ip.clone()),
        "status.podIP" | "status.podIPs" => status.and_then(|status| status.pod_ip.clone()),
        _ => bail!("fieldPath {path} is not supported"),
    };
    Ok(value.unwrap_or_default())
}

pub fn service_account(spec: &PodSpec) -> &str {
    let names = [&spec.service_account_name, &spec.service_account].into_iter().flatten();
    names.map(String::as_str).find(|name| !name.is_empty()).unwrap_or("default")
}

/// Returns the value of a `resourceFieldRef`. `own_container` stands in when the selector names
/// none.
pub fn resource(
    spec: &PodSpec,
    own_container: &str,
    selector: &ResourceFieldSelector,
) -> Result<String> {
    let wanted = selector.container_name.as_deref().filter(|name| !name.is_empty());
    let wanted = wanted.unwrap_or(own_container);
    let container = containers(spec).find(|container| container.name == wanted);
    let container =
        container.with_context(|| format!("resourceFieldRef: there is no container {wanted}"))?;
    let (side, name) = selector.resource.split_once('.').unwrap_or_default();
    let amounts = container.resources.as_ref().and_then(|resources| match side {
        "limits" => resources.limits.as_ref(),
        _ => resources.requests.as_ref(),
    });
    let (scale, unit): (fn(Quantity) -> i64, i64) =
        if name == "cpu" { (|each| each.milli_value(), 1000) } else { (|each| each.value(), 1) };
    let amount = match amounts.and_then(|amounts| amounts.get(name)).map(Quantity::of).map(scale) {
        Some(amount @ 1..) => amount,
        _ if side == "limits" => machine_capacity(name) * unit,
        _ => 0,
    };
    let divisor =
        selector.divisor.as_ref().map(Quantity::of).map(scale).filter(|&divisor| divisor > 0);
    Ok(amount.cast_unsigned().div_ceil(divisor.unwrap_or(unit).cast_unsigned()).to_string())
}

fn machine_capacity(resource: &str) -> i64 {
    match resource {
        "cpu" => std::thread::available_parallelism().map_or(1, |cores| cores.get() as i64),
        "memory" => machine_memory(),
        "ephemeral-storage" => {
            rustix::fs::statvfs("/").map_or(0, |disk| (disk.f_blocks * disk.f_frsize).cast_signed())
        }
        _ => 0,
    }
}

pub fn machine_memory() -> i64 {
    let machine = rustix::system::sysinfo();
    machine.totalram as i64 * i64::from(machine.mem_unit)
}

fn format_map(map: &BTreeMap<String, String>) -> String {
    let lines: Vec<_> =
        map.iter().map(|(key, value)| format!("{key}={}", go_quote(value))).collect();
    lines.join("\n")
}

/// Quotes `text` as Go's `%q` does.
fn go_quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        let code = u32::from(character);
        let is_invisible = character.is_control()
            || character.is_whitespace()
            || matches!(code, 0xad | 0x200b..=0x200f | 0x202a..=0x202e | 0x2060..=0x206f | 0xe000..=0xf8ff | 0xfeff);
        // Writing to a string cannot fail.
        let _ = match character {
            '"' | '\\' => write!(quoted, "\\{character}"),
            '\x07'..='\r' => write!(quoted, "\\{}", char::from(b"abtnvfr"[code as usize - 7])),
            _ if character == ' ' || !is_invisible => write!(quoted, "{character}"),
            _ if character.is_ascii() => write!(quoted, "\\x{code:02x}"),
            _ => write!(quoted, "\\u{code:04x}"),
        };
    }
    quoted + "\""
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn values_are_quoted_as_go_does() {
        assert_eq!(go_quote("a \"b\"\\\n\t\x01\x7fü\u{a0}"), r#""a \"b\"\\\n\t\x01\x7fü\u00a0""#);
    }

    #[test]
    fn resources_round_up() {
        let resources = json!({"limits": {"cpu": "250m", "memory": "1500Ki"}});
        let spec =
            from_value(json!({"containers": [{"name": "c", "resources": resources}]})).unwrap();
        for (selector, expected) in [
            (json!({"resource": "limits.cpu"}), "1"),
            (json!({"resource": "limits.cpu", "divisor": "1m"}), "250"),
            (json!({"resource": "limits.memory", "divisor": "1Mi"}), "2"),
            (json!({"resource": "limits.memory", "divisor": "0"}), "1536000"),
            (json!({"resource": "requests.memory"}), "0"),
        ] {
            assert_eq!(resource(&spec, "c", &from_value(selector).unwrap()).unwrap(), expected);
        }
    }
}
