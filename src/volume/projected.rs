//! configMap, secret, downwardAPI and projected volumes. The first three are projections with one
//! source.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use anyhow::Result;
use k8s_openapi::api::core::v1::{
    self as api, ConfigMap, ConfigMapProjection, DownwardAPIProjection, KeyToPath, Secret,
    SecretProjection, VolumeProjection,
};

use super::atomic::{self, File, Payload};
use super::{Content, Volume, Volumes, downward, empty_dir, ownership};
use crate::manifest::{Key, Kind, Resource};
use crate::pending::Awaited;
use crate::pending::is_missing;

/// The ConfigMap with the cluster's CA, which is always optional here. Kubernetes puts it in every
/// namespace. Without an API server it has no use.
const CLUSTER_CERTIFICATE: &str = "kube-root-ca.crt";

pub struct Projection {
    plugin: &'static str,
    name: String,
    sources: Vec<VolumeProjection>,
    default_mode: Option<i32>,
}

impl Projection {
    pub fn of(volume: &api::Volume) -> Option<Self> {
        let mut only = VolumeProjection::default();
        let (plugin, default_mode) = if let Some(source) = volume.config_map.clone() {
            let (name, items, optional) = (source.name, source.items, source.optional);
            only.config_map = Some(ConfigMapProjection { name, items, optional });
            ("configmap", source.default_mode)
        } else if let Some(source) = volume.secret.clone() {
            let name = source.secret_name.unwrap_or_default();
            only.secret =
                Some(SecretProjection { name, items: source.items, optional: source.optional });
            ("secret", source.default_mode)
        } else if let Some(source) = volume.downward_api.clone() {
            only.downward_api = Some(DownwardAPIProjection { items: source.items });
            ("downward-api", source.default_mode)
        } else {
            ("projected", volume.projected.as_ref()?.default_mode)
        };
        let sources = volume.projected.as_ref().and_then(|projected| projected.sources.clone());
        Some(Self {
            plugin,
            name: volume.name.clone(),
            sources: sources.unwrap_or(vec![only]),
            default_mode,
        })
    }

    pub fn set_up(&self, pod: &Volumes) -> Result<Volume> {
        let payload = self.payload(pod)?;
        let path = pod.dir(self.plugin, &self.name);
        let real = pod.node.files.create_dir(&path, 0o777)?;
        if self.plugin != "configmap" {
            empty_dir::mount_memory(&real, None)?;
        }
        atomic::write(&real, &payload, ownership::FsGroup::of(pod.spec()))?;
        Ok(Volume { path, read_only: true, content: Content::Projected })
    }

    /// Returns the objects that it is made from.
    pub fn objects<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = Key> + 'a {
        self.sources.iter().flat_map(move |source| {
            let map = source.config_map.iter().map(|it| (Kind::ConfigMap, &it.name));
            let secret = source.secret.iter().map(|it| (Kind::Secret, &it.name));
            map.chain(secret).map(move |(kind, name)| Key::new(kind, namespace, name))
        })
    }

    fn payload(&self, pod: &Volumes) -> Result<Payload> {
        let (store, namespace) = (&pod.node.store, pod.pod.namespace());
        let mut payload = Payload::new();
        for VolumeProjection { config_map, secret, downward_api, .. } in &self.sources {
            if let Some(ConfigMapProjection { name, items, optional }) = config_map {
                let optional = *optional == Some(true) || name == CLUSTER_CERTIFICATE;
                match store.require::<ConfigMap>(namespace, name) {
                    Err(error) if optional && is_missing(&error) => {}
                    found => {
                        let map = found?;
                        let text =
                            map.data.iter().flatten().map(|(key, text)| (key, text.as_bytes()));
                        let binary =
                            map.binary_data.iter().flatten().map(|(key, data)| (key, &data.0[..]));
                        self.add_keys(
                            &mut payload,
                            &*map,
                            text.chain(binary).collect(),
                            items,
                            optional,
                        )?;
                    }
                }
            }
            if let Some(SecretProjection { name, items, optional }) = secret {
                let optional = *optional == Some(true);
                match store.require::<Secret>(namespace, name) {
                    Err(error) if optional && is_missing(&error) => {}
                    found => {
                        let secret = found?;
                        let data =
                            secret.data.iter().flatten().map(|(key, data)| (key, &data.0[..]));
                        self.add_keys(&mut payload, &*secret, data.collect(), items, optional)?;
                    }
                }
            }
            for item in downward_api.iter().flat_map(|source| source.items.iter().flatten()) {
                let text = match (&item.field_ref, &item.resource_field_ref) {
                    (Some(field), _) => downward::field(&pod.pod, &field.field_path)?,
                    (_, Some(resource)) => downward::resource(pod.spec(), "", resource)?,
                    (None, None) => String::new(),
                };
                self.add(&mut payload, &item.path, text.as_bytes(), item.mode);
            }
        }
        Ok(payload)
    }

    fn add_keys(
        &self,
        payload: &mut Payload,
        object: &impl Resource,
        data: BTreeMap<&String, &[u8]>,
        items: &Option<Vec<KeyToPath>>,
        optional: bool,
    ) -> Result<()> {
        let items = items.as_deref().unwrap_or_default();
        if items.is_empty() {
            data.iter().for_each(|(key, content)| self.add(payload, key, content, None));
        }
        for KeyToPath { key, path, mode } in items {
            match data.get(key) {
                Some(content) => self.add(payload, path, content, *mode),
                None if optional => {}
                None => {
                    let message =
                        format!("{} has no key {key}; add it, or set optional: true", object.key());
                    return Err(Awaited::Object.because(message));
                }
            }
        }
        Ok(())
    }

    fn add(&self, payload: &mut Payload, path: &str, content: &[u8], mode: Option<i32>) {
        let path = Path::new(path).components().filter(|name| matches!(name, Component::Normal(_)));
        let mode = mode.or(self.default_mode).unwrap_or(0o644).cast_unsigned();
        payload.insert(path.collect(), File { content: content.to_vec(), mode });
    }
}
