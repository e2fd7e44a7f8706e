//! Tests of the built binary, with real mounts, runtimes and programs. They need root.

#![allow(clippy::unwrap_used)]

mod sandbox;
mod test_driver;
