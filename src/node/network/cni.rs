//! Calling the CNI plugins `bridge`, `host-local` and `portmap` for one pod.

use std::fs::File;
use std::io::{Seek, Write};
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::bridge::Bridge;
use crate::linux::mount;
use crate::linux::remove;
use crate::manifest::Resource;
use crate::state::{self, Keep};
use crate::volume::{containers, spec_of};

const USUAL_PLACES: &str = "/opt/cni/bin:/usr/lib/cni:/usr/libexec/cni";
const RECORD: &str = "cni.json";

/// The first folder of `CNI_PATH`, or of the usual ones, that has the plugins.
pub fn find_plugins() -> Option<PathBuf> {
    let places = std::env::var_os("CNI_PATH").unwrap_or(USUAL_PLACES.into());
    std::env::split_paths(&places)
        .find(|folder| ["bridge", "host-local"].iter().all(|name| folder.join(name).exists()))
}

/// All that is needed to undo an ADD. It is in the pod's folder from before the ADD until after the DEL.
#[derive(Serialize, Deserialize)]
pub struct Attachment {
    plugins: PathBuf,
    id: String,
    configs: Vec<Value>,
}

impl Attachment {
    pub fn new(plugins: PathBuf, bridge: &Bridge, leases: &Path, pod: &Pod) -> Self {
        let mut configs = vec![json!({
            "cniVersion": "0.4.0",
            "name": bridge.name,
            "type": "bridge",
            "bridge": bridge.name,
            "isDefaultGateway": true,
            "hairpinMode": true,
            "ipam": {"type": "host-local", "subnet": bridge.subnet(), "gateway": bridge.gateway, "dataDir": leases},
        })];
        let ports = containers(spec_of(pod)).flat_map(|container| container.ports.iter().flatten());
        let mappings =
            ports.filter(|port| port.host_port.is_some_and(|number| number > 0)).map(|port| {
                json!({
                    "hostPort": port.host_port,
                    "containerPort": port.container_port,
                    "protocol": port.protocol.as_deref().unwrap_or("TCP").to_lowercase(),
                    "hostIP": port.host_ip.as_deref().unwrap_or_default(),
                })
            });
        let mappings: Vec<Value> = mappings.collect();
        if !mappings.is_empty() {
            let runtime_config = json!({"portMappings": mappings});
            configs.push(json!({"cniVersion": "0.4.0", "name": bridge.name, "type": "portmap", "runtimeConfig": runtime_config}));
        }
        Self { plugins, id: pod.uid().to_owned(), configs }
    }

    /// Blocks, and returns the pod's address.
    pub fn add(self, pod_dir: &Path, pin: &Path) -> Result<Ipv4Addr> {
        let input = lock(pod_dir)?;
        state::record::write(&pod_dir.join(RECORD), &self, Keep::Crash)?;
        let mut result = Value::Null;
        for config in &self.configs {
            let mut config = config.clone();
            if !result.is_null() {
                config["prevResult"] = result;
            }
            result = self.call("ADD", &config, pin, &input)?;
        }
        let address = result["ips"][0]["address"]
            .as_str()
            .and_then(|address| address.split('/').next()?.parse().ok());
        address.context("the CNI plugins gave the pod no address")
    }

    fn call(&self, command: &str, config: &Value, pin: &Path, mut input: &File) -> Result<Value> {
        let plugin = self.plugins.join(config["type"].as_str().unwrap_or_default());
        // The file keeps its block, as a full disk would give it no other.
        let config = config.to_string();
        input.rewind()?;
        input.write_all(config.as_bytes())?;
        input.set_len(config.len() as u64)?;
        input.rewind()?;
        let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
        let output = Command::new(&plugin)
            .envs([
                ("CNI_COMMAND", command),
                ("CNI_CONTAINERID", &self.id),
                ("CNI_IFNAME", "eth0"),
                ("PATH", &path),
            ])
            .envs([("CNI_NETNS", pin), ("CNI_PATH", &self.plugins)])
            .stdin(input.try_clone()?)
            .process_group(0)
            .output()
            .with_context(|| format!("cannot run {}", plugin.display()))?;
        let reply: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            let cause = reply["msg"].as_str().unwrap_or(stderr.trim());
            bail!(
                "the CNI plugin {} failed: {cause}; --network host or none does without it",
                plugin.display()
            );
        }
        Ok(reply)
    }
}

pub fn is_attached(pod_dir: &Path) -> bool {
    pod_dir.join(RECORD).exists()
}

/// Undoes a pod's attachment. Blocks.
pub fn delete(pod_dir: &Path, pin: &Path) -> Result<()> {
    let (input, record) = (lock(pod_dir)?, pod_dir.join(RECORD));
    // A record that a loss of power has torn describes what went with it.
    let consequence = "unless the machine has restarted since, the pod's host ports stay mapped";
    if let Some(attachment) = state::record::read_or_set_aside::<Attachment>(&record, consequence)?
    {
        let pin =
            if pin.is_absolute() && mount::is_mount_point(pin)? { pin } else { Path::new("") };
        for config in attachment.configs.iter().rev() {
            // A plugin may trip over what an ADD that was cut short left in the namespace. That
            // goes with the namespace, and the plugin can do the rest without.
            let delete = |pin| attachment.call("DEL", config, pin, &input);
            delete(pin).or_else(|_| delete(Path::new("")))?;
        }
    }
    remove::tree(&record)
}

/// Locks a pod's attachment. A plugin gets the locked file as its stdin, so one that outlives a
/// killed mountlet keeps the lock until it ends, and the next mountlet waits for it.
fn lock(pod_dir: &Path) -> Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(pod_dir.join("cni-input"))?;
    file.lock()?;
    Ok(file)
}
