//! Texts from the API server, and for it.

use anyhow::{Error, anyhow};

/// The most bytes in an event's note. The API server refuses a longer one.
const NOTE_BYTES: usize = 1024;

/// Keeps only the server's message, as kube's own text repeats the whole response.
pub fn plain(error: kube::Error) -> Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message),
        error => error.into(),
    }
}

/// Cuts out the middle. The start has the cause, and the end has the cure or a utility's last words.
pub fn shortened(note: &str) -> String {
    if note.len() <= NOTE_BYTES {
        return note.to_owned();
    }
    let start = &note[..note.floor_char_boundary(NOTE_BYTES / 2 - 5)];
    format!("{start} ... {}", &note[note.ceil_char_boundary(note.len() - NOTE_BYTES / 2)..])
}
