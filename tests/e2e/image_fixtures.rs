//! Builds layers and images, and looks at the store.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use crate::sandbox::{mountlet, sh};

pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
const OCI: &str = "application/vnd.oci.image";

pub fn digest(content: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(content)))
}

pub fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

/// A tar stream, with a line for each entry: `TYPE PATH [CONTENT or TARGET]`. The types are
/// `dir`, `file`, `symlink` and `link`. Paths are written as they are, however odd.
pub fn layer(entries: &str) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for line in entries.trim().lines() {
        let mut words = line.split_whitespace();
        let [kind, path, rest] = [(); 3].map(|()| words.next().unwrap_or_default());
        let (kind, content, target) = match kind {
            "dir" => (EntryType::Directory, "", ""),
            "file" => (EntryType::Regular, rest, ""),
            "symlink" => (EntryType::Symlink, "", rest),
            "link" => (EntryType::Link, "", rest),
            other => panic!("unknown type {other}"),
        };
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(if path == "tmp" { 0o1777 } else { 0o755 });
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

pub fn configuration(layers: &[Vec<u8>]) -> Vec<u8> {
    let diff_ids: Vec<_> = layers.iter().map(|layer| digest(layer)).collect();
    let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
    json!({"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs}).to_string().into()
}

/// Content by its digest. The methods return descriptors.
#[derive(Default)]
pub struct Blobs(pub BTreeMap<String, Vec<u8>>);

impl Blobs {
    fn add(&mut self, kind: &str, content: Vec<u8>) -> Value {
        let (digest, size) = (digest(&content), content.len());
        self.0.insert(digest.clone(), content);
        json!({"mediaType": format!("{OCI}.{kind}"), "digest": digest, "size": size})
    }

    fn document(&mut self, kind: &str, mut fields: Value) -> Value {
        fields["schemaVersion"] = 2.into();
        fields["mediaType"] = format!("{OCI}.{kind}").into();
        self.add(kind, fields.to_string().into())
    }

    /// The layers are in turn compressed with gzip, with zstd, and not at all.
    pub fn image(&mut self, layers: &[Vec<u8>]) -> Value {
        let config = self.add("config.v1+json", configuration(layers));
        let add = |(number, layer): (usize, &Vec<u8>)| match number % 3 {
            0 => self.add("layer.v1.tar+gzip", gzip(layer)),
            1 => self.add("layer.v1.tar+zstd", zstd::encode_all(&layer[..], 1).unwrap()),
            _ => self.add("layer.v1.tar", layer.clone()),
        };
        let layers: Vec<_> = layers.iter().enumerate().map(add).collect();
        self.document("manifest.v1+json", json!({"config": config, "layers": layers}))
    }

    /// Each image holds its architecture in the file `built-for`.
    pub fn index(&mut self, architectures: &[&str]) -> Value {
        let image = |architecture: &&str| {
            let mut entry = self.image(&[layer(&format!("file built-for {architecture}"))]);
            entry["platform"] = json!({"os": "linux", "architecture": architecture});
            entry
        };
        let manifests: Vec<_> = architectures.iter().map(image).collect();
        self.document("index.v1+json", json!({"manifests": manifests}))
    }

    pub fn write_layout(&self, folder: &str, images: &[(&str, Value)]) {
        for (digest, content) in &self.0 {
            write(format!("{folder}/blobs/{}", digest.replace(':', "/")), content);
        }
        let label = |(name, mut entry): (&str, Value)| {
            entry["annotations"] = json!({"org.opencontainers.image.ref.name": name});
            entry
        };
        let manifests: Vec<_> = images.iter().cloned().map(label).collect();
        write(format!("{folder}/index.json"), json!({"manifests": manifests}).to_string());
    }
}

pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

pub fn listed() -> Vec<Value> {
    serde_json::from_str(&mountlet(&["image", "ls", "-o", "json"]).success().stdout).unwrap()
}

/// How many things a folder of the store holds.
pub fn count(folder: &str) -> usize {
    fs::read_dir(format!("root/images/{folder}")).map_or(0, Iterator::count)
}

/// Runs `script` in a real overlay of the image's layers, and returns what it prints.
pub fn inside(name: &str, script: &str) -> String {
    let images = listed();
    let id = images.iter().find(|image| image["name"] == name).unwrap()["id"].as_str().unwrap();
    let record = fs::read(id.replace("sha256:", "root/images/records/")).unwrap();
    let record: Value = serde_json::from_slice(&record).unwrap();
    let layers = record["layers"].as_array().unwrap().iter().rev();
    let lowers = Vec::from_iter(layers.map(|layer| layer.as_str().unwrap())).join(":");
    sh(&format!(
        "mkdir -p /run/empty /run/image; cd root/images/layers
        mount -t overlay -o lowerdir={lowers}:/run/empty overlay /run/image
        (cd /run/image; {script}); umount /run/image"
    ))
}

/// Every file of an image but its folders, a line each: `PATH=CONTENT`, or `PATH@TARGET`.
pub fn files(name: &str) -> String {
    let script = r#"find . ! -type d -printf '%P\n' | LC_ALL=C sort | while read -r f; do
        if [ -L "$f" ]; then echo "$f@$(readlink "$f")"; else echo "$f=$(cat "$f")"; fi; done"#;
    inside(name, script).replace('\n', " ").trim().to_owned()
}
