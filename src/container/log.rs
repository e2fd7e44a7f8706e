//! Reads what the monitor wrote. `embedded/log.rs` describes the format.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::Container;
use crate::linux::socket;
use crate::log::OrLog;

/// How far from the end [`Log::tail`] looks at first.
const FIRST_WINDOW: u64 = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// Keeps the newest five files of 10 MiB, as the kubelet does.
    Rotate,
    /// Keeps all output until [`Log::consuming`] has read it. With five files unread, the container
    /// has to wait.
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

/// A place in a container's output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    segment: u64,
    offset: u64,
}

/// A container's log files as they were at one moment. They are open, so rotation cannot take them.
struct Snapshot {
    /// Each segment's file and length.
    files: BTreeMap<u64, (File, u64)>,
}

impl Snapshot {
    fn of(dir: &Path) -> Self {
        let open = |segment| {
            let file = File::open(file_of(dir, segment)).ok()?;
            let length = file.metadata().ok()?.len();
            Some((segment, (file, length)))
        };
        // Newest first, as rotation takes the oldest.
        let all = BTreeSet::from_iter(segments(dir));
        Self { files: all.into_iter().rev().map_while(open).collect() }
    }

    /// Returns the place that is `bytes` before the end, and whether that is the start.
    fn before_end(&self, mut bytes: u64) -> (Position, bool) {
        for (&segment, &(_, length)) in self.files.iter().rev() {
            match length.checked_sub(bytes) {
                Some(offset) => return (Position { segment, offset }, false),
                None => bytes -= length,
            }
        }
        (Position { segment: self.files.keys().next().copied().unwrap_or(0), offset: 0 }, true)
    }
}

/// A reader of one container's output. All its calls block.
pub struct Log {
    dir: PathBuf,
    file: Option<BufReader<File>>,
    line: Vec<u8>,
    /// Where the next record starts.
    position: Position,
    /// All that is to be read. Without it, a reader would never catch up with a flood.
    snapshot: Option<Snapshot>,
    doorbell: Option<UnixStream>,
    consuming: bool,
    has_gap: bool,
}

impl Log {
    /// Reads what has been written so far.
    pub fn open(location: &Location) -> Self {
        Self {
            dir: location.dir.clone(),
            file: None,
            position: Position::default(),
            line: Vec::new(),
            snapshot: Some(Snapshot::of(&location.dir)),
            doorbell: None,
            consuming: false,
            has_gap: false,
        }
    }

    /// Reads until the container has ended; see [`Log::wait`].
    pub fn follow(location: &Location) -> Self {
        let doorbell = socket::connect(&location.socket).ok();
        let doorbell = doorbell.filter(|mut socket| socket.write_all(&[0]).is_ok());
        Self { doorbell, snapshot: None, ..Self::open(location) }
    }

    /// Removes each full file once it has been read.
    pub fn consuming(self) -> Self {
        Self { consuming: true, ..self }
    }

    /// The next record that is there now.
    pub fn read(&mut self) -> io::Result<Option<Record>> {
        let mut successor = None;
        while self.snapshot.as_ref().is_none_or(|it| self.position < it.before_end(0).0) {
            if let Some(file) = &mut self.file {
                file.read_until(b'\n', &mut self.line)?;
            }
            if self.line.ends_with(b"\n") {
                self.position.offset += self.line.len() as u64;
                match Record::parse(&std::mem::take(&mut self.line)) {
                    Some(record) => return Ok(Some(record)),
                    None => continue,
                }
            }
            // A file is complete once the next one exists, so it is read once more after that.
            match successor.take() {
                Some(number) => self.switch_to(number)?,
                None => {
                    let current = self.file.is_some().then_some(self.position.segment);
                    let all = match &self.snapshot {
                        Some(snapshot) => Vec::from_iter(snapshot.files.keys().copied()),
                        None => segments(&self.dir).collect(),
                    };
                    successor = all.into_iter().filter(|&number| Some(number) > current).min();
                    if successor.is_none() {
                        break;
                    }
                }
            }
        }
        Ok(None)
    }

    fn switch_to(&mut self, segment: u64) -> io::Result<()> {
        let done = self.file.is_some().then_some(self.position.segment);
        let has_moved = self.move_to(Position { segment, offset: 0 })?;
        let Some(done) = done.filter(|_| has_moved) else { return Ok(()) };
        self.has_gap |= done + 1 < segment;
        if self.consuming {
            fs::remove_file(file_of(&self.dir, done))?;
            // The monitor may be waiting for room.
            if let Some(doorbell) = &mut self.doorbell {
                doorbell.write_all(&[0]).or_debug("wake a monitor");
            }
        }
        Ok(())
    }

