//! Mount anything into a pod, with nothing installed on the host, and keep it mounted.
//!
//! `docs/architecture.md` describes the layers.

mod cli;
mod cluster;
mod container;
mod csi;
mod diagnose;
mod embedded;
mod image;
mod linux;
mod manifest;
mod mounter;
mod node;
mod pending;
mod report;
mod state;
mod store;
mod volume;

fn main() -> std::process::ExitCode {
    cli::main()
}

/// Settings that make a property test quick, and the same on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
