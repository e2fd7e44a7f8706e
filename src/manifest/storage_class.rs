//! What a StorageClass's parameters mean to a provisioner, as they do to external-provisioner.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, SecretReference};
use k8s_openapi::api::storage::v1::StorageClass;

use super::Resource;
use super::validate::Format;

type Map = BTreeMap<String, String>;

/// The start of the keys that Kubernetes gives a meaning, in parameters and attributes.
pub const CSI_PREFIX: &str = "csi.storage.k8s.io/";
pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
const SECRET_USES: [&str; 6] = [
    "provisioner",
    "controller-publish",
    "node-stage",
    "node-publish",
    "controller-expand",
    "node-expand",
];

/// A StorageClass's parameters, for one claim.
pub struct ClassSettings<'a> {
    pub class: &'a StorageClass,
    pub claim: &'a PersistentVolumeClaim,
    pub volume_name: &'a str,
}

impl<'a> ClassSettings<'a> {
    pub fn get(&self, key: &str) -> Option<&'a String> {
        self.class.parameters.as_ref()?.get(&format!("{CSI_PREFIX}{key}"))
    }

    pub fn legacy_fs_type(&self) -> Option<&'a String> {
        let mut parameters = self.class.parameters.iter().flatten();
        parameters.find(|(key, _)| key.eq_ignore_ascii_case("fstype")).map(|(_, value)| value)
    }

    /// Returns the parameters that the driver gets.
    pub fn parameters(&self, extra_metadata: bool) -> Result<Map> {
        let mut parameters = Map::new();
        for (key, value) in self.class.parameters.iter().flatten() {
            let Some(own) = key.strip_prefix(CSI_PREFIX) else {
                parameters.insert(key.clone(), value.clone());
                continue;
            };
            let secret_use =
                own.strip_suffix("-secret-name").or(own.strip_suffix("-secret-namespace"));
            let is_known =
                own == "fstype" || secret_use.is_some_and(|name| SECRET_USES.contains(&name));
            ensure!(
                is_known,
                "{} has the unknown parameter {key}; correct or remove it",
                self.class.key()
            );
        }
        if extra_metadata {
            let names = [
                ("pvc/name", self.claim.name()),
                ("pvc/namespace", self.claim.namespace()),
                ("pv/name", self.volume_name),
            ];
            parameters
                .extend(names.map(|(key, value)| (format!("{CSI_PREFIX}{key}"), value.to_owned())));
        }
        Ok(parameters)
    }

    pub fn secret(&self, purpose: &str) -> Result<Option<SecretReference>> {
        match ["name", "namespace"].map(|part| self.get(&format!("{purpose}-secret-{part}"))) {
            [None, None] => Ok(None),
            [Some(name), Some(namespace)] => Ok(Some(SecretReference {
                name: Some(self.secret_name(name)?),
                namespace: Some(self.secret_namespace(namespace)?),
            })),
            _ => bail!("{} needs both {purpose}-secret-name and -namespace", self.class.key()),
        }
    }

    fn secret_name(&self, template: &str) -> Result<String> {
        let mut text = template.replace("${pvc.name}", self.claim.name());
        text = self.with_given_names(&text);
        for (key, value) in self.claim.metadata.annotations.iter().flatten() {
            text = text.replace(&format!("${{pvc.annotations['{key}']}}"), value);
        }
        let class = self.class.key();
        ensure!(
            !text.contains("${"),
            "{class}: cannot fill in {template}; a Secret's name takes ${{pv.name}}, ${{pvc.name}}, \
             ${{pvc.namespace}} and ${{pvc.annotations['KEY']}} for an annotation that the claim has"
        );
        ensure!(Format::Subdomain.allows(&text), "{class}: {text:?} is not a Secret's name");
        Ok(text)
    }

    /// Takes nothing that a claim's author can choose, who could then use any namespace's Secret.
    fn secret_namespace(&self, template: &str) -> Result<String> {
        let (text, class) = (self.with_given_names(template), self.class.key());
        ensure!(
            !text.contains("${"),
            "{class}: cannot fill in {template}; a Secret's namespace takes only ${{pv.name}} and \
             ${{pvc.namespace}}"
        );
        ensure!(Format::Label.allows(&text), "{class}: {text:?} is not a namespace's name");
        Ok(text)
    }

    fn with_given_names(&self, template: &str) -> String {
        template
            .replace("${pv.name}", self.volume_name)
            .replace("${pvc.namespace}", self.claim.namespace())
    }
}
