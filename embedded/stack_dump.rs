//! Tells the lines of a stack dump from a program's own words. A dump follows the line that gives
//! the cause, and can be far longer than what is quoted of a utility's output.

#[derive(Default)]
pub struct StackDumps {
    is_inside: bool,
}

impl StackDumps {
    /// Takes the next line, and tells whether it is part of a dump.
    pub fn include(&mut self, line: &str) -> bool {
        let line = line.trim_end();
        self.is_inside = starts_dump(line) || self.is_inside && continues_dump(line);
        self.is_inside
    }
}

/// Knows the dumps of Go and Rust by their headings, and those of Java, Node.js and C by a frame.
fn starts_dump(line: &str) -> bool {
    let is_numbered = |rest: &str| rest.starts_with(|first: char| first.is_ascii_digit());
    let text = line.trim_start();
    line.starts_with("goroutine ") && (line.ends_with("]:") || line.contains("profile: total"))
        || matches!(line, "stack backtrace:" | "runtime stack:")
        || text.len() < line.len() && text.starts_with("at ")
        || text.strip_prefix('#').is_some_and(is_numbered) && text.contains(" 0x")
}

fn continues_dump(line: &str) -> bool {
    let words: Vec<_> = line.split_whitespace().collect();
    let is_call = words.first().is_some_and(|it| it.contains('(')) && line.ends_with(')');
    let is_register = matches!(words[..], [_, value] if value.starts_with("0x"));
    let is_profile = words.get(1) == Some(&"@");
    let starts = [" ", "\t", "#", "...", "-----", "created by ", "note: "];
    line.is_empty()
        || is_call
        || is_register
        || is_profile
        || starts.iter().any(|start| line.starts_with(start))
}
