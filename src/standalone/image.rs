//! A Mounter as the utility: reading its files, and running its pods on a node of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use serde_json::Value;

use crate::driver::NAMESPACE;
use crate::image::{self, PullPolicy};
use crate::manifest::mounter::attributes::is_plain_name;
use crate::manifest::mounter::{Healing, Mode, Mounter, MounterSpec, WritesStoredBy};
use crate::manifest::{self, Kind, Object, Resource};
use crate::mounter::Credentials;
use crate::state::{self, Root};
use crate::{diagnose, node, report};

/// Where the Debian package has the shipped Mounters.
const SHIPPED: &str = "/usr/share/mountlet/mounters";
/// In a folder that has this file, the rest are examples.
const MOUNTER_FILE: &str = "mounter.yaml";
/// As for a Secret.
const MOST_SECRET_BYTES: u64 = 1 << 20;
/// The fields by which a pod's volumes and variables name an object.
const OF_SECRET: &[(&str, &str)] =
    &[("secret", "secretName"), ("secret", "name"), ("secretKeyRef", "name")];
const OF_CONFIG_MAP: &[(&str, &str)] = &[("configMap", "name"), ("configMapKeyRef", "name")];

type Map = BTreeMap<String, String>;

/// What the user has named. It is read again for each restart.
#[derive(Clone)]
pub struct MounterFiles {
    pub mounter: PathBuf,
    /// More manifests, with the ConfigMaps and Secrets that the Mounter needs.
    pub more: Vec<PathBuf>,
    pub parameters: Map,
    pub secrets: Vec<SecretFile>,
}

/// A file with one value of the Secret, or a folder of such files.
#[derive(Clone)]
pub struct SecretFile {
    /// By default, the file's name.
    pub key: Option<String>,
    pub path: PathBuf,
}

/// A Mounter, with the command's flags applied, and all that it is given.
#[derive(Clone)]
pub struct Image {
    files: MounterFiles,
    healing: Option<Healing>,
    writes_stored_by: Option<WritesStoredBy>,
    user: Option<u32>,
    pub mounter: Mounter,
    /// The ConfigMaps and Secrets for its pods.
    pub objects: Vec<Object>,
    pub credentials: Credentials,
}

impl Image {
    pub fn read(
        files: MounterFiles,
        healing: Option<Healing>,
        writes_stored_by: Option<WritesStoredBy>,
        user: Option<u32>,
    ) -> Result<Self> {
        let (mut mounter, mut objects) = load(&files)?;
        let spec = &mut mounter.spec;
        let usual = if spec.mode == Mode::Fuse { Healing::Transparent } else { Healing::Remount };
        spec.healing = healing.or(spec.healing).or(Some(usual));
        spec.writes_stored_by = writes_stored_by
            .or(spec.writes_stored_by)
            .filter(|_| spec.healing == Some(Healing::Transparent));
        spec.run_as_user = user.map(i64::from).or(spec.run_as_user);
        let is_missing = |it: &&manifest::mounter::Parameter| {
            it.default.is_none() && !files.parameters.contains_key(&it.name)
        };
        if let Some(name) = spec.parameters.iter().find(is_missing).map(|it| it.name.clone()) {
            bail!("Mounter {} needs the parameter {name}; add {name}=VALUE", mounter.name());
        }
        mounter.admit_parameters(&files.parameters)?;
        let secrets =
            share_out_secrets(&mounter.spec, &mut objects, read_secrets(&files.secrets)?)?;
        mounter.spec = rename_objects(&mounter.spec, &mut objects)?;
        let credentials = Credentials { secrets, token: None };
        Ok(Self { files, healing, writes_stored_by, user, mounter, objects, credentials })
    }

    pub fn read_again(&self) -> Result<Self> {
        Self::read(self.files.clone(), self.healing, self.writes_stored_by, self.user)
    }

    pub fn parameters(&self) -> &Map {
        &self.files.parameters
    }

