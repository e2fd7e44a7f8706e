//! Which pods may be the servers of volumes, judged by the Services that those volumes name.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret, Service};
use serde::Serialize;

use super::object::selects;
use crate::driver::NAMESPACE;
use crate::manifest::mounter::DRIVER;
use crate::manifest::{Kind, Resource};
use crate::store::Store;

/// The Services that a pod is behind.
pub struct Fronts<'a> {
    store: &'a Store,
    services: Vec<Arc<Service>>,
}

impl<'a> Fronts<'a> {
    pub fn of(store: &'a Store, pod: &Pod) -> Self {
        let mut services = store.list::<Service>();
        services.retain(|service| selects(service, pod));
        Self { store, services }
    }

    pub fn is_empty(&self) -> bool {
        self.services.is_empty()
    }

    /// Tells whether a volume or a snapshot names one of them: itself, in a Secret that it names,
    /// or, if it is a Mounter's, in the settings of any Mounter.
    pub fn are_named_by(&self, source: &impl Serialize) -> bool {
        if self.is_empty() {
            return false;
        }
        let store = self.store;
        let mut texts = vec![serde_json::to_string(source).unwrap_or_default()];
        let is_mounters = texts[0].contains(DRIVER);
        if is_mounters {
            texts.extend(serde_json::to_string(&store.objects(Kind::Mounter)));
            let maps =
                store.list::<ConfigMap>().into_iter().filter(|it| it.namespace() == NAMESPACE);
            texts.extend(maps.flat_map(|it| it.data.clone().unwrap_or_default().into_values()));
        }
        for secret in store.list::<Secret>() {
            if is_mounters && secret.namespace() == NAMESPACE
                || texts[0].contains(&format!("\"{}\"", secret.name()))
            {
                let values = secret.data.iter().flatten();
                texts.extend(
                    values.map(|(_, value)| String::from_utf8_lossy(&value.0).into_owned()),
                );
            }
        }
        let mut hosts = texts.iter().flat_map(|text| super::service_names::hosts_in(text));
        hosts.any(|host| self.services.iter().any(|service| is_called(service, host)))
    }
}

fn is_called(service: &Service, host: &str) -> bool {
    let qualified = format!(".{}.{}.", service.name(), service.namespace());
    host == service.name()
        || format!(".{host}.").contains(&qualified)
        || service.spec.as_ref().is_some_and(|spec| spec.cluster_ip.as_deref() == Some(host))
}
