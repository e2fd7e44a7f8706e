//! Making a PersistentVolume for a claim. The node's driver makes its folder, at the first mount.

use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm,
    ObjectReference, PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec,
    TopologySelectorTerm, VolumeNodeAffinity,
};
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Resource, ResourceExt};

use super::queue::{Next, Outcome};
use super::volume::{self, FINALIZER};
use super::{Controller, events, requests};
use crate::manifest::mounter::attributes::Attributes;
use crate::manifest::mounter::{DRIVER, Mounter, classes};
use crate::manifest::{ClassSettings, PROVISIONED_BY};

/// Kubernetes sets this once it has found no volume for a claim, and the claim's pod has a node if
/// the class waits for that.
const PROVISIONER_KEY: &str = "volume.kubernetes.io/storage-provisioner";
/// The older way to name a class, which still takes precedence.
const CLASS_KEY: &str = "volume.beta.kubernetes.io/storage-class";
const FAILED: &str = "ProvisioningFailed";

/// Tells whether a claim waits for a volume from mountlet.
pub fn is_wanted(claim: &PersistentVolumeClaim) -> bool {
    let bound = claim.spec.as_ref().and_then(|it| it.volume_name.as_deref());
    claim.annotations().get(PROVISIONER_KEY).is_some_and(|it| it == DRIVER)
        && bound.is_none_or(str::is_empty)
        && !requests::is_terminating(claim)
}

pub fn volume_name(claim: &PersistentVolumeClaim) -> String {
    format!("pvc-{}", claim.uid().unwrap_or_default())
}

impl Controller {
    pub(super) async fn provision(&self, claim: &PersistentVolumeClaim) -> Outcome {
        let name = volume_name(claim);
        if self.caches.volumes.get(&name).is_some() {
            return Ok(Next::Done);
        }
        let in_spec = claim.spec.as_ref().and_then(|it| it.storage_class_name.as_ref());
        let class_name = claim.annotations().get(CLASS_KEY).or(in_spec).map_or("", String::as_str);
        let made = match self.caches.classes.get(class_name) {
            Some(class) if class.provisioner != DRIVER => return Ok(Next::Done),
            Some(class) => volume_for(claim, &class, |name| self.caches.mounters.get(name)),
            None => Err(anyhow::anyhow!("there is no StorageClass {class_name}; create it")),
        };
        let (volume, attributes) = match made {
            Ok(made) => made,
            Err(error) => {
                self.events.warn(claim, FAILED, &format!("{error:#}")).await;
                return Ok(Next::After(events::REPEAT));
            }
        };
        let folder = attributes.sub_dir.as_deref().unwrap_or_default();
        let all = self.caches.volumes.all();
        if let Some(old) = predecessor(&attributes, &all, |it| self.has_claim(it)) {
            let note = format!(
                "waiting until the folder {folder} has been deleted with the volume {old}; to keep \
                 the folder instead, set that volume's persistentVolumeReclaimPolicy to Retain"
            );
            self.events.tell(claim, "Provisioning", &note).await;
            return Ok(Next::After(events::REPEAT));
        }
        match requests::create(&self.api(), &volume).await {
            Ok(true) => {
                let mounter = &attributes.mounter;
                let note = format!("the volume {name} is the folder {folder} of Mounter {mounter}");
                self.events.tell(claim, "ProvisioningSucceeded", &note).await;
            }
            Ok(false) => {}
            Err(error) => {
                let error = error.context("cannot create the PersistentVolume");
                self.events.warn(claim, FAILED, &format!("{error:#}")).await;
                return Err(error);
            }
        }
        Ok(Next::Done)
    }

    /// Tells whether the cache has the claim that a volume was bound to.
    pub(super) fn has_claim(&self, volume: &PersistentVolume) -> bool {
        let Some(ObjectReference { namespace: Some(namespace), name: Some(name), uid, .. }) =
            volume::claim_of(volume)
        else {
            return false;
        };
        let claim = self.caches.claims.get(&format!("{namespace}/{name}"));
        claim.is_some_and(|it| it.metadata.uid == *uid)
    }
}

