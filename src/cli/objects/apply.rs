//! `mountlet apply` and `delete`

use std::cell::LazyCell;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use k8s_openapi::jiff::Timestamp;

use super::select::{self, qualified};
use super::{listing, wait};
use crate::cli::{input, output};
use crate::diagnose::local_path;
use crate::manifest::{Key, Kind, Object};
use crate::node::Event;
use crate::node::api::{Applied, Client, Request};
use crate::node::service_names;
use crate::report;
use crate::state::Root;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  mountlet apply -f deploy/ -f pod.yaml")]
pub struct ApplyArgs {
    #[command(flatten)]
    manifests: input::Manifests,

    /// Only say what would happen. Both client and server ask serve
    #[arg(long, value_name = "HOW", default_value = "none", default_missing_value = "server")]
    #[arg(num_args = 0..=1, require_equals = true, value_parser = ["none", "client", "server"])]
    dry_run: String,
}

pub fn apply(client: &Client, root: &Path, args: ApplyArgs) -> Result<()> {
    let nodes = client.nodes()?;
    let has_extra_mounts = nodes.iter().any(|node| !node.extra_mounts.is_empty());
    let objects = args.manifests.load(nodes, has_extra_mounts)?;
    let mut present = Vec::new();
    if objects.iter().any(local_path::depends_on_others) {
        let kinds = vec![Kind::StorageClass, Kind::ConfigMap];
        present = client.call(&Request::List { kinds, watch: false })?;
    }
    local_path::report(&objects, &present, &Root::open(root)?.claims());
    let keys: Vec<Key> = objects.iter().map(Object::key).collect();
    let services = LazyCell::new(|| {
        let list = Request::List { kinds: vec![Kind::Service], watch: false };
        client.call::<Vec<Object>>(&list).unwrap_or_default()
    });
    let exists = |key: &Key| services.iter().any(|service| service.key() == *key);
    service_names::notices(&objects, exists).into_iter().for_each(report::notice);
    let dry_run = args.dry_run != "none";
    let results: Vec<Applied> = client.call(&Request::Apply { objects, dry_run })?;
    let remark = if dry_run { " (dry run)" } else { "" };
    let word = |result| match result {
        Applied::Created => "created",
        Applied::Configured => "configured",
        Applied::Unchanged => "unchanged",
    };
    output::print(|out| {
        keys.iter().zip(results).try_for_each(|(key, result)| {
            writeln!(out, "{} {}{remark}", qualified(key), word(result))
        })
    })
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  mountlet delete pod web\n  mountlet delete -f deploy/ --wait=false"
)]
pub struct DeleteArgs {
    #[command(flatten)]
    selection: select::Args,

    /// Every object of the type
    #[arg(long)]
    all: bool,

    /// Seconds that pods get to stop, instead of their own grace period
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    grace_period: Option<i64>,

    /// The same as --grace-period=1
    #[arg(long, conflicts_with = "grace_period")]
    now: bool,

    /// Kill pods at once, and delete a mount pod although it serves volumes. The teardown is not skipped
    #[arg(long)]
    force: bool,

    /// Whether to wait until the objects are gone
    #[arg(long, value_name = "BOOL", default_value = "true", default_missing_value = "true")]
    #[arg(num_args = 0..=1, require_equals = true, action = clap::ArgAction::Set)]
    wait: bool,

    /// How long to wait [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = input::duration)]
    timeout: Option<Duration>,

    /// An object that does not exist is no error
    #[arg(long, value_name = "BOOL", default_value = "false", default_missing_value = "true")]
    #[arg(num_args = 0..=1, require_equals = true, action = clap::ArgAction::Set)]
    ignore_not_found: bool,
}

pub fn delete(client: &Client, args: DeleteArgs) -> Result<()> {
    listing::ensure_objects(&args.selection)?;
    let selection = args.selection.parse()?;
    if selection.named.is_empty()
        && selection.labels.is_none()
        && !args.all
        && !selection.kinds.is_empty()
    {
        bail!("name the objects to delete, or use -l or --all");
    }
    let objects = selection.fetch(client)?;
    let given = args.grace_period.filter(|&seconds| seconds >= 0);
    let grace = given.or(args.now.then_some(1)).or(args.force.then_some(0));
    let keys: Vec<Key> = objects.iter().map(Object::key).collect();
    let began = Timestamp::now().as_second();
    client.call::<()>(&Request::Delete { keys: keys.clone(), grace, force: args.force })?;
    output::print(|out| {
        keys.iter().try_for_each(|key| {
            writeln!(out, "{}\" deleted", qualified(key).replacen('/', " \"", 1))
        })
    })?;
    if objects.is_empty() && selection.named.is_empty() {
        report::notice("no objects found");
    }
    if args.wait {
        let deadline = args
            .timeout
            .filter(|timeout| !timeout.is_zero())
            .map(|timeout| Instant::now() + timeout);
        let left = wait::until_gone(client, &selection, &objects, deadline)?;
        warn_of_lost_writes(client, &keys, began)?;
        ensure!(left.is_empty(), wait::timed_out(client, &left));
    }
    if args.ignore_not_found { Ok(()) } else { selection.ensure_found(&objects) }
}

/// Repeats what the node has said since `began` of the deleted pods, and of the deleted workloads'.
fn warn_of_lost_writes(client: &Client, deleted: &[Key], began: i64) -> Result<()> {
    let is_deleted = |pod: &Key| {
        deleted.iter().any(|key| {
            let is_owner = key.kind != Kind::Pod && pod.name.starts_with(&format!("{}-", key.name));
            key == pod || is_owner && key.namespace == pod.namespace
        })
    };
    for (pod, event) in client.call::<Vec<(Key, Event)>>(&Request::Events)? {
        if event.tells_of_lost_writes() && event.last_seen >= began && is_deleted(&pod) {
            report::warning(format_args!("{pod}: {}", event.message));
        }
    }
    Ok(())
}
