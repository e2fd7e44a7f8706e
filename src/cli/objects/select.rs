//! kubectl's ways of naming objects: `pod web`, `pod/web`, `pods,pvc`, `-l app=web` and `-f FILE`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use crate::manifest::{self, Key, Kind, Object, selector};
use crate::node::api::{Client, Request};

const SHORT_NAMES: [(&str, Kind); 15] = [
    ("po", Kind::Pod),
    ("cm", Kind::ConfigMap),
    ("ep", Kind::Endpoints),
    ("svc", Kind::Service),
    ("sc", Kind::StorageClass),
    ("pv", Kind::PersistentVolume),
    ("pvc", Kind::PersistentVolumeClaim),
    ("vs", Kind::VolumeSnapshot),
    ("vsc", Kind::VolumeSnapshotContent),
    ("vscs", Kind::VolumeSnapshotContent),
    ("vsclass", Kind::VolumeSnapshotClass),
    ("vsclasses", Kind::VolumeSnapshotClass),
    ("ds", Kind::DaemonSet),
    ("deploy", Kind::Deployment),
    ("sts", Kind::StatefulSet),
];
const ALL: [Kind; 5] = [Kind::Pod, Kind::DaemonSet, Kind::Deployment, Kind::StatefulSet, Kind::Job];

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// TYPE, TYPE NAME... or TYPE/NAME...
    #[arg(value_name = "TYPE [NAME]", required_unless_present = "filename")]
    pub words: Vec<String>,

    /// The objects in these files or folders
    #[arg(short, long, value_name = "PATH", conflicts_with = "words")]
    filename: Vec<PathBuf>,

    /// Only objects with these labels, such as app=web,tier!=db
    #[arg(short = 'l', long)]
    selector: Option<String>,

    /// The namespace [default: default]
    #[arg(short, long)]
    namespace: Option<String>,

    /// In every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
}

pub struct Selection {
    pub kinds: Vec<Kind>,
    /// The objects that were asked for by name. If there are any, no other object is selected.
    pub named: Vec<Key>,
    pub namespace: Option<String>,
    pub labels: Option<LabelSelector>,
}

impl Args {
    /// Returns the namespace to look in, or `None` for all.
    pub fn namespace(&self) -> Option<&str> {
        (!self.all_namespaces).then(|| self.namespace.as_deref().unwrap_or("default"))
    }

    pub fn parse(&self) -> Result<Selection> {
        let namespace = self.namespace.as_deref().unwrap_or("default");
        let (mut kinds, mut named) = (Vec::new(), Vec::new());
        match &self.words[..] {
            [] => {
                let manifests = manifest::load(&self.filename, self.namespace.as_deref());
                ensure!(manifests.report(), "the manifests are not valid");
                named.extend(manifests.documents.iter().map(|document| document.object.key()));
            }
            [first, ..] if first.contains('/') => {
                named =
                    self.words.iter().map(|word| key_of(word, namespace)).collect::<Result<_>>()?;
            }
            [types, names @ ..] => {
                for name in types.split(',') {
                    kinds.extend(if name == "all" {
                        ALL.to_vec()
                    } else {
                        vec![kind_named(name)?]
                    });
                }
                named.extend(kinds.iter().flat_map(|&kind| {
                    names.iter().map(move |name| Key::new(kind, namespace, name))
                }));
            }
        }
        for key in &named {
            if !kinds.contains(&key.kind) {
                kinds.push(key.kind);
            }
        }
        let labels = self.selector.as_deref().map(label_selector).transpose()?;
        Ok(Selection { kinds, named, namespace: self.namespace().map(String::from), labels })
    }
}

impl Selection {
    pub fn list(&self, watch: bool) -> Request {
        Request::List { kinds: self.kinds.clone(), watch }
    }

    pub fn filter(&self, mut objects: Vec<Object>) -> Vec<Object> {
        objects.retain(|object| {
            let key = object.key();
            let in_namespace = self
                .namespace
                .as_ref()
                .is_none_or(|wanted| !key.kind.is_namespaced() || *wanted == key.namespace);
            let is_wanted =
                if self.named.is_empty() { in_namespace } else { self.named.contains(&key) };
            is_wanted && self.has_labels(&object.metadata().labels.clone().unwrap_or_default())
        });
        objects
    }

    pub fn has_labels(&self, labels: &BTreeMap<String, String>) -> bool {
        self.labels.as_ref().is_none_or(|wanted| selector::matches(wanted, labels))
    }

    pub fn fetch(&self, client: &Client) -> Result<Vec<Object>> {
        Ok(self.filter(client.call(&self.list(false))?))
    }

