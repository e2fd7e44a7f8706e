//! The part of kubectl's JSONPath that scripts use most: `.a.b`, `[0]`, `[*]` and `[?(@.a=="b")]`.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

const MOST_NESTED_RANGES: usize = 16;

#[derive(Clone)]
pub struct JsonPath(Vec<Step>);

#[derive(Clone)]
enum Step {
    Field(String),
    Index(isize),
    All,
    Where(JsonPath, String),
}

impl JsonPath {
    pub fn parse(text: &str) -> Result<Self> {
        let unsupported =
            || format!("cannot read the JSONPath {text}; use -o json with jq for more");
        let (mut steps, mut rest) = (Vec::new(), text.trim_start_matches(['$', '@']));
        while !rest.is_empty() {
            if let Some(after) = rest.strip_prefix('[') {
                let (inside, after) = after.split_once(']').with_context(unsupported)?;
                steps.push(Self::bracket(inside).with_context(unsupported)?);
                rest = after;
            } else if let Some(after) = rest.strip_prefix('.') {
                let is_end = |&(at, character): &(usize, char)| {
                    ".[".contains(character) && !after[..at].ends_with('\\')
                };
                let (name, after) = after
                    .split_at(after.char_indices().find(is_end).map_or(after.len(), |(at, _)| at));
                steps.extend((!name.is_empty()).then(|| Step::Field(name.replace('\\', ""))));
                rest = after;
            } else {
                bail!(unsupported());
            }
        }
        Ok(Self(steps))
    }

    fn bracket(inside: &str) -> Option<Step> {
        let unquoted = |text: &str| text.trim().trim_matches(['"', '\'']).to_owned();
        Some(match inside.strip_prefix("?(").and_then(|test| test.strip_suffix(')')) {
            Some(test) => {
                let (path, value) = test.split_once("==")?;
                Step::Where(Self::parse(path.trim()).ok()?, unquoted(value))
            }
            None if inside == "*" => Step::All,
            None if inside.starts_with(['"', '\'']) => {
                Step::Field(unquoted(inside).replace('\\', ""))
            }
            None => Step::Index(inside.parse().ok()?),
        })
    }

    pub fn find<'a>(&self, root: &'a Value) -> Vec<&'a Value> {
        let follow = |step: &Step, value: &'a Value| -> Vec<&'a Value> {
            let items = value.as_array().map_or(&[][..], Vec::as_slice);
            match step {
                Step::Field(name) => value.get(name).into_iter().collect(),
                Step::Index(index @ 0..) => items.get(index.unsigned_abs()).into_iter().collect(),
                Step::Index(index) => {
                    items.iter().nth_back(index.unsigned_abs() - 1).into_iter().collect()
                }
                Step::All => items.iter().collect(),
                Step::Where(path, wanted) => items
                    .iter()
                    .filter(|item| path.find(item).iter().any(|found| text(found) == *wanted))
                    .collect(),
            }
        };
        self.0.iter().fold(vec![root], |values, step| {
            values.into_iter().flat_map(|value| follow(step, value)).collect()
        })
    }
}

/// Formats a value: a string without its quotes, nothing for null, and JSON for the rest.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// Text with `{PATH}`, `{"text"}` and `{range PATH}...{end}` in it.
#[derive(Clone)]
pub struct Template(Vec<Piece>);

#[derive(Clone)]
enum Piece {
    Text(String),
    Path(JsonPath),
    Range(JsonPath, Template),
}

impl Template {
    pub fn parse(mut rest: &str) -> Result<Self> {
        // Each range that is open, with the pieces before it.
        let (mut pieces, mut open) = (Vec::new(), Vec::new());
        while let Some((before, after)) = rest.split_once('{') {
            let (inside, after) =
                after.split_once('}').context("the JSONPath has a { with no }")?;
            pieces.push(Piece::Text(before.to_owned()));
            let inside = inside.trim();
            if let Some(path) = inside.strip_prefix("range ") {
                ensure!(open.len() < MOST_NESTED_RANGES, "the JSONPath nests too many ranges");
                open.push((JsonPath::parse(path.trim())?, std::mem::take(&mut pieces)));
            } else if inside == "end" {
                let (path, outer) =
                    open.pop().context("the JSONPath has an {end} with no range")?;
                let body = std::mem::replace(&mut pieces, outer);
                pieces.push(Piece::Range(path, Self(body)));
            } else if let Some(text) = literal(inside) {
                pieces.push(Piece::Text(text));
            } else {
                pieces.push(Piece::Path(JsonPath::parse(inside)?));
            }
            rest = after;
        }
        ensure!(open.is_empty(), "the JSONPath has a range with no {{end}}");
        pieces.push(Piece::Text(rest.to_owned()));
        Ok(Self(pieces))
    }

    pub fn render(&self, root: &Value) -> String {
        let render = |piece: &Piece| match piece {
            Piece::Text(text) => text.clone(),
            Piece::Path(path) => Vec::from_iter(path.find(root).into_iter().map(text)).join(" "),
            Piece::Range(path, body) => path.find(root).iter().map(|it| body.render(it)).collect(),
        };
        self.0.iter().map(render).collect()
    }
}

/// Parses a string in single or double quotes.
fn literal(quoted: &str) -> Option<String> {
    let single = quoted.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
    let double = single.map(|text| format!("\"{}\"", text.replace('"', "\\\"")));
    serde_json::from_str(double.as_deref().unwrap_or(quoted)).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn the_usual_forms_work() {
        let root = json!({"a.b": 1, "items": [{"type": "x", "n": 2}, {"type": "y", "n": 3}]});
        for (template, expected) in [
            (r#"{.a\.b}:{.items[-1].type}{"\n"}"#, "1:y\n"),
            ("{.items[*].n}", "2 3"),
            (r#"{.items[?(@.type=="y")].n}{.missing}"#, "3"),
            (r#"<{range .items[*]}{.type}{'\t'}{range .n}{@}{end},{end}>"#, "<x\t2,y\t3,>"),
        ] {
            assert_eq!(Template::parse(template).unwrap().render(&root), expected);
        }
        for unbalanced in ["{range .items[*]}", "{end}", "{.a"] {
            assert!(Template::parse(unbalanced).is_err(), "{unbalanced}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_path_finds_nothing_in_a_number_but_that_number(path in r#"[\[\].*?()@="\\aü0-]{0,12}"#) {
            let root = json!(7);
            let found = JsonPath::parse(&path).map(|path| path.find(&root)).unwrap_or_default();
            prop_assert!(found.is_empty() || found == [&root]);
        }
    }
}
