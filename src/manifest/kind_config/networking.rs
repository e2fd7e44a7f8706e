//! A kind file's `networking` and `extraPortMappings`. mountlet uses neither, and holds them to the
//! rules of kind's `Cluster.Validate`.

use std::net::{IpAddr, Ipv4Addr};

use serde::Deserialize;

use crate::manifest::field::Field;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Networking {
    ip_family: String,
    api_server_port: i32,
    #[serde(rename = "apiServerAddress")]
    _api_server_address: String,
    pod_subnet: String,
    service_subnet: String,
    #[serde(rename = "disableDefaultCNI")]
    _disable_default_cni: bool,
    kube_proxy_mode: String,
    #[serde(rename = "dnsSearch")]
    _dns_search: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PortMapping {
    container_port: i32,
    host_port: i32,
    listen_address: String,
    protocol: String,
}

impl Networking {
    pub fn validate(&self, at: &Field) {
        check_choice(&self.ip_family, &["ipv4", "ipv6", "dual"], &at.child("ipFamily"));
        let modes = ["iptables", "ipvs", "nftables", "none"];
        check_choice(&self.kube_proxy_mode, &modes, &at.child("kubeProxyMode"));
        check_port(self.api_server_port, &at.child("apiServerPort"));
        for (key, list) in
            [("podSubnet", &self.pod_subnet), ("serviceSubnet", &self.service_subnet)]
        {
            if !list.is_empty() {
                self.check_subnets(list, &at.child(key));
            }
        }
    }

    fn check_subnets(&self, list: &str, at: &Field) {
        let Some(are_v6) = list.split(',').map(is_v6_subnet).collect::<Option<Vec<_>>>() else {
            let cure = "write it like 10.244.0.0/16, with a comma and no space between two";
            return at.refuse_with(format!("{list:?} is not in CIDR notation"), cure);
        };
        let wanted = match (self.ip_family.as_str(), &are_v6[..]) {
            ("" | "ipv4", [false]) | ("ipv6", [true]) => return,
            ("dual", [_] | [true, false] | [false, true]) => return,
            ("" | "ipv4", _) => "one IPv4 subnet, as ipFamily is ipv4",
            ("ipv6", _) => "one IPv6 subnet, as ipFamily is ipv6",
            ("dual", _) => "one subnet, or one of each family",
            // The family has been refused.
            _ => return,
        };
        at.refuse_with(format!("must be {wanted}"), "change it, or ipFamily");
    }
}

/// Tells whether a subnet is one of IPv6. Returns `None` if the text is no subnet.
fn is_v6_subnet(text: &str) -> Option<bool> {
    let (address, length) = text.split_once('/').filter(|_| !text.contains('+'))?;
    let (address, length) = (address.parse::<IpAddr>().ok()?, length.parse::<u8>().ok()?);
    (length <= if address.is_ipv6() { 128 } else { 32 }).then(|| address.to_canonical().is_ipv6())
}

/// Validates the port mappings of the node at `at`.
pub fn validate_ports(mappings: &Option<Vec<PortMapping>>, at: &Field) {
    let mut bound: Vec<(i32, String, IpAddr)> = Vec::new();
    for (mapping, at) in at.each("extraPortMappings", mappings) {
        let protocol = match mapping.protocol.as_str() {
            "" => "TCP".to_owned(),
            given => given.to_uppercase(),
        };
        check_choice(&protocol, &["TCP", "UDP", "SCTP"], &at.child("protocol"));
        check_port(mapping.container_port, &at.child("containerPort"));
        check_port(mapping.host_port, &at.child("hostPort"));
        // 0 and -1 ask for any free port.
        if mapping.host_port <= 0 {
            continue;
        }
        let address = match mapping.listen_address.as_str() {
            "" => Ok(Ipv4Addr::UNSPECIFIED.into()),
            given => given.parse().map(|address: IpAddr| address.to_canonical()),
        };
        let Ok(address) = address else {
            let message = format!("{:?} is not an IP address", mapping.listen_address);
            at.child("listenAddress").refuse_with(message, "write one such as 127.0.0.1");
            continue;
        };
        let clashes = |(port, its_protocol, its_address): &(i32, String, IpAddr)| {
            let overlaps =
                address == *its_address || address.is_unspecified() || its_address.is_unspecified();
            *port == mapping.host_port && *its_protocol == protocol && overlaps
        };
        if bound.iter().any(clashes) {
            let message = "another mapping of this node has the same port, protocol and address";
            at.child("hostPort").refuse_with(message, "change or remove one");
        }
        bound.push((mapping.host_port, protocol, address));
    }
}

fn check_port(port: i32, at: &Field) {
    if !(-1..=65535).contains(&port) {
        at.refuse_with(format!("{port} is not a port"), "use a number up to 65535");
    }
}

/// Refuses a value that is neither empty nor one of `choices`.
fn check_choice(value: &str, choices: &[&str], at: &Field) {
    if !value.is_empty() && !choices.contains(&value) {
        at.refuse_with(
            format!("kind does not know {value:?}"),
            format!("use one of {}", choices.join(", ")),
        );
    }
}
