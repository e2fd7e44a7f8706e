//! `mountlet wait`

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::json_path::{self, JsonPath};
use super::listing;
use super::select::{self, Selection, qualified};
use crate::cli::{input, output};
use crate::manifest::{Key, Object};
use crate::node::api::{Client, Details, Request};
use crate::node::skipped;
use crate::report;

const EXAMPLES: &str = "\
Examples:
  mountlet wait --for=condition=Ready pod/web
  mountlet wait --for=jsonpath='{.status.phase}'=Succeeded pod -l app=batch --timeout=2m
  mountlet wait --for=delete pod/web";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    selection: select::Args,

    /// create, delete, condition=NAME[=VALUE] or jsonpath={PATH}[=VALUE]
    #[arg(long = "for", value_name = "CONDITION")]
    condition: String,

    /// Every object of the type
    #[arg(long)]
    all: bool,

    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = input::duration)]
    /// How long to wait
    timeout: Duration,
}

enum Condition {
    Create,
    Delete,
    Status { kind: String, value: String },
    Field { path: JsonPath, value: Option<String> },
}

impl Condition {
    fn parse(text: &str) -> Result<Self> {
        Ok(match text.split_once('=') {
            None if text == "create" => Self::Create,
            None if text == "delete" => Self::Delete,
            Some(("condition", rest)) => {
                let (kind, value) = rest.split_once('=').unwrap_or((rest, "True"));
                Self::Status { kind: kind.to_owned(), value: value.to_owned() }
            }
            Some(("jsonpath", rest)) => {
                let end =
                    rest.rfind('}').map(|brace| brace + 1).or(rest.find('=')).unwrap_or(rest.len());
                let (path, value) = rest.split_at(end);
                let value = value
                    .trim_start_matches('\'')
                    .strip_prefix('=')
                    .map(|value| value.trim_matches(['\'', '"']).to_owned());
                Self::Field { path: JsonPath::parse(path.trim_matches(['\'', '{', '}']))?, value }
            }
            _ => bail!(
                "cannot wait for {text}; use create, delete, condition=NAME or jsonpath={{PATH}}=VALUE"
            ),
        })
    }

    /// Says why the condition can never hold, if that is because none of the object's containers run.
    fn obstacle(&self, object: &Object) -> Option<String> {
        let (spec, _) = object.pod_spec().filter(|(spec, _)| skipped::is_idle(spec))?;
        let is_one_of =
            |word: &str, all: &[&str]| all.iter().any(|it| it.eq_ignore_ascii_case(word));
        let needs_containers = match self {
            Self::Status { kind, value } => {
                is_one_of(kind, &["Ready", "ContainersReady", "Available"])
                    && is_one_of(value, &["True"])
            }
            Self::Field { value, .. } => value.as_deref() == Some("Running"),
            Self::Create | Self::Delete => false,
        };
        let summary = skipped::summary(spec).filter(|_| needs_containers && !self.holds(object))?;
        Some(format!("{} runs no container, and is never ready: {summary}", object.key()))
    }

    fn holds(&self, object: &Object) -> bool {
        let json = serde_json::to_value(object).unwrap_or_default();
        let is = |field: &Value, wanted: &str| {
            field.as_str().is_some_and(|text| text.eq_ignore_ascii_case(wanted))
        };
        match self {
            Self::Create => true,
            Self::Delete => false,
            Self::Status { kind, value } => {
                let mut conditions = json["status"]["conditions"].as_array().into_iter().flatten();
                conditions.any(|each| is(&each["type"], kind) && is(&each["status"], value))
            }
            Self::Field { path, value } => path
                .find(&json)
                .into_iter()
                .any(|found| value.as_ref().is_none_or(|value| json_path::text(found) == *value)),
        }
    }
}

pub fn run(client: &Client, args: Args) -> Result<()> {
    listing::ensure_objects(&args.selection)?;
    let (selection, condition) = (args.selection.parse()?, Condition::parse(&args.condition)?);
    ensure!(
        !selection.named.is_empty() || selection.labels.is_some() || args.all,
        "name the objects to wait for, or use -l or --all"
    );
    let deadline = Some(Instant::now() + args.timeout);
    let first = selection.fetch(client)?;
    let mut keys: Vec<Key> = first.iter().map(Object::key).collect();
    let left = match condition {
        Condition::Delete => until_gone(client, &selection, &first, deadline)?,
        Condition::Create => watch(client, &selection, deadline, |now| {
            keys = now.iter().map(Object::key).collect();
            let missing: Vec<Key> =
                selection.named.iter().filter(|key| !keys.contains(key)).cloned().collect();
            let anything = selection.kinds.iter().map(|&kind| Key::new(kind, "", "*"));
            if keys.is_empty() && missing.is_empty() { anything.collect() } else { missing }
        })?,
        _ => {
            selection.ensure_found(&first)?;
            ensure!(!first.is_empty(), "no objects match");
            // One such object must not fail a wait for a whole driver, by label or by file.
            let is_named = !(args.selection.words.is_empty() || selection.named.is_empty());
            for object in &first {
                let Some(obstacle) = condition.obstacle(object) else { continue };
                keys.retain(|key| *key != object.key());
                ensure!(!is_named && !keys.is_empty(), obstacle);
                report::warning(obstacle);
            }
            let mut unmet = keys.clone();
            watch(client, &selection, deadline, |now| {
                unmet.retain(|key| {
                    !now.iter().any(|object| object.key() == *key && condition.holds(object))
                });
                unmet.clone()
            })?
        }
    };
    let met = keys.iter().filter(|key| !left.contains(key));
    output::print(|out| {
        met.into_iter().try_for_each(|key| writeln!(out, "{} condition met", qualified(key)))
    })?;
    ensure!(left.is_empty(), timed_out(client, &left));
    Ok(())
}

/// Waits until `objects` are gone, and returns those that are still there at the deadline.
pub fn until_gone(
    client: &Client,
    selection: &Selection,
    objects: &[Object],
    deadline: Option<Instant>,
) -> Result<Vec<Key>> {
    let uids: std::collections::HashSet<_> =
        objects.iter().map(|object| &object.metadata().uid).collect();
    watch(client, selection, deadline, |now| {
        now.iter().filter(|object| uids.contains(&object.metadata().uid)).map(Object::key).collect()
    })
}

/// Calls `awaited` after each change, until it names no object or the deadline has passed.
fn watch(
    client: &Client,
    selection: &Selection,
    deadline: Option<Instant>,
    mut awaited: impl FnMut(&[Object]) -> Vec<Key>,
) -> Result<Vec<Key>> {
    let mut replies = client.send(&selection.list(true))?;
    let mut left = Vec::new();
    while let Some(objects) = replies.next()? {
        left = awaited(&selection.filter(objects));
        if left.is_empty() || deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            break;
        }
        deadline.map_or(Ok(()), |deadline| replies.set_deadline(deadline))?;
    }
    Ok(left)
}

/// Returns the message for a timeout, which names each object and what it waits for.
pub fn timed_out(client: &Client, keys: &[Key]) -> String {
    let with_cause = |key: &Key| {
        let details: Details = client.call(&Request::Describe(key.clone())).unwrap_or_default();
        details.waits.first().map_or(key.to_string(), |cause| format!("{key} ({cause})"))
    };
    format!("timed out waiting for {}", keys.iter().map(with_cause).collect::<Vec<_>>().join(", "))
}
