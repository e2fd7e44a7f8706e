//! Messages for people. They go to the log on stderr, so that stdout holds results alone.
//!
//! Each names its own subject, so it does not get the fields of the span that it comes from.

use std::fmt::Display;

/// Reports something that the user may want to know, and need not act on.
pub fn notice(message: impl Display) {
    tracing::info!(parent: None, "{message:#}");
}

/// Reports something that may be a fault, depending on what mountlet cannot see.
pub fn note(message: impl Display) {
    tracing::info!(parent: None, label = "note", "{message:#}");
}

/// Reports something that is probably not what the user meant.
pub fn warning(message: impl Display) {
    tracing::warn!(parent: None, "{message:#}");
}

pub fn error(message: impl Display) {
    tracing::error!(parent: None, "{message:#}");
}
