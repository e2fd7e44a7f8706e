//! YAML as kubectl or kind reads it, built from the parser's events.
//!
//! The ready-made deserializers differ from kubectl on numbers, keys and merges, and lose lines.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use base64::Engine;
use serde_saphyr::granit_parser::{
    ErrorKind, Event, Options, Parser, ScalarStyle, ScanError, StrInput, Tag,
};

use super::{MAX_DEPTH, Node, SyntaxError, Value, pasted, scalar};

/// How much the aliases of one file may stand for.
const MAX_ALIASED_MIB: usize = 32;
/// What a value counts for against that limit, beside its text.
const NODE_BYTES: usize = 32;

/// Whose reading of YAML is followed.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Kubectl,
    /// kind refuses a repeated key, and lets no merge replace a key. It takes `1.10` or `yes` as
    /// written wherever it wants a string, which is everywhere but under `typed_keys`.
    Kind {
        typed_keys: &'static [&'static str],
    },
}

pub fn parse(text: &str, dialect: Dialect) -> Vec<Result<Node, SyntaxError>> {
    // To YAML a lone CR ends a line too, but not to the code here that splits and counts lines.
    if text.contains('\r') {
        return parse(&text.replace("\r\n", "\n").replace('\r', "\n"), dialect);
    }
    let mut options = Options::default();
    options.emit_comments = false;
    let mut documents = Vec::new();
    let mut aliased = 0;
    for (lines_before, part) in split(text) {
        let mut reader = Reader {
            parser: Parser::new_from_str_with_options(part, options.clone()),
            part,
            lines_before,
            anchors: HashMap::new(),
            aliased: &mut aliased,
            dialect,
            is_typed: dialect == Dialect::Kubectl,
        };
        if let Err(error) = reader.documents(&mut documents) {
            documents.push(Err(error));
        }
    }
    documents
}

/// Cuts at each `---` line, as kubectl does before it parses. `---# comment` counts.
fn split(text: &str) -> Vec<(usize, &str)> {
    let mut parts = Vec::new();
    let (mut start, mut end, mut lines_before) = (0, 0, 0);
    for (index, line) in text.split_inclusive('\n').enumerate() {
        let rest = line.trim_start_matches('\u{feff}').strip_prefix("---").map(str::trim);
        if rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('#')) {
            parts.push((lines_before, &text[start..end]));
            (start, lines_before) = (end + line.len(), index + 1);
        }
        end += line.len();
    }
    parts.push((lines_before, &text[start..]));
    parts.retain(|(_, part)| !is_preamble(part));
    parts
}

/// Whether `part` has only directives such as `%YAML 1.1`, comments and blank lines.
fn is_preamble(part: &str) -> bool {
    part.lines().all(|line| line.trim().is_empty() || line.starts_with(['%', '#']))
}

/// A node, and its measures once every alias in it is written out.
#[derive(Clone)]
struct Measured {
    node: Node,
    bytes: usize,
    height: usize,
}

impl Measured {
    fn leaf(line: usize, value: Value, text_bytes: usize) -> Self {
        Self { node: Node { line, value }, bytes: NODE_BYTES + text_bytes, height: 0 }
    }

    fn adopt(&mut self, child: Self) -> Node {
        self.bytes += child.bytes;
        self.height = self.height.max(child.height + 1);
        child.node
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    part: &'a str,
    lines_before: usize,
    anchors: HashMap<usize, Measured>,
    aliased: &'a mut usize,
    dialect: Dialect,
    /// Whether an unquoted word can be a boolean or a number at this place.
    is_typed: bool,
}

impl<'a> Reader<'a> {
    fn documents(&mut self, into: &mut Vec<Result<Node, SyntaxError>>) -> Result<(), SyntaxError> {
        let mut root = None;
        loop {
            match self.next()? {
                (Event::StreamEnd { .. }, _) => return Ok(()),
                // Only now is it known that no broken line cut the document short.
                (Event::DocumentEnd { .. }, _) => into.extend(root.take().map(Ok)),
                (event, line) if event.is_node() => root = Some(self.root(event, line)?),
                _ => {}
            }
        }
    }

    fn root(&mut self, event: Event, line: usize) -> Result<Node, SyntaxError> {
        // A document whose every line is spoilt is read as one long word.
        let fence = event.scalar().and_then(|_| pasted::fence_error(self.part, self.lines_before));
        let space = || misplaced_space(&event).map(|space| pasted::space_error(line, space));
        match fence.or_else(space) {
            Some(error) => Err(error),
            None => Ok(self.node(event, line, 0)?.node),
        }
    }

