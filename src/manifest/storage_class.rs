//! What a StorageClass's parameters mean to a provisioner, as they do to external-provisioner.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, SecretReference};
use k8s_openapi::api::storage::v1::StorageClass;

use super::validate::Format;
use super::{Key, Resource};

type Map = BTreeMap<String, String>;

/// The start of the keys that Kubernetes gives a meaning, in parameters and attributes.
pub const CSI_PREFIX: &str = "csi.storage.k8s.io/";
pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
pub const IS_DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";
/// The calls that a class can name a Secret for, and the start of the keys that did so at first.
const SECRET_USES: [(&str, Option<&str>); 7] = [
    ("provisioner", Some("csiProvisioner")),
    ("controller-publish", Some("csiControllerPublish")),
    ("node-stage", Some("csiNodeStage")),
    ("node-publish", Some("csiNodePublish")),
    ("controller-expand", None),
    ("node-expand", None),
    ("controller-modify", None),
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
            let is_known = ["fstype", "secret-name", "secret-namespace"].contains(&own)
                || SECRET_USES.iter().any(|(known, _)| Some(*known) == secret_use(own));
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

    /// Returns the Secret for one kind of call, or else the one for all.
    pub fn secret(&self, purpose: &str) -> Result<Option<SecretReference>> {
        let prefixed = |start: &str| format!("{CSI_PREFIX}{start}secret-name");
        let old = SECRET_USES.iter().find(|(known, _)| *known == purpose).and_then(|it| it.1);
        let keys = [
            Some(prefixed(&format!("{purpose}-"))),
            old.map(|start| format!("{start}SecretName")),
            Some(prefixed("")),
        ];
        for key in keys.into_iter().flatten() {
            if let Some([name, namespace]) =
                secret_templates(&self.class.key(), &self.class.parameters, &key)?
            {
                return Ok(Some(SecretReference {
                    name: Some(self.secret_name(name)?),
                    namespace: Some(self.secret_namespace(namespace)?),
                }));
            }
        }
        Ok(None)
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

/// Returns the call that a parameter, without its prefix, names a Secret for.
pub(super) fn secret_use(parameter: &str) -> Option<&str> {
    parameter.strip_suffix("-secret-name").or(parameter.strip_suffix("-secret-namespace"))
}

/// Returns what a class gives for the name of a Secret, under `name_key`, and for its namespace.
pub(super) fn secret_templates<'a>(
    class: &Key,
    parameters: &'a Option<Map>,
    name_key: &str,
) -> Result<Option<[&'a String; 2]>> {
    let keys = [name_key.to_owned(), format!("{name_key}space")];
    match keys.each_ref().map(|key| parameters.as_ref()?.get(key)) {
        [None, None] => Ok(None),
        [Some(name), Some(namespace)] => Ok(Some([name, namespace])),
        _ => bail!("{class} needs both {} and {}", keys[0], keys[1]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_without_a_secret_of_its_own_gets_the_one_for_all() {
        let parameters = [
            ("csi.storage.k8s.io/secret-name", "all-${pv.name}"),
            ("csi.storage.k8s.io/secret-namespace", "a"),
            ("csi.storage.k8s.io/controller-modify-secret-name", "modify"),
            ("csi.storage.k8s.io/controller-modify-secret-namespace", "b"),
            ("csi.storage.k8s.io/node-expand-secret-name", "half"),
            ("csiNodeStageSecretName", "old"),
            ("csiNodeStageSecretNamespace", "c"),
        ];
        let parameters = Some(parameters.map(|(key, value)| (key.into(), value.into())).into());
        let class = StorageClass { parameters, ..Default::default() };
        let settings =
            ClassSettings { class: &class, claim: &Default::default(), volume_name: "v" };
        let name = |purpose| settings.secret(purpose).unwrap().unwrap().name.unwrap();
        assert_eq!(
            ["provisioner", "controller-modify", "node-stage"].map(name),
            ["all-v", "modify", "old"]
        );
        assert!(settings.secret("node-expand").unwrap_err().to_string().contains("needs both"));
        assert!(settings.parameters(false).unwrap().keys().all(|key| key.starts_with("csiNode")));
    }
}
