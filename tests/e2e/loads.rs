//! Applications that hold files of a volume open, and check each result, while its utility dies.
//!
//! A load is a closure that does one step. It fails the test at the first error or wrong byte.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use rustix::fs::{Advice, RawDir, SeekFrom, fadvise, seek};

use crate::mounter_fixtures::{IDLE, Process, pod};
use crate::sandbox::{eventually, sh};

/// An image with busybox and sqlite3.
pub const APP_IMAGE: &str = "localhost/sqlite:test";
const PAGE: usize = 4096;
const PAGES: usize = 64;
const NAMES: usize = 150;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    LockedReader,
    WorkingDirectory,
    MappedReader,
    HalfReadDirectory,
    Appender,
    /// Creates, renames and unlinks.
    Churn,
    MappedWriter,
    UnlinkedFile,
    /// With this journal mode.
    Sqlite(&'static str),
}

use Load::*;

pub const ALL: [Load; 10] = [
    LockedReader,
    WorkingDirectory,
    MappedReader,
    HalfReadDirectory,
    Appender,
    Churn,
    MappedWriter,
    UnlinkedFile,
    Sqlite("delete"),
    Sqlite("wal"),
];
/// Those for a read-only file system.
pub const READERS: &[Load] = ALL.split_at(4).0;
/// Those that write a file only once, from its start to its end.
pub const STREAMERS: &[Load] = ALL.split_at(6).0;

/// The pod `app`, in which the loads' programs run.
pub fn app_pod(volume: serde_json::Value) -> serde_json::Value {
    let mut pod = pod("app", volume, IDLE);
    pod["spec"]["containers"][0]["image"] = APP_IMAGE.into();
    pod
}

/// Makes the folder `loads` in `parent`, with what the readers read.
pub fn prepare(parent: &Path) {
    let folder = parent.join("loads");
    fs::create_dir_all(folder.join("many")).unwrap();
    for name in ["locked", "mapped"] {
        fs::write(folder.join(name), (0..PAGES as u64).flat_map(page).collect::<Vec<_>>()).unwrap();
    }
    for name in many_names() {
        fs::write(folder.join("many").join(name), "x\n").unwrap();
    }
    sh(&format!("chmod -R a+rwX {}", folder.display()));
}

fn page(number: u64) -> Vec<u8> {
    number.to_le_bytes().repeat(PAGE / 8)
}

fn many_names() -> BTreeSet<String> {
    (0..NAMES).map(|number| format!("a-rather-long-name-{number}")).collect()
}

fn line(step: u64) -> String {
    format!("line {step}\n")
}

/// How many steps each load has done.
pub struct Done(Vec<(Load, u64)>);

/// Runs the loads, and calls `trouble` this many times. Each load makes progress in between.
pub fn run(app: Process, loads: &[Load], troubles: u64, mut trouble: impl FnMut(u64)) -> Done {
    let counts: Vec<_> = loads.iter().map(|_| AtomicU64::new(0)).collect();
    let (is_over, round_start) = (AtomicBool::new(false), Mutex::new(Instant::now()));
    thread::scope(|scope| {
        let start = |(index, &load): (usize, &Load)| {
            let (is_over, round_start, count) = (&is_over, &round_start, &counts[index]);
            let work = move || {
                keep_descriptors_to_this_thread();
                load.hold(app, &mut |step| {
                    while !is_over.load(SeqCst) {
                        step(count.load(SeqCst));
                        count.fetch_add(1, SeqCst);
                        // On a slow store, the quick loads would leave the others no turn.
                        let pause = round_start.lock().unwrap().elapsed() / 10;
                        thread::sleep(pause);
                    }
                });
            };
            thread::Builder::new().name(format!("{load:?}")).spawn_scoped(scope, work).unwrap()
        };
        let threads: Vec<_> = loads.iter().enumerate().map(start).collect();
        let _stop = Stop(&is_over);
        for round in 0..=troubles {
            *round_start.lock().unwrap() = Instant::now();
            let before: Vec<_> = counts.iter().map(|count| count.load(SeqCst)).collect();
            for (index, (load, thread)) in loads.iter().zip(&threads).enumerate() {
                eventually(&format!("{load:?} goes on in round {round}"), || {
                    assert!(!thread.is_finished(), "{load:?} has failed in round {round}");
                    counts[index].load(SeqCst) > before[index] + 1
                });
            }
            if round < troubles {
                *round_start.lock().unwrap() = Instant::now();
                trouble(round);
            }
        }
    });
    Done(loads.iter().copied().zip(counts.into_iter().map(AtomicU64::into_inner)).collect())
}

/// Otherwise each program that the test starts would close the loads' files, and wait for that.
#[expect(unsafe_code)]
fn keep_descriptors_to_this_thread() {
    // SAFETY: a load passes no descriptor to another thread.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_FILES) }, 0);
}

