//! Mount anything into a pod, with nothing installed on the host, and keep it mounted.
//!
//! **This library is not a public interface.** It exists so that the `mountlet` binary, the tests
//! and the fuzzers can share code, and any release may change all of it. What stays stable is the
//! binary: its commands, its output and its stored state.
//!
//! `docs/architecture.md` describes the layers, and `docs/glossary.md` the words.

mod backoff;
mod cli;
mod cluster;
mod container;
mod csi;
mod diagnose;
mod dns;
mod driver;
mod embedded;
mod executor;
mod fuse;
mod image;
mod linux;
mod log;
mod manifest;
mod mounter;
mod node;
mod pending;
mod printable;
mod protocol;
mod redact;
mod report;
mod standalone;
mod state;
mod store;
mod thread_status;
mod volume;

pub use cli::main;

/// What the tests, the fuzzers and the embedded program use. The modules themselves are private,
/// so that the compiler still finds dead code in them.
#[doc(hidden)]
pub mod internal {
    pub mod csi {
        pub use crate::csi::{Client, server, wire};
    }

    pub mod diagnose {
        pub use crate::diagnose::model;
    }

    pub mod fuse {
        pub use crate::fuse::*;
    }

    pub mod image {
        pub use crate::image::{tree, unpack};
    }

    pub mod linux {
        pub use crate::linux::{DeviceId, mount, mountinfo, readable, restriction};
    }

    pub mod manifest {
        pub use crate::manifest::Quantity;
    }

    pub mod mounter {
        pub use crate::mounter::control::ControlSocket;
    }

    pub mod protocol {
        pub use crate::protocol::*;
    }

    pub mod thread_status {
        pub use crate::thread_status::*;
    }
}

/// Returns settings that make a property test quick, and the same on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
