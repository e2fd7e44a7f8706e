//! Where each Service leads: its names and its forwards, worked out from the objects alone.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Endpoints, Pod, Service, ServicePort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::dns::{DOMAIN, Entry, Zone};
use crate::manifest::{Key, Resource};
use crate::node::network::Forward;
use crate::node::object::{
    cluster_ip, has_finished, is_deleting, is_external_name, is_headless, is_ready, selects,
};
use crate::volume::{containers, spec_of};

#[derive(Debug, Default)]
pub struct Table {
    pub zone: Zone,
    pub forwards: Vec<Forward>,
    /// What each Service leads to, for people.
    pub targets: BTreeMap<Key, Vec<String>>,
}

/// A pod behind a Service, or an address of its Endpoints.
struct Backend {
    address: Ipv4Addr,
    hostname: Option<String>,
    /// Its number for each of the Service's ports, if it has that.
    ports: Vec<Option<u16>>,
}

/// The objects that Services lead to.
pub struct Candidates<'a> {
    /// Each with the address at which other pods reach it, oldest first.
    pub pods: &'a [(Arc<Pod>, Ipv4Addr)],
    pub endpoints: &'a [Arc<Endpoints>],
}

impl Table {
    /// Adds a Service, which has its cluster IP by now unless it needs none.
    pub fn add(&mut self, service: &Service, candidates: &Candidates) {
        let spec = service.spec.clone().unwrap_or_default();
        let name = format!("{}.{}.svc.{DOMAIN}", service.name(), service.namespace());
        if is_external_name(service) {
            let target = spec.external_name.unwrap_or_default().trim_end_matches('.').to_owned();
            self.targets.insert(service.key(), vec![target.clone()]);
            return self.zone.add(name, Entry::Alias(target));
        }
        let (ports, mut backends) = (spec.ports.unwrap_or_default(), candidates.behind(service));
        let port_name = |port: &ServicePort| {
            let own = port.name.as_ref().filter(|it| !it.is_empty())?;
            Some(format!("_{own}._{}.{name}", protocol_of(port)?))
        };
        if is_headless(service) {
            for Backend { address, hostname, ports: numbers } in &backends {
                let label = hostname.clone().unwrap_or(address.to_string().replace('.', "-"));
                let host = format!("{label}.{name}");
                self.zone.add(name.clone(), Entry::Address(*address));
                self.zone.add(host.clone(), Entry::Address(*address));
                for (owner, number) in
                    ports.iter().zip(numbers).filter_map(|(it, number)| port_name(it).zip(*number))
                {
                    self.zone.add(owner, Entry::Port { number, host: host.clone() });
                }
            }
        } else if let Some(address) = cluster_ip(service) {
            self.zone.add(name.clone(), Entry::Address(address));
            // With one pod for all, each client keeps to one.
            if spec.session_affinity.as_deref() == Some("ClientIP") {
                backends.truncate(1);
            }
            for (index, port) in ports.iter().enumerate() {
                let (Some(protocol), Ok(number)) = (protocol_of(port), port.port.try_into()) else {
                    continue;
                };
                let to = backends
                    .iter()
                    .filter_map(|it| Some(SocketAddrV4::new(it.address, it.ports[index]?)));
                self.forwards.push(Forward {
                    protocol,
                    from: SocketAddrV4::new(address, number),
                    to: to.collect(),
                });
                if let Some(owner) = port_name(port) {
                    self.zone.add(owner, Entry::Port { number, host: name.clone() });
                }
            }
            backends.retain(|backend| backend.ports.iter().any(Option::is_some));
        } else {
            backends.clear();
        }
        self.targets
            .insert(service.key(), backends.iter().map(|it| it.address.to_string()).collect());
    }
}

impl Candidates<'_> {
    fn behind(&self, service: &Service) -> Vec<Backend> {
        let spec = service.spec.clone().unwrap_or_default();
        let ports = spec.ports.unwrap_or_default();
        if spec.selector.is_none_or(|selector| selector.is_empty()) {
            return self.listed_for(service, &ports);
        }
        let takes_any = spec.publish_not_ready_addresses == Some(true);
        let mut pods = Vec::from_iter(self.pods.iter().filter(|(pod, _)| {
            selects(service, pod) && !has_finished(pod) && (takes_any || is_ready(pod))
        }));
        // A pod that is being deleted still serves while there is no other.
        if !takes_any && pods.iter().any(|(pod, _)| !is_deleting(&**pod)) {
            pods.retain(|(pod, _)| !is_deleting(&**pod));
        }
        let backend = |(pod, address): &(Arc<Pod>, Ipv4Addr)| {
            let is_member = spec_of(pod).subdomain.as_deref() == Some(service.name());
            Backend {
                address: *address,
                hostname: spec_of(pod).hostname.clone().filter(|it| is_member && !it.is_empty()),
                ports: ports.iter().map(|port| target_in(pod, port)).collect(),
            }
        };
        pods.into_iter().map(backend).collect()
    }

    /// Returns the addresses in the Endpoints of a Service without a selector.
    fn listed_for(&self, service: &Service, ports: &[ServicePort]) -> Vec<Backend> {
        let is_own = |it: &&Arc<Endpoints>| {
            (it.namespace(), it.name()) == (service.namespace(), service.name())
        };
        let mut backends = Vec::new();
        for subset in
            self.endpoints.iter().filter(is_own).flat_map(|it| it.subsets.iter().flatten())
        {
            let number = |port: &ServicePort| {
                let name = |name: &Option<String>| name.clone().unwrap_or_default();
                let mut listed = subset.ports.iter().flatten();
                listed.find(|it| name(&it.name) == name(&port.name))?.port.try_into().ok()
            };
            backends.extend(subset.addresses.iter().flatten().filter_map(|it| {
                let (hostname, ports) = (it.hostname.clone(), ports.iter().map(number).collect());
                Some(Backend { address: it.ip.parse().ok()?, hostname, ports })
            }));
        }
        backends
    }
}

