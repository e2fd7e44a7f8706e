//! rclone's cache for writes, which needs help at both ends of a run.
//!
//! rclone stores a file some seconds after its close, and at an unmount leaves the rest for its next
//! start. So the unmount waits. Between two runs there are two more dangers:
//!
//! - It keeps a note on each cached file, which it updates only at the first change and at the last
//!   close. With one that is out of date, the next rclone hangs, or overwrites the changes. So the
//!   notes are repaired.
//! - A new file that rclone uploads from its predecessor's cache opens as an empty one, until it
//!   lists that folder again. So another rclone, which mounts nothing, uploads the cache first.
//!
//! Remotes share the cache, so only files count that have changed since the folder was mounted.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;

use super::{Program, with_mount_point};
use crate::linux::account::Account;
use crate::linux::systemd;
use crate::report;
use crate::state::{self, Keep};

/// As the shipped Mounter has it.
pub(super) const DRAIN_TIME: Duration = Duration::from_mins(10);
/// The name under which mountlet repairs the notes, as rclone's user. Its argument is a [`Repair`].
const PROGRAM: &str = "mountlet-repair";
/// A mount point that cannot exist.
const NOWHERE: &str = "/dev/null/mountlet";
/// The folders of the cache.
const FILES: &str = "vfs";
const NOTES: &str = "vfsMeta";
const RESCUED: &str = "mountlet-rescued";

/// A note is empty while it is rewritten, so this looks for those that are not clean.
const DRAIN: &str = r#"
rclone=$1 since=$2 cache=${3:-$("$1" config paths | sed -n 's/^Cache dir: *//p')}
[ -n "$cache" ] || { echo "rclone does not say where its cache is; give it --cache-dir"; exit 1; }
unstored() { find "$cache/vfsMeta" -type f -newer "$since" -exec grep -Ls '"Dirty": false' {} + 2>/dev/null; }
while [ -n "$(unstored)" ]; do sleep 0.2; done
"#;

/// Returns a command that ends once the rclone with these `words` has uploaded what was written
/// after the file `since` was made.
pub(super) fn drain(words: &[OsString], since: &OsStr) -> Vec<OsString> {
    let cache = cache_flag(words).unwrap_or_default();
    let command = ["sh", "-c", DRAIN, "drain"].map(OsStr::new).into_iter();
    command.chain([&*words[0], since, cache]).map(OsStr::to_owned).collect()
}

fn cache_flag(words: &[OsString]) -> Option<&OsStr> {
    words.iter().enumerate().rev().find_map(|(index, word)| {
        match word.as_bytes().strip_prefix(b"--cache-dir")? {
            [] => words.get(index + 1).map(OsString::as_os_str),
            value => value.strip_prefix(b"=").map(OsStr::from_bytes),
        }
    })
}

#[derive(Serialize, Deserialize)]
struct Repair {
    words: Vec<OsString>,
    account: Option<Account>,
    /// When the folder was mounted, in seconds.
    since: i64,
    may_upload: bool,
}

/// Repairs and uploads the cache of an rclone that has ended. Calls are waiting, so the upload is
/// given up after `limit`.
pub(super) async fn recover(program: &Program, since: &Path, limit: Duration) -> Result<()> {
    let (words, account) = (program.words.clone(), program.account.clone());
    let mut repair = Repair { words, account, since: since.metadata()?.mtime(), may_upload: true };
    // Only one that has become rclone fails. The second run says what that has left.
    if !run(&repair, limit).await? {
        repair.may_upload = false;
        run(&repair, limit).await?;
    }
    Ok(())
}

/// Runs a repair, and shows its warnings. Returns whether it has succeeded.
async fn run(repair: &Repair, limit: Duration) -> Result<bool> {
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command.arg0(PROGRAM).arg(serde_json::to_string(repair)?).kill_on_drop(true);
    command.envs(repair.account.iter().flat_map(|it| it.variables()));
    command.env_remove(systemd::NOTIFY_SOCKET).process_group(0);
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut warnings = BufReader::new(child.stdout.take().context("no pipe")?).lines();
    while let Some(warning) = warnings.next_line().await? {
        report::warning(warning);
    }
    match timeout(limit, child.wait()).await {
        Ok(status) => Ok(status?.success()),
        Err(_) => Ok(child.kill().await.map(|()| false)?),
    }
}

/// Makes the repair that this process was started for, if it was. Its warnings go to stdout.
pub fn main() -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    let repair = arguments.next().filter(|it| it == PROGRAM).and(arguments.next())?;
    if let Err(error) = make(serde_json::from_str(repair.to_str()?).ok()?) {
        println!("cannot repair rclone's cache: {error:#}");
    }
    Some(ExitCode::SUCCESS)
}

fn make(Repair { words, account, since, may_upload }: Repair) -> Result<()> {
    account.iter().try_for_each(Account::assume)?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let cache = cache_flag(&words).map_or_else(|| ask_for_cache(&words[0]), |it| Ok(it.into()))?;
    let unstored = repair_below(&cache, "".as_ref(), since)?;
    if unstored == 0 {
        return Ok(());
    }
    if may_upload {
        let words = uploader(&words);
        let mut rclone = Command::new(&words[0]);
        return Err(rclone
            .args(&words[1..])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .exec()
            .into());
    }
    println!(
        "rclone's cache still has files to upload ({unstored}); once they are uploaded, the new ones \
         may open as empty files for as long as its --dir-cache-time"
    );
    Ok(())
}

/// Returns the same command for an rclone that uploads its cache at its start, and then fails to mount.
fn uploader(words: &[OsString]) -> Vec<OsString> {
    let mut words = with_mount_point(words, NOWHERE.as_ref());
    let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
    let flags = ["--vfs-write-back=0s", "--allow-non-empty", "--daemon=false", "--log-file="];
    words.splice(end..end, flags.map(OsString::from));
    words
}

