//! Services.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{Service, ServiceSpec};

use super::format::{self, Format};
use super::rules::{PORTS, PROTOCOLS};
use super::{config, meta, probe};
use crate::manifest::field::Field;
use crate::manifest::{items, text_of};

const TYPES: &[&str] = &["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"];

pub fn service(service: &Service, at: &Field) {
    let starts_with_digit =
        text_of(&service.metadata.name).starts_with(|it: char| it.is_ascii_digit());
    at.child("metadata.name").refuse_if(starts_with_digit, "must start with a letter");
    if let Some(it) = &service.spec {
        spec(it, &at.child("spec"));
        reach(it, &at.child("spec"));
    }
}

/// Validates the fields that say from where a Service is reached.
fn reach(spec: &ServiceSpec, at: &Field) {
    let has_node_ports = matches!(text_of(&spec.type_), "NodePort" | "LoadBalancer");
    for (port, at) in at.each("ports", &spec.ports) {
        let (number, at) = (port.node_port.filter(|&it| it != 0), at.child("nodePort"));
        at.within(number, PORTS);
        at.refuse_if(
            number.is_some() && !has_node_ports,
            "needs the type NodePort or LoadBalancer",
        );
    }
    at.each("externalIPs", &spec.external_ips).for_each(|(it, at)| at.format(it, Format::Ip));
    at.each("ipFamilies", &spec.ip_families).for_each(|(it, at)| at.one_of(it, &["IPv4", "IPv6"]));
    let policies = ["SingleStack", "PreferDualStack", "RequireDualStack"];
    at.child("ipFamilyPolicy").one_of_if_set(&spec.ip_family_policy, &policies);
    at.child("internalTrafficPolicy")
        .one_of_if_set(&spec.internal_traffic_policy, &["Cluster", "Local"]);
    let (policy, at) = (text_of(&spec.external_traffic_policy), at.child("externalTrafficPolicy"));
    at.one_of(policy, &["", "Cluster", "Local"]);
    let is_external = has_node_ports || !items(&spec.external_ips).is_empty();
    at.refuse_if(!policy.is_empty() && !is_external, "needs node ports or externalIPs");
}

fn spec(spec: &ServiceSpec, at: &Field) {
    let (kind, address) = (text_of(&spec.type_), text_of(&spec.cluster_ip));
    at.child("type").one_of(kind, TYPES);
    at.child("sessionAffinity").one_of_if_set(&spec.session_affinity, &["None", "ClientIP"]);
    meta::labels(&spec.selector, &at.child("selector"));
    let cluster_ip = at.child("clusterIP");
    match (kind, address) {
        ("ExternalName", _) => {
            let name = text_of(&spec.external_name);
            at.child("externalName")
                .format(name.strip_suffix('.').unwrap_or(name), Format::Subdomain);
            cluster_ip.refuse_if(!address.is_empty(), "cannot go with the type ExternalName");
        }
        (_, "None") => cluster_ip.refuse_if(kind != "ClusterIP", "None needs the type ClusterIP"),
        _ => {
            at.child("ports")
                .refuse_if(items(&spec.ports).is_empty(), "required, unless clusterIP is None");
            cluster_ip.format_if_set(&spec.cluster_ip, Format::Ip);
            let is_special =
                format::ip(address).is_some_and(|it| config::is_special(it) || it.is_multicast());
            cluster_ip.refuse_if(
                is_special,
                "must not be unspecified, loopback, link-local or multicast",
            );
        }
    }
    let (mut names, mut numbers) = (HashSet::new(), HashSet::new());
    for (port, at) in at.each("ports", &spec.ports) {
        if items(&spec.ports).len() > 1 {
            at.child("name").required(text_of(&port.name));
        }
        at.child("name").format_if_set(&port.name, Format::Label);
        at.child("name").unique(text_of(&port.name), &mut names);
        at.child("port").within(Some(port.port), PORTS);
        at.child("protocol").one_of_if_set(&port.protocol, PROTOCOLS);
        at.refuse_if(
            !numbers.insert((port.port, &port.protocol)),
            "repeats a port and its protocol",
        );
        port.target_port.iter().for_each(|it| probe::port(it, &at.child("targetPort")));
    }
}
