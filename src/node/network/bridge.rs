//! An engine's bridge, its subnet, and the firewall rules that let its pods out.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Once;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::iptables::{self, iptables};
use super::proxy;
use crate::linux::interface;
use crate::log::OrLog;
use crate::report;
use crate::state::{self, Keep};

/// The addresses that subnets are cut from: 10.208.0.0/12.
const POOL: Ipv4Addr = Ipv4Addr::new(10, 208, 0, 0);
pub const PREFIX_LENGTH: u32 = 20;
const SUBNETS: u32 = 256;

/// The chains that the portmap plugin makes and never removes, with the chains that jump to them.
const PORTMAP_CHAINS: [(&str, &[&str]); 3] = [
    ("CNI-HOSTPORT-DNAT", &["PREROUTING", "OUTPUT"]),
    ("CNI-HOSTPORT-MASQ", &["POSTROUTING"]),
    ("CNI-HOSTPORT-SETMARK", &[]),
];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bridge {
    pub name: String,
    pub gateway: Ipv4Addr,
    /// The first address of a second subnet, for cluster IPs. It is taken at the first Service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub services: Option<Ipv4Addr>,
}

impl Bridge {
    /// How many addresses a subnet has.
    pub const ADDRESSES: u32 = 1 << (32 - PREFIX_LENGTH);

    /// Returns the first and the last address of the pods' subnet.
    pub fn pods(&self) -> [Ipv4Addr; 2] {
        [self.gateway, self.gateway | !netmask()]
    }

    pub fn service_address(&self, place: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.services.map_or(0, Ipv4Addr::to_bits) + place)
    }

    pub fn is_for_services(&self, address: Ipv4Addr) -> bool {
        Some(address & netmask()) == self.services
    }

    pub fn subnet(&self) -> String {
        format!("{}/{PREFIX_LENGTH}", self.gateway & netmask())
    }

    /// The bridge that `record` names, if it is still there; else a new one.
    pub fn ensure(record: &Path) -> Result<Self> {
        let _one_at_a_time = lock_network()?;
        if let Some(bridge) = read(record) {
            if interface::routes()?.iter().any(|route| route.interface == bridge.name) {
                bridge.add_rules();
                return Ok(bridge);
            }
            bridge.take_down()?;
        }
        let name = format!("mountlet{:06x}", uuid::Uuid::new_v4().as_fields().0 >> 8);
        let bridge = Self { name, gateway: free_gateway(&interface::routes()?)?, services: None };
        state::record::write(record, &bridge, Keep::Crash)?;
        interface::add_bridge(&bridge.name, bridge.gateway, netmask())?;
        bridge.add_rules();
        Ok(bridge)
    }

    /// As [`Self::ensure`], with the route and the chains that Services need.
    pub fn ensure_for_services(record: &Path) -> Result<Self> {
        let mut bridge = Self::ensure(record)?;
        let _one_at_a_time = lock_network()?;
        let destination = match bridge.services {
            Some(first) => first,
            None => {
                let first =
                    *bridge.services.insert(free_gateway(&interface::routes()?)? & netmask());
                state::record::write(record, &bridge, Keep::Crash)?;
                first
            }
        };
        interface::Route { interface: bridge.name.clone(), destination, netmask: netmask() }
            .add()?;
        proxy::set_up(&bridge)?;
        Ok(bridge)
    }

    /// Routes an address that a manifest has chosen to the bridge. If the host or another node has
    /// it, this returns their interface instead.
    pub fn take_address(&self, destination: Ipv4Addr) -> Result<Option<String>> {
        let own = interface::Route {
            interface: self.name.clone(),
            destination,
            netmask: Ipv4Addr::BROADCAST,
        };
        if self.is_for_services(destination) || interface::routes()?.contains(&own) {
            return Ok(None);
        }
        let _one_at_a_time = lock_network()?;
        // A route as wide as 10.0.0.0/8 is a way out.
        let holds_it = |it: &interface::Route| {
            it.netmask.to_bits().count_ones() > 8 && destination & it.netmask == it.destination
        };
        match interface::routes()?.into_iter().find(holds_it) {
            Some(route) => Ok(Some(route.interface)),
            None => own.add().map(|()| None),
        }
    }

    /// Tells whether the bridge that `record` names is there, and has had Services.
    pub fn has_services(record: &Path) -> bool {
        let routes = interface::routes().unwrap_or_default();
        read(record).is_some_and(|bridge| {
            routes
                .iter()
                .any(|it| it.interface == bridge.name && Some(it.destination) == bridge.services)
        })
    }

    pub fn remove(record: &Path) -> Result<()> {
        let Some(bridge) = read(record) else { return Ok(()) };
        let _one_at_a_time = lock_network()?;
        bridge.take_down()?;
        if !interface::routes()?.iter().any(|route| route.interface.starts_with("mountlet")) {
            remove_unused_portmap_chains();
        }
        Ok(fs::remove_file(record)?)
    }

    fn take_down(&self) -> Result<()> {
        if self.services.is_some() {
            proxy::take_down(self);
        }
        for (table, rule) in self.rules() {
            iptables(&format!("-t {table} -D {rule}")).or_debug("remove a firewall rule");
        }
        interface::remove_bridge(&self.name)
    }

    /// Returns the firewall rules, by table. Forwarding needs its own where Docker has set the policy to DROP.
    fn rules(&self) -> [(&str, String); 3] {
        let (name, subnet) = (&self.name, self.subnet());
        [
            ("nat", format!("POSTROUTING -s {subnet} ! -d {subnet} ! -o {name} -j MASQUERADE")),
            ("filter", format!("FORWARD -i {name} -j ACCEPT")),
            (
                "filter",
                format!(
                    "FORWARD -o {name} -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT"
                ),
            ),
        ]
    }

    fn add_rules(&self) {
        let add = |(table, rule): (&str, String)| iptables::ensure(table, "-A", &rule);
        if let Err(error) = self.rules().into_iter().try_for_each(add) {
            static NOTICE: Once = Once::new();
            NOTICE.call_once(|| {
                report::notice(format_args!(
                    "pods can reach each other and this host, but nothing beyond: {error:#}"
                ))
            });
        }
    }
}