    /// Goes to the first record at or after `position`. Returns false if its file has gone.
    fn move_to(&mut self, mut position: Position) -> io::Result<bool> {
        let opened = match self.snapshot.as_ref().and_then(|it| it.files.get(&position.segment)) {
            Some((file, _)) => file.try_clone(),
            None => File::open(file_of(&self.dir, position.segment)),
        };
        let mut file = match opened {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            file => BufReader::new(file?),
        };
        file.seek(SeekFrom::Start(position.offset.saturating_sub(1)))?;
        if let Some(before) = position.offset.checked_sub(1) {
            position.offset = before + file.skip_until(b'\n')? as u64;
        }
        (self.file, self.position) = (Some(file), position);
        self.line.clear();
        Ok(true)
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

    /// Goes to the present end, and returns the records of the last `lines` lines. It stops looking
    /// further back once it has `enough_bytes` of them.
    pub fn tail(&mut self, lines: usize, enough_bytes: usize) -> io::Result<VecDeque<Record>> {
        let (follows, mut window) = (self.snapshot.is_none(), FIRST_WINDOW);
        loop {
            let (start, is_all) =
                self.snapshot.get_or_insert_with(|| Snapshot::of(&self.dir)).before_end(window);
            self.move_to(start)?;
            let (records, has_more) = self.last_lines(lines)?;
            let bytes: usize = records.iter().map(|record| record.text.len()).sum();
            if is_all || has_more || bytes >= enough_bytes {
                self.snapshot.take_if(|_| follows);
                self.has_gap = false;
                return Ok(records);
            }
            window = window.saturating_mul(8);
        }
    }

    /// Reads to the end. Returns the records of the last `lines` lines, and whether there were more.
    fn last_lines(&mut self, lines: usize) -> io::Result<(VecDeque<Record>, bool)> {
        let (mut records, mut ended, mut has_more) = (VecDeque::new(), 0, false);
        while let Some(record) = self.read()? {
            let open = usize::from(!record.ends_line());
            ended += 1 - open;
            records.push_back(record);
            while ended + open > lines {
                let Some(dropped) = records.pop_front() else { break };
                ended -= usize::from(dropped.ends_line());
                has_more = true;
            }
        }
        Ok((records, has_more))
    }
}

fn file_of(dir: &Path, segment: u64) -> PathBuf {
    dir.join(format!("{segment}.log"))
}

fn segments(dir: &Path) -> impl Iterator<Item = u64> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".log")?.parse().ok())
}

impl Location {
    /// The last lines of both streams, cut to their last `bytes`, for a message.
    pub fn last_words(&self, lines: usize, bytes: usize) -> String {
        let records = Log::open(self).tail(lines, bytes).unwrap_or_default();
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
    fn a_tail_reaches_back_through_files_and_leaves_out_what_comes_later() {
        let records = |range: std::ops::Range<u32>| {
            String::from_iter(range.map(|number| format!("1 o P {number}\n1 o F .\n")))
        };
        let (dir, location) =
            log_of(&[("1.log", &records(0..9000)), ("2.log", &records(9000..9900))]);
        for lines in [1, 899, 900, 901, 5000, 9900, 9901] {
            let expected = (9900 - lines.min(9900)..9900).map(|number| format!("{number}.\n"));
            assert_eq!(location.last_words(lines, usize::MAX), String::from_iter(expected));
        }
        let [mut open, mut following] = [Log::open, Log::follow].map(|make| make(&location));
        assert_eq!(following.tail(1, usize::MAX).unwrap().len(), 2);
        fs::write(dir.path().join("3.log"), "1 o F later\n").unwrap();
        assert_eq!(open.tail(1, usize::MAX).unwrap()[0].text, b"9899");
        assert_eq!(open.read().unwrap(), None);
        assert_eq!(following.read().unwrap().unwrap().text, b"later\n");
    }

    #[test]
    fn a_record_that_is_being_written_is_read_whole_later() {
        let (dir, location) = log_of(&[("0.log", "1 e F ab")]);
        let mut log = Log::follow(&location);
        assert_eq!(log.read().unwrap(), None);
        let mut file = File::options().append(true).open(dir.path().join("0.log")).unwrap();
        file.write_all(b"c\n").unwrap();
        let record = log.read().unwrap().unwrap();
        assert_eq!((record.stream, record.text), (Stream::Stderr, b"abc\n".to_vec()));
    }
}
