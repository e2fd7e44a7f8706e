//! One test for each path through the state diagram.

use std::time::Duration;

use super::Host;
use super::fake::Fault;
use crate::manifest::mounter::Mode::{Fuse, Privileged};
use crate::mounter::{Error, Health};

const KILLED: i32 = libc::SIGKILL;

#[test]
fn a_volume_is_mounted_flushed_and_removed() {
    for mode in [Fuse, Privileged] {
        let mut host = Host::new(mode);
        assert_eq!((host.publish("a"), host.publish("a")), (Ok(()), Ok(())));
        host.assert_whole();
        assert_eq!((host.unpublish("a"), host.unpublish("a")), (Ok(()), Ok(())));
        host.assert_nothing_is_left();
        assert!(host.world().was_flushed);
        assert_eq!(host.reasons(), ["VolumeMounted", "VolumeUnmounted"]);
    }
}

#[test]
fn a_first_mount_that_fails_gives_its_cause_and_leaves_nothing() {
    for (fault, cause) in [
        (Fault::LaunchFails, "the API is away"),
        (Fault::SupervisorIsLost, "the fake pod was deleted"),
        (
            Fault::UtilityExits,
            "the utility of Mounter m ended (exit status: 1): the password is ***",
        ),
        (Fault::BindFails, "no space left"),
    ] {
        let mut host = Host::new(Fuse);
        host.world().faults.insert(fault);
        assert_eq!(host.publish("a"), Err(Error::Failed(cause.into())));
        host.assert_nothing_is_left();
        assert_eq!(host.reasons(), ["MounterFailed"]);
    }
}

#[test]
fn a_pending_mount_lasts_while_somebody_asks_for_it() {
    let mut host = Host::new(Fuse);
    host.world().faults.insert(Fault::UtilityNeverMounts);
    for _ in 0..3 {
        let reason = "the utility has not mounted yet: logging in with ***";
        assert_eq!(host.publish("a"), Err(Error::Pending(reason.into())));
        host.pass_seconds(179);
    }
    assert_eq!(host.world().starts, 1);
    host.pass_seconds(2);
    host.assert_said("nobody asks for it any more");
    host.assert_nothing_is_left();
}

#[test]
fn a_crash_heals_in_the_same_pod_and_a_lost_pod_in_a_new_one() {
    for mode in [Fuse, Privileged] {
        let host = Host::serving(mode);
        host.world().end_utility(KILLED);
        host.pass_seconds(1);
        host.assert_whole();
        assert_eq!(host.world().launches, 1);
        host.world().supervisor = None;
        host.pass_seconds(1);
        host.assert_whole();
        assert_eq!(host.world().launches, 2);
        assert_eq!(host.reasons(), ["VolumeInterrupted", "VolumeHealed"].repeat(2));
    }
}

#[test]
fn calls_wait_up_to_the_limit_while_starts_back_off() {
    let host = Host::serving(Fuse);
    host.world().faults.insert(Fault::UtilityExits);
    host.world().end_utility(KILLED);
    host.pass_seconds(59);
    assert_eq!(host.world().waiting_calls.len(), 1);
    // One at once, then after 0.1, 0.2 ... 12.8 s, and then every 15 s.
    assert_eq!(host.world().starts - 1, 1 + 8 + 2);
    host.pass_seconds(2);
    assert!(host.world().waiting_calls.is_empty());
    host.assert_said("no utility for 1m; calls fail until there is one");
    host.world().faults.clear();
    host.pass_seconds(15);
    host.assert_whole();
}

#[test]
fn a_slow_utility_is_never_replaced() {
    let host = Host::serving(Fuse);
    host.world().faults.insert(Fault::ProbeHangs);
    host.world().end_utility(KILLED);
    host.pass_seconds(3600);
    assert_eq!(host.world().starts, 2);
    host.world().faults.clear();
    host.pass_seconds(1);
    host.assert_whole();
}