/// Stops the loads, also after a panic.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

type Repeat<'a> = &'a mut dyn FnMut(&mut dyn FnMut(u64));

impl Load {
    /// Opens what the load holds, has `repeat` do its steps, and closes it.
    fn hold(self, app: Process, repeat: Repeat<'_>) {
        let path = |name: &str| app.path(&format!("/data/loads/{name}"));
        let create = |name| {
            File::options().read(true).write(true).create_new(true).open(path(name)).unwrap()
        };
        match self {
            LockedReader => {
                let file = File::open(path("locked")).unwrap();
                file.lock_shared().unwrap();
                let inode = file.metadata().unwrap().ino();
                repeat(&mut |step| {
                    assert_page(&file, step % PAGES as u64, step % PAGES as u64);
                    let again = File::open(path("locked")).unwrap();
                    assert!(matches!(again.try_lock(), Err(fs::TryLockError::WouldBlock)));
                    assert_eq!(again.metadata().unwrap().ino(), inode);
                });
            }
            WorkingDirectory => {
                let mut shell = dialogue(app, &["sh"]);
                assert_eq!(shell("cd /data/loads/many; echo $?"), "0");
                repeat(&mut |step| {
                    let name = format!("a-rather-long-name-{}", step % NAMES as u64);
                    assert_eq!(shell(&format!("cat {name}")), "x");
                    assert_eq!(shell("pwd -P"), "/data/loads/many");
                });
            }
            MappedReader => {
                let mut mapping = Mapping::of(File::open(path("mapped")).unwrap(), libc::PROT_READ);
                repeat(&mut |step| {
                    mapping.evict();
                    assert!(mapping.page(step) == page(step % PAGES as u64));
                });
            }
            HalfReadDirectory => {
                let (directory, mut seen) = (File::open(path("many")).unwrap(), Vec::new());
                repeat(&mut |_| {
                    if !read_some_names(&directory, &mut seen) {
                        seen.sort();
                        assert_eq!(std::mem::take(&mut seen), Vec::from_iter(many_names()));
                        seek(&directory, SeekFrom::Start(0)).unwrap();
                    }
                });
            }
            Appender => {
                let mut file =
                    File::options().append(true).create_new(true).open(path("log")).unwrap();
                repeat(&mut |step| file.write_all(line(step).as_bytes()).unwrap());
                close(file).unwrap();
            }
            Churn => repeat(&mut |step| {
                let [draft, done] = ["draft", "done"].map(|it| path(&format!("{it}-{step}")));
                let mut file = File::create_new(&draft).unwrap();
                file.write_all(line(step).as_bytes()).unwrap();
                close(file).unwrap();
                fs::rename(&draft, &done).unwrap();
                assert_eq!(fs::read_to_string(&done).unwrap(), line(step));
                fs::remove_file(&done).unwrap();
            }),
            MappedWriter => {
                let file = create("written");
                file.set_len((PAGES * PAGE) as u64).unwrap();
                let mut mapping = Mapping::of(file, libc::PROT_READ | libc::PROT_WRITE);
                repeat(&mut |step| {
                    assert!(mapping.page(step) == page(step.saturating_sub(PAGES as u64)));
                    mapping.page(step).copy_from_slice(&page(step));
                    if step % 4 == 0 {
                        mapping.evict();
                    }
                });
                mapping.evict();
            }
            UnlinkedFile => {
                let file = create("unlinked");
                file.write_all_at(&page(0), 0).unwrap();
                fs::remove_file(path("unlinked")).unwrap();
                repeat(&mut |step| {
                    assert_page(&file, step % 4, step);
                    file.write_all_at(&page(step + 1), (step + 1) % 4 * PAGE as u64).unwrap();
                });
            }
            Sqlite(mode) => {
                let mut sqlite = dialogue(app, &["sqlite3", &format!("/data/loads/{mode}.db")]);
                assert_eq!(sqlite(&format!("pragma journal_mode={mode};")), mode);
                assert_eq!(sqlite("create table t(n integer primary key, b); select 1;"), "1");
                repeat(&mut |step| {
                    let insert = format!("insert into t values({step}, randomblob(900));");
                    assert_eq!(
                        sqlite(&format!("{insert} select max(n) from t;")),
                        step.to_string()
                    );
                });
            }
        }
    }
}