    /// Fails if an object that was named is not among `found`.
    pub fn ensure_found(&self, found: &[Object]) -> Result<()> {
        let missing =
            self.named.iter().filter(|key| !found.iter().any(|object| object.key() == **key));
        let missing: Vec<String> = missing.map(not_found).collect();
        ensure!(missing.is_empty(), missing.join("; "));
        Ok(())
    }
}

pub fn not_found(key: &Key) -> String {
    let place = if key.kind.is_namespaced() {
        format!(" in namespace {}", key.namespace)
    } else {
        String::new()
    };
    format!("{key} not found{place}")
}

/// Parses `TYPE/NAME`, or the bare name of a pod.
pub fn key_of(word: &str, namespace: &str) -> Result<Key> {
    let (kind, name) = word.split_once('/').unwrap_or(("pod", word));
    Ok(Key::new(kind_named(kind)?, namespace, name))
}

fn kind_named(word: &str) -> Result<Kind> {
    let lower = word.to_lowercase();
    let name = lower.split('.').next().unwrap_or_default();
    let is_called = |kind: &Kind| {
        name.strip_prefix(&kind.name().to_lowercase())
            .is_some_and(|end| ["", "s", "es"].contains(&end))
    };
    let by_short_name =
        || SHORT_NAMES.iter().find(|(short, _)| *short == name).map(|(_, kind)| *kind);
    Kind::ALL.iter().copied().find(is_called).or_else(by_short_name).with_context(|| {
        let known: Vec<String> = Kind::ALL.iter().map(|kind| kind.name().to_lowercase()).collect();
        format!("there is no type {word}; the types are {}", known.join(", "))
    })
}

/// Returns an object's type and name as kubectl writes them: `deployment.apps/web`.
pub fn qualified(key: &Key) -> String {
    let group = key
        .kind
        .api_version()
        .split_once('/')
        .map(|(group, _)| format!(".{group}"))
        .unwrap_or_default();
    format!("{}{group}/{}", key.kind.name().to_lowercase(), key.name)
}

pub fn label_selector(text: &str) -> Result<LabelSelector> {
    let mut depth = 0;
    let terms = text.split(|character| {
        depth += i32::from(character == '(') - i32::from(character == ')');
        character == ',' && depth == 0
    });
    let rules = terms
        .map(str::trim)
        .filter(|term| !term.is_empty())
        .map(requirement)
        .collect::<Result<_>>()?;
    Ok(LabelSelector { match_expressions: Some(rules), match_labels: None })
}

fn requirement(term: &str) -> Result<LabelSelectorRequirement> {
    let operators =
        [("!=", "NotIn"), ("==", "In"), ("=", "In"), (" notin ", "NotIn"), (" in ", "In")];
    let binary = operators.iter().find_map(|(sign, operator)| {
        term.split_once(sign).map(|(key, values)| (key, *operator, values))
    });
    let (key, operator, values) = match (binary, term.strip_prefix('!')) {
        (Some((key, operator, values)), _) => {
            let values = values
                .trim_matches([' ', '(', ')'])
                .split(',')
                .map(|value| value.trim().to_owned());
            (key, operator, Some(values.collect()))
        }
        (None, Some(key)) => (key, "DoesNotExist", None),
        (None, None) => (term, "Exists", None),
    };
    if key.trim().is_empty() || key.trim().contains([' ', '(', ')', '!']) {
        bail!("cannot read the selector {term:?}; write it like app=web, tier!=db or env in (a,b)");
    }
    Ok(LabelSelectorRequirement {
        key: key.trim().to_owned(),
        operator: operator.to_owned(),
        values,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_are_read_as_kubectl_reads_them() {
        let labels = [("app".to_owned(), "web".to_owned())].into();
        for (text, expected) in [
            ("app=web", true),
            ("app==web,tier!=db,!old", true),
            ("app in (db, web),app", true),
            ("app notin (web)", false),
            ("tier", false),
        ] {
            assert_eq!(
                selector::matches(&label_selector(text).unwrap(), &labels),
                expected,
                "{text}"
            );
        }
        assert!(label_selector("app is web").is_err());
    }

    #[test]
    fn types_have_kubectls_names() {
        let kinds = ["po", "Pods", "deployments.apps", "storageclasses", "pvc"]
            .map(|word| kind_named(word).unwrap());
        assert_eq!(
            kinds,
            [
                Kind::Pod,
                Kind::Pod,
                Kind::Deployment,
                Kind::StorageClass,
                Kind::PersistentVolumeClaim
            ]
        );
    }
}
