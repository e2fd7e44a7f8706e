//! Shows a pull or a load: as bars on a terminal, and as one line elsewhere.

use std::io::{self, IsTerminal};
use std::sync::LazyLock;

use indicatif::{
    HumanBytes, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle,
    TermLike,
};
use parking_lot::Mutex;

use super::reference::Reference;
use crate::{log, report};

/// All progress bars. They are shared, so that pulls at the same time do not draw over each other.
/// Without a terminal they are silent.
static BARS: LazyLock<MultiProgress> = LazyLock::new(|| {
    let is_drawable =
        io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|it| it != "dumb");
    MultiProgress::with_draw_target(if is_drawable {
        ProgressDrawTarget::term_like_with_hz(Box::new(Terminal::default()), REDRAWS_A_SECOND)
    } else {
        ProgressDrawTarget::hidden()
    })
});
const REDRAWS_A_SECOND: u8 = 20;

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

/// Draws on stderr through the log's queue, so that a paused terminal cannot stop a node.
#[derive(Debug, Default)]
struct Terminal {
    frame: Mutex<String>,
}

impl Terminal {
    fn move_cursor(&self, steps: usize, direction: char) -> io::Result<()> {
        // To a terminal, no step means one.
        if steps == 0 { Ok(()) } else { self.write_str(&format!("\x1b[{steps}{direction}")) }
    }
}

impl TermLike for Terminal {
    fn width(&self) -> u16 {
        let size = rustix::termios::tcgetwinsize(io::stderr()).ok();
        size.map(|size| size.ws_col).filter(|&columns| columns > 0).unwrap_or(80)
    }

    fn move_cursor_up(&self, lines: usize) -> io::Result<()> {
        self.move_cursor(lines, 'A')
    }

    fn move_cursor_down(&self, lines: usize) -> io::Result<()> {
        self.move_cursor(lines, 'B')
    }

    fn move_cursor_right(&self, columns: usize) -> io::Result<()> {
        self.move_cursor(columns, 'C')
    }

    fn move_cursor_left(&self, columns: usize) -> io::Result<()> {
        self.move_cursor(columns, 'D')
    }

    fn write_line(&self, line: &str) -> io::Result<()> {
        self.write_str(&format!("{line}\n"))
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        self.frame.lock().push_str(text);
        Ok(())
    }

    fn clear_line(&self) -> io::Result<()> {
        self.write_str("\r\x1b[2K")
    }

    fn flush(&self) -> io::Result<()> {
        log::stderr::write(std::mem::take(&mut *self.frame.lock()).as_bytes());
        Ok(())
    }
}
