//! Shows a pull or a load: as bars on a terminal, and as one line elsewhere.

use std::sync::LazyLock;

use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use super::reference::Reference;
use crate::report;

/// Shared, so that pulls at the same time do not draw over each other. Silent without a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub fn announce(doing: &str, reference: &Reference, bytes: u64) {
    BARS.suspend(|| report::notice(format!("{doing} {reference} ({})", HumanBytes(bytes))));
}

/// A bar that disappears when it is dropped.
pub fn bar(name: &str, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} [{bar:30}] {bytes}/{total_bytes} {msg}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    BARS.add(ProgressBar::new(bytes))
        .with_style(style)
        .with_prefix(format!("{name:.12}"))
        .with_finish(ProgressFinish::AndClear)
}
