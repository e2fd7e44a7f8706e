//! Names that other people chose, made safe for a terminal.

use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

use serde::Serializer;

use crate::printable::steers_the_terminal;

/// Escapes a name to one line, so that no two names look alike: `\n`, `\\`, and `\xff` for a byte
/// that is not text.
pub fn safe(name: impl AsRef<OsStr>) -> String {
    let bytes = name.as_ref().as_bytes();
    if bytes.iter().all(|&byte| matches!(byte, b' '..=b'~') && byte != b'\\') {
        return String::from_utf8_lossy(bytes).into_owned();
    }
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\\' | '\n' | '\t' => text.extend(character.escape_default()),
                _ if steers_the_terminal(character) => {
                    escape(character.encode_utf8(&mut [0; 4]).as_bytes(), &mut text);
                }
                _ => text.push(character),
            }
        }
        escape(chunk.invalid(), &mut text);
    }
    text
}

fn escape(bytes: &[u8], text: &mut String) {
    bytes.iter().for_each(|byte| _ = write!(text, "\\x{byte:02x}"));
}

/// Quotes a name as one word of a command that the user may paste into bash.
pub fn quoted(name: impl AsRef<OsStr>) -> String {
    let text = safe(name);
    if text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+:,@~".contains(&byte)) {
        text
    } else if text.contains(['\\', '\'']) {
        format!("$'{}'", text.replace('\'', "\\'"))
    } else {
        format!("'{text}'")
    }
}

/// Serializes a name as a string. JSON holds only Unicode, so a name that is not UTF-8 is written
/// as [`safe`] writes it.
pub fn as_json<S: Serializer>(name: &impl AsRef<OsStr>, serializer: S) -> Result<S::Ok, S::Error> {
    match name.as_ref().to_str() {
        Some(text) => serializer.serialize_str(text),
        None => serializer.serialize_str(&safe(name)),
    }
}

/// Formats a number with its noun: `1 mount`, `2 mounts`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn keeps_text_and_escapes_the_rest() {
        let name = OsStr::from_bytes(b"/caf\xc3\xa9 x\n\\\x1b[2J\xff\xe2\x80\xae");
        assert_eq!(safe(name), r"/café x\n\\\x1b[2J\xff\xe2\x80\xae");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn bash_reads_back_what_was_quoted(name in prop::collection::vec(1u8.., 0..12)) {
            let name = [b"/", &name[..]].concat();
            let word = quoted(OsStr::from_bytes(&name));
            prop_assert!(!word.chars().any(char::is_control));
            let output = Command::new("bash").arg("-c").arg(format!("printf %s {word}")).output();
            prop_assert_eq!(output.unwrap().stdout, name);
        }
    }
}
