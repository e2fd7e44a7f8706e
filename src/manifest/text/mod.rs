//! From bytes to trees that remember their lines.

mod json;
mod node;
pub mod pasted;
mod scalar;
mod yaml;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub use node::{Node, Value};
pub use yaml::Dialect;

use super::Problem;

const MAX_FILE_MIB: usize = 64;
const MAX_DEPTH: usize = 100;

/// Text that cannot be read as a tree. It never quotes the text, which may be a secret.
#[derive(Debug)]
pub struct SyntaxError {
    line: usize,
    message: String,
    cure: Option<&'static str>,
}

impl SyntaxError {
    fn new(line: usize, message: impl Into<String>) -> Self {
        Self { line, message: message.into(), cure: None }
    }

    fn with_cure(self, cure: &'static str) -> Self {
        Self { cure: Some(cure), ..self }
    }

    fn too_deep(line: usize) -> Self {
        Self::new(line, format!("nested deeper than the limit of {MAX_DEPTH} levels"))
    }

    pub fn in_file(self, file: &str) -> Problem {
        let cure = self.cure.map(str::to_owned);
        Problem { line: Some(self.line), cure, ..Problem::in_file(file, self.message) }
    }
}

/// What messages call a path.
pub fn name_of(path: &Path) -> String {
    if path == "-" { "<stdin>".to_owned() } else { path.display().to_string() }
}

/// Reads a file, or standard input for `-`.
pub fn read(path: &Path) -> Result<String, Box<Problem>> {
    let name = name_of(path);
    let limit = MAX_FILE_MIB << 20;
    let mut bytes = Vec::new();
    let mut fill = |from: &mut dyn Read| from.take(limit as u64 + 1).read_to_end(&mut bytes);
    let result = if path == "-" {
        fill(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut file| fill(&mut file))
    };
    result.map_err(|error| Problem::in_file(&name, format!("cannot be read: {error}")))?;
    if bytes.len() > limit {
        let message = format!("larger than the limit of {MAX_FILE_MIB} MiB");
        return Err(Problem::in_file(&name, message).with_cure("split it into several").into());
    }
    unicode(bytes).map_err(|error| error.in_file(&name).into())
}

/// Decodes UTF-8, or UTF-16 with a byte order mark, which is what PowerShell's `>` writes.
fn unicode(bytes: Vec<u8>) -> Result<String, SyntaxError> {
    let not_text = |before: &[u8]| {
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        SyntaxError::new(line, "not UTF-8 text").with_cure("save the file as UTF-8")
    };
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| odd.is_empty()).ok_or_else(|| not_text(&[]))
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes)
            .map_err(|error| not_text(&error.as_bytes()[..error.utf8_error().valid_up_to()]))?,
    };
    match text.find('\0') {
        Some(position) => Err(not_text(&text.as_bytes()[..position])),
        None => Ok(text),
    }
}

/// The documents of `text` that are not empty. A broken one does not hide those after it.
pub fn parse(text: &str) -> Vec<Result<Node, SyntaxError>> {
    parse_as(text, Dialect::Kubectl)
}

pub fn parse_as(text: &str, dialect: Dialect) -> Vec<Result<Node, SyntaxError>> {
    let text = text.trim_start_matches('\u{feff}');
    let mut documents = if text.trim_start().starts_with('{') {
        json_or_yaml(text, dialect)
    } else {
        yaml::parse(text, dialect)
    };
    documents.retain(|document| !matches!(document, Ok(Node { value: Value::Null, .. })));
    documents
}

/// Parses text that starts with a brace, as JSON or else as YAML, which may start so too. If the
/// text is neither, the error is from the reader that got further.
fn json_or_yaml(text: &str, dialect: Dialect) -> Vec<Result<Node, SyntaxError>> {
    let json_error = match json::parse(text) {
        // kind has no reader for JSON.
        Ok(_) if dialect != Dialect::Kubectl => return yaml::parse(text, dialect),
        Ok(documents) => return documents.into_iter().map(Ok).collect(),
        Err(error) => error,
    };
    // YAML would take such a space, and the quotes after it, for part of a value.
    if let Some(space) = json::space_behind(text, json_error.line) {
        return vec![Err(space)];
    }
    let documents = yaml::parse(text, dialect);
    match documents.iter().find_map(|document| document.as_ref().err()) {
        Some(yaml_error) if yaml_error.line < json_error.line => vec![Err(json_error)],
        _ => documents,
    }
}

#[cfg(test)]
mod tests;
