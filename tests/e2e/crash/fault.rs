//! What goes wrong during a step.

use tonic::Code;

use super::Dice;
use super::slot::Slot;

/// Each call that does something at a driver, and the one that undoes it.
pub const CALLS: [[&str; 2]; 5] = [
    ["CreateSnapshot", "DeleteSnapshot"],
    ["CreateVolume", "DeleteVolume"],
    ["ControllerPublishVolume", "ControllerUnpublishVolume"],
    ["NodeStageVolume", "NodeUnstageVolume"],
    ["NodePublishVolume", "NodeUnpublishVolume"],
];

/// The calls of a claim that grows and is copied.
pub const OF_COPIES: [&str; 5] = [
    "CreateSnapshot",
    "DeleteSnapshot",
    "ControllerExpandVolume",
    "NodeExpandVolume",
    "CreateVolume",
];

/// Those of the driver, the full disk, a silence and an outage last until the sequence ends.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    None,
    KillNode,
    /// The processes that have this argument at this place.
    Kill(usize, &'static str),
    /// The driver does nothing, and says so.
    Refuse(&'static str),
    /// The driver does the work, and answers with an error that leaves it uncertain.
    Doubt(&'static str),
    /// The driver does not answer, with the work done or not.
    Hang(&'static str, bool),
    FullDisk,
    /// The node can open only this many more descriptors, until the step ends.
    FewDescriptors(usize),
    /// The utilities that run stop answering.
    Silence,
    /// The utilities are killed, and no other can start.
    Outage,
}

impl Fault {
    pub fn random(dice: &mut Dice, slot: Slot) -> Self {
        let call =
            dice.pick(if slot == Slot::Copied { &OF_COPIES } else { CALLS[1..].as_flattened() });
        let of_slot: &[Self] = match slot {
            Slot::Csi | Slot::Copied => &[
                Self::Kill(0, "test-driver"),
                Self::Refuse(call),
                Self::Doubt(call),
                Self::Hang(call, dice.below(2) == 0),
            ],
            Slot::Mounter | Slot::Relayed => &[
                Self::Kill(0, "bindfs"),
                Self::Kill(1, "supervise"),
                Self::Kill(1, "relay"),
                Self::FewDescriptors(dice.below(16)),
                Self::Silence,
                Self::Outage,
            ],
            Slot::MountPod => &[Self::Kill(0, "tini"), Self::Kill(1, "/usr/local/bin/mount")],
            _ => &[Self::KillNode],
        };
        match dice.below(10) {
            0 => Self::None,
            1 => Self::FullDisk,
            2..5 => Self::KillNode,
            _ => dice.pick(of_slot),
        }
    }

    /// The call that it hits, and the test driver's setting for that.
    pub fn of_driver(self) -> Option<(&'static str, serde_json::Value)> {
        use serde_json::json;
        match self {
            Self::Refuse(call) => Some((call, json!({"code": Code::Internal as i32}))),
            Self::Doubt(call) => {
                Some((call, json!({"code": Code::Unavailable as i32, "after": true})))
            }
            Self::Hang(call, after) => {
                Some((call, json!({"hang": true, "after": after, "code": Code::Aborted as i32})))
            }
            _ => None,
        }
    }
}
