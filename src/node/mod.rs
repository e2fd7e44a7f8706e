//! The local node: what the API server, the controllers and the kubelet would do, in one process.
//!
//! ```text
//!   run, serve, prune, mount   the commands; each opens an `engine`
//!         |
//!      engine                  builds the parts below, and makes a pass after each change
//!         |
//!   +-----+--------+-----------+------------+
//!   workloads      claims      pod          mounters
//!   makes pods     a task for  a task for   the driver for Mounters,
//!   |              each claim  each pod     on a thread of its own
//!   +-----+--------+-----------+------------+
//!         |
//!     api_server               the store, and events
//! ```
//!
//! | Term | Meaning |
//! |-|-|
//! | Foreground pod | One that stands alone or belongs to a Job. A `run` lasts as long as these. |
//! | Background pod | One of a DaemonSet, a Deployment or a StatefulSet, or a mounter pod. |
//! | Wait | A step of a pod or a claim that is slow or has failed, with what it awaits. |
//! | Stall | A wait that nothing here can end, or that has timed out. `run` gives up on it. |
//! | Provider | A pod that others need for their volumes: a CSI driver, or a mount pod. |
//!
//! Each part is given the few things that it uses, and no part knows the engine. A task derives its
//! progress from the disk, so starting, adopting after a crash and cleaning up after a killed run
//! are one path. `docs/architecture.md` lists the files in their layers.

mod abilities;
pub mod api;
mod api_server;
mod claims;
mod containers;
mod engine;
mod env;
mod events;
mod extra_mounts;
mod folder;
mod forecast;
pub mod halt;
mod local_node;
mod mount_node;
mod mount_pods;
mod mounter_pods;
mod mounters;
mod network;
mod object;
mod orphans;
mod output;
mod pod;
pub mod prune;
mod registration;
mod requests;
mod reservations;
mod retry;
mod role;
pub mod run;
mod scheduler;
pub mod serve;
mod servers;
pub mod service_names;
mod services;
mod settings;
mod shutdown;
mod sidecar;
pub mod skipped;
mod stalls;
mod start_limiter;
mod support;
mod teardown_order;
mod template;
mod tree;
mod waits;
mod workloads;

pub use events::Event;
pub use mount_node::MountNode;
pub use network::NetworkMode;
pub use object::is_ready;
pub use settings::Options;
pub use support::admit;
