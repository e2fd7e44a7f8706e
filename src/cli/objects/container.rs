//! Which container `logs` and `exec` mean.

use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;

use super::select::{Selection, key_of, label_selector, not_found};
use crate::manifest::{Kind, Resource};
use crate::node::api::Client;
use crate::node::{is_ready, skipped};
use crate::report;
use crate::volume::spec_of;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The container [default: the first]
    #[arg(short, long)]
    pub container: Option<String>,

    /// The namespace
    #[arg(short, long, default_value = "default")]
    pub namespace: String,
}

impl Args {
    /// Returns the namespace's pods, or with a selector only those that it matches.
    pub fn pods(&self, client: &Client, selector: Option<&str>) -> Result<Vec<Arc<Pod>>> {
        let selection = Selection {
            kinds: vec![Kind::Pod],
            named: Vec::new(),
            namespace: Some(self.namespace.clone()),
            labels: selector.map(label_selector).transpose()?,
        };
        Ok(selection.fetch(client)?.iter().filter_map(Pod::from_object).cloned().collect())
    }

    /// The pod of that name or, for `TYPE/NAME`, a pod of that workload: the newest ready one.
    pub fn pod(&self, client: &Client, name: &str) -> Result<Arc<Pod>> {
        let key = key_of(name, &self.namespace)?;
        let is_meant = |pod: &Arc<Pod>| {
            let mut owners = pod.metadata.owner_references.iter().flatten();
            pod.key() == key
                || owners.any(|owner| owner.kind == key.kind.name() && owner.name == key.name)
        };
        let rank = |pod: &Arc<Pod>| {
            let stays = pod.metadata.deletion_timestamp.is_none();
            (stays, is_ready(pod), pod.metadata.creation_timestamp.clone())
        };
        let pod = self.pods(client, None)?.into_iter().filter(is_meant).max_by_key(rank);
        pod.with_context(|| {
            if key.kind == Kind::Pod { not_found(&key) } else { format!("{key} has no pod") }
        })
    }

    pub fn container_of(&self, pod: &Pod) -> String {
        let annotations = pod.metadata.annotations.as_ref();
        let annotated =
            annotations.and_then(|it| it.get("kubectl.kubernetes.io/default-container"));
        self.container.as_ref().or(annotated).cloned().unwrap_or_else(|| {
            let all = &spec_of(pod).containers;
            let names = Vec::from_iter(all.iter().map(|it| it.name.as_str()));
            let first = all.iter().find(|it| !skipped::is_skipped(it)).or(all.first());
            let first = first.map_or("", |it| it.name.as_str());
            if names.len() > 1 {
                report::notice(format_args!(
                    "using container {first}, out of {}",
                    names.join(", ")
                ));
            }
            first.to_owned()
        })
    }
}