impl Done {
    /// Asserts that the folder `loads` in `store` has all that the loads have written, and no more.
    pub fn assert_stored_in(&self, store: &Path) {
        let folder = store.join("loads");
        let mut expected =
            BTreeMap::from(["locked", "many", "mapped"].map(|it| (it.to_owned(), None)));
        for &(load, steps) in &self.0 {
            let (name, content) = match load {
                Appender => {
                    ("log".into(), Some((0..steps).map(line).collect::<String>().into_bytes()))
                }
                MappedWriter => {
                    let last = |at| (0..steps).rfind(|step| step % PAGES as u64 == at).unwrap_or(0);
                    ("written".into(), Some((0..PAGES as u64).map(last).flat_map(page).collect()))
                }
                Sqlite(mode) => {
                    let query = "pragma integrity_check; select count(*) from t";
                    let found = sh(&format!("sqlite3 {}/{mode}.db '{query}'", folder.display()));
                    assert_eq!(found, format!("ok\n{steps}\n"), "{mode}");
                    (format!("{mode}.db"), None)
                }
                _ => continue,
            };
            expected.insert(name, content);
        }
        let names =
            fs::read_dir(&folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
        assert_eq!(names.collect::<BTreeSet<_>>(), expected.keys().cloned().collect());
        for (name, content) in expected {
            assert!(
                content.is_none_or(|it| it == fs::read(folder.join(&name)).unwrap()),
                "{name} differs"
            );
        }
    }
}

/// Reads a page past the kernel's cache.
fn assert_page(file: &File, index: u64, content: u64) {
    fadvise(file, 0, None, Advice::DontNeed).unwrap();
    let mut found = vec![0; PAGE];
    file.read_exact_at(&mut found, index * PAGE as u64).unwrap();
    assert!(found == page(content), "page {index} is not that of {content}");
}

/// Makes one call to `getdents`. Returns whether that gave any name.
fn read_some_names(directory: &File, seen: &mut Vec<String>) -> bool {
    let mut buffer = [MaybeUninit::uninit(); 512];
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(entry) = entries.next() {
        let name = entry.unwrap().file_name().to_str().unwrap().to_owned();
        seen.extend(Some(name).filter(|name| name != "." && name != ".."));
        if entries.is_buffer_empty() {
            return true;
        }
    }
    false
}

/// Closes a file, and returns the error that a drop would hide.
#[expect(unsafe_code)]
pub fn close(file: File) -> std::io::Result<()> {
    // SAFETY: the descriptor has no owner any more.
    let result = unsafe { libc::close(std::os::fd::IntoRawFd::into_raw_fd(file)) };
    if result == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}

/// Starts a program among the application's mounts. Each line to it gets one line back.
fn dialogue(app: Process, command: &[&str]) -> impl FnMut(&str) -> String + use<> {
    struct Reaped(std::process::Child);
    impl Drop for Reaped {
        fn drop(&mut self) {
            self.0.wait().unwrap();
        }
    }
    let (reader, writer) = std::io::pipe().unwrap();
    let mut nsenter = Command::new("nsenter");
    nsenter.args(["--mount", "--target", &app.0.to_string()]).args(command).stdin(Stdio::piped());
    nsenter.stdout(writer.try_clone().unwrap()).stderr(writer);
    let (mut child, mut lines) = (Reaped(nsenter.spawn().unwrap()), BufReader::new(reader).lines());
    move |question| {
        let Reaped(child) = &mut child;
        writeln!(child.stdin.as_ref().unwrap(), "{question}").unwrap();
        lines.next().unwrap().unwrap()
    }
}

/// A shared mapping of [`PAGES`] pages. An error of the file system is a SIGBUS.
struct Mapping(File, *mut libc::c_void);

#[expect(unsafe_code)]
impl Mapping {
    const LENGTH: usize = PAGES * PAGE;

    fn of(file: File, protection: i32) -> Self {
        let (anywhere, fd) = (std::ptr::null_mut(), file.as_raw_fd());
        // SAFETY: the kernel chooses the place.
        let start =
            unsafe { libc::mmap(anywhere, Self::LENGTH, protection, libc::MAP_SHARED, fd, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        Self(file, start)
    }

    fn page(&mut self, step: u64) -> &mut [u8] {
        // SAFETY: the page lies within the mapping, and nobody else changes the file.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.1.cast::<u8>().add(step as usize % PAGES * PAGE),
                PAGE,
            )
        }
    }

    /// Writes the pages back and drops them, so that the next access reaches the utility.
    fn evict(&mut self) {
        // SAFETY: both calls are on the mapping, and keep its content.
        unsafe {
            assert_eq!(libc::msync(self.1, Self::LENGTH, libc::MS_SYNC), 0);
            assert_eq!(libc::madvise(self.1, Self::LENGTH, libc::MADV_DONTNEED), 0);
        }
        fadvise(&self.0, 0, None, Advice::DontNeed).unwrap();
    }
}

impl Drop for Mapping {
    #[expect(unsafe_code)]
    fn drop(&mut self) {
        // SAFETY: no reference into the mapping is left.
        unsafe { libc::munmap(self.1, Self::LENGTH) };
    }
}
