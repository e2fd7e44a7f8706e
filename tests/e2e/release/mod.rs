//! The two promises to users, held against a real build of the last release: what was written
//! against it keeps working, and what it stored or mounted is taken over.

mod cluster;
mod node;
mod surface;

use std::path::PathBuf;

use crate::sandbox::peers;

/// Returns the binary that `tests/reference/build-release` makes.
fn released() -> PathBuf {
    let commit = include_str!("../../reference/release").trim();
    let program = PathBuf::from(format!("{}/releases/{commit}/mountlet", peers()));
    assert!(
        program.exists(),
        "{} is missing; run tests/reference/build-release",
        program.display()
    );
    program
}
