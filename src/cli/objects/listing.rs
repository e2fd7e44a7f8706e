//! The words of `get` and `describe`, which may name nodes and events beside objects. Those two are
//! not in the store, so each is fetched in its own way.

use anyhow::{Result, ensure};

use super::get::Item;
use super::select::{self, Selection};
use super::{events, node};
use crate::node::api::Client;

/// A stretch of the words that is fetched in one way.
pub enum Part {
    Objects(Selection),
    Unstored(Unstored),
}

/// Nodes or events.
pub struct Unstored {
    pub kind: UnstoredKind,
    /// The names that were asked for. With none, all are meant.
    pub names: Vec<String>,
    /// The namespace and the labels.
    scope: Selection,
}

#[derive(Clone, Copy, PartialEq)]
pub enum UnstoredKind {
    Node,
    Event,
}

impl UnstoredKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Event => "event",
        }
    }

    /// Reads `TYPE` or `TYPE/NAME`.
    fn of(word: &str) -> Option<Self> {
        match word.split(['/', '.']).next()?.to_lowercase().as_str() {
            "no" | "node" | "nodes" => Some(Self::Node),
            "ev" | "event" | "events" => Some(Self::Event),
            _ => None,
        }
    }
}

/// Splits the words into parts, in their order.
pub fn parts(args: &mut select::Args) -> Result<Vec<Part>> {
    let words = std::mem::take(&mut args.words);
    let Some((first, rest)) = words.split_first() else {
        return Ok(vec![Part::Objects(args.parse()?)]);
    };
    let has_slashes = first.contains('/');
    let types: Vec<&str> = if has_slashes {
        words.iter().map(String::as_str).collect()
    } else {
        first.split(',').collect()
    };
    let part = |alike: &[&str]| {
        let Some(kind) = UnstoredKind::of(alike[0]) else {
            args.words = if has_slashes {
                alike.iter().map(|word| (*word).to_owned()).collect()
            } else {
                [&[alike.join(",")], rest].concat()
            };
            return args.parse().map(Part::Objects);
        };
        let after_slash = alike.iter().filter_map(|word| Some(word.split_once('/')?.1.to_owned()));
        let names = if has_slashes { after_slash.collect() } else { rest.to_vec() };
        args.words = vec!["all".to_owned()];
        Ok(Part::Unstored(Unstored { kind, names, scope: args.parse()? }))
    };
    types
        .chunk_by(|one, other| UnstoredKind::of(one) == UnstoredKind::of(other))
        .map(part)
        .collect()
}

/// Refuses nodes and events, for a command that works on objects alone.
pub fn ensure_objects(args: &select::Args) -> Result<()> {
    let first = args.words.iter().take(1).flat_map(|word| word.split(','));
    let named = args.words.iter().map(String::as_str).filter(|word| word.contains('/'));
    ensure!(
        first.chain(named).all(|word| UnstoredKind::of(word).is_none()),
        "nodes and events can only be shown, with get or describe; a node is ready whenever serve is"
    );
    Ok(())
}

impl Unstored {
    pub fn items(&self, client: &Client, wide: bool) -> Result<Vec<Item>> {
        let mut items = match self.kind {
            UnstoredKind::Node => node::items(client, wide)?,
            UnstoredKind::Event => events::items(client, self.scope.namespace.as_deref())?,
        };
        items.retain(|item| {
            let labels = serde_json::from_value(item.json["metadata"]["labels"].clone());
            let is_named = self.names.iter().any(|name| item.json["metadata"]["name"] == *name);
            (is_named || self.names.is_empty())
                && self.scope.has_labels(&labels.unwrap_or_default())
        });
        Ok(items)
    }

    /// Fails if a name is not among `found`.
    pub fn ensure_found(&self, found: &[Item]) -> Result<()> {
        for name in self.names.iter().map(|name| format!("{}/{name}", self.kind.name())) {
            ensure!(found.iter().any(|item| item.name == name), "{name} not found");
        }
        Ok(())
    }
}