/// Returns the name of a volume whose deletion is about to remove the folder that a new one wants.
/// That removal could take the new volume's first files with it.
fn predecessor(
    wanted: &Attributes,
    all: &[Arc<PersistentVolume>],
    has_claim: impl Fn(&PersistentVolume) -> bool,
) -> Option<String> {
    let unclaimed = all.iter().filter(|it| volume::claim_of(it).is_some() && !has_claim(it));
    let mut leaving =
        unclaimed.filter(|it| volume::deletable(it).is_some_and(|it| it.overlaps(wanted)));
    leaving.find(|it| volume::sharer(it, all).is_none()).map(|it| it.name_any())
}

/// Returns the volume that a class gives a claim. An error names the cause and the cure.
fn volume_for(
    claim: &PersistentVolumeClaim,
    class: &StorageClass,
    find_mounter: impl Fn(&str) -> Option<Arc<Mounter>>,
) -> Result<(PersistentVolume, Attributes)> {
    let wanted = claim.spec.clone().unwrap_or_default();
    classes::refuse_unsupported(&wanted)?;
    let name = volume_name(claim);
    let settings = ClassSettings { class, claim, volume_name: &name };
    let secret = settings.secret("node-publish")?;
    let attributes = admit(&settings, find_mounter)
        .with_context(|| format!("StorageClass {}", class.name_any()))?;

    let policy = class.reclaim_policy.as_deref().unwrap_or("Delete");
    let metadata = ObjectMeta {
        name: Some(name),
        annotations: Some([(PROVISIONED_BY.to_owned(), DRIVER.to_owned())].into()),
        finalizers: (policy == "Delete").then(|| vec![FINALIZER.to_owned()]),
        ..Default::default()
    };
    let spec = PersistentVolumeSpec {
        access_modes: wanted.access_modes,
        capacity: wanted.resources.and_then(|it| it.requests),
        claim_ref: Some(claim.object_ref(&())),
        csi: Some(CSIPersistentVolumeSource {
            driver: DRIVER.to_owned(),
            volume_handle: attributes.id(),
            volume_attributes: Some(attributes.to_map()),
            node_publish_secret_ref: secret,
            ..Default::default()
        }),
        mount_options: class.mount_options.clone(),
        node_affinity: node_affinity(class.allowed_topologies.as_deref().unwrap_or_default()),
        persistent_volume_reclaim_policy: Some(policy.to_owned()),
        storage_class_name: Some(class.name_any()),
        ..Default::default()
    };
    Ok((PersistentVolume { metadata, spec: Some(spec), status: None }, attributes))
}

/// Checks a class against its Mounter.
fn admit(
    settings: &ClassSettings<'_>,
    find_mounter: impl Fn(&str) -> Option<Arc<Mounter>>,
) -> Result<Attributes> {
    let attributes = classes::attributes(settings)?;
    let mounter = find_mounter(&attributes.mounter).with_context(|| {
        let name = &attributes.mounter;
        format!("there is no Mounter {name}; create it, or correct the parameter `mounter`")
    })?;
    mounter.admit_namespace(settings.claim.metadata.namespace.as_deref().unwrap_or_default())?;
    mounter.admit_parameters(&attributes.parameters)?;
    Ok(attributes)
}

