//! The part of kubectl's JSONPath that scripts use most: `.a.b`, `[0]`, `[*]` and `[?(@.a=="b")]`.

use anyhow::{Context, Result, bail};
use serde_json::Value;

pub struct JsonPath(Vec<Step>);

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

/// A string without its quotes, nothing for null, and JSON for the rest.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// Fills in each `{PATH}` and `{"text"}` of a template.
pub fn render(template: &str, root: &Value) -> Result<String> {
    let (mut rendered, mut rest) = (String::new(), template);
    while let Some((before, after)) = rest.split_once('{') {
        let (inside, after) = after.split_once('}').context("the JSONPath has a { with no }")?;
        rendered += before;
        rendered += &match serde_json::from_str::<String>(inside) {
            Ok(literal) => literal,
            Err(_) => JsonPath::parse(inside)?
                .find(root)
                .into_iter()
                .map(text)
                .collect::<Vec<_>>()
                .join(" "),
        };
        rest = after;
    }
    Ok(rendered + rest)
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
        ] {
            assert_eq!(render(template, &root).unwrap(), expected);
        }
        assert!(render("{range .items[*]}", &root).is_err());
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