    fn next(&mut self) -> Result<(Event<'a>, usize), SyntaxError> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, self.lines_before + span.start.line())),
            Some(Err(error)) => Err(self.explain(&error)),
            None => Err(SyntaxError::new(self.lines_before + 1, "the document ends too early")),
        }
    }

    fn node(&mut self, event: Event, line: usize, depth: usize) -> Result<Measured, SyntaxError> {
        if depth > MAX_DEPTH {
            return Err(SyntaxError::too_deep(line));
        }
        let anchor = event.anchor_id();
        let measured = match event {
            Event::Scalar { value, style, tag, .. } => {
                let is_text = !self.is_typed && !matches!(scalar::resolve(&value), Value::Null);
                let resolved = match tag.as_deref() {
                    None if is_text => Value::String((*value).into()),
                    tag => resolve(&value, style, tag, line)?,
                };
                Measured::leaf(line, resolved, value.len())
            }
            Event::SequenceStart { .. } => self.list(line, depth)?,
            Event::MappingStart { .. } => self.map(line, depth)?,
            Event::Alias { anchor_id, .. } => self.alias(anchor_id, line, depth)?,
            _ => return Err(SyntaxError::new(line, "invalid YAML: a value is missing")),
        };
        if let Some(anchor) = anchor {
            self.anchors.insert(anchor, measured.clone());
        }
        Ok(measured)
    }

    fn alias(&mut self, anchor: usize, line: usize, depth: usize) -> Result<Measured, SyntaxError> {
        let Some(mut target) = self.anchors.get(&anchor).cloned() else {
            return Err(SyntaxError::new(line, "an alias stands for a value that holds it"));
        };
        *self.aliased += target.bytes;
        if *self.aliased > MAX_ALIASED_MIB << 20 {
            let message = format!("aliases expand to more than the limit of {MAX_ALIASED_MIB} MiB");
            return Err(SyntaxError::new(line, message));
        }
        if depth + target.height > MAX_DEPTH {
            return Err(SyntaxError::too_deep(line));
        }
        target.node.line = line;
        Ok(target)
    }

    fn list(&mut self, line: usize, depth: usize) -> Result<Measured, SyntaxError> {
        let mut list = Measured::leaf(line, Value::Null, 0);
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. }, _) => break,
                (event, line) => items.push(list.adopt(self.node(event, line, depth + 1)?)),
            }
        }
        list.node.value = Value::List(Arc::new(items));
        Ok(list)
    }

    /// Reads a mapping. To kubectl, whatever comes later wins, be it a repeated key or a merge.
    fn map(&mut self, line: usize, depth: usize) -> Result<Measured, SyntaxError> {
        let mut map = Measured::leaf(line, Value::Null, 0);
        let mut entries = BTreeMap::new();
        // The keys that nothing later may replace.
        let mut fixed = BTreeSet::new();
        loop {
            let (event, line) = self.next()?;
            if matches!(event, Event::MappingEnd { .. }) {
                break;
            }
            let is_merge = matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. })));
            if let Some(space) = misplaced_space(&event) {
                return Err(pasted::space_error(line, space));
            }
            let key = map.adopt(self.node(event, line, depth + 1)?);
            let (event, value_line) = self.next()?;
            // If this was meant as a map or a list, the decoder has to point at the space.
            let line = if misplaced_space(&event).is_some() { value_line } else { line };
            let was_typed = self.is_typed;
            self.is_typed |= self.is_typed_key(&key);
            let value = map.adopt(self.node(event, value_line, depth + 1)?).value;
            self.is_typed = was_typed;
            if is_merge {
                merge(&mut entries, Node { line, value }, &fixed)?;
                continue;
            }
            let key = key_text(key)?;
            if self.dialect != Dialect::Kubectl && !fixed.insert(key.clone()) {
                let error = SyntaxError::new(line, format!("the key {key:?} is given twice"));
                return Err(error.with_cure("join the two, or remove one"));
            }
            entries.insert(key, Node { line, value });
        }
        map.node.value = Value::Map(Arc::new(entries));
        Ok(map)
    }

    fn is_typed_key(&self, key: &Node) -> bool {
        match (self.dialect, &key.value) {
            (Dialect::Kind { typed_keys }, Value::String(key)) => typed_keys.contains(&&**key),
            _ => false,
        }
    }

    fn explain(&self, error: &ScanError) -> SyntaxError {
        if let Some(fence) = pasted::fence_error(self.part, self.lines_before) {
            return fence;
        }
        if let Some((line, space)) = pasted::space_behind(self.part, position(error), first_error) {
            return pasted::space_error(self.lines_before + line, space);
        }
        let line = self.lines_before + error.marker().line();
        let text = self.part.lines().nth(error.marker().line().saturating_sub(1)).unwrap_or("");
        let message = match error.kind() {
            ErrorKind::RecursionLimitExceeded => return SyntaxError::too_deep(line),
            // The parser would show the character, and it may be part of a password.
            ErrorKind::UnexpectedCharacter { .. } => "unexpected character".to_owned(),
            _ => error.info(),
        };
        let cure = if text.contains("{{") {
            RENDER_FIRST
        } else if text.trim_start_matches(' ').starts_with('\t') {
            "indent with spaces, not tabs"
        } else {
            "check the indentation, and quote values that hold `: ` or start with punctuation"
        };
        SyntaxError::new(line, format!("invalid YAML: {message}")).with_cure(cure)
    }
}

