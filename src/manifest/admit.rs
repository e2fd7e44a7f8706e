//! What the API server does with one object: decode, name, default, validate.

use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::de::DeserializeOwned;

use super::decode::Decoder;
use super::exported::Dropped;
use super::field::Field;
use super::text::Node;
use super::{Kind, Object, defaults, text_of, validate};

pub struct Admission<'a> {
    /// The namespace from kubectl's `-n`.
    pub namespace: Option<&'a str>,
    pub dropped: &'a mut Dropped,
    /// The root of the object. All faults go there.
    pub at: Field<'a>,
}

impl Admission<'_> {
    pub fn admit(&mut self, kind: Kind, tree: &Node, is_exported: bool) -> Option<Object> {
        let decoded = Object::deserialize_as(kind, Decoder::new(tree, self.at.clone()));
        let mut object = decoded.inspect_err(|error| self.at.refuse(error.to_string())).ok()?;
        self.identify(object.metadata_mut(), kind.is_namespaced());
        if is_exported {
            self.dropped.strip_refused(&mut object);
        }
        defaults::object(&mut object);
        validate::object(&object, &self.at);
        defaults::after_validation(&mut object);
        if is_exported {
            self.dropped.strip_object(&mut object);
        }
        Some(object)
    }

    /// Validates the kinds that hold a pod, but that mountlet does not run. Returns the pod, and
    /// the path of that field.
    pub fn check_only(&self, kind: &str, tree: &Node) -> Option<(PodSpec, &'static str)> {
        let template = match kind {
            "CronJob" => {
                let job =
                    self.check(tree, defaults::cron_job, validate::cron_job)?.spec?.job_template;
                return Some((job.spec?.template.spec?, "spec.jobTemplate.spec.template.spec"));
            }
            "ReplicaSet" => {
                self.check(tree, defaults::replica_set, validate::replica_set)?.spec?.template
            }
            "ReplicationController" => {
                let (defaults, validate) =
                    (defaults::replication_controller, validate::replication_controller);
                self.check(tree, defaults, validate)?.spec?.template
            }
            _ => None,
        };
        Some((template?.spec?, "spec.template.spec"))
    }

    fn check<T>(&self, tree: &Node, defaults: fn(&mut T), validate: fn(&T, &Field)) -> Option<T>
    where
        T: DeserializeOwned + k8s_openapi::Metadata<Ty = ObjectMeta>,
    {
        let decoded = T::deserialize(Decoder::new(tree, self.at.clone()));
        let mut object = decoded.inspect_err(|error| self.at.refuse(error.to_string())).ok()?;
        self.identify(object.metadata_mut(), true);
        defaults(&mut object);
        validate(&object, &self.at);
        Some(object)
    }

    fn identify(&self, metadata: &mut ObjectMeta, is_namespaced: bool) {
        let prefix = text_of(&metadata.generate_name);
        if text_of(&metadata.name).is_empty() && !prefix.is_empty() {
            metadata.name = Some(generate_name(prefix));
        }
        let own = metadata.namespace.take().filter(|namespace| !namespace.is_empty());
        if !is_namespaced {
            return;
        }
        let given = self.namespace.filter(|namespace| !namespace.is_empty());
        if let (Some(own), Some(given)) = (&own, given)
            && own != given
        {
            self.at.child("metadata.namespace").refuse_with(
                format!("is {own:?}, but the namespace option is {given:?}"),
                "leave out -n, or make them agree",
            );
        }
        metadata.namespace = Some(own.unwrap_or_else(|| given.unwrap_or("default").to_owned()));
    }
}

/// Makes a name from a `generateName` prefix. It adds five characters that cannot spell a word, and
/// stays within the 63 of a label.
pub fn generate_name(prefix: &str) -> String {
    const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let random = uuid::Uuid::new_v4().into_bytes();
    let suffix = random[..5].iter().map(|&byte| ALPHABET[usize::from(byte) % ALPHABET.len()]);
    prefix.chars().take(58).chain(suffix.map(char::from)).collect()
}
