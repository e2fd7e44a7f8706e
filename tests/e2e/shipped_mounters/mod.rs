//! The Mounters in `mounters/`, each with its real program and a real store.
//!
//! The manifests are used as they are, and the examples with their placeholders filled in. The
//! images are built from their recipes.

/// Makes a test of `body` for each of these Mounters.
macro_rules! test_each {
    ($body:ident: $($name:ident),*) => {
        $(#[test]
        fn $name() {
            crate::pods::with_busybox(|sandbox| {
                $body(sandbox, &Shipped::start(sandbox, stringify!($name)));
            });
        })*
    };
}

mod claims;
mod crashes;
mod everyday;
mod names;
mod owners;
mod rclone_cache;
mod secrets;
pub mod shipped;
pub mod stores;
