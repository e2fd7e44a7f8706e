//! The file `status`, to which mountlet and the monitor append lines `EVENT NANOSECONDS DETAIL`.

use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use crate::linux;

pub const FILE: &str = "status";
/// The file that holds what the runtime said when it failed.
pub const COMPLAINT: &str = "runtime.err";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The id of the sandbox that it was made for.
    pub sandbox: String,
    /// Whether the runtime has been called, so that the container may have run.
    pub launched: bool,
    pub started: Option<SystemTime>,
    pub pid: Option<i32>,
    pub end: Option<End>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct End {
    pub code: i32,
    pub at: SystemTime,
    pub how: Ending,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited,
    OutOfMemory,
    /// The runtime could not start it, and said this.
    StartError(String),
    /// The monitor was killed, or the machine went down.
    Lost,
    /// It was stopped for the machine's shutdown.
    Halted,
}

impl Status {
    pub(super) fn read(dir: &Path) -> io::Result<Self> {
        let read = |name| match fs::read(dir.join(name)) {
            Err(error) if !linux::is_shortage(&error) => Ok(String::new()),
            text => text.map(|text| String::from_utf8_lossy(&text).into_owned()),
        };
        Ok(Self::parse(&read(FILE)?, || read(COMPLAINT).unwrap_or_default().trim().to_owned()))
    }

    fn parse(text: &str, complaint: impl Fn() -> String) -> Self {
        let (mut status, mut is_halted) = (Self::default(), false);
        for line in text.split_inclusive('\n') {
            let Some((event, at, detail)) = parse_line(line) else { continue };
            // The codes of a failed start and of a lost container are Kubernetes's.
            let mut end = |code, how| status.end = Some(End { code, at, how });
            match event {
                "halted" => is_halted = true,
                // A program that ends well when it is told to has still not finished its work.
                "exited" if is_halted => {
                    let code = detail.parse().ok().filter(|&code| code != 0);
                    end(code.unwrap_or(128 + libc::SIGTERM), Ending::Halted)
                }
                "exited" => end(detail.parse().unwrap_or(255), Ending::Exited),
                "failed" => end(128, Ending::StartError(complaint())),
                "lost" => end(137, Ending::Lost),
                "created" => detail.clone_into(&mut status.sandbox),
                "launched" => status.launched = true,
                "started" => (status.started, status.pid) = (Some(at), detail.parse().ok()),
                "out-of-memory" => {
                    if let Some(End { how: how @ Ending::Exited, .. }) = &mut status.end {
                        *how = Ending::OutOfMemory;
                    }
                }
                _ => {}
            }
        }
        status
    }

    pub(super) fn lost(self) -> Self {
        Self { end: Some(End { code: 137, at: SystemTime::now(), how: Ending::Lost }), ..self }
    }
}

fn parse_line(line: &str) -> Option<(&str, SystemTime, &str)> {
    let (event, rest) = line.strip_suffix('\n')?.split_once(' ')?;
    let (nanoseconds, detail) = rest.split_once(' ')?;
    Some((event, SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds.parse().ok()?), detail))
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHOLE: &str = "created 1 box\nlaunched 2 0\nstarted 3 77\nexited 4 137\n";

    #[test]
    fn a_whole_life_is_read() {
        let status = Status::parse(&format!("{WHOLE}out-of-memory 5 0\n"), String::new);
        assert_eq!((status.sandbox.as_str(), status.launched, status.pid), ("box", true, Some(77)));
        assert_eq!(status.end.map(|end| (end.code, end.how)), Some((137, Ending::OutOfMemory)));
    }

    #[test]
    fn a_halt_is_no_success_unless_it_came_too_late() {
        for (lines, expected) in [
            ("halted 4 0\nexited 5 0\n", (143, Ending::Halted)),
            ("halted 4 0\nexited 5 3\n", (3, Ending::Halted)),
            ("exited 4 0\nhalted 5 0\n", (0, Ending::Exited)),
        ] {
            let end = Status::parse(lines, String::new).end.unwrap();
            assert_eq!((end.code, end.how), expected);
        }
    }

    #[test]
    fn a_line_that_was_cut_short_gives_no_wrong_code() {
        for length in 0..WHOLE.len() {
            assert_eq!(Status::parse(&WHOLE[..length], String::new).end, None);
        }
    }
}
