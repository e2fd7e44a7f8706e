//! Why a mount does not arrive, multiplies or cannot be removed.
//!
//! `model` holds the kernel's rules. `findings` plays manifests through it; `machine` fills it from
//! a live machine, for all the rest.

mod doctor;
mod explain;
mod findings;
mod holders;
mod kept;
pub mod local_path;
mod machine;
pub mod model;
mod owner;
pub mod text;
mod tree;

pub use doctor::examine;
pub use explain::explain;
pub use findings::{Finding, Severity, findings, local_findings, tilde_warning, write_back_flag};
pub use holders::{Holders, holders};
pub use kept::{KeptMount, MountState};
pub use machine::{Machine, Place, resolve};
pub use owner::Owner;
pub use tree::Tree;
