//! The FUSE wire format, and the relay that keeps one connection alive across many utilities.
//!
//! The kernel knows files by the relay's numbers, which never change. The relay translates them to
//! the numbers of the running utility. For a new utility it looks the names up again, opens the
//! files again, and replays what the last one had not stored. `docs/healing.md` has the semantics.
//!
//! Nothing here does I/O: `embedded/relay/` moves the messages. `build.rs` also compiles this
//! module alone for that program, so it uses nothing but `std`.

mod files;
mod journal;
mod layout;
mod link;
mod listing;
mod nodes;
mod own_mount;
mod record_locks;
mod relay;
#[cfg(test)]
mod tests;
mod turns;
pub mod wire;

pub use journal::StoredBy;
pub use own_mount::{OwnMount, Route};
pub use relay::{Config, Kernel, Relay, Report};

/// The most data in one write.
pub const MAX_WRITE: usize = 1 << 20;
/// The most data in one read. A larger packet needs contiguous kernel memory, and a utility would
/// drop its reply if there were none. The relay's own packets can be larger, as it tries again.
pub const MAX_READ: usize = 92 << 10;
/// The longest message in either direction.
pub const MAX_MESSAGE: usize = MAX_WRITE + (8 << 10);
const SMALLEST_PAGE: usize = 4096;
