//! Readiness and drains, and utilities that keep ending or cannot end, in each kind of volume.

use std::time::Duration;

use super::fake::Fault;
use super::{Host, KINDS};
use crate::manifest::mounter::ProbeTimes;
use crate::mounter::{Error, Health};
use crate::protocol::{Hook, Message};

pub const HOOKS: (Option<ProbeTimes>, Option<Duration>) = (
    Some(ProbeTimes { timeout_seconds: 1, period_seconds: 2, failure_threshold: 3 }),
    Some(Duration::from_secs(10)),
);

fn hosts() -> impl Iterator<Item = Host> {
    KINDS.into_iter().map(|(mode, healing)| {
        let host = Host::new(mode);
        host.world().healing = healing;
        host.world().hooks = HOOKS;
        host
    })
}

pub fn serving() -> impl Iterator<Item = Host> {
    hosts().map(|mut host| {
        assert_eq!(host.publish("a"), Ok(()));
        host.world().events.clear();
        host
    })
}

#[test]
fn a_probe_that_keeps_failing_fails_the_first_mount() {
    for mut host in hosts() {
        host.world().faults.insert(Fault::HooksFail);
        let Err(Error::Failed(cause)) = host.publish("a") else { panic!() };
        assert!(cause.contains("the readinessProbe of Mounter m failed"), "{cause}");
        assert_eq!(host.world().hook_runs, [Hook::ReadinessProbe; 3]);
        host.assert_nothing_is_left();
    }
}

#[test]
fn a_healing_waits_for_the_probe_also_across_a_restart() {
    for mut host in serving() {
        host.world().faults.insert(Fault::HooksFail);
        host.world().end_utility(libc::SIGKILL);
        host.pass_seconds(1);
        host.restart();
        host.pass_seconds(1);
        assert!(!host.reasons().contains(&"VolumeHealed"));
        assert_ne!(host.health(), Health::Serving);
        host.world().faults.clear();
        host.pass_seconds(5);
        assert_eq!(host.reasons(), ["VolumeHealed"]);
        host.assert_whole();
    }
}

#[test]
fn a_drain_that_fails_or_is_missed_is_reported_once() {
    type Ending = fn(&Host);
    let endings: [(Ending, usize); 5] = [
        (|_| {}, 0),
        (|host| host.world().faults.extend([Fault::HooksFail]), 1),
        (|host| host.world().kill_supervisor(), 1),
        // The next utility finds the cache in the same pod.
        (|host| host.world().end_utility(libc::SIGKILL), 0),
        (
            |host| {
                host.world().tell_core(Message::Ran(Hook::PreUnmount, Ok(())), None);
                host.world().kill_supervisor();
            },
            0,
        ),
    ];
    for (ending, reports) in endings {
        for mut host in serving() {
            ending(&host);
            host.pass_seconds(5);
            assert_eq!(host.unpublish("a"), Ok(()));
            assert_eq!(host.world().hook_runs.last(), Some(&Hook::PreUnmount));
            assert_eq!(host.reasons().iter().filter(|it| **it == "FlushCutShort").count(), reports);
        }
    }
}

#[test]
fn a_utility_that_keeps_ending_is_not_healthy_between_its_ends() {
    for host in serving() {
        for round in 0..6 {
            host.pass_seconds(10);
            assert_eq!(host.health() == Health::Serving, round < 3);
            host.world().end_utility(1 << 8);
        }
        host.pass_seconds(21);
        host.assert_whole();
        host.assert_said("the utility keeps ending");
        assert_eq!(host.reasons().iter().filter(|it| **it == "MounterCrashLoop").count(), 1);
    }
}

#[test]
fn a_utility_that_has_died_in_its_own_mount_is_found_and_freed() {
    for host in serving() {
        host.world().faults.extend([Fault::Stall, Fault::DiesInOwnMount]);
        host.pass_seconds(2);
        host.world().faults.remove(&Fault::Stall);
        host.pass_seconds(5);
        assert_eq!(host.reasons(), ["VolumeInterrupted", "VolumeHealed"]);
        host.assert_whole();
    }
}

#[test]
fn an_eviction_is_reported_when_the_host_knows_of_it() {
    for host in serving() {
        host.world().eviction = Some("the node was low on memory".into());
        host.world().kill_supervisor();
        host.pass_seconds(5);
        host.assert_said("the node was low on memory");
        host.assert_whole();
    }
}
