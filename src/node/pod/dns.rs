//! A pod's name, and its `/etc/hosts`, `/etc/hostname` and `/etc/resolv.conf`.

use std::fs;
use std::io::Read;
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Pod, PodDNSConfig};

use super::sandbox::Sandbox;
use crate::container::Isolation;
use crate::dns::{DOMAIN, resolv_conf_of_host, servers_in};
use crate::manifest::Resource;
use crate::volume::spec_of;

/// The names of the files, in the pod's folder and in `/etc`.
pub const FILES: [&str; 3] = ["hosts", "hostname", "resolv.conf"];

const STANDARD_HOSTS: [(&str, &str); 6] = [
    ("127.0.0.1", "localhost"),
    ("::1", "localhost ip6-localhost ip6-loopback"),
    ("fe00::0", "ip6-localnet"),
    ("fe00::0", "ip6-mcastprefix"),
    ("fe00::1", "ip6-allnodes"),
    ("fe00::2", "ip6-allrouters"),
];

fn hostname(pod: &Pod) -> String {
    let name =
        spec_of(pod).hostname.as_deref().filter(|name| !name.is_empty()).unwrap_or(pod.name());
    name.get(..63).unwrap_or(name).trim_end_matches(['-', '.']).to_owned()
}

fn full_name(pod: &Pod) -> Option<String> {
    let subdomain = spec_of(pod).subdomain.as_deref().filter(|name| !name.is_empty())?;
    Some(format!("{}.{subdomain}.{}.svc.{DOMAIN}", hostname(pod), pod.namespace()))
}

pub fn kernel_hostname(pod: &Pod) -> Result<String> {
    let full = full_name(pod).filter(|_| spec_of(pod).set_hostname_as_fqdn == Some(true));
    let name = full.unwrap_or_else(|| hostname(pod));
    ensure!(
        name.len() <= 64,
        "the FQDN {name} is too long for a host name, which has at most 64 characters; shorten \
         hostname or subdomain, or remove setHostnameAsFQDN"
    );
    Ok(name)
}

/// The name that the pod's processes get from `uname`.
pub fn seen_hostname(sandbox: &Sandbox) -> String {
    let of_host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    sandbox.namespaces.hostname.clone().unwrap_or_else(of_host)
}

/// Tells whether a pod asks for the cluster's name server, and could reach it.
pub fn is_cluster_first(pod: &Pod, sandbox: &Sandbox) -> bool {
    let spec = spec_of(pod);
    let is_asked_for = match spec.dns_policy.as_deref() {
        Some("ClusterFirstWithHostNet") => true,
        Some("ClusterFirst") | None => spec.host_network != Some(true),
        _ => false,
    };
    is_asked_for && (sandbox.namespaces.network == Isolation::Host || !sandbox.ip.is_loopback())
}

pub fn write_files(
    folder: &Path,
    pod: &Pod,
    sandbox: &Sandbox,
    name_server: Option<Ipv4Addr>,
) -> Result<()> {
    let contents = [
        hosts(pod, sandbox),
        seen_hostname(sandbox) + "\n",
        resolv_conf(pod, sandbox, name_server),
    ];
    let write = |(name, content)| fs::write(folder.join(name), content);
    FILES
        .iter()
        .zip(contents)
        .try_for_each(write)
        .with_context(|| format!("cannot write to {}", folder.display()))
}

/// Writes `resolv.conf` anew, unless it has the name server. It is never empty on the way.
pub fn add_name_server(
    folder: &Path,
    pod: &Pod,
    sandbox: &Sandbox,
    address: Ipv4Addr,
) -> Result<()> {
    let file = fs::File::options().read(true).write(true).open(folder.join(FILES[2]))?;
    let mut present = Vec::new();
    // The pod can write to it.
    (&file).take(1 << 16).read_to_end(&mut present)?;
    if servers_in(&String::from_utf8_lossy(&present)).all(|server| server != address) {
        let text = resolv_conf(pod, sandbox, Some(address));
        file.write_all_at(text.as_bytes(), 0)?;
        file.set_len(text.len() as u64)?;
    }
    Ok(())
}

fn resolv_conf(pod: &Pod, sandbox: &Sandbox, name_server: Option<Ipv4Addr>) -> String {
    let spec = spec_of(pod);
    let inherited = match name_server {
        _ if spec.dns_policy.as_deref() == Some("None") => String::new(),
        Some(address) => cluster_resolver(&host_resolver(false), pod.namespace(), address),
        None => host_resolver(sandbox.namespaces.network != Isolation::Host),
    };
    resolver(&inherited, spec.dns_config.as_ref())
}