    /// Returns the arguments that say which store it is.
    pub fn arguments(&self) -> Vec<Vec<u8>> {
        let MounterFiles { mounter, more, parameters, secrets } = &self.files;
        let files = [mounter].into_iter().filter(|it| it.exists()).chain(more);
        let files = files.chain(secrets.iter().map(|it| &it.path));
        let paths =
            files.flat_map(std::path::absolute).map(|it| PathBuf::from_iter(it.components()));
        let parameters = parameters.iter().map(|(name, value)| format!("{name}={value}").into());
        paths.map(|it| it.into_os_string().into_encoded_bytes()).chain(parameters).collect()
    }

    /// Returns what must not be shown.
    pub fn secret_values(&self) -> impl Iterator<Item = &str> {
        let secrets = self.objects.iter().filter_map(Secret::from_object);
        let values = secrets.flat_map(|it| it.data.iter().flat_map(BTreeMap::values));
        let own = self.credentials.secrets.values().map(String::as_str);
        values.filter_map(|it| str::from_utf8(&it.0).ok()).chain(own)
    }

    /// Gets the image. Its pod would do that too, but would go on trying.
    pub async fn fetch(&self, root: &Root) -> Result<()> {
        let spec = &self.mounter.spec;
        if spec.image_pull_secrets.is_empty() {
            let is_local = spec.image_pull_policy == Some(manifest::mounter::PullPolicy::Never);
            let policy = if is_local { PullPolicy::Never } else { PullPolicy::IfNotPresent };
            image::Store::new(root).get(&spec.image, policy, &image::Logins::default()).await?;
        }
        Ok(())
    }
}

/// Returns the one Mounter in the files, and their ConfigMaps and Secrets.
fn load(files: &MounterFiles) -> Result<(Mounter, Vec<Object>)> {
    let given = &files.mounter;
    let is_name = !given.exists() && given.components().count() == 1;
    let shipped = Some(Path::new(SHIPPED).join(given)).filter(|it| is_name && it.exists());
    let path = shipped.unwrap_or_else(|| given.clone());
    let path = Some(path.join(MOUNTER_FILE)).filter(|it| it.exists()).unwrap_or(path);
    let paths = [std::slice::from_ref(&path), &files.more].concat();
    ensure!(paths.iter().all(|it| it != "-"), "standard input cannot be read again; name a file");
    let mut manifests = manifest::load(&paths, None);
    let is_used = |object: &Object| {
        matches!(object, Object::Mounter(_) | Object::ConfigMap(_) | Object::Secret(_))
    };
    for unused in manifests.documents.extract_if(.., |it| !is_used(&it.object)) {
        report::notice(format_args!("{} is not used", unused.object.key()));
    }
    node::admit(&mut manifests, &node::Options::default().node_configs());
    ensure!(manifests.report(), "the Mounter's files are not valid");
    diagnose::findings(&manifests, None).iter().for_each(diagnose::Finding::report);

    let (mut mounters, mut objects) = (Vec::new(), Vec::new());
    for mut object in manifests.documents.into_iter().map(|it| it.object) {
        if let Object::Mounter(mounter) = object {
            mounters.push(Arc::unwrap_or_clone(mounter));
        } else {
            object.metadata_mut().namespace = Some(NAMESPACE.to_owned());
            objects.push(object);
        }
    }
    let [mounter] = <[_; 1]>::try_from(mounters).ok().with_context(|| {
        format!("{} has to hold exactly one Mounter; name a file that does", path.display())
    })?;
    Ok((mounter, objects))
}

fn read_secrets(given: &[SecretFile]) -> Result<Map> {
    let mut secrets = Map::new();
    for SecretFile { key, path } in given {
        let files = if key.is_none() && path.is_dir() {
            state::list(path)?.into_iter().filter(|it| it.is_file()).collect()
        } else {
            vec![path.clone()]
        };
        for file in files {
            let name = || file.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let key = key.clone().unwrap_or_else(name);
            ensure!(is_plain_name(&key), "{key:?} cannot be a Secret's key; use --secret KEY=FILE");
            let mut value = String::new();
            // The path is not shown, as somebody may have put the value in its place.
            File::open(&file)
                .and_then(|it| it.take(MOST_SECRET_BYTES + 1).read_to_string(&mut value))
                .with_context(|| {
                    format!("cannot read the file of the secret {key}; name a text file")
                })?;
            ensure!(value.len() as u64 <= MOST_SECRET_BYTES, "the secret {key} is over 1 MiB");
            secrets.insert(key, value);
        }
    }
    Ok(secrets)
}

