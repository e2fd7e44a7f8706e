//! A volume with `healing: Transparent`, through each kind of trouble.

use super::Host;
use super::fake::Fault;
use crate::manifest::mounter::{Healing, Mode};
use crate::mounter::Error;
use crate::protocol::Message;

fn relayed() -> Host {
    let host = Host::new(Mode::Fuse);
    host.world().healing = Healing::Transparent;
    host
}

fn serving() -> Host {
    let mut host = relayed();
    assert_eq!(host.publish("a"), Ok(()));
    host.world().events.clear();
    host
}

#[test]
fn the_connection_outlasts_utilities_supervisors_and_drivers() {
    let mut host = serving();
    let troubles: [fn(&mut Host); 4] = [
        |host| host.world().end_utility(libc::SIGKILL),
        |host| host.world().kill_supervisor(),
        |host| {
            host.crash();
            host.world().end_utility(libc::SIGKILL);
            host.restart();
        },
        |host| {
            host.crash();
            host.world().kill_supervisor();
            host.restart();
        },
    ];
    for trouble in troubles {
        trouble(&mut host);
        host.pass_seconds(5);
        host.assert_said("open files go on");
        assert_eq!(host.reasons(), ["VolumeInterrupted", "VolumeHealed"]);
        host.assert_whole();
        host.restart();
        host.pass_seconds(5);
        assert!(host.reasons().is_empty());
    }
    assert_eq!(host.world().relay_starts, 1);
}

#[test]
fn a_killed_relay_gives_a_remount_that_names_the_holders() {
    for is_driver_away in [false, true] {
        let mut host = serving();
        host.world().holders = vec!["container db".into()];
        host.world().relay = None;
        if is_driver_away {
            host.restart();
        }
        host.pass_seconds(5);
        host.assert_said("the relay");
        host.assert_said("restart what still holds dead files: container db");
        host.assert_whole();
        assert_eq!(host.world().relay_starts, 2);
    }
}

#[test]
fn an_unfit_utility_fails_a_first_mount_and_is_remounted_later() {
    let mut host = relayed();
    host.world().faults.insert(Fault::UtilityIsUnfit);
    let Err(Error::Failed(text)) = host.publish("a") else { panic!() };
    assert!(text.ends_with("it is too old; set healing: Remount"), "{text}");
    host.assert_nothing_is_left();

    let host = serving();
    host.world().faults.insert(Fault::UtilityIsUnfit);
    host.world().end_utility(libc::SIGKILL);
    host.pass_seconds(1);
    host.world().faults.clear();
    host.pass_seconds(5);
    host.assert_said("it is too old; the volume is mounted anew");
    host.assert_whole();
}

#[test]
fn losses_reach_the_user_also_at_the_unmount() {
    let mut host = serving();
    host.world().relay.as_ref().unwrap().tell_core(Message::Lost("/log".into()));
    host.world().relay.as_mut().unwrap().unstored = Some("/db".into());
    host.pass_seconds(1);
    assert_eq!(host.unpublish("a"), Ok(()));
    host.assert_said("/db");
    assert_eq!(host.reasons(), ["FileLost", "FlushCutShort", "FileLost", "VolumeUnmounted"]);
    host.assert_nothing_is_left();
}
