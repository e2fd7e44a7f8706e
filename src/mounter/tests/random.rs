//! Requests, crashes and faults in any order. The fakes check safety at each act, and this checks
//! the answers, and that the volume converges once the faults are over.

use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use tokio::time::Instant;

use super::fake::{Fault, SECRET, WRONG};
use super::hooks::HOOKS;
use super::{Host, KINDS, key};
use crate::mounter::{Health, Restart};

const TARGETS: [&str; 3] = ["a", "b", "c"];
const FAULTS: [Fault; 19] = [
    Fault::LaunchFails,
    Fault::SupervisorIsLost,
    Fault::UtilityExits,
    Fault::UtilityNeverMounts,
    Fault::ProbeHangs,
    Fault::BindFails,
    Fault::RemountFails,
    Fault::RemountLeavesBinds,
    Fault::SurveyFails,
    Fault::UnmountFails,
    Fault::FlushFails,
    Fault::FlushHangs,
    Fault::SyncFails,
    Fault::SyncHangs,
    Fault::Stall,
    Fault::DiesInOwnMount,
    Fault::HooksFail,
    Fault::RelayDoesNotStart,
    Fault::UtilityIsUnfit,
];

#[derive(Clone, Debug)]
enum Event {
    Publish(&'static str),
    Unpublish(&'static str),
    KillUtility,
    KillSupervisor,
    KillRelay,
    RestartHost,
    Rotate(&'static str),
    /// A new definition, with what is wrong with it.
    Update(Option<Fault>),
    Begin(Fault),
    EndFaults,
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        5 => select(&TARGETS[..]).prop_map(Event::Publish),
        2 => select(&TARGETS[..]).prop_map(Event::Unpublish),
        4 => Just(Event::KillUtility),
        2 => Just(Event::KillSupervisor),
        1 => Just(Event::KillRelay),
        3 => Just(Event::RestartHost),
        1 => select(&[SECRET, "another-key", WRONG][..]).prop_map(Event::Rotate),
        1 => prop::option::of(select(&FAULTS[..5])).prop_map(Event::Update),
        2 => select(&FAULTS[..]).prop_map(Event::Begin),
        2 => Just(Event::EndFaults),
    ]
}

/// The time until the next event. Most fall between two acts of one step.
fn gap() -> impl Strategy<Value = Duration> {
    prop_oneof![6 => 0..12u64, 2 => 0..2_000u64, 1 => 0..90_000u64].prop_map(Duration::from_millis)
}

fn restart(host: &Host, restart: Restart, gap: Duration) {
    let Some(volume) = &host.volume else { return };
    host.process.block_on(async { volume.restart(restart, Instant::now() + gap).await.ok() });
}

fn play(host: &mut Host, event: Event, gap: Duration) {
    match event {
        Event::Publish(target) => {
            if matches!(host.health(), Health::Gone(_)) {
                host.world().offer = None;
                host.world().trial = None;
            }
            if host.publish_within(target, gap).is_ok() {
                assert!(host.world().binds.contains_key(Path::new(target)));
            }
            return;
        }
        Event::Unpublish(target) => {
            if host.unpublish_within(target, gap).is_ok() {
                assert!(!host.world().binds.contains_key(Path::new(target)));
            }
            return;
        }
        Event::KillUtility => host.world().end_utility(libc::SIGKILL),
        Event::KillSupervisor => host.world().kill_supervisor(),
        Event::KillRelay => host.world().relay = None,
        Event::RestartHost => {
            // A new process cannot mask a Secret that has been replaced.
            let current = host.world().credentials.clone();
            host.world().started_with = current;
            host.restart();
        }
        Event::Rotate(value) => {
            host.volume.iter().for_each(|volume| volume.set_credentials(key(value)));
            return restart(host, Restart::Utility, gap);
        }
        Event::Update(fault) => {
            // The driver offers none to a volume that has never been served.
            if !matches!(host.health(), Health::Starting(_) | Health::Gone(_)) {
                host.world().offer = Some(fault);
            }
            return restart(host, Restart::Supervisor, gap);
        }
        Event::Begin(fault) => drop(host.world().faults.insert(fault)),
        Event::EndFaults => host.world().faults.clear(),
    }
    host.pass(gap);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, ..crate::seeded() })]

    #[test]
    fn any_order_of_events_is_safe_and_converges(
        (mode, healing) in select(&KINDS[..]),
        restart_after in prop::option::of(gap()),
        has_hooks: bool,
        events in prop::collection::vec((event(), gap()), 1..40),
    ) {
        let mut host = Host::new(mode);
        host.world().healing = healing;
        host.world().restart_after = restart_after.map(|it| it + Duration::from_secs(1));
        host.world().hooks = if has_hooks { HOOKS } else { (None, None) };
        for (event, gap) in events {
            play(&mut host, event, gap);
            let health = format!("{:?}", host.health());
            prop_assert!(!health.contains(SECRET));
        }

        // A utility that never mounts waits for one more remount.
        host.world().faults.clear();
        host.world().offer = None;
        host.volume.iter().for_each(|volume| volume.set_credentials(key(SECRET)));
        host.pass_seconds(60);
        host.world().relay = None;
        host.world().end_utility(libc::SIGKILL);
        host.pass_seconds(60);
        match host.health() {
            Health::Gone(_) => {}
            Health::Impaired(trouble) if trouble.contains("keeps ending") => host.assert_mounted(),
            _ => host.assert_whole(),
        }
        for target in TARGETS {
            prop_assert_eq!(host.unpublish(target), Ok(()));
        }
        host.assert_nothing_is_left();
    }
}
