//! Messages for people. They go to stderr, so that stdout holds results alone.

use std::fmt::Display;
use std::io::Write;

/// Something that the user may want to know, and need not act on.
pub fn notice(message: impl Display) {
    write("notice", message);
}

/// Something that may be a fault, depending on what mountlet cannot see.
pub fn note(message: impl Display) {
    write("note", message);
}

/// Something that is probably not what the user meant.
pub fn warning(message: impl Display) {
    write("warning", message);
}

pub fn error(message: impl Display) {
    write("error", message);
}

fn write(level: &str, message: impl Display) {
    // `eprintln!` would panic on a closed pipe, perhaps in the middle of a teardown.
    let _ = std::io::stderr().write_all(format!("{level}: {message:#}\n").as_bytes());
}
