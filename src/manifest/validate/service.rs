//! Services.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::ServiceSpec;

use super::format::{self, Format};
use super::rules::{PORTS, PROTOCOLS};
use super::{config, meta, probe};
use crate::manifest::field::Field;
use crate::manifest::{items, text_of};

const TYPES: &[&str] = &["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"];

pub fn spec(spec: &ServiceSpec, at: &Field) {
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