fn protocol_of(port: &ServicePort) -> Option<&'static str> {
    ["tcp", "udp"]
        .into_iter()
        .find(|it| port.protocol.as_deref().unwrap_or("TCP").eq_ignore_ascii_case(it))
}

fn target_in(pod: &Pod, port: &ServicePort) -> Option<u16> {
    let number = match &port.target_port {
        Some(IntOrString::String(name)) => {
            let mut own = containers(spec_of(pod)).flat_map(|it| it.ports.iter().flatten());
            own.find(|it| it.name.as_ref() == Some(name) && it.protocol == port.protocol)?
                .container_port
        }
        Some(IntOrString::Int(number)) => *number,
        None => port.port,
    };
    number.try_into().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn pod(last: u8, ready: &str, metadata: Value) -> (Arc<Pod>, Ipv4Addr) {
        let mut pod = json!({
            "metadata": {"namespace": "n", "labels": {"app": "a"}},
            "spec": {"hostname": format!("p{last}"), "subdomain": "s", "containers": [
                {"name": "c", "ports": [{"name": "web", "containerPort": 8000 + u16::from(last)}]},
            ]},
            "status": {"conditions": [{"type": "Ready", "status": ready}]},
        });
        pod["metadata"].as_object_mut().unwrap().extend(metadata.as_object().unwrap().clone());
        (from_value(pod).unwrap(), Ipv4Addr::new(10, 0, 0, last))
    }

    fn table(spec: Value, pods: &[(Arc<Pod>, Ipv4Addr)]) -> Table {
        let metadata = json!({"name": "s", "namespace": "n"});
        let subset =
            json!({"addresses": [{"ip": "10.9.9.9"}], "ports": [{"name": "a", "port": 9}]});
        let endpoints = [from_value(json!({"metadata": metadata, "subsets": [subset]})).unwrap()];
        let mut table = Table::default();
        let service = from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        table.add(&service, &Candidates { pods, endpoints: &endpoints });
        table
    }

    #[test]
    fn a_cluster_ip_leads_to_ready_pods_of_its_namespace_or_to_its_endpoints() {
        let pods = [
            pod(1, "True", json!({"deletionTimestamp": "2026-01-01T00:00:00Z"})),
            pod(2, "False", json!({})),
            pod(3, "True", json!({"namespace": "other"})),
            pod(4, "True", json!({})),
            pod(5, "True", json!({})),
        ];
        let targets = |selector: Value, pods| {
            let ports = json!([{"name": "a", "port": 80, "targetPort": "web"}]);
            let spec = json!({"clusterIP": "10.1.0.1", "selector": selector, "ports": ports});
            format!("{:?}", table(spec, pods).forwards[0].to)
        };
        assert_eq!(targets(json!({"app": "a"}), &pods), "[10.0.0.4:8004, 10.0.0.5:8005]");
        assert_eq!(targets(json!({"app": "a"}), &pods[..3]), "[10.0.0.1:8001]");
        assert_eq!(targets(json!({"app": "b"}), &pods), "[]");
        assert_eq!(targets(json!({}), &pods), "[10.9.9.9:9]");
    }

    #[test]
    fn a_headless_service_names_each_pod() {
        let pods = [pod(1, "True", json!({})), pod(2, "False", json!({}))];
        let names = |takes_any: bool| {
            let spec = json!({
                "clusterIP": "None", "selector": {"app": "a"}, "publishNotReadyAddresses": takes_any,
                "ports": [{"name": "a", "port": 80}],
            });
            let zone = table(spec, &pods).zone.0;
            let short = zone.iter().map(|(name, all)| {
                format!("{}={}", name.trim_end_matches(".n.svc.cluster.local"), all.len())
            });
            Vec::from_iter(short).join(" ")
        };
        assert_eq!(names(false), "_a._tcp.s=1 p1.s=1 s=1");
        assert_eq!(names(true), "_a._tcp.s=2 p1.s=1 p2.s=1 s=2");
    }
}
