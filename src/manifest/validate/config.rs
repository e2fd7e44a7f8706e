//! ConfigMaps, Secrets and Endpoints. No message holds a value of the first two.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{ConfigMap, Endpoints, Secret};
use serde::de::IgnoredAny;

use super::format::{self, Format};
use super::rules::{PORTS, PROTOCOLS};
use crate::manifest::field::Field;
use crate::manifest::{items, text_of};

pub fn config_map(map: &ConfigMap, at: &Field) {
    let mut size = 0;
    for (key, value) in map.data.iter().flatten() {
        let at = at.child("data").index(key);
        at.format(key, Format::DataKey);
        let is_repeated = map.binary_data.as_ref().is_some_and(|binary| binary.contains_key(key));
        at.refuse_if(is_repeated, "is in binaryData too");
        size += value.len();
    }
    for (key, value) in map.binary_data.iter().flatten() {
        at.child("binaryData").index(key).format(key, Format::DataKey);
        size += value.0.len();
    }
    total_size(size, &at.child("data"));
}

fn total_size(size: usize, at: &Field) {
    if size > 1 << 20 {
        at.refuse_with("must not exceed 1 MiB in all", "split it, or use another kind of volume");
    }
}

/// Validates a Secret. `stringData` has been copied into `data`, and is still there to tell where a
/// key was written.
pub fn secret(secret: &Secret, at: &Field) {
    let holder = |key: &str| match &secret.string_data {
        Some(plain) if plain.contains_key(key) => "stringData",
        _ => "data",
    };
    let field =
        |key: &str| at.child(holder(key)).index(key).reported_at(&at.child("data").index(key));
    let entries = || secret.data.iter().flatten();
    for (key, _) in entries().filter(|(key, _)| !Format::DataKey.allows(key)) {
        // With no space after the colon, YAML takes the value for a part of the key.
        if key.contains([':', '=']) {
            at.child(holder(key))
                .refuse_with("has a key with ':' or '=' in it", "write `key: value`");
        } else {
            field(key).format(key, Format::DataKey);
        }
    }
    total_size(entries().map(|(_, value)| value.0.len()).sum(), &at.child("data"));

    let kind = text_of(&secret.type_);
    let value = |key: &str| Some(secret.data.as_ref()?.get(key)?.0.as_slice());
    let require = |key: &str| field(key).refuse(format!("required in a Secret of type {kind}"));
    let json = |key: &str| match value(key).map(serde_json::from_slice) {
        None => require(key),
        Some(Ok(None::<BTreeMap<String, IgnoredAny>> | Some(_))) => {}
        Some(Err(_)) => field(key).refuse("must be a JSON object"),
    };
    match kind {
        "kubernetes.io/dockercfg" => json(".dockercfg"),
        "kubernetes.io/dockerconfigjson" => json(".dockerconfigjson"),
        "kubernetes.io/basic-auth" if value("username").or(value("password")).is_none() => {
            ["username", "password"].into_iter().for_each(require);
        }
        "kubernetes.io/ssh-auth" if value("ssh-privatekey").is_none_or(<[u8]>::is_empty) => {
            require("ssh-privatekey");
        }
        "kubernetes.io/tls" => {
            ["tls.crt", "tls.key"].into_iter().filter(|key| value(key).is_none()).for_each(require);
        }
        "kubernetes.io/service-account-token" => {
            let key = "kubernetes.io/service-account.name";
            let account = secret.metadata.annotations.as_ref().and_then(|all| all.get(key));
            at.child("metadata.annotations").index(key).required(account.map_or("", |it| it));
        }
        _ => {}
    }
}

pub fn endpoints(endpoints: &Endpoints, at: &Field) {
    for (subset, at) in at.each("subsets", &endpoints.subsets) {
        let is_empty =
            items(&subset.addresses).len() + items(&subset.not_ready_addresses).len() == 0;
        at.refuse_if(is_empty, "needs addresses or notReadyAddresses");
        let ready = at.each("addresses", &subset.addresses);
        for (address, at) in ready.chain(at.each("notReadyAddresses", &subset.not_ready_addresses))
        {
            at.child("ip").format(&address.ip, Format::Ip);
            let is_special = format::ip(&address.ip).is_some_and(is_special);
            at.child("ip").refuse_if(is_special, "must not be unspecified, loopback or link-local");
            at.child("hostname").format_if_set(&address.hostname, Format::Label);
            address
                .node_name
                .iter()
                .for_each(|it| at.child("nodeName").format(it, Format::Subdomain));
        }
        for (port, at) in at.each("ports", &subset.ports) {
            if items(&subset.ports).len() > 1 {
                at.child("name").required(text_of(&port.name));
            }
            at.child("name").format_if_set(&port.name, Format::Label);
            at.child("port").within(Some(port.port), PORTS);
            at.child("protocol").one_of_if_set(&port.protocol, PROTOCOLS);
            if let Some(protocol) = &port.app_protocol {
                at.child("appProtocol").format(protocol, Format::QualifiedName);
            }
        }
    }
}

pub fn is_special(ip: IpAddr) -> bool {
    let ip = ip.to_canonical();
    let is_link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || matches!(ip.octets(), [224, 0, 0, _]),
        IpAddr::V6(ip) => ip.is_unicast_link_local() || ip.segments()[0] & 0xff0f == 0xff02,
    };
    ip.is_unspecified() || ip.is_loopback() || is_link_local
}
