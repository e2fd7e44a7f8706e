//! The names below `cluster.local`, and the answers that they give.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use hickory_proto::rr::rdata::{A, CNAME, SRV};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use serde::{Deserialize, Serialize};

pub const DOMAIN: &str = "cluster.local";
/// A ready pod may be another one soon.
const SECONDS_TO_LIVE: u32 = 5;
/// Ends a circle of aliases.
const MOST_ALIASES: usize = 8;

/// The entries of each name, which is in lower case and has no last dot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Zone(pub BTreeMap<String, Vec<Entry>>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    Address(Ipv4Addr),
    Port { number: u16, host: String },
    Alias(String),
}

/// Where a lookup ends.
#[derive(Debug, PartialEq, Eq)]
pub enum End {
    Found,
    Missing,
    /// At a name that other servers know.
    Outside(Name),
}

pub fn spelled(name: &Name) -> String {
    name.to_ascii().trim_end_matches('.').to_ascii_lowercase()
}

impl Zone {
    pub fn add(&mut self, name: String, entry: Entry) {
        let entries = self.0.entry(name).or_default();
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }

    /// Returns the records of a name, after those of the aliases that lead to it.
    pub fn look_up(&self, name: &Name, wanted: RecordType) -> (Vec<Record>, End) {
        let (mut name, mut records) = (name.clone(), Vec::new());
        for _ in 0..MOST_ALIASES {
            let text = spelled(&name);
            // A resolver also tries a full name with the host's search domains, which may be slow.
            if !format!(".{text}.").contains(&format!(".{DOMAIN}.")) {
                return (records, End::Outside(name));
            }
            let Some(entries) = self.0.get(&text) else { break };
            let record = |data| Record::from_rdata(name.clone(), SECONDS_TO_LIVE, data);
            let all = Vec::from_iter(entries.iter().filter_map(Entry::data));
            if let [alias @ RData::CNAME(CNAME(target))] = &all[..]
                && wanted != RecordType::CNAME
            {
                records.push(record(alias.clone()));
                name = target.clone();
                continue;
            }
            let is_wanted = |it: &RData| [it.record_type(), RecordType::ANY].contains(&wanted);
            records.extend(all.into_iter().filter(is_wanted).map(record));
            return (records, End::Found);
        }
        (records, End::Missing)
    }
}

impl Entry {
    fn data(&self) -> Option<RData> {
        let whole = |name: &str| Name::from_ascii(format!("{name}.")).ok();
        Some(match self {
            Self::Address(address) => RData::A(A(*address)),
            Self::Port { number, host } => RData::SRV(SRV::new(0, 100, *number, whole(host)?)),
            Self::Alias(target) => RData::CNAME(CNAME(whole(target)?)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_follows_aliases_and_tells_a_missing_name_from_a_missing_type() {
        let mut zone = Zone::default();
        zone.add("a.cluster.local".into(), Entry::Address(Ipv4Addr::LOCALHOST));
        for (name, target) in [("b", "a.cluster.local"), ("c", "c.cluster.local"), ("d", "x.test")]
        {
            zone.add(format!("{name}.cluster.local"), Entry::Alias(target.into()));
        }
        let name = |text| Name::from_ascii(text).unwrap();
        for (asked, wanted, count, end) in [
            ("A.Cluster.Local.", RecordType::A, 1, End::Found),
            ("a.cluster.local.", RecordType::AAAA, 0, End::Found),
            ("b.cluster.local.", RecordType::A, 2, End::Found),
            ("c.cluster.local.", RecordType::A, MOST_ALIASES, End::Missing),
            ("d.cluster.local.", RecordType::A, 1, End::Outside(name("x.test."))),
            ("e.cluster.local.", RecordType::A, 0, End::Missing),
            ("a.cluster.local.lan.", RecordType::A, 0, End::Missing),
            ("mycluster.local.", RecordType::A, 0, End::Outside(name("mycluster.local."))),
        ] {
            let (records, found) = zone.look_up(&name(asked), wanted);
            assert_eq!((records.len(), found), (count, end), "{asked}");
        }
    }
}
