//! What is wrong, where, and what to do about it.

use std::fmt::{self, Write};
use std::sync::Arc;

use serde::Serialize;

use super::text::Node;
use crate::printable;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Problem {
    pub file: String,
    pub line: Option<usize>,
    /// The object, such as `pod/web`.
    pub object: Option<String>,
    /// The path of the field, as the file has it.
    pub field: Option<String>,
    /// The path that the API server names, where that is another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_field: Option<String>,
    pub message: String,
    pub cure: Option<String>,
}

impl Problem {
    pub(super) fn in_file(file: &str, message: impl Into<String>) -> Self {
        Self { file: file.to_owned(), message: message.into(), ..Self::default() }
    }

    #[must_use]
    pub fn with_cure(self, cure: impl Into<String>) -> Self {
        Self { cure: Some(cure.into()), ..self }
    }
}

/// Formats the problem as one line:
/// `pod.yaml:9: pod/web: spec.hostNetwrk: unknown field; did you mean hostNetwork?`
impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.file.clone();
        if let Some(line) = self.line {
            write!(text, ":{line}")?;
        }
        for part in [&self.object, &self.field].into_iter().flatten() {
            write!(text, ": {part}")?;
        }
        write!(text, ": {}", self.message)?;
        if let Some(cure) = &self.cure {
            write!(text, "; {cure}")?;
        }
        if let Some(api_field) = &self.api_field {
            write!(text, " (Kubernetes reports this at {api_field})")?;
        }
        formatter.write_str(&printable::line(&text))
    }
}

impl std::error::Error for Problem {}

/// Where an object was written.
#[derive(Clone)]
pub(super) struct Source {
    pub file: Arc<str>,
    pub tree: Node,
}

impl Source {
    /// Gives a file and a line to a problem that has a field.
    pub fn place(&self, problem: Problem) -> Problem {
        let line = self.tree.line_of(problem.field.as_deref().unwrap_or_default());
        Problem { file: self.file.to_string(), line: Some(line), ..problem }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.tree.line)
    }
}

/// Shows only the place, as the tree may hold secrets.
impl fmt::Debug for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// The candidate that `word` is most likely a slip for.
pub(super) fn closest<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    const LONGEST_NAME: usize = 253;
    if word.len() > LONGEST_NAME {
        return None;
    }
    let fold = |text: &str| text.to_lowercase().replace(['_', '-'], "");
    let word = fold(word);
    let distances = candidates.into_iter().map(|it| (strsim::osa_distance(&word, &fold(it)), it));
    let (distance, candidate) = distances.min_by_key(|&(distance, _)| distance)?;
    (distance <= (word.chars().count() / 3).min(3)).then_some(candidate)
}
