//! `mountlet mount`: one volume of the Mounter core, on a folder of the host.
//!
//! ```text
//!   command ── core ── supervisor ── utility        a `program` of the host, or a Mounter's
//!      |         └──── relay ─────────┘             `image` on a node of its own
//!    place: its lock, its record and its status
//! ```
//!
//! The `command` checks its `plan`, opens the `volume`, and attends to signals. All else outlives
//! it, so the next command on the same folder takes the volume over as a new driver would. What
//! happens is put on the `board`, where `mounts` and `doctor` read it.

mod board;
mod command;
mod image;
mod mount_point;
mod place;
mod plan;
mod program;
mod unmount_order;
mod volume;

pub use board::kept_mounts;
pub use command::{mount, prune, unmount};
pub use image::{MounterFiles, SecretFile};
pub use mount_point::resolve;
pub use plan::{Request, Utility};
pub use program::helper_main;
pub use volume::Outcome;
