//! Finding a request's secrets in what a driver says back.

use serde::Serialize;
use serde_json::Value;

use super::wire::{self, MASK};

/// A shorter secret is masked only as a whole word, or `a` would make every message unreadable.
const DISTINCTIVE_LENGTH: usize = 6;

/// Each spelling in which a driver is likely to repeat a secret.
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn of(request: &impl Serialize) -> Self {
        let mut request = serde_json::to_value(request).unwrap_or_default();
        let mut spellings = Vec::new();
        for secret in wire::secrets_in(&mut request).iter().filter_map(|value| value.as_str()) {
            let secret = secret.trim();
            let quoted = Value::from(secret).to_string();
            spellings.extend([secret.to_owned(), quoted[1..quoted.len() - 1].to_owned()]);
            spellings.extend(tokens_in(secret));
        }
        spellings.retain(|spelling| !spelling.is_empty());
        Self(spellings)
    }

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

    pub fn mask_json(&self, json: &mut Value) {
        match json {
            Value::String(text) => *text = self.mask(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mask_json(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.mask_json(field)),
            _ => {}
        }
    }
}

/// Service account tokens come as `{"AUDIENCE": {"token": ...}}`.
fn tokens_in(secret: &str) -> Vec<String> {
    let Ok(Value::Object(audiences)) = serde_json::from_str(secret) else { return Vec::new() };
    audiences.values().filter_map(|entry| Some(entry["token"].as_str()?.to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::csi::wire::{NodePublishVolumeRequest, TOKENS_KEY};

    fn request(secrets: &[impl ToString]) -> NodePublishVolumeRequest {
        let secrets =
            secrets.iter().enumerate().map(|(n, value)| (n.to_string(), value.to_string()));
        let tokens = r#"{"vault":{"token":"ey.J.x"}}"#;
        NodePublishVolumeRequest {
            secrets: secrets.collect(),
            volume_context: [(TOKENS_KEY.into(), tokens.into())].into(),
            ..Default::default()
        }
    }

    #[test]
    fn echoes_are_masked() {
        let secrets = Secrets::of(&request(&["", "a", "hunter2\n", "ter2000", "say \"hi\""]));
        for (said, shown) in [
            ("bad name a", "bad name ***"),
            ("-phunter2 failed", "-p*** failed"),
            ("hunter2000", "***"),
            (r#"secrets:"say \"hi\"""#, r#"secrets:"***""#),
            ("Bearer ey.J.x expired", "Bearer *** expired"),
        ] {
            assert_eq!(secrets.mask(said), shown);
        }
    }

    #[test]
    fn debug_shows_keys_alone() {
        assert_eq!(
            format!("{:?}", request(&["hunter2"])),
            format!(
                r#"NodePublishVolumeRequest {{"secrets":{{"0":"***"}},"volume_context":{{"{TOKENS_KEY}":"***"}}}}"#
            )
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_secret_survives(
            secrets in prop::collection::vec("[abé\"]{6,9}", 1..4),
            filler in "[abé ]{0,9}",
        ) {
            let masked = Secrets::of(&request(&secrets)).mask(&secrets.join(&filler));
            prop_assert!(secrets.iter().all(|secret| !masked.contains(secret)), "{masked}");
        }
    }
}