#[test]
fn a_crash_loop_is_slowed_down() {
    let host = Host::serving(Fuse);
    for _ in 0..1000 {
        host.world().end_utility(KILLED);
        host.pass(Duration::from_millis(20));
    }
    // 200 go at once, in 4 s. Then there is one a second.
    assert!((210..=220).contains(&host.world().starts), "{}", host.world().starts);
}

#[test]
fn a_bind_that_stays_dead_is_tried_again_and_only_then_counts_as_healed() {
    let host = Host::serving(Fuse);
    host.world().faults.insert(Fault::RemountLeavesBinds);
    host.world().end_utility(KILLED);
    host.pass_seconds(100);
    assert_eq!(host.health(), Health::Impaired("a subPath stays dead; this is tried again".into()));
    assert_eq!(host.reasons(), ["VolumeInterrupted", "HealingFailed"]);
    assert_eq!(host.world().anchors.len(), 2);
    assert!(host.world().waiting_calls.is_empty());
    host.world().faults.clear();
    host.pass_seconds(15);
    host.assert_whole();
    assert_eq!((host.reasons(), host.world().starts), (vec!["VolumeHealed"], 2));
}

#[test]
fn calls_wait_for_a_healing_that_cannot_look_at_the_consumers() {
    let host = Host::serving(Fuse);
    host.world().faults.insert(Fault::RemountFails);
    host.world().end_utility(KILLED);
    host.pass_seconds(50);
    assert_eq!(host.reasons(), ["VolumeInterrupted", "HealingFailed"]);
    assert_eq!(host.world().waiting_calls.len(), 1);
    host.world().faults.clear();
    host.pass_seconds(2);
    host.assert_whole();
    assert_eq!((host.reasons(), host.world().starts), (vec!["VolumeHealed"], 2));
}

#[test]
fn a_mount_that_the_kernel_serves_needs_no_utility() {
    let mut host = Host::new(Privileged);
    host.world().mounts_by_kernel = true;
    assert_eq!(host.publish("a"), Ok(()));
    host.world().supervisor = None;
    host.pass_seconds(60);
    host.restart();
    host.pass_seconds(60);
    assert_eq!((host.health(), host.world().starts), (Health::Serving, 1));
    assert_eq!(host.unpublish("a"), Ok(()));
    assert_eq!(host.reasons(), ["VolumeMounted", "VolumeUnmounted"]);
}

#[test]
fn publications_share_one_utility_until_the_last_goes() {
    let mut host = Host::serving(Fuse);
    assert_eq!(host.publish("b"), Ok(()));
    host.world().faults.insert(Fault::BindFails);
    assert_eq!(host.publish("c"), Err(Error::Uncertain("no space left".into())));
    assert_eq!(host.reasons(), ["VolumeMounted", "MounterFailed"]);

    host.world().end_utility(KILLED);
    host.pass_seconds(1);
    assert_eq!(host.reasons(), [["VolumeInterrupted"; 2], ["VolumeHealed"; 2]].concat());
    assert_eq!(host.unpublish("a"), Ok(()));
    host.assert_whole();
    assert_eq!(
        Vec::from_iter(host.world().binds.keys().cloned()),
        ["b"].map(std::path::PathBuf::from)
    );
    assert_eq!(host.unpublish("b"), Ok(()));
    host.assert_nothing_is_left();
    assert_eq!(host.world().launches, 1);
}

#[test]
fn a_target_that_somebody_has_unmounted_is_bound_again() {
    let mut host = Host::serving(Fuse);
    host.world().binds.clear();
    assert_eq!(host.publish("a"), Ok(()));
    host.assert_whole();
    assert_eq!(host.world().starts, 1);
}

