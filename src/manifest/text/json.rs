//! One JSON value, or several in a row. YAML parsers do not take all JSON.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, io};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::{MAX_DEPTH, Node, SyntaxError, Value, pasted};

pub fn parse(text: &str) -> Result<Vec<Node>, SyntaxError> {
    let line = Cell::new(1);
    let reader = LineCounter { rest: text.as_bytes(), line: &line, after_newline: false };
    let mut deserializer = serde_json::Deserializer::from_reader(reader);
    let mut documents = Vec::new();
    while deserializer.end().is_err() {
        let document = Seed { line: &line, depth: 0 }.deserialize(&mut deserializer);
        documents.push(document.map_err(|error| {
            // Every value is welcome here, so the only fault of data is its depth.
            if error.is_data() {
                SyntaxError::too_deep(line.get())
            } else {
                SyntaxError::new(line.get(), format!("invalid JSON: {error}"))
            }
        })?);
    }
    Ok(documents)
}

/// Returns the error for a Unicode space on `line`, if such spaces alone keep `text` from being JSON.
pub fn space_behind(text: &str, line: usize) -> Option<SyntaxError> {
    let space = text.lines().nth(line - 1)?.chars().find(|&it| pasted::is_odd_space(it))?;
    let is_cause = parse(&text.replace(pasted::is_odd_space, " ")).is_ok();
    is_cause.then(|| pasted::space_error(line, space))
}

/// Hands out one byte at a time, and keeps `line` at the line of the last one.
struct LineCounter<'a> {
    rest: &'a [u8],
    line: &'a Cell<usize>,
    after_newline: bool,
}

impl io::Read for LineCounter<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(slot) = buffer.first_mut() else { return Ok(0) };
        let Some(&byte) = self.rest.split_off_first() else { return Ok(0) };
        self.line.set(self.line.get() + usize::from(self.after_newline));
        self.after_newline = byte == b'\n';
        *slot = byte;
        Ok(1)
    }
}

#[derive(Clone, Copy)]
struct Seed<'a> {
    line: &'a Cell<usize>,
    depth: usize,
}

impl Seed<'_> {
    fn leaf<E>(self, value: Value) -> Result<Node, E> {
        Ok(Node { line: self.line.get(), value })
    }

    fn deeper(self) -> Self {
        Self { depth: self.depth + 1, ..self }
    }
}

impl<'de> DeserializeSeed<'de> for Seed<'_> {
    type Value = Node;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(de::Error::custom("too deep"));
        }
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Seed<'_> {
    type Value = Node;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        self.leaf(Value::Null)
    }

    fn visit_bool<E>(self, boolean: bool) -> Result<Node, E> {
        self.leaf(Value::Bool(boolean))
    }

    fn visit_i64<E>(self, integer: i64) -> Result<Node, E> {
        self.leaf(Value::Integer(integer))
    }

    fn visit_u64<E>(self, integer: u64) -> Result<Node, E> {
        self.leaf(i64::try_from(integer).map_or(Value::Float(integer as f64), Value::Integer))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Node, E> {
        self.leaf(Value::number(number))
    }

    fn visit_str<E>(self, string: &str) -> Result<Node, E> {
        self.leaf(Value::String(string.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let line = self.line.get();
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(self.deeper())? {
            items.push(item);
        }
        Ok(Node { line, value: Value::List(Arc::new(items)) })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let line = self.line.get();
        let mut entries = BTreeMap::new();
        while let Some(key) = access.next_key()? {
            let line = self.line.get();
            entries.insert(key, Node { line, ..access.next_value_seed(self.deeper())? });
        }
        Ok(Node { line, value: Value::Map(Arc::new(entries)) })
    }
}
