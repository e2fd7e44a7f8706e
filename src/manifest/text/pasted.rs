//! What text picks up when it is copied from a web page or a chat: Unicode spaces, and the lines of
//! a Markdown fence. The parser blames neither, and the first cannot be seen.

use super::SyntaxError;

const RETYPE: &str = "replace it with an ordinary space, here and wherever else it was pasted";
/// How many lines are tried as the cause of an error. Each try parses the text again.
const MAX_TRIES: usize = 32;

/// A place in a text: the line, counted from 1, and the column.
pub type Position = (usize, usize);

/// Tells whether a character looks like a space or like nothing, and is a letter to YAML and JSON.
pub fn is_odd_space(character: char) -> bool {
    let has_no_width = matches!(character, '\u{200b}' | '\u{2060}' | '\u{feff}');
    has_no_width || character.is_whitespace() && !character.is_ascii()
}

pub fn space_error(line: usize, space: char) -> SyntaxError {
    let (message, cure) = explain(space);
    SyntaxError::new(line, message).with_cure(cure)
}

/// Returns the message and the cure for a space that is out of place.
pub fn explain(space: char) -> (String, &'static str) {
    let sort = match space {
        '\u{a0}' | '\u{2007}' | '\u{202f}' => "no-break",
        '\u{200b}' | '\u{2060}' | '\u{feff}' => "zero-width",
        _ => "Unicode",
    };
    let code = u32::from(space);
    (format!("a {sort} space (U+{code:04X}) counts as text here, not as a space"), RETYPE)
}

/// Finds a Unicode space in a scalar where an ordinary one would have been syntax: at either end,
/// after a leading dash, or after a colon.
pub fn misplaced_space(scalar: &str) -> Option<char> {
    let after_colons = scalar.split(':').skip(1);
    let starts = [scalar.strip_prefix('-').unwrap_or(scalar)].into_iter().chain(after_colons);
    let firsts = starts.filter_map(|rest| rest.trim_start_matches(' ').chars().next());
    firsts.chain(scalar.chars().next_back()).find(|&character| is_odd_space(character))
}

/// Finds the Unicode space that made a parser fail at `failure`, and its line. `first_error` parses
/// a text.
///
/// Such a space is valid in a value or a comment, and the parser may fail lines after it. So lines
/// get ordinary spaces, from the failure upwards, until the parser gets further.
pub fn space_behind(
    text: &str,
    failure: Position,
    first_error: impl Fn(&str) -> Option<Position>,
) -> Option<(usize, char)> {
    let lines = Vec::from_iter(text.split_inclusive('\n'));
    let end = failure.0.min(lines.len());
    let suspects = (0..end).rev().filter_map(|index| {
        Some((index, lines[index].chars().find(|&character| is_odd_space(character))?))
    });
    let is_cause = |&(start, _): &(usize, char)| {
        let mended = lines[start..end].concat().replace(is_odd_space, " ");
        let whole = [lines[..start].concat(), mended, lines[end..].concat()].concat();
        first_error(&whole).is_none_or(|position| position > failure)
    };
    suspects.take(MAX_TRIES).find(is_cause).map(|(index, space)| (index + 1, space))
}

/// Returns the error for the first line of a Markdown fence around `text`. A fence that is indented
/// further than the text may be part of a value.
pub fn fence_error(text: &str, lines_before: usize) -> Option<SyntaxError> {
    let indentation = |line: &str| line.len() - line.trim_start().len();
    let margin = indentation(text.lines().find(|line| !line.trim().is_empty())?);
    let index = text.lines().position(|line| {
        let is_fence = ["```", "~~~"].iter().any(|fence| line.trim_start().starts_with(fence));
        is_fence && indentation(line) <= margin
    })?;
    let error = SyntaxError::new(lines_before + index + 1, "this line is a Markdown code fence");
    Some(error.with_cure("remove the ``` or ~~~ lines, and keep only the text between them"))
}
