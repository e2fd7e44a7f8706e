//! The firewall rules that send a Service's connections to its pods, as kube-proxy's do.
//!
//! They act only on what comes from the bridge or is routed to it, and they work without mountlet.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;

use super::bridge::{Bridge, PREFIX_LENGTH};
use super::iptables::{self, iptables};
use crate::linux::interface::{self, Route};
use crate::log::OrLog;

/// One port of a Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Forward {
    /// `tcp` or `udp`.
    pub protocol: &'static str,
    pub from: SocketAddrV4,
    pub to: Vec<SocketAddrV4>,
}

/// Returns the rules that lead to the bridge's own chains, by table.
fn entrances(bridge: &Bridge) -> [(&'static str, String); 6] {
    let (name, subnet) = (&bridge.name, bridge.subnet());
    [
        ("nat", format!("PREROUTING -i {name} -j {name}")),
        ("nat", format!("OUTPUT -o {name} -j {name}")),
        // A pod would else answer its neighbour directly, from an address that was not called.
        (
            "nat",
            format!("POSTROUTING -s {subnet} -o {name} -m conntrack --ctstate DNAT -j MASQUERADE"),
        ),
        ("filter", format!("FORWARD -i {name} -j {name}")),
        ("filter", format!("OUTPUT -o {name} -j {name}")),
        ("filter", format!("INPUT -i {name} -m conntrack --ctstate DNAT -j ACCEPT")),
    ]
}

/// Makes the bridge's chains, unless they are there, and leads to them.
pub fn set_up(bridge: &Bridge) -> Result<()> {
    for table in ["nat", "filter"] {
        iptables(&format!("-t {table} -N {}", bridge.name)).or_debug("make a firewall chain");
    }
    entrances(bridge).iter().try_for_each(|(table, rule)| iptables::ensure(table, "-I", rule))
}

pub fn take_down(bridge: &Bridge) {
    let rules = entrances(bridge).map(|(table, rule)| format!("-t {table} -D {rule}"));
    let chains = ["nat -F", "nat -X", "filter -F", "filter -X"];
    for command in rules.into_iter().chain(chains.map(|it| format!("-t {it} {}", bridge.name))) {
        iptables(&command).or_debug("remove a firewall rule");
    }
}

/// Replaces all forwards, and lets go of the chosen addresses that have none.
pub fn write(bridge: &Bridge, forwards: &[Forward]) -> Result<()> {
    let addresses = forwards.iter().map(|it| *it.from.ip());
    let chosen = BTreeSet::from_iter(addresses.filter(|&it| !bridge.is_for_services(it)));
    iptables::restore(&rules(bridge, &chosen, forwards))?;
    let is_stale = |route: &&Route| {
        route.interface == bridge.name
            && route.netmask.is_broadcast()
            && !chosen.contains(&route.destination)
    };
    interface::routes()?.iter().filter(is_stale).try_for_each(Route::remove)
}

/// `chosen` are the addresses that manifests name, outside the bridge's own.
fn rules(bridge: &Bridge, chosen: &BTreeSet<Ipv4Addr>, forwards: &[Forward]) -> String {
    let chain = &bridge.name;
    let mut text = format!("*nat\n:{chain} - [0:0]\n");
    for Forward { protocol, from, to } in forwards {
        for (index, target) in to.iter().enumerate() {
            let share = match to.len() - index {
                1 => String::new(),
                left => {
                    format!(" -m statistic --mode random --probability {:.6}", 1.0 / left as f64)
                }
            };
            let (address, port) = (from.ip(), from.port());
            text += &format!(
                "-A {chain} -d {address} -p {protocol} --dport {port}{share} -j DNAT \
                 --to-destination {target}\n"
            );
        }
    }
    text += &format!("COMMIT\n*filter\n:{chain} - [0:0]\n");
    // What still has a Service's address has found no ready pod. A reset has no rate limit.
    let own = bridge.services.map(|first| format!("{first}/{PREFIX_LENGTH}"));
    for addresses in own.into_iter().chain(chosen.iter().map(Ipv4Addr::to_string)) {
        text += &format!("-A {chain} -d {addresses} -p tcp -j REJECT --reject-with tcp-reset\n");
        text += &format!("-A {chain} -d {addresses} -j REJECT\n");
    }
    text + "COMMIT\n"
}
