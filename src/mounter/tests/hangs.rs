//! A utility that does not answer, and consumers that cannot end.

use std::time::Duration;

use super::Host;
use super::fake::Fault;
use crate::manifest::mounter::{Healing, Mode};
use crate::mounter::{Health, Kill};

fn hosts(restart_after: Option<u64>) -> [Host; 2] {
    [Healing::Remount, Healing::Transparent].map(|healing| {
        let mut host = Host::new(Mode::Fuse);
        host.world().healing = healing;
        host.world().restart_after = restart_after.map(Duration::from_secs);
        assert_eq!(host.publish("a"), Ok(()));
        host.reasons();
        host
    })
}

#[test]
fn a_stall_is_reported_and_the_utility_stays() {
    for host in hosts(None) {
        for (seconds, said) in
            [(14, vec![]), (3600, vec!["VolumeUnresponsive", "VolumeResponsive"])]
        {
            host.world().faults.insert(Fault::Stall);
            host.pass_seconds(seconds);
            assert_eq!(matches!(host.health(), Health::Impaired(_)), !said.is_empty());
            host.world().faults.clear();
            host.pass_seconds(1);
            host.assert_whole();
            assert_eq!((host.reasons(), host.world().starts), (said, 1));
        }
    }
}

#[test]
fn a_mounter_can_ask_for_a_restart_also_of_a_successor_that_hangs() {
    for host in hosts(Some(40)) {
        host.world().faults.extend([Fault::Stall, Fault::UtilityNeverMounts]);
        host.pass_seconds(39);
        assert_eq!((host.reasons(), host.world().starts), (vec!["VolumeUnresponsive"], 1));
        host.pass_seconds(3);
        host.assert_said("did not answer for 40s, so it is restarted");
        assert_eq!(host.world().starts, 2);
        host.world().faults.clear();
        host.pass_seconds(45);
        host.assert_whole();
        assert_eq!(host.world().starts, 3);
    }
}

#[test]
fn a_killed_consumer_is_let_go_in_a_stated_time() {
    for (fault, kill, seconds) in [
        (Fault::Stall, Kill::AfterGrace, 30),
        (Fault::Stall, Kill::Forced, 30),
        (Fault::UtilityExits, Kill::AfterGrace, 30),
        (Fault::UtilityExits, Kill::Forced, 1),
    ] {
        for mut host in hosts(None) {
            host.world().faults.insert(fault);
            if fault == Fault::UtilityExits {
                host.world().end_utility(libc::SIGKILL);
            }
            host.pass_seconds(20);
            host.world().kill = Some(kill);
            host.pass(Duration::from_secs(seconds) - Duration::from_millis(200));
            assert!(host.world().aborted.is_empty());
            host.pass_seconds(1);
            host.assert_said("writes may be lost: its pod has been killed");
            assert_eq!(host.world().aborted.len(), 1);
            assert_eq!(host.world().running(), None);
            // A container that is starting must not get the bare folder.
            assert_eq!(host.world().binds.len(), 1);
            assert_eq!(host.unpublish_within("a", Duration::from_secs(1)), Ok(()));
            host.assert_nothing_is_left();
            assert_eq!(host.reasons().iter().filter(|it| **it == "FlushCutShort").count(), 1);
        }
    }
}

#[test]
fn a_volume_that_answers_is_not_taken_from_a_killed_consumer() {
    for host in hosts(None) {
        host.world().kill = Some(Kill::Forced);
        host.world().faults.insert(Fault::Stall);
        host.pass_seconds(29);
        host.world().faults.clear();
        host.pass_seconds(3600);
        host.assert_whole();
    }
}
