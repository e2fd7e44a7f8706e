//! The parts of OCI's and Docker's JSON documents that mountlet reads.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::Config;
use super::digest::Digest;

/// The most bytes in a manifest, an index or a configuration.
pub const DOCUMENT_LIMIT: u64 = 8 << 20;
/// The most indexes on the way to a manifest.
pub const NESTING_LIMIT: usize = 8;

#[derive(Clone, Debug, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    #[serde(default, deserialize_with = "nullable")]
    pub annotations: BTreeMap<String, String>,
}

pub struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

pub enum Document {
    Index(Vec<Descriptor>),
    Manifest(Manifest),
}

impl Document {
    /// Parses an index or a manifest. It goes by the fields, as media types are optional and often
    /// wrong.
    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            #[serde(default, deserialize_with = "nullable")]
            layers: Vec<Descriptor>,
        }
        match serde_json::from_slice(json).context("the manifest is malformed")? {
            Fields { manifests: Some(entries), config: None, .. } => Ok(Self::Index(entries)),
            Fields { manifests: None, config: Some(config), layers } => {
                Ok(Self::Manifest(Manifest { config, layers }))
            }
            _ => bail!("the manifest is neither OCI nor Docker schema 2; build the image again"),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Platform {
    #[serde(default, deserialize_with = "nullable")]
    pub os: String,
    #[serde(default, deserialize_with = "nullable")]
    pub architecture: String,
    #[serde(default, deserialize_with = "nullable")]
    variant: String,
}

impl Platform {
    pub fn own() -> Self {
        let (architecture, variant) = match std::env::consts::ARCH {
            "x86_64" => ("amd64", "v1"),
            "aarch64" => ("arm64", "v8"),
            "arm" => ("arm", "v7"),
            "x86" => ("386", ""),
            "powerpc64" => ("ppc64le", ""),
            "loongarch64" => ("loong64", ""),
            other => (other, ""),
        };
        Self { os: "linux".into(), architecture: architecture.into(), variant: variant.into() }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.os, self.architecture)
    }
}

/// The entry of an index that suits this machine best.
pub fn choose(entries: &[Descriptor]) -> Result<&Descriptor> {
    let own = Platform::own();
    let distance = |entry: &Descriptor| match &entry.platform {
        Some(other) if other.os != own.os || other.architecture != own.architecture => None,
        Some(other) if other.variant.is_empty() || other.variant == own.variant => Some(0),
        Some(other) if other.variant < own.variant => Some(1),
        Some(_) => Some(2),
        None => Some(3),
    };
    let suitable = entries.iter().filter_map(|entry| Some((distance(entry)?, entry)));
    suitable.min_by_key(|(distance, _)| *distance).map(|(_, entry)| entry).with_context(|| {
        let offered = entries.iter().filter_map(|entry| Some(entry.platform.as_ref()?.to_string()));
        format!(
            "the image is not built for {own}, only for [{}]",
            Vec::from_iter(offered).join(", ")
        )
    })
}

/// An image's configuration blob.
pub struct Configuration {
    pub id: Digest,
    pub platform: Platform,
    pub config: Config,
    /// The digests of the layers, uncompressed.
    pub diff_ids: Vec<Digest>,
}

impl Configuration {
    /// Parses a configuration blob. `layer_count` is what the manifest lists.
    pub fn parse(json: &[u8], layer_count: usize) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            #[serde(flatten)]
            platform: Platform,
            config: Option<Process>,
            rootfs: Rootfs,
        }
        #[derive(Deserialize)]
        struct Rootfs {
            diff_ids: Option<Vec<Digest>>,
        }
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Process {
            user: Option<String>,
            env: Option<Vec<String>>,
            entrypoint: Option<Vec<String>>,
            cmd: Option<Vec<String>>,
            working_dir: Option<String>,
            stop_signal: Option<String>,
            volumes: Option<BTreeMap<String, IgnoredAny>>,
        }
        let Fields { platform, config, rootfs } = serde_json::from_slice(json)
            .context("its configuration is not that of a container image")?;
        let diff_ids = rootfs.diff_ids.unwrap_or_default();
        ensure!(
            diff_ids.len() == layer_count,
            "its manifest lists {layer_count} layers, but its configuration {}",
            diff_ids.len()
        );
        let process = config.unwrap_or_default();
        let config = Config {
            user: process.user.unwrap_or_default(),
            env: process.env.unwrap_or_default(),
            entrypoint: process.entrypoint.unwrap_or_default(),
            cmd: process.cmd.unwrap_or_default(),
            working_dir: process.working_dir.unwrap_or_default(),
            stop_signal: process.stop_signal.filter(|signal| !signal.is_empty()),
            volumes: process.volumes.unwrap_or_default().into_keys().collect(),
        };
        Ok(Self { id: Digest::of(json), platform, config, diff_ids })
    }
}

/// Deserializes `null` as the default value, since Go writes an empty list or map as `null`.
pub fn nullable<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_configuration_is_read_with_its_nulls() {
        let json = json!({
            "rootfs": {"diff_ids": null},
            "config": {"User": "1:2", "Env": null, "Cmd": ["sh"], "WorkingDir": "/w",
                       "StopSignal": "SIGINT", "Volumes": {"/b": {}, "/a": null}},
        });
        let expected = Config {
            user: "1:2".into(),
            cmd: vec!["sh".into()],
            working_dir: "/w".into(),
            stop_signal: Some("SIGINT".into()),
            volumes: vec!["/a".into(), "/b".into()],
            ..Config::default()
        };
        assert_eq!(Configuration::parse(json.to_string().as_bytes(), 0).unwrap().config, expected);
        assert!(Configuration::parse(json.to_string().as_bytes(), 1).is_err());
    }

    #[test]
    fn the_plainest_variant_of_this_platform_is_chosen() {
        let own = Platform::own().architecture;
        let entry = |size: u64, os: &str, architecture: &str, variant: &str| {
            let platform = json!({"os": os, "architecture": architecture, "variant": variant});
            let entry = json!({"digest": Digest::of(""), "size": size, "platform": platform});
            serde_json::from_value(entry).unwrap()
        };
        let entries = [
            entry(0, "windows", &own, ""),
            entry(1, "linux", "mips", ""),
            entry(2, "linux", &own, "v9"),
            entry(3, "linux", &own, ""),
        ];
        assert_eq!(choose(&entries).unwrap().size, 3);
        assert!(choose(&entries[..2]).unwrap_err().to_string().contains("linux/mips"));
    }
}