fn position(error: &ScanError) -> pasted::Position {
    (error.marker().line(), error.marker().col())
}

fn first_error(text: &str) -> Option<pasted::Position> {
    Parser::new_from_str(text).find_map(Result::err).as_ref().map(position)
}

/// Finds a Unicode space in an unquoted scalar, where an ordinary one would have been syntax.
fn misplaced_space(event: &Event) -> Option<char> {
    match event.scalar()? {
        (text, ScalarStyle::Plain { .. }) => pasted::misplaced_space(text),
        _ => None,
    }
}

const RENDER_FIRST: &str = "if this is a template, render it first, as with `helm template`";

fn resolve(
    text: &str,
    style: ScalarStyle,
    tag: Option<&Tag>,
    line: usize,
) -> Result<Value, SyntaxError> {
    let standard_tag = tag.and_then(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:"));
    let mismatch = || SyntaxError::new(line, "the value does not fit its !! tag");
    let value = match standard_tag.as_deref() {
        None if tag.is_none() && matches!(style, ScalarStyle::Plain { .. }) => {
            scalar::resolve(text)
        }
        Some("binary") => {
            let encoded: String = text.split_whitespace().collect();
            let bytes = base64::prelude::BASE64_STANDARD.decode(encoded).map_err(|_| mismatch())?;
            Value::String(String::from_utf8_lossy(&bytes).into())
        }
        Some(name @ ("null" | "bool" | "int" | "float")) => match (name, scalar::resolve(text)) {
            ("null", value @ Value::Null)
            | ("bool", value @ Value::Bool(_))
            | ("int" | "float", value @ Value::Integer(_))
            | ("float", value @ Value::Float(_)) => value,
            _ => return Err(mismatch()),
        },
        _ => Value::String(text.into()),
    };
    if matches!(value, Value::Float(number) if !number.is_finite()) {
        let error = SyntaxError::new(line, "Kubernetes has no infinity and no NaN");
        return Err(error.with_cure("put the value in quotes"));
    }
    Ok(value)
}

/// Returns a key as text. JSON has only strings as keys, so `on` becomes `true` and `010` becomes
/// `8`.
fn key_text(key: Node) -> Result<String, SyntaxError> {
    let refuse = |cure| {
        let message = format!("a key must be a string, not {}", key.value.type_name());
        Err(SyntaxError::new(key.line, message).with_cure(cure))
    };
    match &key.value {
        Value::String(string) => Ok(string.to_string()),
        Value::Bool(boolean) => Ok(boolean.to_string()),
        Value::Integer(integer) => Ok(integer.to_string()),
        Value::Float(float) => Ok((*float as f32).to_string()),
        Value::Map(_) => refuse(RENDER_FIRST),
        Value::Null | Value::List(_) => refuse("put the key in quotes"),
    }
}

fn merge(
    entries: &mut BTreeMap<String, Node>,
    from: Node,
    fixed: &BTreeSet<String>,
) -> Result<(), SyntaxError> {
    let sources = match &from.value {
        Value::List(sources) => sources.as_slice(),
        _ => std::slice::from_ref(&from),
    };
    // Within one merge, the first source wins.
    for source in sources.iter().rev() {
        let Value::Map(source) = &source.value else {
            return Err(SyntaxError::new(from.line, "<< takes a map, or a list of maps"));
        };
        let free = source.iter().filter(|(key, _)| !fixed.contains(*key));
        entries.extend(free.map(|(key, node)| (key.clone(), node.clone())));
    }
    Ok(())
}
