//! Notices sockets that come and go below a folder.
//!
//! The folder holds a socket for each driver, so it is small. Every inotify event, an overflow
//! included, only prompts a new scan, and the difference from the last scan is what is reported.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::linux::{self, mount};

const CHANGES: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::ONLYDIR);

/// A change to the sockets below the folder. A socket that is replaced is `Gone`, and then
/// `Appeared`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Appeared(PathBuf),
    Gone(PathBuf),
}

/// A watch on the sockets below a folder. It passes over symlinks, and names that start with a dot.
/// Dropping it can take milliseconds.
pub struct Watcher {
    dir: PathBuf,
    inotify: AsyncFd<OwnedFd>,
    sockets: BTreeMap<PathBuf, Socket>,
    pending: VecDeque<Event>,
}

struct Socket {
    identity: (u64, u64),
    /// A handle on the socket's inode, which keeps its number from being given to a successor.
    _inode: File,
}

impl Watcher {
    /// Starts to watch `dir`. Sockets that are already there are the first events. Needs a running
    /// tokio runtime.
    pub fn new(dir: &Path) -> Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .context("cannot use inotify; is fs.inotify.max_user_instances too low?")?;
        let mut watcher = Self {
            dir: dir.to_owned(),
            inotify: linux::readable(inotify)?,
            sockets: BTreeMap::new(),
            pending: VecDeque::new(),
        };
        watcher.rescan()?;
        Ok(watcher)
    }

    /// Waits for the next event. Fails if the folder itself is removed. Cancelling it loses no
    /// event.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(event) = self.pending.pop_front() {
                return Ok(event);
            }
            let discard = |inotify: &OwnedFd| Ok(rustix::io::read(inotify, &mut [0; 16 << 10])?);
            self.inotify.async_io(Interest::READABLE, discard).await?;
            self.rescan()?;
        }
    }

    fn rescan(&mut self) -> Result<()> {
        let found = self.scan().with_context(|| format!("cannot watch {}", self.dir.display()))?;
        self.pending.extend(only_in(&self.sockets, &found).map(Event::Gone));
        self.pending.extend(only_in(&found, &self.sockets).map(Event::Appeared));
        self.sockets = found;
        Ok(())
    }

    fn scan(&self) -> io::Result<BTreeMap<PathBuf, Socket>> {
        let mut sockets = BTreeMap::new();
        let mut paths = self.watch_and_list(&self.dir)?;
        while let Some(path) = paths.pop() {
            let visit = || -> io::Result<()> {
                let inode = File::from(mount::open_path(&path)?);
                let metadata = inode.metadata()?;
                if metadata.is_dir() {
                    paths.extend(self.watch_and_list(&path)?);
                } else if metadata.file_type().is_socket() {
                    let identity = (metadata.dev(), metadata.ino());
                    sockets.insert(path, Socket { identity, _inode: inode });
                }
                Ok(())
            };
            visit().or_else(|error| match Errno::from_io_error(&error) {
                // It changed under the scan, and an event follows; or it is nested beyond reach.
                Some(Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG) => Ok(()),
                _ => Err(error),
            })?;
        }
        Ok(sockets)
    }

    /// Watches a folder, and then lists it. In this order, a new name is in the list, in an event,
    /// or in both.
    fn watch_and_list(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        inotify::add_watch(self.inotify.get_ref(), folder, CHANGES)?;
        let mut paths = Vec::new();
        for entry in folder.read_dir()? {
            let entry = entry?;
            if !entry.file_name().as_encoded_bytes().starts_with(b".") {
                paths.push(entry.path());
            }
        }
        Ok(paths)
    }
}

fn only_in(
    these: &BTreeMap<PathBuf, Socket>,
    those: &BTreeMap<PathBuf, Socket>,
) -> impl Iterator<Item = PathBuf> {
    these
        .iter()
        .filter(|(path, this)| those.get(*path).is_none_or(|that| that.identity != this.identity))
        .map(|(path, _)| path.clone())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::Event::{Appeared, Gone};
    use super::*;

    fn bind(path: &Path) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        linux::socket::listen(path).unwrap();
    }

    async fn expect(watcher: &mut Watcher, event: Event) {
        let next = tokio::time::timeout(std::time::Duration::from_secs(60), watcher.next());
        assert_eq!(next.await.unwrap().unwrap(), event);
    }

    #[tokio::test]
    async fn sockets_come_and_go() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |name: &str| scratch.path().join("registry").join(name);
        bind(&at("early"));
        let mut watcher = Watcher::new(&at("")).unwrap();
        expect(&mut watcher, Appeared(at("early"))).await;

        bind(&at(".hidden"));
        bind(&at(".folder/hidden"));
        fs::write(at("file"), "").unwrap();
        std::os::unix::fs::symlink("early", at("link")).unwrap();
        bind(&at("x/y/deep"));
        expect(&mut watcher, Appeared(at("x/y/deep"))).await;

        fs::remove_file(at("x/y/deep")).unwrap();
        bind(&at("x/y/deep"));
        expect(&mut watcher, Gone(at("x/y/deep"))).await;
        expect(&mut watcher, Appeared(at("x/y/deep"))).await;

        fs::rename(at("x"), scratch.path().join("away")).unwrap();
        expect(&mut watcher, Gone(at("x/y/deep"))).await;

        fs::rename(at(".hidden"), at("early")).unwrap();
        expect(&mut watcher, Gone(at("early"))).await;
        expect(&mut watcher, Appeared(at("early"))).await;

        fs::rename(at(""), scratch.path().join("moved")).unwrap();
        assert!(watcher.next().await.unwrap_err().to_string().contains("cannot watch"));
    }

    #[tokio::test]
    async fn an_overflow_loses_nothing() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |name: &str| scratch.path().join(name);
        bind(&at("old"));
        fs::write(at(".a"), "").unwrap();
        let mut watcher = Watcher::new(scratch.path()).unwrap();
        expect(&mut watcher, Appeared(at("old"))).await;

        let queue = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
        for _ in 0..=queue.trim().parse::<usize>().unwrap() / 4 {
            fs::rename(at(".a"), at(".b")).unwrap();
            fs::rename(at(".b"), at(".a")).unwrap();
        }
        fs::rename(at("old"), at("new")).unwrap();
        expect(&mut watcher, Gone(at("old"))).await;
        expect(&mut watcher, Appeared(at("new"))).await;
    }
}
