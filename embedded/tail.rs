//! The end of a program's output, which explains its failure.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::{Command, Stdio};

use crate::protocol::OMISSION;
use crate::stack_dump::StackDumps;
use crate::sys;

const MOST_BYTES: usize = 2 << 10;

/// The output of a child, on its way to the pod's log.
pub struct Output {
    pipe: Option<PipeReader>,
    pub tail: Tail,
}

impl Output {
    /// Takes the stdout and stderr of what `command` will start.
    pub fn of(command: &mut Command) -> io::Result<Self> {
        let (pipe, writer) = io::pipe()?;
        sys::set_nonblocking(&pipe)?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        Ok(Self { pipe: Some(pipe), tail: Tail::default() })
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().map(AsFd::as_fd)
    }

    /// Passes some of it on. Returns whether there was any.
    pub fn copy(&mut self) -> bool {
        let mut buffer = [0; 64 << 10];
        match self.pipe.as_mut().map(|pipe| pipe.read(&mut buffer)) {
            Some(Ok(0)) => self.pipe = None,
            Some(Ok(length)) => {
                // A closed log must not stop the child.
                let _ = io::stderr().write_all(&buffer[..length]);
                self.tail.push(&buffer[..length]);
                return true;
            }
            _ => {}
        }
        false
    }
}

/// The last lines, without stack dumps. Of a single line that is too long, it has the start and the
/// end.
#[derive(Default)]
pub struct Tail {
    lines: Vec<u8>,
    /// The line that has not ended yet.
    open: Vec<u8>,
    dumps: StackDumps,
}

impl Tail {
    fn push(&mut self, output: &[u8]) {
        for part in output.split_inclusive(|&byte| byte == b'\n') {
            append(&mut self.open, part);
            if part.ends_with(b"\n") {
                if !self.dumps.include(&String::from_utf8_lossy(&self.open)) {
                    append(&mut self.lines, &self.open);
                }
                self.open.clear();
            }
        }
    }

    pub fn text(&self) -> String {
        let mut text = self.lines.clone();
        append(&mut text, &self.open);
        String::from_utf8_lossy(&text).into_owned()
    }
}

/// Adds to `text`, and cuts it to size.
fn append(text: &mut Vec<u8>, more: &[u8]) {
    text.extend_from_slice(more);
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
    fn a_stack_dump_does_not_push_its_cause_out() {
        for (heading, frame, ending) in [
            (
                "",
                "goroutine 7 gp=0xc0 m=nil [select, 2 minutes]:\nmain.(*fs).loop(0xc0, {0x1, 0x2})\n\
                 \t/src/fs.go:12 +0x1d\n...additional frames elided...\ncreated by main.new in goroutine 1\n\n",
                "rax    0xca\nrflags 0x286\n",
            ),
            ("goroutine profile: total 9\n", "3 @ 0x43 0x44\n#\t0x43\tmain.f+0x1\tfs.go:9\n\n", ""),
            (
                "stack backtrace:\n",
                "  12: fs::run\n        at ./src/fs.rs:1:2\n",
                "note: Some details\n",
            ),
            ("", "\tat org.fs.Main.run(Main.java:1)\n", "\t... 3 more\n"),
            ("", "#12 0x00007f in fuse_loop () from libfuse3.so\n", ""),
        ] {
            let output =
                format!("fatal: no key\n{heading}{}{ending}giving up\n", frame.repeat(200));
            for chunk in [1, 100, 99999] {
                assert_eq!(tail_of(&output, chunk), "fatal: no key\ngiving up\n");
            }
        }
        let usage = "usage:\n  -f  stay in the foreground\nat last\n";
        assert_eq!(tail_of(usage, 9), usage);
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
