//! A node on a disk of its own, with a CSI driver, a Mounter and a mount pod, and what is wanted of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::fault::Fault;
use super::leftovers::{self, Holdings, names};
use super::slot::{SLOTS, Slot};
use crate::healing_fixtures::{SWITCH, switchable};
use crate::mount_pods;
use crate::mounter_fixtures::{BINDFS, Process, merged, mounter, share, transparent};
use crate::pods::{Host, Running, object, yaml};
use crate::sandbox::{BUSYBOX, Sandbox, command, mountlet_with_input, sh};
use crate::serve::{apply, ctl, try_ctl};
use crate::test_driver::{self, DRIVER, TestDriver};

const FILLER: &str = "root/filler";

pub struct World {
    scratch: PathBuf,
    driver: TestDriver,
    host: Host,
    node: Option<Running>,
    /// The version of each slot that is wanted.
    wanted: BTreeMap<Slot, usize>,
    last_version: usize,
    /// The slots whose last change the node did not acknowledge. It has to carry out the others alone.
    unacknowledged: BTreeSet<Slot>,
    refused_calls: BTreeSet<&'static str>,
    /// How many calls the driver had before the last change.
    earlier_calls: usize,
    uids: BTreeSet<String>,
    idle: Option<Holdings>,
}

impl World {
    pub fn new(sandbox: &Sandbox) -> Self {
        sh("truncate -s 256M disk.img; mkfs.ext4 -q -m 0 disk.img; mkdir root
            mount -o loop,nobarrier disk.img root
            mkdir -p data/disk; mount -t tmpfs disk data/disk; echo a >data/canary; echo b >data/disk/canary");
        sandbox.load_image(BUSYBOX, &[]);
        sandbox.load_image(BINDFS, &["bindfs"]);
        ctl(&format!("image load {}", test_driver::image(sandbox)));
        // As NFS would be, this mount is served by the kernel.
        let mount =
            "#!/bin/sh -e\nfor target; do :; done; busybox mount --bind /export \"$target\"";
        mount_pods::load_scripts(sandbox, &[("mount", mount)]);
        let mount_pod =
            mount_pods::template().replace(
                "volumeMounts:\n",
                "volumeMounts:\n        - {name: export, mountPath: /export}\n",
            ) + &format!("      - {{name: export, hostPath: {{path: {:?}}}}}\n", share("docs"));

        let mut world = Self {
            scratch: sandbox.dir.clone(),
            driver: TestDriver::new(sandbox, DRIVER),
            host: Host::now(),
            node: Some(start_node()),
            wanted: BTreeMap::new(),
            last_version: 0,
            unacknowledged: BTreeSet::new(),
            refused_calls: BTreeSet::new(),
            earlier_calls: 0,
            uids: BTreeSet::new(),
            idle: None,
        };
        let utility = merged(switchable(), json!({"hostNetwork": true}));
        let flags = [
            "--controller",
            "--attach",
            "--stage",
            "--write-files",
            "--snapshots",
            "--expand=online",
        ];
        apply(&[
            world.driver.manifest(&flags, json!({})).into(),
            object(
                "StorageClass",
                "csi",
                json!({"provisioner": DRIVER, "allowVolumeExpansion": true}),
            ),
            crate::csi_snapshots::class("Delete"),
            mounter("mounter", utility.clone()),
            mounter("relayed", transparent("Write", utility)),
            mount_pod.into(),
        ]);
        // After one use of everything, the node holds all that it keeps for good.
        for slot in SLOTS {
            world.change(slot, true, Fault::None, Duration::ZERO);
        }
        world.converge();
        world.empty();
        world.idle = Some(world.holdings());
        world
    }

    pub fn wants(&self, slot: Slot) -> bool {
        self.wanted.contains_key(&slot)
    }

    /// Applies a new version of the slot or deletes it. A kill comes `pause` after the command's start.
    pub fn change(&mut self, slot: Slot, applies: bool, fault: Fault, pause: Duration) {
        println!("{} {slot:?}, {fault:?}, {pause:?}", if applies { "apply" } else { "delete" });
        self.last_version += 1;
        self.earlier_calls = self.driver.calls().len();
        self.wanted.remove(&slot);
        self.wanted.extend(applies.then_some((slot, self.last_version)));
        if let Some((call, setting)) = fault.of_driver() {
            self.driver.set_fault(call, setting);
        }
        match fault {
            Fault::Refuse(call) => drop(self.refused_calls.insert(call)),
            Fault::FullDisk => drop(sh(&format!(
                "fallocate -l 256M {FILLER} || true; cat /dev/zero >>{FILLER} || true"
            ))),
            Fault::Outage => fs::write(SWITCH, "").unwrap(),
            Fault::FewDescriptors(spare) => {
                self.node().limit_descriptors(Some(spare));
                signal_all(0, "bindfs", Signal::KILL);
            }
            _ => {}
        }
        let acknowledged = std::thread::scope(|scope| {
            let client = scope.spawn(|| self.submit(slot));
            std::thread::sleep(pause);
            self.kill(fault);
            client.join().unwrap()
        });
        self.unacknowledged.remove(&slot);
        self.unacknowledged.extend((!acknowledged).then_some(slot));
        self.uids.extend(names("root/nodes/serve/pods"));
        if matches!(fault, Fault::KillNode) {
            print!("{}", self.node.take().unwrap().finish().stderr);
            self.node = Some(start_node());
        }
    }

    fn submit(&self, slot: Slot) -> bool {
        let version = self.wanted.get(&slot).copied();
        let delete = ["delete", "-f", "-", "--wait=false", "--ignore-not-found"];
        let command: &[&str] = if version.is_some() { &["apply", "-"] } else { &delete };
        let objects = slot.objects(&self.scratch, version.unwrap_or(0));
        mountlet_with_input(command, &yaml(&objects)).code == 0
    }

    fn kill(&self, fault: Fault) {
        match fault {
            Fault::KillNode => drop(self.node().signal(Signal::KILL)),
            Fault::Kill(place, word) => signal_all(place, word, Signal::KILL),
            Fault::Outage => signal_all(0, "bindfs", Signal::KILL),
            Fault::Silence => signal_all(0, "bindfs", Signal::STOP),
            Fault::FewDescriptors(_) => self.node().limit_descriptors(None),
            _ => {}
        }
    }

    /// Waits until the driver has had `call` since the last change.
    pub fn await_fault(&self, call: &str) {
        self.until(|| {
            let has_come = self.driver.calls()[self.earlier_calls..].iter().any(|it| it.0 == call);
            has_come.then_some(()).ok_or(format!("{call} does not come"))
        });
    }

    /// Waits until the pods have gone whose deletion the node has acknowledged. Only a driver's
    /// fault may hold that up, and a mount pod that a full disk keeps from restarting.
    pub fn await_deletions(&self) {
        let needs_others = |slot: &Slot| matches!(slot, Slot::Csi | Slot::Copied | Slot::MountPod);
        let is_deleted = |slot: &Slot| !self.wants(*slot) && !self.unacknowledged.contains(slot);
        for slot in SLOTS.iter().filter(|slot| is_deleted(slot) && !needs_others(slot)) {
            self.until(|| match ctl(&format!("get pods -l app={} -o name", slot.name())) {
                left if left.is_empty() => Ok(()),
                left => Err(format!("{left} does not go while the faults last")),
            });
        }
    }

    /// Ends the faults, waits until the node is as wanted, and returns the slots' pods.
    pub fn converge(&mut self) -> Vec<Value> {
        let _ = [FILLER, SWITCH].map(fs::remove_file);
        signal_all(0, "bindfs", Signal::CONT);
        for call in names(self.driver.data.join("faults")) {
            self.driver.clear_fault(&call);
        }
        for slot in std::mem::take(&mut self.unacknowledged) {
            self.until(|| self.submit(slot).then_some(()).ok_or(format!("{slot:?} is refused")));
        }
        let pods = self.until(|| self.settled());
        self.uids.extend(names("root/nodes/serve/pods"));
        self.assert_no_loss();
        pods
    }

    fn settled(&self) -> Result<Vec<Value>, String> {
        let listed: Value = ctl("get pods,pvc,pv,vs,vsc -A -o json").parse().unwrap();
        let mut expected = vec![format!("Pod {DRIVER}"), "Pod mount-pod".to_owned()];
        for slot in self.wanted.keys() {
            expected.push(format!("Pod {}", slot.name()));
            expected.extend(slot.has_mounter().then(|| "Pod ".to_owned()));
            expected.extend(slot.storage().into_iter().map(|kind| format!("{kind} ")));
        }
        let (mut found, mut pods) = (Vec::new(), Vec::new());
        for item in listed["items"].as_array().unwrap() {
            let (metadata, status) = (&item["metadata"], &item["status"]);
            let app = metadata["labels"]["app"].as_str().unwrap_or_default();
            let slot = self.wanted.iter().find(|(slot, _)| slot.name() == app);
            let is_current = slot.is_none_or(|(_, version)| {
                metadata["annotations"]["version"]
                    .as_str()
                    .is_none_or(|it| it == version.to_string())
            });
            let has_its_size = status["capacity"] == item["spec"]["resources"]["requests"];
            let is_ready = status["phase"] == "Bound" && has_its_size
                || status["readyToUse"] == true
                || status["containerStatuses"][0]["ready"] == true;
            if !is_ready || !is_current || !metadata["deletionTimestamp"].is_null() {
                return Err(format!("{} is not ready", metadata["name"]));
            }
            found.push(format!("{} {app}", item["kind"].as_str().unwrap()));
            pods.extend(slot.map(|_| item.clone()));
        }
        expected.sort();
        found.sort();
        if found != expected {
            return Err(format!("expected {expected:?}, found {found:?}"));
        }
        self.wanted.iter().try_for_each(|(&slot, version)| sees(slot, *version)).map(|()| pods)
    }

    /// Deletes every slot, and requires that nothing of them is left.
    pub fn empty(&mut self) {
        self.unacknowledged.extend(std::mem::take(&mut self.wanted).into_keys());
        self.converge();
        self.until(|| {
            let mut left = leftovers::unanswered(&self.driver, &self.refused_calls);
            left.extend(self.idle.iter().flat_map(|idle| self.holdings().beyond(idle)));
            left.is_empty().then_some(()).ok_or(format!("these are left: {left:#?}"))
        });
        self.refused_calls.clear();
        fs::write(self.driver.data.join("calls.jsonl"), "").unwrap();
    }

    /// Removes the node, with whatever is on it.
    pub fn end(mut self) {
        self.node.take().unwrap().stop(Signal::KILL);
        ctl("prune --serve");
        self.host.assert_unchanged();
        self.assert_no_loss();
        assert_eq!(leftovers::unanswered(&self.driver, &self.refused_calls), [""; 0]);
        assert_eq!(names("root/claims").count(), 0);
    }

    fn assert_no_loss(&self) {
        let canaries = "cat data/canary data/disk/canary /run/cases/shares/docs/greeting; ls data";
        assert_eq!(sh(canaries), "a\nb\nhello\ncanary\ndisk\n");
    }

    fn node(&self) -> &Running {
        self.node.as_ref().unwrap()
    }

    fn holdings(&self) -> Holdings {
        Holdings::of(self.node().pid(), &self.uids)
    }

    /// The limit is there to end a hang, not to measure speed.
    #[track_caller]
    fn until<T>(&self, attempt: impl Fn() -> Result<T, String>) -> T {
        let deadline = Instant::now() + Duration::from_secs(90);
        loop {
            match attempt() {
                Ok(value) => return value,
                Err(why) => assert!(
                    Instant::now() < deadline,
                    "{why}\n{}\n{}",
                    try_ctl("describe pods,pvc,pv,vs -A"),
                    self.node().stderr()
                ),
            }
            std::thread::sleep(Duration::from_millis(40));
        }
    }
}

fn start_node() -> Running {
    let mut serve = command();
    serve.args(["serve", "--network", "cni"]);
    let mut node =
        Running::spawn(serve.envs([("MOUNTLET_HEAL_WAIT", "1s"), ("MOUNTLET_FLUSH_WAIT", "1s")]));
    assert_eq!(node.line(), "ready");
    node
}

/// Signals the processes that have this argument at this place.
fn signal_all(place: usize, word: &str, signal: Signal) {
    for Process(pid) in Process::all(|words| words.get(place) == Some(&word)) {
        // It may have just ended.
        let _ = kill_process(Pid::from_raw(pid).unwrap(), signal);
    }
}

/// Whether the slot's container has this version, and a volume that answers.
fn sees(slot: Slot, version: usize) -> Result<(), String> {
    let name = format!("app-{}", slot.name());
    let all = Process::all(|words| words.last() == Some(&&*name));
    let app = all.first().ok_or(format!("{name} is not running"))?;
    let share = slot.has_mounter() || slot == Slot::MountPod;
    let share = share.then(|| ("/share/greeting", "hello\n".to_owned()));
    let nested = slot.has_mounter().then(|| ("/share/sub/data/canary", "a\n".to_owned()));
    share
        .into_iter()
        .chain(nested)
        .chain([("/settings/version", version.to_string())])
        .try_for_each(|(path, text)| {
            let found = fs::read_to_string(app.path(path));
            (found.as_ref().ok() == Some(&text))
                .then_some(())
                .ok_or(format!("{name}: {path}: {found:?}"))
        })
}
