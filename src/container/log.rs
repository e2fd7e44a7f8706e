//! Reads what the monitor wrote. `embedded/log.rs` describes the format.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::Container;
use crate::linux::socket;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// Keeps the newest five files of 10 MiB, as the kubelet does.
    Rotate,
    /// Keeps all output until [`Log::consuming`] has read it.
    UntilRead,
}

impl Retention {
    pub(super) fn segments(self) -> &'static str {
        match self {
            Self::Rotate => "5",
            Self::UntilRead => "0",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub at: SystemTime,
    pub stream: Stream,
    /// The output. It ends with a newline, unless its line goes on in a later record.
    pub text: Vec<u8>,
}

impl Record {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(4, |&byte| byte == b' ');
        let nanoseconds = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
        let stream = if fields.next()? == b"e" { Stream::Stderr } else { Stream::Stdout };
        let (end, text) = (fields.next()?, fields.next()?);
        let text = if end == b"P" { text.strip_suffix(b"\n")? } else { text };
        let at = SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds);
        Some(Self { at, stream, text: text.to_vec() })
    }

    pub fn ends_line(&self) -> bool {
        self.text.ends_with(b"\n")
    }
}

/// Where a container's output is. Any process of root can read it with this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Location {
    dir: PathBuf,
    socket: PathBuf,
}

impl Container {
    pub fn log(&self) -> Location {
        Location { dir: self.dir.clone(), socket: self.socket() }
    }
}

/// A reader of one container's output. All its calls block.
pub struct Log {
    dir: PathBuf,
    segment: Option<(u64, BufReader<File>)>,
    line: Vec<u8>,
    doorbell: Option<UnixStream>,
    consuming: bool,
    has_gap: bool,
}

impl Log {
    /// Reads what has been written so far.
    pub fn open(location: &Location) -> Self {
        let dir = location.dir.clone();
        Self {
            dir,
            segment: None,
            line: Vec::new(),
            doorbell: None,
            consuming: false,
            has_gap: false,
        }
    }

    /// Reads until the container has ended; see [`Log::wait`].
    pub fn follow(location: &Location) -> Self {
        let doorbell = socket::connect(&location.socket).ok();
        let doorbell = doorbell.filter(|mut socket| socket.write_all(&[0]).is_ok());
        Self { doorbell, ..Self::open(location) }
    }

    /// Removes each full file once it has been read.
    pub fn consuming(self) -> Self {
        Self { consuming: true, ..self }
    }

    /// The next record that is there now.
    pub fn read(&mut self) -> io::Result<Option<Record>> {
        let mut successor = None;
        loop {
            if let Some((_, file)) = &mut self.segment {
                file.read_until(b'\n', &mut self.line)?;
            }
            if self.line.ends_with(b"\n") {
                match Record::parse(&std::mem::take(&mut self.line)) {
                    Some(record) => return Ok(Some(record)),
                    None => continue,
                }
            }
            // A file is complete once the next one exists, so it is read once more after that.
            match successor.take() {
                Some(number) => self.switch_to(number)?,
                None => {
                    let current = self.segment.as_ref().map(|(number, _)| *number);
                    successor = segments(&self.dir).filter(|&number| Some(number) > current).min();
                    if successor.is_none() {
                        return Ok(None);
                    }
                }
            }
        }
    }

    fn switch_to(&mut self, number: u64) -> io::Result<()> {
        let file = match File::open(self.dir.join(format!("{number}.log"))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => file?,
        };
        self.line.clear();
        self.has_gap |= self.segment.as_ref().is_some_and(|(done, _)| done + 1 < number);
        match self.segment.replace((number, BufReader::new(file))) {
            Some((done, _)) if self.consuming => {
                fs::remove_file(self.dir.join(format!("{done}.log")))
            }
            _ => Ok(()),
        }
    }

    /// Whether rotation has removed a file before it was read, since this was last asked.
    pub fn take_gap(&mut self) -> bool {
        std::mem::take(&mut self.has_gap)
    }

    /// Waits for more output. Returns false if there can be none.
    pub fn wait(&mut self) -> bool {
        let Some(doorbell) = &mut self.doorbell else { return false };
        match doorbell.read(&mut [0; 1024]) {
            Ok(1..) => {}
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            _ => self.doorbell = None,
        }
        true
    }

    /// Reads all that is there now, and returns the records of the last `lines` lines.
    pub fn tail(&mut self, lines: usize) -> io::Result<VecDeque<Record>> {
        let (mut records, mut ended) = (VecDeque::new(), 0);
        while let Some(record) = self.read()? {
            let open = usize::from(!record.ends_line());
            ended += 1 - open;
            records.push_back(record);
            while ended + open > lines {
                let Some(dropped) = records.pop_front() else { break };
                ended -= usize::from(dropped.ends_line());
            }
        }
        Ok(records)
    }
}

fn segments(dir: &Path) -> impl Iterator<Item = u64> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".log")?.parse().ok())
}

impl Location {
    /// The last lines of both streams, cut to their last `bytes`, for a message.
    pub fn last_words(&self, lines: usize, bytes: usize) -> String {
        let records = Log::open(self).tail(lines).unwrap_or_default();
        let text: Vec<u8> = records.into_iter().flat_map(|record| record.text).collect();
        String::from_utf8_lossy(&text[text.len().saturating_sub(bytes)..]).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_of(files: &[(&str, &str)]) -> (tempfile::TempDir, Location) {
        let dir = tempfile::tempdir().unwrap();
        for (name, content) in files {
            fs::write(dir.path().join(name), content).unwrap();
        }
        let location = Location { dir: dir.path().into(), socket: PathBuf::new() };
        (dir, location)
    }

    #[test]
    fn segments_are_read_in_numeric_order_and_partial_lines_join() {
        let (_dir, log) =
            log_of(&[("10.log", "3 o F c\n4 e F \n"), ("9.log", "1 o F a\n2 o P b \n")]);
        assert_eq!(log.last_words(9, 99), "a\nb c\n\n");
        assert_eq!(log.last_words(2, 99), "b c\n\n");
        assert_eq!(log.last_words(0, 99), "");
        assert_eq!(log.last_words(9, 3), "c\n\n");
    }

    #[test]
    fn only_a_file_that_is_missing_between_two_others_is_a_gap() {
        let (_dir, location) =
            log_of(&[("3.log", "1 o F a\n"), ("4.log", "2 o F b\n"), ("6.log", "3 o F c\n")]);
        let mut log = Log::open(&location);
        let gaps = std::iter::from_fn(|| log.read().unwrap().map(|_| log.take_gap()));
        assert_eq!(Vec::from_iter(gaps), [false, false, true]);
    }

    #[test]
    fn a_record_that_is_being_written_is_read_whole_later() {
        let (dir, location) = log_of(&[("0.log", "1 e F ab")]);
        let mut log = Log::open(&location);
        assert_eq!(log.read().unwrap(), None);
        let mut file = File::options().append(true).open(dir.path().join("0.log")).unwrap();
        file.write_all(b"c\n").unwrap();
        let record = log.read().unwrap().unwrap();
        assert_eq!((record.stream, record.text), (Stream::Stderr, b"abc\n".to_vec()));
    }
}