/// Reads the bridge's record. One that a loss of power has torn names a bridge that went with it.
fn read(record: &Path) -> Option<Bridge> {
    let consequence = "its bridge and firewall rules stay until the machine restarts";
    state::record::read_or_set_aside(record, consequence).ok().flatten()
}

fn netmask() -> Ipv4Addr {
    Ipv4Addr::from_bits(u32::MAX << (32 - PREFIX_LENGTH))
}

/// Shuts out every other mountlet in this network namespace, whatever its state folder.
fn lock_network() -> Result<File> {
    let namespace = File::open("/proc/self/ns/net")?;
    namespace.lock().context("cannot lock the network namespace")?;
    Ok(namespace)
}

fn free_gateway(routes: &[interface::Route]) -> Result<Ipv4Addr> {
    let subnets = (0..SUBNETS)
        .map(|index| Ipv4Addr::from_bits(POOL.to_bits() + (index << (32 - PREFIX_LENGTH))));
    // A route as wide as 10.0.0.0/8 is a way out, and not a network that would be hidden.
    let overlaps = |subnet: Ipv4Addr, route: &interface::Route| {
        let common = route.netmask & netmask();
        route.netmask.to_bits().count_ones() > 12 && subnet & common == route.destination & common
    };
    let mut free = subnets.filter(|&subnet| !routes.iter().any(|route| overlaps(subnet, route)));
    let subnet =
        free.next().context("all of 10.208.0.0/12 is in use; use --network host or none")?;
    Ok(Ipv4Addr::from_bits(subnet.to_bits() + 1))
}

/// Removes portmap's empty chains. Another runtime's plugin makes these chains again when it needs them.
fn remove_unused_portmap_chains() {
    if !iptables("-t nat -S CNI-HOSTPORT-DNAT").is_ok_and(|rules| rules.lines().count() == 1) {
        return;
    }
    for (chain, callers) in PORTMAP_CHAINS {
        for caller in callers {
            let rules = iptables(&format!("-t nat -S {caller}")).unwrap_or_default();
            if let Some(number) =
                rules.lines().position(|rule| rule.ends_with(&format!("-j {chain}")))
            {
                iptables(&format!("-t nat -D {caller} {number}"))
                    .or_debug("remove a firewall rule");
            }
        }
        iptables(&format!("-t nat -F {chain}"))
            .and_then(|_| iptables(&format!("-t nat -X {chain}")))
            .or_debug("remove a firewall chain");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_that_the_host_uses_is_skipped() {
        let route = |destination: &str, netmask: &str| interface::Route {
            interface: "eth0".into(),
            destination: destination.parse().unwrap(),
            netmask: netmask.parse().unwrap(),
        };
        let routes = [
            route("0.0.0.0", "0.0.0.0"),
            route("10.208.0.0", "255.255.0.0"),
            route("10.209.3.0", "255.255.255.0"),
        ];
        assert_eq!(free_gateway(&routes).unwrap(), Ipv4Addr::new(10, 209, 16, 1));
    }
}