/// Confines a volume to its class's `allowedTopologies`. Any of those nodes can reach the store.
fn node_affinity(allowed: &[TopologySelectorTerm]) -> Option<VolumeNodeAffinity> {
    let term_of = |term: &TopologySelectorTerm| {
        let labels = term.match_label_expressions.iter().flatten();
        let requirements = labels.map(|it| NodeSelectorRequirement {
            key: it.key.clone(),
            operator: "In".to_owned(),
            values: Some(it.values.clone()),
        });
        NodeSelectorTerm { match_expressions: Some(requirements.collect()), match_fields: None }
    };
    let required = NodeSelector { node_selector_terms: allowed.iter().map(term_of).collect() };
    (!allowed.is_empty()).then_some(VolumeNodeAffinity { required: Some(required) })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::fixtures::{changed, object, released};
    use super::*;

    const SECRET_NAME: &str = "csi.storage.k8s.io/node-publish-secret-name";
    const SECRET_NAMESPACE: &str = "csi.storage.k8s.io/node-publish-secret-namespace";

    fn made(claim_changes: Value, class_changes: Value) -> Result<Value> {
        let claim = object(json!({
            "metadata": {"name": "data", "namespace": "team", "uid": "1", "annotations": {"a": "B!"}},
            "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}},
        }));
        let class = object(json!({
            "metadata": {"name": "c"}, "provisioner": DRIVER,
            "parameters": {
                "mounter": "m", "bucket": "b",
                SECRET_NAME: "${pvc.name}-login", SECRET_NAMESPACE: "${pvc.namespace}",
            },
        }));
        let mounter: Arc<Mounter> = object(json!({"metadata": {"name": "m"}, "spec": {
            "image": "i", "command": ["u", "$(bucket)", "$(MOUNT_POINT)"], "namespaces": ["team"],
            "parameters": [{"name": "bucket", "pattern": "[a-z]+"}],
        }}));
        let (claim, class) = (changed(claim, claim_changes), changed(class, class_changes));
        let find = |name: &str| (name == "m").then(|| Arc::clone(&mounter));
        volume_for(&claim, &class, find).map(|(volume, _)| json!(volume))
    }

    #[test]
    fn a_volume_has_what_its_claim_and_class_ask_for() {
        let volume = made(json!({}), json!({})).unwrap();
        let spec = &volume["spec"];
        assert_eq!(volume["metadata"]["finalizers"], json!([FINALIZER]));
        assert_eq!((&spec["claimRef"]["uid"], &spec["nodeAffinity"]), (&json!("1"), &Value::Null));
        assert_eq!(spec["csi"]["volumeAttributes"]["mountlet.dev/subDir"], "pvc-1");
        let secret = json!({"name": "data-login", "namespace": "team"});
        assert_eq!(spec["csi"]["nodePublishSecretRef"], secret);

        let zones = json!([{"matchLabelExpressions": [{"key": "zone", "values": ["a"]}]}]);
        let class = json!({"reclaimPolicy": "Retain", "allowedTopologies": zones});
        let volume = made(json!({}), class).unwrap();
        assert_eq!(volume["metadata"]["finalizers"], Value::Null);
        assert!(volume["spec"]["nodeAffinity"].to_string().contains("zone"));
    }

    #[test]
    fn a_refusal_names_its_cause() {
        let of_claim = |changes| made(changes, json!({}));
        let of_parameters = |changes| made(json!({}), json!({"parameters": changes}));
        for (result, words) in [
            (of_claim(json!({"spec": {"volumeMode": "Block"}})), "volumeMode: Filesystem"),
            (of_claim(json!({"spec": {"selector": {"matchLabels": {"a": "b"}}}})), "selector"),
            (of_claim(json!({"spec": {"dataSource": {"kind": "K", "name": "n"}}})), "dataSource"),
            (of_claim(json!({"metadata": {"namespace": "other"}})), "closed to namespace other"),
            (made(json!({}), json!({"mountOptions": ["uid=1"]})), "mount option \"uid\""),
            (of_parameters(json!({"mounter": null})), "set the parameter `mounter`"),
            (of_parameters(json!({"mounter": "x"})), "StorageClass c: there is no Mounter x"),
            (of_parameters(json!({"bucket": "B"})), "must match"),
            (of_parameters(json!({"mountlet.dev/delete": "Folder"})), "has no parameter"),
            (of_parameters(json!({"csi.storage.k8s.io/x": "y"})), "unknown parameter"),
            (of_parameters(json!({SECRET_NAMESPACE: "${pvc.name}"})), "cannot fill in"),
            (of_parameters(json!({SECRET_NAME: "${pvc.annotations['a']}"})), "\"B!\""),
        ] {
            let said = format!("{:#}", result.unwrap_err());
            assert!(said.contains(words), "{said}");
        }
    }

    #[test]
    fn a_folder_that_is_about_to_go_is_not_given_out() {
        let wanted = volume::attributes(&released("new", "f")).unwrap();
        let bound = changed(released("bound", "f"), json!({"status": {"phase": "Bound"}}));
        let (old, bound) = (Arc::new(released("old", "f")), Arc::new(bound));
        let has_claim = |it: &PersistentVolume| it.name_any() == "bound";
        assert_eq!(predecessor(&wanted, &[Arc::clone(&old)], has_claim).unwrap(), "old");
        assert_eq!(predecessor(&wanted, &[Arc::clone(&bound)], |_| false).unwrap(), "bound");
        assert_eq!(predecessor(&wanted, &[old, bound], has_claim), None);
        assert_eq!(predecessor(&wanted, &[released("old", "g").into()], has_claim), None);
    }
}
