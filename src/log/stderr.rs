//! Writing to stderr without waiting for whoever reads it.
//!
//! A pager, a paused terminal or a stalled log collector stops reading, and a write then blocks.
//! So lines go through a bounded queue to a thread that does nothing else. When the queue is full,
//! lines are dropped, and the log says how many.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

const QUEUE_BYTES: usize = 1 << 20;

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { is_on: false, has_writer: false, text: Vec::new(), dropped: 0 });
/// The signal that the writer has emptied the queue.
static EMPTIED: Condvar = Condvar::new();

struct Queue {
    is_on: bool,
    /// The writer's thread lasts only while there is something to write.
    has_writer: bool,
    text: Vec<u8>,
    dropped: u64,
}

/// Writes `text` whole, or not at all.
pub fn write(text: &[u8]) {
    let mut queue = QUEUE.lock();
    if !queue.is_on {
        drop(queue);
        return write_now(text);
    }
    if queue.text.len() >= QUEUE_BYTES {
        queue.dropped += 1;
    } else {
        queue.text.extend(text);
    }
    // If no thread can be had now, the next line tries again.
    if !queue.has_writer {
        queue.has_writer =
            std::thread::Builder::new().name("log".into()).spawn(write_queue).is_ok();
    }
}

pub(super) fn begin_queueing() {
    QUEUE.lock().is_on = true;
}

/// Waits until the queue is empty. If `patience` runs out first, later lines are still queued, as
/// writing them would block too.
pub(super) fn end_queueing(patience: Option<Duration>) {
    let deadline = patience.map(|patience| Instant::now() + patience);
    let mut queue = QUEUE.lock();
    while queue.has_writer {
        match deadline {
            Some(deadline) if EMPTIED.wait_until(&mut queue, deadline).timed_out() => return,
            Some(_) => {}
            None => EMPTIED.wait(&mut queue),
        }
    }
    queue.is_on = false;
}

fn write_queue() {
    let mut queue = QUEUE.lock();
    while !queue.text.is_empty() {
        let text = std::mem::take(&mut queue.text);
        let dropped = std::mem::take(&mut queue.dropped);
        MutexGuard::unlocked(&mut queue, || {
            write_now(&text);
            if dropped > 0 {
                tracing::error!("{dropped} lines of this log were dropped, as nobody read stderr");
            }
        });
    }
    queue.has_writer = false;
    EMPTIED.notify_all();
}

fn write_now(text: &[u8]) {
    // A closed stderr leaves nowhere to complain, and must not stop a teardown.
    let _ = io::stderr().write_all(text);
}
