//! Writes a container's output to numbered files in the working folder. `container::log` reads
//! them.
//!
//! A record is one line: `NANOSECONDS STREAM END TEXT`. The stream is `o` or `e`. The end is `F` if
//! the text was followed by a newline, and `P` if its line goes on in a later record.

use std::fs::{self, File};
use std::io::{self, Write};

const SEGMENT_BYTES: u64 = 10 << 20;
/// How many segments may wait for a reader that removes them.
const MOST_UNREAD: u64 = 5;

pub struct Log {
    file: File,
    segment: u64,
    length: u64,
    is_mid_line: bool,
    /// How many segments stay. With 0 all do, and their reader removes them.
    keep: u64,
}

impl Log {
    pub fn create(keep: u64) -> io::Result<Self> {
        Ok(Self { file: open_segment(0)?, segment: 0, length: 0, is_mid_line: false, keep })
    }

    /// Tells whether the reader is so far behind that the container has to wait, as for a pipe.
    pub fn is_full(&self) -> bool {
        let oldest = (self.segment + 1).checked_sub(MOST_UNREAD).filter(|_| self.keep == 0);
        oldest.is_some_and(|oldest| fs::exists(format!("{oldest}.log")).unwrap_or(false))
    }

    /// Rotates from now on, as nobody removes the segments any more.
    pub fn lose_reader(&mut self) {
        if self.keep == 0 {
            self.keep = MOST_UNREAD;
        }
    }

    /// Appends output of one stream, and starts a new segment when one is full. On a full disk the
    /// output is lost, which is better than a container that hangs on a write.
    pub fn append(&mut self, now: u128, stream: char, output: &[u8]) {
        let mut rest = output;
        if self.length >= SEGMENT_BYTES {
            // So that the oldest segment starts with a whole line, unless that line has no end.
            let line_end = output.iter().position(|&byte| byte == b'\n');
            if let Some(end) = line_end.filter(|_| self.is_mid_line) {
                self.write(now, stream, &output[..=end]);
                rest = &output[end + 1..];
            }
            // On a full disk the output stays in the present file.
            let _ = self.rotate();
        }
        self.write(now, stream, rest);
        self.is_mid_line = !output.ends_with(b"\n");
    }

    fn write(&mut self, now: u128, stream: char, output: &[u8]) {
        let prefix = format!("{now} {stream} ");
        let mut records = Vec::with_capacity(output.len() + 64);
        for line in output.split_inclusive(|&byte| byte == b'\n') {
            let (end, text) = line.strip_suffix(b"\n").map_or((b"P ", line), |text| (b"F ", text));
            for part in [prefix.as_bytes(), end, text, b"\n"] {
                records.extend_from_slice(part);
            }
        }
        match self.file.write_all(&records) {
            Ok(()) => self.length += records.len() as u64,
            Err(_) => drop(self.file.set_len(self.length)),
        }
    }

    fn rotate(&mut self) -> io::Result<()> {
        self.file = open_segment(self.segment + 1)?;
        self.segment += 1;
        self.length = 0;
        match self.segment.checked_sub(self.keep) {
            Some(oldest) if self.keep > 0 => fs::remove_file(format!("{oldest}.log")),
            _ => Ok(()),
        }
    }
}

fn open_segment(number: u64) -> io::Result<File> {
    File::options().append(true).create(true).open(format!("{number}.log"))
}
