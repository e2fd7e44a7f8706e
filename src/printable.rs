//! Other people's text, made safe for a terminal. Containers, utilities and manifests choose much of
//! what mountlet prints, and must neither steer the terminal nor forge a line.

/// Tells whether `character` is a control character, or breaks a line or reverses its direction.
pub fn steers_the_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes `text` to one line.
pub fn line(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for character in text.chars() {
        if steers_the_terminal(character) {
            printable.extend(character.escape_default());
        } else {
            printable.push(character);
        }
    }
    printable
}

/// Escapes a message that may have several lines. All but the first are indented, so none can pass
/// for the start of another message.
pub fn paragraph(text: &str) -> String {
    let indented = |(index, text): (usize, &str)| {
        let indent = if index == 0 || text.starts_with("  ") { "" } else { "  " };
        format!("{indent}{}", line(&text.replace('\t', " ")))
    };
    Vec::from_iter(text.lines().enumerate().map(indented)).join("\n")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn text_is_kept_and_the_rest_is_shown() {
        let text = "café\x1b[2J\r\nerror: forged\rx\u{202e}";
        assert_eq!(line(text), r"café\u{1b}[2J\r\nerror: forged\rx\u{202e}");
        assert_eq!(paragraph(text), "café\\u{1b}[2J\n  error: forged\\rx\\u{202e}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_the_first_line_starts_at_the_margin(text in "[a \\x00-\\x1f\\x7f-\\x9f\\n]*") {
            let printed = paragraph(&text);
            prop_assert!(printed.split('\n').skip(1).all(|it| it.starts_with("  ")));
            prop_assert!(!printed.replace('\n', "").contains(char::is_control));
        }
    }
}
