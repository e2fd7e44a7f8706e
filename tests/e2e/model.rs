//! Random operations must leave the model and the kernel with the same mount tables.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use mountlet::internal::diagnose::model::{Change, Id, Model, Mount, Sharing};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags as Flags, UnmountFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::sandbox::sandbox;

/// A recursive bind can square the number of mounts.
const MOST_MOUNTS: usize = 60;

#[derive(Clone, Debug)]
enum Operation {
    Mount(String),
    Bind { source: String, target: String, recursive: bool },
    Change { target: String, change: Change, recursive: bool },
    Unmount(String),
    Unshare,
    Exit,
}

fn operation() -> impl Strategy<Value = Operation> {
    let (path, target) = ("(/[ab]){0,2}", "(/[ab]){1,3}");
    let change = prop_oneof![
        4 => Just(Change::Shared),
        4 => Just(Change::Slave),
        1 => Just(Change::Private),
        1 => Just(Change::Unbindable),
    ];
    prop_oneof![
        4 => target.prop_map(Operation::Mount),
        5 => (path, target, any::<bool>())
            .prop_map(|(source, target, recursive)| Operation::Bind { source, target, recursive }),
        8 => (path, change, any::<bool>()).prop_map(|(target, change, recursive)| {
            Operation::Change { target, change, recursive }
        }),
        5 => target.prop_map(Operation::Unmount),
        3 => Just(Operation::Unshare),
        1 => Just(Operation::Exit),
    ]
}

/// A mount, named by the mount points that lead to it.
type Row = (Vec<PathBuf>, String, PathBuf, Sharing);

/// A real mount namespace, and the scratch file system that is `/` in it.
struct Real {
    namespace: OwnedFd,
    root: File,
}

impl Real {
    /// Moves this thread into a copy of its namespace.
    fn unshare(thread: &File) -> Self {
        #[expect(deprecated, reason = "only the flag FILES makes it unsafe")]
        rustix::thread::unshare(UnshareFlags::NEWNS).unwrap();
        Self { namespace: open(thread, "ns/mnt"), root: File::open("/").unwrap() }
    }

    fn enter(&self) {
        let kind = Some(LinkNameSpaceType::Mount);
        rustix::thread::move_into_link_name_space(self.namespace.as_fd(), kind).unwrap();
        rustix::process::fchdir(&self.root).unwrap();
        rustix::process::chroot(".").unwrap();
    }
}

fn open(folder: &File, name: &str) -> OwnedFd {
    rustix::fs::openat(folder, name, OFlags::RDONLY, Mode::empty()).unwrap()
}

fn made(path: &Path) -> &Path {
    fs::create_dir_all(path).unwrap();
    path
}

struct Twins<'a> {
    model: Model<String>,
    namespaces: Vec<(usize, Real)>,
    /// `/proc/thread-self`, which is out of reach by name.
    thread: &'a File,
}

impl<'a> Twins<'a> {
    fn new(thread: &'a File, scratch: &Path) -> Self {
        let Real { namespace, .. } = Real::unshare(thread);
        mount::mount_change("/", Flags::PRIVATE | Flags::REC).unwrap();
        mount::mount("top", scratch, "tmpfs", MountFlags::empty(), None).unwrap();
        let real = Real { namespace, root: File::open(scratch).unwrap() };
        real.enter();
        let mut model = Model::default();
        let (root, point) = ("/".into(), "/".into());
        model.insert(None, Mount { fs: "top".into(), root, point, sharing: Sharing::default() });
        Self { model, namespaces: vec![(0, real)], thread }
    }

    fn apply(&mut self, step: usize, pick: usize, operation: &Operation) {
        let pick = pick % self.namespaces.len();
        let namespace = self.namespaces[pick].0;
        self.namespaces[pick].1.enter();
        let whole = |path: &String| Path::new("/").join(path);
        match operation {
            Operation::Mount(target) => {
                let (name, target) = (format!("fs{step}"), whole(target));
                mount::mount(&name, made(&target), "tmpfs", MountFlags::empty(), None).unwrap();
                self.model.mount(namespace, name, &target);
            }
            Operation::Bind { source, target, recursive } => {
                let (source, target) = (whole(source), whole(target));
                let bind = if *recursive { mount::mount_bind_recursive } else { mount::mount_bind };
                let real = bind(made(&source), made(&target));
                let modelled = self.model.bind(namespace, &source, &target, *recursive);
                assert_eq!(real.is_ok(), modelled.is_some());
            }
            Operation::Change { target, change, recursive } => {
                let id = self.model.lookup(namespace, &whole(target));
                self.change(id, *change, *recursive);
            }
            Operation::Unmount(target) => {
                let id = self.model.lookup(namespace, &whole(target));
                if self.model.parent(id).is_some() {
                    mount::unmount(made(&self.model[id].point), UnmountFlags::DETACH).unwrap();
                    self.model.unmount(id);
                }
            }
            Operation::Unshare => {
                // Kernels differ on whether the copy of an unbindable mount is unbindable.
                let mounts = self.model.subtree(self.model.root(namespace));
                if !mounts.iter().any(|&id| self.model[id].sharing.unbindable) {
                    self.namespaces
                        .push((self.model.unshare(namespace), Real::unshare(self.thread)));
                }
            }
            Operation::Exit if pick > 0 => {
                self.namespaces[0].1.enter();
                self.namespaces.remove(pick);
                self.model.exit(namespace);
            }
            Operation::Exit => {}
        }
    }

