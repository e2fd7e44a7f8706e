//! A JSON value that remembers where it was written.

use std::collections::BTreeMap;
use std::sync::Arc;

/// A value and its line. It is cheap to clone, so an alias costs nothing until it is decoded.
#[derive(Clone)]
pub struct Node {
    /// The line, counted from 1. For the value of a key, it is the line of the key.
    pub line: usize,
    pub value: Value,
}

#[derive(Clone)]
pub enum Value {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    String(Arc<str>),
    List(Arc<Vec<Node>>),
    Map(Arc<BTreeMap<String, Node>>),
}

impl Value {
    /// Makes the value for a number. kubectl sends a whole number as an integer, however it was
    /// written.
    pub(super) fn number(number: f64) -> Self {
        if number.fract() == 0.0 && number.abs() < i64::MAX as f64 {
            Self::Integer(number as i64)
        } else {
            Self::Float(number)
        }
    }

    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "nothing",
            Self::Bool(_) => "a boolean",
            Self::Integer(_) | Self::Float(_) => "a number",
            Self::String(_) => "a string",
            Self::List(_) => "a list",
            Self::Map(_) => "a map",
        }
    }
}

impl Node {
    /// The value of `key`, unless it is null.
    pub fn get(&self, key: &str) -> Option<&Node> {
        let Value::Map(entries) = &self.value else { return None };
        entries.get(key).filter(|node| !matches!(node.value, Value::Null))
    }

    /// The value of `key`, if it is a string with something in it.
    pub fn string(&self, key: &str) -> Option<&str> {
        match &self.get(key)?.value {
            Value::String(string) if !string.is_empty() => Some(string),
            _ => None,
        }
    }

    pub fn entries_mut(&mut self) -> Option<&mut BTreeMap<String, Node>> {
        let Value::Map(entries) = &mut self.value else { return None };
        Some(Arc::make_mut(entries))
    }

    /// Whether it holds nothing but nulls, zeros and empty things.
    pub fn is_blank(&self) -> bool {
        match &self.value {
            Value::Null | Value::Integer(0) => true,
            Value::Bool(_) | Value::Integer(_) | Value::Float(_) => false,
            Value::String(string) => string.is_empty(),
            Value::List(items) => items.is_empty(),
            Value::Map(entries) => entries.values().all(Self::is_blank),
        }
    }

    /// The line of a field such as `spec.volumes[1].nfs` or `data[a.txt]`, or else of its nearest
    /// ancestor.
    pub fn line_of(&self, path: &str) -> usize {
        let (mut node, mut rest) = (self, path);
        while !rest.is_empty() {
            let (step, after) = match rest.strip_prefix('[') {
                Some(inside) => inside.split_once(']').unwrap_or((inside, "")),
                None => rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len())),
            };
            let child = match &node.value {
                Value::Map(entries) => match entries.get(rest) {
                    Some(dotted_key) => return dotted_key.line,
                    None => entries.get(step),
                },
                Value::List(items) => step.parse().ok().and_then(|index: usize| items.get(index)),
                _ => None,
            };
            let Some(child) = child else { break };
            (node, rest) = (child, after.strip_prefix('.').unwrap_or(after));
        }
        node.line
    }
}
