//! Copying containers' output to a run's own stdout and stderr.

use std::io::{self, Write};

use k8s_openapi::api::core::v1::Pod;
use tokio_util::sync::CancellationToken;

use super::object::is_foreground;
use crate::container::log::{Location, Log, Stream};
use crate::linux::{self, SHORTAGE_PAUSE};
use crate::log::OrLog;
use crate::manifest::Resource;

/// A line that is longer is broken, so that other containers' lines can pass.
const LONGEST_LINE: usize = 1 << 20;
const BATCH: usize = 64 << 10;

#[derive(Clone)]
pub struct Output {
    /// Whether each line starts with `[pod/container]`.
    pub prefix: bool,
    /// Whether background work is shown too. It goes to stderr, as it is not the run's result.
    pub verbose: bool,
    /// Cancelled when nobody reads stdout any more.
    pub reader_gone: CancellationToken,
}

impl Output {
    /// Returns the work, which blocks until the container has ended and all its output is written.
    pub fn follow(
        &self,
        pod: &Pod,
        container: &str,
        log: Location,
    ) -> impl FnOnce() + Send + use<> {
        let is_result = is_foreground(pod);
        let prefix = if self.prefix || !is_result {
            format!("[{}/{container}] ", pod.name())
        } else {
            String::new()
        };
        let reader_gone = self.reader_gone.clone();
        move || {
            let mut sink = Sink {
                prefix,
                is_result,
                reader_gone,
                open_lines: Default::default(),
                batch: (Stream::Stdout, Vec::new()),
            };
            let mut log = Log::follow(&log).consuming();
            loop {
                match log.read() {
                    Ok(Some(record)) => sink.push(record.stream, &record.text),
                    // The container may be waiting for this reader, and would not ring again.
                    Err(error) if linux::is_shortage(&error) => std::thread::sleep(SHORTAGE_PAUSE),
                    Ok(None) | Err(_) => {
                        sink.flush();
                        if !log.wait() {
                            return sink.finish();
                        }
                    }
                }
            }
        }
    }
}

struct Sink {
    prefix: String,
    is_result: bool,
    reader_gone: CancellationToken,
    /// For each stream, a prefixed line that has not ended yet.
    open_lines: [Vec<u8>; 2],
    batch: (Stream, Vec<u8>),
}

impl Sink {
    fn push(&mut self, stream: Stream, text: &[u8]) {
        if self.batch.0 != stream || self.batch.1.len() > BATCH {
            self.flush();
            self.batch.0 = stream;
        }
        if self.prefix.is_empty() {
            return self.batch.1.extend(text);
        }
        let line = &mut self.open_lines[stream as usize];
        line.extend(text);
        if line.len() > LONGEST_LINE && !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        if line.ends_with(b"\n") {
            self.batch.1.extend(self.prefix.as_bytes());
            self.batch.1.append(line);
        }
    }

    fn flush(&mut self) {
        let (stream, text) = &mut self.batch;
        if *stream == Stream::Stdout && self.is_result {
            let mut stdout = io::stdout().lock();
            if let Err(error) = stdout.write_all(text).and_then(|()| stdout.flush()) {
                if error.kind() != io::ErrorKind::BrokenPipe && !self.reader_gone.is_cancelled() {
                    crate::report::error(format_args!("cannot write to stdout: {error}"));
                }
                self.reader_gone.cancel();
            }
        } else {
            io::stderr().write_all(text).or_debug("copy a container's output to stderr");
        }
        text.clear();
    }

    fn finish(mut self) {
        for stream in [Stream::Stdout, Stream::Stderr] {
            if !self.open_lines[stream as usize].is_empty() {
                self.push(stream, b"\n");
            }
        }
        self.flush();
    }
}