    fn change(&mut self, id: Id, change: Change, recursive: bool) {
        let mut flags = match change {
            Change::Shared => Flags::SHARED,
            Change::Slave => Flags::DOWNSTREAM,
            Change::Private => Flags::PRIVATE,
            Change::Unbindable => Flags::UNBINDABLE,
        };
        flags.set(Flags::REC, recursive);
        mount::mount_change(made(&self.model[id].point), flags).unwrap();
        self.model.change(id, change, recursive);
    }

    fn modelled_table(&self, namespace: usize) -> Vec<Row> {
        let (model, visible) = (&self.model, self.model.visible());
        let row = |id| {
            assert_eq!(visible.contains(&id), model.lookup(namespace, &model[id].point) == id);
            let way = std::iter::successors(Some(id), |&id| model.parent(id));
            let Mount { fs, root, sharing, .. } = model[id].clone();
            (way.map(|id| model[id].point.clone()).collect(), fs, root, sharing)
        };
        model.subtree(model.root(namespace)).into_iter().map(row).collect()
    }

    fn real_table(&self, real: &Real) -> Vec<Row> {
        real.enter();
        let table = std::io::read_to_string(File::from(open(self.thread, "mountinfo"))).unwrap();
        let lines = table.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        let by_id: HashMap<_, _> = lines.map(|line| (line[0], line)).collect();
        let row = |line: &Vec<&str>| {
            let way = std::iter::successors(Some(line), |line| by_id.get(line[1]));
            let tag = |name| line.iter().find_map(|tag| tag.strip_prefix(name)?.parse().ok());
            let unbindable = line.contains(&"unbindable");
            let sharing = Sharing { shared: tag("shared:"), master: tag("master:"), unbindable };
            let source = line[line.len() - 2].to_owned();
            (way.map(|line| line[4].into()).collect(), source, line[3].into(), sharing)
        };
        by_id.values().map(row).collect()
    }

    /// Compares all tables, and returns the number of mounts.
    fn compare(&self) -> usize {
        let real = self.namespaces.iter().map(|(_, real)| self.real_table(real));
        let modelled = self.namespaces.iter().map(|&(number, _)| self.modelled_table(number));
        let real = canonical(real.collect());
        assert_eq!(canonical(modelled.collect()), real);
        real.iter().map(Vec::len).sum()
    }
}

/// Sorts the rows, and numbers the groups in order of appearance.
fn canonical(mut tables: Vec<Vec<Row>>) -> Vec<Vec<Row>> {
    tables.iter_mut().for_each(|table| table.sort_by(|a, b| a.0.cmp(&b.0)));
    let mut numbers = HashMap::new();
    for (.., sharing) in tables.iter_mut().flatten() {
        for group in sharing.shared.iter_mut().chain(&mut sharing.master) {
            let next = numbers.len() as u64;
            *group = *numbers.entry(*group).or_insert(next);
        }
    }
    tables
}

#[test]
fn the_model_agrees_with_the_kernel() {
    sandbox(|sandbox| {
        let thread = File::open("/proc/thread-self").unwrap();
        let outside = Real::unshare(&thread);
        let (rng_seed, failure_persistence) = (RngSeed::Fixed(1), None);
        let config = Config { rng_seed, failure_persistence, ..Config::default() };
        let steps = prop::collection::vec((0..12usize, operation()), 1..40);
        let result = TestRunner::new(config).run(&steps, |steps| {
            outside.enter();
            let mut twins = Twins::new(&thread, &sandbox.dir);
            twins.change(twins.model.root(0), Change::Shared, false);
            for (step, (pick, operation)) in steps.iter().enumerate() {
                twins.apply(step, *pick, operation);
                if twins.compare() > MOST_MOUNTS {
                    break;
                }
            }
            Ok(())
        });
        result.unwrap();
    });
}