/// Returns the volume's Secret: `given`, over the Secrets in `objects` that the Mounter does not
/// name. It also stands in for each Secret that the Mounter names and `objects` lack.
fn share_out_secrets(spec: &MounterSpec, objects: &mut Vec<Object>, given: Map) -> Result<Map> {
    let of_volumes = spec.volumes.iter().filter_map(|it| it.secret.as_ref()?.secret_name.as_ref());
    let of_variables = spec
        .env
        .iter()
        .filter_map(|it| Some(&it.value_from.as_ref()?.secret_key_ref.as_ref()?.name));
    let mut lacking = BTreeSet::from_iter(of_volumes.chain(of_variables).map(String::as_str));
    let mut own = Map::new();
    for secret in objects.iter().filter_map(Secret::from_object) {
        let is_for_pulls = spec.image_pull_secrets.iter().any(|it| it.name == secret.name());
        if lacking.remove(secret.name()) || is_for_pulls {
            continue;
        }
        for (key, ByteString(value)) in secret.data.iter().flatten() {
            let text = String::from_utf8(value.clone()).ok();
            let is_binary = || format!("{key} of {} is not text; encode it", secret.key());
            own.insert(key.clone(), text.with_context(is_binary)?);
        }
    }
    own.extend(given);
    for name in lacking.into_iter().filter(|_| !own.is_empty()) {
        let data = own.iter().map(|(key, value)| (key.clone(), ByteString(value.clone().into())));
        let mut secret = Secret { data: Some(data.collect()), ..Secret::default() };
        secret.metadata.name = Some(name.to_owned());
        secret.metadata.namespace = Some(NAMESPACE.to_owned());
        objects.push(secret.into());
    }
    Ok(own)
}

/// Gives the objects names that no earlier reading has had, and returns the Mounter that uses those.
/// So a roll-back to the last Mounter finds what that had.
fn rename_objects(spec: &MounterSpec, objects: &mut [Object]) -> Result<MounterSpec> {
    let pull_secrets = &spec.image_pull_secrets;
    let (mut spec, suffix) = (serde_json::to_value(spec)?, uuid::Uuid::new_v4().as_fields().0);
    let is_for_pulls =
        |it: &&mut Object| pull_secrets.iter().any(|secret| secret.name == it.key().name);
    for object in objects.iter_mut().filter(|it| !is_for_pulls(it)) {
        let references = if object.kind() == Kind::Secret { OF_SECRET } else { OF_CONFIG_MAP };
        let name = object.metadata_mut().name.get_or_insert_default();
        let old = std::mem::replace(name, format!("{name}-{suffix:08x}"));
        rename_references(&mut spec, references, &old, name);
    }
    Ok(serde_json::from_value(spec)?)
}

fn rename_references(value: &mut Value, references: &[(&str, &str)], old: &str, new: &str) {
    for (outer, inner) in references {
        let name = value.get_mut(outer).and_then(|it| it.get_mut(inner));
        name.filter(|name| *name == old).into_iter().for_each(|name| *name = new.into());
    }
    let mut visit = |part: &mut Value| rename_references(part, references, old, new);
    match value {
        Value::Array(items) => items.iter_mut().for_each(visit),
        Value::Object(fields) => fields.values_mut().for_each(&mut visit),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn given_secrets_are_the_volumes_and_stand_in_for_those_that_are_lacking() {
        let volume = |name| json!({"name": name, "secret": {"secretName": name}});
        let spec = from_value(json!({"volumes": [volume("present"), volume("lacking")]})).unwrap();
        let secret = |name: &str, key: &str| -> Object {
            let secret = json!({"metadata": {"name": name}, "data": {key: "eA==", "b": "eA=="}});
            from_value::<Secret>(secret).unwrap().into()
        };
        let mut objects = vec![secret("present", "admins"), secret("login", "a")];
        let own =
            share_out_secrets(&spec, &mut objects, [("b".into(), "y".into())].into()).unwrap();
        assert_eq!(json!(own), json!({"a": "x", "b": "y"}));
        let made = Secret::from_object(&objects[2]).unwrap();
        assert_eq!((made.name(), json!(made.data)), ("lacking", json!({"a": "eA==", "b": "eQ=="})));
    }
}