fn ask_for_cache(rclone: &OsStr) -> Result<PathBuf> {
    let paths = Command::new(rclone).args(["config", "paths"]).output()?.stdout;
    let found = paths.split(|&byte| byte == b'\n').find_map(|it| it.strip_prefix(b"Cache dir:"));
    let found = found.context("rclone does not say where it is; give it --cache-dir")?;
    Ok(OsStr::from_bytes(found.trim_ascii_start()).into())
}

/// Returns how many files have changes that are not stored.
fn repair_below(cache: &Path, folder: &Path, since: i64) -> Result<usize> {
    let mut unstored = 0;
    for file in state::list(&cache.join(FILES).join(folder))? {
        let name = folder.join(file.file_name().unwrap_or_default());
        unstored += match file.symlink_metadata() {
            Ok(status) if status.is_dir() => repair_below(cache, &name, since)?,
            Ok(status) if status.is_file() && status.ctime() >= since => {
                repair_one(cache, &name, &status)?.into()
            }
            // Another rclone may have removed it.
            _ => 0,
        };
    }
    Ok(unstored)
}

/// Returns whether the file has changes that are not stored.
fn repair_one(cache: &Path, name: &Path, status: &Metadata) -> Result<bool> {
    let path = cache.join(NOTES).join(name);
    let Some(mut note) =
        fs::read(&path).ok().and_then(|it| serde_json::from_slice::<Note>(&it).ok())
    else {
        return rescue(cache, name, status).map(|()| false);
    };
    if note.dirty && note.size != status.len() {
        note.resize(status.len());
        state::write_atomically(&path, &serde_json::to_vec_pretty(&note)?, Keep::Crash)?;
    }
    Ok(note.dirty)
}

/// Keeps a file that has no note. rclone would remove it, and it may be the only copy.
fn rescue(cache: &Path, name: &Path, status: &Metadata) -> Result<()> {
    if status.blocks() > 0 && status.nlink() == 1 {
        let rescued = cache.join(RESCUED).join(status.ctime().to_string()).join(name);
        state::create_private_dir(rescued.parent().unwrap_or(cache))?;
        fs::hard_link(cache.join(FILES).join(name), &rescued)?;
        println!("rclone may not have stored {rescued:?}, which is kept from its cache");
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Note {
    size: u64,
    /// The parts of the file that the cache has, in order. rclone fetches the rest from the store.
    #[serde(rename = "Rs")]
    ranges: Option<Vec<Range>>,
    dirty: bool,
    #[serde(flatten)]
    rest: serde_json::Map<String, serde_json::Value>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Range {
    pos: u64,
    size: u64,
}

impl Note {
    /// Gives it the length that its file has come to. All past the old end has been written since.
    fn resize(&mut self, length: u64) {
        let (kept, ranges) = (self.size.min(length), self.ranges.get_or_insert_default());
        ranges.retain(|range| range.pos < kept);
        ranges.iter_mut().for_each(|range| range.size = range.size.min(kept - range.pos));
        let pos = ranges.pop_if(|last| last.pos + last.size == kept).map_or(kept, |last| last.pos);
        ranges.extend((pos < length).then(|| Range { pos, size: length - pos }));
        self.size = length;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_last_cache_dir_counts_however_it_is_written() {
        for (line, expected) in [
            ("rclone --cache-dir a mount --cache-dir=b", Some("b")),
            ("rclone --cache-dir=a mount --cache-dir b", Some("b")),
            ("rclone mount --cache-dir-other=a", None),
        ] {
            let words = Vec::from_iter(line.split(' ').map(OsString::from));
            assert_eq!(cache_flag(&words), expected.map(OsStr::new));
        }
    }

    #[test]
    fn a_note_gets_what_was_written_past_its_end_and_a_file_without_one_is_kept() {
        let cache = tempfile::tempdir().unwrap();
        let [files, notes] = [FILES, NOTES].map(|it| cache.path().join(it).join("remote"));
        [&files, &notes].iter().for_each(|it| fs::create_dir_all(it).unwrap());
        let note = |size: u64, ranges: &[[u64; 2]], is_dirty: bool| {
            let ranges =
                Vec::from_iter(ranges.iter().map(|[pos, size]| json!({"Pos": pos, "Size": size})));
            json!({"Size": size, "Rs": ranges, "Dirty": is_dirty, "Fingerprint": "f"})
        };
        let cases = [
            ("new", note(0, &[], true), note(10, &[[0, 10]], true)),
            ("appended", note(4, &[[4, 2]], true), note(10, &[[4, 6]], true)),
            ("cached", note(4, &[[0, 1], [2, 4]], true), note(10, &[[0, 1], [2, 8]], true)),
            ("cut", note(20, &[[5, 10], [17, 1]], true), note(10, &[[5, 5]], true)),
            ("clean", note(4, &[], false), note(4, &[], false)),
        ];
        for (name, before, _) in &cases {
            fs::write(files.join(name), "0123456789").unwrap();
            fs::write(notes.join(name), before.to_string()).unwrap();
        }
        fs::write(files.join("renamed"), "only copy").unwrap();

        assert_eq!(repair_below(cache.path(), "".as_ref(), 0).unwrap(), 4);
        for (name, _, after) in cases {
            let found: Value =
                serde_json::from_slice(&fs::read(notes.join(name)).unwrap()).unwrap();
            assert_eq!(found, after, "{name}");
        }
        let rescued = state::list(&cache.path().join(RESCUED)).unwrap();
        assert_eq!(fs::read(rescued[0].join("remote/renamed")).unwrap(), b"only copy");
    }
}