#[test]
fn a_flush_that_fails_or_is_cut_short_is_reported() {
    for (fault, words) in [
        (Fault::FlushFails, "writes may be lost: the utility of Mounter m ended (exit status: 1)"),
        (
            Fault::SyncFails,
            "writes may be lost: cannot write the kernel's cache back: input/output",
        ),
        (Fault::FlushHangs, "writes may be lost: the utility was still running 30s after"),
    ] {
        let mut host = Host::serving(Fuse);
        host.world().faults.insert(fault);
        assert_eq!(host.unpublish("a"), Ok(()));
        host.assert_said(words);
        host.assert_nothing_is_left();
    }
}

#[test]
fn a_teardown_step_that_fails_is_named_and_repeated() {
    let mut host = Host::serving(Fuse);
    host.world().faults.insert(Fault::UnmountFails);
    assert_eq!(host.unpublish("a"), Err(Error::Pending("device or resource busy".into())));
    host.world().faults.clear();
    assert_eq!(host.unpublish("a"), Ok(()));
    host.assert_nothing_is_left();
}

#[test]
fn a_restart_leaves_a_running_utility_alone() {
    for mode in [Fuse, Privileged] {
        let mut host = Host::serving(mode);
        host.restart();
        host.pass_seconds(1);
        host.assert_whole();
        assert_eq!((host.reasons().len(), host.world().starts), (0, 1));
    }
}

#[test]
fn a_crash_while_the_host_is_down_heals_at_its_return() {
    let mut host = Host::serving(Fuse);
    host.crash();
    host.world().end_utility(KILLED);
    host.restart();
    host.pass_seconds(1);
    host.assert_whole();
    host.assert_said("the utility ended while mountlet was not running");
}

#[test]
fn a_survey_that_fails_is_not_a_reboot() {
    let mut host = Host::serving(Fuse);
    host.world().faults.insert(Fault::SurveyFails);
    host.restart();
    host.pass_seconds(100);
    host.assert_said("too many open files");
    host.world().faults.clear();
    host.pass_seconds(15);
    host.assert_whole();
    assert_eq!(host.world().starts, 1);
}

#[test]
fn a_teardown_that_a_crash_cut_short_still_waits_for_the_flush() {
    let mut host = Host::serving(Fuse);
    host.world().faults.insert(Fault::FlushHangs);
    assert!(host.unpublish_within("a", Duration::from_secs(5)).is_err());
    host.restart();
    host.pass_seconds(20);
    assert!(host.world().running().is_some());
    host.world().end_utility(0);
    host.pass_seconds(1);
    host.assert_nothing_is_left();
    assert!(!host.reasons().contains(&"FlushCutShort"));
}

#[test]
fn a_flush_that_ended_while_the_host_was_down_is_judged_at_its_return() {
    for (status, is_supervisor_lost, is_reported) in
        [(0, false, false), (1 << 8, false, true), (0, true, true)]
    {
        let mut host = Host::serving(Fuse);
        host.world().faults.insert(Fault::FlushHangs);
        assert!(host.unpublish_within("a", Duration::from_secs(5)).is_err());
        host.crash();
        host.world().end_utility(status);
        host.world().supervisor.take_if(|_| is_supervisor_lost);
        host.restart();
        host.pass_seconds(20);
        host.assert_nothing_is_left();
        assert_eq!(host.reasons().contains(&"FlushCutShort"), is_reported);
    }
}

#[test]
fn a_slow_sync_takes_nothing_from_the_utilitys_time() {
    let mut host = Host::serving(Fuse);
    host.world().faults.extend([Fault::SyncHangs, Fault::FlushHangs]);
    assert!(host.unpublish_within("a", Duration::from_secs(59)).is_err());
    host.world().end_utility(0);
    host.pass_seconds(1);
    host.assert_nothing_is_left();
    assert_eq!(host.reasons(), ["VolumeUnmounted"]);
}

#[test]
fn an_unmount_in_an_outage_is_no_flush() {
    let mut host = Host::serving(Fuse);
    host.world().faults.insert(Fault::UtilityExits);
    host.world().end_utility(KILLED);
    host.pass_seconds(1);
    assert_eq!(host.unpublish("a"), Ok(()));
    host.assert_said("writes may be lost: the utility had ended");
}
