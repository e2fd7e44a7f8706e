//! Volumes with several consumers, in each kind of volume.

use std::path::Path;
use std::time::Duration;

use super::fake::Fault;
use super::{Host, hooks};
use crate::manifest::mounter::Healing;
use crate::mounter::{Error, EventKind, Kill};
use crate::protocol::Hook;

fn shared() -> impl Iterator<Item = Host> {
    hooks::serving().map(|mut host| {
        assert_eq!(host.publish("b"), Ok(()));
        host.world().events.clear();
        host.world().hook_runs.clear();
        host
    })
}

#[test]
fn a_consumer_that_leaves_is_flushed_and_the_utility_stays() {
    for mut host in shared() {
        assert_eq!(host.unpublish("a"), Ok(()));
        assert!(host.world().was_flushed && host.world().starts == 1);
        assert_eq!(host.world().hook_runs, [Hook::Departure]);
        assert_eq!(host.world().recorded_targets, ["b".into()].into());
        assert_eq!(host.reasons(), ["VolumeUnmounted"]);
        host.assert_whole();
        assert_eq!(host.unpublish("b"), Ok(()));
        host.assert_nothing_is_left();
    }
}

#[test]
fn a_flush_that_fails_or_hangs_is_told_to_the_one_who_leaves_and_holds_up_no_other() {
    for fault in [Fault::SyncFails, Fault::SyncHangs, Fault::HooksFail] {
        for mut host in shared() {
            host.world().faults.insert(fault);
            let early = host.unpublish_within("a", Duration::from_secs(1));
            assert_eq!(matches!(early, Err(Error::Pending(_))), fault == Fault::SyncHangs);
            assert_eq!(host.publish_within("c", Duration::from_secs(1)), Ok(()));
            assert_eq!(host.unpublish("a"), Ok(()));
            let events = host.world().events.clone();
            let told = events.iter().filter(|(_, kind, _)| *kind == EventKind::FlushCutShort);
            assert_eq!(Vec::from_iter(told.map(|(target, ..)| target)), [Path::new("a")]);
        }
    }
}

#[test]
fn the_volume_goes_if_the_last_leaves_while_another_is_being_flushed() {
    for mut host in shared() {
        host.world().faults.insert(Fault::SyncHangs);
        assert!(host.unpublish_within("a", Duration::from_secs(1)).is_err());
        host.world().faults.clear();
        assert_eq!(host.unpublish("b"), Ok(()));
        host.assert_nothing_is_left();
    }
}

#[test]
fn a_killed_consumer_of_a_hung_volume_does_not_take_it_from_the_others() {
    for mut host in shared() {
        host.world().faults.insert(Fault::Stall);
        host.world().kill = Some(Kill::AfterGrace);
        host.world().spared.insert("b".into());
        host.pass_seconds(40);
        host.world().faults.clear();
        // A relay frees it by itself.
        let is_relayed = host.world().healing == Healing::Transparent;
        assert_eq!(host.world().starts, if is_relayed { 1 } else { 2 });
        assert_eq!(host.unpublish("a"), Ok(()));
        host.pass_seconds(1);
        host.assert_whole();
    }
}
