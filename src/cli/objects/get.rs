//! `mountlet get`

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::columns::{self, LABELS, MESSAGE, Row};
use super::json_path::Template;
use super::listing::{self, Part, UnstoredKind};
use super::select::{self, Selection, qualified};
use crate::cli::output;
use crate::manifest::{Key, Kind, Object};
use crate::node::api::Client;
use crate::node::skipped;
use crate::report;

const EXAMPLES: &str = "\
Examples:
  mountlet get pods -o wide -w
  mountlet get pvc,pv -A
  mountlet get pod web -o jsonpath='{.status.podIP}'
  mountlet get nodes,pods
  mountlet get events";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    selection: select::Args,

    /// wide, yaml, json, name or jsonpath=TEMPLATE
    #[arg(short, long, value_name = "FORMAT", value_parser = Format::parse)]
    output: Option<Format>,

    /// Go on, and print each object again when it changes
    #[arg(short, long)]
    watch: bool,

    /// Leave out the table's first line
    #[arg(long)]
    no_headers: bool,

    /// Add a column with each object's labels
    #[arg(long)]
    show_labels: bool,

    /// An object that does not exist is no error
    #[arg(long)]
    ignore_not_found: bool,
}

impl Args {
    fn is_table(&self) -> bool {
        matches!(self.output, None | Some(Format::Wide))
    }
}

#[derive(Clone)]
enum Format {
    Wide,
    Yaml,
    Json,
    Name,
    JsonPath(Template),
}

impl Format {
    fn parse(text: &str) -> Result<Self> {
        Ok(match (text, text.strip_prefix("jsonpath=")) {
            ("wide", _) => Self::Wide,
            ("yaml", _) => Self::Yaml,
            ("json", _) => Self::Json,
            ("name", _) => Self::Name,
            (_, Some(template)) => Self::JsonPath(Template::parse(template)?),
            _ => bail!("use wide, yaml, json, name or jsonpath=TEMPLATE"),
        })
    }
}

/// An object, a node or an event, ready to be printed.
pub struct Item {
    /// The name, with its type in front.
    pub name: String,
    pub json: Value,
    pub row: Row,
}

impl Item {
    /// Puts the type in front of the name in its row, if the table has several types.
    fn with_type(mut self, has_types: bool) -> Self {
        if let Some((_, name)) = self.row.iter_mut().find(|(it, _)| has_types && *it == "NAME") {
            name.clone_from(&self.name);
        }
        self
    }
}

pub fn run(client: &Client, mut args: Args) -> Result<()> {
    let wide = matches!(args.output, Some(Format::Wide));
    let parts = listing::parts(&mut args.selection)?;
    let item = |object: &Object| item_of(object, wide, args.selection.all_namespaces);
    match &parts[..] {
        _ if !args.watch => {}
        [Part::Objects(selection)] => {
            let has_types = selection.kinds.len() > 1;
            return watch(client, &args, selection, |it| item(it).with_type(has_types));
        }
        // Nodes do not change.
        [Part::Unstored(only)] if only.kind == UnstoredKind::Node => {}
        _ => bail!("events, and nodes among other types, cannot be watched; use `get pods -w`"),
    }
    let (mut items, mut found) = (Vec::new(), Ok(()));
    let (mut types, mut names) = (0, 0);
    for part in &parts {
        match part {
            Part::Objects(selection) => {
                let objects = selection.fetch(client)?;
                found = found.and(selection.ensure_found(&objects));
                items.extend(objects.iter().map(item));
                types += selection.kinds.len();
                names += selection.named.len();
            }
            Part::Unstored(unstored) => {
                items.extend(unstored.items(client, wide)?);
                found = found.and(unstored.ensure_found(&items));
                types += 1;
                names += unstored.names.len();
            }
        }
    }
    if items.is_empty() && names == 0 && args.is_table() {
        let place = args.selection.namespace().map(|name| format!(" in namespace {name}"));
        match &parts[..] {
            [Part::Unstored(only)] => {
                report::notice(format_args!("no {}s found", only.kind.name()))
            }
            _ => report::notice(format_args!("no objects found{}", place.unwrap_or_default())),
        }
    }
    if !items.is_empty() || names == 0 {
        let items = Vec::from_iter(items.into_iter().map(|item| item.with_type(types > 1)));
        print(&args, &items, names == 1 && items.len() == 1, !args.no_headers)?;
    }
    if args.ignore_not_found { Ok(()) } else { found }
}

