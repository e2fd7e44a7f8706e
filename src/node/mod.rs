//! The local node: what the API server, the controllers and the kubelet would do, in one process.
//!
//! `run` and `serve` open the same [`Engine`]. It keeps objects in a store, and gives each pod and
//! each claim a task. A task derives its progress from the disk, so starting, adopting after a crash
//! and cleaning up after a killed run are one path.

pub mod api;
mod control;
mod doubts;
mod engine;
mod events;
mod extra_mounts;
mod folder;
mod member;
mod mounters;
mod needs;
mod network;
mod output;
mod pod;
mod prospects;
pub mod prune;
mod registration;
pub mod run;
pub mod serve;
mod shutdown;
mod sidecar;
mod support;
mod tree;
mod turns;
mod waits;

pub use control::is_ready;
pub use engine::Options;
pub use events::Event;
pub use network::NetworkMode;
pub use support::admit;
