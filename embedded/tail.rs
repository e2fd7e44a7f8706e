//! The end of a utility's output, which explains its failure.

use crate::protocol::OMISSION;

const MOST_BYTES: usize = 2 << 10;

/// The last lines. Of a single line that is too long, it has the start and the end.
#[derive(Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    pub fn push(&mut self, output: &[u8]) {
        let text = &mut self.0;
        text.extend_from_slice(output);
        let Some(excess @ 1..) = text.len().checked_sub(MOST_BYTES) else { return };
        let is_break = |byte: &u8| *byte == b'\n';
        let last_line = text.trim_ascii_end().iter().rposition(is_break).map_or(0, |it| it + 1);
        let first_whole = text[excess - 1..].iter().position(is_break).map(|it| excess + it);
        text.drain(..first_whole.map_or(last_line, |start| start.min(last_line)));
        if text.len() > MOST_BYTES {
            let end = text.len() - MOST_BYTES / 2 + OMISSION.len();
            text.splice(MOST_BYTES / 2..end, OMISSION.bytes());
        }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tail_of(output: &str, chunk: usize) -> String {
        let mut tail = Tail::default();
        output.as_bytes().chunks(chunk).for_each(|part| tail.push(part));
        tail.text()
    }

    #[test]
    fn it_holds_whole_lines() {
        for chunk in [1, 100, 9999] {
            assert_eq!(tail_of(&"123456789\n".repeat(500), chunk), "123456789\n".repeat(204));
        }
    }

    #[test]
    fn a_long_last_line_keeps_both_its_ends() {
        for chunk in [1, 100, 99999] {
            let tail = tail_of(&format!("early\nfatal: {}: denied\n", "x".repeat(9000)), chunk);
            assert!(tail.starts_with("fatal: xx") && tail.ends_with("xx: denied\n"), "{tail}");
            assert_eq!((tail.len(), tail.matches(OMISSION).count()), (MOST_BYTES, 1));
        }
    }
}
