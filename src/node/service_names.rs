//! Finding Services' names in manifests, errors and lookups, to say which of them are not there.

use std::collections::{BTreeSet, HashSet};

use crate::dns::DOMAIN;
use crate::manifest::{Key, Kind, Object};

/// Bounds the memory and the hints that a pod can cause by making up names.
const MOST_NAMES: usize = 1024;
const MOST_HINTS: usize = 100;

/// Returns the words of a text that could be names of hosts.
pub fn hosts_in(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_ascii_alphanumeric() && !"-.".contains(it))
}

/// Returns the Services that a text names as `NAME.NAMESPACE.svc`, with or without the domain.
pub fn named_in(text: &str) -> impl Iterator<Item = Key> {
    hosts_in(text).filter_map(|host| {
        let host = host.trim_end_matches('.');
        let host = host.strip_suffix(DOMAIN).map_or(Some(host), |it| it.strip_suffix('.'))?;
        let mut labels = host.strip_suffix(".svc")?.rsplit('.').filter(|it| !it.is_empty());
        let namespace = labels.next()?;
        Some(Key::new(Kind::Service, namespace, labels.next()?))
    })
}

/// Says that a Service is not there, and what to do.
pub fn hint(service: &Key) -> String {
    let Key { namespace, name, .. } = service;
    if (namespace.as_str(), name.as_str()) == ("default", "kubernetes") {
        return "there is no Service kubernetes, as mountlet has no Kubernetes API".to_owned();
    }
    format!("there is no Service {name} in namespace {namespace}; add it, or correct the name")
}

/// Returns a notice for each Service that pods or volumes name, and that neither they nor `exists`
/// have. Without any Service, no name server could say so.
pub fn notices(objects: &[Object], exists: impl Fn(&Key) -> bool) -> Vec<String> {
    let (mut notices, mut seen) =
        (Vec::new(), BTreeSet::from_iter(objects.iter().map(Object::key)));
    for object in objects {
        let text = match object {
            Object::StorageClass(it) => serde_json::to_string(&it.parameters),
            Object::PersistentVolume(it) => serde_json::to_string(&it.spec),
            Object::Mounter(it) => serde_json::to_string(&it.spec),
            other => serde_json::to_string(&other.pod_spec()),
        };
        for service in named_in(&text.unwrap_or_default().replace("\\n", " ")) {
            if seen.insert(service.clone()) && !exists(&service) {
                notices.push(format!("{} names a Service, but {}", object.key(), hint(&service)));
            }
        }
    }
    notices
}

/// The failed lookups of a node's pods.
#[derive(Default)]
pub struct Misses {
    /// The names that a resolver has tried in its own namespace first.
    searched: HashSet<String>,
    hinted: HashSet<Key>,
}

impl Misses {
    /// Returns the Service that a failed lookup has meant, the first time.
    ///
    /// A resolver tries `example.com` with each search domain, and so asks for the Service
    /// `example` in the namespace `com`. That is not meant, unless `is_namespace` says so.
    pub fn meant(&mut self, name: &str, is_namespace: impl Fn(&str) -> bool) -> Option<Key> {
        let short = name.strip_suffix(DOMAIN)?.strip_suffix(".svc.")?;
        let (first, namespace) = short.rsplit_once('.')?;
        let is_searched = self.searched.contains(short);
        if first.contains('.') {
            if self.searched.len() == MOST_NAMES {
                self.searched.clear();
            }
            self.searched.extend((!is_searched).then(|| first.to_owned()));
            return None;
        }
        let service = Key::new(Kind::Service, namespace, first);
        let is_meant = is_namespace(namespace) || !is_searched;
        (is_meant && self.hinted.len() < MOST_HINTS && self.hinted.insert(service.clone()))
            .then_some(service)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn services_are_found_by_their_qualified_names() {
        let text = "//smb.a.svc.cluster.local/share http://db-0.db.b.svc:80 c.d.svc.cluster.local. \
                    e.svc $(X).f.svc g.h.svc.example i.j.svcs";
        let found = named_in(text).map(|it| format!("{}.{}", it.name, it.namespace));
        assert_eq!(Vec::from_iter(found), ["smb.a", "db.b", "c.d"]);
    }

    #[test]
    fn a_search_for_an_outside_name_means_no_service() {
        let mut misses = Misses::default();
        let mut meant = |typed: &str| {
            let searched = ["default.svc.", "svc.", ""].map(|it| format!("{typed}.{it}{DOMAIN}"));
            let all = searched.into_iter().chain([typed.to_owned()]);
            let found =
                all.filter_map(|name| misses.meant(&name, |it| ["default", "b"].contains(&it)));
            Vec::from_iter(found.map(|it| format!("{}.{}", it.name, it.namespace))).concat()
        };
        let typed =
            ["example.com", "www.example.com", "a", "a", "a.b", "a.c.svc", "a.d.svc.cluster.local"];
        assert_eq!(typed.map(&mut meant), ["", "", "a.default", "", "a.b", "a.c", "a.d"]);
    }
}