/// Returns what the kubelet gives a pod: the cluster's settings, with the host's search domains.
fn cluster_resolver(of_host: &str, namespace: &str, address: Ipv4Addr) -> String {
    let searched = of_host.lines().rev().find_map(|line| line.strip_prefix("search")).unwrap_or("");
    format!(
        "search {namespace}.svc.{DOMAIN} svc.{DOMAIN} {DOMAIN} {searched}\nnameserver {address}\noptions ndots:5\n"
    )
}

/// Writes `hosts` anew, as the kubelet does for each container. It leaves the other two files.
pub fn restore_hosts(folder: &Path, pod: &Pod, sandbox: &Sandbox) -> Result<()> {
    let (path, text) = (folder.join(FILES[0]), hosts(pod, sandbox));
    if path.metadata().is_ok_and(|it| it.len() == text.len() as u64)
        && fs::read(&path)? == text.as_bytes()
    {
        return Ok(());
    }
    fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
}

fn hosts(pod: &Pod, sandbox: &Sandbox) -> String {
    let spec = spec_of(pod);
    let mut text = if spec.host_network == Some(true) {
        "# Kubernetes-managed hosts file (host network).\n".to_owned()
            + &fs::read_to_string("/etc/hosts").unwrap_or_default()
    } else {
        let standard: String =
            STANDARD_HOSTS.map(|(address, names)| format!("{address}\t{names}\n")).concat();
        let full = full_name(pod).map(|name| name + "\t").unwrap_or_default();
        format!(
            "# Kubernetes-managed hosts file.\n{standard}{}\t{full}{}\n",
            sandbox.ip,
            hostname(pod)
        )
    };
    if let Some(aliases) = spec.host_aliases.as_ref().filter(|aliases| !aliases.is_empty()) {
        text += "\n# Entries added by HostAliases.\n";
        for alias in aliases {
            text += &format!(
                "{}\t{}\n",
                alias.ip,
                alias.hostnames.clone().unwrap_or_default().join("\t")
            );
        }
    }
    text
}

/// Returns the host's `resolv.conf`. A resolver on the host's loopback is out of a pod's reach, so
/// systemd's upstream servers replace it.
fn host_resolver(own_network: bool) -> String {
    let text = resolv_conf_of_host();
    if own_network && servers_in(&text).all(|server| server.is_loopback()) {
        return fs::read_to_string("/run/systemd/resolve/resolv.conf").unwrap_or(text);
    }
    text
}

fn resolver(inherited: &str, config: Option<&PodDNSConfig>) -> String {
    let (mut servers, mut searches, mut options) = (Vec::new(), Vec::new(), Vec::new());
    for line in inherited.lines() {
        let mut words = line.split_whitespace().map(String::from);
        match words.next().as_deref() {
            Some("nameserver") => servers.extend(words.next()),
            Some("search") => searches = words.filter(|domain| domain != ".").collect(),
            Some("options") => options.extend(words),
            _ => {}
        }
    }
    let config = config.cloned().unwrap_or_default();
    for (list, more) in [(&mut servers, config.nameservers), (&mut searches, config.searches)] {
        list.extend(more.into_iter().flatten());
        let mut seen = std::collections::HashSet::new();
        list.retain(|each| seen.insert(each.clone()));
    }
    for option in config.options.into_iter().flatten() {
        let name = option.name.unwrap_or_default();
        options.retain(|each| each.split(':').next() != Some(&name));
        let value = option.value.filter(|value| !value.is_empty());
        options.push(value.map_or(name.clone(), |value| format!("{name}:{value}")));
    }
    let line = |keyword: &str, words: &[String]| {
        if words.is_empty() { String::new() } else { format!("{keyword} {}\n", words.join(" ")) }
    };
    let servers: String = servers.chunks(1).map(|server| line("nameserver", server)).collect();
    line("search", &searches) + &servers + &line("options", &options)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn dns_config_joins_the_hosts_settings() {
        let host = "# note\nnameserver 10.0.0.2\nsearch a.example\noptions ndots:1 edns0\n";
        let config = json!({"nameservers": ["10.0.0.2", "10.0.0.3"], "options": [{"name": "ndots", "value": "2"}]});
        assert_eq!(
            resolver(host, Some(&from_value(config).unwrap())),
            "search a.example\nnameserver 10.0.0.2\nnameserver 10.0.0.3\noptions edns0 ndots:2\n"
        );
    }
}
