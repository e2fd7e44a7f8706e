//! Hiding secrets in text that another program has written.

use serde_json::Value;

/// What stands in the place of a secret.
pub const MASK: &str = "***";
/// The length from which a secret is masked within words too. If `a` were, no message could be
/// read.
const DISTINCTIVE_LENGTH: usize = 6;

/// Holds each spelling in which a program is likely to repeat a set of secrets.
#[derive(Default)]
pub struct Redactor(Vec<String>);

impl Redactor {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let mut spellings = Vec::new();
        for secret in secrets.into_iter().map(str::trim) {
            let quoted = Value::from(secret).to_string();
            spellings.extend([secret.to_owned(), quoted[1..quoted.len() - 1].to_owned()]);
            spellings.extend(tokens_in(secret));
        }
        spellings.retain(|spelling| !spelling.is_empty());
        Self(spellings)
    }

    /// Returns `text` with [`MASK`] for each secret.
    pub fn mask(&self, text: &str) -> String {
        // Secrets may overlap, so all are found before any is replaced.
        let mut hidden = vec![false; text.len()];
        for secret in &self.0 {
            for (start, _) in text.match_indices(secret) {
                let end = start + secret.len();
                let within_word = text[..start].ends_with(char::is_alphanumeric)
                    || text[end..].starts_with(char::is_alphanumeric);
                if secret.len() >= DISTINCTIVE_LENGTH || !within_word {
                    hidden[start..end].fill(true);
                }
            }
        }
        let mut masked = String::new();
        for (at, character) in text.char_indices() {
            if !hidden[at] {
                masked.push(character);
            } else if at == 0 || !hidden[at - 1] {
                masked.push_str(MASK);
            }
        }
        masked
    }

    /// As [`Redactor::mask`], for a text of which parts were left out at each `omission`. A cut can
    /// go through a secret, so what could be a secret's start or end is masked there too.
    pub fn mask_cut(&self, text: &str, omission: &str) -> String {
        let masked = self.mask(text);
        let mut parts: Vec<String> = masked.split(omission).map(String::from).collect();
        let pieces = || {
            self.0.iter().flat_map(|it| it.char_indices().skip(1).map(|(at, _)| it.split_at(at)))
        };
        for cut in 1..parts.len() {
            // A character that was cut in two has become this one.
            let before = parts[cut - 1].trim_end_matches(char::REPLACEMENT_CHARACTER);
            let kept = pieces().filter_map(|(start, _)| before.strip_suffix(start));
            if let Some(kept) = kept.min_by_key(|it| it.len()) {
                parts[cut - 1] = format!("{kept}{MASK}");
            }
            let after = parts[cut].trim_start_matches(char::REPLACEMENT_CHARACTER);
            let kept = pieces().filter_map(|(_, end)| after.strip_prefix(end));
            if let Some(kept) = kept.min_by_key(|it| it.len()) {
                parts[cut] = format!("{MASK}{kept}");
            }
        }
        parts.join(omission)
    }

    pub fn mask_json(&self, json: &mut Value) {
        match json {
            Value::String(text) => *text = self.mask(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mask_json(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.mask_json(field)),
            _ => {}
        }
    }
}

/// Returns the service account tokens in a secret of the form `{"AUDIENCE": {"token": ...}}`.
fn tokens_in(secret: &str) -> Vec<String> {
    let Ok(Value::Object(audiences)) = serde_json::from_str(secret) else { return Vec::new() };
    audiences.values().filter_map(|entry| Some(entry["token"].as_str()?.to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_that_was_cut_is_masked_on_both_sides() {
        let redactor = Redactor::new(["open sésame"]);
        let masked = redactor.mask_cut("say open s\u{fffd}|n sésame, open sésame!|and so on", "|");
        assert_eq!(masked, "say ***|***, ***!|and so on");
    }
}
