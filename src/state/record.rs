//! Records: the JSON files in which mountlet notes what it has done or is about to do.
//!
//! A record that is an object has a `version`. One without, and a list, is of version 1. A record
//! that cannot be read must harm only what it describes, and never count as absent in a decision to
//! delete, so each reader says what the user can do about it.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Keep, write_json};
use crate::report;

const VERSION: u32 = 1;

/// The error for a record whose content makes no sense.
#[derive(Debug)]
pub struct Unreadable {
    path: PathBuf,
    fault: Fault,
    cure: String,
}

#[derive(Debug)]
enum Fault {
    Damaged(serde_json::Error),
    OtherVersion(u32),
}

/// Replaces the record at `path`, which has to be a struct.
pub fn write(path: &Path, record: &impl Serialize, keep: Keep) -> Result<()> {
    #[derive(Serialize)]
    struct Versioned<T> {
        version: u32,
        #[serde(flatten)]
        record: T,
    }
    write_json(path, &Versioned { version: VERSION, record }, keep)
}

/// Reads a record, or returns `None` if there is no such file.
///
/// # Errors
///
/// [`Unreadable`] ends with "restore the file, or CURE". The file stays where it is.
pub fn read<T: DeserializeOwned>(path: &Path, cure: &str) -> Result<Option<T>> {
    let content = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        content => content.with_context(|| format!("cannot read {}", path.display()))?,
    };
    decode(path, &content, cure).map(Some)
}

/// As [`read`], for a caller that has read the `content` of `path` by itself.
pub fn decode<T: DeserializeOwned>(path: &Path, content: &[u8], cure: &str) -> Result<T> {
    let unreadable = |fault| Unreadable { path: path.to_owned(), fault, cure: cure.to_owned() };
    Ok(parse(content).map_err(unreadable)?)
}

/// Reads a record that mountlet can do without. One that is [`Unreadable`] is renamed and counts
/// as absent, with a warning that ends in `consequence`.
pub fn read_or_set_aside<T: DeserializeOwned>(path: &Path, consequence: &str) -> Result<Option<T>> {
    read(path, "").or_else(|error| {
        let Unreadable { fault, .. } = error.downcast()?;
        let kept = rename_aside(path)?;
        let (path, kept) = (path.display(), kept.display());
        report::warning(format_args!(
            "cannot read {path}: {fault}. It is set aside as {kept}; {consequence}"
        ));
        Ok(None)
    })
}

/// Gives a record a name under which nothing reads it, and returns that.
pub fn rename_aside(path: &Path) -> Result<PathBuf> {
    let kept = aside(path);
    fs::rename(path, &kept).with_context(|| format!("cannot rename {}", path.display()))?;
    Ok(kept)
}

/// Returns the name that [`rename_aside`] gives a record.
pub fn aside(path: &Path) -> PathBuf {
    path.with_added_extension("unreadable")
}

fn parse<T: DeserializeOwned>(content: &[u8]) -> Result<T, Fault> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    match serde_json::from_slice(content) {
        Ok(Header { version }) if version != VERSION => Err(Fault::OtherVersion(version)),
        _ => serde_json::from_slice(content).map_err(Fault::Damaged),
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // serde's text for a wrong value quotes it, and it may be a Secret's.
            Self::Damaged(error) if error.is_data() => {
                write!(
                    formatter,
                    "it is damaged at line {} column {}",
                    error.line(),
                    error.column()
                )
            }
            Self::Damaged(error) => write!(formatter, "it is damaged ({error})"),
            Self::OtherVersion(version) => {
                write!(formatter, "it has version {version}, and this mountlet reads {VERSION}")
            }
        }
    }
}

impl fmt::Display for Unreadable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, fault, cure } = self;
        let repair = match fault {
            Fault::Damaged(_) => "restore the file",
            Fault::OtherVersion(_) => "upgrade mountlet",
        };
        write!(formatter, "cannot read {}: {fault}; {repair}, or {cure}", path.display())
    }
}

impl std::error::Error for Unreadable {}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Note {
        count: u32,
    }

    fn read_text(content: &str) -> Result<Option<Note>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, content).unwrap();
        read(file.path(), "do without")
    }

    #[test]
    fn a_record_gets_a_version_and_needs_none() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("note.json");
        assert_eq!(read::<Note>(&path, "").unwrap(), None);
        write(&path, &Note { count: 2 }, Keep::Crash).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), r#"{"version":1,"count":2}"#);
        assert_eq!(read(&path, "").unwrap(), Some(Note { count: 2 }));
        assert_eq!(read_text(r#"{"count":3}"#).unwrap(), Some(Note { count: 3 }));
    }

    #[test]
    fn what_cannot_be_read_gives_its_cure_and_none_of_its_content() {
        for (content, words) in [
            ("", "restore the file, or do without"),
            (r#"{"count":"hunter2"}"#, "damaged at line 1 column 18; restore"),
            (r#"{"version":2,"count":3}"#, "version 2, and this mountlet reads 1; upgrade"),
        ] {
            let message = read_text(content).unwrap_err().to_string();
            assert!(message.contains(words) && !message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn setting_aside_keeps_the_content_and_spares_a_file_that_only_failed_to_open() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("note.json");
        fs::write(&path, "{torn").unwrap();
        assert_eq!(read_or_set_aside::<Note>(&path, "").unwrap(), None);
        assert_eq!(fs::read(folder.path().join("note.json.unreadable")).unwrap(), b"{torn");

        fs::create_dir(&path).unwrap();
        assert!(read_or_set_aside::<Note>(&path, "").is_err() && path.exists());
    }
}
