//! Finding a request's secrets in what a driver says back.

use serde::Serialize;

use super::wire;
use crate::redact::Redactor;

/// Returns a redactor for the secrets that `request` carries.
pub fn redactor(request: &impl Serialize) -> Redactor {
    let mut request = serde_json::to_value(request).unwrap_or_default();
    Redactor::new(wire::secrets_in(&mut request).iter().filter_map(|value| value.as_str()))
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
        let secrets = redactor(&request(&["", "a", "hunter2\n", "ter2000", "say \"hi\""]));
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
            let masked = redactor(&request(&secrets)).mask(&secrets.join(&filler));
            prop_assert!(secrets.iter().all(|secret| !masked.contains(secret)), "{masked}");
        }
    }
}
