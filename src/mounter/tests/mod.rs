//! Tests of a volume's state machine, with a fake world and a paused clock.

mod fake;
mod fake_mounts;
mod fake_relay;
mod hangs;
mod hooks;
mod random;
mod relayed;
mod scenarios;
mod sharing;
mod updates;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, sleep};

use super::{
    Credentials, Error, Health, Origin, Publication, Settings, Volume, VolumeConfig, VolumeSpec,
    task,
};
use crate::manifest::mounter::{Healing, Mode};
use fake::{Fake, SECRET, World};
use fake_mounts::FakeMounts;

const SETTINGS: Settings = Settings {
    heal_wait: Duration::from_secs(60),
    flush_wait: Duration::from_secs(30),
    abandon_after: Duration::from_secs(180),
    can_attach_beneath: true,
    can_resend: true,
    is_in_container: false,
};
const KINDS: [(Mode, Healing); 3] = [
    (Mode::Fuse, Healing::Remount),
    (Mode::Fuse, Healing::Transparent),
    (Mode::Privileged, Healing::Remount),
];
const CALL_TIME: Duration = Duration::from_secs(20);

/// A host with one volume. Its runtime stands for its process.
struct Host {
    fake: Fake,
    process: Runtime,
    volume: Option<Volume>,
    /// The targets in its record.
    targets: BTreeSet<&'static str>,
}

fn new_process() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

fn key(value: &str) -> Credentials {
    Credentials { secrets: [("key".into(), value.into())].into(), token: None }
}

fn publication(target: &str) -> Publication {
    Publication { target: target.into(), consumer: target.into(), restrictions: Default::default() }
}

impl Host {
    fn new(mode: Mode) -> Self {
        let fake = Fake::default();
        fake.0.lock().mode = mode;
        Self { fake, process: new_process(), volume: None, targets: BTreeSet::new() }
    }

    /// Returns a host whose volume is served at `a`.
    fn serving(mode: Mode) -> Self {
        let mut host = Self::new(mode);
        assert_eq!(host.publish("a"), Ok(()));
        host.world().events.clear();
        host
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.fake.0.lock()
    }

    fn open(&mut self, origin: Origin) {
        let (fake, mode) = (self.fake.clone(), self.world().mode);
        let healing = self.world().healing;
        let host = self.fake.clone();
        let config = VolumeConfig {
            spec: VolumeSpec {
                mounter: "m".into(),
                mode,
                healing,
                writes_stored_by: None,
                sub_dir: None,
                mount_point: None,
                has_mounter: true,
                user: 0,
                restrictions: Default::default(),
            },
            origin,
            publications: self.targets.iter().map(|target| publication(target)).collect(),
            launcher: Arc::new(self.fake.clone()),
            killed: Box::new(move |it| Box::pin(host.clone().killed(it.target.clone()))),
            observer: Box::new(move |publication, kind, message| {
                assert!(!message.contains(SECRET), "{message}");
                fake.0.lock().events.push((publication.target.clone(), kind, message.into()));
            }),
        };
        let (_inside, fake) = (self.process.enter(), self.fake.clone());
        self.volume =
            Some(task::spawn(config, SETTINGS, |connections| FakeMounts { fake, connections }));
    }

    fn health(&self) -> Health {
        self.volume.as_ref().map_or(Health::Gone(None), Volume::health)
    }

    fn publish(&mut self, target: &'static str) -> Result<(), Error> {
        self.publish_within(target, CALL_TIME)
    }

    fn publish_within(&mut self, target: &'static str, time: Duration) -> Result<(), Error> {
        if matches!(self.health(), Health::Gone(_)) {
            self.targets = [target].into();
            self.open(Origin::New(key(SECRET)));
        }
        self.targets.insert(target);
        let volume = self.volume.as_ref().unwrap();
        self.process
            .block_on(async { volume.publish(publication(target), Instant::now() + time).await })
    }

    fn unpublish(&mut self, target: &'static str) -> Result<(), Error> {
        self.unpublish_within(target, 5 * CALL_TIME)
    }

    fn unpublish_within(&mut self, target: &'static str, time: Duration) -> Result<(), Error> {
        let Some(volume) = &self.volume else { return Ok(()) };
        self.process
            .block_on(async { volume.unpublish(target.as_ref(), Instant::now() + time).await })?;
        self.targets.remove(target);
        Ok(())
    }

    fn pass(&self, time: Duration) {
        self.process.block_on(async { sleep(time).await });
    }

    fn pass_seconds(&self, seconds: u64) {
        self.pass(Duration::from_secs(seconds));
    }

    /// Ends the process as `kill -9` would.
    fn crash(&mut self) {
        self.process = new_process();
        self.volume = None;
    }

    fn restart(&mut self) {
        self.crash();
        if self.world().is_recorded {
            self.open(Origin::Existing);
        }
    }

    /// Takes the reasons of the events so far.
    fn reasons(&self) -> Vec<&'static str> {
        self.world().events.drain(..).map(|(_, kind, _)| kind.reason()).collect()
    }

    #[track_caller]
    fn assert_said(&self, words: &str) {
        let events = &self.world().events;
        assert!(events.iter().any(|(.., message)| message.contains(words)), "{events:?}");
    }

    #[track_caller]
    fn assert_whole(&self) {
        assert_eq!(self.health(), Health::Serving);
        self.assert_mounted();
    }

    /// Asserts that every bind shows the running utility, and that nothing dead is left.
    #[track_caller]
    fn assert_mounted(&self) {
        let world = self.world();
        let running = world.running().unwrap();
        assert_eq!(world.relay.is_some(), world.healing == Healing::Transparent);
        assert!(world.relay.iter().all(|relay| relay.serving == Some(running)));
        let live = world.relay.as_ref().map_or(running, |relay| relay.connection.unwrap());
        assert!(!world.binds.is_empty() && world.binds.values().all(|id| id.0 == live));
        assert_eq!(Vec::from_iter(world.anchors.iter().map(|id| id.0)), [live]);
        assert_eq!(Vec::from_iter(world.supervisor.as_ref().unwrap().held.keys()), [&live]);
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        let world = self.world();
        assert!(matches!(self.health(), Health::Gone(_)), "{:?}", self.health());
        assert!(!world.is_recorded && world.supervisor.is_none() && world.relay.is_none());
        assert!(world.anchors.is_empty() && world.binds.is_empty());
    }
}
