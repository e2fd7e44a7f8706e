//! Changed Secrets and definitions, in each kind of volume.

use std::time::Duration;

use tokio::time::Instant;

use super::fake::{Fault, SECRET, WRONG};
use super::hooks::serving;
use super::{Host, key};
use crate::manifest::mounter::{Healing, Mode};
use crate::mounter::{Error, Restart};

impl Host {
    fn rotate(&self, value: &str) {
        self.volume.as_ref().unwrap().set_credentials(key(value));
        self.pass_seconds(1);
    }

    /// Returns how long the restart has taken.
    fn update(&self, restart: Restart) -> Duration {
        self.process.block_on(async {
            let (volume, began) = (self.volume.as_ref().unwrap(), Instant::now());
            volume.restart(restart, began + Duration::from_secs(120)).await.unwrap();
            tokio::time::sleep(Duration::from_secs(1)).await;
            began.elapsed()
        })
    }
}

#[test]
fn a_secret_reaches_the_files_at_once_and_the_utility_at_its_next_start() {
    for host in serving() {
        host.rotate("new-key");
        assert!(host.world().credentials == key("new-key") && host.world().starts == 1);
        host.world().end_utility(libc::SIGKILL);
        host.pass_seconds(5);
        assert!(host.world().started_with == key("new-key"));
        host.update(Restart::Utility);
        assert_eq!(host.world().starts, 2);
    }
}

#[test]
fn restarts_for_secrets_keep_the_pod_and_are_no_crash_loop_also_after_the_host_has_crashed() {
    for mut host in serving() {
        for round in 0..4 {
            host.rotate(&format!("key-{round}"));
            host.restart();
            host.pass_seconds(1);
            host.update(Restart::Utility);
            assert!(host.world().started_with == key(&format!("key-{round}")));
        }
        assert_eq!(host.reasons(), ["VolumeUpdated"; 4]);
        assert_eq!(host.world().launches, 1);
        host.assert_whole();
    }
}

#[test]
fn a_utility_that_does_not_end_for_an_update_is_killed() {
    for host in serving() {
        host.world().faults.insert(Fault::FlushHangs);
        host.rotate("new-key");
        assert_eq!(host.update(Restart::Utility).as_secs(), 51);
        let is_relayed = host.world().healing == Healing::Transparent;
        assert_eq!(host.reasons().contains(&"FlushCutShort"), !is_relayed);
        host.assert_whole();
    }
}

#[test]
fn a_secret_that_does_not_mount_is_rolled_back_and_spoils_no_new_definition() {
    for host in serving() {
        host.rotate(WRONG);
        host.update(Restart::Utility);
        assert_eq!(host.reasons(), ["UpdateRolledBack", "VolumeHealed"]);
        host.rotate(WRONG);
        host.world().offer = Some(None);
        host.update(Restart::Supervisor);
        assert!(host.world().started_with == key(SECRET) && host.world().updates == 1);
        host.assert_whole();
    }
}

#[test]
fn a_secret_that_only_the_new_definition_can_use_comes_with_that() {
    for host in serving() {
        host.rotate(WRONG);
        host.update(Restart::Utility);
        host.world().offer = Some(None);
        host.world().takes_any_key_after = Some(1);
        host.update(Restart::Supervisor);
        assert!(host.world().started_with == key(WRONG) && host.world().updates == 1);
        host.assert_whole();
    }
}

#[test]
fn an_old_secret_never_comes_back_unasked() {
    for host in serving() {
        host.rotate(WRONG);
        host.world().end_utility(libc::SIGKILL);
        host.pass_seconds(30);
        assert!(host.world().running().is_none() && !host.reasons().contains(&"UpdateRolledBack"));
        host.rotate("new-key");
        host.pass_seconds(30);
        host.assert_whole();
    }
}

#[test]
fn a_definition_that_does_not_mount_is_rolled_back_before_calls_fail() {
    use Fault::*;
    for fault in [UtilityExits, UtilityNeverMounts, SupervisorIsLost, HooksFail, UtilityIsUnfit] {
        for host in serving() {
            if fault == UtilityIsUnfit && host.world().healing != Healing::Transparent {
                continue;
            }
            host.world().offer = Some(Some(fault));
            assert!(host.update(Restart::Supervisor) < Duration::from_secs(45), "{fault:?}");
            let reasons = host.reasons();
            let reasons = Vec::from_iter(reasons.into_iter().filter(|it| *it != "FlushCutShort"));
            assert_eq!(reasons, ["UpdateRolledBack", "VolumeHealed"], "{fault:?}");
            assert!(host.world().updates == 0 && host.world().relay_starts <= 1);
            host.assert_whole();
        }
    }
}

#[test]
fn nothing_is_restarted_while_it_is_taken_over() {
    for mut host in serving() {
        host.world().faults.insert(Fault::SurveyFails);
        host.restart();
        let restart = async {
            let deadline = Instant::now() + Duration::from_secs(5);
            host.volume.as_ref().unwrap().restart(Restart::Supervisor, deadline).await
        };
        assert!(matches!(host.process.block_on(restart), Err(Error::Pending(_))));
        host.pass_seconds(1);
        assert!(host.world().running().is_some());
    }
}

#[test]
fn only_a_first_mount_is_abandoned() {
    let mut host = Host::new(Mode::Fuse);
    host.world().faults.insert(Fault::UtilityNeverMounts);
    assert!(matches!(host.publish("a"), Err(Error::Pending(_))));
    host.volume.as_ref().unwrap().abandon();
    host.pass_seconds(1);
    host.assert_nothing_is_left();
    host.world().faults.clear();
    assert_eq!(host.publish("a"), Ok(()));
    host.volume.as_ref().unwrap().abandon();
    host.pass_seconds(1);
    host.assert_whole();
}