fn item_of(object: &Object, wide: bool, with_namespace: bool) -> Item {
    let (key, json) = (object.key(), serde_json::to_value(object).unwrap_or_default());
    let mut row = Row::from_iter(
        (with_namespace && key.kind.is_namespaced()).then(|| ("NAMESPACE", key.namespace.clone())),
    );
    row.push(("NAME", key.name.clone()));
    row.extend(columns::row(key.kind, &json, wide));
    // A pod's own status has this message.
    if let Some((spec, _)) = object.pod_spec().filter(|_| key.kind != Kind::Pod) {
        row.push((MESSAGE, skipped::summary(spec).unwrap_or_default()));
    }
    Item { name: qualified(&key), json, row }
}

fn watch(
    client: &Client,
    args: &Args,
    selection: &Selection,
    item: impl Fn(&Object) -> Item,
) -> Result<()> {
    let mut replies = client.send(&selection.list(true))?;
    let (mut known, mut headers) = (BTreeMap::<Key, Object>::new(), !args.no_headers);
    while let Some(objects) = replies.next()? {
        let now: BTreeMap<Key, Object> =
            selection.filter(objects).into_iter().map(|object| (object.key(), object)).collect();
        let gone = known.iter().filter(|(key, _)| !now.contains_key(key));
        let changed = now.iter().filter(|(key, object)| known.get(key) != Some(object));
        let items: Vec<Item> = gone.chain(changed).map(|(_, object)| item(object)).collect();
        if !items.is_empty() {
            print(args, &items, true, std::mem::take(&mut headers))?;
        }
        if output::is_closed() {
            break;
        }
        known = now;
    }
    Ok(())
}

/// Prints the items in the format that was asked for. With `singly`, each item is a document of its
/// own, and not part of a List.
fn print(args: &Args, items: &[Item], singly: bool, headers: bool) -> Result<()> {
    let each = items.iter().map(|item| item.json.clone());
    let documents: Vec<Value> = if singly {
        each.collect()
    } else {
        vec![json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(each)})]
    };
    let separator = if args.watch { "---\n" } else { "" };
    let text: Result<String> = match &args.output {
        Some(Format::Json) => {
            documents.iter().map(|each| Ok(serde_json::to_string_pretty(each)? + "\n")).collect()
        }
        Some(Format::Yaml) => {
            documents.iter().map(|each| Ok(serde_saphyr::to_string(each)? + separator)).collect()
        }
        Some(Format::JsonPath(template)) => {
            Ok(documents.iter().map(|each| template.render(each)).collect())
        }
        Some(Format::Name) => Ok(items.iter().map(|item| format!("{}\n", item.name)).collect()),
        Some(Format::Wide) | None => {
            let same_kind = items.chunk_by(|one, other| one.json["kind"] == other.json["kind"]);
            Ok(same_kind.map(|items| table(args, items, headers)).collect::<Vec<_>>().join("\n"))
        }
    };
    let text = text?;
    output::print(|out| out.write_all(text.as_bytes()))
}

fn table(args: &Args, items: &[Item], headers: bool) -> String {
    let has_message = args.watch
        || items
            .iter()
            .any(|item| item.row.iter().any(|(name, cell)| *name == MESSAGE && !cell.is_empty()));
    let shown = |item: &Item| {
        let mut row = item.row.clone();
        let message = row.pop_if(|(name, _)| *name == MESSAGE).filter(|_| has_message);
        let has_labels = row.iter().any(|(name, _)| *name == LABELS);
        let labels = (args.show_labels && !has_labels).then(|| columns::labels(&item.json));
        row.into_iter().chain(labels).chain(message)
    };
    let header = items
        .first()
        .filter(|_| headers)
        .map(|item| shown(item).map(|(name, _)| name.to_owned()).collect());
    let cell = |(name, text): (&str, String)| match text.lines().next() {
        None if name != MESSAGE => "<none>".to_owned(),
        line => line.unwrap_or_default().to_owned(),
    };
    output::table(
        header
            .into_iter()
            .chain(items.iter().map(|item| shown(item).map(cell).collect()))
            .collect(),
    )
}
